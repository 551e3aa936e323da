/* What this process may take of the machine, within the limits of its control groups. */
#ifndef MR_BASE_QUOTA_H
#define MR_BASE_QUOTA_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct mr_quota {
    uint64_t ram_total;
    uint64_t ram_available;     /* what it could take now without swapping */
    uint64_t ram_uncommittable; /* on Windows: more that is free, but needs a larger page file */
    uint32_t processors;        /* that it may keep busy: at least 1, and UINT32_MAX without a limit */
    const char *small_pages;    /* how to get huge pages; NULL if it has them, or cannot have them */
} mr_quota;

mr_quota mr_quota_find(void);
/* Reads /proc and /sys below the folder `root`. */
mr_quota mr_quota_find_below(const char *root);

/* Stops those who are filling RAM before it runs out. Any thread may ask. */
typedef struct mr_ram_guard {
    uint64_t floor;
    atomic_bool tripped;
} mr_ram_guard;

/* Whether less than the floor is free, or ever was. */
static inline bool mr_ram_guard_trips(mr_ram_guard *guard) {
    if (!guard->tripped) {
        const mr_quota quota = mr_quota_find();
        if (quota.ram_available + quota.ram_uncommittable < guard->floor)
            guard->tripped = true;
    }
    return guard->tripped;
}

#endif
