/* Parses a streamed chat completion, recording its content and the arrival time of each delta. */
#ifndef MR_CLI_BENCH_REMOTE_STREAM_H
#define MR_CLI_BENCH_REMOTE_STREAM_H

#include "json/json.h"

/* Numbers are NaN until the server gives them. */
typedef struct mr_remote_stream {
    mr_buffer line, event; /* so far */
    mr_buffer content, tool_name, tool_arguments;
    uint32_t tool_calls;
    bool finished;
    char problem[256];  /* empty, or what the server reported or did wrong */
    double first, last; /* when deltas that are not empty came */
    uint32_t deltas;
    mr_buffer gaps; /* doubles: the milliseconds between those deltas */
    double prompt_tokens, cached_tokens, output_tokens;
    double prompt_rate, decode_rate, drafts, drafts_accepted;
} mr_remote_stream;

void mr_remote_stream_init(mr_remote_stream *stream);
/* Takes bytes of server-sent events, cut anywhere, that came at the time `now`. */
void mr_remote_stream_feed(mr_remote_stream *stream, mr_text bytes, double now);
/* Sets `problem` unless the answer is whole. */
void mr_remote_stream_end(mr_remote_stream *stream, double now);
void mr_remote_stream_free(mr_remote_stream *stream);

/* The member at a JSON pointer such as "/usage/prompt_tokens". NULL, empty or NaN if it is missing or has
 * another type. */
json_object *mr_remote_member(json_object *root, const char *pointer);
mr_text mr_remote_text(json_object *root, const char *pointer);
double mr_remote_number(json_object *root, const char *pointer);
/* The message of an error in any of the usual shapes. */
mr_text mr_remote_error_message(json_object *root);

#endif
