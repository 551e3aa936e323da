/* Continuous batching, preemption, speculative decoding and failed passes: the built-in model on the CPU. */
#include "base/os_write.h"
#include "engine/job.h"
#include "fixture.h"

typedef struct running {
    chat chat;
    answer answer;
    moraine_job *job;
} running;

static void start_request(running *r, moraine_request request) {
    r->answer = (answer){0};
    request.user = &r->answer;
    request.on_token = collect_token;
    assert_ok(moraine_job_start(engine, &request, &r->job, &error));
}

static void start_chat(running *r, const char *name) {
    r->chat = golden_chat(name);
    start_request(r, request_for(&r->chat));
}

static void run_all(void) {
    do
        favour_drafts(engine, false);
    while (moraine_engine_step(engine));
}

static moraine_result finish(running *r) {
    assert_non_null(moraine_job_result(r->job));
    moraine_result result = *moraine_job_result(r->job);
    moraine_job_free(r->job);
    return result;
}

static moraine_result finish_golden(running *r) {
    assert_int_equal(r->answer.count, r->chat.reply_count);
    assert_memory_equal(r->answer.tokens, r->chat.tokens + r->chat.prompt_count,
                        r->answer.count * sizeof(moraine_token));
    return finish(r);
}

static void step_until_decoding(const running *r) {
    while (r->answer.count == 0)
        assert_true(moraine_engine_step(engine));
}

/* ---- Batches ---- */

static void every_golden_chat_is_answered_in_a_batch(void **state) {
    (void)state;
    static running all[64];
    open_engine((moraine_options){0});
    json_object *cases = golden_load("chats");
    const size_t count = SHORTENED ? 8 : json_object_array_length(cases);
    for (size_t i = 0; i < count; i++)
        start_chat(&all[i],
                   json_object_get_string(golden_field(json_object_array_get_idx(cases, i), "name")));
    json_object_put(cases);
    assert_true(moraine_engine_step(engine));
    const moraine_stats *stats = moraine_engine_stats(engine);
    assert_true(stats->jobs_running == 4 && stats->jobs_waiting == count - 4);
    while (moraine_engine_step(engine))
        continue;
    for (size_t i = 0; i < count; i++)
        assert_int_equal(finish_golden(&all[i]).finish, MORAINE_FINISH_STOP);
    assert_int_equal(spy.most_segments, 4);
    assert_int_equal(moraine_engine_stats(engine)->jobs_running, 0);
}

static void a_short_prompt_overtakes_and_decode_runs_between_chunks(void **state) {
    (void)state;
    static running slow, quick;
    open_engine((moraine_options){.prefill = 32, .spec = 1});
    moraine_tokens tokens = system_prompt(600, "4821");
    add_question(&tokens, "What is the code for apple?");
    start_request(&slow, request_of(&tokens));
    moraine_tokens_free(&tokens); /* the job has its own */
    moraine_engine_step(engine);
    start_chat(&quick, "count_long");
    step_until_decoding(&quick);
    assert_true(slow.job->slot->seq.count <= 64);
    for (uint32_t chunks = 0; slow.answer.count == 0 && !quick.job->finished;) {
        const size_t answered = quick.answer.count;
        moraine_engine_step(engine);
        chunks = quick.answer.count > answered ? 0 : chunks + 1;
        assert_true(chunks <= 1);
    }
    run_all();
    finish_golden(&quick);
    assert_says(&slow.answer, "The code for apple is 4821.");
    finish(&slow);
}

static void a_system_prompt_is_prefilled_once_for_requests_that_come_together(void **state) {
    (void)state;
    static running all[3];
    static const char *const questions[] = {"What is the code for apple?", "Ping", "What is 17 + 25?"};
    open_engine((moraine_options){0});
    size_t shared = 0;
    for (size_t i = 0; i < MR_COUNT(all); i++) {
        moraine_tokens tokens = system_prompt(400, "77");
        shared = tokens.count;
        add_question(&tokens, questions[i]);
        start_request(&all[i], request_of(&tokens));
        moraine_tokens_free(&tokens);
    }
    run_all();
    assert_says(&all[0].answer, "The code for apple is 77.");
    assert_says(&all[2].answer, "17 + 25 = 42");
    for (size_t i = 0; i < MR_COUNT(all); i++)
        assert_int_equal(finish(&all[i]).reused_tokens, i ? shared : 0);
}

static void jobs_wait_or_are_preempted_when_memory_is_short(void **state) {
    (void)state;
    static running all[3];
    for (int no_cache = 0; no_cache < 2; no_cache++) {
        open_engine((moraine_options){.no_cache = no_cache});
        engine->plan.sequence_room = 2 * mr_plan_sequence(&engine->plan, MR_PAGE_TOKENS);
        start_chat(&all[0], "story_long");
        start_chat(&all[1], "count_long");
        start_chat(&all[2], "hello");
        step_until_decoding(&all[1]);
        assert_int_equal(moraine_engine_stats(engine)->jobs_waiting, 1);
        bool preempted = false;
        while (moraine_engine_step(engine))
            preempted |= !all[1].job->slot && !all[1].job->finished;
        assert_true(preempted);
        assert_int_equal(spy.pages_loaded > 0, !no_cache);
        for (size_t i = 0; i < MR_COUNT(all); i++)
            finish_golden(&all[i]);
    }
}

static void a_job_is_cancelled_at_once_wherever_it_is(void **state) {
    (void)state;
    static running first, second;
    open_engine((moraine_options){.batch = 1});
    start_chat(&first, "count");
    start_chat(&second, "hello");
    step_until_decoding(&first);
    assert_null(moraine_job_result(second.job));
    moraine_job_cancel(second.job);
    moraine_job_cancel(first.job);
    assert_false(moraine_engine_step(engine));
    assert_true(finish(&first).finish == MORAINE_FINISH_CANCELLED && finish(&second).generated_tokens == 0);
}

/* ---- Requests ---- */

static uint64_t mask[PICO_VOCABULARY / 64];

static const uint64_t *give_mask(void *user) {
    (void)user;
    return mask;
}

static void a_request_narrows_and_prolongs_its_answer(void **state) {
    (void)state;
    static running r;
    open_engine((moraine_options){0});
    r.chat = golden_chat("hello");
    moraine_request request = request_for(&r.chat);
    request.max_new = (uint32_t)r.chat.reply_count + 3;
    request.ignore_stop = true;
    assert_int_equal(ask(engine, request, 0).result.finish, MORAINE_FINISH_LENGTH);

    request.allowed = give_mask;
    mask[1] = 1ULL << 36;
    answer narrow = ask(engine, request, 0);
    for (size_t i = 0; i < narrow.count; i++)
        assert_int_equal(narrow.tokens[i], 100);

    mask[1] = 0;
    moraine_error error;
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_ARGUMENT);
    assert_mentions(error.message, "allows no token");
}

/* ---- Failures ---- */

static void bad_logits_fail_one_job_and_are_forgotten(void **state) {
    (void)state;
    static running good, bad;
    char *folder = strdup(scratch_path("poisoned"));
    open_engine((moraine_options){.cache_directory = folder});
    start_chat(&bad, "count");
    run_all();
    finish_golden(&bad);

    start_chat(&good, "story");
    start_chat(&bad, "count");
    step_until_decoding(&bad);
    spy.poison = bad.job->slot->seq.state;
    while (!moraine_job_result(bad.job))
        moraine_engine_step(engine);
    spy.poison = NULL;
    run_all();
    finish_golden(&good);
    moraine_result failed = finish(&bad);
    assert_true(failed.finish == MORAINE_FINISH_ERROR && failed.reused_tokens > 0);
    assert_mentions(failed.error.message, "nan");
    assert_int_equal(assert_golden_reply(engine, &bad.chat), 0);
    free(folder);
}

static void a_failed_pass_goes_back_to_the_last_checkpoint(void **state) {
    (void)state;
    static running r;
    open_engine((moraine_options){.spec = 1});
    start_chat(&r, "recall_turns");
    step_until_decoding(&r);
    spy = (spy_counts){.failures = 2};
    run_all();
    finish_golden(&r);
    assert_true(spy.checkpoints_loaded == 2 && spy.rows < r.chat.reply_count + 2 * (size_t)MR_DECODE_ROWS);

    spy.failures = 100;
    moraine_error error;
    moraine_request request = request_for(&r.chat);
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_DEVICE);
    assert_mentions(error.message, "the spy");
    spy.failures = 0;
    assert_golden_reply(engine, &r.chat);
}

static void a_job_recovers_while_an_older_one_waits_for_its_memory(void **state) {
    (void)state;
    static running older, younger;
    open_engine((moraine_options){.spec = 1});
    start_chat(&older, "count");
    start_chat(&younger, "sum");
    step_until_decoding(&younger);
    mr_slots_evict(&engine->slots, older.job->slot); /* as when its pages could not be loaded */
    older.job->slot = NULL;
    engine->plan.sequence_room = 0;
    spy.failures = 1;
    for (int steps = 0; moraine_engine_step(engine); steps++)
        assert_true(steps < LONGEST_CHAT);
    finish_golden(&older);
    finish_golden(&younger);
}

/* ---- Drafts ---- */

static moraine_result run_story(moraine_options options) {
    static running r;
    open_engine(options);
    start_chat(&r, "story");
    step_until_decoding(&r);
    spy = (spy_counts){0};
    run_all();
    return finish_golden(&r);
}

static void drafts_save_passes_within_their_limits(void **state) {
    (void)state;
    moraine_result result = run_story((moraine_options){.spec = 4});
    assert_int_equal(spy.most_rows, 4);
    assert_int_equal(spy.passes + result.drafts_accepted + 1, result.generated_tokens);
    assert_true(result.drafts_accepted < result.drafts && spy.passes < result.generated_tokens / 2);
    assert_int_equal(moraine_engine_stats(engine)->drafts_accepted, result.drafts_accepted);

    run_story((moraine_options){0});
    assert_int_equal(spy.most_rows, MR_DECODE_ROWS);
    const double mtp_steps = (double)spy.draft_passes / spy.passes;
    run_story((moraine_options){.spec_min_p = 1});
    assert_true((double)spy.draft_passes / spy.passes < mtp_steps);
    assert_int_equal(run_story((moraine_options){.spec = 1}).drafts + spy.draft_passes, 0);
}

static void a_copy_is_drafted_by_prompt_lookup(void **state) {
    (void)state;
    static running r;
    open_engine((moraine_options){0});
    moraine_tokens tokens = {0};
    add_question(&tokens, "Repeat: the quick brown fox jumps over the lazy dog and runs to the river");
    start_request(&r, request_of(&tokens));
    while (r.answer.count < 5)
        assert_true(moraine_engine_step(engine));
    spy = (spy_counts){0};
    const size_t before = r.answer.count;
    favour_drafts(engine, true);
    moraine_engine_step(engine);
    assert_true(r.answer.count - before == MR_DECODE_ROWS && spy.draft_passes == 0);
    moraine_job_free(r.job);
    moraine_tokens_free(&tokens);
}

static void a_sequence_gives_the_golden_drafts(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    chat c = golden_chat("count");
    const moraine_token *reply = c.tokens + c.prompt_count;
    moraine_token drafts[MR_DECODE_ROWS];
    assert_int_equal(moraine_sequence_draft(sequence, reply[0], 3, drafts, NULL), MORAINE_ERROR_ARGUMENT);
    moraine_feed feed = {
        .size = sizeof feed, .tokens = c.tokens, .count = c.prompt_count, .rows = 5, .as_drafts = true};
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    assert_ok(moraine_sequence_draft(sequence, reply[0], 3, drafts, &error));
    assert_memory_equal(drafts, reply + 1, 3 * sizeof *drafts); /* the first round of speculation.json */
    assert_int_equal(moraine_sequence_draft(sequence, reply[0], 8, drafts, NULL), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(tokens_read(sequence), c.prompt_count);
    moraine_sequence_free(sequence);
}

static void the_draft_statistics_are_kept(void **state) {
    (void)state;
    char *folder = strdup(scratch_path("state"));
    run_story((moraine_options){.state_directory = folder});
    const mr_spec_stats measured = engine->tuner.stats;
    char *path = strdup(engine->spec_stats_path);
    open_engine((moraine_options){.state_directory = folder});
    assert_memory_equal(&engine->tuner.stats, &measured, sizeof measured);
    assert_int_equal(notices.count, 0);
    close_engine();

    assert_ok(mr_file_replace(path, "MRDRAFTS\x01\0\0\0", 12, &error));
    run_story((moraine_options){.state_directory = folder});
    assert_mentions(notices.last, "damaged");
    close_engine();
    assert_ok(mr_file_replace(path, "MRDRAFTS\x02\0\0\0", 12, &error));
    run_story((moraine_options){.state_directory = folder});
    close_engine();
    assert_mentions(notices.last, "not saved");
    free(path);
    free(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_golden_chat_is_answered_in_a_batch),
        cmocka_unit_test(a_short_prompt_overtakes_and_decode_runs_between_chunks),
        cmocka_unit_test(a_system_prompt_is_prefilled_once_for_requests_that_come_together),
        cmocka_unit_test(jobs_wait_or_are_preempted_when_memory_is_short),
        cmocka_unit_test(a_job_is_cancelled_at_once_wherever_it_is),
        cmocka_unit_test(a_request_narrows_and_prolongs_its_answer),
        cmocka_unit_test(bad_logits_fail_one_job_and_are_forgotten),
        cmocka_unit_test(a_failed_pass_goes_back_to_the_last_checkpoint),
        cmocka_unit_test(a_job_recovers_while_an_older_one_waits_for_its_memory),
        cmocka_unit_test(drafts_save_passes_within_their_limits),
        cmocka_unit_test(a_copy_is_drafted_by_prompt_lookup),
        cmocka_unit_test(a_sequence_gives_the_golden_drafts),
        cmocka_unit_test(the_draft_statistics_are_kept),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
