/* The output head, and the way of its logits to the host.
 *
 * If a decode pass's caller takes top logits, the head writes to VRAM, two small kernels post each row's
 * largest logits to pinned RAM, and a whole row follows only on request. The host's sampler does the rest, so
 * the token is the same either way, and penalties and masks need no second implementation. The host waits for
 * those kernels alone, so it samples and prepares the next pass while the GPU stores the MTP layer's KV.
 *
 * Otherwise the head writes straight to pinned RAM, so that the transfer overlaps the matvec. */
#include "backend/gpu/ops.h"

#include <assert.h>

_Static_assert(MR_SLICE_ALIGNMENT % MR_K_TILE == 0, "a slice must start a tile");
_Static_assert((int)MR_VOCAB_SLICES == (int)MR_K_TOP_SLICES, "the kernels skip the same slices");

static bool takes_top(const mr_gpu *gpu) {
    return gpu->pass.mode != MR_PASS_PREFILL && gpu->pass.batch->on_top_logits;
}

static void project_head(mr_gpu *gpu, const mr_projection *head, uint32_t rows) {
    const mr_address out = takes_top(gpu) ? gpu->decode.logits : gpu->host_address + gpu->host_layout.logits;
    mr_decode_matvec(
        gpu, "logits", head,
        (mr_k_matvec){
            .in = gpu->decode.input, .out = out, .out_stride = gpu->dims->vocabulary, .rows = rows});
}

static void post_top(mr_gpu *gpu, uint32_t tokens, mr_slice_set skipped) {
    const uint32_t rows = gpu->pass.batch->rows, slice_tokens = mr_slice_tokens(tokens);
    assert(slice_tokens > 0);
    const mr_k_top_logits a = {
        .logits = gpu->decode.logits,
        .maxima = gpu->decode.logit_maxima,
        .out = gpu->host_address + gpu->host_layout.top_logits,
        .seq_no = gpu->pass.inputs.params + offsetof(mr_k_pass_params, end_seq_no),
        .skipped = skipped,
        .stride = gpu->dims->vocabulary,
        .tokens = tokens,
        .slice_tokens = slice_tokens,
        .slices = mr_blocks(tokens, slice_tokens),
    };
    MR_LAUNCH(&gpu->kernels, logit_maxima, "top logits", a.slices, rows, 0, a);
    MR_LAUNCH(&gpu->kernels, top_logits, "top logits", 1, rows, MR_K_TOP_SHARED, a);
}

void mr_decode_logits(mr_gpu *gpu, mr_address streams, uint32_t rows) {
    const bool draft = gpu->pass.batch->draft;
    mr_decode_hc_pre(gpu, draft ? &gpu->dense.mtp_output_hc : &gpu->dense.output_hc, streams, rows);
    if (draft)
        return;
    project_head(gpu, &gpu->dense.output, rows);
    if (takes_top(gpu))
        post_top(gpu, gpu->dims->vocabulary, 0);
}

/* Each range of the head's rows is a matrix of its own. */
static void draft_head(mr_gpu *gpu) {
    const mr_batch *batch = gpu->pass.batch;
    const mr_k_matrix *head = &gpu->dense.mtp_output.matrices[0];
    mr_projection parts = {.end = gpu->dense.mtp_output.end};
    for (mr_token_range range = {0}; mr_slices_next_range(batch->skipped, head->rows, &range);) {
        if (parts.count == MR_K_MATRICES) {
            project_head(gpu, &parts, batch->rows);
            parts.count = 0;
        }
        mr_k_matrix part = *head;
        part.data +=
            (uint64_t)(head->layout == MR_K_PACKED ? range.first / MR_K_TILE : range.first) * head->row_bytes;
        part.rows = range.end - range.first;
        parts.columns[parts.count] = range.first;
        parts.matrices[parts.count++] = part;
    }
    if (parts.count)
        project_head(gpu, &parts, batch->rows);
    if (takes_top(gpu))
        post_top(gpu, head->rows, batch->skipped);
}

/* The host needs the logits first, and samples while the rest runs. */
void mr_decode_finish_draft(mr_gpu *gpu) {
    if (gpu->pass.batch->logit_count)
        draft_head(gpu);
    mr_mailbox_post_report(gpu);
    mr_gpu_mtp_save_streams(gpu);
}

static bool is_working(mr_gpu *gpu) {
    return mr_device_check(gpu->device, &gpu->pass.failure) == MORAINE_OK;
}

static void deliver_top(mr_gpu *gpu, uint32_t row) {
    const mr_batch *batch = gpu->pass.batch;
    const mr_k_posted_top *result = (mr_k_posted_top *)mr_host(gpu, gpu->host_layout.top_logits) + row;
    const bool posted = mr_mailbox_serve_until(gpu, &result->posted);
    if (!is_working(gpu))
        return;
    if (!posted) {
        mr_error_set(&gpu->pass.failure, MORAINE_ERROR_DEVICE, "%s ended a pass without its logits",
                     gpu->info->name);
        return;
    }
    if (batch->on_top_logits(batch->user, row, &result->top))
        return;
    /* A copy kernel moves aligned units of 16 bytes. */
    const uint64_t bytes = sizeof(float) * gpu->dims->vocabulary, start = row * bytes, lead = start % 16;
    mr_launch_copy(&gpu->kernels, "device to host", gpu->host_address + gpu->host_layout.logits,
                   gpu->decode.logits + start - lead, lead + bytes);
    mr_stream_sync(gpu->stream);
    if (is_working(gpu))
        batch->on_logits(batch->user, row, mr_host(gpu, gpu->host_layout.logits + lead));
}

void mr_gpu_deliver_logits(mr_gpu *gpu, const uint32_t *wanted, uint32_t count, uint32_t first_row) {
    if (count && takes_top(gpu)) {
        for (uint32_t i = 0; i < count && gpu->pass.failure.status == MORAINE_OK; i++)
            deliver_top(gpu, wanted[i]);
        return;
    }
    const size_t vocabulary = gpu->dims->vocabulary;
    const float *logits = mr_host(gpu, gpu->host_layout.logits);
    mr_stream_sync(gpu->stream);
    if (!is_working(gpu))
        return;
    for (uint32_t i = 0; i < count; i++)
        gpu->pass.batch->on_logits(gpu->pass.batch->user, wanted[i],
                                   logits + (wanted[i] - first_row) * vocabulary);
}
