#include "model/rope.h"

#include <math.h>

static void set_angles(const mr_rope_table *rotor, uint32_t position, mr_rope_angles_f64 *angles) {
    for (int j = 0; j < MR_ROPE / 2; j++) {
        double angle = position * rotor->frequencies[j];
        angles->cos[j] = cos(angle);
        angles->sin[j] = sin(angle);
    }
}

void mr_rope_table_init(mr_rope_table *rotor, float base) {
    for (int j = 0; j < MR_ROPE / 2; j++)
        rotor->frequencies[j] = pow(base, -2.0 * j / MR_ROPE);
    for (uint32_t position = 0; position < MR_ROPE_FINE; position++)
        set_angles(rotor, position, &rotor->fine[position]);
    rotor->coarse = rotor->fine[0];
    rotor->start = 0;
}

void mr_rope_at(mr_rope_table *rotor, uint32_t position, mr_rope_angles *rotation) {
    uint32_t start = position - position % MR_ROPE_FINE;
    if (start != rotor->start) {
        set_angles(rotor, start, &rotor->coarse);
        rotor->start = start;
    }
    const mr_rope_angles_f64 *coarse = &rotor->coarse, *fine = &rotor->fine[position - start];
    for (int j = 0; j < MR_ROPE / 2; j++) {
        rotation->cos[j] = (float)(coarse->cos[j] * fine->cos[j] - coarse->sin[j] * fine->sin[j]);
        rotation->sin[j] = (float)(coarse->sin[j] * fine->cos[j] + coarse->cos[j] * fine->sin[j]);
    }
}

void mr_rope_in_picture(mr_rope_table *rotor, uint32_t position, uint32_t row, uint32_t column,
                        mr_rope_angles *rotation) {
    const uint32_t axes[] = {position, position + row, position + column}; /* the angles take turns */
    for (size_t axis = 0; axis < MR_COUNT(axes); axis++) {
        mr_rope_angles whole;
        mr_rope_at(rotor, axes[axis], &whole);
        for (size_t j = axis; j < MR_ROPE / 2; j += MR_COUNT(axes)) {
            rotation->cos[j] = whole.cos[j];
            rotation->sin[j] = whole.sin[j];
        }
    }
}
