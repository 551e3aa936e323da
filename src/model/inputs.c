/* Builds the batch of a pass from its sequences' tokens. */
#include "model/inputs.h"

#include "model/rope.h"
#include "model/row_reader.h"

#include <stdlib.h>
#include <string.h>

struct mr_inputs {
    const mr_model *model;
    uint32_t max_rows;
    mr_row_reader *reader;
    mr_rope_table rope_table;
    float *vectors; /* of the last batch, if it had a picture */
    /* For `max_rows` rows each, in the same allocation. */
    mr_segment *segments;
    mr_rope_angles *rope, *block_rope;
    uint32_t *logit_rows, *embedding_ids, *table_ids;
    uint8_t *embeddings, *ngram_rows;
};

static moraine_token hashed_id(const mr_ngram_hash *hash, moraine_token token) {
    return token < 0 ? hash->image_token : token;
}

void mr_ngram_rows(const mr_ngram_hash *hash, uint32_t heads, const moraine_token *tokens, uint32_t position,
                   uint32_t *rows) {
    uint32_t heads_per_order = heads / (MR_NGRAM - 1), head = 0;
    uint64_t mixed = (uint64_t)hashed_id(hash, tokens[position]) * hash->multipliers[0];
    bool cut = false; /* an n-gram does not reach past an end token, or the start */
    for (uint32_t back = 1; back < MR_NGRAM; back++) {
        cut = cut || back > position || tokens[position - back] == hash->end_token;
        mixed ^= (uint64_t)(cut ? hash->end_token : hashed_id(hash, tokens[position - back])) *
                 hash->multipliers[back];
        for (; head < back * heads_per_order; head++)
            rows[head] = (uint32_t)(hash->offsets[head] + mixed % hash->sizes[head]);
    }
}

/* ---- Memory ---- */

enum { LINE = 64 };

/* The next array of an allocation; without a `base`, only its size is counted. */
static void *carve(mr_inputs *base, size_t *used, size_t bytes) {
    void *array = base ? (uint8_t *)base + *used : NULL;
    *used += mr_round_up(bytes, LINE);
    return array;
}

/* Points the arrays of `inputs` into `base`, and returns the size of the whole. */
static size_t lay_out(const mr_weights *weights, size_t rows, mr_inputs *base, mr_inputs *inputs) {
    size_t used = mr_round_up(sizeof *inputs, LINE), table_rows = rows * weights->dims.ngram_heads;
    inputs->segments = carve(base, &used, rows * sizeof(mr_segment));
    inputs->rope = carve(base, &used, rows * sizeof(mr_rope_angles));
    inputs->block_rope = carve(base, &used, rows * sizeof(mr_rope_angles));
    inputs->logit_rows = carve(base, &used, rows * sizeof(uint32_t));
    inputs->embedding_ids = carve(base, &used, rows * sizeof(uint32_t));
    inputs->table_ids = carve(base, &used, table_rows * sizeof(uint32_t));
    inputs->embeddings = carve(base, &used, rows * weights->embedding.row_bytes);
    inputs->ngram_rows = carve(base, &used, table_rows * weights->ngram.table.row_bytes);
    return used;
}

static size_t own_bytes(const mr_weights *weights, uint32_t max_rows) {
    mr_inputs unused;
    return lay_out(weights, max_rows, NULL, &unused);
}

uint64_t mr_inputs_measure(const mr_model *model, uint32_t max_rows) {
    const mr_weights *weights = &model->weights;
    return own_bytes(weights, max_rows) +
           mr_row_reader_measure(&weights->ngram.table, (size_t)max_rows * weights->dims.ngram_heads);
}

moraine_status mr_inputs_new(const mr_model *model, uint32_t max_rows, mr_inputs **inputs,
                             moraine_error *error) {
    const mr_weights *weights = &model->weights;
    mr_row_reader *reader;
    *inputs = NULL;
    MR_TRY(mr_row_reader_new(&weights->ngram.table, (size_t)max_rows * weights->dims.ngram_heads, &reader,
                             error));
    mr_inputs *self = *inputs = calloc(1, own_bytes(weights, max_rows));
    if (!self) {
        mr_row_reader_free(reader);
        return mr_fail_memory(error, "the inputs of a pass");
    }
    self->model = model;
    self->max_rows = max_rows;
    self->reader = reader;
    mr_rope_table_init(&self->rope_table, &weights->dims);
    lay_out(weights, max_rows, self, self);
    return MORAINE_OK;
}

void mr_inputs_free(mr_inputs *inputs) {
    if (!inputs)
        return;
    mr_row_reader_free(inputs->reader);
    free(inputs->vectors);
    free(inputs);
}

void mr_inputs_share(mr_inputs *inputs, mr_thread_pool *pool) {
    mr_row_reader_share(inputs->reader, pool);
}

/* ---- Batches ---- */

static void hash_row(mr_inputs *inputs, const mr_span *span, uint32_t position, size_t row) {
    uint32_t heads = inputs->model->weights.dims.ngram_heads;
    mr_ngram_rows(&inputs->model->hash, heads, span->tokens, position, inputs->table_ids + row * heads);
}

/* The last picture that starts at or before `token`, or NULL. */
static const mr_picture_span *latest_picture(const mr_span *span, uint32_t token) {
    uint32_t count = span->picture_count;
    while (count && span->pictures[count - 1].first > token)
        count--;
    return count ? &span->pictures[count - 1] : NULL;
}

static void rope_angles(mr_inputs *inputs, const mr_span *span, uint32_t token, mr_rope_angles *angles) {
    const mr_picture_span *picture = latest_picture(span, token);
    if (picture && token < mr_picture_span_end(picture))
        mr_rope_in_picture(&inputs->rope_table, picture->rope_position,
                           (token - picture->first) / picture->columns,
                           (token - picture->first) % picture->columns, angles);
    else
        mr_rope_at(&inputs->rope_table, mr_rope_position_after(picture, token), angles);
}

static void add_span(mr_inputs *inputs, const mr_span *span, mr_batch *batch) {
    inputs->segments[batch->segment_count++] = (mr_segment){.state = span->state,
                                                            .first_row = batch->rows,
                                                            .rows = span->rows,
                                                            .position = span->position,
                                                            .speculative = span->speculative,
                                                            .joint_rms = span->joint_rms,
                                                            .chained = span->chained};
    for (uint32_t i = 0; i < span->rows; i++) {
        uint32_t row = batch->rows++, position = span->position + i;
        inputs->embedding_ids[row] = (uint32_t)MR_MAX(span->tokens[position], 0);
        if (!batch->draft)
            hash_row(inputs, span, position, row);
        rope_angles(inputs, span, position, &inputs->rope[row]);
        if ((position + 1) % MR_INDEX_BLOCK == 0)
            rope_angles(inputs, span, position + 1 - MR_INDEX_BLOCK, &inputs->block_rope[row]);
        if (span->rows - i <= span->logits)
            inputs->logit_rows[batch->logit_count++] = row;
    }
}

/* Starts on the table rows of as many upcoming tokens as one pass can take. */
static void read_ahead(mr_inputs *inputs, const mr_span *spans, uint32_t span_count) {
    size_t rows = 0;
    for (const mr_span *span = spans; span < spans + span_count; span++)
        for (uint32_t i = 0; i < span->upcoming && rows < inputs->max_rows; i++)
            hash_row(inputs, span, span->position + span->rows + i, rows++);
    mr_row_reader_read_ahead(inputs->reader, inputs->table_ids,
                             rows * inputs->model->weights.dims.ngram_heads);
}

static moraine_status check_span(const mr_inputs *inputs, const mr_span *span, const mr_batch *batch,
                                 moraine_error *error) {
    if (span->rows == 0 || span->rows > inputs->max_rows - batch->rows)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a pass of at most %u rows cannot take a span of %u after %u others", inputs->max_rows,
                       span->rows, batch->rows);
    if (span->speculative >= MR_MIN(span->rows, MR_DECODE_ROWS))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a span of %u rows cannot have %u speculative ones",
                       span->rows, span->speculative);
    if (batch->draft && (span->rows != 1 || span->position == 0))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a draft pass takes one row after at least one token, not %u after %u", span->rows,
                       span->position);
    return MORAINE_OK;
}

static bool shows_picture(const mr_span *span) {
    const mr_picture_span *picture = latest_picture(span, span->position + span->rows - 1);
    return picture && mr_picture_span_end(picture) > span->position;
}

/* Gives every row's embedding as floats. */
static moraine_status add_vectors(mr_inputs *inputs, const mr_span *spans, mr_batch *batch,
                                  moraine_error *error) {
    const mr_matrix *table = &inputs->model->weights.embedding;
    const size_t hidden_size = table->cols;
    batch->vectors = inputs->vectors = malloc(batch->rows * hidden_size * sizeof(float));
    if (!inputs->vectors)
        return mr_fail_memory(error, "the inputs of a pass with an image");
    size_t row = 0;
    for (const mr_span *span = spans; span < spans + batch->segment_count; span++) {
        for (uint32_t token = span->position; token < span->position + span->rows; token++, row++) {
            const mr_picture_span *picture = latest_picture(span, token);
            float *out = inputs->vectors + row * hidden_size;
            if (picture && token < mr_picture_span_end(picture))
                memcpy(out, picture->vectors + (token - picture->first) * hidden_size,
                       hidden_size * sizeof *out);
            else
                mr_dequantize(table->type, inputs->embeddings + row * table->row_bytes, hidden_size, out);
        }
    }
    return MORAINE_OK;
}

/* All but the n-gram rows. */
static moraine_status build(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                            moraine_error *error) {
    batch->rows = batch->segment_count = batch->logit_count = 0;
    batch->segments = inputs->segments;
    batch->embeddings = inputs->embeddings;
    batch->ngram_rows = batch->draft ? NULL : inputs->ngram_rows;
    batch->rope = inputs->rope;
    batch->block_rope = inputs->block_rope;
    batch->logit_rows = inputs->logit_rows;
    free(inputs->vectors);
    batch->vectors = inputs->vectors = NULL;
    bool has_picture = false;
    for (const mr_span *span = spans; span < spans + span_count; span++) {
        MR_TRY(check_span(inputs, span, batch, error));
        add_span(inputs, span, batch);
        has_picture |= shows_picture(span);
    }
    MR_TRY(mr_row_reader_read(inputs->reader, &inputs->model->weights.embedding, inputs->embedding_ids,
                              batch->rows, inputs->embeddings, error));
    return has_picture ? add_vectors(inputs, spans, batch, error) : MORAINE_OK;
}

moraine_status mr_inputs_begin(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                               moraine_error *error) {
    batch->draft = false;
    MR_TRY(build(inputs, spans, span_count, batch, error));
    mr_row_reader_expect(inputs->reader, inputs->table_ids,
                         (size_t)batch->rows * inputs->model->weights.dims.ngram_heads);
    return MORAINE_OK;
}

moraine_status mr_inputs_finish(mr_inputs *inputs, const mr_span *spans, const mr_batch *batch,
                                moraine_error *error) {
    const mr_weights *weights = &inputs->model->weights;
    MR_TRY(mr_row_reader_read(inputs->reader, &weights->ngram.table, inputs->table_ids,
                              (size_t)batch->rows * weights->dims.ngram_heads, inputs->ngram_rows, error));
    read_ahead(inputs, spans, batch->segment_count);
    return MORAINE_OK;
}

moraine_status mr_inputs_build(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                               moraine_error *error) {
    MR_TRY(mr_inputs_begin(inputs, spans, span_count, batch, error));
    return mr_inputs_finish(inputs, spans, batch, error);
}

moraine_status mr_inputs_build_draft(mr_inputs *inputs, const mr_span *spans, uint32_t span_count,
                                     mr_batch *batch, moraine_error *error) {
    if (!inputs->model->weights.dims.mtp_layers)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a draft pass needs a model with an MTP layer");
    batch->draft = true;
    return build(inputs, spans, span_count, batch, error);
}
