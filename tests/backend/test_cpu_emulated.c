/* The AVX-512 kernels on any processor: their source is compiled over SIMDe's portable intrinsics. */
#include "support/cpu_kernels.h"

#if __has_include(<simde/x86/avx512.h>)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>

#include <string.h>

/* ---- The intrinsics that SIMDe 0.7 lacks, or leaves undefined ---- */

typedef int32_t ints __attribute__((vector_size(64)));
typedef int8_t chars __attribute__((vector_size(16)));
typedef uint16_t u16s __attribute__((vector_size(32)));

static __m512 from_f16(__m256i x) {
    __m512 out = {0};
    for (int i = 0; i < 16; i++)
        out[i] = mr_f16_to_f32(((u16s)x)[i]);
    return out;
}

static __m256i to_f16(__m512 x) {
    u16s out = {0};
    for (int i = 0; i < 16; i++)
        out[i] = mr_f32_to_f16(x[i]);
    return (__m256i)out;
}

static __m512i round_to_ints(__m512 x) {
    ints out = {0};
    for (int i = 0; i < 16; i++)
        out[i] = fabsf(x[i]) < 0x1p31f ? (int32_t)nearbyintf(x[i]) : INT32_MIN;
    return (__m512i)out;
}

static __m512i gather(__m512i out, unsigned mask, __m512i index, const void *table, size_t scale,
                      size_t bytes) {
    for (size_t i = 0; i < sizeof out / bytes; i++) {
        int64_t at = bytes == 4 ? ((ints)index)[i] : index[i];
        if (mask >> i & 1)
            memcpy((char *)&out + i * bytes, (const char *)table + at * (int64_t)scale, bytes);
    }
    return out;
}

/* SIMDe's shifts by 64 where a byte starts at bit 0. */
static __m512i multishift(__m512i starts, __m512i x) {
    typedef uint8_t bytes __attribute__((vector_size(64)));
    bytes out = {0};
    for (int i = 0; i < 64; i++) {
        const unsigned start = ((bytes)starts)[i] % 64;
        const uint64_t word = (uint64_t)x[i / 8];
        out[i] = (uint8_t)(word >> start | word << (64 - start) % 64);
    }
    return (__m512i)out;
}

static float add_lanes(__m512 x) {
    for (int width = 8; width > 0; width /= 2)
        for (int i = 0; i < width; i++)
            x[i] += x[i + width];
    return x[0];
}

// NOLINTBEGIN(bugprone-reserved-identifier): the instruction set names them
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_mask_i32gather_epi32
#undef _mm512_mask_i64gather_epi64
#undef _mm512_multishift_epi64_epi8
#undef _mm512_reduce_add_ps
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepi8_epi32(x) ((__m512i) __builtin_convertvector((chars)(x), ints))
#define _mm512_cvtepi32_epi16(x) ((__m256i) __builtin_convertvector((ints)(x), u16s))
#define _mm512_cvtepu16_epi32(x) ((__m512i) __builtin_convertvector((u16s)(x), ints))
#define _mm512_cvtph_ps(x) from_f16(x)
#define _mm512_cvtps_ph(x, rounding) to_f16(x)
#define _mm512_cvtps_epi32(x) round_to_ints(x)
#define _mm512_mask_i32gather_epi32(...) gather(__VA_ARGS__, 4)
#define _mm512_mask_i64gather_epi64(...) gather(__VA_ARGS__, 8)
#define _mm512_multishift_epi64_epi8(starts, x) multishift(starts, x)
#define _mm512_reduce_add_ps(x) add_lanes(x)
#define _mm512_shuffle_f32x4(a, b, which) ((__m512)_mm512_shuffle_i32x4((__m512i)(a), (__m512i)(b), which))
// NOLINTEND(bugprone-reserved-identifier)

#define MR_INLINE static __attribute__((noinline, unused))
#include "backend/cpu/simd/avx512.h"

#include "backend/cpu/simd/block_kernels.h"
#include "backend/cpu/simd/floats.h"
#include "backend/cpu/simd/kv.h"
#include "backend/cpu/simd/vbmi.h"

int main(void) {
    mr_cpu_kernels kernels;
    mr_cpu_kernels_reference(&kernels);
    install_float_kernels(&kernels);
    install_block_kernels(&kernels);
    install_kv_kernels(&kernels);
    mr_cpu_kernels vbmi = kernels;
    install_vbmi_kernels(&vbmi);
    const int failures = run_cpu_kernel_tests("emulated AVX-512", &kernels);
    return failures + run_cpu_override_tests("emulated VBMI", &kernels, &vbmi) != 0;
}
#else
#include <stdio.h>

int main(void) {
    puts("skipped: SIMDe is not installed");
    return 77;
}
#endif
