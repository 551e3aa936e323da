/* The reader of --tokens-file, shared by logits, perplexity and run. */
#ifndef MR_CLI_COMMANDS_LOGITS_H
#define MR_CLI_COMMANDS_LOGITS_H

#include "moraine.h"

/* Reads token ids separated by spaces or commas, or a JSON array of them. */
moraine_status mr_logits_read_ids(const char *path, uint32_t vocabulary, moraine_tokens *tokens,
                                  moraine_error *error);

#endif
