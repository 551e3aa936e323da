/* moraine run: generates from one prompt, or runs an interactive chat. */
#include "base/hash.h"
#include "chat/markers.h"
#include "chat/render.h"
#include "chat/template_version.h"
#include "cli/commands/handler.h"
#include "cli/commands/idle_thread.h"
#include "cli/commands/logits.h"
#include "cli/commands/reply.h"
#include "cli/io/console.h"
#include "cli/io/editor.h"
#include "cli/io/files.h"
#include "cli/io/signals.h"
#include "cli/session/session.h"

#include <time.h>

typedef struct conversation {
    const mr_settings *settings;
    mr_reply_setup setup;
    mr_attachments images;
    moraine_tokens tokens; /* every turn so far, with the exact tokens that were generated */
} conversation;

static uint64_t random_seed(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return mr_random_at((uint64_t)now.tv_sec, (uint64_t)now.tv_nsec) >> 32; /* short enough to type again */
}

static void override(float *value, mr_optional_float option) {
    if (option.given)
        *value = option.value;
}

static bool wants_thinking(const mr_settings *settings) {
    return !settings->think.given || settings->think.value;
}

/* Whether the prompt's last turn has a <think> that is not closed. */
static bool leaves_thinking_open(const moraine_model *model, const moraine_tokens *prompt) {
    const moraine_token start = moraine_token_find(model, MR_THINK_START),
                        end = moraine_token_find(model, MR_THINK_END),
                        turn = moraine_token_find(model, MR_TURN_START),
                        turn_end = moraine_token_find(model, MR_TURN_END);
    for (size_t i = prompt->count; i-- > 0;) {
        const moraine_token token = prompt->ids[i];
        if (token == start || token == end || token == turn || token == turn_end)
            return token == start;
    }
    return false;
}

/* Generates the next response. The prompt's tokens, not --think, decide whether it starts in reasoning. */
static moraine_status reply(conversation *c, moraine_finish *finish, moraine_error *error) {
    const mr_settings *settings = c->settings;
    moraine_sampling *sampling = &c->setup.sampling;
    c->setup.thinking = leaves_thinking_open(c->setup.model, &c->tokens);
    if (settings->think.given && wants_thinking(settings) != c->setup.thinking)
        mr_console_note("moraine: --think: ignored; the prompt's tokens %s",
                        c->setup.thinking ? "leave <think> open" : "do not end inside <think>");
    moraine_sampling_recommend(c->setup.model, c->setup.thinking, sampling);
    override(&sampling->temperature, settings->temperature);
    override(&sampling->top_p, settings->top_p);
    override(&sampling->min_p, settings->min_p);
    override(&sampling->presence_penalty, settings->presence_penalty);
    override(&sampling->frequency_penalty, settings->frequency_penalty);
    override(&sampling->repetition_penalty, settings->repetition_penalty);
    if (settings->top_k.given)
        sampling->top_k = (uint32_t)settings->top_k.value;
    return mr_reply(&c->setup, &c->tokens, finish, error);
}

static mr_reply_setup make_setup(const moraine_model *model, const mr_settings *settings) {
    mr_reply_setup setup = {
        .model = model,
        .sampling = MORAINE_SAMPLING_INIT,
        .max_new = (uint32_t)settings->max_new.value,
        .json = settings->json,
    };
    setup.sampling.seed = settings->seed.given ? settings->seed.value : random_seed();
    return setup;
}

static moraine_status add_message(conversation *c, mr_text text, moraine_error *error) {
    mr_effort effort = wants_thinking(c->settings) ? c->settings->effort : MR_EFFORT_NONE;
    const mr_attachments *images = &c->images;
    const mr_message messages[] = {{.role = MR_ROLE_SYSTEM, .content = mr_text_of(c->settings->system)},
                                   {.role = MR_ROLE_USER,
                                    .content = text,
                                    .pictures = images->count ? images->attachments + images->sent : NULL,
                                    .picture_count = images->count - images->sent}};
    if (c->tokens.count)
        return mr_prompt_follow_up(c->setup.model, &messages[1], effort, &c->tokens, error);
    const mr_chat chat = {.messages = messages, .message_count = 2, .effort = effort};
    return mr_prompt_render(c->setup.model, &chat, &c->tokens, error);
}

/* ---- One prompt ---- */

static moraine_status render_prompt(conversation *c, moraine_error *error) {
    mr_buffer prompt = {0};
    moraine_status status = mr_session_read_prompt(c->settings, &prompt, error);
    if (status == MORAINE_OK)
        status = add_message(c, mr_buffer_text(&prompt), error);
    mr_buffer_free(&prompt);
    return status;
}

static moraine_status prepare_prompt(conversation *c, const moraine_options *options, moraine_error *error) {
    const char *ids = c->settings->tokens_file;
    MR_TRY(
        ids ? mr_logits_read_ids(ids, moraine_model_describe(c->setup.model)->vocabulary, &c->tokens, error)
            : render_prompt(c, error));
    if (ids)
        MR_TRY(mr_input_refuse_piped("--tokens-file", error));
    return mr_session_check_context(c->setup.model, options, "the prompt", c->tokens.count, error);
}

static moraine_status answer_prompt(conversation *c, moraine_error *error) {
    moraine_finish finish;
    MR_TRY(reply(c, &finish, error));
    return finish == MORAINE_FINISH_CANCELLED ? mr_fail(error, MORAINE_CANCELLED, "interrupted") : MORAINE_OK;
}

/* ---- A chat ---- */

/* A failure leaves the conversation as it was. */
static moraine_status take_turn(conversation *c, mr_text message, moraine_error *error) {
    size_t before = c->tokens.count;
    moraine_finish finish;
    moraine_status status = add_message(c, message, error);
    if (status == MORAINE_OK)
        status = reply(c, &finish, error);
    if (status != MORAINE_OK)
        c->tokens.count = before;
    mr_attachments_truncate(&c->images, status == MORAINE_OK ? c->images.count : c->images.sent);
    c->images.sent = c->images.count;
    return status;
}

static void start_over(conversation *c) {
    c->tokens.count = 0;
    mr_attachments_truncate(&c->images, 0);
}

/* Returns whether the line is the command /image. In a terminal, a failure is printed and the chat goes
 * on. */
static bool attach(conversation *c, mr_text line, bool terminal, moraine_status *status,
                   moraine_error *error) {
    static const char command[] = "/image";
    if (!mr_text_is(line, command) && !mr_text_starts(line, mr_text_of("/image ")))
        return false;
    *status =
        mr_attachments_add_typed(&c->images, c->setup.model, mr_text_skip(line, strlen(command)), error);
    if (terminal) {
        mr_console_note("%s", *status == MORAINE_OK ? "It goes with the next message." : error->message);
        *status = MORAINE_OK;
    }
    return true;
}

static void show_commands(const conversation *c) {
    mr_console_note("Ctrl-C stops an answer, /clear starts over, /exit leaves. A final \\ continues a line.");
    if (moraine_model_describe(c->setup.model)->vision_path)
        mr_console_note("/image FILE adds an image to the next message.");
}

/* Such as /help or /?, but not a path. */
static bool looks_like_command(mr_text line) {
    for (size_t i = 1; i < line.length; i++)
        if ((line.data[i] < 'a' || line.data[i] > 'z') && line.data[i] != '?')
            return false;
    return mr_text_starts(line, mr_text_of("/"));
}

static moraine_status take_turns(conversation *c, mr_editor *editor, moraine_error *error) {
    bool terminal = mr_editor_is_terminal(editor);
    if (terminal)
        show_commands(c);
    while (!mr_terminated()) {
        mr_text message = {0};
        mr_interrupt_clear();
        mr_idle_thread idle;
        mr_idle_thread_start(&idle, c->setup.engine);
        moraine_status status = mr_editor_read(editor, &message, error);
        mr_idle_thread_stop(&idle);
        if (status == MORAINE_ERROR_FORMAT && terminal)
            mr_console_note("moraine: %s", error->message);
        if ((status == MORAINE_CANCELLED || status == MORAINE_ERROR_FORMAT) && terminal)
            continue;
        if (status != MORAINE_OK || !message.data || mr_text_is(message, "/exit"))
            return status;
        if (mr_text_is(message, "/clear"))
            start_over(c);
        else if (terminal && looks_like_command(message) && !mr_text_is(message, "/image"))
            show_commands(c);
        else if (message.length && !attach(c, message, terminal, &status, error))
            status = take_turn(c, message, error);
        /* A forward pass can fail transiently, as after a suspend, and reloading is slow: keep the chat
         * open. */
        if (status != MORAINE_OK && status != MORAINE_ERROR_IO && terminal)
            mr_console_note("moraine: %s\nThe message is dropped; /clear starts over.", error->message);
        else if (status != MORAINE_OK)
            return status;
    }
    return mr_fail(error, MORAINE_CANCELLED, "terminated");
}

static moraine_status chat(conversation *c, moraine_error *error) {
    mr_editor *editor = NULL;
    MR_TRY(mr_editor_new(&editor, error));
    moraine_status status = take_turns(c, editor, error);
    mr_editor_free(editor);
    return status;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    if (mr_template_warning(model))
        mr_console_note("moraine: %s", mr_template_warning(model));
    conversation c = {.settings = settings, .setup = make_setup(model, settings)};
    moraine_options options = mr_session_options(settings);
    bool one_prompt = settings->prompt || settings->prompt_file || settings->tokens_file;
    /* A single prompt gains nothing from the prefix cache, unless it is saved to disk for a later run. */
    options.no_cache |= one_prompt && !options.cache_directory;
    mr_session session;
    c.setup.images = &c.images;
    moraine_status status = MORAINE_OK;
    for (size_t i = 0; i < settings->images.count && status == MORAINE_OK; i++)
        status = mr_attachments_add(&c.images, model, settings->images.values[i], error);
    if (status == MORAINE_OK && one_prompt)
        status = prepare_prompt(&c, &options, error);
    if (status == MORAINE_OK)
        status = mr_session_open(&session, model, &options, error);
    if (status == MORAINE_OK) {
        c.setup.engine = session.engine;
        status = one_prompt ? answer_prompt(&c, error) : chat(&c, error);
        mr_session_close(&session);
    }
    moraine_tokens_free(&c.tokens);
    mr_attachments_free(&c.images);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (settings->prompt && settings->prompt_file)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give only one of --prompt and --prompt-file");
    if (settings->tokens_file && (settings->prompt || settings->prompt_file || settings->images.count))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--tokens-file is the whole prompt: give no other");
    return MORAINE_OK;
}

const mr_handler mr_run_handler = {.check = check, .run = run};
