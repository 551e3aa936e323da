/* One request for an answer, from its body to its last byte, on its connection's thread. */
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
    mr_http_error fault;
    mr_query query;
    mr_prompt prompt;
    moraine_sampling sampling;
    mr_task task;
    mr_response response;
    mr_buffer notes;
    bool task_open, under_way, begun;
    double written_at, pause_until;
};

bool mr_require_loaded(mr_http_request *visit, mr_server_status *view) {
    mr_monitor_status(&visit->server->monitor, view);
    if (!view->loaded)
        mr_http_error_set(&visit->error, 503, "loading",
                          "the model is loading (%s, %.0f%%): try again shortly", view->stage,
                          100 * mr_per((double)view->stage_done, (double)view->stage_total));
    return view->loaded;
}

/* ---- The start ---- */

/* Clients look for both Anthropic's words and OpenAI's before they shorten a conversation. */
static bool check_context(mr_generation *x, size_t tokens, uint32_t context) {
    bool can_grow = context < moraine_model_describe(x->server->setup.model)->context_length;
    const bool uncounted = tokens > MR_MAX_COUNTED_TOKENS;
    if (tokens > context || uncounted)
        mr_http_error_set(
            &x->fault, 400, "context_length_exceeded",
            "prompt is too long: %s%zu tokens > %u maximum. This model's maximum context length is %u "
            "tokens: shorten the prompt%s",
            uncounted ? "over " : "", MR_MIN(tokens, (size_t)MR_MAX_COUNTED_TOKENS), context, context,
            can_grow ? ", or raise --max-context" : "");
    return !x->fault.status;
}

/* Idle connections may hold the file descriptor that a task needs. */
static bool open_task(mr_generation *x) {
    moraine_error error;
    moraine_status status = mr_task_open(&x->task, &error);
    for (int tries = 0; status != MORAINE_OK && tries < DESCRIPTOR_TRIES; tries++) {
        mr_connections_free_descriptor(&x->server->connections, strerror(errno));
        status = mr_task_open(&x->task, &error);
    }
    x->task_open = status == MORAINE_OK;
    return mr_http_error_check(&x->fault, status, &error);
}

static bool prepare(mr_generation *x, uint32_t context) {
    mr_server *server = x->server;
    mr_query *query = &x->query;
    moraine_error error;
    if (!query->raw &&
        !mr_http_error_check(
            &x->fault, mr_prompt_make(server->setup.model, server->memo, &query->chat, &x->prompt, &error),
            &error))
        return false;
    const moraine_tokens *tokens = query->raw ? &query->tokens : &x->prompt.tokens;
    if (!check_context(x, tokens->count, context))
        return false;

    mr_task *task = &x->task;
    mr_turn_setup turn = {.vocab = server->vocab,
                          .chat = query->raw ? NULL : &query->chat,
                          .prompt = query->raw ? NULL : &x->prompt,
                          .rules = query->rules,
                          .memo = server->memo,
                          .handler = mr_task_on_event,
                          .user = task};
    turn.rules.max_tokens = (uint32_t)MR_MIN((size_t)query->max_tokens, context - tokens->count + 1);
    if (!mr_http_error_check(&x->fault, mr_turn_new(&turn, &task->turn, &error), &error))
        return false;

    task->number = atomic_fetch_add(&server->requests, 1) + 1;
    x->sampling = mr_query_sampling(query, query->raw || x->prompt.thinking,
                                    mr_random_at(server->secret, task->number));
    x->response.prompt_tokens = tokens->count;
    task->api = x->response.dialect->name;
    task->request = (moraine_request){.size = sizeof task->request,
                                      .prompt = tokens->ids,
                                      .prompt_count = tokens->count,
                                      .sampling = &x->sampling,
                                      .max_new = (uint32_t)MR_MIN(query->max_tokens, INT32_MAX),
                                      .ignore_stop = query->rules.ignore_stop,
                                      .pictures = x->prompt.pictures,
                                      .picture_count = x->prompt.picture_count};
    mr_query_scope(query, &task->request);
    task->streaming = query->stream;
    task->wants_progress = query->stream && query->progress && x->response.dialect->progress;
    task->wants_logprobs = query->logprobs;
    task->top_logprobs = (uint32_t)query->rivals;
    task->vocabulary = moraine_model_describe(server->setup.model)->vocabulary;
    task->mask = mr_turn_allowed(task->turn);
    return mr_supervision_generate(x->supervision) && open_task(x);
}

/* ---- The end ---- */

static void log_record(mr_generation *x, const mr_request_record *r) {
    char experts[64] = "", drafts[64] = "";
    if (!isnan(r->hit_rate))
        snprintf(experts, sizeof experts, "%.1f%% hits, ", 100 * r->hit_rate);
    if (r->drafts)
        snprintf(drafts, sizeof drafts, ", %zu of %zu drafts accepted", r->drafts_accepted, r->drafts);
    mr_log_add(&x->server->log,
               "#%" PRIu64
               " %s %s: waited %.2f s, reused %zu, read %zu at %.0f/s, wrote %zu at %.1f/s; %s%" PRIu64
               " expert file reads%s%s%s",
               r->number, r->api, mr_request_finish_name(r->verdict), r->wait_seconds, r->reused, r->read,
               mr_per((double)r->read, r->prompt_seconds), r->generated,
               mr_per((double)r->generated, r->generate_seconds), experts, r->file_reads, drafts,
               x->task.result.finish == MORAINE_FINISH_ERROR ? "; " : "",
               x->task.result.finish == MORAINE_FINISH_ERROR ? x->task.result.error.message : "");
}

static void record(mr_generation *x, mr_request_finish verdict) {
    const mr_task *task = &x->task;
    const moraine_result *result = &task->result;
    mr_request_record r = {.number = task->number,
                           .api = task->api,
                           .verdict = verdict,
                           .arrived = task->arrived,
                           .ended = mr_seconds(),
                           .reused = task->progress.reused,
                           .read = task->progress.done - task->progress.reused,
                           .generated = result->generated_tokens,
                           .drafts = result->drafts,
                           .drafts_accepted = result->drafts_accepted,
                           .wait_seconds = result->wait_seconds,
                           .prompt_seconds = result->prompt_seconds,
                           .generate_seconds = result->generate_seconds,
                           .hit_rate = mr_hit_rate(result->expert_hits, result->expert_misses),
                           .file_reads = result->expert_file_reads};
    x->under_way = false;
    mr_monitor_record(&x->server->monitor, &r);
    log_record(x, &r);
}

static mr_reason find_reason(const mr_generation *x, const mr_outcome *outcome) {
    if (outcome->ending == MR_ENDING_CUT && x->task.result.finish == MORAINE_FINISH_CONTEXT)
        return MR_REASON_CONTEXT;
    if (x->response.lost_call || outcome->ending == MR_ENDING_REPETITION ||
        (outcome->ending == MR_ENDING_CUT && x->task.result.finish != MORAINE_FINISH_STOP))
        return MR_REASON_LIMIT;
    if (outcome->calls)
        return MR_REASON_CALLS;
    return outcome->ending == MR_ENDING_STOP_STRING ? MR_REASON_STOP_STRING : MR_REASON_DONE;
}

static void conclude(mr_generation *x, mr_buffer *out) {
    mr_response *response = &x->response;
    const mr_outcome *outcome = mr_turn_outcome(x->task.turn);
    const moraine_result *result = &x->task.result;
    if (outcome->ending == MR_ENDING_FAILED && outcome->error.status == MORAINE_ERROR_MEMORY)
        mr_http_error_memory(&x->fault);
    else if (outcome->ending == MR_ENDING_FAILED)
        mr_http_error_set(&x->fault, 500, NULL, "%s", outcome->error.message);
    if (result->finish == MORAINE_FINISH_ERROR)
        mr_http_error_check(&x->fault, result->error.status, &result->error);
    if (x->fault.status) {
        record(x, MR_FINISH_ERROR);
        if (x->query.stream)
            response->dialect->fail(response, &x->fault, out);
        return;
    }
    response->reason = find_reason(x, outcome);
    response->result = *result;
    response->reasoning_tokens = outcome->reasoning_tokens;
    if (response->reason == MR_REASON_STOP_STRING)
        response->stop = x->query.rules.stops[outcome->stop];
    if (!x->query.raw && result->known_tokens < result->prompt_tokens)
        response->diverged_at =
            mr_query_source(&x->query, mr_prompt_message_at(&x->prompt, result->known_tokens));
    bool cut = response->reason >= MR_REASON_LIMIT;
    record(x, cut ? MR_FINISH_LENGTH : MR_FINISH_STOP);
    mr_response_close_part(response, cut, out);
    if (x->query.stream)
        response->dialect->end(response, out);
    else
        response->dialect->put_whole(response, out);
}

static void abandon(mr_generation *x) {
    mr_supervision_yield(x->supervision);
    mr_task_abandon(&x->task);
    record(x, MR_FINISH_CANCELLED);
    mr_http_error_disconnected(&x->fault);
}

/* ---- In between ---- */

/* Returns whether the answer has ended. */
static bool absorb(mr_generation *x, mr_buffer *out) {
    bool finished = mr_task_take(&x->task, &x->notes);
    for (mr_text rest = mr_buffer_text(&x->notes); rest.length && !x->notes.failed && !x->response.failed;) {
        mr_task_output note;
        mr_task_output_next(&rest, &note);
        mr_response_add(&x->response, &note, out);
    }
    if (x->notes.failed || x->response.failed) {
        mr_http_error_memory(&x->fault);
        mr_supervision_yield(x->supervision);
        mr_task_abandon(&x->task);
        finished = true;
    }
    if (finished)
        conclude(x, out);
    return finished;
}

bool mr_generation_next(mr_generation *exchange, mr_buffer *out) {
    mr_generation *x = exchange;
    double silence = x->query.stream ? x->server->setup.keep_alive_seconds : INFINITY;
    size_t before = out->length;
    if (x->query.stream && !x->begun)
        x->response.dialect->begin(&x->response, out);
    while (out->length == before && !out->failed) {
        mr_supervision_yield(x->supervision);
        if (!mr_task_wait(&x->task, x->socket, x->pause_until, x->written_at + silence)) {
            abandon(x);
            return false;
        }
        if (absorb(x, out))
            return false;
        if (out->length == before && mr_seconds() >= x->written_at + silence)
            x->response.dialect->idle(&x->response, out);
    }
    x->written_at = mr_seconds();
    x->pause_until = mr_part_count(&x->response) ? x->written_at + WRITE_GAP_SECONDS : 0;
    x->begun = true;
    return !out->failed;
}

void mr_generation_free(mr_generation *exchange) {
    if (!exchange)
        return;
    if (exchange->under_way)
        abandon(exchange);
    if (exchange->task_open)
        mr_task_close(&exchange->task);
    mr_turn_free(exchange->task.turn);
    mr_buffer_free(&exchange->notes);
    mr_response_free(&exchange->response);
    mr_prompt_free(&exchange->prompt);
    mr_query_free(&exchange->query);
    free(exchange);
}

void mr_handle_generate(mr_http_request *visit) {
    mr_server_status view;
    if (!mr_require_loaded(visit, &view))
        return;
    mr_generation *x = calloc(1, sizeof *x);
    if (!x) {
        mr_http_error_memory(&visit->error);
        return;
    }
    x->server = visit->server;
    x->supervision = visit->supervision;
    x->socket = visit->socket;
    x->task.arrived = mr_seconds();
    x->response = (mr_response){.dialect = visit->api, .query = &x->query, .created = time(NULL)};
    mr_query_open(&x->query, &x->server->setup, visit->body, &x->fault);
    visit->api->read(&x->query);
    x->under_way = mr_query_finish(&x->query) && prepare(x, view.plan.max_context) &&
                   mr_engine_thread_submit(x->server->engine_thread, &x->task, &x->fault);
    if (x->under_way && x->query.stream) {
        visit->stream = x;
        return;
    }
    visit->answered = x->under_way;
    if (x->under_way)
        mr_generation_next(x, &visit->out);
    visit->error = x->fault;
    mr_generation_free(x);
}
