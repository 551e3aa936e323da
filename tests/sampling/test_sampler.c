/* The sampler against the definitions of its filters and penalties, and the checks of its parameters. */
#include "base/hash.h"
#include "format/gguf_builder.h"
#include "sampling/params.h"
#include "sampling/sampler.h"
#include "support/testing.h"

#include <float.h>
#include <math.h>

enum { WORDS = 300, REAL_WORDS = 248320 }; /* 300 leaves a partial block at the end of the scan */

static mr_sampler *sampler;
static float logits[WORDS];

static int set_up(void **state) {
    (void)state;
    return mr_sampler_new(WORDS, NULL, &sampler, NULL) == MORAINE_OK ? 0 : -1;
}

static int tear_down(void **state) {
    (void)state;
    mr_sampler_free(sampler);
    return 0;
}

static void fill(float value) {
    for (size_t i = 0; i < WORDS; i++)
        logits[i] = value;
}

static void fill_randomly(float *values, size_t count, uint64_t seed, float spread) {
    for (size_t i = 0; i < count; i++)
        values[i] = spread * (float)(mr_random_at(seed, i) >> 40) * 0x1p-24F - spread / 2;
}

static moraine_token choose_after(const moraine_sampling *sampling, mr_sampler_context context) {
    moraine_token token = -1;
    assert_ok(mr_sampler_choose(sampler, sampling, logits, &context, &token, &error));
    return token;
}

/* Without penalties the context's tokens are not read. */
static moraine_token choose_at(const moraine_sampling *sampling, size_t position) {
    return choose_after(sampling, (mr_sampler_context){.count = position, .prompt_count = position});
}

static void greedy_takes_the_first_of_the_best(void **state) {
    (void)state;
    for (moraine_token best = 0; best < WORDS; best++) {
        fill_randomly(logits, WORDS, (uint64_t)best, 10);
        logits[best] = logits[WORDS - 1] = 6;
        assert_int_equal(choose_at(NULL, 0), best);
    }
    fill(-FLT_MAX);
    assert_int_equal(choose_at(NULL, 0), 0);
}

static int compare_ranks(const void *left, const void *right) {
    int a = *(const int *)left, b = *(const int *)right;
    return logits[a] != logits[b] ? (logits[a] < logits[b]) - (logits[a] > logits[b]) : a - b;
}

/* The definition, by a full sort. */
static void expected_probabilities(const moraine_sampling *s, double *probability) {
    int order[WORDS];
    for (int i = 0; i < WORDS; i++)
        order[i] = i;
    qsort(order, WORDS, sizeof *order, compare_ranks);
    size_t count = s->top_k && s->top_k < WORDS ? s->top_k : WORDS, kept = 0;
    double weight[WORDS], total = 0, sum = 0;
    for (size_t i = 0; i < count; i++)
        total += weight[i] = exp((double)(logits[order[i]] - logits[order[0]]) / s->temperature);
    do
        sum += weight[kept++];
    while (kept < count && sum < s->top_p * total && weight[kept] >= s->min_p);
    memset(probability, 0, WORDS * sizeof *probability);
    for (size_t i = 0; i < kept; i++)
        probability[order[i]] = weight[i] / sum;
}

static void draws_follow_the_filtered_distribution(void **state) {
    (void)state;
    enum { DRAWS = 20000 };
    static const moraine_sampling cases[] = {
        {.temperature = 1, .top_p = 1},
        {.temperature = 0.3F, .top_p = 1},
        {.temperature = 2, .top_k = 7, .top_p = 1},
        {.temperature = 1, .top_k = 1000, .top_p = 0.5F},
        {.temperature = 1, .top_k = 20, .top_p = 0.8F},
        {.temperature = 1, .top_p = 1, .min_p = 0.4F},
        {.temperature = 0.7F, .top_k = 40, .top_p = 0.95F, .min_p = 0.2F},
        {.temperature = 1, .top_p = 0},
    };
    for (size_t c = 0; c < MR_COUNT(cases); c++) {
        moraine_sampling sampling = cases[c];
        sampling.repetition_penalty = 1;
        fill_randomly(logits, WORDS, c, 12);
        double probability[WORDS];
        expected_probabilities(&sampling, probability);
        int counts[WORDS] = {0};
        for (size_t i = 0; i < DRAWS; i++) {
            sampling.seed = i % 100; /* neighbouring seeds and positions must both be independent */
            counts[choose_at(&sampling, i / 100)]++;
        }
        for (size_t i = 0; i < WORDS; i++) {
            double mean = DRAWS * probability[i], allowed = mean > 0 ? 4.5 * sqrt(mean) + 2 : 0;
            if (fabs(counts[i] - mean) > allowed)
                fail_with("case %zu drew token %zu %d times, not about %.1f", c, i, counts[i], mean);
        }
    }
}

static void a_draw_depends_only_on_seed_and_position(void **state) {
    (void)state;
    moraine_sampling sampling = MORAINE_SAMPLING_INIT, reseeded;
    sampling.temperature = 1;
    reseeded = sampling;
    reseeded.seed = 1;
    fill_randomly(logits, WORDS, 0, 2);
    moraine_token first[50];
    for (size_t position = 0; position < MR_COUNT(first); position++)
        first[position] = choose_at(&sampling, position);
    int alike = 0;
    for (size_t position = MR_COUNT(first); position-- > 1;) {
        alike += choose_at(&reseeded, position) == first[position];
        alike += choose_at(&reseeded, position - 1) == first[position];
        assert_int_equal(choose_at(&sampling, position), first[position]);
    }
    assert_in_range(alike, 0, 4);
}

/* Token 9 has `logit` before its penalties. Checks that it has `expected` after them. */
static void assert_penalised_to(const moraine_sampling *sampling, size_t prompt_count, float logit,
                                float expected) {
    static const moraine_token tokens[] = {9, 4, 9, 9};
    mr_sampler_context context = {tokens, MR_COUNT(tokens), prompt_count, NULL, 0};
    fill(-100);
    logits[9] = logit;
    logits[200] = expected - 0.01F;
    assert_int_equal(choose_after(sampling, context), 9);
    logits[200] = expected + 0.01F;
    assert_int_equal(choose_after(sampling, context), 200);
}

static void penalties_count_the_right_tokens(void **state) {
    (void)state;
    const moraine_sampling presence = {.presence_penalty = 1.5F, .repetition_penalty = 1},
                           reward = {.presence_penalty = -2, .repetition_penalty = 1},
                           frequency = {.frequency_penalty = 0.5F, .repetition_penalty = 1},
                           repetition = {.repetition_penalty = 2},
                           all = {.presence_penalty = 1, .frequency_penalty = 0.25F, .repetition_penalty = 2};
    assert_penalised_to(&presence, 1, 6, 4.5F);
    assert_penalised_to(&presence, 4, 6, 6);
    assert_penalised_to(&reward, 1, 6, 8);
    assert_penalised_to(&frequency, 0, 6, 4.5F);
    assert_penalised_to(&frequency, 1, 6, 5);
    assert_penalised_to(&repetition, 4, 6, 3);
    assert_penalised_to(&repetition, 0, -6, -12);
    assert_penalised_to(&all, 1, 6, 1.5F);
    assert_penalised_to(&all, 4, 6, 3);
}

static void extreme_values_still_give_the_best(void **state) {
    (void)state;
    static const moraine_token tokens[] = {17, 18};
    const moraine_sampling cold = {.temperature = FLT_TRUE_MIN, .top_p = 1, .repetition_penalty = 1},
                           overflowing = {.temperature = 1, .top_p = 0.9F, .repetition_penalty = FLT_MIN};
    fill_randomly(logits, WORDS, 0, 10);
    logits[17] = FLT_MAX;
    logits[18] = -FLT_MAX;
    assert_int_equal(choose_at(&cold, 0), 17);
    assert_int_equal(choose_after(&overflowing, (mr_sampler_context){tokens, 2, 0, NULL, 0}), 17);
}

static void logits_that_are_not_finite_are_an_error(void **state) {
    (void)state;
    static const moraine_token tokens[] = {130, 7};
    const moraine_sampling sampling = {.presence_penalty = 2, .repetition_penalty = 1};
    const float values[] = {NAN, INFINITY, -INFINITY};
    const moraine_token places[] = {0, 130, 200, WORDS - 1};
    for (size_t i = 0; i < MR_COUNT(values) * MR_COUNT(places); i++) {
        moraine_token place = places[i % MR_COUNT(places)], token;
        moraine_error error;
        fill(0);
        logits[7] = 1;
        logits[place] = values[i / MR_COUNT(places)];
        assert_int_equal(mr_sampler_choose(sampler, &sampling, logits,
                                           &(mr_sampler_context){tokens, 2, 0, NULL, 0}, &token, &error),
                         MORAINE_ERROR_FORMAT);
        assert_int_equal(strtol(error.message + strlen("the logit of token "), NULL, 10), place);
        logits[place] = 0;
        assert_int_equal(choose_at(&sampling, 0), 7); /* no penalty lingers */
    }
}

static void top_k_is_exact_at_the_real_size(void **state) {
    (void)state;
    enum { K = 20 };
    static float row[REAL_WORDS];
    mr_thread_pool *pool;
    mr_sampler *large;
    assert_ok(mr_thread_pool_new(2, &pool, &error));
    assert_ok(mr_sampler_new(REAL_WORDS, pool, &large, &error));
    moraine_sampling sampling = {.temperature = 1000, .top_k = K, .top_p = 1, .repetition_penalty = 1};
    fill_randomly(row, REAL_WORDS, 1, 20);
    uint32_t ranks_seen = 0;
    for (; sampling.seed < 200; sampling.seed++) {
        moraine_token token;
        assert_ok(mr_sampler_choose(large, &sampling, row, &(mr_sampler_context){0}, &token, &error));
        uint32_t rank = 0;
        for (moraine_token i = 0; i < REAL_WORDS; i++)
            rank += row[i] > row[token] || (row[i] == row[token] && i < token);
        assert_in_range(rank, 0, K - 1);
        ranks_seen |= 1U << rank;
    }
    assert_int_equal(ranks_seen, (1U << K) - 1);
    for (size_t at = 0; at < REAL_WORDS; at += REAL_WORDS / 16 + 1) {
        const float finite = row[at];
        row[at] = (const float[]){NAN, INFINITY, -INFINITY}[at % 3];
        assert_int_equal(
            mr_sampler_choose(large, &sampling, row, &(mr_sampler_context){0}, &(moraine_token){0}, NULL),
            MORAINE_ERROR_FORMAT);
        row[at] = finite;
    }
    mr_sampler_free(large);
    mr_thread_pool_free(pool);
}

static void values_out_of_range_are_named(void **state) {
    (void)state;
    static const struct {
        moraine_sampling sampling;
        const char *complaint;
    } cases[] = {
        {{.temperature = -1}, "temperature is -1"},
        {{.temperature = NAN}, "temperature is nan"},
        {{.temperature = INFINITY}, "temperature is inf"},
        {{.top_p = 1.5F}, "top_p is 1.5"},
        {{.min_p = -0.5F}, "min_p is -0.5"},
        {{.presence_penalty = 3}, "presence_penalty is 3"},
        {{.frequency_penalty = -3}, "frequency_penalty is -3"},
        {{.repetition_penalty = 0}, "repetition_penalty is 0"},
    };
    assert_ok(mr_sampling_check(&(moraine_sampling)MORAINE_SAMPLING_INIT, &error));
    moraine_error error;
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        assert_int_equal(mr_sampling_check(&cases[i].sampling, &error), MORAINE_ERROR_ARGUMENT);
        assert_non_null(strstr(error.message, cases[i].complaint));
    }
}

static void recommends_the_file_only_for_thinking(void **state) {
    (void)state;
    builder file = start_file();
    put_scalar(&file, "general.sampling.top_k", MR_GGUF_I32, 40);
    put_scalar(&file, "general.sampling.temp", MR_GGUF_F32, 0x3f000000);  /* 0.5 */
    put_scalar(&file, "general.sampling.top_p", MR_GGUF_F32, 0x40400000); /* 3, which is out of range */
    put_data(&file, 0, 0);
    mr_gguf *gguf;
    assert_ok(mr_gguf_open_memory(&(mr_gguf_image){"advice", file.bytes, file.size}, 1, &gguf, &error));
    moraine_sampling s = {.seed = 5, .min_p = 0.5F, .frequency_penalty = 1};
    mr_sampling_recommend(gguf, true, &s);
    assert_true(s.temperature == 0.5F && s.top_k == 40 && s.top_p == 0.95F && s.presence_penalty == 0);
    assert_true(s.seed == 5 && s.min_p == 0 && s.frequency_penalty == 0 && s.repetition_penalty == 1);
    mr_sampling_recommend(gguf, false, &s);
    assert_true(s.temperature == 0.7F && s.top_k == 20 && s.top_p == 0.8F && s.presence_penalty == 1.5F);
    mr_gguf_close(gguf);
}

static void a_mask_rules_tokens_out_whatever_their_penalties(void **state) {
    (void)state;
    moraine_sampling sampling = {.top_p = 1, .repetition_penalty = 1.01F};
    const moraine_token seen[] = {5, 299};
    uint64_t mask[WORDS / 64 + 1] = {0};
    const mr_sampler_context context = {seen, 2, 2, mask, 0};
    fill_randomly(logits, WORDS, 1, 10);
    logits[5] = logits[130] = 20;
    logits[131] = 9;
    moraine_token token;
    assert_int_equal(mr_sampler_choose(sampler, &sampling, logits, &context, &token, NULL),
                     MORAINE_ERROR_ARGUMENT);
    mask[299 / 64] = 1ULL << 299 % 64;
    assert_int_equal(choose_after(&sampling, context), 299);
    mask[131 / 64] = 1ULL << 131 % 64;
    assert_int_equal(choose_after(&sampling, context), 131);
    logits[0] = NAN; /* where nothing is allowed */
    assert_int_equal(mr_sampler_choose(sampler, &sampling, logits, &context, &token, NULL),
                     MORAINE_ERROR_FORMAT);
}

/* A top-k beyond the vocabulary makes every token a candidate. */
static void leaving_out_the_unlikely_changes_no_choice(void **state) {
    (void)state;
    const moraine_token seen[] = {3, 50, 50, 299};
    for (uint64_t seed = 0; seed < 8000; seed++) {
        moraine_sampling sampling = {.temperature = seed % 3 ? 0.8F : 3,
                                     .top_p = seed % 5 < 3 ? 0.7F : 1,
                                     .min_p = seed % 2 ? 0.2F : 0,
                                     .frequency_penalty = seed % 11 < 5 ? -1 : 1,
                                     .repetition_penalty = 1.2F,
                                     .seed = seed};
        uint64_t mask[WORDS / 64 + 1];
        for (size_t i = 0; i < MR_COUNT(mask); i++)
            mask[i] = mr_random_at(~seed, i);
        const mr_sampler_context context = {seen, 4, 1, seed % 13 < 4 ? mask : NULL, 0};
        fill_randomly(logits, WORDS, seed, 6);
        logits[seed % WORDS] = 3 + (float)(seed % 7);
        const moraine_token chosen = choose_after(&sampling, context);
        sampling.top_k = WORDS + 1;
        assert_int_equal(chosen, choose_after(&sampling, context));
    }
}

/* The best tokens are where the search starts, so what removes them must send it further. */
static void top_k_looks_past_ties_penalties_and_masks(void **state) {
    (void)state;
    enum { K = 4, SIZE = 40000, BLOCKERS = 30, APART = 1001, WANTED = 77 };
    static float row[SIZE];
    static uint64_t mask[SIZE / 64];
    moraine_token blockers[BLOCKERS];
    memset(mask, 0xff, sizeof mask);
    for (moraine_token i = 0; i < BLOCKERS; i++) {
        blockers[i] = (i + 1) * APART;
        mask[blockers[i] / 64] &= ~(1ULL << blockers[i] % 64);
    }
    mr_sampler *large;
    assert_ok(mr_sampler_new(SIZE, NULL, &large, &error));
    const mr_sampler_context contexts[] = {{0}, {blockers, BLOCKERS, 0, NULL, 0}, {.allowed = mask}};
    for (size_t h = 0; h < MR_COUNT(contexts); h++) {
        fill_randomly(row, SIZE, h, 2);
        for (size_t i = 0; i < BLOCKERS; i++)
            row[blockers[i]] = h ? 3 + (float)i / BLOCKERS : 2.5F;
        for (size_t i = 1; i <= K; i++)
            row[i * WANTED] = 2.5F;
        moraine_sampling sampling = {
            .temperature = 1, .top_k = K, .top_p = 1, .presence_penalty = 2, .repetition_penalty = 1};
        uint32_t seen = 0;
        for (moraine_token token; sampling.seed < 40; sampling.seed++) {
            assert_ok(mr_sampler_choose(large, &sampling, row, &contexts[h], &token, &error));
            assert_true(token % WANTED == 0 && token <= K * WANTED);
            seen |= 1U << token / WANTED;
        }
        assert_int_equal(seen, (2U << K) - 2);
    }
    mr_sampler_free(large);
}

static void a_draft_from_the_same_logits_is_the_choice(void **state) {
    (void)state;
    const moraine_sampling sampling = {
        .temperature = 1, .top_k = 20, .top_p = 0.95F, .repetition_penalty = 1};
    moraine_token draft;
    float probability;
    fill_randomly(logits, WORDS, 2, 10);
    for (size_t position = 0; position < 200; position++) {
        const mr_sampler_context context = {.count = position, .prompt_count = position};
        assert_true(mr_sampler_draft(sampler, &sampling, logits, &context, &draft, &probability));
        assert_int_equal(draft, choose_at(&sampling, position));
    }
    fill(-100);
    logits[70] = logf(3);
    logits[7] = 0;
    assert_true(mr_sampler_draft(sampler, NULL, logits, &(mr_sampler_context){0}, &draft, &probability));
    assert_true(draft == 70 && fabsf(probability - 0.75F) < 1e-6F);
    logits[8] = INFINITY;
    assert_false(mr_sampler_draft(sampler, NULL, logits, &(mr_sampler_context){0}, &draft, &probability));
}

/* Skipped logits are stale, or belong to the slices that another sequence of the pass wants. */
static void a_draft_reads_no_skipped_logit(void **state) {
    (void)state;
    const uint32_t step = mr_slice_tokens(WORDS);
    const moraine_sampling sampling = {.temperature = 1, .top_k = 20, .top_p = 1, .repetition_penalty = 1.5F};
    const moraine_token history[] = {3, (moraine_token)step + 1};
    for (uint64_t round = 0; round < 50; round++) {
        mr_sampler_context context = {.tokens = history, .count = 2, .prompt_count = 1};
        moraine_token drafts[2];
        float probabilities[2];
        fill_randomly(logits, WORDS, 2, round + 1);
        for (uint32_t i = step; i < 2 * step; i++)
            logits[i] = -1000;
        assert_true(mr_sampler_draft(sampler, &sampling, logits, &context, &drafts[0], &probabilities[0]));
        for (uint32_t i = step; i < 2 * step; i++)
            logits[i] = round % 2 ? NAN : 1000;
        context.skipped = 2;
        assert_true(mr_sampler_draft(sampler, &sampling, logits, &context, &drafts[1], &probabilities[1]));
        assert_int_equal(drafts[0], drafts[1]);
        assert_true(fabsf(probabilities[0] - probabilities[1]) < 1e-6F);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draft_reads_no_skipped_logit),
        cmocka_unit_test(a_mask_rules_tokens_out_whatever_their_penalties),
        cmocka_unit_test(leaving_out_the_unlikely_changes_no_choice),
        cmocka_unit_test(top_k_looks_past_ties_penalties_and_masks),
        cmocka_unit_test(a_draft_from_the_same_logits_is_the_choice),
        cmocka_unit_test(greedy_takes_the_first_of_the_best),
        cmocka_unit_test(draws_follow_the_filtered_distribution),
        cmocka_unit_test(a_draw_depends_only_on_seed_and_position),
        cmocka_unit_test(penalties_count_the_right_tokens),
        cmocka_unit_test(extreme_values_still_give_the_best),
        cmocka_unit_test(logits_that_are_not_finite_are_an_error),
        cmocka_unit_test(top_k_is_exact_at_the_real_size),
        cmocka_unit_test(values_out_of_range_are_named),
        cmocka_unit_test(recommends_the_file_only_for_thinking),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
