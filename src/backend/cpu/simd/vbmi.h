/* Faster unpackers for AVX-512 with VBMI and GFNI, which give the same bits as those of unpack.h.
 *
 * A permutation looks a whole vector of indices up in 128 bytes of a table. Once compacted, the IQ2 and IQ3
 * codebooks take a few of those, and need no gathers, which are slow on every processor and slowest on AMD's.
 * IQ2_S has so many entries that Intel's gathers are faster. */
#ifndef MR_BACKEND_CPU_SIMD_VBMI_H
#define MR_BACKEND_CPU_SIMD_VBMI_H

#include "backend/cpu/simd/blocks.h"

#include <pthread.h>

/* ---- Q2_0 and IQ4_NL ---- */

MR_INLINE void unpack_Q2_0_gfni(const uint8_t *b, size_t half, weight_step *w) {
    (void)half;
    const __m512i bytes = (__m512i)v_quarters(b + 2, 18, 36);
    MR_UNROLL
    for (int k = 0; k < 4; k++) /* the matrix takes bits 2k and 2k + 1 of a byte to bits 0 and 1 */
        w->codes[k] = (vu)_mm512_gf2p8affine_epi64_epi8(
            bytes, _mm512_set1_epi64((int64_t)(0x0102ULL << (48 + 2 * k))), 0);
    set_scale(w, v_block_halves(b, 18, 4), 1);
}

/* A byte permutation ignores the two high bits of an index, and the table repeats for the next two. */
MR_INLINE void unpack_IQ4_NL_vbmi(const uint8_t *b, size_t half, weight_step *w) {
    const __m512i table = (__m512i)(v_quarters(mr_codebook_iq4, 0, 0) ^ 0x80808080);
    spread_nibble_runs(b + 2, half, 18, w->codes);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        w->codes[k] = (vu)_mm512_permutexvar_epi8((__m512i)w->codes[k], table);
    set_scale(w, v_block_halves(b, 18, 2), 128);
}

/* ---- Compact codebooks ----
 * A codebook's values have few magnitudes, which differ in the three bits from some `shift` on. A compact
 * entry has those bits, the magnitude's number, for each value. */

/* By a magnitude's number and, above it, three sign bits: the biased code for each of those signs. */
typedef uint8_t code_tables[3][64];

enum { BIAS = 64, IQ3_S_BIAS = 16 };

static struct {
    /* For each entry, the 3-bit numbers of its first two values, and of its last two. */
    _Alignas(64) uint8_t iq3_xxs[2][256], iq3_s[2][512];
    /* For each entry, the 2-bit numbers of its eight values. */
    uint16_t iq2_xxs[256], iq2_xs[512];
    code_tables iq3_xxs_codes, iq3_s_codes, iq2_codes;
} compact;

/* Returns the magnitude's number. */
static unsigned enter_magnitude(code_tables codes, int magnitude, int shift, int bias) {
    const int number = magnitude >> shift;
    for (int sign = 0; sign < 3; sign++)
        for (int signs = 0; signs < 8; signs++)
            codes[sign][8 * signs + number] =
                (uint8_t)(signs >> sign & 1 ? bias - magnitude : bias + magnitude);
    return (unsigned)number;
}

static void compact_iq3(const uint32_t *entries, size_t count, int shift, int bias, uint8_t *pairs,
                        code_tables codes) {
    for (size_t entry = 0; entry < count; entry++)
        for (size_t value = 0; value < 4; value++)
            pairs[value / 2 * count + entry] |=
                (uint8_t)(enter_magnitude(codes, (uint8_t)(entries[entry] >> 8 * value), shift, bias)
                          << value % 2 * 3);
}

static void compact_iq2(const uint64_t *entries, size_t count, uint16_t *words) {
    for (size_t entry = 0; entry < count; entry++)
        for (size_t value = 0; value < 8; value++)
            words[entry] |=
                (uint16_t)(enter_magnitude(compact.iq2_codes, (uint8_t)(entries[entry] >> 8 * value), 4, BIAS)
                           << 2 * value);
}

static void compact_codebooks(void) {
    compact_iq3(mr_codebook_iq3_xxs, 256, 3, BIAS, (uint8_t *)compact.iq3_xxs, compact.iq3_xxs_codes);
    compact_iq3(mr_codebook_iq3_s, 512, 1, IQ3_S_BIAS, (uint8_t *)compact.iq3_s, compact.iq3_s_codes);
    compact_iq2(mr_codebook_iq2_xxs, 256, compact.iq2_xxs);
    compact_iq2(mr_codebook_iq2_xs, 512, compact.iq2_xs);
}

/* The low `bits` of byte b of numbers[k] are about value 4b + k of the lane, as in MR_INPUT_Q8_PLANES.
 * `signs` has a bit for each of the lane's 16 values. */
MR_INLINE void look_up_codes(code_tables tables, const vu numbers[4], int bits, vu signs, vu codes[4]) {
    const vu mask = v_splat(0x01010101U * ((1U << bits) - 1));
    /* Bits 3 to 6 of each byte get its four signs. */
    const vu placed = (vu)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x2925211d0905013d), (__m512i)signs);
    const vu own_signs[2] = {bits == 3 ? placed : placed & 0x38383838,
                             bits == 3 ? placed >> 1 : placed >> 1 & 0x38383838};
    MR_UNROLL
    for (int k = 0; k < 4; k++) {
        const __m512i index = _mm512_ternarylogic_epi32((__m512i)numbers[k], (__m512i)own_signs[k / 3],
                                                        (__m512i)mask, 0xe4); /* c ? a : b */
        codes[k] = (vu)_mm512_permutexvar_epi8(index, (__m512i)v_load(tables[MR_MIN(k, 2)]));
    }
}

/* Two sets of seven signs for each lane, which start at the bits of `lanes` that the bytes of `starts` name.
 * The matrix adds the eighth, which makes their count even. */
MR_INLINE vu complete_signs(vu lanes, int64_t starts) {
    const __m512i sevens = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(starts), (__m512i)lanes);
    return (vu)_mm512_gf2p8affine_epi64_epi8(sevens, _mm512_set1_epi64(0x010204081020407f), 0);
}

/* A u32 for each sub-block has four sets of seven signs, and the sub-scale. */
MR_INLINE vu signs_of_xxs(vu word) {
    return complete_signs(word, 0x0000150e00000700);
}

/* ---- IQ3_XXS and IQ3_S ---- */

/* In a table of 256 bytes. The first permutation leaves the indices that are for the second. */
MR_INLINE __m512i look_up_bytes(const uint8_t *table, __m512i indices) {
    const __m512i *parts = (const __m512i *)table;
    const uint64_t upper = _mm512_movepi8_mask(indices);
    indices = _mm512_mask2_permutex2var_epi8(parts[2], indices, upper, parts[3]);
    return _mm512_mask2_permutex2var_epi8(parts[0], indices, ~upper, parts[1]);
}

MR_INLINE void finish_iq3(code_tables tables, const __m512i pairs[2], vu signs, vu codes[4]) {
    look_up_codes(tables, (vu[]){(vu)pairs[0], (vu)pairs[0] >> 3, (vu)pairs[1], (vu)pairs[1] >> 3}, 3, signs,
                  codes);
}

MR_INLINE void unpack_IQ3_XXS_vbmi(const uint8_t *b, size_t half, weight_step *w) {
    const __m512i indices = (__m512i)v_load(b + 2);
    const __m512i pairs[2] = {look_up_bytes(compact.iq3_xxs[0], indices),
                              look_up_bytes(compact.iq3_xxs[1], indices)};
    const vu word = v_pick_dwords(b + 66, groups_of(half) / 2);
    finish_iq3(compact.iq3_xxs_codes, pairs, signs_of_xxs(word), w->codes);
    set_scale(w, half_at(b) * 0.25f * v_to_floats(word >> 27 | 1), BIAS);
}

MR_INLINE void unpack_IQ3_S_vbmi(const uint8_t *b, size_t half, weight_step *w) {
    const __m512i indices = (__m512i)v_load(b + 2);
    uint64_t ninth_bits;
    memcpy(&ninth_bits, b + 66, sizeof ninth_bits);
    __m512i pairs[2];
    MR_UNROLL
    for (int i = 0; i < 2; i++)
        pairs[i] = _mm512_mask_blend_epi8(ninth_bits, look_up_bytes(compact.iq3_s[i], indices),
                                          look_up_bytes(compact.iq3_s[i] + 256, indices));
    finish_iq3(compact.iq3_s_codes, pairs, v_words(b + 74), w->codes);
    const vu sub_scale = v_splat(read_u32(b + 106)) >> (groups_of(half) / 2 * 4) & 15;
    set_scale(w, half_at(b) * v_to_floats(2 * sub_scale + 1), IQ3_S_BIAS);
}

/* ---- IQ2_XXS and IQ2_XS ---- */

/* In a table of 2^bits words. Higher bits of the indices are ignored. */
MR_INLINE vu look_up_words(const uint16_t *table, int bits, vu indices) {
    const __m512i *parts = (const __m512i *)table;
    __m512i found[8];
    MR_UNROLL
    for (int i = 0; i < 1 << (bits - 6); i++)
        found[i] = _mm512_permutex2var_epi16(parts[2 * i], (__m512i)indices, parts[2 * i + 1]);
    MR_UNROLL
    for (int bit = 6; bit < bits; bit++) {
        const uint32_t set = _mm512_movepi16_mask((__m512i)(indices << (15 - bit)));
        MR_UNROLL
        for (int i = 0; i < 1 << (bits - 1 - bit); i++)
            found[i] = _mm512_mask_blend_epi16(set, found[2 * i], found[2 * i + 1]);
    }
    return (vu)found[0];
}

MR_INLINE void finish_iq2(weight_step *w, const uint8_t *b, vu entries, vu signs, vu sub_scale) {
    look_up_codes(compact.iq2_codes, (vu[]){entries, entries >> 2, entries >> 4, entries >> 6}, 2, signs,
                  w->codes);
    set_scale(w, half_at(b) * 0.125f * v_to_floats(2 * sub_scale + 1), BIAS);
}

MR_INLINE void unpack_IQ2_XXS_vbmi(const uint8_t *b, size_t half, weight_step *w) {
    (void)half;
    const vu pairs = v_load(b + 2), word = v_pick_lanes(pairs, v_lanes() | 1);
    const vu indices =
        v_shuffle_bytes(pairs, (v_lanes() % 2 * 2 + (v_lanes() & 2) * 4) * 0x00010001 + 0x80018000);
    finish_iq2(w, b, look_up_words(compact.iq2_xxs, 8, indices), signs_of_xxs(word), word >> 28);
}

MR_INLINE void unpack_IQ2_XS_vbmi(const uint8_t *b, size_t half, weight_step *w) {
    const vu words = v_load(b + 2);
    finish_iq2(w, b, look_up_words(compact.iq2_xs, 9, words), complete_signs(words, 0x0000392900001909),
               group_nibbles(b + 58, 8, groups_of(half)));
}

/* ---- The kernels ---- */

MR_INLINE format without_gathers(format f) {
    f.gathers = false;
    return f;
}

DEFINE_MATMUL(Q2_0_gfni, format_of(MR_Q2_0, 64, 18))
DEFINE_MATMUL(IQ4_NL_vbmi, format_of(MR_IQ4_NL, 32, 18))
DEFINE_MATMUL(IQ3_XXS_vbmi, without_gathers(format_of(MR_IQ3_XXS, 256, 98)))
DEFINE_MATMUL(IQ3_S_vbmi, without_gathers(format_of(MR_IQ3_S, 256, 110)))
DEFINE_MATMUL(IQ2_XXS_vbmi, without_gathers(format_of(MR_IQ2_XXS, 256, 66)))
DEFINE_MATMUL(IQ2_XS_vbmi, without_gathers(format_of(MR_IQ2_XS, 256, 74)))

static void install_with_planes(mr_cpu_kernels *kernels, mr_type type, void (*matmul)(const mr_matmul *)) {
    kernels->matmul[type] = matmul;
    kernels->input_format[type] = MR_INPUT_Q8_PLANES;
}

static void install_vbmi_kernels(mr_cpu_kernels *kernels) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, compact_codebooks);
    kernels->matmul[MR_Q2_0] = matmul_Q2_0_gfni;
    kernels->matmul[MR_IQ4_NL] = matmul_IQ4_NL_vbmi;
    install_with_planes(kernels, MR_IQ3_XXS, matmul_IQ3_XXS_vbmi);
    install_with_planes(kernels, MR_IQ3_S, matmul_IQ3_S_vbmi);
    install_with_planes(kernels, MR_IQ2_XXS, matmul_IQ2_XXS_vbmi);
    install_with_planes(kernels, MR_IQ2_XS, matmul_IQ2_XS_vbmi);
}

#endif
