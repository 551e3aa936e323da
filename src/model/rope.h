/* The rotations of positions. A position is split into a coarse and a fine part, whose angles are added in
 * double precision: that needs few sines, and is exact to f32 at any position. */
#ifndef MR_MODEL_ROPE_H
#define MR_MODEL_ROPE_H

#include "backend/backend.h"

enum { MR_ROPE_FINE = 128 };

typedef struct mr_rope_angles_f64 {
    double cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_rope_angles_f64;

typedef struct mr_rope_table {
    double frequencies[MR_ROPE / 2];
    mr_rope_angles_f64 fine[MR_ROPE_FINE];
    mr_rope_angles_f64 coarse; /* of the last position's coarse part, */
    uint32_t start;            /* which is this */
} mr_rope_table;

void mr_rope_table_init(mr_rope_table *rotor, float base);
/* The result depends on the base and the position alone. */
void mr_rope_at(mr_rope_table *rotor, uint32_t position, mr_rope_angles *rotation);
/* For the token at `row` and `column` of a picture that starts at `position`. */
void mr_rope_in_picture(mr_rope_table *rotor, uint32_t position, uint32_t row, uint32_t column,
                        mr_rope_angles *rotation);

#endif
