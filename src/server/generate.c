/* A request that generates, on its connection's thread: it reads the query, renders the prompt, submits a
 * task to the engine's thread, and turns the task's output into the response. */
#include "base/hash.h"
#include "base/numbers.h"
#include "base/os.h"
#include "server/internal.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Tokens that come sooner after a write wait for the next. So at any speed a stream wakes its thread at most
 * a hundred times a second, and a fast engine never has to wake it. */
#define WRITE_GAP_SECONDS 0.01

enum { DESCRIPTOR_TRIES = 8 };

struct mr_generation {
    mr_server *server;
    mr_supervision *supervision;
    int socket;
    mr_http_error http_error;
    mr_query query;
    mr_prompt prompt;
    moraine_sampling sampling;
    mr_task task;
    mr_response response;
    mr_buffer outputs;
    bool task_open, submitted, begun;
    double written_at, pause_until;
};

bool mr_require_loaded(mr_http_request *request, mr_server_status *snapshot) {
    mr_monitor_status(&request->server->monitor, snapshot);
    if (!snapshot->loaded)
        mr_http_error_set(&request->error, 503, "loading",
                          "the model is loading (%s, %.0f%%): try again shortly", snapshot->stage,
                          100 * mr_per((double)snapshot->stage_done, (double)snapshot->stage_total));
    return snapshot->loaded;
}

/* ---- Preparing ---- */

/* Clients look for both Anthropic's words and OpenAI's before they shorten a conversation. */
static bool check_context(mr_generation *g, size_t tokens, uint32_t context) {
    bool can_grow = context < moraine_model_describe(g->server->setup.model)->context_length;
    const bool uncounted = tokens > MR_MAX_COUNTED_TOKENS;
    if (tokens > context || uncounted)
        mr_http_error_set(
            &g->http_error, 400, "context_length_exceeded",
            "prompt is too long: %s%zu tokens > %u maximum. This model's maximum context length is %u "
            "tokens: shorten the prompt%s",
            uncounted ? "over " : "", MR_MIN(tokens, (size_t)MR_MAX_COUNTED_TOKENS), context, context,
            can_grow ? ", or raise --max-context" : "");
    return !g->http_error.status;
}

/* Idle connections may hold the file descriptor that a task needs. */
static bool open_task(mr_generation *g) {
    moraine_error error;
    moraine_status status = mr_task_open(&g->task, &error);
    for (int tries = 0; status != MORAINE_OK && tries < DESCRIPTOR_TRIES; tries++) {
        mr_connections_free_descriptor(&g->server->connections, strerror(errno));
        status = mr_task_open(&g->task, &error);
    }
    g->task_open = status == MORAINE_OK;
    return mr_http_error_check(&g->http_error, status, &error);
}

static bool prepare(mr_generation *g, uint32_t context) {
    mr_server *server = g->server;
    mr_query *query = &g->query;
    moraine_error error;
    if (!query->raw &&
        !mr_http_error_check(
            &g->http_error,
            mr_prompt_make(server->setup.model, server->memo, &query->chat, &g->prompt, &error), &error))
        return false;
    const moraine_tokens *tokens = query->raw ? &query->tokens : &g->prompt.tokens;
    if (!check_context(g, tokens->count, context))
        return false;

    mr_task *task = &g->task;
    mr_turn_setup turn = {.vocab = server->vocab,
                          .chat = query->raw ? NULL : &query->chat,
                          .prompt = query->raw ? NULL : &g->prompt,
                          .tokens = tokens,
                          .rules = query->rules,
                          .memo = server->memo,
                          .handler = mr_task_on_event,
                          .user = task};
    turn.rules.max_tokens = (uint32_t)MR_MIN((size_t)query->max_tokens, context - tokens->count + 1);
    if (!mr_http_error_check(&g->http_error, mr_turn_new(&turn, &task->turn, &error), &error))
        return false;

    task->number = atomic_fetch_add(&server->requests, 1) + 1;
    g->sampling = mr_query_sampling(query, query->raw || g->prompt.thinking,
                                    mr_random_at(server->secret, task->number));
    g->response.prompt_tokens = tokens->count;
    g->response.thinks = g->prompt.thinking;
    task->api = g->response.api->name;
    task->request = (moraine_request){.size = sizeof task->request,
                                      .prompt = tokens->ids,
                                      .prompt_count = tokens->count,
                                      .sampling = &g->sampling,
                                      .max_new = (uint32_t)MR_MIN(query->max_tokens, INT32_MAX),
                                      .ignore_stop = query->rules.ignore_stop,
                                      .pictures = g->prompt.pictures,
                                      .picture_count = g->prompt.picture_count};
    mr_query_scope(query, &task->request);
    task->streaming = query->stream;
    task->wants_progress = query->stream && query->progress && g->response.api->progress;
    task->wants_logprobs = query->logprobs;
    task->top_logprobs = (uint32_t)query->top_logprobs;
    task->vocabulary = moraine_model_describe(server->setup.model)->vocabulary;
    task->mask = mr_turn_allowed(task->turn);
    return mr_supervision_generate(g->supervision) && open_task(g);
}

/* ---- Finishing ---- */

static void log_record(mr_generation *g, const mr_request_record *r) {
    char experts[64] = "", drafts[64] = "";
    if (!isnan(r->hit_rate))
        snprintf(experts, sizeof experts, "%.1f%% hits, ", 100 * r->hit_rate);
    if (r->drafts)
        snprintf(drafts, sizeof drafts, ", %zu of %zu drafts accepted", r->drafts_accepted, r->drafts);
    mr_log_add(&g->server->log,
               "#%" PRIu64
               " %s %s: waited %.2f s, reused %zu, prefill %zu at %.0f/s, decode %zu at %.1f/s; %s%" PRIu64
               " expert file reads%s%s%s",
               r->number, r->api, mr_request_finish_name(r->finish), r->wait_seconds, r->reused, r->prefilled,
               mr_per((double)r->prefilled, r->prompt_seconds), r->generated,
               mr_per((double)r->generated, r->generate_seconds), experts, r->file_reads, drafts,
               g->task.result.finish == MORAINE_FINISH_ERROR ? "; " : "",
               g->task.result.finish == MORAINE_FINISH_ERROR ? g->task.result.error.message : "");
}

static void record(mr_generation *g, mr_request_finish finish) {
    const mr_task *task = &g->task;
    const moraine_result *result = &task->result;
    mr_request_record r = {.number = task->number,
                           .api = task->api,
                           .finish = finish,
                           .arrived = task->arrived,
                           .ended = mr_seconds(),
                           .reused = task->progress.reused,
                           .prefilled = task->progress.done - task->progress.reused,
                           .generated = result->generated_tokens,
                           .drafts = result->drafts,
                           .drafts_accepted = result->drafts_accepted,
                           .wait_seconds = result->wait_seconds,
                           .prompt_seconds = result->prompt_seconds,
                           .generate_seconds = result->generate_seconds,
                           .hit_rate = mr_hit_rate(result->expert_hits, result->expert_misses),
                           .file_reads = result->expert_file_reads};
    g->submitted = false;
    mr_monitor_record(&g->server->monitor, &r);
    log_record(g, &r);
}

static mr_reason find_reason(const mr_generation *g, const mr_outcome *outcome) {
    if (outcome->ending == MR_ENDING_CUT && g->task.result.finish == MORAINE_FINISH_CONTEXT)
        return MR_REASON_CONTEXT;
    if (g->response.lost_call || outcome->ending == MR_ENDING_REPETITION ||
        (outcome->ending == MR_ENDING_CUT && g->task.result.finish != MORAINE_FINISH_STOP))
        return MR_REASON_LIMIT;
    if (outcome->calls)
        return MR_REASON_CALLS;
    return outcome->ending == MR_ENDING_STOP_STRING ? MR_REASON_STOP_STRING : MR_REASON_DONE;
}

static void finish_response(mr_generation *g, mr_buffer *out) {
    mr_response *response = &g->response;
    const mr_outcome *outcome = mr_turn_outcome(g->task.turn);
    const moraine_result *result = &g->task.result;
    if (outcome->ending == MR_ENDING_FAILED && outcome->error.status == MORAINE_ERROR_MEMORY)
        mr_http_error_memory(&g->http_error);
    else if (outcome->ending == MR_ENDING_FAILED)
        mr_http_error_set(&g->http_error, 500, NULL, "%s", outcome->error.message);
    if (result->finish == MORAINE_FINISH_ERROR)
        mr_http_error_check(&g->http_error, result->error.status, &result->error);
    if (g->http_error.status) {
        record(g, MR_FINISH_ERROR);
        if (g->query.stream)
            response->api->fail(response, &g->http_error, out);
        return;
    }
    response->reason = find_reason(g, outcome);
    response->result = *result;
    response->reasoning_tokens = outcome->reasoning_tokens;
    if (response->reason == MR_REASON_STOP_STRING)
        response->stop = g->query.rules.stops[outcome->stop];
    if (!g->query.raw && result->known_tokens < result->prompt_tokens)
        response->diverged_at =
            mr_query_source(&g->query, mr_prompt_message_at(&g->prompt, result->known_tokens));
    bool cut = response->reason >= MR_REASON_LIMIT;
    record(g, cut ? MR_FINISH_LENGTH : MR_FINISH_STOP);
    mr_response_close_part(response, cut, out);
    if (g->query.stream)
        response->api->end(response, out);
    else
        response->api->put_whole(response, out);
}

static void abandon(mr_generation *g) {
    mr_supervision_yield(g->supervision);
    mr_task_abandon(&g->task);
    record(g, MR_FINISH_CANCELLED);
    mr_http_error_disconnected(&g->http_error);
}

/* ---- Streaming ---- */

/* Returns whether the answer has ended. */
static bool read_outputs(mr_generation *g, mr_buffer *out) {
    bool finished = mr_task_take(&g->task, &g->outputs);
    for (mr_text rest = mr_buffer_text(&g->outputs);
         rest.length && !g->outputs.failed && !g->response.failed;) {
        mr_task_output output;
        mr_task_output_next(&rest, &output);
        mr_response_add(&g->response, &output, out);
    }
    if (g->outputs.failed || g->response.failed) {
        mr_http_error_memory(&g->http_error);
        mr_supervision_yield(g->supervision);
        mr_task_abandon(&g->task);
        finished = true;
    }
    if (finished)
        finish_response(g, out);
    return finished;
}

bool mr_generation_next(mr_generation *generation, mr_buffer *out) {
    mr_generation *g = generation;
    double silence = g->query.stream ? g->server->setup.keep_alive_seconds : INFINITY;
    size_t before = out->length;
    if (g->query.stream && !g->begun)
        g->response.api->begin(&g->response, out);
    while (out->length == before && !out->failed) {
        mr_supervision_yield(g->supervision);
        if (!mr_task_wait(&g->task, g->socket, g->pause_until, g->written_at + silence)) {
            abandon(g);
            return false;
        }
        if (read_outputs(g, out))
            return false;
        if (out->length == before && mr_seconds() >= g->written_at + silence)
            g->response.api->idle(&g->response, out);
    }
    g->written_at = mr_seconds();
    g->pause_until = mr_part_count(&g->response) ? g->written_at + WRITE_GAP_SECONDS : 0;
    g->begun = true;
    return !out->failed;
}

void mr_generation_free(mr_generation *generation) {
    if (!generation)
        return;
    if (generation->submitted)
        abandon(generation);
    if (generation->task_open)
        mr_task_close(&generation->task);
    mr_turn_free(generation->task.turn);
    mr_buffer_free(&generation->outputs);
    mr_response_free(&generation->response);
    mr_prompt_free(&generation->prompt);
    mr_query_free(&generation->query);
    free(generation);
}

void mr_handle_generate(mr_http_request *request) {
    mr_server_status snapshot;
    if (!mr_require_loaded(request, &snapshot))
        return;
    mr_generation *g = calloc(1, sizeof *g);
    if (!g) {
        mr_http_error_memory(&request->error);
        return;
    }
    g->server = request->server;
    g->supervision = request->supervision;
    g->socket = request->socket;
    g->task.arrived = mr_seconds();
    g->response = (mr_response){.api = request->api, .query = &g->query, .created = time(NULL)};
    mr_query_open(&g->query, &g->server->defaults, request->body, &g->http_error);
    request->api->read(&g->query);
    g->submitted = mr_query_finish(&g->query) && prepare(g, snapshot.plan.max_context) &&
                   mr_engine_thread_submit(g->server->engine_thread, &g->task, &g->http_error);
    if (g->submitted && g->query.stream) {
        request->stream = g;
        return;
    }
    request->generated = g->submitted;
    if (g->submitted)
        mr_generation_next(g, &request->out);
    request->error = g->http_error;
    mr_generation_free(g);
}
