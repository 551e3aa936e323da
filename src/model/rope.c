/* RoPE's cosines and sines, from the angle sum identities. */
#include "model/rope.h"

#include <math.h>

static void set_angles(const mr_rope_table *table, uint32_t position, mr_rope_angles_f64 *angles) {
    for (int j = 0; j < MR_ROPE / 2; j++) {
        double angle = position * table->frequencies[j];
        angles->cos[j] = cos(angle);
        angles->sin[j] = sin(angle);
    }
}

void mr_rope_table_init(mr_rope_table *table, const mr_dims *dims) {
    const mr_yarn *yarn = &dims->yarn;
    table->magnitude = yarn->original_context ? yarn->attention_factor : 1;
    for (int j = 0; j < MR_ROPE / 2; j++) {
        table->frequencies[j] = pow(dims->rope_base, -2.0 * j / MR_ROPE);
        if (yarn->original_context) {
            const double ramp = (j - (double)yarn->ramp_start) / (yarn->ramp_end - yarn->ramp_start);
            const double slowed = fmin(fmax(ramp, 0), 1);
            table->frequencies[j] *= 1 - slowed + slowed / yarn->factor;
        }
    }
    for (uint32_t position = 0; position < MR_ROPE_FINE; position++)
        set_angles(table, position, &table->fine[position]);
    table->coarse = table->fine[0];
    table->start = 0;
}

void mr_rope_at(mr_rope_table *table, uint32_t position, mr_rope_angles *out) {
    uint32_t start = position - position % MR_ROPE_FINE;
    if (start != table->start) {
        set_angles(table, start, &table->coarse);
        table->start = start;
    }
    const mr_rope_angles_f64 *coarse = &table->coarse, *fine = &table->fine[position - start];
    for (int j = 0; j < MR_ROPE / 2; j++) {
        out->cos[j] =
            (float)(table->magnitude * (coarse->cos[j] * fine->cos[j] - coarse->sin[j] * fine->sin[j]));
        out->sin[j] =
            (float)(table->magnitude * (coarse->sin[j] * fine->cos[j] + coarse->cos[j] * fine->sin[j]));
    }
}

void mr_rope_in_picture(mr_rope_table *table, uint32_t position, uint32_t row, uint32_t column,
                        mr_rope_angles *out) {
    const uint32_t axes[] = {position, position + row,
                             position + column}; /* interleaved: angle j has axis j mod 3 */
    for (size_t axis = 0; axis < MR_COUNT(axes); axis++) {
        mr_rope_angles whole;
        mr_rope_at(table, axes[axis], &whole);
        for (size_t j = axis; j < MR_ROPE / 2; j += MR_COUNT(axes)) {
            out->cos[j] = whole.cos[j];
            out->sin[j] = whole.sin[j];
        }
    }
}
