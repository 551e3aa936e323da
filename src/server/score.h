/* Log-probabilities of generated tokens, under the model's own distribution. */
#ifndef MR_SERVER_SCORE_H
#define MR_SERVER_SCORE_H

#include "moraine.h"

enum { MR_MAX_RIVALS = 20 };

typedef struct mr_candidate {
    moraine_token token;
    float logprob;
} mr_candidate;

typedef struct mr_score {
    mr_candidate chosen;
    uint32_t rival_count;
    mr_candidate rivals[MR_MAX_RIVALS]; /* the likeliest tokens, best first */
} mr_score;

void mr_score_make(const float *logits, uint32_t vocabulary, moraine_token chosen, uint32_t rivals,
                   mr_score *score);

#endif
