/* Sums a back end's timings by operation. */
#include "backend/backend.h"

#include <string.h>

void mr_profile_add(mr_profile *profile, const char *name, double seconds) {
    size_t i = 0;
    while (i < profile->count && strcmp(profile->timings[i].name, name) != 0)
        i++;
    if (i == MR_PROFILE_NAMES)
        return;
    if (i == profile->count)
        profile->timings[profile->count++] = (moraine_timing){.name = name};
    profile->timings[i].calls++;
    profile->timings[i].seconds += seconds;
}
