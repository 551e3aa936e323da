/* Reading and overwriting a pass's activations between two operations, for tests and the self-test. */
#include "backend/gpu/ops.h"

static void download(mr_gpu *gpu, void *to, mr_address from, size_t bytes) {
    mr_stream_download(gpu->stream, to, from, bytes);
}

static void download_unpadded(mr_gpu *gpu, float *to, mr_address from, size_t rows) {
    size_t hidden_size = gpu->dims->hidden_size;
    for (size_t row = 0; row < rows; row++)
        download(gpu, to + row * hidden_size, from + row * gpu->stride * sizeof *to,
                 hidden_size * sizeof *to);
}

/* In prefill u is x16. */
static mr_address input_as_floats(mr_gpu *gpu) {
    if (gpu->pass.mode != MR_PASS_PREFILL)
        return gpu->decode.input.values;
    mr_k_row_transfer rows = {
        .x16 = gpu->pass.prefill.input, .floats = gpu->pass.prefill.y, .stride = gpu->stride};
    MR_LAUNCH(&gpu->kernels, send_rows, "tap", gpu->pass.batch->rows, 1, 0, rows);
    return rows.floats;
}

static void download_decode_picks(mr_gpu *gpu, uint32_t *out, size_t picks) {
    uint16_t narrow[MR_K_PICKS];
    mr_address all = mr_lay_out_report(gpu->dims, gpu->pass.batch->rows, gpu->decode.report).picks;
    download(gpu, narrow, all + gpu->pass.moe_layer * picks * sizeof *narrow, picks * sizeof *narrow);
    mr_stream_sync(gpu->stream);
    for (size_t i = 0; i < picks; i++)
        out[i] = narrow[i];
}

void mr_gpu_get(mr_backend *backend, mr_tap tap, void *out) {
    mr_gpu *gpu = (mr_gpu *)backend;
    const bool prefill = gpu->pass.mode == MR_PASS_PREFILL;
    const size_t rows = gpu->pass.batch->rows, picks = rows * gpu->dims->experts_used;
    switch (tap) {
    case MR_TAP_STREAMS:
        download_unpadded(gpu, out, gpu->pass.buffers->streams, rows * gpu->dims->hc_count);
        break;
    case MR_TAP_INPUT:
        download_unpadded(gpu, out, input_as_floats(gpu), rows);
        break;
    case MR_TAP_INJECT:
        download(gpu, out, gpu->pass.buffers->inject, rows * gpu->dims->hc_count * sizeof(float));
        break;
    case MR_TAP_EXPERTS:
        if (prefill)
            download(gpu, out, gpu->pass.prefill.chosen, picks * sizeof(uint32_t));
        else
            download_decode_picks(gpu, out, picks);
        break;
    case MR_TAP_EXPERT_WEIGHTS:
        download(gpu, out,
                 prefill ? gpu->pass.prefill.weights : gpu->decode.routing + offsetof(mr_k_routing, weights),
                 picks * sizeof(float));
        break;
    case MR_TAP_BLOCKS:
        download(gpu, out, gpu->pass.buffers->blocks, rows * gpu->dims->index_blocks * sizeof(uint32_t));
        break;
    }
    mr_stream_sync(gpu->stream);
}

void mr_gpu_set(mr_backend *backend, mr_tap tap, const void *in) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (tap != MR_TAP_STREAMS) {
        mr_error_set(&gpu->pass.failure, MORAINE_ERROR_ARGUMENT,
                     "only the streams can be overwritten on a GPU");
        return;
    }
    const size_t rows = (size_t)gpu->pass.batch->rows * gpu->dims->hc_count,
                 hidden_size = gpu->dims->hidden_size;
    mr_stream_zero(gpu->stream, gpu->pass.buffers->streams, rows * gpu->stride * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        mr_stream_upload(gpu->stream, gpu->pass.buffers->streams + row * gpu->stride * sizeof(float),
                         (const float *)in + row * hidden_size, hidden_size * sizeof(float));
    if (gpu->pass.mode == MR_PASS_PREFILL)
        mr_prefill_normalise(gpu);
    mr_stream_sync(gpu->stream);
}
