/* Building a batch from jobs, sampling from its logits, verifying its drafts, and advancing the jobs'
 * slots. */
#include "engine/batch.h"

#include "model/forward.h"

#include <assert.h>
#include <string.h>

enum { MAX_RETRIES = 2 };

typedef struct pass {
    moraine_engine *engine;
    mr_span spans[MR_DECODE_ROWS];
    mr_batch batch;
    moraine_error unread; /* why the n-gram rows are missing, if they are */
    bool stale;           /* they are, or a file has changed, so the logits are worthless */
    mr_batch_item *items;
    uint32_t logit_items[MR_DECODE_ROWS]; /* the item of each row that wants logits, */
    uint32_t delivered;                   /* and how many of those have come */
    bool rejected[MR_DECODE_ROWS];        /* an item's further rows follow a draft that was not accepted */
    bool begun;                           /* the next row has come as top logits, which did not suffice */
    mr_sampler_context context;           /* of the next row, once it has begun */
} pass;

/* The job that samples from the next row, or NULL if that row is of no use. */
static moraine_job *begin_row(pass *p) {
    const uint32_t index = p->logit_items[p->delivered];
    moraine_job *job = p->items[index].job;
    if (p->begun)
        return job;
    if (p->delivered == 0) /* the rows of a pass go through the output matrix together */
        p->stale |= moraine_engine_check(p->engine, NULL) != MORAINE_OK;
    if (p->stale || p->rejected[index] || job->suspended) { /* its last token may have suspended it */
        p->rejected[index] = true;
        p->delivered++;
        return NULL;
    }
    p->context = mr_job_sampler_context(job);
    p->begun = true;
    return job;
}

/* A draft is accepted if it equals the token sampled from the row before it. `token` is -1 if the job has
 * failed. */
static void end_row(pass *p, moraine_token token, const float *logits) {
    const uint32_t index = p->logit_items[p->delivered++];
    mr_batch_item *item = &p->items[index];
    moraine_job *job = item->job;
    const moraine_token draft = item->sampled < item->drafts ? job->tokens[job->count] : -1;
    if (token >= 0) {
        mr_job_append(job, token, p->context.allowed != NULL, logits);
        item->sampled++;
    }
    p->rejected[index] = job->ending || job->tokens[job->count - 1] != draft;
    p->begun = false;
}

static bool take_top_logits(void *user, uint32_t row, const mr_top_logits *top) {
    (void)row;
    pass *p = user;
    const moraine_job *job = begin_row(p);
    if (!job)
        return true;
    moraine_token token;
    if (job->request.on_logits ||
        !mr_sampler_choose_from_top(p->engine->sampler, &job->sampling, top, &p->context, &token))
        return false;
    end_row(p, token, NULL);
    return true;
}

/* Sampling inside the callback saves a copy of the logits. */
static void take_logits(void *user, uint32_t row, const float *logits) {
    (void)row;
    pass *p = user;
    moraine_job *job = begin_row(p);
    if (!job)
        return;
    moraine_token token = -1;
    moraine_error error;
    if (mr_sampler_choose(p->engine->sampler, &job->sampling, logits, &p->context, &token, &error) !=
        MORAINE_OK)
        mr_job_fail(job, &error);
    end_row(p, token, logits);
}

static void read_ngram_rows(void *user) {
    pass *p = user;
    p->stale = mr_inputs_finish(p->engine->inputs, p->spans, &p->batch, &p->unread) != MORAINE_OK;
}

static moraine_status forward(moraine_engine *engine, mr_batch_item *items, uint32_t count,
                              moraine_error *error) {
    pass p = {.engine = engine, .items = items};
    mr_span *spans = p.spans;
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        const moraine_job *job = items[i].job;
        const uint32_t known = items[i].committed + items[i].held, rows = known + items[i].drafts;
        assert(job->slot->busy && !job->slot->invalid);
        assert(job->slot->seq.count + rows <= job->slot->seq.state->capacity);
        spans[i] = (mr_span){.state = job->slot->seq.state,
                             .tokens = job->tokens,
                             .position = job->slot->seq.count,
                             .rows = rows,
                             .logits = known == mr_job_left(job) ? 1 + items[i].drafts : 0,
                             .upcoming = items[i].upcoming,
                             .speculative = items[i].held + items[i].drafts,
                             .joint_rms = mr_spec_joint_rms(&engine->tuner.stats),
                             .pictures = job->pictures.spans,
                             .picture_count = job->pictures.count};
        for (uint32_t row = 0; row < spans[i].logits; row++)
            p.logit_items[logit_rows++] = i;
    }
    p.batch = (mr_batch){.user = &p, .on_logits = take_logits, .on_top_logits = take_top_logits};
    MR_TRY(mr_inputs_begin(engine->inputs, spans, count, &p.batch, error));
    p.batch.read_ngram_rows = read_ngram_rows;
    MR_TRY(mr_forward(engine->backend, &p.batch, error));
    return p.unread.status == MORAINE_OK ? MORAINE_OK
                                         : mr_fail(error, p.unread.status, "%s", p.unread.message);
}

static void advance(moraine_engine *engine, const mr_batch_item *item) {
    moraine_job *job = item->job;
    mr_seq_state *seq = &job->slot->seq;
    const uint32_t accepted = item->sampled ? item->sampled - 1 : 0, rows = item->committed + accepted;
    if (item->drafts)
        engine->backend->ops->state_accept(engine->backend, seq->state, accepted);
    memcpy(seq->tokens + seq->count, job->tokens + seq->count, rows * sizeof *job->tokens);
    seq->count += rows;
    seq->lookahead = job->request.untrusted && seq->count < job->checkpoints.tail
                         ? mr_lookahead_hash(engine->boundaries, job->tokens, job->count, seq->count)
                         : 0;
    job->held = item->held;
    job->slot->finite_logits = item->sampled > 0;
    job->result.drafts += item->drafts;
    job->result.drafts_accepted += accepted;
    engine->drafts += item->drafts;
    engine->drafts_accepted += accepted;
    if (item->sampled)
        job->retries = 0;
}

static void take_checkpoint(moraine_engine *engine, const mr_batch_item *item) {
    const moraine_job *job = item->job;
    mr_seq_slot *slot = job->slot;
    const uint32_t at = slot->seq.count, next = MR_MIN(at + MR_MAX(item->upcoming, 1), job->count);
    if (item->held) /* mr_job_commit_held takes it */
        return;
    if (at == job->checkpoints.system || at == job->checkpoints.fork)
        mr_slots_checkpoint(&engine->slots, slot, MR_FOR_SHARING);
    else if (at == job->checkpoints.tail)
        mr_slots_checkpoint(&engine->slots, slot, MR_FOR_NEXT_TURN);
    else if (!job->ending && at + 1 != job->checkpoints.tail &&
             mr_checkpoints_due(slot->checkpointed, at, next, job->count))
        mr_slots_checkpoint(&engine->slots, slot, MR_FOR_EDITS);
}

/* A failure may be transient, as when the process was suspended or the prefill workspace did not fit. The job
 * then resumes from its last checkpoint. */
static void retry_or_fail(moraine_engine *engine, moraine_job *job, const moraine_error *error) {
    job->slot->invalid = true;
    if (++job->retries > MAX_RETRIES)
        mr_job_fail(job, error);
    while (error->status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(&engine->slots))
        continue;
}

/* Fails the jobs if a file has changed. Their slots become invalid, so no checkpoint is taken of them. */
static bool are_files_unchanged(moraine_engine *engine, const mr_batch_item *items, uint32_t count) {
    moraine_error error;
    if (moraine_engine_check(engine, &error) == MORAINE_OK)
        return true;
    for (const mr_batch_item *item = items; item < items + count; item++) {
        item->job->slot->invalid = true;
        item->job->slot->finite_logits = false;
        mr_job_fail(item->job, &error);
    }
    return false;
}

bool mr_batch_run(moraine_engine *engine, mr_batch_item *items, uint32_t count) {
    moraine_error error;
    if (!are_files_unchanged(engine, items, count))
        return false;
    const bool succeeded = forward(engine, items, count, &error) == MORAINE_OK;
    if (!are_files_unchanged(engine, items, count))
        return false;
    /* Every slot advances first: taking one job's checkpoint may copy the pages of another. */
    for (const mr_batch_item *item = items; item < items + count && succeeded; item++)
        advance(engine, item);
    for (const mr_batch_item *item = items; item < items + count; item++) {
        moraine_job *job = item->job;
        if (job->result.error.status == MORAINE_ERROR_FORMAT) {
            mr_slots_invalidate(&engine->slots, job->slot);
        } else if (!succeeded) {
            retry_or_fail(engine, job, &error);
        } else {
            if (job->result.generated_tokens == item->sampled)
                mr_job_report(job);
            take_checkpoint(engine, item);
        }
    }
    return succeeded;
}
