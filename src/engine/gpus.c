#include "engine/gpus.h"

#include "backend/stage.h"
#include "engine/pipeline.h"
#include "selftest/selftest.h"

#include <stdlib.h>

moraine_status mr_gpus_open(mr_gpus *cards, const mr_gpu_list *lineup, const moraine_options *options,
                            moraine_error *error) {
    cards->list = *lineup;
    for (uint32_t place = 0; place < lineup->count; place++) {
        mr_device **device = &cards->stages[place].device;
        *device = cards->stages[mr_first_stage(lineup, place)].device;
        if (!*device)
            MR_TRY(mr_selftest_open(lineup->indices[place], options, device, error));
        /* An open device knows what its context takes, where a probe has to leave room for doubt. */
        cards->list.gpus[place] = *mr_device_describe(*device);
    }
    return MORAINE_OK;
}

/* The driver tells only what the whole process holds of a GPU, which includes its earlier places. */
static uint64_t vram_limit_at(const mr_gpus *cards, const moraine_plan *plan, uint32_t place) {
    uint64_t limit = 0;
    for (uint32_t other = 0; other <= place; other++)
        if (cards->stages[other].device == cards->stages[place].device)
            limit += mr_plan_of_stage(plan, other)->vram_limit;
    return limit;
}

/* What one GPU's plan and the options say of its experts. */
static mr_experts_config configure(const mr_model *model, const moraine_plan *plan,
                                   const moraine_options *options) {
    const uint64_t most_cached = mr_stage_share(&model->weights, plan, options->expert_cache);
    return (mr_experts_config){
        .weights = &model->weights,
        .max_rows = plan->prefill,
        .max_context = plan->max_context,
        .kv = plan->kv,
        .kv_resident = plan->kv_resident,
        .vram_pool = plan->vram_pool,
        .vram_experts_only = plan->vram_spare,
        .max_cached = options->limit_experts ? (uint32_t)MR_MIN(most_cached, plan->experts) : plan->experts,
        .ram_experts = plan->ram_experts,
        .ram_unpinned = plan->ram_experts - plan->ram_pinned,
        .pcie_fraction = options->pin_pcie ? options->pcie_fraction : -1,
        .fingerprint = model->fingerprint,
        .callbacks = options,
    };
}

moraine_status mr_gpus_load(mr_gpus *cards, const mr_model *model, const moraine_plan *plan,
                            const moraine_options *options, mr_thread_pool *pool, mr_cpu_level level,
                            const char *profile, mr_backend **backend, moraine_error *error) {
    const uint32_t count = cards->list.count;
    if (count > 1 && !(cards->layers = calloc(model->weights.dims.layers + 1, sizeof *cards->layers)))
        return mr_fail_memory(error, "the list of layers");
    mr_stage_backend links[MORAINE_MOST_GPUS];
    for (uint32_t place = 0; place < count; place++) {
        mr_stage *card = &cards->stages[place];
        const moraine_plan *own = mr_plan_of_stage(plan, place);
        mr_experts_config config = configure(model, own, options);
        config.device = card->device;
        config.vram_limit = vram_limit_at(cards, plan, place);
        config.guard = &cards->guard;
        config.pool = pool;
        config.level = level;
        config.profile = profile;
        if (count > 1) {
            card->weights =
                mr_stage_of(&model->weights, own->first_layer, own->layers, cards->layers + own->first_layer);
            config.weights = &card->weights;
        }
        mr_device_bind(card->device);
        MR_TRY(mr_experts_new(&config, &card->experts, error));
        links[place] = (mr_stage_backend){card->device, mr_experts_backend(card->experts)};
    }
    if (count > 1)
        MR_TRY(mr_pipeline_new(links, count, plan->cards[0]->prefill, &cards->pipeline, error));
    *backend = count > 1 ? cards->pipeline : mr_experts_backend(cards->stages[0].experts);
    return MORAINE_OK;
}

mr_experts *mr_gpus_experts(mr_gpus *cards, uint32_t place) {
    mr_device_bind(cards->stages[place].device);
    return cards->stages[place].experts;
}

void mr_gpus_close(mr_gpus *cards) {
    if (cards->pipeline)
        cards->pipeline->ops->free(cards->pipeline);
    for (uint32_t place = cards->list.count; place-- > 0;) {
        if (cards->stages[place].experts)
            mr_experts_free(mr_gpus_experts(cards, place));
        if (mr_first_stage(&cards->list, place) == place)
            mr_device_close(cards->stages[place].device);
    }
    free(cards->layers);
}

void mr_gpus_stats(mr_gpus *cards, moraine_stats *stats) {
    uint64_t peaks[MORAINE_MOST_GPUS] = {0}; /* by a GPU's first place */
    for (uint32_t place = 0; place < cards->list.count; place++) {
        moraine_stats own = {0};
        mr_experts_stats(mr_gpus_experts(cards, place), &own);
        uint64_t *peak = &peaks[mr_first_stage(&cards->list, place)];
        own.peak_vram -= MR_MIN(own.peak_vram, *peak);
        *peak += own.peak_vram;
#define ADD(field) (stats->field = (place ? stats->field : 0) + own.field)
        ADD(expert_hits), ADD(expert_misses), ADD(misses_on_cpu), ADD(expert_swaps), ADD(experts_in_vram);
        ADD(expert_file_reads), ADD(expert_file_bytes);
        ADD(peak_vram), ADD(vram_experts), ADD(vram_sequences), ADD(ram_sequences);
#undef ADD
    }
}

void mr_gpus_tiers(const mr_gpus *cards, uint8_t *tiers) {
    for (const mr_stage *card = cards->stages; card < cards->stages + cards->list.count; card++)
        mr_experts_tiers(card->experts,
                         tiers + (size_t)card->weights.first_layer * card->weights.dims.experts);
}

moraine_status mr_gpus_settle(mr_gpus *cards, moraine_error *error) {
    for (uint32_t place = 0; place < cards->list.count; place++)
        MR_TRY(mr_experts_settle(mr_gpus_experts(cards, place), error));
    return MORAINE_OK;
}

moraine_status mr_gpus_save(mr_gpus *cards, moraine_error *error) {
    for (uint32_t place = 0; place < cards->list.count; place++)
        MR_TRY(mr_experts_save(mr_gpus_experts(cards, place), error));
    return MORAINE_OK;
}
