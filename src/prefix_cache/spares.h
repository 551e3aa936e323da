/* Memory for the next checkpoints, which a thread of its own pages in. The first write to a checkpoint's
 * worth of new memory takes several times as long as the copy, and would delay a request's first token. */
#ifndef MR_PREFIX_CACHE_SPARES_H
#define MR_PREFIX_CACHE_SPARES_H

#include "base/io_threads.h"

enum { MR_SPARES = 2 }; /* a request takes one for its prompt, and one when its slot is evicted */

/* Start from zeros. */
typedef struct mr_spares {
    void *buffers[MR_SPARES]; /* the oldest first */
    uint32_t count;
    mr_io_threads *thread;
    void *paging[MR_SPARES]; /* the items of the thread's job */
    uint32_t paging_count;
    uint64_t bytes; /* of each of those */
} mr_spares;

/* Adds memory that has been written before. There must be room. */
void mr_spares_add(mr_spares *spares, void *buffer);
/* Starts to page in the last `count` that were added. Without a thread, their first use does that. */
void mr_spares_page_in(mr_spares *spares, uint32_t count, uint64_t bytes);
/* The oldest, once it is paged in; NULL if there is none. */
void *mr_spares_take(mr_spares *spares);
/* All must have been taken. */
void mr_spares_close(mr_spares *spares);

#endif
