/* A silent stream of Messages shows progress before Claude Code gives it up, and stays well formed. */
#include "server/api/response.h"
#include "support/testing.h"

#define START(index, type) "\"index\":" index ",\"content_block\":{\"type\":\"" type "\""

static size_t occurrences(const mr_buffer *stream, const char *text) {
    size_t count = 0;
    mr_text rest = mr_buffer_text(stream);
    for (const char *found; (found = mr_text_find(rest, text)); count++)
        rest = mr_text_skip(rest, (size_t)(found + 1 - rest.data));
    return count;
}

/* At a ping every 5 s. */
static void wait_seconds(mr_response *response, int seconds, mr_buffer *out) {
    for (int i = 0; i < seconds / 5; i++)
        response->api->idle(response, out);
}

static void say(mr_response *response, mr_chat_event_kind kind, const char *text, mr_buffer *out) {
    mr_response_add(
        response,
        &(mr_task_output){.kind = MR_OUTPUT_EVENT, .event = {.kind = kind, .text = mr_text_of(text)}}, out);
}

static void a_long_prefill_opens_the_first_block(void **state) {
    (void)state;
    const mr_query query = {.stream = true};
    mr_response response = {.api = &mr_messages_api, .query = &query};
    mr_buffer out = {0};
    wait_seconds(&response, 60, &out);
    assert_int_equal(occurrences(&out, "content_block"), 0);
    wait_seconds(&response, 540, &out);
    assert_int_equal(occurrences(&out, "\"text_delta\",\"text\":\"\""), 5);
    say(&response, MR_EVENT_TEXT, "Hello", &out);
    assert_int_equal(occurrences(&out, START("0", "text")), 1);
    assert_int_equal(mr_part_count(&response), 1);
    mr_response_free(&response);
    mr_buffer_free(&out);
}

static void hidden_thinking_shows_progress_and_no_text(void **state) {
    (void)state;
    const mr_query query = {.stream = true, .hide_reasoning = true};
    mr_response response = {.api = &mr_messages_api, .query = &query, .thinks = true};
    mr_buffer out = {0};
    wait_seconds(&response, 120, &out);
    say(&response, MR_EVENT_REASONING, "Secret", &out);
    wait_seconds(&response, 120, &out);
    say(&response, MR_EVENT_TEXT, "Hello", &out);
    assert_int_equal(occurrences(&out, "\"thinking_delta\",\"thinking\":\"\""), 2);
    assert_int_equal(occurrences(&out, "Secret"), 0);
    assert_int_equal(occurrences(&out, START("0", "thinking")), 1);
    assert_int_equal(occurrences(&out, START("1", "text")), 1);
    mr_response_free(&response);
    mr_buffer_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_prefill_opens_the_first_block),
        cmocka_unit_test(hidden_thinking_shows_progress_and_no_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
