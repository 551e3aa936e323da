/* The models folder: its SHA256SUMS lists, and the search for local copies of a file. */
#include "hub/models_dir.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_write.h"
#include "base/text.h"
#include "hub/partial.h"
#include "json/json.h"

#include <stdio.h>

/* In the form of sha256sum, which skips the heading. */
#define LIST MR_CHECKSUM_LIST
#define LIST_HEADING "# moraine-release 1\n"

enum { LINE = 512 };

mr_models_dir mr_models_dir_at(const char *folder, const mr_catalog *catalog) {
    static const mr_path_rule caches[] = {{"HF_HUB_CACHE", ""},
                                          {"HUGGINGFACE_HUB_CACHE", ""},
                                          {"HF_HOME", "/hub"},
                                          {"XDG_CACHE_HOME", "/huggingface/hub"}};
    mr_path cache = mr_path_from_environment(caches, MR_COUNT(caches)), home = mr_path_usual(MR_FOLDER_HOME);
    if (!cache.text[0] && home.text[0])
        cache = mr_path_of("%s/.cache/huggingface/hub", home.text);
    return (mr_models_dir){catalog, mr_path_of("%s", folder), cache};
}

mr_path mr_models_dir_path(const mr_models_dir *dir, const mr_release *release, const char *name) {
    return mr_path_of("%s/%s/%s", dir->folder.text, release->name, mr_path_name(name));
}

static bool has_size(const mr_path *path, const mr_hub_file *file) {
    mr_path_facts facts;
    return mr_path_examine(path->text, &facts) && facts.regular && facts.size == file->size;
}

static void format_line(const mr_hub_file *file, char line[static LINE]) {
    snprintf(line, LINE, "%s  %s\n", file->sha256, mr_path_name(file->path));
}

uint64_t mr_models_dir_verified(const mr_models_dir *dir, const mr_release *release) {
    mr_path path = mr_models_dir_path(dir, release, LIST);
    FILE *list = fopen(path.text, "rb");
    if (!list)
        return 0;
    uint64_t verified = 0;
    char line[LINE], expected[LINE];
    bool ours = fgets(line, sizeof line, list) && !strcmp(line, LIST_HEADING);
    while (ours && fgets(line, sizeof line, list)) {
        for (size_t i = 0; i < release->file_count; i++) {
            format_line(&release->files[i], expected);
            path = mr_models_dir_path(dir, release, release->files[i].path);
            verified |= (uint64_t)(!strcmp(line, expected) && has_size(&path, &release->files[i])) << i;
        }
    }
    fclose(list);
    return verified;
}

/* Frees `text`. */
static moraine_status save(const mr_models_dir *dir, const mr_release *release, const char *name,
                           mr_buffer *text, moraine_error *error) {
    mr_path path = mr_models_dir_path(dir, release, name);
    moraine_status status = text->failed ? mr_fail_memory(error, name)
                                         : mr_file_replace(path.text, text->data, text->length, error);
    mr_buffer_free(text);
    if (status == MORAINE_OK)
        mr_path_share(path.text); /* users may share the folder */
    return status;
}

moraine_status mr_models_dir_record(const mr_models_dir *dir, const mr_release *release, uint64_t verified,
                                    moraine_error *error) {
    mr_buffer text = {0};
    mr_buffer_add(&text, LIST_HEADING);
    for (size_t i = 0; i < release->file_count; i++) {
        char line[LINE];
        format_line(&release->files[i], line);
        mr_buffer_add(&text, verified >> i & 1 ? line : "");
    }
    return save(dir, release, LIST, &text, error);
}

moraine_status mr_models_dir_describe(const mr_models_dir *dir, const mr_release *release,
                                      moraine_error *error) {
    mr_buffer text = {0};
    MR_PUT(&text, "{'version': ?, 'releases': [{", MR_CATALOG_VERSION);
    mr_release_write(&text, release);
    mr_put(&text, "}]}\n");
    return save(dir, release, MR_OWN_CATALOG, &text, error);
}

bool mr_models_dir_has(const mr_models_dir *dir, const mr_release *release) {
    return (size_t)__builtin_popcountll(mr_models_dir_verified(dir, release)) == release->file_count;
}

typedef struct search {
    const mr_hub_file *file;
    bool (*take)(void *user, const char *path);
    void *user;
} search;

static bool offer(const search *s, mr_path path) {
    return has_size(&path, s->file) && s->take(s->user, path.text);
}

/* The cache names a file by its hash, or by its path where links cannot be made. */
static bool offer_from_cache(const search *s, const mr_models_dir *dir, const mr_hub_file *same) {
    const char *name = mr_path_name(same->repository);
    int owner = (int)(name - same->repository) - 1;
    if (!dir->hub_cache.text[0] || owner < 0)
        return false;
    mr_path root = mr_path_of("%s/models--%.*s--%s", dir->hub_cache.text, owner, same->repository, name);
    mr_path blob = mr_path_of("%s/blobs/%s", root.text, same->sha256);
    return offer(s, mr_path_exists(blob.text)
                        ? blob
                        : mr_path_of("%s/snapshots/%s/%s", root.text, same->revision, same->path));
}

bool mr_models_dir_find_copies(const mr_models_dir *dir, const mr_release *release, const mr_hub_file *file,
                               bool (*take)(void *user, const char *path), void *user) {
    const search s = {file, take, user};
    if (offer(&s, mr_models_dir_path(dir, release, file->path)))
        return true;
    const mr_catalog *catalog = dir->catalog;
    for (const mr_release *other = catalog->releases; other < catalog->releases + catalog->count; other++)
        for (const mr_hub_file *same = other->files; same < other->files + other->file_count; same++)
            if (!strcmp(same->sha256, file->sha256) &&
                ((same != file && offer(&s, mr_models_dir_path(dir, other, same->path))) ||
                 offer_from_cache(&s, dir, same)))
                return true;
    return false;
}

static bool take_any(void *user, const char *path) {
    (void)user, (void)path;
    return true;
}

uint64_t mr_models_dir_missing_bytes(const mr_models_dir *dir, const mr_release *release) {
    uint64_t bytes = 0;
    for (const mr_hub_file *file = release->files; file < release->files + release->file_count; file++) {
        mr_path path = mr_models_dir_path(dir, release, file->path);
        uint64_t begun = mr_partial_space(path.text);
        if (!mr_models_dir_find_copies(dir, release, file, take_any, NULL))
            bytes += file->size - MR_MIN(begun, file->size);
    }
    return bytes;
}
