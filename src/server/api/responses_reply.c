/* Writing the replies and events of OpenAI's Responses API. Each part is an output item. */
#include "server/api/reasoning_blob.h"
#include "server/api/response.h"
#include "server/api/responses.h"

#include <stdio.h>

/* The kinds of item, and how their events are named. */
typedef struct item_type {
    const char *type, *prefix;
    const char *events, *key;   /* of its text */
    const char *inner;          /* the type of the one part that holds the text, if any */
    const char *holder, *index; /* the events of that part, and the key of its index */
} item_type;

static const item_type message = {"message",     "msg_",         "output_text",  "text",
                                  "output_text", "content_part", "content_index"},
                       thought = {"reasoning",      "rs_",          "reasoning_text", "text",
                                  "reasoning_text", "content_part", "content_index"},
                       summary = {"reasoning",    "rs_",          "reasoning_summary_text",
                                  "text",         "summary_text", "reasoning_summary_part",
                                  "summary_index"},
                       function = {"function_call", "fc_", "function_call_arguments", .key = "arguments"},
                       custom = {"custom_tool_call", "ctc_", "custom_tool_call_input", .key = "input"},
                       search = {"tool_search_call", "tsc_", .key = "arguments"};

static const item_type *type_of(const mr_response *response, const mr_content_part *part) {
    if (part->kind == MR_PART_CALL) {
        const mr_request_tool tool = mr_part_tool(response, part);
        return tool.search ? &search : tool.custom ? &custom : &function;
    }
    if (part->kind == MR_PART_REASONING)
        return response->query->summarise_reasoning ? &summary : &thought;
    return &message;
}

/* ---- Objects. Until `done`, they are shown empty. ---- */

static void put_logprobs(const mr_response *response, size_t first, size_t end, mr_buffer *out) {
    mr_put(out, ",'logprobs':[");
    mr_put_logprobs(response, first, end, out);
    mr_put(out, "]");
}

static void put_inner(const mr_response *response, const mr_content_part *part, bool done, mr_buffer *out) {
    MR_PUT(out, "{'type':?,'text':?", type_of(response, part)->inner, mr_part_text(part, done));
    if (part->kind == MR_PART_TEXT) {
        mr_put(out, ",'annotations':[]");
        put_logprobs(response, part->first_logprob, done ? part->end_logprob : part->first_logprob, out);
    }
    mr_put(out, "}");
}

static void put_item(const mr_response *response, const mr_content_part *part, bool done, mr_buffer *out) {
    const item_type *f = type_of(response, part);
    MR_PUT(out, "{'id':?,'type':?,'status':?", mr_response_id(response, f->prefix, part).text, f->type,
           !done       ? "in_progress"
           : part->cut ? "incomplete"
                       : "completed");
    if (f == &search) {
        MR_PUT(out, ",'call_id':?,'execution':'client','arguments':",
               mr_response_id(response, "call_", part).text);
        mr_put_arguments(part, done, out);
    } else if (part->kind == MR_PART_CALL) {
        mr_request_tool tool = mr_part_tool(response, part);
        MR_PUT(out, ",'call_id':?,'name':?,?:?", mr_response_id(response, "call_", part).text, tool.name,
               f->key, mr_part_text(part, done));
        if (tool.name_space.data)
            MR_PUT(out, ",'namespace':?", tool.name_space);
    } else {
        mr_put(out, f == &message   ? ",'role':'assistant','content':["
                    : f == &thought ? ",'summary':[],'content':["
                                    : ",'summary':[");
        if (done)
            put_inner(response, part, true, out);
        mr_put(out, "]");
    }
    if (part->kind == MR_PART_REASONING && done && response->query->reasoning_as_blob) {
        mr_put(out, ",'encrypted_content':");
        mr_reasoning_blob_put(out, mr_buffer_text(&part->text));
    }
    mr_put(out, "}");
}

static void put_echoes(const mr_response *response, mr_buffer *out) {
    static const struct {
        const char *key, *otherwise;
    } echoes[] = {{"instructions", "null"},
                  {"max_output_tokens", "null"},
                  {"metadata", "{}"},
                  {"parallel_tool_calls", "true"},
                  {"reasoning", "null"},
                  {"temperature", "null"},
                  {"text", "{'format':{'type':'text'}}"},
                  {"tool_choice", "'auto'"},
                  {"tools", "[]"},
                  {"top_p", "null"}};
    for (size_t i = 0; i < sizeof echoes / sizeof *echoes; i++) {
        json_object *value = json_object_object_get(response->query->body.value, echoes[i].key);
        MR_PUT(out, ",?:", echoes[i].key);
        if (value)
            MR_PUT(out, "?", value);
        else
            mr_put(out, echoes[i].otherwise);
    }
}

/* Leaves the object open. */
static void open_response(const mr_response *response, const char *status, mr_buffer *out) {
    MR_PUT(out, "{'id':?,'object':'response','created_at':?,'model':?,'status':?,'store':false,'output':[",
           mr_response_id(response, "resp_", NULL).text, response->created, response->query->model_name,
           status);
    for (size_t i = 0; i < mr_part_count(response) && mr_part_at(response, i)->closed; i++) {
        mr_put(out, ",");
        put_item(response, mr_part_at(response, i), true, out);
    }
    mr_put(out, "]");
    put_echoes(response, out);
}

static const char *final_status(const mr_response *response) {
    return response->reason >= MR_REASON_LIMIT ? "incomplete" : "completed";
}

static void put_whole(const mr_response *response, mr_buffer *out) {
    const moraine_result *result = &response->result;
    open_response(response, final_status(response), out);
    mr_put(out, response->reason >= MR_REASON_LIMIT ? ",'incomplete_details':{'reason':'max_output_tokens'}"
                                                    : ",'incomplete_details':null");
    MR_PUT(out,
           ",'error':null,'usage':{'input_tokens':?,'input_tokens_details':{'cached_tokens':?,'cache_write_"
           "tokens':0},"
           "'output_tokens':?,'output_tokens_details':{'reasoning_tokens':?},'total_tokens':?}",
           result->prompt_tokens, result->reused_tokens, result->generated_tokens, response->reasoning_tokens,
           result->prompt_tokens + result->generated_tokens);
    mr_put_timings(response, out);
    mr_put(out, "}");
}

/* ---- Events ---- */

/* Opens the event response.SUBJECT.VERB, or response.SUBJECT if `verb` is NULL. */
static void open_event(mr_response *response, const char *subject, const char *verb, mr_buffer *out) {
    char name[64];
    snprintf(name, sizeof name, "response.%s%s%s", subject, verb ? "." : "", verb ? verb : "");
    mr_open_event(name, out);
    MR_PUT(out, ",'sequence_number':?", response->position);
    response->position++;
}

static void open_part_event(mr_response *response, const mr_content_part *part, const char *subject,
                            const char *verb, mr_buffer *out) {
    const item_type *f = type_of(response, part);
    open_event(response, subject, verb, out);
    MR_PUT(out, ",'item_id':?,'output_index':?", mr_response_id(response, f->prefix, part).text, part->index);
    if (f->index)
        MR_PUT(out, ",?:0", f->index);
}

static void item_event(mr_response *response, const mr_content_part *part, bool done, mr_buffer *out) {
    open_event(response, "output_item", done ? "done" : "added", out);
    MR_PUT(out, ",'output_index':?,'item':", part->index);
    put_item(response, part, done, out);
    mr_close_event(out);
}

static void inner_event(mr_response *response, const mr_content_part *part, bool done, mr_buffer *out) {
    if (part->kind == MR_PART_CALL)
        return;
    open_part_event(response, part, type_of(response, part)->holder, done ? "done" : "added", out);
    mr_put(out, ",'part':");
    put_inner(response, part, done, out);
    mr_close_event(out);
}

static void state_event(mr_response *response, const char *name, mr_buffer *out) {
    open_event(response, name, NULL, out);
    mr_put(out, ",'response':");
    open_response(response, "in_progress", out);
    mr_put(out, ",'error':null,'incomplete_details':null,'usage':null}");
    mr_close_event(out);
}

static void idle(mr_response *response, mr_buffer *out) {
    state_event(response, "in_progress", out);
}

static void begin(mr_response *response, mr_buffer *out) {
    state_event(response, "created", out);
    idle(response, out);
}

static void open_part(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    item_event(response, part, false, out);
    inner_event(response, part, false, out);
}

static void delta(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                  mr_buffer *out) {
    if (!type_of(response, part)->events)
        return;
    open_part_event(response, part, type_of(response, part)->events, "delta", out);
    MR_PUT(out, ",'delta':?", text);
    if (part->kind == MR_PART_TEXT)
        put_logprobs(response, first_logprob, part->end_logprob, out);
    mr_close_event(out);
}

static void close_part(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    const item_type *f = type_of(response, part);
    if (f->events && (part->kind != MR_PART_CALL || !part->cut)) {
        open_part_event(response, part, f->events, "done", out);
        MR_PUT(out, ",?:?", f->key, mr_part_text(part, true));
        if (f == &function)
            MR_PUT(out, ",'name':?", mr_part_tool(response, part).name);
        if (f == &message)
            put_logprobs(response, part->first_logprob, part->end_logprob, out);
        mr_close_event(out);
    }
    inner_event(response, part, true, out);
    item_event(response, part, true, out);
}

static void end(mr_response *response, mr_buffer *out) {
    open_event(response, final_status(response), NULL, out);
    mr_put(out, ",'response':");
    put_whole(response, out);
    mr_close_event(out);
}

static void fail(mr_response *response, const mr_http_error *http_error, mr_buffer *out) {
    open_event(response, "failed", NULL, out);
    mr_put(out, ",'response':");
    open_response(response, "failed", out);
    MR_PUT(out, ",'error':{'code':'server_error','message':?}}", http_error->message);
    mr_close_event(out);
}

const mr_api mr_responses_api = {.name = "responses",
                                 .read = mr_responses_read,
                                 .put_error = mr_http_error_put_openai,
                                 .put_whole = put_whole,
                                 .begin = begin,
                                 .open = open_part,
                                 .delta = delta,
                                 .close = close_part,
                                 .idle = idle,
                                 .end = end,
                                 .fail = fail};
