/* The RAM slots lie in regions of anonymous huge pages, which can be pinned many times faster than a driver
 * allocates pinned memory. Many threads read the files into them, while the loading thread pins the regions
 * that are complete. */
#include "experts/ram_store.h"

#include "base/callbacks.h"
#include "base/io_threads.h"
#include "base/os_write.h"
#include "base/quota.h"
#include "base/thread_pool.h"
#include "device/pinning.h"
#include "experts/experts.h"
#include "experts/sizes.h"

#include <assert.h>
#include <stdlib.h>

#define RUN_BYTES (16 * MR_MIB) /* several huge pages, so that threads seldom fault on the same one */
#define REGION_BYTES (2 * MR_GIB)

enum {
    MIN_REGIONS = 8,  /* the last is pinned when there is nothing left to read */
    MARGIN = 256,     /* readable before and after a region's experts */
    MIN_READERS = 16, /* an SSD wants this many requests at once, however few the cores */
    MAX_READERS = 32,
    READ_STEP = 256,
    SURPLUS_DIVISOR =
        256, /* slots of no use may take this part of the RAM, which is within the spare slots */
    BACKGROUND_READERS = 2, /* few, so that a pass's own reads come first */
};

/* RAM slots of one layer that one thread fills, from `first` to before `end`. */
typedef struct run {
    uint32_t first, end;
    uint64_t bytes;
    const mr_host_block *opens; /* the region's memory, if this is its first run */
} run;

typedef struct region {
    mr_host_block memory;
    uint64_t bytes;
    uint32_t first_run, end_run;
    bool to_pin; /* is within the plan's limit; after loading, was pinned then */
} region;

struct mr_store {
    const mr_weights *weights;
    mr_device *device;
    mr_ram_guard *guard; /* while loading */
    mr_reader *reader, *background;
    mr_ram_slot *slots, **host_copies, none;
    uint64_t ram_bytes, file_reads, file_bytes;
    bool drops_page_cache; /* RAM cannot hold the page cache's copy as well */
    run *runs;
    region *regions;
    uint32_t experts, slot_count, run_count, region_count;
    uint32_t regions_held;
    uint32_t first_new_run; /* while loading: those before it were kept from a suspension */
};

static uint32_t layer_of(const mr_store *store, uint32_t expert) {
    return expert / store->weights->dims.experts;
}

/* ---- Regions ---- */

static mr_ram_slot *first_slot(const mr_store *store, const region *r) {
    return store->slots + store->runs[r->first_run].first;
}

static mr_ram_slot *end_slot(const mr_store *store, const region *r) {
    return store->slots + store->runs[r->end_run - 1].end;
}

/* Allocates the next region. */
static bool allocate(mr_store *store) {
    region *r = &store->regions[store->regions_held];
    if (!mr_host_block_alloc(store->device, r->bytes, r->to_pin, &r->memory))
        return false;
    uint8_t *next = r->memory.data + MARGIN;
    for (mr_ram_slot *slot = first_slot(store, r); slot < end_slot(store, r); next += slot++->bytes) {
        slot->ram = next;
        slot->region = store->regions_held;
    }
    store->regions_held++;
    return true;
}

/* After a region has been pinned or unpinned. */
static void map_slots(const mr_store *store, const region *r) {
    for (mr_ram_slot *slot = first_slot(store, r); slot < end_slot(store, r); slot++)
        slot->mapped = r->memory.address ? r->memory.address + (mr_address)(slot->ram - r->memory.data) : 0;
}

uint32_t mr_store_slots_kept(const mr_store *store) {
    return store->regions_held ? store->runs[store->regions[store->regions_held - 1].first_run].first : 0;
}

uint64_t mr_store_release(mr_store *store) {
    if (!store->regions_held)
        return 0;
    region *r = &store->regions[--store->regions_held];
    mr_host_block_free(store->device, &r->memory);
    for (mr_ram_slot *slot = first_slot(store, r); slot < end_slot(store, r); slot++)
        *slot = (mr_ram_slot){.bytes = slot->bytes, .expert = MR_NO_EXPERT};
    return r->bytes;
}

uint64_t mr_store_reacquire(mr_store *store, uint64_t bytes) {
    region *r = &store->regions[store->regions_held];
    if (store->regions_held == store->region_count || r->bytes > bytes || !allocate(store))
        return 0;
    mr_host_block_prepare(&r->memory);
    mr_host_block_pin(store->device, &r->memory, NULL);
    map_slots(store, r);
    return r->bytes;
}

/* Forgets the regions that are not held, with their runs and slots. */
static void truncate_regions(mr_store *store) {
    store->region_count = store->regions_held;
    store->run_count = store->region_count ? store->regions[store->region_count - 1].end_run : 0;
    store->slot_count = store->run_count ? store->runs[store->run_count - 1].end : 0;
    store->ram_bytes = 0;
    for (uint32_t i = 0; i < store->run_count; i++)
        store->ram_bytes += store->runs[i].bytes;
}

uint64_t mr_store_drop_region(mr_store *store) {
    for (uint32_t i = mr_store_slots_kept(store); i < store->slot_count; i++)
        mr_store_assign(store, &store->slots[i], MR_NO_EXPERT);
    const uint64_t bytes = mr_store_release(store);
    truncate_regions(store);
    return bytes;
}

uint64_t mr_store_bytes(const mr_store *store) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < store->regions_held; i++)
        bytes += store->regions[i].bytes;
    return bytes;
}

/* ---- Loading ---- */

/* Sets `chosen` for the first experts of `wanted` that fit. */
static void choose(const mr_store *store, const mr_store_config *config, bool *chosen) {
    uint64_t left = config->ram_bytes;
    for (const uint32_t *expert = config->wanted; expert < config->wanted + store->experts; expert++) {
        const uint64_t bytes = mr_bytes_of_expert(store->weights, *expert);
        chosen[*expert] = bytes <= left;
        left -= chosen[*expert] ? bytes : 0;
    }
}

static bool lacks(const mr_store *store, const bool *chosen, uint32_t expert) {
    return chosen[expert] && store->host_copies[expert] == &store->none;
}

/* The bytes of the slots for which there is no chosen expert of their size. */
static uint64_t surplus(const mr_store *store, const bool *chosen) {
    uint64_t total = 0;
    for (uint32_t layer = 0; layer < mr_expert_layers(store->weights); layer++) {
        const uint32_t bytes = mr_bytes_in_layer(store->weights, layer);
        uint32_t first_alike = 0;
        while (mr_bytes_in_layer(store->weights, first_alike) != bytes)
            first_alike++;
        if (first_alike < layer)
            continue;
        int64_t slots = 0;
        for (uint32_t i = 0; i < store->experts; i++)
            slots += (i < store->slot_count && store->slots[i].bytes == bytes) -
                     (chosen[i] && mr_bytes_of_expert(store->weights, i) == bytes);
        total += (uint64_t)MR_MAX(slots, 0) * bytes;
    }
    return total;
}

/* Gives the slots that hold no chosen expert to those that lack one, and lists the reads that this takes.
 * `next` has a cursor for each layer. */
static uint32_t reassign(mr_store *store, const bool *chosen, uint32_t *next, mr_read *reads) {
    const uint32_t width = store->weights->dims.experts;
    uint32_t count = 0;
    for (mr_ram_slot *slot = store->slots; slot < store->slots + store->slot_count; slot++) {
        slot->last_used = 0;
        if (slot->expert != MR_NO_EXPERT && chosen[slot->expert])
            continue;
        for (uint32_t layer = 0; layer < mr_expert_layers(store->weights); layer++) {
            while (next[layer] < width && !lacks(store, chosen, layer * width + next[layer]))
                next[layer]++;
            if (next[layer] == width || mr_bytes_in_layer(store->weights, layer) != slot->bytes)
                continue;
            mr_store_assign(store, slot, layer * width + next[layer]);
            reads[count++] = (mr_read){.expert = slot->expert, .to = slot->ram};
            break;
        }
    }
    return count;
}

/* Appends slots for the chosen experts that still lack one, as far as they fit. */
static void add_slots(mr_store *store, const mr_store_config *config, bool *chosen) {
    for (const uint32_t *expert = config->wanted; expert < config->wanted + store->experts; expert++) {
        const uint64_t bytes = mr_bytes_of_expert(store->weights, *expert);
        chosen[*expert] = lacks(store, chosen, *expert) && bytes <= config->ram_bytes - store->ram_bytes;
        store->ram_bytes += chosen[*expert] ? bytes : 0;
    }
    for (uint32_t expert = 0; expert < store->experts; expert++) {
        if (!chosen[expert])
            continue;
        store->host_copies[expert] = &store->slots[store->slot_count++];
        *store->host_copies[expert] =
            (mr_ram_slot){.bytes = mr_bytes_of_expert(store->weights, expert), .expert = expert};
    }
}

static void add_runs(mr_store *store) {
    run *last = NULL;
    store->first_new_run = store->run_count;
    for (uint32_t i = store->run_count ? store->runs[store->run_count - 1].end : 0; i < store->slot_count;
         i++) {
        if (!last || last->bytes >= RUN_BYTES ||
            layer_of(store, store->slots[last->first].expert) != layer_of(store, store->slots[i].expert)) {
            last = &store->runs[store->run_count++];
            *last = (run){.first = i};
        }
        last->end = i + 1;
        last->bytes += store->slots[i].bytes;
    }
}

static void add_regions(mr_store *store, uint64_t pinnable) {
    uint64_t total = 0;
    const uint64_t max_bytes = MR_MIN(REGION_BYTES, store->ram_bytes / MIN_REGIONS);
    for (uint32_t first = store->first_new_run, end = first; first < store->run_count; first = end) {
        uint64_t bytes = store->runs[end++].bytes;
        while (end < store->run_count && bytes + store->runs[end].bytes <= max_bytes)
            bytes += store->runs[end++].bytes;
        total += bytes;
        region *r = &store->regions[store->region_count++];
        *r = (region){.bytes = mr_round_up(MARGIN + bytes + MARGIN, 2 * MR_MIB),
                      .first_run = first,
                      .end_run = end,
                      .to_pin = total <= pinnable};
        store->runs[first].opens = &r->memory;
    }
}

static moraine_status check_ram(const mr_store *store, moraine_error *error) {
    if (store->guard && mr_ram_guard_trips(store->guard))
        return mr_fail(error, MORAINE_ERROR_MEMORY, "RAM has run short while the experts were loading");
    return MORAINE_OK;
}

/* Part by part, since that is how the experts of a layer follow each other in the file. */
static moraine_status read_run(void *context, uint32_t item, moraine_error *error) {
    const mr_store *store = context;
    item += store->first_new_run;
    if (store->runs[item].opens) /* only now is it known how many huge pages the earlier regions have left */
        mr_host_block_prepare(store->runs[item].opens);
    MR_TRY(check_ram(store, error));
    const mr_ram_slot *first = store->slots + store->runs[item].first,
                      *last = store->slots + store->runs[item].end - 1;
    for (int part = 0; part < MR_PARTS; part++) {
        for (const mr_ram_slot *slot = first; slot <= last; slot++)
            MR_TRY(mr_part_read(store->weights, slot->expert, part, slot->ram, error));
        if (store->drops_page_cache) {
            const mr_matrix *matrix =
                &mr_moe_in(store->weights, layer_of(store, first->expert))->routed[part];
            const uint8_t *start = mr_part_in_file(store->weights, first->expert, part);
            const uint8_t *end =
                mr_part_in_file(store->weights, last->expert, part) + mr_matrix_bytes(matrix);
            mr_file_evict(matrix->file, start, (size_t)(end - start));
        }
    }
    return MORAINE_OK;
}

/* After the driver's first refusal, no further region is pinned. */
static void pin(mr_store *store, region *r, moraine_error *refusal) {
    if (refusal->status != MORAINE_OK)
        mr_host_block_unpin(store->device, &r->memory);
    else if (mr_host_block_pin(store->device, &r->memory, refusal) != MORAINE_OK &&
             r->memory.pinning == MR_PINNING_REGISTER && r > store->regions)
        /* What the driver will still pin may be too little for buffers that cannot do without. */
        mr_host_block_unpin(store->device, &r[-1].memory);
}

static moraine_status fill(mr_store *store, mr_io_threads *io_threads, const mr_store_config *config,
                           moraine_error *error) {
    const mr_quota quota = mr_quota_find();
    if (quota.small_pages && store->ram_bytes >= REGION_BYTES)
        mr_notice(config->callbacks, "experts are not on huge pages, and load and run more slowly: %s",
                  quota.small_pages);
    store->drops_page_cache = quota.ram_available / 2 < store->ram_bytes;
    mr_io_threads_start(io_threads, store->run_count - store->first_new_run, read_run, store);

    uint64_t done = 0, pinned = 0;
    moraine_error refusal = {0};
    for (region *r = store->regions; r < store->regions + store->region_count; r++) {
        for (uint32_t i = r->first_run; i < r->end_run; i++) {
            if (i >= store->first_new_run)
                MR_TRY(mr_io_threads_wait(io_threads, i + 1 - store->first_new_run, error));
            done += store->runs[i].bytes;
            MR_TRY(mr_progress(config->callbacks, MR_STAGE_EXPERTS_TO_RAM, done, store->ram_bytes, error));
        }
        pin(store, r, &refusal);
    }
    for (region *r = store->regions; r < store->regions + store->region_count; r++) {
        map_slots(store, r);
        r->to_pin = r->memory.address != 0;
        for (uint32_t i = r->first_run; r->to_pin && i < r->end_run; i++)
            pinned += store->runs[i].bytes;
    }
    if (pinned < done)
        mr_notice(config->callbacks,
                  "%.2f of %.2f GiB of experts are not pinned, and reach the GPU more slowly: %s",
                  (double)(done - pinned) / MR_GIB, (double)done / MR_GIB, refusal.message);
    return MORAINE_OK;
}

static moraine_status read_reassigned(mr_store *store, const mr_read *reads, uint32_t count,
                                      const moraine_options *callbacks, moraine_error *error) {
    for (uint32_t done = 0; done < count;) {
        const uint32_t step = MR_MIN(count - done, READ_STEP);
        MR_TRY(mr_store_read(store, reads + done, step, error));
        done += step;
        MR_TRY(mr_progress(callbacks, "replacing experts", done, count, error));
    }
    return MORAINE_OK;
}

/* Allocates and fills the regions that are new, and starts the readers. */
static moraine_status load_regions(mr_store *store, const mr_store_config *config, moraine_error *error) {
    while (store->regions_held < store->region_count) {
        MR_TRY(check_ram(store, error)); /* as the driver's memory is taken at once */
        if (!allocate(store))
            return mr_fail(error, MORAINE_ERROR_MEMORY, "out of RAM for %.2f GiB of experts: lower --ram",
                           (double)store->ram_bytes / MR_GIB);
    }

    const uint32_t threads = MR_MIN(MR_MAX(2 * mr_thread_pool_default_threads(), MIN_READERS), MAX_READERS);
    mr_io_threads *io_threads = NULL;
    MR_TRY(mr_io_threads_new(threads, &io_threads, error));
    const moraine_status status = fill(store, io_threads, config, error);
    mr_io_threads_free(io_threads);
    MR_TRY(status);
    if (store->slot_count)
        MR_TRY(mr_reader_new(store->weights, BACKGROUND_READERS, true, &store->background, error));
    return mr_reader_new(store->weights, threads, store->slot_count > 0, &store->reader, error);
}

moraine_status mr_store_resume(mr_store *store, const mr_store_config *config, moraine_error *error) {
    assert(store->device == config->device && store->experts == mr_expert_total(config->weights));
    store->weights = config->weights;
    store->guard = config->guard;
    bool *chosen = calloc(store->experts + 1, sizeof *chosen);
    uint32_t *cursors = calloc(mr_expert_layers(store->weights) + 1, sizeof *cursors);
    mr_read *reads = calloc(store->slot_count + 1, sizeof *reads);
    moraine_status status =
        chosen && cursors && reads ? MORAINE_OK : mr_fail_memory(error, "the experts in RAM");
    if (chosen && cursors && reads) {
        choose(store, config, chosen);
        while (store->regions_held && (store->ram_bytes > config->ram_bytes ||
                                       surplus(store, chosen) > config->ram_bytes / SURPLUS_DIVISOR))
            mr_store_drop_region(store);
        const uint32_t count = reassign(store, chosen, cursors, reads);
        add_slots(store, config, chosen);
        add_runs(store);
        add_regions(store, config->ram_bytes - config->unpinned_bytes);
        status = load_regions(store, config, error);
        if (status == MORAINE_OK)
            status = read_reassigned(store, reads, count, config->callbacks, error);
    }
    free(reads);
    free(cursors);
    free(chosen);
    return status;
}

void mr_store_suspend(mr_store *store) {
    mr_reader_free(store->background);
    mr_reader_free(store->reader);
    store->background = store->reader = NULL;
    truncate_regions(store);
}

/* A new store is an empty one that resumes. */
static moraine_status load(mr_store *store, const mr_store_config *config, moraine_error *error) {
    store->host_copies = calloc(store->experts + 1, sizeof(mr_ram_slot *));
    store->slots = calloc(store->experts + 1, sizeof *store->slots);
    store->runs = calloc(store->experts + 1, sizeof *store->runs);
    store->regions = calloc(store->experts + 1, sizeof *store->regions);
    if (!store->host_copies || !store->slots || !store->runs || !store->regions)
        return mr_fail_memory(error, "the experts in RAM");
    for (uint32_t expert = 0; expert < store->experts; expert++)
        store->host_copies[expert] = &store->none;
    return mr_store_resume(store, config, error);
}

uint64_t mr_store_measure(const mr_weights *weights) {
    const uint64_t regions = MIN_REGIONS + 1 + mr_all_expert_bytes(weights) / REGION_BYTES;
    return regions * 2 * MR_MIB + mr_reader_measure(weights, MAX_READERS) +
           mr_reader_measure(weights, BACKGROUND_READERS);
}

moraine_status mr_store_new(const mr_store_config *config, mr_store **store, moraine_error *error) {
    *store = malloc(sizeof **store);
    if (!*store)
        return mr_fail_memory(error, "the experts in RAM");
    **store = (mr_store){.weights = config->weights,
                         .device = config->device,
                         .guard = config->guard,
                         .none = {.expert = MR_NO_EXPERT},
                         .experts = mr_expert_total(config->weights)};
    moraine_status status = load(*store, config, error);
    if (status != MORAINE_OK) {
        mr_store_free(*store);
        *store = NULL;
    }
    return status;
}

void mr_store_free(mr_store *store) {
    if (!store)
        return;
    mr_reader_free(store->background); /* first, as it may be writing to the regions */
    mr_reader_free(store->reader);
    while (store->regions_held)
        mr_store_release(store);
    free(store->host_copies);
    free(store->slots);
    free(store->runs);
    free(store->regions);
    free(store);
}

/* ---- Finding experts ---- */

mr_ram_slot *mr_store_slots(const mr_store *store, uint32_t *count) {
    *count = store->slot_count;
    return store->slots;
}

mr_ram_slot *mr_store_host_copy(const mr_store *store, uint32_t expert) {
    return store->host_copies[expert];
}

void mr_store_assign(mr_store *store, mr_ram_slot *slot, uint32_t expert) {
    assert(slot != &store->none);
    assert(expert == MR_NO_EXPERT || (slot->ram && store->host_copies[expert] == &store->none &&
                                      slot->bytes == mr_bytes_of_expert(store->weights, expert)));
    if (slot->expert != MR_NO_EXPERT)
        store->host_copies[slot->expert] = &store->none;
    slot->expert = expert;
    if (expert != MR_NO_EXPERT)
        store->host_copies[expert] = slot;
}

static void count_read(mr_store *store, uint32_t expert) {
    store->file_reads++;
    store->file_bytes += mr_bytes_of_expert(store->weights, expert);
}

uint64_t mr_store_file_reads(const mr_store *store) {
    return store->file_reads;
}

uint64_t mr_store_file_bytes(const mr_store *store) {
    return store->file_bytes;
}

void mr_store_parts(mr_store *store, uint32_t expert, const uint8_t *parts[MR_PARTS]) {
    const mr_moe *moe = mr_moe_in(store->weights, layer_of(store, expert));
    const uint8_t *ram = store->host_copies[expert]->ram;
    if (!ram)
        count_read(store, expert);
    for (int part = 0; part < MR_PARTS; part++) {
        parts[part] = ram ? ram + mr_expert_offset(moe, part) : mr_part_in_file(store->weights, expert, part);
        if (!ram)
            mr_file_prefetch(moe->routed[part].file, parts[part], mr_matrix_bytes(&moe->routed[part]));
    }
}

static mr_reader *start(mr_store *store, mr_reader *reader, const mr_read *reads, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (!reads[i].from)
            count_read(store, reads[i].expert);
    mr_reader_start(reader, reads, count);
    return reader;
}

moraine_status mr_store_read(mr_store *store, const mr_read *reads, uint32_t count, moraine_error *error) {
    return mr_reader_wait(start(store, store->reader, reads, count), error);
}

mr_reader *mr_store_read_ahead(mr_store *store, const mr_read *reads, uint32_t count) {
    return start(store, store->background, reads, count);
}
