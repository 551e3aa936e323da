/* Unloading and waking, on the simulated GPU and on the CPU. */
#include "base/quota.h"
#include "engine/engine.h"
#include "fixture.h"
#include "sim/sim.h"

enum { CONTEXT_BYTES = 8 << 20 };

/* ---- The machine ---- */

static _Atomic uint64_t ram_left; /* 0 for plenty */
mr_quota real_quota(void) __asm__("__real_mr_quota_find");
mr_quota fake_quota(void) __asm__("__wrap_mr_quota_find");

mr_quota fake_quota(void) {
    mr_quota quota = real_quota();
    quota.ram_total = 64 * MR_GIB;
    quota.ram_available = ram_left ? ram_left : 32 * MR_GIB;
    return quota;
}

static _Atomic uint64_t parts_read;
moraine_status real_read(const mr_weights *weights, uint32_t expert, int part, uint8_t *to,
                         moraine_error *failure) __asm__("__real_mr_part_read");
moraine_status counted_read(const mr_weights *weights, uint32_t expert, int part, uint8_t *to,
                            moraine_error *failure) __asm__("__wrap_mr_part_read");

moraine_status counted_read(const mr_weights *weights, uint32_t expert, int part, uint8_t *to,
                            moraine_error *failure) {
    parts_read++;
    return real_read(weights, expert, part, to, failure);
}

static moraine_options options;

/* Installs the GPU. RAM holds all experts, and VRAM half of them. */
static void prepare(const char *devices) {
    close_engine();
    mr_sim_install(&(mr_sim_config){.vram = MR_GIB, .vram_context = CONTEXT_BYTES});
    ram_left = 0;
    notices.count = 0;
    options = (moraine_options){.size = sizeof options,
                                .devices = devices,
                                .threads = 1,
                                .max_context = 2048,
                                .spec = 1,
                                .prefill = 64,
                                .limit_experts = true,
                                .expert_cache = PICO_EXPERTS / 2,
                                .notice = keep_notice};
}

static void start(void) {
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
}

static void wake(void) {
    assert_ok(moraine_engine_wake(engine, &options, &error));
}

static void unload(void) {
    assert_ok(moraine_engine_unload(engine, &error));
}

static moraine_stats held(void) {
    return *moraine_engine_stats(engine);
}

static size_t experts_in_ram(void) {
    uint8_t tiers[PICO_EXPERTS];
    moraine_engine_tiers(engine, tiers);
    size_t count = 0;
    for (size_t i = 0; i < PICO_EXPERTS; i++)
        count += tiers[i] == MORAINE_TIER_RAM;
    return count;
}

static void watch(void) {
    engine->watch.polled_at = 0;
    assert_false(moraine_engine_step(engine));
}

/* Checks the start of the golden reply, and returns how many tokens were reused. */
static size_t say_hello(void) {
    const chat hello = golden_chat("hello");
    const answer a = ask(engine, request_for(&hello), 2);
    assert_memory_equal(a.tokens, hello.tokens + hello.prompt_count, 2 * sizeof *a.tokens);
    return a.result.reused_tokens;
}

static void assert_nothing_is_left(void) {
    close_engine();
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
}

/* ---- The tests ---- */

static void the_vram_is_freed_and_the_rest_is_kept(void **state) {
    (void)state;
    prepare("0");
    start();
    say_hello();
    const size_t reused = say_hello();
    assert_true(reused > 0);
    const moraine_plan before = *moraine_engine_plan(engine);
    unload();
    assert_int_equal(mr_sim_count().vram_bytes, 0);
    assert_int_equal(mr_sim_count().pinned_bytes, held().ram_retained);
    assert_int_equal(held().vram_retained, CONTEXT_BYTES);
    assert_int_equal(experts_in_ram(), PICO_EXPERTS);
    const mr_expert_profile *profile = &engine->retained.gpus.stages[0].experts.profile;
    const float learnt_from = profile->tokens;
    assert_true(learnt_from > 0);

    parts_read = 0;
    wake();
    assert_int_equal(parts_read, 0);
    assert_int_equal(moraine_engine_plan(engine)->vram_bytes, before.vram_bytes);
    unload();
    assert_true(profile->tokens == learnt_from); /* and there is no state folder */
    wake();
    assert_int_equal(say_hello(), reused);
    assert_int_equal(notices.count, 0);
    unload();
    assert_nothing_is_left();
}

static void without_experts_in_ram_the_gpu_is_closed(void **state) {
    (void)state;
    prepare("0");
    options.limit_experts = false;
    start();
    unload();
    assert_int_equal(held().vram_retained + mr_sim_count().pinned_bytes, 0);
    wake();
    say_hello();
    assert_nothing_is_left();
}

static void a_shortage_of_ram_takes_the_experts_but_no_conversation(void **state) {
    (void)state;
    prepare("0");
    start();
    say_hello();
    unload();
    const uint64_t all = held().ram_retained;
    ram_left = 8 * MR_GIB - 1;
    watch();
    assert_in_range(held().ram_retained, 1, all - 1);
    ram_left = 0;
    wake();
    unload();
    assert_int_equal(experts_in_ram(), PICO_EXPERTS);

    ram_left = MR_GIB;
    watch();
    assert_int_equal(held().vram_retained + mr_sim_count().pinned_bytes, 0);
    ram_left = 0;
    wake();
    assert_true(say_hello() > 0);
    assert_nothing_is_left();
}

static void a_game_gets_a_smaller_plan_with_the_same_context(void **state) {
    (void)state;
    prepare("0");
    options.limit_experts = false;
    options.reserve_vram = true;
    options.max_context = 0;
    start();
    say_hello();
    const moraine_plan first = *moraine_engine_plan(engine);
    const uint64_t without_experts = first.vram_bytes - first.vram_spare - first.sequence_room;
    const uint64_t sequence = mr_plan_sequence(&first, first.max_context);
    /* Half of the experts fit beside the game, and all after it. */
    const uint64_t left[] = {without_experts + sequence + first.vram_spare / 2, MR_GIB};
    for (size_t i = 0; i < MR_COUNT(left); i++) {
        unload();
        mr_sim_set_others_vram(MR_GIB - left[i]);
        wake();
        const moraine_plan *plan = moraine_engine_plan(engine);
        assert_int_equal(plan->mode, i ? MORAINE_MODE_VRAM : MORAINE_MODE_RAM);
        assert_int_equal(plan->max_context, first.max_context);
        assert_true(say_hello() > 0);
        assert_true(CONTEXT_BYTES + mr_sim_count().vram_bytes <= left[i]);
    }
    assert_nothing_is_left();
}

static void a_full_gpu_means_the_cpu_or_else_a_failure_that_loses_nothing(void **state) {
    (void)state;
    prepare("0");
    start();
    say_hello();
    unload();
    mr_sim_set_others_vram(MR_GIB - 2ULL * CONTEXT_BYTES);
    moraine_error error;
    assert_int_equal(moraine_engine_wake(engine, &options, &error), MORAINE_ERROR_MEMORY);
    assert_mentions(error.message, "close programs that use the GPU");
    assert_int_equal(mr_sim_count().vram_bytes, 0);
    mr_sim_set_others_vram(0);
    wake();
    assert_true(say_hello() > 0);

    options.devices = "auto";
    for (int game = 1; game >= 0; game--) {
        unload();
        mr_sim_set_others_vram(game ? MR_GIB - 2ULL * CONTEXT_BYTES : 0);
        wake();
        assert_int_equal(!moraine_engine_plan(engine)->device, game);
        assert_mentions(notices.last, "prefilled again");
        assert_int_equal(say_hello(), 0);
    }
    assert_nothing_is_left();
}

static void any_allocation_of_a_waking_may_fail(void **state) {
    (void)state;
    prepare("0");
    start();
    say_hello();
    uint64_t nth = 1;
    for (bool failed = true; failed; nth++) {
        unload();
        mr_sim_fail_allocation(nth);
        failed = moraine_engine_wake(engine, &options, &(moraine_error){0}) != MORAINE_OK;
        mr_sim_fail_allocation(0);
        if (failed) {
            assert_int_equal(mr_sim_count().vram_bytes, 0);
            wake();
        }
    }
    assert_true(nth > 6);
    assert_true(say_hello() > 0);
    assert_nothing_is_left();
}

static void several_gpus_keep_their_experts(void **state) {
    (void)state;
    prepare("0,1,0");
    mr_sim_add(&(mr_sim_config){.vram = MR_GIB, .vram_context = CONTEXT_BYTES});
    start();
    say_hello();
    unload();
    assert_int_equal(held().vram_retained, 2 * CONTEXT_BYTES);
    parts_read = 0;
    wake();
    assert_int_equal(parts_read, 0);
    assert_true(say_hello() > 0);
    unload();
    assert_nothing_is_left();
    mr_sim_select(1);
    assert_nothing_is_left();
}

/* Its KV cache is in the idle slot alone, as a long conversation's is on a PC with little RAM. */
static void a_conversation_beyond_the_prefix_caches_budget_is_kept(void **state) {
    (void)state;
    prepare("cpu");
    options.cache_ram = 7 * MR_MIB;
    options.prefill = 0;
    start();
    moraine_tokens tokens = system_prompt(1100, "4711");
    take_turn(&tokens, "What is 17 + 25?", "17 + 25 = 42");
    for (int round = 0; round < 2; round++) {
        const size_t known = tokens.count - 2;
        unload();
        assert_true(held().cache_ram > options.cache_ram);
        wake();
        assert_true(moraine_engine_stats(engine)->cache_ram <= options.cache_ram);
        assert_true(take_turn(&tokens, "What is 17 + 25?", "17 + 25 = 42").reused_tokens >= known);
    }
    moraine_tokens_free(&tokens);
}

static void calls_in_the_wrong_state_are_refused(void **state) {
    (void)state;
    prepare("cpu");
    start();
    wake();
    moraine_error refusal;
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    assert_int_equal(moraine_engine_unload(engine, &refusal), MORAINE_ERROR_ARGUMENT);
    moraine_sequence_free(sequence);
    const chat hello = golden_chat("hello");
    const moraine_request request = request_for(&hello);
    moraine_job *job = NULL;
    assert_ok(moraine_job_start(engine, &request, &job, &error));
    assert_int_equal(moraine_engine_unload(engine, &refusal), MORAINE_ERROR_ARGUMENT);
    moraine_job_free(job);
    unload();
    unload();
    assert_int_equal(moraine_sequence_new(engine, &sequence, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(moraine_job_start(engine, &request, &job, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_mentions(refusal.message, "moraine_engine_wake");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_vram_is_freed_and_the_rest_is_kept),
        cmocka_unit_test(without_experts_in_ram_the_gpu_is_closed),
        cmocka_unit_test(a_shortage_of_ram_takes_the_experts_but_no_conversation),
        cmocka_unit_test(a_game_gets_a_smaller_plan_with_the_same_context),
        cmocka_unit_test(a_full_gpu_means_the_cpu_or_else_a_failure_that_loses_nothing),
        cmocka_unit_test(any_allocation_of_a_waking_may_fail),
        cmocka_unit_test(several_gpus_keep_their_experts),
        cmocka_unit_test(calls_in_the_wrong_state_are_refused),
        cmocka_unit_test(a_conversation_beyond_the_prefix_caches_budget_is_kept),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
