/* The fields of a request that say how to answer. Every dialect takes the others' names too, as clients mix
 * them. */
#include "base/numbers.h"
#include "chat/document.h"
#include "engine/tokenize.h"
#include "server/query.h"

#include <math.h>

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024 };

static void read_sampling(mr_query *query) {
    const mr_field *body = &query->body;
    mr_wishes *wishes = &query->sampling;
    mr_get_real(body, "temperature", 0, 100, &wishes->temperature);
    mr_get_real(body, "top_p", 0, 1, &wishes->top_p);
    mr_get_real(body, "min_p", 0, 1, &wishes->min_p);
    mr_get_real(body, "presence_penalty", -2, 2, &wishes->presence_penalty);
    mr_get_real(body, "frequency_penalty", -2, 2, &wishes->frequency_penalty);
    mr_get_real(body, "repeat_penalty", 0.01, 100, &wishes->repetition_penalty);
    mr_get_real(body, "repetition_penalty", 0.01, 100, &wishes->repetition_penalty);
    int64_t top_k;
    if (mr_get_whole(body, "top_k", -1, INT32_MAX, &top_k))
        wishes->top_k = (double)MR_MAX(top_k, 0);
    mr_get_whole(body, "seed", INT64_MIN, INT64_MAX, &query->seed);
    mr_get_flag(body, "ignore_eos", &query->rules.ignore_stop);

    int64_t one;
    mr_get_whole(body, "n", 1, 1, &one);
    mr_get_whole(body, "best_of", 1, 1, &one);
    mr_field_forbid(body, "logit_bias", "leave it out");
    mr_field_forbid(body, "grammar", "give a JSON schema instead");
}

static void override(float *value, double wish) {
    if (!isnan(wish))
        *value = (float)wish;
}

moraine_sampling mr_query_sampling(const mr_query *query, bool thinking, uint64_t fresh_seed) {
    const mr_wishes *wishes = &query->sampling;
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    moraine_sampling_recommend(query->setup->model, thinking, &sampling);
    override(&sampling.temperature, wishes->temperature);
    override(&sampling.top_p, wishes->top_p);
    override(&sampling.min_p, wishes->min_p);
    override(&sampling.presence_penalty, wishes->presence_penalty);
    override(&sampling.frequency_penalty, wishes->frequency_penalty);
    override(&sampling.repetition_penalty, wishes->repetition_penalty);
    if (!isnan(wishes->top_k))
        sampling.top_k = (uint32_t)wishes->top_k;
    sampling.seed = query->seed == -1 ? fresh_seed : (uint64_t)query->seed;
    return sampling;
}

static void read_limit(mr_query *query) {
    static const char *const keys[] = {"n_predict", "max_tokens", "max_output_tokens",
                                       "max_completion_tokens"};
    for (size_t i = 0; i < MR_COUNT(keys); i++) {
        mr_field field = mr_field_member(&query->body, keys[i]);
        bool unlimited = mr_field_is(&field, json_type_int) && json_object_get_int64(field.value) == -1;
        if (field.value && !unlimited)
            mr_field_whole(&field, 1, INT64_MAX, &query->max_tokens);
    }
    int64_t most = query->setup->max_new;
    if (most && (!query->max_tokens || query->max_tokens > most))
        query->max_tokens = most;
}

static void add_stop(mr_query *query, const mr_field *field) {
    mr_text stop = mr_field_text(field);
    if (stop.length > MAX_STOP_BYTES)
        mr_field_refuse(field, "has %zu bytes, but may have at most %d", stop.length, MAX_STOP_BYTES);
    if (stop.length)
        mr_list_add(&query->stops, &stop, sizeof stop);
}

static void read_stops(mr_query *query, const char *key) {
    mr_field stops = mr_field_member(&query->body, key);
    if (mr_field_is(&stops, json_type_string)) {
        add_stop(query, &stops);
        return;
    }
    if (mr_field_count(&stops) > MAX_STOPS)
        mr_field_refuse(&stops, "may have at most %d strings", MAX_STOPS);
    for (size_t i = 0; i < mr_field_count(&stops); i++) {
        mr_field stop = mr_field_item(&stops, i);
        add_stop(query, &stop);
    }
}

bool mr_read_effort(mr_query *query, const mr_field *object, const char *key) {
    mr_field field = mr_field_member(object, key);
    if (!field.value)
        return false;
    mr_text name = mr_json_text(field.value);
    query->thinking = !mr_text_is(name, "none") && !mr_text_is(name, "off") && !mr_text_is(name, "minimal");
    if (mr_text_is(name, "max"))
        query->level = MR_EFFORT_XHIGH;
    else if (query->thinking && !mr_effort_parse(name, &query->level))
        mr_field_refuse(&field, "must be none, off, minimal, low, medium, high, xhigh or max");
    return true;
}

static void read_reasoning(mr_query *query) {
    const mr_field *body = &query->body;
    mr_field reasoning = mr_field_member(body, "reasoning"),
             template = mr_field_member(body, "chat_template_kwargs");
    bool enabled = true, preserve = true;
    bool switched = mr_get_flag(&reasoning, "enabled", &enabled);
    switched |= mr_get_flag(body, "enable_thinking", &enabled);
    switched |= mr_get_flag(&template, "enable_thinking", &enabled);
    query->thinking |= switched;
    mr_read_effort(query, &reasoning, "effort");
    mr_read_effort(query, body, "reasoning_effort");
    mr_read_effort(query, &template, "reasoning_effort");
    query->thinking &= enabled;
    bool stated = mr_get_flag(body, "preserve_thinking", &preserve);
    stated |= mr_get_flag(&template, "preserve_thinking", &preserve);
    query->chat.forget_reasoning = !preserve;
    query->chat.keep_reasoning = stated && preserve;

    int64_t budget;
    if (mr_get_whole(body, "reasoning_budget_tokens", -1, INT32_MAX, &budget) ||
        mr_get_whole(body, "thinking_budget_tokens", -1, INT32_MAX, &budget))
        query->rules.reasoning_budget = budget > 0 ? (uint32_t)budget : UINT32_MAX;
}

static void read_cache(mr_query *query) {
    bool cached = true;
    mr_get_flag(&query->body, "cache_prompt", &cached);
    query->chat.no_cache = !cached;
    query->chat.cache_salt = mr_get_text(&query->body, "cache_salt");
    query->chat.session = mr_get_text(&query->body, "prompt_cache_key");
}

void mr_read_settings(mr_query *query) {
    const mr_field *body = &query->body;
    mr_field stream_options = mr_field_member(body, "stream_options");
    mr_get_text(body, "model");
    mr_get_flag(body, "stream", &query->stream);
    mr_get_flag(&stream_options, "include_usage", &query->usage_apart);
    mr_get_flag(body, "return_progress", &query->progress);
    read_sampling(query);
    read_limit(query);
    read_stops(query, "stop");
    read_stops(query, "stop_sequences");
    read_reasoning(query);
    read_cache(query);
    json_object *schema = mr_get_object(body, "json_schema");
    if (schema) {
        query->rules.json = true;
        query->rules.schema = schema;
        query->rules.schema_name = "json_schema";
    }
}

void mr_read_format(mr_query *query, const mr_field *format, const char *name) {
    if (!format->value)
        return;
    mr_field type = mr_field_member(format, "type"), inner = mr_field_member(format, "json_schema");
    mr_text kind = mr_json_text(type.value);
    if (mr_text_is(kind, "text"))
        return;
    const mr_field *holder = inner.value ? &inner : format;
    query->rules.json = true;
    query->rules.schema = mr_get_object(holder, "schema");
    query->rules.schema_name = name;
    if (!mr_text_is(kind, "json_schema") && !mr_text_is(kind, "json_object"))
        mr_field_refuse(&type, "must be text, json_object or json_schema");
    if (mr_text_is(kind, "json_schema") && !query->rules.schema)
        mr_field_refuse(holder, "has no `schema`");
}

static void read_piece(const moraine_model *model, const mr_field *field, bool special,
                       moraine_tokens *tokens) {
    moraine_error error;
    int64_t id;
    if (mr_field_is(field, json_type_string)) {
        mr_text text = mr_json_text(field->value);
        mr_fault_check(field->fault,
                       mr_tokenize_within(model, text, special, MR_MOST_COUNTED, tokens, &error), &error);
    } else if (mr_field_whole(field, 0, moraine_model_describe(model)->vocabulary - 1, &id)) {
        mr_fault_check(field->fault,
                       moraine_tokens_append(tokens, &(moraine_token){(moraine_token)id}, 1, &error), &error);
    }
}

void mr_read_tokens(const moraine_model *model, const mr_field *field, bool special, moraine_tokens *tokens) {
    if (mr_field_is(field, json_type_string)) {
        read_piece(model, field, special, tokens);
        return;
    }
    if (!mr_field_is(field, json_type_array))
        mr_field_refuse(field, "must be a string or a list of token ids");
    for (size_t i = 0; i < mr_field_count(field); i++) {
        mr_field item = mr_field_item(field, i);
        read_piece(model, &item, special, tokens);
    }
}
