/* moraine_plan_assess: the plan for this PC or an assumed one, without loading anything or creating a GPU
 * context. */
#include "base/abi.h"
#include "engine/devices.h"
#include "engine/memory_watch.h"
#include "engine/model.h"
#include "experts/sizes.h"
#include "plan/gpu_choice.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What is assumed of another PC: that its desktop holds this much, on its first GPU, */
#define DESKTOP_RAM (2 * MR_GIB)
#define DESKTOP_VRAM (512 * MR_MIB)
/* and that its GPUs are like most of their size. */
#define CONTEXT_VRAM (400 * MR_MIB)
enum { MULTIPROCESSORS_PER_GIB = 4, MAX_MULTIPROCESSORS = 170, INTEGRATED_MULTIPROCESSORS = 20 };

typedef struct assessment {
    moraine_plan plan; /* first, so that freeing it frees the whole */
    mr_gpu_list list;  /* the plan points into these two */
    mr_stage_plans stages;
    const mr_model *model;
    moraine_pc pc;
    bool chooses; /* among the assumed GPUs */
    mr_reservations reservations;
} assessment;

static mr_device_info assume_gpu(uint64_t vram, uint64_t ram, bool drives_display) {
    mr_device_info gpu = {.vram_total = vram ? vram : ram,
                          .vram_context = CONTEXT_VRAM,
                          .multiprocessors = INTEGRATED_MULTIPROCESSORS,
                          .drives_display = drives_display,
                          .integrated = !vram,
                          .vram_in_ram = !vram};
    gpu.vram_free = gpu.vram_total - (drives_display ? MR_MIN(DESKTOP_VRAM, gpu.vram_total) : 0);
    snprintf(gpu.name, sizeof gpu.name, vram ? "an assumed GPU of %.4g GiB" : "an assumed integrated GPU",
             (double)vram / MR_GIB);
    if (vram)
        gpu.multiprocessors = (uint32_t)MR_MIN(vram * MULTIPROCESSORS_PER_GIB / MR_GIB, MAX_MULTIPROCESSORS);
    return gpu;
}

static moraine_status assume_gpus(assessment *a, const moraine_options *options, mr_hardware host,
                                  moraine_error *error) {
    mr_gpu_list all = {.count = a->pc.gpu_count};
    for (uint32_t index = 0; index < all.count; index++) {
        all.indices[index] = index;
        all.gpus[index] = assume_gpu(a->pc.vram[index], host.ram_total, index == 0);
    }
    if (a->chooses && all.count > 1)
        a->list = mr_choose_gpus(a->model, host, &all, options).list;
    else if (a->chooses)
        a->list = all;
    for (uint32_t stage = 0; stage < a->list.count; stage++) {
        if (a->list.indices[stage] >= all.count)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "--devices names GPU %" PRIu32 ", but --assume-vram has %" PRIu32
                           ", numbered from 0",
                           a->list.indices[stage], all.count);
        a->list.gpus[stage] = all.gpus[a->list.indices[stage]];
    }
    return MORAINE_OK;
}

static moraine_status describe(assessment *a, const moraine_options *options, mr_hardware *host,
                               moraine_error *error) {
    for (uint32_t stage = 0; a->pc.own_gpus && stage < a->list.count; stage++)
        MR_TRY(mr_device_probe(a->list.indices[stage], &a->list.gpus[stage], error));
    if (a->pc.ram) {
        host->ram_total = a->pc.ram;
        host->ram_available = a->pc.ram - MR_MIN(DESKTOP_RAM, a->pc.ram / 4);
    } else {
        mr_watch_deduct(&a->reservations, options, host, a->pc.own_gpus ? &a->list : &(mr_gpu_list){0});
    }
    return a->pc.own_gpus ? MORAINE_OK : assume_gpus(a, options, *host, error);
}

static moraine_status plan_on(void *context, const moraine_options *options, mr_hardware host,
                              const mr_gpu_list *list, moraine_error *error) {
    assessment *a = context;
    a->list = *list;
    a->plan = (moraine_plan){0};
    MR_TRY(describe(a, options, &host, error));
    MR_TRY(mr_plan_stages(a->model, host, &a->list, options, &a->stages, &a->plan, error));
    mr_plan_warn(a->model, &a->plan, options);
    return MORAINE_OK;
}

static moraine_status assess(assessment *a, const moraine_options *options, const moraine_pc *pc,
                             moraine_error *error) {
    moraine_options own = MORAINE_OPTIONS_INIT;
    a->pc = (moraine_pc){.size = sizeof a->pc, .own_gpus = true};
    MR_TRY(mr_sized_read(&own, options, "moraine_options", error));
    MR_TRY(mr_sized_read(&a->pc, pc, "moraine_pc", error));
    if (a->pc.gpu_count > MORAINE_MOST_GPUS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a PC may have at most %d GPUs", MORAINE_MOST_GPUS);
    a->chooses = !a->pc.own_gpus && (!own.devices || strcmp(own.devices, "auto") == 0);
    if (a->chooses)
        own.devices = "cpu"; /* so that this PC's are not looked for */
    mr_reservations_open(&a->reservations, own.state_directory, false);
    const moraine_status status = mr_devices_try(a->model, &own, plan_on, a, error);
    mr_reservations_close(&a->reservations);
    return status;
}

moraine_status moraine_plan_assess(const moraine_model *model, const moraine_options *options,
                                   const moraine_pc *pc, moraine_plan **plan, moraine_error *error) {
    *plan = NULL;
    assessment *a = calloc(1, sizeof *a);
    if (!a)
        return mr_fail_memory(error, "the plan");
    a->model = model->files;
    const moraine_status status = assess(a, options, pc, error);
    const bool too_small = status == MORAINE_ERROR_MEMORY || status == MORAINE_ERROR_CONTEXT;
    if (too_small && a->plan.mode == MORAINE_MODE_AUTO) {
        const uint32_t experts = mr_expert_total(&a->model->weights);
        a->plan = (moraine_plan){.mode = MORAINE_MODE_MAPPED, .experts = experts, .experts_on_disk = experts};
    }
    if (status == MORAINE_OK || too_small)
        *plan = &a->plan;
    else
        free(a);
    return status;
}

moraine_status moraine_plan_make(const moraine_model *model, const moraine_options *options,
                                 moraine_plan **plan, moraine_error *error) {
    const moraine_status status = moraine_plan_assess(model, options, NULL, plan, error);
    if (status != MORAINE_OK) {
        moraine_plan_free(*plan);
        *plan = NULL;
    }
    return status;
}

void moraine_plan_free(moraine_plan *plan) {
    free(plan);
}
