/* Loads and saves verdicts: one small file for each key, or a table in memory without a state directory. */
#include "selftest/result_file.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_write.h"
#include "base/path.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#define MAGIC "MRTESTED"
enum { VERSION = 1 };

/* selftests/KEY in the state directory. Little-endian. The first two fields are the same in any version. */
typedef struct verdict_file {
    char magic[8];
    uint32_t version, zero;
    uint64_t key;
    mr_verdict verdict;
    uint64_t checksum; /* FNV-1a of all that precedes it */
} verdict_file;

_Static_assert(sizeof(verdict_file) == 272, "another layout needs another version");

/* Those that have no directory, the latest first. */
static verdict_file unsaved[16];
static pthread_mutex_t unsaved_lock = PTHREAD_MUTEX_INITIALIZER;

uint64_t mr_verdict_key(const mr_device_info *gpu) {
    const char *const texts[] = {MORAINE_VERSION, gpu->name,           gpu->bus_id,
                                 gpu->driver,     gpu->driver_release, gpu->library ? gpu->library : ""};
    uint64_t key = gpu->kernels_digest;
    for (size_t i = 0; i < MR_COUNT(texts); i++)
        key = mr_random_at(key, mr_hash_bytes(texts[i], strlen(texts[i])));
    return key;
}

static mr_path path_of(const char *state_directory, uint64_t key) {
    return mr_path_of("%s/selftests/%016" PRIx64, state_directory, key);
}

static uint64_t checksum(const verdict_file *contents) {
    return mr_hash_bytes(contents, offsetof(verdict_file, checksum));
}

/* All zeros if it is none of ours. */
static verdict_file read_file(const char *path) {
    verdict_file contents = {0};
    mr_file file;
    if (mr_file_open(&file, path, NULL) != MORAINE_OK)
        return contents;
    const bool ours =
        mr_file_read(&file, file.data, MR_MIN(file.size, sizeof contents), &contents, NULL) == MORAINE_OK &&
        memcmp(contents.magic, MAGIC, sizeof contents.magic) == 0;
    mr_file_close(&file);
    return ours ? contents : (verdict_file){0};
}

static verdict_file find_unsaved(uint64_t key) {
    size_t i = 0;
    pthread_mutex_lock(&unsaved_lock);
    while (i + 1 < MR_COUNT(unsaved) && unsaved[i].key != key)
        i++;
    const verdict_file found = unsaved[i];
    pthread_mutex_unlock(&unsaved_lock);
    return found;
}

mr_verdict mr_verdict_load(const char *state_directory, uint64_t key) {
    const verdict_file contents = state_directory && state_directory[0]
                                      ? read_file(path_of(state_directory, key).text)
                                      : find_unsaved(key);
    const mr_verdict *verdict = &contents.verdict;
    const bool valid = contents.version == VERSION && contents.key == key &&
                       contents.checksum == checksum(&contents) && verdict->outcome <= MR_SELFTEST_CRASHED &&
                       verdict->fallbacks < 2 * MR_EAGER_MODE &&
                       verdict->failure[sizeof verdict->failure - 1] == '\0';
    return valid ? *verdict : (mr_verdict){0};
}

moraine_status mr_verdict_save(const char *state_directory, uint64_t key, const mr_verdict *verdict,
                               moraine_error *error) {
    verdict_file contents = {.version = VERSION, .key = key, .verdict = *verdict};
    memcpy(contents.magic, MAGIC, sizeof contents.magic);
    contents.checksum = checksum(&contents);
    if (!state_directory || !state_directory[0]) {
        pthread_mutex_lock(&unsaved_lock);
        memmove(unsaved + 1, unsaved, sizeof unsaved - sizeof *unsaved);
        unsaved[0] = contents;
        pthread_mutex_unlock(&unsaved_lock);
        return MORAINE_OK;
    }
    const mr_path path = path_of(state_directory, key);
    const uint32_t version = read_file(path.text).version;
    if (version > VERSION)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%.800s is of version %" PRIu32
                       ", and this Moraine knows %d: update it, or delete the file",
                       path.text, version, VERSION);
    return mr_file_replace(path.text, &contents, sizeof contents, error);
}
