/* The chat template: from messages to a prompt's tokens. It is C code that gives what the model's Jinja
 * template gives (template_version.h); docs/prompts.md lists the differences. A prompt is ChatML:
 *
 *     <|im_start|>system\n  effort, tools, system messages  <|im_end|>\n
 *     <|im_start|>user\n  text and images, or <tool_response>s  <|im_end|>\n
 *     <|im_start|>assistant\n<think>\n  reasoning  \n</think>\n\n  text, <tool_call>s  <|im_end|>\n
 *
 * Only the template's own markup becomes special tokens. Messages and tools are tokenized as text, whatever
 * they spell. Any thread may render. */
#ifndef MR_CHAT_RENDER_H
#define MR_CHAT_RENDER_H

#include "chat/chat.h"
#include "chat/token_memo.h"

typedef struct mr_prompt {
    moraine_tokens tokens;
    const moraine_picture **pictures; /* that have places among them */
    size_t picture_count;
    /* What the tokens spell, before the tokenizer normalises it, and with one token for an image. */
    mr_buffer text;
    bool thinking;  /* the answer starts inside <think> */
    bool continues; /* it continues the last message */
    bool kept_tools;
    mr_tools_origin origin;
    struct mr_prompt_mark *marks; /* private */
    size_t mark_count;
} mr_prompt;

/* The whole of `chat`, then the opening of the assistant's answer. `memo` may be NULL. The prompt borrows
 * only the pictures, and after a failure it is all zeros. */
moraine_status mr_prompt_make(const moraine_model *model, mr_token_memo *memo, const mr_chat *chat,
                              mr_prompt *prompt, moraine_error *error);
void mr_prompt_free(mr_prompt *prompt);
/* The index of the message that token number `position` belongs to. The tools and the leading system messages
 * count as message 0, and the opening of the answer as the number of messages. */
size_t mr_prompt_message_at(const mr_prompt *prompt, size_t position);

/* Appends only the tokens of such a prompt. A failure appends nothing, here and below. */
moraine_status mr_prompt_render(const moraine_model *model, const mr_chat *chat, moraine_tokens *tokens,
                                moraine_error *error);

/* Extends `tokens`, which hold a prompt and as much of its answer as was generated, by the user's next
 * message and the opening of the next answer. An answer that was cut short is closed first. The tokens so far
 * stay as they are: rendering the conversation again could tokenize the answer differently, and so miss the
 * prefix cache. */
moraine_status mr_prompt_follow_up(const moraine_model *model, const mr_message *message, mr_effort effort,
                                   moraine_tokens *tokens, moraine_error *error);

#endif
