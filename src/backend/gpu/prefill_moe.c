/* The MoE of a prompt. The host learns each layer's routing, because only then can it tell which experts
 * must cross PCIe; the shared expert is finished meanwhile. */
#include "backend/gpu/pass.h"

#include <string.h>

#define PATCH_REACH (256ULL << 32) /* from a launch's base; experts lie in several allocations */

static size_t patch_shared(const mr_k_expert_gemm *a) {
    return sizeof(uint16_t) * (MR_K_EXPERT_TILE_ROWS + 2 * a->tile_slots) * MR_K_EXPERT_TILE_STRIDE +
           (size_t)MR_K_EXPERT_TILE_ROWS * a->raw_stride;
}

/* A row's chunk may start anywhere in 16 bytes and is read a word too far; an odd multiple of 16 spreads the
 * rows over the banks. */
static uint32_t raw_stride(mr_type type) {
    return mr_is_quantised(type) ? (uint32_t)mr_round_up(mr_type_bytes(type, MR_K_CHUNK) + 18, 16) | 16 : 0;
}

static void launch_patches(mr_gpu *gpu, const mr_k_expert_gemm *a, uint32_t patches) {
    const mr_expert_kernels *kernels = &gpu->expert_kernels[gpu->moe_layer];
    const bool thin = a->tile_slots <= MR_K_THIN_TILE_SLOTS;
    if (!patches)
        return;
    mr_gpu_launch(gpu, kernels->tile_in[thin], thin ? "thin experts in" : "experts in",
                  (mr_grid){a->hidden_stride / (MR_K_EXPERT_TILE_ROWS / 2), patches, 1}, patch_shared(a), a,
                  sizeof *a);
    mr_gpu_launch(gpu, kernels->tile_out[thin], thin ? "thin experts out" : "experts out",
                  (mr_grid){mr_blocks(a->stride, MR_K_EXPERT_TILE_ROWS), patches, 1}, patch_shared(a), a,
                  sizeof *a);
}

/* Cuts each expert's slots into patches of `cut`, and runs those of more than `least` that `a` has room for.
 */
static void run_patches(mr_gpu *gpu, mr_k_expert_gemm *a, const mr_gpu_expert *experts, uint32_t count,
                        uint32_t cut, uint32_t least) {
    uint32_t patches = 0;
    for (const mr_gpu_expert *expert = experts; expert < experts + count; expert++) {
        if (expert->address - a->base >= PATCH_REACH) {
            launch_patches(gpu, a, patches);
            patches = 0;
            a->base = expert->address - MR_MIN(expert->address, PATCH_REACH / 2);
        }
        for (uint32_t done = 0; done < expert->slots; done += cut) {
            uint32_t slots = MR_MIN(cut, expert->slots - done);
            if (slots <= least || slots > a->tile_slots)
                continue;
            a->tiles[patches++] = (mr_k_expert_tile){(uint32_t)((expert->address - a->base) / 256),
                                                     (expert->first_slot + done) << 8 | slots};
            if (patches == MR_K_EXPERT_TILES) {
                launch_patches(gpu, a, patches);
                patches = 0;
            }
        }
    }
    launch_patches(gpu, a, patches);
}

void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count) {
    const mr_moe *moe = &gpu->backend.weights->layers[gpu->moe_layer].moe;
    mr_k_expert_gemm a = {
        .base = gpu->pool,
        .in = gpu->prefill.input,
        .slot_rows = gpu->prefill.slot_rows,
        .hidden = gpu->prefill.hidden,
        .results = gpu->prefill.results,
        .stride = gpu->stride,
        .hidden_stride = mr_padded(gpu->dims->expert_width),
        .tile_slots = MR_K_EXPERT_TILE_SLOTS,
    };
    for (int part = 0; part < MR_PARTS; part++) {
        a.parts[part] = mr_matrix_at(&moe->routed[part], mr_expert_offset(moe, part));
        a.raw_stride = MR_MAX(a.raw_stride, raw_stride(moe->routed[part].type));
    }
    while (a.tile_slots > 16 && patch_shared(&a) > mr_gpu_shared_limit(gpu))
        a.tile_slots /= 2;

    /* Thin patches get launches of their own only where they fill the card, which is what they gain by. */
    const uint32_t cut = a.tile_slots;
    uint64_t thin = 0;
    for (uint32_t i = 0; i < count; i++)
        thin += (experts[i].slots - 1) % cut < MR_K_THIN_TILE_SLOTS;
    if (thin * a.hidden_stride / (MR_K_EXPERT_TILE_ROWS / 2) < 2ULL * gpu->info->multiprocessors) {
        run_patches(gpu, &a, experts, count, cut, 0);
        return;
    }
    run_patches(gpu, &a, experts, count, cut, MR_K_THIN_TILE_SLOTS);
    a.tile_slots = MR_MIN(cut, MR_K_THIN_TILE_SLOTS);
    run_patches(gpu, &a, experts, count, cut, 0);
}

void mr_prefill_swiglu(mr_gpu *gpu, const mr_projection *in, uint32_t gate, mr_address hidden) {
    mr_k_swiglu_prefill a = {
        .gate = gpu->buffers->projected + sizeof(float) * in->columns[gate],
        .up = gpu->buffers->projected + sizeof(float) * in->columns[gate + 1],
        .hidden = hidden,
        .rows = gpu->batch->rows,
        .in_stride = in->columns[in->count],
        .stride = mr_padded(gpu->dims->shared_width),
    };
    MR_LAUNCH(gpu, swiglu_prefill, "shared activation",
              mr_blocks((uint64_t)a.rows * a.stride / 8, MR_K_BLOCK_THREADS), 1, 0, a);
}

static mr_k_sort sort_arguments(const mr_gpu *gpu) {
    const mr_prefill_layout *buffers = &gpu->prefill;
    const mr_projection *router = &gpu->dense.layers[gpu->moe_layer].moe;
    return (mr_k_sort){
        .logits = buffers->common.projected,
        .chosen = buffers->chosen,
        .weights = buffers->weights,
        .slots = buffers->slots,
        .slot_rows = buffers->slot_rows,
        .counts = buffers->counts,
        .first_slots = buffers->first_slots,
        .logit_stride = router->columns[router->count],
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
    MR_LAUNCH(gpu, moe_sort, "routing", mr_blocks((uint64_t)sort.rows * sort.used, MR_K_BLOCK_THREADS), 1, 0,
              sort);
    gpu->cpu_picks = cpu_picks;
    if (!cpu_picks)
        return;
    mr_k_row_transfer rows = {gpu->prefill.input, gpu->host_address + gpu->host_layout.cpu_in, sort.slot_rows,
                              gpu->stride};
    MR_LAUNCH(gpu, send_rows, "to the host", cpu_picks, 1, 0, rows);
    mr_event_record(gpu->reached, gpu->stream);
}

mr_cpu_rows mr_gpu_wait_cpu_inputs(mr_gpu *gpu) {
    mr_event_sync(gpu->reached);
    return (mr_cpu_rows){mr_host(gpu, gpu->host_layout.cpu_in), mr_host(gpu, gpu->host_layout.cpu_out),
                         gpu->stride};
}

void mr_gpu_upload_cpu_outputs(mr_gpu *gpu) {
    mr_gpu_mark(gpu, "waiting for the CPU");
    mr_k_row_transfer rows = {gpu->prefill.results, gpu->host_address + gpu->host_layout.cpu_out, 0,
                              gpu->stride};
    MR_LAUNCH(gpu, receive_rows, "from the host", gpu->cpu_picks, 1, 0, rows);
}

mr_k_hc_post mr_prefill_moe(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_k_sort sort = sort_arguments(gpu);
    uint32_t *counts = mr_host(gpu, gpu->host_layout.counts);
    mr_stream_zero(gpu->stream, sort.counts, sort.experts * sizeof *counts);
    mr_prefill_linear(gpu, "router, shared in", &dense->moe, gpu->prefill.input, sort.logits, 1);
    MR_LAUNCH(gpu, moe_top_k, "routing", mr_blocks(sort.rows, MR_K_BLOCK_THREADS / 32), 1,
              sizeof(uint32_t[MR_K_BLOCK_THREADS / 32][MR_K_TOP_K_WORDS]), sort);
    mr_k_copy copy = {.to = gpu->host_address + gpu->host_layout.counts,
                      .from = sort.counts,
                      .count = mr_blocks(sort.experts, 4)};
    MR_LAUNCH(gpu, copy_buffer, "to the host", 1, 1, 0, copy);
    mr_event_record(gpu->reached, gpu->stream);
    mr_prefill_swiglu(gpu, &dense->moe, MR_MOE_SHARED_GATE, gpu->prefill.shared_hidden);
    mr_prefill_linear(gpu, "shared out", &dense->shared_down, gpu->prefill.shared_hidden,
                      gpu->prefill.shared_results, 1);

    mr_event_sync(gpu->reached);
    if (mr_device_check(gpu->device, &gpu->failure) == MORAINE_OK)
        gpu->handler.prefill_layer(gpu->handler.context, layer, counts, &gpu->failure);
    return (mr_k_hc_post){
        .y = gpu->prefill.shared_results,
        .slices = 1,
        .results = gpu->prefill.results,
        .slots = sort.slots,
        .weights = sort.weights,
        .shared_logits = sort.logits + sizeof(float) * dense->moe.columns[MR_MOE_SHARED_ROUTER],
        .logit_stride = sort.logit_stride,
        .used = sort.used,
    };
}
