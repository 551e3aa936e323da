#include "selftest/selftest.h"

#include "backend/gpu/encoder.h"
#include "base/os_process.h"
#include "selftest/gpu_fixture.h"
#include "selftest/scripts.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define CLOCK_SECONDS 0.02
#define CLOCK_TOLERANCE 0.25
#define LEAST_SECONDS 1e-6 /* 0 would mean that there is no result */

typedef struct tester {
    uint32_t index;
    const char *state_directory;
    mr_device *device;
    bool lost; /* the card has faulted, and does not open again */
    mr_thread_pool *pool;
    mr_specimen specimens[MR_SPECIMEN_KINDS];
    mr_sight *expected[MR_SCRIPTS];
} tester;

/* ---- Kernels ---- */

static moraine_status ask_reference(tester *t, size_t number, moraine_error *error) {
    const mr_script *script = &mr_scripts[number];
    mr_cast cast = {.specimen = &t->specimens[script->specimen], .pool = t->pool};
    MR_TRY(mr_cpu_new(&cast.specimen->weights, MR_CPU_REFERENCE, script->limits.kv, t->pool,
                      script->limits.max_rows, &cast.backend, error));
    const moraine_status status = mr_script_play(script, &cast, &t->expected[number], error);
    cast.backend->ops->free(cast.backend);
    return status;
}

static moraine_status ask_gpu(tester *t, const mr_script *script, unsigned fallbacks, bool use_cpu,
                              mr_sight **sights, moraine_error *error) {
    mr_cast cast = {
        .specimen = &t->specimens[script->specimen], .pool = t->pool, .card = mr_device_edit_info(t->device)};
    cast.card->fallbacks = fallbacks;
    mr_stand stand = {.weights = &cast.specimen->weights, .device = t->device, .pool = t->pool};
    if (cast.specimen->vision.layers)
        stand.spare_vram =
            mr_gpu_encoder_measure(&cast.specimen->vision, MR_PICTURE_SIDE * MR_PICTURE_SIDE).vram;
    moraine_status status = mr_stand_open(&stand, &script->limits, error);
    if (status == MORAINE_OK) {
        mr_stand_place(&stand, use_cpu);
        cast.backend = mr_gpu_backend(stand.gpu);
        status = mr_script_play(script, &cast, sights, error);
    }
    mr_stand_close(&stand);
    return status;
}

/* With `hasty`, it starts from the last scripts, which are the quickest, and stops at a failure. */
static moraine_status check_kernels(tester *t, unsigned fallbacks, bool hasty, mr_checks *checks,
                                    moraine_error *error) {
    for (size_t turn = 0; turn < MR_SCRIPTS && (!hasty || mr_checks_pass(checks)); turn++) {
        const size_t i = hasty ? MR_SCRIPTS - 1 - turn : turn;
        if (!t->expected[i])
            MR_TRY(ask_reference(t, i, error));
        mr_sight *got = NULL;
        const moraine_status status = ask_gpu(t, &mr_scripts[i], fallbacks, true, &got, error);
        if (status == MORAINE_OK)
            mr_sights_compare(got, t->expected[i], checks);
        mr_sights_free(got);
        MR_TRY(status);
    }
    return MORAINE_OK;
}

/* ---- Launches ---- */

/* A kernel's wait for the host gives up by this clock. The host's own brackets it however busy the host is.
 */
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
    const double nearest = fmin(fmax(seconds, before[1] - after[0]), after[1] - before[0]);
    mr_checks_note(checks, "clock", fabs(seconds / nearest - 1), CLOCK_TOLERANCE);
    mr_device_free_host(t->device, host);
    return mr_device_check(t->device, error);
}

/* A graph must give the very bits that plain launches do. With the CPU's help it needs the doorbell, for
 * which it waits less than a second. */
static moraine_status check_graph(tester *t, unsigned fallbacks, bool use_cpu, mr_checks *checks,
                                  moraine_error *error) {
    mr_sight *plain = NULL, *replayed = NULL;
    moraine_status status =
        ask_gpu(t, &mr_script_of_passes, fallbacks | MR_EAGER_MODE, use_cpu, &plain, error);
    if (status == MORAINE_OK)
        status = ask_gpu(t, &mr_script_of_passes, fallbacks, use_cpu, &replayed, error);
    const char *name = use_cpu ? "doorbell" : "graphs";
    for (const mr_sight *a = replayed, *b = plain; status == MORAINE_OK && a; a = a->next, b = b->next)
        mr_checks_note(checks, name, mr_relative_error(a->values, b->values, (size_t)a->rows * a->width), 0);
    mr_sights_free(plain);
    mr_sights_free(replayed);
    if (status != MORAINE_ERROR_DEVICE)
        return status;
    mr_checks_note(checks, name, INFINITY, 0);
    *error = (moraine_error){0}; /* a wait that gave up is no fault */
    return mr_device_check(t->device, error);
}

static moraine_status check_launches(tester *t, unsigned fallbacks, mr_checks *checks, moraine_error *error) {
    MR_TRY(check_clock(t, checks, error));
    MR_TRY(check_graph(t, fallbacks, false, checks, error));
    return mr_checks_pass(checks) ? check_graph(t, fallbacks, true, checks, error) : MORAINE_OK;
}

/* ---- The search for what works ---- */

/* A failure of the GPU is a finding, and costs its context. Any other ends the test. */
static moraine_status settle(tester *t, moraine_status status, mr_checks *checks, moraine_error *error) {
    if (status == MORAINE_OK)
        return MORAINE_OK;
    if (status != MORAINE_ERROR_DEVICE)
        return mr_fail(error, status, "%s", checks->fault.message);
    mr_device_close(t->device);
    t->lost = mr_device_open(t->index, &t->device, NULL) != MORAINE_OK;
    return MORAINE_OK;
}

static void conclude(mr_verdict *verdict, const mr_checks *checks) {
    if (!verdict->failure[0])
        mr_checks_explain(checks, verdict->failure, sizeof verdict->failure);
}

/* AMD's runtime ends the process at a kernel's fault, and a hang makes the user end it. So the verdict that
 * would follow from that is saved beforehand. */
static void leave_word(const tester *t, mr_verdict verdict, mr_selftest_outcome outcome, const char *tested) {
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
        const bool last = verdict->fallbacks == MR_ALL_PORTABLE, hasty = checks != &test->fast && !last;
        *checks = (mr_checks){0};
        if (!hasty)
            leave_word(t, *verdict, last ? MR_UNUSABLE : MR_SELFTEST_CRASHED, "the kernels");
        MR_TRY(settle(t, check_kernels(t, verdict->fallbacks, hasty, checks, &checks->fault), checks, error));
        conclude(verdict, checks);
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

/* A host that is held up for a second fails the doorbell too, so a failure has to come twice. */
static moraine_status choose_launches(tester *t, mr_selftest *test, moraine_error *error) {
    mr_checks *checks = &test->launches;
    mr_verdict plain = test->verdict;
    plain.fallbacks |= MR_EAGER_MODE;
    leave_word(t, plain, MR_USABLE, "graphs");
    for (int attempt = 0; attempt < 2 && !t->lost; attempt++) {
        *checks = (mr_checks){0};
        MR_TRY(settle(t, check_launches(t, test->verdict.fallbacks, checks, &checks->fault), checks, error));
        if (mr_checks_pass(checks))
            return MORAINE_OK;
    }
    conclude(&test->verdict, checks);
    test->verdict.fallbacks |= MR_EAGER_MODE;
    return MORAINE_OK;
}

static moraine_status examine(tester *t, mr_selftest *test, moraine_error *error) {
    MR_TRY(mr_device_open(t->index, &t->device, error));
    MR_TRY(mr_thread_pool_new(1, &t->pool, error));
    for (int kind = 0; kind < MR_SPECIMEN_KINDS; kind++)
        MR_TRY(mr_specimen_make(&t->specimens[kind], kind, error));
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
            test->seconds = LEAST_SECONDS;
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
    for (size_t i = 0; i < MR_SCRIPTS; i++)
        mr_sights_free(t->expected[i]);
    for (size_t i = 0; i < MR_SPECIMEN_KINDS; i++)
        mr_specimen_free(&t->specimens[i]);
    mr_thread_pool_free(t->pool);
    mr_device_close(t->device);
    free(t);
    test->seconds = mr_seconds() - start;
    return status;
}
