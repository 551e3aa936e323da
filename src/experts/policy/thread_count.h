/* Tunes how many threads compute the CPU's experts. More can be slower: on efficiency cores, across sockets,
 * or beside other programs. Now and then other counts are tried, in passes that alternate with the best
 * count's. */
#ifndef MR_EXPERTS_POLICY_THREAD_COUNT_H
#define MR_EXPERTS_POLICY_THREAD_COUNT_H

#include <stdbool.h>
#include <stdint.h>

typedef struct mr_thread_tuner {
    uint32_t threads, best;
    uint32_t trial_threads;         /* the count on trial, or 0 */
    bool trial_is_next;             /* the next pass uses it */
    uint32_t trial;                 /* how many of this round's trials have begun */
    uint32_t wait;                  /* passes until the next round, */
    uint32_t interval;              /* and the wait after it */
    float error_sum[2], timings[2]; /* of this trial: the best's, the trial count's */
    uint32_t passes;                /* with the trial count */
} mr_thread_tuner;

mr_thread_tuner mr_thread_tuner_start(uint32_t threads, uint32_t best);
/* For the next pass. */
uint32_t mr_thread_tuner_next(const mr_thread_tuner *tuner);
/* A pass in which the CPU worked `timings` times, or never. `error_sum` adds up the logarithms of its times
 * over the times expected of the best count. */
void mr_thread_tuner_observe(mr_thread_tuner *tuner, float error_sum, uint32_t timings);

#endif
