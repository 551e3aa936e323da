/* RoPE (rotary position embedding), in the interleaved multimodal form, M-RoPE.
 *
 * It rotates the first MR_ROPE = 64 values of a query or key head in pairs, and leaves the rest. A token has
 * three positions P = (time, row, column), which in text are equal. For j from 0 to 31:
 *
 *   angle      = P[j mod 3] * base^(-j / 32)
 *   x'[j]      = x[j] cos(angle) - x[j + 32] sin(angle)
 *   x'[j + 32] = x[j + 32] cos(angle) + x[j] sin(angle)
 *
 * YaRN (Peng et al., 2023) stretches the context by a factor s. Frequencies that turn often within the
 * original context stay, slow ones are divided by s, and a ramp blends those between:
 *
 *   r[j]       = clamp((j - ramp_start) / (ramp_end - ramp_start), 0, 1)
 *   angle     *= 1 - r[j] + r[j] / s
 *   cos, sin  *= attention_factor, by default 1 + ln(s) / 10
 *
 * The host computes the cosines and sines of each row, and the back ends apply them. An angle in f32 would be
 * off by 0.01 at the end of the context. So a position is split into a coarse and a fine part, whose angles
 * are added in double precision: that needs few sines, and is exact to f32 at any position. */
#ifndef MR_MODEL_ROPE_H
#define MR_MODEL_ROPE_H

#include "backend/backend.h"

enum { MR_ROPE_FINE = 128 };

typedef struct mr_rope_angles_f64 {
    double cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_rope_angles_f64;

typedef struct mr_rope_table {
    double frequencies[MR_ROPE / 2], magnitude;
    mr_rope_angles_f64 fine[MR_ROPE_FINE];
    mr_rope_angles_f64 coarse; /* of the last position's coarse part, */
    uint32_t start;            /* which is this */
} mr_rope_table;

void mr_rope_table_init(mr_rope_table *table, const mr_dims *dims);
/* The result depends on the hyperparameters and the position alone. */
void mr_rope_at(mr_rope_table *table, uint32_t position, mr_rope_angles *out);
/* For the token at `row` and `column` of a picture that starts at `position`:
 * P = (position, position + row, position + column). */
void mr_rope_in_picture(mr_rope_table *table, uint32_t position, uint32_t row, uint32_t column,
                        mr_rope_angles *out);

#endif
