/* The CPU back end, and the CPU's share of the routed experts when a GPU runs the rest. */
#ifndef MR_BACKEND_CPU_CPU_H
#define MR_BACKEND_CPU_CPU_H

#include "backend/backend.h"
#include "base/thread_pool.h"

typedef enum mr_cpu_level {
    MR_CPU_REFERENCE, /* plain C, f32 throughout: runs on any processor */
    MR_CPU_AVX2,
    MR_CPU_AVX512, /* with VNNI */
} mr_cpu_level;

/* The highest level that this processor and operating system support. */
mr_cpu_level mr_cpu_detect(void);
const char *mr_cpu_level_name(mr_cpu_level level);

/* The RAM that a back end takes. Weights are read in place and are not counted. */
typedef struct mr_cpu_needs {
    uint64_t work;                              /* for passes of up to `max_rows` rows */
    uint64_t sequence_base, sequence_per_token; /* for each state */
    uint64_t checkpoint_bytes, page_bytes;      /* as in mr_saved_format */
} mr_cpu_needs;

mr_cpu_needs mr_cpu_measure(const mr_weights *weights, mr_cpu_level level, moraine_kv kv, uint32_t threads,
                            uint32_t max_rows);
moraine_status mr_cpu_new(const mr_weights *weights, mr_cpu_level level, moraine_kv kv, mr_thread_pool *pool,
                          uint32_t max_rows, mr_backend **backend, moraine_error *error);

/* One expert and the rows that picked it: picks `first` to `first + count - 1`. */
typedef struct mr_expert_task {
    const uint8_t *parts[MR_PARTS];
    uint32_t first, count;
    uint32_t index; /* in its layer */
} mr_expert_task;

typedef struct mr_cpu_experts mr_cpu_experts;

/* The RAM that mr_cpu_experts_new takes. */
uint64_t mr_cpu_experts_measure(const mr_weights *weights, uint32_t threads, uint32_t max_picks);
moraine_status mr_cpu_experts_new(const mr_weights *weights, mr_cpu_level level, mr_thread_pool *pool,
                                  uint32_t max_picks, mr_cpu_experts **experts, moraine_error *error);
void mr_cpu_experts_free(mr_cpu_experts *experts);
/* For each pick p of each task: out[p] = down . (silu(gate . x) * (up . x)), with x = input[rows[p]]. Rows
 * of `input` and `out` are `stride` floats apart. The tasks' picks are 0, 1, 2 ... without gaps. A pick's
 * result does not depend on the other picks or on the number of threads. */
void mr_cpu_experts_run(mr_cpu_experts *experts, const mr_moe *moe, const mr_expert_task *tasks,
                        uint32_t task_count, const uint32_t *rows, const float *input, size_t stride,
                        float *out);
/* The same, but the caller does `side` while the other threads begin. */
void mr_cpu_experts_run_beside(mr_cpu_experts *experts, const mr_moe *moe, const mr_expert_task *tasks,
                               uint32_t task_count, const uint32_t *rows, const float *input, size_t stride,
                               float *out, mr_side_task side);

#endif
