/* The watermarks of memory pressure. */
#include "plan/pressure.h"

#include "base/numbers.h"

mr_pressure mr_pressure_start(uint64_t reserve, uint64_t low) {
    const int64_t least = (int64_t)MR_MIN(reserve / 2, low);
    return (mr_pressure){.low = least, .ample = 2 * least};
}

int64_t mr_pressure_decide(mr_pressure *pressure, int64_t spare, double now) {
    if (spare == INT64_MAX) /* the driver does not say */
        return 0;
    if (spare < pressure->ample)
        pressure->calm_since = now;
    if (spare < pressure->low)
        return pressure->ample - spare;
    if (now - pressure->calm_since < MR_PRESSURE_CALM_SECONDS)
        return 0;
    return -MR_MIN(pressure->yielded, spare - pressure->ample);
}
