/* Log-probabilities of generated tokens, under the model's own distribution. */
#ifndef MR_SERVER_LOGPROBS_H
#define MR_SERVER_LOGPROBS_H

#include "moraine.h"

enum { MR_MAX_TOP_LOGPROBS = 20 };

typedef struct mr_token_logprob {
    moraine_token token;
    float logprob;
} mr_token_logprob;

typedef struct mr_logprobs {
    mr_token_logprob chosen;
    uint32_t rival_count;
    mr_token_logprob rivals[MR_MAX_TOP_LOGPROBS]; /* the likeliest tokens, best first */
} mr_logprobs;

void mr_logprobs_compute(const float *logits, uint32_t vocabulary, moraine_token chosen, uint32_t rivals,
                         mr_logprobs *score);

#endif
