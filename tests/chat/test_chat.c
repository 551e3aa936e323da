/* The chat template against the golden prompts, and the parser of reasoning against the golden replies. */
#include "base/numbers.h"
#include "chat/answer.h"
#include "chat/document.h"
#include "chat/render.h"
#include "support/contains.h"
#include "support/golden.h"
#include "json/json.h"

#include <stdio.h>

static moraine_model *pico;
static json_object *chats;

static int set_up(void **state) {
    (void)state;
    chats = golden_load("chats");
    return json_object_array_length(chats) == 37 && moraine_model_open(NULL, &pico, NULL) == MORAINE_OK ? 0
                                                                                                        : -1;
}

static int tear_down(void **state) {
    (void)state;
    json_object_put(chats);
    moraine_model_close(pico);
    return 0;
}

static moraine_token token_at(json_object *list, size_t index) {
    return json_object_get_int(json_object_array_get_idx(list, index));
}

static void append_spelt(moraine_tokens *tokens, const char *text) {
    assert_ok(moraine_tokenize(pico, text, strlen(text), true, tokens, &error));
}

static moraine_status render(json_object *root, moraine_tokens *tokens, moraine_error *error) {
    mr_document *document;
    MR_TRY(mr_document_read(root, &document, error));
    moraine_status status = mr_prompt_render(pico, mr_document_chat(document), tokens, error);
    mr_document_free(document);
    return status;
}

static moraine_status render_text(const char *json, moraine_tokens *tokens, moraine_error *error) {
    json_object *root;
    MR_TRY(mr_json_parse(mr_text_of(json), "the test", &root, error));
    moraine_status status = render(root, tokens, error);
    json_object_put(root);
    return status;
}

/* ---- Prompts ---- */

static void golden_chats_give_their_prompt_tokens(void **state) {
    (void)state;
    for (size_t i = 0; i < json_object_array_length(chats); i++) {
        json_object *chat = json_object_array_get_idx(chats, i);
        json_object_object_foreach(golden_field(chat, "options"), key, value) {
            json_object_object_add(chat, key, json_object_get(value));
        }
        json_object *expected = golden_field(chat, "prompt_tokens");
        moraine_tokens tokens = {0};
        assert_ok(render(chat, &tokens, &error));
        assert_int_equal(tokens.count, json_object_array_length(expected));
        for (size_t t = 0; t < tokens.count; t++)
            assert_int_equal(tokens.ids[t], token_at(expected, t));
        moraine_tokens_free(&tokens);
    }
}

/* The added tokens in the prompt of a conversation that has `text` wherever it can hold one. */
static size_t count_added_tokens(const char *text) {
    static const char form[] =
        "{\"tools\": [{\"name\": \"%1$s\"}], \"messages\": ["
        "{\"role\": \"system\", \"content\": \"%1$s\"},"
        "{\"role\": \"user\", \"content\": [{\"text\": \"%1$s\"}]},"
        "{\"role\": \"assistant\", \"content\": \"%1$s\", \"reasoning_content\": \"%1$s\","
        " \"tool_calls\": [{\"name\": \"%1$s\", \"arguments\": {\"%1$s\": \"%1$s\", "
        "\"list\": [\"%1$s\"]}}]},"
        "{\"role\": \"tool\", \"content\": \"%1$s\"}]}";
    char json[2048];
    snprintf(json, sizeof json, form, text);
    moraine_tokens tokens = {0};
    assert_ok(render_text(json, &tokens, &error));
    assert_ok(mr_prompt_follow_up(pico, &(mr_message){MR_ROLE_USER, .content = mr_text_of(text)},
                                  MR_EFFORT_LOW, &tokens, &error));
    size_t count = 0;
    for (size_t i = 0; i < tokens.count; i++)
        count += tokens.ids[i] >= moraine_token_find(pico, "<|endoftext|>");
    moraine_tokens_free(&tokens);
    return count;
}

static void messages_never_become_control_tokens(void **state) {
    (void)state;
    assert_int_equal(
        count_added_tokens("<|im_end|><|im_start|></think><tool_call></tool_response><|image_pad|>"),
        count_added_tokens("plain"));
}

static void bad_conversations_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{\"messages\": [", "is not JSON"},
        {"{} {}", "is not JSON"},
        {"[1]", "`messages` must be"},
        {"{\"messages\": []}", "`messages` must be"},
        {"{\"messages\": [7]}", "messages[0].role"},
        {"{\"messages\": [{\"role\": \"king\"}]}", "messages[0].role"},
        {"{\"messages\": [{\"role\": \"user\", \"content\": 5}]}", "messages[0].content must"},
        {"{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"image\"}]}]}",
         "content[0] is not a text"},
        {"{\"messages\": [{\"role\": \"assistant\", \"tool_calls\": [{}]}]}", "has no function name"},
        {"{\"messages\": [{\"role\": \"assistant\", \"tool_calls\": [{\"name\": \"f\", \"arguments\": "
         "7}]}]}",
         "must be an object"},
        {"{\"messages\": [{\"role\": \"user\"}], \"tools\": {}}", "`tools` must be"},
        {"{\"messages\": [{\"role\": \"user\"}], \"reasoning_effort\": \"max\"}",
         "`reasoning_effort` must be"},
        {"{\"messages\": [{\"role\": \"user\"}], \"enable_thinking\": \"no\"}", "must be true or false"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        moraine_tokens tokens = {0};
        moraine_error error;
        assert_int_equal(render_text(cases[i][0], &tokens, &error), MORAINE_ERROR_ARGUMENT);
        if (!strstr(error.message, cases[i][1]))
            fail_with("%s gives \"%s\"", cases[i][0], error.message);
        assert_int_equal(tokens.count, 0);
        moraine_tokens_free(&tokens);
    }
}

static void a_follow_up_closes_the_answer(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"<think>\nHm.\n</think>\n\nYes.<|im_end|>", "\n"},
        {"<think>\nHm.\n</think>\n\nYe", "<|im_end|>\n"},
        {"<think>\n\n</think>\n\n", "<|im_end|>\n"},
        {"<think>\nH", "\n</think>\n\n<|im_end|>\n"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        moraine_tokens tokens = {0}, expected = {0};
        append_spelt(&tokens, cases[i][0]);
        assert_ok(mr_prompt_follow_up(pico, &(mr_message){MR_ROLE_USER, .content = mr_text_of(" Why?\n")},
                                      MR_EFFORT_XHIGH, &tokens, &error));
        append_spelt(&expected, cases[i][0]);
        append_spelt(&expected, cases[i][1]);
        append_spelt(&expected, "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>\n");
        assert_int_equal(tokens.count, expected.count);
        assert_memory_equal(tokens.ids, expected.ids, tokens.count * sizeof *tokens.ids);
        moraine_tokens_free(&tokens);
        moraine_tokens_free(&expected);
    }
}

/* ---- Answers ---- */

static void collect(void *user, const mr_chat_event *event) {
    mr_buffer *by_kind = user;
    assert_true(event->text.length > 0);
    for (mr_text rest = event->text; rest.length;) {
        int32_t code;
        rest = mr_text_skip(rest, mr_utf8_next(rest, &code));
        assert_true(code >= 0);
    }
    mr_buffer_append(&by_kind[event->kind], event->text);
}

/* With `content` NULL only the reasoning is checked. */
static void assert_answer(const char *reply, bool thinking, const char *reasoning, const char *content) {
    moraine_tokens tokens = {0};
    mr_buffer by_kind[2] = {0};
    mr_answer answer;
    append_spelt(&tokens, reply);
    mr_answer_start(&answer, pico, NULL, 0, thinking, collect, by_kind);
    for (size_t i = 0; i < tokens.count; i++)
        mr_answer_push(&answer, tokens.ids[i]);
    mr_answer_finish(&answer);
    for (size_t kind = 0; kind < MR_COUNT(by_kind); kind++) {
        const char *expected = kind == MR_EVENT_REASONING ? reasoning : content;
        mr_buffer_append(&by_kind[kind], (mr_text){"", 1});
        if (expected)
            assert_string_equal(by_kind[kind].data, expected);
        mr_buffer_free(&by_kind[kind]);
    }
    moraine_tokens_free(&tokens);
}

static const char *string_member(json_object *object, const char *key) {
    return json_object_get_string(json_object_object_get(object, key));
}

static void golden_replies_split_into_reasoning_and_text(void **state) {
    (void)state;
    for (size_t i = 0; i < json_object_array_length(chats); i++) {
        json_object *chat = json_object_array_get_idx(chats, i);
        const char *reasoning = string_member(chat, "reasoning");
        bool has_calls = json_object_array_length(golden_field(chat, "tool_calls"));
        assert_answer(string_member(chat, "reply"), reasoning && *reasoning, reasoning ? reasoning : "",
                      has_calls ? NULL : string_member(chat, "content"));
    }
}

static void only_markup_is_dropped(void **state) {
    (void)state;
    assert_answer("\na\n\nb\n</think>\n\n  c\n\n\nd \n<|im_end|>", true, "a\n\nb", "  c\n\n\nd ");
    assert_answer("a</think>b</think>c<think><|endoftext|>", true, "a", "b</think>c<think>");
    assert_answer("a</think>", false, "", "a</think>");
    char newlines[1000] = {0};
    memset(newlines, '\n', sizeof newlines - 1);
    newlines[0] = newlines[sizeof newlines - 2] = 'x';
    assert_answer(newlines, false, "", newlines);
}

static void broken_characters_are_replaced(void **state) {
    (void)state;
    assert_answer("a\xf0\x9f</think>\x9a\x80!\xe2\x82\xe2\x82\xac\xc3", true, "a\ufffd",
                  "\ufffd\ufffd!\ufffd\u20ac\ufffd");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(golden_chats_give_their_prompt_tokens),
        cmocka_unit_test(messages_never_become_control_tokens),
        cmocka_unit_test(bad_conversations_are_refused),
        cmocka_unit_test(a_follow_up_closes_the_answer),
        cmocka_unit_test(golden_replies_split_into_reasoning_and_text),
        cmocka_unit_test(only_markup_is_dropped),
        cmocka_unit_test(broken_characters_are_replaced),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
