/* Probes the server before the benchmark: its model, context, hardware and tokenization. */
#ifndef MR_CLI_BENCH_REMOTE_TARGET_H
#define MR_CLI_BENCH_REMOTE_TARGET_H

#include "cli/bench/remote/http.h"
#include "cli/bench/remote/prompts.h"

/* Safe to publish: one line with no folder, and without the server's host or key. Empty if unknown. */
typedef struct mr_remote_label {
    char text[128];
} mr_remote_label;

/* Numbers are NaN if unknown. */
typedef struct mr_remote_target {
    mr_buffer model_id; /* as the server spells it, which may be a path */
    mr_remote_params params;
    mr_remote_label model, version, gpu, driver;
    const char *hardware_source; /* "server", "local", or NULL if nothing is known about it */
    double vram, context;
    double short_tokens, record_tokens; /* of a review of no records, and of each record */
    bool sizes_guessed;                 /* those two come from bytes, as the server counts no tokens */
    uint64_t markers;
} mr_remote_target;

/* Waits while the server loads. `model` and `key` may be NULL. Free the target even after a failure. */
moraine_status mr_remote_target_probe(mr_remote_target *target, mr_remote_http *http, const char *model,
                                      const char *key, moraine_error *error);
void mr_remote_target_free(mr_remote_target *target);
/* A new nonce at each call, different in each run. */
uint64_t mr_remote_target_marker(mr_remote_target *target);
/* Whether the server turned the request down as one that it cannot take, rather than failing at it. */
bool mr_remote_refused(const mr_remote_call *call);

#endif
