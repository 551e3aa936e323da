/* The catalog: named model releases, their files, and where on the Hugging Face Hub those are. */
#ifndef MR_HUB_CATALOG_H
#define MR_HUB_CATALOG_H

#include "base/text.h"

struct json_object;

enum { MR_CATALOG_VERSION = 1, MR_RELEASE_MAX_FILES = 64 };

typedef struct mr_hub_file {
    const char *repository, *revision, *path;
    uint64_t size;
    const char *sha256; /* in lower-case hexadecimal */
} mr_hub_file;

/* Where `moraine list` may recommend a release. */
typedef enum mr_recommend { MR_RECOMMEND_NEVER, MR_RECOMMEND_ANYWHERE, MR_RECOMMEND_IN_VRAM } mr_recommend;

typedef struct mr_release {
    const char *name, *summary, *licence;
    uint64_t expert_bytes; /* 0 if it is not known what the release needs */
    uint64_t dense_bytes;  /* all but the routed experts and the n-gram table */
    mr_recommend recommend;
    const mr_hub_file *files; /* the first is a shard of the model; no two have the same name */
    size_t file_count;
} mr_release;

typedef struct mr_catalog {
    const mr_release *releases;
    size_t count;
    struct mr_catalog_part *parts;
} mr_catalog;

mr_catalog mr_catalog_builtin(void);
/* The built-in catalog with the releases in `root`, which replace those of the same name. The catalog keeps
 * a reference to `root`, which `origin` names in a message. */
moraine_status mr_catalog_read(struct json_object *root, const char *origin, mr_catalog *catalog,
                               moraine_error *error);
/* The same, for any catalog. A failure leaves it as it was. */
moraine_status mr_catalog_extend(struct json_object *root, const char *origin, mr_catalog *catalog,
                                 moraine_error *error);
void mr_catalog_free(mr_catalog *catalog);
/* Ignores case. NULL if there is none. */
const mr_release *mr_catalog_find(const mr_catalog *catalog, const char *name);

uint64_t mr_release_bytes(const mr_release *release);
/* Appends the members "name", "summary", "licence" and "files" of a release in a catalog. */
void mr_release_write(mr_buffer *json, const mr_release *release);

/* Whether a catalog may hold these. */
bool mr_catalog_is_path(const char *text);
bool mr_catalog_is_file(const mr_hub_file *file);

#endif
