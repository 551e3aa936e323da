/* From messages to tokens, as the chat template of Qwen3.8 renders them. Like Unsloth's edit of that
 * template, it joins leading system messages and needs no user message.
 *
 * Only the template's own markup becomes control tokens. Messages and tools are tokenized as text, whatever
 * they spell. Each call appends to `tokens`; a failure appends nothing. */
#ifndef MR_CHAT_PROMPT_H
#define MR_CHAT_PROMPT_H

#include "chat/chat.h"

/* Whether a file's template is one of the two that this code stands in for. NULL, for none, is. */
bool mr_prompt_knows_template(const char *chat_template);

/* The whole of `chat`, then the opening of the assistant's answer. */
moraine_status mr_prompt_render(const moraine_model *model, const mr_chat *chat, moraine_tokens *tokens,
                                moraine_error *error);

/* Extends `tokens`, which hold a prompt and as much of its answer as was generated, by the user's next
 * message and the opening of the next answer. An answer that was cut short is closed first. The tokens so far
 * stay as they are, where rendering the conversation again could split the answer differently, and so force a
 * sequence to read it all again. */
moraine_status mr_prompt_follow_up(const moraine_model *model, mr_text message, mr_effort effort,
                                   moraine_tokens *tokens, moraine_error *error);

#endif
