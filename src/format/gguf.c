/* Finds the shards of a set and joins them. The others are found by the name that was given, never by a
 * link's target: a Hugging Face cache links to files that are named by their hash. */
#include "format/gguf_shard.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_shared.h"
#include "base/path.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHARD_PATTERN "-#####-of-#####.gguf"

enum { SHARD_SUFFIX = sizeof SHARD_PATTERN - 1, LONGEST_PATH = 4096, LONGEST_NAME = 256 };

/* ---- Names ---- */

typedef struct shard_name {
    size_t stem;            /* bytes before the suffix */
    uint32_t number, count; /* `number` is from 0 */
} shard_name;

/* A name without a sound shard suffix is the whole of a set of one. */
static shard_name parse_name(const char *path) {
    shard_name whole = {.stem = strlen(path), .count = 1};
    if (whole.stem < SHARD_SUFFIX)
        return whole;
    const char *suffix = path + whole.stem - SHARD_SUFFIX;
    for (size_t i = 0; i < SHARD_SUFFIX; i++)
        if (SHARD_PATTERN[i] == '#' ? suffix[i] < '0' || suffix[i] > '9' : suffix[i] != SHARD_PATTERN[i])
            return whole;
    char *end;
    uint32_t number = (uint32_t)strtoul(suffix + 1, &end, 10);
    uint32_t count = (uint32_t)strtoul(end + strlen("-of-"), NULL, 10);
    if (number == 0 || number > count || count > MR_GGUF_MAX_SHARDS)
        return whole;
    return (shard_name){whole.stem - SHARD_SUFFIX, number - 1, count};
}

/* Turns the name of one shard into that of another, which has the same length. */
static void renumber(char *path, uint32_t number) {
    shard_name name = parse_name(path);
    if (name.count > 1)
        sprintf(path + name.stem, "-%05u-of-%05u.gguf", number + 1, name.count);
}

bool mr_gguf_is_later_shard(const char *name) {
    return parse_name(name).number > 0;
}

typedef struct folder_search {
    const char *folder;
    bool mtp_names; /* whether the files with such names are searched, or the others */
    char first_shard[LONGEST_NAME];
} folder_search;

static moraine_status consider(void *user, const char *name, moraine_error *error) {
    folder_search *search = user;
    char first[LONGEST_NAME];
    snprintf(first, sizeof first, "%s", name);
    renumber(first, 0);
    if (mr_gguf_is_mtp_name(name) != search->mtp_names || strcmp(search->first_shard, first) == 0 ||
        mr_gguf_role_of(mr_path_of("%s/%s", search->folder, name).text) != MR_ROLE_MODEL)
        return MORAINE_OK;
    if (search->first_shard[0])
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s holds more than one model, such as %s and %s: give the file that you mean",
                       search->folder, search->first_shard, first);
    memcpy(search->first_shard, first, sizeof first);
    return MORAINE_OK;
}

/* The file that `given` stands for. */
static moraine_status resolve(const char *given, char path[static LONGEST_PATH], moraine_error *error) {
    folder_search search = {.folder = given};
    const char *separator = "";
    if (mr_is_folder(given)) {
        MR_TRY(mr_folder_list(given, consider, &search, error));
        search.mtp_names = true;
        if (!search.first_shard[0])
            MR_TRY(mr_folder_list(given, consider, &search, error));
        if (!search.first_shard[0])
            return mr_fail(error, MORAINE_ERROR_IO,
                           "%s holds no model: give a .gguf file, or the folder that it lies in", given);
        separator = given[strlen(given) - 1] == '/' ? "" : "/";
    }
    if (snprintf(path, LONGEST_PATH, "%s%s%s", given, separator, search.first_shard) >= LONGEST_PATH)
        return mr_fail(error, MORAINE_ERROR_IO, "the path %.200s... is longer than %d bytes", given,
                       LONGEST_PATH - 1);
    return MORAINE_OK;
}

/* ---- Joining ---- */

static moraine_status create(uint32_t shard_count, mr_gguf **gguf, moraine_error *error) {
    *gguf = calloc(1, sizeof **gguf);
    if (!*gguf || !((*gguf)->shards = calloc(shard_count, sizeof(mr_gguf_shard))))
        return mr_fail_memory(error, "a GGUF header");
    (*gguf)->shard_count = shard_count;
    return MORAINE_OK;
}

/* Parses a shard whose file is open, and checks that it is the one that its place says. */
static moraine_status parse_shard(mr_gguf *gguf, uint32_t number, moraine_error *error) {
    mr_gguf_shard *shard = &gguf->shards[number];
    int64_t own_number = 0, own_count = 1;
    MR_TRY(mr_gguf_shard_parse(shard, &gguf->tensors, error));
    MR_TRY(mr_gguf_shard_option(shard, "split.no", 0, MR_GGUF_MAX_SHARDS - 1, &own_number, error));
    MR_TRY(mr_gguf_shard_option(shard, "split.count", 0, MR_GGUF_MAX_SHARDS, &own_count, error));
    own_count = MR_MAX(own_count, 1); /* a merged set says 0 */
    if (own_number != number || own_count != gguf->shard_count)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s is shard %" PRId64 " of %" PRId64
                       ", but its name makes it %u of %u: give the files "
                       "their published names (NAME-00001-of-0000N.gguf and so on)",
                       shard->file.path, own_number + 1, own_count, number + 1, gguf->shard_count);
    return MORAINE_OK;
}

static int compare_tensors(const void *left, const void *right) {
    return strcmp(((const mr_tensor *)left)->name, ((const mr_tensor *)right)->name);
}

static moraine_status index_tensors(mr_gguf *gguf, moraine_error *error) {
    mr_tensor *tensors = gguf->tensors.items;
    size_t count = gguf->tensors.count;
    for (uint32_t i = 0; i < gguf->shard_count; i++) {
        int64_t total = (int64_t)count;
        MR_TRY(mr_gguf_shard_option(&gguf->shards[i], "split.tensors.count", 0, INT32_MAX, &total, error));
        if (total != (int64_t)count)
            return mr_fail(error, MORAINE_ERROR_FORMAT,
                           "%s belongs to a set of %" PRId64 " tensors, but these files hold %zu: download "
                           "all shards again, from one revision",
                           gguf->shards[i].file.path, total, count);
    }
    if (count > 0)
        qsort(tensors, count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; i < count; i++)
        if (compare_tensors(&tensors[i - 1], &tensors[i]) == 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT,
                           "tensor %s occurs twice, in %s and in %s: download all shards again, from one "
                           "revision",
                           tensors[i].name, tensors[i - 1].file->path, tensors[i].file->path);
    return MORAINE_OK;
}

static moraine_status open_files(const char *given, mr_gguf **gguf, moraine_error *error) {
    char path[LONGEST_PATH];
    MR_TRY(resolve(given, path, error));
    shard_name name = parse_name(path);
    MR_TRY(create(name.count, gguf, error));
    /* The named shard comes first, so that a mistyped path is reported as it was typed. */
    for (uint32_t i = 0; i < name.count; i++) {
        uint32_t number = (name.number + i) % name.count;
        renumber(path, number);
        moraine_error cause;
        moraine_status status = mr_file_open(&(*gguf)->shards[number].file, path, &cause);
        if (status != MORAINE_OK && name.count > 1)
            return mr_fail(error, status, "%s. It is shard %u of %u: download them all into one folder",
                           cause.message, number + 1, name.count);
        if (status != MORAINE_OK)
            return mr_fail(error, status, "%s", cause.message);
        MR_TRY(parse_shard(*gguf, number, error));
        const double changed = mr_file_changed(path);
        (*gguf)->mtime_hash ^= mr_random_at(mr_hash_bytes(&changed, sizeof changed), number);
    }
    return index_tensors(*gguf, error);
}

static moraine_status open_images(const mr_gguf_image *images, uint32_t count, mr_gguf **gguf,
                                  moraine_error *error) {
    MR_TRY(create(count, gguf, error));
    for (uint32_t i = 0; i < count; i++) {
        MR_TRY(mr_file_wrap(&(*gguf)->shards[i].file, images[i].name, images[i].data, images[i].size, error));
        MR_TRY(parse_shard(*gguf, i, error));
    }
    return index_tensors(*gguf, error);
}

static moraine_status close_if_failed(moraine_status status, mr_gguf **gguf) {
    if (status != MORAINE_OK) {
        mr_gguf_close(*gguf);
        *gguf = NULL;
    }
    return status;
}

moraine_status mr_gguf_open(const char *path, mr_gguf **gguf, moraine_error *error) {
    *gguf = NULL;
    return close_if_failed(open_files(path, gguf, error), gguf);
}

moraine_status mr_gguf_open_memory(const mr_gguf_image *images, uint32_t count, mr_gguf **gguf,
                                   moraine_error *error) {
    return close_if_failed(open_images(images, count, gguf, error), gguf);
}

void mr_gguf_close(mr_gguf *gguf) {
    if (!gguf)
        return;
    for (uint32_t i = 0; i < gguf->shard_count; i++)
        mr_gguf_shard_close(&gguf->shards[i]);
    free(gguf->shards);
    free(gguf->tensors.items);
    free(gguf);
}

/* ---- The set as a whole ---- */

const char *mr_gguf_path(const mr_gguf *gguf) {
    return gguf->shards[0].file.path;
}

const mr_file *mr_gguf_file(const mr_gguf *gguf, size_t index) {
    return gguf && index < gguf->shard_count ? &gguf->shards[index].file : NULL;
}

uint64_t mr_gguf_bytes(const mr_gguf *gguf) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < gguf->shard_count; i++)
        bytes += gguf->shards[i].file.size;
    return bytes;
}

const mr_tensor *mr_gguf_tensors(const mr_gguf *gguf, size_t *count) {
    *count = gguf->tensors.count;
    return gguf->tensors.items;
}

const mr_tensor *mr_gguf_tensor(const mr_gguf *gguf, const char *name) {
    if (gguf->tensors.count == 0)
        return NULL;
    mr_tensor wanted;
    snprintf(wanted.name, sizeof wanted.name, "%s", name);
    return bsearch(&wanted, gguf->tensors.items, gguf->tensors.count, sizeof wanted, compare_tensors);
}

uint64_t mr_gguf_mtime_hash(const mr_gguf *gguf) {
    return gguf->mtime_hash;
}

static uint64_t hash_bytes(uint64_t hash, const void *data, size_t size) {
    return mr_random_at(hash, mr_hash_bytes(data, size));
}

moraine_status mr_gguf_fingerprint(const mr_gguf *gguf, uint64_t *fingerprint, moraine_error *error) {
    enum { SAMPLED_EVERY = 13, SAMPLE_BYTES = 256 }; /* a prime, so that the samples meet every role */
    uint64_t hash = 0;
    for (size_t i = 0; i < gguf->tensors.count; i++) {
        const mr_tensor *tensor = &gguf->tensors.items[i];
        hash = hash_bytes(hash, tensor->name, strlen(tensor->name));
        hash = hash_bytes(hash, &tensor->type, sizeof tensor->type);
        hash = hash_bytes(hash, tensor->dims, sizeof tensor->dims);
        if (i % SAMPLED_EVERY == 0) {
            uint8_t sample[SAMPLE_BYTES];
            size_t size = MR_MIN(tensor->bytes, sizeof sample);
            MR_TRY(
                mr_file_read(tensor->file, tensor->data + (tensor->bytes - size) / 2, size, sample, error));
            hash = hash_bytes(hash, sample, size);
        }
    }
    *fingerprint = hash;
    return MORAINE_OK;
}
