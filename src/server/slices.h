/* Time slices for the work that connections' threads do for their requests, so that only a few compute at a
 * time, and the engine keeps its processors.
 *
 * The request that has had the least time goes first (least attained service), so a light one overtakes any
 * number of heavy ones. Every fourth slice goes to the oldest, so none starves. */
#ifndef MR_SERVER_SLICES_H
#define MR_SERVER_SLICES_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* One thread's place. Start from all zeros. The fields are private. */
typedef struct mr_runner {
    struct mr_runner *next; /* the next younger */
    pthread_cond_t granted;
    bool joined, running;
    double attained, since;
} mr_runner;

/* The fields are private. */
typedef struct mr_slices {
    pthread_mutex_t lock;
    mr_runner *oldest;
    uint32_t slots, grants;
} mr_slices;

void mr_slices_init(mr_slices *slices, uint32_t slots);
void mr_slices_free(mr_slices *slices);

/* Whether the runner may compute now. If not, it has waited for a moment, and is to ask again or leave. */
bool mr_slices_ask(mr_slices *slices, mr_runner *runner);
/* Before the thread waits for anything else. Does nothing unless it has asked. */
void mr_slices_leave(mr_slices *slices, mr_runner *runner);

#endif
