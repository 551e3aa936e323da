/* A pass's activations, for tests. */
#include "backend/gpu/pass.h"

static void download(mr_gpu *gpu, void *to, mr_address from, size_t bytes) {
    mr_stream_download(gpu->stream, to, from, bytes);
}

static void download_unpadded(mr_gpu *gpu, float *to, mr_address from, size_t rows) {
    size_t width = gpu->dims->hidden_size;
    for (size_t row = 0; row < rows; row++)
        download(gpu, to + row * width, from + row * gpu->stride * sizeof *to, width * sizeof *to);
}

/* A prompt's is shorts, which only a kernel knows how to widen. */
static mr_address input_as_floats(mr_gpu *gpu) {
    if (gpu->mode != MR_PASS_PREFILL)
        return gpu->decode.input.values;
    mr_k_row_transfer rows = {.x16 = gpu->prefill.input, .floats = gpu->prefill.y, .stride = gpu->stride};
    MR_LAUNCH(gpu, send_rows, "tap", gpu->batch->rows, 1, 0, rows);
    return rows.floats;
}

static void download_decode_picks(mr_gpu *gpu, uint32_t *out, size_t picks) {
    uint16_t narrow[MR_K_PICKS];
    mr_address all = mr_lay_out_report(gpu->dims, gpu->batch->rows, gpu->decode.report).picks;
    download(gpu, narrow, all + gpu->moe_layer * picks * sizeof *narrow, picks * sizeof *narrow);
    mr_stream_sync(gpu->stream);
    for (size_t i = 0; i < picks; i++)
        out[i] = narrow[i];
}

void mr_gpu_get(mr_backend *backend, mr_tap tap, void *out) {
    mr_gpu *gpu = (mr_gpu *)backend;
    const bool prompt = gpu->mode == MR_PASS_PREFILL;
    const size_t rows = gpu->batch->rows, picks = rows * gpu->dims->experts_used;
    switch (tap) {
    case MR_TAP_STREAMS:
        download_unpadded(gpu, out, gpu->buffers->streams, rows * gpu->dims->hc_count);
        break;
    case MR_TAP_INPUT:
        download_unpadded(gpu, out, input_as_floats(gpu), rows);
        break;
    case MR_TAP_INJECT:
        download(gpu, out, gpu->buffers->inject, rows * gpu->dims->hc_count * sizeof(float));
        break;
    case MR_TAP_EXPERTS:
        if (prompt)
            download(gpu, out, gpu->prefill.chosen, picks * sizeof(uint32_t));
        else
            download_decode_picks(gpu, out, picks);
        break;
    case MR_TAP_EXPERT_WEIGHTS:
        download(gpu, out,
                 prompt ? gpu->prefill.weights : gpu->decode.routing + offsetof(mr_k_routing, weights),
                 picks * sizeof(float));
        break;
    case MR_TAP_BLOCKS:
        download(gpu, out, gpu->buffers->blocks, rows * gpu->dims->index_blocks * sizeof(uint32_t));
        break;
    }
    mr_stream_sync(gpu->stream);
}

void mr_gpu_set(mr_backend *backend, mr_tap tap, const void *in) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (tap != MR_TAP_STREAMS) {
        mr_error_set(&gpu->failure, MORAINE_ERROR_ARGUMENT, "only the streams can be overwritten on a GPU");
        return;
    }
    const size_t rows = (size_t)gpu->batch->rows * gpu->dims->hc_count, width = gpu->dims->hidden_size;
    mr_stream_zero(gpu->stream, gpu->buffers->streams, rows * gpu->stride * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        mr_stream_upload(gpu->stream, gpu->buffers->streams + row * gpu->stride * sizeof(float),
                         (const float *)in + row * width, width * sizeof(float));
    if (gpu->mode == MR_PASS_PREFILL)
        mr_prefill_normalise(gpu);
    mr_stream_sync(gpu->stream);
}
