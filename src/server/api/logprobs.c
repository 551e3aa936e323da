/* logprob[t] = logits[t] - max - log(sum(exp(logits - max))), and the top k by insertion. */
#include "server/api/logprobs.h"

#include "base/numbers.h"

#include <math.h>

#define NEGLIGIBLE 24.0F      /* a million tokens this far below the best move the sum by under 1e-4 */
#define IMPOSSIBLE (-9999.0F) /* JSON has no infinity */

void mr_logprobs_compute(const float *logits, uint32_t vocabulary, moraine_token chosen,
                         uint32_t top_logprobs, mr_logprobs *logprobs) {
    *logprobs = (mr_logprobs){.chosen = {chosen, logits[chosen]}};
    mr_token_logprob *best = logprobs->top_logprobs;
    uint32_t wanted = MR_MAX(top_logprobs, 1), found = 0;
    for (uint32_t token = 0; token < vocabulary; token++) {
        if (found == wanted && !(logits[token] > best[found - 1].logprob))
            continue;
        found += found < wanted;
        uint32_t place = found - 1;
        for (; place > 0 && logits[token] > best[place - 1].logprob; place--)
            best[place] = best[place - 1];
        best[place] = (mr_token_logprob){(moraine_token)token, logits[token]};
    }

    float top = best[0].logprob;
    double sum = 0;
    for (uint32_t token = 0; token < vocabulary; token++)
        if (logits[token] > top - NEGLIGIBLE)
            sum += expf(logits[token] - top);
    float excess = (float)log(sum);
    logprobs->top_count = MR_MIN(top_logprobs, found);
    logprobs->chosen.logprob = fmaxf(logprobs->chosen.logprob - top - excess, IMPOSSIBLE);
    for (uint32_t i = 0; i < logprobs->top_count; i++)
        best[i].logprob = fmaxf(best[i].logprob - top - excess, IMPOSSIBLE);
}
