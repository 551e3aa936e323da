/* Time and memory on Linux. */
#include "base/os.h"

#include "base/numbers.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define HUGE_PAGE (2 * MR_MIB)

double mr_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void mr_spin_pause(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The number after `label` at the start of a line of the file, or `fallback`. */
static uint64_t read_number(const char *folder, const char *name, const char *label, uint64_t fallback) {
    char path[PATH_MAX + 64], line[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return fallback;
    uint64_t result = fallback;
    size_t length = strlen(label);
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, length) != 0)
            continue;
        char *end;
        uint64_t number = strtoull(line + length, &end, 10);
        if (end != line + length)
            result = number;
        break;
    }
    fclose(file);
    return result;
}

/* Where each version of control groups keeps its memory figures. */
typedef struct group_layout {
    const char *marker; /* precedes the group's path in /proc/self/cgroup */
    const char *root, *limit, *usage, *active_cache, *inactive_cache;
} group_layout;

static const group_layout group_layouts[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

typedef struct ram {
    uint64_t total, available;
} ram;

/* Lowers `bounds` to what the group at `path` and each of its ancestors allow. */
static void apply_group(const group_layout *layout, const char *path, ram *bounds) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%.*s", layout->root, (int)strcspn(path, "\n"), path);
    for (;;) {
        uint64_t limit = read_number(folder, layout->limit, "", UINT64_MAX);
        if (limit != UINT64_MAX) {
            uint64_t usage = read_number(folder, layout->usage, "", 0);
            uint64_t droppable = read_number(folder, "memory.stat", layout->active_cache, 0) +
                                 read_number(folder, "memory.stat", layout->inactive_cache, 0);
            uint64_t held = usage - MR_MIN(usage, droppable);
            bounds->total = MR_MIN(bounds->total, limit);
            bounds->available = MR_MIN(bounds->available, limit - MR_MIN(limit, held));
        }
        char *slash = strrchr(folder + strlen(layout->root), '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

static ram measure_ram(void) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page / 1024;
    ram bounds = {.total = (uint64_t)sysconf(_SC_PHYS_PAGES) * page,
                  .available = 1024 * read_number("/proc", "meminfo", "MemAvailable:", free_kib)};
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return bounds;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        for (size_t i = 0; i < MR_COUNT(group_layouts); i++) {
            const char *marker = strstr(line, group_layouts[i].marker);
            if (marker)
                apply_group(&group_layouts[i], marker + strlen(group_layouts[i].marker), &bounds);
        }
    }
    fclose(groups);
    return bounds;
}

uint64_t mr_ram_available(void) {
    return measure_ram().available;
}

uint64_t mr_ram_total(void) {
    return measure_ram().total;
}

static size_t mapped_bytes(size_t bytes) {
    return mr_round_up(MR_MAX(bytes, 1), HUGE_PAGE);
}

void *mr_pages_alloc(size_t bytes) {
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
    madvise(wide + lead, size, MADV_HUGEPAGE);
    return wide + lead;
}

void mr_pages_free(void *pages, size_t bytes) {
    if (pages)
        munmap(pages, mapped_bytes(bytes));
}
