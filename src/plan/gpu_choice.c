/* A greedy choice of GPUs, by the forecast speed of decode and prefill. */
#include "plan/gpu_choice.h"

#include "base/callbacks.h"
#include "plan/forecast.h"

#include <inttypes.h>
#include <math.h>

/* A GPU helps if a token takes less than this part of the time without it, */
#define QUICKER 0.97
/* or about as long, while prefill takes clearly less. */
#define AS_QUICK 1.02
#define QUICKER_PREFILL 0.8

/* Infinite if the model does not fit. */
typedef struct forecast {
    double decode;
    double prefill; /* in no unit: the stages run in parallel, so the slowest sets the rate */
} forecast;

static forecast forecast_of(const mr_model *model, mr_hardware host, const mr_gpu_list *list,
                            const moraine_options *options) {
    mr_stage_plans stages;
    moraine_plan plan;
    if (mr_plan_stages(model, host, list, options, &stages, &plan, NULL) != MORAINE_OK)
        return (forecast){INFINITY, INFINITY};
    forecast f = {0};
    for (uint32_t stage = 0; stage < list->count; stage++) {
        const moraine_plan *gpu = mr_plan_of_stage(&plan, stage);
        f.decode += mr_forecast_token_seconds(&model->weights, &list->gpus[stage], gpu);
        f.prefill = fmax(f.prefill, gpu->layers / mr_forecast_bandwidth(&list->gpus[stage]));
    }
    return f;
}

static bool helps(forecast with, forecast without) {
    return with.decode < QUICKER * without.decode ||
           (with.decode < AS_QUICK * without.decode && with.prefill < QUICKER_PREFILL * without.prefill);
}

/* `rest`, with entry `gpu` of `usable` before it. */
static mr_gpu_list put_first(const mr_gpu_list *usable, uint32_t gpu, const mr_gpu_list *rest) {
    mr_gpu_list list = {
        .count = rest->count + 1, .indices = {usable->indices[gpu]}, .gpus = {usable->gpus[gpu]}};
    for (uint32_t stage = 0; stage < rest->count; stage++) {
        list.indices[stage + 1] = rest->indices[stage];
        list.gpus[stage + 1] = rest->gpus[stage];
    }
    return list;
}

/* Orders the entries of `usable`, fastest alone first. Leaves out an integrated GPU that is slower than the
 * CPU. */
static uint32_t rank(const mr_model *model, mr_hardware host, const mr_gpu_list *usable,
                     const moraine_options *options, double *seconds, uint32_t *order) {
    uint32_t count = 0;
    for (uint32_t gpu = 0; gpu < usable->count; gpu++) {
        if (usable->gpus[gpu].integrated && mr_forecast_bandwidth(&usable->gpus[gpu]) < MR_CPU_BANDWIDTH)
            continue;
        const mr_gpu_list alone = put_first(usable, gpu, &(mr_gpu_list){0});
        seconds[gpu] = forecast_of(model, host, &alone, options).decode;
        uint32_t at = count++;
        for (; at > 0 && seconds[gpu] < seconds[order[at - 1]]; at--)
            order[at] = order[at - 1];
        order[at] = gpu;
    }
    return count;
}

static bool has(const mr_gpu_list *list, uint32_t index) {
    for (uint32_t stage = 0; stage < list->count; stage++)
        if (list->indices[stage] == index)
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
    forecast best = forecast_of(model, host, chosen, options);
    mr_gpu_list gathered = *chosen; /* while the model does not fit, GPUs gather here until it does */
    for (uint32_t i = 1; i < count; i++) {
        gathered = put_first(usable, order[i], isinf(best.decode) ? &gathered : chosen);
        const forecast with = forecast_of(model, host, &gathered, options);
        if (helps(with, best)) {
            *chosen = gathered;
            best = with;
        }
    }
    for (uint32_t gpu = 0; gpu < usable->count && !isinf(best.decode); gpu++)
        if (!has(chosen, usable->indices[gpu]))
            mr_notice(options,
                      "leaving out GPU %" PRIu32
                      " (%s), which is not expected to add speed: name it in --devices "
                      "to use it",
                      usable->indices[gpu], usable->gpus[gpu].name);
    for (uint32_t i = chosen->count > 1 ? 0 : 1; i < count && !isinf(seconds[order[i]]); i++)
        choice.fallbacks[choice.fallback_count++] = usable->indices[order[i]];
    return choice;
}
