/* The MoE of a prefill pass, as a grouped GEMM. The picks are sorted by expert, and a pick's slot is its
 * place in that order. A tile is a run of one expert's slots.
 *
 * The host waits for each layer's counts of picks, because they decide which experts must cross PCIe. The GPU
 * computes the shared expert meanwhile. */
#include "backend/gpu/ops.h"

#include <string.h>

/* A tile names its expert by a 32-bit offset from the launch's base, in units of 256 bytes. */
#define TILE_REACH (256ULL << 32)

static size_t tile_shared(const mr_k_expert_gemm *a) {
    return sizeof(uint16_t) * (MR_K_EXPERT_TILE_ROWS + 2 * a->tile_slots) * MR_K_EXPERT_TILE_STRIDE +
           (size_t)MR_K_EXPERT_TILE_ROWS * a->raw_stride;
}

/* The bytes of shared memory for a row's quantised chunk. It may start anywhere in 16 bytes, and the kernel
 * reads one word past it. An odd multiple of 16 avoids bank conflicts. */
static uint32_t raw_stride(mr_type type) {
    return mr_is_quantised(type) ? (uint32_t)mr_round_up(mr_type_bytes(type, MR_K_CHUNK) + 18, 16) | 16 : 0;
}

static void launch_tiles(mr_gpu *gpu, const mr_k_expert_gemm *a, uint32_t tiles) {
    const mr_expert_kernels *kernels = &gpu->kernels.experts[gpu->pass.moe_layer];
    const bool thin = a->tile_slots <= MR_K_THIN_TILE_SLOTS;
    if (!tiles)
        return;
    mr_launch(&gpu->kernels, kernels->tile_in[thin], thin ? "thin experts gate, up" : "experts gate, up",
              (mr_grid){a->hidden_stride / (MR_K_EXPERT_TILE_ROWS / 2), tiles, 1}, tile_shared(a), a,
              sizeof *a);
    mr_launch(&gpu->kernels, kernels->tile_out[thin], thin ? "thin experts down" : "experts down",
              (mr_grid){mr_blocks(a->stride, MR_K_EXPERT_TILE_ROWS), tiles, 1}, tile_shared(a), a, sizeof *a);
}

/* Cuts each expert's slots into tiles of `tile_size`, and runs those with more than `above` slots and at most
 * `a->tile_slots`. */
static void run_tiles(mr_gpu *gpu, mr_k_expert_gemm *a, const mr_gpu_expert *experts, uint32_t count,
                      uint32_t tile_size, uint32_t above) {
    uint32_t tiles = 0;
    for (const mr_gpu_expert *expert = experts; expert < experts + count; expert++) {
        if (expert->address - a->base >= TILE_REACH) {
            launch_tiles(gpu, a, tiles);
            tiles = 0;
            a->base = expert->address - MR_MIN(expert->address, TILE_REACH / 2);
        }
        for (uint32_t done = 0; done < expert->slots; done += tile_size) {
            uint32_t slots = MR_MIN(tile_size, expert->slots - done);
            if (slots <= above || slots > a->tile_slots)
                continue;
            if (a->scales) {
                uint32_t *pair = &a->scaled.indices[tiles / 2];
                *pair = tiles % 2 ? *pair | expert->index << 16 : expert->index;
            }
            a->tiles[tiles++] = (mr_k_expert_tile){(uint32_t)((expert->address - a->base) / 256),
                                                   (expert->first_slot + done) << 8 | slots};
            if (tiles == (a->scales ? MR_K_SCALED_TILES : MR_K_EXPERT_TILES)) {
                launch_tiles(gpu, a, tiles);
                tiles = 0;
            }
        }
    }
    launch_tiles(gpu, a, tiles);
}

void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count) {
    const mr_moe *moe = &gpu->backend.weights->layers[gpu->pass.moe_layer].moe;
    mr_k_expert_gemm a = {
        .base = gpu->pool.base,
        .in = gpu->pass.prefill.input,
        .slot_rows = gpu->pass.prefill.slot_rows,
        .hidden = gpu->pass.prefill.hidden,
        .results = gpu->pass.prefill.results,
        .stride = gpu->stride,
        .hidden_stride = mr_padded(gpu->dims->expert_width),
        .tile_slots = MR_K_EXPERT_TILE_SLOTS,
        .scales = gpu->dense.layers[gpu->pass.moe_layer].expert_scales,
    };
    for (int part = 0; part < MR_PARTS; part++) {
        a.parts[part] = mr_matrix_at(&moe->routed[part], mr_expert_offset(moe, part));
        a.raw_stride = MR_MAX(a.raw_stride, raw_stride(moe->routed[part].type));
    }
    while (a.tile_slots > 16 && tile_shared(&a) > mr_launch_shared_limit(&gpu->kernels))
        a.tile_slots /= 2;

    /* Thin tiles gain by occupancy, so they get their own launches only if there are enough to fill the
     * GPU. */
    const uint32_t tile_size = a.tile_slots;
    uint64_t thin = 0;
    for (uint32_t i = 0; i < count; i++)
        thin += (experts[i].slots - 1) % tile_size < MR_K_THIN_TILE_SLOTS;
    if (thin * a.hidden_stride / (MR_K_EXPERT_TILE_ROWS / 2) < 2ULL * gpu->info->multiprocessors) {
        run_tiles(gpu, &a, experts, count, tile_size, 0);
        return;
    }
    run_tiles(gpu, &a, experts, count, tile_size, MR_K_THIN_TILE_SLOTS);
    a.tile_slots = MR_MIN(tile_size, MR_K_THIN_TILE_SLOTS);
    run_tiles(gpu, &a, experts, count, tile_size, 0);
}

void mr_prefill_swiglu(mr_gpu *gpu, const mr_projection *in, uint32_t gate, mr_address hidden) {
    mr_k_swiglu_prefill a = {
        .gate = gpu->pass.buffers->projected + sizeof(float) * in->columns[gate],
        .up = gpu->pass.buffers->projected + sizeof(float) * in->columns[gate + 1],
        .hidden = hidden,
        .rows = gpu->pass.batch->rows,
        .in_stride = in->columns[in->count],
        .stride = mr_padded(gpu->dims->shared_width),
    };
    MR_LAUNCH(&gpu->kernels, swiglu_prefill, "SwiGLU",
              mr_blocks((uint64_t)a.rows * a.stride / 8, MR_K_BLOCK_THREADS), 1, 0, a);
}

static mr_k_sort sort_arguments(const mr_gpu *gpu) {
    const mr_prefill_layout *buffers = &gpu->pass.prefill;
    const mr_projection *router = &gpu->dense.layers[gpu->pass.moe_layer].moe;
    return (mr_k_sort){
        .logits = buffers->common.projected,
        .chosen = buffers->chosen,
        .weights = buffers->weights,
        .slots = buffers->slots,
        .slot_rows = buffers->slot_rows,
        .counts = buffers->counts,
        .first_slots = buffers->first_slots,
        .logit_stride = router->columns[router->count],
        .rows = gpu->pass.batch->rows,
        .experts = gpu->dims->experts,
        .used = gpu->dims->experts_used,
    };
}

void mr_gpu_place_picks(mr_gpu *gpu, const uint32_t *first_slots, uint32_t cpu_picks) {
    mr_k_sort sort = sort_arguments(gpu);
    size_t bytes = sort.experts * sizeof *first_slots;
    memcpy(mr_host(gpu, gpu->host_layout.first_slots), first_slots, bytes);
    mr_gpu_fetch(gpu, sort.first_slots, gpu->host_layout.first_slots, bytes);
    MR_LAUNCH(&gpu->kernels, moe_sort, "top-k, sort",
              mr_blocks((uint64_t)sort.rows * sort.used, MR_K_BLOCK_THREADS), 1, 0, sort);
    gpu->pass.cpu_picks = cpu_picks;
    if (!cpu_picks)
        return;
    mr_k_row_transfer rows = {gpu->pass.prefill.input, gpu->host_address + gpu->host_layout.cpu_in,
                              sort.slot_rows, gpu->stride};
    MR_LAUNCH(&gpu->kernels, send_rows, "device to host", cpu_picks, 1, 0, rows);
    mr_event_record(gpu->pass.routed, gpu->stream);
}

mr_cpu_rows mr_gpu_wait_cpu_inputs(mr_gpu *gpu) {
    mr_event_sync(gpu->pass.routed);
    return (mr_cpu_rows){mr_host(gpu, gpu->host_layout.cpu_in), mr_host(gpu, gpu->host_layout.cpu_out),
                         gpu->stride};
}

void mr_gpu_upload_cpu_outputs(mr_gpu *gpu) {
    mr_launch_mark(&gpu->kernels, "waiting for the CPU");
    mr_k_row_transfer rows = {gpu->pass.prefill.results, gpu->host_address + gpu->host_layout.cpu_out, 0,
                              gpu->stride};
    MR_LAUNCH(&gpu->kernels, receive_rows, "host to device", gpu->pass.cpu_picks, 1, 0, rows);
}

mr_k_hc_post mr_prefill_moe(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_k_sort sort = sort_arguments(gpu);
    uint32_t *counts = mr_host(gpu, gpu->host_layout.counts);
    mr_stream_zero(gpu->stream, sort.counts, sort.experts * sizeof *counts);
    mr_prefill_linear(gpu, "router, shared gate, up", &dense->moe, gpu->pass.prefill.input, sort.logits, 1);
    MR_LAUNCH(&gpu->kernels, moe_top_k, "top-k, sort", mr_blocks(sort.rows, MR_K_BLOCK_THREADS / 32), 1,
              sizeof(uint32_t[MR_K_BLOCK_THREADS / 32][MR_K_TOP_K_WORDS]), sort);
    mr_k_copy copy = {.to = gpu->host_address + gpu->host_layout.counts,
                      .from = sort.counts,
                      .count = mr_blocks(sort.experts, 4)};
    MR_LAUNCH(&gpu->kernels, copy_buffer, "device to host", 1, 1, 0, copy);
    mr_event_record(gpu->pass.routed, gpu->stream);
    mr_prefill_swiglu(gpu, &dense->moe, MR_MOE_SHARED_GATE, gpu->pass.prefill.shared_hidden);
    mr_prefill_linear(gpu, "shared down", &dense->shared_down, gpu->pass.prefill.shared_hidden,
                      gpu->pass.prefill.shared_results, 1);

    mr_event_sync(gpu->pass.routed);
    if (mr_device_check(gpu->device, &gpu->pass.failure) == MORAINE_OK)
        gpu->handler.prefill_layer(gpu->handler.context, layer, counts, &gpu->pass.failure);
    return (mr_k_hc_post){
        .y = gpu->pass.prefill.shared_results,
        .slices = 1,
        .results = gpu->pass.prefill.results,
        .slots = sort.slots,
        .weights = sort.weights,
        .shared_logits = sort.logits + sizeof(float) * dense->moe.columns[MR_MOE_SHARED_ROUTER],
        .logit_stride = sort.logit_stride,
        .used = sort.used,
    };
}
