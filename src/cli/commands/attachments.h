/* The images attached to a terminal chat, by --image or /image. */
#ifndef MR_CLI_COMMANDS_ATTACHMENTS_H
#define MR_CLI_COMMANDS_ATTACHMENTS_H

#include "chat/chat.h"

/* Start from all zeros. */
typedef struct mr_attachments {
    const moraine_picture **pictures;
    mr_attachment *attachments; /* the same images, as mr_message takes them */
    size_t count;
    size_t sent; /* already in the conversation; the rest go with the next message */
} mr_attachments;

/* `path` may be a comma-separated list, unless a file has that exact name. */
moraine_status mr_attachments_add(mr_attachments *images, const moraine_model *model, const char *path,
                                  moraine_error *error);
/* Adds one path as typed or dropped into a terminal: it may be quoted, or start with ~/. */
moraine_status mr_attachments_add_typed(mr_attachments *images, const moraine_model *model, mr_text path,
                                        moraine_error *error);
/* Frees all but the first `count` images. */
void mr_attachments_truncate(mr_attachments *images, size_t count);
void mr_attachments_free(mr_attachments *images);

#endif
