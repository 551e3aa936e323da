/* Making a turn from a request's rules: special tokens, stop strings, tools and grammars. */
#include "base/numbers.h"
#include "chat/markers.h"
#include "chat/turn_internal.h"
#include "json/json.h"

#include <errno.h>
#include <stdlib.h>

static void pass_on(void *user, const mr_chat_event *event) {
    mr_turn *t = user;
    t->outcome.calls += event->kind == MR_EVENT_CALL_END;
    mr_reply_record_event(&t->record, event);
    t->handler(t->user, event);
}

/* `*token` is -1 unless the text is one token. */
static moraine_status find_single(const moraine_model *model, const char *text, moraine_token *token,
                                  moraine_error *error) {
    moraine_tokens tokens = {0};
    const moraine_status status = moraine_tokenize(model, text, strlen(text), false, &tokens, error);
    *token = tokens.count == 1 ? tokens.ids[0] : -1;
    moraine_tokens_free(&tokens);
    return status;
}

static moraine_status find_tokens(mr_turn *t, moraine_error *error) {
    const moraine_model *model = t->vocab->model;
    t->think_end = moraine_token_find(model, MR_THINK_END);
    t->call_start = moraine_token_find(model, MR_CALL_START);
    t->call_end = moraine_token_find(model, MR_CALL_END);
    t->turn_end = moraine_token_find(model, MR_TURN_END);
    t->text_end = moraine_token_find(model, MR_TEXT_END);
    MR_TRY(find_single(model, "\n", &t->newline, error));
    MR_TRY(find_single(model, "\n\n", &t->blank_line, error));
    if (t->think_end < 0 || t->call_start < 0 || t->call_end < 0 || t->turn_end < 0 || t->text_end < 0 ||
        t->newline < 0)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the model lacks a token that its chat format needs");
    return MORAINE_OK;
}

static moraine_status compile_json(mr_turn *t, const mr_rules *rules, moraine_error *error) {
    const char *name = rules->schema_name ? rules->schema_name : "the schema";
    json_object *any_object = NULL;
    if (!rules->schema)
        MR_TRY(mr_json_parse(mr_text_of("{\"type\": \"object\"}"), name, &any_object, error));
    moraine_status status = mr_grammar_compile(&t->arena, any_object ? any_object : rules->schema,
                                               MR_STYLE_JSON, name, &t->json, error);
    json_object_put(any_object);
    return status;
}

static uint32_t reasoning_budget(const mr_rules *rules) {
    if (rules->reasoning_budget)
        return rules->reasoning_budget;
    if (rules->max_tokens < 1024)
        return rules->default_budget;
    const uint32_t room = rules->max_tokens - MR_MAX(rules->max_tokens / 4, 512U) - CLOSING_TOKENS;
    return rules->default_budget ? MR_MIN(rules->default_budget, room) : room;
}

static moraine_status take_rules(mr_turn *t, const mr_turn_setup *setup, moraine_error *error) {
    const mr_rules *rules = &setup->rules;
    const mr_prompt *prompt = setup->prompt;
    MR_TRY(mr_stops_make(&t->arena, rules->stops, rules->stop_count, &t->stops, error));
    MR_TRY(mr_tools_make(&t->arena, setup->chat ? setup->chat->tools : NULL, rules, &t->tools, error));
    bool must_call = rules->tool_choice == MR_TOOLS_REQUIRED || rules->tool_choice == MR_TOOLS_NAMED;
    if (rules->json && prompt && prompt->continues && !prompt->thinking)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a JSON format cannot go with a prefilled answer: leave out one of them");
    if (rules->json)
        MR_TRY(compile_json(t, rules, error));
    t->json = must_call ? NULL : t->json;
    t->structured = must_call || rules->json;
    t->may_call = t->tools.count && rules->tool_choice != MR_TOOLS_NONE;
    t->bans_calls = !t->may_call && (t->tools.count || (prompt && prompt->kept_tools));
    t->single_call = rules->single_call || rules->tool_choice == MR_TOOLS_NAMED;
    t->ignore_stop = rules->ignore_stop;
    t->thinks = prompt && prompt->thinking;
    t->budget = t->thinks ? reasoning_budget(rules) : 0;
    return MORAINE_OK;
}

static moraine_status prepare(mr_turn *t, const mr_turn_setup *setup, moraine_error *error) {
    MR_TRY(find_tokens(t, error));
    MR_TRY(take_rules(t, setup, error));
    if (!(t->mask = calloc(t->vocab->words, sizeof *t->mask)) ||
        ((t->json || t->tools.call) && !(t->matcher = mr_matcher_new())))
        return mr_fail_memory(error, "an answer");
    const mr_prompt *prompt = setup->prompt;
    bool thinking = prompt && prompt->thinking;
    t->events = (mr_text_events){.handler = pass_on,
                                 .user = t,
                                 .kind = thinking ? MR_EVENT_REASONING : MR_EVENT_TEXT,
                                 .verbatim = !prompt,
                                 .begun = prompt && prompt->continues};
    t->calls = (mr_call_parser){.tools = &t->tools, .handler = pass_on, .user = t};
    mr_loop_guard_start(&t->loop_guard, t->vocab->model, setup->tokens, setup->rules.max_tokens);
    mr_reply_record_start(&t->record, t->vocab->model, setup);
    if (!thinking)
        start_text(t);
    return MORAINE_OK;
}

moraine_status mr_turn_new(const mr_turn_setup *setup, mr_turn **turn, moraine_error *error) {
    mr_turn *t = calloc(1, sizeof *t);
    if (!t)
        return mr_fail_memory(error, "an answer");
    t->vocab = setup->vocab;
    t->handler = setup->handler;
    t->user = setup->user;
    errno = 0;
    moraine_status status = prepare(t, setup, error);
    if (status == MORAINE_ERROR_ARGUMENT &&
        errno == ENOMEM) /* the compiler takes any lack of room for a limit */
        status = mr_fail_memory(error, "a schema");
    if (status == MORAINE_OK)
        *turn = t;
    else
        mr_turn_free(t);
    return status;
}

void mr_turn_free(mr_turn *turn) {
    if (!turn)
        return;
    mr_reply_record_drop(&turn->record);
    mr_call_parser_free(&turn->calls);
    moraine_tokens_free(&turn->reasoning_calls);
    mr_matcher_free(turn->matcher);
    mr_tools_free(&turn->tools);
    mr_arena_free(&turn->arena);
    free(turn->mask);
    free(turn);
}

const mr_outcome *mr_turn_outcome(const mr_turn *turn) {
    return &turn->outcome;
}
