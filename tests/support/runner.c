/* Opens the suite's models, and runs their passes on a back end. */
#include "support/runner.h"

#include "model/control_vectors.h"
#include "model/forward.h"
#include "support/metrics.h"
#include "support/pico_bf16.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PICO MR_SOURCE_DIR "/models/pico"

static moraine_status add_control_vector(mr_model *model, suite_model mode, const char *path,
                                         moraine_error *error) {
    const bool project = mode == SUITE_PROJECTED;
    const float scale = project ? 0.75F : -2.5F; /* as in tools/pico/make_qwen35_golden.py */
    return mr_model_steer(
        model, &(moraine_steering){.paths = &path, .scales = &scale, .count = 1, .project = project}, error);
}

/* Has a script of tests/tools write a GGUF file. That is opened as the model if `part` is 0, and otherwise
 * added to it as that part. The file is deleted at once; the model keeps it open. */
static void open_generated(const char *script, const char *argument, suite_model part, mr_model **model) {
    const char *folder = getenv("TMPDIR");
    char path[1024];
    snprintf(path, sizeof path, "%s/moraine-model-XXXXXX.gguf", folder ? folder : "/tmp");
    int descriptor = mkstemps(path, sizeof ".gguf" - 1);
    if (descriptor < 0)
        fail_with("cannot create %s", path);
    close(descriptor);

    moraine_error error = {.message = "the script failed"};
    bool opened = run_tool(script, argument, path) &&
                  (!part               ? mr_model_open(path, model, &error)
                   : part == SUITE_MTP ? mr_model_add_mtp(*model, path, &error)
                                       : add_control_vector(*model, part, path, &error)) == MORAINE_OK;
    unlink(path);
    if (!opened)
        fail_with("%s %s: %s", script, argument, error.message);
}

static void open_random(char letter, suite_model part, mr_model **model) {
    char variant[16];
    snprintf(variant, sizeof variant, "%c%s", letter, !part ? "" : part == SUITE_MTP ? "-mtp" : "-control");
    open_generated("random_model.py", variant, part, model);
}

const mr_model *runner_model(suite_model model) {
    static mr_model *models[2 * SUITE_PROJECTED];
    mr_model **opened = &models[model];
    if (*opened)
        return *opened;
    suite_model plain = suite_without_mtp(model);
    if (plain >= SUITE_RANDOM_A) {
        char letter = (char)('a' + plain - SUITE_RANDOM_A);
        open_random(letter, 0, opened);
        if (model & SUITE_MTP && (*opened)->weights.dims.arch != MR_ARCH_QWEN4EXP)
            assert_ok(mr_model_add_mtp(*opened, NULL, &error));
        else if (model & SUITE_MTP)
            open_random(letter, SUITE_MTP, opened);
        if (model >= SUITE_ADDED)
            open_random(letter, model & (SUITE_ADDED | SUITE_PROJECTED), opened);
        return *opened;
    }
    if (plain == SUITE_PICO_BF16)
        *opened = pico_bf16_open();
    else
        assert_ok(mr_model_open(NULL, opened, &error));
    if (model & SUITE_STANDALONE_MTP)
        open_generated("standalone_mtp.py", PICO, SUITE_MTP, opened);
    else if (model & SUITE_MTP)
        assert_ok(mr_model_add_mtp(*opened, PICO "/mtp-pico-shared-Q4_K_M.gguf", &error));
    return *opened;
}

static moraine_status open_cpu(void *user, const mr_weights *weights, uint32_t max_rows, uint32_t max_context,
                               mr_backend **backend, moraine_error *error) {
    (void)max_context;
    runner_cpu *cpu = user;
    MR_TRY(mr_thread_pool_new(cpu->threads, &cpu->pool, error));
    return mr_cpu_new(weights, cpu->level, cpu->kv, cpu->pool, max_rows, backend, error);
}

static void close_cpu(void *user, mr_backend *backend) {
    backend->ops->free(backend);
    mr_thread_pool_free(((runner_cpu *)user)->pool);
}

suite_target runner_cpu_target(runner_cpu *cpu) {
    bool exact = cpu->level == MR_CPU_REFERENCE && cpu->kv != MORAINE_KV_INT8;
    return (suite_target){exact ? SUITE_EXACT : SUITE_ROUNDED, cpu, open_cpu, close_cpu};
}

runner runner_open(const suite_target *target, suite_model model, uint32_t max_rows, uint32_t max_context) {
    const mr_model *opened = runner_model(model);
    runner r = {.target = target, .dims = &opened->weights.dims};
    assert_ok(target->open(target->user, &opened->weights, max_rows, max_context, &r.backend, &error));
    assert_ok(mr_inputs_new(opened, max_rows, &r.inputs, &error));
    for (size_t i = 0; i < MR_COUNT(r.states); i++)
        assert_ok(r.backend->ops->state_new(r.backend, &r.states[i], &error));
    return r;
}

void runner_close(runner *r) {
    for (size_t i = 0; i < MR_COUNT(r->states); i++)
        r->backend->ops->state_free(r->backend, r->states[i]);
    mr_inputs_free(r->inputs);
    if (r->target->close)
        r->target->close(r->target->user, r->backend);
    else
        r->backend->ops->free(r->backend);
}

static mr_batch build(runner *r, const mr_span *spans, uint32_t count, bool mtp) {
    for (const mr_span *span = spans; span < spans + count; span++)
        assert_ok(
            r->backend->ops->state_reserve(r->backend, span->state, span->position + span->rows, &error));
    mr_batch batch = {0};
    assert_ok((mtp ? mr_inputs_build_draft : mr_inputs_build)(r->inputs, spans, count, &batch, &error));
    return batch;
}

mr_batch runner_batch(runner *r, const mr_span *spans, uint32_t count) {
    return build(r, spans, count, false);
}

mr_batch runner_mtp_batch(runner *r, const mr_span *spans, uint32_t count) {
    return build(r, spans, count, true);
}

typedef struct collector {
    const mr_batch *batch;
    float *logits;
    size_t vocabulary;
    uint32_t count;
} collector;

static void collect(void *user, uint32_t row, const float *logits) {
    collector *into = user;
    assert_true(into->count < into->batch->logit_count);
    assert_int_equal(row, into->batch->logit_rows[into->count]);
    memcpy(into->logits + into->count++ * into->vocabulary, logits, into->vocabulary * sizeof *logits);
}

void runner_run(runner *r, mr_batch *batch, float *logits) {
    collector into = {.batch = batch, .vocabulary = r->dims->vocabulary};
    into.logits = logits;
    batch->user = &into;
    batch->on_logits = collect;
    assert_ok(mr_forward(r->backend, batch, &error));
    batch->user = NULL;
    assert_int_equal(into.count, batch->logit_count);
}

void runner_pass(runner *r, const mr_span *spans, uint32_t count, float *logits) {
    mr_batch batch = runner_batch(r, spans, count);
    runner_run(r, &batch, logits);
}

void runner_mtp_pass(runner *r, const mr_span *spans, uint32_t count, float *logits) {
    mr_batch batch = runner_mtp_batch(r, spans, count);
    runner_run(r, &batch, logits);
}

void runner_feed(runner *r, mr_state *state, const moraine_token *tokens, uint32_t first, uint32_t end,
                 uint32_t pass_rows, float *logits) {
    for (uint32_t position = first; position < end; position += pass_rows) {
        uint32_t rows = MR_MIN(pass_rows, end - position);
        mr_span span = {.state = state, .tokens = tokens, .position = position, .rows = rows};
        span.logits = logits ? rows : 0;
        span.joint_rms = r->joint_rms;
        runner_pass(r, &span, 1, logits ? logits + (size_t)(position - first) * r->dims->vocabulary : NULL);
    }
}

moraine_token *runner_tokens(const runner *r, uint32_t count, uint64_t seed) {
    moraine_token *tokens = allocate(count, sizeof *tokens);
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = (moraine_token)(random_bits(&seed) % r->dims->vocabulary);
    return tokens;
}

float *runner_logit_rows(const runner *r, uint32_t rows) {
    return allocate((size_t)rows * r->dims->vocabulary, sizeof(float));
}

moraine_token runner_argmax(const runner *r, const float *logits) {
    moraine_token best = 0;
    for (moraine_token token = 1; token < (moraine_token)r->dims->vocabulary; token++)
        best = logits[token] > logits[best] ? token : best;
    return best;
}

void runner_assert_same(const runner *r, const float *got, const float *expected, uint32_t rows,
                        const char *what) {
    size_t vocabulary = r->dims->vocabulary;
    for (size_t row = 0; row < rows; row++)
        assert_at_most(largest_difference(got + row * vocabulary, expected + row * vocabulary, vocabulary), 0,
                       "%s, row %zu", what, row);
}

void runner_assert_close(const runner *r, const float *got, const float *expected, uint32_t rows,
                         const char *what) {
    size_t vocabulary = r->dims->vocabulary;
    double *errors = allocate(rows, sizeof *errors);
    for (size_t row = 0; row < rows; row++) {
        errors[row] = relative_error(got + row * vocabulary, expected + row * vocabulary, vocabulary);
        assert_true(isfinite(errors[row]));
    }
    assert_at_most(median(errors, rows), r->target->tolerance == SUITE_EXACT ? 1e-5 : 0.05,
                   "the median error of %s", what);
    free(errors);
}
