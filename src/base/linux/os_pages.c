/* Anonymous memory on Linux, on transparent huge pages. */
#include "base/os_pages.h"

#include "base/numbers.h"
#include "base/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define HUGE_PAGE (2 * MR_MIB)
#define PAGE UINT64_C(4096)

const bool mr_pages_get_trimmed = false;

static const char *root = "";

void mr_pages_set_root(const char *folder) {
    root = folder;
}

static size_t mapped_bytes(size_t bytes) {
    return mr_round_up(MR_MAX(bytes, 1), HUGE_PAGE);
}

void *mr_pages_map(size_t bytes) {
    if (bytes > SIZE_MAX / 2)
        return NULL;
    size_t size = mapped_bytes(bytes);
    uint8_t *wide = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    size_t lead = mr_round_up((uintptr_t)wide, HUGE_PAGE) - (uintptr_t)wide;
    if (lead)
        munmap(wide, lead);
    munmap(wide + lead + size, HUGE_PAGE - lead);
    return wide + lead;
}

/* A line is "Node 0, zone Normal", and then the number of free blocks of 1, 2, 4... pages. */
static uint64_t free_huge_bytes(void) {
    FILE *file = fopen(mr_path_of("%s/proc/buddyinfo", root).text, "re");
    if (!file)
        return 0;
    uint64_t total = 0;
    char line[512];
    while (fgets(line, sizeof line, file)) {
        int counts = 0;
        sscanf(line, "Node %*s zone %*s%n", &counts);
        char *at = line + counts;
        for (uint64_t block = PAGE; counts && block <= MR_GIB; block *= 2) {
            const uint64_t count = strtoull(at, &at, 10);
            total += block >= HUGE_PAGE ? count * block : 0;
        }
    }
    fclose(file);
    return total;
}

/* When no huge page is free, a fault reclaims and compacts RAM until there is one. On a PC whose RAM is
 * nearly full, that makes a load take minutes. The setting `defrag` says which faults do so: those in any
 * range (always), in none (defer, never), or in a range that asked for huge pages (the others). */
void mr_pages_ask_huge(void *pages, size_t bytes) {
    const size_t size = mapped_bytes(bytes);
    if (free_huge_bytes() >= size) {
        madvise(pages, size, MADV_HUGEPAGE);
        return;
    }
    char defrag[128] = "";
    FILE *file = fopen(mr_path_of("%s/sys/kernel/mm/transparent_hugepage/defrag", root).text, "re");
    if (!file)
        return;
    const bool known = fgets(defrag, sizeof defrag, file);
    fclose(file);
    if (known && (strstr(defrag, "[defer]") || strstr(defrag, "[never]")))
        madvise(pages, size, MADV_HUGEPAGE);
    else if (known && strstr(defrag, "[always]"))
        madvise(pages, size, MADV_NOHUGEPAGE);
}

/* Huge pages that are already there stay. */
void mr_pages_keep_size(void *pages, size_t bytes) {
    madvise(pages, mapped_bytes(bytes), MADV_NOHUGEPAGE);
}

void *mr_pages_alloc(size_t bytes) {
    void *pages = mr_pages_map(bytes);
    if (pages)
        mr_pages_ask_huge(pages, bytes);
    return pages;
}

void mr_pages_free(void *pages, size_t bytes) {
    if (pages)
        munmap(pages, mapped_bytes(bytes));
}

/* The soft limit is the process's own to raise. */
bool mr_pages_lock(void *pages, size_t bytes) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < limit.rlim_max)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return mlock2(pages, bytes, MLOCK_ONFAULT) == 0;
}

void mr_pages_unlock(void *pages, size_t bytes) {
    munlock(pages, bytes);
}

bool mr_addresses_reserve(uint64_t address, size_t bytes) {
    void *made = mmap((void *)address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made != (void *)address && made != MAP_FAILED)
        munmap(made, bytes);
    return made == (void *)address;
}
