/* The fast kernels are written once, over vectors of LANES 32-bit lanes, and compiled for each instruction
 * set. Plain arithmetic uses the compiler's vector operators. This file declares the rest, which the
 * instruction set's header defines after it has set:
 *
 *   LANES              8 or 16. Four lanes are a quarter, so a vector has two or four quarters.
 *   HAS_SIGNED_DOT     whether v_dot takes signed codes
 *   FLOAT_TILE_INPUTS  the inputs that a tile of a float matmul has registers for
 *   INDICES_AHEAD      1 if codebook indices should be prepared a block before their look-ups, or 0
 *
 * Loads may be unaligned, and read only the bytes that they name. */
#ifndef MR_BACKEND_CPU_SIMD_VECTOR_H
#define MR_BACKEND_CPU_SIMD_VECTOR_H

#include "backend/cpu/kernels.h"

#include <string.h>

/* Kernels rely on constant arguments being folded. An emulation does without, and compiles sooner. */
#ifndef MR_INLINE
#define MR_INLINE static inline __attribute__((always_inline))
#endif

typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int32_t vs __attribute__((vector_size(4 * LANES)));
typedef int8_t vb __attribute__((vector_size(4 * LANES)));
typedef float vf __attribute__((vector_size(4 * LANES)));

/* The range of the bytes that stand for weights. */
typedef enum code_kind {
    CODES_SMALL,  /* 0 to 32 */
    CODES_MEDIUM, /* 0 to 64 */
    CODES_LARGE,  /* 0 to 128 */
    CODES_SIGNED, /* -128 to 127 */
} code_kind;

static inline bool has_signs(code_kind kind) {
    return HAS_SIGNED_DOT && kind == CODES_SIGNED;
}

/* 0, 1, 2 ... */
MR_INLINE vu v_lanes(void);

/* Quarters from p, p + near, p + far and p + far + near, as many as there are. May read what lies between. */
MR_INLINE vu v_quarters(const void *p, size_t near, size_t far);
/* A u16 for each lane. */
MR_INLINE vu v_words(const void *p);
/* Of the eight u32 at `p`, the one that each lane names. */
MR_INLINE vu v_pick_dwords(const void *p, vu index);
/* The u32 at p, at p + stride and so on, each in two lanes. */
MR_INLINE vu v_block_dwords(const uint8_t *p, size_t stride);
/* The same for a byte, with a stride of 16 to 18. */
MR_INLINE vu v_block_bytes(const uint8_t *p, size_t stride);
/* The f16 that starts each block of `stride` bytes, in 2 or 4 lanes. May read all of those blocks. */
MR_INLINE vf v_block_halves(const uint8_t *p, size_t stride, int lanes);
/* Leaves two vectors of 16-bit indices at `pair`, in the form that the look-ups below want. Those are faster
 * if other work comes between. */
MR_INLINE void v_prepare_lookup(vu first, vu second, vu pair[2]);
MR_INLINE void v_lookup_32(const uint32_t *table, const vu pair[2], vu out[2]);
/* The low and the high halves of the first entries, and then of the second. */
MR_INLINE void v_lookup_64(const uint64_t *table, const vu pair[2], vu out[4]);
MR_INLINE vf v_load_f16(const void *p);
MR_INLINE vf v_load_bf16(const void *p);
MR_INLINE vf v_load_i8(const void *p);
MR_INLINE void v_store_f16(void *p, vf x);

/* Within each quarter. An index with its top bit set gives zero. */
MR_INLINE vu v_shuffle_bytes(vu bytes, vu index);
/* Within each quarter: a0 b0 a1 b1, and a2 b2 a3 b3. */
MR_INLINE void v_zip_32(vu a, vu b, vu out[2]);
/* Within each quarter: a0 a1 b0 b1, and a2 a3 b2 b3. */
MR_INLINE void v_zip_64(vu a, vu b, vu out[2]);
/* Negates byte b of bytes[k] if its lane of `signs` has bit 4k + b. */
MR_INLINE void v_apply_signs(vu bytes[4], vu signs);
/* Each quarter gets the 16 values of that quarter of x[0] to x[3], rounded to the nearest signed byte. */
MR_INLINE vu v_round_to_bytes(const vf x[4]);
/* For each lane, the sum of its 16 products. `x` has bytes from -127 to 127. */
MR_INLINE vs v_dot(code_kind kind, const vu codes[4], const vu x[4]);

MR_INLINE vu v_max_unsigned(vu a, vu b);
/* From the f16 in the low half of each lane. */
MR_INLINE vf v_from_halves(vu halves);
MR_INLINE vf v_splat_half(uint16_t half);
/* a * b + c */
MR_INLINE vf v_fma(vf a, vf b, vf c);
/* To within plus and minus `limit`. NaN stays. */
MR_INLINE vf v_clamp(vf x, float limit);
/* Adds the upper half of the lanes to the lower half, until one is left. */
MR_INLINE float v_sum(vf x);
/* Quarter q is what that leaves of x[4q] when it has come down to four lanes. */
MR_INLINE vf v_sum_quarters(const vf *x);

/* ---- The same for every instruction set ---- */

MR_INLINE uint16_t read_u16(const void *p) {
    uint16_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

MR_INLINE uint32_t read_u32(const void *p) {
    uint32_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

typedef vu unaligned_vu __attribute__((aligned(1), may_alias));

MR_INLINE vu v_load(const void *p) {
    return *(const unaligned_vu *)p;
}

MR_INLINE vf v_load_f32(const void *p) {
    return (vf)v_load(p);
}

MR_INLINE void v_store_f32(float *p, vf x) {
    *(unaligned_vu *)p = (vu)x;
}

MR_INLINE vu v_splat(uint32_t value) {
    return value + (vu){0};
}

MR_INLINE vf v_splat_f32(float value) {
    return value - (vf){0}; /* unlike adding zero, this changes no value and costs nothing */
}

/* From signed lanes. */
MR_INLINE vf v_to_floats(vu x) {
    return __builtin_convertvector((vs)x, vf);
}

/* Of the 16 bytes at `p`, the one that each lane names. */
MR_INLINE vu v_pick_bytes(const void *p, vu index) {
    return v_shuffle_bytes(v_quarters(p, 0, 0), index | 0x80808000);
}

/* Of the four lanes in its quarter, the one that each lane names. */
MR_INLINE vu v_pick_lanes(vu x, vu index) {
    return v_shuffle_bytes(x, (index & 3) * 0x04040404 + 0x03020100);
}

/* Byte `which` of each lane, four times. */
MR_INLINE vu v_repeat_byte(vu x, uint32_t which) {
    return v_shuffle_bytes(x, (v_lanes() % 4 * 4 + which) * 0x01010101);
}

/* Within each quarter, lane j of out[k] is lane k of in[j]. */
MR_INLINE void v_transpose(const vu in[4], vu out[4]) {
    vu first[2];
    vu second[2];
    v_zip_32(in[0], in[1], first);
    v_zip_32(in[2], in[3], second);
    v_zip_64(first[0], second[0], out);
    v_zip_64(first[1], second[1], out + 2);
}

/* Lane i is v_sum(x[i]), with the same bits, at a third of the cost. */
MR_INLINE vf v_sum_each(const vf x[LANES]) {
    vu fours[4];
    MR_UNROLL
    for (int j = 0; j < 4; j++)
        fours[j] = (vu)v_sum_quarters(x + j);
    v_transpose(fours, fours);
    return ((vf)fours[0] + (vf)fours[2]) + ((vf)fours[1] + (vf)fours[3]);
}

/* Brings the line `ahead` bytes on to the second-level cache. It may lie outside any object. */
MR_INLINE void prefetch(const void *p, size_t ahead) {
    __builtin_prefetch((const char *)p + ahead, 0, 2);
}

#endif
