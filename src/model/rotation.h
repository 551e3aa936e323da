/* The rotations of positions. A position is split into a coarse and a fine part, whose angles are added in
 * double precision: that needs few sines, and is exact to f32 at any position. */
#ifndef MR_MODEL_ROTATION_H
#define MR_MODEL_ROTATION_H

#include "backend/backend.h"

enum { MR_ROTOR_FINE = 128 };

typedef struct mr_angles {
    double cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_angles;

typedef struct mr_rotor {
    double frequencies[MR_ROPE / 2];
    mr_angles fine[MR_ROTOR_FINE];
    mr_angles coarse; /* of the last position's coarse part, */
    uint32_t start;   /* which is this */
} mr_rotor;

void mr_rotor_init(mr_rotor *rotor, float base);
/* The result depends on the base and the position alone. */
void mr_rotor_turn(mr_rotor *rotor, uint32_t position, mr_rotation *rotation);
/* For the token at `row` and `column` of a picture that starts at `position`. */
void mr_rotor_turn_in_picture(mr_rotor *rotor, uint32_t position, uint32_t row, uint32_t column,
                              mr_rotation *rotation);

#endif
