/* A linear cost model that is fitted online: seconds = the sum over terms of rate * amount. */
#ifndef MR_EXPERTS_POLICY_COST_MODEL_H
#define MR_EXPERTS_POLICY_COST_MODEL_H

#include <stdint.h>

enum {
    MR_COST_CALL,      /* 1 */
    MR_COST_BYTE,      /* bytes of experts */
    MR_COST_PICK_BYTE, /* the same bytes again, for each row beyond the first that uses them */
    MR_COST_CONTENDED, /* bytes read while the other side also reads RAM */
    MR_COST_TERMS,
};

typedef struct mr_work {
    float amount[MR_COST_TERMS];
} mr_work;

typedef struct mr_cost {
    float rate[MR_COST_TERMS];                      /* seconds for one of each term; positive */
    float covariance[MR_COST_TERMS][MR_COST_TERMS]; /* of the rates' logarithms */
    int outliers;                                   /* in a row; negative for times that were too short */
    uint64_t observations;
} mr_cost;

/* A model with initial rates, which may be wrong by a large factor. */
mr_cost mr_cost_prior(float call, float byte, float pick_byte, float contended);

static inline float mr_cost_seconds(const mr_cost *cost, mr_work work) {
    float seconds = 0;
    for (int term = 0; term < MR_COST_TERMS; term++)
        seconds += cost->rate[term] * work.amount[term];
    return seconds;
}

/* The logarithm of `seconds` over the estimate. */
float mr_cost_error(const mr_cost *cost, mr_work work, float seconds);
/* One outlier moves the estimate little; several in a row replace it. */
void mr_cost_observe(mr_cost *cost, mr_work work, float seconds);
/* Lets a pass go by. The longer since the last timings, the more the next ones count. */
void mr_cost_age(mr_cost *cost);

#endif
