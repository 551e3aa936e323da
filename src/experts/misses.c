/* The missing experts of a decode pass: how they are shared out, and the CPU's share. */
#include "experts/parts.h"

#include <string.h>

bool mr_misses_begin(void *experts, bool draft, uint8_t *on_gpu) {
    mr_experts *e = experts;
    const mr_dims *dims = &e->weights->dims;
    e->drafting = draft;
    e->pass_started = mr_seconds();
    mr_cache_collect(e, false);
    if (e->cache.resident_count == mr_expert_total(e->weights))
        return false;
    const uint32_t cases = MR_DECODE_ROWS * dims->experts_used + 1;
    if (draft)
        mr_split_aside(e->split, mr_bytes_in_layer(e->weights, dims->layers), on_gpu, cases);
    else
        mr_split_decode(e->split, e->mean_bytes, on_gpu, cases);
    mr_pool_limit(e->threads, mr_split_threads(e->split));
    mr_pool_wake(e->threads);
    return e->cache.on_disk > 0;
}

void mr_misses_compute(void *experts, uint32_t layer, const uint32_t *choices, uint32_t picks,
                       mr_cpu_rows rows) {
    mr_experts *e = experts;
    double start = mr_seconds();
    uint32_t count = 0, last = MR_NO_EXPERT;
    for (uint32_t pick = 0; pick < picks; pick++) {
        uint32_t choice = choices[pick], expert = choice / MR_DECODE_ROWS;
        e->cpu_rows[pick] = choice % MR_DECODE_ROWS;
        if (expert != last) {
            e->tasks[count] = (mr_expert_task){.first = pick};
            mr_store_parts(e->store, layer * e->weights->dims.experts + expert, e->tasks[count++].parts);
            last = expert;
        }
        e->tasks[count - 1].count++;
    }
    mr_cpu_experts_run(e->cpu, &e->weights->layers[layer].moe, e->tasks, count, e->cpu_rows, rows.in,
                       rows.stride, rows.out);
    e->timings[layer].cpu_seconds = (float)(mr_seconds() - start);
}

moraine_status mr_misses_end(void *experts, uint32_t rows, const mr_k_record *records, const uint16_t *picks,
                             moraine_error *error) {
    mr_experts *e = experts;
    const mr_dims *dims = &e->weights->dims;
    if (e->drafting) { /* which says little about the main passes, so only the ranking hears of it */
        mr_ranking_observe_drafts(e->ranking, picks + (size_t)dims->layers * rows * dims->experts_used, rows);
        return MORAINE_OK;
    }
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < dims->layers; layer++) {
        const mr_k_record *record = &records[layer];
        e->stats.expert_hits += rows * dims->experts_used - record->missed_picks;
        e->stats.expert_misses += record->missed_picks;
        e->stats.misses_on_cpu += record->cpu_picks;
        if (record->missed_picks)
            e->timings[count++] = (mr_miss_timing){
                .expert_bytes = mr_bytes_in_layer(e->weights, layer),
                .on_gpu = record->on_gpu,
                .on_cpu = record->on_cpu,
                .cpu_picks = record->cpu_picks,
                .gpu_seconds = 1e-9F * (float)(record->computed_at - record->routed_at),
                .total_seconds = 1e-9F * (float)(record->answered_at - record->routed_at),
                .cpu_seconds = record->on_cpu ? e->timings[layer].cpu_seconds : 0,
            };
    }
    /* In plain launches the GPU's clock also counts the host's delays. */
    if (count && !e->cache.on_disk)
        mr_split_observe_decode(e->split, e->timings, count);
    mr_ranking_observe_picks(e->ranking, picks, rows);
    e->pass_seconds = mr_seconds() - e->pass_started;
    return mr_cache_adapt(e, error);
}
