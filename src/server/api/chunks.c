/* The envelope and the server-sent events of OpenAI's Chat Completions and Completions. */
#include "server/api/chunks.h"

static void open_envelope(const mr_response *response, mr_buffer *out) {
    const mr_query *query = response->query;
    const char *object = query->raw      ? "text_completion"
                         : query->stream ? "chat.completion.chunk"
                                         : "chat.completion";
    mr_buffer_add(out, query->stream ? "data: " : "");
    MR_PUT(out, "{'id':?,'object':?,'created':?,'model':?,'choices':[",
           mr_response_id(response, query->raw ? "cmpl-" : "chatcmpl-", NULL).text, object, response->created,
           query->model_name);
}

void mr_chunk_open(const mr_response *response, mr_buffer *out) {
    open_envelope(response, out);
    mr_put(out, "{'index':0");
}

void mr_chunk_close(mr_buffer *out) {
    mr_put(out, ",'finish_reason':null}]}\n\n");
}

void mr_chunk_finish(const mr_response *response, mr_buffer *out) {
    const mr_query *query = response->query;
    const moraine_result *result = &response->result;
    MR_PUT(out, ",'finish_reason':?}]",
           response->reason >= MR_REASON_LIMIT   ? "length"
           : response->reason == MR_REASON_CALLS ? "tool_calls"
                                                 : "stop");
    if (query->stream && query->include_usage) {
        mr_put(out, "}\n\n");
        open_envelope(response, out);
        mr_put(out, "]");
    }
    MR_PUT(out,
           ",'usage':{'prompt_tokens':?,'completion_tokens':?,'total_tokens':?,"
           "'prompt_tokens_details':{'cached_tokens':?},'completion_tokens_details':{'reasoning_tokens':?}}",
           result->prompt_tokens, result->generated_tokens, result->prompt_tokens + result->generated_tokens,
           result->reused_tokens, response->reasoning_tokens);
    mr_put_timings(response, out);
    mr_put(out, query->stream ? "}\n\ndata: [DONE]\n\n" : "}");
}

static void open_empty(const mr_response *response, mr_buffer *out) {
    mr_chunk_open(response, out);
    mr_put(out, response->query->raw ? ",'text':''" : ",'delta':{}");
}

void mr_chunk_idle(mr_response *response, mr_buffer *out) {
    (void)response;
    mr_buffer_add(out, ": keep-alive\n\n");
}

void mr_chunk_progress(mr_response *response, const mr_prefill_progress *progress, mr_buffer *out) {
    open_empty(response, out);
    MR_PUT(out,
           ",'finish_reason':null}],'prompt_progress':{'total':?,'cache':?,'processed':?,'time_ms':?}}\n\n",
           progress->total, progress->reused, progress->done, (int64_t)(progress->seconds * 1e3));
}

void mr_chunk_end(mr_response *response, mr_buffer *out) {
    open_empty(response, out);
    mr_chunk_finish(response, out);
}

void mr_chunk_fail(mr_response *response, const mr_http_error *http_error, mr_buffer *out) {
    (void)response;
    mr_buffer_add(out, "data: ");
    mr_http_error_put_openai(http_error, out);
    mr_buffer_add(out, "\n\n");
}
