/* Admitting the experts that cross PCIe in decode. Such an expert is likely to be picked again by the next
 * few tokens, which is sooner than a swap could bring it, and its copy is already paid for.
 *
 * Each layer has an empty slot, to which the GPU writes the first expert that it fetches. If that expert
 * deserves to stay, it is a hit from the next pass on, and the least likely of a sample of the cached experts
 * is evicted to make the layer's next empty slot. A second slot would cost about as many hits as it gains. */
#include "experts/internal.h"

enum {
    SAMPLE = 32,      /* slots among which a victim is chosen */
    MAX_LOOKED = 512, /* at, to find so many of the right size */
    MIN_SLOTS = 16,   /* of the cache, for each that is reserved */
};
/* By which a newcomer's probability must exceed its victim's. It has just been picked, which flatters it. */
#define ADMISSION_FACTOR 2.f

/* The slot of `bytes` with the lowest probability under `below`, or NULL. Its expert has a host copy, so that
 * evicting it takes no time. The samples go round the slots, which reads them in order and visits all. */
static mr_vram_slot *find_victim(mr_experts *e, uint32_t bytes, float below) {
    mr_vram_cache *cache = &e->vram;
    mr_vram_slot *sample[SAMPLE];
    uint32_t count = 0;
    for (uint32_t looked = 0; looked < MR_MIN(MAX_LOOKED, cache->usable) && count < SAMPLE; looked++) {
        cache->hand = cache->hand + 1 < cache->usable ? cache->hand + 1 : 0;
        mr_vram_slot *slot = sample[count] = &cache->slots[cache->hand];
        count += slot->bytes == bytes && slot->expert != MR_NO_EXPERT && !slot->locked;
    }
    float probabilities[SAMPLE]; /* in a loop without branches, whose cache misses overlap */
    for (uint32_t i = 0; i < count; i++)
        probabilities[i] = mr_ranking_probability(e->ranking, sample[i]->expert);
    mr_vram_slot *victim = NULL;
    for (uint32_t i = 0; i < count; i++) {
        if (probabilities[i] < below && mr_store_host_copy(e->store, sample[i]->expert)->ram) {
            victim = sample[i];
            below = probabilities[i];
        }
    }
    return victim;
}

static void reserve(mr_experts *e, uint32_t layer, mr_vram_slot *slot) {
    mr_set_resident(e, slot->expert, 0);
    slot->expert = MR_NO_EXPERT;
    slot->locked = true;
    e->vram.reserved[layer] = slot;
    e->vram.reserved_count++;
    mr_gpu_keep_at(e->gpu, layer, slot->address);
}

static void release(mr_experts *e, uint32_t layer) {
    e->vram.reserved[layer]->locked = false;
    e->vram.reserved[layer] = NULL;
    e->vram.reserved_count--;
    mr_gpu_keep_at(e->gpu, layer, 0);
}

void mr_keep_fetched(mr_experts *e, uint32_t expert) {
    mr_vram_cache *cache = &e->vram;
    const uint32_t layer = expert / e->weights->dims.experts;
    /* Where every expert has a slot, an empty one would cause misses for good. A swap may be bringing this
     * expert already. */
    if (!mr_gpu_can_keep(e->gpu, layer) || cache->slot_count == mr_expert_total(e->weights) ||
        cache->resident[expert] || mr_store_host_copy(e->store, expert)->busy)
        return;
    mr_vram_slot *filled = cache->reserved[layer];
    if (!filled && cache->usable < MIN_SLOTS * (cache->reserved_count + 1))
        return;
    mr_vram_slot *victim = find_victim(e, mr_bytes_in_layer(e->weights, layer),
                                       mr_ranking_probability(e->ranking, expert) / ADMISSION_FACTOR);
    if (!victim)
        return;
    if (filled) {
        release(e, layer);
        filled->expert = expert;
        mr_set_resident(e, expert, filled->address);
        e->stats.expert_swaps++;
        cache->kept++;
    }
    reserve(e, layer, victim);
}

void mr_release_reserved(mr_experts *e, uint32_t first, uint32_t end) {
    const mr_vram_cache *cache = &e->vram;
    for (uint32_t layer = 0; layer < MR_K_KEEPING_LAYERS; layer++) {
        const mr_vram_slot *slot = cache->reserved[layer];
        if (slot && slot >= cache->slots + first && slot < cache->slots + end)
            release(e, layer);
    }
}
