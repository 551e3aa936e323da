/* The benchmark's tests: reading their names, and timing one run. */
#ifndef MR_CLI_BENCH_WORKLOAD_H
#define MR_CLI_BENCH_WORKLOAD_H

#include "cli/session/session.h"

typedef enum mr_workload_kind {
    MR_WORK_PREFILL,  /* ppN: one feed, in passes of the engine's choice, with logits for the last row only */
    MR_WORK_DECODE,   /* tgNxROWS: N feeds of ROWS tokens, checked as drafts are */
    MR_WORK_MTP,      /* drNxDRAFTS: N times, the draft layer guesses DRAFTS tokens */
    MR_WORK_GENERATE, /* genNxJOBS: JOBS requests write N tokens each, without drafts */
    MR_WORK_SPECULATE, /* specNxJOBS: the same with drafts */
    MR_WORK_MIXED,     /* mixNxJOBS: a prompt of N tokens is read while JOBS answers run */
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

/* If not, it runs in the session's sequence. */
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
    uint64_t answer_tokens; /* of the running answers beside a prompt, */
    double longest_gap;     /* and the most seconds between two of them */
} mr_bench_run;

/* Runs `workload` after whatever the sequence holds, on ids below `vocabulary` that are drawn from `seed`. A
 * prompt's time includes refilling what it borrowed from the expert cache. */
moraine_status mr_workload_run(const mr_workload *workload, const mr_session *session, uint32_t vocabulary,
                               uint64_t seed, mr_bench_run *run, moraine_error *error);

/* workload_jobs.c */

enum { MR_WORKLOAD_PROMPT = 32 }; /* tokens before an answer, beyond the depth */

moraine_status mr_workload_run_jobs(const mr_workload *workload, moraine_engine *engine, uint32_t vocabulary,
                                    uint64_t seed, mr_bench_run *run, moraine_error *error);

#endif
