/* What this process may take of the machine, within the limits of its control groups. */
#ifndef MR_BASE_QUOTA_H
#define MR_BASE_QUOTA_H

#include <stdint.h>

typedef struct mr_quota {
    uint64_t ram_total;
    uint64_t ram_available;  /* what it could take now without swapping */
    uint32_t processors;     /* that it may keep busy: at least 1, and UINT32_MAX without a limit */
    const char *small_pages; /* how to get huge pages; NULL if it has them, or cannot have them */
} mr_quota;

mr_quota mr_quota_find(void);
/* Reads /proc and /sys below the folder `root`. */
mr_quota mr_quota_find_below(const char *root);

#endif
