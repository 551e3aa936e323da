/* Memory reserved by other instances of Moraine: what they have planned but not yet allocated, which the
 * system therefore still counts as free.
 *
 * Each engine locks a numbered file in `instances/` and keeps its reservation beside it. The system releases
 * the lock of a process that dies, and a reservation without its lock means nothing. A further lock, the
 * gate, lets one engine plan at a time. Nothing here fails: without the folder, an engine goes by what is
 * free. */
#ifndef MR_PLAN_RESERVATIONS_H
#define MR_PLAN_RESERVATIONS_H

#include "base/path.h"
#include "plan/multi_gpu.h"

enum { MR_MAX_INSTANCES = 32 };

/* As in the file, little-endian. Later versions only grow at the end. */
typedef struct mr_reservation {
    char magic[8];
    uint32_t version, gpu_count;
    uint64_t ram;
    struct {
        char name[32]; /* its bus id */
        uint64_t vram;
    } gpus[MORAINE_MOST_GPUS];
} mr_reservation;

/* Start from zeros. */
typedef struct mr_reservations {
    mr_path folder;
    bool planning, joined; /* whether it holds `gate`, and `lock` and `file` */
    int gate, lock, file;
    uint32_t index; /* of its files: the first that is free, or its own */
    mr_reservation others[MR_MAX_INSTANCES];
} mr_reservations;

/* Waits for the gate and reads the reservations. Measure free memory after this. Only with `create` does it
 * make its folder, below `state_directory`, which may be NULL. */
void mr_reservations_open(mr_reservations *reservations, const char *state_directory, bool create);
/* Subtracts the reservations from what is free, and returns whether there are any. */
bool mr_reservations_deduct(const mr_reservations *reservations, mr_hardware *host, mr_gpu_list *list);
/* Publishes what this engine will still allocate: `ram`, and vram[stage] on each GPU. Releases the gate. */
void mr_reservations_post(mr_reservations *reservations, uint64_t ram, const mr_gpu_list *list,
                          const uint64_t *vram);
void mr_reservations_close(mr_reservations *reservations);

#endif
