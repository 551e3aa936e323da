/* The supervisor (base/work.h) of what a connection's thread does for one request. It gives the work time
 * slices (slices.h), reserves its RAM (request_memory.h), and cancels it when the client disconnects. */
#ifndef MR_SERVER_SUPERVISION_H
#define MR_SERVER_SUPERVISION_H

#include "server/api/http_error.h"
#include "server/connections.h"
#include "server/slices.h"

/* Set the first three, and the rest to zeros. */
typedef struct mr_supervision {
    mr_connections *connections;
    mr_connection *connection;
    mr_slices *slices;
    mr_runner runner;
    size_t bytes; /* that the request holds */
    size_t freed; /* since the heap was last trimmed */
    mr_http_error
        http_error; /* why the work was cancelled, which overrules the errors that follow from that */
} mr_supervision;

/* False, with the error set, once the client has gone or the connection has been evicted. */
bool mr_supervision_is_wanted(mr_supervision *supervision);
/* Counts more RAM, and may wait for it. Otherwise it sets the error and returns false. */
bool mr_supervision_reserve(mr_supervision *supervision, size_t bytes);
/* After all but `bytes` of what was counted has been freed. */
void mr_supervision_keep(mr_supervision *supervision, size_t bytes);

/* The thread starts to prepare the request. */
void mr_supervision_prepare(mr_supervision *supervision);
/* It starts to write the answer, which takes time slices but is neither counted nor cancelled. Returns false
 * if the preparation was cancelled. */
bool mr_supervision_generate(mr_supervision *supervision);
/* It is about to wait for the engine. */
void mr_supervision_yield(mr_supervision *supervision);
/* It goes back to waiting for the client. */
void mr_supervision_end(mr_supervision *supervision);

#endif
