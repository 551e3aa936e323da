/* Hill climbing over the thread count, with a significance test for each step. */
#include "experts/policy/thread_count.h"

#include "base/numbers.h"

#include <math.h>

/* A round tries the best count times each of these. The long steps leap over plateaus. */
static const float STEPS[] = {0.75f, 1.33f, 0.5f, 2, 0.875f, 1.14f};

enum { FIRST_WAIT = 4, SECOND_WAIT = 256, LONGEST_WAIT = 2048 }; /* passes */
enum { MIN_PASSES = 3, ENOUGH_TIMINGS = 128 };                   /* of a trial */

#define NOISE 0.15f    /* the standard deviation of a timing's logarithm */
#define MIN_GAIN 0.02f /* for a trial count to win */

mr_thread_tuner mr_thread_tuner_start(uint32_t threads, uint32_t best) {
    return (mr_thread_tuner){.threads = threads, .best = best, .wait = FIRST_WAIT, .interval = SECOND_WAIT};
}

uint32_t mr_thread_tuner_next(const mr_thread_tuner *tuner) {
    return tuner->trial_is_next ? tuner->trial_threads : tuner->best;
}

static uint32_t threads_in(const mr_thread_tuner *tuner, uint32_t trial) {
    uint32_t count = (uint32_t)lroundf((float)tuner->best * STEPS[trial]);
    return MR_MIN(MR_MAX(count, 1), tuner->threads);
}

static bool is_new(const mr_thread_tuner *tuner, uint32_t trial) {
    for (uint32_t earlier = 0; earlier < trial; earlier++)
        if (threads_in(tuner, earlier) == threads_in(tuner, trial))
            return false;
    return threads_in(tuner, trial) != tuner->best;
}

/* Begins the round's next trial, or the wait for the next round. */
static void next_trial(mr_thread_tuner *tuner) {
    while (tuner->trial < MR_COUNT(STEPS) && !is_new(tuner, tuner->trial))
        tuner->trial++;
    mr_thread_tuner next = {.threads = tuner->threads, .best = tuner->best, .interval = tuner->interval};
    if (tuner->trial < MR_COUNT(STEPS)) {
        next.trial_threads = threads_in(tuner, tuner->trial);
        next.trial = tuner->trial + 1;
    } else {
        next.wait = tuner->interval;
        next.interval = MR_MIN(2 * tuner->interval, LONGEST_WAIT);
    }
    *tuner = next;
}

/* A count that is clearly slower is dropped at once. Winning takes several passes, as one can be lucky. */
static void judge(mr_thread_tuner *tuner) {
    float gain = tuner->error_sum[0] / tuner->timings[0] - tuner->error_sum[1] / tuner->timings[1];
    float margin = 2 * NOISE * sqrtf(1 / tuner->timings[0] + 1 / tuner->timings[1]);
    bool enough = tuner->timings[1] >= ENOUGH_TIMINGS;
    if (tuner->passes >= MIN_PASSES && gain > MIN_GAIN + (enough ? 0 : margin)) {
        tuner->best = tuner->trial_threads;
        tuner->trial = 0;
        tuner->interval = SECOND_WAIT;
        next_trial(tuner);
    } else if (gain < MIN_GAIN - margin || (enough && tuner->passes >= MIN_PASSES)) {
        next_trial(tuner);
    }
}

void mr_thread_tuner_observe(mr_thread_tuner *tuner, float error_sum, uint32_t timings) {
    if (!tuner->trial_threads) {
        if (--tuner->wait == 0)
            next_trial(tuner);
        return;
    }
    if (timings == 0)
        return;
    bool was_trial = tuner->trial_is_next;
    tuner->error_sum[was_trial] += error_sum;
    tuner->timings[was_trial] += (float)timings;
    tuner->trial_is_next = !was_trial;
    if (was_trial) {
        tuner->passes++;
        judge(tuner);
    }
}
