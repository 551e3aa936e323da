/* Learning acceptance rates and costs, and choosing the draft length from them. */
#include "speculative/tuner.h"

#include "base/numbers.h"
#include "speculative/lookup.h"

#include <math.h>
#include <string.h>

#define PROBE_SHARE 0.008     /* of the time of decode passes */
#define MAX_TRIALS 48.0F      /* older ones fade */
#define COUNTED_DRAFTS 512.0F /* that show how often the MTP layer gives each probability */
#define PRIOR_TRIALS 2.0F
#define RMS_MARGIN 8.0F /* the lead that changes the form; twice that is the most that is counted */
#define MIN_COST 0.01
/* The share of its error that corrects a row's cost: at first, and once the priors are overcome. Cache misses
 * make a pass's time vary by more than a row costs. */
#define EARLY_GAIN 0.15
#define LATE_GAIN 0.015
#define DECAY 0.003 /* of a row's cost towards the mean, since a row that seems too costly is not tried */
#define USELESS_RATE 0.05F /* below it there is no telling the forms of the RMS apart */

enum { PLAIN_EVERY = 128, EARLY_PLAIN_EVERY = 4, EARLY_PASSES = 16, EARLY_GAIN_PASSES = 64 };
enum { RECENT_PASSES = 64 };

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

void mr_spec_learn_mtp(mr_spec_stats *stats, uint32_t depth, float probability, bool accepted) {
    mr_accept_rate_update(&stats->by_depth[depth], accepted);
    for (mr_accept_rate *r = stats->by_probability; r < stats->by_probability + MR_SPEC_BUCKETS; r++)
        r->trials = (float)clamp(r->trials - r->trials / COUNTED_DRAFTS, PRIOR_TRIALS, COUNTED_DRAFTS);
    mr_accept_rate *rate = mr_spec_rate_by_probability(stats, probability);
    rate->value += ((float)accepted - rate->value) / fminf(++rate->trials, 2 * MAX_TRIALS);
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

/* Before any pass of that many jobs, the rate of one without drafts. */
static double recent_rate(const mr_spec_tuner *tuner, uint32_t jobs) {
    const mr_spec_totals *recent = &tuner->recent[jobs - 1];
    return recent->cost > 0 ? recent->tokens / recent->cost : jobs / pass_cost(&tuner->stats, jobs);
}

double mr_spec_allocate(const mr_spec_tuner *tuner, mr_proposal *proposals, uint32_t count,
                        uint32_t committed_rows, uint32_t free_rows) {
    const double rate = recent_rate(tuner, count);
    double gain = 0, best = 0;
    uint32_t taken[MR_DECODE_ROWS] = {0};
    for (uint32_t i = 0; i < count; i++)
        proposals[i].granted = 0;
    for (uint32_t rows = committed_rows; rows < committed_rows + free_rows; rows++) {
        uint32_t likeliest = count;
        for (uint32_t i = 0; i < count; i++)
            if (taken[i] < proposals[i].count &&
                (likeliest == count ||
                 proposals[i].acceptance[taken[i]] > proposals[likeliest].acceptance[taken[likeliest]]))
                likeliest = i;
        if (likeliest == count)
            break;
        gain += proposals[likeliest].acceptance[taken[likeliest]++] - rate * tuner->stats.row_cost[rows - 1];
        for (uint32_t i = 0; i < count && gain > best; i++)
            proposals[i].granted = taken[i];
        best = fmax(best, gain);
    }
    return best;
}

/* E[r^2] / E[r], over the acceptance rates r that the MTP layer's probabilities foretell. */
static float confident_rate(const mr_spec_stats *stats) {
    float sum = 0, squares = 0;
    for (const mr_accept_rate *r = stats->by_probability; r < stats->by_probability + MR_SPEC_BUCKETS; r++) {
        sum += r->trials * r->value;
        squares += r->trials * r->value * r->value;
    }
    return sum > 0 ? squares / sum : 0;
}

/* A draft's probability is known before it takes a row, so a doubtful one costs only its step. This models a
 * draft as either confident or worthless, with the measured mean and variance. It looks at all further steps,
 * since a costly row may lead to cheap ones. */
bool mr_spec_mtp_step_pays(const mr_spec_tuner *tuner, const mr_proposal *proposals, const bool *uses_mtp,
                           uint32_t count, uint32_t committed_rows, uint32_t free_rows, uint32_t mtp_steps) {
    const mr_spec_stats *stats = &tuner->stats;
    const double step_cost = recent_rate(tuner, count) * stats->mtp_cost;
    const float confident = confident_rate(stats);
    mr_proposal trial[MR_DECODE_ROWS];
    memcpy(trial, proposals, count * sizeof *proposals);
    double before = mr_spec_allocate(tuner, trial, count, committed_rows, free_rows), gain = 0;
    double all_confident = 1; /* the probability that the further drafts are */
    for (uint32_t depth = mtp_steps; depth < free_rows && gain <= 0; depth++) {
        const float mean = stats->by_depth[depth].value, rate = fmaxf(mean, confident);
        for (uint32_t i = 0; i < count; i++)
            if (uses_mtp[i])
                mr_proposal_add(&trial[i], rate);
        const double after = mr_spec_allocate(tuner, trial, count, committed_rows, free_rows);
        gain -= all_confident * step_cost;
        all_confident *= rate > 0 ? mean / rate : 0;
        gain += all_confident * (after - before);
        before = after;
    }
    return gain > 0;
}

mr_spec_probe mr_tuner_probe(mr_spec_tuner *tuner) {
    if (tuner->passes < EARLY_PASSES ? tuner->passes % EARLY_PLAIN_EVERY == 1
                                     : tuner->since_plain >= PLAIN_EVERY)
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

/* Two passes in a row ran under the same conditions, so their times differ by their rows alone. The error is
 * linear in both times: their quotient would be too large on average, and make rows seem costly. */
static void compare_passes(mr_spec_tuner *tuner, uint32_t rows, double seconds) {
    mr_spec_stats *stats = &tuner->stats;
    const uint32_t few = MR_MIN(rows, tuner->last_rows), many = MR_MAX(rows, tuner->last_rows);
    const double cost = pass_cost(stats, rows), last_cost = pass_cost(stats, tuner->last_rows);
    const double scale = (cost + last_cost) / 2;
    const double error = (seconds * last_cost - tuner->last_seconds * cost) / (tuner->unit * scale);
    const double gain =
        fmax(EARLY_GAIN * EARLY_GAIN_PASSES / (EARLY_GAIN_PASSES + (double)tuner->passes), LATE_GAIN);
    const double step = gain * clamp(error, -scale, scale) / ((double)rows - tuner->last_rows);
    const double mean = (pass_cost(stats, MR_DECODE_ROWS) - 1) / MR_MAX_DRAFTS;
    for (uint32_t row = 1; row < MR_DECODE_ROWS; row++) {
        float *own = &stats->row_cost[row - 1];
        *own =
            (float)clamp(*own + (row >= few && row < many ? step : 0) + DECAY * (mean - *own), MIN_COST, 1);
    }
}

void mr_tuner_pass_ran(mr_spec_tuner *tuner, uint32_t jobs, uint32_t rows, uint32_t tokens, double seconds) {
    mr_spec_totals *recent = &tuner->recent[jobs - 1];
    recent->tokens += tokens - recent->tokens / RECENT_PASSES;
    recent->cost += pass_cost(&tuner->stats, rows) + tuner->drafting_cost - recent->cost / RECENT_PASSES;
    tuner->drafting_cost = 0;
    tuner->passes++;
    tuner->since_plain = rows == jobs ? 0 : tuner->since_plain + 1;
    tuner->credit += PROBE_SHARE;
    if (!seen_before(tuner, rows) || seconds <= 0)
        return;
    if (tuner->last_rows && rows != tuner->last_rows)
        compare_passes(tuner, rows, seconds);
    tuner->last_rows = rows;
    tuner->last_seconds = seconds;
    double unit = seconds / pass_cost(&tuner->stats, rows);
    tuner->unit += tuner->unit > 0 ? 0.25 * (fmin(unit, 2 * tuner->unit) - tuner->unit) : unit;
}

void mr_tuner_mtp_ran(mr_spec_tuner *tuner, uint32_t rows, double seconds) {
    tuner->drafting_cost += tuner->stats.mtp_cost;
    if (!seen_before(tuner, MR_DECODE_ROWS + rows) || tuner->unit <= 0)
        return;
    double cost = tuner->stats.mtp_cost;
    cost += 0.1 * (fmin(seconds / tuner->unit, 3 * cost) - cost);
    tuner->stats.mtp_cost = (float)clamp(cost, MIN_COST, 1);
}
