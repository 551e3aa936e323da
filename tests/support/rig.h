/* A model and a back end, set up to run tokens. Any failure fails the test. */
#ifndef MR_TESTS_SUPPORT_RIG_H
#define MR_TESTS_SUPPORT_RIG_H

#include "backend/cpu/cpu.h"
#include "model/inputs.h"
#include "support/suite.h"

/* Opened once, and kept until the program ends. Skips the test if the model is not to be had. */
const mr_model *rig_model(suite_model model);

/* The CPU back end on a pool of its own, for one rig at a time. `cpu` must outlive the target. */
typedef struct rig_cpu {
    mr_cpu_level level;
    uint32_t threads;
    mr_pool *pool;
    moraine_kv kv;
} rig_cpu;

suite_target rig_cpu_target(rig_cpu *cpu);

typedef struct rig {
    const suite_target *target;
    const mr_dims *dims;
    mr_backend *backend;
    mr_inputs *inputs;
    mr_state *states[2];
    bool joint_rms; /* for the spans that rig_feed makes */
} rig;

rig rig_open(const suite_target *target, suite_model model, uint32_t max_rows, uint32_t max_context);
void rig_close(rig *r);
/* Reserves the spans' tokens. The batch is valid until the next. */
mr_batch rig_batch(rig *r, const mr_span *spans, uint32_t count);
/* One whole pass. The logits that the spans ask for go to `logits`, one row after another. */
void rig_pass(rig *r, const mr_span *spans, uint32_t count, float *logits);
/* The same for a batch that is built. */
void rig_run(rig *r, mr_batch *batch, float *logits);
/* rig_batch and rig_pass for a draft pass. */
mr_batch rig_draft_batch(rig *r, const mr_span *spans, uint32_t count);
void rig_draft(rig *r, const mr_span *spans, uint32_t count, float *logits);
/* Reads tokens `first` to `end - 1`, `pass_rows` at a time. `logits` gets a row for each, or is NULL. */
void rig_feed(rig *r, mr_state *state, const moraine_token *tokens, uint32_t first, uint32_t end,
              uint32_t pass_rows, float *logits);
/* Random tokens of the model, in memory to free. */
moraine_token *rig_tokens(const rig *r, uint32_t count, uint64_t seed);

/* ---- Logits ---- */

/* In memory to free. */
float *rig_logit_rows(const rig *r, uint32_t rows);
moraine_token rig_best(const rig *r, const float *logits);
/* Equal, and without NaN. */
void rig_assert_same(const rig *r, const float *got, const float *expected, uint32_t rows, const char *what);
/* The median row is within the target's tolerance. */
void rig_assert_close(const rig *r, const float *got, const float *expected, uint32_t rows, const char *what);

#endif
