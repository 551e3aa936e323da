/* The suite's checks of single operations. */
#include "support/golden.h"
#include "support/metrics.h"
#include "support/runner.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>

#define EXACT_LIMIT 1e-3
#define ROUNDED_LIMIT 0.03        /* of what an operation adds to the streams */
#define ROUNDED_WEIGHT_LIMIT 0.03 /* of an expert's weight, which is at most 1 */

/* STEP_ATTENTION is DeltaNet in the layers that have it. */
typedef enum step_kind { STEP_NGRAM, STEP_ATTENTION, STEP_MOE } step_kind;

/* An operation, and what is expected after it. */
typedef struct step {
    step_kind kind;
    uint32_t layer;
    float *streams;
    int32_t *experts; /* these two after STEP_MOE */
    float *weights;
    uint32_t *blocks; /* after sparse attention, if they are known */
} step;

typedef struct trace {
    moraine_token *tokens;
    uint32_t rows, count;
    step *steps;
} trace;

static trace list_steps(const mr_dims *dims, moraine_token *tokens, uint32_t rows) {
    trace t = {.rows = rows, .steps = allocate(2 * dims->layers + 1, sizeof(step))};
    t.tokens = tokens;
    for (uint32_t layer = 0; layer < dims->layers; layer++)
        for (step_kind kind = layer == dims->ngram_layer ? STEP_NGRAM : STEP_ATTENTION; kind <= STEP_MOE;
             kind++)
            t.steps[t.count++] = (step){.kind = kind, .layer = layer};
    return t;
}

static void free_step(step *s) {
    free(s->streams);
    free(s->experts);
    free(s->weights);
    free(s->blocks);
}

static void free_trace(trace *t) {
    for (uint32_t i = 0; i < t->count; i++)
        free_step(&t->steps[i]);
    free(t->steps);
    free(t->tokens);
}

static void *take_tap(const runner *r, mr_tap tap, size_t values) {
    void *out = allocate(values, sizeof(float));
    r->backend->ops->get(r->backend, tap, out);
    return out;
}

/* Runs the operation and fills in the rest of the step. */
static void run_step(const runner *r, uint32_t rows, step *s) {
    mr_backend *backend = r->backend;
    const mr_backend_ops *op = backend->ops;
    if (s->kind == STEP_NGRAM) {
        op->ngram(backend);
    } else if (s->kind == STEP_ATTENTION) {
        const mr_layer *layer = &backend->weights->layers[s->layer];
        op->hc_pre(backend, s->layer, MR_BEFORE_ATTENTION);
        (layer->attends ? op->attention : op->delta)(backend, s->layer);
        if (layer->attends && layer->attention.sparse)
            s->blocks = take_tap(r, MR_TAP_BLOCKS, (size_t)rows * r->dims->index_blocks);
    } else {
        op->hc_pre(backend, s->layer, MR_BEFORE_MOE);
        op->moe(backend, s->layer);
        if (backend->weights->layers[s->layer].control_vector)
            op->steer(backend, s->layer);
        s->experts = take_tap(r, MR_TAP_EXPERTS, (size_t)rows * r->dims->experts_used);
        s->weights = take_tap(r, MR_TAP_EXPERT_WEIGHTS, (size_t)rows * r->dims->experts_used);
    }
    s->streams = take_tap(r, MR_TAP_STREAMS, (size_t)rows * r->dims->hc_count * r->dims->hidden_size);
}

static void begin_pass(runner *r, const trace *t, mr_batch *batch) {
    *batch = runner_batch(r, &(mr_span){.state = r->states[0], .tokens = t->tokens, .rows = t->rows}, 1);
    assert_ok(r->backend->ops->begin(r->backend, batch, NULL, &error));
    r->backend->ops->embed(r->backend);
}

static void compare_exactly(const mr_dims *dims, uint32_t rows, const step *got, const step *expected,
                            const char *name) {
    assert_at_most(largest_difference(got->streams, expected->streams,
                                      (size_t)rows * dims->hc_count * dims->hidden_size),
                   EXACT_LIMIT, "the streams after %s", name);
    if (got->kind != STEP_MOE)
        return;
    size_t picks = (size_t)rows * dims->experts_used;
    assert_memory_equal(got->experts, expected->experts, picks * sizeof *got->experts);
    assert_at_most(largest_difference(got->weights, expected->weights, picks), EXACT_LIMIT,
                   "the experts' weights in %s", name);
}

/* Whether a row chose the same experts, in any order. If so, their weights must be close. */
static bool routes_alike(const mr_dims *dims, size_t row, const step *got, const step *expected) {
    size_t first = row * dims->experts_used;
    float weights[MR_MAX_USED];
    for (size_t i = 0; i < dims->experts_used; i++) {
        size_t j = 0;
        while (j < dims->experts_used && got->experts[first + j] != expected->experts[first + i])
            j++;
        if (j == dims->experts_used)
            return false;
        weights[i] = got->weights[first + j];
    }
    assert_at_most(largest_difference(weights, expected->weights + first, dims->experts_used),
                   ROUNDED_WEIGHT_LIMIT, "the experts' weights in layer %u, row %zu", got->layer, row);
    return true;
}

/* Whether a row, which is also its position, attended to the same blocks. */
static bool selects_alike(const mr_dims *dims, size_t row, const step *got, const step *expected) {
    size_t count = dims->index_blocks;
    return (row + 1) / MR_INDEX_BLOCK <= count ||
           memcmp(got->blocks + row * count, expected->blocks + row * count, count * sizeof(uint32_t)) == 0;
}

/* Compares what the operation added to `before`. A row whose experts or blocks flipped at a near-tie says
 * nothing; few may. */
static void compare_rounded(const mr_dims *dims, uint32_t rows, const float *before, const step *got,
                            const step *expected, const char *name) {
    size_t wide = (size_t)dims->hc_count * dims->hidden_size;
    float *got_added = allocate(rows * wide, sizeof(float));
    float *expected_added = allocate(rows * wide, sizeof(float));
    uint32_t flipped = 0;
    for (size_t row = 0; row < rows; row++) {
        if (got->kind == STEP_MOE ? !routes_alike(dims, row, got, expected)
                                  : expected->blocks && !selects_alike(dims, row, got, expected)) {
            flipped++;
            continue;
        }
        for (size_t i = row * wide; i < (row + 1) * wide; i++) {
            got_added[i] = got->streams[i] - before[i];
            expected_added[i] = expected->streams[i] - before[i];
        }
    }
    assert_at_most(flipped, 1 + rows / (got->kind == STEP_MOE ? 5.0 : 20.0),
                   "rows with other experts or blocks in %s", name);
    assert_at_most(relative_error(got_added, expected_added, rows * wide), ROUNDED_LIMIT, "the error of %s",
                   name);
    free(got_added);
    free(expected_added);
}

static void follow_trace(const suite_target *target, suite_model model, const trace *t) {
    runner r = runner_open(target, model, t->rows, t->rows);
    mr_batch batch = {0};
    begin_pass(&r, t, &batch);
    float *embedded = take_tap(&r, MR_TAP_STREAMS, (size_t)t->rows * r.dims->hc_count * r.dims->hidden_size);
    const float *before = embedded;
    for (const step *expected = t->steps; expected < t->steps + t->count; expected++) {
        static const char *const kinds[] = {"the n-gram table", "attention or DeltaNet", "the MoE"};
        char name[64];
        snprintf(name, sizeof name, "%s of layer %u", kinds[expected->kind], expected->layer);
        step got = {.kind = expected->kind, .layer = expected->layer};
        run_step(&r, t->rows, &got);
        if (target->tolerance == SUITE_EXACT) {
            compare_exactly(r.dims, t->rows, &got, expected, name);
        } else {
            compare_rounded(r.dims, t->rows, before, &got, expected, name);
            r.backend->ops->set(r.backend, MR_TAP_STREAMS, expected->streams);
        }
        before = expected->streams;
        free_step(&got);
    }
    assert_ok(r.backend->ops->end(r.backend, &error));
    free(embedded);
    runner_close(&r);
}

static void check_golden_layers(const suite_target *target, suite_model model) {
    const mr_dims *dims = &runner_model(model)->weights.dims;
    json_object *cases = golden_load("layers");
    json_object *golden = golden_case(cases, suite_pico_label(model));
    size_t rows = 0;
    moraine_token *tokens = golden_integers(golden_field(golden, "tokens"), &rows);
    trace t = list_steps(dims, tokens, (uint32_t)rows);
    for (step *s = t.steps; s < t.steps + t.count; s++) {
        char key[32];
        snprintf(key, sizeof key, "layer_%u", s->layer);
        json_object *layer = golden_field(golden, key);
        if (s->kind == STEP_NGRAM) {
            s->streams = golden_floats(golden_field(golden, "after_ngram"), NULL);
        } else if (s->kind == STEP_ATTENTION) {
            s->streams = golden_floats(golden_field(layer, "after_attention"), NULL);
        } else {
            s->streams = golden_floats(golden_field(layer, "after_experts"), NULL);
            s->experts = golden_integers(golden_field(layer, "experts"), NULL);
            s->weights = golden_floats(golden_field(layer, "expert_weights"), NULL);
        }
    }
    json_object_put(cases);
    follow_trace(target, model, &t);
    free_trace(&t);
}

void suite_golden_layers(const suite_target *target) {
    check_golden_layers(target, SUITE_PICO);
    check_golden_layers(target, SUITE_PICO_BF16);
}

void suite_layers(const suite_target *target, suite_model model, uint32_t rows) {
    runner_cpu cpu = {.level = MR_CPU_REFERENCE, .threads = 1};
    suite_target reference = runner_cpu_target(&cpu);
    runner r = runner_open(&reference, model, rows, rows);
    trace t = list_steps(r.dims, runner_tokens(&r, rows, rows), rows);
    mr_batch batch = {0};
    begin_pass(&r, &t, &batch);
    for (step *s = t.steps; s < t.steps + t.count; s++)
        run_step(&r, rows, s);
    assert_ok(r.backend->ops->end(r.backend, &error));
    runner_close(&r);

    follow_trace(target, model, &t);
    free_trace(&t);
}
