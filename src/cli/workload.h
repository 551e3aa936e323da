/* The benchmark's tests: reading their names, and timing one run. */
#ifndef MR_CLI_WORKLOAD_H
#define MR_CLI_WORKLOAD_H

#include "cli/session.h"

/* `steps` feeds of `rows` random tokens each, after `depth` tokens that are not timed. */
typedef struct mr_workload {
    char name[40];
    bool prompt; /* one feed, in passes of the engine's choice, with logits for the last row only */
    uint32_t steps, rows, depth;
} mr_workload;

/* Reads ppN, tgN or tgNxROWS, with an optional @DEPTH, and advances `*text` past it. */
bool mr_workload_parse(const char **text, mr_workload *workload);
/* Reads a count of tokens, in which k stands for 1024. */
bool mr_workload_parse_count(const char **text, uint32_t *count);

static inline uint64_t mr_workload_tokens(const mr_workload *workload) {
    return (uint64_t)workload->steps * workload->rows;
}

typedef struct mr_run {
    double seconds;
    uint64_t passes;
} mr_run;

/* Runs `workload` after whatever the sequence holds, on ids below `vocabulary` that are drawn from `seed`. A
 * prompt's time includes refilling what it borrowed from the expert cache. */
moraine_status mr_workload_run(const mr_workload *workload, const mr_session *session, uint32_t vocabulary,
                               uint64_t seed, mr_run *run, moraine_error *error);

#endif
