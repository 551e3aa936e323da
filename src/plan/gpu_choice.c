#include "plan/gpu_choice.h"

#include "base/callbacks.h"
#include "plan/forecast.h"

#include <inttypes.h>
#include <math.h>

/* A GPU helps if a token takes less than this part of the time without it, */
#define QUICKER 0.97
/* or about as long, while a prompt takes clearly less. */
#define AS_QUICK 1.02
#define QUICKER_PROMPT 0.8

/* Infinite if the model does not fit. */
typedef struct forecast {
    double token;
    double prompt; /* in no unit: the GPUs work side by side, so the busiest sets the pace */
} forecast;

static forecast foresee(const mr_model *model, mr_hardware host, const mr_gpu_list *lineup,
                        const moraine_options *options) {
    mr_stage_plans cards;
    moraine_plan plan;
    if (mr_plan_stages(model, host, lineup, options, &cards, &plan, NULL) != MORAINE_OK)
        return (forecast){INFINITY, INFINITY};
    forecast f = {0};
    for (uint32_t place = 0; place < lineup->count; place++) {
        const moraine_plan *card = mr_plan_of_stage(&plan, place);
        f.token += mr_forecast_token_seconds(&model->weights, &lineup->gpus[place], card);
        f.prompt = fmax(f.prompt, card->layers / mr_forecast_bandwidth(&lineup->gpus[place]));
    }
    return f;
}

static bool helps(forecast with, forecast without) {
    return with.token < QUICKER * without.token ||
           (with.token < AS_QUICK * without.token && with.prompt < QUICKER_PROMPT * without.prompt);
}

/* `rest`, with the GPU in place `card` of `usable` before it. */
static mr_gpu_list put_first(const mr_gpu_list *usable, uint32_t card, const mr_gpu_list *rest) {
    mr_gpu_list lineup = {
        .count = rest->count + 1, .indices = {usable->indices[card]}, .gpus = {usable->gpus[card]}};
    for (uint32_t place = 0; place < rest->count; place++) {
        lineup.indices[place + 1] = rest->indices[place];
        lineup.gpus[place + 1] = rest->gpus[place];
    }
    return lineup;
}

/* The places of `usable`, fastest alone first. An integrated GPU that is no match for the CPU has none. */
static uint32_t rank(const mr_model *model, mr_hardware host, const mr_gpu_list *usable,
                     const moraine_options *options, double *seconds, uint32_t *order) {
    uint32_t count = 0;
    for (uint32_t card = 0; card < usable->count; card++) {
        if (usable->gpus[card].integrated && mr_forecast_bandwidth(&usable->gpus[card]) < MR_CPU_BANDWIDTH)
            continue;
        const mr_gpu_list alone = put_first(usable, card, &(mr_gpu_list){0});
        seconds[card] = foresee(model, host, &alone, options).token;
        uint32_t at = count++;
        for (; at > 0 && seconds[card] < seconds[order[at - 1]]; at--)
            order[at] = order[at - 1];
        order[at] = card;
    }
    return count;
}

static bool has(const mr_gpu_list *lineup, uint32_t index) {
    for (uint32_t place = 0; place < lineup->count; place++)
        if (lineup->indices[place] == index)
            return true;
    return false;
}

mr_gpu_choice mr_choose_gpus(const mr_model *model, mr_hardware host, const mr_gpu_list *usable,
                             const moraine_options *options) {
    mr_gpu_choice choice = {0};
    mr_gpu_list *chosen = &choice.list;
    double seconds[MORAINE_MOST_GPUS] = {0};
    uint32_t order[MORAINE_MOST_GPUS] = {0};
    const uint32_t count = rank(model, host, usable, options, seconds, order);
    *chosen = put_first(usable, order[0], &(mr_gpu_list){0});
    forecast best = foresee(model, host, chosen, options);
    mr_gpu_list gathered = *chosen; /* while the model does not fit, GPUs gather here until it does */
    for (uint32_t i = 1; i < count; i++) {
        gathered = put_first(usable, order[i], isinf(best.token) ? &gathered : chosen);
        const forecast with = foresee(model, host, &gathered, options);
        if (helps(with, best)) {
            *chosen = gathered;
            best = with;
        }
    }
    for (uint32_t card = 0; card < usable->count && !isinf(best.token); card++)
        if (!has(chosen, usable->indices[card]))
            mr_notice(options,
                      "leaving out GPU %" PRIu32
                      " (%s), which is not expected to add speed: name it in --devices "
                      "to use it",
                      usable->indices[card], usable->gpus[card].name);
    for (uint32_t i = chosen->count > 1 ? 0 : 1; i < count && !isinf(seconds[order[i]]); i++)
        choice.fallbacks[choice.fallback_count++] = usable->indices[order[i]];
    return choice;
}
