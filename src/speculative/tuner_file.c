#include "speculative/tuner_file.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_write.h"

#include <math.h>
#include <string.h>

#define MAGIC "MRDRAFTS"
enum { VERSION = 1, LARGEST_NUMBER = 1024 };

/* Little-endian. The first two fields are the same in any version. */
typedef struct odds_file {
    char magic[8];
    uint32_t version;
    mr_spec_stats odds;
    uint64_t checksum; /* FNV-1a of all that precedes it */
} odds_file;

_Static_assert(sizeof(odds_file) == 240 && sizeof(mr_spec_stats) == 220,
               "another layout needs another version");

static uint64_t checksum(const odds_file *contents) {
    return mr_hash_bytes(contents, offsetof(odds_file, checksum));
}

static bool is_possible(const mr_spec_stats *odds) {
    float numbers[sizeof *odds / sizeof(float)];
    memcpy(numbers, odds, sizeof numbers);
    bool possible = fabsf(odds->joint_lead) <= LARGEST_NUMBER;
    for (size_t i = 0; i < offsetof(mr_spec_stats, joint_lead) / sizeof(float); i++)
        possible &= numbers[i] >= 0 && numbers[i] <= LARGEST_NUMBER;
    return possible;
}

moraine_status mr_spec_stats_load(const char *path, mr_spec_stats *odds, moraine_error *error) {
    if (!mr_path_exists(path))
        return MORAINE_OK;
    mr_file file;
    odds_file contents = {0};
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
        !is_possible(&contents.odds))
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s is damaged; deleting it loses only what was learnt",
                       path);
    *odds = contents.odds;
    return MORAINE_OK;
}

moraine_status mr_spec_stats_save(const char *path, const mr_spec_stats *odds, moraine_error *error) {
    mr_spec_stats old;
    if (mr_spec_stats_load(path, &old, error) == MORAINE_ERROR_UNSUPPORTED)
        return MORAINE_ERROR_UNSUPPORTED;
    odds_file contents = {.version = VERSION, .odds = *odds};
    memcpy(contents.magic, MAGIC, sizeof contents.magic);
    contents.checksum = checksum(&contents);
    return mr_file_replace(path, &contents, sizeof contents, error);
}
