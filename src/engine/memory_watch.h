/* An engine among other programs: it publishes its reservation to other instances (plan/reservations.h), and
 * shrinks its caches under memory pressure (plan/pressure.h). */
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

/* Measures the RAM again, and subtracts other instances' reservations from `host` and `list`. */
void mr_watch_deduct(const mr_reservations *reservations, const moraine_options *options, mr_hardware *host,
                     mr_gpu_list *list);
/* Reserves the engine's plan. Returns the options to load with, whose callbacks keep the reservation up to
 * date, and cancel the loading before RAM runs out. */
moraine_options mr_watch_reserve(moraine_engine *engine, const moraine_options *options,
                                 const mr_hardware *host);
/* Call it once the engine is loaded, and between passes. It calls mr_watch_react once a second. */
void mr_watch_poll(moraine_engine *engine);
/* Shrinks or regrows the caches for what is free now, and updates the reservation. */
void mr_watch_react(moraine_engine *engine, uint64_t ram_available, double now);

#endif
