/* A pass from its beginning to its end, and the table of operations. */
#include "backend/gpu/pass.h"

#include <stdlib.h>
#include <string.h>

enum { WARY_PASSES = 1024 }; /* after the GPU has given up on the CPU */

static void write_inputs(mr_gpu *gpu) {
    const mr_batch *batch = gpu->batch;
    const mr_weights *weights = gpu->backend.weights;
    mr_input_layout at = mr_lay_out_inputs(weights, batch->rows, gpu->host_layout.inputs);
    mr_k_row *rows = mr_host(gpu, at.rows);
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        mr_gpu_state *state = (mr_gpu_state *)segment->state;
        for (uint32_t i = 0; i < segment->rows; i++)
            rows[segment->first_row + i] =
                (mr_k_row){state->address, segment->position + i, i, segment->rows - 1 - i, state->side};
        state->side ^= 1;
    }
    memcpy(mr_host(gpu, at.rotations), batch->rotations, batch->rows * sizeof(mr_rotation));
    memcpy(mr_host(gpu, at.block_rotations), batch->block_rotations, batch->rows * sizeof(mr_rotation));
    memcpy(mr_host(gpu, at.embeddings), batch->embeddings, batch->rows * weights->embedding.row_bytes);
    memcpy(mr_host(gpu, at.ngram_rows), batch->ngram_rows,
           batch->rows * weights->ngram.table.row_bytes * weights->dims.ngram_heads);
}

static void fetch_inputs(mr_gpu *gpu, mr_marks *marks) {
    gpu->marks = gpu->backend.profile ? marks : NULL;
    if (gpu->marks)
        marks->count = 0;
    mr_gpu_mark(gpu, "start");
    mr_gpu_fetch(gpu, gpu->inputs.orders, gpu->host_layout.inputs, gpu->inputs.end - gpu->inputs.orders);
}

static moraine_status begin_prompt(mr_gpu *gpu, moraine_error *error) {
    const mr_batch *batch = gpu->batch;
    const mr_weights *weights = gpu->backend.weights;
    uint32_t context = 0;
    for (uint32_t i = 0; i < batch->segment_count; i++)
        context = MR_MAX(context, batch->segments[i].position + batch->segments[i].rows);
    mr_address loan = 0;
    MR_TRY(mr_gpu_borrow(gpu, mr_lay_out_prompt(weights, &gpu->sizes, batch->rows, context, 0).end,
                         "a prompt", &loan, error));
    moraine_status status = gpu->handler.begin_prompt(gpu->handler.context, batch->rows, error);
    if (status != MORAINE_OK) {
        mr_gpu_give_back(gpu, loan);
        return status;
    }
    gpu->mode = MR_PASS_PROMPT;
    gpu->prompt = mr_lay_out_prompt(weights, &gpu->sizes, batch->rows, context, loan);
    gpu->buffers = &gpu->prompt.common;
    gpu->inputs = mr_lay_out_inputs(weights, batch->rows, gpu->buffers->inputs);
    write_inputs(gpu);
    fetch_inputs(gpu, &gpu->plain_marks);
    return MORAINE_OK;
}

static moraine_status begin_decode(mr_gpu *gpu, bool *recorded, moraine_error *error) {
    const mr_batch *batch = gpu->batch;
    mr_recording *recording =
        &gpu->recordings[batch->rows - 1][batch->logit_count > 0][gpu->backend.profile != NULL];
    if (gpu->backend.profile && !recording->marks && !(recording->marks = malloc(sizeof *recording->marks)))
        return mr_fail_memory(error, "a profile");

    mr_k_orders *orders = mr_host(gpu, gpu->host_layout.inputs);
    orders->ticket = gpu->ticket += gpu->dims->layers + 1;
    orders->finish = gpu->ticket + gpu->dims->layers;
    bool may_be_slow = gpu->handler.begin_decode(gpu->handler.context, orders->on_gpu);
    if (gpu->table_changed)
        mr_gpu_fetch(gpu, gpu->decode.table, gpu->host_layout.table,
                     sizeof(uint64_t) * gpu->dims->layers * gpu->dims->experts);
    gpu->table_changed = false;

    gpu->mode = recorded && !may_be_slow && !gpu->wary ? MR_PASS_GRAPH : MR_PASS_STEPS;
    gpu->wary -= gpu->wary > 0;
    gpu->recording = recording;

    gpu->buffers = &gpu->decode.common;
    gpu->inputs = mr_lay_out_inputs(gpu->backend.weights, batch->rows, gpu->buffers->inputs);
    write_inputs(gpu);
    if (gpu->mode == MR_PASS_STEPS) {
        fetch_inputs(gpu, &gpu->plain_marks);
    } else if (recorded && recording->graph) {
        *recorded = gpu->reported = true;
    } else {
        mr_stream_record_begin(gpu->stream);
        fetch_inputs(gpu, recording->marks);
    }
    return MORAINE_OK;
}

static moraine_status begin(mr_backend *backend, const mr_batch *batch, bool *recorded,
                            moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    MR_TRY(mr_device_check(gpu->device, error));
    if (batch->rows == 0 || batch->rows > gpu->max_rows)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a pass takes 1 to %u rows, not %u", gpu->max_rows,
                       batch->rows);
    if (recorded)
        *recorded = false;
    gpu->batch = batch;
    gpu->reported = false;
    gpu->failure.status = MORAINE_OK;
    return batch->rows > MR_DECODE_ROWS ? begin_prompt(gpu, error) : begin_decode(gpu, recorded, error);
}

static void end_prompt(mr_gpu *gpu) {
    mr_stream_sync(gpu->stream);
    gpu->handler.end_prompt(gpu->handler.context);
    mr_gpu_give_back(gpu, gpu->buffers->inputs);
}

static void take_report(mr_gpu *gpu) {
    uint32_t rows = gpu->batch->rows;
    mr_report_layout report = mr_lay_out_report(gpu->dims, rows, gpu->host_layout.report);
    if (*(const uint32_t *)mr_host(gpu, report.timed_out)) {
        mr_stream_zero(gpu->stream, gpu->decode.report, sizeof(uint32_t));
        mr_error_set(&gpu->failure, MORAINE_ERROR_DEVICE,
                     "the GPU waited a second for the CPU, which is overloaded or was suspended: try again");
        gpu->backend.interrupted = true;
        gpu->wary = WARY_PASSES;
        return;
    }
    gpu->handler.end_decode(gpu->handler.context, rows, mr_host(gpu, report.records),
                            mr_host(gpu, report.picks), &gpu->failure);
}

static void end_decode(mr_gpu *gpu) {
    if (gpu->mode == MR_PASS_GRAPH) {
        if (!gpu->recording->graph)
            gpu->recording->graph = mr_stream_record_end(gpu->stream);
        mr_stream_replay(gpu->stream, gpu->recording->graph);
    }
    if (gpu->reported && mr_mailbox_serve(gpu))
        take_report(gpu);
    if (gpu->reported && gpu->failure.status == MORAINE_OK)
        mr_gpu_deliver_logits(gpu, gpu->batch->logit_rows, gpu->batch->logit_count, 0);
    else
        mr_stream_sync(gpu->stream);
}

static moraine_status end(mr_backend *backend, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (gpu->mode == MR_PASS_PROMPT)
        end_prompt(gpu);
    else
        end_decode(gpu);
    gpu->marks = NULL;
    MR_TRY(mr_device_check(gpu->device, error));
    if (gpu->failure.status != MORAINE_OK)
        return mr_fail(error, gpu->failure.status, "%s", gpu->failure.message);
    if (backend->profile)
        mr_gpu_book_marks(gpu, gpu->mode == MR_PASS_GRAPH ? gpu->recording->marks : &gpu->plain_marks);
    return MORAINE_OK;
}

/* After a failure the rest of a pass does nothing. */
#define DISPATCH(backend, operation, ...)                                                                    \
    do {                                                                                                     \
        mr_gpu *gpu = (mr_gpu *)(backend);                                                                   \
        if (gpu->failure.status == MORAINE_OK)                                                               \
            (gpu->mode == MR_PASS_PROMPT ? &mr_prompt_ops : &mr_decode_ops)->operation(__VA_ARGS__);         \
    } while (0)

static void embed(mr_backend *backend) {
    DISPATCH(backend, embed, gpu);
}

static void ngram(mr_backend *backend) {
    DISPATCH(backend, ngram, gpu);
}

static void read_streams(mr_backend *backend, uint32_t layer, mr_mixer_role role) {
    DISPATCH(backend, read, gpu, &gpu->dense.layers[layer].mixers[role]);
}

static void delta(mr_backend *backend, uint32_t layer) {
    DISPATCH(backend, delta, gpu, layer);
}

static void attention(mr_backend *backend, uint32_t layer) {
    DISPATCH(backend, attention, gpu, layer);
}

static void moe(mr_backend *backend, uint32_t layer) {
    ((mr_gpu *)backend)->moe_layer = layer;
    DISPATCH(backend, moe, gpu, layer);
}

static void logits(mr_backend *backend) {
    DISPATCH(backend, logits, gpu);
}

const mr_backend_ops mr_gpu_ops = {
    .free = mr_gpu_free,
    .state_new = mr_gpu_state_new,
    .state_free = mr_gpu_state_free,
    .state_clear = mr_gpu_state_clear,
    .state_reserve = mr_gpu_state_reserve,
    .begin = begin,
    .embed = embed,
    .ngram = ngram,
    .read = read_streams,
    .delta = delta,
    .attention = attention,
    .moe = moe,
    .logits = logits,
    .end = end,
    .get = mr_gpu_get,
    .set = mr_gpu_set,
};
