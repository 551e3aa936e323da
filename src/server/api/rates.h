/* The ratios in a response's timings and in the server's statistics. */
#ifndef MR_SERVER_API_RATES_H
#define MR_SERVER_API_RATES_H

#include <math.h>
#include <stdint.h>

static inline double mr_per(double amount, double unit) {
    return unit > 0 ? amount / unit : 0;
}

/* Of the expert cache. NAN if no expert was picked. */
static inline double mr_hit_rate(uint64_t hits, uint64_t misses) {
    return hits + misses ? (double)hits / (double)(hits + misses) : NAN;
}

#endif
