/* The table of unsupported fields, with a remedy for each.
 *
 * The names are those of the openai 3.76 and anthropic 2.25 SDKs, llama.cpp f5e6915 (server-schema.cpp), vLLM
 * 0.36 and its older guided_ fields (protocol.py), and Ollama (api/types.go).
 *
 * A field of theirs that is neither here nor read elsewhere cannot change an answer: it bears on billing,
 * storage or speed; or it only tunes a field that is here, as `mirostat_tau` does; or it says what to drop
 * from a prompt that is too long, which this server refuses. */
#include "server/api/unsupported.h"

#include "base/numbers.h"

#include <stdio.h>

enum {
    CHATS = MR_IN_CHAT | MR_IN_RESPONSES | MR_IN_MESSAGES,
    BODIES = CHATS | MR_IN_COMPLETIONS,
    SAMPLING = BODIES | MR_IN_OPTIONS,
};

#define SAMPLERS "sample with `temperature`, `top_k`, `top_p`, `min_p` and the penalties"
#define LEAVE_OUT "leave it out"
#define SCHEMA "give a JSON schema instead"
#define STATELESS "this server stores nothing, so send the whole conversation"
#define TEMPLATE "render the prompt yourself, and send it to /v1/completions"
#define PRESENCE NULL

static const struct {
    unsigned sites;
    const char *paths; /* separated by spaces */
    /* Values as JSON, separated by bars; "<0" is any negative number. An empty string, list or object and
     * `false` are neutral too, unless `true` is. With PRESENCE, none is. */
    const char *neutral;
    const char *remedy;
} fields[] = {
    {SAMPLING, "typical_p typ_p tfs_z", "1", SAMPLERS},
    {SAMPLING, "mirostat dry_multiplier xtc_probability dynatemp_range", "0", SAMPLERS},
    {SAMPLING, "top_n_sigma", "0|<0", SAMPLERS},
    {SAMPLING, "adaptive_target", "<0", SAMPLERS},
    {SAMPLING, "min_keep", "0|1", SAMPLERS},
    {SAMPLING, "samplers",
     "\"edskypmxt\"|[\"penalties\", \"dry\", \"top_n_sigma\", \"top_k\", \"typ_p\", \"top_p\", \"min_p\", "
     "\"xtc\", \"temperature\"]",
     "their order is fixed, so " LEAVE_OUT},
    {BODIES, "use_beam_search logit_bias allowed_token_ids bad_words logits_processors watermarking", "",
     SAMPLERS},
    {BODIES, "n n_cmpl best_of", "1", "send a request for each answer"},

    {BODIES, "min_tokens n_indent t_max_predict_ms", "0|<0", "end the answer with `max_tokens` or `stop`"},
    {BODIES, "stop_token_ids repetition_detection output_config.task_budget", "",
     "end the answer with `max_tokens` or `stop`"},
    {BODIES, "include_stop_str_in_output", "", "a stop string is always left out"},
    {BODIES, "truncate_prompt_tokens", "<0", "shorten the prompt yourself"},

    {BODIES,
     "grammar grammar_lazy grammar_triggers guided_grammar guided_regex guided_choice "
     "guided_whitespace_pattern structural_tag "
     "structured_outputs.grammar structured_outputs.regex structured_outputs.choice "
     "structured_outputs.structural_tag structured_outputs.whitespace_pattern "
     "structured_outputs.disable_any_whitespace structured_outputs.disable_additional_properties",
     "", SCHEMA},

    {BODIES, "reasoning_format", "\"auto\"|\"deepseek\"", "reasoning always comes apart from the text"},
    {BODIES, "reasoning.mode", "\"standard\"", "set the effort instead"},
    {BODIES,
     "reasoning.experimental reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag "
     "reasoning_budget_end_tags",
     "", LEAVE_OUT},

    {BODIES,
     "chat_template template generation_prompt chat_template_kwargs.add_vision_id "
     "chat_template_kwargs.chat_template",
     "", TEMPLATE},
    {BODIES, "chat_template_kwargs.continue_final_message", "", "put it at the top of the request"},
    {CHATS, "raw", "", TEMPLATE},
    {CHATS, "chat_template_kwargs.add_generation_prompt", "true", TEMPLATE},
    {CHATS, "parse_tool_calls", "true", TEMPLATE},
    {BODIES,
     "documents personality previous_input_messages suffix input_prefix input_suffix input_extra "
     "chat_template_kwargs.tools chat_template_kwargs.messages chat_template_kwargs.documents",
     "", "put its content into the prompt"},
    {BODIES, "prompt_embeds", "", "send text or token ids"},
    {BODIES | MR_IN_MESSAGE, "images", "", "send each image as a part of a message's `content`"},
    {BODIES, "mm_processor_kwargs media_io_kwargs", "", "the server's options say how images are scaled"},
    {MR_IN_PART, "transformations", "", "change the image before you send it"},

    {BODIES, "previous_response_id conversation context container thread resumption", "", STATELESS},
    {CHATS, "prompt", "", "send the whole conversation as messages, or a bare prompt to /v1/completions"},
    {BODIES, "compaction", PRESENCE, "ask for a summary in a message"},
    {BODIES, "background", "", "keep the connection open for the answer"},
    {BODIES, "prompt_cache_options.prewarm", "", "ask for one token instead"},
    {BODIES, "lora", "", "this server has no adapters"},
    {BODIES, "moderation vllm_xargs kv_transfer_params ec_transfer_params", "", LEAVE_OUT},
    {BODIES, "_debug_render_only", "", "use /apply-template"},

    {BODIES, "functions", "", "use `tools`"},
    {BODIES, "function_call", "\"none\"|\"auto\"", "use `tool_choice`"},
    {BODIES, "mcp_servers", "",
     "this server runs no tools, so declare them in `tools` and run them yourself"},
    {BODIES, "web_search_options", PRESENCE, "this server does not search the web"},
    {MR_IN_MESSAGE, "function_call", "", "use `tool_calls`"},
    {MR_IN_MESSAGE, "tools", "", "put them into the request's `tools`"},

    {BODIES, "modalities", "[\"text\"]", "this server writes only text"},
    {BODIES | MR_IN_MESSAGE, "audio", "", "this server reads and writes no sound"},
    {MR_IN_PART, "citations.enabled", "", "ask for quotations in the prompt"},
    {BODIES, "echo logprob_token_ids post_sampling_probs", "",
     "only the answer comes back, with the model's own log-probabilities of its likeliest tokens"},
    {BODIES, "prompt_logprobs", PRESENCE, "only the answer's tokens have log-probabilities"},
    {BODIES,
     "return_tokens return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text", "",
     "use /tokenize and /apply-template"},
    {MR_IN_TOKENIZE, "return_token_strs", "", "use `with_pieces`"},

    /* What only other routes take. */
    {MR_IN_MESSAGES, "logprobs top_logprobs n_probs", "0", "use /v1/chat/completions"},
    {MR_IN_MESSAGES | MR_IN_COMPLETIONS, "input", "", "use /v1/responses"},
    {MR_IN_RESPONSES | MR_IN_COMPLETIONS, "messages", "", "use /v1/chat/completions"},
    {MR_IN_TOKENIZE, "messages tools", "", "render them with /apply-template first"},
    {MR_IN_COMPLETIONS, "system instructions tools", "",
     "a bare prompt has no template: use /v1/chat/completions"},
    {MR_IN_COMPLETIONS, "tool_choice", "\"none\"|\"auto\"", "use /v1/chat/completions"},
    {MR_IN_COMPLETIONS, "verbosity text.verbosity", "\"medium\"", "use /v1/chat/completions"},
    {MR_IN_COMPLETIONS,
     "reasoning_budget_tokens thinking_budget_tokens thinking_token_budget thinking.budget_tokens", "0|<0",
     "all of a completion is text: use /v1/chat/completions"},
};

/* Takes the first item off a list. */
static mr_text next_item(const char **list, const char *separator) {
    const mr_text item = {*list, strcspn(*list, separator)};
    *list += item.length + ((*list)[item.length] != 0);
    return item;
}

static bool is_empty(const mr_field *field) {
    return mr_field_is(field, json_type_array)    ? !json_object_array_length(field->value)
           : mr_field_is(field, json_type_object) ? !json_object_object_length(field->value)
           : mr_field_is(field, json_type_string)
               ? !json_object_get_string_len(field->value)
               : mr_field_is(field, json_type_boolean) && !json_object_get_boolean(field->value);
}

static bool is_neutral(const mr_field *field, const char *neutral) {
    if (!neutral)
        return false;
    if (is_empty(field))
        return strcmp(neutral, "true") != 0;
    const bool numeric = mr_field_is(field, json_type_int) || mr_field_is(field, json_type_double);
    const double number = numeric ? json_object_get_double(field->value) : 0;
    mr_buffer json = {0};
    if (numeric)
        mr_buffer_add(&json, number < 0 ? "<0" : number == 0 ? "0" : number == 1 ? "1" : "other");
    else if (*neutral)
        mr_json_write(&json, field->value);
    bool found = false;
    while (*neutral && !found)
        found = mr_text_equal(next_item(&neutral, "|"), mr_buffer_text(&json));
    if (json.failed)
        mr_http_error_memory(field->http_error);
    mr_buffer_free(&json);
    return found;
}

static void check(const mr_field *object, char *path, const char *neutral, const char *remedy) {
    char *rest = strchr(path, '.');
    if (rest)
        *rest++ = 0;
    const mr_field field = mr_field_member(object, path);
    if (rest && mr_field_is(&field, json_type_object))
        check(&field, rest, neutral, remedy);
    else if (!rest && field.value && !is_neutral(&field, neutral))
        mr_field_refuse(&field, "is not supported: %s", remedy);
}

void mr_refuse_unsupported(const mr_field *object, mr_field_site site) {
    for (size_t i = 0; i < MR_COUNT(fields) && object->value; i++) {
        for (const char *paths = fields[i].sites & site ? fields[i].paths : ""; *paths;) {
            const mr_text item = next_item(&paths, " ");
            char path[64];
            snprintf(path, sizeof path, "%.*s", (int)item.length, item.data);
            check(object, path, fields[i].neutral, fields[i].remedy);
        }
    }
}
