/* moraine.h on the built-in model and the CPU. */
#include "pico.h"
#include "support/metrics.h"

#include <math.h>

enum { CONTEXT = 128, PREFILL = 16 };

static moraine_model *model;
static moraine_engine *engine;
static moraine_sequence *sequence;

static moraine_options cpu_options(void) {
    moraine_options options = MORAINE_OPTIONS_INIT;
    options.devices = "cpu";
    options.threads = 2;
    options.max_context = CONTEXT;
    options.prefill = PREFILL;
    return options;
}

static int open_engine(void **state) {
    (void)state;
    moraine_options options = cpu_options();
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    return 0;
}

static int close_engine(void **state) {
    (void)state;
    moraine_sequence_free(sequence);
    moraine_engine_close(engine);
    moraine_model_close(model);
    return 0;
}

static int clear_sequence(void **state) {
    (void)state;
    moraine_sequence_clear(sequence);
    return 0;
}

/* ---- Models and engines ---- */

static void the_model_describes_itself(void **state) {
    (void)state;
    const moraine_model_info *info = moraine_model_describe(model);
    assert_true(info->name[0] && info->file_bytes > 0);
    assert_int_equal(info->vocabulary, PICO_VOCABULARY);
    assert_int_equal(info->layers * info->experts_per_layer, PICO_EXPERTS);

    moraine_tokens tokens = {0};
    assert_ok(moraine_tokenize(model, "<|im_end|>", 10, true, &tokens, &error));
    assert_int_equal(tokens.count, 1);
    assert_int_equal(tokens.ids[0], moraine_token_find(model, "<|im_end|>"));
    size_t length;
    assert_string_equal(moraine_token_text(model, tokens.ids[0], &length), "<|im_end|>");
    moraine_tokens_free(&tokens);

    moraine_model *missing;
    assert_int_equal(moraine_model_open(MR_SOURCE_DIR "/no-such-model.gguf", &missing, NULL),
                     MORAINE_ERROR_IO);
    assert_null(missing);
}

static void the_plan_is_that_of_the_engine(void **state) {
    (void)state;
    moraine_options options = cpu_options();
    moraine_plan *plan = NULL;
    assert_ok(moraine_plan_make(model, &options, &plan, &error));
    const moraine_plan *loaded = moraine_engine_plan(engine);
    assert_null(loaded->device);
    assert_true(loaded->threads == 2 && loaded->max_context == CONTEXT && loaded->prefill == PREFILL);
    assert_int_equal(plan->ram_work, loaded->ram_work);
    assert_string_equal(plan->cpu_kernels, loaded->cpu_kernels);
    moraine_plan_free(plan);
}

static void assert_options_refused(moraine_options options, const char *words) {
    moraine_engine *refused;
    moraine_error error;
    assert_int_equal(moraine_engine_open(model, &options, &refused, &error), MORAINE_ERROR_ARGUMENT);
    assert_null(refused);
    assert_mentions(error.message, words);
}

static void impossible_options_are_refused(void **state) {
    (void)state;
    const size_t size = sizeof(moraine_options);
    assert_options_refused((moraine_options){.devices = "cpu"}, "INIT");
    assert_options_refused((moraine_options){.size = size, .devices = "gpu"}, "\"gpu\"");
    assert_options_refused((moraine_options){.size = size, .devices = "0;1"}, "indices of GPUs");
    assert_options_refused((moraine_options){.size = size, .devices = ""}, "--devices");
    assert_options_refused((moraine_options){.size = size, .threads = 5000}, "5000");
    assert_options_refused((moraine_options){.size = size, .pin_pcie = true, .pcie_fraction = NAN},
                           "--pcie-frac");
    assert_options_refused((moraine_options){.size = size, .batch = 9}, "--batch is 9");
    assert_options_refused((moraine_options){.size = size, .spec = 9}, "--spec is 9");
    assert_options_refused((moraine_options){.size = size, .spec_min_p = 2}, "--spec-min-p");
    assert_options_refused((moraine_options){.size = size, .kv = 7}, "--kv");
    assert_options_refused((moraine_options){.size = size, .no_cache = true, .cache_directory = "x"},
                           "--cache-dir");
}

/* A copy of the first `size` bytes with nothing behind it, so that a sanitizer sees any access beyond. */
static void *shortened(const void *structure, size_t size) {
    size_t *copy = memcpy(allocate(1, size), structure, size);
    *copy = size;
    return copy;
}

static void structures_of_older_callers_work(void **state) {
    (void)state;
    assert_string_equal(moraine_version(), MORAINE_VERSION);
    moraine_options options = cpu_options();
    options.size = offsetof(moraine_options, prefill);
    moraine_plan *plan = NULL;
    assert_ok(moraine_plan_make(model, &options, &plan, &error));
    assert_true(plan->threads == 2 && plan->prefill == CONTEXT);
    moraine_plan_free(plan);

    moraine_sampling recommended = MORAINE_SAMPLING_INIT;
    recommended.size = offsetof(moraine_sampling, top_p);
    moraine_sampling_recommend(model, false, &recommended);
    assert_true(recommended.top_k == 20 && recommended.top_p == 1 && recommended.presence_penalty == 0);

    chat hello = golden_chat("hello");
    moraine_request request = request_for(&hello);
    void *sampling = shortened(&(moraine_sampling){0}, offsetof(moraine_sampling, top_p));
    request.sampling = sampling;
    request.max_new = 1;
    moraine_request *old = shortened(&request, offsetof(moraine_request, max_new));
    const moraine_result *result = NULL;
    assert_ok(moraine_generate(engine, old, &result, &error));
    assert_int_equal(result->generated_tokens, hello.reply_count);
    free(old);
    free(sampling);
}

static void newer_callers_work_unless_they_use_what_is_new(void **state) {
    (void)state;
    struct {
        moraine_feed known;
        uint64_t unknown;
    } feed = {{.size = sizeof feed, .tokens = (moraine_token[]){5}, .count = 1}, 0};
    assert_ok(moraine_sequence_feed(sequence, &feed.known, &error));
    feed.unknown = 1;
    assert_int_equal(moraine_sequence_feed(sequence, &feed.known, NULL), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(tokens_read(sequence), 1);
}

static void a_profile_times_only_its_own_passes(void **state) {
    (void)state;
    moraine_feed feed = {.size = sizeof feed, .tokens = (moraine_token[]){5}, .count = 1};
    uint64_t calls[2];
    for (int i = 0; i < 2; i++) {
        moraine_engine_profile_start(engine);
        assert_ok(moraine_sequence_feed(sequence, &feed, &error));
        size_t count;
        const moraine_timing *const *timings = moraine_engine_profile_stop(engine, &count);
        assert_ok(moraine_sequence_feed(sequence, &feed, &error));
        assert_true(count > 0 && timings[0]->seconds > 0);
        calls[i] = timings[0]->calls;
    }
    assert_true(calls[0] == 1 && calls[1] == 1);
    assert_ok(moraine_engine_settle(engine, &error));
    assert_true(moraine_engine_stats(engine)->load_seconds > 0);
}

/* ---- Feeding ---- */

typedef struct record {
    size_t passes, done[CONTEXT], cancel_at;
    size_t rows, positions[CONTEXT];
    float logits[CONTEXT][PICO_VOCABULARY];
} record;

static void keep_logits(void *user, size_t position, const float *logits) {
    record *r = user;
    r->positions[r->rows++] = position;
    memcpy(r->logits[position], logits, sizeof r->logits[0]);
}

static bool count_pass(void *user, size_t done, size_t total) {
    record *r = user;
    assert_true(done <= total);
    r->done[r->passes++] = done;
    return r->passes != r->cancel_at;
}

static moraine_feed recorded_feed(record *r, const moraine_token *tokens, size_t count) {
    r->passes = r->rows = r->cancel_at = 0;
    return (moraine_feed){.size = sizeof(moraine_feed),
                          .tokens = tokens,
                          .count = count,
                          .user = r,
                          .on_logits = keep_logits,
                          .progress = count_pass};
}

static void chunks_are_nearly_equal_unless_the_rows_are_fixed(void **state) {
    (void)state;
    static record r;
    chat c = golden_chat("recall_turns");
    moraine_feed feed = recorded_feed(&r, c.tokens, 2 * PREFILL + 2);
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    assert_int_equal(r.passes, 3);
    assert_memory_equal(r.done, ((size_t[]){12, 23, 34}), 3 * sizeof(size_t));
    assert_true(r.rows == 1 && r.positions[0] == 33);

    feed = recorded_feed(&r, c.tokens + 34, 11);
    feed.rows = 5;
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    assert_memory_equal(r.done, ((size_t[]){5, 10, 11}), 3 * sizeof(size_t));
    size_t count;
    assert_memory_equal(moraine_sequence_tokens(sequence, &count), c.tokens, 45 * sizeof(moraine_token));
    assert_int_equal(count, 45);
}

static void the_reference_gives_the_golden_logits_across_chunks(void **state) {
    (void)state;
    moraine_options options = cpu_options();
    options.devices = "reference";
    moraine_engine *reference = NULL;
    moraine_sequence *own = NULL;
    assert_ok(moraine_engine_open(model, &options, &reference, &error));
    assert_ok(moraine_sequence_new(reference, &own, &error));

    static record r;
    json_object *cases = golden_load("logits"), *golden = golden_case(cases, "short");
    moraine_token tokens[CONTEXT];
    moraine_feed feed = recorded_feed(&r, tokens, copy_tokens(golden, "tokens", tokens));
    feed.all_logits = true;
    assert_ok(moraine_sequence_feed(own, &feed, &error));
    assert_int_equal(r.rows, feed.count);

    int32_t positions[CONTEXT];
    size_t stored = copy_tokens(golden, "positions", positions);
    float *expected = golden_floats(golden_field(golden_field(golden, "IQ3_S"), "logits"), NULL);
    for (size_t i = 0; i < stored; i++)
        assert_at_most(
            largest_difference(r.logits[positions[i]], expected + i * PICO_VOCABULARY, PICO_VOCABULARY), 1e-3,
            "position %d", positions[i]);
    free(expected);
    json_object_put(cases);
    moraine_sequence_free(own);
    moraine_engine_close(reference);
}

static void assert_feed_refused(moraine_feed feed, moraine_status status, const char *words) {
    moraine_error error;
    size_t before = tokens_read(sequence);
    feed.size = sizeof feed;
    assert_int_equal(moraine_sequence_feed(sequence, &feed, &error), status);
    assert_mentions(error.message, words);
    assert_int_equal(tokens_read(sequence), before);
}

static void a_refusal_changes_nothing_and_a_cancellation_keeps_its_passes(void **state) {
    (void)state;
    static record r;
    chat c = golden_chat("recall_turns");
    moraine_feed feed = recorded_feed(&r, c.tokens, 4 * (size_t)PREFILL);
    r.cancel_at = 2;
    assert_int_equal(moraine_sequence_feed(sequence, &feed, NULL), MORAINE_CANCELLED);
    assert_int_equal(tokens_read(sequence), 2 * PREFILL);

    assert_feed_refused((moraine_feed){.tokens = c.tokens, .count = 97}, MORAINE_ERROR_CONTEXT,
                        "129 tokens do not fit a context of 128");
    assert_feed_refused((moraine_feed){.tokens = (moraine_token[]){1, PICO_VOCABULARY}, .count = 2},
                        MORAINE_ERROR_ARGUMENT,
                        "token 1280 at position 33 is outside the vocabulary of 1280");
    assert_feed_refused((moraine_feed){.tokens = (moraine_token[]){-1}, .count = 1}, MORAINE_ERROR_ARGUMENT,
                        "token -1");
    assert_feed_refused((moraine_feed){.tokens = c.tokens, .count = 1, .rows = PREFILL + 1},
                        MORAINE_ERROR_ARGUMENT, "17 rows");
    feed = recorded_feed(&r, c.tokens + 32, c.prompt_count - 32);
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    const float *last = r.logits[c.prompt_count - 1];
    for (size_t token = 0; token < PICO_VOCABULARY; token++)
        assert_true(last[token] <= last[c.tokens[c.prompt_count]]);
}

/* ---- Generating ---- */

static bool stop_after_a_pass(void *user, size_t done, size_t total) {
    (void)user, (void)total;
    return done < PREFILL / 2;
}

static void cancelling_the_prompt_is_no_failure(void **state) {
    (void)state;
    chat c = golden_chat("recall_turns");
    moraine_request request = request_for(&c);
    request.progress = stop_after_a_pass;
    answer a = ask(engine, request, 0);
    assert_true(a.result.finish == MORAINE_FINISH_CANCELLED && a.count == 0);
    assert_in_range(assert_golden_reply(engine, &c), 1, PREFILL);
}

static void an_answer_ends_with_the_context(void **state) {
    (void)state;
    chat c = golden_chat("count_long");
    answer a = ask(engine, request_for(&c), 0);
    assert_int_equal(a.result.finish, MORAINE_FINISH_CONTEXT);
    assert_int_equal(c.prompt_count + a.count, CONTEXT + 1);
    assert_memory_equal(a.tokens, c.tokens + c.prompt_count, a.count * sizeof *a.tokens);

    moraine_request request = request_for(&c);
    const moraine_result *result;
    request.prompt_count = CONTEXT + 1;
    assert_int_equal(moraine_generate(engine, &request, &result, NULL), MORAINE_ERROR_CONTEXT);
    request.prompt_count = 0;
    assert_int_equal(moraine_generate(engine, &request, &result, NULL), MORAINE_ERROR_ARGUMENT);
    request.prompt_count = 1;
    request.sampling = &(moraine_sampling){.size = sizeof(moraine_sampling), .temperature = -1};
    assert_int_equal(moraine_generate(engine, &request, &result, NULL), MORAINE_ERROR_ARGUMENT);
}

static void a_seed_fixes_the_answer(void **state) {
    (void)state;
    chat story = golden_chat("story");
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    sampling.temperature = 1.5f;
    moraine_request request = request_for(&story);
    request.sampling = &sampling;
    request.max_new = 24;
    answer first = ask(engine, request, 0), again = ask(engine, request, 0);
    assert_memory_equal(first.tokens, again.tokens, sizeof first.tokens);
    sampling.seed = 1;
    answer other = ask(engine, request, 0);
    assert_memory_not_equal(first.tokens, other.tokens, sizeof first.tokens);
}

#define TEST(name) cmocka_unit_test_setup(name, clear_sequence)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_model_describes_itself),
        TEST(the_plan_is_that_of_the_engine),
        TEST(impossible_options_are_refused),
        TEST(structures_of_older_callers_work),
        TEST(newer_callers_work_unless_they_use_what_is_new),
        TEST(a_profile_times_only_its_own_passes),
        TEST(chunks_are_nearly_equal_unless_the_rows_are_fixed),
        TEST(the_reference_gives_the_golden_logits_across_chunks),
        TEST(a_refusal_changes_nothing_and_a_cancellation_keeps_its_passes),
        TEST(cancelling_the_prompt_is_no_failure),
        TEST(an_answer_ends_with_the_context),
        TEST(a_seed_fixes_the_answer),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
