/* JSON, its schemas and their patterns. */
#include "base/hash.h"
#include "grammar/dfa.h"
#include "play.h"
#include "validate.h"
#include "json/json.h"

#include <json-c/json_tokener.h>

static void check_document(json_object *schema, mr_text text) {
    json_object *value;
    require_ok(mr_json_parse(text, "the answer", &value, &error));
    require(mr_text_find(text, "\\u0000") || may_fit(schema, value)); /* json-c ends a name at a zero */
    json_object_put(value);
}

/* Whatever the masks allow can be finished, and then fits the schema. */
static void walk(mr_turn_setup setup, json_object *schema, mr_text script) {
    listener heard = {0};
    setup.vocab = pico_vocab();
    setup.handler = listen_to;
    setup.user = &heard;
    mr_turn *turn;
    moraine_error error = {0};
    if (!accepted(mr_turn_new(&setup, &turn, &error), &error))
        return;
    const mr_outcome *outcome = mr_turn_outcome(turn);
    player p = {.script = script, .cuts = mr_hash_bytes(script.data, script.length), .ad_lib = 60};
    for (moraine_token token;
         outcome->ending == MR_ENDING_CUT && (token = next_token(&p, mr_turn_allowed(turn))) >= 0;)
        mr_turn_push(turn, token);
    mr_turn_finish(turn);
    require(outcome->ending != MR_ENDING_FAILED);
    if (outcome->ending == MR_ENDING_DONE && (!setup.chat || outcome->calls))
        check_document(schema, mr_buffer_text(setup.chat ? &heard.arguments : &heard.text));
    mr_turn_free(turn);
    listener_free(&heard);
}

/* A schema, and a script. */
static void as_format(mr_text input) {
    json_object *schema;
    if (mr_json_parse(take_until(&input, 0), "the schema", &schema, NULL) == MORAINE_OK && schema)
        walk((mr_turn_setup){.rules = {.json = true, .schema = schema}}, schema, input);
    json_object_put(schema);
}

static void as_tool(mr_text input) {
    json_object *schema;
    if (mr_json_parse(take_until(&input, 0), "the schema", &schema, NULL) != MORAINE_OK || !schema)
        return;
    mr_chat chat = {0};
    require_ok(
        mr_json_parse(mr_text_of("[{\"name\": \"f\", \"strict\": true}]"), "a tool", &chat.tools, &error));
    json_object_object_add(json_object_array_get_idx(chat.tools, 0), "parameters", schema);
    walk((mr_turn_setup){.chat = &chat,
                         .prompt = &(mr_prompt){.thinking = false},
                         .rules = {.tool_choice = MR_TOOLS_NAMED, .tool_name = mr_text_of("f")}},
         schema, input);
    json_object_put(chat.tools);
}

/* ---- Patterns ---- */

static bool accepts(const mr_dfa *dfa, mr_text text) {
    uint32_t state = 0;
    while (text.length) {
        int32_t code;
        text = mr_text_skip(text, mr_utf8_next(text, &code));
        const uint32_t next = mr_dfa_next(dfa, state, mr_dfa_class(dfa, (uint32_t)code));
        require(next < dfa->state_count && dfa->distance[state] <= dfa->distance[next] + 1);
        state = next;
    }
    return dfa->distance[state] == 0;
}

/* A pattern, and texts. */
static void as_pattern(mr_text input) {
    static mr_regex regex;
    regex.entry = regex.last_step = regex.range_count = 0;
    regex.steps[0] = (mr_regex_step){0};
    const mr_text pattern = take_until(&input, 0);
    mr_arena arena = {.work = 39800000}; /* giving up takes a second otherwise */
    const mr_dfa *dfa = mr_regex_add(&regex, pattern) ? NULL : mr_dfa_make(&arena, &regex);
    while (dfa && input.length) {
        const mr_text text = take_until(&input, 0);
        require(!is_utf8(text) || second_opinion(pattern, text) != (accepts(dfa, text) ? NOT_FOUND : FOUND));
    }
    mr_arena_free(&arena);
}

/* ---- JSON ---- */

/* json-c's own parser has other ways with surrogates, and with integers beyond 64 bits. */
static void compare_trees(json_object *ours, mr_text text) {
    char *string = string_of(text);
    bool comparable = !strstr(string, "\\ud") && !strstr(string, "\\uD");
    for (const char *at = string; *at; at++)
        comparable &= strspn(at, "0123456789") < 19;
    json_tokener *tokener = json_tokener_new_ex(130);
    json_object *theirs = json_tokener_parse_ex(tokener, string, -1);
    require(!comparable || json_object_equal(ours, theirs));
    json_object_put(theirs);
    json_tokener_free(tokener);
    free(string);
}

/* What we write is JSON and reads back the same, and an integer keeps all its digits. */
static void as_json(mr_text input) {
    json_object *value, *again;
    moraine_error error = {0};
    const mr_json_scan syntax = mr_json_validate(input, 128);
    require(syntax.stopped <= input.length);
    if (!accepted(mr_json_parse(input, "the text", &value, &error), &error)) {
        require(!syntax.type);
        return;
    }
    compare_trees(value, input);
    mr_buffer written = {0};
    mr_json_write(&written, value);
    require_ok(mr_json_parse(mr_buffer_text(&written), "what was written", &again, &error));
    require(json_object_equal(value, again));
    require(syntax.type != MR_JSON_INTEGER || memmem(input.data, input.length, written.data, written.length));
    mr_buffer_free(&written);
    json_object_put(value);
    json_object_put(again);
}

const fuzz_target schema_target = {"schema", {as_format, as_tool, as_pattern, as_json}, .mutations = 1000};
