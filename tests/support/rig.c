#include "support/rig.h"

#include "model/forward.h"
#include "support/random.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BF16_PATH MR_SOURCE_DIR "/../shared/models/pico/pico-BF16.gguf"

/* The file is deleted at once; the model keeps it open. */
static mr_model *write_random_model(char letter) {
    const char *folder = getenv("TMPDIR");
    char path[1024];
    snprintf(path, sizeof path, "%s/moraine-random-XXXXXX.gguf", folder ? folder : "/tmp");
    int descriptor = mkstemps(path, sizeof ".gguf" - 1);
    if (descriptor < 0)
        fail_with("cannot create %s", path);
    close(descriptor);

    bool written = run_tool("random_model.py", (char[]){letter, '\0'}, path);
    mr_model *model = NULL;
    moraine_error error = {.message = "random_model.py failed"};
    bool opened = written && mr_model_open(path, &model, &error) == MORAINE_OK;
    unlink(path);
    if (!opened)
        fail_with("%s", error.message);
    return model;
}

const mr_model *rig_model(suite_model model) {
    static mr_model *models[SUITE_RANDOM_C + 1];
    if (models[model])
        return models[model];
    if (model == SUITE_PICO_BF16 && access(BF16_PATH, R_OK) != 0)
        skip_because(BF16_PATH " is not there; it is not part of the repository");
    if (model >= SUITE_RANDOM_A)
        models[model] = write_random_model((char)('a' + model - SUITE_RANDOM_A));
    else
        assert_ok(mr_model_open(model == SUITE_PICO ? NULL : BF16_PATH, &models[model], &error));
    return models[model];
}

static moraine_status open_cpu(void *user, const mr_weights *weights, uint32_t max_rows, uint32_t max_context,
                               mr_backend **backend, moraine_error *error) {
    (void)max_context;
    rig_cpu *cpu = user;
    MR_TRY(mr_pool_new(cpu->threads, &cpu->pool, error));
    return mr_cpu_new(weights, cpu->level, MORAINE_KV_F16, cpu->pool, max_rows, backend, error);
}

static void close_cpu(void *user, mr_backend *backend) {
    backend->ops->free(backend);
    mr_pool_free(((rig_cpu *)user)->pool);
}

suite_target rig_cpu_target(rig_cpu *cpu) {
    return (suite_target){cpu->level == MR_CPU_REFERENCE ? SUITE_EXACT : SUITE_ROUNDED, cpu, open_cpu,
                          close_cpu};
}

rig rig_open(const suite_target *target, suite_model model, uint32_t max_rows, uint32_t max_context) {
    const mr_model *opened = rig_model(model);
    rig r = {.target = target, .dims = &opened->weights.dims};
    assert_ok(target->open(target->user, &opened->weights, max_rows, max_context, &r.backend, &error));
    assert_ok(mr_inputs_new(opened, max_rows, &r.inputs, &error));
    for (size_t i = 0; i < MR_COUNT(r.states); i++)
        assert_ok(r.backend->ops->state_new(r.backend, &r.states[i], &error));
    return r;
}

void rig_close(rig *r) {
    for (size_t i = 0; i < MR_COUNT(r->states); i++)
        r->backend->ops->state_free(r->backend, r->states[i]);
    mr_inputs_free(r->inputs);
    if (r->target->close)
        r->target->close(r->target->user, r->backend);
    else
        r->backend->ops->free(r->backend);
}

mr_batch rig_batch(rig *r, const mr_span *spans, uint32_t count) {
    for (const mr_span *span = spans; span < spans + count; span++)
        assert_ok(
            r->backend->ops->state_reserve(r->backend, span->state, span->position + span->rows, &error));
    mr_batch batch = {0};
    assert_ok(mr_inputs_build(r->inputs, spans, count, &batch, &error));
    return batch;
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

void rig_pass(rig *r, const mr_span *spans, uint32_t count, float *logits) {
    mr_batch batch = rig_batch(r, spans, count);
    collector into = {.batch = &batch, .vocabulary = r->dims->vocabulary};
    into.logits = logits;
    batch.user = &into;
    batch.on_logits = collect;
    assert_ok(mr_forward(r->backend, &batch, &error));
    assert_int_equal(into.count, batch.logit_count);
}

void rig_feed(rig *r, mr_state *state, const moraine_token *tokens, uint32_t first, uint32_t end,
              uint32_t pass_rows, float *logits) {
    for (uint32_t position = first; position < end; position += pass_rows) {
        uint32_t rows = MR_MIN(pass_rows, end - position);
        mr_span span = {.state = state, .tokens = tokens, .position = position, .rows = rows};
        span.logits = logits ? rows : 0;
        rig_pass(r, &span, 1, logits ? logits + (size_t)(position - first) * r->dims->vocabulary : NULL);
    }
}

moraine_token *rig_tokens(const rig *r, uint32_t count, uint64_t seed) {
    moraine_token *tokens = allocate(count, sizeof *tokens);
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = (moraine_token)(random_bits(&seed) % r->dims->vocabulary);
    return tokens;
}
