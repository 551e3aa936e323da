/* The plan for this PC or another, without loading anything or creating a GPU context. */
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

/* What is assumed of another PC: that its desktop holds this much, on its first card, */
#define DESKTOP_RAM (2 * MR_GIB)
#define DESKTOP_VRAM (512 * MR_MIB)
/* and that its GPUs are like most of their size. */
#define CONTEXT_VRAM (400 * MR_MIB)
enum { MULTIPROCESSORS_A_GIB = 4, MOST_MULTIPROCESSORS = 170, INTEGRATED_MULTIPROCESSORS = 20 };

typedef struct preview {
    moraine_plan plan;  /* first, so that freeing it frees the whole */
    mr_gpu_list lineup; /* the plan points into these two */
    mr_stage_plans cards;
    const mr_model *model;
    moraine_pc pc;
    bool chooses; /* among the assumed GPUs */
    mr_reservations ledger;
} preview;

static mr_device_info assume_gpu(uint64_t vram, uint64_t ram, bool drives_display) {
    mr_device_info gpu = {.vram_total = vram ? vram : ram,
                          .vram_context = CONTEXT_VRAM,
                          .multiprocessors = INTEGRATED_MULTIPROCESSORS,
                          .drives_display = drives_display,
                          .integrated = !vram,
                          .vram_in_ram = !vram};
    gpu.vram_free = gpu.vram_total - (drives_display ? MR_MIN(DESKTOP_VRAM, gpu.vram_total) : 0);
    snprintf(gpu.name, sizeof gpu.name, vram ? "an assumed card of %.4g GiB" : "an assumed integrated GPU",
             (double)vram / MR_GIB);
    if (vram)
        gpu.multiprocessors = (uint32_t)MR_MIN(vram * MULTIPROCESSORS_A_GIB / MR_GIB, MOST_MULTIPROCESSORS);
    return gpu;
}

static moraine_status assume_gpus(preview *p, const moraine_options *options, mr_hardware host,
                                  moraine_error *error) {
    mr_gpu_list all = {.count = p->pc.gpu_count};
    for (uint32_t index = 0; index < all.count; index++) {
        all.indices[index] = index;
        all.gpus[index] = assume_gpu(p->pc.vram[index], host.ram_total, index == 0);
    }
    if (p->chooses && all.count > 1)
        p->lineup = mr_choose_gpus(p->model, host, &all, options).list;
    else if (p->chooses)
        p->lineup = all;
    for (uint32_t place = 0; place < p->lineup.count; place++) {
        if (p->lineup.indices[place] >= all.count)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "--devices names GPU %" PRIu32 ", but --assume-vram has %" PRIu32
                           ", numbered from 0",
                           p->lineup.indices[place], all.count);
        p->lineup.gpus[place] = all.gpus[p->lineup.indices[place]];
    }
    return MORAINE_OK;
}

static moraine_status describe(preview *p, const moraine_options *options, mr_hardware *host,
                               moraine_error *error) {
    for (uint32_t place = 0; p->pc.own_gpus && place < p->lineup.count; place++)
        MR_TRY(mr_device_probe(p->lineup.indices[place], &p->lineup.gpus[place], error));
    if (p->pc.ram) {
        host->ram_total = p->pc.ram;
        host->ram_available = p->pc.ram - MR_MIN(DESKTOP_RAM, p->pc.ram / 4);
    } else {
        mr_watch_deduct(&p->ledger, options, host, p->pc.own_gpus ? &p->lineup : &(mr_gpu_list){0});
    }
    return p->pc.own_gpus ? MORAINE_OK : assume_gpus(p, options, *host, error);
}

static moraine_status plan_on(void *context, const moraine_options *options, mr_hardware host,
                              const mr_gpu_list *lineup, moraine_error *error) {
    preview *p = context;
    p->lineup = *lineup;
    p->plan = (moraine_plan){0};
    MR_TRY(describe(p, options, &host, error));
    MR_TRY(mr_plan_stages(p->model, host, &p->lineup, options, &p->cards, &p->plan, error));
    mr_plan_warn(p->model, &p->plan, options);
    return MORAINE_OK;
}

static moraine_status assess(preview *p, const moraine_options *options, const moraine_pc *pc,
                             moraine_error *error) {
    moraine_options own = MORAINE_OPTIONS_INIT;
    p->pc = (moraine_pc){.size = sizeof p->pc, .own_gpus = true};
    MR_TRY(mr_sized_read(&own, options, "moraine_options", error));
    MR_TRY(mr_sized_read(&p->pc, pc, "moraine_pc", error));
    if (p->pc.gpu_count > MORAINE_MOST_GPUS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a PC may have at most %d GPUs", MORAINE_MOST_GPUS);
    p->chooses = !p->pc.own_gpus && (!own.devices || strcmp(own.devices, "auto") == 0);
    if (p->chooses)
        own.devices = "cpu"; /* so that this PC's are not looked for */
    mr_reservations_open(&p->ledger, own.state_directory, false);
    const moraine_status status = mr_devices_try(p->model, &own, plan_on, p, error);
    mr_reservations_close(&p->ledger);
    return status;
}

moraine_status moraine_plan_assess(const moraine_model *model, const moraine_options *options,
                                   const moraine_pc *pc, moraine_plan **plan, moraine_error *error) {
    *plan = NULL;
    preview *p = calloc(1, sizeof *p);
    if (!p)
        return mr_fail_memory(error, "the plan");
    p->model = model->files;
    const moraine_status status = assess(p, options, pc, error);
    const bool too_small = status == MORAINE_ERROR_MEMORY || status == MORAINE_ERROR_CONTEXT;
    if (too_small && p->plan.mode == MORAINE_MODE_AUTO) {
        const uint32_t experts = mr_expert_total(&p->model->weights);
        p->plan = (moraine_plan){.mode = MORAINE_MODE_MAPPED, .experts = experts, .experts_on_disk = experts};
    }
    if (status == MORAINE_OK || too_small)
        *plan = &p->plan;
    else
        free(p);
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
