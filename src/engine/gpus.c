/* Opening an engine's GPUs, loading each stage, and adding up their statistics. */
#include "engine/gpus.h"

#include "backend/stage.h"
#include "engine/pipeline.h"
#include "selftest/selftest.h"

#include <stdlib.h>
#include <string.h>

static void take_retained(mr_gpus *gpus, mr_retained_gpus *retained) {
    const mr_gpu_list *list = &gpus->list;
    if (retained->count != list->count ||
        memcmp(retained->indices, list->indices, list->count * sizeof *list->indices) != 0)
        mr_retained_gpus_free(retained);
    for (uint32_t i = 0; i < retained->count; i++) {
        mr_stage *stage = &gpus->stages[i];
        stage->retained = retained->stages[i];
        stage->device = stage->retained.device;
        stage->retained.device = NULL;
        if (stage->device && mr_first_stage(list, i) == i)
            mr_device_resume(stage->device);
    }
    *retained = (mr_retained_gpus){0};
}

static void free_retained(mr_stage *stage) {
    if (stage->retained.experts.store)
        mr_device_bind(stage->device);
    mr_experts_retained_free(&stage->retained.experts);
}

moraine_status mr_gpus_open(mr_gpus *gpus, const mr_gpu_list *list, mr_retained_gpus *retained,
                            const moraine_options *options, moraine_error *error) {
    gpus->list = *list;
    take_retained(gpus, retained);
    for (uint32_t i = 0; i < list->count; i++) {
        mr_device **device = &gpus->stages[i].device;
        *device = gpus->stages[mr_first_stage(list, i)].device;
        if (!*device)
            MR_TRY(mr_selftest_open(list->indices[i], options, device, error));
        /* An open device knows what its context takes, where a probe has to leave room for doubt. */
        gpus->list.gpus[i] = *mr_device_describe(*device);
    }
    return MORAINE_OK;
}

/* The driver tells only what the whole process holds of a GPU, which includes its earlier stages. */
static uint64_t vram_limit_at(const mr_gpus *gpus, const moraine_plan *plan, uint32_t i) {
    uint64_t limit = 0;
    for (uint32_t other = 0; other <= i; other++)
        if (gpus->stages[other].device == gpus->stages[i].device)
            limit += mr_plan_of_stage(plan, other)->vram_limit;
    return limit;
}

/* What one GPU's plan and the options say of its experts. */
static mr_experts_config configure(const mr_model *model, const moraine_plan *plan,
                                   const moraine_options *options) {
    const uint64_t max_cached = mr_stage_share(&model->weights, plan, options->expert_cache);
    return (mr_experts_config){
        .weights = &model->weights,
        .max_rows = plan->prefill,
        .max_context = plan->max_context,
        .kv = plan->kv,
        .kv_resident = plan->kv_resident,
        .vram_pool = plan->vram_pool,
        .vram_experts_only = plan->vram_spare,
        .max_cached = options->limit_experts ? (uint32_t)MR_MIN(max_cached, plan->experts) : plan->experts,
        .ram_experts = plan->ram_experts,
        .ram_unpinned = plan->ram_experts - plan->ram_pinned,
        .pcie_fraction = options->pin_pcie ? options->pcie_fraction : -1,
        .fingerprint = model->fingerprint,
        .callbacks = options,
    };
}

moraine_status mr_gpus_load(mr_gpus *gpus, const mr_model *model, const moraine_plan *plan,
                            const moraine_options *options, mr_thread_pool *pool, mr_cpu_level level,
                            const char *profile, mr_backend **backend, moraine_error *error) {
    const uint32_t count = gpus->list.count;
    if (count > 1 && !(gpus->layers = calloc(model->weights.dims.layers + 1, sizeof *gpus->layers)))
        return mr_fail_memory(error, "the list of layers");
    for (uint32_t i = 0; i < count; i++) {
        const moraine_plan *own = mr_plan_of_stage(plan, i);
        const mr_retained_stage *retained = &gpus->stages[i].retained;
        if (retained->first_layer != own->first_layer || retained->layers != own->layers)
            free_retained(&gpus->stages[i]);
    }
    mr_stage_backend backends[MORAINE_MOST_GPUS];
    for (uint32_t i = 0; i < count; i++) {
        mr_stage *stage = &gpus->stages[i];
        const moraine_plan *own = mr_plan_of_stage(plan, i);
        mr_experts_config config = configure(model, own, options);
        config.device = stage->device;
        config.vram_limit = vram_limit_at(gpus, plan, i);
        config.guard = &gpus->guard;
        config.pool = pool;
        config.level = level;
        config.profile = profile;
        config.retained = &stage->retained.experts;
        if (count > 1) {
            stage->weights =
                mr_stage_of(&model->weights, own->first_layer, own->layers, gpus->layers + own->first_layer);
            config.weights = &stage->weights;
        }
        mr_device_bind(stage->device);
        MR_TRY(mr_experts_new(&config, &stage->experts, error));
        free_retained(stage);
        backends[i] = (mr_stage_backend){stage->device, mr_experts_backend(stage->experts)};
    }
    if (count > 1)
        MR_TRY(mr_pipeline_new(backends, count, plan->cards[0]->prefill, &gpus->pipeline, error));
    *backend = count > 1 ? gpus->pipeline : mr_experts_backend(gpus->stages[0].experts);
    return MORAINE_OK;
}

mr_experts *mr_gpus_experts(mr_gpus *gpus, uint32_t stage) {
    mr_device_bind(gpus->stages[stage].device);
    return gpus->stages[stage].experts;
}

void mr_gpus_close(mr_gpus *gpus) {
    if (gpus->pipeline)
        gpus->pipeline->ops->free(gpus->pipeline);
    for (uint32_t i = gpus->list.count; i-- > 0;) {
        if (gpus->stages[i].experts)
            mr_experts_free(mr_gpus_experts(gpus, i));
        free_retained(&gpus->stages[i]);
        if (mr_first_stage(&gpus->list, i) == i)
            mr_device_close(gpus->stages[i].device);
    }
    free(gpus->layers);
}

void mr_gpus_suspend(mr_gpus *gpus, const moraine_plan *plan, mr_retained_gpus *retained) {
    *retained = (mr_retained_gpus){.count = gpus->list.count};
    if (gpus->pipeline)
        gpus->pipeline->ops->free(gpus->pipeline);
    for (uint32_t i = gpus->list.count; i-- > 0;) {
        const moraine_plan *own = mr_plan_of_stage(plan, i);
        retained->indices[i] = gpus->list.indices[i];
        retained->stages[i] = (mr_retained_stage){
            .device = gpus->stages[i].device, .first_layer = own->first_layer, .layers = own->layers};
        mr_experts_suspend(mr_gpus_experts(gpus, i), &retained->stages[i].experts);
        if (mr_first_stage(&gpus->list, i) == i)
            mr_device_suspend(gpus->stages[i].device);
    }
    free(gpus->layers);
    *gpus = (mr_gpus){0};
    mr_retained_gpus_shrink(retained, 0);
}

void mr_gpus_stats(mr_gpus *gpus, moraine_stats *stats) {
    uint64_t peaks[MORAINE_MOST_GPUS] = {0}; /* by a GPU's first stage */
    for (uint32_t i = 0; i < gpus->list.count; i++) {
        moraine_stats own = {0};
        mr_experts_stats(mr_gpus_experts(gpus, i), &own);
        uint64_t *peak = &peaks[mr_first_stage(&gpus->list, i)];
        own.peak_vram -= MR_MIN(own.peak_vram, *peak);
        *peak += own.peak_vram;
#define ADD(field) (stats->field = (i ? stats->field : 0) + own.field)
        ADD(expert_hits), ADD(expert_misses), ADD(misses_on_cpu), ADD(expert_swaps), ADD(experts_in_vram);
        ADD(expert_file_reads), ADD(expert_file_bytes), ADD(decode_vram_bytes);
        ADD(peak_vram), ADD(vram_experts), ADD(vram_sequences), ADD(ram_sequences);
#undef ADD
    }
}

void mr_gpus_tiers(const mr_gpus *gpus, uint8_t *tiers) {
    for (const mr_stage *stage = gpus->stages; stage < gpus->stages + gpus->list.count; stage++)
        mr_experts_tiers(stage->experts,
                         tiers + (size_t)stage->weights.first_layer * stage->weights.dims.experts);
}

moraine_status mr_gpus_settle(mr_gpus *gpus, moraine_error *error) {
    for (uint32_t i = 0; i < gpus->list.count; i++)
        MR_TRY(mr_experts_settle(mr_gpus_experts(gpus, i), error));
    return MORAINE_OK;
}

moraine_status mr_gpus_save(mr_gpus *gpus, moraine_error *error) {
    for (uint32_t i = 0; i < gpus->list.count; i++)
        MR_TRY(mr_experts_save(mr_gpus_experts(gpus, i), error));
    return MORAINE_OK;
}
