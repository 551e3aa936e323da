/* Version 1 of the expert profile. Everything is little-endian, and the first two fields are the same in any
 * version.
 *
 *    0  8 bytes  "MRLEARNT"
 *    8  u32      version
 *   12  u32      experts
 *   16  u64      the model's fingerprint
 *   24  f32      tokens of evidence
 *   28  f32 x 3  seconds a byte: of the link, of the CPU, of the CPU for each further row
 *   40  u32 x 2  threads, best threads
 *   48  f32 x experts  probabilities
 *  end  u64      FNV-1a of all that precedes it
 */
#include "experts/policy/profile.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_write.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t MAGIC[8] = {'M', 'R', 'L', 'E', 'A', 'R', 'N', 'T'};

enum { VERSION = 1, PREAMBLE_BYTES = 12, HEADER_BYTES = 48, CHECKSUM_BYTES = 8 };

static size_t file_bytes(uint32_t experts) {
    return HEADER_BYTES + (size_t)experts * sizeof(float) + CHECKSUM_BYTES;
}

static uint64_t take(const uint8_t **at, size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++)
        value |= (uint64_t) * (*at)++ << (8 * i);
    return value;
}

static void put(uint8_t **at, uint64_t value, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        *(*at)++ = (uint8_t)(value >> (8 * i));
}

static float take_float(const uint8_t **at) {
    uint32_t bits = (uint32_t)take(at, sizeof bits);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void put_float(uint8_t **at, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    put(at, bits, sizeof bits);
}

/* 0 if the file is no profile. */
static uint32_t version_of(const mr_file *file) {
    uint8_t preamble[PREAMBLE_BYTES];
    if (file->size < sizeof preamble ||
        mr_file_read(file, file->data, sizeof preamble, preamble, NULL) != MORAINE_OK ||
        memcmp(preamble, MAGIC, sizeof MAGIC) != 0)
        return 0;
    const uint8_t *at = preamble + sizeof MAGIC;
    return (uint32_t)take(&at, sizeof(uint32_t));
}

static moraine_status refuse_newer(const char *path, uint32_t version, moraine_error *error) {
    if (version <= VERSION)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                   "%s is a profile of version %" PRIu32
                   ", and this Moraine knows %d: update it, or delete the file",
                   path, version, VERSION);
}

static moraine_status refuse_file(const char *path, const char *problem, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT, "%s %s; deleting it loses only expert statistics", path,
                   problem);
}

static bool within(float value, float max) {
    return value >= 0 && value <= max;
}

/* `bytes` has the size for `experts`. A failure leaves `profile` as it was. */
static moraine_status decode(const char *path, const uint8_t *bytes, uint32_t experts,
                             mr_expert_profile *profile, moraine_error *error) {
    size_t checked = file_bytes(experts) - CHECKSUM_BYTES;
    const uint8_t *at = bytes + checked;
    if (take(&at, CHECKSUM_BYTES) != mr_hash_bytes(bytes, checked))
        return refuse_file(path, "is damaged: its checksum is wrong", error);

    at = bytes + PREAMBLE_BYTES;
    mr_expert_profile read = *profile;
    const uint64_t listed = take(&at, sizeof(uint32_t));
    read.fingerprint = take(&at, sizeof(uint64_t));
    read.tokens = take_float(&at);
    read.rates.link_seconds_per_byte = take_float(&at);
    read.rates.cpu_seconds_per_byte = take_float(&at);
    read.rates.cpu_seconds_per_pick_byte = take_float(&at);
    read.rates.threads = (uint32_t)take(&at, sizeof(uint32_t));
    read.rates.best_threads = (uint32_t)take(&at, sizeof(uint32_t));
    if (listed != experts || read.fingerprint != profile->fingerprint)
        return refuse_file(path, "is the profile of another model", error);

    bool sound = within(read.tokens, FLT_MAX) && within(read.rates.link_seconds_per_byte, FLT_MAX) &&
                 within(read.rates.cpu_seconds_per_byte, FLT_MAX) &&
                 within(read.rates.cpu_seconds_per_pick_byte, FLT_MAX);
    for (uint32_t e = 0; e < experts; e++)
        sound &= within(take_float(&at), 1);
    if (!sound)
        return refuse_file(path, "is damaged: it holds impossible numbers", error);

    at = bytes + HEADER_BYTES + read.before * sizeof(float);
    for (uint32_t e = 0; e < read.experts && read.before + e < experts; e++)
        read.probabilities[e] = take_float(&at);
    *profile = read;
    return MORAINE_OK;
}

static moraine_status load(const mr_file *file, mr_expert_profile *profile, moraine_error *error) {
    uint32_t version = version_of(file);
    if (version == 0)
        return refuse_file(file->path, "is not a profile of Moraine's", error);
    MR_TRY(refuse_newer(file->path, version, error));
    const uint32_t own = profile->before + profile->experts + profile->after;
    uint32_t experts = own;
    for (uint32_t layers = 1; layers <= 2; layers++) { /* of ids, that an MTP layer takes */
        const uint32_t mtp = layers * profile->per_layer;
        if (file->size == file_bytes(own + mtp))
            experts = own + mtp;
        else if (mtp < own && file->size == file_bytes(own - mtp))
            experts = own - mtp;
    }
    size_t size = file_bytes(experts);
    if (file->size != size)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s has %" PRIu64
                       " bytes, but a profile of this model has %zu; deleting it loses only expert "
                       "statistics",
                       file->path, file->size, size);

    uint8_t *bytes = malloc(size);
    if (!bytes)
        return mr_fail_memory(error, "a profile");
    moraine_status status = mr_file_read(file, file->data, size, bytes, error);
    if (status == MORAINE_OK)
        status = decode(file->path, bytes, experts, profile, error);
    free(bytes);
    return status;
}

moraine_status mr_expert_profile_load(const char *path, mr_expert_profile *profile, bool *found,
                                      moraine_error *error) {
    *found = false;
    if (!mr_path_exists(path))
        return MORAINE_OK;
    mr_file file;
    MR_TRY(mr_file_open(&file, path, error));
    moraine_status status = load(&file, profile, error);
    mr_file_close(&file);
    *found = status == MORAINE_OK;
    return status;
}

static void encode(const mr_expert_profile *profile, uint8_t *bytes) {
    memcpy(bytes, MAGIC, sizeof MAGIC);
    uint8_t *at = bytes + sizeof MAGIC;
    put(&at, VERSION, sizeof(uint32_t));
    put(&at, profile->experts, sizeof(uint32_t));
    put(&at, profile->fingerprint, sizeof(uint64_t));
    put_float(&at, profile->tokens);
    put_float(&at, profile->rates.link_seconds_per_byte);
    put_float(&at, profile->rates.cpu_seconds_per_byte);
    put_float(&at, profile->rates.cpu_seconds_per_pick_byte);
    put(&at, profile->rates.threads, sizeof(uint32_t));
    put(&at, profile->rates.best_threads, sizeof(uint32_t));
    for (uint32_t e = 0; e < profile->experts; e++)
        put_float(&at, profile->probabilities[e]);
    put(&at, mr_hash_bytes(bytes, (size_t)(at - bytes)), CHECKSUM_BYTES);
}

static moraine_status save(const char *path, const mr_expert_profile *profile, moraine_error *error) {
    if (mr_path_exists(path)) {
        mr_file old;
        MR_TRY(mr_file_open(&old, path, error));
        uint32_t version = version_of(&old);
        mr_file_close(&old);
        MR_TRY(refuse_newer(path, version, error));
    }
    size_t size = file_bytes(profile->experts);
    uint8_t *bytes = malloc(size);
    if (!bytes)
        return mr_fail_memory(error, "a profile");
    encode(profile, bytes);
    moraine_status status = mr_file_replace(path, bytes, size, error);
    free(bytes);
    return status;
}

moraine_status mr_expert_profile_save(const char *path, const mr_expert_profile *profile,
                                      moraine_error *error) {
    if (!profile->before && !profile->after)
        return save(path, profile, error);
    mr_expert_profile whole = *profile;
    whole.experts += whole.before + whole.after;
    whole.before = whole.after = 0;
    if (!(whole.probabilities = calloc(whole.experts, sizeof *whole.probabilities)))
        return mr_fail_memory(error, "a profile");
    mr_expert_profile_load(path, &whole, &(bool){false}, NULL); /* one that cannot be read is replaced */
    memcpy(whole.probabilities + profile->before, profile->probabilities,
           profile->experts * sizeof *whole.probabilities);
    whole.tokens = profile->tokens;
    if (!profile->before)
        whole.rates = profile->rates;
    const moraine_status status = save(path, &whole, error);
    free(whole.probabilities);
    return status;
}
