/* Memory through moraine.h, on the simulated GPU: the modes, integrated GPUs, other engines, and shortages.
 */
#include "base/os_disk.h"
#include "base/os_shared.h"
#include "base/quota.h"
#include "engine/engine.h"
#include "pico.h"
#include "sim/sim.h"
#include "support/scratch.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static moraine_model *model;
static char state_directory[MR_PATH_MAX], notices[4096];

static int set_up(void **state) {
    assert_ok(moraine_model_open(NULL, &model, &error));
    const int failed = scratch_create(state);
    snprintf(state_directory, sizeof state_directory, "%s", scratch_path("state"));
    return failed;
}

static int tear_down(void **state) {
    moraine_model_close(model);
    return scratch_remove(state);
}

static void on_notice(void *user, const char *message) {
    (void)user;
    snprintf(strchr(notices, 0), sizeof notices - strlen(notices), "%s\n", message);
}

/* Installs the GPU. */
static moraine_options options_for(mr_sim_config gpu) {
    gpu.vram = gpu.vram ? gpu.vram : MR_GIB;
    mr_sim_install(&gpu);
    notices[0] = '\0';
    return (moraine_options){.size = sizeof(moraine_options),
                             .devices = "0",
                             .threads = 2,
                             .max_context = 256,
                             .prefill = 16,
                             .no_cache = true,
                             .notice = on_notice};
}

static moraine_plan plan_for(moraine_options options) {
    moraine_plan *made = NULL;
    assert_ok(moraine_plan_make(model, &options, &made, &error));
    const moraine_plan plan = *made;
    moraine_plan_free(made);
    return plan;
}

static moraine_engine *open_engine(moraine_options options) {
    moraine_engine *engine = NULL;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

static void say_hello(moraine_engine *engine) {
    const chat hello = golden_chat("hello");
    assert_golden_reply(engine, &hello);
}

/* Gives the golden reply in this mode, within the plan. Returns the bytes that answering sent to the GPU. */
static uint64_t check_mode(moraine_options options, moraine_mode mode) {
    moraine_engine *engine = open_engine(options);
    const moraine_plan *plan = moraine_engine_plan(engine);
    assert_int_equal(plan->mode, mode);
    const uint64_t loaded = mr_sim_count().uploaded_bytes;
    say_hello(engine);
    assert_int_equal(moraine_engine_stats(engine)->expert_file_reads > 0, mode >= MORAINE_MODE_DISK);
    assert_true(mr_sim_count().vram_peak <= plan->vram_bytes &&
                mr_sim_count().pinned_bytes <= plan->ram_bytes);
    assert_int_equal(moraine_engine_stats(engine)->peak_vram, mr_sim_count().vram_bytes);
    moraine_engine_close(engine);
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
    return mr_sim_count().uploaded_bytes - loaded;
}

/* So that the pool holds experts, and every allocation from it evicts some. */
static uint64_t vram_for_half(moraine_options options) {
    options.mode = MORAINE_MODE_MAPPED;
    options.limit_experts = true;
    options.expert_cache = 0;
    const moraine_plan bare = plan_for(options);
    return bare.vram_bytes - bare.sequence_room + mr_plan_sequence(&bare, bare.max_context) +
           bare.page_cache / 2;
}

static void replies_are_the_same_in_every_mode(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    check_mode(options, MORAINE_MODE_VRAM);
    options.limit_experts = true;
    options.expert_cache = PICO_EXPERTS / 2;
    check_mode(options, MORAINE_MODE_RAM);
    options.mode = MORAINE_MODE_MAPPED;
    check_mode(options, MORAINE_MODE_MAPPED);

    options.mode = MORAINE_MODE_AUTO;
    const moraine_plan ample = plan_for(options);
    options.ram = ample.ram_work + ample.ram_experts / 4;
    check_mode(options, MORAINE_MODE_DISK);
    options.limit_experts = false;
    options.ram = 0;
    options.vram = vram_for_half(options);
    options.ram = ample.ram_work + ample.ram_experts / 8 * 7;
    check_mode(options, MORAINE_MODE_RESIDENT);
    assert_string_equal(notices, "");
}

static void an_integrated_gpu_copies_no_expert(void **state) {
    (void)state;
    const uint64_t without_misses = check_mode(options_for((mr_sim_config){0}), MORAINE_MODE_VRAM);
    moraine_options options = options_for((mr_sim_config){.integrated = true, .gfx11_tiles = true});
    const moraine_plan unified = plan_for(options);
    assert_true(unified.unified && unified.experts_in_vram == 0);
    assert_int_equal(check_mode(options, MORAINE_MODE_RAM), without_misses);

    options = options_for((mr_sim_config){.integrated = true, .carve_out = MR_GIB});
    options.vram = vram_for_half(options);
    assert_int_equal(check_mode(options, MORAINE_MODE_RESIDENT), without_misses);
    assert_string_equal(notices, "");

    const uint64_t limit = unified.vram_bytes - unified.sequence_room + mr_plan_sequence(&unified, 256) +
                           unified.ram_work + unified.ram_experts / 2;
    options = options_for((mr_sim_config){.integrated = true, .vram = limit, .shared_limit = limit});
    options.vram = limit;
    assert_true(check_mode(options, MORAINE_MODE_RAM) > without_misses);
    assert_mentions(notices, "ttm.pages_limit");
}

static void without_a_gpu_tiers_follow_the_page_cache(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    options.devices = "cpu";
    moraine_engine *engine = open_engine(options);
    assert_int_equal(moraine_engine_plan(engine)->experts_in_ram, PICO_EXPERTS);
    for (int look = 0; look < 2; look++) {
        uint8_t tiers[PICO_EXPERTS] = {0};
        moraine_engine_tiers(engine, tiers);
        for (size_t i = 0; i < PICO_EXPERTS; i++)
            assert_int_equal(tiers[i], MORAINE_TIER_RAM);
    }
    moraine_engine_close(engine);
}

static void without_a_gpu_dense_weights_are_copied_if_they_fit(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    options.devices = "cpu";
    options.batch = 1;
    const moraine_plan ample = plan_for(options);
    const struct {
        uint64_t ram;
        moraine_mode mode;
        bool copies;
    } cases[] = {{ample.ram_bytes, MORAINE_MODE_AUTO, true},
                 {ample.ram_bytes - 1, MORAINE_MODE_AUTO, false},
                 {0, MORAINE_MODE_MAPPED, false}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        options.ram = cases[i].ram;
        options.mode = cases[i].mode;
        moraine_engine *engine = open_engine(options);
        const moraine_plan *plan = moraine_engine_plan(engine);
        assert_int_equal(plan->ram_dense > 0, cases[i].copies);
        assert_int_equal(mr_cpu_arena_footprint(&engine->dense.arena), plan->ram_dense);
        assert_int_equal(plan->page_cache == ample.page_cache, cases[i].copies);
        assert_int_equal(engine->backend->weights->layers[0].delta.qkv.file == NULL, cases[i].copies);
        say_hello(engine);
        moraine_engine_close(engine);
    }
}

/* ---- Other engines ---- */

static moraine_options with_reservations(void) {
    moraine_options options = options_for((mr_sim_config){0});
    options.state_directory = state_directory;
    options.reserve_vram = true;
    return options;
}

static uint64_t reserved_ram(void) {
    mr_reservations *reservations = allocate(1, sizeof *reservations);
    mr_hardware host = {.ram_available = UINT64_MAX};
    mr_reservations_open(reservations, state_directory, false);
    mr_reservations_deduct(reservations, &host, &(mr_gpu_list){0});
    mr_reservations_close(reservations);
    free(reservations);
    return UINT64_MAX - host.ram_available;
}

static bool stall(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)stage, (void)done, (void)total;
    const uint64_t held = mr_sim_count().vram_bytes;
    if (write(*(int *)user, &held, sizeof held) == sizeof held)
        pause();
    return false;
}

/* The child has a simulated GPU of its own, so only its reservation tells of it. */
static void a_loading_engine_counts_until_it_dies(void **state) {
    (void)state;
    moraine_options options = with_reservations();
    options.limit_experts = true;
    const moraine_plan alone = plan_for(options);
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    const pid_t child = fork();
    if (child == 0) {
        options.user = &ends[1];
        options.progress = stall;
        alarm(600);
        _exit(moraine_engine_open(model, &options, &(moraine_engine *){0}, NULL));
    }
    close(ends[1]);
    uint64_t held = 0;
    assert_int_equal(read(ends[0], &held, sizeof held), sizeof held);
    const uint64_t ram = reserved_ram(), vram = alone.vram_limit - plan_for(options).vram_limit;
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    close(ends[0]);
    assert_int_equal(ram, alone.ram_bytes);
    assert_int_equal(vram, alone.vram_bytes - held);
    assert_mentions(notices, "another Moraine");
    assert_int_equal(reserved_ram(), 0);
    assert_int_equal(plan_for(options).vram_limit, alone.vram_limit);
}

static void a_loaded_engine_reserves_only_what_may_still_grow(void **state) {
    (void)state;
    moraine_options options = with_reservations();
    options.no_cache = false;
    options.cache_ram = 64 * MR_MIB;
    moraine_engine *first = open_engine(options), *second = open_engine(options);
    assert_int_equal(reserved_ram(), 128 * MR_MIB);
    assert_int_equal(plan_for(options).vram_limit, MR_GIB - mr_sim_count().vram_bytes);
    moraine_engine_close(first);
    assert_int_equal(reserved_ram(), 64 * MR_MIB);
    moraine_engine_close(second);
    assert_int_equal(reserved_ram(), 0);
}

static void a_reservation_of_version_1_is_read(void **state) {
    (void)state;
    static const char sample[344] = "MRCLAIMS\1\0\0\0\1\0\0\0\0\0\0\0\2\0\0\0"
                                    "0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
                                    "\0\0\0\x10";
    scratch_write("state/instances/7.claim", sample, sizeof sample);
    int lock = -1;
    assert_ok(mr_lock_take(scratch_path("state/instances/7.lock"), 0, &lock, &error));
    assert_int_equal(reserved_ram(), 8 * MR_GIB);
    moraine_options options = with_reservations();
    moraine_plan *plan = NULL; /* which may not fit what is left of this machine's RAM */
    moraine_plan_assess(model, &options, NULL, &plan, NULL);
    assert_int_equal(plan->vram_limit, MR_GIB - 256 * MR_MIB);
    moraine_plan_free(plan);
    mr_lock_release(lock);
}

/* ---- Shortages ---- */

static void a_step_gives_vram_back_and_answers_stay_the_same(void **state) {
    (void)state;
    moraine_engine *engine = open_engine(options_for((mr_sim_config){0}));
    const uint64_t whole = mr_sim_count().vram_bytes, spare = moraine_engine_plan(engine)->vram_spare;
    mr_sim_set_others_vram(MR_GIB - whole + MR_MIB); /* over the budget */
    engine->watch.polled_at = 0;
    moraine_engine_step(engine);
    const uint64_t yielded = moraine_engine_stats(engine)->vram_yielded;
    assert_in_range(yielded, spare / 4 * 3, spare);
    assert_true(mr_sim_count().vram_bytes <= whole - yielded);
    assert_mentions(notices, "VRAM is running short");
    say_hello(engine);

    mr_sim_set_others_vram(0);
    mr_watch_react(engine, 100 * MR_GIB, mr_seconds() + MR_PRESSURE_CALM_SECONDS);
    assert_ok(moraine_engine_settle(engine, &error));
    assert_int_equal(mr_sim_count().vram_bytes, whole);
    assert_int_equal(moraine_engine_stats(engine)->experts_in_vram, PICO_EXPERTS);
    moraine_engine_close(engine);
}

static void the_whole_context_stays_after_vram_has_gone_back(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    const moraine_plan ample = plan_for(options);
    options.vram = ample.vram_bytes - ample.sequence_room + mr_plan_sequence(&ample, ample.max_context);
    moraine_engine *engine = open_engine(options);
    assert_int_equal(moraine_engine_plan(engine)->mode, MORAINE_MODE_VRAM);
    say_hello(engine);
    assert_int_equal(moraine_engine_stats(engine)->experts_in_vram, PICO_EXPERTS);
    assert_true(mr_experts_yield_vram(engine->gpus.stages[0].experts, INT64_MAX) > 0);
    say_hello(engine);
    moraine_engine_close(engine);
}

/* Leaves the GPU `*user` bytes, once the plan is made. */
static bool crowd_in(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)stage, (void)done, (void)total;
    mr_sim_set_others_vram(MR_GIB - *(uint64_t *)user);
    return true;
}

static void vram_that_others_take_during_the_loading_shrinks_the_cache(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    moraine_engine *engine = open_engine(options);
    uint64_t left = mr_sim_count().vram_bytes - moraine_engine_plan(engine)->vram_spare / 2;
    moraine_engine_close(engine);
    options.user = &left;
    options.progress = crowd_in;
    engine = open_engine(options);
    assert_mentions(notices, "other programs have taken VRAM");
    say_hello(engine);
    moraine_engine_close(engine);
}

/* Another program, which takes all RAM while a GPU is being loaded, and afterwards leaves `LEFT`. */
#define LEFT (12 * MR_GIB)
static atomic_int greedy_loads;
static atomic_bool crowded, armed;
mr_quota real_quota(void) __asm__("__real_mr_quota_find");
mr_quota crowded_quota(void) __asm__("__wrap_mr_quota_find");
static _Thread_local bool is_main_thread;

/* Only the threads that read experts see it at its worst. */
mr_quota crowded_quota(void) {
    mr_quota quota = real_quota();
    if (is_main_thread) {
        armed = greedy_loads > 0;
    } else if (atomic_exchange(&armed, false)) {
        greedy_loads--;
        crowded = true;
        return (mr_quota){0};
    }
    quota.ram_available = crowded ? LEFT : quota.ram_available;
    return quota;
}

static void ram_that_others_take_during_the_loading_stops_it(void **state) {
    (void)state;
    is_main_thread = true;
    moraine_options options = options_for((mr_sim_config){0});
    options.limit_experts = true;
    crowded = true;
    const uint64_t limit = plan_for(options).ram_limit;
    crowded = false;
    greedy_loads = 1;
    moraine_engine *engine = open_engine(options);
    assert_mentions(notices, "the loading starts again");
    assert_int_equal(moraine_engine_plan(engine)->ram_limit, limit - MR_GIB);
    say_hello(engine);
    moraine_engine_close(engine);

    greedy_loads = 100;
    moraine_error refusal;
    const moraine_status status = moraine_engine_open(model, &options, &engine, &refusal);
    greedy_loads = 0;
    crowded = armed = false;
    assert_int_equal(status, MORAINE_ERROR_MEMORY);
    assert_mentions(refusal.message, "keep taking the RAM");
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
}

static void the_prefix_cache_gives_ram_back_before_experts(void **state) {
    (void)state;
    moraine_options options = options_for((mr_sim_config){0});
    options.no_cache = false;
    options.limit_experts = true;
    moraine_engine *engine = open_engine(options);
    say_hello(engine);
    mr_slots_evict_idle(&engine->slots);
    const uint64_t pinned = mr_sim_count().pinned_bytes, held = moraine_engine_stats(engine)->cache_ram;
    const int64_t ample = engine->watch.ram.ample;
    engine->watch.ram.low = ample;
    mr_watch_react(engine, (uint64_t)ample - 1, mr_seconds());
    assert_true(moraine_engine_stats(engine)->cache_ram < held);
    assert_int_equal(mr_sim_count().pinned_bytes, pinned);

    mr_watch_react(engine, 0, mr_seconds());
    assert_int_equal(moraine_engine_stats(engine)->cache_ram, 0);
    assert_true(mr_sim_count().pinned_bytes <= pinned - moraine_engine_plan(engine)->ram_experts);
    assert_mentions(notices, "RAM is running short");
    say_hello(engine);

    mr_watch_react(engine, 100 * MR_GIB, mr_seconds() + MR_PRESSURE_CALM_SECONDS);
    assert_int_equal(moraine_engine_stats(engine)->ram_yielded, 0);
    assert_int_equal(mr_sim_count().pinned_bytes, pinned);
    assert_int_equal(engine->slots.snapshots.budget, moraine_engine_plan(engine)->ram_cache);
    moraine_engine_close(engine);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            a_loading_engine_counts_until_it_dies), /* first: it forks, so there must be no threads */
        cmocka_unit_test(a_loaded_engine_reserves_only_what_may_still_grow),
        cmocka_unit_test(a_reservation_of_version_1_is_read),
        cmocka_unit_test(replies_are_the_same_in_every_mode),
        cmocka_unit_test(an_integrated_gpu_copies_no_expert),
        cmocka_unit_test(without_a_gpu_tiers_follow_the_page_cache),
        cmocka_unit_test(without_a_gpu_dense_weights_are_copied_if_they_fit),

        cmocka_unit_test(a_step_gives_vram_back_and_answers_stay_the_same),
        cmocka_unit_test(the_whole_context_stays_after_vram_has_gone_back),
        cmocka_unit_test(vram_that_others_take_during_the_loading_shrinks_the_cache),
        cmocka_unit_test(ram_that_others_take_during_the_loading_stops_it),
        cmocka_unit_test(the_prefix_cache_gives_ram_back_before_experts),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
