/* How a release fits a PC, by its memory plan, and which release to recommend. */
#ifndef MR_HUB_FIT_H
#define MR_HUB_FIT_H

#include "hub/catalog.h"

/* The slowest tier that experts are read from. */
typedef enum mr_fit_tier { MR_FIT_VRAM, MR_FIT_RAM, MR_FIT_SSD, MR_FIT_NONE, MR_FIT_UNKNOWN } mr_fit_tier;

typedef struct mr_fit {
    mr_fit_tier tier;
    bool on_gpu, integrated;
    uint32_t context;
    double in_vram, on_ssd; /* shares of the experts, while idle */
    uint64_t ram_short;     /* bytes that would be on the SSD if other programs took a little more RAM */
    uint64_t disk_short;    /* disk space that is missing for the download */
} mr_fit;

/* Of those that use the GPU if any does, the largest whose experts stay in memory, or else the one that reads
 * least from the SSD; NULL if none runs. `fits` has one for each release. */
const mr_release *mr_fit_recommend(const mr_catalog *catalog, const mr_fit *fits);

#endif
