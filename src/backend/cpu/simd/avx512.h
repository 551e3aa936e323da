/* The vector operations that the kernels are written in, with AVX-512 F, BW, DQ, VL and VNNI.
 * simd/vector.h describes them. The includer supplies the intrinsics, so that a test can emulate them. */
#ifndef MR_BACKEND_CPU_SIMD_AVX512_H
#define MR_BACKEND_CPU_SIMD_AVX512_H

enum { LANES = 16, HAS_SIGNED_DOT = 0, FLOAT_TILE_INPUTS = 4, INDICES_AHEAD = 0 };

#include "backend/cpu/simd/vector.h"

MR_INLINE vu v_lanes(void) {
    return (vu){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

/* ---- Loads and stores ---- */

MR_INLINE __m128i load_128(const void *p) {
    return _mm_loadu_si128((const __m128i *)p);
}

MR_INLINE __m256i load_256(const void *p) {
    return _mm256_loadu_si256((const __m256i *)p);
}

MR_INLINE vu v_quarters(const void *p, size_t near, size_t far) {
    const char *bytes = p;
    if ((near == 18 || near == 36) && far == 2 * near) {
        /* With blocks of 18 bytes, a vector from each end has two of the quarters, in whole lanes. */
        const vu odd = v_lanes() / 4 % 2, upper = v_lanes() / 8, lane = v_lanes() % 4;
        const vu index = near == 18 ? 9 * upper + 19 * odd : 9 * odd + 19 * upper;
        return (vu)_mm512_permutex2var_epi32((__m512i)v_load(bytes), (__m512i)(index + lane),
                                             (__m512i)v_load(bytes + far + near - 48));
    }
    __m512i all = _mm512_broadcast_i32x4(load_128(bytes));
    if (near == 0)
        return (vu)(far == 0 ? all : _mm512_mask_broadcast_i32x4(all, 0xff00, load_128(bytes + far)));
    all = _mm512_inserti32x4(all, load_128(bytes + near), 1);
    all = _mm512_inserti32x4(all, load_128(bytes + far), 2);
    return (vu)_mm512_inserti32x4(all, load_128(bytes + far + near), 3);
}

MR_INLINE vu v_words(const void *p) {
    return (vu)_mm512_cvtepu16_epi32(load_256(p));
}

MR_INLINE vu v_pick_dwords(const void *p, vu index) {
    return (vu)_mm512_permutexvar_epi32((__m512i)index, _mm512_castsi256_si512(load_256(p)));
}

MR_INLINE vu v_block_dwords(const uint8_t *p, size_t stride) {
    __m512i all = _mm512_set1_epi32((int)read_u32(p));
    MR_UNROLL
    for (size_t block = 1; block < LANES / 2; block++)
        all = _mm512_mask_set1_epi32(all, (uint16_t)(3 << 2 * block), (int)read_u32(p + block * stride));
    return (vu)all;
}

MR_INLINE vu v_block_bytes(const uint8_t *p, size_t stride) {
    const vu at = v_lanes() / 2 * (uint32_t)stride;
    const vu words =
        (vu)_mm512_permutex2var_epi16((__m512i)v_load(p), (__m512i)(at / 2), (__m512i)v_load(p + 64));
    return words >> at % 2 * 8 & 255;
}

MR_INLINE vf v_block_halves(const uint8_t *p, size_t stride, int lanes) {
    if (stride != 18) /* at that size, the most common, the halves lie within one or two vectors */
        return v_from_halves(v_block_dwords(p, stride));
    __m512i index = (__m512i)(v_lanes() * 2 / (uint32_t)lanes * 9 * 0x00010001 & 0x003f003f);
    __m512i halves = lanes == 4
                         ? _mm512_permutexvar_epi16(index, (__m512i)v_load(p))
                         : _mm512_permutex2var_epi16((__m512i)v_load(p), index, (__m512i)v_load(p + 64));
    return _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
}

/* A gather waits for what its register last held. If the compiler knows that every lane is written, it does
 * not clear the register first. */
MR_INLINE uint16_t every_lane(void) {
    uint16_t mask = 0xffff;
    __asm__("" : "+r"(mask));
    return mask;
}

MR_INLINE __m512 gather_64(const uint64_t *table, vu index) {
    return (__m512)_mm512_mask_i64gather_epi64(_mm512_setzero_si512(), (uint8_t)every_lane(), (__m512i)index,
                                               table, 8);
}

MR_INLINE vu gather_32(const uint32_t *table, vu index) {
    return (vu)_mm512_mask_i32gather_epi32(_mm512_setzero_si512(), every_lane(), (__m512i)index, table, 4);
}

MR_INLINE void v_prepare_lookup(vu first, vu second, vu pair[2]) {
    pair[0] = first;
    pair[1] = second;
}

MR_INLINE void v_lookup_32(const uint32_t *table, const vu pair[2], vu out[2]) {
    out[0] = gather_32(table, pair[0]);
    out[1] = gather_32(table, pair[1]);
}

MR_INLINE void v_lookup_64(const uint64_t *table, const vu pair[2], vu out[4]) {
    MR_UNROLL
    for (size_t k = 0; k < 2; k++) {
        vu wide[2];
        v_zip_32(pair[k], v_splat(0), wide);
        __m512 first = gather_64(table, wide[0]);
        __m512 second = gather_64(table, wide[1]);
        out[2 * k] = (vu)_mm512_shuffle_ps(first, second, 0x88);
        out[2 * k + 1] = (vu)_mm512_shuffle_ps(first, second, 0xdd);
    }
}

MR_INLINE vf v_load_f16(const void *p) {
    return _mm512_cvtph_ps(load_256(p));
}

MR_INLINE vf v_load_bf16(const void *p) {
    __m512i words = _mm512_castsi256_si512(load_256(p));
    return (vf)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(v_lanes() << 16), words);
}

MR_INLINE vf v_load_i8(const void *p) {
    return v_to_floats((vu)_mm512_cvtepi8_epi32(load_128(p)));
}

MR_INLINE void v_store_f16(void *p, vf x) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/* ---- Bytes ---- */

MR_INLINE vu v_shuffle_bytes(vu bytes, vu index) {
    return (vu)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)index);
}

MR_INLINE void v_zip_32(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b);
    out[1] = (vu)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);
}

MR_INLINE void v_zip_64(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b);
    out[1] = (vu)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b);
}

MR_INLINE void v_apply_signs(vu bytes[4], vu signs) {
    MR_UNROLL
    for (uint32_t k = 0; k < 4; k++) {
        __m512i x = (__m512i)bytes[k];
        uint64_t negative = _mm512_test_epi8_mask((__m512i)v_repeat_byte(signs, k / 2),
                                                  (__m512i)v_splat(0x08040201U << k % 2 * 4));
        bytes[k] = (vu)_mm512_mask_sub_epi8(x, negative, _mm512_setzero_si512(), x);
    }
}

MR_INLINE vu v_round_to_bytes(const vf x[4]) {
    __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
    __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
    return (vu)_mm512_packs_epi16(low, high);
}

MR_INLINE vs v_dot(code_kind kind, const vu codes[4], const vu x[4]) {
    (void)kind; /* any unsigned byte will do */
    __m512i sum = _mm512_setzero_si512();
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        sum = _mm512_dpbusd_epi32(sum, (__m512i)codes[k], (__m512i)x[k]);
    return (vs)sum;
}

/* ---- Numbers ---- */

MR_INLINE vu v_max_unsigned(vu a, vu b) {
    return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

MR_INLINE vf v_from_halves(vu halves) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)halves));
}

MR_INLINE vf v_splat_half(uint16_t half) {
    return _mm512_cvtph_ps(_mm256_set1_epi16((short)half));
}

MR_INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

MR_INLINE vf v_clamp(vf x, float limit) {
    return _mm512_min_ps(_mm512_set1_ps(limit), _mm512_max_ps(_mm512_set1_ps(-limit), x));
}

MR_INLINE float v_sum(vf x) {
    return _mm512_reduce_add_ps(x);
}

MR_INLINE vf v_sum_quarters(const vf *x) {
    const vf first = _mm512_shuffle_f32x4(x[0], x[4], 0x44) + _mm512_shuffle_f32x4(x[0], x[4], 0xee);
    const vf second = _mm512_shuffle_f32x4(x[8], x[12], 0x44) + _mm512_shuffle_f32x4(x[8], x[12], 0xee);
    return _mm512_shuffle_f32x4(first, second, 0x88) + _mm512_shuffle_f32x4(first, second, 0xdd);
}

#endif
