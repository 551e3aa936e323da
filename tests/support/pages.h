/* What the kernel knows about a range of the process's memory. */
#ifndef MR_TESTS_SUPPORT_PAGES_H
#define MR_TESTS_SUPPORT_PAGES_H

#include <stdbool.h>

/* Whether the mapping at `address` has one of the VmFlags of /proc/self/smaps: "lo" is locked, "hg" and "nh"
 * are the advice for and against huge pages, and "mr" is true of any mapping. */
bool pages_have(const void *address, const char *flag);

#endif
