/* Estimates how each release fits a PC from the catalog's sizes alone, before there is a header to plan from.
 * tests/cli/test_plans.py holds the estimate to the memory plan. */
#ifndef MR_HUB_FIT_H
#define MR_HUB_FIT_H

#include "hub/catalog.h"

/* Bytes that Moraine may use. */
typedef struct mr_capacity {
    uint64_t vram; /* beyond the driver's share; 0 without a GPU */
    uint64_t ram, disk;
    bool unified; /* the VRAM is part of the RAM */
} mr_capacity;

/* The slowest tier that experts are read from. */
typedef enum mr_fit_tier { MR_FIT_VRAM, MR_FIT_RAM, MR_FIT_SSD, MR_FIT_NONE, MR_FIT_UNKNOWN } mr_fit_tier;

typedef struct mr_fit {
    mr_fit_tier tier;
    bool on_gpu;
    uint64_t in_vram, on_ssd; /* bytes of experts: when idle, and with a 65,536-token context full */
    uint64_t ram_short;       /* what would be on the SSD if other programs took a little more RAM */
    uint64_t disk_short;      /* disk space that is missing for the download */
} mr_fit;

/* `download` is what is still to be fetched. */
mr_fit mr_fit_estimate(const mr_release *release, uint64_t download, mr_capacity capacity);
/* The largest release whose experts stay in memory, or else the smallest that runs; NULL if none does. `fits`
 * has one for each release. */
const mr_release *mr_fit_recommend(const mr_catalog *catalog, const mr_fit *fits);

#endif
