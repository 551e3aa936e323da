/* The self-test on simulated GPUs, sound and faulty. A pattern as the argument picks tests by name. */
#include "backend/gpu/kernels/args.h"
#include "base/path.h"
#include "selftest/faulty.h"
#include "selftest/selftest.h"
#include "support/contains.h"
#include "support/runner_gpu.h"
#include "support/scratch.h"

#include <math.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static const mr_sim_config RADEON = {.shared_bytes = 64 << 10, .gfx11_tiles = true};
static char notices[4096];

static void keep_notice(void *user, const char *message) {
    (void)user;
    const size_t used = strlen(notices);
    snprintf(notices + used, sizeof notices - used, "%s\n", message);
}

static moraine_options options_here(void) {
    static mr_path home;
    home = mr_path_of("%s", scratch_path("home"));
    notices[0] = '\0';
    return (moraine_options){
        .size = sizeof(moraine_options), .state_directory = home.text, .notice = keep_notice};
}

static moraine_status open_tested(mr_device **device, moraine_error *error) {
    const moraine_options options = options_here();
    return mr_selftest_open(0, &options, device, error);
}

static unsigned fallbacks_at_start(void) {
    mr_device *device = NULL;
    assert_ok(open_tested(&device, &error));
    const unsigned fallbacks = mr_device_describe(device)->fallbacks;
    mr_device_close(device);
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
    return fallbacks;
}

static uint64_t gpu_key(void) {
    mr_device_info info;
    assert_ok(mr_device_probe(0, &info, &error));
    return mr_verdict_key(&info);
}

/* With misses on both sides. */
static suite_target tested_target(void) {
    static runner_gpu gpu;
    gpu = (runner_gpu){.cached = 0.5F, .in_ram = 1, .pcie_fraction = 0.5F, .open_device = open_tested};
    return runner_gpu_target(&gpu);
}

static bool is_portable(const char *kernel) {
    return strncmp(kernel, "portable_", strlen("portable_")) == 0;
}

static void assert_portable_kernels_ran(unsigned fallbacks) {
#define CHECK(fallback, file, name)                                                                          \
    if (fallbacks & MR_PORTABLE_##fallback && !faulty_has_launched("portable_" #name))                       \
        fail_with("%s needs a check in src/selftest/", "portable_" #name);
    MR_K_PORTABLE_KERNELS(CHECK)
}

/* The second start finds the verdict, and says the same. */
static void assert_falls_back(unsigned fallbacks, const char *failure, const char *remedy) {
    for (int start = 0; start < 2; start++) {
        const uint64_t before = mr_sim_count().kernels_run;
        assert_int_equal(fallbacks_at_start(), fallbacks);
        assert_int_equal(mr_sim_count().kernels_run > before, start == 0);
        assert_contains(notices, "the Simulated GPU fails part of the self-test");
        assert_contains(notices, failure);
        assert_contains(notices, remedy);
    }
}

static void a_sound_gpu_runs_every_kernel_once(void **state) {
    (void)state;
    faulty_install(&(mr_sim_config){.multiprocessors = 132}, (faults){0});
    assert_int_equal(fallbacks_at_start(), 0);
    assert_string_equal(notices, "");
    assert_at_most((double)mr_sim_count().vram_peak, 32 * MR_MIB, "the self-test's VRAM");
    uint32_t forgotten = 0;
    for (uint32_t i = 0; mr_sim_kernel_name(i); i++) {
        const char *kernel = mr_sim_kernel_name(i);
        if (faulty_has_launched(kernel) == is_portable(kernel)) {
            print_error("%s needs a check in src/selftest/\n", kernel);
            forgotten++;
        }
    }
    assert_int_equal(forgotten, 0);

    faulty_install(&(mr_sim_config){0}, (faults){0});
    assert_int_equal(fallbacks_at_start(), 0);
    assert_int_equal(mr_sim_count().kernels_run, 0);
}

static void wrong_lane_layout(void **state) {
    (void)state;
    faulty_install(&(mr_sim_config){.gfx11_tiles = true}, (faults){.wrong_tiles = true});
    assert_falls_back(MR_PORTABLE_PREFILL | MR_PORTABLE_ATTENTION, " more)",
                      "with portable kernels for prefill and portable kernels for attention.");
    assert_portable_kernels_ran(MR_PORTABLE_PREFILL | MR_PORTABLE_ATTENTION);
    const suite_target target = tested_target();
    suite_logits(&target, SUITE_PICO, "short", SUITE_ALL_ROWS);
}

static void wrong_decode_kernel_and_stale_graphs(void **state) {
    (void)state;
    faulty_install(&RADEON, (faults){.idle = "expert_matvec_gate_up_IQ3_S", .stale_graphs = true});
    assert_falls_back(MR_PORTABLE_DECODE | MR_EAGER_MODE, "\"decode: experts, IQ3_S and",
                      "with portable kernels for decode and eager mode");
    assert_portable_kernels_ran(MR_PORTABLE_DECODE);
    const suite_target target = tested_target();
    suite_replies(&target, SUITE_PICO, (const char *[]){suite_short_chats[0], NULL});
}

static void assert_runs_without_graphs(faults chosen, const char *failure) {
    faulty_install(&RADEON, chosen);
    assert_falls_back(MR_EAGER_MODE, failure, "with eager mode in place of graphs.");
    const uint64_t replays = mr_sim_count().replays;
    const suite_target target = tested_target();
    suite_replies(&target, SUITE_PICO, (const char *[]){suite_short_chats[0], NULL});
    assert_true(((const runner_gpu *)target.user)->stats.misses_on_cpu > 0);
    assert_int_equal(mr_sim_count().replays, replays);
}

static void graphs_cannot_be_built(void **state) {
    (void)state;
    assert_runs_without_graphs((faults){.no_graphs = true}, "\"graphs\"");
}

static void dead_mailbox(void **state) {
    (void)state;
    assert_runs_without_graphs((faults){.dead_mailbox = true}, "\"GPU-CPU handshake\"");
}

static moraine_status open_engine(const char *devices, bool *on_gpu, moraine_error *error) {
    moraine_model *model = NULL;
    moraine_engine *engine = NULL;
    moraine_options options = options_here();
    options.devices = devices;
    options.max_context = 256;
    assert_ok(moraine_model_open(NULL, &model, &error));
    const moraine_status status = moraine_engine_open(model, &options, &engine, error);
    *on_gpu = engine && moraine_engine_plan(engine)->device;
    moraine_engine_close(engine);
    moraine_model_close(model);
    return status;
}

static void nothing_works(void **state) {
    (void)state;
    faulty_install(&RADEON, (faults){.crashing = "pack"});
    moraine_error refusal;
    bool on_gpu = true;
    assert_int_equal(open_engine("0", &on_gpu, &refusal), MORAINE_ERROR_DEVICE);
    assert_contains(refusal.message, "the Simulated GPU fails the self-test, even with the portable kernels");
    assert_contains(refusal.message, "fault in kernel pack");
    assert_contains(refusal.message, "--devices cpu");
    assert_contains(refusal.message, "most likely a fault of Moraine's");

    const uint64_t kernels = mr_sim_count().kernels_run;
    assert_ok(open_engine("auto", &on_gpu, &error));
    assert_false(on_gpu);
    assert_contains(notices, "running on the CPU: the Simulated GPU fails the self-test");
    assert_int_equal(mr_sim_count().kernels_run, kernels);

    faulty_install(&RADEON, (faults){.crashing = "pack", .driver = "HIP 7.2"});
    assert_int_equal(open_engine("0", &on_gpu, &refusal), MORAINE_ERROR_DEVICE);
    assert_true(mr_sim_count().kernels_run > 0);
}

/* The second start gets as far as the first portable kernel, and never launches a fast one. */
static void a_crash_outlasts_its_context(void **state) {
    (void)state;
    mr_device *device = NULL;
    moraine_error refusal;
    faulty_install(&RADEON, (faults){.crashing = "matvec_few", .stays_down = true});
    assert_int_equal(open_tested(&device, &refusal), MORAINE_ERROR_DEVICE);
    assert_contains(refusal.message, "kernel matvec_few). Start Moraine again");

    faulty_install(&RADEON, (faults){.crashing = "portable_", .stays_down = true});
    assert_int_equal(open_tested(&device, &refusal), MORAINE_ERROR_DEVICE);
    assert_contains(refusal.message, "even with the portable kernels");
    assert_true(!faulty_has_launched("matvec_any") && !faulty_has_launched("matvec_few"));
}

static moraine_status start(void) {
    return open_tested(&(mr_device *){0}, NULL);
}

static moraine_status examine(void) {
    const moraine_options options = options_here();
    moraine_machine *machine = NULL;
    const moraine_status status = moraine_machine_examine(&options, NULL, &machine, NULL);
    moraine_machine_free(machine);
    return status;
}

static void die_in(moraine_status (*work)(void), const char *kernel) {
    const pid_t child = fork();
    if (child == 0) {
        faulty_install(&RADEON, (faults){.fatal = kernel});
        _exit(work() == MORAINE_OK ? 0 : 1);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 3);
}

/* The second start gets as far as a portable kernel, and the third runs none. */
static void a_crash_ends_the_process(void **state) {
    (void)state;
    faulty_install(&RADEON, (faults){0});
    die_in(start, "matvec_few");
    assert_int_equal(mr_verdict_load(options_here().state_directory, gpu_key()).outcome, MR_SELFTEST_CRASHED);
    die_in(start, "portable_");
    moraine_error refusal;
    assert_int_equal(open_tested(&(mr_device *){0}, &refusal), MORAINE_ERROR_DEVICE);
    assert_contains(refusal.message, "even with the portable kernels (the program was ended while it tested");
    assert_int_equal(mr_sim_count().kernels_run, 0);
}

static moraine_machine *examined(void) {
    const moraine_options options = options_here();
    moraine_machine *machine = NULL;
    assert_ok(moraine_machine_examine(&options, NULL, &machine, &error));
    return machine;
}

/* Otherwise the owner of such a GPU could never get a report. */
static void an_examination_leaves_out_what_ended_the_last(void **state) {
    (void)state;
    die_in(examine, "matvec_few");
    die_in(examine, "portable_");
    faulty_install(&RADEON, (faults){0});
    moraine_machine *machine = examined();
    assert_contains(machine->gpus[0]->refusal, "even with the portable kernels (the program was ended");
    assert_int_equal(mr_sim_count().kernels_run, 0);
    moraine_machine_free(machine);

    die_in(examine, "matvec_few");
    machine = examined();
    const moraine_gpu *gpu = machine->gpus[0];
    assert_true(!gpu->refusal && gpu->fallbacks && !faulty_has_launched("matvec_few"));
    assert_true(isnan(gpu->checks[0]->error) && gpu->checks[0]->fallback_error <= gpu->checks[0]->tolerance);
    moraine_machine_free(machine);
}

static void full_vram_is_no_verdict(void **state) {
    (void)state;
    faulty_install(&RADEON, (faults){0});
    mr_device *device = NULL;
    for (uint64_t nth = 1; nth <= 7; nth++) {
        mr_sim_fail_allocation(nth);
        assert_int_equal(open_tested(&device, NULL), MORAINE_ERROR_MEMORY);
        assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
    }
    assert_int_equal(mr_verdict_load(options_here().state_directory, gpu_key()).outcome, MR_UNTESTED);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, scratch_create, scratch_remove)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_crash_ends_the_process), /* these two first: they fork, so there must be no threads */
        TEST(an_examination_leaves_out_what_ended_the_last),
        TEST(a_sound_gpu_runs_every_kernel_once),
        TEST(wrong_lane_layout),
        TEST(wrong_decode_kernel_and_stale_graphs),
        TEST(graphs_cannot_be_built),
        TEST(dead_mailbox),
        TEST(nothing_works),
        TEST(a_crash_outlasts_its_context),
        TEST(full_vram_is_no_verdict),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
