/* A model and a back end, set up to run tokens. Any failure fails the test. */
#ifndef MR_TESTS_SUPPORT_RUNNER_H
#define MR_TESTS_SUPPORT_RUNNER_H

#include "backend/cpu/cpu.h"
#include "model/inputs.h"
#include "support/suite.h"

/* Opened once, and kept until the program ends. */
const mr_model *runner_model(suite_model model);

/* The CPU back end on a pool of its own, for one runner at a time. `cpu` must outlive the target. */
typedef struct runner_cpu {
    mr_cpu_level level;
    uint32_t threads;
    mr_thread_pool *pool;
    moraine_kv kv;
} runner_cpu;

suite_target runner_cpu_target(runner_cpu *cpu);

typedef struct runner {
    const suite_target *target;
    const mr_dims *dims;
    mr_backend *backend;
    mr_inputs *inputs;
    mr_state *states[2];
    bool joint_rms; /* for the spans that runner_feed makes */
} runner;

runner runner_open(const suite_target *target, suite_model model, uint32_t max_rows, uint32_t max_context);
void runner_close(runner *r);
/* Reserves the spans' tokens. The batch is valid until the next. */
mr_batch runner_batch(runner *r, const mr_span *spans, uint32_t count);
/* One whole pass. The logits that the spans ask for go to `logits`, one row after another. */
void runner_pass(runner *r, const mr_span *spans, uint32_t count, float *logits);
/* The same for a batch that is built. */
void runner_run(runner *r, mr_batch *batch, float *logits);
/* runner_batch and runner_pass for an MTP pass. */
mr_batch runner_mtp_batch(runner *r, const mr_span *spans, uint32_t count);
void runner_mtp_pass(runner *r, const mr_span *spans, uint32_t count, float *logits);
/* Runs tokens `first` to `end - 1`, `pass_rows` at a time. `logits` gets a row for each, or is NULL. */
void runner_feed(runner *r, mr_state *state, const moraine_token *tokens, uint32_t first, uint32_t end,
                 uint32_t pass_rows, float *logits);
/* Random tokens of the model, in memory to free. */
moraine_token *runner_tokens(const runner *r, uint32_t count, uint64_t seed);

/* ---- Logits ---- */

/* In memory to free. */
float *runner_logit_rows(const runner *r, uint32_t rows);
moraine_token runner_argmax(const runner *r, const float *logits);
/* Equal, and without NaN. */
void runner_assert_same(const runner *r, const float *got, const float *expected, uint32_t rows,
                        const char *what);
/* The median row is within the target's tolerance. */
void runner_assert_close(const runner *r, const float *got, const float *expected, uint32_t rows,
                         const char *what);

#endif
