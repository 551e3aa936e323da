/* Looks up releases, and reads further ones from a JSON catalog. Names and paths end up in file names and
 * URLs, so each is validated here. */
#include "hub/catalog.h"

#include "base/numbers.h"
#include "base/path.h"
#include "json/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-+"
#define MAX_BYTES ((int64_t)1 << 46)

enum { MAX_NAME_LENGTH = 200, MAX_RELEASES = 1000 };

/* What one call of mr_catalog_extend has added. The files follow the releases. */
typedef struct mr_catalog_part {
    struct mr_catalog_part *earlier;
    json_object *root;
    mr_release releases[];
} mr_catalog_part;

const mr_release *mr_catalog_find(const mr_catalog *catalog, const char *name) {
    for (size_t i = 0; i < catalog->count; i++)
        if (!strcasecmp(catalog->releases[i].name, name))
            return &catalog->releases[i];
    return NULL;
}

uint64_t mr_release_bytes(const mr_release *release) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < release->file_count; i++)
        bytes += release->files[i].size;
    return bytes;
}

void mr_release_write(mr_buffer *json, const mr_release *release) {
    MR_PUT(json, ", 'name': ?, 'summary': ?, 'licence': ?, 'files': [", release->name, release->summary,
           release->licence);
    for (const mr_hub_file *file = release->files; file < release->files + release->file_count; file++)
        MR_PUT(json, ", {'repository': ?, 'revision': ?, 'path': ?, 'size': ?, 'sha256': ?}",
               file->repository, file->revision, file->path, file->size, file->sha256);
    mr_put(json, "]");
}

void mr_catalog_free(mr_catalog *catalog) {
    for (mr_catalog_part *part = catalog->parts, *earlier; part; part = earlier) {
        earlier = part->earlier;
        json_object_put(part->root);
        free(part);
    }
    *catalog = (mr_catalog){0};
}

/* Plain names between slashes, of which none is hidden or leads upward. */
bool mr_catalog_is_path(const char *text) {
    for (const char *part = text;; part++) {
        size_t length = strspn(part, PLAIN);
        if (length == 0 || length > MAX_NAME_LENGTH || *part == '.' || *part == '-')
            return false;
        part += length;
        if (*part != '/')
            return !*part && part - text < 4 * MAX_NAME_LENGTH;
    }
}

static bool is_name(const char *text) {
    return mr_catalog_is_path(text) && !strchr(text, '/');
}

static bool is_gguf_path(const char *text) {
    return mr_catalog_is_path(text) && strrchr(text, '.') && !strcmp(strrchr(text, '.'), ".gguf");
}

static bool is_sha256(const char *text) {
    return strlen(text) == 64 && strspn(text, "0123456789abcdef") == 64;
}

bool mr_catalog_is_file(const mr_hub_file *file) {
    return is_gguf_path(file->path) && is_sha256(file->sha256) && file->size && file->size <= MAX_BYTES;
}

static bool is_line(const char *text) {
    return !strpbrk(text, "\n\r");
}

typedef struct reader {
    char location[600]; /* for messages */
    moraine_error *error;
} reader;

static moraine_status refuse(const reader *r, const char *key, const char *expected) {
    return mr_fail(r->error, MORAINE_ERROR_FORMAT, "%s: \"%s\" must be %s", r->location, key, expected);
}

/* Leaves `*value` alone if the key is missing, which is a failure if that leaves it NULL. */
static moraine_status read_text(const reader *r, json_object *object, const char *key,
                                bool (*is_valid)(const char *), const char *expected, const char **value) {
    json_object *member = json_object_object_get(object, key);
    if (member)
        *value = mr_json_text(member).data;
    return *value && is_valid(*value) ? MORAINE_OK : refuse(r, key, expected);
}

/* A missing key counts as 0. */
static moraine_status read_bytes(const reader *r, json_object *object, const char *key, int64_t min,
                                 uint64_t *bytes) {
    json_object *member = json_object_object_get(object, key);
    int64_t value = !member                                      ? 0
                    : json_object_is_type(member, json_type_int) ? json_object_get_int64(member)
                                                                 : -1;
    *bytes = (uint64_t)value;
    return value >= min && value <= MAX_BYTES ? MORAINE_OK : refuse(r, key, "a whole number of bytes");
}

static size_t list_length(json_object *object, const char *key) {
    return mr_json_count(json_object_object_get(object, key));
}

static json_object *list_item(json_object *object, const char *key, size_t index) {
    return json_object_array_get_idx(json_object_object_get(object, key), index);
}

static moraine_status read_file(const reader *r, json_object *release, json_object *object,
                                mr_hub_file *file) {
    json_object *source = json_object_object_get(object, "repository") ? object : release;
    MR_TRY(read_text(r, source, "repository", mr_catalog_is_path, "as in owner/name", &file->repository));
    source = json_object_object_get(object, "revision") ? object : source;
    MR_TRY(read_text(r, source, "revision", is_name, "a commit, a tag or a branch", &file->revision));
    MR_TRY(read_text(r, object, "path", is_gguf_path,
                     "the path of a .gguf file in the repository, of letters, digits and ._-+/",
                     &file->path));
    MR_TRY(read_text(r, object, "sha256", is_sha256, "64 hexadecimal digits in lower case", &file->sha256));
    return read_bytes(r, object, "size", 1, &file->size);
}

static moraine_status read_release(const reader *r, json_object *object, mr_release *release,
                                   mr_hub_file files[static MR_RELEASE_MAX_FILES]) {
    *release = (mr_release){.summary = "", .files = files, .file_count = list_length(object, "files")};
    MR_TRY(read_text(r, object, "name", is_name, "a word of letters, digits and ._-+", &release->name));
    MR_TRY(read_text(r, object, "summary", is_line, "a line of text", &release->summary));
    MR_TRY(read_text(r, object, "licence", is_line, "the licence's name", &release->licence));
    MR_TRY(read_bytes(r, object, "expert_bytes", 0, &release->expert_bytes));
    MR_TRY(read_bytes(r, object, "dense_bytes", 0, &release->dense_bytes));
    if (release->file_count == 0 || release->file_count > MR_RELEASE_MAX_FILES)
        return refuse(r, "files", "a list of 1 to 64 files");
    for (size_t i = 0; i < release->file_count; i++) {
        MR_TRY(read_file(r, object, list_item(object, "files", i), &files[i]));
        for (size_t before = 0; before < i; before++)
            if (!strcmp(mr_path_name(files[before].path), mr_path_name(files[i].path)))
                return refuse(r, "files", "a list of files with different names");
    }
    return MORAINE_OK;
}

static moraine_status read_releases(json_object *root, const char *origin, mr_release *releases,
                                    mr_hub_file *files, mr_catalog *catalog, moraine_error *error) {
    const mr_catalog before = *catalog;
    reader r = {.error = error};
    *catalog = (mr_catalog){.releases = releases};
    for (size_t i = 0; i < list_length(root, "releases"); i++, catalog->count++) {
        snprintf(r.location, sizeof r.location, "%.500s, release %zu", origin, i + 1);
        MR_TRY(
            read_release(&r, list_item(root, "releases", i), &releases[i], files + i * MR_RELEASE_MAX_FILES));
        if (mr_catalog_find(catalog, releases[i].name))
            return refuse(&r, "name", "different from those before");
    }
    for (size_t i = 0; i < before.count; i++)
        if (!mr_catalog_find(catalog, before.releases[i].name))
            releases[catalog->count++] = before.releases[i];
    return MORAINE_OK;
}

moraine_status mr_catalog_extend(json_object *root, const char *origin, mr_catalog *catalog,
                                 moraine_error *error) {
    json_object *version = json_object_object_get(root, "version");
    size_t count = list_length(root, "releases"), capacity = count + catalog->count;
    if (!json_object_is_type(version, json_type_int) || json_object_get_int64(version) != MR_CATALOG_VERSION)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: \"version\" must be %d, the one that this Moraine reads", origin,
                       MR_CATALOG_VERSION);
    if (count == 0 || count > MAX_RELEASES)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: \"releases\" must be a list of 1 to %d releases",
                       origin, MAX_RELEASES);
    mr_catalog_part *part = calloc(1, sizeof *part + capacity * sizeof(mr_release) +
                                          count * MR_RELEASE_MAX_FILES * sizeof(mr_hub_file));
    if (!part)
        return mr_fail_memory(error, "the catalog");
    mr_catalog extended = *catalog;
    const moraine_status status = read_releases(root, origin, part->releases,
                                                (mr_hub_file *)(part->releases + capacity), &extended, error);
    if (status != MORAINE_OK) {
        free(part);
        return status;
    }
    part->earlier = catalog->parts;
    part->root = json_object_get(root);
    *catalog = (mr_catalog){extended.releases, extended.count, part};
    return MORAINE_OK;
}

moraine_status mr_catalog_read(json_object *root, const char *origin, mr_catalog *catalog,
                               moraine_error *error) {
    *catalog = mr_catalog_builtin();
    const moraine_status status = mr_catalog_extend(root, origin, catalog, error);
    if (status != MORAINE_OK)
        *catalog = (mr_catalog){0};
    return status;
}
