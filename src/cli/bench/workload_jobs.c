/* The tests that run as jobs through the scheduler: gen, spec and mix. Timing starts once every job is
 * decoding. */
#include "cli/bench/workload.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"

#include <stdlib.h>

enum {
    MAX_JOBS = 8,
    /* Prompts draw on the lowest ids, as English and code do. Ids from all over the vocabulary would be text
     * in every script at once, for which a draft reads the whole output head. */
    FREQUENT_TOKENS = 32768,
};

typedef struct client {
    moraine_job *job;
    uint64_t tokens;
    double last_token_at, longest_gap;
} client;

typedef struct job_test {
    const mr_workload *workload;
    moraine_engine *engine;
    uint32_t vocabulary;
    uint64_t seed;
    client decoding[MAX_JOBS], prefilling;
} job_test;

static bool on_token(void *user, moraine_token token) {
    (void)token;
    client *c = user;
    double now = mr_seconds();
    c->longest_gap = MR_MAX(c->longest_gap, now - c->last_token_at);
    c->last_token_at = now;
    c->tokens++;
    return true;
}

static moraine_status start(job_test *r, client *c, uint32_t prompt_count, uint32_t max_new,
                            moraine_error *error) {
    moraine_token *ids = calloc(prompt_count, sizeof *ids);
    if (!ids)
        return mr_fail_memory(error, "the benchmark's tokens");
    r->seed = mr_random_at(r->seed, UINT32_MAX);
    for (uint32_t i = 0; i < prompt_count; i++)
        ids[i] = (moraine_token)(mr_random_at(r->seed, i) % MR_MIN(r->vocabulary, FREQUENT_TOKENS));
    moraine_request request = MORAINE_REQUEST_INIT;
    request.prompt = ids;
    request.prompt_count = prompt_count;
    request.max_new = max_new;
    request.user = c;
    request.on_token = on_token;
    request.ignore_stop = true;
    request.no_drafts = r->workload->kind == MR_WORK_GENERATE;
    moraine_status status = moraine_job_start(r->engine, &request, &c->job, error);
    free(ids);
    return status;
}

static moraine_status check_client(const job_test *r, const client *c, moraine_error *error) {
    const moraine_result *result = c->job ? moraine_job_result(c->job) : NULL;
    if (result && result->finish == MORAINE_FINISH_ERROR)
        return mr_fail(error, result->error.status, "%s", result->error.message);
    if (result && result->finish == MORAINE_FINISH_CONTEXT)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "a request of %s filled the context: raise --max-context", r->workload->name);
    return MORAINE_OK;
}

static moraine_status step(job_test *r, moraine_error *error) {
    moraine_engine_step(r->engine);
    for (uint32_t i = 0; i < r->workload->width; i++)
        MR_TRY(check_client(r, &r->decoding[i], error));
    MR_TRY(check_client(r, &r->prefilling, error));
    return mr_interrupted() ? mr_fail(error, MORAINE_CANCELLED, "interrupted") : MORAINE_OK;
}

static uint64_t tokens_decoded(const job_test *r) {
    uint64_t tokens = 0;
    for (uint32_t i = 0; i < r->workload->width; i++)
        tokens += r->decoding[i].tokens;
    return tokens;
}

static moraine_status start_decoding(job_test *r, moraine_error *error) {
    const mr_workload *workload = r->workload;
    for (uint32_t i = 0; i < workload->width; i++)
        MR_TRY(start(r, &r->decoding[i], workload->depth + MR_WORKLOAD_PROMPT, 0, error));
    for (uint32_t i = 0; i < workload->width; i++)
        while (r->decoding[i].tokens == 0)
            MR_TRY(step(r, error));
    MR_TRY(moraine_engine_settle(r->engine, error));
    for (uint32_t i = 0; i < workload->width; i++)
        r->decoding[i] = (client){.job = r->decoding[i].job, .last_token_at = mr_seconds()};
    return MORAINE_OK;
}

static moraine_status run_test(job_test *r, mr_bench_run *run, moraine_error *error) {
    const mr_workload *workload = r->workload;
    const bool mixed = workload->kind == MR_WORK_MIXED;
    MR_TRY(start_decoding(r, error));
    const uint64_t read_before = moraine_engine_stats(r->engine)->decode_vram_bytes;
    const double started = mr_seconds();
    if (mixed)
        MR_TRY(start(r, &r->prefilling, workload->count, 1, error));
    for (;
         mixed ? r->prefilling.tokens == 0 : tokens_decoded(r) < (uint64_t)workload->count * workload->width;
         run->passes++)
        MR_TRY(step(r, error));
    run->seconds = mr_seconds() - started;
    run->tokens = mixed ? workload->count : tokens_decoded(r);
    if (!mixed) {
        run->vram_bytes = moraine_engine_stats(r->engine)->decode_vram_bytes - read_before;
        return MORAINE_OK;
    }
    run->decode_tokens = tokens_decoded(r);
    MR_TRY(step(r, error)); /* ends the gap of the last chunk */
    for (uint32_t i = 0; i < workload->width; i++)
        run->longest_gap = MR_MAX(run->longest_gap, r->decoding[i].longest_gap);
    return MORAINE_OK;
}

moraine_status mr_workload_run_jobs(const mr_workload *workload, moraine_engine *engine, uint32_t vocabulary,
                                    uint64_t seed, mr_bench_run *run, moraine_error *error) {
    job_test r = {.workload = workload, .engine = engine, .vocabulary = vocabulary, .seed = seed};
    moraine_status status = run_test(&r, run, error);
    for (uint32_t i = 0; i < workload->width; i++)
        moraine_job_free(r.decoding[i].job);
    moraine_job_free(r.prefilling.job);
    return status;
}
