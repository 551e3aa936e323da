/* Estimating a chunk's time from recent ones, and sharing time between prefill and decode. */
#include "engine/chunk_budget.h"

#include "base/numbers.h"

#include <math.h>

#define CHUNK_SECONDS 0.4 /* leaves room for a decode pass, a checkpoint and noise */
#define USUAL_SHARE 0.6   /* of its throughput that prefill keeps when it gives time to decode, */
#define MIN_SHARE 0.55    /* and below which its chunks grow however long they take */
#define MAX_OVERTAKEN_SECONDS 1.0

enum { MIN_ROWS = 16, UNMEASURED_ROWS = 256 };

typedef struct mr_chunk_timing timing;

/* Between measured chunks the time follows a power of the rows. Below them it falls as their square root, and
 * above them it grows in proportion: both err on the slow side. 0 if nothing is measured. */
static double seconds_for(const mr_chunk_budget *budget, double rows) {
    const timing *below = NULL;
    for (const timing *t = budget->timings; t < budget->timings + MR_CHUNK_TIMINGS; t++) {
        if (t->rows < rows) {
            below = t->rows > 0 ? t : below;
            continue;
        }
        if (!below)
            return t->seconds * sqrt(rows / t->rows);
        return below->seconds *
               pow(t->seconds / below->seconds, log(rows / below->rows) / log(t->rows / below->rows));
    }
    return below ? below->seconds * rows / below->rows : 0;
}

/* The longest chunk that was measured below `rows`; zeros if there is none. */
static timing longest_below(const mr_chunk_budget *budget, double rows) {
    timing longest = {0};
    for (const timing *t = budget->timings; t < budget->timings + MR_CHUNK_TIMINGS; t++)
        if (t->rows > 0 && t->rows < rows)
            longest = *t;
    return longest;
}

/* Rows a second in full chunks, going by the trend of the two longest that were measured. */
static double full_rate(const mr_chunk_budget *budget, uint32_t prefill) {
    const timing last = longest_below(budget, INFINITY), before = longest_below(budget, last.rows);
    double slope = (last.seconds - before.seconds) / (last.rows - before.rows);
    return prefill / (last.seconds + fmax(slope, last.seconds / last.rows / 4) * (prefill - last.rows));
}

uint32_t mr_budget_chunk_rows(const mr_chunk_budget *budget, uint32_t prefill) {
    if (seconds_for(budget, prefill) <= 0)
        return MR_MIN(UNMEASURED_ROWS, prefill);
    const double min_rate = MIN_SHARE * full_rate(budget, prefill);
    const double farthest = 1.25 * longest_below(budget, INFINITY).rows;
    uint32_t rows = MIN_ROWS;
    while (rows < prefill) {
        uint32_t more = rows + rows / 16;
        bool measured =
            longest_below(budget, more).rows > 0 && rows <= farthest; /* or the time is only extrapolated */
        bool fast_enough = !measured || rows >= min_rate * seconds_for(budget, rows);
        if (seconds_for(budget, more) > CHUNK_SECONDS && fast_enough)
            break;
        rows = more;
    }
    return MR_MIN(rows, prefill);
}

bool mr_budget_overtakes(const mr_chunk_budget *budget, uint32_t left, uint32_t oldest_left) {
    return left <= oldest_left / 2 && budget->overtaken < MAX_OVERTAKEN_SECONDS;
}

void mr_budget_chunk_ran(mr_chunk_budget *budget, uint32_t rows, uint32_t prefill, double seconds,
                         bool overtook) {
    timing *t = &budget->timings[ilogb(rows)];
    double weight = t->rows > 0 ? 0.5 : 1;
    t->rows += weight * (rows - t->rows);
    t->seconds += weight * (seconds - t->seconds);
    budget->overtaken = fmax(budget->overtaken + (overtook ? seconds : -seconds), 0);
    double spare = rows / (USUAL_SHARE * full_rate(budget, prefill)) - seconds;
    bool rate_is_known = longest_below(budget, INFINITY).rows >= prefill / 2.0;
    budget->owed = fmax(fmin(spare, seconds * (rate_is_known ? 0.5 : 0.03)), 1e-9); /* one pass at least */
}

void mr_budget_encoder_ran(mr_chunk_budget *budget, double seconds, bool overtook) {
    budget->owed = fmax(seconds * (1 / USUAL_SHARE - 1), 1e-9);
    budget->overtaken = fmax(budget->overtaken + (overtook ? seconds : -seconds), 0);
}

void mr_budget_decode_ran(mr_chunk_budget *budget, double seconds) {
    budget->owed = fmax(budget->owed - seconds, 0);
}

uint32_t mr_even_chunk(uint32_t left, uint32_t max_rows) {
    return left ? (uint32_t)mr_divide_up(left, mr_divide_up(left, max_rows)) : 0;
}
