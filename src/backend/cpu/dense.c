/* Copies the dense (non-expert) matrices from the mapped files into one arena. */
#include "backend/cpu/dense.h"

#include "base/callbacks.h"

#define PIECE_BYTES (64 * MR_MIB) /* between two reports of progress */

typedef struct copier {
    mr_cpu_arena *arena; /* without memory, it only measures */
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

static moraine_status copy_hc(const copier *c, mr_hc *hc) {
    MR_TRY(copy_matrix(c, &hc->down));
    MR_TRY(copy_matrix(c, &hc->inject));
    return copy_matrix(c, &hc->up);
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

moraine_status mr_cpu_dense_load(mr_cpu_dense *dense, const mr_weights *weights,
                                 const moraine_options *callbacks, moraine_error *error) {
    dense->arena = measured(weights);
    if (!mr_cpu_arena_allocate(&dense->arena))
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "out of RAM for %.0f MiB of dense weights: try --mmap-experts",
                       (double)dense->arena.size / MR_MIB);
    MR_TRY(copy_all(&(copier){&dense->arena, callbacks, error}, weights, &dense->weights));
    return mr_progress(callbacks, "dense weights", dense->arena.size, dense->arena.size, error);
}

void mr_cpu_dense_free(mr_cpu_dense *dense) {
    mr_cpu_arena_free(&dense->arena);
}
