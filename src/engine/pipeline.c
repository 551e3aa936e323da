/* The pipeline's operations: each state has a part on every stage, and a pass runs the stages in lockstep. */
#include "engine/pipeline.h"

#include "backend/gpu/gpu.h"
#include "base/io_threads.h"
#include "model/forward.h"

#include <stdlib.h>
#include <string.h>

typedef struct pipeline_state {
    mr_state common;
    mr_state *parts[MORAINE_MOST_GPUS];
} pipeline_state;

typedef struct pipeline {
    mr_backend backend;
    uint32_t count, ubatch_rows;
    mr_stage_backend stages[MORAINE_MOST_GPUS];
    mr_profile profiles[MORAINE_MOST_GPUS]; /* separate, as the stages may run at the same time */
    mr_io_threads *threads;                 /* of all stages but the last */

    /* The pass. In each step, stage i has micro-batch `step - i`. */
    const mr_batch *batch;
    uint32_t ubatches, step;
    uint32_t logit_rows[]; /* of the last stage's micro-batch */
} pipeline;

/* Stage `index`, with its device bound to the calling thread. */
static mr_backend *bound(const pipeline *p, uint32_t index) {
    mr_device_bind(p->stages[index].device);
    return p->stages[index].backend;
}

static mr_state *part_of(mr_state *state, uint32_t index) {
    return ((pipeline_state *)state)->parts[index];
}

/* ---- States ---- */

static void state_free(mr_backend *backend, mr_state *state) {
    const pipeline *p = (pipeline *)backend;
    for (uint32_t i = 0; i < p->count && part_of(state, i); i++) {
        mr_backend *stage = bound(p, i);
        stage->ops->state_free(stage, part_of(state, i));
    }
    free(state);
}

static moraine_status state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    const pipeline *p = (pipeline *)backend;
    pipeline_state *created = calloc(1, sizeof *created);
    if (!created)
        return mr_fail_memory(error, "a sequence");
    moraine_status status = MORAINE_OK;
    for (uint32_t i = 0; i < p->count && status == MORAINE_OK; i++) {
        mr_backend *stage = bound(p, i);
        status = stage->ops->state_new(stage, &created->parts[i], error);
    }
    if (status == MORAINE_OK)
        *state = &created->common;
    else
        state_free(backend, &created->common);
    return status;
}

static void state_clear(mr_backend *backend, mr_state *state) {
    const pipeline *p = (pipeline *)backend;
    for (uint32_t i = 0; i < p->count; i++) {
        mr_backend *stage = bound(p, i);
        stage->ops->state_clear(stage, part_of(state, i));
    }
    state->capacity = 0;
}

static moraine_status state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error) {
    const pipeline *p = (pipeline *)backend;
    for (uint32_t i = 0; i < p->count && tokens > state->capacity; i++) {
        mr_backend *stage = bound(p, i);
        const moraine_status status = stage->ops->state_reserve(stage, part_of(state, i), tokens, error);
        if (status != MORAINE_OK) {
            for (uint32_t grown = 0; grown < i; grown++)
                mr_gpu_state_shrink(bound(p, grown), part_of(state, grown), state->capacity);
            return status;
        }
    }
    state->capacity = part_of(state, 0)->capacity;
    return MORAINE_OK;
}

static void state_keep(mr_backend *backend, mr_state *state, uint32_t rows) {
    const pipeline *p = (pipeline *)backend;
    for (uint32_t i = 0; i < p->count; i++) {
        mr_backend *stage = bound(p, i);
        stage->ops->state_accept(stage, part_of(state, i), rows);
    }
}

/* Each stage copies its own parts of the saved bytes. */
#define COPY_ON_EACH(operation, ...)                                                                         \
    const pipeline *p = (pipeline *)backend;                                                                 \
    for (uint32_t i = 0; i < p->count; i++) {                                                                \
        mr_backend *stage = bound(p, i);                                                                     \
        MR_TRY(stage->ops->operation(stage, part_of(state, i), __VA_ARGS__, error));                         \
    }                                                                                                        \
    return MORAINE_OK

static moraine_status checkpoint_save(mr_backend *backend, mr_state *state, void *to, moraine_error *error) {
    COPY_ON_EACH(checkpoint_save, to);
}

static moraine_status checkpoint_load(mr_backend *backend, mr_state *state, const void *from,
                                      moraine_error *error) {
    COPY_ON_EACH(checkpoint_load, from);
}

static moraine_status page_save(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                moraine_error *error) {
    COPY_ON_EACH(page_save, page, to);
}

static moraine_status page_load(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                moraine_error *error) {
    COPY_ON_EACH(page_load, page, from);
}

/* ---- Passes ---- */

/* The last micro-batch has all speculative rows, and a committed one. */
static uint32_t first_row_of(const pipeline *p, uint32_t ubatch) {
    const uint32_t rows = p->batch->rows, even = (uint32_t)((uint64_t)rows * ubatch / p->ubatches);
    return ubatch == p->ubatches ? rows : MR_MIN(even, rows - p->batch->segments[0].speculative - 1);
}

static uint32_t rows_of(const pipeline *p, uint32_t ubatch) {
    return first_row_of(p, ubatch + 1) - first_row_of(p, ubatch);
}

/* The row of the batch that is `row` of the last stage's micro-batch. */
static uint32_t batch_row(const pipeline *p, uint32_t row) {
    return first_row_of(p, p->step - (p->count - 1)) + row;
}

static void forward_logits(void *user, uint32_t row, const float *logits) {
    const pipeline *p = user;
    p->batch->on_logits(p->batch->user, batch_row(p, row), logits);
}

static bool forward_top_logits(void *user, uint32_t row, const mr_top_logits *top) {
    const pipeline *p = user;
    return p->batch->on_top_logits(p->batch->user, batch_row(p, row), top);
}

/* Narrows a batch of one segment to `rows` rows from `first` on. */
static void narrow(mr_batch *batch, mr_segment *segment, const mr_weights *weights, size_t first,
                   uint32_t rows) {
    if (first + rows < batch->rows)
        segment->speculative = 0;
    batch->rows = segment->rows = rows;
    segment->position += (uint32_t)first;
    batch->embeddings += first * weights->embedding.row_bytes;
    batch->rope += first;
    batch->block_rope += first;
    if (batch->vectors)
        batch->vectors += first * weights->dims.hidden_size;
    if (batch->ngram_rows)
        batch->ngram_rows += first * weights->dims.ngram_heads * weights->ngram.table.row_bytes;
}

/* Runs the micro-batch that stage `index` has in this step, if it has one. */
static moraine_status run_stage(void *context, uint32_t index, moraine_error *error) {
    pipeline *p = context;
    const uint32_t ubatch = p->step - index;
    if (ubatch >= p->ubatches)
        return MORAINE_OK;
    const uint32_t first = first_row_of(p, ubatch);
    mr_batch batch = *p->batch;
    mr_segment segments[MR_DECODE_ROWS] = {0};
    for (uint32_t i = 0; i < batch.segment_count; i++) {
        segments[i] = batch.segments[i];
        segments[i].state = part_of(segments[i].state, index);
    }
    batch.segments = segments;
    if (p->ubatches > 1)
        narrow(&batch, segments, p->backend.weights, first, rows_of(p, ubatch));

    batch.logit_count = 0;
    batch.logit_rows = p->logit_rows;
    batch.user = p;
    batch.read_ngram_rows = NULL; /* they have been */
    batch.on_logits = forward_logits;
    batch.on_top_logits = p->batch->on_top_logits ? forward_top_logits : NULL;
    for (uint32_t i = 0; index + 1 == p->count && i < p->batch->logit_count; i++)
        if (p->batch->logit_rows[i] - first < batch.rows)
            p->logit_rows[batch.logit_count++] = p->batch->logit_rows[i] - first;
    return mr_forward(bound(p, index), &batch, error);
}

/* The last stage makes the logits, so it stays on the caller's thread. */
static moraine_status run_step(pipeline *p, moraine_error *error) {
    if (p->ubatches == 1)
        return run_stage(p, p->step, error);
    mr_io_threads_start(p->threads, p->count - 1, run_stage, p);
    const moraine_status last = run_stage(p, p->count - 1, error);
    MR_TRY(mr_io_threads_wait(p->threads, p->count - 1, error));
    return last;
}

/* From the end, so that no stage receives streams before it has sent its own. */
static void send_streams(const pipeline *p) {
    for (uint32_t to = p->count - 1; to > 0; to--) {
        const uint32_t ubatch = p->step - (to - 1);
        if (ubatch < p->ubatches)
            mr_gpu_copy_streams(p->stages[to].backend, p->stages[to - 1].backend, rows_of(p, ubatch));
    }
}

static moraine_status begin(mr_backend *backend, const mr_batch *batch, bool *recorded,
                            moraine_error *error) {
    pipeline *p = (pipeline *)backend;
    const uint32_t ubatches = (uint32_t)mr_divide_up(batch->rows, p->ubatch_rows);
    if (!recorded)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "several GPUs run only whole passes: name one");
    if (!ubatches || batch->segment_count > (ubatches > 1 ? 1 : MR_DECODE_ROWS) ||
        (ubatches > 1 && batch->segments[0].speculative && p->ubatch_rows <= MR_DECODE_ROWS))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "several GPUs cannot run a pass of %u rows of %u sequences in micro-batches of %u",
                       batch->rows, batch->segment_count, p->ubatch_rows);
    p->batch = batch;
    p->ubatches = ubatches;
    *recorded = true;
    for (uint32_t i = 0; i < p->count; i++) {
        p->profiles[i].count = 0;
        p->stages[i].backend->profile = backend->profile ? &p->profiles[i] : NULL;
        p->stages[i].backend->interrupted = false;
    }
    return MORAINE_OK;
}

static void add_profile(mr_profile *to, const mr_profile *from) {
    for (const moraine_timing *timing = from->timings; timing < from->timings + from->count; timing++)
        for (uint64_t call = 0; call < timing->calls; call++)
            mr_profile_add(to, timing->name, timing->seconds / (double)timing->calls);
}

static moraine_status end(mr_backend *backend, moraine_error *error) {
    pipeline *p = (pipeline *)backend;
    moraine_status status = MORAINE_OK;
    /* Only the last stage has the MTP layer. */
    for (p->step = p->batch->draft ? p->count - 1 : 0;
         p->step < p->ubatches + p->count - 1 && (status = run_step(p, error)) == MORAINE_OK; p->step++)
        send_streams(p);
    for (uint32_t i = 0; i < p->count; i++) {
        backend->interrupted |= p->stages[i].backend->interrupted;
        add_profile(backend->profile, &p->profiles[i]);
    }
    return status;
}

/* ---- The pipeline ---- */

static void free_pipeline(mr_backend *backend) {
    mr_io_threads_free(((pipeline *)backend)->threads);
    free(backend);
}

moraine_status mr_pipeline_new(const mr_stage_backend *stages, uint32_t count, uint32_t ubatch_rows,
                               mr_backend **result, moraine_error *error) {
    static const mr_backend_ops ops = {
        .free = free_pipeline,
        .state_new = state_new,
        .state_free = state_free,
        .state_clear = state_clear,
        .state_reserve = state_reserve,
        .state_accept = state_keep,
        .checkpoint_save = checkpoint_save,
        .checkpoint_load = checkpoint_load,
        .page_save = page_save,
        .page_load = page_load,
        .begin = begin,
        .end = end,
    };
    pipeline *p = calloc(1, sizeof *p + ubatch_rows * sizeof *p->logit_rows);
    if (!p)
        return mr_fail_memory(error, "the pipeline of GPUs");
    const mr_backend *first = stages[0].backend;
    p->backend = (mr_backend){.ops = &ops, .weights = first->weights->whole, .saved = first->saved};
    p->count = count;
    p->ubatch_rows = ubatch_rows;
    memcpy(p->stages, stages, count * sizeof *stages);
    const moraine_status status = mr_io_threads_new(count - 1, &p->threads, error);
    if (status == MORAINE_OK)
        *result = &p->backend;
    else
        free(p);
    return status;
}
