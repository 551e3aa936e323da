/* The server's statistics, for /health, /status and /metrics. They hold no text of any request, and readers
 * get a copy, so that the lock is only ever held for a moment. */
#ifndef MR_SERVER_MONITOR_H
#define MR_SERVER_MONITOR_H

#include "base/text.h"
#include "server/api/rates.h"

#include <pthread.h>

typedef enum mr_server_state {
    MR_STATE_LOADING,
    MR_STATE_READY,
    MR_STATE_DRAINING,
    MR_STATE_UNLOADED
} mr_server_state;

typedef enum mr_request_finish {
    MR_FINISH_STOP,
    MR_FINISH_LENGTH,
    MR_FINISH_CANCELLED,
    MR_FINISH_ERROR,
    MR_FINISH_COUNT
} mr_request_finish;

/* A request that has ended. */
typedef struct mr_request_record {
    uint64_t number;
    const char *api;
    mr_request_finish finish;
    double arrived, ended;
    size_t reused, prefilled, generated, drafts, drafts_accepted; /* tokens */
    double wait_seconds, prompt_seconds, generate_seconds;
    double hit_rate; /* NAN if no expert was picked */
    uint64_t file_reads;
} mr_request_record;

enum { MR_RECENT = 32, MR_BUCKETS = 12 };
extern const double mr_bucket_seconds[MR_BUCKETS];

typedef struct mr_histogram {
    uint64_t within[MR_BUCKETS], count;
    double sum;
} mr_histogram;

typedef struct mr_rates {
    double prompt, predicted; /* tokens a second, in prefill and in decode */
    double hit_rate;          /* NAN if no expert was picked */
} mr_rates;

typedef struct mr_server_status {
    mr_server_state state;
    double started;
    char stage[64]; /* of loading */
    uint64_t stage_done, stage_total;

    bool unloaded, waking; /* the second only with the first */
    bool loaded;           /* it has been: the next three are set */
    moraine_plan plan;     /* its strings last as long as the monitor */
    moraine_stats stats;
    mr_rates rates;

    uint64_t requests, finishes[MR_FINISH_COUNT], refusals;
    mr_request_record totals; /* of the counts and durations */
    mr_histogram first_token, whole_request;
    mr_request_record recent[MR_RECENT]; /* request number n, from 0, is at n % MR_RECENT */
} mr_server_status;

/* The fields are private. */
typedef struct mr_monitor {
    pthread_mutex_t lock;
    mr_server_status snapshot;
    char device[128], driver[64], cpu_kernels[32];
    size_t experts;
    uint8_t *tiers, *next_tiers;
    double tiers_read_at;
} mr_monitor;

/* Even after a failure, the monitor is to be freed. */
moraine_status mr_monitor_init(mr_monitor *monitor, const moraine_model *model, moraine_error *error);
void mr_monitor_free(mr_monitor *monitor);

void mr_monitor_status(mr_monitor *monitor, mr_server_status *snapshot);
/* Appends a moraine_tier for each expert. */
void mr_monitor_tiers(mr_monitor *monitor, mr_buffer *tiers);
void mr_monitor_record(mr_monitor *monitor, const mr_request_record *record);
void mr_monitor_refusal(mr_monitor *monitor);

/* An unloaded server answers too: a request wakes it. */
static inline bool mr_takes_requests(const mr_server_status *snapshot) {
    return snapshot->state == MR_STATE_READY || snapshot->state == MR_STATE_UNLOADED;
}

/* ---- For the engine's thread ---- */

void mr_monitor_loading(mr_monitor *monitor, const char *stage, uint64_t done, uint64_t total);
void mr_monitor_ready(mr_monitor *monitor, const moraine_plan *plan);
void mr_monitor_unloaded(mr_monitor *monitor, moraine_engine *engine);
void mr_monitor_waking(mr_monitor *monitor);
void mr_monitor_draining(mr_monitor *monitor);
/* Unless the engine has `worked`, its experts are surveyed only while someone reads them. */
void mr_monitor_sample(mr_monitor *monitor, moraine_engine *engine, const moraine_stats *stats,
                       mr_rates rates, bool worked);

/* ---- Names ---- */

const char *mr_request_finish_name(mr_request_finish finish);

#endif
