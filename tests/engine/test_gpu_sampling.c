/* Requests on the simulated GPU, which sends the host only top logits where those suffice. */
#include "engine/model.h"
#include "pico.h"
#include "sim/sim.h"
#include "spy.h"

#include <limits.h>

enum { TOKENS = 6, FORCED = 3 * 64 };

static moraine_model *model;
static moraine_engine *engine;

static int open_engine(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    const moraine_options options = {
        .size = sizeof options, .devices = "0", .threads = 1, .max_context = 256, .state_directory = ""};
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    spy_on(engine);
    return 0;
}

static int close_engine(void **state) {
    (void)state;
    moraine_engine_close(engine);
    moraine_model_close(model);
    return 0;
}

static const moraine_sampling HOT = {.size = sizeof HOT,
                                     .temperature = 3,
                                     .top_k = 20,
                                     .top_p = 0.95F,
                                     .presence_penalty = 1.5F,
                                     .repetition_penalty = 1,
                                     .seed = 7};

static answer sample(moraine_request request) {
    const chat c = golden_chat("hello");
    request.size = sizeof request;
    request.prompt = c.tokens;
    request.prompt_count = 3;
    request.sampling = &HOT;
    request.max_new = TOKENS;
    request.ignore_stop = request.no_cache = true;
    spy = (spy_counts){0};
    favour_drafts(engine, false);
    return ask(engine, request, 0);
}

static void take_logits(void *user, const float *logits) {
    (void)user;
    assert_true(isfinite(logits[PICO_VOCABULARY - 1]));
}

static void top_logits_give_the_tokens_of_whole_rows(void **state) {
    (void)state;
    const answer whole = sample((moraine_request){.on_logits = take_logits, .no_drafts = true});
    assert_int_equal(spy.whole_rows, TOKENS);
    const answer top = sample((moraine_request){0});
    assert_int_equal(spy.whole_rows, 0);
    assert_true(top.result.drafts > 0);
    assert_int_equal(top.count, TOKENS);
    assert_memory_equal(top.tokens, whole.tokens, sizeof top.tokens);
}

static uint32_t masks_asked;

static const uint64_t *allow_one(void *user) {
    static const uint64_t mask[PICO_VOCABULARY / 64] = {[FORCED / 64] = 1};
    (void)user;
    masks_asked++;
    return mask;
}

static void a_narrow_mask_takes_the_whole_row_and_is_asked_for_once(void **state) {
    (void)state;
    const answer a = sample((moraine_request){.allowed = allow_one, .no_drafts = true});
    assert_int_equal(spy.whole_rows, TOKENS);
    assert_int_equal(masks_asked, TOKENS);
    for (size_t i = 0; i < TOKENS; i++)
        assert_int_equal(a.tokens[i], FORCED);
}

static void keep_logits(void *user, const float *logits) {
    memcpy(user, logits, sizeof(float[PICO_VOCABULARY]));
}

static void keep_fed_logits(void *user, size_t position, const float *logits) {
    (void)position;
    keep_logits(user, logits);
}

/* A request's passes read their n-gram rows between two graphs, and a sequence's before the pass. */
static void late_ngram_rows_give_the_same_logits(void **state) {
    (void)state;
    static float late[PICO_VOCABULARY], early[PICO_VOCABULARY];
    const moraine_token tokens[] = {5, FORCED, FORCED, FORCED};
    const moraine_request request = {.size = sizeof request,
                                     .prompt = tokens,
                                     .prompt_count = 1,
                                     .max_new = MR_COUNT(tokens),
                                     .user = late,
                                     .allowed = allow_one,
                                     .on_logits = keep_logits,
                                     .no_drafts = true,
                                     .no_cache = true};
    const uint64_t before = mr_sim_count().replays;
    assert_ok(moraine_generate(engine, &request, NULL, &error));
    assert_int_equal(mr_sim_count().replays - before, 2 * MR_COUNT(tokens));

    moraine_sequence *sequence = NULL;
    const moraine_feed feed = {.size = sizeof feed,
                               .tokens = tokens,
                               .count = MR_COUNT(tokens),
                               .rows = 1,
                               .user = early,
                               .on_logits = keep_fed_logits};
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    moraine_sequence_free(sequence);
    assert_memory_equal(late, early, sizeof late);
}

/* Decodes a token, runs `steps` steps in which the n-gram table cannot be read, and goes on to the end. */
static answer decode_through_read_errors(uint32_t steps) {
    const chat c = golden_chat("hello");
    answer a = {0};
    const moraine_request request = {.size = sizeof request,
                                     .prompt = c.tokens,
                                     .prompt_count = 3,
                                     .sampling = &HOT,
                                     .max_new = 3,
                                     .user = &a,
                                     .on_token = collect_token,
                                     .ignore_stop = true,
                                     .no_drafts = true,
                                     .no_cache = true};
    moraine_job *job = NULL;
    assert_ok(moraine_job_start(engine, &request, &job, &error));
    while (!a.count)
        assert_true(moraine_engine_step(engine));

    mr_matrix *table = &model->files->weights.ngram.table;
    const mr_file *sound = table->file;
    mr_file broken = *sound;
    broken.descriptor = INT_MAX;
    table->file = &broken;
    for (uint32_t step = 0; step < steps; step++)
        moraine_engine_step(engine);
    table->file = sound;
    assert_int_equal(a.count, 1);

    while (moraine_engine_step(engine))
        continue;
    a.result = *moraine_job_result(job);
    moraine_job_free(job);
    return a;
}

/* By then the GPU has begun the pass, which runs to its end. */
static void a_pass_without_its_ngram_rows_gives_no_token(void **state) {
    (void)state;
    const answer whole = decode_through_read_errors(0), failed = decode_through_read_errors(8),
                 retried = decode_through_read_errors(1);
    assert_int_equal(failed.result.error.status, MORAINE_ERROR_IO);
    assert_int_equal(failed.count, 1);
    assert_int_equal(retried.count, 3);
    assert_memory_equal(retried.tokens, whole.tokens, sizeof whole.tokens);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(top_logits_give_the_tokens_of_whole_rows),
        cmocka_unit_test(a_narrow_mask_takes_the_whole_row_and_is_asked_for_once),
        cmocka_unit_test(late_ngram_rows_give_the_same_logits),
        cmocka_unit_test(a_pass_without_its_ngram_rows_gives_no_token),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
