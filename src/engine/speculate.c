/* Making drafts, with the draft layer and from the context, and learning how they fare. Nothing here can
 * change an answer: the pass checks every draft. */
#include "engine/speculate.h"

#include "model/forward.h"

typedef struct drafter {
    moraine_job *job;
    uint32_t most; /* drafts that it can use */
    bool layering; /* it takes part in the next draft pass */
} drafter;

typedef struct drafting {
    moraine_engine *engine;
    mr_spec_stats *odds;
    drafter drafters[MR_DECODE_ROWS];
    mr_proposal bids[MR_DECODE_ROWS];
    uint32_t count, firm_rows, free_rows;
    uint32_t depth;                      /* draft passes so far */
    moraine_job *asking[MR_DECODE_ROWS]; /* by row of the draft pass */
} drafting;

/* A row for a stop token would be wasted, since nothing follows it. */
static void offer(drafter *d, mr_proposal *bid, moraine_token token, float rate) {
    moraine_job *job = d->job;
    if (token < 0 ||
        (!job->request.ignore_stop && mr_tokenizer_is_stop(job->engine->model->tokenizer, token))) {
        d->most = bid->count;
        return;
    }
    job->tokens[job->count + bid->count] = token;
    mr_proposal_add(bid, rate);
}

/* Adds what follows the match, if the drafts so far agree with it. A match may run into the drafts. */
static void offer_from_context(drafting *s, drafter *d, mr_proposal *bid) {
    const mr_lookup_match match = d->job->candidates.match;
    const moraine_token *source = d->job->tokens + match.next, *drafts = d->job->tokens + d->job->count;
    if (!match.length || mr_common_prefix(source, bid->count, drafts, bid->count) < bid->count)
        return;
    while (bid->count < d->most)
        offer(d, bid, source[bid->count], mr_spec_rate_by_match(s->odds, match.length + bid->count)->value);
}

/* ---- The draft layer ---- */

static void take_guess(void *user, uint32_t row, const float *logits) {
    const drafting *s = user;
    moraine_job *job = s->asking[row];
    mr_sampler_context history = {
        .tokens = job->tokens, .count = job->count + s->depth, .prompt_count = job->request.prompt_count};
    mr_sampler_draft(s->engine->sampler, &job->sampling, logits, &history, &job->candidates.tokens[s->depth],
                     &job->candidates.probabilities[s->depth]);
}

/* Leaves a guess at `depth` with each job that is layering. A failure costs only the guesses: if it is more
 * than that, the main pass will report it. */
static void run_layer(drafting *s, bool joint_rms) {
    moraine_engine *engine = s->engine;
    mr_span spans[MR_DECODE_ROWS];
    uint32_t rows = 0;
    for (const drafter *d = s->drafters; d < s->drafters + s->count; d++) {
        if (!d->layering)
            continue;
        d->job->candidates.tokens[s->depth] = -1;
        d->job->candidates.probabilities[s->depth] = 0;
        s->asking[rows] = d->job;
        spans[rows++] = (mr_span){.state = d->job->slot->seq.state,
                                  .tokens = d->job->tokens,
                                  .position = d->job->count - 1 + s->depth,
                                  .rows = 1,
                                  .logits = 1,
                                  .joint_rms = joint_rms,
                                  .chained = s->depth > 0,
                                  .pictures = d->job->pictures.spans,
                                  .picture_count = d->job->pictures.count};
    }
    const double start = mr_seconds();
    mr_batch batch = {.user = s, .on_logits = take_guess};
    if (mr_inputs_build_draft(engine->inputs, spans, rows, &batch, NULL) == MORAINE_OK &&
        mr_forward(engine->backend, &batch, NULL) == MORAINE_OK)
        mr_tuner_mtp_ran(&engine->tuner, rows, mr_seconds() - start);
}

static bool anyone_layering(const drafting *s) {
    bool any = false;
    for (uint32_t i = 0; i < s->count; i++)
        any |= s->drafters[i].layering;
    return any;
}

static bool another_pass_pays(const drafting *s) {
    bool layering[MR_DECODE_ROWS];
    for (uint32_t i = 0; i < s->count; i++)
        layering[i] = s->drafters[i].layering;
    return mr_spec_mtp_step_pays(s->odds, s->bids, layering, s->count, s->firm_rows, s->free_rows, s->depth);
}

static void offer_from_layer(drafting *s, mr_spec_probe probe) {
    const bool joint_rms = mr_spec_joint_rms(s->odds);
    if (probe == MR_PROBE_RMS && anyone_layering(s)) {
        run_layer(s, !joint_rms);
        for (const drafter *d = s->drafters; d < s->drafters + s->count; d++)
            d->job->candidates.alt_rms_token = d->layering ? d->job->candidates.tokens[0] : -1;
    }
    for (; anyone_layering(s); s->depth++) {
        if (!another_pass_pays(s)) {
            if (probe == MR_PROBE_NONE || (probe == MR_PROBE_RMS && s->depth > 0))
                return;
            probe = MR_PROBE_NONE;
        }
        run_layer(s, joint_rms);
        for (uint32_t i = 0; i < s->count; i++) {
            drafter *d = &s->drafters[i];
            if (!d->layering)
                continue;
            mr_candidates *guesses = &d->job->candidates;
            const float chance = guesses->probabilities[guesses->mtp_count++];
            offer(d, &s->bids[i], guesses->tokens[s->depth],
                  mr_spec_rate_by_probability(s->odds, chance)->value);
            d->layering = s->bids[i].count < d->most && chance >= s->engine->spec_min_p;
        }
    }
}

/* ---- A pass's drafts ---- */

static uint32_t most_drafts(const drafting *s, const moraine_job *job) {
    const moraine_plan *plan = &s->engine->plan;
    if (job->request.no_drafts || job->result.generated_tokens == 0 || mr_job_left(job) > 1)
        return 0;
    uint32_t most = MR_MIN(MR_MIN(plan->spec - 1, s->free_rows), plan->max_context - job->count);
    if (job->request.max_new)
        most = (uint32_t)MR_MIN(most, job->request.max_new - job->result.generated_tokens - 1);
    return most;
}

void mr_speculate_propose(moraine_engine *engine, mr_batch_item *parts, uint32_t count) {
    drafting s = {.engine = engine, .odds = &engine->tuner.stats, .count = count};
    for (uint32_t i = 0; i < count; i++)
        s.firm_rows += parts[i].committed;
    s.free_rows = mr_decode_rows(&engine->plan) - s.firm_rows;
    const mr_spec_probe probe = mr_tuner_probe(&engine->tuner);
    const bool has_layer = engine->model->files->weights.dims.mtp_layers > 0;

    for (uint32_t i = 0; i < count; i++) {
        moraine_job *job = parts[i].job;
        drafter *d = &s.drafters[i];
        *d = (drafter){.job = job, .most = probe == MR_PROBE_PLAIN ? 0 : most_drafts(&s, job)};
        job->candidates = (mr_candidates){.alt_rms_token = -1};
        if (d->most == 0)
            continue;
        const mr_lookup_match match = job->candidates.match =
            mr_lookup_find(&job->slot->lookup, job->tokens, job->count);
        d->layering = has_layer && (!match.length || mr_spec_rate_by_match(s.odds, match.length)->value <
                                                         s.odds->by_depth[0].value);
        if (!d->layering)
            offer_from_context(&s, d, &s.bids[i]);
    }
    offer_from_layer(&s, probe);
    for (uint32_t i = 0; i < count; i++)
        offer_from_context(&s, &s.drafters[i], &s.bids[i]);
    mr_spec_allocate(s.odds, s.bids, count, s.firm_rows, s.free_rows, s.depth);
    for (uint32_t i = 0; i < count; i++)
        parts[i].drafts = s.bids[i].granted;
}

/* A guess need not have had a row to be scored: the last token of a pass shows whether the next one was
 * right. */
void mr_speculate_learn(moraine_engine *engine, const mr_batch_item *part) {
    mr_spec_stats *odds = &engine->tuner.stats;
    const moraine_job *job = part->job;
    const mr_candidates *guesses = &job->candidates;
    const moraine_token *chosen = job->tokens + job->count - part->sampled;
    bool right = true;
    for (uint32_t i = 0; i < MR_MIN(guesses->mtp_count, part->sampled) && right; i++) {
        right = guesses->tokens[i] == chosen[i];
        mr_accept_rate_update(&odds->by_depth[i], right);
        mr_accept_rate_update(mr_spec_rate_by_probability(odds, guesses->probabilities[i]), right);
    }
    right = guesses->match.length > 0;
    for (uint32_t i = 0; i < part->sampled && right; i++) {
        right = job->tokens[guesses->match.next + i] == chosen[i];
        mr_accept_rate_update(mr_spec_rate_by_match(odds, guesses->match.length + i), right);
    }
    if (guesses->alt_rms_token >= 0 && part->sampled) {
        const bool own = guesses->tokens[0] == chosen[0], rival = guesses->alt_rms_token == chosen[0];
        const bool joint = mr_spec_joint_rms(odds);
        mr_spec_learn_rms(odds, joint ? own : rival, joint ? rival : own);
    }
}
