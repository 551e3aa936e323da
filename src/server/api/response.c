/* Collecting a task's output into parts, and the pieces of JSON that several APIs share. */
#include "server/api/response.h"

#include "server/api/rates.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- From a task's output to parts ---- */

static mr_content_part *open_part(const mr_response *response) {
    size_t count = mr_part_count(response);
    return count && !mr_part_at(response, count - 1)->closed ? mr_part_at(response, count - 1) : NULL;
}

/* A custom tool's input is free text, which a client could not tell from a complete one if it were cut off.
 * A search's arguments have no events of their own. So these calls are shown only once they have ended. */
static bool is_held(const mr_response *response, const mr_content_part *part) {
    if (part->kind != MR_PART_CALL || part->closed)
        return false;
    const mr_request_tool tool = mr_part_tool(response, part);
    return tool.custom || tool.search;
}

static void show_opening(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    if (response->query->stream && response->api->open && !is_held(response, part))
        response->api->open(response, part, out);
}

static void show_text(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                      mr_buffer *out) {
    if (response->query->stream && text.length && !is_held(response, part))
        response->api->delta(response, part, text, first_logprob, out);
}

/* If the model gave no `input`, the client gets the arguments that it did give, and can complain of them. */
static void unwrap_input(mr_response *response, mr_content_part *part) {
    json_object *arguments = NULL;
    response->failed |=
        mr_json_parse(mr_buffer_text(&part->text), "a call", &arguments, NULL) == MORAINE_ERROR_MEMORY;
    mr_text input = mr_json_text(json_object_object_get(arguments, "input"));
    if (input.data) {
        part->text.length = 0;
        mr_buffer_append(&part->text, input);
    }
    json_object_put(arguments);
}

static void free_part(mr_content_part *part) {
    mr_buffer_free(&part->text);
    mr_buffer_free(&part->name);
}

void mr_response_close_part(mr_response *response, bool cut, mr_buffer *out) {
    mr_content_part *part = open_part(response);
    if (!part)
        return;
    bool held = is_held(response, part);
    response->lost_call |= cut && part->kind == MR_PART_CALL;
    if (held && cut) {
        free_part(part);
        response->parts.length -= sizeof *part;
        response->calls--;
        return;
    }
    part->closed = true;
    part->cut = cut;
    if (held) {
        if (mr_part_tool(response, part).custom)
            unwrap_input(response, part);
        show_opening(response, part, out);
        show_text(response, part, mr_buffer_text(&part->text), part->end_logprob, out);
    }
    if (response->query->stream && response->api->close)
        response->api->close(response, part, out);
}

/* NULL if RAM has run out. */
static mr_content_part *start_part(mr_response *response, mr_part_kind kind, mr_text name, mr_buffer *out) {
    mr_response_close_part(response, false, out);
    mr_content_part part = {.kind = kind,
                            .index = (uint32_t)mr_part_count(response),
                            .call = response->calls,
                            .first_logprob = response->placed_logprobs,
                            .end_logprob = response->placed_logprobs};
    response->calls += kind == MR_PART_CALL;
    mr_list_add(&response->parts, &part, sizeof part);
    mr_content_part *added = open_part(response);
    if (added) {
        mr_buffer_append(&added->name, name);
        response->failed |= added->name.failed;
        show_opening(response, added, out);
    }
    return added;
}

static void add_text(mr_response *response, mr_part_kind kind, mr_text text, mr_buffer *out) {
    mr_content_part *part = open_part(response);
    if (!part || part->kind != kind)
        part = start_part(response, kind, (mr_text){0}, out);
    if (!part)
        return;
    size_t first_logprob = response->placed_logprobs;
    part->end_logprob = response->placed_logprobs = MR_LENGTH(response->token_logprobs, mr_logprobs);
    mr_buffer_append(&part->text, text);
    response->failed |= part->text.failed;
    show_text(response, part, text, first_logprob, out);
}

static void add_event(mr_response *response, const mr_chat_event *event, mr_buffer *out) {
    if (event->kind != MR_EVENT_TEXT) /* only the text's tokens have logprobs */
        response->token_logprobs.length = response->placed_logprobs * sizeof(mr_logprobs);
    if (event->kind == MR_EVENT_REASONING && response->query->hide_reasoning &&
        !response->api->hidden_as_blob)
        return;
    if (event->kind == MR_EVENT_CALL)
        start_part(response, MR_PART_CALL, event->text, out);
    else if (event->kind == MR_EVENT_CALL_END || event->kind == MR_EVENT_CALL_CUT)
        mr_response_close_part(response, event->kind == MR_EVENT_CALL_CUT, out);
    else if (event->kind == MR_EVENT_ARGUMENTS)
        add_text(response, MR_PART_CALL, event->text, out);
    else
        add_text(response, event->kind == MR_EVENT_TEXT ? MR_PART_TEXT : MR_PART_REASONING, event->text, out);
}

/* The newlines before a chat's text are markup. */
static bool is_markup(const mr_response *response, moraine_token token) {
    const mr_content_part *part = open_part(response);
    if (response->query->raw || (part && part->kind == MR_PART_TEXT))
        return false;
    mr_text text = mr_response_token(response, token);
    while (text.length && text.data[0] == '\n')
        text = mr_text_skip(text, 1);
    return !text.length;
}

void mr_response_add(mr_response *response, const mr_task_output *output, mr_buffer *out) {
    if (output->kind == MR_OUTPUT_EVENT)
        add_event(response, &output->event, out);
    else if (output->kind == MR_OUTPUT_PROGRESS)
        response->api->progress(response, &output->progress, out);
    else if (!is_markup(response, output->logprobs.chosen.token))
        mr_list_add(&response->token_logprobs, &output->logprobs, sizeof output->logprobs);
    response->failed |= response->parts.failed || response->token_logprobs.failed;
}

void mr_response_add_empty_delta(mr_response *response, mr_buffer *out) {
    const mr_part_kind likely =
        response->thinks && !mr_part_count(response) ? MR_PART_REASONING : MR_PART_TEXT;
    const mr_content_part *part = open_part(response);
    part = part ? part : start_part(response, likely, (mr_text){0}, out);
    response->failed |= !part;
    if (part && !is_held(response, part))
        response->api->delta(response, part, mr_text_of(""), part->end_logprob, out);
}

void mr_response_free(mr_response *response) {
    for (size_t i = 0; i < mr_part_count(response); i++)
        free_part(mr_part_at(response, i));
    mr_buffer_free(&response->parts);
    mr_buffer_free(&response->token_logprobs);
}

/* ---- For APIs ---- */

mr_id mr_response_id(const mr_response *response, const char *prefix, const mr_content_part *part) {
    mr_id id;
    snprintf(id.text, sizeof id.text, "%s%016" PRIx64 "%08" PRIx32, prefix, response->query->chat.answer_id,
             part ? part->index + 1 : 0);
    return id;
}

mr_text mr_response_token(const mr_response *response, moraine_token token) {
    mr_text text = mr_token_text(response->query->defaults->model, token);
    return text.length ? text : mr_text_of("");
}

void mr_put_arguments(const mr_content_part *part, bool done, mr_buffer *out) {
    mr_buffer_append(out, done ? mr_buffer_text(&part->text) : mr_text_of("{}"));
}

void mr_open_event(const char *name, mr_buffer *out) {
    mr_buffer_add(out, "event: ");
    mr_buffer_add(out, name);
    MR_PUT(out, "\ndata: {'type':?", name);
}

void mr_close_event(mr_buffer *out) {
    mr_put(out, "}\n\n");
}

void mr_put_bytes(mr_text text, mr_buffer *out) {
    mr_put(out, "[");
    for (size_t i = 0; i < text.length; i++)
        MR_PUT(out, ",?", (uint8_t)text.data[i]);
    mr_put(out, "]");
}

/* The names up to `draft_n_accepted` are those of llama.cpp's server, which scripts already read. */
void mr_put_timings(const mr_response *response, mr_buffer *out) {
    const moraine_result *result = &response->result;
    size_t prefilled = result->prompt_tokens - result->reused_tokens, decoded = result->generated_tokens;
    double prefill_seconds = result->prompt_seconds, decode_seconds = result->generate_seconds;
    MR_PUT(out,
           ",'timings':{'cache_n':?,'prompt_n':?,'prompt_ms':?,'prompt_per_token_ms':?,'prompt_per_second':?",
           result->reused_tokens, prefilled, prefill_seconds * 1e3,
           mr_per(prefill_seconds * 1e3, (double)prefilled), mr_per((double)prefilled, prefill_seconds));
    MR_PUT(out, ",'predicted_n':?,'predicted_ms':?,'predicted_per_token_ms':?,'predicted_per_second':?",
           decoded, decode_seconds * 1e3, mr_per(decode_seconds * 1e3, (double)decoded),
           mr_per((double)decoded, decode_seconds));
    MR_PUT(out,
           ",'draft_n':?,'draft_n_accepted':?,'wait_ms':?,'hit_rate':?,'expert_file_reads':?,'known_n':?",
           result->drafts, result->drafts_accepted, result->wait_seconds * 1e3,
           mr_hit_rate(result->expert_hits, result->expert_misses), result->expert_file_reads,
           result->known_tokens);
    if (!response->query->raw && result->known_tokens < result->prompt_tokens)
        MR_PUT(out, ",'diverged_at_message':?", response->diverged_at);
    mr_put(out, "}");
}

/* Leaves the object open. */
static void put_candidate(const mr_response *response, mr_token_logprob candidate, mr_buffer *out) {
    mr_text text = mr_response_token(response, candidate.token);
    MR_PUT(out, ",{'token':?,'logprob':?,'bytes':", text, candidate.logprob);
    mr_put_bytes(text, out);
}

void mr_put_logprobs(const mr_response *response, size_t first, size_t end, mr_buffer *out) {
    for (size_t i = first; i < end; i++) {
        const mr_logprobs *logprobs = mr_logprobs_at(response, i);
        put_candidate(response, logprobs->chosen, out);
        mr_put(out, ",'top_logprobs':[");
        for (size_t r = 0; r < logprobs->top_count; r++) {
            put_candidate(response, logprobs->top_logprobs[r], out);
            mr_put(out, "}");
        }
        mr_put(out, "]}");
    }
}
