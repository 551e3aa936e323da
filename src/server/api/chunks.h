/* What Chat Completions and Completions share: an envelope, `usage`, and a stream of `data:` lines. */
#ifndef MR_SERVER_API_CHUNKS_H
#define MR_SERVER_API_CHUNKS_H

#include "server/api/response.h"

/* Opens the envelope and its only choice. */
void mr_chunk_open(const mr_response *response, mr_buffer *out);
/* Closes those of a chunk that is not the last. */
void mr_chunk_close(mr_buffer *out);
/* Closes those of the last chunk and ends the stream, or closes those of a whole reply. */
void mr_chunk_finish(const mr_response *response, mr_buffer *out);

/* For the APIs' tables. */
void mr_chunk_idle(mr_response *response, mr_buffer *out);
void mr_chunk_progress(mr_response *response, const mr_prefill_progress *progress, mr_buffer *out);
void mr_chunk_end(mr_response *response, mr_buffer *out);
void mr_chunk_fail(mr_response *response, const mr_http_error *http_error, mr_buffer *out);

#endif
