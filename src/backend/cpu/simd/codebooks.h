/* The entries of the formats that have a codebook. A whole block's indices are worked out before the first is
 * used: with AVX2, a step that waits for its own takes half as long again. */
#ifndef MR_BACKEND_CPU_SIMD_CODEBOOKS_H
#define MR_BACKEND_CPU_SIMD_CODEBOOKS_H

#include "backend/cpu/simd/unpack.h"

/* A lane of a step has two entries of 8 values, or four of 4. */
typedef struct block_indices {
    vu steps[256 / STEP][4];
} block_indices;

/* NULL unless the type's entries have 8 values. */
MR_INLINE const uint64_t *long_entries_of(mr_type type) {
    switch (type) {
    case MR_IQ2_XXS:
        return mr_codebook_iq2_xxs;
    case MR_IQ2_XS:
        return mr_codebook_iq2_xs;
    case MR_IQ2_S:
        return mr_codebook_iq2_s;
    case MR_IQ1_S:
    case MR_IQ1_M:
        return mr_codebook_iq1;
    default:
        return NULL;
    }
}

MR_INLINE const uint32_t *short_entries_of(mr_type type) {
    return type == MR_IQ3_XXS ? mr_codebook_iq3_xxs : type == MR_IQ3_S ? mr_codebook_iq3_s : NULL;
}

/* Each index has a byte of `low`, and `bits` more from `high`, where the second's are `apart` above the
 * first's. */
MR_INLINE void prepare_two(vu low, vu high, int bits, int apart, vu pair[2]) {
    const uint32_t mask = ((1U << bits) - 1) << 8;
    v_prepare_lookup((low & 255) | (high << 8 & mask), (low >> 8 & 255) | (high << (8 - apart) & mask), pair);
}

MR_INLINE void find_step_indices(mr_type type, const uint8_t *b, size_t half, vu out[4]) {
    const vu t = groups_of(half);
    if (type == MR_IQ2_XXS) {
        const vu four = v_pick_lanes(v_load(b + 2 + 32 * half), v_lanes() & 2);
        prepare_two(four >> (v_lanes() % 2 * 16), v_splat(0), 0, 0, out);
    } else if (type == MR_IQ2_XS) {
        const vu words = v_load(b + 2 + 32 * half);
        v_prepare_lookup(words & 511, words >> 16 & 511, out);
    } else if (type == MR_IQ2_S) {
        prepare_two(v_words(b + 2 + 16 * half), group_nibbles(b + 66, 0, t), 2, 2, out);
    } else if (type == MR_IQ1_S) {
        prepare_two(v_words(b + 2 + 16 * half), pick_words(b + 34, t / 2) >> (t % 2 * 6), 3, 3, out);
    } else if (type == MR_IQ1_M) {
        prepare_two(v_words(b + 16 * half), v_pick_bytes(b + 32, t), 3, 4, out);
    } else {
        const vu low = v_load(b + 2 + 32 * half);
        const vu high = type == MR_IQ3_S ? group_nibbles(b + 66, 0, t) : v_splat(0);
        prepare_two(low, high, 1, 1, out);
        prepare_two(low >> 16, high >> 2, 1, 1, out + 2);
    }
}

/* These two do nothing for other types. */
MR_INLINE void find_indices(mr_type type, const uint8_t *b, block_indices *indices) {
    if (!long_entries_of(type) && !short_entries_of(type))
        return;
    MR_UNROLL
    for (size_t half = 0; half < MR_COUNT(indices->steps); half++)
        find_step_indices(type, b, half, indices->steps[half]);
}

MR_INLINE void look_up_entries(mr_type type, const block_indices *indices, size_t half, vu codes[4]) {
    if (long_entries_of(type)) {
        v_lookup_64(long_entries_of(type), indices->steps[half], codes);
    } else if (short_entries_of(type)) {
        v_lookup_32(short_entries_of(type), indices->steps[half], codes);
        v_lookup_32(short_entries_of(type), indices->steps[half] + 2, codes + 2);
    }
}

#endif
