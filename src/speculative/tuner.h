/* Speculative decoding's policy: how many drafts to make and to verify, from measured acceptance rates and
 * costs. Pure. engine/speculate.c makes the drafts.
 *
 * It maximises the tokens per unit of time in the long run. For that, each pass maximises its gain,
 *
 *   sum of P(accepted) over the drafts verified - rate * (their rows' costs + mtp_cost * MTP steps)
 *
 * where `rate` is the tokens per unit of cost that recent passes gave. A pass costs 1 + row_cost[0] + ... +
 * row_cost[rows - 2]: a further row is not free in a mixture of experts, since it picks further experts.
 * Costs are relative to a pass of one row, so they hold while the context grows or the machine gets busy. */
#ifndef MR_SPECULATIVE_TUNER_H
#define MR_SPECULATIVE_TUNER_H

#include "backend/shape.h"
#include "moraine.h"

enum { MR_MAX_DRAFTS = MR_DECODE_ROWS - 1, MR_SPEC_BUCKETS = 8 };

/* A running mean of how often a draft is accepted, given that those before it were. */
typedef struct mr_accept_rate {
    float value, trials;
} mr_accept_rate;

/* What is saved between runs. Only floats, as its file is this structure. */
typedef struct mr_spec_stats {
    mr_accept_rate by_depth[MR_MAX_DRAFTS];         /* MTP drafts before they are made, */
    mr_accept_rate by_probability[MR_SPEC_BUCKETS]; /* and after, by the probability that MTP gives them */
    mr_accept_rate by_match[MR_SPEC_BUCKETS];       /* prompt lookup's drafts, by the length of the match */
    float row_cost[MR_MAX_DRAFTS];                  /* of the second row of a pass, the third, and so on */
    float mtp_cost;                                 /* of an MTP step */
    float joint_lead; /* how much more often only the joint RMS was right than only the other */
} mr_spec_stats;

/* Sums over passes, in which older ones fade. */
typedef struct mr_spec_totals {
    double tokens, cost;
} mr_spec_totals;

typedef struct mr_spec_tuner {
    mr_spec_stats stats;
    mr_spec_totals recent[MR_DECODE_ROWS]; /* of the passes with one job, with two, and so on */
    double drafting_cost;                  /* of the MTP steps since the last pass */
    double unit;                           /* seconds of a pass of one row, lately */
    double credit; /* what may be spent on drafts that are not expected to pay, to learn from them */
    uint32_t passes, probes;
    uint32_t since_plain; /* passes since one without drafts */
    uint32_t seen; /* a bit for each kind of pass, since the first of a kind captures a graph and is slow */
    uint32_t last_rows;
    double last_seconds;
} mr_spec_tuner;

mr_spec_tuner mr_tuner_start(void);

mr_accept_rate *mr_spec_rate_by_probability(mr_spec_stats *stats, float probability);
mr_accept_rate *mr_spec_rate_by_match(mr_spec_stats *stats, uint32_t length);
void mr_accept_rate_update(mr_accept_rate *rate, bool accepted);
/* From an MTP draft after `depth` right ones. The trials of all of `by_probability` fade together, so they
 * also say how often each occurs. */
void mr_spec_learn_mtp(mr_spec_stats *stats, uint32_t depth, float probability, bool accepted);
bool mr_spec_joint_rms(const mr_spec_stats *stats);
/* The MTP layer's input can be normalised by one RMS over all residual streams (joint) or by one for each.
 * This learns which is better, from a token that was drafted with both. */
void mr_spec_learn_rms(mr_spec_stats *stats, bool joint_right, bool other_right);

/* A job's drafts, and how many of them the next pass verifies. */
typedef struct mr_proposal {
    uint32_t count;
    float acceptance[MR_MAX_DRAFTS]; /* the probability that a draft and all before it are accepted */
    uint32_t granted;
} mr_proposal;

/* Adds a draft that is accepted at `rate` if those before it are. */
void mr_proposal_add(mr_proposal *proposal, float rate);
/* Grants up to `free_rows` drafts beside `committed_rows`, the likeliest first, so as to maximise the gain
 * above. Returns that gain, before the cost of the MTP steps. */
double mr_spec_allocate(const mr_spec_tuner *tuner, mr_proposal *proposals, uint32_t count,
                        uint32_t committed_rows, uint32_t free_rows);
/* Whether one more MTP step, for the proposals with `uses_mtp`, is expected to raise the gain. */
bool mr_spec_mtp_step_pays(const mr_spec_tuner *tuner, const mr_proposal *proposals, const bool *uses_mtp,
                           uint32_t count, uint32_t committed_rows, uint32_t free_rows, uint32_t mtp_steps);

/* What the next pass does to explore. */
typedef enum mr_spec_probe {
    MR_PROBE_NONE,
    MR_PROBE_PLAIN,  /* no drafts, which shows what they cost */
    MR_PROBE_DEEPER, /* one more MTP step than seems to pay */
    MR_PROBE_RMS,    /* the first draft with both forms of the RMS */
} mr_spec_probe;

mr_spec_probe mr_tuner_probe(mr_spec_tuner *tuner);
/* After a pass in which `jobs` decoded, and got `tokens` in all. */
void mr_tuner_pass_ran(mr_spec_tuner *tuner, uint32_t jobs, uint32_t rows, uint32_t tokens, double seconds);
void mr_tuner_mtp_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds);

#endif
