/* The pictures of a conversation in the terminal. */
#ifndef MR_CLI_COMMANDS_ATTACHMENTS_H
#define MR_CLI_COMMANDS_ATTACHMENTS_H

#include "chat/chat.h"

/* Start from all zeros. */
typedef struct mr_attachments {
    const moraine_picture **pictures;
    mr_attachment *attachments; /* the same, for the start of a message */
    size_t count;
    size_t sent; /* the others wait for the next message */
} mr_attachments;

/* `path` may be several between commas, unless a file has that name. */
moraine_status mr_attachments_add(mr_attachments *album, const moraine_model *model, const char *path,
                                  moraine_error *error);
/* The same for a path as it was typed or dropped into a terminal, which may have put it in quotes. */
moraine_status mr_attachments_add_typed(mr_attachments *album, const moraine_model *model, mr_text path,
                                        moraine_error *error);
/* Closes all but the first `count`. */
void mr_attachments_truncate(mr_attachments *album, size_t count);
void mr_attachments_free(mr_attachments *album);

#endif
