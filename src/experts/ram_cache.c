/* Who has a bed in RAM. An expert that is in VRAM too can do without its own, so such beds are spare: they
 * take the experts that leave VRAM, and those that are read from the disk. Only where there are too few beds
 * for all that VRAM lacks does the least likely expert lose its bed to another. */
#include "experts/internal.h"

#include <math.h>
#include <stdlib.h>

enum {
    SAMPLE = 64, /* beds of which the least needed is taken */
    MOST_SPARE_DIVISOR = 8,
};
#define UNNEEDED (-2.f)
#define GRACE_PASSES 2.f /* sets how long an expert that was just read outranks its chance, which lags */

/* ---- Keeping count ---- */

/* With 1 after an expert has moved, and with -1 before. */
static void tally(mr_experts *e, uint32_t expert, int sign) {
    const uint32_t one = (uint32_t)sign;
    mr_size_class *shelf = mr_size_class_of(e, expert);
    if (mr_is_on_disk(e, expert)) {
        shelf->on_disk += one;
        e->ram.on_disk += one;
    }
    const mr_ram_slot *home = mr_store_host_copy(e->store, expert);
    if (e->vram.resident[expert] && home->ram)
        shelf->spare += one;
    const mr_address at_hand = mr_gpu_resident(e, expert);
    if (at_hand)
        e->ram.gpu_resident += one;
    if (sign > 0)
        mr_gpu_set_expert(e->gpu, expert,
                          at_hand        ? at_hand + MR_K_IN_VRAM
                          : home->mapped ? home->mapped + MR_K_IN_RAM
                                         : MR_K_CPU_ONLY);
}

void mr_set_resident(mr_experts *e, uint32_t expert, mr_address address) {
    const uint64_t bytes = mr_bytes_of_expert(e->weights, expert);
    tally(e, expert, -1);
    e->vram.resident[expert] = address;
    e->vram.resident_count += address ? 1 : UINT32_MAX;
    e->vram.resident_bytes += address ? bytes : -bytes;
    tally(e, expert, 1);
}

static mr_size_class *shelf_for(const mr_ram_cache *shelves, uint32_t bytes) {
    mr_size_class *shelf = shelves->classes;
    while (shelf < shelves->classes + shelves->class_count && shelf->bytes != bytes)
        shelf++;
    return shelf;
}

static void empty(mr_experts *e, mr_ram_slot *bed) {
    const uint32_t expert = bed->expert;
    if (expert == MR_NO_EXPERT)
        return;
    tally(e, expert, -1);
    mr_store_assign(e->store, bed, MR_NO_EXPERT);
    tally(e, expert, 1);
    mr_size_class_of(e, expert)->spare++;
}

/* After the store has gained or lost beds. None is held. */
static void recount(mr_experts *e) {
    for (mr_size_class *shelf = e->ram.classes; shelf < e->ram.classes + e->ram.class_count; shelf++)
        shelf->count = shelf->cursor = shelf->spare = 0;
    uint32_t count = 0;
    mr_ram_slot *beds = mr_store_slots(e->store, &count);
    for (mr_ram_slot *bed = beds; bed < beds + count && bed->ram; bed++) {
        mr_size_class *shelf = shelf_for(&e->ram, bed->bytes);
        shelf->slots[shelf->count++] = bed;
        shelf->spare += bed->expert == MR_NO_EXPERT || e->vram.resident[bed->expert];
    }
}

moraine_status mr_ram_cache_start(mr_experts *e, moraine_error *error) {
    mr_ram_cache *shelves = &e->ram;
    const uint32_t layers = mr_expert_layers(e->weights), total = mr_expert_total(e->weights);
    shelves->classes = calloc(layers + 1, sizeof *shelves->classes);
    shelves->of_layer = calloc(layers + 1, sizeof(mr_size_class *));
    shelves->slots = calloc(total + 1, sizeof(mr_ram_slot *));
    if (!shelves->classes || !shelves->of_layer || !shelves->slots)
        return mr_fail_memory(error, "the homes of experts");
    for (uint32_t layer = 0; layer < layers; layer++) {
        mr_size_class *shelf = shelves->of_layer[layer] =
            shelf_for(shelves, mr_bytes_in_layer(e->weights, layer));
        shelves->class_count += shelf == shelves->classes + shelves->class_count;
        shelf->bytes = mr_bytes_in_layer(e->weights, layer);
        shelf->experts += e->weights->dims.experts;
    }
    mr_ram_slot **next = shelves->slots;
    for (mr_size_class *shelf = shelves->classes; shelf < shelves->classes + shelves->class_count;
         next += shelf++->experts)
        shelf->slots = next;
    for (uint32_t expert = 0; expert < total; expert++)
        tally(e, expert, 1);
    recount(e);
    return MORAINE_OK;
}

void mr_ram_cache_free(mr_ram_cache *shelves) {
    free(shelves->classes);
    free(shelves->of_layer);
    free(shelves->slots);
}

/* ---- Taking beds ---- */

/* Negative for a spare bed. An expert in the pool needs its bed the more, the sooner a loan evicts it. */
static float need_of(const mr_experts *e, const mr_ram_slot *bed) {
    if (bed->busy)
        return INFINITY;
    if (bed->expert == MR_NO_EXPERT)
        return UNNEEDED;
    const mr_address resident = e->vram.resident[bed->expert];
    if (!resident) {
        const float age = (float)(e->ram.clock - bed->last_used) / GRACE_PASSES + 1;
        return mr_ranking_probability(e->ranking, bed->expert) + 1 / (age * age);
    }
    return UNNEEDED +
           (resident - e->pool < e->pool_bytes ? (float)(resident - e->pool) / (float)e->pool_bytes : 0);
}

/* The least needed of the next few beds that are spare, or else that are not. */
static mr_ram_slot *find(const mr_experts *e, mr_size_class *shelf, bool spare, float below) {
    mr_ram_slot *best = NULL;
    for (uint32_t seen = 0; seen < shelf->count && below > UNNEEDED; seen++) {
        if (seen >= SAMPLE && (best || !spare))
            break;
        mr_ram_slot *bed = shelf->slots[shelf->cursor];
        shelf->cursor = (shelf->cursor + 1) % shelf->count;
        const float need = need_of(e, bed);
        if (need < below && (need < 0) == spare) {
            best = bed;
            below = need;
        }
    }
    return best;
}

mr_ram_slot *mr_ram_cache_reserve(mr_experts *e, uint32_t expert, float chance) {
    mr_size_class *shelf = mr_size_class_of(e, expert);
    mr_ram_slot *bed = shelf->spare ? find(e, shelf, true, 0)
                       : chance > 0 ? find(e, shelf, false, chance)
                                    : NULL;
    if (!bed)
        return NULL;
    empty(e, bed);
    bed->busy = true;
    shelf->spare--;
    shelf->reserved++;
    return bed;
}

/* An expert that was being read ahead may have been picked, and so have got a bed, meanwhile. */
void mr_ram_cache_commit(mr_experts *e, mr_ram_slot *bed, uint32_t expert) {
    mr_size_class *shelf = shelf_for(&e->ram, bed->bytes);
    bed->busy = false;
    bed->last_used = e->ram.clock;
    shelf->reserved--;
    if (expert == MR_NO_EXPERT || mr_store_host_copy(e->store, expert)->ram) {
        shelf->spare++;
        return;
    }
    tally(e, expert, -1);
    mr_store_assign(e->store, bed, expert);
    tally(e, expert, 1);
}

/* ---- The disk ---- */

static bool is_crowded(const mr_experts *e, const mr_size_class *shelf) {
    return shelf->on_disk > shelf->spare + shelf->reserved + e->vram.pending_count;
}

void mr_ram_cache_prefetch(mr_experts *e, uint32_t expert) {
    mr_ram_cache *shelves = &e->ram;
    if (shelves->reader || shelves->read_count == MR_READ_AHEAD)
        return;
    for (uint32_t i = 0; i < shelves->read_count; i++)
        if (shelves->reads[i].expert == expert)
            return;
    mr_ram_slot *bed = mr_ram_cache_reserve(e, expert, 0);
    if (bed) {
        shelves->filling[shelves->read_count] = bed;
        shelves->reads[shelves->read_count++] = (mr_read){.expert = expert, .to = bed->ram};
    }
}

/* Where there are beds for all, as after memory has come back, all that are on disk get one in turn. */
static void wish_the_rest(mr_experts *e) {
    mr_ram_cache *shelves = &e->ram;
    for (uint32_t seen = 0; seen < MR_READ_AHEAD * SAMPLE && shelves->read_count < MR_READ_AHEAD; seen++) {
        const uint32_t expert = shelves->next_expert;
        shelves->next_expert = (expert + 1) % mr_expert_total(e->weights);
        const mr_size_class *shelf = mr_size_class_of(e, expert);
        if (shelf->on_disk <= shelf->spare + shelf->reserved && mr_is_on_disk(e, expert))
            mr_ram_cache_prefetch(e, expert);
    }
}

void mr_ram_cache_maintain(mr_experts *e) {
    mr_ram_cache *shelves = &e->ram;
    shelves->clock++;
    if (!shelves->reader) {
        wish_the_rest(e);
        if (shelves->read_count)
            shelves->reader = mr_store_read_ahead(e->store, shelves->reads, shelves->read_count);
    }
    for (mr_size_class *shelf = shelves->classes; shelf < shelves->classes + shelves->class_count; shelf++) {
        const uint64_t wanted =
            MR_MIN(mr_spare_ram_slots(shelf->experts), mr_divide_up(shelf->count, MOST_SPARE_DIVISOR));
        for (mr_ram_slot *bed;
             shelf->spare < wanted && is_crowded(e, shelf) && (bed = find(e, shelf, false, INFINITY));)
            empty(e, bed);
    }
}

/* A failure here costs nothing: a pass that picks one of them reads it again, and reports that. */
void mr_ram_cache_collect(mr_experts *e, bool wait) {
    mr_ram_cache *shelves = &e->ram;
    if (!shelves->read_count || (shelves->reader && !wait && !mr_reader_done(shelves->reader)))
        return;
    const bool read = shelves->reader && mr_reader_wait(shelves->reader, NULL) == MORAINE_OK;
    for (uint32_t i = 0; i < shelves->read_count; i++)
        mr_ram_cache_commit(e, shelves->filling[i], read ? shelves->reads[i].expert : MR_NO_EXPERT);
    shelves->reader = NULL;
    shelves->read_count = 0;
}

/* ---- Giving RAM back ---- */

int64_t mr_experts_yield_ram(mr_experts *e, int64_t bytes) {
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, true);
    uint32_t count = 0;
    mr_ram_slot *beds = mr_store_slots(e->store, &count);
    int64_t shrunk = 0;
    for (uint64_t piece = 1; bytes > 0 && shrunk < bytes && piece; shrunk += (int64_t)piece) {
        for (mr_ram_slot *bed = beds + mr_store_slots_kept(e->store); bed < beds + count; bed++)
            empty(e, bed);
        piece = mr_store_release(e->store);
    }
    for (uint64_t piece = 1; bytes < 0 && piece; shrunk -= (int64_t)piece)
        piece = mr_store_reacquire(e->store, (uint64_t)(shrunk - bytes));
    recount(e);
    return shrunk;
}
