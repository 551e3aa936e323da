/* One generation in the terminal: content to standard output, reasoning and timings to standard error. */
#include "cli/commands/reply.h"

#include "base/numbers.h"
#include "base/os.h"
#include "chat/answer.h"
#include "chat/markers.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/session.h"
#include "json/json.h"

typedef struct reply {
    const mr_reply_setup *setup;
    const moraine_tokens *prompt;
    double started;
    mr_answer answer;
    moraine_tokens generated;
    mr_buffer reasoning, content; /* for JSON */
    bool reasoning_open;          /* streamed, and its last line not ended */
    bool content_open;
    moraine_status status; /* of the callbacks */
    moraine_error error;
} reply;

static void end_reasoning(reply *r, const char *ending) {
    if (r->reasoning_open)
        fputs(ending, stderr);
    r->reasoning_open = false;
}

static void collect_event(void *user, const mr_chat_event *event) {
    reply *r = user;
    mr_buffer_append(event->kind == MR_EVENT_REASONING ? &r->reasoning : &r->content, event->text);
}

static void stream_event(void *user, const mr_chat_event *event) {
    reply *r = user;
    if (event->kind == MR_EVENT_REASONING) {
        /* Each piece is dimmed by itself, so that the terminal is left plain however the program ends. */
        bool dim = mr_console_is_interactive();
        fputs(dim ? "\033[2m" : "", stderr);
        mr_console_write(stderr, event->text);
        fputs(dim ? "\033[0m" : "", stderr);
        r->reasoning_open = true;
    } else {
        end_reasoning(r, "\n\n");
        mr_console_write(stdout, event->text);
        r->content_open = true;
    }
}

static void start_answer(reply *r, bool thinking) {
    const size_t context = moraine_engine_plan(r->setup->engine)->max_context;
    const size_t room = context - MR_MIN(context, r->prompt->count);
    const size_t max_tokens = r->setup->max_new ? MR_MIN(room, (size_t)r->setup->max_new) : room;
    mr_answer_start(&r->answer, r->setup->model, r->prompt, max_tokens, thinking,
                    r->setup->json ? collect_event : stream_event, r);
}

static moraine_token revise(void *user, moraine_token token) {
    return mr_answer_revise(&((reply *)user)->answer, token);
}

static bool on_token(void *user, moraine_token token) {
    reply *r = user;
    /* A prompt of raw tokens may leave it to the model to open its thinking. */
    const bool opens = r->generated.count == 0 &&
                       token == moraine_token_find(r->setup->model, MR_THINK_START) && !r->setup->thinking;
    r->status = moraine_tokens_append(&r->generated, &token, 1, &r->error);
    if (opens)
        start_answer(r, true);
    else
        mr_answer_push(&r->answer, token);
    if (r->status == MORAINE_OK)
        r->status = mr_console_flush(&r->error);
    return r->status == MORAINE_OK && !mr_interrupted();
}

static bool on_progress(void *user, size_t done, size_t total) {
    return mr_session_show_prefill("prefill", ((reply *)user)->started, done, total);
}

static double rate(size_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

/* The names of the timings are those of llama.cpp's server, which scripts already read. */
static moraine_status print_json(const reply *r, const moraine_result *result, moraine_error *error) {
    static const char *const finishes[] = {[MORAINE_FINISH_STOP] = "stop",
                                           [MORAINE_FINISH_LENGTH] = "length",
                                           [MORAINE_FINISH_CONTEXT] = "context",
                                           [MORAINE_FINISH_CANCELLED] = "cancelled"};
    if (r->content.failed || r->reasoning.failed)
        return mr_fail_memory(error, "the answer");
    size_t prefilled = result->prompt_tokens - result->reused_tokens;
    mr_buffer report = {0};
    MR_PUT(&report, "{'content': ?, 'reasoning_content': ?, 'finish_reason': ?", mr_buffer_text(&r->content),
           mr_buffer_text(&r->reasoning), finishes[result->finish]);
    MR_PUT(&report, ", 'seed': ?, 'timings': {'cache_n': ?, 'prompt_n': ?", r->setup->sampling.seed,
           result->reused_tokens, prefilled);
    MR_PUT(&report, ", 'prompt_ms': ?, 'prompt_per_second': ?, 'predicted_n': ?",
           result->prompt_seconds * 1e3, rate(prefilled, result->prompt_seconds), result->generated_tokens);
    MR_PUT(&report, ", 'predicted_ms': ?, 'predicted_per_second': ?, 'draft_n': ?",
           result->generate_seconds * 1e3, rate(result->generated_tokens, result->generate_seconds),
           result->drafts);
    MR_PUT(&report, ", 'draft_n_accepted': ?}}", result->drafts_accepted);
    return mr_console_print_json(&report, error);
}

static void print_summary(const moraine_result *result) {
    static const char *const endings[] = {[MORAINE_FINISH_STOP] = "",
                                          [MORAINE_FINISH_LENGTH] = "; stopped at --max-new",
                                          [MORAINE_FINISH_CONTEXT] =
                                              "; the context is full: raise --max-context",
                                          [MORAINE_FINISH_CANCELLED] = "; stopped"};
    size_t prefilled = result->prompt_tokens - result->reused_tokens;
    char reused[48] = "", drafts[80] = "";
    if (result->reused_tokens)
        snprintf(reused, sizeof reused, " (%zu cached)", result->reused_tokens);
    if (result->drafts)
        snprintf(drafts, sizeof drafts, ", %zu of %zu drafts accepted", result->drafts_accepted,
                 result->drafts);
    if (result->finish == MORAINE_FINISH_CANCELLED && result->generated_tokens == 0)
        mr_console_note("[stopped during prefill]");
    else
        mr_console_note("[prefill %zu tokens at %.0f/s%s, decode %zu at %.1f/s%s%s]", prefilled,
                        rate(prefilled, result->prompt_seconds), reused, result->generated_tokens,
                        rate(result->generated_tokens, result->generate_seconds), drafts,
                        endings[result->finish]);
}

static moraine_status generate(reply *r, const moraine_result **result, moraine_error *error) {
    const mr_reply_setup *setup = r->setup;
    moraine_request request = MORAINE_REQUEST_INIT;
    request.prompt = r->prompt->ids;
    request.prompt_count = r->prompt->count;
    request.pictures = setup->images->pictures;
    request.picture_count = setup->images->count;
    request.sampling = &setup->sampling;
    request.max_new = setup->max_new;
    request.user = r;
    request.revise = revise;
    request.on_token = on_token;
    request.progress = on_progress;
    start_answer(r, setup->thinking);
    moraine_status status = moraine_generate(setup->engine, &request, result, error);
    mr_answer_finish(&r->answer);
    mr_progress_end();
    end_reasoning(r, "\n");
    if (r->content_open)
        putchar('\n');
    if (r->status != MORAINE_OK) {
        *error = r->error;
        return r->status;
    }
    moraine_status flushed = mr_console_flush(status == MORAINE_OK ? error : NULL);
    return status == MORAINE_OK ? flushed : status;
}

moraine_status mr_reply(const mr_reply_setup *setup, moraine_tokens *conversation, moraine_finish *finish,
                        moraine_error *error) {
    reply r = {.setup = setup, .prompt = conversation, .started = mr_seconds()};
    const moraine_result *result = NULL;
    moraine_status status = generate(&r, &result, error);
    if (status == MORAINE_OK)
        status = moraine_tokens_append(conversation, r.generated.ids, r.generated.count, error);
    if (status == MORAINE_OK) {
        *finish = result->finish;
        if (setup->json)
            status = print_json(&r, result, error);
        else
            print_summary(result);
    }
    moraine_tokens_free(&r.generated);
    mr_buffer_free(&r.reasoning);
    mr_buffer_free(&r.content);
    return status;
}
