#include "hub/fit.h"

#include "base/numbers.h"

/* What a plan takes beside the weights: buffers, a conversation and the draft layer. */
#define VRAM_WORK (3 * MR_GIB / 2)
#define RAM_WORK (2 * MR_GIB)

static uint64_t beyond(uint64_t bytes, uint64_t limit) {
    return bytes - MR_MIN(bytes, limit);
}

mr_fit mr_fit_judge(const mr_release *release, uint64_t download, mr_room room) {
    mr_fit fit = {.tier = MR_FIT_UNKNOWN, .disk_short = beyond(download, room.disk)};
    if (!release->expert_bytes)
        return fit;
    fit.on_gpu = room.vram >= release->dense_bytes + VRAM_WORK;
    uint64_t ram_needed = RAM_WORK + (fit.on_gpu ? 0 : release->dense_bytes);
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
