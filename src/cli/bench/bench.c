/* moraine bench: prefill and decode speed on uniformly random token ids, like llama-bench. */
#include "cli/bench/bench.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "cli/bench/remote/remote.h"
#include "cli/bench/workload.h"
#include "cli/commands/plan_text.h"
#include "cli/io/console.h"
#include "json/json.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_TESTS = 64 };

typedef struct schedule {
    mr_workload warm_prefill, warm_decode; /* either may have no tokens */
    mr_workload tests[MAX_TESTS];
    size_t test_count;
    uint32_t runs;
    bool profile;
    uint64_t multiprocessors; /* 0 for all */
} schedule;

typedef struct bench {
    schedule schedule;
    mr_session session;
    uint32_t vocabulary;
    uint64_t seeds_used;
    FILE *table; /* standard error when the report goes to standard output */
    mr_buffer report;
} bench;

/* ---- What to run ---- */

static moraine_status parse_schedule(const mr_settings *settings, schedule *s, moraine_error *error) {
    *s = (schedule){
        .warm_prefill = {.name = "warming up prefill", .kind = MR_WORK_PREFILL, .width = 1},
        .warm_decode = {.name = "warming up decode", .kind = MR_WORK_DECODE, .width = 1},
        .runs = settings->runs.given ? (uint32_t)settings->runs.value : 3,
        .profile = settings->profile,
        .multiprocessors = settings->multiprocessors.value,
    };
    const char *at = settings->warm_up ? settings->warm_up : "4096,256";
    if (!mr_workload_parse_count(&at, &s->warm_prefill.count) || *at++ != ',' ||
        !mr_workload_parse_count(&at, &s->warm_decode.count) || *at)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--warm-up takes two counts, such as 4096,256, not '%s'", settings->warm_up);
    at = settings->tests ? settings->tests : "pp512,pp4096,tg128";
    do {
        const char *start = at;
        if (s->test_count == MAX_TESTS)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--tests takes at most %d tests", MAX_TESTS);
        if (!mr_workload_parse(&at, &s->tests[s->test_count++]) || (*at && *at != ','))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "--tests takes a list such as pp512,tg128,tg128@32k,tg32x4,gen128x4, not '%.*s'",
                           (int)strcspn(start, ","), start);
    } while (*at++);
    return MORAINE_OK;
}

/* Sizes the context for the longest test, unless it is given. */
static moraine_status fit_context(const moraine_model *model, const schedule *s, moraine_options *options,
                                  moraine_error *error) {
    uint64_t longest = MR_MAX(s->warm_prefill.count, s->warm_decode.count);
    MR_TRY(mr_session_check_context(model, options, "the warm-up", longest, error));
    for (const mr_workload *test = s->tests; test < s->tests + s->test_count; test++) {
        uint64_t tokens = mr_workload_context(test, s->runs + s->profile);
        MR_TRY(mr_session_check_context(model, options, test->name, tokens, error));
        longest = MR_MAX(longest, tokens);
    }
    if (!options->max_context)
        options->max_context = (uint32_t)longest;
    return MORAINE_OK;
}

/* ---- Running ---- */

/* Every run has a seed of its own, and the same one each time the same command is given. */
static moraine_status run_once(bench *b, const mr_workload *workload, mr_bench_run *run,
                               moraine_error *error) {
    return mr_workload_run(workload, &b->session, b->vocabulary, mr_random_at(0, b->seeds_used++), run,
                           error);
}

/* Clears the sequence, and lets the expert cache refill before timing starts. */
static moraine_status reset(bench *b, moraine_error *error) {
    moraine_sequence_clear(b->session.sequence);
    return moraine_engine_settle(b->session.engine, error);
}

static moraine_status run_untimed(bench *b, const mr_workload *workload, moraine_error *error) {
    if (workload->count == 0)
        return MORAINE_OK;
    MR_TRY(reset(b, error));
    return run_once(b, workload, &(mr_bench_run){0}, error);
}

/* Runs at a depth share one prefilled context, each continuing the last. */
static moraine_status prepare_run(bench *b, const mr_workload *test, moraine_error *error) {
    return test->depth && !mr_workload_has_jobs(test) ? MORAINE_OK : reset(b, error);
}

/* Prefills the context to the depth, unless the previous test left exactly that length. */
static moraine_status fill_context(bench *b, const mr_workload *test, moraine_error *error) {
    const mr_workload fill = {
        .name = "filling the context", .kind = MR_WORK_PREFILL, .count = test->depth, .width = 1};
    size_t cached = 0;
    moraine_sequence_tokens(b->session.sequence, &cached);
    return mr_workload_has_jobs(test) || cached == test->depth ? MORAINE_OK : run_untimed(b, &fill, error);
}

/* ---- Results ---- */

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static int compare_slowest_first(const void *a, const void *b) {
    return compare_doubles(&((const moraine_timing *)b)->seconds, &((const moraine_timing *)a)->seconds);
}

static double ratio(uint64_t part, uint64_t whole) {
    return whole ? (double)part / (double)whole : NAN;
}

static void print_percent(FILE *table, double share) {
    if (isnan(share))
        fprintf(table, " %13s", "-");
    else
        fprintf(table, " %12.1f%%", 100 * share);
}

/* The results that only tests through the scheduler have. */
static void publish_jobs(bench *b, const mr_workload *test, const mr_bench_run *all, uint64_t drafts,
                         uint64_t accepted) {
    MR_PUT(&b->report, ", 'drafts': ?, 'drafts_accepted': ?", drafts, accepted);
    if (drafts)
        fprintf(b->table, "    %llu of %llu drafts accepted\n", (unsigned long long)accepted,
                (unsigned long long)drafts);
    if (test->kind != MR_WORK_MIXED)
        return;
    double decode_rate = (double)all->decode_tokens / all->seconds;
    MR_PUT(&b->report, ", 'answer_tokens_per_second': ?, 'longest_gap_ms': ?", decode_rate,
           1e3 * all->longest_gap);
    fprintf(b->table, "    concurrent decode: %.1f tokens/s, longest gap %.0f ms\n", decode_rate,
            1e3 * all->longest_gap);
}

/* Sorts `rates`, one for each run. `all` sums the runs. */
static void publish_test(bench *b, const mr_workload *test, double *rates, const mr_bench_run *all,
                         const moraine_stats *before) {
    const moraine_stats *after = moraine_engine_stats(b->session.engine);
    uint64_t hits = after->expert_hits - before->expert_hits,
             misses = after->expert_misses - before->expert_misses;
    double hit_rate = ratio(hits, hits + misses),
           cpu_share = ratio(after->misses_on_cpu - before->misses_on_cpu, misses);
    uint32_t runs = b->schedule.runs;

    MR_PUT(&b->report, ", 'name': ?, 'runs': [", test->name);
    for (uint32_t i = 0; i < runs; i++)
        MR_PUT(&b->report, ", ?", rates[i]);
    mr_put(&b->report, "]");

    qsort(rates, runs, sizeof *rates, compare_doubles);
    double median = (rates[(runs - 1) / 2] + rates[runs / 2]) / 2;
    double pass_ms = 1e3 * (double)all->tokens / median / (double)all->passes;
    MR_PUT(&b->report, ", 'tokens_per_second': ?, 'passes': ?, 'ms_per_pass': ?", median, all->passes / runs,
           pass_ms);
    MR_PUT(&b->report, ", 'hit_rate': ?, 'cpu_share': ?, 'expert_swaps': ?", hit_rate, cpu_share,
           after->expert_swaps - before->expert_swaps);
    MR_PUT(&b->report, ", 'expert_file_reads': ?, 'expert_file_bytes': ?",
           after->expert_file_reads - before->expert_file_reads,
           after->expert_file_bytes - before->expert_file_bytes);

    fprintf(b->table, "%-14s %10.1f %10.1f %10.1f %10.2f", test->name, median, rates[0], rates[runs - 1],
            pass_ms);
    print_percent(b->table, hit_rate);
    print_percent(b->table, cpu_share);
    fputc('\n', b->table);
    if (all->vram_bytes) {
        MR_PUT(&b->report, ", 'vram_bytes_per_token': ?", all->vram_bytes / all->tokens);
        fprintf(b->table, "    %.0f MB of VRAM read for a token\n",
                1e-6 * ratio(all->vram_bytes, all->tokens));
    }
    if (mr_workload_has_jobs(test))
        publish_jobs(b, test, all, after->drafts - before->drafts,
                     after->drafts_accepted - before->drafts_accepted);
}

static void publish_profile(bench *b, moraine_timing *timings, size_t count, const mr_bench_run *run) {
    qsort(timings, count, sizeof *timings, compare_slowest_first);
    double total = 0, ms_a_pass = 1e3 / (double)run->passes;
    for (size_t i = 0; i < count; i++)
        total += timings[i].seconds;
    fprintf(b->table, "    %-28s %9s %11s %11s %13s\n", "operation", "calls", "us a call", "ms a pass",
            "share");
    mr_put(&b->report, ", 'profile': [");
    for (const moraine_timing *t = timings; t < timings + count; t++) {
        if (!t->calls)
            continue;
        double call_us = 1e6 * t->seconds / (double)t->calls;
        fprintf(b->table, "    %-28s %9llu %11.1f %11.3f", t->name, (unsigned long long)t->calls, call_us,
                t->seconds * ms_a_pass);
        print_percent(b->table, t->seconds / total);
        fputc('\n', b->table);
        MR_PUT(&b->report, ", {'name': ?, 'calls': ?, 'us_per_call': ?", t->name, t->calls, call_us);
        MR_PUT(&b->report, ", 'ms_per_pass': ?, 'share': ?}", t->seconds * ms_a_pass, t->seconds / total);
    }
    MR_PUT(&b->report, "], 'profiled_ms_per_pass': ?", run->seconds * ms_a_pass);
    fprintf(b->table, "    %-50s %11.3f\n    %-50s %11.3f\n", "all operations", total * ms_a_pass,
            "the profiled run, by the clock", run->seconds * ms_a_pass);
}

/* ---- The tests ---- */

static moraine_status time_test(bench *b, const mr_workload *test, moraine_error *error) {
    double *rates = calloc(b->schedule.runs, sizeof *rates);
    if (!rates)
        return mr_fail_memory(error, "the benchmark's results");
    moraine_stats before = *moraine_engine_stats(b->session.engine);
    moraine_status status = MORAINE_OK;
    mr_bench_run run = {0}, all = {0};
    for (uint32_t i = 0; i < b->schedule.runs && status == MORAINE_OK; i++) {
        status = prepare_run(b, test, error);
        if (status == MORAINE_OK)
            status = run_once(b, test, &run, error);
        rates[i] = (double)run.tokens / run.seconds;
        all.seconds += run.seconds;
        all.tokens += run.tokens;
        all.passes += run.passes;
        all.vram_bytes += run.vram_bytes;
        all.decode_tokens += run.decode_tokens;
        all.longest_gap = MR_MAX(all.longest_gap, run.longest_gap);
    }
    if (status == MORAINE_OK)
        publish_test(b, test, rates, &all, &before);
    free(rates);
    return status == MORAINE_OK ? mr_console_flush(error) : status;
}

static moraine_status profile_test(bench *b, const mr_workload *test, moraine_error *error) {
    MR_TRY(prepare_run(b, test, error));
    mr_bench_run run;
    size_t count = 0;
    moraine_engine_profile_start(b->session.engine);
    moraine_status status = run_once(b, test, &run, error);
    const moraine_timing *const *timings = moraine_engine_profile_stop(b->session.engine, &count);
    if (status != MORAINE_OK || count == 0)
        return status;
    moraine_timing *sorted = calloc(count, sizeof *sorted);
    if (!sorted)
        return mr_fail_memory(error, "the profile");
    for (size_t i = 0; i < count; i++)
        sorted[i] = *timings[i];
    publish_profile(b, sorted, count, &run);
    free(sorted);
    return mr_console_flush(error);
}

static moraine_status run_tests(bench *b, moraine_error *error) {
    const schedule *s = &b->schedule;
    MR_TRY(run_untimed(b, &s->warm_prefill, error));
    MR_TRY(run_untimed(b, &s->warm_decode, error));
    fprintf(b->table, "%-14s %10s %10s %10s %10s %13s %13s\n", "test", "tokens/s", "slowest", "fastest",
            "ms a pass", "hit rate", "misses on CPU");
    MR_TRY(mr_console_flush(error));
    mr_put(&b->report, ", 'tests': [");
    for (const mr_workload *test = s->tests; test < s->tests + s->test_count; test++) {
        MR_TRY(fill_context(b, test, error));
        mr_put(&b->report, ", {");
        MR_TRY(time_test(b, test, error));
        if (s->profile)
            MR_TRY(profile_test(b, test, error));
        mr_put(&b->report, "}");
    }
    mr_put(&b->report, "]");
    return MORAINE_OK;
}

static moraine_status run_all(bench *b, const moraine_model *model, moraine_error *error) {
    MR_TRY(moraine_sequence_new(b->session.engine, &b->session.sequence, error));
    const moraine_plan *plan = moraine_engine_plan(b->session.engine);
    if (b->schedule.multiprocessors && !plan->device)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--multiprocessors needs a GPU, and this runs on the CPU");
    for (const mr_workload *test = b->schedule.tests; test < b->schedule.tests + b->schedule.test_count;
         test++)
        MR_TRY(mr_workload_check(test, moraine_model_describe(model), plan, error));
    MR_PUT(&b->report, "{'model': ?, 'device': ?, 'cpu_kernels': ?", moraine_model_describe(model)->name,
           plan->device, plan->cpu_kernels);
    MR_PUT(&b->report, ", 'threads': ?, 'max_context': ?, 'prefill': ?", plan->threads, plan->max_context,
           plan->prefill);
    MR_PUT(&b->report, ", 'draft_path': ?", moraine_model_describe(model)->draft_path);
    if (b->schedule.multiprocessors)
        MR_PUT(&b->report, ", 'multiprocessors': ?", b->schedule.multiprocessors);
    MR_TRY(run_tests(b, error));

    const moraine_stats *stats = moraine_engine_stats(b->session.engine);
    MR_PUT(&b->report, ", 'load_seconds': ?, 'peak_vram': ?, 'mode': ?", stats->load_seconds,
           stats->peak_vram, mr_mode_name(plan->mode));
    MR_PUT(&b->report, ", 'expert_file_reads': ?, 'expert_file_bytes': ?", stats->expert_file_reads,
           stats->expert_file_bytes);
    MR_PUT(&b->report, ", 'vram_limit': ?, 'experts_in_vram': ?, 'experts': ?}", plan->vram_limit,
           stats->experts_in_vram, plan->experts);
    fprintf(b->table, "\nload time %.1f s", stats->load_seconds);
    if (plan->device)
        fprintf(b->table, ", peak VRAM %.0f of %.0f MiB, %u of %u experts in VRAM",
                (double)stats->peak_vram / MR_MIB, (double)plan->vram_limit / MR_MIB, stats->experts_in_vram,
                plan->experts);
    fputc('\n', b->table);
    return MORAINE_OK;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    if (settings->url)
        return mr_remote_bench(settings, error);
    bench b = {.vocabulary = moraine_model_describe(model)->vocabulary,
               .table = settings->json ? stderr : stdout};
    moraine_options options = mr_session_options(settings);
    options.state_directory = NULL; /* load no expert profile, and save none from random ids */
    options.multiprocessors = settings->multiprocessors.value;
    options.no_cache = true;
    options.cache_directory = NULL;
    MR_TRY(parse_schedule(settings, &b.schedule, error));
    MR_TRY(fit_context(model, &b.schedule, &options, error));
    MR_TRY(mr_session_open(&b.session, model, &options, error));
    moraine_status status = run_all(&b, model, error);
    if (status == MORAINE_OK)
        status = settings->json ? mr_console_print_json(&b.report, error) : mr_console_flush(error);
    mr_buffer_free(&b.report);
    mr_session_close(&b.session);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    MR_TRY(mr_remote_check(settings, error));
    schedule unused;
    return parse_schedule(settings, &unused, error);
}

static bool needs_model(const mr_settings *settings) {
    return !settings->url;
}

const mr_handler mr_bench_handler = {.check = check, .needs_model = needs_model, .run = run};
