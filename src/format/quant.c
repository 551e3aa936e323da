/* The layouts are those of ggml (MIT licence). Each decoder writes one block. Scales are multiplied in the
 * order that ggml uses, so the values agree to the bit. */
#include "format/quant.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read in place");

const uint64_t mr_codebook_iq1[2048] = {
#include "format/codebooks/iq1.inc"
};
const uint64_t mr_codebook_iq2_xxs[256] = {
#include "format/codebooks/iq2_xxs.inc"
};
const uint64_t mr_codebook_iq2_xs[512] = {
#include "format/codebooks/iq2_xs.inc"
};
const uint64_t mr_codebook_iq2_s[1024] = {
#include "format/codebooks/iq2_s.inc"
};
const uint32_t mr_codebook_iq3_xxs[256] = {
#include "format/codebooks/iq3_xxs.inc"
};
const uint32_t mr_codebook_iq3_s[512] = {
#include "format/codebooks/iq3_s.inc"
};
const int8_t mr_codebook_iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
const int8_t mr_codebook_fp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* ---- Fields ---- */

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint16_t load16(const uint8_t *at) {
    uint16_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline int bits(uint32_t word, size_t first, size_t count) {
    return (int)(word >> first & ((1U << count) - 1));
}

float mr_f16_to_f32(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400)
        return from_bits(sign | to_bits((float)rest * 0x1p-24F));
    return from_bits(sign | ((rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000)));
}

uint16_t mr_f32_to_f16(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
    if (rest >= 0x47800000) /* 65536 and up, or not a number */
        return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (rest < 0x38800000) /* subnormal: beside 0.5, the addition rounds to the half's last place */
        return (uint16_t)(sign | (to_bits(from_bits(rest) + 0.5F) - to_bits(0.5F)));
    return (uint16_t)(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}

static inline float half(const uint8_t *at) {
    return mr_f16_to_f32(load16(at));
}

/* ---- Floats and small blocks ---- */

#define DECODER(name) static inline void decode_##name(const uint8_t *restrict block, float *restrict out)

DECODER(F32) {
    *out = from_bits(load32(block));
}

DECODER(F16) {
    *out = half(block);
}

DECODER(BF16) {
    *out = from_bits((uint32_t)load16(block) << 16);
}

DECODER(Q2_0) {
#define LEVEL(byte, k) (((byte) >> 2 * (k)&3) - 1)
#define ROW1(b)                                                                                              \
    { LEVEL(b, 0), LEVEL(b, 1), LEVEL(b, 2), LEVEL(b, 3) }
#define ROW4(b) ROW1(b), ROW1((b) + 1), ROW1((b) + 2), ROW1((b) + 3)
#define ROW16(b) ROW4(b), ROW4((b) + 4), ROW4((b) + 8), ROW4((b) + 12)
#define ROW64(b) ROW16(b), ROW16((b) + 16), ROW16((b) + 32), ROW16((b) + 48)
    static const float levels[256][4] = {ROW64(0), ROW64(64), ROW64(128), ROW64(192)};
    float scale = half(block);
    for (size_t i = 0; i < 16; i++)
        for (size_t k = 0; k < 4; k++)
            out[4 * i + k] = scale * levels[block[2 + i]][k];
}

/* The 32 codes of 16 bytes, low nibbles first. Bit i of `fifth` adds 16 to code i. */
static inline void unpack_nibbles(const uint8_t *packed, uint32_t fifth, uint8_t codes[static 32]) {
    for (size_t i = 0; i < 16; i++) {
        codes[i] = (uint8_t)((packed[i] & 15) + 16 * bits(fifth, i, 1));
        codes[16 + i] = (uint8_t)((packed[i] >> 4) + 16 * bits(fifth, 16 + i, 1));
    }
}

static inline void centred_nibbles(const uint8_t *packed, uint32_t fifth, float scale, int zero,
                                   float *restrict out) {
    uint8_t codes[32];
    unpack_nibbles(packed, fifth, codes);
    for (size_t i = 0; i < 32; i++)
        out[i] = scale * (float)(codes[i] - zero);
}

static inline void offset_nibbles(const uint8_t *packed, uint32_t fifth, float scale, float min,
                                  float *restrict out) {
    uint8_t codes[32];
    unpack_nibbles(packed, fifth, codes);
    for (size_t i = 0; i < 32; i++)
        out[i] = scale * (float)codes[i] + min;
}

static inline void codebook_nibbles(const int8_t codebook[static 16], const uint8_t *packed, size_t bytes,
                                    float scale, float *restrict out) {
    float levels[16];
    for (size_t i = 0; i < 16; i++)
        levels[i] = scale * (float)codebook[i];
    for (size_t i = 0; i < bytes; i++) {
        out[i] = levels[packed[i] & 15];
        out[bytes + i] = levels[packed[i] >> 4];
    }
}

DECODER(Q4_0) {
    centred_nibbles(block + 2, 0, half(block), 8, out);
}

DECODER(Q4_1) {
    offset_nibbles(block + 4, 0, half(block), half(block + 2), out);
}

DECODER(Q5_0) {
    centred_nibbles(block + 6, load32(block + 2), half(block), 16, out);
}

DECODER(Q5_1) {
    offset_nibbles(block + 8, load32(block + 4), half(block), half(block + 2), out);
}

DECODER(Q8_0) {
    float scale = half(block);
    for (size_t i = 0; i < 32; i++)
        out[i] = scale * (float)(int8_t)block[2 + i];
}

DECODER(IQ4_NL) {
    codebook_nibbles(mr_codebook_iq4, block + 2, 16, half(block), out);
}

/* ---- 8-bit and 4-bit floats. Scales are halved, since the codebook is doubled. ---- */

/* The low seven bits of an E4M3 number: a half with the same fields is 2^-8 of it. */
static inline float e4m3_magnitude(uint8_t byte) {
    return mr_f16_to_f32((uint16_t)((byte & 0x7f) << 7)) * 256;
}

DECODER(F8_E4M3) {
    *out = (*block & 0x7f) == 0x7f ? NAN : *block & 0x80 ? -e4m3_magnitude(*block) : e4m3_magnitude(*block);
}

/* The scale is E8M0: 2^(e - 127). */
DECODER(MXFP4) {
    const uint32_t e = block[0];
    codebook_nibbles(mr_codebook_fp4, block + 1, 16, from_bits(e < 2 ? 0x00200000U << e : (e - 1) << 23),
                     out);
}

/* Each 16 values have an unsigned E4M3 scale, whose NaN counts as 0. */
DECODER(NVFP4) {
    for (size_t t = 0; t < 4; t++)
        codebook_nibbles(mr_codebook_fp4, block + 4 + 8 * t, 8,
                         block[t] == 0x7f ? 0 : e4m3_magnitude(block[t]) / 2, out + 16 * t);
}

/* ---- Blocks of 256: `s` counts groups of 32 values, `t` groups of 16 and `g` groups of 8 ---- */

DECODER(IQ4_XS) {
    float scale = half(block);
    for (size_t s = 0; s < 8; s++) {
        int factor = bits(block[4 + s / 2], 4 * (s % 2), 4) + 16 * bits(load16(block + 2), 2 * s, 2) - 32;
        codebook_nibbles(mr_codebook_iq4, block + 8 + 16 * s, 16, scale * (float)factor, out + 32 * s);
    }
}

/* Value j of group t in a field of 64 bytes that holds two bits a value. */
static inline int two_bits(const uint8_t *field, size_t t, size_t j) {
    return bits(field[32 * (t / 8) + 16 * (t % 2) + j], 2 * (t / 2 % 4), 2);
}

DECODER(Q2_K) {
    float scale = half(block + 80), min = half(block + 82);
    for (size_t t = 0; t < 16; t++) {
        float step = scale * (float)(block[t] & 15), offset = min * (float)(block[t] >> 4);
        for (size_t j = 0; j < 16; j++)
            out[16 * t + j] = step * (float)two_bits(block + 16, t, j) - offset;
    }
}

DECODER(Q3_K) {
    float scale = half(block + 108);
    for (size_t t = 0; t < 16; t++) {
        int factor = bits(block[96 + t % 8], 4 * (t / 8), 4) + 16 * bits(block[104 + t % 4], 2 * (t / 4), 2);
        float step = scale * (float)(factor - 32);
        const uint8_t *high = block + 16 * (t % 2);
        for (size_t j = 0; j < 16; j++)
            out[16 * t + j] = step * (float)(two_bits(block + 32, t, j) + 4 * bits(high[j], t / 2, 1) - 4);
    }
}

/* Q4_K, and with `fifth` Q5_K. */
static inline void scaled_nibbles(const uint8_t *restrict block, const uint8_t *restrict fifth,
                                  const uint8_t *restrict packed, float *restrict out) {
    float scale = half(block), min = half(block + 2);
    for (size_t s = 0; s < 8; s++) {
        int a = s < 4 ? block[4 + s] & 63 : (block[8 + s] & 15) + 16 * (block[s] >> 6);
        int m = s < 4 ? block[8 + s] & 63 : (block[8 + s] >> 4) + 16 * (block[4 + s] >> 6);
        float step = scale * (float)a, offset = min * (float)m;
        for (size_t j = 0; j < 32; j++) {
            int code =
                bits(packed[32 * (s / 2) + j], 4 * (s % 2), 4) + (fifth ? 16 * bits(fifth[j], s, 1) : 0);
            out[32 * s + j] = step * (float)code - offset;
        }
    }
}

DECODER(Q4_K) {
    scaled_nibbles(block, NULL, block + 16, out);
}

DECODER(Q5_K) {
    scaled_nibbles(block, block + 16, block + 48, out);
}

DECODER(Q6_K) {
    float scale = half(block + 208);
    for (size_t t = 0; t < 16; t++) {
        float step = scale * (float)(int8_t)block[192 + t];
        const uint8_t *low = block + 64 * (t / 8) + 16 * (t % 4);
        for (size_t j = 0; j < 16; j++) {
            int code = bits(low[j], 4 * (t / 4 % 2), 4) + 16 * two_bits(block + 128, t, j);
            out[16 * t + j] = step * (float)(code - 32);
        }
    }
}

/* Eight magnitudes, the first lowest; bit j of `signs` negates value j. */
static inline void signed_entry(uint64_t entry, int signs, float step, float *restrict out) {
    static const int masks[8] = {1, 2, 4, 8, 16, 32, 64, 128};
    uint8_t magnitudes[8];
    memcpy(magnitudes, &entry, sizeof magnitudes);
#pragma GCC unroll 1 /* unrolled early, the loop is not vectorised */
    for (size_t j = 0; j < 8; j++)
        out[j] = from_bits(to_bits(step * (float)magnitudes[j]) ^ (signs & masks[j] ? 0x80000000 : 0));
}

/* Seven signs, and an eighth that makes the number of minuses even. */
static inline int even_signs(int seven) {
    return seven | __builtin_parity((unsigned)seven) << 7;
}

static inline float odd(int code) {
    return (float)(2 * code + 1);
}

DECODER(IQ2_XXS) {
    float scale = 0.125F * half(block);
    for (size_t g = 0; g < 32; g++) {
        const uint8_t *group = block + 2 + 8 * (g / 4);
        uint32_t word = load32(group + 4);
        signed_entry(mr_codebook_iq2_xxs[group[g % 4]], even_signs(bits(word, 7 * (g % 4), 7)),
                     scale * odd(bits(word, 28, 4)), out + 8 * g);
    }
}

DECODER(IQ2_XS) {
    float scale = 0.125F * half(block);
    for (size_t g = 0; g < 32; g++) {
        uint32_t word = load16(block + 2 + 2 * g);
        signed_entry(mr_codebook_iq2_xs[bits(word, 0, 9)], even_signs(bits(word, 9, 7)),
                     scale * odd(bits(block[66 + g / 4], 4 * (g / 2 % 2), 4)), out + 8 * g);
    }
}

DECODER(IQ2_S) {
    float scale = 0.125F * half(block);
    for (size_t g = 0; g < 32; g++) {
        int index = block[2 + g] + 256 * bits(block[66 + g / 4], 2 * (g % 4), 2);
        signed_entry(mr_codebook_iq2_s[index], block[34 + g],
                     scale * odd(bits(block[74 + g / 4], 4 * (g / 2 % 2), 4)), out + 8 * g);
    }
}

static inline uint64_t entry_pair(const uint32_t *codebook, int first, int second) {
    return codebook[first] | (uint64_t)codebook[second] << 32;
}

DECODER(IQ3_XXS) {
    float scale = 0.25F * half(block);
    for (size_t g = 0; g < 32; g++) {
        uint32_t word = load32(block + 66 + 4 * (g / 4));
        signed_entry(entry_pair(mr_codebook_iq3_xxs, block[2 + 2 * g], block[3 + 2 * g]),
                     even_signs(bits(word, 7 * (g % 4), 7)), scale * odd(bits(word, 28, 4)), out + 8 * g);
    }
}

DECODER(IQ3_S) {
    float scale = half(block);
    for (size_t g = 0; g < 32; g++) {
        int first = block[2 + 2 * g] + 256 * bits(block[66 + g / 4], 2 * (g % 4), 1);
        int second = block[3 + 2 * g] + 256 * bits(block[66 + g / 4], 2 * (g % 4) + 1, 1);
        signed_entry(entry_pair(mr_codebook_iq3_s, first, second), block[74 + g],
                     scale * odd(bits(block[106 + g / 8], 4 * (g / 4 % 2), 4)), out + 8 * g);
    }
}

/* Eight values of -1, 0 or 1, all shifted by an eighth. */
static inline void ternary_entry(int index, int shift_down, float step, float *restrict out) {
    int8_t values[8];
    memcpy(values, &mr_codebook_iq1[index], sizeof values);
    float shift = 0.125F - 0.25F * (float)shift_down;
    for (size_t j = 0; j < 8; j++)
        out[j] = step * ((float)values[j] + shift);
}

DECODER(IQ1_S) {
    float scale = half(block);
    for (size_t g = 0; g < 32; g++) {
        uint32_t word = load16(block + 34 + 2 * (g / 4));
        ternary_entry(block[2 + g] + 256 * bits(word, 3 * (g % 4), 3), bits(word, 15, 1),
                      scale * odd(bits(word, 12, 3)), out + 8 * g);
    }
}

DECODER(IQ1_M) {
    int scattered = 0; /* the scale lies in the top nibbles of four words */
    for (size_t k = 0; k < 4; k++)
        scattered |= (block[49 + 2 * k] >> 4) << 4 * k;
    float scale = mr_f16_to_f32((uint16_t)scattered);
    for (size_t g = 0; g < 32; g++) {
        int high = bits(block[32 + g / 2], 4 * (g % 2), 4);
        int factor = bits(load16(block + 48 + 2 * (g / 8)), 3 * (g / 2 % 4), 3);
        ternary_entry(block[g] + 256 * (high & 7), high >> 3, scale * odd(factor), out + 8 * g);
    }
}

/* ---- The table of types ---- */

#define ROW_DECODER(name, id, values, bytes)                                                                 \
    static void decode_row_##name(const uint8_t *restrict blocks, size_t count, float *restrict out) {       \
        for (size_t i = 0; i < count; i++)                                                                   \
            decode_##name(blocks + i * (bytes), out + i * (values));                                         \
    }
MR_TYPES(ROW_DECODER)
MR_TABLE_TYPES(ROW_DECODER)

static const struct {
    mr_type_info info;
    void (*decode_row)(const uint8_t *blocks, size_t count, float *out);
} types[MR_TYPE_LIMIT] = {
#define TYPE_ROW(name, id, values, bytes) [id] = {{#name, values, bytes}, decode_row_##name},
    MR_TYPES(TYPE_ROW) MR_TABLE_TYPES(TYPE_ROW)};

const mr_type_info *mr_type_describe(uint32_t id) {
    return id < MR_TYPE_LIMIT && types[id].decode_row ? &types[id].info : NULL;
}

size_t mr_type_bytes(mr_type type, size_t values) {
    return values / types[type].info.block_values * types[type].info.block_bytes;
}

void mr_dequantize(mr_type type, const void *blocks, size_t values, float *out) {
    types[type].decode_row(blocks, values / types[type].info.block_values, out);
}
