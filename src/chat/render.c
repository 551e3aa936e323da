/* Rendering the chat template. The wording of the instructions is Qwen's (the chat template of Qwen3.8-27B,
 * Apache-2.0): the model was trained on exactly these bytes. */
#include "chat/render.h"

#include "base/numbers.h"
#include "chat/history.h"
#include "chat/markers.h"
#include "chat/template_version.h"
#include "grammar/call_tags.h"
#include "grammar/vocab_trie.h"
#include "json/json.h"

#include <json-c/json.h>
#include <stdlib.h>

static const char *const effort_instructions[MR_EFFORT_NONE + 1] = {
    [MR_EFFORT_XHIGH] = "Reasoning effort is set to xhigh. Please think carefully through the task, validate "
                        "key assumptions, consider plausible alternatives, and prioritize correctness, "
                        "consistency, and clarity in the final answer.",
    [MR_EFFORT_LOW] = "Reasoning effort is set to low. Keep your thinking brief and focused, moving directly "
                      "to the conclusion without unnecessary elaboration.",
};

static const char tool_instructions[] =
    "If you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
    "<tool_call>\n<function=example_function_name>\n"
    "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
    "<parameter=example_parameter_2>\n"
    "This is the value for the second parameter\nthat can span\nmultiple lines\n</parameter>\n"
    "</function>\n</tool_call>\n\n"
    "<IMPORTANT>\nReminder:\n"
    "- Function calls MUST follow the specified format: an inner <function=...></function> block must be "
    "nested within <tool_call></tool_call> XML tags\n"
    "- Required parameters MUST be specified\n"
    "- You may provide optional reasoning for your function call in natural language BEFORE the function "
    "call, but NOT after\n"
    "- If there is no function call available, answer the question like normal with your current knowledge "
    "and do not tell the user about function calls\n"
    "</IMPORTANT>";

/* ---- Writing tokens ---- */

struct mr_prompt_mark {
    size_t token, message;
};

/* Text gathers until the next special token and is tokenized in one piece, so it merges across the seams
 * between markup and messages just as it does in the rendered string. The first failure sticks. */
typedef struct writer {
    const moraine_model *model;
    mr_template_version version;
    mr_token_memo *memo;
    mr_prompt prompt;
    size_t max_tokens; /* as the chat's */
    size_t flushed;    /* bytes of the text */
    size_t message;    /* that the next marker belongs to */
    uint64_t scope, prefix_hash;
    size_t hashed; /* tokens */
    moraine_status status;
    moraine_error *error;
} writer;

static void put_text(writer *w, mr_text text) {
    mr_buffer_append(&w->prompt.text, text);
}

static void flush(writer *w) {
    mr_text text = mr_text_skip(mr_buffer_text(&w->prompt.text), w->flushed);
    if (w->status == MORAINE_OK && w->prompt.text.failed)
        w->status = mr_fail_memory(w->error, "the prompt");
    if (w->status == MORAINE_OK && text.length)
        w->status =
            moraine_tokenize_within(w->model, text.data, text.length, false,
                                    w->max_tokens ? w->max_tokens : SIZE_MAX, &w->prompt.tokens, w->error);
    w->flushed += text.length;
}

/* Adds to the text what the tokens from `first` on spell. */
static void spell(writer *w, size_t first) {
    for (size_t i = first; i < w->prompt.tokens.count; i++)
        put_text(w, mr_token_text(w->model, w->prompt.tokens.ids[i]));
    w->flushed = w->prompt.text.length;
}

static void put_marker(writer *w, const char *spelling) {
    flush(w);
    if (w->status != MORAINE_OK)
        return;
    mr_prompt *p = &w->prompt;
    size_t position = p->tokens.count;
    if (p->marks && (!p->mark_count || p->marks[p->mark_count - 1].message != w->message))
        p->marks[p->mark_count++] = (struct mr_prompt_mark){position, w->message};
    moraine_token token = moraine_token_find(w->model, spelling);
    if (token < 0)
        w->status = mr_fail(w->error, MORAINE_ERROR_UNSUPPORTED,
                            "the model has no token %s, which its chat format needs", spelling);
    else
        w->status = moraine_tokens_append(&p->tokens, &token, 1, w->error);
    spell(w, position);
}

static const char *marker_at(const char *markup) {
    static const char *const markers[] = {MR_TURN_START, MR_TURN_END, MR_THINK_START,  MR_THINK_END,
                                          MR_CALL_START, MR_CALL_END, MR_RESULT_START, MR_RESULT_END};
    for (size_t i = 0; i < MR_COUNT(markers); i++)
        if (!strncmp(markup, markers[i], strlen(markers[i])))
            return markers[i];
    return NULL;
}

/* For the template's own words: the markers in them become tokens. */
static void put_markup(writer *w, const char *markup) {
    while (*markup) {
        const char *marker = *markup == '<' ? marker_at(markup) : NULL;
        if (marker)
            put_marker(w, marker);
        else
            put_text(w, (mr_text){markup, 1});
        markup += marker ? strlen(marker) : 1;
    }
}

static void put_picture(writer *w, const moraine_picture *picture) {
    flush(w);
    if (w->status == MORAINE_OK)
        w->status = moraine_picture_tokenize(picture, &w->prompt.tokens, w->error);
    put_text(w, mr_text_of(MR_PICTURE));
    w->flushed = w->prompt.text.length;
    if (w->prompt.pictures)
        w->prompt.pictures[w->prompt.picture_count++] = picture;
}

static mr_text trim_start(mr_text text) {
    mr_text trimmed = mr_trim(text);
    return trimmed.length ? mr_text_skip(text, (size_t)(trimmed.data - text.data)) : trimmed;
}

static mr_text trim_end(mr_text text) {
    mr_text trimmed = mr_trim(text);
    return trimmed.length ? (mr_text){text.data, (size_t)(trimmed.data - text.data) + trimmed.length}
                          : trimmed;
}

/* The template trims the whole, so spaces next to an image stay. */
static void put_content(writer *w, const mr_message *message) {
    const mr_text content = message->content.data ? message->content : mr_text_of("");
    size_t done = 0;
    for (size_t i = 0; i < message->picture_count; done = message->pictures[i++].at) {
        const mr_text before = {content.data + done, message->pictures[i].at - done};
        put_text(w, i ? before : trim_start(before));
        put_picture(w, message->pictures[i].picture);
    }
    put_text(w, message->picture_count ? trim_end(mr_text_skip(content, done)) : mr_message_content(message));
}

/* ---- The turns ---- */

/* False if there are none. */
static bool put_tools(writer *w, const mr_chat *chat, const char *before) {
    mr_buffer lines = {0};
    for (size_t i = 0; i < mr_json_count(chat->tools) - chat->deferred_tools; i++) {
        mr_json_write(&lines, json_object_array_get_idx(chat->tools, i));
        mr_buffer_add(&lines, "\n");
    }
    if (w->memo && !lines.failed)
        w->prompt.origin = mr_token_memo_tools(w->memo, w->scope, chat, &lines);
    bool any = lines.length;
    if (any) {
        put_markup(w, before);
        put_markup(w, "# Tools\n\nYou have access to the following functions:\n\n<tools>\n");
        put_text(w, mr_buffer_text(&lines));
        put_markup(w, "</tools>\n\n");
        put_markup(w, tool_instructions);
    }
    w->prompt.kept_tools = any && !mr_json_count(chat->tools);
    w->prompt.text.failed |= lines.failed;
    mr_buffer_free(&lines);
    return any;
}

/* The effort, the tools and the leading system messages, whose number it returns. If those are empty,
 * only the older templates make a turn, and only of a message. */
static size_t put_system_turn(writer *w, const mr_chat *chat, const mr_history *history) {
    static const char opening[] = MR_TURN_START "system\n";
    const char *before = opening; /* the next part */
    if (w->version == MR_TEMPLATE_QWEN38 && effort_instructions[chat->effort]) {
        put_markup(w, before);
        put_markup(w, effort_instructions[chat->effort]);
        before = "\n\n";
    }
    if (put_tools(w, chat, before))
        before = "\n\n";
    size_t count = 0;
    for (; count < history->count && history->messages[count]->role == MR_ROLE_SYSTEM; count++) {
        mr_text content = mr_message_content(history->messages[count]);
        if (content.length) {
            put_markup(w, before);
            put_text(w, content);
            before = "\n";
        }
    }
    const bool bare = before == opening && count && w->version != MR_TEMPLATE_QWEN38;
    if (bare)
        put_markup(w, opening);
    if (bare || before != opening)
        put_markup(w, MR_TURN_END "\n");
    return count;
}

static void put_user_turn(writer *w, const mr_message *message) {
    put_markup(w, MR_TURN_START "user\n");
    put_content(w, message);
    put_markup(w, MR_TURN_END "\n");
}

static void put_call(writer *w, const mr_tool_call *call) {
    json_object *arguments = NULL;
    if (w->status == MORAINE_OK)
        w->status = mr_call_arguments(call, &arguments, w->error);
    put_markup(w, MR_CALL_START "\n" MR_FUNCTION_START);
    put_text(w, call->name);
    put_markup(w, ">\n");
    if (arguments) {
        json_object_object_foreach(arguments, name, value) {
            put_markup(w, MR_PARAMETER_START);
            put_text(w, mr_text_of(name));
            put_markup(w, ">\n");
            if (json_object_is_type(value, json_type_string))
                put_text(w, mr_json_text(value));
            else if (w->version == MR_TEMPLATE_QWEN35 && !value)
                put_markup(w, "None");
            else if (w->version == MR_TEMPLATE_QWEN35 && json_object_is_type(value, json_type_boolean))
                put_markup(w, json_object_get_boolean(value) ? "True" : "False");
            else
                mr_json_write(&w->prompt.text, value);
            put_markup(w, "\n" MR_PARAMETER_END "\n");
        }
    }
    put_markup(w, MR_FUNCTION_END "\n" MR_CALL_END);
    json_object_put(arguments);
}

/* Right after the marker that starts a turn: the rest of it as it was sampled, if that is known. */
static bool put_memoized(writer *w, const mr_message *message) {
    moraine_tokens *tokens = &w->prompt.tokens;
    if (!w->memo || w->status != MORAINE_OK)
        return false;
    w->prefix_hash = mr_token_memo_hash(w->prefix_hash, tokens->ids + w->hashed, tokens->count - w->hashed);
    w->hashed = tokens->count;
    if (!mr_token_memo_find_reply(w->memo, w->prefix_hash, message, tokens))
        return false;
    spell(w, w->hashed);
    put_markup(w, "\n");
    return true;
}

static mr_text after_last(mr_text text, const char *marker) {
    for (const char *found; (found = mr_text_find(text, marker));)
        text = mr_text_skip(text, (size_t)(found - text.data) + strlen(marker));
    return text;
}

/* The older templates take reasoning that a client has left in the content out of it. */
static void separate_reasoning(mr_text *content, mr_text *reasoning) {
    const char *end = reasoning->length ? NULL : mr_text_find(*content, MR_THINK_END);
    if (!end)
        return;
    *reasoning = after_last((mr_text){content->data, (size_t)(end - content->data)}, MR_THINK_START);
    *content = after_last(*content, MR_THINK_END);
    while (mr_text_starts(*content, mr_text_of("\n")))
        *content = mr_text_skip(*content, 1);
}

static void put_assistant_turn(writer *w, const mr_message *message, bool with_reasoning) {
    put_markup(w, MR_TURN_START);
    if (with_reasoning && put_memoized(w, message))
        return;
    mr_text content = mr_trim(message->content), reasoning = message->reasoning;
    if (w->version != MR_TEMPLATE_QWEN38)
        separate_reasoning(&content, &reasoning);
    put_markup(w, "assistant\n");
    if (with_reasoning) {
        put_markup(w, MR_THINK_START "\n");
        put_text(w, mr_trim(reasoning));
        put_markup(w, MR_THINK_CLOSING);
    }
    put_text(w, content);
    for (size_t i = 0; i < message->call_count; i++) {
        put_markup(w, i > 0 ? "\n" : content.length ? "\n\n" : "");
        put_call(w, &message->calls[i]);
    }
    put_markup(w, MR_TURN_END "\n");
}

/* Results in a row share one turn of the user. */
static void put_tool_result(writer *w, const mr_history *history, size_t index) {
    if (index > 0 && history->messages[index - 1]->role != MR_ROLE_TOOL)
        put_markup(w, MR_TURN_START "user");
    put_markup(w, "\n" MR_RESULT_START "\n");
    put_content(w, history->messages[index]);
    put_markup(w, "\n" MR_RESULT_END);
    if (index + 1 == history->count || history->messages[index + 1]->role != MR_ROLE_TOOL)
        put_markup(w, MR_TURN_END "\n");
}

/* The generation prompt. A continued message keeps its trailing spaces, since the answer goes on from
 * them. */
static void open_answer(writer *w, mr_effort effort, const mr_message *continued) {
    mr_text content = continued ? trim_start(continued->content) : (mr_text){0};
    w->prompt.thinking = effort != MR_EFFORT_NONE && !content.length;
    w->prompt.continues = w->prompt.thinking ? continued != NULL : content.length > 0;
    put_markup(w, MR_TURN_START "assistant\n" MR_THINK_START "\n");
    if (continued)
        put_text(w, w->prompt.thinking ? trim_start(continued->reasoning) : mr_trim(continued->reasoning));
    if (!w->prompt.thinking)
        put_markup(w, MR_THINK_CLOSING);
    put_text(w, content);
    flush(w);
}

/* The last turn of the user that is not a tool's result in its tags, else the end. */
static size_t last_question(const mr_history *history, size_t systems) {
    mr_text start = mr_text_of(MR_RESULT_START), end = mr_text_of(MR_RESULT_END);
    for (size_t i = history->count; i-- > systems;) {
        if (history->messages[i]->role != MR_ROLE_USER && history->messages[i]->role != MR_ROLE_SYSTEM)
            continue;
        mr_text content = mr_message_content(history->messages[i]);
        if (content.length < end.length || !mr_text_starts(content, start) ||
            !mr_text_equal(mr_text_skip(content, content.length - end.length), end))
            return i;
    }
    return history->count;
}

static void put_conversation(writer *w, const mr_chat *chat, const mr_history *history) {
    size_t systems = put_system_turn(w, chat, history), question = last_question(history, systems);
    const bool keeps = w->version == MR_TEMPLATE_QWEN38
                           ? !chat->forget_reasoning
                           : w->version == MR_TEMPLATE_QWEN36 && chat->keep_reasoning;
    for (size_t i = systems; i < history->count && w->status == MORAINE_OK; i++) {
        const mr_message *message = history->messages[i];
        w->message = (size_t)(message - chat->messages);
        if (message->role == MR_ROLE_ASSISTANT)
            put_assistant_turn(w, message, keeps || i > question);
        else if (message->role == MR_ROLE_TOOL)
            put_tool_result(w, history, i);
        else
            put_user_turn(w, message);
    }
    w->message = chat->message_count - (history->continued != NULL);
    open_answer(w, chat->effort, history->continued);
}

moraine_status mr_prompt_make(const moraine_model *model, mr_token_memo *memo, const mr_chat *chat,
                              mr_prompt *prompt, moraine_error *error) {
    *prompt = (mr_prompt){0};
    if (chat->message_count == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a conversation needs at least one message");
    MR_TRY(mr_template_check(model, error));
    writer w = {.model = model,
                .version = mr_template_version_of(model),
                .max_tokens = chat->max_tokens,
                .error = error};
    if (memo && mr_token_memo_scope(chat, &w.scope))
        w.memo = memo;
    w.prefix_hash = w.scope;
    mr_history history = {0};
    size_t pictures = 0;
    for (size_t i = 0; i < chat->message_count; i++)
        pictures += chat->messages[i].picture_count;
    w.prompt.pictures = calloc(pictures + 1, sizeof(moraine_picture *));
    w.prompt.marks = calloc(chat->message_count + 2, sizeof *w.prompt.marks);
    w.status = w.prompt.marks && w.prompt.pictures ? mr_history_arrange(chat, &history, error)
                                                   : mr_fail_memory(error, "the prompt");
    if (w.status == MORAINE_OK)
        put_conversation(&w, chat, &history);
    mr_history_free(&history);
    if (w.status == MORAINE_OK)
        *prompt = w.prompt;
    else
        mr_prompt_free(&w.prompt);
    return w.status;
}

void mr_prompt_free(mr_prompt *prompt) {
    moraine_tokens_free(&prompt->tokens);
    mr_buffer_free(&prompt->text);
    free(prompt->pictures);
    free(prompt->marks);
    *prompt = (mr_prompt){0};
}

size_t mr_prompt_message_at(const mr_prompt *prompt, size_t position) {
    size_t message = 0;
    for (size_t i = 0; i < prompt->mark_count && prompt->marks[i].token <= position; i++)
        message = prompt->marks[i].message;
    return message;
}

/* Consumes `prompt`. */
static moraine_status append(mr_prompt *prompt, moraine_status status, moraine_tokens *tokens,
                             moraine_error *error) {
    if (status == MORAINE_OK)
        status = moraine_tokens_append(tokens, prompt->tokens.ids, prompt->tokens.count, error);
    mr_prompt_free(prompt);
    return status;
}

moraine_status mr_prompt_render(const moraine_model *model, const mr_chat *chat, moraine_tokens *tokens,
                                moraine_error *error) {
    mr_prompt prompt;
    moraine_status status = mr_prompt_make(model, NULL, chat, &prompt, error);
    return append(&prompt, status, tokens, error);
}

/* Ends the answer that the tokens stop in. */
static void close_answer(writer *w, const moraine_tokens *tokens) {
    moraine_token think_start = moraine_token_find(w->model, MR_THINK_START),
                  think_end = moraine_token_find(w->model, MR_THINK_END),
                  turn_end = moraine_token_find(w->model, MR_TURN_END);
    const moraine_token *ids = tokens->ids;
    size_t at = tokens->count;
    if (at > 0 && ids[at - 1] == turn_end) {
        put_markup(w, "\n");
        return;
    }
    while (at > 0 && ids[at - 1] != think_start && ids[at - 1] != think_end)
        at--;
    if (at > 0 && ids[at - 1] == think_start)
        put_markup(w, MR_THINK_CLOSING);
    put_markup(w, MR_TURN_END "\n");
}

moraine_status mr_prompt_follow_up(const moraine_model *model, const mr_message *message, mr_effort effort,
                                   moraine_tokens *tokens, moraine_error *error) {
    writer w = {.model = model, .error = error};
    close_answer(&w, tokens);
    put_user_turn(&w, message);
    open_answer(&w, effort, NULL);
    return append(&w.prompt, w.status, tokens, error);
}
