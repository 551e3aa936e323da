/* The calling thread's supervisor, and its count of steps. */
#include "base/work.h"

typedef struct state {
    mr_supervisor supervisor; /* zeros if there is none */
    size_t steps;             /* since it was last asked */
    bool cancelled;
} state;

static _Thread_local state work;

void mr_work_begin(mr_supervisor supervisor) {
    work.supervisor = supervisor;
    work.steps = 0;
}

bool mr_work_end(void) {
    const bool completed = !work.cancelled;
    work.supervisor = (mr_supervisor){0};
    work.cancelled = false;
    return completed;
}

static bool spend_interval(void *intervals) {
    return --*(size_t *)intervals > 0;
}

bool mr_work_within(size_t steps, void (*run)(void *user), void *user) {
    const state outer = work;
    size_t intervals = steps / MR_WORK_INTERVAL + 1;
    work = (state){.supervisor = {.user = &intervals, .proceed = spend_interval}};
    run(user);
    const bool completed = !work.cancelled;
    work = outer;
    return completed;
}

bool mr_work_step(size_t steps) {
    if ((work.steps += steps) >= MR_WORK_INTERVAL) {
        work.steps = 0;
        if (work.supervisor.proceed && !work.cancelled)
            work.cancelled = !work.supervisor.proceed(work.supervisor.user);
    }
    return !work.cancelled;
}

bool mr_work_reserve(size_t bytes) {
    if (work.supervisor.reserve && !work.cancelled)
        work.cancelled = !work.supervisor.reserve(work.supervisor.user, bytes);
    return !work.cancelled;
}

void mr_work_release(size_t bytes) {
    if (work.supervisor.release)
        work.supervisor.release(work.supervisor.user, bytes);
}
