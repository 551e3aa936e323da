/* A task's queue of outputs, and the callbacks of its job. */
#include "server/task.h"

#include "base/os.h"
#include "base/socket.h"
#include "base/work.h"

#include <assert.h>
#include <errno.h>
#include <math.h>

enum { MASK_STEPS = 200 * 1000 }; /* that the engine's thread spends on one mask: about 2 ms */

/* In a buffer, an output is this and then `length` bytes: an event's text, log-probabilities, or progress. */
typedef struct header {
    uint16_t kind, event_kind;
    uint32_t length;
} header;

/* ---- The connection's side ---- */

moraine_status mr_task_open(mr_task *task, moraine_error *error) {
    task->wakeup = mr_wakeup_open();
    if (task->wakeup < 0)
        return mr_fail(error, MORAINE_ERROR_MEMORY, "cannot take another request (%s): try again later",
                       strerror(errno));
    pthread_mutex_init(&task->lock, NULL);
    return MORAINE_OK;
}

void mr_task_close(mr_task *task) {
    mr_wakeup_close(task->wakeup);
    pthread_mutex_destroy(&task->lock);
    mr_buffer_free(&task->staged);
    mr_buffer_free(&task->outputs);
}

bool mr_task_take(mr_task *task, mr_buffer *outputs) {
    mr_buffer empty = *outputs;
    empty.length = 0;
    pthread_mutex_lock(&task->lock);
    *outputs = task->outputs;
    task->outputs = empty;
    task->reader_waits = false;
    bool finished = task->finished;
    pthread_mutex_unlock(&task->lock);
    return finished;
}

void mr_task_output_next(mr_text *outputs, mr_task_output *output) {
    header head;
    memcpy(&head, outputs->data, sizeof head);
    mr_text payload = {outputs->data + sizeof head, head.length};
    output->kind = head.kind;
    if (output->kind == MR_OUTPUT_EVENT)
        output->event = (mr_chat_event){.kind = head.event_kind, .text = payload};
    else
        memcpy(output->kind == MR_OUTPUT_LOGPROBS ? (void *)&output->logprobs : &output->progress,
               payload.data, payload.length);
    *outputs = mr_text_skip(*outputs, sizeof head + head.length);
}

/* Sleeps until it is woken or the time has come. Returns false if `socket`, which may be -1, has closed. */
static bool sleep_until(mr_task *task, int socket, double until) {
    double milliseconds = ceil((until - mr_seconds()) * 1e3);
    return mr_wakeup_wait(task->wakeup, socket, (int)fmin(fmax(milliseconds, 0), 60e3));
}

bool mr_task_wait(mr_task *task, int socket, double earliest, double latest) {
    if (!sleep_until(task, socket, earliest))
        return false;
    pthread_mutex_lock(&task->lock);
    bool ready = task->finished || (task->streaming && task->outputs.length);
    task->reader_waits = !ready;
    pthread_mutex_unlock(&task->lock);
    return ready || sleep_until(task, socket, latest);
}

void mr_task_abandon(mr_task *task) {
    atomic_store(&task->abandoned, true);
    mr_buffer unread = {0};
    while (!mr_task_take(task, &unread))
        sleep_until(task, -1, INFINITY);
    mr_buffer_free(&unread);
}

/* ---- The engine's side ---- */

static void stage(mr_task *task, header head, const void *payload) {
    mr_buffer_append(&task->staged, (mr_text){(const char *)&head, sizeof head});
    mr_buffer_append(&task->staged, (mr_text){payload, head.length});
}

void mr_task_on_event(void *user, const mr_chat_event *event) {
    stage(user, (header){MR_OUTPUT_EVENT, event->kind, (uint32_t)event->text.length}, event->text.data);
}

static bool on_progress(void *user, size_t done, size_t total) {
    mr_task *task = user;
    if (atomic_load(&task->phase) == MR_PHASE_WAITING) {
        atomic_store(&task->phase, MR_PHASE_PREFILL);
        task->prefill_since = mr_seconds();
        task->progress.reused = done;
    }
    task->progress =
        (mr_prefill_progress){total, task->progress.reused, done, mr_seconds() - task->prefill_since};
    atomic_store(&task->prompt_done, done);
    if (task->wants_progress)
        stage(task, (header){.kind = MR_OUTPUT_PROGRESS, .length = sizeof task->progress}, &task->progress);
    return !atomic_load(&task->abandoned);
}

static void on_logits(void *user, const float *logits) {
    ((mr_task *)user)->logits = logits;
}

static void compute_mask(void *user) {
    mr_task *task = user;
    task->mask = mr_turn_allowed(task->turn);
}

static const uint64_t *on_allowed(void *user) {
    mr_task *task = user;
    assert(task->masking == MR_MASK_READY);
    return task->mask;
}

/* Nearly every mask is quick. A slow one goes to the masker, and only its job is suspended. */
static void start_mask(mr_task *task) {
    if (mr_turn_is_constrained(task->turn) && !mr_work_within(MASK_STEPS, compute_mask, task)) {
        task->masking = MR_MASK_DUE;
        moraine_job_suspend(task->job, true);
    }
}

static moraine_token revise(void *user, moraine_token token) {
    return mr_turn_revise(((mr_task *)user)->turn, token);
}

static bool on_token(void *user, moraine_token token) {
    mr_task *task = user;
    atomic_store(&task->phase, MR_PHASE_DECODE);
    atomic_fetch_add(&task->generated, 1);
    const mr_outcome *outcome = mr_turn_outcome(task->turn);
    uint32_t reasoning = outcome->reasoning_tokens;
    size_t before = task->staged.length;
    if (task->wants_logprobs) {
        mr_logprobs logprobs;
        mr_logprobs_compute(task->logits, task->vocabulary, token, task->top_logprobs, &logprobs);
        stage(task, (header){.kind = MR_OUTPUT_LOGPROBS, .length = sizeof logprobs}, &logprobs);
    }
    size_t after = task->staged.length;
    bool goes_on = mr_turn_push(task->turn, token);
    if (after > before && outcome->reasoning_tokens > reasoning) { /* reasoning has no log-probabilities */
        memmove(task->staged.data + before, task->staged.data + after, task->staged.length - after);
        task->staged.length -= after - before;
    }
    if (goes_on)
        start_mask(task);
    return goes_on && !task->staged.failed && !atomic_load(&task->abandoned);
}

moraine_status mr_task_start(mr_task *task, moraine_engine *engine, moraine_error *error) {
    moraine_request request = task->request;
    request.user = task;
    request.revise = revise;
    request.on_token = on_token;
    request.progress = on_progress;
    request.allowed = mr_turn_is_constrained(task->turn) ? on_allowed : NULL;
    request.on_logits = task->wants_logprobs ? on_logits : NULL;
    return moraine_job_start(engine, &request, &task->job, error);
}

/* The wake-up is sent under the lock, because the reader may close a finished task as soon as it has that. */
static void hand_over(mr_task *task, bool finished) {
    pthread_mutex_lock(&task->lock);
    task->outputs.failed |= task->staged.failed;
    mr_buffer_append(&task->outputs, mr_buffer_text(&task->staged));
    task->staged.length = 0;
    task->finished = finished;
    if (finished || task->reader_waits)
        mr_wakeup_signal(task->wakeup);
    task->reader_waits = false;
    pthread_mutex_unlock(&task->lock);
}

void mr_task_publish(mr_task *task) {
    if (task->streaming && task->staged.length)
        hand_over(task, false);
}

void mr_task_finish(mr_task *task, const moraine_result *result) {
    task->result = *result;
    moraine_job_free(task->job);
    task->job = NULL;
    mr_turn_finish(task->turn);
    hand_over(task, true);
}
