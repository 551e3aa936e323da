/* Unloading an idle engine, so that other programs get its GPU, and waking it again.
 *
 * An unloaded engine has no back end, no threads and no allocation of VRAM. It retains what would be slow to
 * get back: the prefix cache, what the policies have learnt, and the experts in RAM. Those stay pinned, which
 * takes the driver's context, because pinning them again would take longer than all the rest of waking. */
#include "base/abi.h"
#include "base/callbacks.h"
#include "base/os_process.h"
#include "engine/engine.h"

#include <string.h>

/* An unloaded engine leaves this share of the RAM free, up to the size below: far more than a loaded one
 * does, since a game takes gigabytes within seconds, and pinned RAM cannot be swapped out. */
#define FREE_RAM_DIVISOR 4
#define FREE_RAM_MOST (8 * MR_GIB)
#define POLL_SECONDS 0.5
#define SNAPSHOT_MARGIN (512 * MR_MIB) /* stays free while the idle slots are copied to RAM */

/* The conversations come before the experts, which can be read from the files again. */
static uint64_t make_room_for_slots(moraine_engine *engine) {
    const moraine_stats *stats = moraine_engine_stats(engine);
    const uint64_t wanted = stats->vram_sequences + stats->ram_sequences + 2 * SNAPSHOT_MARGIN;
    for (uint32_t i = 0; i < engine->gpus.list.count; i++) {
        const uint64_t lacking = mr_sub_or_zero(wanted, mr_quota_find().ram_available);
        if (lacking)
            mr_experts_yield_ram(mr_gpus_experts(&engine->gpus, i), (int64_t)lacking);
    }
    return mr_sub_or_zero(mr_quota_find().ram_available, SNAPSHOT_MARGIN);
}

moraine_status moraine_engine_unload(moraine_engine *engine, moraine_error *error) {
    mr_retained *retained = &engine->retained;
    if (retained->unloaded)
        return MORAINE_OK;
    if (engine->jobs || engine->sequences)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the engine is in use: finish its jobs and free its sequences before unloading it");
    mr_engine_save(engine);
    const uint64_t spare_ram = make_room_for_slots(engine);
    mr_engine_backend(engine);
    mr_slots_suspend(&engine->slots, spare_ram, &retained->cache);
    mr_slots_close(&engine->slots);
    engine->slots = (mr_slots){0};
    retained->unloaded = true;
    retained->context = MR_MAX(retained->context, engine->plan.max_context);
    retained->ram_cache = engine->plan.ram_cache;
    retained->had_gpu = mr_engine_has_gpu(engine);
    retained->tuner = engine->tuner;
    if (retained->had_gpu)
        engine->backend = NULL; /* it goes with the GPUs */
    mr_gpus_suspend(&engine->gpus, &engine->plan, &retained->gpus);
    mr_engine_release(engine);
    retained->vram = mr_retained_gpus_vram(&retained->gpus);
    mr_unloaded_watch(engine);
    mr_process_trim_heap();
    return MORAINE_OK;
}

moraine_status mr_engine_require_loaded(const moraine_engine *engine, moraine_error *error) {
    return engine->backend
               ? MORAINE_OK
               : mr_fail(error, MORAINE_ERROR_ARGUMENT, "the engine is unloaded: call moraine_engine_wake");
}

void mr_unloaded_watch(moraine_engine *engine) {
    mr_retained *retained = &engine->retained;
    if (!mr_retained_gpus_ram(&retained->gpus) || mr_seconds() - engine->watch.polled_at < POLL_SECONDS)
        return;
    engine->watch.polled_at = mr_seconds();
    const mr_quota quota = mr_quota_find();
    const uint64_t lacking =
        mr_sub_or_zero(MR_MIN(quota.ram_total / FREE_RAM_DIVISOR, FREE_RAM_MOST), quota.ram_available);
    if (!lacking)
        return;
    mr_retained_gpus_shrink(&retained->gpus, lacking);
    retained->vram = mr_retained_gpus_vram(&retained->gpus);
}

void mr_unloaded_stats(moraine_engine *engine, moraine_stats *stats) {
    const mr_retained *retained = &engine->retained;
    *stats = (moraine_stats){.vram_retained = retained->vram,
                             .ram_retained = mr_retained_gpus_ram(&retained->gpus),
                             .cache_ram = retained->cache.snapshots.bytes};
    for (const mr_snapshot *at = retained->cache.snapshots.list; at; at = at->next)
        stats->conversations += !at->extended;
}

/* The page cache counts as disk. */
void mr_unloaded_tiers(const moraine_engine *engine, uint8_t *tiers) {
    const mr_dims *dims = &engine->model->files->weights.dims;
    memset(tiers, MORAINE_TIER_DISK, (size_t)dims->layers * dims->experts);
    mr_retained_gpus_tiers(&engine->retained.gpus, dims->experts, tiers);
}

/* Clients have been told the context, so a shorter one is the last resort. */
static moraine_status load_again(moraine_engine *engine, const moraine_options *options,
                                 moraine_error *error) {
    moraine_options same_context = MORAINE_OPTIONS_INIT;
    MR_TRY(mr_sized_read(&same_context, options, "moraine_options", error));
    const bool may_shorten = !same_context.max_context;
    same_context.max_context = engine->retained.context;
    const moraine_status status = mr_engine_load(engine, &same_context, error);
    return status == MORAINE_ERROR_MEMORY && may_shorten ? mr_engine_load(engine, options, error) : status;
}

moraine_status moraine_engine_wake(moraine_engine *engine, const moraine_options *options,
                                   moraine_error *error) {
    mr_retained *retained = &engine->retained;
    if (!retained->unloaded)
        return MORAINE_OK;
    MR_TRY(moraine_engine_check(engine, error));
    const moraine_status status = load_again(engine, options, error);
    retained->vram = mr_retained_gpus_vram(&retained->gpus);
    MR_TRY(status);
    retained->unloaded = false;
    if (retained->had_gpu == mr_engine_has_gpu(engine))
        engine->tuner = retained->tuner;
    engine->tuner.seen = 0; /* the graphs are captured anew */
    mr_engine_backend(engine);
    if (!mr_slots_take_over(&engine->slots, &retained->cache))
        mr_notice(&engine->callbacks, "the conversations in RAM will be prefilled again: %s",
                  engine->plan.ram_cache ? "the CPU and the GPU cannot load each other's states"
                                         : "no RAM is left for the prefix cache");
    return MORAINE_OK;
}
