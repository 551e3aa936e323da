/* Linux's figures for memory, and both versions of its control groups. */
#include "base/quota.h"

#include "base/numbers.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NONE UINT64_MAX

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Number `index` after `label`, on the first line that starts with it. One that is missing, negative or
 * spelt "max" gives `fallback`. */
static uint64_t read_field(const char *folder, const char *name, const char *label, int index,
                           uint64_t fallback) {
    FILE *file = open_in(folder, name);
    if (!file)
        return fallback;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(file);
    long long number = -1;
    char *at = line + strlen(label);
    for (int i = 0; found && i <= index; i++) {
        const char *start = at;
        number = strtoll(start, &at, 10);
        found = at != start;
    }
    return found && number >= 0 ? (uint64_t)number : fallback;
}

static uint64_t read_number(const char *folder, const char *name, uint64_t fallback) {
    return read_field(folder, name, "", 0, fallback);
}

static uint64_t read_statistic(const char *group, const char *label) {
    return read_field(group, "memory.stat", label, 0, 0);
}

static void limit_ram(mr_quota *quota, uint64_t limit, uint64_t used, uint64_t droppable) {
    uint64_t held = used - MR_MIN(used, droppable);
    quota->ram_total = MR_MIN(quota->ram_total, limit);
    quota->ram_available = MR_MIN(quota->ram_available, limit - MR_MIN(limit, held));
}

/* Rounded down, because spinning threads that overdraw the quota are all stopped together. */
static void limit_processors(mr_quota *quota, uint64_t time, uint64_t period) {
    if (time != NONE && period && time / period < quota->processors)
        quota->processors = MR_MAX(1, (uint32_t)(time / period));
}

/* Above memory.high the system stalls a process until it gives memory up, which pinned RAM never does. */
static void apply_version_2(const char *group, mr_quota *quota) {
    uint64_t most = read_number(group, "memory.max", NONE), high = read_number(group, "memory.high", NONE);
    limit_ram(quota, MR_MIN(most, high), read_number(group, "memory.current", 0),
              read_statistic(group, "active_file ") + read_statistic(group, "inactive_file "));
    limit_processors(quota, read_number(group, "cpu.max", NONE), read_field(group, "cpu.max", "", 1, 0));
}

static void apply_memory(const char *group, mr_quota *quota) {
    limit_ram(quota, read_number(group, "memory.limit_in_bytes", NONE),
              read_number(group, "memory.usage_in_bytes", 0),
              read_statistic(group, "total_active_file ") + read_statistic(group, "total_inactive_file "));
}

static void apply_cpu(const char *group, mr_quota *quota) {
    limit_processors(quota, read_number(group, "cpu.cfs_quota_us", NONE),
                     read_number(group, "cpu.cfs_period_us", 0));
}

typedef struct hierarchy {
    const char *controller; /* also names its folder; version 2 has none */
    void (*apply)(const char *group, mr_quota *quota);
} hierarchy;

static const hierarchy hierarchies[] = {{"", apply_version_2}, {"memory", apply_memory}, {"cpu", apply_cpu}};

/* Applies the group at `path` and each group above it. */
static void apply_ancestors(const char *root, const hierarchy *h, const char *path, mr_quota *quota) {
    char group[PATH_MAX];
    if (snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, h->controller, path) >=
        (int)sizeof group)
        return;
    char *below_top = group + strlen(group) - strlen(path);
    for (;;) {
        h->apply(group, quota);
        char *slash = strrchr(below_top, '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

/* `line` is "id:controller,controller:path". */
static void apply_line(const char *root, char *line, mr_quota *quota) {
    strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    const char *path = strsep(&line, "\n");
    while (path && controllers) {
        const char *controller = strsep(&controllers, ",");
        for (size_t i = 0; i < MR_COUNT(hierarchies); i++)
            if (strcmp(controller, hierarchies[i].controller) == 0)
                apply_ancestors(root, &hierarchies[i], path, quota);
    }
}

static const char *check_huge_pages(const char *root) {
    FILE *file = open_in(root, "sys/kernel/mm/transparent_hugepage/enabled");
    if (!file)
        return NULL;
    char line[128];
    const bool never = fgets(line, sizeof line, file) && strstr(line, "[never]");
    fclose(file);
    return never ? "write madvise to /sys/kernel/mm/transparent_hugepage/enabled" : NULL;
}

mr_quota mr_quota_find_below(const char *root) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page / 1024;
    mr_quota quota = {.ram_total = (uint64_t)sysconf(_SC_PHYS_PAGES) * page,
                      .ram_available = 1024 * read_field(root, "proc/meminfo", "MemAvailable:", 0, free_kib),
                      .processors = UINT32_MAX,
                      .small_pages = check_huge_pages(root)};
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return quota;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups))
        apply_line(root, line, &quota);
    fclose(groups);
    return quota;
}

mr_quota mr_quota_find(void) {
    return mr_quota_find_below("");
}
