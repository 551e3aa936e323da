/* Cooperative scheduling of long computations, in the manner of SQLite's progress handler.
 *
 * Code whose time or RAM a client decides reports both as it goes. Whoever started it may have given the
 * thread a supervisor, which can pause it, cancel it, and refuse it RAM. Without one, every call here
 * succeeds. */
#ifndef MR_BASE_WORK_H
#define MR_BASE_WORK_H

#include "base/error.h"

enum {
    MR_WORK_INTERVAL = 1 << 15
}; /* steps between two calls of a supervisor: about a third of a millisecond */

typedef struct mr_supervisor {
    void *user;
    bool (*proceed)(void *user);               /* may wait; false cancels */
    bool (*reserve)(void *user, size_t bytes); /* the same; this and the next may be NULL */
    void (*release)(void *user, size_t bytes);
} mr_supervisor;

/* Until mr_work_end, on the calling thread. They do not nest. */
void mr_work_begin(mr_supervisor supervisor);
/* Returns false if the work was cancelled. Its results, and its errors, then mean nothing. */
bool mr_work_end(void);
/* Runs `run` apart from any supervisor, and cancels it after so many steps. Returns false if it did. */
bool mr_work_within(size_t steps, void (*run)(void *user), void *user);

/* Counts steps of some ten nanoseconds. False from the moment that the work is cancelled. */
bool mr_work_step(size_t steps);
/* Announces RAM that is about to be allocated. False if the work is cancelled. */
bool mr_work_reserve(size_t bytes);
/* For what is freed long before the work's end. */
void mr_work_release(size_t bytes);

#define mr_fail_cancelled(error) mr_fail(error, MORAINE_CANCELLED, "the work was cancelled")

#endif
