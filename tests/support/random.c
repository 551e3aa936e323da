/* Seeded random numbers, and random blocks of every quantisation type. */
#include "support/random.h"

#include "base/hash.h"
#include "support/testing.h"

#include <string.h>

uint64_t random_bits(uint64_t *seed) {
    uint64_t bits = mr_random_at(*seed, 0);
    *seed += MR_RANDOM_STEP;
    return bits;
}

float random_normal(uint64_t *seed) {
    uint64_t bits = random_bits(seed);
    float sum = 0; /* of four uniform draws, whose variance is 1/3 */
    for (int shift = 0; shift < 64; shift += 16)
        sum += (float)(bits >> shift & 0xffff) / 0xffff;
    return (sum - 2) * 1.7320508f;
}

float *random_floats(size_t count, float spread, uint64_t *seed) {
    float *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = spread * random_normal(seed);
    return values;
}

static uint16_t random_half(random_scales scales, uint64_t *seed) {
    uint64_t bits = random_bits(seed);
    uint16_t sign = bits & 0x8000;
    uint16_t subnormal = bits & 0x83ff;
    bool heads = bits >> 32 & 1;
    if (scales == SCALES_SUBNORMAL)
        return subnormal;
    if (scales == SCALES_EXTREME)
        return heads ? sign | 0x7bff : subnormal | 0x7800;
    if (scales == SCALES_ZERO && heads)
        return sign;
    return subnormal | (uint16_t)((7 + (bits >> 40) % 3) << 10);
}

static void put_half(uint8_t *at, uint16_t half) {
    memcpy(at, &half, sizeof half);
}

static void set_scales(mr_type type, uint8_t *block, uint16_t first, uint16_t second) {
    switch (type) {
    case MR_F32:
    case MR_BF16: {
        float value = mr_f16_to_f32(first);
        size_t bytes = mr_type_bytes(type, 1);
        memcpy(block, (const char *)&value + sizeof value - bytes, bytes);
        break;
    }
    case MR_Q4_1:
    case MR_Q5_1:
    case MR_Q4_K:
    case MR_Q5_K:
        put_half(block, first);
        put_half(block + 2, second);
        break;
    case MR_Q2_K:
        put_half(block + 80, first);
        put_half(block + 82, second);
        break;
    case MR_Q3_K:
        put_half(block + 108, first);
        break;
    case MR_Q6_K:
        put_half(block + 208, first);
        break;
    case MR_MXFP4: /* the half's exponent, and for its zero the least */
        block[0] = first & 0x7fff ? (uint8_t)((first >> 10 & 31) + 113) : 0;
        break;
    case MR_NVFP4: /* the half's exponent within E4M3's range, and for its zero both 0 and NaN */
        for (int t = 0; t < 4; t++) {
            const int half = t % 2 ? second : first, exponent = MR_MIN(MR_MAX((half >> 10 & 31) - 7, 0), 14);
            block[t] = half & 0x7fff ? (uint8_t)(exponent << 3 | (block[t] & 7)) : t < 2 ? 0 : 0x7f;
        }
        break;
    case MR_IQ1_M: /* spread over the top nibbles of four words */
        for (int k = 0; k < 4; k++)
            block[49 + 2 * k] = (uint8_t)((block[49 + 2 * k] & 0x0f) | (first >> 4 * k) << 4);
        break;
    default:
        put_half(block, first);
    }
}

void random_block_scales(mr_type type, random_scales scales, size_t values, void *blocks, uint64_t *seed) {
    const mr_type_info *info = mr_type_describe(type);
    for (size_t block = 0; block < values / info->block_values; block++) {
        uint16_t first = random_half(scales, seed);
        set_scales(type, (uint8_t *)blocks + block * info->block_bytes, first, random_half(scales, seed));
    }
}

void random_blocks(mr_type type, random_scales scales, size_t values, void *blocks, uint64_t *seed) {
    uint8_t *bytes = blocks;
    size_t size = mr_type_bytes(type, values);
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t bits = random_bits(seed);
        memcpy(bytes + at, &bits, MR_MIN(sizeof bits, size - at));
    }
    random_block_scales(type, scales, values, blocks, seed);
}

mr_matrix random_matrix(mr_type type, random_scales scales, uint32_t rows, uint32_t cols, uint64_t *seed) {
    size_t row_bytes = mr_type_bytes(type, cols);
    uint8_t *data = allocate(rows, row_bytes);
    random_blocks(type, scales, (size_t)rows * cols, data, seed);
    return (mr_matrix){.data = data, .type = type, .rows = rows, .cols = cols, .row_bytes = row_bytes};
}

void random_matrix_free(mr_matrix *matrix) {
    free((void *)matrix->data);
    matrix->data = NULL;
}
