/* The suite's checks that rejected rows, saving and a neighbour's NaN leave no trace in a sequence. */
#include "support/random.h"
#include "support/runner.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { CHAIN = 2 }; /* MTP steps in a row */

/* ---- Saved states ---- */

typedef struct saved_pages {
    uint32_t count;
    uint8_t *bytes;
} saved_pages;

/* `fill` is what the memory holds before. */
static uint8_t *save_checkpoint(const runner *r, mr_state *state, uint8_t fill) {
    size_t size = r->backend->saved.checkpoint_bytes;
    uint8_t *bytes = memset(allocate(1, size), fill, size);
    assert_ok(r->backend->ops->checkpoint_save(r->backend, state, bytes, &error));
    return bytes;
}

static saved_pages save_pages(const runner *r, mr_state *state, uint32_t tokens) {
    size_t size = r->backend->saved.page_bytes;
    saved_pages pages = {.count = (uint32_t)mr_divide_up(tokens, MR_PAGE_TOKENS)};
    pages.bytes = allocate(pages.count, size);
    for (uint32_t page = 0; page < pages.count; page++)
        assert_ok(r->backend->ops->page_save(r->backend, state, page, pages.bytes + page * size, &error));
    return pages;
}

static void restore(const runner *r, mr_state *state, uint32_t tokens, const uint8_t *checkpoint,
                    saved_pages pages) {
    const mr_backend_ops *op = r->backend->ops;
    op->state_clear(r->backend, state);
    assert_ok(op->state_reserve(r->backend, state, tokens, &error));
    assert_ok(op->checkpoint_load(r->backend, state, checkpoint, &error));
    for (uint32_t page = 0; page < pages.count; page++)
        assert_ok(op->page_load(r->backend, state, page, pages.bytes + page * r->backend->saved.page_bytes,
                                &error));
}

/* Runs CHAIN MTP steps from the spans' positions, if the model has an MTP layer. `logits` is [CHAIN][count].
 */
static void mtp_chain(runner *r, const mr_span *from, uint32_t count, float *logits) {
    for (uint32_t step = 0; step < CHAIN * r->dims->mtp_layers; step++) {
        mr_span spans[2];
        for (uint32_t i = 0; i < count; i++)
            spans[i] = (mr_span){from[i].state,      from[i].tokens, from[i].position + step,
                                 .rows = 1,          .logits = 1,    .joint_rms = from[i].joint_rms,
                                 .chained = step > 0};
        runner_mtp_pass(r, spans, count, logits + (size_t)step * count * r->dims->vocabulary);
    }
}

/* ---- Random passes ---- */

typedef struct sequence {
    mr_span next;       /* its state, its true tokens and its position */
    moraine_token *fed; /* the same tokens, but wrong in rows that will be rejected */
    float *logits;      /* a row for each token after the context */
    float *drafts;      /* CHAIN rows for each of them, */
    bool *drafted;      /* if this is set */
} sequence;

typedef struct mix {
    runner r;
    uint32_t context, end;
    uint64_t seed;
    sequence sequences[2];
    float *logits; /* of one pass */
} mix;

static uint32_t below(mix *m, uint32_t limit) {
    return (uint32_t)(random_bits(&m->seed) % limit);
}

static float *row_of(const mix *m, float *rows, size_t row) {
    return rows + row * m->r.dims->vocabulary;
}

static void copy_rows(const mix *m, float *to, const float *from, size_t rows) {
    memcpy(to, from, rows * m->r.dims->vocabulary * sizeof *to);
}

/* One or both of the sequences that have not ended, in either order. */
static uint32_t choose(mix *m, sequence **chosen) {
    uint32_t count = 0, first = below(m, 2), most = below(m, 3) ? 2 : 1;
    for (uint32_t i = 0; i < 2 && count < most; i++)
        if (m->sequences[first ^ i].next.position < m->end)
            chosen[count++] = &m->sequences[first ^ i];
    return count;
}

static void random_pass(mix *m, sequence **chosen, uint32_t count) {
    mr_span spans[2];
    uint32_t accepted[2], free_rows = MR_DECODE_ROWS - count;
    for (uint32_t i = 0; i < count; i++) {
        sequence *s = chosen[i];
        mr_span *span = &spans[i];
        *span = s->next;
        span->tokens = s->fed;
        span->rows = span->logits = 1 + below(m, 1 + MR_MIN(free_rows, m->end - span->position - 1));
        span->speculative = below(m, 2) ? span->rows - 1 : below(m, span->rows);
        free_rows -= span->rows - 1;
        accepted[i] = below(m, span->speculative + 1);
        s->next.position += span->rows - span->speculative + accepted[i];
        for (uint32_t at = span->position; at < span->position + span->rows; at++)
            s->fed[at] =
                at < s->next.position ? s->next.tokens[at] : (moraine_token)below(m, m->r.dims->vocabulary);
    }
    runner_pass(&m->r, spans, count, m->logits);
    for (uint32_t i = 0, row = 0; i < count; row += spans[i++].rows) {
        if (spans[i].speculative > 0)
            m->r.backend->ops->state_accept(m->r.backend, spans[i].state, accepted[i]);
        copy_rows(m, row_of(m, chosen[i]->logits, spans[i].position - m->context), row_of(m, m->logits, row),
                  chosen[i]->next.position - spans[i].position);
    }
}

static void random_drafts(mix *m, sequence **chosen, uint32_t count) {
    mr_span spans[2];
    for (uint32_t i = 0; i < count; i++)
        spans[i] = chosen[i]->next;
    mtp_chain(&m->r, spans, count, m->logits);
    for (uint32_t i = 0; i < count; i++) {
        size_t at = spans[i].position - m->context;
        chosen[i]->drafted[at] = true;
        for (size_t step = 0; step < CHAIN; step++)
            copy_rows(m, row_of(m, chosen[i]->drafts, at * CHAIN + step),
                      row_of(m, m->logits, step * count + i), 1);
    }
}

static void swap_states(mix *m) {
    uint8_t *checkpoints[2];
    saved_pages pages[2];
    mr_state *states[2];
    for (size_t s = 0; s < 2; s++) {
        states[s] = m->sequences[s].next.state;
        checkpoints[s] = save_checkpoint(&m->r, states[s], 0);
        pages[s] = save_pages(&m->r, states[s], m->sequences[s].next.position);
    }
    for (size_t s = 0; s < 2; s++) {
        mr_span *next = &m->sequences[s].next;
        next->state = states[1 - s];
        restore(&m->r, next->state, next->position, checkpoints[s], pages[s]);
        free(checkpoints[s]);
        free(pages[s].bytes);
    }
}

static void start_sequence(mix *m, sequence *s) {
    m->r.backend->ops->state_clear(m->r.backend, s->next.state);
    m->r.joint_rms = s->next.joint_rms;
    runner_feed(&m->r, s->next.state, s->next.tokens, 0, m->context, m->context, NULL);
    s->next.position = m->context;
}

/* Runs the sequence again with committed rows only, and stops where it had drafted. */
static void check_sequence(mix *m, sequence *s) {
    start_sequence(m, s);
    for (mr_span *span = &s->next; span->position < m->end; span->position += span->rows) {
        size_t at = span->position - m->context;
        if (s->drafted[at]) {
            mtp_chain(&m->r, span, 1, m->logits);
            runner_assert_same(&m->r, row_of(m, s->drafts, at * CHAIN), m->logits, CHAIN,
                               "drafts in a random mix");
        }
        span->rows = 1;
        while (span->rows < MR_MIN(MR_DECODE_ROWS, m->end - span->position) && !s->drafted[at + span->rows])
            span->rows++;
        span->logits = span->rows;
        runner_pass(&m->r, span, 1, m->logits);
        runner_assert_same(&m->r, row_of(m, s->logits, at), m->logits, span->rows, "rows in a random mix");
    }
}

void suite_speculative_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t tokens,
                            uint64_t seed) {
    uint32_t end = context + tokens;
    mix m = {runner_open(target, model, MR_MAX(context, MR_DECODE_ROWS), end + CHAIN), context, end,
             .seed = seed};
    m.logits = runner_logit_rows(&m.r, MR_DECODE_ROWS);
    for (size_t i = 0; i < 2; i++) {
        moraine_token *ids = runner_tokens(&m.r, end + CHAIN, 2 * seed + i);
        m.sequences[i] = (sequence){.next = {.state = m.r.states[i], .tokens = ids, .joint_rms = i},
                                    .fed = memcpy(allocate(end, sizeof *ids), ids, end * sizeof *ids),
                                    .logits = runner_logit_rows(&m.r, tokens),
                                    .drafts = runner_logit_rows(&m.r, tokens * CHAIN),
                                    .drafted = allocate(tokens, sizeof(bool))};
        start_sequence(&m, &m.sequences[i]);
    }

    sequence *chosen[2];
    for (uint32_t count; (count = choose(&m, chosen)) > 0;) {
        if (m.r.dims->mtp_layers && below(&m, 2))
            random_drafts(&m, chosen, count);
        random_pass(&m, chosen, count);
        if (below(&m, 5) == 0)
            swap_states(&m);
    }

    for (sequence *s = m.sequences; s < m.sequences + 2; s++) {
        check_sequence(&m, s);
        free((void *)s->next.tokens);
        free(s->fed);
        free(s->logits);
        free(s->drafts);
        free(s->drafted);
    }
    free(m.logits);
    runner_close(&m.r);
}

/* ---- Checkpoints and NaN ---- */

enum { CONTINUATION = CHAIN + MR_DECODE_ROWS }; /* rows of logits */

/* What a sequence drafts at `position`, and then one pass. In memory to free. */
static float *continuation(runner *r, mr_state *state, const moraine_token *tokens, uint32_t position) {
    float *logits = runner_logit_rows(r, CONTINUATION);
    mtp_chain(r, &(mr_span){.state = state, .tokens = tokens, .position = position}, 1, logits);
    runner_feed(r, state, tokens, position, position + MR_DECODE_ROWS, MR_DECODE_ROWS,
                logits + (size_t)CHAIN * r->dims->vocabulary);
    return logits;
}

static void assert_continuation(runner *r, mr_state *state, const moraine_token *tokens, uint32_t position,
                                const float *expected, const char *what) {
    float *got = continuation(r, state, tokens, position);
    runner_assert_same(r, got, expected, CONTINUATION, what);
    free(got);
}

/* A pass whose first span has embeddings of NaN: in every type, bytes of all ones are that. */
static void poisoned_pass(runner *r, const mr_span *spans, uint32_t count, float *logits) {
    mr_batch batch = runner_batch(r, spans, count);
    size_t row_bytes = r->backend->weights->embedding.row_bytes;
    uint8_t *embeddings = memcpy(allocate(batch.rows, row_bytes), batch.embeddings, batch.rows * row_bytes);
    batch.embeddings = memset(embeddings, 0xff, spans[0].rows * row_bytes);
    runner_run(r, &batch, logits);
    free(embeddings);
}

void suite_checkpoints(const suite_target *target, suite_model model, uint32_t context) {
    uint32_t at = context + 3, end = at + 2 * MR_DECODE_ROWS;
    runner r = runner_open(target, model, MR_MAX(context, MR_DECODE_ROWS), end);
    const mr_backend_ops *op = r.backend->ops;
    size_t size = r.backend->saved.checkpoint_bytes;
    mr_state *own = r.states[0], *other = r.states[1];
    moraine_token *ids = runner_tokens(&r, end, 6);
    runner_feed(&r, other, ids, 0, context, context, NULL);
    runner_feed(&r, other, ids, context, at, MR_DECODE_ROWS, NULL);
    float *expected = continuation(&r, other, ids, at);

    runner_feed(&r, own, ids, 0, context, context, NULL);
    runner_pass(&r, &(mr_span){own, ids, context, .rows = 6, .speculative = 5}, 1, NULL);
    op->state_accept(r.backend, own, 2);
    uint8_t *checkpoint = save_checkpoint(&r, own, 0x00);
    assert_continuation(&r, own, ids, at, expected, "a state after it was saved");

    assert_ok(op->checkpoint_load(r.backend, own, checkpoint, &error));
    poisoned_pass(&r, &(mr_span){own, ids, at, .rows = MR_DECODE_ROWS}, 1, NULL);
    runner_pass(&r, &(mr_span){own, ids, at + MR_DECODE_ROWS, .rows = 4, .speculative = 3}, 1, NULL);
    op->state_accept(r.backend, own, 1);
    saved_pages pages = save_pages(&r, own, at);
    assert_ok(op->checkpoint_load(r.backend, own, checkpoint, &error));
    assert_continuation(&r, own, ids, at, expected, "a state sent back to its checkpoint");

    restore(&r, other, at, checkpoint, pages);
    uint8_t *again = save_checkpoint(&r, other, 0xff);
    assert_true(memcmp(again, checkpoint, size) == 0);
    assert_continuation(&r, other, ids, at, expected, "a checkpoint in another state");

    free(again);
    free(pages.bytes);
    free(checkpoint);
    free(expected);
    free(ids);
    runner_close(&r);
}

static void assert_continues_like(runner *r, mr_state *state, const moraine_token *tokens, uint32_t position,
                                  const float *expected, const char *what) {
    float *got = continuation(r, state, tokens, position);
    const size_t main_pass = (size_t)CHAIN * r->dims->vocabulary;
    if (r->dims->mtp_layers)
        runner_assert_close(r, got, expected, CHAIN, what);
    runner_assert_close(r, got + main_pass, expected + main_pass, MR_DECODE_ROWS, what);
    free(got);
}

/* Runs a sequence from its start. The last pass is short, so that the CPU can take all of its picks. */
static void prefill_to(runner *r, mr_span all, float *logits) {
    enum { LAST_ROWS = 40 };
    all.position = all.rows - MR_MIN(all.rows, LAST_ROWS);
    all.rows -= all.position;
    r->backend->ops->state_clear(r->backend, all.state);
    if (all.position)
        runner_feed(r, all.state, all.tokens, 0, all.position, all.position, NULL);
    runner_pass(r, &all, 1, logits);
}

void suite_held_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t held) {
    const uint32_t rows = context + held, end = rows + MR_DECODE_ROWS;
    runner r = runner_open(target, model, rows, end);
    mr_state *own = r.states[0], *other = r.states[1];
    moraine_token *ids = runner_tokens(&r, end, 7), *other_tail = runner_tokens(&r, rows, 8);
    float *expected = runner_logit_rows(&r, held), *got = runner_logit_rows(&r, held);
    prefill_to(&r, (mr_span){other, ids, .rows = rows, .logits = held}, expected);
    float *following = continuation(&r, other, ids, rows);

    prefill_to(&r, (mr_span){own, ids, .rows = rows, .logits = held, .speculative = held}, got);
    runner_assert_close(&r, got, expected, held, "held rows");
    uint8_t *checkpoint = save_checkpoint(&r, own, 0x00);
    saved_pages pages = save_pages(&r, own, context);
    r.backend->ops->state_accept(r.backend, own, held);
    assert_continues_like(&r, own, ids, rows, following, "what follows held rows");

    restore(&r, other, context, checkpoint, pages);
    runner_feed(&r, other, ids, context, rows, held, got);
    runner_assert_close(&r, got, expected, held, "a retry of held rows");

    memcpy(other_tail, ids, context * sizeof *ids);
    prefill_to(&r, (mr_span){other, other_tail, .rows = rows, .speculative = held}, NULL);
    uint8_t *again = save_checkpoint(&r, other, 0xff);
    assert_true(memcmp(again, checkpoint, r.backend->saved.checkpoint_bytes) == 0);

    void *const all[] = {again, pages.bytes, checkpoint, following, got, expected, other_tail, ids};
    for (size_t i = 0; i < MR_COUNT(all); i++)
        free(all[i]);
    runner_close(&r);
}

/* The second sequence runs a prefill chunk, a decode pass and MTP steps beside the first. Returns its logits,
 * to free.
 */
static float *run_beside(runner *r, const moraine_token *ids, uint32_t context, bool poisoned) {
    enum { CHUNK = MR_DECODE_ROWS + 1, ROWS = MR_DECODE_ROWS / 2 };
    size_t vocabulary = r->dims->vocabulary;
    void (*pass)(runner *, const mr_span *, uint32_t, float *) = poisoned ? poisoned_pass : runner_pass;
    mr_span spans[2] = {{r->states[0], ids, .rows = context},
                        {r->states[1], ids + 1, .rows = CHUNK, .logits = 1}};
    float *logits = runner_logit_rows(r, 1 + ROWS + CHAIN), *both = runner_logit_rows(r, MR_DECODE_ROWS);
    for (size_t s = 0; s < 2; s++)
        r->backend->ops->state_clear(r->backend, r->states[s]);
    pass(r, spans, 2, logits);

    /* Prefill kernels may round differently in a shared batch, so the second's chunk is run again, alone. */
    r->backend->ops->state_clear(r->backend, r->states[1]);
    runner_feed(r, r->states[1], spans[1].tokens, 0, CHUNK, CHUNK, NULL);
    for (size_t s = 0; s < 2; s++)
        spans[s] =
            (mr_span){spans[s].state, spans[s].tokens, spans[s].rows, ROWS, .logits = ROWS, .speculative = 1};
    pass(r, spans, 2, both);
    assert_true(isnan(both[0]) == poisoned);
    memcpy(logits + vocabulary, both + ROWS * vocabulary, ROWS * vocabulary * sizeof *both);

    for (size_t s = 0; s < 2; s++) {
        r->backend->ops->state_accept(r->backend, spans[s].state, 1);
        spans[s].position += ROWS;
    }
    mtp_chain(r, spans, 2, both);
    for (size_t step = 0; step < (size_t)CHAIN * r->dims->mtp_layers; step++)
        memcpy(logits + (1 + ROWS + step) * vocabulary, both + (2 * step + 1) * vocabulary,
               vocabulary * sizeof *both);
    free(both);
    return logits;
}

void suite_poison(const suite_target *target, suite_model model, uint32_t context) {
    uint32_t end = context + 3 * MR_DECODE_ROWS, start = MR_MIN(context, 3);
    runner r = runner_open(target, model, end, end);
    moraine_token *ids = runner_tokens(&r, end, 7);
    runner_feed(&r, r.states[0], ids, 0, start, start, NULL);
    float *fresh = continuation(&r, r.states[0], ids, start);

    float *expected = run_beside(&r, ids, context, false), *got = run_beside(&r, ids, context, true);
    size_t vocabulary = r.dims->vocabulary;
    runner_assert_close(&r, got, expected, 1, "a chunk beside NaN");
    runner_assert_same(&r, got + vocabulary, expected + vocabulary, MR_DECODE_ROWS / 2 + CHAIN,
                       "rows beside NaN");

    r.backend->ops->state_clear(r.backend, r.states[0]);
    runner_feed(&r, r.states[0], ids, 0, start, start, NULL);
    assert_continuation(&r, r.states[0], ids, start, fresh, "a state that held NaN");
    free(got);
    free(expected);
    free(fresh);
    free(ids);
    runner_close(&r);
}
