/* Which of several GPUs "auto" uses. Pure. */
#ifndef MR_ENGINE_LINEUP_H
#define MR_ENGINE_LINEUP_H

#include "engine/plan_cards.h"

typedef struct mr_choice {
    mr_lineup lineup;
    /* If that fails: the indices of the other GPUs that could run the model alone, the fastest first. */
    uint32_t spare_count, spares[MORAINE_MOST_GPUS];
} mr_choice;

/* Starts from the GPU of `usable` that is fastest alone, and adds each of the others that helps. The fastest
 * comes last, where the output and the draft layer are. Gives a notice of each GPU that it leaves out. */
mr_choice mr_lineup_choose(const mr_model *model, mr_hardware host, const mr_lineup *usable,
                           const moraine_options *options);

#endif
