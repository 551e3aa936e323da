/* The beginning and the end of a forward pass: its inputs, its workspace, and the choice of how it runs.
 *
 * Prefill takes its buffers from the VRAM pool. Decode has buffers of its own, and normally runs as a CUDA or
 * HIP graph, which is captured once for each number of rows. A graph's kernels wait at most a second for the
 * CPU's experts, so decode runs in eager mode whenever the CPU may take longer.
 *
 * If the n-gram rows come late, the graph is cut in two, and the first part runs while they are read. A
 * prefill takes them just before it needs them. */
#include "backend/gpu/ops.h"

#include <stdlib.h>
#include <string.h>

enum { EAGER_PASSES_AFTER_TIMEOUT = 1024 };

/* A main pass also advances the state, with all of its speculative rows rejected so far. */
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
            .rejected = state->rejected,
            .speculative = (uint8_t)segment->speculative,
            .joint_rms = segment->joint_rms,
            .chained = segment->chained,
        };
    if (draft)
        return;
    state->side ^= 1;
    state->accepted = 0;
    state->rejected = (uint8_t)segment->speculative;
}

static void write_ngram_rows(mr_gpu *gpu) {
    const mr_batch *batch = gpu->pass.batch;
    const mr_weights *weights = gpu->backend.weights;
    memcpy(mr_host(gpu, mr_lay_out_inputs(weights, batch->rows, gpu->host_layout.inputs).ngram_rows),
           batch->ngram_rows, batch->rows * weights->ngram.table.row_bytes * weights->dims.ngram_heads);
}

/* Writes them to pinned RAM. This queues work that a graph must not contain, so it comes before a capture. */
static void write_inputs(mr_gpu *gpu) {
    const mr_batch *batch = gpu->pass.batch;
    const mr_weights *weights = gpu->backend.weights;
    mr_input_layout at = mr_lay_out_inputs(weights, batch->rows, gpu->host_layout.inputs);
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        if (gpu->pass.mode == MR_PASS_PREFILL)
            mr_gpu_apply_accepted(gpu, (mr_gpu_state *)segment->state);
        if (!batch->draft)
            mr_kv_swap_in(&gpu->kv_pages, segment);
        write_rows(segment, batch->draft, mr_host(gpu, at.rows));
    }
    memcpy(mr_host(gpu, at.rope), batch->rope, batch->rows * sizeof(mr_rope_angles));
    memcpy(mr_host(gpu, at.embeddings), batch->embeddings, batch->rows * weights->embedding.row_bytes);
    if (batch->draft)
        return;
    memcpy(mr_host(gpu, at.block_rope), batch->block_rope, batch->rows * sizeof(mr_rope_angles));
    if (batch->ngram_rows && !gpu->pass.awaits_rows)
        write_ngram_rows(gpu);
}

static void fetch_inputs(mr_gpu *gpu, mr_marks *marks) {
    gpu->kernels.marks = gpu->backend.profile ? marks : NULL;
    if (gpu->kernels.marks)
        marks->count = 0;
    mr_launch_mark(&gpu->kernels, "start");
    const mr_input_layout *inputs = &gpu->pass.inputs;
    mr_gpu_fetch(gpu, inputs->params, gpu->host_layout.inputs,
                 (gpu->pass.awaits_rows ? inputs->ngram_rows : inputs->end) - inputs->params);
}

void mr_gpu_take_late_rows(mr_gpu *gpu) {
    if (!gpu->pass.awaits_rows)
        return;
    gpu->pass.awaits_rows = false;
    if (gpu->pass.mode == MR_PASS_GRAPH) {
        gpu->pass.graph->start = mr_stream_capture_end(gpu->stream);
        mr_stream_launch_graph(gpu->stream, gpu->pass.graph->start);
        mr_stream_capture_begin(gpu->stream);
    }
    write_ngram_rows(gpu);
    const mr_input_layout *inputs = &gpu->pass.inputs;
    mr_gpu_fetch(gpu, inputs->ngram_rows, gpu->host_layout.inputs + (inputs->ngram_rows - inputs->params),
                 inputs->end - inputs->ngram_rows);
}

static moraine_status begin_prefill(mr_gpu *gpu, moraine_error *error) {
    const mr_batch *batch = gpu->pass.batch;
    const mr_weights *weights = gpu->backend.weights;
    uint32_t context = 0;
    uint64_t staged = 0;
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        context = MR_MAX(context, batch->segments[i].position + batch->segments[i].rows);
        staged = MR_MAX(staged, mr_kv_staged_bytes(&gpu->kv_pages, gpu->dims, &batch->segments[i]));
    }
    mr_address workspace = 0;
    const uint64_t bytes = mr_lay_out_prefill(weights, &gpu->sizes, batch->rows, context, staged, 0).end;
    MR_TRY(mr_vram_pool_alloc(&gpu->pool, (mr_pool_block){.bytes = bytes}, "a prompt", &workspace, error));
    moraine_status status = gpu->handler.begin_prefill(gpu->handler.context, batch->rows, error);
    if (status != MORAINE_OK) {
        mr_vram_pool_free_workspace(&gpu->pool);
        return status;
    }
    gpu->pass.mode = MR_PASS_PREFILL;
    gpu->pass.prefill = mr_lay_out_prefill(weights, &gpu->sizes, batch->rows, context, staged, workspace);
    gpu->pass.buffers = &gpu->pass.prefill.common;
    gpu->pass.inputs = mr_lay_out_inputs(weights, batch->rows, gpu->pass.buffers->inputs);
    write_inputs(gpu);
    fetch_inputs(gpu, &gpu->pass.marks);
    return MORAINE_OK;
}

static moraine_status begin_decode(mr_gpu *gpu, bool *replayed, moraine_error *error) {
    const mr_batch *batch = gpu->pass.batch;
    const uint32_t layers = mr_gpu_layers(gpu->dims);
    const int logits = batch->on_top_logits && !batch->draft ? MR_WITH_TOP_LOGITS : MR_WITH_LOGITS;
    const int kind = (batch->logit_count ? logits : 0) + (gpu->backend.profile ? MR_WITH_PROFILE : 0) +
                     (batch->draft ? MR_DRAFT_GRAPH : 0) + (gpu->pass.awaits_rows ? MR_WITH_LATE_ROWS : 0);
    mr_pass_graph *graph = &gpu->graphs.by_shape[batch->rows - 1][kind];
    if (gpu->backend.profile && !graph->marks && !(graph->marks = malloc(sizeof *graph->marks)))
        return mr_fail_memory(error, "a profile");

    mr_k_pass_params *params = mr_host(gpu, gpu->host_layout.inputs);
    params->seq_no = gpu->pass.seq_no += layers + 1;
    params->end_seq_no = gpu->pass.seq_no + layers;
    bool may_be_slow =
        gpu->handler.begin_decode(gpu->handler.context, batch->draft, batch->rows, params->on_gpu);
    if (gpu->expert_table_changed)
        mr_gpu_fetch(gpu, gpu->decode.expert_table, gpu->host_layout.expert_table,
                     sizeof(uint64_t) * mr_id_layers(gpu->dims) * gpu->dims->experts);
    gpu->expert_table_changed = false;

    /* A graph's profile would lack the draft head. */
    const bool eager = may_be_slow || (batch->draft && gpu->backend.profile) ||
                       gpu->graphs.eager_passes_left || batch->vectors ||
                       gpu->info->fallbacks & MR_EAGER_MODE;
    gpu->pass.mode = replayed && !eager ? MR_PASS_GRAPH : MR_PASS_EAGER;
    gpu->graphs.eager_passes_left -= gpu->graphs.eager_passes_left > 0;
    gpu->pass.graph = graph;

    gpu->pass.buffers = &gpu->decode.common;
    gpu->pass.inputs = mr_lay_out_inputs(gpu->backend.weights, batch->rows, gpu->pass.buffers->inputs);
    write_inputs(gpu);
    if (gpu->pass.mode == MR_PASS_EAGER) {
        fetch_inputs(gpu, &gpu->pass.marks);
    } else if (replayed && graph->graph) {
        *replayed = gpu->pass.reported = true;
        if (graph->start)
            mr_stream_launch_graph(gpu->stream, graph->start);
    } else {
        mr_stream_capture_begin(gpu->stream);
        fetch_inputs(gpu, graph->marks);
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
                       "a draft pass needs an MTP layer, and takes one row each of at most %d sequences",
                       MR_DECODE_ROWS);
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        if (segment->speculative >= MR_MIN(segment->rows, MR_DECODE_ROWS))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%u of a sequence's %u rows cannot be speculative",
                           segment->speculative, segment->rows);
        if (segment->position + segment->rows > segment->state->capacity)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a pass reaches token %u, and only %u are reserved",
                           segment->position + segment->rows, segment->state->capacity);
    }
    return MORAINE_OK;
}

moraine_status mr_gpu_begin_pass(mr_backend *backend, const mr_batch *batch, bool *replayed,
                                 moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    MR_TRY(mr_device_check(gpu->device, error));
    MR_TRY(check_batch(gpu, batch, error));
    if (replayed)
        *replayed = false;
    gpu->pass.batch = batch;
    gpu->pass.reported = false;
    gpu->pass.awaits_rows = batch->read_ngram_rows && gpu->dims->ngram_heads;
    gpu->pass.failure.status = MORAINE_OK;
    return batch->rows > MR_DECODE_ROWS ? begin_prefill(gpu, error) : begin_decode(gpu, replayed, error);
}

static void end_prefill(mr_gpu *gpu) {
    mr_stream_sync(gpu->stream);
    gpu->handler.end_prefill(gpu->handler.context);
    mr_vram_pool_free_workspace(&gpu->pool);
}

static void read_report(mr_gpu *gpu) {
    uint32_t rows = gpu->pass.batch->rows;
    mr_report_layout report = mr_lay_out_report(gpu->dims, rows, gpu->host_layout.report);
    if (*(const uint32_t *)mr_host(gpu, report.timed_out)) {
        mr_stream_zero(gpu->stream, gpu->decode.report, sizeof(uint32_t));
        mr_error_set(&gpu->pass.failure, MORAINE_ERROR_DEVICE,
                     "the GPU waited a second for the CPU, which is overloaded or was suspended: try again");
        gpu->backend.interrupted = true;
        gpu->graphs.eager_passes_left = EAGER_PASSES_AFTER_TIMEOUT;
        return;
    }
    gpu->handler.end_decode(gpu->handler.context, rows, mr_host(gpu, report.layer_stats),
                            mr_host(gpu, report.picks), &gpu->pass.failure);
}

/* In the order in which the GPU posts them. */
static void collect_results(mr_gpu *gpu) {
    const mr_batch *batch = gpu->pass.batch;
    const bool logits_first = batch->draft && batch->logit_count && batch->on_top_logits;
    if (batch->draft)
        mr_decode_finish_draft(gpu);
    if (logits_first)
        mr_gpu_deliver_logits(gpu, batch->logit_rows, batch->logit_count, 0);
    if (mr_mailbox_serve(gpu))
        read_report(gpu);
    if (!logits_first && gpu->pass.failure.status == MORAINE_OK)
        mr_gpu_deliver_logits(gpu, batch->logit_rows, batch->logit_count, 0);
}

static void end_decode(mr_gpu *gpu) {
    if (gpu->pass.mode == MR_PASS_GRAPH) {
        if (!gpu->pass.graph->graph) {
            gpu->pass.graph->graph = mr_stream_capture_end(gpu->stream);
            gpu->graphs.count++;
        }
        if (gpu->pass.awaits_rows)
            write_ngram_rows(gpu);
        mr_stream_launch_graph(gpu->stream, gpu->pass.graph->graph);
    }
    if (gpu->pass.reported)
        collect_results(gpu);
    if (!gpu->pass.reported || gpu->pass.failure.status != MORAINE_OK)
        mr_stream_sync(gpu->stream);
}

moraine_status mr_gpu_end_pass(mr_backend *backend, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (gpu->pass.mode == MR_PASS_PREFILL)
        end_prefill(gpu);
    else
        end_decode(gpu);
    gpu->kernels.marks = NULL;
    MR_TRY(mr_device_check(gpu->device, error));
    if (gpu->pass.failure.status != MORAINE_OK)
        return mr_fail(error, gpu->pass.failure.status, "%s", gpu->pass.failure.message);
    if (backend->profile)
        mr_marks_add_to_profile(&gpu->kernels,
                                gpu->pass.mode == MR_PASS_GRAPH ? gpu->pass.graph->marks : &gpu->pass.marks,
                                mr_host(gpu, gpu->host_layout.marks), backend->profile);
    return MORAINE_OK;
}
