/* Builds random weights of any shape in memory. */
#include "support/synthetic.h"

#include "support/testing.h"

#include <math.h>
#include <string.h>

/* Matrices repeat after this many blocks, which is quicker than drawing them all. It is a prime above any
 * number of rows, so no two rows are alike. */
enum { PERIOD = 16411, GAIN_SAMPLE = 8192 };

typedef struct synthetic_memory {
    struct synthetic_memory *next;
    mr_file file;
} synthetic_memory;

static const mr_file *new_file(synthetic *model, size_t bytes) {
    synthetic_memory *memory = allocate(1, sizeof *memory);
    assert_ok(mr_file_wrap(&memory->file, "synthetic weights", allocate(bytes, 1), bytes, &error));
    memory->next = model->memory;
    model->memory = memory;
    return &memory->file;
}

void synthetic_free(synthetic *model) {
    while (model->memory) {
        synthetic_memory *memory = model->memory;
        model->memory = memory->next;
        void *data = (void *)memory->file.data;
        mr_file_close(&memory->file);
        free(data);
        free(memory);
    }
}

float *synthetic_vector(synthetic *model, size_t count, float mean) {
    float *values = (float *)new_file(model, count * sizeof *values)->data;
    for (size_t i = 0; i < count; i++)
        values[i] = mean * (1 + random_normal(&model->seed) / 14);
    return values;
}

static const float *new_taps(synthetic *model, size_t channels, float spread) {
    float *taps = synthetic_vector(model, MR_CONV_TAPS * channels, spread);
    for (size_t i = 0; i < MR_CONV_TAPS * channels; i++)
        taps[i] *= random_normal(&model->seed);
    return taps;
}

static mr_matrix new_matrix(synthetic *model, mr_type type, uint32_t rows, uint32_t cols) {
    assert_int_equal(cols % mr_type_describe(type)->block_values, 0);
    size_t row_bytes = mr_type_bytes(type, cols);
    const mr_file *file = new_file(model, rows * row_bytes);
    return (mr_matrix){file->data, file, type, rows, cols, row_bytes, 0};
}

static size_t period_values(const mr_matrix *matrix) {
    return MR_MIN((size_t)PERIOD * mr_type_describe(matrix->type)->block_values,
                  (size_t)matrix->rows * matrix->cols);
}

static void repeat_period(const mr_matrix *matrix) {
    size_t period = mr_type_bytes(matrix->type, period_values(matrix)), bytes = mr_matrix_bytes(matrix);
    for (size_t at = period; at < bytes; at += period)
        memcpy((uint8_t *)matrix->data + at, matrix->data, MR_MIN(period, bytes - at));
}

mr_matrix synthetic_floats(synthetic *model, float gain, uint32_t rows, uint32_t cols) {
    mr_matrix matrix = new_matrix(model, MR_BF16, rows, cols);
    for (size_t i = 0; i < period_values(&matrix); i++) {
        float value = gain / sqrtf((float)cols) * random_normal(&model->seed);
        memcpy((uint8_t *)matrix.data + 2 * i, (const uint8_t *)&value + 2, 2);
    }
    repeat_period(&matrix);
    return matrix;
}

float synthetic_retype(synthetic *model, mr_matrix *matrix, mr_type type, random_scales scales) {
    *matrix = new_matrix(model, type, matrix->rows, matrix->cols);
    random_blocks(type, scales, period_values(matrix), (uint8_t *)matrix->data, &model->seed);
    repeat_period(matrix);

    float sample[GAIN_SAMPLE];
    size_t count = MR_MIN((size_t)GAIN_SAMPLE, period_values(matrix));
    mr_dequantize(type, matrix->data, count, sample);
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)sample[i] * sample[i];
    return (float)sqrt(squares / (double)count * matrix->cols);
}

void synthetic_retype_experts(synthetic *model, mr_moe *moe, int part, mr_type type, random_scales scales) {
    mr_matrix *matrix = &moe->routed[part];
    uint32_t rows = matrix->rows;
    matrix->rows *= model->weights.dims.experts;
    synthetic_retype(model, matrix, type, scales);
    matrix->rows = rows;
    moe->stride[part] = mr_matrix_bytes(matrix);
}

mr_hc synthetic_hc(synthetic *model, float norm) {
    uint32_t wide = MR_HC_STREAMS * model->weights.dims.hidden_size, rank = model->weights.dims.hc_rank;
    mr_hc hc = {.norm = synthetic_vector(model, wide, norm)};
    hc.down = synthetic_floats(model, MR_HC_STREAMS / norm, rank, wide);
    hc.up = synthetic_floats(model, 2, wide, rank);
    hc.inject = synthetic_floats(model, MR_HC_STREAMS / norm, MR_HC_STREAMS, wide);
    return hc;
}

static void fill_attention(synthetic *model, mr_attention *a) {
    const mr_dims *dims = &model->weights.dims;
    a->q = synthetic_floats(model, 1, 2 * dims->heads * MR_HEAD, dims->hidden_size);
    a->k = synthetic_floats(model, 1, dims->kv_heads * MR_HEAD, dims->hidden_size);
    a->v = synthetic_floats(model, 1, dims->kv_heads * MR_HEAD, dims->hidden_size);
    a->out = synthetic_floats(model, 1, dims->hidden_size, dims->heads * MR_HEAD);
    a->q_norm = synthetic_vector(model, MR_HEAD, 1);
    a->k_norm = synthetic_vector(model, MR_HEAD, 1);
    a->sparse = true;
    a->index_q = synthetic_floats(model, 1, dims->index_heads * MR_INDEX_HEAD, dims->hidden_size);
    a->index_k = synthetic_floats(model, 1, MR_INDEX_HEAD, dims->hidden_size);
    a->index_q_norm = synthetic_vector(model, MR_INDEX_HEAD, 1);
    a->index_k_norm = synthetic_vector(model, MR_INDEX_HEAD, 1);
}

static void fill_delta(synthetic *model, mr_delta *d) {
    const mr_dims *dims = &model->weights.dims;
    uint32_t heads = dims->value_heads, channels = (2 * dims->key_heads + heads) * MR_DELTA_HEAD;
    d->qkv = synthetic_floats(model, 1, channels, dims->hidden_size);
    d->gate = synthetic_floats(model, 1, heads * MR_DELTA_HEAD, dims->hidden_size);
    d->alpha = synthetic_floats(model, 1, heads, dims->hidden_size);
    d->beta = synthetic_floats(model, 1, heads, dims->hidden_size);
    d->out = synthetic_floats(model, 1, dims->hidden_size, heads * MR_DELTA_HEAD);
    /* Large taps leave q and k mostly positive, so q . k stays away from 0, where the norm magnifies errors.
     */
    d->conv = new_taps(model, channels, 2);
    d->a = synthetic_vector(model, heads, -0.1f);
    d->dt_bias = synthetic_vector(model, heads, -1);
    d->norm = synthetic_vector(model, MR_DELTA_HEAD, 1);
}

static void fill_moe(synthetic *model, mr_moe *moe) {
    const mr_dims *dims = &model->weights.dims;
    moe->router = synthetic_floats(model, 1, dims->experts, dims->hidden_size);
    moe->shared_router = synthetic_floats(model, 1, 1, dims->hidden_size);
    for (int part = MR_GATE; part <= MR_UP; part++) {
        moe->shared[part] = synthetic_floats(model, 1, dims->shared_width, dims->hidden_size);
        moe->routed[part] = synthetic_floats(model, 1, dims->expert_width, dims->hidden_size);
    }
    moe->shared[MR_DOWN] = synthetic_floats(model, 1, dims->hidden_size, dims->shared_width);
    moe->routed[MR_DOWN] = synthetic_floats(model, 1, dims->hidden_size, dims->expert_width);
}

static void fill_ngram(synthetic *model, mr_ngram_weights *ngram) {
    const mr_dims *dims = &model->weights.dims;
    uint32_t wide = MR_HC_STREAMS * dims->hidden_size, values = dims->ngram_heads * dims->ngram_width;
    ngram->table = synthetic_floats(model, sqrtf((float)dims->ngram_width),
                                    dims->vocabulary * dims->ngram_heads, dims->ngram_width);
    ngram->key = synthetic_floats(model, 1, wide, values);
    ngram->value = synthetic_floats(model, 1, dims->hidden_size, values);
    ngram->key_norm = synthetic_vector(model, wide, 1);
    ngram->query_norm = synthetic_vector(model, wide, 1);
    ngram->conv_norm = synthetic_vector(model, wide, 1);
    ngram->conv = new_taps(model, wide, 0.5f);
}

synthetic synthetic_new(mr_dims dims, bool attends) {
    dims.hc_count = MR_HC_STREAMS;
    *(attends ? &dims.attention_layers : &dims.delta_layers) = dims.layers;
    synthetic model = {.weights.dims = dims, .seed = 1};
    mr_weights *weights = &model.weights;
    weights->embedding =
        synthetic_floats(&model, sqrtf((float)dims.hidden_size), dims.vocabulary, dims.hidden_size);
    weights->output = synthetic_floats(&model, 1, dims.vocabulary, dims.hidden_size);
    fill_ngram(&model, &weights->ngram);

    mr_layer layer = {.attends = attends};
    weights->output_hc = layer.attention_hc = layer.moe_hc = synthetic_hc(&model, MR_HC_STREAMS);
    weights->output_hc.inject = (mr_matrix){0};
    if (attends)
        fill_attention(&model, &layer.attention);
    else
        fill_delta(&model, &layer.delta);
    fill_moe(&model, &layer.moe);
    weights->layers = (mr_layer *)new_file(&model, dims.layers * sizeof layer)->data;
    for (; layer.kind_index < dims.layers; layer.kind_index++)
        weights->layers[layer.kind_index] = layer;
    return model;
}
