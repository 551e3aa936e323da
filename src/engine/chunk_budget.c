#include "engine/chunk_budget.h"

#include "base/numbers.h"

#include <math.h>

#define CHUNK_SECONDS 0.4 /* leaves room for a decode pass, a checkpoint and noise */
#define USUAL_SHARE 0.6   /* of its own rate that a prompt keeps when it gives answers time, */
#define LEAST_SHARE 0.55  /* and below which its chunks grow however long they take */
#define PATIENCE_SECONDS 1.0

enum { LEAST_ROWS = 16, UNMEASURED_ROWS = 256 };

typedef struct mr_chunk_timing point;

/* Between measured chunks the time follows a power of the rows. Below them it falls as their square root, and
 * above them it grows in proportion: both err on the slow side. 0 if nothing is measured. */
static double seconds_for(const mr_chunk_budget *pace, double rows) {
    const point *below = NULL;
    for (const point *p = pace->timings; p < pace->timings + MR_CHUNK_TIMINGS; p++) {
        if (p->rows < rows) {
            below = p->rows > 0 ? p : below;
            continue;
        }
        if (!below)
            return p->seconds * sqrt(rows / p->rows);
        return below->seconds *
               pow(p->seconds / below->seconds, log(rows / below->rows) / log(p->rows / below->rows));
    }
    return below ? below->seconds * rows / below->rows : 0;
}

/* The longest chunk that was measured below `rows`; zeros if there is none. */
static point longest_below(const mr_chunk_budget *pace, double rows) {
    point longest = {0};
    for (const point *p = pace->timings; p < pace->timings + MR_CHUNK_TIMINGS; p++)
        if (p->rows > 0 && p->rows < rows)
            longest = *p;
    return longest;
}

/* Rows a second in full chunks, going by the trend of the two longest that were measured. */
static double full_rate(const mr_chunk_budget *pace, uint32_t prefill) {
    const point last = longest_below(pace, INFINITY), before = longest_below(pace, last.rows);
    double slope = (last.seconds - before.seconds) / (last.rows - before.rows);
    return prefill / (last.seconds + fmax(slope, last.seconds / last.rows / 4) * (prefill - last.rows));
}

uint32_t mr_budget_chunk_rows(const mr_chunk_budget *pace, uint32_t prefill) {
    if (seconds_for(pace, prefill) <= 0)
        return MR_MIN(UNMEASURED_ROWS, prefill);
    const double least_rate = LEAST_SHARE * full_rate(pace, prefill);
    const double farthest = 1.25 * longest_below(pace, INFINITY).rows;
    uint32_t rows = LEAST_ROWS;
    while (rows < prefill) {
        uint32_t more = rows + rows / 16;
        bool measured = longest_below(pace, more).rows > 0 && rows <= farthest; /* no gap grows on a guess */
        bool fast_enough = !measured || rows >= least_rate * seconds_for(pace, rows);
        if (seconds_for(pace, more) > CHUNK_SECONDS && fast_enough)
            break;
        rows = more;
    }
    return MR_MIN(rows, prefill);
}

bool mr_budget_overtakes(const mr_chunk_budget *pace, uint32_t left, uint32_t oldest_left) {
    return left <= oldest_left / 2 && pace->overtaken < PATIENCE_SECONDS;
}

void mr_budget_chunk_ran(mr_chunk_budget *pace, uint32_t rows, uint32_t prefill, double seconds,
                         bool overtook) {
    point *p = &pace->timings[ilogb(rows)];
    double weight = p->rows > 0 ? 0.5 : 1;
    p->rows += weight * (rows - p->rows);
    p->seconds += weight * (seconds - p->seconds);
    pace->overtaken = fmax(pace->overtaken + (overtook ? seconds : -seconds), 0);
    double spare = rows / (USUAL_SHARE * full_rate(pace, prefill)) - seconds;
    bool rate_is_known = longest_below(pace, INFINITY).rows >= prefill / 2.0;
    pace->owed = fmax(fmin(spare, seconds * (rate_is_known ? 0.5 : 0.03)), 1e-9); /* one pass at least */
}

void mr_budget_encoder_ran(mr_chunk_budget *pace, double seconds, bool overtook) {
    pace->owed = fmax(seconds * (1 / USUAL_SHARE - 1), 1e-9);
    pace->overtaken = fmax(pace->overtaken + (overtook ? seconds : -seconds), 0);
}

void mr_budget_decode_ran(mr_chunk_budget *pace, double seconds) {
    pace->owed = fmax(pace->owed - seconds, 0);
}

uint32_t mr_even_chunk(uint32_t left, uint32_t most) {
    return left ? (uint32_t)mr_divide_up(left, mr_divide_up(left, most)) : 0;
}
