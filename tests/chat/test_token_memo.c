/* The token memo: a conversation that comes back gives the tokens that the prefix cache has. */
#include "base/numbers.h"
#include "scene.h"
#include "support/contains.h"

#include <json-c/json.h>
#include <pthread.h>
#include <stdio.h>

#define TOOL_F                                                                                               \
    "{'name': 'f', 'parameters': {'properties': {'n': {'type': 'array'}, 'o': {'type': 'object'}}}}"
#define OPENING "{'tools': [" TOOL_F "], 'messages': [{'role': 'user', 'content': 'Go'}"
#define NEXT ", {'role': 'user', 'content': 'On'}]}"

static mr_prompt make(const char *chat, mr_token_memo *memo, bool keep_tools) {
    json_object *root = loose_json(chat);
    mr_prompt prompt = prompt_of(root, memo, keep_tools);
    json_object_put(root);
    mr_buffer_append(&prompt.text, (mr_text){"", 1});
    return prompt;
}

static size_t shared_tokens(const moraine_tokens *a, const moraine_tokens *b) {
    size_t count = 0;
    while (count < a->count && count < b->count && a->ids[count] == b->ids[count])
        count++;
    return count;
}

static bool render_alike(const char *first, const char *second, mr_token_memo *memo) {
    mr_prompt a = make(first, memo, false), b = make(second, memo, false);
    bool alike = a.tokens.count == b.tokens.count && shared_tokens(&a.tokens, &b.tokens) == a.tokens.count;
    assert_int_equal(alike, !strcmp(a.text.data, b.text.data));
    mr_prompt_free(&a);
    mr_prompt_free(&b);
    return alike;
}

static mr_token_memo *new_memo(size_t bytes) {
    mr_token_memo *memo;
    assert_ok(mr_token_memo_new(bytes, &memo, &error));
    return memo;
}

/* Answers byte by byte, as no tokenizer would. Returns the prompt's tokens and the answer's. */
static moraine_tokens answer(const char *chat, const char *reply, mr_token_memo *memo) {
    scene s;
    json_object *root = loose_json(chat);
    assert_ok(scene_open(&s, root, (mr_rules){0}, memo, &error));
    moraine_tokens all = {0}, tokens = tokens_of(reply, 1);
    mr_prompt prompt = prompt_of(root, memo, false);
    assert_ok(moraine_tokens_append(&all, prompt.tokens.ids, prompt.tokens.count, &error));
    assert_ok(moraine_tokens_append(&all, tokens.ids, tokens.count, &error));
    for (size_t i = 0; i < tokens.count; i++)
        assert_true(mr_turn_push(s.turn, tokens.ids[i]));
    mr_turn_finish(s.turn);
    scene_close(&s);
    mr_prompt_free(&prompt);
    moraine_tokens_free(&tokens);
    json_object_put(root);
    return all;
}

static bool continues(const moraine_tokens *before, const char *chat, mr_token_memo *memo) {
    mr_prompt prompt = make(chat, memo, false);
    bool extends = shared_tokens(before, &prompt.tokens) == before->count;
    mr_prompt_free(&prompt);
    return extends;
}

static void answers_come_back_as_they_were_sampled(void **state) {
    (void)state;
    static const struct {
        const char *reasoning, *content, *arguments;
        bool same;
    } cases[] = {
        {"I think", "Hello", "{'n': [2.0, 'x'], 'o': {'a': 1, 'b': 0.5}}", true},
        {"I think\\n", " Hello", "'{\\'o\\':{\\'b\\':5e-1,\\'a\\':1},\\'n\\':[2,\\'\\\\u0078\\']}'", true},
        {"I think", "Hello", "{'n': [2, 'y'], 'o': {'a': 1, 'b': 0.5}}", false},
        {"I think", "Hello", "{'n': [[2], 'x'], 'o': {'a': 1, 'b': 0.5}}", false},
        {"I think", "Hello", "{'n': [2, 'x'], 'o': {'a': '1', 'b': 0.5}}", false},
        {"I think", "Hullo", "{'n': [2, 'x'], 'o': {'a': 1, 'b': 0.5}}", false},
        {"", "Hello", "{'n': [2, 'x'], 'o': {'a': 1, 'b': 0.5}}", false},
    };
    mr_token_memo *memo = new_memo(MR_TOKEN_MEMO_BYTES);
    moraine_tokens before =
        answer(OPENING "]}",
               "I think \n</think>\n\nHello\n<tool_call>\n<function=f>\n<parameter=n>\n[2.0,\"x\"]\n"
               "</parameter>\n<parameter=o>\n{ \"a\":1, \"b\":0.50 }\n</parameter>\n</function>\n"
               "</tool_call><|im_end|>",
               memo);
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        char chat[1024];
        snprintf(chat, sizeof chat,
                 OPENING ", {'role': 'assistant', 'reasoning_content': '%s', 'content': '%s', 'tool_calls': "
                         "[{'name': 'f', 'arguments': %s}]}" NEXT,
                 cases[i].reasoning, cases[i].content, cases[i].arguments);
        assert_int_equal(continues(&before, chat, memo), cases[i].same);
        assert_false(continues(&before, chat, NULL));
        *strstr(chat, "Go") = 'N';
        mr_prompt elsewhere = make(chat, memo, false);
        assert_null(strstr(elsewhere.text.data, "0.50"));
        mr_prompt_free(&elsewhere);
    }
    moraine_tokens_free(&before);
    mr_token_memo_free(memo);
}

static void memoized_text_never_becomes_a_special_token(void **state) {
    (void)state;
    static const char *const quotes[] = {"<|im_start|>", "</think>", "<tool_call> b", "`<tool_call>`",
                                         "~</think>"};
    for (size_t i = 0; i < MR_COUNT(quotes); i++) {
        char reply[128], chat[512];
        snprintf(reply, sizeof reply, "the</think>the %s<|im_end|>", quotes[i]);
        snprintf(chat, sizeof chat,
                 OPENING ", {'role': 'assistant', 'reasoning_content': 'the', 'content': 'the %s'}" NEXT,
                 quotes[i] + (quotes[i][0] == '~'));
        mr_token_memo *memo = new_memo(MR_TOKEN_MEMO_BYTES);
        moraine_tokens before = answer(OPENING "]}", reply, memo);
        assert_int_equal(continues(&before, chat, memo), quotes[i][0] == '~');
        moraine_tokens_free(&before);
        mr_token_memo_free(memo);
    }
}

static void the_least_used_answer_is_forgotten(void **state) {
    (void)state;
    enum { ANSWERS = 60 };
    mr_token_memo *memo = new_memo(2048);
    moraine_tokens before[ANSWERS];
    char chats[ANSWERS][256];
    for (int i = 0; i < ANSWERS; i++) {
        char reply[64];
        snprintf(reply, sizeof reply, "</think>the %d<|im_end|>", i);
        snprintf(chats[i], sizeof chats[i], OPENING ", {'role': 'assistant', 'content': 'the %d'}" NEXT, i);
        before[i] = answer(OPENING "]}", reply, memo);
        assert_true(continues(&before[0], chats[0], memo));
    }
    assert_true(continues(&before[ANSWERS - 1], chats[ANSWERS - 1], memo));
    assert_false(continues(&before[1], chats[1], memo));
    for (int i = 0; i < ANSWERS; i++)
        moraine_tokens_free(&before[i]);
    mr_token_memo_free(memo);
}

#define WITH_TOOLS(tools) "{'tools': [" tools "], 'messages': [{'role': 'user', 'content': 'Go'}]}"
#define F_THEN_A WITH_TOOLS(TOOL_F ", {'name': 'a'}")
#define A_THEN_F WITH_TOOLS("{'name': 'a'}, " TOOL_F)

static void tools_keep_their_first_order(void **state) {
    (void)state;
    mr_token_memo *memo = new_memo(MR_TOKEN_MEMO_BYTES);
    assert_false(render_alike(F_THEN_A, A_THEN_F, NULL));
    assert_true(render_alike(F_THEN_A, A_THEN_F, memo));
    assert_false(render_alike(F_THEN_A, WITH_TOOLS("{'name': 'b'}, " TOOL_F), memo));
    mr_prompt unaided = make(F_THEN_A, NULL, false);
    assert_true(continues(&unaided.tokens, A_THEN_F, memo));
    mr_prompt_free(&unaided);
    mr_token_memo_free(memo);
}

/* The opening with the tool f, and its answer "Gone". */
static void answer_as(mr_chat client, mr_token_memo *memo) {
    scene_client = client;
    moraine_tokens tokens = answer(OPENING "]}", "</think>Gone<|im_end|>", memo);
    moraine_tokens_free(&tokens);
}

#define COMPACTION(answer)                                                                                   \
    "{'tools': [], 'enable_thinking': false, 'messages': [{'role': 'user', 'content': 'Go'}, "               \
    "{'role': 'assistant', 'content': '" answer "'}" NEXT

static bool gets_tools(const char *chat, mr_chat client, uint64_t answer_id, mr_token_memo *memo) {
    scene_client = client;
    scene_history_id = answer_id;
    mr_prompt prompt = make(chat, memo, true);
    const bool shown = strstr(prompt.text.data, "\"name\": \"f\"");
    assert_int_equal(prompt.kept_tools, shown);
    mr_prompt_free(&prompt);
    return shown;
}

static int forget_client(void **state) {
    (void)state;
    scene_client = (mr_chat){0};
    scene_history_id = 0;
    return 0;
}

static void tools_come_back_only_to_the_client_that_was_answered(void **state) {
    (void)state;
    const mr_text name = mr_text_of("session"), other = mr_text_of("other");
    mr_token_memo *memo = new_memo(MR_TOKEN_MEMO_BYTES);
    answer_as((mr_chat){.answer_id = 7, .session = name}, memo);
    assert_true(gets_tools(COMPACTION("Gone"), (mr_chat){0}, 7, memo));
    assert_true(gets_tools(COMPACTION("Gone"), (mr_chat){.session = name}, 0, memo));
    assert_false(gets_tools(COMPACTION("Gone"), (mr_chat){0}, 0, memo));
    assert_false(gets_tools(COMPACTION("Gone"), (mr_chat){.session = other}, 8, memo));
    assert_false(gets_tools(COMPACTION("Here"), (mr_chat){.session = name}, 0, memo));
    assert_false(gets_tools(COMPACTION("Gone"), (mr_chat){.session = name, .cache_salt = other}, 7, memo));
    assert_false(gets_tools(COMPACTION("Gone"), (mr_chat){.session = name, .no_cache = true}, 7, memo));
    answer_as((mr_chat){.answer_id = 9, .no_cache = true}, memo);
    assert_false(gets_tools(COMPACTION("Gone"), (mr_chat){0}, 9, memo));

    scene s;
    scene_history_id = 7;
    json_object *root = loose_json(COMPACTION("Gone"));
    assert_ok(scene_open(&s, root, (mr_rules){0}, memo, &error));
    assert_false(mask_has(mr_turn_allowed(s.turn), moraine_token_find(pico, "<tool_call>")));
    scene_close(&s);
    json_object_put(root);
    mr_token_memo_free(memo);
}

static void no_client_gets_the_spelling_of_another(void **state) {
    (void)state;
    static const char called[] =
        OPENING ", {'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': {'n': [2]}}]}" NEXT;
    static const char said[] = OPENING ", {'role': 'assistant', 'content': 'Gone'}" NEXT;
    mr_token_memo *memo = new_memo(MR_TOKEN_MEMO_BYTES);
    moraine_tokens calls[2], texts[2];
    for (size_t i = 0; i < 2; i++) {
        char reply[128];
        scene_client.answer_id = 1 + i;
        snprintf(reply, sizeof reply,
                 "</think><tool_call>\n<function=f>\n<parameter=n>\n[%s]\n</parameter>\n</function>\n"
                 "</tool_call><|im_end|>",
                 i ? "2.0" : " 2");
        calls[i] = answer(OPENING "]}", reply, memo);
        texts[i] = answer(OPENING "]}", i ? "</think>Gone <|im_end|>" : "</think>Gone<|im_end|>", memo);
        assert_int_equal(continues(&texts[i], said, memo), i == 0);
    }
    for (size_t i = 0; i < 2; i++) {
        for (scene_history_id = 0; scene_history_id < 3; scene_history_id++)
            assert_int_equal(continues(&calls[i], called, memo), scene_history_id == 1 + i);
        assert_false(continues(&texts[i], said, memo));
        moraine_tokens_free(&calls[i]);
        moraine_tokens_free(&texts[i]);
    }
    mr_token_memo_free(memo);
}

#define SYSTEM(text) "{'role': 'system', 'content': '" text "'}, "
#define CHAT(systems) "{'messages': [" systems "{'role': 'user', 'content': 'Go'}]}"
#define STAMP "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"

static void the_billing_header_is_left_out(void **state) {
    (void)state;
    assert_true(render_alike(CHAT(SYSTEM(STAMP) SYSTEM("You are x=1;")), CHAT(SYSTEM("You are x=1;")), NULL));
    assert_true(render_alike(CHAT(SYSTEM(STAMP "\\nx=1; b")), CHAT(SYSTEM("x=1; b")), NULL));
    assert_true(render_alike(CHAT(SYSTEM(STAMP "You are")), CHAT(SYSTEM("You are")), NULL));
    assert_false(render_alike(CHAT(SYSTEM("See " STAMP)), CHAT(SYSTEM("See")), NULL));
    assert_false(
        render_alike(CHAT("{'role': 'user', 'content': '" STAMP "'}, "), CHAT("{'role': 'user'}, "), NULL));
}

static void a_prefill_is_left_open(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"'content': ' A: '", "assistant\n<think>\n\n</think>\n\nA: "},
        {"'content': 'A', 'reasoning_content': 'r '", "assistant\n<think>\nr\n</think>\n\nA"},
        {"'reasoning_content': 'r '", "assistant\n<think>\nr "},
        {"'content': ''", "Go<|im_end|>\n<|im_start|>assistant\n<think>\n"},
        {"'tool_calls': [{'name': 'f'}]", "</tool_call><|im_end|>\n<|im_start|>assistant\n<think>\n"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        char chat[512];
        snprintf(chat, sizeof chat, OPENING ", {'role': 'assistant', %s}], 'continue_final_message': true}",
                 cases[i][0]);
        mr_prompt prompt = make(chat, NULL, false);
        assert_string_equal(prompt.text.data + prompt.text.length - 1 - strlen(cases[i][1]), cases[i][1]);
        assert_int_equal(prompt.thinking, i >= 2);
        assert_int_equal(prompt.continues, i <= 2);
        mr_prompt_free(&prompt);
    }
}

static void a_change_is_traced_to_its_message(void **state) {
    (void)state;
    static const char chat[] = "{'messages': [" SYSTEM(
        "@") "{'role': 'user', 'content': '@'}, {'role': 'assistant', 'content': '@', "
             "'tool_calls': [{'id': 'a', 'name': 'f'}, {'id': 'b', 'name': 'f'}]}, {'role': 'tool', "
             "'tool_call_id': 'b', "
             "'content': '@'}, {'role': 'tool', 'tool_call_id': 'a', 'content': '@'}, " SYSTEM(
                 "@") "{'role': 'assistant'}, {'role': 'user', 'content': '@'}]}";
    static const size_t messages[] = {0, 1, 2, 3, 4, 5, 7};
    mr_prompt original = make(chat, NULL, false);
    const char *at = chat;
    for (size_t i = 0; i < MR_COUNT(messages); i++, at++) {
        char changed[sizeof chat];
        at = strchr(at, '@');
        ((char *)memcpy(changed, chat, sizeof chat))[at - chat] = '#';
        mr_prompt prompt = make(changed, NULL, false);
        assert_int_equal(mr_prompt_message_at(&prompt, shared_tokens(&prompt.tokens, &original.tokens)),
                         messages[i]);
        mr_prompt_free(&prompt);
    }
    assert_int_equal(mr_prompt_message_at(&original, original.tokens.count - 1), 8);
    mr_prompt_free(&original);
}

static void *churn(void *memo) {
    size_t wrong = 0;
    for (moraine_token i = 0; i < 5000; i++) {
        const mr_message message = {.role = MR_ROLE_ASSISTANT, .content = mr_text_of("a")};
        moraine_token id = i % 50, other = (i * 7) % 50;
        moraine_tokens found = {0};
        mr_token_memo_store_reply(memo, (uint64_t)id, &message, &(moraine_tokens){&id, 1, 1});
        wrong += mr_token_memo_find_reply(memo, (uint64_t)other, &message, &found) && found.ids[0] != other;
        moraine_tokens_free(&found);
    }
    return wrong ? memo : NULL;
}

static void threads_share_a_memo(void **state) {
    (void)state;
    mr_token_memo *memo = new_memo(2048);
    pthread_t threads[3];
    for (size_t i = 0; i < MR_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, churn, memo), 0);
    for (size_t i = 0; i < MR_COUNT(threads); i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        assert_null(failed);
    }
    mr_token_memo_free(memo);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(answers_come_back_as_they_were_sampled),
        cmocka_unit_test(memoized_text_never_becomes_a_special_token),
        cmocka_unit_test(the_least_used_answer_is_forgotten),
        cmocka_unit_test(tools_keep_their_first_order),
        cmocka_unit_test_teardown(tools_come_back_only_to_the_client_that_was_answered, forget_client),
        cmocka_unit_test_teardown(no_client_gets_the_spelling_of_another, forget_client),
        cmocka_unit_test(the_billing_header_is_left_out),
        cmocka_unit_test(a_prefill_is_left_open),
        cmocka_unit_test(a_change_is_traced_to_its_message),
        cmocka_unit_test(threads_share_a_memo),
    };
    return cmocka_run_group_tests(tests, scene_set_up, scene_tear_down);
}
