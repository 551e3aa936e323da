/* The vector operations that the kernels are written in, with AVX2. simd/vector.h describes them. */
#ifndef MR_BACKEND_CPU_SIMD_AVX2_H
#define MR_BACKEND_CPU_SIMD_AVX2_H

#include <immintrin.h>

enum { LANES = 8, HAS_SIGNED_DOT = 1, FLOAT_TILE_INPUTS = 3, INDICES_AHEAD = 1 };

#include "backend/cpu/simd/vector.h"

MR_INLINE vu v_lanes(void) {
    return (vu){0, 1, 2, 3, 4, 5, 6, 7};
}

/* ---- Loads and stores ---- */

MR_INLINE __m128i load_128(const void *p) {
    return _mm_loadu_si128((const __m128i *)p);
}

MR_INLINE vu v_quarters(const void *p, size_t near, size_t far) {
    (void)far;
    if (near == 0)
        return (vu)_mm256_broadcastsi128_si256(load_128(p));
    return (vu)_mm256_set_m128i(load_128((const char *)p + near), load_128(p));
}

MR_INLINE vu v_words(const void *p) {
    return (vu)_mm256_cvtepu16_epi32(load_128(p));
}

MR_INLINE vu v_pick_dwords(const void *p, vu index) {
    return (vu)_mm256_permutevar8x32_epi32((__m256i)v_load(p), (__m256i)index);
}

MR_INLINE __m256i broadcast_32(const void *p) {
    return _mm256_set1_epi32((int)read_u32(p));
}

MR_INLINE vu v_block_dwords(const uint8_t *p, size_t stride) {
    __m256i low = _mm256_blend_epi32(broadcast_32(p), broadcast_32(p + stride), 0x0c);
    __m256i high = _mm256_blend_epi32(broadcast_32(p + 2 * stride), broadcast_32(p + 3 * stride), 0xc0);
    return (vu)_mm256_blend_epi32(low, high, 0xf0);
}

MR_INLINE vu v_block_bytes(const uint8_t *p, size_t stride) {
    return v_block_dwords(p, stride) & 255;
}

MR_INLINE vf v_block_halves(const uint8_t *p, size_t stride, int lanes) {
    __m128i blocks[4] = {0};
    int count = LANES / lanes;
    MR_UNROLL
    for (int i = 0; i < count; i++)
        blocks[i] = _mm_set1_epi32((int)read_u32(p + i * stride));
    __m128i all = lanes == 4 ? _mm_blend_epi32(blocks[0], blocks[1], 0x0c)
                             : _mm_blend_epi32(_mm_blend_epi32(blocks[0], blocks[1], 0x02),
                                               _mm_blend_epi32(blocks[2], blocks[3], 0x08), 0x0c);
    return _mm256_cvtph_ps(
        _mm_shuffle_epi8(all, _mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c)));
}

/* Gathers are slow on AMD, and on Intel since Downfall. So the indices go through memory to scalar registers,
 * and each entry is loaded straight into its lane. */
MR_INLINE void v_prepare_lookup(vu first, vu second, vu pair[2]) {
    pair[0] = first | second << 16;
    __asm__ volatile("" : "+m"(pair[0])); /* or the compiler extracts each lane instead */
}

MR_INLINE uint32_t indices_of_lane(const vu pair[2], size_t lane) {
    uint32_t both = read_u32((const uint8_t *)pair + 4 * lane);
    __asm__("" : "+r"(both)); /* one load, not two */
    return both;
}

MR_INLINE void lookup_quarter(const uint32_t *table, const vu pair[2], size_t lane, __m128i out[2]) {
    uint32_t at[4];
    MR_UNROLL
    for (size_t i = 0; i < 4; i++)
        at[i] = indices_of_lane(pair, lane + i);
    MR_UNROLL
    for (int k = 0; k < 2; k++) {
        out[k] = _mm_cvtsi32_si128((int)table[at[0] >> 16 * k & 0xffff]);
        out[k] = _mm_insert_epi32(out[k], (int)table[at[1] >> 16 * k & 0xffff], 1);
        out[k] = _mm_insert_epi32(out[k], (int)table[at[2] >> 16 * k & 0xffff], 2);
        out[k] = _mm_insert_epi32(out[k], (int)table[at[3] >> 16 * k & 0xffff], 3);
    }
}

MR_INLINE void v_lookup_32(const uint32_t *table, const vu pair[2], vu out[2]) {
    __m128i low[2], high[2];
    lookup_quarter(table, pair, 0, low);
    lookup_quarter(table, pair, 4, high);
    out[0] = (vu)_mm256_set_m128i(high[0], low[0]);
    out[1] = (vu)_mm256_set_m128i(high[1], low[1]);
}

/* The first entries of two neighbouring lanes, and their second entries. */
MR_INLINE void lookup_neighbours(const uint64_t *table, const vu pair[2], size_t lane, __m128 out[2]) {
    const uint32_t left = indices_of_lane(pair, lane), right = indices_of_lane(pair, lane + 1);
    MR_UNROLL
    for (int k = 0; k < 2; k++)
        out[k] = _mm_loadh_pi((__m128)_mm_loadl_epi64((const __m128i_u *)(table + (left >> 16 * k & 0xffff))),
                              (const __m64 *)(table + (right >> 16 * k & 0xffff)));
}

MR_INLINE void v_lookup_64(const uint64_t *table, const vu pair[2], vu out[4]) {
    __m128 entries[4][2];
    MR_UNROLL
    for (size_t i = 0; i < 4; i++)
        lookup_neighbours(table, pair, 2 * i, entries[i]);
    MR_UNROLL
    for (size_t k = 0; k < 2; k++) {
        const __m256 first = _mm256_set_m128(entries[2][k], entries[0][k]);
        const __m256 second = _mm256_set_m128(entries[3][k], entries[1][k]);
        out[2 * k] = (vu)_mm256_shuffle_ps(first, second, 0x88);
        out[2 * k + 1] = (vu)_mm256_shuffle_ps(first, second, 0xdd);
    }
}

MR_INLINE vf v_load_f16(const void *p) {
    return _mm256_cvtph_ps(load_128(p));
}

MR_INLINE vf v_load_bf16(const void *p) {
    return (vf)v_shuffle_bytes(v_quarters(p, 0, 0), v_lanes() * 0x02020000 + 0x01008080);
}

MR_INLINE vf v_load_i8(const void *p) {
    return v_to_floats((vu)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)p)));
}

MR_INLINE void v_store_f16(void *p, vf x) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/* ---- Bytes ---- */

MR_INLINE vu v_shuffle_bytes(vu bytes, vu index) {
    return (vu)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)index);
}

MR_INLINE void v_zip_32(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    out[1] = (vu)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
}

MR_INLINE void v_zip_64(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
    out[1] = (vu)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
}

/* Byte b keeps bit b of both nibbles of a byte of signs. The addition carries each to the top of its nibble,
 * and leaves no nibble zero. */
MR_INLINE void v_apply_signs(vu bytes[4], vu signs) {
    MR_UNROLL
    for (uint32_t k = 0; k < 4; k += 2) {
        vu tops = (v_repeat_byte(signs, k / 2) & 0x88442211) + 0x11446677;
        bytes[k] = (vu)_mm256_sign_epi8((__m256i)bytes[k], (__m256i)(tops << 4));
        bytes[k + 1] = (vu)_mm256_sign_epi8((__m256i)bytes[k + 1], (__m256i)tops);
    }
}

MR_INLINE vu v_round_to_bytes(const vf x[4]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    return (vu)_mm256_packs_epi16(low, high);
}

/* Products are added in 16 bits for as long as they cannot overflow. */
MR_INLINE vs v_dot(code_kind kind, const vu codes[4], const vu x[4]) {
    const int together = kind == CODES_SMALL ? 4 : kind == CODES_MEDIUM ? 2 : 1;
    __m256i pairs = _mm256_setzero_si256();
    vs sum = {0};
    MR_UNROLL
    for (int k = 0; k < 4; k++) {
        __m256i w = (__m256i)codes[k];
        __m256i product = has_signs(kind)
                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x[k], w))
                              : _mm256_maddubs_epi16(w, (__m256i)x[k]);
        pairs = k % together == 0 ? product : _mm256_add_epi16(pairs, product);
        if ((k + 1) % together == 0)
            sum += (vs)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    return sum;
}

/* ---- Numbers ---- */

MR_INLINE vu v_max_unsigned(vu a, vu b) {
    return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

MR_INLINE vf v_from_halves(vu halves) {
    __m256i low = (__m256i)v_shuffle_bytes(halves, (v_lanes() & 1) * 0x08080808 + 0x05040100);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(low, 0x08)));
}

MR_INLINE vf v_splat_half(uint16_t half) {
    return _mm256_cvtph_ps(_mm_set1_epi16((short)half));
}

MR_INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

MR_INLINE vf v_clamp(vf x, float limit) {
    return _mm256_min_ps(_mm256_set1_ps(limit), _mm256_max_ps(_mm256_set1_ps(-limit), x));
}

MR_INLINE float v_sum(vf x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

MR_INLINE vf v_sum_quarters(const vf *x) {
    return _mm256_permute2f128_ps(x[0], x[4], 0x20) + _mm256_permute2f128_ps(x[0], x[4], 0x31);
}

#endif
