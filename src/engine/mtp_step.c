/* Runs a draft pass, and samples its rows. */
#include "engine/mtp_step.h"

#include "model/forward.h"

typedef struct step {
    mr_sampler *sampler;
    mr_mtp_draft *drafts;
} step;

static bool take_top_logits(void *user, uint32_t row, const mr_top_logits *top) {
    const step *s = user;
    mr_mtp_draft *d = &s->drafts[row];
    return mr_sampler_draft_from_top(s->sampler, d->sampling, top, &d->context, &d->token, &d->probability);
}

static void take_logits(void *user, uint32_t row, const float *logits) {
    const step *s = user;
    mr_mtp_draft *d = &s->drafts[row];
    mr_sampler_draft(s->sampler, d->sampling, logits, &d->context, &d->token, &d->probability);
}

moraine_status mr_mtp_step(moraine_engine *engine, const mr_span *spans, mr_mtp_draft *drafts, uint32_t count,
                           moraine_error *error) {
    step s = {engine->sampler, drafts};
    mr_batch batch = {
        .skipped = UINT64_MAX, .user = &s, .on_logits = take_logits, .on_top_logits = take_top_logits};
    for (mr_mtp_draft *d = drafts; d < drafts + count; d++) {
        d->token = -1;
        d->probability = 0;
        batch.skipped &= d->context.skipped;
    }
    MR_TRY(mr_inputs_build_draft(engine->inputs, spans, count, &batch, error));
    return mr_forward(engine->backend, &batch, error);
}
