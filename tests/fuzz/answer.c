/* What the model writes: reasoning, text and tool calls. The fields are a byte of rules, stop strings between
 * bars, and a script. */
#include "grammar/grammar.h"
#include "play.h"
#include "json/json.h"

#define PARAMETERS                                                                                           \
    "\"parameters\": {\"type\": \"object\", \"required\": [\"s\"], \"properties\": {\"s\": {\"type\": "      \
    "\"string\"},"                                                                                           \
    "\"n\": {\"type\": \"integer\"}, \"b\": {\"type\": [\"boolean\", \"null\"]}, \"e\": {\"enum\": [\"1\", " \
    "2, \"null\"]},"                                                                                         \
    "\"o\": {\"type\": \"object\"}, \"u\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"array\"}]}, "   \
    "\"a\": {}}}"

enum { MOST_STOPS = 4 };

typedef struct stage {
    mr_turn_setup setup;
    mr_text stops[MOST_STOPS];
    mr_message messages[3];
    mr_chat chat;
    mr_prompt prompt;
} stage;

typedef struct take {
    listener heard;
    mr_outcome outcome;
    mr_buffer script; /* of what was really said */
    bool repeatable, strayed;
} take;

static take perform(stage *s, mr_text script, uint64_t cuts) {
    take t = {.repeatable = !s->setup.rules.reasoning_budget};
    mr_turn_setup setup = s->setup;
    setup.handler = listen_to;
    setup.user = &t.heard;
    mr_turn *turn;
    require_ok(mr_turn_new(&setup, &turn, &error));
    player p = {.script = script, .cuts = cuts};
    for (bool going = true; going && mr_turn_outcome(turn)->ending == MR_ENDING_CUT;) {
        const uint64_t *mask = mr_turn_allowed(turn);
        require(!mask || mr_turn_is_constrained(turn));
        const moraine_token token = next_token(&p, mask);
        t.repeatable &= token < 0 || spell_token(token, &t.script);
        going = token >= 0 && mr_turn_push(turn, token);
    }
    mr_turn_finish(turn);
    t.outcome = *mr_turn_outcome(turn);
    t.repeatable &= t.outcome.ending != MR_ENDING_REPETITION;
    t.strayed = p.strayed;
    mr_turn_free(turn);
    return t;
}

static void check_rules(const mr_rules *rules, const take *t) {
    const listener *heard = &t->heard;
    const mr_text text = mr_buffer_text(&heard->text);
    require(t->outcome.ending != MR_ENDING_FAILED && !heard->in_call);
    require(t->outcome.calls == heard->complete_calls);
    require(rules->tool_choice != MR_TOOLS_NONE || !heard->calls);
    require(!(rules->single_call || rules->tool_choice == MR_TOOLS_NAMED) || heard->complete_calls <= 1);
    require(!rules->reasoning_budget || t->outcome.reasoning_tokens <= rules->reasoning_budget + 2);
    for (size_t i = 0; i < rules->stop_count && !heard->calls && !mr_text_find(text, MR_UTF8_REPLACEMENT);
         i++)
        require(!memmem(text.data, text.length, rules->stops[i].data, rules->stops[i].length));
    if (t->outcome.ending != MR_ENDING_DONE)
        return;
    if (rules->tool_choice >= MR_TOOLS_REQUIRED)
        require(heard->complete_calls && !text.length);
    else if (rules->json && !heard->calls)
        require(mr_json_validate(text, MR_ANSWER_DEPTH).type == MR_JSON_OBJECT);
}

/* The answer comes back in the next request, and may then be rendered as the tokens that were sampled. */
static void send_back(stage *s, const listener *heard) {
    mr_tool_call call = {.name = mr_buffer_text(&heard->name)};
    if (heard->last == MR_EVENT_CALL_END)
        require_ok(mr_json_parse(mr_buffer_text(&heard->arguments), "a call", &call.arguments, &error));
    s->messages[1] = (mr_message){.role = MR_ROLE_ASSISTANT,
                                  .content = mr_buffer_text(&heard->text),
                                  .reasoning = mr_buffer_text(&heard->reasoning),
                                  .calls = &call,
                                  .call_count = call.arguments != NULL};
    s->messages[2] = s->messages[0];
    mr_chat chat = s->chat;
    chat.message_count = 3;
    mr_prompt prompt;
    require_ok(mr_prompt_make(pico(), s->setup.memo, &chat, &prompt, &error));
    check_prompt(prompt.tokens.ids, prompt.tokens.count, 0);
    mr_prompt_free(&prompt);
    json_object_put(call.arguments);
}

static void take_free(take *t) {
    listener_free(&t->heard);
    mr_buffer_free(&t->script);
}

/* However the same text is cut into tokens, the answer is the same. */
static void perform_twice(stage *s, mr_text script) {
    take first = perform(s, script, 0);
    check_rules(&s->setup.rules, &first);
    if (s->setup.chat)
        send_back(s, &first.heard);
    if (first.repeatable) {
        take second = perform(s, mr_buffer_text(&first.script), 1 + script.length);
        check_rules(&s->setup.rules, &second);
        require(!second.strayed && second.outcome.ending == first.outcome.ending &&
                second.outcome.stop == first.outcome.stop);
        require(mr_text_equal(mr_buffer_text(&first.heard.log), mr_buffer_text(&second.heard.log)));
        take_free(&second);
    }
    take_free(&first);
}

static uint8_t read_rules(stage *s, mr_text *input) {
    const uint8_t bits = (uint8_t)(take_byte(input) - '0');
    mr_rules *rules = &s->setup.rules;
    *rules = (mr_rules){.single_call = bits & 2,
                        .json = (bits & 24) == 8,
                        .ignore_stop = (bits & 24) == 24,
                        .reasoning_budget = bits & 32 ? 9 : 0,
                        .stops = s->stops};
    for (mr_text lines = take_until(input, 0); lines.length && rules->stop_count < MOST_STOPS;) {
        s->stops[rules->stop_count] = take_until(&lines, '|');
        rules->stop_count += s->stops[rules->stop_count].length > 0;
    }
    s->setup.vocab = pico_vocab();
    return bits;
}

static void answer_chat(mr_text input, const char *tools, mr_tool_choice choice) {
    stage s = {.messages = {{.role = MR_ROLE_USER, .content = mr_text_of("?")},
                            {.role = MR_ROLE_ASSISTANT, .content = mr_text_of("So")}}};
    const uint8_t bits = read_rules(&s, &input);
    const bool prefill = bits & 4 && !s.setup.rules.json;
    s.chat = (mr_chat){.messages = s.messages,
                       .message_count = 1 + prefill,
                       .continue_last = prefill,
                       .effort = bits & 1 ? MR_EFFORT_MEDIUM : MR_EFFORT_NONE};
    if (tools)
        require_ok(mr_json_parse(mr_text_of(tools), "the tools", &s.chat.tools, &error));
    require_ok(mr_token_memo_new(MR_MIB, &s.setup.memo, &error));
    require_ok(mr_prompt_make(pico(), s.setup.memo, &s.chat, &s.prompt, &error));
    s.setup.chat = &s.chat;
    s.setup.prompt = &s.prompt;
    s.setup.rules.tool_choice = choice;
    s.setup.rules.tool_name = mr_text_of("f");
    perform_twice(&s, input);
    mr_prompt_free(&s.prompt);
    mr_token_memo_free(s.setup.memo);
    json_object_put(s.chat.tools);
}

static const char loose_tools[] = "[{\"name\": \"f\", " PARAMETERS "}, {\"name\": \"fg\"}]",
                  strict_tools[] =
                      "[{\"name\": \"f\", \"strict\": true, " PARAMETERS "}, {\"name\": \"fg\"}]";

static void with_tools(mr_text input) {
    answer_chat(input, loose_tools, MR_TOOLS_AUTO);
}

static void with_strict_tools(mr_text input) {
    answer_chat(input, strict_tools, MR_TOOLS_AUTO);
}

static void with_a_choice(mr_text input) {
    const uint8_t choice = 1 + take_byte(&input) % 3;
    answer_chat(input, loose_tools, (mr_tool_choice)choice);
}

static void without_tools(mr_text input) {
    answer_chat(input, NULL, MR_TOOLS_NONE);
}

/* Without rules, a raw completion's text is exactly what was said. */
static void raw(mr_text input) {
    stage s = {0};
    read_rules(&s, &input);
    perform_twice(&s, input);
    s.setup.rules = (mr_rules){.ignore_stop = true};
    take t = perform(&s, input, 1);
    size_t markers = 0;
    for (size_t i = 0; i < input.length; i++)
        markers += input.data[i] > 0 && input.data[i] < 8;
    require(markers || !is_utf8(input) || mr_text_equal(mr_buffer_text(&t.heard.text), input));
    take_free(&t);
}

const fuzz_target answer_target = {
    "answer", {with_tools, with_strict_tools, with_a_choice, without_tools, raw}, .mutations = 500};
