/* Lists a repository through the Hub's API, and chooses among its files by llama.cpp's rules. */
#include "hub/repository.h"

#include "base/numbers.h"
#include "base/path.h"
#include "hub/request.h"
#include "json/json.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define SHARD_SUFFIX "-00001-of-00000.gguf"

enum { MAX_PAGES = 100, MAX_SHARDS = MR_RELEASE_MAX_FILES - 2, MTP_SIZE_DIVISOR = 2 };

moraine_status mr_repository_parse(const char *text, const char *file, mr_repository_choice *choice,
                                   moraine_error *error) {
    static const char *const sites[] = {"https://huggingface.co/", "huggingface.co/", "hf.co/"};
    for (size_t i = 0; i < MR_COUNT(sites); i++)
        text += strncmp(text, sites[i], strlen(sites[i])) ? 0 : strlen(sites[i]);
    const int length = (int)strcspn(text, ":"), owner = (int)strcspn(text, "/");
    const char *quant = text[length] && strcmp(text + length, ":latest") != 0 ? text + length + 1 : "";
    *choice = (mr_repository_choice){.file = file};
    snprintf(choice->repository, sizeof choice->repository, "%.*s", length, text);
    snprintf(choice->quant, sizeof choice->quant, "%s", quant);
    const char *variant = file ? file : quant;
    const bool fits = owner < length && strlen(quant) < sizeof choice->quant &&
                      (size_t)snprintf(choice->name, sizeof choice->name, "%.*s--%.*s%s%.*s", owner, text,
                                       length - owner - 1, text + owner + 1, *variant ? "--" : "",
                                       (int)(file && strrchr(file, '.') ? (size_t)(strrchr(file, '.') - file)
                                                                        : strlen(variant)),
                                       variant) < sizeof choice->name;
    for (char *slash; (slash = strchr(choice->name, '/'));)
        *slash = '-';
    if (!fits || !mr_catalog_is_path(choice->repository) || strchr(choice->repository + owner + 1, '/') ||
        strchr(quant, '/') || !mr_catalog_is_path(choice->name))
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "a repository is named as USER/REPO or USER/REPO:QUANT, and its file with letters, digits "
            "and ._-+/, not as '%s%s%s'",
            text, file ? " " : "", file ? file : "");
    return MORAINE_OK;
}

/* ---- The list of files ---- */

typedef struct listing {
    const mr_repository_choice *choice;
    const mr_hub_source *source;
    const moraine_options *callbacks;
    moraine_error *error;
} listing;

static moraine_status get_json(const listing *s, const char *url, json_object **root,
                               mr_hub_headers *headers) {
    mr_buffer body = {0};
    mr_hub_get get = {.url = url, .what = s->choice->repository, .body = &body};
    moraine_status status = mr_hub_fetch(s->source, &get, s->callbacks, s->error);
    *root = NULL;
    if (status == MORAINE_OK && mr_json_parse(mr_buffer_text(&body), "", root, NULL) != MORAINE_OK)
        status =
            mr_fail(s->error, MORAINE_ERROR_FORMAT,
                    "the hub's list of %s is not JSON: a mirror, a proxy or a login page may be in the way",
                    get.what);
    *headers = get.headers;
    mr_buffer_free(&body);
    return status;
}

static const char *text_of(json_object *object, const char *key) {
    const char *text = mr_json_text(json_object_object_get(object, key)).data;
    return text ? text : "";
}

static moraine_status read_revision(const listing *s, mr_repository *repository) {
    mr_url url;
    json_object *root;
    snprintf(url.text, sizeof url.text, "%s/api/models/%s/refs", s->source->endpoint, s->choice->repository);
    MR_TRY(get_json(s, url.text, &root, &(mr_hub_headers){0}));
    json_object *branches = json_object_object_get(root, "branches");
    for (size_t i = 0; i < mr_json_count(branches); i++) {
        json_object *branch = json_object_array_get_idx(branches, i);
        if (i == 0 || !strcmp(text_of(branch, "name"), "main"))
            snprintf(repository->revision, sizeof repository->revision, "%s",
                     text_of(branch, "targetCommit"));
    }
    json_object_put(root);
    const char *revision = repository->revision;
    if (!*revision || revision[strspn(revision, "0123456789abcdef")])
        return mr_fail(s->error, MORAINE_ERROR_FORMAT, "the hub names no commit of %s",
                       s->choice->repository);
    return MORAINE_OK;
}

/* Link: <URL>; rel="next". Only its query is used, so that the token goes to the endpoint alone. */
static mr_text next_query(const char *link) {
    const char *relation = strstr(link, "rel=\"next\""), *query = NULL;
    for (const char *at = link; relation && at < relation; at++)
        query = *at == '?' ? at + 1 : query;
    return (mr_text){query, query ? strcspn(query, ">") : 0};
}

static moraine_status read_tree(const listing *s, mr_repository *repository) {
    mr_hub_headers headers;
    mr_text query = mr_text_of("recursive=true");
    for (int page = 0; query.length; page++, query = next_query(headers.link)) {
        if (page == MAX_PAGES)
            return mr_fail(s->error, MORAINE_ERROR_FORMAT, "the list of %s does not end",
                           s->choice->repository);
        mr_url url;
        json_object *list;
        snprintf(url.text, sizeof url.text, "%s/api/models/%s/tree/%s?%.*s", s->source->endpoint,
                 s->choice->repository, repository->revision, (int)query.length, query.data);
        MR_TRY(get_json(s, url.text, &list, &headers));
        mr_hub_file *files =
            realloc(repository->files, (repository->count + mr_json_count(list) + 1) * sizeof *files);
        repository->files = files ? files : repository->files;
        if (!files || json_object_array_add(repository->entries, list)) {
            json_object_put(list);
            return mr_fail_memory(s->error, "a repository's list");
        }
        for (size_t i = 0; i < mr_json_count(list); i++) {
            json_object *entry = json_object_array_get_idx(list, i);
            const mr_hub_file file = {s->choice->repository, repository->revision, text_of(entry, "path"),
                                      json_object_get_uint64(json_object_object_get(entry, "size")),
                                      text_of(json_object_object_get(entry, "lfs"), "oid")};
            if (mr_catalog_is_file(&file))
                files[repository->count++] = file;
        }
    }
    return MORAINE_OK;
}

moraine_status mr_repository_list(const mr_repository_choice *choice, const mr_hub_source *source,
                                  const moraine_options *callbacks, mr_repository *repository,
                                  moraine_error *error) {
    const listing s = {choice, source, callbacks, error};
    *repository = (mr_repository){.entries = json_object_new_array()};
    if (!repository->entries)
        return mr_fail_memory(error, "a repository's list");
    MR_TRY(read_revision(&s, repository));
    return read_tree(&s, repository);
}

void mr_repository_free(mr_repository *repository) {
    json_object_put(repository->entries);
    free(repository->files);
}

/* ---- The choice ---- */

/* Whether `word` stands between separators, in any case: F16 is not in BF16. */
static bool has_word(const char *path, const char *word) {
    for (const char *at = path; *at; at++)
        if ((at == path || strchr("-./", at[-1])) && !strncasecmp(at, word, strlen(word)) &&
            at[strlen(word)] && strchr("-./", at[strlen(word)]))
            return true;
    return false;
}

/* Where -NNNNN-of-NNNNN.gguf starts, or NULL. */
static const char *shard_suffix(const char *path) {
    if (strlen(path) < strlen(SHARD_SUFFIX))
        return NULL;
    const char *suffix = path + strlen(path) - strlen(SHARD_SUFFIX);
    for (size_t i = 0; SHARD_SUFFIX[i]; i++)
        if (isdigit(SHARD_SUFFIX[i]) ? !isdigit((unsigned char)suffix[i]) : suffix[i] != SHARD_SUFFIX[i])
            return NULL;
    return suffix;
}

static bool may_be_model(const char *path) {
    static const char *const others[] = {"mmproj", "dflash-", "eagle3-", "dspark-"};
    const char *name = mr_path_name(path), *suffix = shard_suffix(name);
    for (size_t i = 0; i < MR_COUNT(others); i++)
        if (strstr(name, others[i]))
            return false;
    return strncmp(name, "mtp-", 4) != 0 && (!suffix || !strncmp(suffix, SHARD_SUFFIX, strlen("-00001")));
}

static bool names_imatrix(const char *path) {
    return strstr(mr_path_name(path), "imatrix") != NULL;
}

/* MTP in a name means either the layer alone or a model that includes it, and imatrix either the matrix or a
 * quantisation made with it. So such files are only a last resort. */
static const mr_hub_file *find_quant(const mr_repository *repository, const char *quant, bool last_resort) {
    for (const mr_hub_file *f = repository->files; f < repository->files + repository->count; f++)
        if (may_be_model(f->path) && (*quant ? has_word(f->path, quant) : !names_imatrix(f->path)) &&
            (last_resort || !(has_word(f->path, "mtp") || names_imatrix(f->path))))
            return f;
    return NULL;
}

static const mr_hub_file *find_path(const mr_repository *repository, const char *path) {
    for (const mr_hub_file *f = repository->files; f < repository->files + repository->count; f++)
        if (!strcmp(f->path, path))
            return f;
    return NULL;
}

static const mr_hub_file *choose(const mr_repository *repository, const mr_repository_choice *choice) {
    static const char *const defaults[] = {"Q4_K_M", "Q8_0", ""};
    const mr_hub_file *found = choice->file ? find_path(repository, choice->file) : NULL;
    for (size_t i = 0; !choice->file && !found && i < 2 * MR_COUNT(defaults); i++)
        found = find_quant(repository, *choice->quant ? choice->quant : defaults[i % MR_COUNT(defaults)],
                           i >= MR_COUNT(defaults));
    return found;
}

static moraine_status refuse_choice(const mr_repository *repository, const mr_repository_choice *choice,
                                    moraine_error *error) {
    char quants[300] = "";
    for (const mr_hub_file *f = repository->files; f < repository->files + repository->count; f++) {
        const char *name = mr_path_name(f->path),
                   *end = shard_suffix(name) ? shard_suffix(name) : strrchr(name, '.');
        const char *start = end;
        while (start > name && !strchr("-.", start[-1]))
            start--;
        if (may_be_model(f->path) && !names_imatrix(f->path))
            snprintf(strchr(quants, 0), sizeof quants - strlen(quants), " %.*s", (int)(end - start), start);
    }
    if (!*quants)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s has no model in GGUF: look for a repository named like %s-GGUF",
                       choice->repository, mr_path_name(choice->repository));
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s has no %s, but has:%s", choice->repository,
                   choice->file ? choice->file : choice->quant, quants);
}

moraine_status mr_repository_find_model(const mr_repository *repository, const mr_repository_choice *choice,
                                        mr_hub_file files[static MR_RELEASE_MAX_FILES], size_t *count,
                                        moraine_error *error) {
    const mr_hub_file *chosen = choose(repository, choice);
    if (!chosen)
        return refuse_choice(repository, choice, error);
    const char *suffix = shard_suffix(chosen->path);
    files[0] = *chosen;
    *count = suffix ? strtoul(suffix + strlen("-00001-of-"), NULL, 10) : 1;
    if (*count == 0 || *count > MAX_SHARDS)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED, "%s has %zu shards, and Moraine downloads 1 to %d",
                       chosen->path, *count, MAX_SHARDS);
    for (size_t i = 0; suffix && i < *count; i++) {
        const mr_path path =
            mr_path_of("%.*s-%05zu-of-%05zu.gguf", (int)(suffix - chosen->path), chosen->path, i + 1, *count);
        const mr_hub_file *shard = find_path(repository, path.text);
        if (!shard)
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s lacks the shard %s: choose another quantisation",
                           choice->repository, path.text);
        files[i] = *shard;
    }
    return MORAINE_OK;
}

/* The length of the file's folder if that holds the model, or is MTP/ in such a folder; otherwise -1. */
static int depth_of(const mr_hub_file *file, const mr_release *model) {
    size_t length = (size_t)(mr_path_name(file->path) - file->path);
    if (length >= 4 && !strncasecmp(file->path + length - 4, "MTP/", 4))
        length -= 4;
    return strncmp(file->path, model->files[0].path, length) ? -1 : (int)length;
}

static bool may_be_companion(const mr_hub_file *file, const mr_release *model, mr_companion kind) {
    for (size_t i = 0; i < model->file_count; i++)
        if (!strcmp(mr_path_name(model->files[i].path), mr_path_name(file->path)))
            return false;
    if (depth_of(file, model) < 0 || shard_suffix(file->path))
        return false;
    return kind == MR_COMPANION_VISION
               ? strstr(mr_path_name(file->path), "mmproj") != NULL
               : has_word(file->path, "mtp") && file->size < mr_release_bytes(model) / MTP_SIZE_DIVISOR;
}

/* The nearest is best. Then, since only an encoder's rounding can change an answer, one in 16 bits; then the
 * smallest. */
static bool is_better(const mr_hub_file *a, const mr_hub_file *b, const mr_release *model,
                      mr_companion kind) {
    const bool a_16 = has_word(a->path, "BF16") || has_word(a->path, "F16"),
               b_16 = has_word(b->path, "BF16") || has_word(b->path, "F16");
    if (depth_of(a, model) != depth_of(b, model))
        return depth_of(a, model) > depth_of(b, model);
    if (kind == MR_COMPANION_VISION && a_16 != b_16)
        return a_16;
    return a->size != b->size ? a->size < b->size : a < b;
}

const mr_hub_file *mr_repository_next_companion(const mr_repository *repository, const mr_release *model,
                                                mr_companion kind, const mr_hub_file *previous) {
    const mr_hub_file *best = NULL;
    for (const mr_hub_file *f = repository->files; f < repository->files + repository->count; f++)
        if (may_be_companion(f, model, kind) && (!previous || is_better(previous, f, model, kind)) &&
            (!best || is_better(f, best, model, kind)))
            best = f;
    return best;
}
