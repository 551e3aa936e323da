/* The fixture's memory, and the callbacks through which the GPU back end asks for experts. */
#include "selftest/gpu_fixture.h"

#include <string.h>

static uint64_t offset_of(const mr_gpu_fixture *fixture, uint32_t layer, uint32_t index) {
    const mr_layer *layers = fixture->weights->layers;
    uint64_t offset = index * mr_expert_bytes(&layers[layer].moe);
    for (uint32_t before = 0; before < layer; before++)
        offset += fixture->weights->dims.experts * mr_expert_bytes(&layers[before].moe);
    return offset;
}

/* The picks are those of a layer's last expert. */
static void run_on_cpu(const mr_gpu_fixture *fixture, uint32_t layer, const uint32_t *pick_rows,
                       uint32_t picks, mr_cpu_rows rows) {
    const mr_moe *moe = &fixture->weights->layers[layer].moe;
    mr_expert_task task = {.count = picks, .index = fixture->weights->dims.experts - 1};
    for (int part = 0; part < MR_PARTS; part++)
        task.parts[part] = moe->routed[part].data + task.index * moe->stride[part];
    mr_cpu_experts_run(fixture->cpu, moe, &task, 1, pick_rows, rows.in, rows.stride, rows.out);
}

/* ---- The back end's callbacks. The GPU is under test, so its counts are checked before use. ---- */

static void set_pool_limit(void *fixture, uint64_t floor) {
    (void)fixture;
    (void)floor;
}

static bool begin_decode(void *fixture, bool draft, uint32_t rows, uint8_t *on_gpu) {
    (void)fixture;
    (void)draft;
    (void)rows;
    memset(on_gpu, 1, MR_K_PICKS + 1);
    return false;
}

static void compute_on_cpu(void *fixture, uint32_t layer, const uint32_t *choices, uint32_t picks,
                           mr_cpu_rows rows) {
    uint32_t pick_rows[MR_DECODE_ROWS];
    if (picks == 0 || picks > MR_DECODE_ROWS)
        return;
    for (uint32_t pick = 0; pick < picks; pick++)
        pick_rows[pick] = choices[pick] % MR_DECODE_ROWS;
    run_on_cpu(fixture, layer, pick_rows, picks, rows);
}

static moraine_status end_decode(void *fixture, uint32_t rows, const mr_k_layer_stats *stats,
                                 const uint16_t *picks, moraine_error *error) {
    (void)fixture;
    (void)rows;
    (void)stats;
    (void)picks;
    (void)error;
    return MORAINE_OK;
}

static moraine_status begin_prefill(void *fixture, uint32_t rows, moraine_error *error) {
    (void)error;
    ((mr_gpu_fixture *)fixture)->rows = rows;
    return MORAINE_OK;
}

static moraine_status prefill_layer(void *context, uint32_t layer, const uint32_t *counts,
                                    moraine_error *error) {
    const mr_gpu_fixture *fixture = context;
    const uint32_t last = fixture->weights->dims.experts - 1, cpu_picks = counts[last];
    uint32_t first_slots[MR_MAX_EXPERTS] = {0}, pick_rows[MR_GPU_CPU_PICKS];
    mr_gpu_expert experts[MR_MAX_EXPERTS];
    uint64_t picks = cpu_picks;
    for (uint32_t index = 0; index < last; picks += counts[index++]) {
        first_slots[index] = (uint32_t)picks;
        experts[index] = (mr_gpu_expert){fixture->vram + offset_of(fixture, layer, index), first_slots[index],
                                         counts[index], index};
    }
    if (picks != (uint64_t)fixture->rows * fixture->weights->dims.experts_used)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "the GPU miscounts the experts of a prefill");

    mr_gpu_place_picks(fixture->gpu, first_slots, cpu_picks);
    mr_gpu_run_experts(fixture->gpu, experts, last);
    if (!cpu_picks)
        return MORAINE_OK;
    for (uint32_t pick = 0; pick < cpu_picks; pick++)
        pick_rows[pick] = pick;
    run_on_cpu(fixture, layer, pick_rows, cpu_picks, mr_gpu_wait_cpu_inputs(fixture->gpu));
    mr_gpu_upload_cpu_outputs(fixture->gpu);
    return MORAINE_OK;
}

static void end_prefill(void *fixture) {
    (void)fixture;
}

/* ---- Opening and closing ---- */

void mr_gpu_fixture_place_experts(mr_gpu_fixture *fixture, bool use_cpu) {
    const uint32_t experts = fixture->weights->dims.experts;
    for (uint32_t expert = 0; expert < mr_gpu_layers(&fixture->weights->dims) * experts; expert++) {
        const uint64_t offset = offset_of(fixture, expert / experts, expert % experts);
        const uint32_t after = experts - 1 - expert % experts;
        mr_gpu_set_expert(fixture->gpu, expert,
                          after == 0 && use_cpu ? MR_K_CPU_ONLY
                          : after == 1          ? fixture->mapped + offset + MR_K_IN_RAM
                                                : fixture->vram + offset + MR_K_IN_VRAM);
    }
}

static void pin_experts(const mr_gpu_fixture *fixture) {
    const mr_dims *dims = &fixture->weights->dims;
    for (uint32_t layer = 0; layer < mr_gpu_layers(dims); layer++) {
        const mr_moe *moe = &fixture->weights->layers[layer].moe;
        for (uint32_t index = 0; index < dims->experts; index++)
            for (int part = 0; part < MR_PARTS; part++)
                memcpy((uint8_t *)fixture->pinned + offset_of(fixture, layer, index) +
                           mr_expert_offset(moe, part),
                       moe->routed[part].data + index * moe->stride[part], moe->stride[part]);
    }
}

moraine_status mr_gpu_fixture_open(mr_gpu_fixture *fixture, const mr_gpu_limits *limits,
                                   moraine_error *error) {
    const mr_weights *weights = fixture->weights;
    const uint32_t layers = mr_gpu_layers(&weights->dims);
    const mr_gpu_config config = {
        .weights = weights,
        .device = fixture->device,
        .threads = fixture->pool,
        .limits = *limits,
        .handler = {fixture, set_pool_limit, begin_decode, compute_on_cpu, end_decode, begin_prefill,
                    prefill_layer, end_prefill},
    };
    if (weights->dims.experts)
        MR_TRY(mr_cpu_experts_new(weights, MR_CPU_REFERENCE, fixture->pool,
                                  mr_max_cpu_picks(&weights->dims, limits->max_rows), &fixture->cpu, error));
    MR_TRY(mr_gpu_new(&config, &fixture->gpu, error));

    /* One expert more, since kernels read a little past the last. */
    const uint64_t bytes = offset_of(fixture, layers - 1, weights->dims.experts + 1);
    const mr_gpu_needs needs = mr_gpu_measure(weights, limits);
    MR_TRY(mr_gpu_create_pool(fixture->gpu,
                              bytes + needs.sequence_base + needs.sequence_per_token * limits->max_context +
                                  needs.prefill_workspace + fixture->spare_vram,
                              UINT64_MAX, error));
    MR_TRY(mr_device_alloc_host(fixture->device, bytes, "the self-test", &fixture->pinned, &fixture->mapped,
                                error));
    fixture->vram = mr_gpu_pool(fixture->gpu, &(uint64_t){0});
    pin_experts(fixture);
    mr_stream_upload(mr_gpu_stream(fixture->gpu), fixture->vram, fixture->pinned, bytes);
    return MORAINE_OK;
}

void mr_gpu_fixture_close(mr_gpu_fixture *fixture) {
    if (fixture->gpu)
        mr_gpu_backend(fixture->gpu)->ops->free(mr_gpu_backend(fixture->gpu));
    mr_device_free_host(fixture->device, fixture->pinned);
    mr_cpu_experts_free(fixture->cpu);
}
