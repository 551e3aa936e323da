/* An extended Kalman filter over the logarithms of the rates. So they stay positive, errors are relative,
 * and a timing corrects mostly the terms that make up the estimate and are least certain. */
#include "experts/policy/cost_model.h"

#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>

/* The variance of each rate's logarithm, when nothing is known. */
static const float PRIOR_VARIANCE[MR_COST_TERMS] = {0.5f, 1, 0.5f, 1.5};

#define NOISE_VARIANCE 0.03f /* of a timing's logarithm */
#define OUTLIER_SIGMAS 2.5f  /* standard deviations */
#define FORGETTING 0.001f    /* the step back towards the prior, in a pass */
/* Clocks tick about every microsecond, and no work that is timed here takes a minute. */
#define SHORTEST 0.5e-6f
#define LONGEST 60.f
#define NEGLIGIBLE 1e-9f   /* a covariance; on its way to zero it would become a slow, denormal number */
#define LOWEST_RATE 1e-15f /* a rate of zero could never grow again */

enum { OUTLIERS_TO_RESET = 3 };

static void forget(mr_cost *cost, float share) {
    for (int i = 0; i < MR_COST_TERMS; i++) {
        for (int j = 0; j < MR_COST_TERMS; j++) {
            float kept = cost->covariance[i][j] * (1 - share);
            cost->covariance[i][j] = fabsf(kept) < NEGLIGIBLE ? 0 : kept;
        }
        cost->covariance[i][i] += share * PRIOR_VARIANCE[i];
    }
}

mr_cost mr_cost_prior(float call, float byte, float pick_byte, float contended) {
    mr_cost cost = {.rate = {call, byte, pick_byte, contended}};
    forget(&cost, 1);
    return cost;
}

void mr_cost_age(mr_cost *cost) {
    forget(cost, FORGETTING);
}

float mr_cost_error(const mr_cost *cost, mr_work work, float seconds) {
    float plausible = seconds > SHORTEST ? MR_MIN(seconds, LONGEST) : SHORTEST;
    return logf(plausible / mr_cost_seconds(cost, work));
}

static void correct(mr_cost *cost, int term, float logarithm) {
    float rate = cost->rate[term] * expf(logarithm);
    cost->rate[term] = MR_MIN(MR_MAX(rate, LOWEST_RATE), LONGEST);
}

void mr_cost_observe(mr_cost *cost, mr_work work, float seconds) {
    float estimate = mr_cost_seconds(cost, work), share[MR_COST_TERMS];
    for (int i = 0; i < MR_COST_TERMS; i++)
        share[i] = cost->rate[i] * work.amount[i] / estimate;
    float cross_covariance[MR_COST_TERMS] = {0}, variance = NOISE_VARIANCE;
    for (int i = 0; i < MR_COST_TERMS; i++) {
        for (int j = 0; j < MR_COST_TERMS; j++)
            cross_covariance[i] += cost->covariance[i][j] * share[j];
        variance += share[i] * cross_covariance[i];
    }

    float error = mr_cost_error(cost, work, seconds), bound = OUTLIER_SIGMAS * sqrtf(variance);
    int outlier = (error > bound) - (error < -bound);
    cost->outliers = outlier * cost->outliers > 0 ? cost->outliers + outlier : outlier;
    cost->observations++;
    if (abs(cost->outliers) == OUTLIERS_TO_RESET) {
        cost->outliers = 0;
        forget(cost, 1);
        for (int i = 0; i < MR_COST_TERMS; i++)
            correct(cost, i, work.amount[i] > 0 ? error : 0);
    }
    if (outlier)
        return;

    for (int i = 0; i < MR_COST_TERMS; i++) {
        if (cross_covariance[i] == 0)
            continue;
        float gain = cross_covariance[i] / variance;
        correct(cost, i, gain * error);
        for (int j = 0; j < MR_COST_TERMS; j++)
            cost->covariance[i][j] -= gain * cross_covariance[j];
    }
}
