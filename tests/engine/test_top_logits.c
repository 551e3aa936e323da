/* The kernels that select a row's top logits, and the sampler's choice from them against its choice from the
 * whole row. It runs on the machine's GPU if there is one, and else on the simulated one. */
#include "backend/gpu/kernels/logits_args.h"
#include "device/device.h"
#include "sampling/sampler.h"
#include "sim/sim.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { VOCABULARY = 248320, ROWS = 2, HISTORY = 2000 };

static mr_device *device;
static mr_stream *stream;
static mr_sampler *sampler;

static struct pinned {
    mr_k_posted_top results[ROWS];
    float logits[ROWS][VOCABULARY];
    float maxima[ROWS][MR_K_TOP_SLICES][MR_K_TOP_THREADS];
    uint32_t seq_no;
} * host;
static mr_address address;

static int open_gpu(void **state) {
    (void)state;
    uint32_t index = 0;
    if (mr_device_choose(&index, NULL) != MORAINE_OK)
        mr_sim_install(&(mr_sim_config){0});
    assert_ok(mr_device_open(index, &device, &error));
    stream = mr_stream_new(device);
    void *memory = NULL;
    assert_ok(mr_device_alloc_host(device, sizeof *host, "logits", &memory, &address, &error));
    host = memory;
    assert_ok(mr_sampler_new(VOCABULARY, NULL, &sampler, &error));
    return 0;
}

static int close_gpu(void **state) {
    (void)state;
    mr_sampler_free(sampler);
    mr_device_free_host(device, host);
    mr_device_close(device);
    return 0;
}

static void select_top(uint32_t tokens, mr_slice_set skipped) {
    const mr_k_top_logits a = {.logits = address + offsetof(struct pinned, logits),
                               .maxima = address + offsetof(struct pinned, maxima),
                               .out = address + offsetof(struct pinned, results),
                               .seq_no = address + offsetof(struct pinned, seq_no),
                               .skipped = skipped,
                               .stride = VOCABULARY,
                               .tokens = tokens,
                               .slice_tokens = mr_slice_tokens(tokens),
                               .slices = (uint32_t)mr_divide_up(tokens, mr_slice_tokens(tokens))};
    host->seq_no++;
    mr_stream_launch(stream, mr_device_kernel(device, "logit_maxima"), (mr_grid){a.slices, ROWS, 1},
                     MR_K_TOP_THREADS, 0, &a, sizeof a);
    mr_stream_launch(stream, mr_device_kernel(device, "top_logits"), (mr_grid){1, ROWS, 1}, MR_K_TOP_THREADS,
                     MR_K_TOP_SHARED, &a, sizeof a);
    mr_stream_sync(stream);
    assert_ok(mr_device_check(device, &error));
    for (uint32_t row = 0; row < ROWS; row++)
        assert_int_equal(host->results[row].posted, host->seq_no);
}

/* Returns how many they are. */
static uint32_t assert_top_of_row(uint32_t row, uint32_t tokens, mr_slice_set skipped) {
    const mr_top_logits *top = &host->results[row].top;
    uint32_t above = 0;
    for (uint32_t token = 0; token < tokens; token++) {
        if (mr_slices_contain(skipped, tokens, token) || !(host->logits[row][token] > top->threshold))
            continue;
        uint32_t i = 0;
        while (i < top->count && top->tokens[i].token != token)
            i++;
        assert_true(i < top->count);
        assert_memory_equal(&top->tokens[i].logit, &host->logits[row][token], sizeof(float));
        above++;
    }
    assert_int_equal(top->count, above);
    return above;
}

/* As in text: the lowest ids are by far the likeliest. Row 1 is rounded, so that it has ties. */
static void fill_rows(uint64_t seed) {
    for (uint32_t token = 0; token < VOCABULARY; token++) {
        host->logits[0][token] = random_normal(&seed) - 2 * logf((float)token + 10);
        host->logits[1][token] = roundf(4 * (random_normal(&seed) - 2 * logf((float)token + 10) + 8)) / 4;
    }
}

static void lists_all_logits_above_the_threshold(void **state) {
    (void)state;
    static const uint32_t sizes[] = {VOCABULARY, 40525, 1280, 201};
    fill_rows(1);
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        host->logits[0][sizes[i] - 1] = 50;
        select_top(sizes[i], 0);
        for (uint32_t row = 0; row < ROWS; row++)
            assert_in_range(assert_top_of_row(row, sizes[i], 0), 100, MR_TOP_LOGITS);
    }
    select_top(5, 0);
    assert_int_equal(assert_top_of_row(0, 5, 0), 5);
}

static void reads_no_skipped_slice(void **state) {
    (void)state;
    const mr_slice_set skipped = 0x7fffffffffffe001;
    fill_rows(2);
    host->logits[0][3] = host->logits[1][100000] = NAN;
    select_top(VOCABULARY, skipped);
    for (uint32_t row = 0; row < ROWS; row++)
        assert_in_range(assert_top_of_row(row, VOCABULARY, skipped), 100, MR_TOP_LOGITS);
}

static void lists_none_of_a_row_that_is_not_finite(void **state) {
    (void)state;
    const float faults[] = {NAN, -NAN, INFINITY, -INFINITY};
    fill_rows(3);
    for (size_t i = 0; i < MR_COUNT(faults); i++) {
        float *logit = &host->logits[0][VOCABULARY - 1 - 70001 * i];
        *logit = faults[i];
        select_top(VOCABULARY, 0);
        *logit = 0;
        assert_int_equal(host->results[0].top.count, 0);
        assert_true(assert_top_of_row(1, VOCABULARY, 0) > 0);
    }
}

/* Too many tokens in few cells, and too many cells. */
static void lists_none_if_they_do_not_fit(void **state) {
    (void)state;
    fill_rows(4);
    for (uint32_t token = 0; token < VOCABULARY; token++) {
        host->logits[0][token] += token < 3000 && token % MR_K_TOP_THREADS < 40 ? 100.0F : 0;
        host->logits[1][token] += token % MR_K_TOP_THREADS < 5 ? 100.0F : 0;
    }
    select_top(VOCABULARY, 0);
    for (uint32_t row = 0; row < ROWS; row++)
        assert_int_equal(assert_top_of_row(row, VOCABULARY, 0), 0);
}

/* Returns in how many of `trials` the top logits sufficed. */
static uint32_t compare_choices(moraine_sampling sampling, mr_sampler_context context, uint32_t trials) {
    uint32_t settled = 0;
    for (uint32_t trial = 0; trial < trials; trial++) {
        const mr_top_logits *top = &host->results[trial % ROWS].top;
        const float *logits = host->logits[trial % ROWS];
        moraine_token got = -1, expected = -1;
        sampling.seed = trial;
        assert_ok(mr_sampler_choose(sampler, &sampling, logits, &context, &expected, &error));
        if (mr_sampler_choose_from_top(sampler, &sampling, top, &context, &got)) {
            assert_int_equal(got, expected);
            settled++;
        }
        mr_sampler_context draft = context;
        draft.skipped = trial % 4 < 2 ? 0 : 2;
        float probabilities[2];
        assert_true(mr_sampler_draft(sampler, &sampling, logits, &draft, &expected, &probabilities[0]));
        if (mr_sampler_draft_from_top(sampler, &sampling, top, &draft, &got, &probabilities[1])) {
            assert_int_equal(got, expected);
            assert_memory_equal(&probabilities[0], &probabilities[1], sizeof(float));
        }
    }
    return settled;
}

static void the_token_is_that_of_the_whole_row(void **state) {
    (void)state;
    enum { TRIALS = 40 };
    fill_rows(5);
    host->logits[0][5000] = -3; /* in the slice that some drafts skip */
    select_top(VOCABULARY, 0);
    static moraine_token history[HISTORY];
    for (uint32_t i = 0; i < HISTORY; i++)
        history[i] = (moraine_token)(i * i % 331);
    const mr_sampler_context text = {.tokens = history, .count = HISTORY, .prompt_count = HISTORY - 100};

    /* temperature, top-k, top-p, min-p; presence, frequency and repetition penalties */
    static const moraine_sampling usual[] = {
        {0, 0, 0, 1, 0, 0, 0, 1, 0},           {0, 1, 20, 0.95F, 0, 0, 0, 1, 0},
        {0, 0.7F, 20, 0.8F, 0, 1.5F, 0, 1, 0}, {0, 0.8F, 40, 0.95F, 0.05F, 0, 0, 1.1F, 0},
        {0, 3, 100, 1, 0, 0, 0, 1, 0},         {0, 1, 20, 1, 0, 0.2F, 0.3F, 1, 0}};
    for (size_t i = 0; i < MR_COUNT(usual); i++)
        assert_int_equal(compare_choices(usual[i], text, TRIALS), TRIALS);

    /* Here other tokens matter: there is no small top-k, penalties raise them, or lower most of the top. */
    static const moraine_sampling others[] = {
        {0, 1, 0, 0.95F, 0, 0, 0, 1, 0}, {0, 1, 300, 1, 0, 0, 0, 1, 0},   {0, 1, 20, 1, 0, -2, 0, 1, 0},
        {0, 1, 20, 1, 0, 0, -2, 1, 0},   {0, 1, 20, 1, 0, 0, 0, 0.1F, 0}, {0, 3, 120, 1, 0, 2, 2, 100, 0}};
    const mr_sampler_context reply = {.tokens = history, .count = HISTORY};
    for (size_t i = 0; i < MR_COUNT(others); i++)
        assert_int_equal(compare_choices(others[i], reply, 4), 0);

    static uint64_t mask[VOCABULARY / 64];
    memset(mask, 0x55, sizeof mask);
    assert_int_equal(compare_choices(usual[1], (mr_sampler_context){.allowed = mask}, TRIALS), TRIALS);
    memset(mask, 0, 1000);
    mask[0] = 7;
    assert_int_equal(compare_choices(usual[0], (mr_sampler_context){.allowed = mask}, 4), 4);
    assert_int_equal(compare_choices(usual[1], (mr_sampler_context){.allowed = mask}, 4), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_all_logits_above_the_threshold),
        cmocka_unit_test(reads_no_skipped_slice),
        cmocka_unit_test(lists_none_of_a_row_that_is_not_finite),
        cmocka_unit_test(lists_none_if_they_do_not_fit),
        cmocka_unit_test(the_token_is_that_of_the_whole_row),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
