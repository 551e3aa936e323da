/* The MoE of a prompt. The host learns each layer's routing, because only then can it tell which experts
 * must cross PCIe; the shared expert runs meanwhile. */
#include "backend/gpu/pass.h"

#include <string.h>

static size_t tile_shared(const mr_k_expert_gemm *a) {
    return sizeof(uint16_t) * (MR_K_TILE_ROWS + 2 * a->tile_slots) * MR_K_TILE_STRIDE +
           (size_t)MR_K_TILE_ROWS * a->raw_stride;
}

/* Completes `a` for its parts. A row's chunk may start anywhere in 16 bytes and is read a word too far; an
 * odd multiple of 16 spreads the rows over the banks. */
static void size_tiles(const mr_gpu *gpu, mr_k_expert_gemm *a) {
    for (int part = 0; part < MR_PARTS; part++) {
        mr_type type = a->parts[part].type;
        uint32_t bytes = (uint32_t)mr_round_up(mr_type_bytes(type, MR_K_TILE_CHUNK) + 18, 16) | 16;
        if (mr_type_describe(type)->block_values > 1)
            a->raw_stride = MR_MAX(a->raw_stride, bytes);
    }
    a->in = gpu->prompt.input;
    a->stride = gpu->stride;
    a->hidden_stride = mr_padded(a->parts[MR_DOWN].cols);
    a->tile_slots = MR_K_TILE_SLOTS;
    while (a->tile_slots > 16 && tile_shared(a) > gpu->info->shared_bytes)
        a->tile_slots /= 2;
}

static void run_tiles(mr_gpu *gpu, const mr_k_expert_gemm *a, uint32_t tiles) {
    if (!tiles)
        return;
    MR_LAUNCH(gpu, expert_gemm_in, a->slot_rows ? "experts in" : "shared expert",
              a->hidden_stride / (MR_K_TILE_ROWS / 2), tiles, tile_shared(a), *a);
    MR_LAUNCH(gpu, expert_gemm_out, a->slot_rows ? "experts out" : "shared expert",
              mr_blocks(a->stride, MR_K_TILE_ROWS), tiles, tile_shared(a), *a);
}

static void run_experts(mr_gpu *gpu, mr_k_expert_gemm *a, const mr_gpu_expert *experts, uint32_t count) {
    size_tiles(gpu, a);
    uint32_t tiles = 0;
    for (const mr_gpu_expert *expert = experts; expert < experts + count; expert++) {
        for (uint32_t done = 0; done < expert->slots; done += a->tile_slots) {
            a->tiles[tiles++] = (mr_k_tile){
                .expert = (uint32_t)((expert->address - a->base) / 256),
                .slots = (expert->first_slot + done) << 8 | MR_MIN(a->tile_slots, expert->slots - done),
            };
            if (tiles == MR_K_TILES) {
                run_tiles(gpu, a, tiles);
                tiles = 0;
            }
        }
    }
    run_tiles(gpu, a, tiles);
}

void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count) {
    const mr_prompt_layout *buffers = &gpu->prompt;
    mr_k_expert_gemm a = {
        .base = gpu->pool, .slot_rows = buffers->slot_rows, .hidden = buffers->hidden, .results = buffers->results};
    for (int part = 0; part < MR_PARTS; part++)
        a.parts[part] = mr_gpu_expert_part(&gpu->backend.weights->layers[gpu->moe_layer].moe, part);
    run_experts(gpu, &a, experts, count);
}

static void run_shared_expert(mr_gpu *gpu, const mr_dense_layer *dense) {
    uint32_t rows = gpu->batch->rows;
    mr_k_expert_gemm a = {
        .base = dense->moe.matrices[MR_MOE_SHARED_GATE].data,
        .parts = {dense->moe.matrices[MR_MOE_SHARED_GATE], dense->moe.matrices[MR_MOE_SHARED_UP],
                  dense->shared_down.matrices[0]},
        .hidden = gpu->prompt.shared_hidden,
        .results = gpu->prompt.results + sizeof(uint16_t) * rows * gpu->dims->experts_used * gpu->stride,
    };
    for (int part = 0; part < MR_PARTS; part++)
        a.parts[part].data -= a.base;
    run_experts(gpu, &a, &(mr_gpu_expert){a.base, 0, rows}, 1);
}

static mr_k_sort sort_arguments(const mr_gpu *gpu) {
    const mr_prompt_layout *buffers = &gpu->prompt;
    return (mr_k_sort){
        .logits = buffers->common.projected,
        .chosen = buffers->chosen,
        .weights = buffers->weights,
        .slots = buffers->slots,
        .slot_rows = buffers->slot_rows,
        .counts = buffers->counts,
        .first_slots = buffers->first_slots,
        .logit_stride = gpu->dense.layers[gpu->moe_layer].moe.columns[MR_MOE_SHARED_GATE],
        .rows = gpu->batch->rows,
        .experts = gpu->dims->experts,
        .used = gpu->dims->experts_used,
    };
}

void mr_gpu_place_picks(mr_gpu *gpu, const uint32_t *first_slots, uint32_t cpu_picks) {
    mr_k_sort sort = sort_arguments(gpu);
    size_t bytes = sort.experts * sizeof *first_slots;
    memcpy(mr_host(gpu, gpu->host_layout.first_slots), first_slots, bytes);
    mr_gpu_fetch(gpu, sort.first_slots, gpu->host_layout.first_slots, bytes);
    MR_LAUNCH(gpu, place_picks, "routing", mr_blocks((uint64_t)sort.rows * sort.used, MR_K_FLAT_THREADS), 1, 0, sort);
    gpu->cpu_picks = cpu_picks;
    if (!cpu_picks)
        return;
    mr_k_handover rows = {gpu->prompt.input, gpu->host_address + gpu->host_layout.cpu_in, sort.slot_rows, gpu->stride};
    MR_LAUNCH(gpu, send_rows, "to the host", cpu_picks, 1, 0, rows);
    mr_event_record(gpu->reached, gpu->stream);
}

mr_cpu_rows mr_gpu_take_rows(mr_gpu *gpu) {
    mr_event_sync(gpu->reached);
    return (mr_cpu_rows){mr_host(gpu, gpu->host_layout.cpu_in), mr_host(gpu, gpu->host_layout.cpu_out), gpu->stride};
}

void mr_gpu_return_rows(mr_gpu *gpu) {
    mr_gpu_mark(gpu, "waiting for the CPU");
    mr_k_handover rows = {gpu->prompt.results, gpu->host_address + gpu->host_layout.cpu_out, 0, gpu->stride};
    MR_LAUNCH(gpu, receive_rows, "from the host", gpu->cpu_picks, 1, 0, rows);
}

mr_k_write mr_prompt_experts(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_k_sort sort = sort_arguments(gpu);
    uint32_t *counts = mr_host(gpu, gpu->host_layout.counts);
    mr_stream_zero(gpu->stream, sort.counts, sort.experts * sizeof *counts);
    mr_prompt_project(gpu, "router", &dense->moe, MR_MOE_SHARED_GATE, gpu->prompt.input, sort.logits);
    MR_LAUNCH(gpu, pick_experts, "routing", mr_blocks(sort.rows, MR_K_FLAT_THREADS / 32), 1, 0, sort);
    mr_k_copy copy = {
        .to = gpu->host_address + gpu->host_layout.counts, .from = sort.counts, .pieces = mr_blocks(sort.experts, 4)};
    MR_LAUNCH(gpu, copy_pieces, "to the host", 1, 1, 0, copy);
    mr_event_record(gpu->reached, gpu->stream);
    run_shared_expert(gpu, dense);

    mr_event_sync(gpu->reached);
    if (mr_device_check(gpu->device, &gpu->failure) == MORAINE_OK)
        gpu->handler.run_layer(gpu->handler.context, layer, counts, &gpu->failure);
    return (mr_k_write){
        .results = gpu->prompt.results,
        .slots = sort.slots,
        .weights = sort.weights,
        .shared_logits = sort.logits + sizeof(float) * dense->moe.columns[MR_MOE_SHARED_ROUTER],
        .logit_stride = sort.logit_stride,
        .used = sort.used,
    };
}
