#include "engine/cards.h"

#include "backend/section.h"
#include "engine/chain.h"
#include "selftest/selftest.h"

#include <stdlib.h>

moraine_status mr_cards_open(mr_cards *cards, const mr_lineup *lineup, const moraine_options *options,
                             moraine_error *error) {
    cards->lineup = *lineup;
    for (uint32_t place = 0; place < lineup->count; place++) {
        mr_device **device = &cards->at[place].device;
        *device = cards->at[mr_first_place(lineup, place)].device;
        if (!*device)
            MR_TRY(mr_selftest_open(lineup->indices[place], options, device, error));
        /* An open device knows what its context takes, where a probe has to leave room for doubt. */
        cards->lineup.gpus[place] = *mr_device_describe(*device);
    }
    return MORAINE_OK;
}

/* The driver tells only what the whole process holds of a GPU, which includes its earlier places. */
static uint64_t vram_limit_at(const mr_cards *cards, const moraine_plan *plan, uint32_t place) {
    uint64_t limit = 0;
    for (uint32_t other = 0; other <= place; other++)
        if (cards->at[other].device == cards->at[place].device)
            limit += mr_plan_of_card(plan, other)->vram_limit;
    return limit;
}

/* What one GPU's plan and the options say of its experts. */
static mr_experts_config configure(const mr_model *model, const moraine_plan *plan,
                                   const moraine_options *options) {
    const uint64_t most_cached = mr_card_share(&model->weights, plan, options->expert_cache);
    return (mr_experts_config){
        .weights = &model->weights,
        .max_rows = plan->prefill,
        .max_context = plan->max_context,
        .kv = plan->kv,
        .kv_resident = plan->kv_resident,
        .vram_pool = plan->vram_pool,
        .vram_spare = plan->vram_spare,
        .max_cached = options->limit_experts ? (uint32_t)MR_MIN(most_cached, plan->experts) : plan->experts,
        .ram_experts = plan->ram_experts,
        .ram_unpinned = plan->ram_experts - plan->ram_pinned,
        .pcie_fraction = options->pin_pcie ? options->pcie_fraction : -1,
        .fingerprint = model->fingerprint,
        .callbacks = options,
    };
}

moraine_status mr_cards_load(mr_cards *cards, const mr_model *model, const moraine_plan *plan,
                             const moraine_options *options, mr_pool *pool, mr_cpu_level level,
                             const char *profile, mr_backend **backend, moraine_error *error) {
    const uint32_t count = cards->lineup.count;
    if (count > 1 && !(cards->layers = calloc(model->weights.dims.layers + 1, sizeof *cards->layers)))
        return mr_fail_memory(error, "the list of layers");
    mr_link links[MORAINE_MOST_GPUS];
    for (uint32_t place = 0; place < count; place++) {
        mr_card *card = &cards->at[place];
        const moraine_plan *own = mr_plan_of_card(plan, place);
        mr_experts_config config = configure(model, own, options);
        config.device = card->device;
        config.vram_limit = vram_limit_at(cards, plan, place);
        config.guard = &cards->guard;
        config.pool = pool;
        config.level = level;
        config.profile = profile;
        if (count > 1) {
            card->section = mr_section_of(&model->weights, own->first_layer, own->layers,
                                          cards->layers + own->first_layer);
            config.weights = &card->section;
        }
        mr_device_bind(card->device);
        MR_TRY(mr_experts_new(&config, &card->experts, error));
        links[place] = (mr_link){card->device, mr_experts_backend(card->experts)};
    }
    if (count > 1)
        MR_TRY(mr_chain_new(links, count, plan->cards[0]->prefill, &cards->chain, error));
    *backend = count > 1 ? cards->chain : mr_experts_backend(cards->at[0].experts);
    return MORAINE_OK;
}

mr_experts *mr_cards_experts(mr_cards *cards, uint32_t place) {
    mr_device_bind(cards->at[place].device);
    return cards->at[place].experts;
}

void mr_cards_close(mr_cards *cards) {
    if (cards->chain)
        cards->chain->ops->free(cards->chain);
    for (uint32_t place = cards->lineup.count; place-- > 0;) {
        if (cards->at[place].experts)
            mr_experts_free(mr_cards_experts(cards, place));
        if (mr_first_place(&cards->lineup, place) == place)
            mr_device_close(cards->at[place].device);
    }
    free(cards->layers);
}

void mr_cards_stats(mr_cards *cards, moraine_stats *stats) {
    uint64_t peaks[MORAINE_MOST_GPUS] = {0}; /* by a GPU's first place */
    for (uint32_t place = 0; place < cards->lineup.count; place++) {
        moraine_stats own = {0};
        mr_experts_stats(mr_cards_experts(cards, place), &own);
        uint64_t *peak = &peaks[mr_first_place(&cards->lineup, place)];
        own.peak_vram -= MR_MIN(own.peak_vram, *peak);
        *peak += own.peak_vram;
#define ADD(field) (stats->field = (place ? stats->field : 0) + own.field)
        ADD(expert_hits), ADD(expert_misses), ADD(misses_on_cpu), ADD(expert_swaps), ADD(experts_in_vram);
        ADD(expert_file_reads), ADD(expert_file_bytes);
        ADD(peak_vram), ADD(vram_experts), ADD(vram_sequences), ADD(ram_sequences);
#undef ADD
    }
}

void mr_cards_tiers(const mr_cards *cards, uint8_t *tiers) {
    for (const mr_card *card = cards->at; card < cards->at + cards->lineup.count; card++)
        mr_experts_tiers(card->experts,
                         tiers + (size_t)card->section.first_layer * card->section.dims.experts);
}

moraine_status mr_cards_settle(mr_cards *cards, moraine_error *error) {
    for (uint32_t place = 0; place < cards->lineup.count; place++)
        MR_TRY(mr_experts_settle(mr_cards_experts(cards, place), error));
    return MORAINE_OK;
}

moraine_status mr_cards_save(mr_cards *cards, moraine_error *error) {
    for (uint32_t place = 0; place < cards->lineup.count; place++)
        MR_TRY(mr_experts_save(mr_cards_experts(cards, place), error));
    return MORAINE_OK;
}
