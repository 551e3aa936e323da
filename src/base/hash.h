/* Hashes and keyed random numbers, the same on every machine. Not for secrets. */
#ifndef MR_BASE_HASH_H
#define MR_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* FNV-1a. */
static inline uint64_t mr_hash_bytes(const void *bytes, size_t length) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
    return hash;
}

/* The size, less one, of an open hash table that `entries`, at most 2^30, leave half empty. */
static inline uint32_t mr_table_mask(uint32_t entries) {
    uint32_t size = 2;
    while (size / 2 < entries)
        size *= 2;
    return size - 1;
}

#define MR_RANDOM_STEP 0x9e3779b97f4a7c15 /* adding it to a seed skips one number */

/* Number `index` of the SplitMix64 stream that starts from `seed`. */
static inline uint64_t mr_random_at(uint64_t seed, uint64_t index) {
    uint64_t z = seed + (index + 1) * MR_RANDOM_STEP;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

#endif
