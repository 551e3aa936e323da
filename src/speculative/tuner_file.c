/* Reading and writing the draft statistics, which are checked for damage and for a later version. */
#include "speculative/tuner_file.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_write.h"

#include <math.h>
#include <string.h>

#define MAGIC "MRDRAFTS"
enum { VERSION = 1, LARGEST_NUMBER = 1024 };

/* Little-endian. The first two fields are the same in any version. */
typedef struct stats_file {
    char magic[8];
    uint32_t version;
    mr_spec_stats stats;
    uint64_t checksum; /* FNV-1a of all that precedes it */
} stats_file;

_Static_assert(sizeof(stats_file) == 240 && sizeof(mr_spec_stats) == 220,
               "another layout needs another version");

static uint64_t checksum(const stats_file *contents) {
    return mr_hash_bytes(contents, offsetof(stats_file, checksum));
}

static bool is_possible(const mr_spec_stats *stats) {
    float numbers[sizeof *stats / sizeof(float)];
    memcpy(numbers, stats, sizeof numbers);
    bool possible = fabsf(stats->joint_lead) <= LARGEST_NUMBER;
    for (size_t i = 0; i < offsetof(mr_spec_stats, joint_lead) / sizeof(float); i++)
        possible &= numbers[i] >= 0 && numbers[i] <= LARGEST_NUMBER;
    return possible;
}

moraine_status mr_spec_stats_load(const char *path, mr_spec_stats *stats, moraine_error *error) {
    if (!mr_path_exists(path))
        return MORAINE_OK;
    mr_file file;
    stats_file contents = {0};
    MR_TRY(mr_file_open(&file, path, error));
    const uint64_t size = file.size;
    moraine_status status = mr_file_read(&file, file.data, MR_MIN(size, sizeof contents), &contents, error);
    mr_file_close(&file);
    MR_TRY(status);

    const bool ours = memcmp(contents.magic, MAGIC, sizeof contents.magic) == 0;
    if (ours && contents.version > VERSION)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is of version %u, and this Moraine knows %d: update it, or delete the file", path,
                       contents.version, VERSION);
    if (!ours || size != sizeof contents || contents.checksum != checksum(&contents) ||
        !is_possible(&contents.stats))
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s is damaged; deleting it loses only draft statistics",
                       path);
    *stats = contents.stats;
    return MORAINE_OK;
}

moraine_status mr_spec_stats_save(const char *path, const mr_spec_stats *stats, moraine_error *error) {
    mr_spec_stats old;
    if (mr_spec_stats_load(path, &old, error) == MORAINE_ERROR_UNSUPPORTED)
        return MORAINE_ERROR_UNSUPPORTED;
    stats_file contents = {.version = VERSION, .stats = *stats};
    memcpy(contents.magic, MAGIC, sizeof contents.magic);
    contents.checksum = checksum(&contents);
    return mr_file_replace(path, &contents, sizeof contents, error);
}
