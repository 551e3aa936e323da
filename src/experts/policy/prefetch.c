/* A wrong upload costs nothing if it has arrived by the time of the routing, and delays the misses if not. So
 * the guesses grow until they are late. Sure experts may be late, as they are needed anyway. But after a
 * change of topic many are not, and the rest of the pass then asks more of them. */
#include "experts/policy/prefetch.h"

#include "base/numbers.h"

#define SURE_ROWS 4.f /* if the ranking is right, 2% of such experts go unpicked */

mr_prefetch mr_prefetch_start(void) {
    return (mr_prefetch){.sure_rows = SURE_ROWS};
}

void mr_prefetch_observe(mr_prefetch *prefetch, uint32_t sure, uint32_t unpicked, bool late) {
    const uint32_t guesses = prefetch->guesses;
    prefetch->guesses = late ? guesses - MR_MIN(guesses, 2 + guesses / 4) : guesses + 2 + guesses / 8;
    if (late && unpicked >= 2 + sure / 8) {
        prefetch->sure_rows *= 2;
        prefetch->guesses += sure / 4; /* or PCIe would idle until they had grown */
    }
}
