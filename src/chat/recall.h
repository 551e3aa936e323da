/* What recent requests were rendered as and answered with, so that a conversation that comes back spelt a
 * little differently still gives the tokens that the engine remembers. One serves a model, and threads may
 * share it. What was used longest ago is forgotten first. */
#ifndef MR_CHAT_RECALL_H
#define MR_CHAT_RECALL_H

#include "chat/chat.h"

typedef struct mr_recall mr_recall;

enum { MR_RECALL_BYTES = 32 << 20 }; /* enough for several full contexts */

moraine_status mr_recall_new(size_t most_bytes, mr_recall **recall, moraine_error *error);
void mr_recall_free(mr_recall *recall);

/* ---- For the renderer and the turn. A lack of RAM only makes it forget. ---- */

/* Extends a hash of tokens, which starts from 0. */
uint64_t mr_recall_fingerprint(uint64_t hash, const moraine_token *ids, size_t count);

/* `answer` was sampled as these tokens, after tokens with the fingerprint `context`. */
void mr_recall_keep_answer(mr_recall *recall, uint64_t context, const mr_message *answer,
                           const moraine_tokens *tokens);
/* Appends those tokens if the context is the same, and the answer too but for the spacing around its texts
 * and the spelling of its arguments. */
bool mr_recall_answer(mr_recall *recall, uint64_t context, const mr_message *answer, moraine_tokens *tokens);

/* `lines` holds the chat's tools, each on a line. Puts them in the order in which this set was first seen,
 * or fills them in as `keep_tools` asks. */
void mr_recall_tools(mr_recall *recall, const mr_chat *chat, mr_buffer *lines);

#endif
