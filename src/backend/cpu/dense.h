/* A copy of the dense matrices on huge pages. Every token reads them all, which is a tenth faster there than
 * in a mapped file, and the experts that pass through the page cache cannot push them out.
 * Hyper-connections that the file has as floats become Q8_0. */
#ifndef MR_BACKEND_CPU_DENSE_H
#define MR_BACKEND_CPU_DENSE_H

#include "backend/cpu/arena.h"
#include "base/thread_pool.h"

/* Start from zeros. */
typedef struct mr_cpu_dense {
    mr_weights weights; /* as the model's, which must outlive it, but for the copied matrices */
    mr_cpu_arena arena;
} mr_cpu_dense;

uint64_t mr_cpu_dense_measure(const mr_weights *weights);
/* Of `callbacks` it uses `progress`. Free `dense` whether or not this succeeds. */
moraine_status mr_cpu_dense_load(mr_cpu_dense *dense, const mr_weights *weights, mr_thread_pool *pool,
                                 const moraine_options *callbacks, moraine_error *error);
void mr_cpu_dense_free(mr_cpu_dense *dense);

#endif
