/* The memory plan for any number of GPUs: which layers each takes, and how they share the RAM. Pure. */
#ifndef MR_ENGINE_PLAN_CARDS_H
#define MR_ENGINE_PLAN_CARDS_H

#include "engine/plan.h"

/* GPUs in the order of their layers. One that is there twice shares its VRAM with itself. */
typedef struct mr_lineup {
    uint32_t count; /* 0 when the CPU runs everything */
    uint32_t indices[MORAINE_MOST_GPUS];
    mr_device_info gpus[MORAINE_MOST_GPUS];
} mr_lineup;

/* The first place that the GPU in place `card` has. */
static inline uint32_t mr_first_place(const mr_lineup *lineup, uint32_t card) {
    uint32_t place = 0;
    while (lineup->indices[place] != lineup->indices[card])
        place++;
    return place;
}

/* What a plan for several GPUs points to. */
typedef struct mr_card_plans {
    moraine_plan plans[MORAINE_MOST_GPUS];
    const moraine_plan *list[MORAINE_MOST_GPUS];
    char names[MORAINE_MOST_GPUS * (sizeof(((mr_device_info *)0)->name) + 3)];
} mr_card_plans;

/* As mr_plan_make, whose `host.gpu` it fills in. `plan` points into `lineup` and `cards`. */
moraine_status mr_plan_cards(const mr_model *model, mr_hardware host, const mr_lineup *lineup,
                             const moraine_options *options, mr_card_plans *cards, moraine_plan *plan,
                             moraine_error *error);

/* The plan of the GPU in place `card`, of one or of several. */
static inline const moraine_plan *mr_plan_of_card(const moraine_plan *plan, uint32_t card) {
    return plan->card_count ? plan->cards[card] : plan;
}

/* That GPU's part of `amount`, by its layers. */
uint64_t mr_card_share(const mr_weights *weights, const moraine_plan *card, uint64_t amount);

#endif
