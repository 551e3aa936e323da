/* The projections of a prefill pass, on the GEMM that kernels/mmq_choice.h names: quantise the
 * activations if it takes int8, choose the tokens of a block and the split-K, and launch. */
#include "backend/gpu/ops.h"
#include "device/watchdog.h"

#include <math.h>

enum {
    BAND = 8, /* blocks of tokens that run beside each other */
    /* Times, in that which a block takes for one token and one column. */
    UNPACK_COST = 40, /* for a column of weights */
    STORE_COST = 200, /* for a token's results, and for summing them */
};

mr_k_mmq_weights mr_mmq_weights(mr_k_matrix matrix) {
    if (!mr_is_quantised(matrix.type))
        return (mr_k_mmq_weights){.matrix = matrix};
    const bool packed = matrix.layout == MR_K_PACKED;
    const uint64_t bytes = packed ? matrix.row_bytes / mr_blocks(matrix.cols, MR_K_CHUNK)
                                  : mr_type_bytes(matrix.type, MR_K_CHUNK);
    const uint64_t pitch = packed ? MR_K_PACKED_PITCH(bytes) : MR_K_PLAIN_PITCH(bytes);
    return (mr_k_mmq_weights){matrix, (uint16_t)bytes, (uint16_t)pitch};
}

mr_k_mmq_rows mr_mmq_rows(mr_address data, uint32_t form, uint32_t rows, uint32_t stride) {
    return form == MR_K_X16
               ? (mr_k_mmq_rows){data, form, stride * sizeof(uint16_t), MR_K_GROUP * sizeof(uint16_t)}
               : (mr_k_mmq_rows){data, form, sizeof(mr_k_line), rows * sizeof(mr_k_line)};
}

mr_k_mmq_rows mr_mmq_input(mr_gpu *gpu, mr_address x16, uint32_t form, uint32_t rows, uint32_t stride) {
    if (form == MR_K_X16)
        return mr_mmq_rows(x16, form, rows, stride);
    const mr_k_quantize a = {x16, mr_mmq_rows(gpu->pass.prefill.quantized, form, rows, stride), rows, stride};
    MR_LAUNCH(&gpu->kernels, quantize_rows, "quantize", mr_blocks(rows, MR_K_BLOCK_THREADS / 8),
              stride / MR_K_MMQ_STEP, 0, a);
    return a.out;
}

/* In reverse order: the float matrices come last in a projection, and would delay its end. */
static mr_k_mmq weights_of(const mr_projection *projection) {
    mr_k_mmq a = {.out_stride = projection->columns[projection->count]};
    for (uint32_t i = 0, blocks = 0; i < MR_K_MATRICES; i++) {
        if (i < projection->count) {
            const uint32_t from = projection->count - 1 - i;
            a.parts[i] = mr_mmq_weights(projection->matrices[from]);
            a.columns[i] = projection->columns[from];
            blocks += mr_blocks(projection->matrices[from].rows, MR_K_MMQ_ROWS);
        }
        a.ends[i] = blocks;
    }
    return a;
}

/* Of the activations that its quantised matrices take. */
static uint32_t dense_form(const mr_gpu *gpu) {
    return mr_mmq_dequantizes(gpu) ? MR_K_X16 : MR_K_INT8;
}

static mr_mmq_operands operands(const mr_gpu *gpu, const mr_k_mmq *a) {
    return (mr_mmq_operands){a->parts, MR_K_MATRICES, dense_form(gpu), .dense = true};
}

static uint32_t slice_depth(const mr_k_mmq *a, uint32_t slices) {
    return MR_K_CHUNK * mr_blocks(mr_blocks(a->parts[0].matrix.cols, MR_K_CHUNK), slices);
}

/* Sets the tokens of a block, and returns the estimated time. A block that has a multiprocessor to itself
 * waits for memory about a third of the time. */
static double choose_tokens(const mr_gpu *gpu, mr_k_mmq *a, uint32_t rows, uint32_t slices) {
    const uint32_t most = mr_mmq_max_tokens(gpu, operands(gpu, a), false), depth = slice_depth(a, slices);
    double best = INFINITY;
    for (uint32_t tokens = most; tokens;
         tokens -= tokens > MR_K_MMQ_THIN_TOKENS ? 2 * MR_TOKEN_TILE : MR_TOKEN_TILE) {
        if (mr_mmq_shared(gpu, operands(gpu, a), tokens) > mr_launch_shared_limit(&gpu->kernels))
            continue;
        const uint64_t blocks = (uint64_t)mr_blocks(rows, tokens) * a->ends[MR_K_MATRICES - 1] * slices;
        const double time = fmax(mr_blocks(blocks, gpu->info->multiprocessors), 1.5) *
                            ((double)depth * (tokens + UNPACK_COST) + (double)STORE_COST * tokens);
        if (time < best) {
            best = time;
            a->block_tokens = tokens;
        }
    }
    return best;
}

uint32_t mr_prefill_slices(const mr_gpu *gpu, const mr_projection *projection, uint64_t max_columns) {
    mr_k_mmq a = weights_of(projection);
    uint32_t best = 1;
    double best_time = INFINITY;
    for (uint32_t slices = 1; slices == 1 || (uint64_t)slices * a.out_stride <= max_columns; slices++) {
        if ((slices - 1) * slice_depth(&a, slices) >= a.parts[0].matrix.cols)
            continue; /* the last would be empty */
        const double time = choose_tokens(gpu, &a, gpu->pass.batch->rows, slices);
        if (time < best_time) {
            best_time = time;
            best = slices;
        }
    }
    return best;
}

void mr_prefill_project(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                        uint32_t rows, mr_address out, uint32_t slices) {
    const uint32_t stride = mr_padded(projection->matrices[0].cols);
    mr_k_mmq a = weights_of(projection);
    a.x16 = mr_mmq_rows(in, MR_K_X16, rows, stride);
    for (uint32_t i = 0; i < projection->count && !a.lines.data; i++)
        if (MR_K_TAKES_INT8(projection->matrices[i].type))
            a.lines = mr_mmq_input(gpu, in, dense_form(gpu), rows, stride);
    a.out = out;
    a.rows = rows;
    a.depth = slice_depth(&a, slices);

    /* The kernel's offsets in the activations have 32 bits. */
    const uint32_t max_rows =
        MR_MIN(mr_watchdog_rows(gpu->info, 2ULL * a.out_stride * stride, MR_K_MMQ_TOKENS),
               INT32_MAX / a.x16.row_bytes);
    for (uint32_t left = rows; left; left -= a.tokens) {
        a.tokens = MR_MIN(max_rows, left);
        choose_tokens(gpu, &a, a.tokens, slices);
        const uint32_t blocks = mr_blocks(a.tokens, a.block_tokens),
                       bands = slices > 1 ? 1 : mr_blocks(blocks, BAND);
        const mr_grid grid = {mr_blocks(blocks, bands), a.ends[MR_K_MATRICES - 1], slices * bands};
        const mr_kernel_id kernel =
            a.block_tokens > MR_K_MMQ_THIN_TOKENS ? MR_KERNEL_mmq : MR_KERNEL_mmq_thin;
        a.band_tokens = slices > 1 ? 0 : grid.x * a.block_tokens;
        mr_launch(&gpu->kernels, gpu->kernels.by_id[kernel], label, grid,
                  mr_mmq_shared(gpu, operands(gpu, &a), a.block_tokens), &a, sizeof a);
        a.x16.data += (uint64_t)a.tokens * a.x16.row_bytes;
        a.lines.data += (uint64_t)a.tokens * a.lines.row_bytes;
        a.out += sizeof(float) * a.tokens * a.out_stride;
    }
}

void mr_prefill_linear(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                       mr_address out, uint32_t slices) {
    mr_prefill_project(gpu, label, projection, in, gpu->pass.batch->rows, out, slices);
}
