/* Hyper-connections on the GPU, and control vectors: the operations that read and write the residual streams
 * R, f32 [rows][4][stride].
 *
 *   hc_pre:   n = rmsnorm(R[c]) * norm, for each stream c    [4][hidden_size]
 *             g = sigmoid(up . silu(down . n / 4))           [4][hidden_size], through [hc_rank]
 *             u = mean over c of g[c] * n[c]                 [hidden_size]
 *             w = 2 sigmoid(inject . n / 4)                  [4]
 *   hc_post:  R[c] += w[c] * y
 *
 * Without hyper-connections there is one stream, u = rmsnorm(R) * norm, and w = 1.
 *
 * Decode fuses hc_post into the matvec that makes y. Prefill fuses the next hc_pre's RMSNorm into hc_post, so
 * between operations `normed` holds each stream divided by its RMS. */
#include "backend/gpu/ops.h"

/* hc_pre without hyper-connections. `norm` names the input and the outputs. */
static void rms_norm(mr_gpu *gpu, const mr_dense_hc *hc, uint32_t rows, mr_k_norm norm) {
    norm.norm = hc->norm;
    norm.hidden_size = gpu->dims->hidden_size;
    norm.epsilon = gpu->dims->epsilon;
    MR_LAUNCH(&gpu->kernels, rms_norm, "RMSNorm", rows, 1, MR_K_ROW_SHARED, norm);
}

/* ---- Decode ---- */

void mr_decode_hc_pre(mr_gpu *gpu, const mr_dense_hc *hc, mr_address streams, uint32_t rows) {
    const mr_decode_layout *buffers = &gpu->decode;
    if (!mr_has_hc(gpu->dims)) {
        rms_norm(gpu, hc, rows,
                 (mr_k_norm){.streams = streams, .weights = buffers->common.inject, .out = buffers->input});
        return;
    }
    mr_k_hc_pre a = {
        .hidden_size = gpu->dims->hidden_size,
        .rank = gpu->dims->hc_rank,
        .partial_stride = gpu->sizes.hc_columns,
        .rows = rows,
        .streams = streams,
        .norm = hc->norm,
        .matrix = hc->down.matrices[MR_HC_DOWN],
        .inject = hc->down.matrices[MR_HC_INJECT],
        .stride = gpu->stride,
        .epsilon = gpu->dims->epsilon,
        .partial = buffers->common.hc_partial,
        .scales = buffers->hc_scales,
        .weights = buffers->common.inject,
        .prefetch = mr_decode_prefetch(gpu, hc->down.end),
        .out = buffers->input,
    };
    MR_LAUNCH(&gpu->kernels, hc_down, "hc down",
              mr_blocks(a.rank, MR_K_HC_DOWN_ROWS) + (a.inject.rows > 0) + 1, MR_HC_STREAMS,
              rows * sizeof(float[MR_K_HC_DOWN_ROWS][MR_K_HC_DOWN_THREADS / 32]), a);

    a.matrix = hc->up.matrices[0];
    a.prefetch = mr_decode_prefetch(gpu, hc->up.end);
    const bool singly = rows == 1 && !(gpu->info->fallbacks & MR_PORTABLE_DECODE);
    const uint32_t block_rows = singly ? 1 : MR_K_FEW_ROWS;
    MR_LAUNCH_EITHER(&gpu->kernels, singly, hc_up_one, hc_up_any, "hc up", gpu->stride / MR_K_GROUP,
                     mr_blocks(rows, block_rows),
                     block_rows * sizeof(float[MR_HC_STREAMS + 1][MR_K_HC_UP_THREADS]), a);
}

void mr_decode_hc_post(mr_gpu *gpu, const char *label, const mr_projection *out) {
    _Static_assert(MR_HC_STREAMS == 1 << 2, "copy_bits is the logarithm of the number of streams");
    mr_decode_matvec(gpu, label, out,
                     (mr_k_matvec){.in = gpu->decode.inner,
                                   .out = gpu->pass.buffers->streams,
                                   .inject = gpu->pass.buffers->inject,
                                   .out_stride = gpu->stride,
                                   .copy_bits = mr_has_hc(gpu->dims) ? 2 : 0,
                                   .rows = gpu->pass.batch->rows});
}

/* ---- Prefill ---- */

/* The depth of a split-K slice of down, whose results make `tiles` blocks, in at most `max_slices`. Time is
 * counted in steps, and a multiprocessor runs two blocks at once. */
static uint32_t down_depth(const mr_gpu *gpu, uint32_t tiles, uint32_t max_slices) {
    enum { START_COST = 2, RESULT_COST = 8 }; /* the latter of writing and summing a round's results */
    const uint32_t steps = MR_HC_STREAMS * gpu->stride / MR_K_HC_GEMM_STEP;
    const uint64_t round = 2ULL * gpu->info->multiprocessors;
    uint32_t best = steps;
    uint64_t best_time = UINT64_MAX;
    for (uint32_t slices = 1; slices <= max_slices; slices++) {
        const uint32_t depth = mr_blocks(steps, slices);
        const uint64_t blocks = (uint64_t)tiles * slices;
        const uint64_t time = mr_round_up(blocks, round) * (START_COST + depth) + blocks * RESULT_COST;
        if (time < best_time) {
            best_time = time;
            best = depth;
        }
    }
    return best * MR_K_HC_GEMM_STEP;
}

void mr_prefill_hc_pre(mr_gpu *gpu, const mr_dense_hc *hc) {
    const mr_prefill_layout *buffers = &gpu->pass.prefill;
    if (!mr_has_hc(gpu->dims)) {
        rms_norm(gpu, hc, gpu->pass.batch->rows,
                 (mr_k_norm){.streams = buffers->common.streams,
                             .weights = buffers->common.inject,
                             .x16 = buffers->input});
        return;
    }
    enum { MAX_SLICES = 20 };
    const uint32_t rows = gpu->pass.batch->rows, rank = gpu->dims->hc_rank;
    const uint32_t strips = mr_blocks(rows, MR_K_HC_GEMM_ROWS);
    const uint32_t across = mr_blocks(mr_padded(rank) + MR_K_HC_DOWN_ROWS, MR_K_HC_DOWN_COLUMNS);
    const uint32_t columns = across * MR_K_HC_DOWN_COLUMNS;
    const mr_k_hc_gemm down = {
        .in = buffers->normed,
        .matrix = hc->down.matrices[MR_HC_DOWN],
        .norm = hc->norm,
        .rows = rows,
        .depth = down_depth(gpu, strips * across, MR_MIN(MAX_SLICES, buffers->slice_columns / columns)),
        .inject = hc->down.matrices[MR_HC_INJECT].data,
        .partial = buffers->common.hc_partial,
    };
    const size_t shared = mr_is_amd(gpu) ? MR_K_HC_GEMM_HIP_SHARED : MR_K_HC_GEMM_SHARED;
    const uint32_t slices = mr_blocks(down.matrix.cols, down.depth);
    mr_launch(&gpu->kernels, gpu->kernels.by_id[MR_KERNEL_hc_gemm_down], "hc down",
              (mr_grid){across, strips, slices}, shared, &down, sizeof down);

    const mr_k_hc_activate activate = {
        down.partial, buffers->hc_hidden, buffers->common.inject, slices, rows, columns, rank};
    MR_LAUNCH(&gpu->kernels, hc_activate, "hc activation",
              mr_blocks((uint64_t)rows * (mr_padded(rank) / 8 + 1), MR_K_BLOCK_THREADS), 1, 0, activate);

    const mr_k_hc_gemm up = {.in = activate.hidden,
                             .matrix = hc->up.matrices[0],
                             .norm = hc->norm,
                             .rows = rows,
                             .normed = buffers->normed,
                             .mixed = buffers->input};
    MR_LAUNCH(&gpu->kernels, hc_gemm_up, "hc up", gpu->stride / MR_K_GROUP, strips, shared, up);
}

void mr_prefill_hc_post(mr_gpu *gpu, mr_k_hc_post post) {
    post.streams = gpu->pass.buffers->streams;
    post.normed = gpu->pass.prefill.normed;
    post.inject = post.y ? gpu->pass.buffers->inject : 0;
    post.hidden_size = gpu->dims->hidden_size;
    post.stride = gpu->stride;
    post.epsilon = gpu->dims->epsilon;
    const bool has_hc = mr_has_hc(gpu->dims);
    MR_LAUNCH_EITHER(&gpu->kernels, has_hc, hc_post_norm, residual_add,
                     post.results ? "MoE combine" : "hc post", gpu->pass.batch->rows,
                     has_hc ? 1 : mr_blocks(gpu->stride / 8, MR_K_BLOCK_THREADS),
                     sizeof(float[MR_HC_STREAMS][MR_K_HC_POST_THREADS / 32]), post);
}

void mr_prefill_normalise(mr_gpu *gpu) {
    if (mr_has_hc(gpu->dims))
        mr_prefill_hc_post(gpu, (mr_k_hc_post){0});
}

/* ---- Control vectors ---- */

void mr_gpu_steer(mr_gpu *gpu, uint32_t layer) {
    const mr_k_control_vector a = {gpu->pass.buffers->streams, gpu->dense.layers[layer].control_vector,
                                   gpu->stride, gpu->backend.weights->steering_projects};
    MR_LAUNCH(&gpu->kernels, control_vector, "control vector", gpu->pass.batch->rows * gpu->dims->hc_count, 1,
              MR_K_ROW_SHARED, a);
    if (gpu->pass.mode == MR_PASS_PREFILL)
        mr_prefill_normalise(gpu);
}
