/* Runs one operation of every layer on given streams, and keeps what the taps show. */
#ifndef MR_TESTS_SUPPORT_TRIAL_H
#define MR_TESTS_SUPPORT_TRIAL_H

#include "support/suite.h"

typedef enum trial_operation {
    TRIAL_READ,
    TRIAL_DELTA,
    TRIAL_ATTENTION,
    TRIAL_MOE,
    TRIAL_NGRAM,
    TRIAL_LOGITS,
} trial_operation;

/* Row r is token r of one sequence. All blocks of the indexer get the same rotation, so equal tokens give
 * equal block keys. */
typedef struct trial {
    const mr_weights *weights;
    trial_operation operation;
    const uint32_t *passes; /* the rows of each, and then 0 */
    const float *streams;   /* [rows][MR_STREAMS][width], the same for every layer */
} trial;

/* Each is [layers][rows][its count]. */
typedef struct trial_outcome {
    size_t value_count, weight_count, choice_count;
    float *values;     /* what the operation added to the streams; or u; or the logits */
    float *weights;    /* w after TRIAL_READ, the experts' after TRIAL_MOE */
    uint32_t *choices; /* experts or blocks */
} trial_outcome;

uint32_t trial_rows(const uint32_t *passes);
/* If `routing` is not NULL, the MoE takes its experts, which only the CPU can do. */
trial_outcome trial_run(const suite_target *target, const trial *t, const trial_outcome *routing);
void trial_outcome_free(trial_outcome *outcome);

#endif
