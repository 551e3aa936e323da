/* Each block format, as bytes that an integer dot product takes.
 *
 * A step is LANES groups of 16 consecutive values, one group to a lane. No format has a scale for fewer than
 * 16 values, so a step needs one vector of scales, and one conversion to float. The 16 bytes of a lane are
 * spread over four vectors: byte b of vector k is value 4k + b of the group (MR_INPUT_Q8_QUADS), or value
 * 4b + k for Q2_0, which needs no shuffle that way (MR_INPUT_Q8_PLANES).
 *
 * An unpacker gets the step's first block. With 8 lanes a block of 256 values is two steps, and `half` says
 * which. In the formulas, t is a lane's group within its block, t / 2 its sub-block of 32, t / 4 its quarter.
 */
#ifndef MR_BACKEND_CPU_SIMD_UNPACK_H
#define MR_BACKEND_CPU_SIMD_UNPACK_H

enum { STEP = 16 * LANES };

/* A weight is scale * code + offset. */
typedef struct weight_step {
    vu codes[4];
    vf scale, offset;
} weight_step;

typedef void unpacker(const uint8_t *b, size_t half, weight_step *w);

/* ---- Parts ---- */

MR_INLINE vu groups_of(size_t half) {
    return v_lanes() + (uint32_t)(half * LANES);
}

MR_INLINE vu quarters_of(const uint8_t *p, size_t half, size_t near, size_t far) {
    return v_quarters(p + half * far, near, far);
}

MR_INLINE vf half_at(const uint8_t *p) {
    return v_splat_half(read_u16(p));
}

/* For codes that stand for code - bias. */
MR_INLINE void set_scale(weight_step *w, vf scale, float bias) {
    w->scale = scale;
    w->offset = scale * -bias;
}

MR_INLINE void set_signed_scale(weight_step *w, vf scale) {
    set_scale(w, scale, HAS_SIGNED_DOT ? 0 : 128);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        w->codes[k] ^= HAS_SIGNED_DOT ? 0 : 0x80808080;
}

/* Runs of 16 bytes, `stride` apart, whose low nibbles are one group and whose high nibbles are the next. This
 * leaves other bits in the high nibbles of the codes. */
MR_INLINE void spread_nibble_runs(const uint8_t *p, size_t half, size_t stride, vu codes[4]) {
    vu zipped[2];
    v_zip_32(quarters_of(p, half, 2 * stride, 4 * stride),
             quarters_of(p + stride, half, 2 * stride, 4 * stride), zipped);
    v_zip_32(zipped[0], zipped[0] >> 4, codes);
    v_zip_32(zipped[1], zipped[1] >> 4, codes + 2);
}

MR_INLINE void nibble_runs(const uint8_t *p, size_t half, size_t stride, vu codes[4]) {
    spread_nibble_runs(p, half, stride, codes);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        codes[k] &= 0x0f0f0f0f;
}

/* The groups of a quarter are the bits `mask` in the bytes of a, b, a >> shift and b >> shift. */
MR_INLINE void bit_fields(vu a, vu b, int shift, uint8_t mask, vu codes[4]) {
    vu zipped[2];
    v_zip_32(a, b, zipped);
    v_zip_64(zipped[0], zipped[0] >> shift, codes);
    v_zip_64(zipped[1], zipped[1] >> shift, codes + 2);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        codes[k] &= mask * 0x01010101U;
}

/* The K formats' two-bit fields: 32 bytes hold 128 values. */
MR_INLINE void two_bit_fields(const uint8_t *p, size_t half, vu codes[4]) {
    vu shift = groups_of(half) & 4;
    bit_fields(quarters_of(p, half, 0, 32) >> shift, quarters_of(p + 16, half, 0, 32) >> shift, 2, 3, codes);
}

/* The K formats' high bits: bit s of 32 bytes belongs to sub-block s. It becomes bit `place` of the code. */
MR_INLINE void add_high_bits(const uint8_t *p, size_t half, int place, vu codes[4]) {
    vu shift = groups_of(half) / 4 * 2;
    vu high[4];
    bit_fields(v_quarters(p, 0, 0) >> shift << place, v_quarters(p + 16, 0, 0) >> shift << place, 1,
               (uint8_t)(1 << place), high);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        codes[k] |= high[k];
}

/* The nibble of each group, in eight bytes that start at byte `first` of the 16 at `p`. */
MR_INLINE vu group_nibbles(const uint8_t *p, uint32_t first, vu t) {
    return v_pick_bytes(p, first + t / 2) >> (t % 2 * 4) & 15;
}

/* ---- Blocks of 32 and 64 values ---- */

MR_INLINE void set_scale_and_minimum(weight_step *w, vu halves) {
    w->scale = v_from_halves(halves);
    w->offset = v_from_halves(halves >> 16);
}

/* A u32 in each block has a fifth bit for each value. */
MR_INLINE void add_fifth_bits(const uint8_t *p, size_t stride, vu codes[4]) {
    vu bits = v_block_dwords(p, stride) >> (v_lanes() % 2 * 16);
    MR_UNROLL
    for (int k = 0; k < 4; k++) /* the product takes bit b to bit 4 of byte b */
        codes[k] |= (bits >> 4 * k & 15) * 0x02040810 & 0x10101010;
}

MR_INLINE void look_up_nibbles(vu table, vu codes[4]) {
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        codes[k] = v_shuffle_bytes(table, codes[k]);
}

MR_INLINE void look_up_iq4(vu codes[4]) {
    look_up_nibbles(v_quarters(mr_codebook_iq4, 0, 0), codes);
}

/* A bias makes the codebook's values unsigned, as those multiply faster. */
MR_INLINE void finish_fp4(weight_step *w, vf scale) {
    look_up_nibbles((vu)((vb)v_quarters(mr_codebook_fp4, 0, 0) + 12), w->codes);
    set_scale(w, scale, 12);
}

MR_INLINE void unpack_Q2_0(const uint8_t *b, size_t half, weight_step *w) {
    vu bytes = quarters_of(b + 2, half, 18, 36);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        w->codes[k] = bytes >> 2 * k & 0x03030303;
    set_scale(w, v_block_halves(b, 18, 4), 1);
}

MR_INLINE void unpack_Q4_0(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 2, half, 18, w->codes);
    set_scale(w, v_block_halves(b, 18, 2), 8);
}

MR_INLINE void unpack_Q4_1(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 4, half, 20, w->codes);
    set_scale_and_minimum(w, v_block_dwords(b, 20));
}

MR_INLINE void unpack_Q5_0(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 6, half, 22, w->codes);
    add_fifth_bits(b + 2, 22, w->codes);
    set_scale(w, v_block_halves(b, 22, 2), 16);
}

MR_INLINE void unpack_Q5_1(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 8, half, 24, w->codes);
    add_fifth_bits(b + 4, 24, w->codes);
    set_scale_and_minimum(w, v_block_dwords(b, 24));
}

MR_INLINE void unpack_Q8_0(const uint8_t *b, size_t half, weight_step *w) {
    vu groups[4];
    MR_UNROLL
    for (size_t j = 0; j < 4; j++)
        groups[j] = quarters_of(b + 2 + j / 2 * 34 + j % 2 * 16, half, 68, 136);
    v_transpose(groups, w->codes);
    set_signed_scale(w, v_block_halves(b, 34, 2));
}

MR_INLINE void unpack_IQ4_NL(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 2, half, 18, w->codes);
    look_up_iq4(w->codes);
    set_signed_scale(w, v_block_halves(b, 18, 2));
}

/* The exponent byte e stands for 2^(e - 128). Below 2 that is subnormal, and becomes 0. */
MR_INLINE void unpack_MXFP4(const uint8_t *b, size_t half, weight_step *w) {
    nibble_runs(b + 1, half, 17, w->codes);
    vu e = v_max_unsigned(v_block_bytes(b, 17), v_splat(1));
    finish_fp4(w, (vf)((e - 1) << 23));
}

/* A block is a quarter. A group is two dwords: their low nibbles, then their high ones. */
MR_INLINE void unpack_NVFP4(const uint8_t *b, size_t half, weight_step *w) {
    vu zipped[2];
    v_zip_32(quarters_of(b + 4, half, 36, 72), quarters_of(b + 20, half, 36, 72), zipped);
    v_zip_32(zipped[0], zipped[1], w->codes);
    MR_UNROLL
    for (int k = 0; k < 2; k++) {
        w->codes[k + 2] = w->codes[k] >> 4 & 0x0f0f0f0f;
        w->codes[k] &= 0x0f0f0f0f;
    }
    vu e4m3 = v_shuffle_bytes(quarters_of(b, half, 36, 72), v_lanes() % 4 | 0x80808000);
    finish_fp4(w, v_from_halves((e4m3 & (vu)(e4m3 != 0x7f) & 0x7f) << 7) * 128);
}

/* ---- Blocks of 256 values with sub-scales ---- */

MR_INLINE void unpack_IQ4_XS(const uint8_t *b, size_t half, weight_step *w) {
    vu s = groups_of(half) / 2;
    nibble_runs(b + 8, half, 16, w->codes);
    look_up_iq4(w->codes);
    vu low = v_splat(read_u32(b + 4)) >> 4 * s & 15;
    vu high = v_splat(read_u32(b)) >> (12 + 2 * s) & 0x30;
    set_signed_scale(w, half_at(b) * v_to_floats((low | high) - 32));
}

MR_INLINE void unpack_Q2_K(const uint8_t *b, size_t half, weight_step *w) {
    two_bit_fields(b + 16, half, w->codes);
    vu scales = v_pick_bytes(b, groups_of(half));
    w->scale = half_at(b + 80) * v_to_floats(scales & 15);
    w->offset = half_at(b + 82) * v_to_floats(-(scales >> 4));
}

MR_INLINE void unpack_Q3_K(const uint8_t *b, size_t half, weight_step *w) {
    vu t = groups_of(half);
    two_bit_fields(b + 32, half, w->codes);
    add_high_bits(b, half, 2, w->codes);
    vu low = v_pick_bytes(b + 92, 4 + t % 8) >> (t / 8 * 4) & 15;
    vu high = v_pick_bytes(b + 92, 12 + t % 4) >> (t / 4 * 2) & 3;
    set_scale(w, half_at(b + 108) * v_to_floats((low | high << 4) - 32), 4);
}

/* Q4_K and Q5_K: 32 bytes of nibbles for each quarter, and 6-bit scales and minima after the two halves. */
MR_INLINE void unpack_nibbles_K(const uint8_t *b, const uint8_t *nibbles, size_t half, weight_step *w) {
    bit_fields(quarters_of(nibbles, half, 32, 64), quarters_of(nibbles + 16, half, 32, 64), 4, 15, w->codes);
    vu s = groups_of(half) / 2;
    vu early = (vu)(s < 4);
    vu first = v_pick_bytes(b, s);
    vu second = v_pick_bytes(b, 4 + s);
    vu third = v_pick_bytes(b, 8 + s);
    vu scale = (early & second & 63) | (~early & ((third & 15) | (first >> 2 & 0x30)));
    vu minimum = (early & third & 63) | (~early & (third >> 4 | (second >> 2 & 0x30)));
    w->scale = half_at(b) * v_to_floats(scale);
    w->offset = half_at(b + 2) * v_to_floats(-minimum);
}

MR_INLINE void unpack_Q4_K(const uint8_t *b, size_t half, weight_step *w) {
    unpack_nibbles_K(b, b + 16, half, w);
}

MR_INLINE void unpack_Q5_K(const uint8_t *b, size_t half, weight_step *w) {
    unpack_nibbles_K(b, b + 48, half, w);
    add_high_bits(b + 16, half, 4, w->codes);
}

MR_INLINE void unpack_Q6_K(const uint8_t *b, size_t half, weight_step *w) {
    vu t = groups_of(half);
    vu groups[4];
    MR_UNROLL
    for (size_t j = 0; j < 4; j++) {
        vu low = quarters_of(b + 16 * j, half, 0, 64) >> (t & 4);
        vu high = quarters_of(b + 128 + j % 2 * 16, half, 0, 32) << (~t & 4) >> (j & 2);
        groups[j] = (low & 0x0f0f0f0f) | (high & 0x30303030);
    }
    v_transpose(groups, w->codes);
    vs scale = (vs)v_shuffle_bytes(v_quarters(b + 192, 0, 0), t << 24 | 0x808080) >> 24;
    set_scale(w, half_at(b + 208) * v_to_floats((vu)scale), 32);
}

/* ---- Blocks of 256 values from a codebook ----
 * Their unpackers find the entries in `codes` already: see codebooks.h. */

/* `signs` has a bit for each of the lane's 16 values. The sub-scale n stands for 2n + 1. The codebook's
 * values are below `bias`, which makes them unsigned, as those multiply faster. */
MR_INLINE void finish_biased(weight_step *w, vu signs, vf scale, vu sub_scale, uint8_t bias) {
    v_apply_signs(w->codes, signs);
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        w->codes[k] = (vu)((vb)w->codes[k] + (int8_t)bias);
    set_scale(w, scale * v_to_floats(2 * sub_scale + 1), bias);
}

MR_INLINE void finish_signed(weight_step *w, vu signs, vf scale, vu sub_scale) {
    finish_biased(w, signs, scale, sub_scale, 64);
}

/* Two sets of seven signs, each completed by the eighth that makes their count even. */
MR_INLINE vu with_parity(vu first, vu second) {
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    vu signs = (first & 0x7f) | (second & 0x7f) << 8;
    return signs | v_shuffle_bytes(v_quarters(odd, 0, 0), (signs ^ signs >> 4) & 0x0f0f);
}

/* A u32 for each sub-block has four sets of seven signs, and the sub-scale. */
MR_INLINE void finish_xxs(weight_step *w, vu word, vf scale) {
    vu sevens = word >> (v_lanes() % 2 * 14);
    finish_signed(w, with_parity(sevens, sevens >> 7), scale, word >> 28);
}

MR_INLINE void unpack_IQ2_XXS(const uint8_t *b, size_t half, weight_step *w) {
    finish_xxs(w, v_pick_lanes(v_load(b + 2 + 32 * half), v_lanes() | 1), half_at(b) * 0.125f);
}

MR_INLINE void unpack_IQ2_XS(const uint8_t *b, size_t half, weight_step *w) {
    vu words = v_load(b + 2 + 32 * half);
    finish_signed(w, with_parity(words >> 9, words >> 25), half_at(b) * 0.125f,
                  group_nibbles(b + 58, 8, groups_of(half)));
}

MR_INLINE void unpack_IQ2_S(const uint8_t *b, size_t half, weight_step *w) {
    finish_signed(w, v_words(b + 34 + 16 * half), half_at(b) * 0.125f,
                  group_nibbles(b + 66, 8, groups_of(half)));
}

MR_INLINE void unpack_IQ3_XXS(const uint8_t *b, size_t half, weight_step *w) {
    finish_xxs(w, v_pick_dwords(b + 66, groups_of(half) / 2), half_at(b) * 0.25f);
}

MR_INLINE void unpack_IQ3_S(const uint8_t *b, size_t half, weight_step *w) {
    vu sub_scale = v_splat(read_u32(b + 106)) >> (groups_of(half) / 2 * 4) & 15;
    finish_biased(w, v_words(b + 74 + 16 * half), half_at(b), sub_scale, 16);
}

/* Each of the lane's two entries has a bit that picks -1/8 over +1/8 as the shift of its values. Codes are in
 * eighths, plus 9. */
MR_INLINE void finish_iq1(const vu lowered[2], vf scale, vu sub_scale, weight_step *w) {
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        w->codes[k] = (vu)((vb)w->codes[k] + 1) << 3 | (((lowered[k / 2] & 1) - 1) & 0x02020202);
    set_scale(w, scale * 0.125f * v_to_floats(2 * (sub_scale & 7) + 1), 9);
}

MR_INLINE vu pick_words(const uint8_t *p, vu index) {
    return v_shuffle_bytes(v_quarters(p, 0, 0), index * 0x0202 + 0x80800100);
}

MR_INLINE void unpack_IQ1_S(const uint8_t *b, size_t half, weight_step *w) {
    vu word = pick_words(b + 34, groups_of(half) / 2);
    finish_iq1((vu[]){word >> 15, word >> 15}, half_at(b), word >> 12, w);
}

MR_INLINE void unpack_IQ1_M(const uint8_t *b, size_t half, weight_step *w) {
    vu t = groups_of(half);
    vu high = v_pick_bytes(b + 32, t);
    unsigned scale = 0;
    MR_UNROLL
    for (int k = 0; k < 4; k++)
        scale |= (unsigned)(b[49 + 2 * k] >> 4) << 4 * k;
    finish_iq1((vu[]){high >> 3, high >> 7}, v_splat_half((uint16_t)scale),
               pick_words(b + 40, 4 + t / 4) >> (t % 4 * 3), w);
}

/* ---- What each type's unpacker gives ---- */

MR_INLINE mr_input_format input_format_of(mr_type type) {
    return type == MR_Q2_0 ? MR_INPUT_Q8_PLANES : MR_INPUT_Q8_QUADS;
}

MR_INLINE code_kind kind_of(mr_type type) {
    switch (type) {
    case MR_Q6_K:
        return CODES_MEDIUM;
    case MR_Q8_0:
    case MR_IQ4_NL:
    case MR_IQ4_XS:
        return CODES_SIGNED;
    case MR_IQ2_XXS:
    case MR_IQ2_XS:
    case MR_IQ2_S:
    case MR_IQ3_XXS:
        return CODES_LARGE;
    default:
        return CODES_SMALL;
    }
}

#endif
