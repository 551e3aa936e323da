/* What drafts gain and what they cost, and from that how many to make and to check. Pure.
 *
 * Costs are relative to a pass of one row, so they hold while the context grows or the machine gets busy. */
#ifndef MR_ENGINE_ODDS_H
#define MR_ENGINE_ODDS_H

#include "backend/shape.h"
#include "moraine.h"

enum { MR_MOST_DRAFTS = MR_DECODE_ROWS - 1, MR_ODDS_CLASSES = 8 };

/* How often a draft stands, given that those before it did. */
typedef struct mr_rate {
    float value, trials;
} mr_rate;

/* What is remembered between runs. Only floats, as its file is this structure. */
typedef struct mr_odds {
    mr_rate by_depth[MR_MOST_DRAFTS];   /* the draft layer's drafts, before they are made */
    mr_rate by_chance[MR_ODDS_CLASSES]; /* and after, by how likely it finds them */
    mr_rate by_match[MR_ODDS_CLASSES];  /* drafts from the context, by the length of the match */
    float row_cost[MR_MOST_DRAFTS];     /* of the second row of a pass, the third, and so on */
    float layer_cost;                   /* of a draft pass */
    float joint_lead; /* how much more often the joint RMS alone was right than the other alone */
} mr_odds;

typedef struct mr_tuner {
    mr_odds odds;
    double unit;   /* seconds of a pass of one row, lately */
    double credit; /* what may be spent on drafts that are not expected to pay, to learn from them */
    uint32_t passes, probes;
    uint32_t seen; /* a bit for each kind of pass, since the first of a kind records a graph and is slow */
    uint32_t last_rows;
    double last_seconds;
} mr_tuner;

mr_tuner mr_tuner_start(void);

mr_rate *mr_odds_by_chance(mr_odds *odds, float chance);
mr_rate *mr_odds_by_match(mr_odds *odds, uint32_t length);
void mr_rate_learn(mr_rate *rate, bool stood);
bool mr_odds_joint_rms(const mr_odds *odds);
/* Learns from a token that the draft layer guessed with both forms of its RMS. */
void mr_odds_learn_rms(mr_odds *odds, bool joint_right, bool other_right);

/* A job's drafts. */
typedef struct mr_bid {
    uint32_t count;
    float stands[MR_MOST_DRAFTS]; /* the chance that a draft stands, with all before it */
    uint32_t granted;
} mr_bid;

/* Adds a draft that stands at `rate` if those before it do. */
void mr_bid_raise(mr_bid *bid, float rate);
/* Shares out up to `free_rows` beside `firm_rows` for the most tokens in the time, of which `draft_passes`
 * have been spent. Returns the tokens expected in the time of a pass of one row. */
double mr_odds_allot(const mr_odds *odds, mr_bid *bids, uint32_t count, uint32_t firm_rows,
                     uint32_t free_rows, uint32_t draft_passes);
/* Whether one more draft pass, for the bids that are `layering`, is expected to raise that. */
bool mr_odds_layer_pays(const mr_odds *odds, const mr_bid *bids, const bool *layering, uint32_t count,
                        uint32_t firm_rows, uint32_t free_rows, uint32_t draft_passes);

/* What the next pass does to learn. */
typedef enum mr_probe {
    MR_PROBE_NONE,
    MR_PROBE_PLAIN,  /* no drafts, which shows what they cost */
    MR_PROBE_DEEPER, /* one more draft pass than seems to pay */
    MR_PROBE_RMS,    /* the first draft with both forms of the RMS */
} mr_probe;

mr_probe mr_tuner_probe(mr_tuner *tuner);
void mr_tuner_pass_ran(mr_tuner *tuner, uint32_t rows, double seconds);
void mr_tuner_draft_ran(mr_tuner *tuner, uint32_t rows, double seconds);

#endif
