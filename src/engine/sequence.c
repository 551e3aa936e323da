/* moraine_sequence: a sequence under the caller's control, outside the scheduler and the prefix cache. */
#include "base/abi.h"
#include "engine/mtp_step.h"
#include "engine/speculate.h"
#include "model/forward.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

moraine_status moraine_sequence_new(moraine_engine *engine, moraine_sequence **sequence,
                                    moraine_error *error) {
    *sequence = NULL;
    MR_TRY(mr_engine_require_loaded(engine, error));
    moraine_sequence *created = malloc(sizeof *created + engine->plan.max_context * sizeof(moraine_token));
    if (!created)
        return mr_fail_memory(error, "a sequence");
    *created = (moraine_sequence){.engine = engine};
    mr_engine_backend(engine);
    moraine_status status = mr_slots_new_state(&engine->slots, &created->state, error);
    engine->sequences += status == MORAINE_OK;
    if (status == MORAINE_OK)
        *sequence = created;
    else
        free(created);
    return status;
}

void moraine_sequence_free(moraine_sequence *sequence) {
    if (!sequence)
        return;
    mr_backend *backend = mr_engine_backend(sequence->engine);
    backend->ops->state_free(backend, sequence->state);
    sequence->engine->sequences--;
    free(sequence);
}

void moraine_sequence_clear(moraine_sequence *sequence) {
    mr_backend *backend = mr_engine_backend(sequence->engine);
    backend->ops->state_clear(backend, sequence->state);
    sequence->count = 0;
}

const moraine_token *moraine_sequence_tokens(const moraine_sequence *sequence, size_t *count) {
    *count = sequence->count;
    return sequence->tokens;
}

moraine_status mr_tokens_check(const moraine_engine *engine, uint32_t position, const moraine_token *tokens,
                               size_t count, moraine_error *error) {
    const moraine_model_info *model = &engine->model->info;
    uint32_t context = engine->plan.max_context;
    if (count > context - position)
        return mr_fail(error, MORAINE_ERROR_CONTEXT, "%zu tokens do not fit a context of %" PRIu32 ": %s",
                       position + count, context,
                       context < model->context_length ? "shorten the text or raise --max-context"
                                                       : "shorten the text");
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= model->vocabulary)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "token %" PRId32 " at position %zu is outside the vocabulary of %" PRIu32,
                           tokens[i], position + i, model->vocabulary);
    return MORAINE_OK;
}

/* The rows of the next pass, of `left` tokens. */
static uint32_t next_rows(const moraine_engine *engine, const moraine_feed *feed, uint32_t left) {
    return feed->rows ? MR_MIN(feed->rows, left) : mr_even_chunk(left, engine->plan.prefill);
}

typedef struct pass {
    moraine_engine *engine;
    const moraine_feed *feed;
    const mr_span *span;
    mr_batch batch;
    moraine_error unread; /* why the n-gram rows are missing, if they are */
} pass;

static void read_ngram_rows(void *user) {
    pass *p = user;
    mr_inputs_finish(p->engine->inputs, p->span, &p->batch, &p->unread);
}

static void report_logits(void *user, uint32_t row, const float *logits) {
    const pass *p = user;
    if (p->feed->on_logits && p->unread.status == MORAINE_OK &&
        mr_weight_files_check(&p->engine->files, NULL) == MORAINE_OK)
        p->feed->on_logits(p->feed->user, (size_t)p->span->position + row, logits);
}

/* Runs one pass over the tokens that wait in the sequence, up to `end`. */
static moraine_status run_pass(moraine_sequence *sequence, const moraine_feed *feed, uint32_t end,
                               moraine_error *error) {
    moraine_engine *engine = sequence->engine;
    uint32_t left = end - sequence->count, rows = next_rows(engine, feed, left);
    mr_span span = {
        .state = sequence->state,
        .tokens = sequence->tokens,
        .position = sequence->count,
        .rows = rows,
        .logits = feed->all_logits ? rows : rows == left,
        .upcoming = next_rows(engine, feed, left - rows),
        .speculative = feed->as_drafts && rows <= MR_DECODE_ROWS ? rows - 1 : 0,
        .joint_rms = mr_spec_joint_rms(&engine->tuner.stats),
    };
    pass p = {engine, feed, &span, .batch = {.user = &p, .on_logits = report_logits}};
    MR_TRY(mr_weight_files_check(&engine->files, error));
    MR_TRY(mr_inputs_begin(engine->inputs, &span, 1, &p.batch, error));
    if (rows > MR_DECODE_ROWS)
        p.batch.read_ngram_rows = read_ngram_rows;
    else
        MR_TRY(mr_inputs_finish(engine->inputs, &span, &p.batch, error));
    const moraine_status status = mr_forward(engine->backend, &p.batch, error);
    MR_TRY(mr_weight_files_check(&engine->files, error));
    MR_TRY(status);
    if (p.unread.status != MORAINE_OK)
        return mr_fail(error, p.unread.status, "%s", p.unread.message);
    if (span.speculative)
        engine->backend->ops->state_accept(engine->backend, span.state, span.speculative);
    sequence->count += rows;
    return MORAINE_OK;
}

/* Runs a pass. If that is interrupted, as when the process is suspended, recomputes the sequence and runs it
 * again. */
static moraine_status run_pass_with_retry(moraine_sequence *sequence, const moraine_feed *feed, uint32_t end,
                                          moraine_error *error) {
    mr_backend *backend = sequence->engine->backend;
    const uint32_t processed = sequence->count;
    backend->interrupted = false;
    moraine_status status = run_pass(sequence, feed, end, error);
    if (status == MORAINE_OK || !backend->interrupted)
        return status;
    moraine_sequence_clear(sequence);
    MR_TRY(backend->ops->state_reserve(backend, sequence->state, end, error));
    while (sequence->count < processed)
        MR_TRY(run_pass(sequence, &(moraine_feed)MORAINE_FEED_INIT, processed, error));
    return run_pass(sequence, feed, end, error);
}

moraine_status moraine_sequence_feed(moraine_sequence *sequence, const moraine_feed *feed,
                                     moraine_error *error) {
    moraine_engine *engine = sequence->engine;
    moraine_feed own = MORAINE_FEED_INIT;
    MR_TRY(mr_sized_read(&own, feed, "moraine_feed", error));
    if (own.rows > engine->plan.prefill)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%" PRIu32 " rows a pass are more than the prefill of %" PRIu32 ": raise --prefill",
                       own.rows, engine->plan.prefill);
    MR_TRY(mr_tokens_check(engine, sequence->count, own.tokens, own.count, error));
    if (own.count == 0)
        return MORAINE_OK;

    uint32_t start = sequence->count, end = start + (uint32_t)own.count;
    mr_engine_backend(engine);
    MR_TRY(mr_slots_grow_state(&engine->slots, sequence->state, end, error));
    memmove(sequence->tokens + start, own.tokens, own.count * sizeof *own.tokens);

    while (sequence->count < end) {
        moraine_status status = run_pass_with_retry(sequence, &own, end, error);
        if (status != MORAINE_OK) {
            moraine_sequence_clear(sequence);
            return status;
        }
        if (own.progress && !own.progress(own.user, sequence->count - start, own.count))
            return mr_fail(error, MORAINE_CANCELLED, "cancelled after %" PRIu32 " of %zu tokens",
                           sequence->count - start, own.count);
    }
    return MORAINE_OK;
}

/* ---- Drafts ---- */

moraine_status moraine_sequence_draft(moraine_sequence *sequence, moraine_token next, size_t count,
                                      moraine_token *drafts, moraine_error *error) {
    moraine_engine *engine = sequence->engine;
    if (!engine->model->info.draft_path)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "the model has no MTP layer: name one with --mtp");
    if (count > MR_MAX_DRAFTS || sequence->count == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "at most %d drafts can follow a sequence that is not empty", MR_MAX_DRAFTS);
    MR_TRY(mr_tokens_check(engine, sequence->count, (moraine_token[MR_MAX_DRAFTS]){next}, count, error));
    mr_engine_backend(engine);
    MR_TRY(mr_slots_grow_state(&engine->slots, sequence->state, sequence->count + (uint32_t)count, error));
    const mr_slice_set skipped = mr_speculate_skipped(engine, sequence->tokens, sequence->count);
    for (uint32_t depth = 0; depth < count; depth++) {
        const mr_span span = {.state = sequence->state,
                              .tokens = sequence->tokens,
                              .position = sequence->count + depth,
                              .rows = 1,
                              .logits = 1,
                              .joint_rms = mr_spec_joint_rms(&engine->tuner.stats),
                              .chained = depth > 0};
        sequence->tokens[span.position] = depth ? drafts[depth - 1] : next;
        mr_mtp_draft draft = {.context = {.skipped = skipped}};
        MR_TRY(mr_mtp_step(engine, &span, &draft, 1, error));
        MR_TRY(mr_weight_files_check(&engine->files, error));
        if (draft.token < 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT, "the logits of %s are not finite: it may be damaged",
                           engine->model->info.draft_path);
        drafts[depth] = draft.token;
    }
    return MORAINE_OK;
}
