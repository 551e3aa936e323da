/* Drafting for speculative decoding, with the MTP layer and by prompt lookup. speculate.h explains it. */
#include "engine/speculate.h"

#include "engine/mtp_step.h"
#include "speculative/draft_slices.h"

typedef struct drafter {
    moraine_job *job;
    uint32_t max_drafts;  /* drafts that it can use */
    bool uses_mtp;        /* it takes part in the next MTP step */
    mr_slice_set skipped; /* of the vocabulary, going by this job's text alone */
} drafter;

typedef struct drafting {
    moraine_engine *engine;
    mr_spec_stats *stats;
    drafter drafters[MR_DECODE_ROWS];
    mr_proposal proposals[MR_DECODE_ROWS];
    uint32_t count, committed_rows, free_rows;
    uint32_t depth; /* MTP steps so far */
} drafting;

/* A row for a stop token would be wasted, since nothing follows it. */
static void propose(drafter *d, mr_proposal *proposal, moraine_token token, float rate) {
    moraine_job *job = d->job;
    if (token < 0 ||
        (!job->request.ignore_stop && mr_tokenizer_is_stop(job->engine->model->tokenizer, token))) {
        d->max_drafts = proposal->count;
        return;
    }
    job->tokens[job->count + proposal->count] = token;
    mr_proposal_add(proposal, rate);
}

/* Adds what follows the lookup's match, if the drafts so far agree with it. A match may run into the
 * drafts. */
static void propose_from_lookup(drafting *s, drafter *d, mr_proposal *proposal) {
    const mr_lookup_match match = d->job->candidates.match;
    const moraine_token *source = d->job->tokens + match.next, *drafts = d->job->tokens + d->job->count;
    if (!match.length || mr_common_prefix(source, proposal->count, drafts, proposal->count) < proposal->count)
        return;
    while (proposal->count < d->max_drafts)
        propose(d, proposal, source[proposal->count],
                mr_spec_rate_by_match(s->stats, match.length + proposal->count)->value);
}

/* ---- The MTP layer ---- */

mr_slice_set mr_speculate_skipped(const moraine_engine *engine, const moraine_token *tokens, uint32_t count) {
    const mr_weights *weights = &engine->model->files->weights;
    return weights->draft_vocab_size ? 0 : mr_draft_skipped_slices(weights->dims.vocabulary, tokens, count);
}

/* Runs one MTP step, which gives each job that is still drafting its candidate at `depth`. A failure costs
 * only those: if it is more than that, the main pass will report it. */
static void run_mtp_step(drafting *s, bool joint_rms) {
    mr_span spans[MR_DECODE_ROWS];
    mr_mtp_draft drafts[MR_DECODE_ROWS];
    mr_candidates *results[MR_DECODE_ROWS];
    uint32_t rows = 0;
    for (const drafter *d = s->drafters; d < s->drafters + s->count; d++) {
        if (!d->uses_mtp)
            continue;
        moraine_job *job = d->job;
        results[rows] = &job->candidates;
        drafts[rows] = (mr_mtp_draft){.sampling = &job->sampling,
                                      .context = {.tokens = job->tokens,
                                                  .count = job->count + s->depth,
                                                  .prompt_count = job->request.prompt_count,
                                                  .skipped = d->skipped}};
        spans[rows++] = (mr_span){.state = job->slot->seq.state,
                                  .tokens = job->tokens,
                                  .position = job->count - 1 + s->depth,
                                  .rows = 1,
                                  .logits = 1,
                                  .joint_rms = joint_rms,
                                  .chained = s->depth > 0,
                                  .pictures = job->pictures.spans,
                                  .picture_count = job->pictures.count};
    }
    const double start = mr_seconds();
    if (mr_mtp_step(s->engine, spans, drafts, rows, NULL) == MORAINE_OK)
        mr_tuner_mtp_ran(&s->engine->tuner, rows, mr_seconds() - start);
    for (uint32_t row = 0; row < rows; row++) {
        results[row]->tokens[s->depth] = drafts[row].token;
        results[row]->probabilities[s->depth] = drafts[row].probability;
    }
}

static bool any_uses_mtp(const drafting *s) {
    bool any = false;
    for (uint32_t i = 0; i < s->count; i++)
        any |= s->drafters[i].uses_mtp;
    return any;
}

static bool another_step_pays(const drafting *s) {
    bool uses_mtp[MR_DECODE_ROWS];
    for (uint32_t i = 0; i < s->count; i++)
        uses_mtp[i] = s->drafters[i].uses_mtp;
    return mr_spec_mtp_step_pays(&s->engine->tuner, s->proposals, uses_mtp, s->count, s->committed_rows,
                                 s->free_rows, s->depth);
}

static void propose_from_mtp(drafting *s, mr_spec_probe probe) {
    const bool joint_rms = mr_spec_joint_rms(s->stats);
    if (probe == MR_PROBE_RMS && any_uses_mtp(s)) {
        run_mtp_step(s, !joint_rms);
        for (const drafter *d = s->drafters; d < s->drafters + s->count; d++)
            d->job->candidates.alt_rms_token = d->uses_mtp ? d->job->candidates.tokens[0] : -1;
    }
    for (; any_uses_mtp(s); s->depth++) {
        if (!another_step_pays(s)) {
            if (probe == MR_PROBE_NONE || (probe == MR_PROBE_RMS && s->depth > 0))
                return;
            probe = MR_PROBE_NONE;
        }
        run_mtp_step(s, joint_rms);
        for (uint32_t i = 0; i < s->count; i++) {
            drafter *d = &s->drafters[i];
            if (!d->uses_mtp)
                continue;
            mr_candidates *candidates = &d->job->candidates;
            const float probability = candidates->probabilities[candidates->mtp_count++];
            propose(d, &s->proposals[i], candidates->tokens[s->depth],
                    mr_spec_rate_by_probability(s->stats, probability)->value);
            d->uses_mtp = s->proposals[i].count < d->max_drafts && probability >= s->engine->spec_min_p;
        }
    }
}

/* ---- A pass's drafts ---- */

static uint32_t draft_limit(const drafting *s, const moraine_job *job) {
    const moraine_plan *plan = &s->engine->plan;
    if (job->request.no_drafts || job->result.generated_tokens == 0 || mr_job_left(job) > 1)
        return 0;
    uint32_t max_drafts = MR_MIN(MR_MIN(plan->spec - 1, s->free_rows), plan->max_context - job->count);
    if (job->request.max_new)
        max_drafts = (uint32_t)MR_MIN(max_drafts, job->request.max_new - job->result.generated_tokens - 1);
    return max_drafts;
}

void mr_speculate_propose(moraine_engine *engine, mr_batch_item *items, uint32_t count) {
    drafting s = {.engine = engine, .stats = &engine->tuner.stats, .count = count};
    for (uint32_t i = 0; i < count; i++)
        s.committed_rows += items[i].committed + items[i].held;
    s.free_rows = mr_decode_rows(&engine->plan) - s.committed_rows;
    const mr_spec_probe probe = mr_tuner_probe(&engine->tuner);
    const bool has_mtp = engine->model->files->weights.dims.mtp_layers > 0;

    for (uint32_t i = 0; i < count; i++) {
        moraine_job *job = items[i].job;
        drafter *d = &s.drafters[i];
        *d = (drafter){.job = job, .max_drafts = probe == MR_PROBE_PLAIN ? 0 : draft_limit(&s, job)};
        job->candidates = (mr_candidates){.alt_rms_token = -1};
        if (d->max_drafts == 0)
            continue;
        const mr_lookup_match match = job->candidates.match =
            mr_lookup_find(&job->slot->lookup, job->tokens, job->count);
        d->uses_mtp = has_mtp && (!match.length || mr_spec_rate_by_match(s.stats, match.length)->value <
                                                       s.stats->by_depth[0].value);
        if (d->uses_mtp)
            d->skipped = mr_speculate_skipped(engine, job->tokens, job->count);
        else
            propose_from_lookup(&s, d, &s.proposals[i]);
    }
    propose_from_mtp(&s, probe);
    for (uint32_t i = 0; i < count; i++)
        propose_from_lookup(&s, &s.drafters[i], &s.proposals[i]);
    mr_spec_allocate(&engine->tuner, s.proposals, count, s.committed_rows, s.free_rows);
    for (uint32_t i = 0; i < count; i++)
        items[i].drafts = s.proposals[i].granted;
}

/* A candidate can be scored without having been verified: the last token of a pass shows whether the next
 * candidate was right. */
void mr_speculate_learn(moraine_engine *engine, const mr_batch_item *item) {
    mr_spec_stats *stats = &engine->tuner.stats;
    const moraine_job *job = item->job;
    const mr_candidates *candidates = &job->candidates;
    const moraine_token *sampled = job->tokens + job->count - item->sampled;
    bool right = true;
    for (uint32_t i = 0; i < MR_MIN(candidates->mtp_count, item->sampled) && right; i++) {
        right = candidates->tokens[i] == sampled[i];
        mr_spec_learn_mtp(stats, i, candidates->probabilities[i], right);
    }
    right = candidates->match.length > 0;
    for (uint32_t i = 0; i < item->sampled && right; i++) {
        right = job->tokens[candidates->match.next + i] == sampled[i];
        mr_accept_rate_update(mr_spec_rate_by_match(stats, candidates->match.length + i), right);
    }
    if (candidates->alt_rms_token >= 0 && item->sampled) {
        const bool own = candidates->tokens[0] == sampled[0], other = candidates->alt_rms_token == sampled[0];
        const bool joint = mr_spec_joint_rms(stats);
        mr_spec_learn_rms(stats, joint ? own : other, joint ? other : own);
    }
}
