/* OpenAI's Completions: a prompt without a template, and all of the answer as text. */
#include "server/api/chunks.h"

static void read_request(mr_query *query) {
    const mr_field *body = &query->body;
    query->raw = true;
    mr_read_settings(query, MR_IN_COMPLETIONS);

    mr_field list = mr_field_member(body, "prompt"), prompt = list;
    if (mr_field_is(&list, json_type_array) && mr_field_count(&list)) {
        mr_field first = mr_field_item(&list, 0);
        if (mr_field_is(&first, json_type_string) || mr_field_is(&first, json_type_array))
            prompt = first;
        if (prompt.value != list.value && mr_field_count(&list) > 1)
            mr_field_refuse(&list, "holds several prompts: send a request for each");
    }
    mr_read_tokens(query->defaults->model, &prompt, true, &query->tokens);
    if (!query->tokens.count)
        mr_field_refuse(&prompt, "is empty");
}

static size_t count_characters(mr_text text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += (text.data[i] & 0xc0) != 0x80;
    return count;
}

/* `*offset` counts the answer's characters. */
static void put_logprobs(const mr_response *response, size_t first, size_t end, uint64_t *offset,
                         mr_buffer *out) {
    if (!response->query->logprobs)
        return;
    mr_put(out, ",'logprobs':{'tokens':[");
    for (size_t i = first; i < end; i++)
        MR_PUT(out, ",?", mr_response_token(response, mr_logprobs_at(response, i)->chosen.token));
    mr_put(out, "],'token_logprobs':[");
    for (size_t i = first; i < end; i++)
        MR_PUT(out, ",?", mr_logprobs_at(response, i)->chosen.logprob);
    mr_put(out, "],'text_offset':[");
    for (size_t i = first; i < end; i++) {
        MR_PUT(out, ",?", *offset);
        *offset += count_characters(mr_response_token(response, mr_logprobs_at(response, i)->chosen.token));
    }
    mr_put(out, "],'top_logprobs':[");
    for (size_t i = first; i < end; i++) {
        const mr_logprobs *logprobs = mr_logprobs_at(response, i);
        mr_put(out, ",{");
        for (size_t r = 0; r < logprobs->top_count; r++)
            MR_PUT(out, ",?:?", mr_response_token(response, logprobs->top_logprobs[r].token),
                   logprobs->top_logprobs[r].logprob);
        mr_put(out, "}");
    }
    mr_put(out, "]}");
}

static void put_whole(const mr_response *response, mr_buffer *out) {
    uint64_t offset = 0;
    mr_chunk_open(response, out);
    MR_PUT(out, ",'text':?",
           mr_part_count(response) ? mr_buffer_text(&mr_part_at(response, 0)->text) : mr_text_of(""));
    put_logprobs(response, 0, response->placed_logprobs, &offset, out);
    mr_chunk_finish(response, out);
}

static void delta(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                  mr_buffer *out) {
    mr_chunk_open(response, out);
    MR_PUT(out, ",'text':?", text);
    put_logprobs(response, first_logprob, part->end_logprob, &response->position, out);
    mr_chunk_close(out);
}

const mr_api mr_completions_api = {.name = "completions",
                                   .read = read_request,
                                   .put_error = mr_http_error_put_openai,
                                   .put_whole = put_whole,
                                   .begin = mr_chunk_idle,
                                   .delta = delta,
                                   .idle = mr_chunk_idle,
                                   .progress = mr_chunk_progress,
                                   .end = mr_chunk_end,
                                   .fail = mr_chunk_fail};
