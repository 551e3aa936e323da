/* The expert cache in RAM, between VRAM and the disk.
 *
 * A RAM slot is spare if it is empty, or while its expert is also in VRAM. Spare slots take the experts that
 * are evicted from VRAM, and those that are read from the disk. Only if there are too few slots for all the
 * experts that VRAM lacks is one evicted to the disk: the least likely of a sample, with a bonus for recent
 * use. */
#include "experts/internal.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum {
    SAMPLE = 64, /* slots among which a victim is chosen */
    MAX_SPARE_DIVISOR = 8,
};
#define LOWEST_SCORE (-2.f)
#define GRACE_PASSES 2.f /* the time scale of the bonus for recent use, since probabilities lag */

/* ---- Keeping count ---- */

/* Takes an expert out of the counts with -1 before it moves, and adds it with 1 afterwards, which also
 * updates the back end's expert table. */
static void tally(mr_experts *e, uint32_t expert, int sign) {
    const uint32_t one = (uint32_t)sign;
    mr_size_class *size_class = mr_size_class_of(e, expert);
    if (mr_is_on_disk(e, expert)) {
        size_class->on_disk += one;
        e->ram.on_disk += one;
    }
    const mr_ram_slot *host_copy = mr_store_host_copy(e->store, expert);
    if (e->vram.resident[expert] && host_copy->ram)
        size_class->spare += one;
    const mr_address on_gpu = mr_gpu_resident(e, expert);
    if (on_gpu)
        e->ram.gpu_resident += one;
    if (sign > 0)
        mr_gpu_set_expert(e->gpu, expert,
                          on_gpu              ? on_gpu + MR_K_IN_VRAM
                          : host_copy->mapped ? host_copy->mapped + MR_K_IN_RAM
                                              : MR_K_CPU_ONLY);
}

#ifndef NDEBUG
/* Each slot is the host copy of its expert, and the counts of every size class are true. */
static bool is_consistent(const mr_experts *e) {
    const mr_ram_cache *ram = &e->ram;
    uint32_t all_on_disk = 0, gpu_resident = 0;
    for (const mr_size_class *c = ram->classes; c < ram->classes + ram->class_count; c++) {
        uint32_t spare = 0, reserved = 0, on_disk = 0;
        for (uint32_t i = 0; i < c->count; i++) {
            const mr_ram_slot *slot = c->slots[i];
            const bool empty = slot->expert == MR_NO_EXPERT;
            if (!slot->ram || slot->bytes != c->bytes ||
                (!empty && mr_store_host_copy(e->store, slot->expert) != slot))
                return false;
            spare += !slot->busy && (empty || e->vram.resident[slot->expert]);
            reserved += slot->busy && empty;
        }
        for (uint32_t expert = 0; expert < mr_expert_total(e->weights); expert++) {
            if (mr_size_class_of(e, expert) != c)
                continue;
            on_disk += mr_is_on_disk(e, expert);
            gpu_resident += mr_gpu_resident(e, expert) != 0;
        }
        if (spare != c->spare || reserved != c->reserved || on_disk != c->on_disk)
            return false;
        all_on_disk += on_disk;
    }
    return all_on_disk == ram->on_disk && gpu_resident == ram->gpu_resident;
}
#endif

void mr_set_resident(mr_experts *e, uint32_t expert, mr_address address) {
    assert(!address != !e->vram.resident[expert]);
    const uint64_t bytes = mr_bytes_of_expert(e->weights, expert);
    tally(e, expert, -1);
    e->vram.resident[expert] = address;
    e->vram.resident_count += address ? 1 : UINT32_MAX;
    e->vram.resident_bytes += address ? bytes : -bytes;
    tally(e, expert, 1);
}

static mr_size_class *class_for(const mr_ram_cache *ram, uint32_t bytes) {
    mr_size_class *size_class = ram->classes;
    while (size_class < ram->classes + ram->class_count && size_class->bytes != bytes)
        size_class++;
    return size_class;
}

static void evict(mr_experts *e, mr_ram_slot *slot) {
    assert(!slot->busy);
    const uint32_t expert = slot->expert;
    if (expert == MR_NO_EXPERT)
        return;
    tally(e, expert, -1);
    mr_store_assign(e->store, slot, MR_NO_EXPERT);
    tally(e, expert, 1);
    mr_size_class_of(e, expert)->spare++;
}

/* After the store has gained or lost slots. None is busy. */
static void recount(mr_experts *e) {
    for (mr_size_class *size_class = e->ram.classes; size_class < e->ram.classes + e->ram.class_count;
         size_class++)
        size_class->count = size_class->cursor = size_class->spare = 0;
    uint32_t count = 0;
    mr_ram_slot *slots = mr_store_slots(e->store, &count);
    for (mr_ram_slot *slot = slots; slot < slots + count && slot->ram; slot++) {
        mr_size_class *size_class = class_for(&e->ram, slot->bytes);
        size_class->slots[size_class->count++] = slot;
        size_class->spare += slot->expert == MR_NO_EXPERT || e->vram.resident[slot->expert];
    }
    assert(is_consistent(e));
}

moraine_status mr_ram_cache_start(mr_experts *e, moraine_error *error) {
    mr_ram_cache *ram = &e->ram;
    const uint32_t layers = mr_expert_layers(e->weights), total = mr_expert_total(e->weights);
    ram->classes = calloc(layers + 1, sizeof *ram->classes);
    ram->of_layer = calloc(layers + 1, sizeof(mr_size_class *));
    ram->slots = calloc(total + 1, sizeof(mr_ram_slot *));
    if (!ram->classes || !ram->of_layer || !ram->slots)
        return mr_fail_memory(error, "the experts in RAM");
    for (uint32_t layer = 0; layer < layers; layer++) {
        mr_size_class *size_class = ram->of_layer[layer] =
            class_for(ram, mr_bytes_in_layer(e->weights, layer));
        ram->class_count += size_class == ram->classes + ram->class_count;
        size_class->bytes = mr_bytes_in_layer(e->weights, layer);
        size_class->experts += e->weights->dims.experts;
    }
    mr_ram_slot **next = ram->slots;
    for (mr_size_class *size_class = ram->classes; size_class < ram->classes + ram->class_count;
         next += size_class++->experts)
        size_class->slots = next;
    for (uint32_t expert = 0; expert < total; expert++)
        tally(e, expert, 1);
    recount(e);
    return MORAINE_OK;
}

void mr_ram_cache_free(mr_ram_cache *ram) {
    free(ram->classes);
    free(ram->of_layer);
    free(ram->slots);
}

/* ---- Reserving slots ---- */

/* How much a slot should keep its expert; negative for a spare one. The higher an expert lies in the VRAM
 * pool, the sooner it is evicted from there and needs its host copy. */
static float keep_score(const mr_experts *e, const mr_ram_slot *slot) {
    if (slot->busy)
        return INFINITY;
    if (slot->expert == MR_NO_EXPERT)
        return LOWEST_SCORE;
    const mr_address resident = e->vram.resident[slot->expert];
    if (!resident) {
        const float age = (float)(e->ram.clock - slot->last_used) / GRACE_PASSES + 1;
        return mr_ranking_probability(e->ranking, slot->expert) + 1 / (age * age);
    }
    return LOWEST_SCORE +
           (resident - e->pool < e->pool_bytes ? (float)(resident - e->pool) / (float)e->pool_bytes : 0);
}

/* The slot with the lowest score under `below`, among the next few that are spare, or that are not. */
static mr_ram_slot *find_victim(const mr_experts *e, mr_size_class *size_class, bool spare, float below) {
    mr_ram_slot *best = NULL;
    for (uint32_t seen = 0; seen < size_class->count && below > LOWEST_SCORE; seen++) {
        if (seen >= SAMPLE && (best || !spare))
            break;
        mr_ram_slot *slot = size_class->slots[size_class->cursor];
        size_class->cursor = (size_class->cursor + 1) % size_class->count;
        const float score = keep_score(e, slot);
        if (score < below && (score < 0) == spare) {
            best = slot;
            below = score;
        }
    }
    return best;
}

mr_ram_slot *mr_ram_cache_reserve(mr_experts *e, uint32_t expert, float probability) {
    mr_size_class *size_class = mr_size_class_of(e, expert);
    mr_ram_slot *slot = size_class->spare ? find_victim(e, size_class, true, 0)
                        : probability > 0 ? find_victim(e, size_class, false, probability)
                                          : NULL;
    if (!slot)
        return NULL;
    evict(e, slot);
    slot->busy = true;
    size_class->spare--;
    size_class->reserved++;
    return slot;
}

/* An expert that was being prefetched may have been picked meanwhile, and so have a slot already. */
void mr_ram_cache_commit(mr_experts *e, mr_ram_slot *slot, uint32_t expert) {
    mr_size_class *size_class = class_for(&e->ram, slot->bytes);
    assert(slot->busy && slot->expert == MR_NO_EXPERT && size_class->reserved > 0);
    slot->busy = false;
    slot->last_used = e->ram.clock;
    size_class->reserved--;
    if (expert == MR_NO_EXPERT || mr_store_host_copy(e->store, expert)->ram) {
        size_class->spare++;
        return;
    }
    tally(e, expert, -1);
    mr_store_assign(e->store, slot, expert);
    tally(e, expert, 1);
}

/* ---- The disk ---- */

static bool is_oversubscribed(const mr_experts *e, const mr_size_class *size_class) {
    return size_class->on_disk > size_class->spare + size_class->reserved + e->vram.pending_count;
}

void mr_ram_cache_prefetch(mr_experts *e, uint32_t expert) {
    mr_ram_cache *ram = &e->ram;
    if (ram->reader || ram->read_count == MR_READ_AHEAD)
        return;
    for (uint32_t i = 0; i < ram->read_count; i++)
        if (ram->reads[i].expert == expert)
            return;
    mr_ram_slot *slot = mr_ram_cache_reserve(e, expert, 0);
    if (slot) {
        ram->filling[ram->read_count] = slot;
        ram->reads[ram->read_count++] = (mr_read){.expert = expert, .to = slot->ram};
    }
}

/* If there are slots for all, as after RAM has been reacquired, the experts on disk are read in turn. */
static void prefetch_the_rest(mr_experts *e) {
    mr_ram_cache *ram = &e->ram;
    const uint32_t total = mr_expert_total(e->weights);
    assert(total > 0); /* some are on disk */
    for (uint32_t seen = 0; seen < MR_READ_AHEAD * SAMPLE && ram->read_count < MR_READ_AHEAD; seen++) {
        const uint32_t expert = ram->next_expert;
        ram->next_expert = (expert + 1) % total;
        const mr_size_class *size_class = mr_size_class_of(e, expert);
        if (size_class->on_disk <= size_class->spare + size_class->reserved && mr_is_on_disk(e, expert))
            mr_ram_cache_prefetch(e, expert);
    }
}

void mr_ram_cache_maintain(mr_experts *e) {
    mr_ram_cache *ram = &e->ram;
    ram->clock++;
    if (!ram->reader) {
        prefetch_the_rest(e);
        if (ram->read_count)
            ram->reader = mr_store_read_ahead(e->store, ram->reads, ram->read_count);
    }
    for (mr_size_class *size_class = ram->classes; size_class < ram->classes + ram->class_count;
         size_class++) {
        const uint64_t wanted = MR_MIN(mr_spare_ram_slots(size_class->experts),
                                       mr_divide_up(size_class->count, MAX_SPARE_DIVISOR));
        for (mr_ram_slot *slot; size_class->spare < wanted && is_oversubscribed(e, size_class) &&
                                (slot = find_victim(e, size_class, false, INFINITY));)
            evict(e, slot);
    }
}

/* A failure here costs nothing: a pass that picks one of them reads it again, and reports that. */
void mr_ram_cache_collect(mr_experts *e, bool wait) {
    mr_ram_cache *ram = &e->ram;
    assert(is_consistent(e));
    if (!ram->read_count || (ram->reader && !wait && !mr_reader_done(ram->reader)))
        return;
    const bool read = ram->reader && mr_reader_wait(ram->reader, NULL) == MORAINE_OK;
    for (uint32_t i = 0; i < ram->read_count; i++)
        mr_ram_cache_commit(e, ram->filling[i], read ? ram->reads[i].expert : MR_NO_EXPERT);
    ram->reader = NULL;
    ram->read_count = 0;
}

/* ---- Shrinking and growing ---- */

int64_t mr_ram_cache_shrink(mr_experts *e, int64_t bytes) {
    assert(e->vram.pending_count == 0 && e->ram.read_count == 0);
    uint32_t count = 0;
    mr_ram_slot *slots = mr_store_slots(e->store, &count);
    int64_t shrunk = 0;
    for (uint64_t region_bytes = 1; bytes > 0 && shrunk < bytes && region_bytes;
         shrunk += (int64_t)region_bytes) {
        for (mr_ram_slot *slot = slots + mr_store_slots_kept(e->store); slot < slots + count; slot++)
            evict(e, slot);
        region_bytes = mr_store_release(e->store);
    }
    for (uint64_t region_bytes = 1; bytes < 0 && region_bytes; shrunk -= (int64_t)region_bytes)
        region_bytes = mr_store_reacquire(e->store, (uint64_t)(shrunk - bytes));
    recount(e);
    return shrunk;
}
