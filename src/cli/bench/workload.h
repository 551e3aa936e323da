/* The tests of `moraine bench`: parsing their names, and timing one run. */
#ifndef MR_CLI_BENCH_WORKLOAD_H
#define MR_CLI_BENCH_WORKLOAD_H

#include "cli/session/session.h"

typedef enum mr_workload_kind {
    MR_WORK_PREFILL,   /* ppN: prefill of N tokens, with logits for the last only */
    MR_WORK_DECODE,    /* tgNxROWS: N decode passes of ROWS tokens, as in draft verification */
    MR_WORK_MTP,       /* drNxDRAFTS: N times, the MTP layer drafts DRAFTS tokens */
    MR_WORK_GENERATE,  /* genNxJOBS: JOBS requests generate N tokens each, without speculation */
    MR_WORK_SPECULATE, /* specNxJOBS: the same with speculative decoding */
    MR_WORK_MIXED,     /* mixNxJOBS: prefill of N tokens while JOBS requests decode */
} mr_workload_kind;

/* Runs on random tokens, after `depth` tokens that are not timed. */
typedef struct mr_workload {
    char name[40];
    mr_workload_kind kind;
    uint32_t count, width, depth; /* in the name: N, then x and @ */
} mr_workload;

/* Reads a name, and advances `*text` past it. */
bool mr_workload_parse(const char **text, mr_workload *workload);
/* Reads a count of tokens, in which k stands for 1024. */
bool mr_workload_parse_count(const char **text, uint32_t *count);

/* Whether it runs as jobs through the scheduler, rather than directly in the session's sequence. */
static inline bool mr_workload_has_jobs(const mr_workload *workload) {
    return workload->kind >= MR_WORK_GENERATE;
}

/* The context that `runs` runs need. */
uint64_t mr_workload_context(const mr_workload *workload, uint32_t runs);
/* Refuses what the engine cannot run. */
moraine_status mr_workload_check(const mr_workload *workload, const moraine_model_info *model,
                                 const moraine_plan *plan, moraine_error *error);

typedef struct mr_bench_run {
    double seconds;
    uint64_t tokens, passes;
    uint64_t vram_bytes;    /* tgN, genN and specN only: what the timed passes and their drafts read */
    uint64_t decode_tokens; /* mixN only: tokens that the other requests decoded meanwhile */
    double longest_gap;     /* and their longest inter-token gap, in seconds */
} mr_bench_run;

/* Runs `workload` after whatever the sequence holds, on ids below `vocabulary` drawn from `seed`. A prefill's
 * time includes reloading the experts that its workspace evicted from VRAM. */
moraine_status mr_workload_run(const mr_workload *workload, const mr_session *session, uint32_t vocabulary,
                               uint64_t seed, mr_bench_run *run, moraine_error *error);

/* workload_jobs.c */

enum { MR_WORKLOAD_PROMPT = 32 }; /* a job's prompt tokens, beyond the depth */

moraine_status mr_workload_run_jobs(const mr_workload *workload, moraine_engine *engine, uint32_t vocabulary,
                                    uint64_t seed, mr_bench_run *run, moraine_error *error);

#endif
