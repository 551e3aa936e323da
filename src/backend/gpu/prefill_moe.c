/* The MoE of a prefill pass, as a grouped GEMM. The picks are sorted by expert, and a pick's slot is its
 * place in that order. A tile is a run of one expert's slots.
 *
 * The host waits for each layer's counts of picks, because they decide which experts must cross PCIe. The GPU
 * computes the shared expert meanwhile. */
#include "backend/gpu/ops.h"

#include <string.h>

/* A tile names its expert by a 32-bit offset from the launch's base, in units of 256 bytes. */
#define TILE_REACH (256ULL << 32)

/* The two launches for a set of tiles. */
typedef struct grouped_gemm {
    mr_k_expert_gemm gate_up; /* with the tiles */
    mr_k_mmq_weights down;
    mr_k_mmq_rows results;
} grouped_gemm;

/* The form in which the activations reach `count` matrices. */
static uint32_t input_form(const mr_gpu *gpu, const mr_matrix *matrices, int count) {
    uint32_t form = MR_K_INT8_FOR_Q2_0;
    for (int i = 0; i < count; i++)
        form = MR_MIN(form, !MR_K_TAKES_INT8(matrices[i].type) ? MR_K_X16
                            : matrices[i].type == MR_Q2_0      ? MR_K_INT8_FOR_Q2_0
                                                               : MR_K_INT8);
    return form == MR_K_INT8 && mr_mmq_dequantizes(gpu) ? MR_K_X16 : form;
}

static void launch_part(mr_gpu *gpu, const mr_k_expert_gemm *a, uint32_t blocks, uint32_t tiles) {
    static const mr_kernel_id kernels[2][2] = {{MR_KERNEL_expert_gemm, MR_KERNEL_expert_gemm_thin},
                                               {MR_KERNEL_q2_0_expert_gemm, MR_KERNEL_q2_0_expert_gemm_thin}};
    static const char *const labels[2][2] = {{"experts gate, up", "thin experts gate, up"},
                                             {"experts down", "thin experts down"}};
    const bool thin = a->block_tokens <= MR_K_MMQ_THIN_TOKENS, q2_0 = a->in.form == MR_K_INT8_FOR_Q2_0;
    const size_t shared =
        mr_mmq_shared(gpu, (mr_mmq_operands){a->parts, 2, a->in.form, false}, a->block_tokens);
    MR_LAUNCH_ID(&gpu->kernels, kernels[q2_0][thin], labels[!a->slot_rows][thin], blocks, tiles,
                 MR_MAX(shared, sizeof(float[32][MR_K_MMQ_HIDDEN_PITCH])), *a);
}

static void launch_tiles(mr_gpu *gpu, const grouped_gemm *gemm, uint32_t tiles) {
    if (!tiles)
        return;
    mr_k_expert_gemm a = gemm->gate_up;
    launch_part(gpu, &a, mr_blocks(gpu->dims->expert_width, MR_K_MMQ_ROWS / 2), tiles);
    a.slot_rows = 0;
    a.parts[0] = a.parts[1] = gemm->down;
    a.in = a.out;
    a.out = gemm->results;
    launch_part(gpu, &a, mr_blocks(gpu->stride, MR_K_MMQ_ROWS), tiles);
}

/* Cuts each expert's slots into tiles of `tile_size`, and runs those with more than `above` slots and at most
 * `block_tokens`. */
static void run_tiles(mr_gpu *gpu, grouped_gemm *gemm, const mr_gpu_expert *experts, uint32_t count,
                      uint32_t tile_size, uint32_t above) {
    mr_k_expert_gemm *a = &gemm->gate_up;
    uint32_t tiles = 0;
    for (const mr_gpu_expert *expert = experts; expert < experts + count; expert++) {
        if (expert->address - a->base >= TILE_REACH) {
            launch_tiles(gpu, gemm, tiles);
            tiles = 0;
            a->base = expert->address - MR_MIN(expert->address, TILE_REACH / 2);
        }
        for (uint32_t done = 0; done < expert->slots; done += tile_size) {
            uint32_t slots = MR_MIN(tile_size, expert->slots - done);
            if (slots <= above || slots > a->block_tokens)
                continue;
            if (a->scales) {
                uint32_t *pair = &a->scaled.indices[tiles / 2];
                *pair = tiles % 2 ? *pair | expert->index << 16 : expert->index;
            }
            a->tiles[tiles++] = (mr_k_expert_tile){(uint32_t)((expert->address - a->base) / 256),
                                                   (expert->first_slot + done) << 8 | slots};
            if (tiles == (a->scales ? MR_K_SCALED_TILES : MR_K_EXPERT_TILES)) {
                launch_tiles(gpu, gemm, tiles);
                tiles = 0;
            }
        }
    }
    launch_tiles(gpu, gemm, tiles);
}

/* The most slots of a tile, or of a thin one, that suit both launches. */
static uint32_t max_slots(const mr_gpu *gpu, const mr_k_mmq_weights *parts, uint32_t form, uint32_t down_form,
                          bool thin) {
    return MR_MIN(mr_mmq_max_tokens(gpu, (mr_mmq_operands){&parts[MR_GATE], 2, form, false}, thin),
                  mr_mmq_max_tokens(gpu, (mr_mmq_operands){&parts[MR_DOWN], 1, down_form, false}, thin));
}

void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count) {
    const mr_moe *moe = &gpu->backend.weights->layers[gpu->pass.moe_layer].moe;
    const mr_prefill_layout *buffers = &gpu->pass.prefill;
    const uint32_t rows = gpu->pass.batch->rows, picks = rows * gpu->dims->experts_used;
    const uint32_t form = input_form(gpu, &moe->routed[MR_GATE], 2);
    mr_k_mmq_weights parts[MR_PARTS];
    for (int part = 0; part < MR_PARTS; part++)
        parts[part] = mr_mmq_weights(mr_matrix_at(&moe->routed[part], mr_expert_offset(moe, part)));
    parts[MR_GATE].pitch = parts[MR_UP].pitch = MR_MAX(parts[MR_GATE].pitch, parts[MR_UP].pitch);
    const uint32_t down_form = input_form(gpu, &moe->routed[MR_DOWN], 1);
    const uint32_t tile_size = max_slots(gpu, parts, form, down_form, false);
    const uint32_t thin_size = max_slots(gpu, parts, form, down_form, true);
    grouped_gemm gemm = {
        .gate_up =
            {
                .base = gpu->pool.base,
                .slot_rows = buffers->slot_rows,
                .scales = gpu->dense.layers[gpu->pass.moe_layer].expert_scales,
                .parts = {parts[MR_GATE], parts[MR_UP]},
                .in = mr_mmq_rows(form == MR_K_X16 ? buffers->input : buffers->quantized, form, rows,
                                  gpu->stride),
                .out = mr_mmq_rows(buffers->hidden, down_form, picks, mr_padded(gpu->dims->expert_width)),
                .block_tokens = tile_size,
            },
        .down = parts[MR_DOWN],
        .results = mr_mmq_rows(buffers->results, MR_K_X16, picks, gpu->stride),
    };

    /* Thin tiles gain by occupancy, so they get their own launches only if there are enough to fill the
     * GPU. */
    uint64_t thin = 0;
    for (uint32_t i = 0; i < count; i++)
        thin += (experts[i].slots - 1) % tile_size < thin_size;
    if (thin * gpu->dims->expert_width / (MR_K_MMQ_ROWS / 2) < 2ULL * gpu->info->multiprocessors) {
        run_tiles(gpu, &gemm, experts, count, tile_size, 0);
        return;
    }
    run_tiles(gpu, &gemm, experts, count, tile_size, thin_size);
    gemm.gate_up.block_tokens = thin_size;
    run_tiles(gpu, &gemm, experts, count, tile_size, 0);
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
    mr_mmq_input(gpu, gpu->pass.prefill.input,
                 input_form(gpu, gpu->backend.weights->layers[layer].moe.routed, 2), sort.rows, gpu->stride);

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
