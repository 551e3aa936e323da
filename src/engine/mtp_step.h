/* One step of drafting with the MTP layer: a draft pass, and the choice of a token from each of its rows. */
#ifndef MR_ENGINE_MTP_STEP_H
#define MR_ENGINE_MTP_STEP_H

#include "engine/engine.h"

/* A sequence's part in the step. */
typedef struct mr_mtp_draft {
    const moraine_sampling *sampling; /* NULL is greedy */
    mr_sampler_context context;
    moraine_token token; /* the result; -1 if the step failed or the logits are not finite */
    float probability;
} mr_mtp_draft;

/* `spans` and `drafts` have `count` entries, one for each sequence. */
moraine_status mr_mtp_step(moraine_engine *engine, const mr_span *spans, mr_mtp_draft *drafts, uint32_t count,
                           moraine_error *error);

#endif
