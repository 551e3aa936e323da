/* The metrics of `bench --url`, as a table and as JSON. Neither includes an address, a key, or any message or
 * response from the server. */
#ifndef MR_CLI_BENCH_REMOTE_RESULTS_H
#define MR_CLI_BENCH_REMOTE_RESULTS_H

#include "cli/bench/remote/target.h"
#include "json/json.h"

#include <stdio.h>

enum { MR_REMOTE_MAX_ROUNDS = 4, MR_REMOTE_MAX_REQUESTS = MR_REMOTE_MAX_ROUNDS * MR_REMOTE_MAX_CLIENTS };

typedef enum mr_remote_metric {
    MR_METRIC_PROMPT_TOKENS,
    MR_METRIC_CACHED_TOKENS,
    MR_METRIC_OUTPUT_TOKENS,
    MR_METRIC_PROMPT_RATE,
    MR_METRIC_DECODE_RATE,
    MR_METRIC_FIRST_TOKEN_MS,
    MR_METRIC_INTER_TOKEN_MS,
    MR_METRIC_DRAFT_ACCEPTANCE,
    MR_METRIC_COUNT
} mr_remote_metric;

/* The ways in which a run differs from the standard, or measures less well. */
typedef enum mr_remote_caveat {
    MR_CAVEAT_PLAIN,
    MR_CAVEAT_SIZES_GUESSED,
    MR_CAVEAT_CLIENT_CLOCK,
    MR_CAVEAT_DELTAS_COUNTED,
    MR_CAVEAT_OFF_SIZE,
    MR_CAVEAT_CACHED,
    MR_CAVEAT_INCOMPLETE,
    MR_CAVEATS
} mr_remote_caveat;

/* One case of a stage. Metrics are NaN where unknown. */
typedef struct mr_remote_result {
    const char *stage, *name;
    uint32_t clients;
    const char *outcome; /* "done", "skipped", "refused" or "failed" */
    char reason[128];    /* unless done */
    uint32_t requests, rounds, checks, right;
    double metrics[MR_METRIC_COUNT][MR_REMOTE_MAX_REQUESTS];
    double total_rates[MR_REMOTE_MAX_ROUNDS]; /* all clients' tokens over a round's whole time */
    mr_buffer gaps;                           /* of every stream */
} mr_remote_result;

typedef struct mr_remote_results {
    FILE *table;
    mr_buffer report;
    const char *stage; /* of the last row */
    bool caveats[MR_CAVEATS];
} mr_remote_results;

/* Adds a round of `result->clients` whole answers. */
void mr_remote_results_measure(mr_remote_results *results, mr_remote_result *result,
                               const mr_remote_call *calls, double expected_prompt_tokens);

/* Each writes its part of the table at once, and of the JSON for later. */
void mr_remote_results_begin(mr_remote_results *results, const mr_remote_target *target);
void mr_remote_results_add(mr_remote_results *results, mr_remote_result *result);
void mr_remote_results_end(mr_remote_results *results);

#endif
