/* Memory pressure: when to shrink the caches for other programs, and when to grow them again. Pure: a low and
 * a high watermark on free memory, and a delay before growing. */
#ifndef MR_PLAN_PRESSURE_H
#define MR_PLAN_PRESSURE_H

#include <stdint.h>

enum { MR_PRESSURE_CALM_SECONDS = 30 }; /* of plenty, before anything is taken again */

typedef struct mr_pressure {
    int64_t low, ample; /* below the first, memory is given back until the second is spare */
    int64_t yielded;    /* the caller adds what it has done */
    double calm_since;
} mr_pressure;

/* `reserve` is what the plan left spare. A shortage begins at half of that, or at `low` if that is less. */
mr_pressure mr_pressure_start(uint64_t reserve, uint64_t low);
/* The bytes to give back; or if negative, the most that may be taken again. */
int64_t mr_pressure_decide(mr_pressure *pressure, int64_t spare, double now);

#endif
