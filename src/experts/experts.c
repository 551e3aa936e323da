/* Measuring, loading and freeing a GPU back end with its expert cache; its statistics; and saving its
 * profile. */
#include "backend/stage.h"
#include "base/callbacks.h"
#include "experts/internal.h"
#include "experts/policy/profile.h"

#include <stdlib.h>
#include <string.h>

/* A generous bound on the lists of the caches, the ranking and the store. */
enum { RAM_PER_EXPERT = 320 };
enum { VRAM_ASKING_SECONDS = 3 };

mr_experts_needs mr_experts_measure(const mr_weights *weights, const moraine_plan *plan) {
    const uint32_t threads = plan->threads, max_rows = plan->prefill;
    mr_gpu_needs gpu =
        mr_gpu_measure(weights, &(mr_gpu_limits){max_rows, plan->max_context, plan->kv, plan->kv_resident});
    return (mr_experts_needs){
        .vram_dense = gpu.vram_dense,
        .vram_work = gpu.vram_work,
        .sequence_base = gpu.sequence_base,
        .sequence_per_token = gpu.sequence_per_token,
        .ram_per_token = gpu.ram_per_token,
        .resident_tokens = gpu.resident_tokens,
        .checkpoint_bytes = gpu.saved.checkpoint_bytes,
        .page_bytes = gpu.saved.page_bytes,
        .page_tokens = MR_K_PAGE,
        .prefill_workspace = gpu.prefill_workspace,
        .stream_buffers = mr_prefill_stream_measure(weights, max_rows),
        .ram_work = gpu.ram_work + sizeof(mr_experts) + (uint64_t)RAM_PER_EXPERT * mr_expert_total(weights) +
                    mr_uploader_measure(weights) + mr_store_measure(weights) +
                    mr_cpu_experts_measure(weights, threads, mr_max_cpu_picks(&weights->dims, max_rows)),
    };
}

static moraine_status new_profile(const mr_experts *e, mr_expert_profile *profile, moraine_error *error) {
    *profile = (mr_expert_profile){.fingerprint = e->fingerprint,
                                   .experts = mr_expert_total(e->weights),
                                   .per_layer = e->weights->dims.experts,
                                   .before = e->weights->first_layer * e->weights->dims.experts};
    profile->after = mr_expert_total(mr_whole_model(e->weights)) - profile->before - profile->experts;
    profile->probabilities =
        calloc(MR_MAX(profile->experts, 1), sizeof *profile->probabilities); /* a dense model has none */
    return profile->probabilities ? MORAINE_OK : mr_fail_memory(error, "the expert profile");
}

/* The user's ranking replaces the saved one, but with so little evidence that a few responses outweigh
 * it. */
static bool take_users_ranking(const mr_weights *weights, mr_expert_profile *profile) {
    enum { EVIDENCE_TOKENS = 1024 };
    const size_t experts = weights->dims.experts;
    if (!weights->layers[0].moe.probabilities)
        return false;
    for (size_t layer = 0; layer < weights->dims.layers; layer++)
        memcpy(profile->probabilities + layer * experts, weights->layers[layer].moe.probabilities,
               experts * sizeof(float));
    profile->tokens = EVIDENCE_TOKENS;
    return true;
}

/* Decode's jobs are short, so it starts with a thread for each core, until its trials find a better count. */
static moraine_status start_split(mr_experts *e, float pcie_fraction, mr_split_rates rates,
                                  moraine_error *error) {
    const uint32_t threads = mr_thread_pool_threads(e->threads);
    if (rates.threads != threads)
        rates = (mr_split_rates){.link_seconds_per_byte = rates.link_seconds_per_byte,
                                 .threads = threads,
                                 .best_threads = e->cores};
    return mr_split_new(threads, pcie_fraction, &rates, &e->split, error);
}

/* Starts the policies from the profile. One that cannot be read costs only speed. */
static moraine_status start_policies(mr_experts *e, const mr_experts_config *config, uint32_t *scratch,
                                     moraine_error *error) {
    const mr_dims *dims = &e->weights->dims;
    uint64_t all_layers = 0;
    for (uint32_t layer = 0; layer < mr_expert_layers(e->weights); layer++) {
        scratch[layer] = mr_bytes_in_layer(e->weights, layer);
        all_layers += layer < dims->layers ? scratch[layer] : 0;
    }
    e->mean_bytes = (uint32_t)(all_layers / MR_MAX(dims->layers, 1));
    MR_TRY(mr_ranking_new(dims->layers, mr_id_layers(dims) - dims->layers, dims->experts, dims->experts_used,
                          scratch, &e->ranking, error));

    const mr_expert_profile *learnt = config->retained ? &config->retained->profile : NULL;
    if (learnt && learnt->probabilities) {
        mr_ranking_import(e->ranking, learnt->probabilities, learnt->tokens);
        return start_split(e, config->pcie_fraction, learnt->rates, error);
    }

    mr_expert_profile profile;
    MR_TRY(new_profile(e, &profile, error));
    mr_ranking_export(e->ranking, profile.probabilities,
                      &profile.tokens); /* for a layer that the file lacks */
    bool found = false;
    moraine_error unreadable;
    if (e->profile && mr_expert_profile_load(e->profile, &profile, &found, &unreadable) != MORAINE_OK) {
        mr_notice(config->callbacks, "starting without the saved expert profile: %s", unreadable.message);
        found = false;
    }
    if (take_users_ranking(e->weights, &profile) || found)
        mr_ranking_import(e->ranking, profile.probabilities, profile.tokens);
    free(profile.probabilities);
    return start_split(e, config->pcie_fraction, found ? profile.rates : (mr_split_rates){0}, error);
}

static moraine_status load(mr_experts *e, const mr_experts_config *config, uint32_t *order,
                           moraine_error *error) {
    const mr_weights *weights = e->weights;
    MR_TRY(start_policies(e, config, order, error));
    MR_TRY(mr_cpu_experts_new(weights, config->level, e->threads,
                              mr_max_cpu_picks(&weights->dims, config->max_rows), &e->cpu, error));
    mr_gpu_config gpu = {
        .weights = weights,
        .device = e->device,
        .threads = e->threads,
        .limits = {config->max_rows, config->max_context, config->kv, config->kv_resident},
        .handler = {e, mr_vram_cache_set_pool_limit, mr_misses_begin, mr_misses_compute, mr_misses_end,
                    mr_prefill_stream_begin, mr_prefill_stream_run, mr_prefill_stream_end},
        .callbacks = config->callbacks,
    };
    MR_TRY(mr_gpu_new(&gpu, &e->gpu, error));

    mr_ranking_order(e->ranking, order);
    MR_TRY(mr_vram_cache_plan(e, config, order, error));
    const mr_store_config store = {
        weights,           e->device,    order, config->ram_experts, config->ram_unpinned,
        config->callbacks, config->guard};
    if (config->retained) {
        e->store = config->retained->store;
        config->retained->store = NULL;
    }
    MR_TRY(e->store ? mr_store_resume(e->store, &store, error) : mr_store_new(&store, &e->store, error));
    MR_TRY(mr_ram_cache_start(e, error));
    MR_TRY(mr_uploader_new(weights, e->device, e->store, &e->uploader, error));
    MR_TRY(mr_vram_cache_fill(e, config, error));
    if (e->ram.on_disk)
        mr_ram_cache_maintain(e);
    e->loading_bytes = mr_store_file_bytes(e->store);
    e->loading_reads = mr_store_file_reads(e->store);
    return MORAINE_OK;
}

moraine_status mr_experts_new(const mr_experts_config *config, mr_experts **experts, moraine_error *error) {
    mr_experts *e = calloc(1, sizeof *e);
    if (!e)
        return mr_fail_memory(error, "the experts");
    e->weights = config->weights;
    e->device = config->device;
    e->threads = config->pool;
    e->cores = MR_MIN(mr_thread_pool_threads(e->threads), mr_thread_pool_default_threads());
    e->fingerprint = config->fingerprint;
    e->cpu_only = config->pcie_fraction == 0;
    e->in_place = mr_device_describe(e->device)->integrated;
    e->copies = mr_stream_new(e->device);
    for (mr_stream_buffer *buffer = e->prefill.ring; buffer < e->prefill.ring + MR_STREAM_BUFFERS; buffer++) {
        buffer->started = mr_event_new(e->device, true);
        buffer->filled = mr_event_new(e->device, true);
        buffer->consumed = mr_event_new(e->device, false);
    }
    e->profile = config->profile ? strdup(config->profile) : NULL;
    e->timings = calloc(mr_expert_layers(e->weights), sizeof *e->timings);
    e->prefill.counts = calloc(mr_expert_total(e->weights), sizeof *e->prefill.counts);
    e->prefill.slot_of = calloc(mr_expert_total(e->weights), sizeof *e->prefill.slot_of);
    /* start_policies uses it as a list by layer, and a model may have no experts. */
    uint32_t *order =
        calloc(MR_MAX(mr_expert_total(e->weights), mr_expert_layers(e->weights)), sizeof *order);

    bool allocated =
        order && e->timings && e->prefill.counts && e->prefill.slot_of && (e->profile || !config->profile);
    moraine_status status = allocated ? load(e, config, order, error) : mr_fail_memory(error, "the experts");
    free(order);
    if (status == MORAINE_OK)
        *experts = e;
    else
        mr_experts_free(e);
    return status;
}

void mr_experts_free(mr_experts *e) {
    mr_stream_sync(e->copies);
    if (e->gpu)
        mr_gpu_backend(e->gpu)->ops->free(mr_gpu_backend(e->gpu));
    mr_uploader_free(e->uploader);
    mr_store_free(e->store);
    mr_ram_cache_free(&e->ram);
    mr_vram_cache_free(e);
    mr_cpu_experts_free(e->cpu);
    mr_split_free(e->split);
    mr_ranking_free(e->ranking);
    free(e->prefill.counts);
    free(e->prefill.slot_of);
    free(e->timings);
    free(e->profile);
    free(e);
}

mr_backend *mr_experts_backend(mr_experts *e) {
    return mr_gpu_backend(e->gpu);
}

void mr_experts_tiers(const mr_experts *e, uint8_t *tiers) {
    for (uint32_t expert = 0; expert < e->weights->dims.layers * e->weights->dims.experts; expert++)
        tiers[expert] = e->vram.resident[expert]                    ? MORAINE_TIER_VRAM
                        : mr_store_host_copy(e->store, expert)->ram ? MORAINE_TIER_RAM
                                                                    : MORAINE_TIER_DISK;
}

/* The process never holds more than after loading, but for its graphs. Asking is slow. */
static uint64_t peak_vram(mr_experts *e) {
    const double now = mr_seconds();
    const uint32_t graphs = mr_gpu_graph_count(e->gpu);
    if (!e->stats.peak_vram || graphs != e->vram_asked_with || now > e->vram_asked_at + VRAM_ASKING_SECONDS) {
        const uint64_t used = mr_device_vram_used(e->device);
        e->stats.peak_vram = MR_MAX(e->stats.peak_vram, used);
        e->vram_asked_at = now;
        e->vram_asked_with = graphs;
    }
    return e->stats.peak_vram;
}

void mr_experts_stats(mr_experts *e, moraine_stats *stats) {
    stats->peak_vram = peak_vram(e);
    stats->expert_hits = e->stats.expert_hits;
    stats->expert_misses = e->stats.expert_misses;
    stats->misses_on_cpu = e->stats.misses_on_cpu;
    stats->decode_vram_bytes = e->stats.decode_vram_bytes;
    stats->expert_swaps = e->stats.expert_swaps;
    stats->expert_file_reads = mr_store_file_reads(e->store) - e->loading_reads;
    stats->expert_file_bytes = mr_store_file_bytes(e->store) - e->loading_bytes;
    stats->experts_in_vram = e->vram.resident_count;
    stats->vram_experts = e->vram.resident_bytes;
    stats->vram_sequences = mr_gpu_sequence_bytes(e->gpu);
    stats->ram_sequences = mr_gpu_host_kv_bytes(e->gpu);
}

int64_t mr_experts_yield_ram(mr_experts *e, int64_t bytes) {
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, true);
    return mr_ram_cache_shrink(e, bytes);
}

static moraine_status export_profile(const mr_experts *e, mr_expert_profile *profile, moraine_error *error) {
    MR_TRY(new_profile(e, profile, error));
    mr_ranking_export(e->ranking, profile->probabilities, &profile->tokens);
    profile->rates = mr_split_get_rates(e->split);
    return MORAINE_OK;
}

void mr_experts_suspend(mr_experts *e, mr_experts_retained *retained) {
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, true);
    *retained = (mr_experts_retained){0};
    export_profile(e, &retained->profile, NULL); /* without RAM for it, the file serves */
    /* What an integrated GPU reads in place is its VRAM. After a failure, copies to RAM may be incomplete. */
    if (!e->in_place && mr_device_check(e->device, NULL) == MORAINE_OK) {
        mr_store_suspend(e->store);
        retained->store = e->store;
        e->store = NULL;
    }
    mr_experts_free(e);
}

void mr_experts_retained_free(mr_experts_retained *retained) {
    mr_store_free(retained->store);
    free(retained->profile.probabilities);
    *retained = (mr_experts_retained){0};
}

moraine_status mr_experts_save(mr_experts *e, moraine_error *error) {
    if (!e->profile)
        return MORAINE_OK;
    mr_expert_profile profile;
    MR_TRY(export_profile(e, &profile, error));
    moraine_status status = mr_expert_profile_save(e->profile, &profile, error);
    free(profile.probabilities);
    return status;
}
