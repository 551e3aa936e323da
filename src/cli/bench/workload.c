/* Parses and checks a test, and times those that feed one sequence: pp, tg and dr. */
#include "cli/bench/workload.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"

#include <stdlib.h>

/* Context reserved for the tokens that early jobs decode while the others' prompts are prefilled. */
enum { DECODE_SLACK = 4096 };

static bool take(const char **text, const char *word) {
    size_t length = strlen(word);
    bool present = !strncmp(*text, word, length);
    *text += present ? length : 0;
    return present;
}

bool mr_workload_parse_count(const char **text, uint32_t *count) {
    uint64_t value;
    if (!mr_parse_digits(text, INT32_MAX, &value))
        return false;
    if (take(text, "k") || take(text, "K"))
        value *= 1024;
    *count = (uint32_t)value;
    return value <= INT32_MAX;
}

bool mr_workload_parse(const char **text, mr_workload *workload) {
    static const char *const names[] = {
        [MR_WORK_PREFILL] = "pp",   [MR_WORK_DECODE] = "tg",      [MR_WORK_MTP] = "dr",
        [MR_WORK_GENERATE] = "gen", [MR_WORK_SPECULATE] = "spec", [MR_WORK_MIXED] = "mix"};
    const char *start = *text;
    size_t kind = 0;
    while (kind < MR_COUNT(names) && !take(text, names[kind]))
        kind++;
    *workload = (mr_workload){.kind = (mr_workload_kind)kind, .width = 1};
    if (kind == MR_COUNT(names) || !mr_workload_parse_count(text, &workload->count))
        return false;
    if (kind != MR_WORK_PREFILL && take(text, "x") && !mr_workload_parse_count(text, &workload->width))
        return false;
    if (take(text, "@") && !mr_workload_parse_count(text, &workload->depth))
        return false;
    snprintf(workload->name, sizeof workload->name, "%.*s", (int)(*text - start), start);
    uint64_t tokens = (uint64_t)workload->count * workload->width;
    return tokens > 0 && tokens <= INT32_MAX;
}

uint64_t mr_workload_context(const mr_workload *w, uint32_t runs) {
    const uint64_t in_one_context = w->depth ? runs : 1, prompt = (uint64_t)w->depth + MR_WORKLOAD_PROMPT;
    if (w->kind == MR_WORK_MIXED)
        return MR_MAX(prompt + DECODE_SLACK, w->count + 1);
    if (mr_workload_has_jobs(w))
        return prompt + (uint64_t)w->count * w->width + (w->width > 1 ? DECODE_SLACK : MR_WORKLOAD_PROMPT);
    if (w->kind == MR_WORK_MTP)
        return w->depth + w->count * in_one_context + w->width;
    return w->depth + (uint64_t)w->count * w->width * in_one_context;
}

moraine_status mr_workload_check(const mr_workload *w, const moraine_model_info *model,
                                 const moraine_plan *plan, moraine_error *error) {
    const uint32_t jobs = w->width + (w->kind == MR_WORK_MIXED);
    if (w->kind == MR_WORK_DECODE && w->width > plan->prefill)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s needs %u rows in a pass, but the prefill is %u: raise --prefill", w->name,
                       w->width, plan->prefill);
    if (w->kind == MR_WORK_MTP && !model->draft_path)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s needs an MTP layer: name one with --mtp", w->name);
    if (mr_workload_has_jobs(w) && jobs > plan->batch)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s runs %u requests together, but --batch is %u",
                       w->name, jobs, plan->batch);
    return MORAINE_OK;
}

typedef struct observer {
    const mr_workload *workload;
    double started;
    uint64_t passes;
    size_t fed, total; /* by the steps before this one, and by all */
} observer;

/* The logits are unused, but only a callback makes the engine copy them to the host. */
static void on_logits(void *user, size_t position, const float *logits) {
    (void)user, (void)position, (void)logits;
}

static bool on_pass(void *user, size_t done, size_t total) {
    observer *o = user;
    (void)total;
    o->passes++;
    return mr_session_show_prefill(o->workload->name, o->started, o->fed + done, o->total);
}

/* Only the drafts are timed, not the step before them. */
static moraine_status time_drafts(const mr_workload *workload, moraine_sequence *sequence, moraine_token next,
                                  mr_bench_run *run, moraine_error *error) {
    moraine_token drafts[8];
    const double started = mr_seconds();
    MR_TRY(moraine_sequence_draft(sequence, next, workload->width, drafts, error));
    run->seconds += mr_seconds() - started;
    return MORAINE_OK;
}

moraine_status mr_workload_run(const mr_workload *workload, const mr_session *session, uint32_t vocabulary,
                               uint64_t seed, mr_bench_run *run, moraine_error *error) {
    *run = (mr_bench_run){0};
    if (mr_workload_has_jobs(workload))
        return mr_workload_run_jobs(workload, session->engine, vocabulary, seed, run, error);
    const bool prompt = workload->kind == MR_WORK_PREFILL, drafts = workload->kind == MR_WORK_MTP;
    const uint32_t steps = prompt ? 1 : workload->count;
    const uint32_t rows = prompt ? workload->count : drafts ? 1 : workload->width;
    moraine_token *ids = calloc((size_t)rows + 1, sizeof *ids);
    if (!ids)
        return mr_fail_memory(error, "the benchmark's tokens");
    const uint64_t read_before = moraine_engine_stats(session->engine)->decode_vram_bytes;
    observer o = {.workload = workload, .started = mr_seconds(), .total = (size_t)steps * rows};
    moraine_feed feed = MORAINE_FEED_INIT;
    feed.tokens = ids;
    feed.count = rows;
    feed.rows = prompt ? 0 : rows;
    feed.all_logits = feed.as_drafts = !prompt;
    feed.user = &o;
    feed.on_logits = on_logits;
    feed.progress = on_pass;

    /* A step's ids exist only once the step before has returned its logits, so the engine cannot look ahead.
     */
    moraine_status status = MORAINE_OK;
    for (uint32_t step = 0; step < steps && status == MORAINE_OK; step++, o.fed += rows) {
        for (uint32_t row = 0; row <= rows; row++)
            ids[row] = (moraine_token)(mr_random_at(seed, o.fed + row) % vocabulary);
        status = moraine_sequence_feed(session->sequence, &feed, error);
        if (status == MORAINE_OK && drafts)
            status = time_drafts(workload, session->sequence, ids[rows], run, error);
        if (status == MORAINE_OK && mr_interrupted())
            status = mr_fail(error, MORAINE_CANCELLED, "interrupted");
    }
    if (status == MORAINE_OK && prompt)
        status = moraine_engine_settle(session->engine, error);
    if (!drafts)
        run->seconds = mr_seconds() - o.started;
    if (workload->kind == MR_WORK_DECODE)
        run->vram_bytes = moraine_engine_stats(session->engine)->decode_vram_bytes - read_before;
    run->tokens = (uint64_t)workload->count * workload->width;
    run->passes = o.passes;
    mr_progress_end();
    free(ids);
    return status;
}
