/* Admitting the experts that cross PCIe in prefill. The answer is likely to pick what its prompt picked, so
 * the much picked ones are uploaded to slots rather than to the ring. After a change of topic, decode then
 * starts with many of its swaps already made.
 *
 * A newcomer replaces an expert of its own layer that no row has picked, so no kernel of this pass reads the
 * slot. The ranking sees a pass only when it has ended: its probability stands for some earlier tokens here.
 */
#include "experts/internal.h"

#include <stdlib.h>
#include <string.h>

#define EARLIER_TOKENS 64.f
/* A newcomer's picks must exceed its victim's by this factor, and then by this many. */
#define ADMISSION_FACTOR 1.5f
#define ADMISSION_PICKS 2.f

typedef struct scored {
    float picks;
    uint32_t index; /* in the layer */
} scored;

static int ascending(const void *left, const void *right) {
    const scored *x = left, *y = right;
    return x->picks != y->picks ? (x->picks > y->picks) - (x->picks < y->picks)
                                : (x->index > y->index) - (x->index < y->index);
}

static bool outweighs(float newcomer, float victim) {
    return newcomer > ADMISSION_FACTOR * victim + ADMISSION_PICKS;
}

void mr_keep_streamed_begin(mr_experts *e) {
    const mr_vram_cache *cache = &e->vram;
    memset(e->prefill.keep_in, 0, sizeof e->prefill.keep_in); /* a failed pass may have left some */
    for (uint32_t slot = 0; slot < cache->usable; slot++)
        if (cache->slots[slot].expert != MR_NO_EXPERT)
            e->prefill.slot_of[cache->slots[slot].expert] = slot;
}

static mr_vram_slot *slot_of(const mr_experts *e, uint32_t expert) {
    return &e->vram.slots[e->prefill.slot_of[expert]];
}

static scored score(const mr_experts *e, uint32_t first, uint32_t index, const uint32_t *counts) {
    return (scored){(float)counts[index] + EARLIER_TOKENS * mr_ranking_probability(e->ranking, first + index),
                    index};
}

void mr_keep_streamed_choose(mr_experts *e, uint32_t layer, const uint32_t *counts, const uint32_t *indices,
                             uint32_t count) {
    const uint32_t experts = e->weights->dims.experts, first = layer * experts;
    scored newcomers[MR_MAX_EXPERTS], victims[MR_MAX_EXPERTS];
    uint32_t newcomer_count = 0, victim_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        newcomers[newcomer_count] = score(e, first, indices[i], counts);
        newcomer_count += outweighs(newcomers[newcomer_count].picks, 0);
    }
    /* A victim must have a host copy, so that evicting it takes no time. */
    for (uint32_t index = 0; newcomer_count && index < experts; index++)
        if (!counts[index] && e->vram.resident[first + index] && !slot_of(e, first + index)->locked &&
            mr_store_host_copy(e->store, first + index)->ram)
            victims[victim_count++] = score(e, first, index, counts);
    qsort(newcomers, newcomer_count, sizeof *newcomers, ascending);
    qsort(victims, victim_count, sizeof *victims, ascending);
    for (const scored *victim = victims; victim < victims + victim_count && newcomer_count; victim++) {
        const scored *newcomer = &newcomers[--newcomer_count];
        if (!outweighs(newcomer->picks, victim->picks))
            break;
        mr_vram_slot *slot = slot_of(e, first + victim->index);
        mr_set_resident(e, slot->expert, 0);
        slot->expert = MR_NO_EXPERT;
        e->prefill.keep_in[newcomer->index] = slot;
    }
}

void mr_keep_streamed(mr_experts *e, uint32_t expert) {
    mr_vram_slot **slot = &e->prefill.keep_in[expert % e->weights->dims.experts];
    if (!*slot)
        return;
    (*slot)->expert = expert;
    e->prefill.slot_of[expert] = (uint32_t)(*slot - e->vram.slots);
    mr_set_resident(e, expert, (*slot)->address);
    e->stats.expert_swaps++;
    *slot = NULL;
}
