/* A request's generation settings: sampling, token limits, stop strings, response formats, logprobs and
 * caching. Every API takes the others' names too, as clients mix them. */
#include "base/numbers.h"
#include "server/api/logprobs.h"
#include "server/api/query.h"

#include <math.h>

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024 };

/* `body` is the request's, or Ollama's `options`. */
static void read_sampling(mr_query *query, const mr_field *body) {
    mr_sampling_overrides *overrides = &query->sampling;
    mr_get_real(body, "temperature", 0, 100, &overrides->temperature);
    mr_get_real(body, "top_p", 0, 1, &overrides->top_p);
    mr_get_real(body, "min_p", 0, 1, &overrides->min_p);
    mr_get_real(body, "presence_penalty", -2, 2, &overrides->presence_penalty);
    mr_get_real(body, "frequency_penalty", -2, 2, &overrides->frequency_penalty);
    mr_get_real(body, "repeat_penalty", 0.01, 100, &overrides->repetition_penalty);
    mr_get_real(body, "repetition_penalty", 0.01, 100, &overrides->repetition_penalty);
    int64_t top_k;
    if (mr_get_integer(body, "top_k", -1, INT32_MAX, &top_k))
        overrides->top_k = (double)MR_MAX(top_k, 0);
    mr_get_integer(body, "seed", INT64_MIN, INT64_MAX, &query->seed);
    mr_get_flag(body, "ignore_eos", &query->rules.ignore_stop);
}

/* The penalties have no window here. */
static void read_penalty_window(mr_query *query, const mr_field *object) {
    mr_sampling_overrides *overrides = &query->sampling;
    const mr_field field = mr_field_member(object, "repeat_last_n");
    int64_t window;
    if (!field.value || !mr_field_integer(&field, -1, INT32_MAX, &window))
        return;
    if (window == 0) {
        overrides->presence_penalty = overrides->frequency_penalty = 0;
        overrides->repetition_penalty = 1;
    } else if (window > 0 &&
               (fabs(overrides->presence_penalty) > 0 || fabs(overrides->frequency_penalty) > 0 ||
                fabs(overrides->repetition_penalty - 1) > 0)) { /* false for NAN */
        mr_field_refuse(&field, "is not supported: a penalty has no window here, so leave it out or send -1");
    }
}

static void override(float *value, double requested) {
    if (!isnan(requested))
        *value = (float)requested;
}

moraine_sampling mr_query_sampling(const mr_query *query, bool thinking, uint64_t fresh_seed) {
    const mr_sampling_overrides *overrides = &query->sampling;
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    moraine_sampling_recommend(query->defaults->model, thinking, &sampling);
    override(&sampling.temperature, overrides->temperature);
    override(&sampling.top_p, overrides->top_p);
    override(&sampling.min_p, overrides->min_p);
    override(&sampling.presence_penalty, overrides->presence_penalty);
    override(&sampling.frequency_penalty, overrides->frequency_penalty);
    override(&sampling.repetition_penalty, overrides->repetition_penalty);
    if (!isnan(overrides->top_k))
        sampling.top_k = (uint32_t)overrides->top_k;
    sampling.seed = query->seed == -1 ? fresh_seed : (uint64_t)query->seed;
    return sampling;
}

static void read_limit(mr_query *query, const mr_field *object, const char *key) {
    const mr_field field = mr_field_member(object, key);
    const int64_t number = mr_field_is(&field, json_type_int) ? json_object_get_int64(field.value) : 0;
    if (field.value && number != -1 && number != -2) /* no limit, and until the context is full */
        mr_field_integer(&field, 1, INT64_MAX, &query->max_tokens);
}

static void read_limits(mr_query *query, const mr_field *options) {
    static const char *const keys[] = {"num_predict", "n_predict", "max_tokens", "max_output_tokens",
                                       "max_completion_tokens"};
    read_limit(query, options, "num_predict");
    for (size_t i = 0; i < MR_COUNT(keys); i++)
        read_limit(query, &query->body, keys[i]);
    int64_t limit = query->defaults->max_new;
    if (limit && (!query->max_tokens || query->max_tokens > limit))
        query->max_tokens = limit;
}

static void add_stop(mr_query *query, const mr_field *field) {
    mr_text stop = mr_field_text(field);
    if (stop.length > MAX_STOP_BYTES)
        mr_field_refuse(field, "has %zu bytes, but may have at most %d", stop.length, MAX_STOP_BYTES);
    if (stop.length)
        mr_list_add(&query->stops, &stop, sizeof stop);
}

static void read_stops(mr_query *query, const mr_field *object, const char *key) {
    mr_field stops = mr_field_member(object, key);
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

/* ---- JSON formats ---- */

/* Without a schema, any object. `name` outlives the query. */
static void require_json(mr_query *query, const mr_field *field, json_object *schema, const char *name) {
    mr_rules *rules = &query->rules;
    if (schema && rules->schema && !json_object_equal(schema, rules->schema))
        mr_field_refuse(field, "differs from `%s`: give one schema", rules->schema_name);
    if (schema || !rules->json) {
        rules->schema = schema;
        rules->schema_name = name;
    }
    rules->json = true;
}

/* A schema, or its text. */
static void read_schema(mr_query *query, const mr_field *object, const char *key, const char *name) {
    const mr_field field = mr_field_member(object, key);
    if (!mr_field_is(&field, json_type_string)) {
        if (mr_get_object(object, key))
            require_json(query, &field, field.value, name);
        return;
    }
    mr_buffer text = {0};
    mr_buffer_append(&text, mr_json_text(field.value));
    if (!text.length && !text.failed)
        return;
    json_object *schema = mr_query_keep(query, name, &text);
    if (json_object_is_type(schema, json_type_object))
        require_json(query, &field, schema, name);
    else
        mr_field_refuse(&field, "must be a JSON schema");
}

/* An object with `type`, and for a JSON schema `schema` or `json_schema.schema`. */
static void read_format(mr_query *query, const mr_field *object, const char *key, const char *name) {
    const mr_field format = mr_field_member(object, key), type = mr_field_member(&format, "type"),
                   inner = mr_field_member(&format, "json_schema");
    const mr_text kind = mr_json_text(type.value);
    if (!format.value || mr_text_is(kind, "text"))
        return;
    const mr_field *holder = inner.value ? &inner : &format;
    json_object *schema = mr_get_object(holder, "schema");
    if (!mr_text_is(kind, "json_schema") && !mr_text_is(kind, "json_object"))
        mr_field_refuse(&type, "must be text, json_object or json_schema");
    if (mr_text_is(kind, "json_schema") && !schema)
        mr_field_refuse(holder, "has no `schema`");
    require_json(query, &format, schema, name);
}

static void read_formats(mr_query *query) {
    const mr_field *body = &query->body;
    const mr_field text = mr_field_member(body, "text"), config = mr_field_member(body, "output_config"),
                   structured = mr_field_member(body, "structured_outputs"),
                   ollama = mr_field_member(body, "format");
    read_format(query, body, "response_format", "response_format");
    read_format(query, &text, "format", "text.format");
    read_format(query, body, "output_format", "output_format");
    read_format(query, &config, "format", "output_config.format");
    read_schema(query, body, "json_schema", "json_schema");
    read_schema(query, body, "guided_json", "guided_json");
    read_schema(query, &structured, "json", "structured_outputs.json");
    bool any_object = false;
    if (mr_get_flag(&structured, "json_object", &any_object) && any_object)
        require_json(query, &structured, NULL, "structured_outputs");
    if (mr_text_is(mr_json_text(ollama.value), "json"))
        require_json(query, &ollama, NULL, "format");
    else if (mr_json_text(ollama.value).length)
        mr_field_refuse(&ollama, "must be json or a JSON schema");
    else
        read_schema(query, body, "format", "format");
}

/* ---- The rest ---- */

/* `logprobs` is a flag, or the number of top log-probabilities. */
static void read_logprobs(mr_query *query) {
    const mr_field *body = &query->body, logprobs = mr_field_member(body, "logprobs");
    if (mr_field_is(&logprobs, json_type_boolean))
        mr_get_flag(body, "logprobs", &query->logprobs);
    else
        query->logprobs = mr_get_integer(body, "logprobs", 0, MR_MAX_TOP_LOGPROBS, &query->top_logprobs);
    static const char *const keys[] = {"top_logprobs", "n_probs"};
    for (size_t i = 0; i < MR_COUNT(keys); i++) {
        int64_t top_logprobs = 0;
        mr_get_integer(body, keys[i], 0, MR_MAX_TOP_LOGPROBS, &top_logprobs);
        query->top_logprobs = MR_MAX(query->top_logprobs, top_logprobs);
    }
    query->logprobs |= query->top_logprobs > 0;
}

/* A last message of the assistant is continued, unless the request says otherwise. A JSON format describes a
 * whole answer, so beside one only Messages, which always continues, does so by default. */
static void read_continuation(mr_query *query, mr_field_site site) {
    const mr_field opens = mr_field_member(&query->body, "add_generation_prompt");
    bool continues = false, opens_answer = true;
    const bool chosen = mr_get_flag(&query->body, "continue_final_message", &continues);
    mr_get_flag(&query->body, "add_generation_prompt", &opens_answer);
    if (!opens_answer && !continues)
        mr_field_refuse(&opens, "can be false only with `continue_final_message`");
    query->chat.continue_last =
        chosen ? continues : site == MR_IN_MESSAGES || (!opens.value && !query->rules.json);
}

/* Any name is served, and echoed: a client that sees another takes the answer for another model's, and strips
 * its thinking from the history. Every chunk repeats the name, hence the limit. */
static void read_model_name(mr_query *query) {
    enum { MAX_BYTES = 512 };
    const mr_text name = mr_get_text(&query->body, "model");
    query->model_name =
        name.length && name.length <= MAX_BYTES ? name : mr_text_of(query->defaults->model_name);
}

static void read_cache(mr_query *query) {
    bool cached = true;
    mr_get_flag(&query->body, "cache_prompt", &cached);
    query->chat.no_cache = !cached;
    query->chat.cache_salt = mr_get_text(&query->body, "cache_salt");
    query->chat.session = mr_get_text(&query->body, "prompt_cache_key");
}

void mr_query_scope(const mr_query *query, moraine_request *request) {
    request->cache_salt = query->chat.cache_salt.data;
    request->cache_salt_bytes = query->chat.cache_salt.length;
    request->no_cache = query->chat.no_cache;
    request->untrusted = !request->cache_salt_bytes;
}

void mr_read_settings(mr_query *query, mr_field_site site) {
    const mr_field *body = &query->body;
    const mr_field stream_options = mr_field_member(body, "stream_options"),
                   options = mr_field_member(body, "options");
    mr_refuse_unsupported(body, site);
    mr_refuse_unsupported(&options, MR_IN_OPTIONS);
    read_model_name(query);
    mr_get_flag(body, "stream", &query->stream);
    mr_get_flag(&stream_options, "include_usage", &query->include_usage);
    mr_get_flag(body, "return_progress", &query->progress);
    read_sampling(query, &options);
    read_sampling(query, body);
    read_penalty_window(query, &options);
    read_penalty_window(query, body);
    read_limits(query, &options);
    read_stops(query, body, "stop");
    read_stops(query, body, "stop_sequences");
    read_stops(query, &options, "stop");
    mr_read_thinking(query, site);
    read_formats(query);
    read_cache(query);
    if (site != MR_IN_MESSAGES)
        read_logprobs(query);
    if (site != MR_IN_COMPLETIONS)
        read_continuation(query, site);
}

static void read_piece(const moraine_model *model, const mr_field *field, bool special,
                       moraine_tokens *tokens) {
    moraine_error error;
    int64_t id;
    if (mr_field_is(field, json_type_string)) {
        mr_text text = mr_json_text(field->value);
        mr_http_error_check(field->http_error,
                            moraine_tokenize_within(model, text.data, text.length, special,
                                                    MR_MAX_COUNTED_TOKENS, tokens, &error),
                            &error);
    } else if (mr_field_integer(field, 0, moraine_model_describe(model)->vocabulary - 1, &id)) {
        mr_http_error_check(field->http_error,
                            moraine_tokens_append(tokens, &(moraine_token){(moraine_token)id}, 1, &error),
                            &error);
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
