/* A job: one request, from its prompt to its last token. */
#ifndef MR_ENGINE_JOB_H
#define MR_ENGINE_JOB_H

#include "engine/engine.h"
#include "engine/job_pictures.h"

/* The draft candidates for a job's next tokens, for one pass. */
typedef struct mr_candidates {
    uint32_t mtp_count;                  /* drafts by the MTP layer, */
    moraine_token tokens[MR_MAX_DRAFTS]; /* which are these, or -1 where it failed, */
    float probabilities[MR_MAX_DRAFTS];  /* and the probabilities that it gives them */
    moraine_token alt_rms_token;         /* its first draft with the other form of the RMS, or -1 */
    mr_lookup_match match;               /* of prompt lookup */
} mr_candidates;

struct moraine_job {
    moraine_engine *engine;
    moraine_job *next; /* the next younger that is unfinished */
    moraine_request request;
    moraine_sampling sampling;
    mr_seq_slot *slot; /* NULL while the job waits */
    mr_salt salt;
    mr_checkpoint_positions checkpoints;
    bool has_generation_prompt; /* the prompt ends with the template's assistant header */
    uint32_t unmasked_run;      /* the latest tokens that were sampled without a mask */
    uint64_t snapshots_seen;    /* 1 + the snapshots ever taken, at its last lookup; 0 before that */
    uint32_t held;              /* the prompt's last rows, if they have run but are not yet committed */
    uint32_t retries;           /* failed passes since its last progress */
    bool begun, reported, ending, finished;
    bool suspended; /* by moraine_job_suspend */
    double queued_at, begun_at, first_token_at;
    moraine_stats before; /* the engine's, when it began */
    moraine_result result;
    mr_candidates candidates;
    mr_job_pictures pictures;
    uint32_t count;         /* the prompt and the reply so far; the slot has processed fewer */
    moraine_token tokens[]; /* negative in a picture; drafts are put behind them */
};

/* Tokens that the job's slot has yet to process. */
static inline uint32_t mr_job_left(const moraine_job *job) {
    return job->count - job->slot->seq.count;
}

static inline mr_prefix_query mr_job_query(const moraine_job *job) {
    return (mr_prefix_query){job->tokens, job->count, job->salt, .boundaries = job->engine->boundaries};
}

/* Records how much of the prompt the slot has reused, of which `known` tokens were seen before, and plans the
 * checkpoints of the rest. */
void mr_job_plan_checkpoints(moraine_job *job, uint32_t known);
/* If the job has held rows, takes the checkpoint before them and commits them. Comes before the next use of
 * its slot. */
void mr_job_commit_held(moraine_job *job);
/* Marks the moment at which the job's waiting ends. */
void mr_job_begin(moraine_job *job);
/* Tells the request how much of its prompt the slot holds. */
void mr_job_report(moraine_job *job);
/* For the choice of the next token. It asks the request for its mask, so it is called once for a token. */
mr_sampler_context mr_job_sampler_context(const moraine_job *job);
/* Hands a sampled token to the request, and sets `ending` if it is the last. `logits` may be NULL unless the
 * request takes them. */
void mr_job_append(moraine_job *job, moraine_token token, bool masked, const float *logits);
/* Both only set `ending`, so they are safe during a pass. */
void mr_job_end(moraine_job *job, moraine_finish finish);
void mr_job_fail(moraine_job *job, const moraine_error *error);
/* Takes a job that is `ending` off the engine's list, and releases its slot. */
void mr_job_finish(moraine_job *job);

#endif
