/* The admission and eviction policy of the expert cache. Pure: the router's picks go in, and swaps come out.
 * An expert's id is layer * experts_per_layer + index. */
#ifndef MR_EXPERTS_POLICY_RANKING_H
#define MR_EXPERTS_POLICY_RANKING_H

#include "base/error.h"

#define MR_NO_EXPERT UINT32_MAX

typedef struct mr_ranking mr_ranking;

/* A slot of the expert cache. It takes any expert of exactly its size. */
typedef struct mr_vram_slot {
    uint64_t address;
    uint32_t bytes;
    uint32_t expert; /* or MR_NO_EXPERT */
    bool locked;     /* not to be swapped */
} mr_vram_slot;

/* `expert` goes into `slot`, whose occupant is evicted. */
typedef struct mr_swap {
    uint32_t slot, expert;
} mr_swap;

/* `expert_bytes` has a size for each layer, and then for the MTP layer if there is one. */
moraine_status mr_ranking_new(uint32_t layers, uint32_t mtp_layers, uint32_t experts_per_layer,
                              uint32_t experts_used, const uint32_t *expert_bytes, mr_ranking **ranking,
                              moraine_error *error);
void mr_ranking_free(mr_ranking *ranking);

/* A decode pass: `picks` is [layers][rows][experts_used], indices within the layer. A few microseconds. */
void mr_ranking_observe_picks(mr_ranking *ranking, const uint16_t *picks, uint32_t rows);
/* A draft pass: `picks` is [rows][experts_used]. No token passes, so the MTP layer's probabilities come to
 * mean picks for each token that the model processes. */
void mr_ranking_observe_drafts(mr_ranking *ranking, const uint16_t *picks, uint32_t rows);
/* A prefill pass: `counts` is [layers][experts_per_layer]. It counts nothing for the MTP layer, but may end
 * its topic. */
void mr_ranking_observe_counts(mr_ranking *ranking, const uint32_t *counts, uint32_t rows);
/* The estimated probability that the next token picks `expert`. */
float mr_ranking_probability(const mr_ranking *ranking, uint32_t expert);
/* All ids, the highest score first. With no picks yet, the layers take turns. The MTP layer always does:
 * slots are sized by this order, and its experts may fit no others. */
void mr_ranking_order(mr_ranking *ranking, uint32_t *order);

/* Fills `swaps`, which has room for one per slot, best first, with at most `max_bytes` to copy, and returns
 * their number. Empty slots are always worth filling; an occupied one only when the gain pays for the copy
 * and is more than noise. Takes well under a millisecond for 24,576 experts. */
uint32_t mr_ranking_choose(mr_ranking *ranking, const mr_vram_slot *slots, uint32_t slot_count,
                           uint64_t max_bytes, mr_swap *swaps);

/* The long-run statistics: a probability for each expert, and the tokens of evidence behind them. */
void mr_ranking_export(const mr_ranking *ranking, float *probabilities, float *tokens);
void mr_ranking_import(mr_ranking *ranking, const float *probabilities, float tokens);

#endif
