/* The built-in model and its golden chats, through moraine.h. */
#ifndef MR_TESTS_ENGINE_PICO_H
#define MR_TESTS_ENGINE_PICO_H

#include "support/golden.h"
#include "support/testing.h"

#include <string.h>

enum { PICO_VOCABULARY = 1280, PICO_EXPERTS = 64, LONGEST_CHAT = 1024 };

/* A prompt, with its greedy reply behind it. */
typedef struct chat {
    moraine_token tokens[LONGEST_CHAT];
    size_t prompt_count, reply_count;
} chat;

static inline size_t copy_tokens(json_object *object, const char *key, moraine_token *to) {
    size_t count;
    int32_t *tokens = golden_integers(golden_field(object, key), &count);
    memcpy(to, tokens, count * sizeof *to);
    free(tokens);
    return count;
}

static inline chat golden_chat(const char *name) {
    json_object *cases = golden_load("chats"), *object = golden_case(cases, name);
    chat c = {0};
    c.prompt_count = copy_tokens(object, "prompt_tokens", c.tokens);
    c.reply_count = copy_tokens(object, "reply_tokens", c.tokens + c.prompt_count);
    json_object_put(cases);
    return c;
}

typedef struct answer {
    moraine_token tokens[LONGEST_CHAT];
    size_t count, cancel_at;
    moraine_result result;
} answer;

static inline bool collect_token(void *user, moraine_token token) {
    answer *a = user;
    assert_true(a->count < LONGEST_CHAT);
    a->tokens[a->count++] = token;
    return a->count != a->cancel_at;
}

static inline moraine_request request_for(const chat *c) {
    moraine_request request = MORAINE_REQUEST_INIT;
    request.prompt = c->tokens;
    request.prompt_count = c->prompt_count;
    return request;
}

/* Cancels at token `cancel_at`, counted from 1, unless that is 0. */
static inline answer ask(moraine_engine *engine, moraine_request request, size_t cancel_at) {
    answer a = {.cancel_at = cancel_at};
    request.user = &a;
    request.on_token = collect_token;
    const moraine_result *result = NULL;
    assert_ok(moraine_generate(engine, &request, &result, &error));
    a.result = *result;
    assert_int_equal(result->generated_tokens, a.count);
    assert_int_equal(result->prompt_tokens, request.prompt_count);
    return a;
}

/* Returns how many tokens were reused. */
static inline size_t assert_golden_reply(moraine_engine *engine, const chat *c) {
    answer a = ask(engine, request_for(c), 0);
    assert_int_equal(a.result.finish, MORAINE_FINISH_STOP);
    assert_int_equal(a.count, c->reply_count);
    assert_memory_equal(a.tokens, c->tokens + c->prompt_count, a.count * sizeof *a.tokens);
    return a.result.reused_tokens;
}

static inline size_t tokens_read(const moraine_sequence *sequence) {
    size_t count;
    moraine_sequence_tokens(sequence, &count);
    return count;
}

static inline void assert_mentions(const char *message, const char *words) {
    if (!strstr(message, words))
        fail_with("\"%s\" lacks \"%s\"", message, words);
}

#endif
