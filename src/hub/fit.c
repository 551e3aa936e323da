/* The choice of a release to recommend. */
#include "hub/fit.h"

/* Prefers running on the GPU, then reading less from the SSD, then the larger release. */
static bool is_better(const mr_release *a, mr_fit a_fit, const mr_release *b, mr_fit b_fit) {
    if (a_fit.on_gpu != b_fit.on_gpu)
        return a_fit.on_gpu;
    if (a_fit.ram_short != b_fit.ram_short)
        return a_fit.ram_short < b_fit.ram_short;
    return a->expert_bytes > b->expert_bytes;
}

/* Larger experts miss the cache more often, and each miss costs more. A release that answers no better than a
 * smaller one is worth that only where nothing misses. */
static bool is_worth_it(const mr_release *release, mr_fit fit) {
    return release->recommend == MR_RECOMMEND_IN_VRAM ? fit.tier == MR_FIT_VRAM
                                                      : release->recommend == MR_RECOMMEND_ANYWHERE;
}

const mr_release *mr_fit_recommend(const mr_catalog *catalog, const mr_fit *fits) {
    const mr_release *best = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const mr_release *release = &catalog->releases[i];
        if (is_worth_it(release, fits[i]) && fits[i].tier < MR_FIT_NONE && !fits[i].disk_short &&
            (!best || is_better(release, fits[i], best, fits[best - catalog->releases])))
            best = release;
    }
    return best;
}
