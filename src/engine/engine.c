/* Opening and closing an engine: planning, loading the model onto the hardware, and statistics. */
#include "base/callbacks.h"
#include "base/hash.h"
#include "base/os_direct.h"
#include "engine/devices.h"
#include "engine/job.h"
#include "engine/migration.h"
#include "experts/reader.h"
#include "plan/replan.h"
#include "prefix_cache/disk_cache.h"
#include "speculative/tuner_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LOADING_ATTEMPTS = 3 };
/* Between two surveys of the page cache, which take a system call for each expert. */
#define TIERS_SECONDS 5

/* Leaves `*path` NULL if nothing is to be kept. */
static moraine_status state_path(const moraine_options *options, const char *folder, uint64_t fingerprint,
                                 const char *ending, char **path, moraine_error *error) {
    if (!options->state_directory || !options->state_directory[0])
        return MORAINE_OK;
    size_t size =
        strlen(options->state_directory) + strlen(folder) + strlen(ending) + sizeof "//0123456789abcdef";
    if (!(*path = malloc(size)))
        return mr_fail_memory(error, "a path");
    snprintf(*path, size, "%s/%s/%016" PRIx64 "%s", options->state_directory, folder, fingerprint, ending);
    return MORAINE_OK;
}

static moraine_status load_on_gpu(moraine_engine *engine, const moraine_options *options,
                                  moraine_error *error) {
    MR_TRY(state_path(options, "profiles", engine->model->files->fingerprint, ".profile",
                      &engine->profile_path, error));
    return mr_gpus_load(&engine->gpus, engine->model->files, &engine->plan, options, engine->pool,
                        engine->level, engine->profile_path, &engine->backend, error);
}

static moraine_status load_on_cpu(moraine_engine *engine, const moraine_options *options,
                                  moraine_error *error) {
    const mr_weights *weights = &engine->model->files->weights;
    if (engine->plan.ram_dense) {
        MR_TRY(mr_cpu_dense_load(&engine->dense, weights, engine->pool, options, error));
        weights = &engine->dense.weights;
    }
    return mr_cpu_new(weights, engine->level, engine->plan.kv, engine->pool, engine->plan.prefill,
                      &engine->backend, error);
}

static moraine_status open_disk_cache(moraine_engine *engine, const moraine_options *options,
                                      moraine_error *error) {
    const mr_disk_cache_config config = {.files = &engine->files,
                                         .variant = mr_model_variant(engine->model->files),
                                         .format = engine->backend->saved,
                                         .boundaries = engine->boundaries,
                                         .callbacks = &engine->callbacks,
                                         .find_migrated = mr_migration_find,
                                         .context = engine};
    return mr_disk_cache_open(&config, options, &engine->slots.disk, error);
}

static moraine_status prepare_jobs(moraine_engine *engine, const moraine_options *options,
                                   moraine_error *error) {
    const mr_model *model = engine->model->files;
    engine->slots = (mr_slots){.plan = &engine->plan,
                               .snapshots = {.backend = engine->backend, .budget = engine->plan.ram_cache}};
    engine->boundaries = (mr_boundary_tokens){.turn = moraine_token_find(engine->model, "<|im_start|>"),
                                              .think = moraine_token_find(engine->model, "<think>")};
    engine->spec_min_p = options->spec_min_p;
    engine->tuner = mr_tuner_start();
    MR_TRY(state_path(options, "drafts", mr_random_at(model->fingerprint, model->mtp_fingerprint),
                      mr_engine_has_gpu(engine) ? ".gpu" : ".cpu", &engine->spec_stats_path, error));
    moraine_error unreadable;
    if (engine->spec_stats_path &&
        mr_spec_stats_load(engine->spec_stats_path, &engine->tuner.stats, &unreadable) != MORAINE_OK)
        mr_notice(options, "starting without the saved draft statistics: %s", unreadable.message);
    if (!options->cache_directory || !options->cache_directory[0])
        return MORAINE_OK;
    if (engine->plan.ram_cache)
        return open_disk_cache(engine, options, error);
    mr_notice(options,
              "no conversation is kept in %s: the plan leaves no RAM for the cache, so set --cache-ram",
              options->cache_directory);
    return MORAINE_OK;
}

/* The RAM that a waking engine holds already, and that its plan counts. */
static uint64_t retained_ram(const moraine_engine *engine) {
    uint64_t bytes = MR_MIN(engine->retained.cache.snapshots.bytes, engine->retained.ram_cache);
    for (const mr_stage *stage = engine->gpus.stages; stage < engine->gpus.stages + engine->gpus.list.count;
         stage++)
        bytes += stage->retained.experts.store ? mr_store_bytes(stage->retained.experts.store) : 0;
    return bytes;
}

static moraine_status load(moraine_engine *engine, const moraine_options *options, mr_hardware hardware,
                           const mr_gpu_list *list, uint64_t held_back, moraine_error *error) {
    const mr_model *model = engine->model->files;
    mr_gpus *gpus = &engine->gpus;
    engine->level = hardware.level;
    mr_reservations_open(&engine->watch.reservations, options->state_directory, true);
    MR_TRY(mr_gpus_open(gpus, list, &engine->retained.gpus, options, error));
    mr_watch_deduct(&engine->watch.reservations, options, &hardware, &gpus->list);
    hardware.ram_available += retained_ram(engine);
    hardware.ram_available -= MR_MIN(hardware.ram_available, held_back);
    MR_TRY((engine->retained.unloaded ? mr_replan : mr_plan_stages)(model, hardware, &gpus->list, options,
                                                                    &gpus->plans, &engine->plan, error));
    mr_plan_warn(model, &engine->plan, options);
    const moraine_options watched = mr_watch_reserve(engine, options, &hardware);

    MR_TRY(mr_inputs_new(model, engine->plan.prefill, &engine->inputs, error));
    MR_TRY(mr_thread_pool_new(engine->plan.threads, &engine->pool, error));
    mr_inputs_share(engine->inputs, engine->pool);
    MR_TRY(mr_sampler_new(model->weights.dims.vocabulary, engine->pool, &engine->sampler, error));
    MR_TRY(mr_sampler_set_draft_vocabulary(engine->sampler, model->weights.draft_vocab,
                                           model->weights.draft_vocab_size, error));
    MR_TRY((mr_engine_has_gpu(engine) ? load_on_gpu : load_on_cpu)(engine, &watched, error));
    MR_TRY(prepare_jobs(engine, options, error));
    mr_watch_poll(engine);
    return moraine_engine_check(engine, error);
}

void mr_engine_release(moraine_engine *engine) {
    mr_slots_close(&engine->slots);
    if (engine->backend && !mr_engine_has_gpu(engine))
        engine->backend->ops->free(engine->backend);
    mr_cpu_dense_free(&engine->dense);
    mr_gpus_close(&engine->gpus);
    if (engine->pool)
        mr_thread_pool_free(engine->pool);
    if (engine->inputs)
        mr_inputs_free(engine->inputs);
    if (engine->sampler)
        mr_sampler_free(engine->sampler);
    mr_reservations_close(&engine->watch.reservations);
    free(engine->tiers);
    free(engine->profile_path);
    free(engine->spec_stats_path);
    *engine = (moraine_engine){.model = engine->model, .files = engine->files, .retained = engine->retained};
}

static moraine_status open_on(void *context, const moraine_options *options, mr_hardware hardware,
                              const mr_gpu_list *list, moraine_error *error) {
    moraine_engine *engine = context;
    for (uint64_t attempt = 1;; attempt++) {
        engine->callbacks = (moraine_options){.user = options->user, .notice = options->notice};
        const moraine_status status = load(engine, options, hardware, list, (attempt - 1) * MR_GIB, error);
        if (status == MORAINE_OK)
            return MORAINE_OK;
        const bool out_of_ram = engine->gpus.guard.tripped;
        mr_engine_release(engine);
        MR_TRY(moraine_engine_check(engine, error));
        if (!out_of_ram)
            return status;
        if (attempt == LOADING_ATTEMPTS)
            return mr_fail(error, MORAINE_ERROR_MEMORY,
                           "other programs keep taking the RAM while the model loads: close some, or set a "
                           "lower --ram");
        mr_notice(options, "other programs have taken RAM, so the loading starts again with a smaller plan");
    }
}

moraine_status mr_engine_load(moraine_engine *engine, const moraine_options *options, moraine_error *error) {
    const double start = mr_seconds();
    MR_TRY(mr_devices_try(engine->model->files, options, open_on, engine, error));
    engine->stats.load_seconds = mr_seconds() - start;
    return MORAINE_OK;
}

moraine_status moraine_engine_open(const moraine_model *model, const moraine_options *options,
                                   moraine_engine **engine, moraine_error *error) {
    *engine = NULL;
    moraine_engine *opened = calloc(1, sizeof *opened);
    if (!opened)
        return mr_fail_memory(error, "the engine");
    opened->model = model;
    moraine_status status = mr_weight_files_open(&opened->files, model->files, error);
    if (status == MORAINE_OK)
        status = mr_engine_load(opened, options, error);
    if (status != MORAINE_OK) {
        mr_weight_files_close(&opened->files);
        free(opened);
        return status;
    }
    *engine = opened;
    return MORAINE_OK;
}

void mr_engine_save(moraine_engine *engine) {
    mr_engine_backend(engine);
    moraine_error error;
    if (mr_gpus_save(&engine->gpus, &error) != MORAINE_OK)
        mr_notice(&engine->callbacks, "the expert profile is not saved: %s", error.message);
    if (engine->spec_stats_path && engine->tuner.passes && engine->plan.spec > 1 &&
        mr_spec_stats_save(engine->spec_stats_path, &engine->tuner.stats, &error) != MORAINE_OK)
        mr_notice(&engine->callbacks, "the draft statistics are not saved: %s", error.message);
}

void moraine_engine_close(moraine_engine *engine) {
    if (!engine)
        return;
    mr_engine_save(engine);
    mr_engine_release(engine);
    mr_suspended_cache_free(&engine->retained.cache);
    mr_retained_gpus_free(&engine->retained.gpus);
    mr_weight_files_close(&engine->files);
    free(engine);
}

moraine_status moraine_engine_check(moraine_engine *engine, moraine_error *error) {
    return mr_weight_files_check(&engine->files, error);
}

const moraine_plan *moraine_engine_plan(const moraine_engine *engine) {
    return &engine->plan;
}

const moraine_stats *moraine_engine_stats(moraine_engine *engine) {
    moraine_stats *stats = &engine->stats;
    if (!engine->backend) {
        mr_unloaded_stats(engine, stats);
        return stats;
    }
    mr_gpus_stats(&engine->gpus, stats);
    stats->drafts = engine->drafts;
    stats->drafts_accepted = engine->drafts_accepted;
    stats->jobs_running = stats->jobs_waiting = 0;
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        ++*(job->slot ? &stats->jobs_running : &stats->jobs_waiting);
    mr_slots_stats(&engine->slots, stats);
    return stats;
}

static void survey_page_cache(const mr_weights *weights, uint8_t *tiers) {
    for (uint32_t expert = 0; expert < weights->dims.layers * weights->dims.experts; expert++) {
        const mr_matrix *up = &weights->layers[expert / weights->dims.experts].moe.routed[MR_UP];
        const uint8_t *middle = mr_part_in_file(weights, expert, MR_UP) + mr_matrix_bytes(up) / 2;
        tiers[expert] = mr_file_is_cached(up->file, middle) ? MORAINE_TIER_RAM : MORAINE_TIER_DISK;
    }
}

/* Without a GPU, experts are read in place, and only the system knows which of them it has cached. */
void moraine_engine_tiers(moraine_engine *engine, uint8_t *tiers) {
    const mr_weights *weights = &engine->model->files->weights;
    const size_t count = (size_t)weights->dims.layers * weights->dims.experts;
    if (!engine->backend) {
        mr_unloaded_tiers(engine, tiers);
    } else if (mr_engine_has_gpu(engine)) {
        mr_gpus_tiers(&engine->gpus, tiers);
    } else if (engine->tiers && mr_seconds() < engine->tiers_at + TIERS_SECONDS) {
        memcpy(tiers, engine->tiers, count);
    } else if (count) {
        survey_page_cache(weights, tiers);
        if (engine->tiers || (engine->tiers = malloc(count)))
            memcpy(engine->tiers, tiers, count);
        engine->tiers_at = mr_seconds();
    }
}

moraine_status moraine_engine_settle(moraine_engine *engine, moraine_error *error) {
    return mr_gpus_settle(&engine->gpus, error);
}

void moraine_engine_profile_start(moraine_engine *engine) {
    engine->profile.count = 0;
    if (engine->backend)
        engine->backend->profile = &engine->profile;
}

const moraine_timing *const *moraine_engine_profile_stop(moraine_engine *engine, size_t *count) {
    if (engine->backend)
        engine->backend->profile = NULL;
    *count = engine->profile.count;
    for (size_t i = 0; i < *count; i++)
        engine->timings[i] = &engine->profile.timings[i];
    return engine->timings;
}
