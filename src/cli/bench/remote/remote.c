/* The cases of the standard benchmark, and the loop that runs them. */
#include "cli/bench/remote/remote.h"

#include "base/numbers.h"
#include "cli/bench/remote/results.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"

#include <math.h>
#include <stdlib.h>

enum { LONG_ANSWER = 2048, TEMPLATE_SLACK = 8 };

/* Leaves room for the answer, and for the prompt's error in size, in a context of `k` times 1,024 tokens. */
#define LADDER_CASE(k)                                                                                       \
    { ladder, #k "K", MR_TASK_THREE_KEYS, 1016 * (k)-LONG_ANSWER, LONG_ANSWER, 1, 1 }

typedef struct bench_case {
    const char *stage, *name;
    mr_remote_task task;
    uint32_t prompt_tokens; /* 0 for a prompt without records */
    uint32_t max_tokens, rounds, clients;
} bench_case;

static const char warm_up[] = "warm-up", performance[] = "performance", sanity[] = "sanity",
                  concurrency[] = "concurrency", ladder[] = "ladder";

static const bench_case cases[] = {
    {warm_up, "short", MR_TASK_ESSAY, 0, 128, 1, 1},
    {performance, "short", MR_TASK_ESSAY, 0, 512, 3, 1},
    {performance, "4K", MR_TASK_REVIEW, 4096, 512, 3, 1},
    {performance, "16K", MR_TASK_REVIEW, 16384, 512, 3, 1},
    {sanity, "instruction", MR_TASK_INSTRUCTION, 0, LONG_ANSWER, MR_REMOTE_VARIANTS, 1},
    {sanity, "retrieval", MR_TASK_RETRIEVAL, 1024, LONG_ANSWER, MR_REMOTE_VARIANTS, 1},
    {sanity, "tool call", MR_TASK_TOOL, 0, LONG_ANSWER, MR_REMOTE_VARIANTS, 1},
    {concurrency, "1 client", MR_TASK_ESSAY, 0, 512, 3, 1},
    {concurrency, "2 clients", MR_TASK_ESSAY, 0, 512, 3, 2},
    {concurrency, "4 clients", MR_TASK_ESSAY, 0, 512, 3, 4},
    LADDER_CASE(32),
    LADDER_CASE(64),
    LADDER_CASE(128),
    LADDER_CASE(256),
};

typedef struct bench {
    mr_remote_http http;
    mr_remote_target target;
    mr_remote_results results;
    uint32_t refused_tokens; /* the shortest prompt of records that the server refused, or 0 */
    uint32_t failures;
} bench;

/* Returns whether the server cannot run the case, and if so records why. */
static bool skip(const bench *b, const bench_case *c, mr_remote_result *result) {
    double needed = fmax(c->prompt_tokens, round(b->target.short_tokens)) + c->max_tokens;
    if (needed > b->target.context)
        snprintf(result->reason, sizeof result->reason,
                 "needs a context of %.0f tokens, and the server has %.0f", needed, b->target.context);
    else if (c->prompt_tokens && !(b->target.record_tokens >= 1))
        snprintf(result->reason, sizeof result->reason, "the server takes no prompt of even %d records",
                 MR_REMOTE_RECORD_BLOCK);
    else if (b->refused_tokens && c->prompt_tokens > b->refused_tokens)
        snprintf(result->reason, sizeof result->reason, "the server refused a shorter prompt");
    result->outcome = result->reason[0] ? "skipped" : "done";
    return result->reason[0];
}

/* The server's own words may name its machine, so they go to standard error and not into the report. */
static void record_failure(bench *b, const bench_case *c, const mr_remote_call *call,
                           mr_remote_result *result) {
    mr_console_note("%s, %s: %s", c->stage, c->name, call->problem);
    bool refused = mr_remote_refused(call);
    result->outcome = refused ? "refused" : "failed";
    b->failures += !refused;
    if (refused && c->prompt_tokens && c->stage != sanity)
        b->refused_tokens = c->prompt_tokens;
    if (call->status && call->status != 200)
        snprintf(result->reason, sizeof result->reason, "HTTP %ld", call->status);
    else
        snprintf(result->reason, sizeof result->reason, "no whole answer came");
}

static void score(bench *b, const bench_case *c, const mr_remote_question *questions,
                  const mr_remote_call *calls, mr_remote_result *result) {
    bool *caveats = b->results.caveats;
    for (uint32_t i = 0; i < c->clients; i++) {
        const mr_remote_stream *answer = calls[i].stream;
        result->checks += mr_remote_checks(c->task);
        result->right += mr_remote_grade(&questions[i], answer);
        if (c->stage == sanity) /* its tools precede the marker, so they may be cached */
            continue;
        caveats[MR_CAVEAT_CACHED] |= answer->cached_tokens > b->target.short_tokens + TEMPLATE_SLACK;
        caveats[MR_CAVEAT_OFF_SIZE] |=
            c->prompt_tokens && fabs(answer->prompt_tokens / c->prompt_tokens - 1) > 0.02;
    }
    mr_remote_results_measure(&b->results, result, calls, c->prompt_tokens ? c->prompt_tokens : NAN);
}

static moraine_status run_round(bench *b, const bench_case *c, uint32_t number, mr_remote_result *result,
                                moraine_error *error) {
    mr_remote_question questions[MR_REMOTE_MAX_CLIENTS];
    mr_remote_stream streams[MR_REMOTE_MAX_CLIENTS];
    mr_remote_call calls[MR_REMOTE_MAX_CLIENTS];
    mr_buffer bodies[MR_REMOTE_MAX_CLIENTS] = {0};
    double records =
        c->prompt_tokens ? (c->prompt_tokens - b->target.short_tokens) / b->target.record_tokens : 0;
    bool failed = false;
    for (uint32_t i = 0; i < c->clients; i++) {
        questions[i] = (mr_remote_question){.task = c->task,
                                            .variant = c->stage == performance ? 0 : number + i,
                                            .records = (uint32_t)fmax(round(records), c->prompt_tokens > 0),
                                            .seed = c->stage == sanity ? 1 : number + 1,
                                            .max_tokens = c->max_tokens,
                                            .marker = mr_remote_target_marker(&b->target)};
        mr_remote_write_request(&bodies[i], &questions[i], &b->target.params, true);
        failed |= bodies[i].failed;
        mr_remote_stream_init(&streams[i]);
        calls[i] = (mr_remote_call){.base = b->http.api,
                                    .path = "/chat/completions",
                                    .body = mr_buffer_text(&bodies[i]),
                                    .stream = &streams[i]};
    }
    moraine_status status =
        failed ? mr_fail_memory(error, "a request") : mr_remote_http_run(&b->http, calls, c->clients, error);
    for (uint32_t i = 0; i < c->clients && status == MORAINE_OK && !result->reason[0]; i++)
        if (calls[i].problem[0])
            record_failure(b, c, &calls[i], result);
    if (status == MORAINE_OK && !result->reason[0] && c->stage != warm_up)
        score(b, c, questions, calls, result);
    for (uint32_t i = 0; i < c->clients; i++) {
        json_object_put(calls[i].reply);
        mr_remote_stream_free(&streams[i]);
        mr_buffer_free(&bodies[i]);
    }
    return status;
}

static moraine_status run_case(bench *b, const bench_case *c, moraine_error *error) {
    mr_remote_result result = {.stage = c->stage, .name = c->name, .clients = c->clients};
    moraine_status status = MORAINE_OK;
    char title[48];
    snprintf(title, sizeof title, "%s, %s", c->stage, c->name);
    if (!skip(b, c, &result))
        for (uint32_t i = 0; i < c->rounds && status == MORAINE_OK && !result.reason[0]; i++) {
            if (mr_console_is_interactive())
                mr_progress_show(title, i, c->rounds);
            status = run_round(b, c, i, &result, error);
        }
    if (status == MORAINE_OK && (c->stage != warm_up || result.reason[0]))
        mr_remote_results_add(&b->results, &result);
    mr_buffer_free(&result.gaps);
    return status == MORAINE_OK ? mr_console_flush(error) : status;
}

/* A key in the config file or the environment is that of this machine's server, and does not leave it. */
static moraine_status choose_key(const mr_settings *settings, const char **key, moraine_error *error) {
    mr_remote_http address = {0};
    MR_TRY(mr_remote_http_locate(&address, settings->url, error));
    *key = address.loopback || settings->api_key_is_flag ? settings->api_key : NULL;
    for (const char *at = *key; at && *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s holds a control character: copy it again",
                           settings->api_key_is_flag
                               ? "--api-key"
                               : "the config's api-key, $LLAMA_API_KEY or $MORAINE_API_KEY");
    return MORAINE_OK;
}

static moraine_status run_all(bench *b, const mr_settings *settings, moraine_error *error) {
    const char *key = NULL;
    MR_TRY(choose_key(settings, &key, error));
    MR_TRY(mr_remote_http_open(&b->http, settings->url, key, error));
    MR_TRY(mr_remote_target_probe(&b->target, &b->http, settings->model_name, key, error));
    mr_remote_results_begin(&b->results, &b->target);
    moraine_status status = mr_console_flush(error);
    for (const bench_case *c = cases; c < cases + MR_COUNT(cases) && status == MORAINE_OK; c++)
        if ((c->stage != ladder || settings->ladder) && (c->stage != concurrency || settings->concurrency))
            status = run_case(b, c, error);
    b->results.caveats[MR_CAVEAT_INCOMPLETE] |= status != MORAINE_OK;
    mr_remote_results_end(&b->results);
    if (settings->json)
        MR_TRY(mr_console_print_json(&b->results.report, error));
    if (status == MORAINE_OK && b->failures)
        return mr_fail(error, MORAINE_ERROR_IO, "%u of the cases failed: see the server's log", b->failures);
    return status;
}

moraine_status mr_remote_bench(const mr_settings *settings, moraine_error *error) {
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return mr_fail(error, MORAINE_ERROR_IO, "libcurl cannot start: reinstall it");
    mr_signals_catch();
    bench b = {.results.table = settings->json ? stderr : stdout};
    moraine_status status = run_all(&b, settings, error);
    mr_buffer_free(&b.results.report);
    mr_remote_target_free(&b.target);
    mr_remote_http_close(&b.http);
    curl_global_cleanup();
    return status;
}

moraine_status mr_remote_check(const mr_settings *settings, moraine_error *error) {
    if (!settings->url)
        return settings->ladder || settings->concurrency
                   ? mr_fail(error, MORAINE_ERROR_ARGUMENT, "--ladder and --concurrency need --url")
                   : MORAINE_OK;
    if (settings->tests || settings->warm_up || settings->runs.given || settings->profile ||
        settings->multiprocessors.given)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "--url runs fixed stages: leave out --tests, --warm-up, --runs, --profile and --multiprocessors");
    const char *key = NULL;
    return choose_key(settings, &key, error);
}
