/* Strata's expert profiles and draft vocabularies, on the CPU and on the simulated GPU. */
#include "base/numbers.h"
#include "base/path.h"
#include "pico.h"
#include "sampling/sampler.h"
#include "sim/sim.h"
#include "support/random.h"
#include "support/scratch.h"

enum { LAYERS = 4, EXPERTS = PICO_EXPERTS / LAYERS, CACHED = 11, DRAFTS = 3 };

typedef struct profile {
    char magic[4];
    uint32_t version, layers, experts, slots, ranked;
    uint16_t pairs[PICO_EXPERTS][2];
    int32_t ranks[PICO_EXPERTS];
} profile;

static moraine_model *model;

static int set_up(void **state) {
    mr_sim_install(&(mr_sim_config){0});
    assert_ok(moraine_model_open(NULL, &model, &error));
    return scratch_create(state);
}

static int tear_down(void **state) {
    moraine_model_close(model);
    return scratch_remove(state);
}

static moraine_engine *open_on(moraine_options options) {
    moraine_engine *engine = NULL;
    options.size = sizeof options;
    options.threads = 1;
    options.max_context = 256;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

/* ---- Expert profiles ---- */

/* `step` is odd, so every expert gets a rank. */
static profile ranking(uint32_t step) {
    profile p = {{'S', 'T', 'R', 'P'}, 1, LAYERS, EXPERTS, PICO_EXPERTS, PICO_EXPERTS, {{0}}, {0}};
    for (uint32_t rank = 0; rank < PICO_EXPERTS; rank++) {
        const uint32_t expert = (40 + rank * step) % PICO_EXPERTS;
        p.pairs[rank][0] = (uint16_t)(expert / EXPERTS);
        p.pairs[rank][1] = (uint16_t)(expert % EXPERTS);
        p.ranks[expert] = (int32_t)rank;
    }
    return p;
}

/* Returns how many experts of a rank below `count` are in VRAM. */
static uint32_t cached_of(const profile *p, uint32_t count, const char *home) {
    moraine_engine *engine = open_on((moraine_options){
        .devices = "0", .limit_experts = true, .expert_cache = CACHED, .state_directory = home});
    uint8_t tiers[PICO_EXPERTS];
    moraine_engine_tiers(engine, tiers);
    moraine_engine_close(engine);
    uint32_t cached = 0;
    for (uint32_t expert = 0; expert < PICO_EXPERTS; expert++)
        cached += tiers[expert] == MORAINE_TIER_VRAM && p->ranks[expert] < (int32_t)count;
    return cached;
}

static void a_profile_fills_the_cache(void **state) {
    (void)state;
    const mr_path home = mr_path_of("%s", scratch_path("home"));
    profile first = ranking(3), second = ranking(63);
    assert_true(cached_of(&first, CACHED, NULL) < CACHED / 2);
    assert_ok(moraine_model_add_expert_profile(model, scratch_write("first", &first, sizeof first), &error));
    assert_int_equal(cached_of(&first, CACHED, home.text), CACHED);

    /* One that ranks only some, over what the first run has saved. */
    second.ranked = 5;
    assert_ok(
        moraine_model_add_expert_profile(model, scratch_write("second", &second, sizeof second), &error));
    assert_int_equal(cached_of(&second, second.ranked, home.text), second.ranked);
}

static void assert_profile_refused(const profile *p, size_t bytes, moraine_status status, const char *words) {
    moraine_error error;
    assert_int_equal(moraine_model_add_expert_profile(model, scratch_write("bad.bin", p, bytes), &error),
                     status);
    assert_mentions(error.message, "bad.bin");
    assert_mentions(error.message, words);
}

static void bad_profiles(void **state) {
    (void)state;
    const profile good = ranking(5);
    assert_ok(moraine_model_add_expert_profile(model, scratch_write("good", &good, sizeof good), &error));
    for (size_t bytes = 0; bytes < offsetof(profile, ranks); bytes++)
        assert_profile_refused(&good, bytes, MORAINE_ERROR_FORMAT,
                               bytes < offsetof(profile, pairs) ? "is not an expert profile" : "is damaged");
#define REFUSED(change, status, words)                                                                       \
    do {                                                                                                     \
        profile p = ranking(7);                                                                              \
        change;                                                                                              \
        assert_profile_refused(&p, sizeof p, MORAINE_ERROR_##status, words);                                 \
    } while (0)
    REFUSED(p.magic[0] = 'G', FORMAT, "is not an expert profile");
    REFUSED(p.version = 2, UNSUPPORTED, "of version 2");
    REFUSED(p.experts = 512, ARGUMENT, "ranks 4 layers of 512 experts, and this model has 4 of 16");
    REFUSED(p.ranked = UINT32_MAX, FORMAT, "claims to rank 4294967295");
    REFUSED(p.ranked = 0, FORMAT, "claims to rank 0");
    REFUSED(p.pairs[63][0] = LAYERS, FORMAT, "which does not exist");
    REFUSED(p.pairs[63][1] = EXPERTS, FORMAT, "which does not exist");
    REFUSED(memcpy(p.pairs[9], p.pairs[0], sizeof *p.pairs), FORMAT, "expert 8 of layer 2 twice");
    assert_int_equal(cached_of(&good, CACHED, NULL), CACHED);
}

/* ---- Draft vocabularies ---- */

/* The drafts that follow the prompt and the reply's first token. */
static void draft(const char *devices, const chat *c, moraine_token *drafts, uint64_t *dense_bytes) {
    moraine_engine *engine = open_on((moraine_options){.devices = devices});
    moraine_sequence *sequence = NULL;
    const moraine_feed feed = {.size = sizeof feed, .tokens = c->tokens, .count = c->prompt_count};
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    assert_ok(moraine_sequence_draft(sequence, c->tokens[c->prompt_count], DRAFTS, drafts, &error));
    *dense_bytes = moraine_engine_plan(engine)->vram_dense + moraine_engine_plan(engine)->ram_work;
    moraine_sequence_free(sequence);
    moraine_engine_close(engine);
}

/* Runs of ids and single ones, descending, and then `extra`. Leaves out `absent`. */
static void use_vocabulary(const moraine_token *extra, size_t extra_count, moraine_token absent) {
    moraine_token ids[PICO_VOCABULARY + LONGEST_CHAT];
    size_t count = 0;
    for (moraine_token id = PICO_VOCABULARY - 1; id >= 0; id--)
        if ((id % 7 == 0 || id % 100 < 9) && id != absent)
            ids[count++] = id;
    for (size_t i = 0; i < extra_count; i++)
        if (extra[i] != absent)
            ids[count++] = extra[i];
    assert_ok(
        moraine_model_add_draft_vocabulary(model, scratch_write("ids", ids, count * sizeof *ids), &error));
}

static void check_drafts(const char *devices) {
    const chat c = golden_chat("hello");
    moraine_token whole[DRAFTS], narrow[DRAFTS];
    uint64_t bytes[2];
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    draft(devices, &c, whole, &bytes[0]);
    use_vocabulary(whole, DRAFTS, -1);
    draft(devices, &c, narrow, &bytes[1]);
    assert_memory_equal(narrow, whole, sizeof whole);
    assert_true(bytes[1] > bytes[0] || strcmp(devices, "cpu") == 0); /* which counts in steps of 2 MiB */

    use_vocabulary(whole, DRAFTS, whole[0]);
    draft(devices, &c, narrow, &bytes[1]);
    assert_int_not_equal(narrow[0], whole[0]);

    use_vocabulary(c.tokens + c.prompt_count, c.reply_count, -1);
    moraine_engine *engine = open_on((moraine_options){.devices = devices});
    assert_golden_reply(engine, &c);
    assert_true(moraine_engine_stats(engine)->drafts_accepted > 0);
    moraine_engine_close(engine);
}

static void drafts_on_the_cpu(void **state) {
    (void)state;
    check_drafts("cpu");
}

static void drafts_on_the_gpu(void **state) {
    (void)state;
    check_drafts("0");
}

/* A real head is gathered in pieces, which start and end inside rows and runs. */
static void any_piece_of_the_head(void **state) {
    (void)state;
    static const moraine_token tokens[] = {0, 1, 2, 5, 7, 8};
    const char rows[] = "aAbBcCdDeEfFgGhHiI", head[] = "aAbBcCfFhHiI";
    mr_file file;
    assert_ok(mr_file_wrap(&file, "rows", (const uint8_t *)rows, strlen(rows), &error));
    const mr_weights weights = {.output = {.data = file.data, .file = &file, .row_bytes = 2},
                                .draft_vocab = tokens};
    for (size_t first = 0; first < strlen(head); first++) {
        for (size_t bytes = 1; first + bytes <= strlen(head); bytes++) {
            uint8_t got[sizeof head] = {0};
            assert_ok(mr_draft_head_read(&weights, first, bytes, got, &error));
            assert_memory_equal(got, head + first, bytes);
            assert_int_equal(got[bytes], 0);
        }
    }
    mr_file_close(&file);
}

/* A draft from a draft vocabulary is the usual one with the other tokens ruled out: it has the same penalties
 * and noise. */
static void drafts_draw_alike(void **state) {
    (void)state;
    enum { WORDS = 500, KEPT = 100, HISTORY = 200 };
    mr_sampler *whole = NULL, *narrow = NULL;
    moraine_token kept[KEPT], tokens[HISTORY];
    for (int i = 0; i < KEPT; i++)
        kept[i] = 5 * i + i % 3;
    assert_ok(mr_sampler_new(WORDS, NULL, &whole, &error));
    assert_ok(mr_sampler_new(WORDS, NULL, &narrow, &error));
    assert_ok(mr_sampler_set_draft_vocabulary(narrow, kept, KEPT, &error));
    for (uint64_t round = 0, seed = 1; round < 100; round++) {
        float all[WORDS], few[KEPT], probabilities[2];
        for (int i = 0; i < WORDS; i++)
            all[i] = -1000;
        for (int i = 0; i < KEPT; i++)
            all[kept[i]] = few[i] = random_normal(&seed);
        for (int i = 0; i < HISTORY; i++)
            tokens[i] = (moraine_token)(random_bits(&seed) % WORDS);
        const moraine_sampling sampling = {sizeof sampling, 1, 20, 0.95F, 0, 1.5F, 0.1F, 1.2F, round};
        const mr_sampler_context context = {.tokens = tokens, .count = HISTORY, .prompt_count = HISTORY / 2};
        moraine_token drafts[2];
        assert_true(mr_sampler_draft(whole, &sampling, all, &context, &drafts[0], &probabilities[0]));
        assert_true(mr_sampler_draft(narrow, &sampling, few, &context, &drafts[1], &probabilities[1]));
        assert_int_equal(drafts[0], drafts[1]);
        assert_float_equal(probabilities[0], probabilities[1], 1e-6);
    }
    mr_sampler_free(whole);
    mr_sampler_free(narrow);
}

static void bad_vocabularies(void **state) {
    (void)state;
    const struct {
        moraine_token ids[2];
        size_t bytes;
        const char *words;
    } cases[] = {{{1, 2}, 0, "it has 0"},
                 {{1, 2}, 7, "it has 7"},
                 {{1, PICO_VOCABULARY}, 8, "lists the token 1280, and this model has only 1280"},
                 {{-1, 2}, 8, "lists the token -1"}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        moraine_error error;
        const char *path = scratch_write("bad.bin", cases[i].ids, cases[i].bytes);
        assert_int_equal(moraine_model_add_draft_vocabulary(model, path, &error), MORAINE_ERROR_FORMAT);
        assert_mentions(error.message, cases[i].words);
    }
    assert_int_equal(moraine_model_add_draft_vocabulary(model, scratch_path("absent"), NULL),
                     MORAINE_ERROR_IO);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_profile_fills_the_cache), TEST(bad_profiles),      TEST(drafts_on_the_cpu),
        TEST(drafts_on_the_gpu),         TEST(drafts_draw_alike), TEST(bad_vocabularies),
        TEST(any_piece_of_the_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
