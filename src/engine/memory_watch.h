/* An engine among other programs: it tells other engines what it will still take, and shrinks its caches when
 * RAM or VRAM runs short. */
#ifndef MR_ENGINE_MEMORY_WATCH_H
#define MR_ENGINE_MEMORY_WATCH_H

#include "plan/pressure.h"
#include "plan/reservations.h"

/* Start from zeros. */
typedef struct mr_memory_watch {
    mr_reservations reservations;
    mr_pressure ram, vram[MORAINE_MOST_GPUS];
    double polled_at;
    uint64_t reserved; /* of RAM, as last posted */

    /* While loading. */
    moraine_options callbacks;
    uint64_t ram_read, stage_done;
} mr_memory_watch;

/* Measures the RAM again, and takes what other engines have claimed out of `host` and `lineup`. */
void mr_watch_deduct(const mr_reservations *ledger, const moraine_options *options, mr_hardware *host,
                     mr_gpu_list *lineup);
/* Claims the engine's plan. Returns the options to load with, whose callbacks keep the claim up to date, and
 * cancel the loading before RAM runs out. */
moraine_options mr_watch_reserve(moraine_engine *engine, const moraine_options *options,
                                 const mr_hardware *host);
/* Once the engine is loaded, and between passes. It does something once a second. */
void mr_watch_poll(moraine_engine *engine);
/* That something. */
void mr_watch_react(moraine_engine *engine, uint64_t ram_available, double now);

#endif
