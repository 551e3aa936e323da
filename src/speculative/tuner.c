/* Learning acceptance rates and costs, and choosing the draft length from them. */
#include "speculative/tuner.h"

#include "base/numbers.h"
#include "speculative/lookup.h"

#include <math.h>
#include <string.h>

#define PROBE_SHARE 0.008 /* of the time of decode passes */
#define MAX_TRIALS 48.0F  /* older ones fade */
#define PRIOR_TRIALS 2.0F
#define RMS_MARGIN 8.0F /* the lead that changes the form; twice that is the most that is counted */
#define MIN_COST 0.01
/* The share of its error that corrects a row's cost: at first, and once the priors are overcome. Cache misses
 * make a pass's time vary by more than a row costs. */
#define EARLY_GAIN 0.15
#define LATE_GAIN 0.04
#define USELESS_RATE 0.05F /* below it there is no telling the forms of the RMS apart */

enum { PLAIN_EVERY = 128, EARLY_PLAIN_EVERY = 4, EARLY_PASSES = 16, EARLY_GAIN_PASSES = 128 };

static double clamp(double value, double low, double high) {
    return fmin(fmax(value, low), high);
}

/* The priors are optimistic, so that everything gets tried. */
mr_spec_tuner mr_tuner_start(void) {
    mr_spec_tuner tuner = {.stats = {.mtp_cost = 0.08F, .joint_lead = -RMS_MARGIN}};
    for (size_t i = 0; i < MR_MAX_DRAFTS; i++) {
        tuner.stats.by_depth[i] = (mr_accept_rate){0.75F, PRIOR_TRIALS};
        tuner.stats.row_cost[i] = 0.15F;
    }
    for (size_t i = 0; i < MR_SPEC_BUCKETS; i++) {
        tuner.stats.by_probability[i] = (mr_accept_rate){((float)i + 0.5F) / MR_SPEC_BUCKETS, PRIOR_TRIALS};
        tuner.stats.by_match[i] = (mr_accept_rate){0.3F + 0.09F * (float)i, PRIOR_TRIALS};
    }
    return tuner;
}

/* ---- Acceptance ---- */

mr_accept_rate *mr_spec_rate_by_probability(mr_spec_stats *stats, float probability) {
    return &stats->by_probability[(size_t)clamp(probability * MR_SPEC_BUCKETS, 0, MR_SPEC_BUCKETS - 1)];
}

mr_accept_rate *mr_spec_rate_by_match(mr_spec_stats *stats, uint32_t length) {
    static const uint32_t starts[MR_SPEC_BUCKETS] = {MR_LOOKUP_MIN_MATCH, 4, 6, 8, 12, 20, 32,
                                                     MR_LOOKUP_MAX_MATCH};
    size_t kind = MR_SPEC_BUCKETS - 1;
    while (kind > 0 && length < starts[kind])
        kind--;
    return &stats->by_match[kind];
}

void mr_accept_rate_update(mr_accept_rate *rate, bool accepted) {
    rate->trials = fminf(rate->trials + 1, MAX_TRIALS);
    rate->value += ((float)accepted - rate->value) / rate->trials;
}

bool mr_spec_joint_rms(const mr_spec_stats *stats) {
    return stats->joint_lead > 0;
}

/* Both forms draft the same position, so the text, which matters far more than the form, cancels out. */
void mr_spec_learn_rms(mr_spec_stats *stats, bool joint_right, bool other_right) {
    bool before = mr_spec_joint_rms(stats);
    stats->joint_lead =
        (float)clamp(stats->joint_lead + (joint_right - other_right), -2 * RMS_MARGIN, 2 * RMS_MARGIN);
    if (mr_spec_joint_rms(stats) != before)
        stats->joint_lead = before ? -RMS_MARGIN : RMS_MARGIN;
}

/* ---- Choosing ---- */

static double pass_cost(const mr_spec_stats *stats, uint32_t rows) {
    double cost = 1;
    for (uint32_t row = 1; row < rows; row++)
        cost += stats->row_cost[row - 1];
    return cost;
}

void mr_proposal_add(mr_proposal *proposal, float rate) {
    proposal->acceptance[proposal->count] =
        rate * (proposal->count ? proposal->acceptance[proposal->count - 1] : 1);
    proposal->count++;
}

double mr_spec_allocate(const mr_spec_stats *stats, mr_proposal *proposals, uint32_t count,
                        uint32_t committed_rows, uint32_t free_rows, uint32_t mtp_steps) {
    const double spent = (double)stats->mtp_cost * mtp_steps;
    double tokens = count, best = tokens / (spent + pass_cost(stats, committed_rows));
    uint32_t taken[MR_DECODE_ROWS] = {0};
    for (uint32_t i = 0; i < count; i++)
        proposals[i].granted = 0;
    for (uint32_t rows = 1; rows <= free_rows; rows++) {
        uint32_t likeliest = count;
        for (uint32_t i = 0; i < count; i++)
            if (taken[i] < proposals[i].count &&
                (likeliest == count ||
                 proposals[i].acceptance[taken[i]] > proposals[likeliest].acceptance[taken[likeliest]]))
                likeliest = i;
        if (likeliest == count)
            break;
        tokens += proposals[likeliest].acceptance[taken[likeliest]++];
        double rate = tokens / (spent + pass_cost(stats, committed_rows + rows));
        for (uint32_t i = 0; i < count && rate > best; i++)
            proposals[i].granted = taken[i];
        best = fmax(best, rate);
    }
    return best;
}

bool mr_spec_mtp_step_pays(const mr_spec_stats *stats, const mr_proposal *proposals, const bool *uses_mtp,
                           uint32_t count, uint32_t committed_rows, uint32_t free_rows, uint32_t mtp_steps) {
    mr_proposal trial[MR_DECODE_ROWS];
    memcpy(trial, proposals, count * sizeof *proposals);
    const double without = mr_spec_allocate(stats, trial, count, committed_rows, free_rows, mtp_steps);
    for (uint32_t i = 0; i < count; i++)
        if (uses_mtp[i])
            mr_proposal_add(&trial[i], stats->by_depth[mtp_steps].value);
    return mr_spec_allocate(stats, trial, count, committed_rows, free_rows, mtp_steps + 1) > without;
}

mr_spec_probe mr_tuner_probe(mr_spec_tuner *tuner) {
    if (tuner->passes % (tuner->passes < EARLY_PASSES ? EARLY_PLAIN_EVERY : PLAIN_EVERY) == 1)
        return MR_PROBE_PLAIN;
    if (tuner->credit < tuner->stats.mtp_cost)
        return MR_PROBE_NONE;
    tuner->credit = 0;
    return tuner->probes++ % 2 && tuner->stats.by_depth[0].value > USELESS_RATE ? MR_PROBE_RMS
                                                                                : MR_PROBE_DEEPER;
}

/* ---- Costs ---- */

static bool seen_before(mr_spec_tuner *tuner, uint32_t kind) {
    bool seen = tuner->seen >> kind & 1;
    tuner->seen |= 1U << kind;
    return seen;
}

/* Two passes in a row ran under the same conditions, so their ratio is that of their rows alone. */
static void compare_passes(mr_spec_tuner *tuner, uint32_t few, uint32_t many, double ratio) {
    mr_spec_stats *stats = &tuner->stats;
    const double gain = tuner->passes < EARLY_GAIN_PASSES ? EARLY_GAIN : LATE_GAIN;
    double expected = pass_cost(stats, many), error = pass_cost(stats, few) * ratio - expected;
    double step = gain * clamp(error, -expected / 3, expected / 2) / (many - few);
    double mean = (pass_cost(stats, MR_DECODE_ROWS) - 1) / MR_MAX_DRAFTS;
    for (uint32_t row = 1; row < MR_DECODE_ROWS; row++) {
        /* Rows that seem too costly are not tried, so their estimates decay towards the mean. */
        double cost = stats->row_cost[row - 1];
        cost += row >= few && row < many ? step : 0.002 * (mean - cost);
        stats->row_cost[row - 1] = (float)clamp(cost, MIN_COST, 1);
    }
}

void mr_tuner_pass_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds) {
    tuner->passes++;
    tuner->credit += PROBE_SHARE;
    if (!seen_before(tuner, rows) || seconds <= 0)
        return;
    if (tuner->last_rows && rows > tuner->last_rows)
        compare_passes(tuner, tuner->last_rows, rows, seconds / tuner->last_seconds);
    else if (rows < tuner->last_rows)
        compare_passes(tuner, rows, tuner->last_rows, tuner->last_seconds / seconds);
    tuner->last_rows = rows;
    tuner->last_seconds = seconds;
    double unit = seconds / pass_cost(&tuner->stats, rows);
    tuner->unit += tuner->unit > 0 ? 0.25 * (fmin(unit, 2 * tuner->unit) - tuner->unit) : unit;
}

void mr_tuner_mtp_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds) {
    if (!seen_before(tuner, MR_DECODE_ROWS + rows) || tuner->unit <= 0)
        return;
    double cost = tuner->stats.mtp_cost;
    cost += 0.1 * (fmin(seconds / tuner->unit, 3 * cost) - cost);
    tuner->stats.mtp_cost = (float)clamp(cost, MIN_COST, 1);
}
