/* Copies the dense (non-expert) matrices from the mapped files into one arena, and quantises the
 * hyper-connections on the way. */
#include "backend/cpu/dense.h"

#include "base/callbacks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PIECE_BYTES (64 * MR_MIB) /* between two reports of progress */

typedef struct copier {
    mr_cpu_arena *arena; /* without memory, it only measures */
    mr_thread_pool *pool;
    const moraine_options *callbacks;
    moraine_error *error;
} copier;

static moraine_status copy_matrix(const copier *c, mr_matrix *matrix) {
    const size_t start = c->arena->used, bytes = mr_matrix_bytes(matrix);
    uint8_t *copy = mr_cpu_arena_take(c->arena, bytes, 1);
    if (!copy || !bytes)
        return MORAINE_OK;
    for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
        MR_TRY(mr_progress(c->callbacks, "dense weights", start + done, c->arena->size, c->error));
        MR_TRY(mr_file_read(matrix->file, matrix->data + done, MR_MIN(PIECE_BYTES, bytes - done), copy + done,
                            c->error));
    }
    matrix->data = copy;
    matrix->file = NULL;
    return MORAINE_OK;
}

enum { Q8_VALUES = 32, Q8_BYTES = 2 + Q8_VALUES };

/* The scale is rounded up, so that no code passes 127 even where f16 has few digits left. */
static void quantize_block(const float *x, uint8_t *block) {
    float amax = 0;
    for (int i = 0; i < Q8_VALUES; i++)
        amax = fabsf(x[i]) > amax || isnan(x[i]) ? fabsf(x[i]) : amax;
    uint16_t half = mr_f32_to_f16(amax / 127);
    half += mr_f16_to_f32(half) < amax / 127;
    memcpy(block, &half, sizeof half);
    const float scale = mr_f16_to_f32(half);
    const bool has_codes = scale > 0 && isfinite(scale);
    for (int i = 0; i < Q8_VALUES; i++)
        block[2 + i] = has_codes ? (uint8_t)((int)(x[i] / scale + 128.5f) - 128) : 0;
}

typedef struct quantize_job {
    mr_matrix from;
    uint8_t *to;
} quantize_job;

static void quantize_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const quantize_job *job = context;
    const size_t blocks = job->from.cols / Q8_VALUES, from_bytes = mr_type_bytes(job->from.type, Q8_VALUES);
    for (size_t i = 0; i < blocks; i++) {
        float x[Q8_VALUES];
        mr_dequantize(job->from.type, job->from.data + row * job->from.row_bytes + i * from_bytes, Q8_VALUES,
                      x);
        quantize_block(x, job->to + (row * blocks + i) * Q8_BYTES);
    }
}

/* Copies floats as Q8_0, if their rows are whole blocks of it. */
static moraine_status copy_as_q8_0(const copier *c, mr_matrix *matrix) {
    if (!matrix->rows || mr_type_describe(matrix->type)->block_values > 1 || matrix->cols % Q8_VALUES)
        return copy_matrix(c, matrix);
    quantize_job job = {*matrix,
                        mr_cpu_arena_take(c->arena, matrix->rows, mr_type_bytes(MR_Q8_0, matrix->cols))};
    if (!job.to)
        return MORAINE_OK;
    uint8_t *floats = malloc(mr_matrix_bytes(matrix));
    if (!floats)
        return mr_fail_memory(c->error, "the hyper-connections");
    const moraine_status status =
        mr_file_read(matrix->file, matrix->data, mr_matrix_bytes(matrix), floats, c->error);
    if (status == MORAINE_OK) {
        job.from.data = floats;
        mr_thread_pool_run(c->pool, matrix->rows, quantize_row, &job);
        matrix->type = MR_Q8_0;
        matrix->row_bytes = mr_type_bytes(MR_Q8_0, matrix->cols);
        matrix->data = job.to;
        matrix->file = NULL;
    }
    free(floats);
    return status;
}

/* In BF16, down and up are 30% of the bytes that a token reads. Inject is too small to matter. */
static moraine_status copy_hc(const copier *c, mr_hc *hc) {
    MR_TRY(copy_as_q8_0(c, &hc->down));
    MR_TRY(copy_matrix(c, &hc->inject));
    return copy_as_q8_0(c, &hc->up);
}

/* In the order of their use, so that reading ahead leads on to the next. */
static moraine_status copy_layer(const copier *c, mr_layer *layer) {
    mr_attention *a = &layer->attention;
    mr_delta *d = &layer->delta;
    mr_moe *m = &layer->moe;
    mr_matrix *const first[] = {&a->q,   &a->k,    &a->v,     &a->index_q, &a->index_k, &a->out,
                                &d->qkv, &d->gate, &d->alpha, &d->beta,    &d->out};
    mr_matrix *const second[] = {&m->router, &m->shared_router, &m->shared[MR_GATE], &m->shared[MR_UP],
                                 &m->shared[MR_DOWN]};
    MR_TRY(copy_hc(c, &layer->attention_hc));
    for (size_t i = 0; i < MR_COUNT(first); i++)
        MR_TRY(copy_matrix(c, first[i]));
    MR_TRY(copy_hc(c, &layer->moe_hc));
    for (size_t i = 0; i < MR_COUNT(second); i++)
        MR_TRY(copy_matrix(c, second[i]));
    return MORAINE_OK;
}

static moraine_status copy_all(const copier *c, const mr_weights *weights, mr_weights *copy) {
    const uint32_t count = weights->dims.layers + weights->dims.mtp_layers;
    *copy = *weights;
    copy->layers = mr_cpu_arena_take(c->arena, count, sizeof *copy->layers);
    for (uint32_t i = 0; i < count; i++) {
        mr_layer layer = weights->layers[i];
        MR_TRY(copy_layer(c, &layer));
        if (copy->layers)
            copy->layers[i] = layer;
    }
    MR_TRY(copy_matrix(c, &copy->ngram.key));
    MR_TRY(copy_matrix(c, &copy->ngram.value));
    MR_TRY(copy_matrix(c, &copy->mtp.eh_proj));
    MR_TRY(copy_hc(c, &copy->mtp.output_hc));
    MR_TRY(copy_hc(c, &copy->output_hc));
    return copy_matrix(c, &copy->output);
}

static mr_cpu_arena measured(const mr_weights *weights) {
    mr_cpu_arena arena = {0};
    copy_all(&(copier){.arena = &arena}, weights, &(mr_weights){0});
    return arena;
}

uint64_t mr_cpu_dense_measure(const mr_weights *weights) {
    const mr_cpu_arena arena = measured(weights);
    return mr_cpu_arena_footprint(&arena);
}

moraine_status mr_cpu_dense_load(mr_cpu_dense *dense, const mr_weights *weights, mr_thread_pool *pool,
                                 const moraine_options *callbacks, moraine_error *error) {
    dense->arena = measured(weights);
    if (!mr_cpu_arena_allocate(&dense->arena))
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "out of RAM for %.0f MiB of dense weights: try --mmap-experts",
                       (double)dense->arena.size / MR_MIB);
    MR_TRY(copy_all(&(copier){&dense->arena, pool, callbacks, error}, weights, &dense->weights));
    return mr_progress(callbacks, "dense weights", dense->arena.size, dense->arena.size, error);
}

void mr_cpu_dense_free(mr_cpu_dense *dense) {
    mr_cpu_arena_free(&dense->arena);
}
