/* Pictures through moraine.h: the goldens, the prefix cache, and jobs beside one another. */
#include "engine/job.h"
#include "engine/pico.h"
#include "engine/picture.h"
#include "sim/sim.h"
#include "support/metrics.h"
#include "support/scratch.h"

#include <math.h>
#include <stdio.h>

#define QUESTION "What is in this picture?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

typedef struct sample {
    json_object *golden;
    moraine_picture *picture;
    chat chat;
} sample;

static moraine_model *model;
static json_object *goldens;
static sample samples[2], *const circle = &samples[0], *const triangle = &samples[1];

static moraine_picture *open_picture(const moraine_model *owner, const char *name, size_t padding) {
    char path[128];
    mr_file file;
    moraine_picture *picture = NULL;
    snprintf(path, sizeof path, "tests/golden/%s", name);
    assert_ok(mr_file_open(&file, path, &error));
    uint8_t *bytes = memcpy(allocate(file.size + padding, 1), file.data, file.size);
    assert_ok(moraine_picture_open(owner, bytes, file.size + padding, &picture, &error));
    free(bytes);
    mr_file_close(&file);
    return picture;
}

static void close_model(void) {
    for (size_t i = 0; i < MR_COUNT(samples); i++)
        moraine_picture_free(samples[i].picture);
    moraine_model_close(model);
}

/* Closes the one before. */
static void open_model(uint32_t max_tokens) {
    close_model();
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    assert_ok(moraine_model_add_vision(
        model, &(moraine_vision){sizeof(moraine_vision), .max_tokens = max_tokens}, &error));
    for (size_t i = 0; i < MR_COUNT(samples); i++) {
        sample *s = &samples[i];
        s->golden = json_object_array_get_idx(goldens, i);
        s->picture = open_picture(model, json_object_get_string(golden_field(s->golden, "image")), 0);
        s->chat.prompt_count = copy_tokens(s->golden, "prompt_tokens", s->chat.tokens);
        s->chat.reply_count = copy_tokens(s->golden, "reply_tokens", s->chat.tokens + s->chat.prompt_count);
    }
}

static int set_up(void **state) {
    goldens = golden_load("images");
    return scratch_create(state);
}

static int open_pico(void **state) {
    (void)state;
    open_model(0);
    return 0;
}

static int tear_down(void **state) {
    close_model();
    json_object_put(goldens);
    return scratch_remove(state);
}

static moraine_engine *open_engine(const char *devices, moraine_options options) {
    moraine_engine *engine = NULL;
    options.size = sizeof options;
    options.devices = devices;
    options.threads = 1;
    options.max_context = 1024;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

static moraine_request request_about(const sample *s) {
    moraine_request request = request_for(&s->chat);
    request.pictures = (const moraine_picture *const *)&s->picture;
    request.picture_count = 1;
    request.max_new = 32;
    return request;
}

static void assert_names(const answer *a, const sample *s) {
    assert_int_equal(a->count, s->chat.reply_count);
    assert_memory_equal(a->tokens, s->chat.tokens + s->chat.prompt_count, a->count * sizeof *a->tokens);
}

static moraine_result ask_about(moraine_engine *engine, const sample *s) {
    const answer a = ask(engine, request_about(s), 0);
    assert_names(&a, s);
    return a.result;
}

/* ---- The goldens ---- */

static void check_vectors_and_positions(moraine_engine *engine, const sample *s) {
    const moraine_request request = request_about(s);
    const uint32_t count = (uint32_t)(s->chat.prompt_count + s->chat.reply_count - 1);
    chat stamped = s->chat;
    mr_job_pictures pictures = {0};
    assert_ok(mr_job_pictures_open(&pictures, model, &request, stamped.tokens, &error));
    while (!mr_job_pictures_are_ready(&pictures, 0, count))
        assert_ok(mr_job_pictures_prepare(&pictures, engine, 0, count, false, &error));
    size_t values;
    float *expected = golden_floats(golden_field(s->golden, "embeddings"), &values);
    assert_at_most(largest_difference(pictures.spans[0].vectors, expected, values), 1e-3, "the vectors");

    mr_batch batch = {0};
    const mr_span span = {
        .tokens = stamped.tokens, .rows = count, .pictures = pictures.spans, .picture_count = 1};
    assert_ok(mr_inputs_build(engine->inputs, &span, 1, &batch, &error));
    int32_t *triples = golden_integers(golden_field(s->golden, "rope_positions"), NULL);
    for (size_t row = 0; row < count; row++) {
        for (size_t j = 0; j < MR_ROPE / 2; j++) {
            const double angle = triples[3 * row + j % 3] * pow(1e7, -2.0 * (double)j / MR_ROPE);
            assert_at_most(fabs(batch.rope[row].sin[j] - sin(angle)), 1e-6, "row %zu", row);
        }
        if (row % MR_INDEX_BLOCK == MR_INDEX_BLOCK - 1)
            assert_memory_equal(&batch.block_rope[row], &batch.rope[row + 1 - MR_INDEX_BLOCK],
                                sizeof(mr_rope_angles));
    }
    free(triples);
    free(expected);
    mr_job_pictures_free(&pictures);
}

static void keep_logits(void *user, const float *logits) {
    memcpy(user, logits, PICO_VOCABULARY * sizeof *logits);
}

static void logits_after(moraine_engine *engine, moraine_request request, size_t count, float *logits) {
    request.prompt_count = count;
    request.max_new = 1;
    request.user = logits;
    request.on_logits = keep_logits;
    assert_ok(moraine_generate(engine, &request, NULL, &error));
}

static void the_reference_meets_the_goldens(void **state) {
    (void)state;
    moraine_engine *engine = open_engine("reference", (moraine_options){0});
    for (const sample *s = samples; s < samples + MR_COUNT(samples); s++) {
        moraine_tokens own = {0};
        assert_ok(moraine_tokenize(model, "<|im_start|>user\n", 17, true, &own, &error));
        assert_ok(moraine_picture_tokenize(s->picture, &own, &error));
        assert_ok(moraine_tokenize(model, QUESTION, strlen(QUESTION), true, &own, &error));
        assert_int_equal(own.count, s->chat.prompt_count);
        assert_memory_equal(own.ids, s->chat.tokens, own.count * sizeof *own.ids);
        moraine_tokens_free(&own);
        check_vectors_and_positions(engine, s);
        ask_about(engine, s);
    }
    moraine_engine_close(engine);
}

static void the_reference_gives_the_golden_logits(void **state) {
    (void)state;
    moraine_engine *engine = open_engine("reference", (moraine_options){0});
    for (const sample *s = samples; s < samples + MR_COUNT(samples); s++) {
        size_t count;
        int32_t *positions = golden_integers(golden_field(s->golden, "positions"), &count);
        float *expected = golden_floats(golden_field(s->golden, "logits"), NULL), got[PICO_VOCABULARY];
        for (size_t i = 0; i < count; i++) {
            logits_after(engine, request_about(s), (size_t)positions[i] + 1, got);
            assert_at_most(largest_difference(got, expected + i * PICO_VOCABULARY, PICO_VOCABULARY), 1e-3,
                           "position %d", positions[i]);
        }
        free(positions);
        free(expected);
    }
    moraine_engine_close(engine);
}

/* Chunks that cut the picture anywhere, down to those that use the decode kernels. */
static void passes_of_any_length_name_it(void **state) {
    (void)state;
    const moraine_sampling penalised = {.size = sizeof penalised, .top_p = 1, .repetition_penalty = 1.01f};
    for (uint32_t prefill = 1; prefill < 100; prefill = 4 * prefill + 1) {
        moraine_engine *engine = open_engine("cpu", (moraine_options){.prefill = prefill});
        moraine_request request = request_about(triangle);
        request.sampling = &penalised;
        const answer a = ask(engine, request, 0);
        assert_names(&a, triangle);
        assert_int_equal(a.result.pictures_encoded, 1);
        assert_true(prefill == 1 || a.result.drafts_accepted > 0);
        moraine_engine_close(engine);
    }
}

/* A small picture, since the simulator is slow. Its decode passes must not replay the graph of a pass of
 * text. */
static void the_gpu_takes_pictures_in_both_kinds_of_pass(void **state) {
    (void)state;
    open_model(6);
    const moraine_picture *picture = circle->picture;
    moraine_tokens tokens = {0};
    assert_ok(moraine_tokens_append(&tokens, (moraine_token[]){1, 2, 3, 4}, 4, &error));
    assert_ok(moraine_picture_tokenize(picture, &tokens, &error));
    const moraine_request request = {sizeof request, tokens.ids, .pictures = &picture, .picture_count = 1};
    float expected[PICO_VOCABULARY], blind[PICO_VOCABULARY], got[PICO_VOCABULARY];
    moraine_engine *engine = open_engine("reference", (moraine_options){0});
    logits_after(engine, request, tokens.count - 1, expected);
    logits_after(engine, (moraine_request){sizeof request, .prompt = tokens.ids}, tokens.count - 1, blind);
    moraine_engine_close(engine);

    const moraine_options ways[] = {{.prefill = 16},
                                    {.prefill = 3},
                                    {.prefill = 16, .vision_on_cpu = true},
                                    {.prefill = 16, .devices = "0,1"}};
    for (size_t i = 0; i < MR_COUNT(ways); i++) {
        mr_sim_install(&(mr_sim_config){0});
        if (ways[i].devices)
            mr_sim_add(&(mr_sim_config){0});
        engine = open_engine(ways[i].devices ? ways[i].devices : "0", ways[i]);
        const moraine_plan *plan = moraine_engine_plan(engine);
        assert_int_equal(plan->vision_on_gpu, !ways[i].vision_on_cpu);
        assert_int_equal(plan->vision_loan > 0, plan->vision_on_gpu);
        assert_in_range(plan->vision_loan, 0, plan->prompt_loan);
        assert_in_range(plan->ram_vision, 1, plan->ram_work);
        const uint64_t vram = mr_sim_count().vram_bytes;
        logits_after(engine, request, tokens.count - 1, got);
        assert_at_most(relative_error(got, expected, PICO_VOCABULARY),
                       relative_error(blind, expected, PICO_VOCABULARY) / 10, "way %zu", i);
        assert_int_equal(mr_sim_count().vram_bytes, vram);
        moraine_engine_close(engine);
        mr_sim_remove();
    }
    moraine_tokens_free(&tokens);
}

/* ---- Conversations ---- */

static void conversations_know_their_pictures(void **state) {
    (void)state;
    /* The same tokens, and the same pixels too, in another file. */
    sample copy = *circle;
    copy.picture = open_picture(model, "red_circle.png", 1);
    char folder[512];
    snprintf(folder, sizeof folder, "%s", scratch_path("conversations"));
    for (int start = 0; start < 2; start++) {
        moraine_engine *engine = open_engine("cpu", (moraine_options){.cache_directory = folder});
        assert_int_equal(ask_about(engine, circle).pictures_encoded, start == 0);
        const moraine_result again = ask_about(engine, circle);
        assert_int_equal(again.pictures_encoded, 0);
        assert_in_range(again.reused_tokens, 85, again.prompt_tokens);
        if (start == 1) {
            const moraine_result other = ask_about(engine, &copy);
            assert_int_equal(other.pictures_encoded, 1);
            assert_int_equal(other.known_tokens, 0);
        }
        moraine_engine_close(engine);
    }
    moraine_picture_free(copy.picture);
}

static void a_second_picture_follows_on(void **state) {
    (void)state;
    chat both = circle->chat;
    size_t count = both.prompt_count + both.reply_count;
    both.tokens[count++] = both.tokens[2]; /* a newline */
    memcpy(both.tokens + count, triangle->chat.tokens, triangle->chat.prompt_count * sizeof *both.tokens);
    both.prompt_count = count + triangle->chat.prompt_count;
    moraine_request request = request_for(&both);
    request.pictures = (const moraine_picture *[]){circle->picture, triangle->picture};
    request.picture_count = 2;

    mr_job_pictures pictures = {0};
    chat stamped = both;
    assert_ok(mr_job_pictures_open(&pictures, model, &request, stamped.tokens, &error));
    assert_int_equal(pictures.spans[1].first, count + 4);
    assert_int_equal(pictures.spans[1].rope_position,
                     39 + 2 + 4); /* the golden ends before 39; two end the turn, and four start one */
    mr_job_pictures_free(&pictures);

    float fresh[PICO_VOCABULARY], resumed[PICO_VOCABULARY];
    moraine_engine *engine = open_engine("cpu", (moraine_options){.no_cache = true});
    logits_after(engine, request, both.prompt_count, fresh);
    assert_int_equal(engine->result.pictures_encoded, 2);
    moraine_engine_close(engine);
    engine = open_engine("cpu", (moraine_options){0});
    ask_about(engine, circle);
    logits_after(engine, request, both.prompt_count, resumed);
    assert_int_equal(engine->result.pictures_encoded, 1);
    assert_memory_equal(fresh, resumed, sizeof fresh);
    moraine_engine_close(engine);
}

/* Conversations on disk have these ids. */
static void the_key_stays_as_it_is(void **state) {
    (void)state;
    moraine_token stamp[80];
    mr_picture_stamp(circle->picture, stamp);
    assert_int_equal(stamp[0], -1655944978);
    assert_int_equal(stamp[72], stamp[0]);
}

/* ---- Jobs ---- */

static moraine_job *start_job(moraine_engine *engine, moraine_request request, answer *a) {
    moraine_job *job = NULL;
    request.user = a;
    request.on_token = collect_token;
    assert_ok(moraine_job_start(engine, &request, &job, &error));
    return job;
}

static void answers_go_on_beside_pictures(void **state) {
    (void)state;
    static answer running, answers[3];
    moraine_engine *engine =
        open_engine("cpu", (moraine_options){.spec = 1, .prefill = 32, .no_cache = true});
    const chat hello = golden_chat("hello");
    moraine_request endless = request_for(&hello);
    endless.ignore_stop = true;
    moraine_job *first = start_job(engine, endless, &running), *jobs[MR_COUNT(answers)];
    while (running.count == 0)
        moraine_engine_step(engine);
    for (size_t i = 0; i < MR_COUNT(jobs); i++) {
        sample own = samples[i % 2];
        own.picture = open_picture(model, i % 2 ? "blue_triangle.png" : "red_circle.png", i);
        jobs[i] = start_job(engine, request_about(&own), &answers[i]);
        moraine_picture_free(own.picture);
    }
    size_t silent = 0;
    for (size_t steps = 0; !moraine_job_result(jobs[2]) && !moraine_job_result(first); steps++) {
        const size_t before = running.count;
        moraine_engine_step(engine);
        silent = running.count > before ? 0 : silent + 1;
        assert_in_range(silent, 0, 1);
        if (steps == 2)
            moraine_job_cancel(jobs[0]); /* in the middle of its picture */
    }
    moraine_job_free(first);
    while (moraine_engine_step(engine))
        continue;
    assert_int_equal(moraine_job_result(jobs[0])->finish, MORAINE_FINISH_CANCELLED);
    assert_names(&answers[1], triangle);
    assert_names(&answers[2], circle);
    for (size_t i = 0; i < MR_COUNT(jobs); i++)
        moraine_job_free(jobs[i]);
    moraine_engine_close(engine);
}

static void a_preempted_job_goes_on_within_its_picture_or_its_answer(void **state) {
    (void)state;
    const chat hello = golden_chat("hello");
    moraine_request endless = request_for(&hello);
    endless.ignore_stop = true;
    for (int way = 0; way < 4; way++) {
        const bool no_cache = way % 2, answering = way / 2;
        static answer older, younger;
        older = younger = (answer){0};
        moraine_engine *engine =
            open_engine("cpu", (moraine_options){.spec = 1, .prefill = 32, .no_cache = no_cache});
        moraine_job *first = start_job(engine, endless, &older);
        moraine_job *second = start_job(engine, request_about(circle), &younger);
        do {
            engine->chunk_budget.owed = 0; /* so that the clock does not decide how far the older one gets */
            moraine_engine_step(engine);
        } while (answering ? younger.count < 2 : second->slot->seq.count == 0);

        first->slot->reserved = 0; /* as if it outgrew its pages, when there are no more */
        engine->chunk_budget.owed = 1;
        engine->plan.sequence_room = 0;
        while (second->slot)
            moraine_engine_step(engine);
        assert_null(moraine_job_result(second));
        assert_true(answering || younger.count == 0);
        moraine_job_free(first);
        while (moraine_engine_step(engine))
            continue;
        assert_names(&younger, circle);
        assert_int_equal(moraine_job_result(second)->pictures_encoded, answering && !no_cache ? 1 : 2);
        moraine_job_free(second);
        moraine_engine_close(engine);
    }
}

static void wrong_requests_are_refused(void **state) {
    (void)state;
    moraine_error error;
    moraine_engine *engine = open_engine("cpu", (moraine_options){0});
    moraine_request request = request_about(circle);
    request.prompt = triangle->chat.tokens;
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_ARGUMENT);
    assert_mentions(error.message, "no place for image 0");
    request = request_about(circle);
    request.pictures = (const moraine_picture *[]){circle->picture, circle->picture};
    request.picture_count = 2;
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_ARGUMENT);
    assert_mentions(error.message, "no place for image 1");

    moraine_model *other = NULL;
    moraine_picture *picture = NULL;
    assert_ok(moraine_model_open(NULL, &other, &error));
    assert_int_equal(moraine_picture_open(other, "", 0, &picture, &error), MORAINE_ERROR_ARGUMENT);
    assert_mentions(error.message, "no vision encoder");
    const moraine_vision crossed = {sizeof crossed, .min_tokens = 9, .max_tokens = 8};
    assert_int_equal(moraine_model_add_vision(other, &crossed, &error), MORAINE_ERROR_ARGUMENT);
    assert_ok(moraine_model_add_vision(other, NULL, &error));
    sample foreign = *circle;
    foreign.picture = open_picture(other, "red_circle.png", 0);
    request = request_about(&foreign);
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_ARGUMENT);
    assert_mentions(error.message, "not opened for this model");
    moraine_picture_free(foreign.picture);
    moraine_model_close(other);
    moraine_engine_close(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_reference_meets_the_goldens, open_pico),
        cmocka_unit_test_setup(the_reference_gives_the_golden_logits, open_pico),
        cmocka_unit_test_setup(passes_of_any_length_name_it, open_pico),
        cmocka_unit_test_setup(the_gpu_takes_pictures_in_both_kinds_of_pass, open_pico),
        cmocka_unit_test_setup(conversations_know_their_pictures, open_pico),
        cmocka_unit_test_setup(a_second_picture_follows_on, open_pico),
        cmocka_unit_test_setup(the_key_stays_as_it_is, open_pico),
        cmocka_unit_test_setup(answers_go_on_beside_pictures, open_pico),
        cmocka_unit_test_setup(a_preempted_job_goes_on_within_its_picture_or_its_answer, open_pico),
        cmocka_unit_test_setup(wrong_requests_are_refused, open_pico),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
