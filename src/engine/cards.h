/* An engine's GPUs, each with its section of the model and its own experts. */
#ifndef MR_ENGINE_CARDS_H
#define MR_ENGINE_CARDS_H

#include "engine/plan_cards.h"
#include "experts/experts.h"

typedef struct mr_card {
    mr_device *device; /* the same in all places of one GPU */
    mr_experts *experts;
    mr_weights section; /* if there are several */
} mr_card;

/* Start from zeros, which stand for none. */
typedef struct mr_cards {
    mr_lineup lineup;
    mr_card_plans plans;
    mr_ram_guard guard; /* of their loading */
    mr_card at[MORAINE_MOST_GPUS];
    mr_layer *layers;  /* of the sections */
    mr_backend *chain; /* if there are several */
} mr_cards;

/* Opens the GPUs whose indices `lineup` has, and describes them in `cards->lineup`. */
moraine_status mr_cards_open(mr_cards *cards, const mr_lineup *lineup, const moraine_options *options,
                             moraine_error *error);
/* Loads the model as `plan` says. `profile` is the file of what was learnt, or NULL. */
moraine_status mr_cards_load(mr_cards *cards, const mr_model *model, const moraine_plan *plan,
                             const moraine_options *options, mr_pool *pool, mr_cpu_level level,
                             const char *profile, mr_backend **backend, moraine_error *error);
/* Undoes as much of those two as was done. The back end's states must be gone. */
void mr_cards_close(mr_cards *cards);

/* The experts in `place`, made usable from the calling thread. */
mr_experts *mr_cards_experts(mr_cards *cards, uint32_t place);

/* As those of mr_experts, for all together. */
void mr_cards_stats(mr_cards *cards, moraine_stats *stats);
void mr_cards_tiers(const mr_cards *cards, uint8_t *tiers);
moraine_status mr_cards_settle(mr_cards *cards, moraine_error *error);
moraine_status mr_cards_save(mr_cards *cards, moraine_error *error);

#endif
