/* moraine.h on a simulated GPU: ceilings, fallbacks, and the profile. */
#include "backend/backend.h"
#include "base/numbers.h"
#include "base/os.h"
#include "pico.h"
#include "sim/sim.h"
#include "support/scratch.h"

#include <stdio.h>

#define DRIVER_BYTES (64 * MR_MIB)

static moraine_model *model;
static struct {
    int count;
    char last[2 * sizeof(moraine_error)];
} notices;

static int open_model(void **state) {
    assert_ok(moraine_model_open(NULL, &model, &error));
    return scratch_create(state);
}

static int close_model(void **state) {
    moraine_model_close(model);
    return scratch_remove(state);
}

static void on_notice(void *user, const char *message) {
    assert_ptr_equal(user, &notices);
    notices.count++;
    snprintf(notices.last, sizeof notices.last, "%s", message);
}

static void install_gpu(uint64_t vram) {
    mr_sim_install(&(mr_sim_config){.vram = vram, .vram_context = DRIVER_BYTES});
    notices.count = 0;
}

static moraine_options options_for(const char *devices) {
    return (moraine_options){.size = sizeof(moraine_options),
                             .devices = devices,
                             .threads = 2,
                             .max_context = 256,
                             .prefill = 16,
                             .user = &notices,
                             .notice = on_notice};
}

static moraine_engine *open_engine(moraine_options options) {
    moraine_engine *engine = NULL;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

static void assert_nothing_is_held(void) {
    assert_int_equal(mr_sim_count().vram_bytes, 0);
    assert_int_equal(mr_sim_count().pinned_bytes, 0);
}

static void close_engine(moraine_engine *engine) {
    moraine_engine_close(engine);
    assert_nothing_is_held();
}

static moraine_plan plan_for(moraine_options options) {
    moraine_plan *made = NULL;
    assert_ok(moraine_plan_make(model, &options, &made, &error));
    moraine_plan plan = *made;
    moraine_plan_free(made);
    return plan;
}

/* Only its start, as the simulator is slow. */
static void assert_says_hello(moraine_engine *engine) {
    chat hello = golden_chat("hello");
    answer a = ask(engine, request_for(&hello), 4);
    assert_memory_equal(a.tokens, hello.tokens + hello.prompt_count, 4 * sizeof *a.tokens);
}

static void assert_falls_back(moraine_options options, const char *reason) {
    moraine_engine *engine = open_engine(options);
    assert_null(moraine_engine_plan(engine)->device);
    assert_int_equal(notices.count, 1);
    assert_mentions(notices.last, "running on the CPU");
    assert_mentions(notices.last, reason);
    assert_nothing_is_held();
    assert_says_hello(engine);
    close_engine(engine);
}

static void assert_fails(moraine_options options, moraine_status status) {
    moraine_engine *engine;
    assert_int_equal(moraine_engine_open(model, &options, &engine, NULL), status);
    assert_null(engine);
    assert_int_equal(notices.count, 0);
    assert_nothing_is_held();
}

static void planning_takes_nothing_from_the_gpu(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    moraine_plan plan = plan_for(options_for(NULL));
    assert_int_equal(plan.experts_in_vram, PICO_EXPERTS);
    assert_int_equal(mr_sim_count().vram_peak, 0);
}

static void a_missing_gpu_fails_by_name(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    assert_fails(options_for("1"), MORAINE_ERROR_DEVICE);
}

static void a_small_gpu_falls_back_unless_named(void **state) {
    (void)state;
    install_gpu(DRIVER_BYTES + MR_MIB);
    assert_fails(options_for("0"), MORAINE_ERROR_MEMORY);
    assert_falls_back(options_for("auto"), "of VRAM");
    assert_int_equal(plan_for(options_for("auto")).vram_limit, 0);
}

static void a_context_that_does_not_fit_is_no_reason_to_fall_back(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    moraine_options options = options_for("auto");
    moraine_plan plan = plan_for(options);
    options.max_context = moraine_model_describe(model)->context_length;
    options.vram = plan.vram_driver + plan.vram_dense + plan.vram_work + plan.vram_pool +
                   options.max_context / 2 * plan.sequence_per_token;
    assert_fails(options, MORAINE_ERROR_CONTEXT);
}

static void every_failed_allocation_falls_back_unless_named(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    close_engine(open_engine(options_for("0")));
    uint64_t allocations = mr_sim_count().allocations;
    assert_true(allocations > 0);
    for (uint64_t nth = 1; nth <= allocations; nth++) {
        install_gpu(MR_GIB);
        mr_sim_fail_allocation(nth);
        assert_fails(options_for("0"), MORAINE_ERROR_MEMORY);
        mr_sim_fail_allocation(nth);
        assert_falls_back(options_for("auto"), "");
    }
}

static bool cancel_loading(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user, (void)stage, (void)done, (void)total;
    return false;
}

static void a_cancelled_load_does_not_go_on_with_the_cpu(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    moraine_options options = options_for("auto");
    options.progress = cancel_loading;
    assert_fails(options, MORAINE_CANCELLED);
}

static void a_pass_that_fails_clears_its_sequence(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    moraine_engine *engine = open_engine(options_for("0"));
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    moraine_feed feed = {.size = sizeof feed, .tokens = (moraine_token[]){5}, .count = 1};
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    mr_sim_fail_launch(3);
    assert_int_equal(moraine_sequence_feed(sequence, &feed, NULL), MORAINE_ERROR_DEVICE);
    assert_int_equal(tokens_read(sequence), 0);
    moraine_sequence_free(sequence);
    close_engine(engine);
}

/* The least VRAM with which the plan accepts the GPU. */
static uint64_t least_vram(moraine_options options) {
    uint64_t refused = 1, accepted = MR_GIB;
    while (accepted - refused > 1) {
        options.vram = (refused + accepted) / 2;
        moraine_plan *plan;
        *(moraine_plan_make(model, &options, &plan, NULL) == MORAINE_OK ? &accepted : &refused) =
            options.vram;
        moraine_plan_free(plan);
    }
    return accepted;
}

/* The context is full, and its last chunk is a whole prefill. */
static void the_tightest_ceilings_hold_a_full_sequence(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    moraine_options options = options_for("0");
    chat c = golden_chat("recall_absent");
    options.max_context = (uint32_t)c.prompt_count;
    options.prefill = options.max_context;
    options.vram = least_vram(options);
    options.ram = plan_for(options).ram_work + MR_MIB / 2;

    moraine_engine *engine = open_engine(options);
    assert_int_equal(ask(engine, request_for(&c), 0).tokens[0], c.tokens[c.prompt_count]);
    assert_ok(moraine_engine_settle(engine, &error));
    assert_in_range(moraine_engine_stats(engine)->peak_vram, DRIVER_BYTES + 1, options.vram);
    assert_in_range(mr_sim_count().vram_peak, DRIVER_BYTES + 1, options.vram);
    assert_true(mr_sim_count().pinned_bytes <= options.ram);
    close_engine(engine);
}

static void a_limited_cache_misses_on_the_side_that_is_pinned(void **state) {
    (void)state;
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        install_gpu(MR_GIB);
        moraine_options options = options_for("0");
        options.limit_experts = options.pin_pcie = true;
        options.expert_cache = 8;
        options.pcie_fraction = (float)on_gpu;
        moraine_engine *engine = open_engine(options);
        assert_says_hello(engine);
        const moraine_stats *stats = moraine_engine_stats(engine);
        assert_in_range(stats->experts_in_vram, 1, 8);
        assert_true(stats->expert_misses > 0 && stats->load_seconds > 0);
        uint8_t tiers[PICO_EXPERTS];
        moraine_engine_tiers(engine, tiers);
        uint32_t in_vram = 0;
        for (size_t i = 0; i < PICO_EXPERTS; i++)
            in_vram += tiers[i] == MORAINE_TIER_VRAM;
        assert_int_equal(in_vram, stats->experts_in_vram);
        assert_int_equal(stats->misses_on_cpu, on_gpu ? 0 : stats->expert_misses);
        close_engine(engine);
    }
}

static moraine_status keep_name(void *user, const char *name, moraine_error *error) {
    (void)error;
    if (name[0] != '.')
        snprintf(user, 64, "state/profiles/%s", name);
    return MORAINE_OK;
}

static void the_profile_is_saved_at_close_and_a_newer_one_is_kept(void **state) {
    (void)state;
    install_gpu(MR_GIB);
    char *directory = strdup(scratch_path("state")), name[64] = "";
    moraine_options options = options_for("0");
    options.state_directory = directory;
    options.limit_experts = true;
    options.expert_cache = 8;
    for (int start = 0; start < 2; start++) {
        moraine_engine *engine = open_engine(options);
        assert_says_hello(engine);
        close_engine(engine);
    }
    assert_int_equal(notices.count, 0);
    assert_ok(mr_folder_list(scratch_path("state/profiles"), keep_name, name, &error));
    assert_int_equal(strlen(name), strlen("state/profiles/0123456789abcdef.profile"));

    scratch_write(name, "MRLEARNT\x09\0\0\0", 12);
    moraine_engine *engine = open_engine(options);
    assert_says_hello(engine);
    close_engine(engine);
    assert_mentions(notices.last, "not saved");
    assert_mentions(notices.last, "version 9");
    free(directory);
}

typedef struct first_token {
    uint32_t steps;
    size_t reused;
    float logits[PICO_VOCABULARY];
} first_token;

static void keep_logits(void *user, const float *logits) {
    memcpy(((first_token *)user)->logits, logits, moraine_model_describe(model)->vocabulary * sizeof *logits);
}

static first_token time_first_token(moraine_engine *engine, const chat *c) {
    first_token first = {.steps = 1};
    moraine_request request = request_for(c);
    request.max_new = 1;
    request.user = &first;
    request.on_logits = keep_logits;
    moraine_job *job = NULL;
    assert_ok(moraine_job_start(engine, &request, &job, &error));
    while (moraine_engine_step(engine))
        first.steps++;
    assert_int_equal(moraine_job_result(job)->generated_tokens, 1);
    first.reused = moraine_job_result(job)->reused_tokens;
    moraine_job_free(job);
    return first;
}

static void a_prompt_takes_one_pass_with_misses_and_repeats_its_bits_without(void **state) {
    (void)state;
    const chat hello = golden_chat("hello");
    for (int misses = 0; misses < 2; misses++) {
        install_gpu(MR_GIB);
        moraine_options options = options_for("0");
        options.prefill = 64;
        options.limit_experts = misses;
        options.expert_cache = PICO_EXPERTS / 2;
        moraine_engine *engine = open_engine(options);
        const first_token first = time_first_token(engine, &hello), retry = time_first_token(engine, &hello);
        assert_int_equal(first.steps, misses ? 1 : 2);
        assert_in_range(retry.reused, hello.prompt_count - MR_DECODE_ROWS + 1, hello.prompt_count - 1);
        if (!misses)
            assert_memory_equal(retry.logits, first.logits, sizeof first.logits);
        assert_says_hello(engine);
        close_engine(engine);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planning_takes_nothing_from_the_gpu),
        cmocka_unit_test(a_missing_gpu_fails_by_name),
        cmocka_unit_test(a_small_gpu_falls_back_unless_named),
        cmocka_unit_test(a_context_that_does_not_fit_is_no_reason_to_fall_back),
        cmocka_unit_test(every_failed_allocation_falls_back_unless_named),
        cmocka_unit_test(a_cancelled_load_does_not_go_on_with_the_cpu),
        cmocka_unit_test(a_pass_that_fails_clears_its_sequence),
        cmocka_unit_test(the_tightest_ceilings_hold_a_full_sequence),
        cmocka_unit_test(a_limited_cache_misses_on_the_side_that_is_pinned),
        cmocka_unit_test(a_prompt_takes_one_pass_with_misses_and_repeats_its_bits_without),
        cmocka_unit_test(the_profile_is_saved_at_close_and_a_newer_one_is_kept),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
