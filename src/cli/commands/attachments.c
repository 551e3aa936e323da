/* Loads the image files of a terminal chat. */
#include "cli/commands/attachments.h"

#include "base/os_disk.h"
#include "base/path.h"
#include "chat/history.h"
#include "cli/io/files.h"
#include "cli/options/paths.h"

#include <stdlib.h>

static moraine_status grow(mr_attachments *images, moraine_error *error) {
    const moraine_picture **pictures =
        realloc(images->pictures, (images->count + 1) * sizeof(moraine_picture *));
    images->pictures = pictures ? pictures : images->pictures;
    mr_attachment *attachments = realloc(images->attachments, (images->count + 1) * sizeof *attachments);
    images->attachments = attachments ? attachments : images->attachments;
    return pictures && attachments ? MORAINE_OK : mr_fail_memory(error, "an image");
}

static moraine_status add_file(mr_attachments *images, const moraine_model *model, const char *path,
                               moraine_error *error) {
    MR_TRY(grow(images, error));
    mr_buffer bytes = {0};
    moraine_picture *picture = NULL;
    moraine_error cause;
    moraine_status status = mr_input_read_bytes(path, &bytes, error);
    if (status == MORAINE_OK &&
        moraine_picture_open(model, bytes.data, bytes.length, &picture, &cause) != MORAINE_OK)
        status = mr_fail(error, cause.status, "%s: %s", mr_input_name(path), cause.message);
    mr_buffer_free(&bytes);
    if (picture) {
        images->attachments[images->count] = (mr_attachment){.picture = picture};
        images->pictures[images->count++] = picture;
    }
    return status;
}

static bool exists(const char *path) {
    return mr_path_examine(path, &(mr_path_facts){0});
}

moraine_status mr_attachments_add(mr_attachments *images, const moraine_model *model, const char *path,
                                  moraine_error *error) {
    for (const char *comma; !exists(path) && (comma = strchr(path, ',')); path = comma + 1)
        MR_TRY(add_file(images, model, mr_path_of("%.*s", (int)(comma - path), path).text, error));
    return add_file(images, model, path, error);
}

moraine_status mr_attachments_add_typed(mr_attachments *images, const moraine_model *model, mr_text path,
                                        moraine_error *error) {
    path = mr_trim(path);
    if (path.length > 2 && (path.data[0] == '"' || path.data[0] == '\'') &&
        path.data[path.length - 1] == path.data[0])
        path = (mr_text){path.data + 1, path.length - 2};
    if (!path.length || mr_text_is(path, "-"))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "/image takes the name of a file");
    const mr_path typed = mr_path_of("%.*s", (int)path.length, path.data);
    return add_file(images, model, mr_expand_home(typed.text).text, error);
}

void mr_attachments_truncate(mr_attachments *images, size_t count) {
    while (images->count > count)
        moraine_picture_free(images->attachments[--images->count].picture);
    images->sent = MR_MIN(images->sent, count);
}

void mr_attachments_free(mr_attachments *images) {
    mr_attachments_truncate(images, 0);
    free(images->pictures);
    free(images->attachments);
}
