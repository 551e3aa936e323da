/* Writes stand-ins, and reads a GGUF header from the hub in ranges that double. */
#include "hub/stand_in.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_shared.h"
#include "format/gguf_shard.h"
#include "hub/request.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_RANGE (MR_MIB / 4)
#define MAX_HEADER (256 * MR_MIB)
/* The loader looks for companions one folder up too, where it must not meet other programs' files. */
#define INNER "/files"

static moraine_status make_folder(mr_stand_ins *stand_ins, moraine_error *error) {
    uint64_t id;
    if (!mr_entropy(&id, sizeof id))
        return mr_fail(error, MORAINE_ERROR_IO, "the system gives no random bytes for a folder's name");
    stand_ins->folder =
        mr_path_of("%s/moraine-%016" PRIx64 INNER, mr_path_usual(MR_FOLDER_TEMPORARY).text, id);
    return mr_folder_create_private(stand_ins->folder.text, error);
}

static moraine_status finish_writing(int descriptor, bool sound, moraine_error *error) {
    const int failure = errno;
    if (descriptor >= 0)
        mr_descriptor_close(descriptor);
    return sound ? MORAINE_OK
                 : mr_fail(
                       error, MORAINE_ERROR_IO,
                       "cannot write a sparse file in %s: %s; set TMPDIR (TEMP on Windows) to another folder",
                       mr_path_usual(MR_FOLDER_TEMPORARY).text, strerror(failure));
}

moraine_status mr_stand_in_write(mr_stand_ins *stand_ins, const char *name, mr_text header, uint64_t size,
                                 mr_path *path, moraine_error *error) {
    if (!stand_ins->folder.text[0])
        MR_TRY(make_folder(stand_ins, error));
    *path = mr_path_of("%s/%s", stand_ins->folder.text, mr_path_name(name));
    const int descriptor = mr_descriptor_open(path->text, MR_OPEN_UPDATE);
    bool sound = descriptor >= 0 && mr_descriptor_make_sparse(descriptor, size);
    for (size_t at = 0; sound && at < header.length;) {
        const int64_t written = mr_descriptor_write(descriptor, at, header.data + at, header.length - at);
        sound = written > 0;
        at += (size_t)written;
    }
    return finish_writing(descriptor, sound, error);
}

/* ---- Where a header ends ---- */

typedef struct cursor {
    mr_text rest;
    bool cut_short;
} cursor;

static void skip(cursor *in, uint64_t count, uint64_t size) {
    in->cut_short |= count > in->rest.length / size;
    if (!in->cut_short)
        in->rest = mr_text_skip(in->rest, count * size);
}

static uint64_t number(cursor *in, size_t size) {
    uint64_t value = 0;
    skip(in, 1, size);
    if (!in->cut_short)
        memcpy(&value, in->rest.data - size, size);
    return value;
}

/* False for what is no header, too: the loader says what is wrong with that. */
static bool is_cut_short(mr_text bytes) {
    cursor in = {.rest = bytes};
    const uint64_t magic = number(&in, 4), version = number(&in, 4), tensors = number(&in, 8),
                   keys = number(&in, 8);
    if (memcmp(&magic, "GGUF", 4) != 0 || version < 2 || version > 3)
        return false;
    for (uint64_t i = 0; i < keys && !in.cut_short; i++) {
        skip(&in, number(&in, 8), 1);
        uint64_t type = number(&in, 4), count = 1;
        if (type == MR_GGUF_ARRAY) {
            type = number(&in, 4);
            count = number(&in, 8);
        }
        if (type >= MR_GGUF_TYPES || type == MR_GGUF_ARRAY)
            return false;
        if (type != MR_GGUF_STRING)
            skip(&in, count, mr_gguf_type_bytes[type]);
        for (; type == MR_GGUF_STRING && count && !in.cut_short; count--)
            skip(&in, number(&in, 8), 1);
    }
    for (uint64_t i = 0; i < tensors && !in.cut_short; i++) {
        skip(&in, number(&in, 8), 1); /* the name */
        skip(&in, number(&in, 4), 8); /* the dimensions */
        skip(&in, 1, 4 + 8);          /* the type and the offset */
    }
    return in.cut_short;
}

/* ---- Scales ---- */

typedef struct place {
    uint64_t offset, bytes;
} place;

/* Appends the place of each tensor that is one scale. Of a file that cannot be read it finds
 * none: the loader says what is wrong with that. */
static void find_scales(const char *path, mr_buffer *places) {
    mr_gguf_shard shard = {0};
    mr_tensor_list tensors = {0};
    const bool sound = mr_file_open(&shard.file, path, NULL) == MORAINE_OK &&
                       mr_gguf_shard_parse(&shard, &tensors, NULL) == MORAINE_OK;
    for (size_t i = 0; sound && i < tensors.count; i++) {
        const mr_tensor *tensor = &tensors.items[i];
        const char *suffix = strrchr(tensor->name, '.');
        const place scale = {(uint64_t)(tensor->data - shard.file.data), tensor->bytes};
        if (suffix && !strcmp(suffix, ".scale") && tensor->bytes <= sizeof(float))
            mr_buffer_append(places, (mr_text){(const char *)&scale, sizeof scale});
    }
    free(tensors.items);
    mr_gguf_shard_close(&shard);
}

/* The loader refuses a matrix whose scale is 0, as all of a stand-in's values are. Bytes of 0x3f make it
 * an ordinary number in F32, F16 and BF16. */
static moraine_status fill_scales(const char *path, moraine_error *error) {
    mr_buffer places = {0};
    find_scales(path, &places);
    const int descriptor = mr_descriptor_open(path, MR_OPEN_UPDATE);
    bool sound = descriptor >= 0 && !places.failed;
    for (size_t at = 0; sound && at < places.length; at += sizeof(place)) {
        place scale;
        memcpy(&scale, places.data + at, sizeof scale);
        sound = mr_descriptor_write(descriptor, scale.offset, "\x3f\x3f\x3f\x3f", scale.bytes) ==
                (int64_t)scale.bytes;
    }
    mr_buffer_free(&places);
    return finish_writing(descriptor, sound, error);
}

moraine_status mr_stand_in_fetch(mr_stand_ins *stand_ins, const mr_hub_file *file,
                                 const mr_hub_source *source, const moraine_options *callbacks, mr_path *path,
                                 moraine_error *error) {
    const mr_url url = mr_hub_file_url(source, file);
    const uint64_t most = MR_MIN(file->size, MAX_HEADER);
    mr_buffer header = {0};
    mr_hub_get get = {.url = url.text, .what = file->path, .body = &header};
    moraine_status status;
    do {
        get.first = get.end;
        get.end = MR_MIN(MR_MAX(2 * get.first, FIRST_RANGE), most);
        status = mr_hub_fetch(source, &get, callbacks, error);
    } while (status == MORAINE_OK && get.end < most && is_cut_short(mr_buffer_text(&header)));
    if (status == MORAINE_OK)
        status = mr_stand_in_write(stand_ins, file->path, mr_buffer_text(&header), file->size, path, error);
    mr_buffer_free(&header);
    return status == MORAINE_OK ? fill_scales(path->text, error) : status;
}

void mr_stand_in_discard(mr_path *path) {
    mr_file_discard(path->text);
    path->text[0] = '\0';
}

void mr_stand_ins_licence(const mr_stand_ins *stand_ins, char *licence, size_t capacity) {
    mr_gguf *gguf;
    mr_text name = {0};
    if (mr_gguf_open(stand_ins->model.text, &gguf, NULL) == MORAINE_OK &&
        mr_gguf_get_text(gguf, "general.license.name", &name, NULL) != MORAINE_OK)
        mr_gguf_get_text(gguf, "general.license", &name, NULL);
    bool plain = name.length && name.length < capacity;
    for (size_t i = 0; plain && i < name.length; i++)
        plain = name.data[i] >= ' ' && name.data[i] <= '~';
    name = plain ? name : mr_text_of("see the repository's page");
    snprintf(licence, capacity, "%.*s", (int)name.length, name.data);
    mr_gguf_close(gguf);
}

void mr_stand_ins_shorten(const mr_stand_ins *stand_ins, moraine_error *error) {
    const mr_path prefix = mr_path_of("%s/", stand_ins->folder.text);
    const size_t length = strlen(prefix.text);
    for (char *at; length > 1 && (at = strstr(error->message, prefix.text));)
        memmove(at, at + length, strlen(at + length) + 1);
}

static moraine_status discard(void *user, const char *name, moraine_error *error) {
    (void)error;
    mr_file_discard(mr_path_of("%s/%s", (const char *)user, name).text);
    return MORAINE_OK;
}

void mr_stand_ins_remove(mr_stand_ins *stand_ins) {
    char *folder = stand_ins->folder.text;
    if (*folder) {
        mr_folder_list(folder, discard, folder, NULL);
        mr_folder_discard(folder);
        folder[strlen(folder) - strlen(INNER)] = '\0';
        mr_folder_discard(folder);
    }
    *stand_ins = (mr_stand_ins){0};
}
