/* The token memo: the exact tokens of recent answers, and recent lists of tools. A client sends an answer
 * back as text, which may tokenize or be spelt differently from what was sampled, and would then miss the
 * prefix cache. With the memo, the renderer uses the sampled tokens. It is an LRU cache; one serves a model,
 * and threads may share it.
 *
 * All clients share it, and an answer's text can be guessed. So whatever a chat does not itself contain comes
 * back only for an answer's id, or for the name of the session together with the answer. */
#ifndef MR_CHAT_TOKEN_MEMO_H
#define MR_CHAT_TOKEN_MEMO_H

#include "chat/chat.h"

typedef struct mr_token_memo mr_token_memo;

enum { MR_TOKEN_MEMO_BYTES = 32 << 20 }; /* enough for several full contexts */

moraine_status mr_token_memo_new(size_t max_bytes, mr_token_memo **memo, moraine_error *error);
void mr_token_memo_free(mr_token_memo *memo);

/* ---- For the renderer and the turn. A lack of RAM only makes it forget. ---- */

/* A digest of the chat's salt, which every key holds. False if the chat is not to use the memo. */
bool mr_token_memo_scope(const mr_chat *chat, uint64_t *scope);
/* Extends a hash of tokens, which starts from the scope. */
uint64_t mr_token_memo_hash(uint64_t hash, const moraine_token *ids, size_t count);

/* `answer` was sampled as these tokens, after tokens with the hash `context`. */
void mr_token_memo_store_reply(mr_token_memo *memo, uint64_t context, const mr_message *answer,
                               const moraine_tokens *tokens);
/* Appends those tokens if the context is the same, and the answer too but for the spacing around its texts
 * and the spelling of its arguments. An answer with calls must have the same id. */
bool mr_token_memo_find_reply(mr_token_memo *memo, uint64_t context, const mr_message *answer,
                              moraine_tokens *tokens);

/* Digests of a chat's tools, and of its session's name and first messages. 0 is none. */
typedef struct mr_tools_origin {
    uint64_t tools, session;
} mr_tools_origin;

/* `lines` holds the chat's tools, each on a line. Puts them in the order in which this set was first seen,
 * and keeps them for the id of the coming answer; or fills them in as `keep_tools` asks. */
mr_tools_origin mr_token_memo_tools(mr_token_memo *memo, uint64_t scope, const mr_chat *chat,
                                    mr_buffer *lines);
/* Keeps those tools for the session too, now that their answer is known. */
void mr_token_memo_store_tools(mr_token_memo *memo, mr_tools_origin origin, const mr_message *answer);

#endif
