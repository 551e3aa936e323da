/* Reads the CPU topology with hwloc, ranks the cores and sets threads' affinity. */
#include "base/cores.h"

#include "base/numbers.h"
#include "base/quota.h"

#include <hwloc.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum {
    ENOUGH_FAST_CORES = 6, /* with this many, efficiency cores delay a job more than they help it */
    TRUSTED_CORES = 8,     /* up to here, a virtual machine's processors are all used */
    BULK_THREADS = 16,     /* are enough to saturate a PC's RAM */
};

typedef struct core {
    hwloc_const_cpuset_t processors;
    int rank; /* higher is taken first */
    uint32_t index;
} core;

struct mr_cores {
    hwloc_topology_t topology;
    uint32_t count, processors, useful;
    core list[];
};

static bool is_virtual(void) {
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid(1, &a, &b, &c, &d) && c >> 31;
#else
    return false;
#endif
}

/* Windows ranks cores by their design alone. It also runs on a hypervisor on most PCs, which hides nothing.
 */
static bool is_from_windows(hwloc_topology_t topology) {
    const char *source = hwloc_obj_get_info_by_name(hwloc_get_root_obj(topology), "Backend");
    return source && strcmp(source, "Windows") == 0;
}

static bool is_efficiency_kind(hwloc_topology_t topology, int kind) {
    if (is_from_windows(topology))
        return kind >= 0 && kind < hwloc_cpukinds_get_nr(topology, 0) - 1;
    unsigned count = 0;
    struct hwloc_info_s *infos = NULL;
    if (kind < 0 || hwloc_cpukinds_get_info(topology, (unsigned)kind, NULL, NULL, &count, &infos, 0) != 0)
        return false;
    for (unsigned i = 0; i < count; i++)
        if (strcmp(infos[i].name, "CoreType") == 0 && strcmp(infos[i].value, "IntelAtom") == 0)
            return true;
    return false;
}

static int compare_cores(const void *left, const void *right) {
    const core *a = left;
    const core *b = right;
    if (a->rank != b->rank)
        return a->rank > b->rank ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

/* A large virtual machine that shows one thread a core is nearly always hiding pairs. Hosts number a pair
 * either 2i and 2i + 1, or i and i + n/2. The even processors of the first half and the odd ones of the
 * second are different cores either way, so they go first. The two that may pair with the first go last. */
static void guess_pairs(mr_cores *cores) {
    for (uint32_t i = 0; i < cores->count; i++)
        cores->list[i].rank = i == 1 || i == cores->count / 2 ? -1 : (i % 2 == 0) == (i < cores->count / 2);
    cores->useful = MR_MAX(TRUSTED_CORES, cores->count / 2);
}

static mr_cores *list_cores(hwloc_topology_t topology) {
    int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    uint32_t count = hwloc_get_nbobjs_by_depth(topology, depth);
    mr_cores *cores = count ? calloc(1, sizeof *cores + count * sizeof(core)) : NULL;
    if (!cores)
        return NULL;
    cores->topology = topology;
    cores->count = count;
    cores->processors = (uint32_t)hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU);

    uint32_t fast = 0;
    for (uint32_t i = 0; i < count; i++) {
        hwloc_const_cpuset_t processors = hwloc_get_obj_by_depth(topology, depth, i)->cpuset;
        int kind = hwloc_cpukinds_get_by_cpuset(topology, processors, 0); /* slowest first */
        cores->list[i] = (core){processors, kind, i};
        fast += !is_efficiency_kind(topology, kind);
    }
    cores->useful = fast >= ENOUGH_FAST_CORES ? fast : count;
    return cores;
}

/* Leaves only the processors that the process may run on. */
static void restrict_to_affinity(hwloc_topology_t topology) {
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (allowed && hwloc_get_cpubind(topology, allowed, HWLOC_CPUBIND_THREAD) == 0)
        hwloc_topology_restrict(topology, allowed, HWLOC_RESTRICT_FLAG_REMOVE_CPULESS);
    hwloc_bitmap_free(allowed);
}

mr_cores *mr_cores_find(void) {
    hwloc_topology_t topology = NULL;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    mr_cores *cores = NULL;
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(topology) == 0) {
        bool unpaired = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU) ==
                        hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_CORE);
        bool hidden =
            unpaired && hwloc_cpukinds_get_nr(topology, 0) <= 1 && is_virtual() && !is_from_windows(topology);
        restrict_to_affinity(topology);
        cores = list_cores(topology);
        if (cores && hidden && cores->count > TRUSTED_CORES)
            guess_pairs(cores);
    }
    if (!cores) {
        hwloc_topology_destroy(topology);
        return NULL;
    }
    qsort(cores->list, cores->count, sizeof(core), compare_cores);
    return cores;
}

void mr_cores_free(mr_cores *cores) {
    if (cores)
        hwloc_topology_destroy(cores->topology);
    free(cores);
}

uint32_t mr_cores_useful(const mr_cores *cores) {
    uint32_t allowed = mr_quota_find().processors;
    return cores ? MR_MIN(cores->useful, allowed) : 1;
}

uint32_t mr_cores_useful_in_bulk(const mr_cores *cores) {
    const uint32_t useful = mr_cores_useful(cores);
    if (!cores)
        return useful;
    const uint32_t spare = MR_MIN(cores->processors, mr_quota_find().processors);
    return MR_MAX(useful, MR_MIN(MR_MIN(spare - MR_MIN(spare, 2), 2 * useful - 1), BULK_THREADS));
}

void mr_cores_pin(const mr_cores *cores, uint32_t thread, uint32_t threads) {
    if (!cores || threads > cores->processors)
        return;
    /* Each core gets a thread before any gets a second, which the first core gets last. */
    for (int round = 0;; round++) {
        for (uint32_t i = 0; i < cores->count; i++) {
            hwloc_const_cpuset_t processors = cores->list[(i + (round > 0)) % cores->count].processors;
            if (hwloc_bitmap_weight(processors) > round && thread-- == 0) {
                hwloc_set_cpubind(cores->topology, processors, HWLOC_CPUBIND_THREAD);
                return;
            }
        }
    }
}
