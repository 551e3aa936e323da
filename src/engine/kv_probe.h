/* Tests whether a saved KV page came from the engine's weights, by prefilling its tokens again.
 *
 * On the files' own weights the CPU computes as 0.1.0 did, bit for bit, so the two pages must match. A GPU
 * rounds differently, and a rounding that changes a router's choice changes all later layers. How far that
 * goes depends on the model and the layer, so it is measured, by a third page from embeddings with a little
 * noise. Weights that move the keys and values not much further than that, or move only a minority of the
 * tokens, then pass as the same. */
#ifndef MR_ENGINE_KV_PROBE_H
#define MR_ENGINE_KV_PROBE_H

#include "moraine.h"

enum { MR_KV_PROBE_TOKENS = 64 }; /* at most */

/* `page` is a sequence's first, saved by Moraine 0.1.0 in the back end's format. */
moraine_status mr_kv_probe(moraine_engine *engine, const moraine_token *tokens, uint32_t count,
                           const void *page, bool *agrees, moraine_error *error);

#endif
