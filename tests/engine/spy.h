/* Stands between an engine and its back end, to count its work and to make it go wrong. */
#ifndef MR_TESTS_ENGINE_SPY_H
#define MR_TESTS_ENGINE_SPY_H

#include "engine/engine.h"
#include "plan/plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Passes take ten times as long under a sanitizer, so the longest tests do less there. */
#ifdef __SANITIZE_ADDRESS__
enum { SHORTENED = true };
#else
enum { SHORTENED = false };
#endif

typedef struct spy_counts {
    uint32_t passes, draft_passes, rows, most_rows, most_segments; /* rows of main passes */
    uint32_t whole_rows; /* of logits, that the back end delivered */
    uint32_t checkpoints_saved, checkpoints_loaded, pages_saved, pages_loaded;
    uint32_t failures;      /* set it: this many of the next main passes run, and then fail without logits */
    const mr_state *poison; /* set it: this state's logits are not finite */
} spy_counts;

static spy_counts spy;
static const mr_backend_ops *spy_real;
static mr_backend_ops spy_ops;
static mr_batch spy_batch;
static const mr_batch *spy_given;

static inline bool spy_is_poisoned(uint32_t row) {
    const mr_segment *segment = spy_batch.segments;
    while (row >= segment->first_row + segment->rows)
        segment++;
    return segment->state == spy.poison;
}

static inline bool spy_top_logits(void *user, uint32_t row, const mr_top_logits *top) {
    (void)user;
    return !spy_is_poisoned(row) && (spy_batch.draft || !spy.failures) &&
           spy_given->on_top_logits(spy_given->user, row, top);
}

static inline void spy_logits(void *user, uint32_t row, const float *logits) {
    const mr_backend *backend = user;
    float *poisoned = NULL;
    spy.whole_rows++;
    if (spy_is_poisoned(row)) {
        const size_t size = backend->weights->dims.vocabulary * sizeof *logits;
        logits = poisoned = memcpy(malloc(size), logits, size);
        poisoned[7] = NAN;
    }
    if (spy_batch.draft || !spy.failures)
        spy_given->on_logits(spy_given->user, row, logits);
    free(poisoned);
}

static inline moraine_status spy_begin(mr_backend *backend, const mr_batch *batch, bool *recorded,
                                       moraine_error *error) {
    spy_given = batch;
    spy_batch = *batch;
    spy_batch.user = backend;
    spy_batch.on_logits = spy_logits;
    spy_batch.on_top_logits = batch->on_top_logits ? spy_top_logits : NULL;
    spy.draft_passes += batch->draft;
    if (!batch->draft) {
        spy.passes++;
        spy.rows += batch->rows;
        spy.most_rows = MR_MAX(spy.most_rows, batch->rows);
        spy.most_segments = MR_MAX(spy.most_segments, batch->segment_count);
    }
    return spy_real->begin(backend, &spy_batch, recorded, error);
}

static inline moraine_status spy_end(mr_backend *backend, moraine_error *error) {
    MR_TRY(spy_real->end(backend, error));
    if (spy_batch.draft || !spy.failures)
        return MORAINE_OK;
    spy.failures--;
    return mr_fail(error, MORAINE_ERROR_DEVICE, "the spy failed the pass");
}

static inline moraine_status spy_checkpoint_save(mr_backend *backend, mr_state *state, void *to,
                                                 moraine_error *error) {
    spy.checkpoints_saved++;
    return spy_real->checkpoint_save(backend, state, to, error);
}

static inline moraine_status spy_checkpoint_load(mr_backend *backend, mr_state *state, const void *from,
                                                 moraine_error *error) {
    spy.checkpoints_loaded++;
    return spy_real->checkpoint_load(backend, state, from, error);
}

static inline moraine_status spy_page_save(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                           moraine_error *error) {
    spy.pages_saved++;
    return spy_real->page_save(backend, state, page, to, error);
}

static inline moraine_status spy_page_load(mr_backend *backend, mr_state *state, uint32_t page,
                                           const void *from, moraine_error *error) {
    spy.pages_loaded++;
    return spy_real->page_load(backend, state, page, from, error);
}

/* One engine at a time. */
static inline void spy_on(moraine_engine *engine) {
    spy = (spy_counts){0};
    spy_real = engine->backend->ops;
    spy_ops = *spy_real;
    spy_ops.begin = spy_begin;
    spy_ops.end = spy_end;
    spy_ops.checkpoint_save = spy_checkpoint_save;
    spy_ops.checkpoint_load = spy_checkpoint_load;
    spy_ops.page_save = spy_page_save;
    spy_ops.page_load = spy_page_load;
    engine->backend->ops = &spy_ops;
}

/* Makes the next pass's drafts seem all but free and sure, so that what is drafted does not depend on how
 * fast this machine is. */
static inline void favour_drafts(moraine_engine *engine, bool from_lookup) {
    mr_spec_stats *stats = &engine->tuner.stats;
    engine->tuner.passes = 2; /* not the turn of a pass without drafts */
    stats->mtp_cost = 0.01F;
    for (size_t i = 0; i < MR_MAX_DRAFTS; i++) {
        stats->row_cost[i] = 0.01F;
        stats->by_depth[i].value = 0.9F;
    }
    for (size_t i = 0; i < MR_SPEC_BUCKETS; i++) {
        stats->by_probability[i].value = 0.9F;
        stats->by_match[i].value = from_lookup ? 0.95F : 0;
    }
}

#endif
