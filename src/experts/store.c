/* RAM homes are anonymous huge pages, which pin many times faster than a driver allocates pinned memory.
 * Many threads read the files into them while the loading thread pins the regions that are complete. */
#include "experts/store.h"

#include "base/callbacks.h"
#include "base/errands.h"
#include "base/os_write.h"
#include "base/pool.h"
#include "base/quota.h"
#include "experts/sizes.h"

#include <stdlib.h>
#include <string.h>

#define RUN_BYTES (16 * MR_MIB) /* several huge pages, so that threads seldom fault on the same one */
#define REGION_BYTES (2 * MR_GIB)

enum {
    LEAST_REGIONS = 8,  /* the last is pinned when there is nothing left to read */
    MARGIN = 256,       /* readable before and after a region's experts */
    LEAST_READERS = 16, /* an SSD wants this many requests at once, however few the cores */
    MOST_READERS = 32,
};

/* Experts of one layer that one thread reads: those with a RAM home, from `first` to before `end`. */
typedef struct run {
    uint32_t first, end;
    uint64_t bytes;
} run;

typedef struct region {
    uint8_t *pages;
    uint64_t bytes;
    uint32_t first_run, end_run;
    bool pinned;
} region;

struct mr_store {
    const mr_weights *weights;
    mr_device *device;
    mr_errands *readers;
    mr_home *homes;
    bool *in_ram;
    uint64_t ram_bytes, file_reads;
    bool evicts; /* RAM cannot hold the page cache's copy as well */
    run *runs;
    region *regions;
    uint32_t experts, run_count, region_count;
};

static const mr_moe *moe_of(const mr_store *store, uint32_t expert) {
    return &store->weights->layers[expert / store->weights->dims.experts].moe;
}

static const uint8_t *part_in_file(const mr_store *store, uint32_t expert, int part) {
    const mr_moe *moe = moe_of(store, expert);
    return moe->routed[part].data + expert % store->weights->dims.experts * moe->stride[part];
}

/* `destination` is the start of the expert. */
static moraine_status read_part(const mr_store *store, uint32_t expert, int part, uint8_t *destination,
                                moraine_error *error) {
    const mr_moe *moe = moe_of(store, expert);
    size_t start = mr_expert_offset(moe, part), bytes = mr_matrix_bytes(&moe->routed[part]);
    memset(destination + start + bytes, 0, mr_expert_offset(moe, part + 1) - start - bytes);
    return mr_file_read(moe->routed[part].file, part_in_file(store, expert, part), bytes, destination + start,
                        error);
}

/* ---- Loading ---- */

static void choose_experts(mr_store *store, const uint32_t *wanted, uint64_t ram_bytes) {
    for (uint32_t i = 0; i < store->experts; i++) {
        uint64_t bytes = mr_bytes_of_expert(store->weights, wanted[i]);
        if (bytes <= ram_bytes - store->ram_bytes) {
            store->in_ram[wanted[i]] = true;
            store->ram_bytes += bytes;
        }
    }
}

static void form_runs(mr_store *store) {
    run *last = NULL;
    for (uint32_t expert = 0; expert < store->experts; expert++) {
        if (!store->in_ram[expert])
            continue;
        if (!last || last->bytes >= RUN_BYTES || moe_of(store, last->first) != moe_of(store, expert)) {
            last = &store->runs[store->run_count++];
            last->first = expert;
        }
        last->end = expert + 1;
        last->bytes += mr_bytes_of_expert(store->weights, expert);
    }
}

/* Gives the next runs a region, and their experts a home in it. */
static moraine_status add_region(mr_store *store, uint32_t first_run, moraine_error *error) {
    uint64_t most = MR_MIN(REGION_BYTES, store->ram_bytes / LEAST_REGIONS),
             bytes = store->runs[first_run].bytes;
    uint32_t end_run = first_run + 1;
    while (end_run < store->run_count && bytes + store->runs[end_run].bytes <= most)
        bytes += store->runs[end_run++].bytes;
    bytes = mr_round_up(MARGIN + bytes + MARGIN, 2 * MR_MIB);

    uint8_t *pages = mr_pages_alloc(bytes);
    if (!pages)
        return mr_fail(error, MORAINE_ERROR_MEMORY, "out of RAM for %.2f GiB of experts: lower --ram",
                       (double)store->ram_bytes / MR_GIB);
    const uint8_t *next = pages + MARGIN;
    for (uint32_t expert = store->runs[first_run].first; expert < store->runs[end_run - 1].end; expert++) {
        if (store->in_ram[expert]) {
            store->homes[expert] = (mr_home){.ram = next, .region = store->region_count};
            next += mr_bytes_of_expert(store->weights, expert);
        }
    }
    store->regions[store->region_count++] =
        (region){.pages = pages, .bytes = bytes, .first_run = first_run, .end_run = end_run};
    return MORAINE_OK;
}

/* Part by part, since that is how the experts of a layer follow each other in the file. */
static moraine_status read_run(void *context, uint32_t item, moraine_error *error) {
    const mr_store *store = context;
    const run *r = &store->runs[item];
    for (int part = 0; part < MR_PARTS; part++) {
        for (uint32_t expert = r->first; expert < r->end; expert++)
            if (store->in_ram[expert])
                MR_TRY(read_part(store, expert, part, (uint8_t *)store->homes[expert].ram, error));
        if (store->evicts) {
            const mr_matrix *matrix = &moe_of(store, r->first)->routed[part];
            const uint8_t *start = part_in_file(store, r->first, part);
            const uint8_t *end = part_in_file(store, r->end - 1, part) + mr_matrix_bytes(matrix);
            mr_file_evict(matrix->file, start, (size_t)(end - start));
        }
    }
    return MORAINE_OK;
}

static moraine_status pin(mr_store *store, region *r, moraine_error *error) {
    mr_address address = 0;
    MR_TRY(mr_device_pin(store->device, r->pages, r->bytes, &address, error));
    r->pinned = true;
    for (uint32_t expert = store->runs[r->first_run].first; expert < store->runs[r->end_run - 1].end;
         expert++)
        if (store->in_ram[expert])
            store->homes[expert].mapped = address + (mr_address)(store->homes[expert].ram - r->pages);
    return MORAINE_OK;
}

static moraine_status fill(mr_store *store, const moraine_options *callbacks, moraine_error *error) {
    store->evicts = mr_quota_find().ram_available / 2 < store->ram_bytes;
    mr_errands_start(store->readers, store->run_count, read_run, store);

    uint64_t done = 0, pinned = 0;
    moraine_error refusal = {0};
    for (region *r = store->regions; r < store->regions + store->region_count; r++) {
        for (uint32_t i = r->first_run; i < r->end_run; i++) {
            MR_TRY(mr_errands_wait(store->readers, i + 1, error));
            done += store->runs[i].bytes;
            MR_TRY(mr_progress(callbacks, "reading experts", done, store->ram_bytes, error));
        }
        /* After a refusal, whatever the driver can still pin is left for others. */
        if (refusal.status == MORAINE_OK && pin(store, r, &refusal) == MORAINE_OK)
            pinned = done;
    }
    if (pinned < done)
        mr_notice(callbacks, "%.2f of %.2f GiB of experts are not pinned, and reach the GPU more slowly: %s",
                  (double)(done - pinned) / MR_GIB, (double)done / MR_GIB, refusal.message);
    return MORAINE_OK;
}

static moraine_status load(mr_store *store, const uint32_t *wanted, uint64_t ram_bytes,
                           const moraine_options *callbacks, moraine_error *error) {
    store->homes = calloc(store->experts, sizeof *store->homes);
    store->in_ram = calloc(store->experts, sizeof *store->in_ram);
    store->runs = calloc(store->experts, sizeof *store->runs);
    store->regions = calloc(store->experts, sizeof *store->regions);
    if (!store->homes || !store->in_ram || !store->runs || !store->regions)
        return mr_fail_memory(error, "the homes of experts");
    uint32_t readers = 2 * mr_pool_default_threads();
    MR_TRY(mr_errands_new(MR_MIN(MR_MAX(readers, LEAST_READERS), MOST_READERS), &store->readers, error));

    choose_experts(store, wanted, ram_bytes);
    form_runs(store);
    for (uint32_t next = 0; next < store->run_count; next = store->regions[store->region_count - 1].end_run)
        MR_TRY(add_region(store, next, error));
    return fill(store, callbacks, error);
}

moraine_status mr_store_new(const mr_weights *weights, mr_device *device, const uint32_t *wanted,
                            uint64_t ram_bytes, const moraine_options *callbacks, mr_store **store,
                            moraine_error *error) {
    *store = malloc(sizeof **store);
    if (!*store)
        return mr_fail_memory(error, "the homes of experts");
    **store = (mr_store){.weights = weights, .device = device, .experts = mr_expert_total(weights)};
    moraine_status status = load(*store, wanted, ram_bytes, callbacks, error);
    if (status != MORAINE_OK) {
        mr_store_free(*store);
        *store = NULL;
    }
    return status;
}

void mr_store_free(mr_store *store) {
    if (!store)
        return;
    mr_errands_free(store->readers); /* first, as a cancelled load is still writing to the regions */
    for (uint32_t i = 0; i < store->region_count; i++) {
        if (store->regions[i].pinned)
            mr_device_unpin(store->device, store->regions[i].pages);
        mr_pages_free(store->regions[i].pages, store->regions[i].bytes);
    }
    free(store->homes);
    free(store->in_ram);
    free(store->runs);
    free(store->regions);
    free(store);
}

/* ---- Finding experts ---- */

const mr_home *mr_store_home(const mr_store *store, uint32_t expert) {
    return &store->homes[expert];
}

uint64_t mr_store_file_reads(const mr_store *store) {
    return store->file_reads;
}

void mr_store_parts(mr_store *store, uint32_t expert, const uint8_t *parts[MR_PARTS]) {
    const mr_moe *moe = moe_of(store, expert);
    const uint8_t *ram = store->homes[expert].ram;
    store->file_reads += !ram;
    for (int part = 0; part < MR_PARTS; part++) {
        parts[part] = ram ? ram + mr_expert_offset(moe, part) : part_in_file(store, expert, part);
        if (!ram)
            mr_file_prefetch(moe->routed[part].file, parts[part], mr_matrix_bytes(&moe->routed[part]));
    }
}

typedef struct gathering {
    const mr_store *store;
    const uint32_t *experts;
    uint8_t **destinations;
} gathering;

/* An item is one part of an expert, so that even a few experts keep many threads busy. */
static moraine_status gather_part(void *context, uint32_t item, moraine_error *error) {
    const gathering *g = context;
    uint32_t expert = g->experts[item / MR_PARTS];
    uint8_t *destination = g->destinations[item / MR_PARTS];
    int part = (int)(item % MR_PARTS);
    const uint8_t *ram = g->store->homes[expert].ram;
    if (!ram)
        return read_part(g->store, expert, part, destination, error);
    const mr_moe *moe = moe_of(g->store, expert);
    size_t start = mr_expert_offset(moe, part);
    memcpy(destination + start, ram + start, mr_expert_offset(moe, part + 1) - start);
    return MORAINE_OK;
}

moraine_status mr_store_gather(mr_store *store, const uint32_t *experts, uint32_t count, uint8_t *destination,
                               moraine_error *error) {
    if (count == 0)
        return MORAINE_OK;
    gathering g = {.store = store, .experts = experts, .destinations = malloc(count * sizeof(uint8_t *))};
    if (!g.destinations)
        return mr_fail_memory(error, "a list of experts");
    for (uint32_t i = 0; i < count; i++) {
        store->file_reads += !store->homes[experts[i]].ram;
        g.destinations[i] = destination;
        destination += mr_bytes_of_expert(store->weights, experts[i]);
    }
    mr_errands_start(store->readers, count * MR_PARTS, gather_part, &g);
    moraine_status status = mr_errands_wait(store->readers, count * MR_PARTS, error);
    free(g.destinations);
    return status;
}
