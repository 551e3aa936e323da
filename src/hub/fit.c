#include "hub/fit.h"

#include "base/numbers.h"
#include "base/path.h"

#include <string.h>

/* What the planner takes beside the weights, when it saves RAM to keep experts off the disk. A test holds the
 * two together on the releases' real headers. */
#define LEAST_LOANS (300 * MR_MIB)    /* of VRAM, for the shortest context */
#define THRIFTY_LOANS (2400 * MR_MIB) /* for a context of 65,536 tokens and its prompts */
#define AMPLE_LOANS (7900 * MR_MIB)   /* for the default context of a card that holds all experts */
#define RAM_WORK (1350 * MR_MIB)      /* buffers, pictures and a few conversations */
#define CPU_WORK                                                                                             \
    (1950 * MR_MIB) /* without a GPU: buffers and K/V, less the embedding, which is hardly read */
#define GPU_DRIVER (500 * MR_MIB) /* which unified memory holds too */
#define CONVERSATIONS_DIVISOR 16
#define EXCHANGE_DIVISOR 80 /* of the experts, for those on their way between VRAM and RAM */
/* A download should still fit with one more browser window open. */
#define RAM_MARGIN (512 * MR_MIB)

static uint64_t beyond(uint64_t bytes, uint64_t limit) {
    return bytes - MR_MIN(bytes, limit);
}

static uint64_t draft_bytes(const mr_release *release) {
    for (size_t i = 0; i < release->file_count; i++)
        if (!strncmp(mr_path_name(release->files[i].path), "mtp-", 4))
            return release->files[i].size;
    return 0;
}

mr_fit mr_fit_estimate(const mr_release *release, uint64_t download, mr_capacity room) {
    mr_fit fit = {.tier = MR_FIT_UNKNOWN, .disk_short = beyond(download, room.disk)};
    if (!release->expert_bytes)
        return fit;
    const uint64_t experts = release->expert_bytes + draft_bytes(release), dense = release->dense_bytes;
    const uint64_t pool = beyond(room.vram, dense);
    fit.on_gpu = pool >= LEAST_LOANS;
    uint64_t least_ram = RAM_WORK + dense,
             ram = CPU_WORK + room.ram / CONVERSATIONS_DIVISOR + dense + experts;
    if (fit.on_gpu && room.unified) {
        ram = RAM_WORK + GPU_DRIVER + dense + THRIFTY_LOANS + experts;
    } else if (fit.on_gpu) {
        least_ram = RAM_WORK;
        ram = RAM_WORK + beyond(experts + experts / EXCHANGE_DIVISOR, beyond(pool, THRIFTY_LOANS));
        fit.in_vram = (uint64_t)((double)release->expert_bytes * MR_MIN((double)pool / (double)experts, 1));
    }
    fit.on_ssd = MR_MIN(beyond(ram, room.ram), release->expert_bytes);
    fit.strain = beyond(ram + RAM_MARGIN, room.ram);
    fit.tier = room.ram < least_ram                           ? MR_FIT_NONE
               : fit.on_ssd                                   ? MR_FIT_SSD
               : fit.in_vram && pool >= experts + AMPLE_LOANS ? MR_FIT_VRAM
                                                              : MR_FIT_RAM;
    return fit;
}

/* A GPU matters most, then not reading the SSD. Size is a gain only if it costs neither. */
static bool is_better(const mr_release *a, mr_fit a_fit, const mr_release *b, mr_fit b_fit) {
    if (a_fit.on_gpu != b_fit.on_gpu)
        return a_fit.on_gpu;
    if (a_fit.strain != b_fit.strain)
        return a_fit.strain < b_fit.strain;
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
