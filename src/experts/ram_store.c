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

/* ---- Loading ---- */

static void make_slots(mr_store *store, const uint32_t *wanted, uint64_t ram_bytes) {
    for (uint32_t i = 0; i < store->experts; i++) {
        const uint64_t bytes = mr_bytes_of_expert(store->weights, wanted[i]);
        if (bytes <= ram_bytes - store->ram_bytes)
            store->ram_bytes += bytes;
        else
            store->host_copies[wanted[i]] = &store->none;
    }
    for (uint32_t expert = 0; expert < store->experts; expert++) {
        if (store->host_copies[expert])
            continue;
        store->host_copies[expert] = &store->slots[store->slot_count++];
        *store->host_copies[expert] =
            (mr_ram_slot){.bytes = mr_bytes_of_expert(store->weights, expert), .expert = expert};
    }
}

static void form_runs(mr_store *store) {
    run *last = NULL;
    for (uint32_t i = 0; i < store->slot_count; i++) {
        if (!last || last->bytes >= RUN_BYTES ||
            layer_of(store, store->slots[last->first].expert) != layer_of(store, store->slots[i].expert)) {
            last = &store->runs[store->run_count++];
            last->first = i;
        }
        last->end = i + 1;
        last->bytes += store->slots[i].bytes;
    }
}

static void form_regions(mr_store *store, uint64_t pinnable) {
    uint64_t total = 0;
    const uint64_t max_bytes = MR_MIN(REGION_BYTES, store->ram_bytes / MIN_REGIONS);
    for (uint32_t first = 0, end = 0; first < store->run_count; first = end) {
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
    mr_io_threads_start(io_threads, store->run_count, read_run, store);

    uint64_t done = 0, pinned = 0;
    moraine_error refusal = {0};
    for (region *r = store->regions; r < store->regions + store->region_count; r++) {
        for (uint32_t i = r->first_run; i < r->end_run; i++) {
            MR_TRY(mr_io_threads_wait(io_threads, i + 1, error));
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

static moraine_status load(mr_store *store, const mr_store_config *config, moraine_error *error) {
    store->host_copies = calloc(store->experts + 1, sizeof(mr_ram_slot *));
    store->slots = calloc(store->experts + 1, sizeof *store->slots);
    store->runs = calloc(store->experts + 1, sizeof *store->runs);
    store->regions = calloc(store->experts + 1, sizeof *store->regions);
    if (!store->host_copies || !store->slots || !store->runs || !store->regions)
        return mr_fail_memory(error, "the experts in RAM");
    make_slots(store, config->wanted, config->ram_bytes);
    form_runs(store);
    form_regions(store, config->ram_bytes - config->unpinned_bytes);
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
