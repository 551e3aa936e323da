/* The built-in model with its MTP layer, in an engine on the CPU that the spy watches. */
#ifndef MR_TESTS_ENGINE_FIXTURE_H
#define MR_TESTS_ENGINE_FIXTURE_H

#include "pico.h"
#include "spy.h"
#include "support/scratch.h"

#include <stdio.h>

static moraine_model *model;
static moraine_engine *engine;
static struct {
    int count;
    char last[2 * sizeof(moraine_error)];
} notices;

static inline void keep_notice(void *user, const char *message) {
    (void)user;
    notices.count++;
    snprintf(notices.last, sizeof notices.last, "%s", message);
}

static inline void close_engine(void) {
    moraine_engine_close(engine);
    engine = NULL;
}

/* Closes the one before. */
static inline void open_engine(moraine_options options) {
    close_engine();
    options.size = sizeof options;
    options.devices = "cpu";
    options.threads = 1;
    options.max_context = options.max_context ? options.max_context : 4096;
    options.notice = keep_notice;
    notices.count = 0;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    spy_on(engine);
}

static inline int set_up(void **state) {
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    return scratch_create(state);
}

static inline int tear_down(void **state) {
    close_engine();
    moraine_model_close(model);
    return scratch_remove(state);
}

static inline void say(moraine_tokens *tokens, const char *text) {
    assert_ok(moraine_tokenize(model, text, strlen(text), true, tokens, &error));
}

#define NO_THOUGHT "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

/* Opens a conversation with a system prompt of at least `length` tokens, which holds a code. */
static inline moraine_tokens system_prompt(size_t length, const char *code) {
    moraine_tokens tokens = {0};
    say(&tokens, "<|im_start|>system\nThe code for apple is ");
    say(&tokens, code);
    say(&tokens, ".");
    while (tokens.count < length)
        say(&tokens, " The sun is bright. The river is long.");
    say(&tokens, "<|im_end|>\n");
    return tokens;
}

static inline void add_question(moraine_tokens *tokens, const char *question) {
    say(tokens, "<|im_start|>user\n");
    say(tokens, question);
    say(tokens, NO_THOUGHT);
}

static inline moraine_request request_of(const moraine_tokens *tokens) {
    return (moraine_request){
        .size = sizeof(moraine_request), .prompt = tokens->ids, .prompt_count = tokens->count, .max_new = 64};
}

static inline void assert_says(const answer *a, const char *expected) {
    char text[1024] = "";
    for (size_t i = 0, used = 0, length; i + 1 < a->count; i++, used += length)
        snprintf(text + used, sizeof text - used, "%s", moraine_token_text(model, a->tokens[i], &length));
    assert_string_equal(text, expected);
}

/* Asks, checks the answer, and leaves the conversation ready for the next question. */
static inline moraine_result take_turn(moraine_tokens *tokens, const char *question, const char *expected) {
    add_question(tokens, question);
    answer a = ask(engine, request_of(tokens), 0);
    assert_says(&a, expected);
    assert_ok(moraine_tokens_append(tokens, a.tokens, a.count, &error));
    say(tokens, "\n");
    return a.result;
}

#endif
