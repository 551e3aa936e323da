/* Who has a bed in RAM. An expert that is in VRAM too can do without its own, so such beds are spare: they
 * take the experts that leave VRAM, and those that are read from the disk. Only where there are too few beds
 * for all that VRAM lacks does the least likely expert lose its bed to another. */
#include "experts/parts.h"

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
    mr_shelf *shelf = mr_shelf_of(e, expert);
    if (mr_is_on_disk(e, expert)) {
        shelf->on_disk += one;
        e->shelves.on_disk += one;
    }
    const mr_bed *home = mr_store_home(e->store, expert);
    if (e->cache.resident[expert] && home->ram)
        shelf->spare += one;
    const mr_address at_hand = mr_at_hand(e, expert);
    if (at_hand)
        e->shelves.at_hand += one;
    if (sign > 0)
        mr_gpu_set_expert(e->gpu, expert,
                          at_hand        ? at_hand + MR_K_IN_VRAM
                          : home->mapped ? home->mapped + MR_K_IN_RAM
                                         : MR_K_CPU_ONLY);
}

void mr_set_resident(mr_experts *e, uint32_t expert, mr_address address) {
    const uint64_t bytes = mr_bytes_of_expert(e->weights, expert);
    tally(e, expert, -1);
    e->cache.resident[expert] = address;
    e->cache.resident_count += address ? 1 : UINT32_MAX;
    e->cache.resident_bytes += address ? bytes : -bytes;
    tally(e, expert, 1);
}

static mr_shelf *shelf_for(const mr_shelves *shelves, uint32_t bytes) {
    mr_shelf *shelf = shelves->all;
    while (shelf < shelves->all + shelves->count && shelf->bytes != bytes)
        shelf++;
    return shelf;
}

static void empty(mr_experts *e, mr_bed *bed) {
    const uint32_t expert = bed->expert;
    if (expert == MR_NO_EXPERT)
        return;
    tally(e, expert, -1);
    mr_store_assign(e->store, bed, MR_NO_EXPERT);
    tally(e, expert, 1);
    mr_shelf_of(e, expert)->spare++;
}

/* After the store has gained or lost beds. None is held. */
static void recount(mr_experts *e) {
    for (mr_shelf *shelf = e->shelves.all; shelf < e->shelves.all + e->shelves.count; shelf++)
        shelf->count = shelf->cursor = shelf->spare = 0;
    uint32_t count = 0;
    mr_bed *beds = mr_store_beds(e->store, &count);
    for (mr_bed *bed = beds; bed < beds + count && bed->ram; bed++) {
        mr_shelf *shelf = shelf_for(&e->shelves, bed->bytes);
        shelf->beds[shelf->count++] = bed;
        shelf->spare += bed->expert == MR_NO_EXPERT || e->cache.resident[bed->expert];
    }
}

moraine_status mr_shelves_start(mr_experts *e, moraine_error *error) {
    mr_shelves *shelves = &e->shelves;
    const uint32_t layers = mr_expert_layers(e->weights), total = mr_expert_total(e->weights);
    shelves->all = calloc(layers + 1, sizeof *shelves->all);
    shelves->of_layer = calloc(layers + 1, sizeof(mr_shelf *));
    shelves->beds = calloc(total + 1, sizeof(mr_bed *));
    if (!shelves->all || !shelves->of_layer || !shelves->beds)
        return mr_fail_memory(error, "the homes of experts");
    for (uint32_t layer = 0; layer < layers; layer++) {
        mr_shelf *shelf = shelves->of_layer[layer] = shelf_for(shelves, mr_bytes_in_layer(e->weights, layer));
        shelves->count += shelf == shelves->all + shelves->count;
        shelf->bytes = mr_bytes_in_layer(e->weights, layer);
        shelf->experts += e->weights->dims.experts;
    }
    mr_bed **next = shelves->beds;
    for (mr_shelf *shelf = shelves->all; shelf < shelves->all + shelves->count; next += shelf++->experts)
        shelf->beds = next;
    for (uint32_t expert = 0; expert < total; expert++)
        tally(e, expert, 1);
    recount(e);
    return MORAINE_OK;
}

void mr_shelves_free(mr_shelves *shelves) {
    free(shelves->all);
    free(shelves->of_layer);
    free(shelves->beds);
}

/* ---- Taking beds ---- */

/* Negative for a spare bed. An expert in the pool needs its bed the more, the sooner a loan evicts it. */
static float need_of(const mr_experts *e, const mr_bed *bed) {
    if (bed->held)
        return INFINITY;
    if (bed->expert == MR_NO_EXPERT)
        return UNNEEDED;
    const mr_address resident = e->cache.resident[bed->expert];
    if (!resident) {
        const float age = (float)(e->shelves.clock - bed->used) / GRACE_PASSES + 1;
        return mr_ranking_chance(e->ranking, bed->expert) + 1 / (age * age);
    }
    return UNNEEDED +
           (resident - e->pool < e->pool_bytes ? (float)(resident - e->pool) / (float)e->pool_bytes : 0);
}

/* The least needed of the next few beds that are spare, or else that are not. */
static mr_bed *find(const mr_experts *e, mr_shelf *shelf, bool spare, float below) {
    mr_bed *best = NULL;
    for (uint32_t seen = 0; seen < shelf->count && below > UNNEEDED; seen++) {
        if (seen >= SAMPLE && (best || !spare))
            break;
        mr_bed *bed = shelf->beds[shelf->cursor];
        shelf->cursor = (shelf->cursor + 1) % shelf->count;
        const float need = need_of(e, bed);
        if (need < below && (need < 0) == spare) {
            best = bed;
            below = need;
        }
    }
    return best;
}

mr_bed *mr_shelves_take(mr_experts *e, uint32_t expert, float chance) {
    mr_shelf *shelf = mr_shelf_of(e, expert);
    mr_bed *bed = shelf->spare ? find(e, shelf, true, 0) : chance > 0 ? find(e, shelf, false, chance) : NULL;
    if (!bed)
        return NULL;
    empty(e, bed);
    bed->held = true;
    shelf->spare--;
    shelf->awaited++;
    return bed;
}

/* An expert that was being read ahead may have been picked, and so have got a bed, meanwhile. */
void mr_shelves_arrive(mr_experts *e, mr_bed *bed, uint32_t expert) {
    mr_shelf *shelf = shelf_for(&e->shelves, bed->bytes);
    bed->held = false;
    bed->used = e->shelves.clock;
    shelf->awaited--;
    if (expert == MR_NO_EXPERT || mr_store_home(e->store, expert)->ram) {
        shelf->spare++;
        return;
    }
    tally(e, expert, -1);
    mr_store_assign(e->store, bed, expert);
    tally(e, expert, 1);
}

/* ---- The disk ---- */

static bool is_crowded(const mr_experts *e, const mr_shelf *shelf) {
    return shelf->on_disk > shelf->spare + shelf->awaited + e->cache.move_count;
}

void mr_shelves_wish(mr_experts *e, uint32_t expert) {
    mr_shelves *shelves = &e->shelves;
    if (shelves->reader || shelves->read_count == MR_READ_AHEAD)
        return;
    for (uint32_t i = 0; i < shelves->read_count; i++)
        if (shelves->reads[i].expert == expert)
            return;
    mr_bed *bed = mr_shelves_take(e, expert, 0);
    if (bed) {
        shelves->filling[shelves->read_count] = bed;
        shelves->reads[shelves->read_count++] = (mr_read){.expert = expert, .to = bed->ram};
    }
}

/* Where there are beds for all, as after memory has come back, all that are on disk get one in turn. */
static void wish_the_rest(mr_experts *e) {
    mr_shelves *shelves = &e->shelves;
    for (uint32_t seen = 0; seen < MR_READ_AHEAD * SAMPLE && shelves->read_count < MR_READ_AHEAD; seen++) {
        const uint32_t expert = shelves->next_expert;
        shelves->next_expert = (expert + 1) % mr_expert_total(e->weights);
        const mr_shelf *shelf = mr_shelf_of(e, expert);
        if (shelf->on_disk <= shelf->spare + shelf->awaited && mr_is_on_disk(e, expert))
            mr_shelves_wish(e, expert);
    }
}

void mr_shelves_tend(mr_experts *e) {
    mr_shelves *shelves = &e->shelves;
    shelves->clock++;
    if (!shelves->reader) {
        wish_the_rest(e);
        if (shelves->read_count)
            shelves->reader = mr_store_read_ahead(e->store, shelves->reads, shelves->read_count);
    }
    for (mr_shelf *shelf = shelves->all; shelf < shelves->all + shelves->count; shelf++) {
        const uint64_t wanted =
            MR_MIN(mr_spare_beds(shelf->experts), mr_divide_up(shelf->count, MOST_SPARE_DIVISOR));
        for (mr_bed *bed;
             shelf->spare < wanted && is_crowded(e, shelf) && (bed = find(e, shelf, false, INFINITY));)
            empty(e, bed);
    }
}

/* A failure here costs nothing: a pass that picks one of them reads it again, and reports that. */
void mr_shelves_collect(mr_experts *e, bool wait) {
    mr_shelves *shelves = &e->shelves;
    if (!shelves->read_count || (shelves->reader && !wait && !mr_reader_done(shelves->reader)))
        return;
    const bool read = shelves->reader && mr_reader_wait(shelves->reader, NULL) == MORAINE_OK;
    for (uint32_t i = 0; i < shelves->read_count; i++)
        mr_shelves_arrive(e, shelves->filling[i], read ? shelves->reads[i].expert : MR_NO_EXPERT);
    shelves->reader = NULL;
    shelves->read_count = 0;
}

/* ---- Giving RAM back ---- */

int64_t mr_experts_yield_ram(mr_experts *e, int64_t bytes) {
    mr_cache_collect(e, true);
    mr_shelves_collect(e, true);
    uint32_t count = 0;
    mr_bed *beds = mr_store_beds(e->store, &count);
    int64_t shrunk = 0;
    for (uint64_t piece = 1; bytes > 0 && shrunk < bytes && piece; shrunk += (int64_t)piece) {
        for (mr_bed *bed = beds + mr_store_beds_kept(e->store); bed < beds + count; bed++)
            empty(e, bed);
        piece = mr_store_release(e->store);
    }
    for (uint64_t piece = 1; bytes < 0 && piece; shrunk -= (int64_t)piece)
        piece = mr_store_regain(e->store, (uint64_t)(shrunk - bytes));
    recount(e);
    return shrunk;
}
