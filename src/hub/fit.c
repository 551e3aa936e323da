/* A closed-form approximation of the memory plan, and the choice of a release to recommend. */
#include "hub/fit.h"

#include "base/numbers.h"
#include "base/path.h"

#include <string.h>

/* What the plan needs beside the weights, when it economises on RAM to keep experts off the disk. The *_POOL
 * sizes are VRAM for the KV cache and the prefill workspace. A test compares the estimate with the plan on
 * the real releases' headers. */
#define MIN_POOL (300 * MR_MIB)      /* for the shortest context */
#define TYPICAL_POOL (2400 * MR_MIB) /* for a context of 65,536 tokens */
#define FULL_POOL (7900 * MR_MIB)    /* for the default context of a GPU that holds all experts */
#define RAM_WORK (1350 * MR_MIB)     /* buffers, images and a small prefix cache */
#define CPU_WORK (1950 * MR_MIB)     /* without a GPU: buffers and KV cache, less the rarely read embedding */
#define GPU_DRIVER (500 * MR_MIB)    /* which unified memory holds too */
#define PREFIX_CACHE_DIVISOR 16
#define IN_TRANSIT_DIVISOR 80 /* share of the experts in transit between VRAM and RAM */
/* A download should still fit with one more browser window open. */
#define RAM_MARGIN (512 * MR_MIB)

static uint64_t excess(uint64_t bytes, uint64_t limit) {
    return bytes - MR_MIN(bytes, limit);
}

static uint64_t mtp_bytes(const mr_release *release) {
    for (size_t i = 0; i < release->file_count; i++)
        if (!strncmp(mr_path_name(release->files[i].path), "mtp-", 4))
            return release->files[i].size;
    return 0;
}

mr_fit mr_fit_estimate(const mr_release *release, uint64_t download, mr_capacity capacity) {
    mr_fit fit = {.tier = MR_FIT_UNKNOWN, .disk_short = excess(download, capacity.disk)};
    if (!release->expert_bytes)
        return fit;
    const uint64_t experts = release->expert_bytes + mtp_bytes(release), dense = release->dense_bytes;
    const uint64_t pool = excess(capacity.vram, dense);
    fit.on_gpu = pool >= MIN_POOL;
    uint64_t min_ram = RAM_WORK + dense,
             ram = CPU_WORK + capacity.ram / PREFIX_CACHE_DIVISOR + dense + experts;
    if (fit.on_gpu && capacity.unified) {
        ram = RAM_WORK + GPU_DRIVER + dense + TYPICAL_POOL + experts;
    } else if (fit.on_gpu) {
        min_ram = RAM_WORK;
        ram = RAM_WORK + excess(experts + experts / IN_TRANSIT_DIVISOR, excess(pool, TYPICAL_POOL));
        fit.in_vram = (uint64_t)((double)release->expert_bytes * MR_MIN((double)pool / (double)experts, 1));
    }
    fit.on_ssd = MR_MIN(excess(ram, capacity.ram), release->expert_bytes);
    fit.ram_short = excess(ram + RAM_MARGIN, capacity.ram);
    fit.tier = capacity.ram < min_ram                       ? MR_FIT_NONE
               : fit.on_ssd                                 ? MR_FIT_SSD
               : fit.in_vram && pool >= experts + FULL_POOL ? MR_FIT_VRAM
                                                            : MR_FIT_RAM;
    return fit;
}

/* Prefers running on the GPU, then reading less from the SSD, then the larger release. */
static bool is_better(const mr_release *a, mr_fit a_fit, const mr_release *b, mr_fit b_fit) {
    if (a_fit.on_gpu != b_fit.on_gpu)
        return a_fit.on_gpu;
    if (a_fit.ram_short != b_fit.ram_short)
        return a_fit.ram_short < b_fit.ram_short;
    return a->expert_bytes > b->expert_bytes;
}

const mr_release *mr_fit_recommend(const mr_catalog *catalog, const mr_fit *fits) {
    const mr_release *best = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const mr_release *release = &catalog->releases[i];
        if (release->recommendable && fits[i].tier < MR_FIT_NONE && !fits[i].disk_short &&
            (!best || is_better(release, fits[i], best, fits[best - catalog->releases])))
            best = release;
    }
    return best;
}
