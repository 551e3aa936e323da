#include "hub/fit.h"

#include "base/numbers.h"
#include "base/path.h"

#include <string.h>

/* About what plans for these releases take beside the weights. */
#define VRAM_WORK (768 * MR_MIB)
#define RAM_WORK (768 * MR_MIB)
#define RAM_CONVERSATIONS_DIVISOR 16

static uint64_t beyond(uint64_t bytes, uint64_t limit) {
    return bytes - MR_MIN(bytes, limit);
}

static uint64_t draft_bytes(const mr_release *release) {
    for (size_t i = 0; i < release->file_count; i++)
        if (!strncmp(mr_path_name(release->files[i].path), "mtp-", 4))
            return release->files[i].size;
    return 0;
}

mr_fit mr_fit_judge(const mr_release *release, uint64_t download, mr_room room) {
    mr_fit fit = {.tier = MR_FIT_UNKNOWN, .disk_short = beyond(download, room.disk)};
    if (!release->expert_bytes)
        return fit;
    fit.on_gpu = room.vram >= release->dense_bytes + VRAM_WORK;
    uint64_t ram_needed = RAM_WORK + room.ram / RAM_CONVERSATIONS_DIVISOR + draft_bytes(release) +
                          (fit.on_gpu ? 0 : release->dense_bytes);
    fit.in_vram = MR_MIN(release->expert_bytes, beyond(room.vram, release->dense_bytes + VRAM_WORK));
    fit.on_ssd = beyond(release->expert_bytes - fit.in_vram, beyond(room.ram, ram_needed));
    fit.tier = room.ram < ram_needed                 ? MR_FIT_NONE
               : fit.on_ssd                          ? MR_FIT_SSD
               : fit.in_vram < release->expert_bytes ? MR_FIT_RAM
                                                     : MR_FIT_VRAM;
    return fit;
}

/* A GPU matters most, then not reading the SSD. Size is a gain only if it costs neither. */
static bool is_better(const mr_release *a, mr_fit a_fit, const mr_release *b, mr_fit b_fit) {
    if (a_fit.on_gpu != b_fit.on_gpu)
        return a_fit.on_gpu;
    if (a_fit.on_ssd != b_fit.on_ssd)
        return a_fit.on_ssd < b_fit.on_ssd;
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
