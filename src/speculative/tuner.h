/* What drafts gain and what they cost, and from that how many to make and to check. Pure.
 *
 * Costs are relative to a pass of one row, so they hold while the context grows or the machine gets busy. */
#ifndef MR_SPECULATIVE_TUNER_H
#define MR_SPECULATIVE_TUNER_H

#include "backend/shape.h"
#include "moraine.h"

enum { MR_MAX_DRAFTS = MR_DECODE_ROWS - 1, MR_SPEC_BUCKETS = 8 };

/* How often a draft stands, given that those before it did. */
typedef struct mr_accept_rate {
    float value, trials;
} mr_accept_rate;

/* What is remembered between runs. Only floats, as its file is this structure. */
typedef struct mr_spec_stats {
    mr_accept_rate by_depth[MR_MAX_DRAFTS];         /* the draft layer's drafts, before they are made */
    mr_accept_rate by_probability[MR_SPEC_BUCKETS]; /* and after, by how likely it finds them */
    mr_accept_rate by_match[MR_SPEC_BUCKETS];       /* drafts from the context, by the length of the match */
    float row_cost[MR_MAX_DRAFTS];                  /* of the second row of a pass, the third, and so on */
    float mtp_cost;                                 /* of a draft pass */
    float joint_lead; /* how much more often the joint RMS alone was right than the other alone */
} mr_spec_stats;

typedef struct mr_spec_tuner {
    mr_spec_stats stats;
    double unit;   /* seconds of a pass of one row, lately */
    double credit; /* what may be spent on drafts that are not expected to pay, to learn from them */
    uint32_t passes, probes;
    uint32_t seen; /* a bit for each kind of pass, since the first of a kind records a graph and is slow */
    uint32_t last_rows;
    double last_seconds;
} mr_spec_tuner;

mr_spec_tuner mr_tuner_start(void);

mr_accept_rate *mr_spec_rate_by_probability(mr_spec_stats *odds, float chance);
mr_accept_rate *mr_spec_rate_by_match(mr_spec_stats *odds, uint32_t length);
void mr_accept_rate_update(mr_accept_rate *rate, bool stood);
bool mr_spec_joint_rms(const mr_spec_stats *odds);
/* Learns from a token that the draft layer guessed with both forms of its RMS. */
void mr_spec_learn_rms(mr_spec_stats *odds, bool joint_right, bool other_right);

/* A job's drafts. */
typedef struct mr_proposal {
    uint32_t count;
    float acceptance[MR_MAX_DRAFTS]; /* the chance that a draft stands, with all before it */
    uint32_t granted;
} mr_proposal;

/* Adds a draft that stands at `rate` if those before it do. */
void mr_proposal_add(mr_proposal *bid, float rate);
/* Shares out up to `free_rows` beside `firm_rows` for the most tokens in the time, of which `draft_passes`
 * have been spent. Returns the tokens expected in the time of a pass of one row. */
double mr_spec_allocate(const mr_spec_stats *odds, mr_proposal *bids, uint32_t count, uint32_t firm_rows,
                        uint32_t free_rows, uint32_t draft_passes);
/* Whether one more draft pass, for the bids that are `layering`, is expected to raise that. */
bool mr_spec_mtp_step_pays(const mr_spec_stats *odds, const mr_proposal *bids, const bool *layering,
                           uint32_t count, uint32_t firm_rows, uint32_t free_rows, uint32_t draft_passes);

/* What the next pass does to learn. */
typedef enum mr_spec_probe {
    MR_PROBE_NONE,
    MR_PROBE_PLAIN,  /* no drafts, which shows what they cost */
    MR_PROBE_DEEPER, /* one more draft pass than seems to pay */
    MR_PROBE_RMS,    /* the first draft with both forms of the RMS */
} mr_spec_probe;

mr_spec_probe mr_tuner_probe(mr_spec_tuner *tuner);
void mr_tuner_pass_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds);
void mr_tuner_mtp_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds);

#endif
