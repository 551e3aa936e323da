/* On Windows, hipHostRegister gives a range a second address for each GPU that the runtime sees, and from
 * then on takes any pointer into such an alias for one into the range (ihipHostRegister, in clr's
 * hip_memory.cpp). It does not reserve the aliases in the process. Were a stack or a buffer to lie at one, a
 * copy of that would move the range's bytes instead. */
#include "base/numbers.h"
#include "base/os_pages.h"
#include "device/hip_api.h"

#include <pthread.h>
#include <stdlib.h>

#define GRANULE (UINT64_C(64) << 10) /* of Windows' reservations */

typedef struct reservation {
    uint64_t start, end;
    struct reservation *next;
} reservation;

/* By address. They hold no memory and are never released, since the aliases of different GPUs overlap, and
 * later ones reuse the addresses of earlier ones. */
static reservation *reservations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Reserves those addresses from `start` to before `end` that are not reserved yet. */
static bool reserve(uint64_t start, uint64_t end) {
    for (reservation **link = &reservations; start < end; link = &(*link)->next) {
        if (!*link || start < (*link)->start) {
            const uint64_t gap_end = *link ? MR_MIN(end, (*link)->start) : end;
            reservation *made = malloc(sizeof *made);
            if (!made || !mr_addresses_reserve(start, gap_end - start)) {
                free(made);
                return false;
            }
            *made = (reservation){start, gap_end, *link};
            *link = made;
        }
        start = MR_MAX(start, (*link)->end);
    }
    return true;
}

bool mr_hip_reserve_aliases(const mr_hip *hip, int bound_device, void *host, size_t bytes) {
    int count = 0;
    bool clear = hip->base.device_count(&count) == MR_RESULT_OK;
    pthread_mutex_lock(&lock);
    for (int device = 0; clear && device < count; device++) {
        mr_address alias = 0;
        clear = hip->device_bind(device) == MR_RESULT_OK &&
                hip->base.table.host_address(&alias, host, 0) == MR_RESULT_OK &&
                (alias == (uintptr_t)host ||
                 reserve(alias - alias % GRANULE, mr_round_up(alias + bytes, GRANULE)));
    }
    pthread_mutex_unlock(&lock);
    return hip->device_bind(bound_device) == MR_RESULT_OK && clear;
}
