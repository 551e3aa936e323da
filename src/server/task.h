/* A task: one request to generate, as the engine's thread and a connection's thread share it.
 *
 * The engine's side appends outputs to a queue and never waits for the reader. What piles up behind a slow
 * client is at most one response, which the context bounds. */
#ifndef MR_SERVER_TASK_H
#define MR_SERVER_TASK_H

#include "chat/turn.h"
#include "server/api/output.h"

#include <pthread.h>
#include <stdatomic.h>

/* /status calls these "waiting", "reading" and "writing". */
typedef enum mr_phase { MR_PHASE_WAITING, MR_PHASE_PREFILL, MR_PHASE_DECODE } mr_phase;

/* Where the next token's mask is. While it is queued, the turn is the masker's. */
typedef enum mr_masking { MR_MASK_READY, MR_MASK_DUE, MR_MASK_QUEUED, MR_MASK_COMPUTED } mr_masking;

/* Start from all zeros. */
typedef struct mr_task {
    /* The connection sets these before it submits the task. */
    uint64_t number;
    const char *api;
    double arrived;
    moraine_request request; /* without callbacks */
    mr_turn *turn;           /* its handler is mr_task_on_event */
    bool streaming;          /* the reader wants outputs as they come, not only at the end */
    bool wants_progress, wants_logprobs;
    uint32_t top_logprobs, vocabulary;

    /* Any thread may look at these. */
    atomic_bool abandoned;
    _Atomic mr_phase phase;
    _Atomic size_t prompt_done, generated;

    /* The engine's thread owns these, and the turn, until the task has finished. */
    moraine_job *job;
    moraine_result result;
    mr_prefill_progress progress;
    double prefill_since;
    const float *logits;
    mr_buffer staged;
    _Atomic mr_masking masking;
    const uint64_t *mask; /* the connection sets the first */
    struct mr_task *next_to_mask;

    pthread_mutex_t lock; /* for the rest */
    mr_buffer outputs;
    bool finished, reader_waits;
    int wakeup; /* signalled if the reader waits */
} mr_task;

/* ---- The connection's side ---- */

moraine_status mr_task_open(mr_task *task, moraine_error *error);
void mr_task_close(mr_task *task);

/* Replaces `*outputs` with those that have come, and returns whether they are the last. */
bool mr_task_take(mr_task *task, mr_buffer *outputs);
/* Reads the first of `*outputs`, which are not empty, and moves past it. Its text stays where it is. */
void mr_task_output_next(mr_text *outputs, mr_task_output *output);
/* Waits until there is something to take, but from `earliest` to `latest` on the clock of mr_seconds. Returns
 * false as soon as the other end of `socket` has closed. */
bool mr_task_wait(mr_task *task, int socket, double earliest, double latest);
/* Has a submitted task cancelled, and waits until the engine's thread has let go of it. */
void mr_task_abandon(mr_task *task);

/* ---- The engine's side ---- */

void mr_task_on_event(void *user, const mr_chat_event *event);
moraine_status mr_task_start(mr_task *task, moraine_engine *engine, moraine_error *error);
/* Hands over the outputs of the last step. */
void mr_task_publish(mr_task *task);
/* After this, the task may be gone. */
void mr_task_finish(mr_task *task, const moraine_result *result);

#endif
