/* The folder of downloaded models. Each release has a folder there, with its files under their own names and
 * a list, SHA256SUMS, of those that have been checked. Releases share a file through hard links, so removing
 * a folder frees just what no other uses. */
#ifndef MR_HUB_MODELS_DIR_H
#define MR_HUB_MODELS_DIR_H

#include "base/path.h"
#include "hub/catalog.h"

typedef struct mr_models_dir {
    const mr_catalog *catalog;
    mr_path folder;
    mr_path hub_cache; /* that of Hugging Face's tools; may be empty */
} mr_models_dir;

#define MR_CHECKSUM_LIST "SHA256SUMS"
/* In the folder of a release that came by -hf: a catalog of that release alone. */
#define MR_OWN_CATALOG "catalog.json"

mr_models_dir mr_models_dir_at(const char *folder, const mr_catalog *catalog);
/* `name` may be a path in a repository, of which only the last part counts. */
mr_path mr_models_dir_path(const mr_models_dir *dir, const mr_release *release, const char *name);

/* Bit i is set if file i is there and has been checked. */
uint64_t mr_models_dir_verified(const mr_models_dir *dir, const mr_release *release);
moraine_status mr_models_dir_record(const mr_models_dir *dir, const mr_release *release, uint64_t verified,
                                    moraine_error *error);
bool mr_models_dir_has(const mr_models_dir *dir, const mr_release *release);
/* Writes MR_OWN_CATALOG. */
moraine_status mr_models_dir_describe(const mr_models_dir *dir, const mr_release *release,
                                      moraine_error *error);

/* Calls `take` with each local file that may be `file`, judging by location and size, until it returns true:
 * first the file's own path, then other releases and the Hugging Face cache. Returns whether one was
 * taken. */
bool mr_models_dir_find_copies(const mr_models_dir *dir, const mr_release *release, const mr_hub_file *file,
                               bool (*take)(void *user, const char *path), void *user);
/* The bytes that a pull would download, assuming that the local copies are intact. */
uint64_t mr_models_dir_missing_bytes(const mr_models_dir *dir, const mr_release *release);

#endif
