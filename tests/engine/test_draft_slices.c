/* Draft passes that skip slices of the vocabulary, on the CPU and on the simulated GPU. */
#include "engine/engine.h"
#include "model/forward.h"
#include "pico.h"
#include "sim/sim.h"
#include "speculative/draft_slices.h"

#include <math.h>

enum { ROWS = 2, REAL_VOCABULARY = 248320 };

typedef struct logit_rows {
    float of[ROWS][PICO_VOCABULARY];
} logit_rows;

static void keep_logits(void *user, uint32_t row, const float *logits) {
    memcpy(((logit_rows *)user)->of[row], logits, sizeof(float[PICO_VOCABULARY]));
}

static logit_rows draft(moraine_engine *engine, const mr_span *spans, mr_slice_set skipped) {
    logit_rows logits;
    mr_batch batch = {.skipped = skipped, .user = &logits, .on_logits = keep_logits};
    assert_ok(mr_inputs_build_draft(engine->inputs, spans, ROWS, &batch, &error));
    assert_ok(mr_forward(mr_engine_backend(engine), &batch, &error));
    return logits;
}

/* A skipped logit shows by keeping the value of the pass before, which drafted from other tokens. */
static void check_passes(const char *devices) {
    moraine_model *model = NULL;
    moraine_engine *engine = NULL;
    moraine_options options = MORAINE_OPTIONS_INIT;
    options.devices = devices;
    options.state_directory = "";
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    const chat c = golden_chat("hello");
    moraine_sequence *sequences[ROWS];
    mr_span spans[ROWS], others[ROWS];
    for (uint32_t i = 0; i < ROWS; i++) {
        const moraine_feed feed = {.size = sizeof feed, .tokens = c.tokens, .count = 2 + i};
        assert_ok(moraine_sequence_new(engine, &sequences[i], &error));
        assert_ok(moraine_sequence_feed(sequences[i], &feed, &error));
        spans[i] = others[i] = (mr_span){
            .state = sequences[i]->state, .tokens = c.tokens, .position = 2 + i, .rows = 1, .logits = 1};
        others[i].tokens += 3;
    }
    const logit_rows whole = draft(engine, spans, 0);
    const mr_slice_set sets[] = {0x7ffc, 0x55555}; /* two ranges, and more than one launch takes */
    for (size_t i = 0; i < MR_COUNT(sets); i++) {
        const logit_rows before = draft(engine, others, 0), part = draft(engine, spans, sets[i]);
        assert_memory_not_equal(&before, &whole, sizeof whole);
        for (uint32_t row = 0; row < ROWS; row++) {
            for (uint32_t token = 0; token < PICO_VOCABULARY; token++) {
                const logit_rows *expected = sets[i] >> token / 64 & 1 ? &before : &whole;
                assert_true(fabsf(part.of[row][token] - expected->of[row][token]) < 1e-4F);
            }
        }
    }
    for (uint32_t i = 0; i < ROWS; i++)
        moraine_sequence_free(sequences[i]);
    moraine_engine_close(engine);
    moraine_model_close(model);
}

static void on_the_cpu(void **state) {
    (void)state;
    check_passes("cpu");
}

static void on_the_gpu(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    check_passes("0");
}

static bool is_skipped(const moraine_token *tokens, uint32_t count, uint32_t token) {
    return mr_slices_contain(mr_draft_skipped_slices(REAL_VOCABULARY, tokens, count), REAL_VOCABULARY, token);
}

static void the_slices_follow_a_change_of_language(void **state) {
    (void)state;
    enum { LONG = 4000, FEW = 8, CHINESE = 100000 };
    static moraine_token tokens[2 * LONG];
    tokens[LONG - 1] = -5; /* a picture's */
    for (uint32_t i = 0; i < FEW; i++)
        tokens[LONG + i] = CHINESE;
    assert_true(is_skipped(tokens, LONG + 1, CHINESE));
    assert_false(is_skipped(tokens, LONG + FEW, CHINESE + 10000));
    assert_true(is_skipped(tokens, 2 * LONG, CHINESE));
    assert_false(is_skipped(tokens, LONG, 49000) || is_skipped(tokens, LONG, REAL_VOCABULARY - 1000));
    assert_int_equal(mr_draft_skipped_slices(PICO_VOCABULARY, tokens, 10), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(on_the_cpu), cmocka_unit_test(on_the_gpu),
                                       cmocka_unit_test(the_slices_follow_a_change_of_language)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
