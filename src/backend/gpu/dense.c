/* Loading the dense weights. One walk over them serves both to measure and to upload. */
#include "backend/gpu/dense.h"

#include "base/callbacks.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define STAGING_BYTES (16 * MR_MIB)
#define READ_BYTES MR_MIB
enum { SLACK = 16 }; /* kernels read a little past a matrix */

/* Lays the weights out one by one and, if it has a configuration, uploads them through two pinned buffers. */
typedef struct placer {
    mr_address next;
    mr_dense_sizes sizes;

    const mr_gpu_config *config;
    mr_stream *stream;
    mr_address base;
    uint64_t total, bounce_bytes;
    uint8_t *bounce;
    mr_address staging;
    mr_kernel *pack, *pack_hc;
    mr_event *uploaded[2];
    uint32_t turn;
    bool gathers; /* what is read of the output matrix is the draft head's rows */
    moraine_status status;
    moraine_error *error;
} placer;

typedef struct read_job {
    const mr_file *file;
    const uint8_t *source;
    uint8_t *destination;
    uint64_t bytes;
    atomic_flag failed;
    placer *p;
} read_job;

static void read_piece(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    read_job *r = context;
    uint64_t start = item * READ_BYTES;
    moraine_error error;
    const mr_weights *weights = r->p->config->weights;
    const uint64_t bytes = MR_MIN(READ_BYTES, r->bytes - start);
    moraine_status status =
        r->p->gathers ? mr_draft_head_read(weights, (uint64_t)(r->source - weights->output.data) + start,
                                           bytes, r->destination + start, &error)
                      : mr_file_read(r->file, r->source + start, bytes, r->destination + start, &error);
    if (status != MORAINE_OK && !atomic_flag_test_and_set(&r->failed))
        r->p->status = mr_fail(r->p->error, status, "%s", error.message);
}

static bool uploads(const placer *p) {
    return p->config && p->status == MORAINE_OK;
}

/* `file` maps `source`; without one, it is plain memory. */
static void upload(placer *p, mr_address to, const mr_file *file, const void *source, uint64_t bytes) {
    for (uint64_t done = 0; done < bytes && uploads(p); done += p->bounce_bytes, p->turn ^= 1) {
        read_job r = {file,
                      (const uint8_t *)source + done,
                      p->bounce + p->turn * p->bounce_bytes,
                      MR_MIN(p->bounce_bytes, bytes - done),
                      ATOMIC_FLAG_INIT,
                      p};
        mr_event_sync(p->uploaded[p->turn]);
        if (file)
            mr_thread_pool_run(p->config->threads, (uint32_t)mr_divide_up(r.bytes, READ_BYTES), read_piece,
                               &r);
        else
            memcpy(r.destination, r.source, r.bytes);
        mr_stream_upload(p->stream, to + done, r.destination, r.bytes);
        mr_event_record(p->uploaded[p->turn], p->stream);
    }
}

static void report_progress(placer *p) {
    if (uploads(p))
        p->status = mr_progress(p->config->callbacks, "dense weights", p->next - p->base, p->total, p->error);
}

/* `rows` rows of `width` values, each padded. */
static mr_address place_rows(placer *p, const float *values, size_t rows, uint32_t width) {
    const uint64_t bytes = mr_padded(width) * sizeof *values;
    mr_address address = mr_bump_alloc(&p->next, rows * bytes);
    for (size_t row = 0; row < rows; row++)
        upload(p, address + row * bytes, NULL, values + row * width, width * sizeof *values);
    return address;
}

static mr_address place_vector(placer *p, const float *values, size_t count) {
    mr_address address = mr_bump_alloc(&p->next, count * sizeof *values);
    upload(p, address, NULL, values, count * sizeof *values);
    return address;
}

/* The bytes of a packed tile; 0 for a type that is not packed. */
static uint32_t tile_bytes(const mr_matrix *matrix) {
#define MR_CHUNK_BYTES(name, bits, scale_bytes) [MR_##name] = (bits)*MR_K_CHUNK + (scale_bytes),
    static const uint32_t chunk_bytes[MR_TYPE_LIMIT] = {MR_K_PACKED_TYPES(MR_CHUNK_BYTES)};
#undef MR_CHUNK_BYTES
    return (uint32_t)mr_divide_up(matrix->cols, MR_K_CHUNK) * chunk_bytes[matrix->type];
}

static mr_k_matrix place_plain(placer *p, const mr_matrix *matrix) {
    mr_address data = mr_bump_alloc(&p->next, mr_matrix_bytes(matrix) + SLACK);
    upload(p, data, matrix->file, matrix->data, mr_matrix_bytes(matrix));
    return mr_matrix_at(matrix, data);
}

static mr_k_matrix place_packed(placer *p, const mr_matrix *matrix) {
    mr_k_pack pack = {.from = mr_matrix_at(matrix, p->staging), .tile_bytes = tile_bytes(matrix)};
    if (!pack.tile_bytes)
        return place_plain(p, matrix);
    mr_k_matrix placed = mr_matrix_at(
        matrix, mr_bump_alloc(&p->next, mr_divide_up(matrix->rows, MR_K_TILE) * pack.tile_bytes));
    placed.row_bytes = pack.tile_bytes;
    placed.layout = MR_K_PACKED;
    uint64_t tile_source_bytes = MR_K_TILE * matrix->row_bytes;
    p->sizes.staging =
        MR_MAX(p->sizes.staging, MR_MAX(tile_source_bytes, MR_MIN(mr_matrix_bytes(matrix), STAGING_BYTES)));
    for (uint32_t row = 0; row < matrix->rows && uploads(p); row += pack.from.rows) {
        pack.from.rows =
            (uint32_t)MR_MIN(matrix->rows - row, p->bounce_bytes / tile_source_bytes * MR_K_TILE);
        pack.to = placed.data + (uint64_t)row / MR_K_TILE * pack.tile_bytes;
        upload(p, p->staging, matrix->file, matrix->data + row * matrix->row_bytes,
               pack.from.rows * matrix->row_bytes);
        mr_grid tiles = {(uint32_t)mr_divide_up(pack.from.rows, MR_K_TILE), 1, 1};
        mr_stream_launch(p->stream, p->pack, tiles, MR_K_BLOCK_THREADS, 0, &pack, sizeof pack);
    }
    return placed;
}

/* A hyper-connection's matrix, as hc_weights.h has it: `to` gives its layout and its padded shape. */
static mr_k_matrix place_hc_matrix(placer *p, const mr_matrix *matrix, mr_k_matrix to, uint32_t hidden_size) {
    const uint32_t tile_rows = to.layout == MR_K_HC_UP ? MR_HC_STREAMS * MR_K_GROUP : MR_K_HC_DOWN_ROWS;
    to.type = MR_Q8_0;
    to.scale = 1;
    to.row_bytes = tile_rows * (uint32_t)mr_type_bytes(MR_Q8_0, to.cols);
    to.data = mr_bump_alloc(&p->next, mr_divide_up(to.rows, tile_rows) * to.row_bytes);
    p->sizes.staging = MR_MAX(p->sizes.staging, mr_matrix_bytes(matrix));
    upload(p, p->staging, matrix->file, matrix->data, mr_matrix_bytes(matrix));
    if (uploads(p)) {
        const mr_k_pack_hc pack = {mr_matrix_at(matrix, p->staging), to, hidden_size};
        const uint64_t groups = (uint64_t)to.rows * to.cols / MR_K_GROUP;
        const mr_grid grid = {(uint32_t)mr_divide_up(groups, MR_K_BLOCK_THREADS), 1, 1};
        mr_stream_launch(p->stream, p->pack_hc, grid, MR_K_BLOCK_THREADS, 0, &pack, sizeof pack);
    }
    return to;
}

static void add_matrix(const placer *p, mr_projection *projection, mr_k_matrix matrix) {
    const uint32_t i = projection->count++;
    projection->matrices[i] = matrix;
    projection->columns[i + 1] = projection->columns[i] + mr_padded(matrix.rows);
    projection->end = p->next;
}

static mr_projection place_projection(placer *p, uint32_t count, const mr_matrix *const *matrices) {
    mr_projection projection = {0};
    for (uint32_t i = 0; i < count; i++)
        add_matrix(p, &projection, place_packed(p, matrices[i]));
    return projection;
}

/* Also grows `*columns` to fit the projection's output. */
static mr_projection place_sized(placer *p, uint32_t *columns, uint32_t count,
                                 const mr_matrix *const *matrices) {
    mr_projection projection = place_projection(p, count, matrices);
    *columns = MR_MAX(*columns, projection.columns[count]);
    return projection;
}

static mr_dense_hc place_hc(placer *p, const mr_dims *dims, const mr_hc *hc) {
    const uint32_t hidden_size = dims->hidden_size, wide = MR_HC_STREAMS * mr_padded(hidden_size);
    mr_dense_hc placed = {.norm = place_rows(p, hc->norm, dims->hc_count, hidden_size)};
    if (!mr_has_hc(dims))
        return placed;
    const mr_matrix *down[] = {&hc->down, &hc->inject};
    for (size_t i = 0; i < MR_COUNT(down) && down[i]->rows; i++) {
        const mr_k_matrix shape = {.rows = down[i]->rows, .cols = wide, .layout = MR_K_HC_DOWN};
        add_matrix(p, &placed.down, place_hc_matrix(p, down[i], shape, hidden_size));
    }
    const mr_k_matrix shape = {.rows = wide, .cols = mr_padded(dims->hc_rank), .layout = MR_K_HC_UP};
    add_matrix(p, &placed.up, place_hc_matrix(p, &hc->up, shape, hidden_size));
    p->sizes.hc_columns = MR_MAX(p->sizes.hc_columns, placed.down.columns[placed.down.count]);
    return placed;
}

static void place_attention(placer *p, const mr_attention *a, mr_dense_layer *placed) {
    placed->in = place_sized(p, &p->sizes.attention_columns, a->sparse ? 5 : 3,
                             (const mr_matrix *[]){&a->q, &a->k, &a->v, &a->index_q, &a->index_k});
    placed->q_norm = place_vector(p, a->q_norm, MR_HEAD);
    placed->k_norm = place_vector(p, a->k_norm, MR_HEAD);
    if (a->sparse) {
        placed->index_q_norm = place_vector(p, a->index_q_norm, MR_INDEX_HEAD);
        placed->index_k_norm = place_vector(p, a->index_k_norm, MR_INDEX_HEAD);
    }
    placed->out = place_projection(p, 1, (const mr_matrix *[]){&a->out});
}

static void place_delta(placer *p, const mr_delta *d, mr_dense_layer *placed) {
    placed->in = place_sized(p, &p->sizes.delta_columns, 4,
                             (const mr_matrix *[]){&d->qkv, &d->gate, &d->alpha, &d->beta});
    placed->conv = place_vector(p, d->conv, (size_t)MR_CONV_TAPS * d->qkv.rows);
    placed->decay = place_vector(p, d->a, d->alpha.rows);
    placed->dt_bias = place_vector(p, d->dt_bias, d->alpha.rows);
    placed->norm = place_vector(p, d->norm, MR_DELTA_HEAD);
    placed->out = place_projection(p, 1, (const mr_matrix *[]){&d->out});
}

static mr_dense_layer place_layer(placer *p, const mr_dims *dims, const mr_layer *layer) {
    const mr_moe *moe = &layer->moe;
    mr_dense_layer placed = {0};
    placed.hc[MR_BEFORE_ATTENTION] = place_hc(p, dims, &layer->attention_hc);
    if (layer->attends)
        place_attention(p, &layer->attention, &placed);
    else
        place_delta(p, &layer->delta, &placed);
    placed.hc[MR_BEFORE_MOE] = place_hc(p, dims, &layer->moe_hc);
    const mr_matrix *in[] = {&moe->router, &moe->shared_router, &moe->shared[MR_GATE], &moe->shared[MR_UP]};
    const uint32_t first = dims->experts ? MR_MOE_ROUTER : MR_MOE_SHARED_GATE;
    placed.moe = place_sized(p, &p->sizes.moe_columns, MR_COUNT(in) - first, in + first);
    placed.shared_down = place_projection(p, 1, (const mr_matrix *[]){&moe->shared[MR_DOWN]});
    if (moe->scales)
        placed.expert_scales = place_vector(p, moe->scales, (size_t)MR_PARTS * moe->router.rows);
    if (layer->control_vector)
        placed.control_vector = place_rows(p, layer->control_vector, 1, dims->hidden_size);
    return placed;
}

static void place_mtp(placer *p, const mr_weights *weights, mr_dense *dense) {
    const mr_mtp_weights *mtp = &weights->mtp;
    const size_t width = weights->dims.hidden_size, bytes = width * sizeof(float);
    const uint64_t stride = mr_padded(2 * weights->dims.hidden_size) * sizeof(float);
    dense->mtp_input_norm = mr_bump_alloc(&p->next, weights->dims.hc_count * stride);
    for (size_t stream = 0; stream < weights->dims.hc_count; stream++) {
        mr_address to = dense->mtp_input_norm + stream * stride;
        upload(p, to, NULL, mtp->embedding_norm, bytes);
        upload(p, to + bytes, NULL, mtp->streams_norm + stream * width, bytes);
    }
    dense->mtp_input = place_projection(p, 1, (const mr_matrix *[]){&mtp->eh_proj});
    mr_dense_layer placed = place_layer(p, &weights->dims, &weights->layers[weights->dims.layers]);
    if (dense->layers)
        dense->layers[weights->dims.layers] = placed;
    dense->mtp_output_hc = place_hc(p, &weights->dims, &mtp->output_hc);

    const mr_matrix head = mr_draft_head(weights);
    p->gathers = true;
    dense->mtp_output = head.rows ? place_projection(p, 1, (const mr_matrix *[]){&head}) : dense->output;
    p->gathers = false;
}

static void place_ngram(placer *p, const mr_weights *weights, mr_dense *dense) {
    const mr_ngram_weights *ngram = &weights->ngram;
    size_t channels = (size_t)MR_HC_STREAMS * weights->dims.hidden_size;
    dense->ngram =
        place_sized(p, &p->sizes.ngram_columns, 2, (const mr_matrix *[]){&ngram->key, &ngram->value});
    dense->key_norm = place_vector(p, ngram->key_norm, channels);
    dense->query_norm = place_vector(p, ngram->query_norm, channels);
    dense->conv_norm = place_vector(p, ngram->conv_norm, channels);
    dense->conv = place_vector(p, ngram->conv, MR_CONV_TAPS * channels);
}

static void place_all(placer *p, const mr_weights *weights, mr_dense *dense) {
    if (weights->dims.ngram_heads)
        place_ngram(p, weights, dense);
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++) {
        mr_dense_layer placed = place_layer(p, &weights->dims, &weights->layers[layer]);
        if (dense->layers)
            dense->layers[layer] = placed;
        report_progress(p);
    }
    if (mr_has_next_stage(weights))
        return;
    dense->output_hc = place_hc(p, &weights->dims, &weights->output_hc);
    dense->output = place_projection(p, 1, (const mr_matrix *[]){&weights->output});
    if (weights->dims.mtp_layers)
        place_mtp(p, weights, dense);
    report_progress(p);
}

mr_dense_sizes mr_dense_measure(const mr_weights *weights) {
    placer p = {0};
    place_all(&p, weights, &(mr_dense){0});
    p.sizes.bytes = p.next;
    p.sizes.staging = mr_round_up(MR_MAX(p.sizes.staging, MR_MIN(STAGING_BYTES, p.next / 8)), 256);
    return p.sizes;
}

moraine_status mr_dense_load(const mr_gpu_config *config, mr_stream *stream, mr_dense *dense,
                             moraine_error *error) {
    mr_device *device = config->device;
    mr_dense_sizes sizes = mr_dense_measure(config->weights);
    dense->layers = calloc(mr_gpu_layers(&config->weights->dims), sizeof *dense->layers);
    if (!dense->layers)
        return mr_fail_memory(error, "the list of weights");
    MR_TRY(mr_device_alloc(device, sizes.bytes, "the dense weights", &dense->base, error));

    dense->end = dense->base + sizes.bytes;
    placer p = {
        .next = dense->base,
        .config = config,
        .stream = stream,
        .base = dense->base,
        .total = sizes.bytes,
        .bounce_bytes = sizes.staging,
        .pack = mr_device_kernel(device, "pack"),
        .pack_hc = mr_device_kernel(device, "pack_hc"),
        .uploaded = {mr_event_new(device, false), mr_event_new(device, false)},
        .error = error,
    };
    void *bounce = NULL;
    MR_TRY(mr_device_alloc_host(device, 2 * sizes.staging, "loading", &bounce, &(mr_address){0}, error));
    p.bounce = bounce;
    p.status = mr_device_alloc(device, sizes.staging + SLACK, "loading", &p.staging, error);
    mr_stream_zero(stream, dense->base, sizes.bytes);
    place_all(&p, config->weights, dense);
    mr_stream_sync(stream);
    mr_device_free(device, p.staging);
    mr_device_free_host(device, bounce);
    return p.status != MORAINE_OK ? p.status : mr_device_check(device, error);
}

void mr_dense_free(mr_dense *dense, mr_device *device) {
    mr_device_free(device, dense->base);
    free(dense->layers);
}
