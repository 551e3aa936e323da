/* What is behind moraine_engine and moraine_sequence. */
#ifndef MR_ENGINE_ENGINE_H
#define MR_ENGINE_ENGINE_H

#include "backend/cpu/dense.h"
#include "engine/chunk_budget.h"
#include "engine/gpus.h"
#include "engine/memory_watch.h"
#include "engine/model.h"
#include "model/inputs.h"
#include "model/weight_files.h"
#include "prefix_cache/suspend.h"
#include "sampling/sampler.h"
#include "speculative/tuner.h"

/* What outlasts the loaded parts of an engine: see unload.c. */
typedef struct mr_retained {
    bool unloaded;      /* also while it wakes */
    uint32_t context;   /* of its first plan */
    uint64_t ram_cache; /* of its last */
    mr_suspended_cache cache;
    mr_retained_gpus gpus;
    uint64_t vram; /* of `gpus`, when they last changed */
    bool had_gpu;
    mr_spec_tuner tuner;
} mr_retained;

struct moraine_engine {
    const moraine_model *model;
    mr_weight_files files;
    mr_retained retained;
    moraine_plan plan;
    mr_thread_pool *pool;
    mr_cpu_level level;
    mr_inputs *inputs;
    mr_sampler *sampler;
    mr_backend *backend;
    mr_cpu_dense dense; /* if the plan has it */
    mr_gpus gpus;       /* none when the CPU runs everything */
    char *profile_path;
    moraine_options callbacks; /* only `notice` and `user` */
    moraine_stats stats;
    mr_profile profile;
    const moraine_timing *timings[MR_PROFILE_NAMES]; /* point into it */
    mr_memory_watch watch;
    uint8_t *tiers; /* without a GPU: what the system had cached at `tiers_at`, or NULL */
    double tiers_at;

    moraine_job *jobs;  /* those that are unfinished, oldest first */
    uint32_t sequences; /* of moraine_sequence_new */
    mr_slots slots;
    mr_boundary_tokens boundaries;
    mr_chunk_budget chunk_budget;
    mr_spec_tuner tuner;
    char *spec_stats_path; /* or NULL */
    float spec_min_p;
    uint64_t drafts, drafts_accepted;
    moraine_result result; /* of the last moraine_generate */
};

struct moraine_sequence {
    moraine_engine *engine;
    mr_state *state;
    uint32_t count;         /* tokens that the state has processed */
    moraine_token tokens[]; /* room for the whole context */
};

static inline bool mr_engine_has_gpu(const moraine_engine *engine) {
    return engine->gpus.list.count > 0;
}

/* The engine's back end, with its first GPU bound to the calling thread. */
static inline mr_backend *mr_engine_backend(moraine_engine *engine) {
    if (mr_engine_has_gpu(engine))
        mr_device_bind(engine->gpus.stages[0].device);
    return engine->backend;
}

/* Chooses the devices, plans and loads. A failure leaves nothing loaded. */
moraine_status mr_engine_load(moraine_engine *engine, const moraine_options *options, moraine_error *error);
/* Writes the expert profile and the draft statistics, with a notice if that fails. */
void mr_engine_save(moraine_engine *engine);
/* Frees as much as is loaded. Only `model`, `files` and `retained` stay. */
void mr_engine_release(moraine_engine *engine);

/* ---- unload.c ---- */

moraine_status mr_engine_require_loaded(const moraine_engine *engine, moraine_error *error);
/* These stand in for mr_watch_poll, moraine_engine_stats and moraine_engine_tiers while it is unloaded. */
void mr_unloaded_watch(moraine_engine *engine);
void mr_unloaded_stats(moraine_engine *engine, moraine_stats *stats);
void mr_unloaded_tiers(const moraine_engine *engine, uint8_t *tiers);

/* ---- Requests ---- */

/* The most rows of a decode pass. */
static inline uint32_t mr_decode_rows(const moraine_plan *plan) {
    return MR_MIN(plan->prefill, MR_DECODE_ROWS);
}

/* Refuses tokens that are outside the vocabulary, or that do not fit the context after `position` others. */
moraine_status mr_tokens_check(const moraine_engine *engine, uint32_t position, const moraine_token *tokens,
                               size_t count, moraine_error *error);

#endif
