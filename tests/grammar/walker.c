/* The constrained decoder, for test_schemas.py. Each line of input is a case, and gets a line of output:
 *
 *     {"schema": ..., "tool": BOOLEAN, "walks": COUNT, "seed": NUMBER, "texts": [REPLY, ...]}
 *     {"error": MESSAGE}  or  {"events": [EVENTS of each walk, and then of each text]}
 *
 * A walk takes random tokens among those allowed. EVENTS is a scene's log; or null if the walk was too long
 * or the reply refused; or false at a dead end. With "tool" the schema is that of the strict tool `f`. */
#include "base/hash.h"
#include "chat/scene.h"

#include <json-c/json.h>
#include <stdio.h>

enum { MOST_TOKENS = 1500 };

static moraine_token byte_tokens[256], stop_token;

static moraine_token any_of(const uint64_t *mask, const moraine_token *tokens, size_t count,
                            uint64_t random) {
    moraine_token allowed[2048];
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (mask_has(mask, tokens ? tokens[i] : (moraine_token)i))
            allowed[found++] = tokens ? tokens[i] : (moraine_token)i;
    return found ? allowed[random % found] : -1;
}

static moraine_token any_byte_of(const uint64_t *mask, mr_text bytes, uint64_t random) {
    moraine_token tokens[64];
    for (size_t i = 0; i < bytes.length; i++)
        tokens[i] = byte_tokens[(uint8_t)bytes.data[i]];
    return any_of(mask, tokens, bytes.length, random);
}

/* Leans towards what ends things, the more so the longer the walk is. `*closing` is the rest of a tag. */
static moraine_token choose(const uint64_t *mask, size_t position, uint64_t random, const char **closing) {
    uint64_t percent = random % 100, pick = random / 100;
    moraine_token token = -1;
    if (!**closing && percent < 6)
        *closing = "\n</parameter>";
    if (**closing)
        token = any_byte_of(mask, (mr_text){(*closing)++, 1}, 0);
    else if (percent < 14 + position / 4 && percent < 70)
        token = mask_has(mask, stop_token) ? stop_token : any_byte_of(mask, mr_text_of("\"]}"), pick);
    else if (percent < 80 && pick % 3)
        token = any_byte_of(mask, mr_text_of("\"\",,[{\\u\\udD8c-.e01359@:/ntf"), pick / 3);
    if (token < 0)
        *closing = "";
    return token >= 0 ? token : any_of(mask, NULL, moraine_model_describe(pico)->vocabulary, pick);
}

static void walk(scene *s, uint64_t seed) {
    const char *closing = "";
    for (size_t i = 0; i < MOST_TOKENS && mr_turn_outcome(s->turn)->ending == MR_ENDING_CUT; i++)
        mr_turn_push(s->turn, choose(mr_turn_allowed(s->turn), i, mr_random_at(seed, i), &closing));
}

static void recite(scene *s, const char *text, uint64_t seed) {
    moraine_tokens tokens = tokens_of(text, seed);
    assert_ok(moraine_tokens_append(&tokens, &stop_token, 1, &error));
    for (size_t i = 0; i < tokens.count && mask_has(mr_turn_allowed(s->turn), tokens.ids[i]); i++)
        mr_turn_push(s->turn, tokens.ids[i]);
    moraine_tokens_free(&tokens);
}

static void write_events(mr_buffer *out, const scene *s) {
    mr_ending ending = mr_turn_outcome(s->turn)->ending;
    if (ending == MR_ENDING_DONE)
        mr_json_write_string(out, mr_buffer_text(&s->log), true);
    else
        mr_buffer_add(out, ending == MR_ENDING_FAILED ? "false" : "null");
}

static moraine_status run_case(json_object *test, json_object *chat, mr_buffer *out, moraine_error *error) {
    json_object *schema = json_object_object_get(test, "schema"),
                *texts = json_object_object_get(test, "texts");
    mr_rules rules = {.json = true, .schema = schema, .schema_name = "schema"};
    if (json_object_get_boolean(json_object_object_get(test, "tool"))) {
        json_object *tools = loose_json("[{'name': 'f', 'strict': true}]");
        json_object_object_add(json_object_array_get_idx(tools, 0), "parameters", json_object_get(schema));
        json_object_object_add(chat, "tools", tools);
        rules = (mr_rules){.tool_choice = MR_TOOLS_NAMED, .tool_name = mr_text_of("f")};
    }
    size_t walks = json_object_get_uint64(json_object_object_get(test, "walks"));
    uint64_t seed = json_object_get_uint64(json_object_object_get(test, "seed"));
    mr_buffer_add(out, "{\"events\": [");
    for (size_t i = 0; i < walks + mr_json_count(texts); i++) {
        scene s;
        MR_TRY(scene_open(&s, chat, rules, NULL, error));
        if (i < walks)
            walk(&s, mr_random_at(seed, i));
        else
            recite(&s, json_object_get_string(json_object_array_get_idx(texts, i - walks)), i % 3);
        mr_buffer_add(out, i ? ", " : "");
        write_events(out, &s);
        scene_close(&s);
    }
    mr_buffer_add(out, "]}");
    return MORAINE_OK;
}

int main(void) {
    if (scene_set_up(NULL) != 0)
        return 1;
    for (moraine_token token = 0; token < (moraine_token)moraine_model_describe(pico)->vocabulary; token++)
        if (mr_token_text(pico, token).length == 1)
            byte_tokens[(uint8_t)mr_token_text(pico, token).data[0]] = token;
    stop_token = moraine_token_find(pico, "<|im_end|>");
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_object *test, *chat = loose_json("{'messages': [{'role': 'user'}], 'enable_thinking': false}");
        mr_buffer out = {0};
        moraine_error error;
        if (mr_json_parse(mr_text_of(line), "the case", &test, &error) != MORAINE_OK ||
            run_case(test, chat, &out, &error) != MORAINE_OK) {
            out.length = 0;
            mr_buffer_add(&out, "{\"error\": ");
            mr_json_write_string(&out, mr_text_of(error.message), true);
            mr_buffer_add(&out, "}");
        }
        printf("%.*s\n", (int)out.length, out.data);
        fflush(stdout);
        mr_buffer_free(&out);
        json_object_put(test);
        json_object_put(chat);
    }
    free(line);
    return scene_tear_down(NULL);
}
