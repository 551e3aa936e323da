/* A pass from its beginning to its end, and the table of operations. */
#include "backend/gpu/pass.h"

#include <stdlib.h>
#include <string.h>

enum { WARY_PASSES = 1024 }; /* after the GPU has given up on the CPU */

/* Also moves the state on, with none of the tentative rows standing. */
static void write_rows(const mr_segment *segment, bool draft, mr_k_row *rows) {
    mr_gpu_state *state = (mr_gpu_state *)segment->state;
    for (uint32_t i = 0; i < segment->rows; i++)
        rows[segment->first_row + i] = (mr_k_row){
            .state = state->address,
            .position = segment->position + i,
            .before = i,
            .after = segment->rows - 1 - i,
            .side = state->side,
            .accepted = state->accepted,
            .rejected = state->dropped,
            .speculative = (uint8_t)segment->speculative,
            .joint_rms = segment->joint_rms,
            .chained = segment->chained,
        };
    if (draft)
        return;
    state->side ^= 1;
    state->accepted = 0;
    state->dropped = (uint8_t)segment->speculative;
}

/* Queues work of its own, so it comes before a recording starts. */
static void write_inputs(mr_gpu *gpu) {
    const mr_batch *batch = gpu->batch;
    const mr_weights *weights = gpu->backend.weights;
    mr_input_layout at = mr_lay_out_inputs(weights, batch->rows, gpu->host_layout.inputs);
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        if (gpu->mode == MR_PASS_PREFILL)
            mr_gpu_apply_accepted(gpu, (mr_gpu_state *)segment->state);
        if (!batch->draft)
            mr_gpu_swap_in_pages(gpu, segment);
        write_rows(segment, batch->draft, mr_host(gpu, at.rows));
    }
    memcpy(mr_host(gpu, at.rope), batch->rope, batch->rows * sizeof(mr_rope_angles));
    memcpy(mr_host(gpu, at.embeddings), batch->embeddings, batch->rows * weights->embedding.row_bytes);
    if (batch->draft)
        return;
    memcpy(mr_host(gpu, at.block_rope), batch->block_rope, batch->rows * sizeof(mr_rope_angles));
    if (batch->ngram_rows)
        memcpy(mr_host(gpu, at.ngram_rows), batch->ngram_rows,
               batch->rows * weights->ngram.table.row_bytes * weights->dims.ngram_heads);
}

static void fetch_inputs(mr_gpu *gpu, mr_marks *marks) {
    gpu->marks = gpu->backend.profile ? marks : NULL;
    if (gpu->marks)
        marks->count = 0;
    mr_gpu_mark(gpu, "start");
    mr_gpu_fetch(gpu, gpu->inputs.params, gpu->host_layout.inputs, gpu->inputs.end - gpu->inputs.params);
}

static moraine_status begin_prompt(mr_gpu *gpu, moraine_error *error) {
    const mr_batch *batch = gpu->batch;
    const mr_weights *weights = gpu->backend.weights;
    uint32_t context = 0;
    uint64_t staged = 0;
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        context = MR_MAX(context, batch->segments[i].position + batch->segments[i].rows);
        staged = MR_MAX(staged, mr_gpu_staged_kv_bytes(gpu, &batch->segments[i]));
    }
    mr_address loan = 0;
    MR_TRY(mr_gpu_pool_alloc(gpu,
                             mr_lay_out_prefill(weights, &gpu->sizes, batch->rows, context, staged, 0).end,
                             "a prompt", &loan, error));
    moraine_status status = gpu->handler.begin_prefill(gpu->handler.context, batch->rows, error);
    if (status != MORAINE_OK) {
        mr_gpu_pool_free(gpu);
        return status;
    }
    gpu->mode = MR_PASS_PREFILL;
    gpu->prefill = mr_lay_out_prefill(weights, &gpu->sizes, batch->rows, context, staged, loan);
    gpu->buffers = &gpu->prefill.common;
    gpu->inputs = mr_lay_out_inputs(weights, batch->rows, gpu->buffers->inputs);
    write_inputs(gpu);
    fetch_inputs(gpu, &gpu->plain_marks);
    return MORAINE_OK;
}

static moraine_status begin_decode(mr_gpu *gpu, bool *recorded, moraine_error *error) {
    const mr_batch *batch = gpu->batch;
    const uint32_t layers = mr_gpu_layers(gpu->dims);
    const int kind = (batch->logit_count ? MR_WITH_LOGITS : 0) +
                     (gpu->backend.profile ? MR_WITH_PROFILE : 0) + (batch->draft ? MR_DRAFT_GRAPH : 0);
    mr_pass_graph *recording = &gpu->recordings[batch->rows - 1][kind];
    if (gpu->backend.profile && !recording->marks && !(recording->marks = malloc(sizeof *recording->marks)))
        return mr_fail_memory(error, "a profile");

    mr_k_pass_params *orders = mr_host(gpu, gpu->host_layout.inputs);
    orders->seq_no = gpu->ticket += layers + 1;
    orders->end_seq_no = gpu->ticket + layers;
    bool may_be_slow =
        gpu->handler.begin_decode(gpu->handler.context, batch->draft, batch->rows, orders->on_gpu);
    if (gpu->table_changed)
        mr_gpu_fetch(gpu, gpu->decode.expert_table, gpu->host_layout.expert_table,
                     sizeof(uint64_t) * mr_id_layers(gpu->dims) * gpu->dims->experts);
    gpu->table_changed = false;

    const bool plain = may_be_slow || gpu->wary || batch->vectors || gpu->info->fallbacks & MR_EAGER_MODE;
    gpu->mode = recorded && !plain ? MR_PASS_GRAPH : MR_PASS_EAGER;
    gpu->wary -= gpu->wary > 0;
    gpu->recording = recording;

    gpu->buffers = &gpu->decode.common;
    gpu->inputs = mr_lay_out_inputs(gpu->backend.weights, batch->rows, gpu->buffers->inputs);
    write_inputs(gpu);
    if (gpu->mode == MR_PASS_EAGER) {
        fetch_inputs(gpu, &gpu->plain_marks);
    } else if (recorded && recording->graph) {
        *recorded = gpu->reported = true;
    } else {
        mr_stream_capture_begin(gpu->stream);
        fetch_inputs(gpu, recording->marks);
    }
    return MORAINE_OK;
}

static moraine_status check_batch(const mr_gpu *gpu, const mr_batch *batch, moraine_error *error) {
    if (batch->rows == 0 || batch->rows > gpu->max_rows)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a pass takes 1 to %u rows, not %u", gpu->max_rows,
                       batch->rows);
    const bool decodes = batch->rows <= MR_DECODE_ROWS;
    if (batch->draft && (!gpu->dims->mtp_layers || !decodes || batch->rows != batch->segment_count))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a draft pass needs a draft layer, and takes one row each of at most %d sequences",
                       MR_DECODE_ROWS);
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        if (segment->speculative >= (decodes ? segment->rows : 1))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%u of a sequence's %u rows cannot be tentative in a pass of %u",
                           segment->speculative, segment->rows, batch->rows);
        if (segment->position + segment->rows > segment->state->capacity)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a pass reaches token %u, and only %u are reserved",
                           segment->position + segment->rows, segment->state->capacity);
    }
    return MORAINE_OK;
}

static moraine_status begin(mr_backend *backend, const mr_batch *batch, bool *recorded,
                            moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    MR_TRY(mr_device_check(gpu->device, error));
    MR_TRY(check_batch(gpu, batch, error));
    if (recorded)
        *recorded = false;
    gpu->batch = batch;
    gpu->reported = false;
    gpu->failure.status = MORAINE_OK;
    return batch->rows > MR_DECODE_ROWS ? begin_prompt(gpu, error) : begin_decode(gpu, recorded, error);
}

static void end_prompt(mr_gpu *gpu) {
    mr_stream_sync(gpu->stream);
    gpu->handler.end_prefill(gpu->handler.context);
    mr_gpu_pool_free(gpu);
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
        if (!gpu->recording->graph) {
            gpu->recording->graph = mr_stream_capture_end(gpu->stream);
            gpu->graph_count++;
        }
        mr_stream_launch_graph(gpu->stream, gpu->recording->graph);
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
    if (gpu->mode == MR_PASS_PREFILL)
        end_prompt(gpu);
    else
        end_decode(gpu);
    gpu->marks = NULL;
    MR_TRY(mr_device_check(gpu->device, error));
    if (gpu->failure.status != MORAINE_OK)
        return mr_fail(error, gpu->failure.status, "%s", gpu->failure.message);
    if (backend->profile)
        mr_gpu_add_marks_to_profile(gpu,
                                    gpu->mode == MR_PASS_GRAPH ? gpu->recording->marks : &gpu->plain_marks);
    return MORAINE_OK;
}

/* After a failure the rest of a pass does nothing. */
#define DISPATCH(backend, operation, ...)                                                                    \
    do {                                                                                                     \
        mr_gpu *gpu = (mr_gpu *)(backend);                                                                   \
        if (gpu->failure.status == MORAINE_OK)                                                               \
            (gpu->mode == MR_PASS_PREFILL ? &mr_prefill_ops : &mr_decode_ops)->operation(__VA_ARGS__);       \
    } while (0)

static void embed(mr_backend *backend) {
    DISPATCH(backend, embed, gpu);
}

static void ngram(mr_backend *backend) {
    DISPATCH(backend, ngram, gpu);
}

static void read_streams(mr_backend *backend, uint32_t layer, mr_hc_role role) {
    DISPATCH(backend, hc_pre, gpu, &gpu->dense.layers[layer].hc[role]);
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

static void join(mr_backend *backend) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (gpu->failure.status == MORAINE_OK)
        mr_gpu_mtp_input(gpu);
}

static void store_cells(mr_backend *backend) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (gpu->failure.status == MORAINE_OK)
        mr_gpu_mtp_store_kv(gpu);
}

const mr_backend_ops mr_gpu_ops = {
    .free = mr_gpu_free,
    .state_new = mr_gpu_state_new,
    .state_free = mr_gpu_state_free,
    .state_clear = mr_gpu_state_clear,
    .state_reserve = mr_gpu_state_reserve,
    .state_accept = mr_gpu_state_keep,
    .checkpoint_save = mr_gpu_checkpoint_save,
    .checkpoint_load = mr_gpu_checkpoint_load,
    .page_save = mr_gpu_page_save,
    .page_load = mr_gpu_page_load,
    .begin = begin,
    .embed = embed,
    .ngram = ngram,
    .hc_pre = read_streams,
    .delta = delta,
    .attention = attention,
    .moe = moe,
    .steer = mr_gpu_steer,
    .logits = logits,
    .mtp_input = join,
    .mtp_store_kv = store_cells,
    .end = end,
    .get = mr_gpu_get,
    .set = mr_gpu_set,
};
