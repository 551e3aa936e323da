/* Generates the prompts (essays, needle-in-a-haystack records, instructions and tool calls), and grades the
 * responses. */
#include "cli/bench/remote/prompts.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

enum { BLOCK = MR_REMOTE_RECORD_BLOCK, KEYS = 3 };

static const char *const essays[] = {
    "Explain how a valley glacier forms, moves and shapes the land. Write at least 800 words.",
    "Write a Python module with a least-recently-used cache, its unit tests, and notes on the design.",
    "Plan a week's walk through mountains for four people, day by day, with food, gear and risks.",
    "Compare B-trees with log-structured merge trees for a database, in depth and with examples.",
};

static const struct {
    const char *text, *answer;
    bool json;
} instructions[MR_REMOTE_VARIANTS] = {
    {"Reply with exactly this and nothing else: granite and ice", "granite and ice", false},
    {"List the numbers 3, 9, 1 and 7 from largest to smallest, with a comma and a space between them. "
     "Write nothing else.",
     "9, 7, 3, 1", false},
    {"Reply with only a JSON object, without a code fence. Its member \"sum\" is the integer 17 + 25, and "
     "its "
     "member \"even\" is the boolean that says whether that sum is even.",
     "{\"sum\": 42, \"even\": true}", true},
    {"Reply with only a JSON array, without a code fence, of the lengths of the words ice, stone and valley "
     "as integers.",
     "[3, 5, 6]", true},
};

/* `parameters` is a pattern for mr_put. */
static const struct {
    const char *name, *description, *parameters;
} tools[] = {
    {"get_weather", "Get the weather in a city.",
     "'properties': {'city': {'type': 'string'}}, 'required': ['city']"},
    {"add", "Add two integers.",
     "'properties': {'a': {'type': 'integer'}, 'b': {'type': 'integer'}}, 'required': ['a', 'b']"},
    {"set_lamp", "Switch a room's lamp.",
     "'properties': {'room': {'type': 'string'}, 'on': {'type': 'boolean'}}, 'required': ['room', 'on']"},
    {"find_parcel", "Look up a parcel by its code.",
     "'properties': {'code': {'type': 'string'}}, 'required': ['code']"},
};

static const struct {
    const char *text, *name, *arguments;
} tool_calls[MR_REMOTE_VARIANTS] = {
    {"What is the weather in Oslo?", "get_weather", "{\"city\": \"Oslo\"}"},
    {"Use the tool to add 19 and 23, in that order.", "add", "{\"a\": 19, \"b\": 23}"},
    {"Switch off the lamp in the room named attic.", "set_lamp", "{\"room\": \"attic\", \"on\": false}"},
    {"Where is the parcel with the code 40417?", "find_parcel", "{\"code\": \"40417\"}"},
};

static const char *const record_words[][BLOCK] = {
    {"surveyor", "courier", "foreman", "pilot", "ranger", "clerk", "driver", "cook", "guide", "mason",
     "nurse", "porter", "farmer", "welder", "student", "warden"},
    {"counted", "moved", "ordered", "repaired", "weighed", "stored", "sold", "lost", "found", "painted",
     "packed", "tested", "cleaned", "borrowed", "returned", "labelled"},
    {"ropes", "lamps", "crates", "shovels", "maps", "tents", "barrels", "sledges", "radios", "blankets",
     "pumps", "ladders", "boots", "cables", "stoves", "flags"},
    {"bridge", "harbour", "quarry", "summit", "depot", "mill", "lake", "tunnel", "camp", "station", "forest",
     "dam", "pass", "village", "airfield", "lighthouse"},
};
static const char *const vaults[KEYS] = {"amber", "cobalt", "silver"};

/* ---- Requests ---- */

/* For pieces that are known to be short. */
__attribute__((format(printf, 2, 3))) static void add(mr_buffer *out, const char *format, ...) {
    char piece[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    mr_buffer_add(out, piece);
}

/* Six digits, which nothing else in a prompt has. */
static unsigned code_of(const mr_remote_question *q, uint32_t key) {
    return 100000 + 300000 * key + (unsigned)(mr_random_at(q->records + q->variant, key) % 300000);
}

/* The record that a code precedes: at 10, 50 and 90% of the depth, or in the middle of the variant's quarter.
 */
static uint32_t place_of(const mr_remote_question *q, uint32_t key) {
    return q->task == MR_TASK_THREE_KEYS ? q->records * (1 + 4 * key) / 10
                                         : q->records * (1 + 2 * q->variant) / (2 * MR_REMOTE_VARIANTS);
}

/* An odd multiplier makes this a permutation within each block. */
static const char *word_of(const mr_remote_question *q, uint32_t record, uint32_t list) {
    uint64_t random = mr_random_at(q->seed, record / BLOCK * MR_COUNT(record_words) + list);
    return record_words[list][((random | 1) * record + (random >> 32)) % BLOCK];
}

static void add_records(mr_buffer *out, const mr_remote_question *q) {
    for (uint32_t record = 0; record < q->records; record++) {
        for (uint32_t key = 0; key < mr_remote_checks(q->task); key++)
            if (record == place_of(q, key))
                add(out, "The code of the %s vault is %u.\n", vaults[key], code_of(q, key));
        add(out, "Record %05u: the %s %s %u %s at the %s.\n", record + 1, word_of(q, record, 0),
            word_of(q, record, 1), 10 + (unsigned)(mr_random_at(~(uint64_t)q->seed, record) % 90),
            word_of(q, record, 2), word_of(q, record, 3));
    }
    mr_buffer_add(out, q->records ? "\n" : "");
}

static const char *task_text(const mr_remote_question *q) {
    switch (q->task) {
    case MR_TASK_ESSAY:
        return essays[q->variant % MR_COUNT(essays)];
    case MR_TASK_REVIEW:
        return "Write a report of at least 800 words on the work that these records describe.";
    case MR_TASK_THREE_KEYS:
        return "What are the codes of the amber, cobalt and silver vaults? Reply with the three codes only.";
    case MR_TASK_INSTRUCTION:
        return instructions[q->variant].text;
    case MR_TASK_RETRIEVAL:
        return "What is the code of the amber vault? Reply with its six digits and nothing else.";
    default:
        return tool_calls[q->variant].text;
    }
}

static void put_tools(mr_buffer *body) {
    mr_put(body, ", 'tools': [");
    for (size_t i = 0; i < MR_COUNT(tools); i++) {
        MR_PUT(body,
               ", {'type': 'function', 'function': {'name': ?, 'description': ?, 'parameters': {'type': "
               "'object', ",
               tools[i].name, tools[i].description);
        mr_put(body, tools[i].parameters);
        mr_put(body, "}}}");
    }
    mr_put(body, "]");
}

void mr_remote_write_request(mr_buffer *body, const mr_remote_question *question,
                             const mr_remote_params *params, bool stream) {
    mr_buffer prompt = {0};
    add(&prompt, "%012llu is this case's number; ignore it.\n\n",
        (unsigned long long)(question->marker % 1000000000000));
    add_records(&prompt, question);
    mr_buffer_add(&prompt, task_text(question));

    MR_PUT(body, "{'model': ?, 'messages': [{'role': 'user', 'content': ?}]", params->model,
           mr_buffer_text(&prompt));
    MR_PUT(body, ", 'max_tokens': ?, 'seed': ?, 'temperature': 1, 'top_p': 0.95, 'presence_penalty': 0",
           question->max_tokens, question->seed);
    if (question->task == MR_TASK_TOOL)
        put_tools(body);
    if (!params->plain)
        mr_put(body, ", 'top_k': 20, 'min_p': 0, 'repetition_penalty': 1, "
                     "'reasoning_effort': 'xhigh', 'reasoning_budget_tokens': 0, "
                     "'chat_template_kwargs': {'enable_thinking': true, 'preserve_thinking': true}");
    mr_put(body, stream ? ", 'stream': true, 'stream_options': {'include_usage': true}}" : "}");
    body->failed |= prompt.failed;
    mr_buffer_free(&prompt);
}

/* ---- Grading ---- */

uint32_t mr_remote_checks(mr_remote_task task) {
    return task == MR_TASK_THREE_KEYS ? KEYS : task >= MR_TASK_INSTRUCTION;
}

/* Without the thinking that some servers leave in it, and the white space around it. */
static mr_text final_answer(const mr_remote_stream *answer) {
    mr_text text = mr_buffer_text(&answer->content), tag = mr_text_of("</think>");
    const char *end = mr_text_find(text, tag.data);
    if (end)
        text = mr_text_skip(text, (size_t)(end - text.data) + tag.length);
    while (text.length && isspace((unsigned char)text.data[0]))
        text = mr_text_skip(text, 1);
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    return text;
}

/* Types count: 3 is neither 3.0 nor "3". */
static bool is_same_json(mr_text text, const char *expected) {
    json_object *got = NULL, *wanted = NULL;
    bool same = mr_json_parse(text, "", &got, NULL) == MORAINE_OK &&
                mr_json_parse(mr_text_of(expected), "", &wanted, NULL) == MORAINE_OK &&
                json_object_equal(got, wanted);
    json_object_put(got);
    json_object_put(wanted);
    return same;
}

uint32_t mr_remote_grade(const mr_remote_question *question, const mr_remote_stream *answer) {
    mr_text text = final_answer(answer);
    uint32_t variant = question->variant, right = 0;
    if (question->task == MR_TASK_INSTRUCTION)
        return instructions[variant].json ? is_same_json(text, instructions[variant].answer)
                                          : mr_text_is(text, instructions[variant].answer);
    if (question->task == MR_TASK_TOOL)
        return answer->tool_calls == 1 &&
               mr_text_is(mr_buffer_text(&answer->tool_name), tool_calls[variant].name) &&
               is_same_json(mr_buffer_text(&answer->tool_arguments), tool_calls[variant].arguments);
    for (uint32_t key = 0; key < mr_remote_checks(question->task); key++) {
        char code[16];
        snprintf(code, sizeof code, "%u", code_of(question, key));
        right +=
            question->task == MR_TASK_RETRIEVAL ? mr_text_is(text, code) : mr_text_find(text, code) != NULL;
    }
    return right;
}
