/* What recent requests were rendered as and answered with, so that a conversation that comes back spelt a
 * little differently still gives the tokens that the engine remembers. One serves a model, and threads may
 * share it. What was used longest ago is forgotten first. */
#ifndef MR_CHAT_RECALL_H
#define MR_CHAT_RECALL_H

#include "base/text.h"

typedef struct mr_recall mr_recall;

enum { MR_RECALL_BYTES = 32 << 20 }; /* enough for several full contexts */

moraine_status mr_recall_new(size_t most_bytes, mr_recall **recall, moraine_error *error);
void mr_recall_free(mr_recall *recall);

#endif
