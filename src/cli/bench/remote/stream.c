/* A parser of server-sent events with OpenAI's chunks, and llama.cpp's `timings`. */
#include "cli/bench/remote/stream.h"

#include "base/numbers.h"

#include <json-c/json_pointer.h>
#include <math.h>
#include <stdio.h>

json_object *mr_remote_member(json_object *root, const char *pointer) {
    json_object *member = NULL;
    return root && json_pointer_get(root, pointer, &member) == 0 ? member : NULL;
}

mr_text mr_remote_text(json_object *root, const char *pointer) {
    return mr_json_text(mr_remote_member(root, pointer));
}

double mr_remote_number(json_object *root, const char *pointer) {
    json_object *member = mr_remote_member(root, pointer);
    if (!json_object_is_type(member, json_type_int) && !json_object_is_type(member, json_type_double))
        return NAN;
    double value = json_object_get_double(member);
    return value >= 0 && value < 1e15 ? value : NAN;
}

mr_text mr_remote_error_message(json_object *root) {
    static const char *const pointers[] = {"/error/message", "/error", "/message", "/detail"};
    for (size_t i = 0; i < MR_COUNT(pointers); i++)
        if (mr_remote_text(root, pointers[i]).length)
            return mr_remote_text(root, pointers[i]);
    return mr_text_of("no reason given");
}

void mr_remote_stream_init(mr_remote_stream *stream) {
    *stream = (mr_remote_stream){0};
    stream->first = stream->last = stream->prompt_tokens = stream->cached_tokens = stream->output_tokens =
        NAN;
    stream->prompt_rate = stream->decode_rate = stream->drafts = stream->drafts_accepted = NAN;
}

void mr_remote_stream_free(mr_remote_stream *stream) {
    mr_buffer *buffers[] = {&stream->line,      &stream->event,          &stream->content,
                            &stream->tool_name, &stream->tool_arguments, &stream->gaps};
    for (size_t i = 0; i < MR_COUNT(buffers); i++)
        mr_buffer_free(buffers[i]);
}

static void set_problem(mr_remote_stream *stream, mr_text problem) {
    if (!stream->problem[0])
        snprintf(stream->problem, sizeof stream->problem, "%.*s",
                 (int)MR_MIN(problem.length, sizeof stream->problem), problem.data);
}

/* Returns whether there were any. Only the first call's text is kept, as the checks want exactly one. */
static bool take_tool_calls(mr_remote_stream *stream, json_object *calls) {
    size_t count = mr_json_count(calls);
    for (size_t i = 0; i < count; i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        mr_text name = mr_remote_text(call, "/function/name");
        double index = mr_remote_number(call, "/index");
        if (name.length && !(index < stream->tool_calls) && stream->tool_calls++ == 0)
            mr_buffer_append(&stream->tool_name, name);
        if (stream->tool_calls == 1)
            mr_buffer_append(&stream->tool_arguments, mr_remote_text(call, "/function/arguments"));
    }
    return count > 0;
}

static void take_delta(mr_remote_stream *stream, json_object *delta, double now) {
    mr_text content = mr_remote_text(delta, "/content");
    mr_buffer_append(&stream->content, content);
    bool calls = take_tool_calls(stream, mr_remote_member(delta, "/tool_calls"));
    if (!calls && !content.length && !mr_remote_text(delta, "/reasoning_content").length &&
        !mr_remote_text(delta, "/reasoning").length)
        return;
    double gap = 1e3 * (now - stream->last);
    if (stream->deltas++)
        mr_buffer_append(&stream->gaps, (mr_text){(const char *)&gap, sizeof gap});
    else
        stream->first = now;
    stream->last = now;
}

static void take_numbers(mr_remote_stream *stream, json_object *chunk) {
    const struct {
        const char *pointer;
        double *into;
    } numbers[] = {
        {"/timings/cache_n", &stream->cached_tokens},
        {"/timings/predicted_n", &stream->output_tokens},
        {"/timings/prompt_per_second", &stream->prompt_rate},
        {"/timings/predicted_per_second", &stream->decode_rate},
        {"/timings/draft_n", &stream->drafts},
        {"/timings/draft_n_accepted", &stream->drafts_accepted},
        {"/usage/prompt_tokens", &stream->prompt_tokens},
        {"/usage/completion_tokens", &stream->output_tokens},
        {"/usage/prompt_tokens_details/cached_tokens", &stream->cached_tokens},
    };
    for (size_t i = 0; i < MR_COUNT(numbers); i++) {
        double value = mr_remote_number(chunk, numbers[i].pointer);
        if (!isnan(value))
            *numbers[i].into = value;
    }
}

static void take_event(mr_remote_stream *stream, mr_text data, double now) {
    json_object *chunk = NULL;
    if (mr_text_is(data, "[DONE]")) {
        stream->finished = true;
    } else if (mr_json_parse(data, "an event", &chunk, NULL) != MORAINE_OK) {
        set_problem(stream, mr_text_of("an event of the stream is not JSON"));
    } else if (mr_remote_member(chunk, "/error")) {
        set_problem(stream, mr_remote_error_message(chunk));
    } else {
        take_delta(stream, mr_remote_member(chunk, "/choices/0/delta"), now);
        take_numbers(stream, chunk);
        stream->finished |= mr_remote_text(chunk, "/choices/0/finish_reason").length > 0;
    }
    json_object_put(chunk);
}

static void take_line(mr_remote_stream *stream, mr_text line, double now) {
    if (line.length && line.data[line.length - 1] == '\r')
        line.length--;
    if (mr_text_starts(line, mr_text_of("data:"))) {
        mr_buffer_add(&stream->event, stream->event.length ? "\n" : "");
        mr_buffer_append(&stream->event, mr_text_skip(line, line.length > 5 && line.data[5] == ' ' ? 6 : 5));
    } else if (!line.length && stream->event.length) {
        take_event(stream, mr_buffer_text(&stream->event), now);
        stream->event.length = 0;
    }
}

void mr_remote_stream_feed(mr_remote_stream *stream, mr_text bytes, double now) {
    for (const char *end; bytes.length && (end = memchr(bytes.data, '\n', bytes.length));) {
        size_t length = (size_t)(end - bytes.data);
        mr_buffer_append(&stream->line, (mr_text){bytes.data, length});
        take_line(stream, mr_buffer_text(&stream->line), now);
        stream->line.length = 0;
        bytes = mr_text_skip(bytes, length + 1);
    }
    mr_buffer_append(&stream->line, bytes);
}

void mr_remote_stream_end(mr_remote_stream *stream, double now) {
    mr_remote_stream_feed(stream, mr_text_of("\n\n"), now);
    if (stream->line.failed || stream->event.failed || stream->content.failed || stream->gaps.failed ||
        stream->tool_name.failed || stream->tool_arguments.failed)
        set_problem(stream, mr_text_of("out of RAM for the answer"));
    if (!stream->finished)
        set_problem(stream,
                    mr_text_of(stream->deltas ? "the stream broke off" : "the reply is not a stream"));
}
