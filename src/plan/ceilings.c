/* The reserves that a plan leaves to the system and to other programs. */
#include "plan/ceilings.h"

/* VRAM left to other programs. On a GPU that drives a display, a browser alone can take half a GiB. */
#define VRAM_RESERVE (192 * MR_MIB)
#define VRAM_RESERVE_DISPLAY (768 * MR_MIB)
#define VRAM_RESERVE_DESKTOP (512 * MR_MIB) /* there, even when --vram allows more */

/* RAM left to the system and its page cache: this share of the total, within these bounds. */
#define RAM_RESERVE_DIVISOR 12
#define RAM_RESERVE_DIVISOR_UNIFIED 8     /* the desktop's graphics live there too */
#define RAM_RESERVE_RESIDENT (4 * MR_GIB) /* at least, as --resident-experts promises */
#define RAM_RESERVE_LEAST (2 * MR_GIB)
#define RAM_RESERVE_MOST (6 * MR_GIB)
/* Left even when --ram allows more. Pinned RAM cannot be swapped out, so taking the last of it stalls the PC.
 */
#define RAM_RESERVE_ALWAYS MR_GIB

/* A ceiling that was asked for replaces the usual reserve with the least one. */
static uint64_t ceiling(uint64_t asked, uint64_t free_bytes, uint64_t usual_reserve, uint64_t least_reserve) {
    uint64_t reserve = asked ? least_reserve : usual_reserve;
    uint64_t usable = free_bytes - MR_MIN(reserve, free_bytes / 2);
    return asked ? MR_MIN(asked, usable) : usable;
}

static bool is_unified(const mr_hardware *hardware) {
    return hardware->gpu && hardware->gpu->vram_in_ram;
}

uint64_t mr_plan_ram_limit(const mr_hardware *hardware, const moraine_options *options) {
    const uint64_t share =
        hardware->ram_total / (is_unified(hardware) ? RAM_RESERVE_DIVISOR_UNIFIED : RAM_RESERVE_DIVISOR);
    const uint64_t least = options->mode == MORAINE_MODE_RESIDENT ? RAM_RESERVE_RESIDENT : RAM_RESERVE_LEAST;
    return ceiling(options->ram, hardware->ram_available, MR_MIN(MR_MAX(share, least), RAM_RESERVE_MOST),
                   RAM_RESERVE_ALWAYS);
}

uint64_t mr_plan_vram_limit(const mr_hardware *hardware, const moraine_options *options) {
    const mr_device_info *gpu = hardware->gpu;
    if (!gpu)
        return 0;
    const uint64_t usual = gpu->drives_display ? VRAM_RESERVE_DISPLAY : VRAM_RESERVE;
    const uint64_t least = gpu->drives_display ? VRAM_RESERVE_DESKTOP : 0;
    const uint64_t limit =
        options->reserve_vram
            ? ceiling(options->vram, mr_sub_or_zero(gpu->vram_free, options->vram_reserve), 0, 0)
            : ceiling(options->vram, gpu->vram_free, usual, least);
    return is_unified(hardware) ? MR_MIN(limit, mr_plan_ram_limit(hardware, options)) : limit;
}
