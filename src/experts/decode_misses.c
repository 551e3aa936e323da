/* The cache misses of a decode pass. The CPU computes a missing expert from RAM, or the GPU reads it from
 * pinned RAM over PCIe. Both work at once, and policy/split.c chooses their shares before the pass.
 *
 * After the pass, its picks and timings go to the policies, and the cache starts its swaps. */
#include "experts/internal.h"

/* A graph waits at most a second for the CPU. So passes that may read the disk run in eager mode until it has
 * proved fast, and again after it has been slow. */
#define SLOW_SECONDS 0.1
enum { TRIAL_PASSES = 16, PENALTY_PASSES = 1024 };

/* Only the system knows what a read through the page cache will cost. */
static bool may_be_slow(mr_experts *e) {
    if (!e->ram.on_disk) {
        e->disk_trust = 0;
        return false;
    }
    for (const mr_size_class *size_class = e->ram.classes; size_class < e->ram.classes + e->ram.class_count;
         size_class++)
        if (size_class->on_disk && !size_class->count)
            return true;
    if (e->disk_trust >= TRIAL_PASSES)
        return false;
    e->disk_trust++;
    return true;
}

bool mr_misses_begin(void *experts, bool draft, uint32_t rows, uint8_t *on_gpu) {
    mr_experts *e = experts;
    const mr_dims *dims = &e->weights->dims;
    e->drafting = draft;
    e->pass_started = mr_seconds();
    mr_vram_cache_collect(e, false);
    mr_ram_cache_collect(e, false);
    e->failure.status = MORAINE_OK;
    if (mr_all_gpu_resident(e))
        return false;
    const uint32_t cases = rows * dims->experts_used + 1;
    if (draft)
        mr_split_draft(e->split, mr_bytes_in_layer(e->weights, dims->layers), on_gpu, cases);
    else
        mr_split_decode(e->split, e->mean_bytes, e->vram.reserved_count > 0, on_gpu, cases);
    mr_thread_pool_limit(e->threads, mr_split_threads(e->split));
    mr_thread_pool_wake(e->threads);
    return e->eager = mr_device_describe(e->device)->fallbacks & MR_EAGER_MODE || may_be_slow(e);
}

/* Reads the picked experts that are on disk into spare RAM slots, where they stay. Returns whether any was on
 * disk. */
static bool read_picks(mr_experts *e, uint32_t layer, const uint32_t *choices, uint32_t picks) {
    mr_read reads[MR_K_PICKS];
    mr_ram_slot *slots[MR_K_PICKS];
    uint32_t count = 0, last = MR_NO_EXPERT;
    bool any = false;
    for (uint32_t pick = 0; pick < picks; pick++) {
        const uint32_t expert = layer * e->weights->dims.experts + choices[pick] / MR_DECODE_ROWS;
        mr_store_host_copy(e->store, expert)->last_used = e->ram.clock;
        if (expert == last || !mr_is_on_disk(e, expert))
            continue;
        last = expert;
        any = true;
        if ((slots[count] = mr_ram_cache_reserve(e, expert, 0))) {
            reads[count] = (mr_read){.expert = expert, .to = slots[count]->ram};
            count++;
        }
    }
    const bool failed = count && mr_store_read(e->store, reads, count, &e->failure) != MORAINE_OK;
    for (uint32_t i = 0; i < count; i++)
        mr_ram_cache_commit(e, slots[i], failed ? MR_NO_EXPERT : reads[i].expert);
    return any;
}

void mr_misses_compute(void *experts, uint32_t layer, const uint32_t *choices, uint32_t picks,
                       mr_cpu_rows rows) {
    mr_experts *e = experts;
    double start = mr_seconds();
    const bool reads = e->ram.on_disk && read_picks(e, layer, choices, picks);
    if (e->failure.status != MORAINE_OK)
        return;
    uint32_t count = 0, last = MR_NO_EXPERT;
    for (uint32_t pick = 0; pick < picks; pick++) {
        uint32_t choice = choices[pick], expert = choice / MR_DECODE_ROWS;
        e->cpu_rows[pick] = choice % MR_DECODE_ROWS;
        if (expert != last) {
            e->tasks[count] = (mr_expert_task){.first = pick, .index = expert};
            mr_store_parts(e->store, layer * e->weights->dims.experts + expert, e->tasks[count++].parts);
            last = expert;
        }
        e->tasks[count - 1].count++;
    }
    mr_cpu_experts_run(e->cpu, &e->weights->layers[layer].moe, e->tasks, count, e->cpu_rows, rows.in,
                       rows.stride, rows.out);
    const double seconds = mr_seconds() - start;
    e->timings[layer].cpu_seconds = reads ? -1 : (float)seconds; /* the split must not time the disk */
    if (reads && seconds > SLOW_SECONDS)
        e->disk_trust = TRIAL_PASSES - PENALTY_PASSES;
}

/* Of the cached experts among a layer's `count` picks, each once. */
static uint64_t cached_bytes(const mr_experts *e, uint32_t layer, const uint16_t *picks, uint32_t count) {
    const mr_address *resident = e->vram.resident + (size_t)layer * e->weights->dims.experts;
    bool seen[MR_MAX_EXPERTS] = {0};
    uint64_t experts = 0;
    for (const uint16_t *pick = picks; pick < picks + count; seen[*pick++] = true)
        experts += resident[*pick] && !seen[*pick];
    return experts * mr_bytes_in_layer(e->weights, layer);
}

moraine_status mr_misses_end(void *experts, uint32_t rows, const mr_k_layer_stats *layer_stats,
                             const uint16_t *picks, moraine_error *error) {
    mr_experts *e = experts;
    const mr_dims *dims = &e->weights->dims;
    if (e->failure.status != MORAINE_OK)
        return mr_fail(error, e->failure.status, "%s", e->failure.message);
    const uint32_t layer_picks = rows * dims->experts_used;
    e->stats.decode_vram_bytes += mr_gpu_pass_bytes(e->gpu);
    if (e->drafting) { /* which says little about the main passes, so only the ranking sees it */
        picks += (size_t)dims->layers * layer_picks;
        e->stats.decode_vram_bytes += cached_bytes(e, dims->layers, picks, layer_picks);
        mr_ranking_observe_drafts(e->ranking, picks, rows);
        return MORAINE_OK;
    }
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < dims->layers; layer++) {
        const mr_k_layer_stats *stats = &layer_stats[layer];
        e->stats.decode_vram_bytes +=
            cached_bytes(e, layer, picks + (size_t)layer * layer_picks, layer_picks);
        e->stats.expert_hits += layer_picks - stats->missed_picks;
        e->stats.expert_misses += stats->missed_picks;
        e->stats.misses_on_cpu += stats->cpu_picks;
        if (stats->missed_picks && (!stats->on_cpu || e->timings[layer].cpu_seconds >= 0))
            e->timings[count++] = (mr_miss_timing){
                .expert_bytes = mr_bytes_in_layer(e->weights, layer),
                .on_gpu = stats->on_gpu,
                .on_cpu = stats->on_cpu,
                .cpu_picks = stats->cpu_picks,
                .gpu_seconds = 1e-9F * (float)(stats->computed_at - stats->routed_at),
                .total_seconds = 1e-9F * (float)(stats->answered_at - stats->routed_at),
                .cpu_seconds = stats->on_cpu ? e->timings[layer].cpu_seconds : 0,
            };
    }
    /* In eager mode the GPU's clock also counts the host's delays. */
    if (count && !e->eager)
        mr_split_observe_decode(e->split, e->timings, count);
    mr_ranking_observe_picks(e->ranking, picks, rows);
    for (uint32_t layer = 0; layer < dims->layers; layer++)
        if (layer_stats[layer].on_gpu)
            mr_keep_fetched(e, layer * dims->experts + layer_stats[layer].first_fetched);
    e->pass_seconds = mr_seconds() - e->pass_started;
    const moraine_status status = mr_vram_cache_adapt(e, error);
    if (e->ram.on_disk)
        mr_ram_cache_maintain(e);
    return status;
}
