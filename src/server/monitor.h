/* What the server knows about itself, for /health, /status and /metrics. It holds no text of any request, and
 * readers get a copy, so that its lock is only ever held for a moment. */
#ifndef MR_SERVER_MONITOR_H
#define MR_SERVER_MONITOR_H

#include "base/text.h"

#include <pthread.h>

typedef enum mr_state { MR_STATE_LOADING, MR_STATE_READY, MR_STATE_DRAINING } mr_state;

typedef enum mr_verdict {
    MR_VERDICT_STOP,
    MR_VERDICT_LENGTH,
    MR_VERDICT_CANCELLED,
    MR_VERDICT_ERROR,
    MR_VERDICTS
} mr_verdict;

/* A request that has ended. */
typedef struct mr_record {
    uint64_t number;
    const char *api;
    mr_verdict verdict;
    double arrived, ended;
    size_t reused, read, generated, drafts, drafts_accepted; /* tokens */
    double wait_seconds, prompt_seconds, generate_seconds;
    double hit_rate; /* NAN if no expert was picked */
    uint64_t file_reads;
} mr_record;

enum { MR_RECENT = 32, MR_BUCKETS = 12 };
extern const double mr_bucket_seconds[MR_BUCKETS];

typedef struct mr_histogram {
    uint64_t within[MR_BUCKETS], count;
    double sum;
} mr_histogram;

typedef struct mr_rates {
    double prompt, predicted; /* tokens a second */
    double hit_rate;          /* NAN if no expert was picked */
} mr_rates;

typedef struct mr_view {
    mr_state state;
    double started;
    char stage[64]; /* of loading */
    uint64_t stage_done, stage_total;

    bool loaded;       /* the next three are set */
    moraine_plan plan; /* its strings last as long as the monitor */
    moraine_stats stats;
    mr_rates rates;

    uint64_t requests, verdicts[MR_VERDICTS], refusals;
    mr_record totals; /* of the counts and durations */
    mr_histogram first_token, whole_request;
    mr_record recent[MR_RECENT]; /* request number n, from 0, is at n % MR_RECENT */
} mr_view;

/* The fields are private. */
typedef struct mr_monitor {
    pthread_mutex_t lock;
    mr_view view;
    char device[128], driver[64], cpu_kernels[32];
    size_t experts;
    uint8_t *tiers, *next_tiers;
} mr_monitor;

/* Even after a failure, the monitor is to be freed. */
moraine_status mr_monitor_init(mr_monitor *monitor, const moraine_model *model, moraine_error *error);
void mr_monitor_free(mr_monitor *monitor);

void mr_monitor_view(mr_monitor *monitor, mr_view *view);
/* Appends a moraine_tier for each expert. */
void mr_monitor_tiers(mr_monitor *monitor, mr_buffer *tiers);
void mr_monitor_record(mr_monitor *monitor, const mr_record *record);
void mr_monitor_refusal(mr_monitor *monitor);

/* ---- For the engine's thread ---- */

void mr_monitor_loading(mr_monitor *monitor, const char *stage, uint64_t done, uint64_t total);
void mr_monitor_ready(mr_monitor *monitor, const moraine_plan *plan);
void mr_monitor_draining(mr_monitor *monitor);
void mr_monitor_sample(mr_monitor *monitor, moraine_engine *engine, const moraine_stats *stats,
                       mr_rates rates);

/* ---- Arithmetic and names ---- */

const char *mr_verdict_name(mr_verdict verdict);

static inline double mr_per(double amount, double unit) {
    return unit > 0 ? amount / unit : 0;
}

/* NAN without picks. */
double mr_hit_rate(uint64_t hits, uint64_t misses);

#endif
