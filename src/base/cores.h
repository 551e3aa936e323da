/* The physical cores that this process may use, in the order in which threads should take them. */
#ifndef MR_BASE_CORES_H
#define MR_BASE_CORES_H

#include <stdint.h>

typedef struct mr_cores mr_cores;

/* NULL if the system does not tell. The other calls accept that, and then assume nothing. */
mr_cores *mr_cores_find(void);
void mr_cores_free(mr_cores *cores);
/* How many threads are worth running: at least 1. */
uint32_t mr_cores_useful(const mr_cores *cores);
/* How many are worth running in long jobs that balance their load, where a core's second thread or an
 * efficiency core adds something. The first thread keeps a core to itself. */
uint32_t mr_cores_useful_in_bulk(const mr_cores *cores);
/* Ties the calling thread, number `thread` of `threads`, to its core. Does nothing if there are more threads
 * than processors, or if the system refuses. */
void mr_cores_pin(const mr_cores *cores, uint32_t thread, uint32_t threads);

#endif
