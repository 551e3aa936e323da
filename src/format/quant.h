/* The exact values of each number format, in plain C. Every faster decoder is tested against these. */
#ifndef MR_FORMAT_QUANT_H
#define MR_FORMAT_QUANT_H

#include "format/types.h"

#include <stddef.h>
#include <stdint.h>

typedef struct mr_type_info {
    const char *name;
    uint32_t block_values, block_bytes;
} mr_type_info;

/* NULL for an id that Moraine does not know. */
const mr_type_info *mr_type_describe(uint32_t id);
/* `values` is a whole number of blocks, here and below. */
size_t mr_type_bytes(mr_type type, size_t values);
/* `blocks` may be unaligned. */
void mr_dequantize(mr_type type, const void *blocks, size_t values, float *out);

float mr_f16_to_f32(uint16_t half);
uint16_t mr_f32_to_f16(float value); /* to nearest even */

/* Codebooks: an entry is 8 or 4 signed bytes, the first value lowest. The numbers stand in
 * format/codebooks/NAME.inc, where the GPU kernels find them too. */
extern const uint64_t mr_codebook_iq2_xxs[256], mr_codebook_iq2_xs[512], mr_codebook_iq2_s[1024];
extern const uint64_t mr_codebook_iq1[2048];
extern const uint32_t mr_codebook_iq3_xxs[256], mr_codebook_iq3_s[512];
extern const int8_t mr_codebook_iq4[16];
extern const int8_t mr_codebook_fp4[16]; /* the values of E2M1, doubled */

#endif
