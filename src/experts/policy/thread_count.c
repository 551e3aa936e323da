#include "experts/policy/thread_count.h"

#include "base/numbers.h"

#include <math.h>

/* A round tries the best count times each of these. The long steps leap over plateaus. */
static const float STEPS[] = {0.75f, 1.33f, 0.5f, 2, 0.875f, 1.14f};

enum { FIRST_WAIT = 4, SECOND_WAIT = 256, LONGEST_WAIT = 2048 }; /* passes */
enum { LEAST_PASSES = 3, ENOUGH_TIMINGS = 128 };                 /* of a rival */

#define NOISE 0.15f      /* the standard deviation of a timing's logarithm */
#define LEAST_GAIN 0.02f /* of a rival that wins */

mr_thread_tuner mr_thread_tuner_start(uint32_t threads, uint32_t best) {
    return (mr_thread_tuner){.threads = threads, .best = best, .wait = FIRST_WAIT, .interval = SECOND_WAIT};
}

uint32_t mr_thread_tuner_next(const mr_thread_tuner *crew) {
    return crew->trial_is_next ? crew->trial_threads : crew->best;
}

static uint32_t rival_in(const mr_thread_tuner *crew, uint32_t trial) {
    uint32_t count = (uint32_t)lroundf((float)crew->best * STEPS[trial]);
    return MR_MIN(MR_MAX(count, 1), crew->threads);
}

static bool is_new(const mr_thread_tuner *crew, uint32_t trial) {
    for (uint32_t earlier = 0; earlier < trial; earlier++)
        if (rival_in(crew, earlier) == rival_in(crew, trial))
            return false;
    return rival_in(crew, trial) != crew->best;
}

/* Begins the round's next trial, or the wait for the next round. */
static void next_trial(mr_thread_tuner *crew) {
    while (crew->trial < MR_COUNT(STEPS) && !is_new(crew, crew->trial))
        crew->trial++;
    mr_thread_tuner next = {.threads = crew->threads, .best = crew->best, .interval = crew->interval};
    if (crew->trial < MR_COUNT(STEPS)) {
        next.trial_threads = rival_in(crew, crew->trial);
        next.trial = crew->trial + 1;
    } else {
        next.wait = crew->interval;
        next.interval = MR_MIN(2 * crew->interval, LONGEST_WAIT);
    }
    *crew = next;
}

/* A rival that is clearly slower goes at once. Winning takes several passes, as one can be lucky. */
static void judge(mr_thread_tuner *crew) {
    float gain = crew->error_sum[0] / crew->timings[0] - crew->error_sum[1] / crew->timings[1];
    float doubt = 2 * NOISE * sqrtf(1 / crew->timings[0] + 1 / crew->timings[1]);
    bool enough = crew->timings[1] >= ENOUGH_TIMINGS;
    if (crew->passes >= LEAST_PASSES && gain > LEAST_GAIN + (enough ? 0 : doubt)) {
        crew->best = crew->trial_threads;
        crew->trial = 0;
        crew->interval = SECOND_WAIT;
        next_trial(crew);
    } else if (gain < LEAST_GAIN - doubt || (enough && crew->passes >= LEAST_PASSES)) {
        next_trial(crew);
    }
}

void mr_thread_tuner_observe(mr_thread_tuner *crew, float error_sum, uint32_t timings) {
    if (!crew->trial_threads) {
        if (--crew->wait == 0)
            next_trial(crew);
        return;
    }
    if (timings == 0)
        return;
    bool was_rival = crew->trial_is_next;
    crew->error_sum[was_rival] += error_sum;
    crew->timings[was_rival] += (float)timings;
    crew->trial_is_next = !was_rival;
    if (was_rival) {
        crew->passes++;
        judge(crew);
    }
}
