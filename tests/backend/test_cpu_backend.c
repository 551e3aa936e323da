/* What the CPU back end promises beyond the common checks: ties, taps that write, timings and refusals. */
#include "support/metrics.h"
#include "support/runner.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { ATTENTION_LAYER = 3 };

static runner open_model(suite_model model, uint32_t threads, uint32_t rows) {
    static runner_cpu cpu;
    static suite_target target;
    cpu = (runner_cpu){.level = mr_cpu_detect(), .threads = threads};
    target = runner_cpu_target(&cpu);
    return runner_open(&target, model, rows, rows);
}

static runner open_pico(uint32_t threads, uint32_t rows) {
    return open_model(SUITE_PICO, threads, rows);
}

/* Starts a pass and runs hc_pre, so that u and w are set. */
static void begin_pass(runner *r, uint32_t rows, mr_batch *batch) {
    moraine_token *tokens = runner_tokens(r, rows, 1);
    *batch = runner_batch(r, &(mr_span){.state = r->states[0], .tokens = tokens, .rows = rows}, 1);
    free(tokens);
    assert_ok(r->backend->ops->begin(r->backend, batch, NULL, &error));
    r->backend->ops->embed(r->backend);
    r->backend->ops->hc_pre(r->backend, ATTENTION_LAYER, MR_BEFORE_MOE);
}

/* With u at zero, every block and every expert has the same score. */
static void test_ties_go_to_the_lower_index(void **state) {
    (void)state;
    enum { ROWS = 290 };
    runner r = open_pico(2, ROWS);
    const mr_backend_ops *op = r.backend->ops;
    size_t blocks = r.dims->index_blocks;
    size_t used = r.dims->experts_used;
    assert_true(ROWS / MR_INDEX_BLOCK > blocks);
    float *zeros = allocate((size_t)ROWS * r.dims->hidden_size, sizeof *zeros);
    uint32_t *chosen = allocate(ROWS * blocks, sizeof *chosen);
    mr_batch batch = {0};
    begin_pass(&r, ROWS, &batch);
    op->set(r.backend, MR_TAP_INPUT, zeros);

    op->attention(r.backend, ATTENTION_LAYER);
    op->get(r.backend, MR_TAP_BLOCKS, chosen);
    for (size_t i = 0; i < blocks; i++)
        assert_int_equal(chosen[(ROWS - 1) * blocks + i], i);

    op->moe(r.backend, ATTENTION_LAYER);
    op->get(r.backend, MR_TAP_EXPERTS, chosen);
    for (size_t i = 0; i < ROWS * used; i++)
        assert_int_equal(chosen[i], i % used);

    assert_ok(op->end(r.backend, &error));
    free(chosen);
    free(zeros);
    runner_close(&r);
}

/* Runs the MoE of one row from streams of zeros, and returns what it wrote. */
static float *moe_alone(const runner *r, const uint32_t *given, uint32_t *taken) {
    const mr_backend_ops *op = r->backend->ops;
    float *streams = allocate((size_t)MR_HC_STREAMS * r->dims->hidden_size, sizeof *streams);
    op->set(r->backend, MR_TAP_STREAMS, streams);
    if (given)
        op->set(r->backend, MR_TAP_EXPERTS, given);
    op->moe(r->backend, ATTENTION_LAYER);
    op->get(r->backend, MR_TAP_EXPERTS, taken);
    op->get(r->backend, MR_TAP_STREAMS, streams);
    return streams;
}

static void test_given_experts_are_taken_once(void **state) {
    (void)state;
    runner r = open_pico(2, 1);
    size_t width = r.dims->hidden_size;
    size_t list_bytes = r.dims->experts_used * sizeof(uint32_t);
    mr_batch batch = {0};
    begin_pass(&r, 1, &batch);
    r.backend->ops->set(r.backend, MR_TAP_INJECT, (float[MR_HC_STREAMS]){1, 0, 0, 0});

    uint32_t best[MR_MAX_USED];
    uint32_t others[MR_MAX_USED];
    uint32_t taken[MR_MAX_USED];
    float *routed = moe_alone(&r, NULL, best);
    for (size_t i = 0; i < r.dims->experts_used; i++)
        others[i] = (best[i] + 1) % r.dims->experts;
    float *given = moe_alone(&r, others, taken);
    assert_memory_equal(taken, others, list_bytes);
    assert_true(relative_error(given, routed, width) > 0.01);
    for (size_t i = width; i < MR_HC_STREAMS * width; i++)
        assert_true(given[i] == 0);

    float *again = moe_alone(&r, NULL, taken);
    assert_memory_equal(taken, best, list_bytes);
    assert_memory_equal(again, routed, width * sizeof *again);

    assert_ok(r.backend->ops->end(r.backend, &error));
    free(again);
    free(given);
    free(routed);
    runner_close(&r);
}

static void test_threads_change_no_bit(void **state) {
    (void)state;
    enum { TOKENS = 41 };
    float *logits[2];
    size_t values = 0;
    for (uint32_t i = 0; i < 2; i++) {
        runner r = open_pico(1 + 4 * i, TOKENS - 1);
        moraine_token *tokens = runner_tokens(&r, TOKENS, 2);
        values = (size_t)TOKENS * r.dims->vocabulary;
        logits[i] = allocate(values, sizeof(float));
        runner_feed(&r, r.states[0], tokens, 0, TOKENS, TOKENS - 1, logits[i]);
        free(tokens);
        runner_close(&r);
    }
    assert_memory_equal(logits[0], logits[1], values * sizeof(float));
    free(logits[0]);
    free(logits[1]);
}

/* ---- The end of the longest context. Pages that were never written hold zeros. ---- */

enum { LONGEST = 262144 };

/* Passes of 1, 3 and 8 rows deal out the block keys in different ways, and so do the threads. */
static void test_the_longest_context_selects_alike(void **state) {
    (void)state;
    enum { BURST = 16, MIDDLE = LONGEST / 2 - BURST / 2, TOKENS = 8, END = LONGEST - TOKENS };
    static const uint32_t runs[][2] = {{1, 1}, {5, 3}, {3, 8}}; /* threads and rows */
    float *logits[MR_COUNT(runs)];
    for (size_t i = 0; i < MR_COUNT(runs); i++) {
        runner r = open_pico(runs[i][0], MR_PAGE_TOKENS);
        moraine_token *tokens = runner_tokens(&r, LONGEST, 3);
        runner_feed(&r, r.states[0], tokens, 0, MR_PAGE_TOKENS, MR_PAGE_TOKENS, NULL);
        runner_feed(&r, r.states[0], tokens, MIDDLE, MIDDLE + BURST, BURST, NULL);
        runner_feed(&r, r.states[0], tokens, END - BURST, END, BURST, NULL);
        logits[i] = runner_logit_rows(&r, TOKENS);
        runner_feed(&r, r.states[0], tokens, END, LONGEST, runs[i][1], logits[i]);
        runner_assert_same(&r, logits[i], logits[0], TOKENS, "the last tokens");
        free(tokens);
        runner_close(&r);
    }
    for (size_t i = 0; i < MR_COUNT(runs); i++)
        free(logits[i]);
}

static void test_drafts_see_their_window_and_no_more(void **state) {
    (void)state;
    runner r = open_model(SUITE_PICO | SUITE_MTP, 2, 1);
    const mr_backend_ops *op = r.backend->ops;
    size_t bytes = r.backend->saved.page_bytes;
    uint8_t *nans = memset(allocate(1, bytes), 0xff, bytes);
    moraine_token *tokens = runner_tokens(&r, LONGEST, 4);
    float *logits = runner_logit_rows(&r, 1);
    assert_ok(op->state_reserve(r.backend, r.states[0], LONGEST, &error));
    assert_ok(
        op->page_load(r.backend, r.states[0], (LONGEST - MR_MTP_WINDOW) / MR_PAGE_TOKENS - 1, nans, &error));

    runner_mtp_pass(&r, &(mr_span){r.states[0], tokens, LONGEST - 1, .rows = 1, .logits = 1}, 1, logits);
    assert_true(isfinite(logits[0]));
    runner_mtp_pass(&r, &(mr_span){r.states[0], tokens, LONGEST - 2, .rows = 1, .logits = 1}, 1, logits);
    assert_true(isnan(logits[0]));
    free(logits);
    free(tokens);
    free(nans);
    runner_close(&r);
}

/* ---- Timings, refusals and sizes ---- */

static void test_saved_forms_differ(void **state) {
    (void)state;
    uint32_t layouts[(MR_CPU_AVX512 + 1) * 4];
    size_t count = 0;
    for (mr_cpu_level level = MR_CPU_REFERENCE; level <= mr_cpu_detect(); level++)
        for (uint32_t kind = 0; kind < 4; kind++) {
            runner_cpu cpu = {level, 1, .kv = kind % 2 ? MORAINE_KV_INT8 : MORAINE_KV_F16};
            suite_target target = runner_cpu_target(&cpu);
            runner r = runner_open(&target, kind < 2 ? SUITE_PICO : SUITE_PICO | SUITE_MTP, 1, 1);
            mr_cpu_needs needs = mr_cpu_measure(r.backend->weights, level, cpu.kv, 1, 1);
            assert_int_equal(r.backend->saved.checkpoint_bytes, needs.checkpoint_bytes);
            assert_int_equal(r.backend->saved.page_bytes, needs.page_bytes);
            for (size_t i = 0; i < count; i++)
                assert_int_not_equal(layouts[i], r.backend->saved.layout);
            layouts[count++] = r.backend->saved.layout;
            runner_close(&r);
        }
}

static uint64_t calls_of(const mr_profile *profile, const char *name) {
    for (size_t i = 0; i < profile->count; i++)
        if (strcmp(profile->timings[i].name, name) == 0 && profile->timings[i].seconds > 0)
            return profile->timings[i].calls;
    return 0;
}

static void test_profile(void **state) {
    (void)state;
    runner r = open_pico(1, 1);
    mr_profile profile = {0};
    r.backend->profile = &profile;
    runner_feed(&r, r.states[0], (moraine_token[]){7}, 0, 1, 1, NULL);
    assert_int_equal(calls_of(&profile, "hc_pre"), 2 * r.dims->layers);
    assert_int_equal(calls_of(&profile, "delta"), r.dims->delta_layers);
    assert_int_equal(calls_of(&profile, "attention"), r.dims->attention_layers);
    assert_int_equal(calls_of(&profile, "moe"), r.dims->layers);
    runner_close(&r);
}

static void test_passes_beyond_the_memory_are_refused(void **state) {
    (void)state;
    runner r = open_pico(1, 4);
    const mr_backend_ops *op = r.backend->ops;
    assert_ok(op->state_reserve(r.backend, r.states[0], 5, &error));
    moraine_error refusal;
    mr_segment segment = {.state = r.states[0], .rows = 5};
    mr_batch batch = {.rows = 5, .segment_count = 1, .segments = &segment};
    assert_int_equal(op->begin(r.backend, &batch, NULL, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_non_null(strstr(refusal.message, "5 rows"));

    batch.rows = segment.rows = 2;
    segment.position = r.states[0]->capacity - 1;
    assert_int_equal(op->begin(r.backend, &batch, NULL, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_non_null(strstr(refusal.message, "reserved"));

    char page;
    assert_int_equal(op->page_save(r.backend, r.states[0], 1, &page, NULL), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(op->page_load(r.backend, r.states[0], 1, &page, NULL), MORAINE_ERROR_ARGUMENT);
    runner_close(&r);
}

/* Qwen3.8-Flash-Next has 112.6 MiB of recurrent state, 20 MiB for speculative rows, and 26,112 bytes a token
 * with f16 keys and values. */
static void test_needs_of_the_real_model(void **state) {
    (void)state;
    mr_weights weights = {.dims = {.hidden_size = 2560,
                                   .hc_count = MR_HC_STREAMS,
                                   .hc_rank = 320,
                                   .kv_heads = 2,
                                   .index_heads = 4,
                                   .ngram_heads = 16,
                                   .key_heads = 16,
                                   .value_heads = 48,
                                   .attention_layers = 12,
                                   .delta_layers = 36}};
    mr_cpu_needs fast = mr_cpu_measure(&weights, MR_CPU_AVX2, MORAINE_KV_F16, 8, 1);
    assert_int_equal(fast.sequence_per_token, 24576 + 1536);
    assert_int_equal(fast.page_bytes, MR_PAGE_TOKENS * fast.sequence_per_token);
    assert_int_equal(fast.checkpoint_bytes, 113246208 + 4423680 + 368640 + 12 * 128 * 4);
    assert_in_range(fast.sequence_base - fast.checkpoint_bytes - fast.page_bytes, 20 * MR_MIB, 22 * MR_MIB);
    assert_int_equal(mr_cpu_measure(&weights, MR_CPU_REFERENCE, MORAINE_KV_F16, 8, 1).sequence_per_token,
                     2 * 24576 + 1536);
    for (mr_cpu_level level = MR_CPU_REFERENCE; level <= MR_CPU_AVX512; level++)
        assert_int_equal(mr_cpu_measure(&weights, level, MORAINE_KV_INT8, 8, 1).sequence_per_token,
                         12672 + 1536);

    weights.dims.mtp_layers = 1;
    mr_cpu_needs drafting = mr_cpu_measure(&weights, MR_CPU_AVX2, MORAINE_KV_F16, 8, 1);
    assert_int_equal(drafting.sequence_per_token, fast.sequence_per_token + 2048);
    assert_int_equal(drafting.checkpoint_bytes, fast.checkpoint_bytes + 40960);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_ties_go_to_the_lower_index),
        cmocka_unit_test(test_given_experts_are_taken_once),
        cmocka_unit_test(test_threads_change_no_bit),
        cmocka_unit_test(test_the_longest_context_selects_alike),
        cmocka_unit_test(test_drafts_see_their_window_and_no_more),
        cmocka_unit_test(test_saved_forms_differ),
        cmocka_unit_test(test_profile),
        cmocka_unit_test(test_passes_beyond_the_memory_are_refused),
        cmocka_unit_test(test_needs_of_the_real_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
