#include "engine/pipeline.h"

#include "backend/gpu/gpu.h"
#include "base/io_threads.h"
#include "model/forward.h"

#include <stdlib.h>
#include <string.h>

typedef struct chain_state {
    mr_state common;
    mr_state *parts[MORAINE_MOST_GPUS];
} chain_state;

typedef struct chain {
    mr_backend backend;
    uint32_t count, piece_rows;
    mr_stage_backend links[MORAINE_MOST_GPUS];
    mr_profile profiles[MORAINE_MOST_GPUS]; /* apart, as the links may run at the same time */
    mr_io_threads *drivers;                 /* of all links but the last */

    /* The pass. In each step, link i has piece `step - i`. */
    const mr_batch *batch;
    uint32_t pieces, step;
    uint32_t logit_rows[]; /* of the last link's piece */
} chain;

/* Link `index`, made usable from the calling thread. */
static mr_backend *bound(const chain *c, uint32_t index) {
    mr_device_bind(c->links[index].device);
    return c->links[index].backend;
}

static mr_state *part_of(mr_state *state, uint32_t index) {
    return ((chain_state *)state)->parts[index];
}

/* ---- States ---- */

static void state_free(mr_backend *backend, mr_state *state) {
    const chain *c = (chain *)backend;
    for (uint32_t i = 0; i < c->count && part_of(state, i); i++) {
        mr_backend *link = bound(c, i);
        link->ops->state_free(link, part_of(state, i));
    }
    free(state);
}

static moraine_status state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    const chain *c = (chain *)backend;
    chain_state *created = calloc(1, sizeof *created);
    if (!created)
        return mr_fail_memory(error, "a sequence");
    moraine_status status = MORAINE_OK;
    for (uint32_t i = 0; i < c->count && status == MORAINE_OK; i++) {
        mr_backend *link = bound(c, i);
        status = link->ops->state_new(link, &created->parts[i], error);
    }
    if (status == MORAINE_OK)
        *state = &created->common;
    else
        state_free(backend, &created->common);
    return status;
}

static void state_clear(mr_backend *backend, mr_state *state) {
    const chain *c = (chain *)backend;
    for (uint32_t i = 0; i < c->count; i++) {
        mr_backend *link = bound(c, i);
        link->ops->state_clear(link, part_of(state, i));
    }
    state->capacity = 0;
}

static moraine_status state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error) {
    const chain *c = (chain *)backend;
    for (uint32_t i = 0; i < c->count && tokens > state->capacity; i++) {
        mr_backend *link = bound(c, i);
        const moraine_status status = link->ops->state_reserve(link, part_of(state, i), tokens, error);
        if (status != MORAINE_OK) {
            for (uint32_t grown = 0; grown < i; grown++)
                mr_gpu_state_shrink(bound(c, grown), part_of(state, grown), state->capacity);
            return status;
        }
    }
    state->capacity = part_of(state, 0)->capacity;
    return MORAINE_OK;
}

static void state_keep(mr_backend *backend, mr_state *state, uint32_t rows) {
    const chain *c = (chain *)backend;
    for (uint32_t i = 0; i < c->count; i++) {
        mr_backend *link = bound(c, i);
        link->ops->state_accept(link, part_of(state, i), rows);
    }
}

/* Each link copies its own parts of the saved bytes. */
#define COPY_ON_EACH(operation, ...)                                                                         \
    const chain *c = (chain *)backend;                                                                       \
    for (uint32_t i = 0; i < c->count; i++) {                                                                \
        mr_backend *link = bound(c, i);                                                                      \
        MR_TRY(link->ops->operation(link, part_of(state, i), __VA_ARGS__, error));                           \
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

static uint32_t first_row_of(const chain *c, uint32_t piece) {
    return (uint32_t)((uint64_t)c->batch->rows * piece / c->pieces);
}

static uint32_t rows_of(const chain *c, uint32_t piece) {
    return first_row_of(c, piece + 1) - first_row_of(c, piece);
}

static void pass_logits_on(void *user, uint32_t row, const float *logits) {
    const chain *c = user;
    c->batch->on_logits(c->batch->user, first_row_of(c, c->step - (c->count - 1)) + row, logits);
}

/* Narrows a batch of one segment to `rows` rows from `first` on. */
static void narrow(mr_batch *batch, mr_segment *segment, const mr_weights *weights, size_t first,
                   uint32_t rows) {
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

/* Runs the piece that link `index` has in this step, if it has one. */
static moraine_status run_link(void *context, uint32_t index, moraine_error *error) {
    chain *c = context;
    const uint32_t piece = c->step - index;
    if (piece >= c->pieces)
        return MORAINE_OK;
    const uint32_t first = first_row_of(c, piece);
    mr_batch batch = *c->batch;
    mr_segment segments[MR_DECODE_ROWS] = {0};
    for (uint32_t i = 0; i < batch.segment_count; i++) {
        segments[i] = batch.segments[i];
        segments[i].state = part_of(segments[i].state, index);
    }
    batch.segments = segments;
    if (c->pieces > 1)
        narrow(&batch, segments, c->backend.weights, first, rows_of(c, piece));

    batch.logit_count = 0;
    batch.logit_rows = c->logit_rows;
    batch.user = c;
    batch.on_logits = pass_logits_on;
    for (uint32_t i = 0; index + 1 == c->count && i < c->batch->logit_count; i++)
        if (c->batch->logit_rows[i] - first < batch.rows)
            c->logit_rows[batch.logit_count++] = c->batch->logit_rows[i] - first;
    return mr_forward(bound(c, index), &batch, error);
}

/* The last link makes the logits, so it stays on the caller's thread. */
static moraine_status run_step(chain *c, moraine_error *error) {
    if (c->pieces == 1)
        return run_link(c, c->step, error);
    mr_io_threads_start(c->drivers, c->count - 1, run_link, c);
    const moraine_status last = run_link(c, c->count - 1, error);
    MR_TRY(mr_io_threads_wait(c->drivers, c->count - 1, error));
    return last;
}

/* From the end, so that no link gets streams before it has handed its own on. */
static void hand_on(const chain *c) {
    for (uint32_t to = c->count - 1; to > 0; to--) {
        const uint32_t piece = c->step - (to - 1);
        if (piece < c->pieces)
            mr_gpu_copy_streams(c->links[to].backend, c->links[to - 1].backend, rows_of(c, piece));
    }
}

static moraine_status begin(mr_backend *backend, const mr_batch *batch, bool *recorded,
                            moraine_error *error) {
    chain *c = (chain *)backend;
    const uint32_t pieces = (uint32_t)mr_divide_up(batch->rows, c->piece_rows);
    if (!recorded)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "several GPUs run only whole passes: name one");
    if (!pieces || batch->segment_count > (pieces > 1 ? 1 : MR_DECODE_ROWS) ||
        (pieces > 1 && batch->segments[0].speculative))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "several GPUs cannot run a pass of %u rows of %u sequences in pieces of %u",
                       batch->rows, batch->segment_count, c->piece_rows);
    c->batch = batch;
    c->pieces = pieces;
    *recorded = true;
    for (uint32_t i = 0; i < c->count; i++) {
        c->profiles[i].count = 0;
        c->links[i].backend->profile = backend->profile ? &c->profiles[i] : NULL;
        c->links[i].backend->interrupted = false;
    }
    return MORAINE_OK;
}

static void add_profile(mr_profile *to, const mr_profile *from) {
    for (const moraine_timing *timing = from->timings; timing < from->timings + from->count; timing++)
        for (uint64_t call = 0; call < timing->calls; call++)
            mr_profile_add(to, timing->name, timing->seconds / (double)timing->calls);
}

static moraine_status end(mr_backend *backend, moraine_error *error) {
    chain *c = (chain *)backend;
    moraine_status status = MORAINE_OK;
    /* The draft layer is the last link's alone. */
    for (c->step = c->batch->draft ? c->count - 1 : 0;
         c->step < c->pieces + c->count - 1 && (status = run_step(c, error)) == MORAINE_OK; c->step++)
        hand_on(c);
    for (uint32_t i = 0; i < c->count; i++) {
        backend->interrupted |= c->links[i].backend->interrupted;
        add_profile(backend->profile, &c->profiles[i]);
    }
    return status;
}

/* ---- The chain ---- */

static void free_chain(mr_backend *backend) {
    mr_io_threads_free(((chain *)backend)->drivers);
    free(backend);
}

moraine_status mr_pipeline_new(const mr_stage_backend *links, uint32_t count, uint32_t piece_rows,
                               mr_backend **result, moraine_error *error) {
    static const mr_backend_ops ops = {
        .free = free_chain,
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
    chain *c = calloc(1, sizeof *c + piece_rows * sizeof *c->logit_rows);
    if (!c)
        return mr_fail_memory(error, "the chain of GPUs");
    const mr_backend *first = links[0].backend;
    c->backend = (mr_backend){.ops = &ops, .weights = first->weights->whole, .saved = first->saved};
    c->count = count;
    c->piece_rows = piece_rows;
    memcpy(c->links, links, count * sizeof *links);
    const moraine_status status = mr_io_threads_new(count - 1, &c->drivers, error);
    if (status == MORAINE_OK)
        *result = &c->backend;
    else
        free(c);
    return status;
}
