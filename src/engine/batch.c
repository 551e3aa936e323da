/* One pass for some jobs: its rows, the tokens that come of it, and what follows for their lanes. */
#include "engine/batch.h"

#include "model/forward.h"

#include <string.h>

enum { MOST_SETBACKS = 2 };

typedef struct pass {
    moraine_engine *engine;
    bool stale; /* a file has changed, so the logits are worthless */
    mr_batch_item *parts;
    uint32_t asking[MR_DECODE_ROWS]; /* the part of each row that wants logits, */
    uint32_t delivered;              /* and how many of those have come */
    bool closed[MR_DECODE_ROWS];     /* a part's further rows follow a token that was not chosen */
} pass;

/* Choosing inside the callback saves a copy of the logits. */
static void take_logits(void *user, uint32_t row, const float *logits) {
    (void)row;
    pass *p = user;
    uint32_t index = p->asking[p->delivered++];
    mr_batch_item *part = &p->parts[index];
    moraine_job *job = part->job;
    if (p->delivered == 1) /* the rows of a pass go through the output matrix together */
        p->stale = moraine_engine_check(p->engine, NULL) != MORAINE_OK;
    if (p->stale || p->closed[index])
        return;
    moraine_token draft = part->sampled < part->drafts ? job->tokens[job->count] : -1;
    part->sampled += mr_job_sample(job, logits);
    p->closed[index] = job->ending || job->tokens[job->count - 1] != draft;
}

static moraine_status forward(moraine_engine *engine, mr_batch_item *parts, uint32_t count,
                              moraine_error *error) {
    pass p = {.engine = engine, .parts = parts};
    mr_span spans[MR_DECODE_ROWS];
    uint32_t asking = 0;
    for (uint32_t i = 0; i < count; i++) {
        const moraine_job *job = parts[i].job;
        spans[i] = (mr_span){.state = job->slot->seq.state,
                             .tokens = job->tokens,
                             .position = job->slot->seq.count,
                             .rows = parts[i].committed + parts[i].drafts,
                             .logits = parts[i].committed == mr_job_left(job) ? 1 + parts[i].drafts : 0,
                             .upcoming = parts[i].upcoming,
                             .speculative = parts[i].drafts,
                             .joint_rms = mr_spec_joint_rms(&engine->tuner.stats),
                             .pictures = job->pictures.spans,
                             .picture_count = job->pictures.count};
        for (uint32_t row = 0; row < spans[i].logits; row++)
            p.asking[asking++] = i;
    }
    mr_batch batch = {.user = &p, .on_logits = take_logits};
    MR_TRY(mr_inputs_build(engine->inputs, spans, count, &batch, error));
    return mr_forward(engine->backend, &batch, error);
}

static void advance(moraine_engine *engine, const mr_batch_item *part) {
    moraine_job *job = part->job;
    mr_seq_state *track = &job->slot->seq;
    const uint32_t accepted = part->sampled ? part->sampled - 1 : 0, rows = part->committed + accepted;
    if (part->drafts)
        engine->backend->ops->state_accept(engine->backend, track->state, accepted);
    memcpy(track->tokens + track->count, job->tokens + track->count, rows * sizeof *job->tokens);
    track->count += rows;
    track->lookahead = job->request.untrusted && track->count < job->checkpoints.tail
                           ? mr_lookahead_hash(engine->boundaries, job->tokens, job->count, track->count)
                           : 0;
    job->slot->finite_logits = part->sampled > 0;
    job->result.drafts += part->drafts;
    job->result.drafts_accepted += accepted;
    engine->drafts += part->drafts;
    engine->drafts_accepted += accepted;
    if (part->sampled)
        job->retries = 0;
}

static void take_checkpoint(moraine_engine *engine, const mr_batch_item *part) {
    const moraine_job *job = part->job;
    mr_seq_slot *lane = job->slot;
    const uint32_t at = lane->seq.count, next = MR_MIN(at + MR_MAX(part->upcoming, 1), job->count);
    if (at == job->checkpoints.system || at == job->checkpoints.fork)
        mr_slots_checkpoint(&engine->slots, lane, MR_FOR_SHARING);
    else if (at == job->checkpoints.tail)
        mr_slots_checkpoint(&engine->slots, lane, MR_FOR_NEXT_TURN);
    else if (!job->ending && mr_checkpoints_due(lane->checkpointed, at, next, job->count))
        mr_slots_checkpoint(&engine->slots, lane, MR_FOR_EDITS);
}

/* A pass can fail for a passing reason, as when the process is suspended or a prompt's loan does not fit. */
static void set_back(moraine_engine *engine, moraine_job *job, const moraine_error *error) {
    job->slot->invalid = true;
    if (++job->retries > MOST_SETBACKS)
        mr_job_fail(job, error);
    while (error->status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(&engine->slots))
        continue;
}

/* Fails the jobs if a file has changed. Their lanes are spoilt, so no checkpoint is taken of them. */
static bool are_files_unchanged(moraine_engine *engine, const mr_batch_item *parts, uint32_t count) {
    moraine_error error;
    if (moraine_engine_check(engine, &error) == MORAINE_OK)
        return true;
    for (const mr_batch_item *part = parts; part < parts + count; part++) {
        part->job->slot->invalid = true;
        part->job->slot->finite_logits = false;
        mr_job_fail(part->job, &error);
    }
    return false;
}

bool mr_batch_run(moraine_engine *engine, mr_batch_item *parts, uint32_t count) {
    moraine_error error;
    if (!are_files_unchanged(engine, parts, count))
        return false;
    const bool succeeded = forward(engine, parts, count, &error) == MORAINE_OK;
    if (!are_files_unchanged(engine, parts, count))
        return false;
    /* Every state is settled first: taking one job's checkpoint may copy the pages of another. */
    for (const mr_batch_item *part = parts; part < parts + count && succeeded; part++)
        advance(engine, part);
    for (const mr_batch_item *part = parts; part < parts + count; part++) {
        moraine_job *job = part->job;
        if (job->result.error.status == MORAINE_ERROR_FORMAT) {
            mr_slots_invalidate(&engine->slots, job->slot);
        } else if (!succeeded) {
            set_back(engine, job, &error);
        } else {
            if (job->result.generated_tokens == part->sampled)
                mr_job_report(job);
            take_checkpoint(engine, part);
        }
    }
    return succeeded;
}
