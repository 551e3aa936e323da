/* What `moraine logits` shares with other commands. */
#ifndef MR_CLI_COMMANDS_LOGITS_H
#define MR_CLI_COMMANDS_LOGITS_H

#include "moraine.h"

/* Reads the file of --tokens-file: ids apart by spaces or commas, or a JSON array of them. */
moraine_status mr_logits_read_ids(const char *path, uint32_t vocabulary, moraine_tokens *tokens,
                                  moraine_error *error);

#endif
