/* What the engine's thread reports of a task, and a response is built from: events, log-probabilities and the
 * progress of prefill. */
#ifndef MR_SERVER_API_OUTPUT_H
#define MR_SERVER_API_OUTPUT_H

#include "chat/event.h"
#include "server/api/logprobs.h"

typedef struct mr_prefill_progress {
    size_t total, reused, done;
    double seconds;
} mr_prefill_progress;

typedef struct mr_task_output {
    enum { MR_OUTPUT_EVENT, MR_OUTPUT_LOGPROBS, MR_OUTPUT_PROGRESS } kind;
    union {
        mr_chat_event event;
        mr_logprobs logprobs; /* of a token that is not reasoning; it comes before that token's events */
        mr_prefill_progress progress;
    };
} mr_task_output;

#endif
