/* Runs the self-test, and searches for the fewest fallbacks with which a GPU passes.
 *
 * A check involves many kernels, so the search does not guess which is wrong: it tries sets of fallbacks
 * until all checks pass. It has a context of its own, because a kernel that faults destroys its context. */
#include "selftest/selftest.h"

#include "backend/gpu/encoder.h"
#include "base/os_process.h"
#include "selftest/cases.h"
#include "selftest/gpu_fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define CLOCK_SECONDS 0.02
#define CLOCK_TOLERANCE 0.25
#define MIN_SECONDS 1e-6 /* 0 would mean that there is no result */

typedef struct tester {
    uint32_t index;
    const char *state_directory;
    mr_device *device;
    bool lost; /* the GPU has faulted, and does not open again */
    mr_thread_pool *pool;
    mr_random_model models[MR_RANDOM_KINDS];
    mr_test_output *expected[MR_TEST_CASES];
} tester;

/* ---- Kernels ---- */

static moraine_status run_reference(tester *t, size_t number, moraine_error *error) {
    const mr_test_case *test_case = &mr_test_cases[number];
    mr_test_target target = {.model = &t->models[test_case->model], .pool = t->pool};
    MR_TRY(mr_cpu_new(&target.model->weights, MR_CPU_REFERENCE, test_case->limits.kv, t->pool,
                      test_case->limits.max_rows, &target.backend, error));
    const moraine_status status = mr_test_case_run(test_case, &target, &t->expected[number], error);
    target.backend->ops->free(target.backend);
    return status;
}

static moraine_status run_on_gpu(tester *t, const mr_test_case *test_case, unsigned fallbacks, bool use_cpu,
                                 mr_test_output **outputs, moraine_error *error) {
    mr_test_target target = {
        .model = &t->models[test_case->model], .pool = t->pool, .gpu = mr_device_edit_info(t->device)};
    target.gpu->fallbacks = fallbacks;
    mr_gpu_fixture fixture = {.weights = &target.model->weights, .device = t->device, .pool = t->pool};
    if (target.model->vision.layers)
        fixture.spare_vram =
            mr_gpu_encoder_measure(&target.model->vision, MR_PICTURE_SIDE * MR_PICTURE_SIDE).vram;
    moraine_status status = mr_gpu_fixture_open(&fixture, &test_case->limits, error);
    if (status == MORAINE_OK) {
        mr_gpu_fixture_place_experts(&fixture, use_cpu);
        target.backend = mr_gpu_backend(fixture.gpu);
        status = mr_test_case_run(test_case, &target, outputs, error);
    }
    mr_gpu_fixture_close(&fixture);
    return status;
}

/* With `fail_fast`, it starts from the last cases, which are the quickest, and stops at a failure. */
static moraine_status check_kernels(tester *t, unsigned fallbacks, bool fail_fast, mr_checks *checks,
                                    moraine_error *error) {
    for (size_t n = 0; n < MR_TEST_CASES && (!fail_fast || mr_checks_pass(checks)); n++) {
        const size_t i = fail_fast ? MR_TEST_CASES - 1 - n : n;
        if (!t->expected[i])
            MR_TRY(run_reference(t, i, error));
        mr_test_output *got = NULL;
        const moraine_status status = run_on_gpu(t, &mr_test_cases[i], fallbacks, true, &got, error);
        if (status == MORAINE_OK)
            mr_test_outputs_compare(got, t->expected[i], checks);
        mr_test_outputs_free(got);
        MR_TRY(status);
    }
    return MORAINE_OK;
}

/* ---- Launches ---- */

/* A kernel's wait for the host times out by the GPU's clock. The host's clock brackets it, however busy
 * the host is. */
static moraine_status check_clock(tester *t, mr_checks *checks, moraine_error *error) {
    void *host = NULL;
    mr_k_store stamp = {0};
    MR_TRY(mr_device_alloc_host(t->device, 2 * sizeof(uint64_t), "the self-test", &host, &stamp.to, error));
    mr_stream *stream = mr_stream_new(t->device);
    double before[2], after[2];
    for (int i = 0; i < 2; i++, stamp.to += sizeof(uint64_t)) {
        mr_sleep(i * CLOCK_SECONDS);
        before[i] = mr_seconds();
        mr_stream_launch(stream, mr_device_kernel(t->device, "store_time"), (mr_grid){1, 1, 1}, 32, 0, &stamp,
                         sizeof stamp);
        mr_stream_sync(stream);
        after[i] = mr_seconds();
    }
    const uint64_t *stamps = host;
    const double seconds = 1e-9 * (double)(stamps[1] - stamps[0]);
    const double host_seconds = fmin(fmax(seconds, before[1] - after[0]), after[1] - before[0]);
    mr_checks_record(checks, "clock", fabs(seconds / host_seconds - 1), CLOCK_TOLERANCE);
    mr_device_free_host(t->device, host);
    return mr_device_check(t->device, error);
}

/* A graph must give the same bits as eager mode. With an expert on the CPU it also needs the mailbox, for
 * which it waits less than a second. */
static moraine_status check_graph(tester *t, unsigned fallbacks, bool use_cpu, mr_checks *checks,
                                  moraine_error *error) {
    mr_test_output *eager = NULL, *replayed = NULL;
    moraine_status status =
        run_on_gpu(t, &mr_whole_passes_case, fallbacks | MR_EAGER_MODE, use_cpu, &eager, error);
    if (status == MORAINE_OK)
        status = run_on_gpu(t, &mr_whole_passes_case, fallbacks, use_cpu, &replayed, error);
    const char *name = use_cpu ? "GPU-CPU handshake" : "graphs";
    for (const mr_test_output *a = replayed, *b = eager; status == MORAINE_OK && a; a = a->next, b = b->next)
        mr_checks_record(checks, name, mr_relative_error(a->values, b->values, (size_t)a->rows * a->width),
                         0);
    mr_test_outputs_free(eager);
    mr_test_outputs_free(replayed);
    if (status != MORAINE_ERROR_DEVICE)
        return status;
    mr_checks_record(checks, name, INFINITY, 0);
    *error = (moraine_error){0}; /* a wait that gave up is no fault */
    return mr_device_check(t->device, error);
}

static moraine_status check_launches(tester *t, unsigned fallbacks, mr_checks *checks, moraine_error *error) {
    MR_TRY(check_clock(t, checks, error));
    MR_TRY(check_graph(t, fallbacks, false, checks, error));
    return mr_checks_pass(checks) ? check_graph(t, fallbacks, true, checks, error) : MORAINE_OK;
}

/* ---- The search for what works ---- */

/* A fault of the GPU is a result of the test, and needs a new context. Any other error ends the test. */
static moraine_status handle_fault(tester *t, moraine_status status, mr_checks *checks,
                                   moraine_error *error) {
    if (status == MORAINE_OK)
        return MORAINE_OK;
    if (status != MORAINE_ERROR_DEVICE)
        return mr_fail(error, status, "%s", checks->fault.message);
    mr_device_close(t->device);
    t->lost = mr_device_open(t->index, &t->device, NULL) != MORAINE_OK;
    return MORAINE_OK;
}

static void keep_first_failure(mr_verdict *verdict, const mr_checks *checks) {
    if (!verdict->failure[0])
        mr_checks_explain(checks, verdict->failure, sizeof verdict->failure);
}

/* AMD's runtime ends the process at a kernel's fault, and a hang makes the user end it. So the verdict that
 * would follow from that is saved beforehand. */
static void save_in_advance(const tester *t, mr_verdict verdict, mr_selftest_outcome outcome,
                            const char *tested) {
    if (!t->state_directory)
        return;
    verdict.outcome = (uint16_t)outcome;
    verdict.presumed = 1;
    if (!verdict.failure[0])
        snprintf(verdict.failure, sizeof verdict.failure, "the program was ended while it tested %s", tested);
    mr_verdict_save(t->state_directory, mr_verdict_key(mr_device_describe(t->device)), &verdict, NULL);
}

/* Counting up tries every set of fallbacks after all of its subsets, so the first that passes has none too
 * many. */
static moraine_status choose_kernels(tester *t, mr_selftest *test, moraine_error *error) {
    mr_verdict *verdict = &test->verdict;
    for (;; verdict->fallbacks++) {
        mr_checks *checks = verdict->fallbacks ? &test->portable : &test->fast;
        const bool last = verdict->fallbacks == MR_ALL_PORTABLE, fail_fast = checks != &test->fast && !last;
        *checks = (mr_checks){0};
        if (!fail_fast)
            save_in_advance(t, *verdict, last ? MR_UNUSABLE : MR_SELFTEST_CRASHED, "the kernels");
        MR_TRY(handle_fault(t, check_kernels(t, verdict->fallbacks, fail_fast, checks, &checks->fault),
                            checks, error));
        keep_first_failure(verdict, checks);
        if (mr_checks_pass(checks) || last) {
            verdict->outcome = mr_checks_pass(checks) ? MR_USABLE : MR_UNUSABLE;
            return MORAINE_OK;
        }
        if (t->lost) {
            verdict->outcome = MR_SELFTEST_CRASHED;
            return MORAINE_OK;
        }
    }
}

/* A host that stalls for a second fails the handshake too, so a failure has to come twice. */
static moraine_status choose_launches(tester *t, mr_selftest *test, moraine_error *error) {
    mr_checks *checks = &test->launches;
    mr_verdict eager = test->verdict;
    eager.fallbacks |= MR_EAGER_MODE;
    save_in_advance(t, eager, MR_USABLE, "graphs");
    for (int attempt = 0; attempt < 2 && !t->lost; attempt++) {
        *checks = (mr_checks){0};
        MR_TRY(handle_fault(t, check_launches(t, test->verdict.fallbacks, checks, &checks->fault), checks,
                            error));
        if (mr_checks_pass(checks))
            return MORAINE_OK;
    }
    keep_first_failure(&test->verdict, checks);
    test->verdict.fallbacks |= MR_EAGER_MODE;
    return MORAINE_OK;
}

static moraine_status examine(tester *t, mr_selftest *test, moraine_error *error) {
    MR_TRY(mr_device_open(t->index, &t->device, error));
    MR_TRY(mr_thread_pool_new(1, &t->pool, error));
    for (int kind = 0; kind < MR_RANDOM_KINDS; kind++)
        MR_TRY(mr_random_model_make(&t->models[kind], kind, error));
    MR_TRY(choose_kernels(t, test, error));
    return test->verdict.outcome == MR_USABLE ? choose_launches(t, test, error) : MORAINE_OK;
}

moraine_status mr_selftest_run(uint32_t index, const mr_verdict *before, const char *state_directory,
                               mr_selftest *test, moraine_error *error) {
    const double start = mr_seconds();
    *test = (mr_selftest){0};
    if (before && (before->outcome == MR_SELFTEST_CRASHED || before->presumed)) {
        test->verdict = *before;
        test->verdict.presumed = 0;
        if (before->outcome != MR_SELFTEST_CRASHED) { /* all that is left to try has ended a process */
            test->seconds = MIN_SECONDS;
            return MORAINE_OK;
        }
        test->verdict.fallbacks = MR_ALL_PORTABLE;
    }
    tester *t = calloc(1, sizeof *t);
    if (!t)
        return mr_fail_memory(error, "the self-test");
    t->index = index;
    t->state_directory = state_directory;
    const moraine_status status = examine(t, test, error);
    for (size_t i = 0; i < MR_TEST_CASES; i++)
        mr_test_outputs_free(t->expected[i]);
    for (size_t i = 0; i < MR_RANDOM_KINDS; i++)
        mr_random_model_free(&t->models[i]);
    mr_thread_pool_free(t->pool);
    mr_device_close(t->device);
    free(t);
    test->seconds = mr_seconds() - start;
    return status;
}
