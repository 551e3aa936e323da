/* The wording of the instructions is Qwen's (the chat template of Qwen3.8-27B, Apache-2.0): the model was
 * trained on exactly these bytes. */
#include "chat/prompt.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "chat/json.h"
#include "chat/markers.h"

#include <json-c/json.h>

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

bool mr_prompt_knows_template(const char *chat_template) {
    static const uint64_t qwen = 0x8b6b0871c5db260b, unsloth = 0xc802de29cc4a52cd;
    if (!chat_template)
        return true;
    uint64_t hash = mr_hash_bytes(chat_template, strlen(chat_template));
    return hash == qwen || hash == unsloth;
}

/* ---- Trimming, as Python's str.strip ---- */

static bool is_space(int32_t c) {
    return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ') || c == 0x85 || c == 0xa0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f || c == 0x205f ||
           c == 0x3000;
}

static mr_text trim(mr_text text) {
    size_t start = 0, end = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        size_t size = mr_utf8_next(mr_text_skip(text, at), &code);
        if (!is_space(code)) {
            start = end ? start : at;
            end = at + size;
        }
        at += size;
    }
    return end ? (mr_text){text.data + start, end - start} : (mr_text){0};
}

/* ---- Writing tokens ---- */

/* Text gathers until the next control token and is tokenized in one piece, so it merges across the seams
 * between markup and messages just as it does in the rendered string. The first failure sticks. */
typedef struct writer {
    const moraine_model *model;
    moraine_tokens *tokens;
    size_t first; /* the count that a failure returns to */
    mr_buffer text;
    moraine_status status;
    moraine_error *error;
} writer;

static void flush(writer *w) {
    if (w->status == MORAINE_OK && w->text.failed)
        w->status = mr_fail_memory(w->error, "the prompt");
    if (w->status == MORAINE_OK && w->text.length)
        w->status = moraine_tokenize(w->model, w->text.data, w->text.length, false, w->tokens, w->error);
    w->text.length = 0;
}

static void put_marker(writer *w, const char *spelling) {
    flush(w);
    if (w->status != MORAINE_OK)
        return;
    moraine_token token = moraine_token_find(w->model, spelling);
    if (token < 0)
        w->status = mr_fail(w->error, MORAINE_ERROR_UNSUPPORTED,
                            "the model has no token %s, which its chat format needs", spelling);
    else
        w->status = moraine_tokens_append(w->tokens, &token, 1, w->error);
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
            mr_buffer_append(&w->text, (mr_text){markup, 1});
        markup += marker ? strlen(marker) : 1;
    }
}

static void put_text(writer *w, mr_text text) {
    mr_buffer_append(&w->text, text);
}

static moraine_status finish(writer *w) {
    flush(w);
    mr_buffer_free(&w->text);
    if (w->status != MORAINE_OK)
        w->tokens->count = w->first;
    return w->status;
}

/* ---- The turns ---- */

static void put_tools(writer *w, json_object *tools) {
    put_markup(w, "# Tools\n\nYou have access to the following functions:\n\n<tools>\n");
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        mr_json_write(&w->text, json_object_array_get_idx(tools, i));
        put_markup(w, "\n");
    }
    put_markup(w, "</tools>\n\n");
    put_markup(w, tool_instructions);
}

/* The effort, the tools and the first `count` messages; no turn at all if those are empty. */
static void put_system_turn(writer *w, const mr_chat *chat, size_t count) {
    static const char opening[] = MR_TURN_START "system\n";
    const char *before = opening; /* the next part */
    if (effort_instructions[chat->effort]) {
        put_markup(w, before);
        put_markup(w, effort_instructions[chat->effort]);
        before = "\n\n";
    }
    if (chat->tools && json_object_array_length(chat->tools)) {
        put_markup(w, before);
        put_tools(w, chat->tools);
        before = "\n\n";
    }
    for (size_t i = 0; i < count; i++) {
        mr_text content = trim(chat->messages[i].content);
        if (content.length) {
            put_markup(w, before);
            put_text(w, content);
            before = "\n";
        }
    }
    if (before != opening)
        put_markup(w, MR_TURN_END "\n");
}

static void put_user_turn(writer *w, mr_text content) {
    put_markup(w, MR_TURN_START "user\n");
    put_text(w, trim(content));
    put_markup(w, MR_TURN_END "\n");
}

static void put_call(writer *w, const mr_tool_call *call) {
    put_markup(w, MR_CALL_START "\n<function=");
    put_text(w, call->name);
    put_markup(w, ">\n");
    if (call->arguments) {
        json_object_object_foreach(call->arguments, name, value) {
            put_markup(w, "<parameter=");
            put_text(w, mr_text_of(name));
            put_markup(w, ">\n");
            if (json_object_is_type(value, json_type_string))
                put_text(w, mr_json_text(value));
            else
                mr_json_write(&w->text, value);
            put_markup(w, "\n</parameter>\n");
        }
    }
    put_markup(w, "</function>\n" MR_CALL_END);
}

static void put_assistant_turn(writer *w, const mr_message *message, bool with_reasoning) {
    put_markup(w, MR_TURN_START "assistant\n");
    if (with_reasoning) {
        put_markup(w, MR_THINK_START "\n");
        put_text(w, trim(message->reasoning));
        put_markup(w, "\n" MR_THINK_END "\n\n");
    }
    mr_text content = trim(message->content);
    put_text(w, content);
    for (size_t i = 0; i < message->call_count; i++) {
        put_markup(w, i > 0 ? "\n" : content.length ? "\n\n" : "");
        put_call(w, &message->calls[i]);
    }
    put_markup(w, MR_TURN_END "\n");
}

/* Results in a row share one turn of the user. */
static void put_tool_result(writer *w, const mr_chat *chat, size_t index) {
    if (index > 0 && chat->messages[index - 1].role != MR_ROLE_TOOL)
        put_markup(w, MR_TURN_START "user");
    put_markup(w, "\n" MR_RESULT_START "\n");
    put_text(w, trim(chat->messages[index].content));
    put_markup(w, "\n" MR_RESULT_END);
    if (index + 1 == chat->message_count || chat->messages[index + 1].role != MR_ROLE_TOOL)
        put_markup(w, MR_TURN_END "\n");
}

static void open_answer(writer *w, mr_effort effort) {
    put_markup(w, MR_TURN_START "assistant\n" MR_THINK_START "\n");
    if (effort == MR_EFFORT_NONE)
        put_markup(w, "\n" MR_THINK_END "\n\n");
}

/* The last user message that is not a tool's result in its tags, else the last message. */
static size_t last_question(const mr_chat *chat) {
    mr_text start = mr_text_of(MR_RESULT_START), end = mr_text_of(MR_RESULT_END);
    for (size_t i = chat->message_count; i-- > 0;) {
        if (chat->messages[i].role != MR_ROLE_USER)
            continue;
        mr_text content = trim(chat->messages[i].content);
        if (content.length < end.length || !mr_text_starts(content, start) ||
            !mr_text_equal(mr_text_skip(content, content.length - end.length), end))
            return i;
    }
    return chat->message_count - 1;
}

moraine_status mr_prompt_render(const moraine_model *model, const mr_chat *chat, moraine_tokens *tokens,
                                moraine_error *error) {
    if (chat->message_count == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a conversation needs at least one message");
    writer w = {.model = model, .tokens = tokens, .first = tokens->count, .error = error};
    size_t systems = 0, question = last_question(chat);
    while (systems < chat->message_count && chat->messages[systems].role == MR_ROLE_SYSTEM)
        systems++;
    put_system_turn(&w, chat, systems);
    for (size_t i = systems; i < chat->message_count && w.status == MORAINE_OK; i++) {
        const mr_message *message = &chat->messages[i];
        switch (message->role) {
        case MR_ROLE_SYSTEM:
            w.status = mr_fail(error, MORAINE_ERROR_ARGUMENT,
                               "messages[%zu] is a system message, but those must come first", i);
            break;
        case MR_ROLE_USER:
            put_user_turn(&w, message->content);
            break;
        case MR_ROLE_ASSISTANT:
            put_assistant_turn(&w, message, !chat->forget_reasoning || i > question);
            break;
        case MR_ROLE_TOOL:
            put_tool_result(&w, chat, i);
            break;
        }
    }
    open_answer(&w, chat->effort);
    return finish(&w);
}

/* Ends the answer that the tokens stop in. */
static void close_answer(writer *w) {
    moraine_token think_start = moraine_token_find(w->model, MR_THINK_START),
                  think_end = moraine_token_find(w->model, MR_THINK_END),
                  turn_end = moraine_token_find(w->model, MR_TURN_END);
    const moraine_token *ids = w->tokens->ids;
    size_t at = w->tokens->count;
    if (at > 0 && ids[at - 1] == turn_end) {
        put_markup(w, "\n");
        return;
    }
    while (at > 0 && ids[at - 1] != think_start && ids[at - 1] != think_end)
        at--;
    if (at > 0 && ids[at - 1] == think_start)
        put_markup(w, "\n" MR_THINK_END "\n\n");
    put_markup(w, MR_TURN_END "\n");
}

moraine_status mr_prompt_follow_up(const moraine_model *model, mr_text message, mr_effort effort,
                                   moraine_tokens *tokens, moraine_error *error) {
    writer w = {.model = model, .tokens = tokens, .first = tokens->count, .error = error};
    close_answer(&w);
    put_user_turn(&w, message);
    open_answer(&w, effort);
    return finish(&w);
}
