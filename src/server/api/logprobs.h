/* The log-probabilities of a generated token and of the likeliest ones, under the model's own distribution:
 * before temperature, penalties and masks. */
#ifndef MR_SERVER_API_LOGPROBS_H
#define MR_SERVER_API_LOGPROBS_H

#include "moraine.h"

enum { MR_MAX_TOP_LOGPROBS = 20 };

typedef struct mr_token_logprob {
    moraine_token token;
    float logprob;
} mr_token_logprob;

typedef struct mr_logprobs {
    mr_token_logprob chosen;
    uint32_t top_count;
    mr_token_logprob top_logprobs[MR_MAX_TOP_LOGPROBS]; /* the likeliest tokens, best first */
} mr_logprobs;

void mr_logprobs_compute(const float *logits, uint32_t vocabulary, moraine_token chosen,
                         uint32_t top_logprobs, mr_logprobs *logprobs);

#endif
