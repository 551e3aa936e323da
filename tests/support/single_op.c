/* Runs one operation of a back end on given residual streams, and reads its results through the taps. */
#include "support/single_op.h"

#include "model/rope.h"
#include "support/testing.h"

#include <string.h>

enum { BLOCK_POSITION = 12 };

typedef struct run {
    const op_case *op_case;
    const op_result *routing;
    op_result result;
    mr_backend *backend;
    mr_segment segment;
} run;

uint32_t op_case_rows(const uint32_t *passes) {
    uint32_t rows = 0;
    while (*passes)
        rows += *passes++;
    return rows;
}

static op_result new_result(const op_case *t) {
    const mr_dims *dims = &t->weights->dims;
    op_result o = {.value_count = (size_t)MR_HC_STREAMS * dims->hidden_size};
    if (t->operation == OP_HC_PRE)
        o = (op_result){.value_count = dims->hidden_size, .weight_count = MR_HC_STREAMS};
    else if (t->operation == OP_LOGITS)
        o.value_count = dims->vocabulary;
    else if (t->operation == OP_MOE)
        o.weight_count = o.choice_count = dims->experts_used;
    else if (t->operation == OP_ATTENTION)
        o.choice_count = dims->index_blocks;
    size_t rows = (size_t)dims->layers * op_case_rows(t->passes);
    o.values = allocate(rows * o.value_count, sizeof *o.values);
    o.weights = allocate(rows * o.weight_count, sizeof *o.weights);
    o.choices = allocate(rows * o.choice_count, sizeof *o.choices);
    return o;
}

void op_result_free(op_result *result) {
    free(result->values);
    free(result->weights);
    free(result->choices);
}

static void run_layer(const run *r, uint32_t layer) {
    mr_backend *backend = r->backend;
    const mr_backend_ops *op = backend->ops;
    const op_result *o = &r->result;
    size_t first = (size_t)layer * op_case_rows(r->op_case->passes) + r->segment.position;
    size_t wide = (size_t)MR_HC_STREAMS * backend->weights->dims.hidden_size;
    const float *before = r->op_case->streams + r->segment.position * wide;
    float *values = o->values + first * o->value_count;

    op->set(backend, MR_TAP_STREAMS, before);
    switch (r->op_case->operation) {
    case OP_HC_PRE:
        op->hc_pre(backend, layer, MR_BEFORE_ATTENTION);
        op->get(backend, MR_TAP_INPUT, values);
        op->get(backend, MR_TAP_INJECT, o->weights + first * o->weight_count);
        return;
    case OP_LOGITS:
        op->logits(backend);
        return;
    case OP_DELTA:
        op->hc_pre(backend, layer, MR_BEFORE_ATTENTION);
        op->delta(backend, layer);
        break;
    case OP_ATTENTION:
        op->hc_pre(backend, layer, MR_BEFORE_ATTENTION);
        op->attention(backend, layer);
        op->get(backend, MR_TAP_BLOCKS, o->choices + first * o->choice_count);
        break;
    case OP_MOE:
        op->hc_pre(backend, layer, MR_BEFORE_MOE);
        if (r->routing)
            op->set(backend, MR_TAP_EXPERTS, r->routing->choices + first * o->choice_count);
        op->moe(backend, layer);
        op->get(backend, MR_TAP_EXPERTS, o->choices + first * o->choice_count);
        op->get(backend, MR_TAP_EXPERT_WEIGHTS, o->weights + first * o->weight_count);
        break;
    case OP_NGRAM:
        op->ngram(backend);
        break;
    }
    op->get(backend, MR_TAP_STREAMS, values);
    for (size_t i = 0; i < r->segment.rows * wide; i++)
        values[i] -= before[i];
}

static void keep_logits(void *user, uint32_t row, const float *logits) {
    const run *r = user;
    size_t count = r->result.value_count;
    memcpy(r->result.values + (r->segment.position + row) * count, logits, count * sizeof *logits);
}

/* `count` rows of a table, from row `first` on and round again after its last. */
static uint8_t *gather(const mr_matrix *table, size_t first, size_t count) {
    uint8_t *rows = allocate(count, table->row_bytes);
    for (size_t i = 0; i < count; i++)
        memcpy(rows + i * table->row_bytes, table->data + (first + i) % table->rows * table->row_bytes,
               table->row_bytes);
    return rows;
}

static void run_pass(run *r) {
    const mr_weights *weights = r->op_case->weights;
    const uint32_t rows = r->segment.rows, position = r->segment.position;
    const size_t heads = weights->dims.ngram_heads;
    uint8_t *embeddings = gather(&weights->embedding, position, rows);
    uint8_t *ngram_rows = gather(&weights->ngram.table, position * heads, rows * heads);
    mr_rope_angles *angles = allocate(2 * (size_t)rows, sizeof *angles);
    uint32_t *logit_rows = allocate(rows, sizeof *logit_rows);
    mr_rope_table rope_table;
    mr_rope_table_init(&rope_table, &weights->dims);
    for (uint32_t row = 0; row < rows; row++) {
        mr_rope_at(&rope_table, position + row, &angles[row]);
        mr_rope_at(&rope_table, BLOCK_POSITION, &angles[rows + row]);
        logit_rows[row] = row;
    }
    mr_batch batch = {
        .rows = rows,
        .segment_count = 1,
        .segments = &r->segment,
        .embeddings = embeddings,
        .ngram_rows = ngram_rows,
        .rope = angles,
        .block_rope = angles + rows,
        .logit_count = r->op_case->operation == OP_LOGITS ? rows : 0,
        .logit_rows = logit_rows,
        .user = r,
        .on_logits = keep_logits,
    };
    assert_ok(r->backend->ops->begin(r->backend, &batch, NULL, &error));
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++)
        run_layer(r, layer);
    assert_ok(r->backend->ops->end(r->backend, &error));
    free(embeddings);
    free(ngram_rows);
    free(angles);
    free(logit_rows);
}

op_result op_case_run(const suite_target *target, const op_case *t, const op_result *routing) {
    run r = {.op_case = t, .routing = routing, .result = new_result(t)};
    uint32_t rows = op_case_rows(t->passes);
    assert_ok(target->open(target->user, t->weights, rows, rows, &r.backend, &error));
    const mr_backend_ops *op = r.backend->ops;
    assert_ok(op->state_new(r.backend, &r.segment.state, &error));
    assert_ok(op->state_reserve(r.backend, r.segment.state, rows, &error));
    for (const uint32_t *pass = t->passes; *pass; r.segment.position += *pass++) {
        r.segment.rows = *pass;
        run_pass(&r);
    }
    op->state_free(r.backend, r.segment.state);
    if (target->close)
        target->close(target->user, r.backend);
    else
        op->free(r.backend);
    return r.result;
}
