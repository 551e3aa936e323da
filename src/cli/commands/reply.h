/* Generates one response for `moraine run`, and streams it as text or prints it whole as JSON. */
#ifndef MR_CLI_COMMANDS_REPLY_H
#define MR_CLI_COMMANDS_REPLY_H

#include "cli/commands/attachments.h"

typedef struct mr_reply_setup {
    const moraine_model *model;
    moraine_engine *engine;
    const mr_attachments *images; /* of the whole conversation */
    moraine_sampling sampling;
    uint32_t max_new;
    bool thinking, json;
} mr_reply_setup;

/* Generates from the prompt in `conversation`, and appends the new tokens to it. Ctrl-C is not an error: it
 * shows in `*finish`. */
moraine_status mr_reply(const mr_reply_setup *setup, moraine_tokens *conversation, moraine_finish *finish,
                        moraine_error *error);

#endif
