#include "engine/odds.h"

#include "base/numbers.h"
#include "engine/suffix.h"

#include <math.h>
#include <string.h>

#define PROBE_SHARE 0.008 /* of the time of decode passes */
#define MOST_TRIALS 48.0F /* older ones fade */
#define PRIOR_TRIALS 2.0F
#define RMS_MARGIN 8.0F /* the lead that changes the form; twice that is the most that is counted */
#define LEAST_COST 0.01
#define USELESS_RATE 0.05F /* below it there is no telling the forms of the RMS apart */

enum { PLAIN_EVERY = 128, EARLY_PLAIN_EVERY = 4, EARLY_PASSES = 16 };

static double clamp(double value, double low, double high) {
    return fmin(fmax(value, low), high);
}

/* The priors are hopeful, so that everything gets tried. */
mr_tuner mr_tuner_start(void) {
    mr_tuner tuner = {.odds = {.layer_cost = 0.08F, .joint_lead = -RMS_MARGIN}};
    for (size_t i = 0; i < MR_MOST_DRAFTS; i++) {
        tuner.odds.by_depth[i] = (mr_rate){0.75F, PRIOR_TRIALS};
        tuner.odds.row_cost[i] = 0.15F;
    }
    for (size_t i = 0; i < MR_ODDS_CLASSES; i++) {
        tuner.odds.by_chance[i] = (mr_rate){((float)i + 0.5F) / MR_ODDS_CLASSES, PRIOR_TRIALS};
        tuner.odds.by_match[i] = (mr_rate){0.3F + 0.09F * (float)i, PRIOR_TRIALS};
    }
    return tuner;
}

/* ---- Acceptance ---- */

mr_rate *mr_odds_by_chance(mr_odds *odds, float chance) {
    return &odds->by_chance[(size_t)clamp(chance * MR_ODDS_CLASSES, 0, MR_ODDS_CLASSES - 1)];
}

mr_rate *mr_odds_by_match(mr_odds *odds, uint32_t length) {
    static const uint32_t starts[MR_ODDS_CLASSES] = {MR_SUFFIX_LEAST, 4, 6, 8, 12, 20, 32, MR_SUFFIX_MOST};
    size_t kind = MR_ODDS_CLASSES - 1;
    while (kind > 0 && length < starts[kind])
        kind--;
    return &odds->by_match[kind];
}

void mr_rate_learn(mr_rate *rate, bool stood) {
    rate->trials = fminf(rate->trials + 1, MOST_TRIALS);
    rate->value += ((float)stood - rate->value) / rate->trials;
}

bool mr_odds_joint_rms(const mr_odds *odds) {
    return odds->joint_lead > 0;
}

/* Both forms guess the same tokens, so the text, which matters far more than the form, cancels out. */
void mr_odds_learn_rms(mr_odds *odds, bool joint_right, bool other_right) {
    bool before = mr_odds_joint_rms(odds);
    odds->joint_lead =
        (float)clamp(odds->joint_lead + (joint_right - other_right), -2 * RMS_MARGIN, 2 * RMS_MARGIN);
    if (mr_odds_joint_rms(odds) != before)
        odds->joint_lead = before ? -RMS_MARGIN : RMS_MARGIN;
}

/* ---- Choosing ---- */

static double pass_cost(const mr_odds *odds, uint32_t rows) {
    double cost = 1;
    for (uint32_t row = 1; row < rows; row++)
        cost += odds->row_cost[row - 1];
    return cost;
}

void mr_bid_raise(mr_bid *bid, float rate) {
    bid->stands[bid->count] = rate * (bid->count ? bid->stands[bid->count - 1] : 1);
    bid->count++;
}

double mr_odds_allot(const mr_odds *odds, mr_bid *bids, uint32_t count, uint32_t firm_rows,
                     uint32_t free_rows, uint32_t draft_passes) {
    const double spent = (double)odds->layer_cost * draft_passes;
    double tokens = count, best = tokens / (spent + pass_cost(odds, firm_rows));
    uint32_t taken[MR_DECODE_ROWS] = {0};
    for (uint32_t i = 0; i < count; i++)
        bids[i].granted = 0;
    for (uint32_t rows = 1; rows <= free_rows; rows++) {
        uint32_t likeliest = count;
        for (uint32_t i = 0; i < count; i++)
            if (taken[i] < bids[i].count &&
                (likeliest == count || bids[i].stands[taken[i]] > bids[likeliest].stands[taken[likeliest]]))
                likeliest = i;
        if (likeliest == count)
            break;
        tokens += bids[likeliest].stands[taken[likeliest]++];
        double rate = tokens / (spent + pass_cost(odds, firm_rows + rows));
        for (uint32_t i = 0; i < count && rate > best; i++)
            bids[i].granted = taken[i];
        best = fmax(best, rate);
    }
    return best;
}

bool mr_odds_layer_pays(const mr_odds *odds, const mr_bid *bids, const bool *layering, uint32_t count,
                        uint32_t firm_rows, uint32_t free_rows, uint32_t draft_passes) {
    mr_bid trial[MR_DECODE_ROWS];
    memcpy(trial, bids, count * sizeof *bids);
    const double without = mr_odds_allot(odds, trial, count, firm_rows, free_rows, draft_passes);
    for (uint32_t i = 0; i < count; i++)
        if (layering[i])
            mr_bid_raise(&trial[i], odds->by_depth[draft_passes].value);
    return mr_odds_allot(odds, trial, count, firm_rows, free_rows, draft_passes + 1) > without;
}

mr_probe mr_tuner_probe(mr_tuner *tuner) {
    if (tuner->passes % (tuner->passes < EARLY_PASSES ? EARLY_PLAIN_EVERY : PLAIN_EVERY) == 1)
        return MR_PROBE_PLAIN;
    if (tuner->credit < tuner->odds.layer_cost)
        return MR_PROBE_NONE;
    tuner->credit = 0;
    return tuner->probes++ % 2 && tuner->odds.by_depth[0].value > USELESS_RATE ? MR_PROBE_RMS
                                                                               : MR_PROBE_DEEPER;
}

/* ---- Costs ---- */

static bool seen_before(mr_tuner *tuner, uint32_t kind) {
    bool seen = tuner->seen >> kind & 1;
    tuner->seen |= 1U << kind;
    return seen;
}

/* Two passes in a row ran under the same conditions, so their ratio is that of their rows alone. */
static void compare_passes(mr_odds *odds, uint32_t few, uint32_t many, double ratio) {
    double expected = pass_cost(odds, many), error = pass_cost(odds, few) * ratio - expected;
    double step = 0.15 * clamp(error, -expected / 3, expected / 2) / (many - few);
    double mean = (pass_cost(odds, MR_DECODE_ROWS) - 1) / MR_MOST_DRAFTS;
    for (uint32_t row = 1; row < MR_DECODE_ROWS; row++) {
        /* Rows that seem too dear are not tried, so an old mistake has to fade by itself. */
        double cost = odds->row_cost[row - 1];
        cost += row >= few && row < many ? step : 0.002 * (mean - cost);
        odds->row_cost[row - 1] = (float)clamp(cost, LEAST_COST, 1);
    }
}

void mr_tuner_pass_ran(mr_tuner *tuner, uint32_t rows, double seconds) {
    tuner->passes++;
    tuner->credit += PROBE_SHARE;
    if (!seen_before(tuner, rows) || seconds <= 0)
        return;
    if (tuner->last_rows && rows > tuner->last_rows)
        compare_passes(&tuner->odds, tuner->last_rows, rows, seconds / tuner->last_seconds);
    else if (rows < tuner->last_rows)
        compare_passes(&tuner->odds, rows, tuner->last_rows, tuner->last_seconds / seconds);
    tuner->last_rows = rows;
    tuner->last_seconds = seconds;
    double unit = seconds / pass_cost(&tuner->odds, rows);
    tuner->unit += tuner->unit > 0 ? 0.25 * (fmin(unit, 2 * tuner->unit) - tuner->unit) : unit;
}

void mr_tuner_draft_ran(mr_tuner *tuner, uint32_t rows, double seconds) {
    if (!seen_before(tuner, MR_DECODE_ROWS + rows) || tuner->unit <= 0)
        return;
    double cost = tuner->odds.layer_cost;
    cost += 0.1 * (fmin(seconds / tuner->unit, 3 * cost) - cost);
    tuner->odds.layer_cost = (float)clamp(cost, LEAST_COST, 1);
}
