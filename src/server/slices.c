/* The least-attained-service scheduler of time slices. */
#include "server/slices.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"

#include <math.h>

#define SHORTEST_SLICE 1e-3
#define LONGEST_SLICE 8e-3
#define WAIT_SECONDS 0.05
/* A library's call cannot always be interrupted. A runner that stays in one for this long loses its slot. */
#define OVERDUE_SECONDS 0.05

enum { OLDEST_EVERY = 4, MAX_OVERDUE = 3 };

void mr_slices_init(mr_slices *slices, uint32_t slots) {
    *slices = (mr_slices){.slots = slots};
    pthread_mutex_init(&slices->lock, NULL);
}

void mr_slices_free(mr_slices *slices) {
    pthread_mutex_destroy(&slices->lock);
}

static void grant_free_slots(mr_slices *slices, double now) {
    for (;;) {
        mr_runner *oldest = NULL, *least = NULL;
        uint32_t running = 0, overdue = 0;
        for (mr_runner *r = slices->oldest; r; r = r->next) {
            running += r->running;
            overdue += r->running && now - r->since > OVERDUE_SECONDS;
            if (r->running)
                continue;
            oldest = oldest ? oldest : r;
            least = least && least->attained <= r->attained ? least : r;
        }
        if (!oldest || running >= slices->slots + MR_MIN(overdue, (uint32_t)MAX_OVERDUE))
            return;
        mr_runner *chosen = ++slices->grants % OLDEST_EVERY ? least : oldest;
        chosen->running = true;
        chosen->since = now;
        pthread_cond_signal(&chosen->granted);
    }
}

/* `runner` is in the list, or NULL for its end. */
static mr_runner **link_to(mr_slices *slices, const mr_runner *runner) {
    mr_runner **link = &slices->oldest;
    while (*link != runner)
        link = &(*link)->next;
    return link;
}

static double slice_of(const mr_runner *runner) {
    return fmin(fmax(runner->attained / 2, SHORTEST_SLICE), LONGEST_SLICE);
}

bool mr_slices_ask(mr_slices *slices, mr_runner *runner) {
    pthread_mutex_lock(&slices->lock);
    const double now = mr_seconds();
    if (!runner->joined) {
        mr_cond_init(&runner->granted);
        runner->joined = true;
        *link_to(slices, NULL) = runner;
    }
    if (runner->running && now - runner->since >= slice_of(runner)) {
        runner->attained += now - runner->since;
        runner->running = false;
    }
    if (!runner->running)
        grant_free_slots(slices, now);
    if (!runner->running) {
        mr_cond_wait_for(&runner->granted, &slices->lock, WAIT_SECONDS);
        runner->since = mr_seconds(); /* the time that waking takes is not its own */
    }
    const bool running = runner->running;
    pthread_mutex_unlock(&slices->lock);
    return running;
}

void mr_slices_leave(mr_slices *slices, mr_runner *runner) {
    if (!runner->joined)
        return;
    pthread_mutex_lock(&slices->lock);
    *link_to(slices, runner) = runner->next;
    grant_free_slots(slices, mr_seconds());
    pthread_mutex_unlock(&slices->lock);
    pthread_cond_destroy(&runner->granted);
    *runner = (mr_runner){.attained = runner->attained};
}
