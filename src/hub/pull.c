/* A pull: check the disk space, lock the folder, link local copies, and download the rest. And its undoing.
 */
#include "hub/pull.h"

#include "base/callbacks.h"
#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_shared.h"
#include "base/os_write.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DISK_RESERVE (256 * MR_MIB) /* a disk with nothing left stops other programs */
#define NOTICE "NOTICE"
#define LOCK_POLL_SECONDS 0.1

typedef struct pull {
    const mr_models_dir *dir;
    const mr_release *release;
    const moraine_options *callbacks;
    moraine_error *error;
    uint64_t verified;
    uint64_t fetched, to_fetch; /* bytes of whole files */
} pull;

static moraine_status check_space(const pull *p, uint64_t needed) {
    mr_path folder = mr_models_dir_path(p->dir, p->release, "");
    uint64_t free_bytes = mr_disk_free_bytes(folder.text);
    if (!needed || needed + DISK_RESERVE <= free_bytes)
        return MORAINE_OK;
    return mr_fail(
        p->error, MORAINE_ERROR_IO,
        "%s needs %.2f GiB more on the disk of %s, which has %.2f GiB free: make room, or name a folder "
        "on another disk with --models-dir",
        p->release->name, (double)(needed + DISK_RESERVE) / MR_GIB, p->dir->folder.text,
        (double)free_bytes / MR_GIB);
}

/* Keeps the licence's name with the files. This also creates the folders. */
static moraine_status write_notice(const pull *p) {
    mr_path path = mr_models_dir_path(p->dir, p->release, NOTICE);
    const mr_hub_file *file = p->release->files;
    char text[2048];
    snprintf(text, sizeof text, "Repository: %s\nRevision: %s\nLicence: %.400s\n", file->repository,
             file->revision, p->release->licence);
    return mr_file_replace(path.text, text, strlen(text), p->error);
}

/* One lock covers the whole folder: two pulls would only share the bandwidth, and might fetch the same
 * file. */
static moraine_status lock_models_dir(const pull *p, bool wait, int *lock) {
    mr_path path = mr_path_of("%s/.lock", p->dir->folder.text);
    *lock = mr_descriptor_open(path.text, MR_OPEN_LOCK);
    for (bool told = false; *lock < 0 || !mr_descriptor_try_lock(*lock); told = true) {
        if (errno != EWOULDBLOCK)
            return mr_fail(p->error, MORAINE_ERROR_IO, "cannot lock %s: %s", path.text, strerror(errno));
        if (!wait)
            return mr_fail(p->error, MORAINE_ERROR_IO,
                           "a pull into %s is under way: let it finish, or stop it", p->dir->folder.text);
        if (!told)
            mr_notice(p->callbacks, "waiting for another pull into %s", p->dir->folder.text);
        MR_TRY(mr_progress(p->callbacks, "Waiting", 0, 0, p->error));
        mr_sleep(LOCK_POLL_SECONDS);
    }
    return MORAINE_OK;
}

static moraine_status mark_verified(pull *p, size_t index) {
    p->verified |= (uint64_t)1 << index;
    return mr_models_dir_record(p->dir, p->release, p->verified, p->error);
}

/* ---- Copies on this machine ---- */

typedef struct reuse {
    const pull *pull;
    const mr_hub_file *file;
    mr_path destination;
    mr_path_facts rejected; /* a damaged file is offered once for each of its names */
    bool cancelled;
} reuse;

static bool is_intact(reuse *r, const char *path) {
    mr_path_facts facts;
    if (!mr_path_examine(path, &facts) ||
        (facts.index == r->rejected.index && facts.volume == r->rejected.volume))
        return false;
    int descriptor = mr_descriptor_open(path, MR_OPEN_READ);
    if (descriptor < 0)
        return false;
    mr_checksum checksum = {0};
    moraine_error problem = {.message = "its SHA-256 is not the catalog's"};
    while (checksum.done < r->file->size && !problem.status)
        if (mr_progress(r->pull->callbacks, "Checking", checksum.done, r->file->size, &problem) == MORAINE_OK)
            mr_checksum_advance(&checksum, descriptor, path, r->file->size, &problem);
    bool intact = !problem.status && mr_checksum_matches(&checksum, r->file->sha256);
    mr_checksum_free(&checksum);
    mr_descriptor_close(descriptor);
    r->cancelled = problem.status == MORAINE_CANCELLED;
    if (!intact && !r->cancelled) {
        mr_notice(r->pull->callbacks, "not using %s: %s", path, problem.message);
        r->rejected = facts;
    }
    return intact;
}

/* Makes a hard link, which survives removal of the original, or a symbolic link if that is on another
 * disk. */
static bool link_to_destination(const reuse *r, const char *path) {
    const mr_path target = mr_path_resolve(path), temporary = mr_path_of("%s.link", r->destination.text);
    mr_file_discard(temporary.text);
    bool linked = target.text[0] && mr_path_link(target.text, temporary.text) &&
                  mr_path_rename(temporary.text, r->destination.text);
    if (linked)
        mr_notice(r->pull->callbacks, "reusing %s", path);
    return linked;
}

static bool take_copy(void *user, const char *path) {
    reuse *r = user;
    return is_intact(r, path) ? !strcmp(path, r->destination.text) || link_to_destination(r, path)
                              : r->cancelled;
}

static moraine_status reuse_copy(pull *p, size_t index) {
    const mr_hub_file *file = &p->release->files[index];
    reuse r = {.pull = p, .file = file, .destination = mr_models_dir_path(p->dir, p->release, file->path)};
    if (!mr_models_dir_find_copies(p->dir, p->release, file, take_copy, &r))
        return MORAINE_OK;
    if (r.cancelled)
        return mr_fail(p->error, MORAINE_CANCELLED, "the pull was cancelled");
    mr_partial_discard(r.destination.text);
    return mark_verified(p, index);
}

/* ---- Downloads ---- */

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    const pull *p = user;
    bool overall = !strcmp(stage, "Downloading");
    return mr_progress(p->callbacks, stage, overall ? p->fetched + done : done, overall ? p->to_fetch : total,
                       NULL) == MORAINE_OK;
}

static void on_notice(void *user, const char *message) {
    mr_notice(((const pull *)user)->callbacks, "%s", message);
}

static moraine_status download_file(pull *p, const mr_hub_source *source, size_t index) {
    const mr_hub_file *file = &p->release->files[index];
    const moraine_options relay = {.user = p, .progress = on_progress, .notice = on_notice};
    mr_path destination = mr_models_dir_path(p->dir, p->release, file->path);
    mr_partial partial;
    moraine_status status = mr_partial_open(&partial, file, destination.text, p->error);
    if (status == MORAINE_OK)
        status = mr_download(source, &partial, &relay, p->error);
    mr_partial_close(&partial);
    MR_TRY(status);
    p->fetched += file->size;
    return mark_verified(p, index);
}

static moraine_status complete(pull *p, const mr_hub_source *source, bool verify) {
    const mr_release *release = p->release;
    const uint64_t listed = mr_models_dir_verified(p->dir, release);
    uint64_t needed = 0;
    p->verified = listed;
    for (size_t i = 0; i < release->file_count; i++) {
        if (listed >> i & 1 && !verify)
            continue;
        p->verified &= ~((uint64_t)1 << i);
        MR_TRY(reuse_copy(p, i));
        if (p->verified >> i & 1)
            continue;
        MR_TRY(mr_models_dir_record(p->dir, release, p->verified, p->error));
        mr_path destination = mr_models_dir_path(p->dir, release, release->files[i].path);
        uint64_t size = release->files[i].size, begun = mr_partial_space(destination.text);
        p->to_fetch += size;
        needed += size - MR_MIN(begun, size);
    }
    MR_TRY(check_space(p, needed));
    for (size_t i = 0; i < release->file_count; i++)
        if (!(p->verified >> i & 1))
            MR_TRY(download_file(p, source, i));
    return MORAINE_OK;
}

moraine_status mr_pull(const mr_models_dir *dir, const mr_release *release, const mr_hub_source *source,
                       bool verify, const moraine_options *callbacks, moraine_error *error) {
    if (!verify && mr_models_dir_has(dir, release))
        return MORAINE_OK;
    pull p = {.dir = dir, .release = release, .callbacks = callbacks, .error = error};
    MR_TRY(check_space(&p, mr_models_dir_missing_bytes(dir, release)));
    MR_TRY(write_notice(&p));
    int lock;
    moraine_status status = lock_models_dir(&p, true, &lock);
    if (status == MORAINE_OK)
        status = complete(&p, source, verify);
    if (lock >= 0)
        mr_descriptor_close(lock);
    return status;
}

/* ---- Removal ---- */

static moraine_status remove_file(const pull *p, const char *name) {
    const mr_path path = mr_models_dir_path(p->dir, p->release, name);
    mr_partial_discard(path.text);
    mr_file_discard(mr_path_of("%s.link", path.text).text);
    mr_file_discard(path.text);
    if (mr_path_exists(path.text))
        return mr_fail(p->error, MORAINE_ERROR_IO,
                       "cannot remove %s: check its folder's permissions, and stop any program that uses it",
                       path.text);
    return MORAINE_OK;
}

/* The catalog goes last, so that an interrupted removal can be repeated. */
static moraine_status remove_files(const pull *p) {
    for (size_t i = 0; i < p->release->file_count; i++)
        MR_TRY(remove_file(p, p->release->files[i].path));
    MR_TRY(remove_file(p, MR_CHECKSUM_LIST));
    MR_TRY(remove_file(p, NOTICE));
    MR_TRY(remove_file(p, MR_OWN_CATALOG));
    mr_folder_discard(mr_path_of("%s/%s", p->dir->folder.text, p->release->name).text);
    return MORAINE_OK;
}

moraine_status mr_pull_remove(const mr_models_dir *dir, const mr_release *release, moraine_error *error) {
    const pull p = {.dir = dir, .release = release, .error = error};
    int lock;
    moraine_status status = lock_models_dir(&p, false, &lock);
    if (status == MORAINE_OK)
        status = remove_files(&p);
    if (lock >= 0)
        mr_descriptor_close(lock);
    return status;
}
