/* One pass for some jobs: its rows, the tokens that come of it, and what follows for their lanes. */
#include "engine/job.h"
#include "model/forward.h"

#include <string.h>

enum { MOST_SETBACKS = 2 };

typedef struct pass {
    moraine_engine *engine;
    bool stale; /* a file has changed, so the logits are worthless */
    mr_part *parts;
    uint32_t asking[MR_DECODE_ROWS]; /* the part of each row that wants logits, */
    uint32_t delivered;              /* and how many of those have come */
    bool closed[MR_DECODE_ROWS];     /* a part's further rows follow a token that was not chosen */
} pass;

/* Choosing inside the callback saves a copy of the logits. */
static void take_logits(void *user, uint32_t row, const float *logits) {
    (void)row;
    pass *p = user;
    uint32_t index = p->asking[p->delivered++];
    mr_part *part = &p->parts[index];
    moraine_job *job = part->job;
    if (p->delivered == 1) /* the rows of a pass go through the output matrix together */
        p->stale = moraine_engine_check(p->engine, NULL) != MORAINE_OK;
    if (p->stale || p->closed[index])
        return;
    moraine_token draft = part->chosen < part->drafts ? job->tokens[job->count] : -1;
    part->chosen += mr_job_choose(job, logits);
    p->closed[index] = job->ending || job->tokens[job->count - 1] != draft;
}

static moraine_status forward(moraine_engine *engine, mr_part *parts, uint32_t count, moraine_error *error) {
    pass p = {.engine = engine, .parts = parts};
    mr_span spans[MR_DECODE_ROWS];
    uint32_t asking = 0;
    for (uint32_t i = 0; i < count; i++) {
        const moraine_job *job = parts[i].job;
        spans[i] = (mr_span){.state = job->lane->track.state,
                             .tokens = job->tokens,
                             .position = job->lane->track.count,
                             .rows = parts[i].firm + parts[i].drafts,
                             .logits = parts[i].firm == mr_job_left(job) ? 1 + parts[i].drafts : 0,
                             .upcoming = parts[i].upcoming,
                             .tentative = parts[i].drafts,
                             .joint_rms = mr_odds_joint_rms(&engine->tuner.odds),
                             .insets = job->gallery.insets,
                             .inset_count = job->gallery.count};
        for (uint32_t row = 0; row < spans[i].logits; row++)
            p.asking[asking++] = i;
    }
    mr_batch batch = {.user = &p, .on_logits = take_logits};
    MR_TRY(mr_inputs_build(engine->inputs, spans, count, &batch, error));
    return mr_forward(engine->backend, &batch, error);
}

static void advance(moraine_engine *engine, const mr_part *part) {
    moraine_job *job = part->job;
    mr_track *track = &job->lane->track;
    const uint32_t accepted = part->chosen ? part->chosen - 1 : 0, rows = part->firm + accepted;
    if (part->drafts)
        engine->backend->ops->state_keep(engine->backend, track->state, accepted);
    memcpy(track->tokens + track->count, job->tokens + track->count, rows * sizeof *job->tokens);
    track->count += rows;
    track->lookahead = job->request.untrusted && track->count < job->cuts.tail
                           ? mr_spacing_lookahead(engine->landmarks, job->tokens, job->count, track->count)
                           : 0;
    job->lane->proven = part->chosen > 0;
    job->result.drafts += part->drafts;
    job->result.drafts_accepted += accepted;
    engine->drafts += part->drafts;
    engine->drafts_accepted += accepted;
    if (part->chosen)
        job->setbacks = 0;
}

static void take_checkpoint(moraine_engine *engine, const mr_part *part) {
    const moraine_job *job = part->job;
    mr_lane *lane = job->lane;
    const uint32_t at = lane->track.count, next = MR_MIN(at + MR_MAX(part->upcoming, 1), job->count);
    if (at == job->cuts.system || at == job->cuts.fork)
        mr_lanes_checkpoint(&engine->lanes, lane, MR_FOR_SHARING);
    else if (at == job->cuts.tail)
        mr_lanes_checkpoint(&engine->lanes, lane, MR_FOR_NEXT_TURN);
    else if (!job->ending && mr_spacing_due(lane->checkpointed, at, next, job->count))
        mr_lanes_checkpoint(&engine->lanes, lane, MR_FOR_EDITS);
}

/* A pass can fail for a passing reason, as when the process is suspended or a prompt's loan does not fit. */
static void set_back(moraine_engine *engine, moraine_job *job, const moraine_error *error) {
    job->lane->spoilt = true;
    if (++job->setbacks > MOST_SETBACKS)
        mr_job_fail(job, error);
    while (error->status == MORAINE_ERROR_MEMORY && mr_lanes_park_idle(&engine->lanes))
        continue;
}

/* Fails the jobs if a file has changed. Their lanes are spoilt, so no checkpoint is taken of them. */
static bool are_files_unchanged(moraine_engine *engine, const mr_part *parts, uint32_t count) {
    moraine_error error;
    if (moraine_engine_check(engine, &error) == MORAINE_OK)
        return true;
    for (const mr_part *part = parts; part < parts + count; part++) {
        part->job->lane->spoilt = true;
        part->job->lane->proven = false;
        mr_job_fail(part->job, &error);
    }
    return false;
}

bool mr_pass_run(moraine_engine *engine, mr_part *parts, uint32_t count) {
    moraine_error error;
    if (!are_files_unchanged(engine, parts, count))
        return false;
    const bool succeeded = forward(engine, parts, count, &error) == MORAINE_OK;
    if (!are_files_unchanged(engine, parts, count))
        return false;
    /* Every state is settled first: taking one job's checkpoint may copy the pages of another. */
    for (const mr_part *part = parts; part < parts + count && succeeded; part++)
        advance(engine, part);
    for (const mr_part *part = parts; part < parts + count; part++) {
        moraine_job *job = part->job;
        if (job->result.error.status == MORAINE_ERROR_FORMAT) {
            mr_lanes_condemn(&engine->lanes, job->lane);
        } else if (!succeeded) {
            set_back(engine, job, &error);
        } else {
            if (job->result.generated_tokens == part->chosen)
                mr_job_report(job);
            take_checkpoint(engine, part);
        }
    }
    return succeeded;
}
