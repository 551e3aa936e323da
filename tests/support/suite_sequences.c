/* The suite's checks that a row's result does not depend on how it was computed. */
#include "support/runner.h"
#include "support/testing.h"

void suite_decode_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t tokens) {
    static const uint32_t sizes[] = {1, 3, MR_DECODE_ROWS};
    uint32_t end = context + tokens;
    runner r = runner_open(target, model, MR_MAX(context, MR_DECODE_ROWS), end);
    moraine_token *ids = runner_tokens(&r, end, 1);
    float *singly = runner_logit_rows(&r, tokens);
    float *together = runner_logit_rows(&r, tokens);
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        r.backend->ops->state_clear(r.backend, r.states[0]);
        runner_feed(&r, r.states[0], ids, 0, context, context, NULL);
        runner_feed(&r, r.states[0], ids, context, end, sizes[i], i == 0 ? singly : together);
        if (i > 0)
            runner_assert_same(&r, together, singly, tokens, "passes of several rows against passes of one");
    }
    free(together);
    free(singly);
    free(ids);
    runner_close(&r);
}

void suite_two_sequences(const suite_target *target, suite_model model) {
    /* The rows of each sequence in each pass: they end up at different places in their blocks. */
    static const uint32_t passes[][2] = {{5, 2}, {1, 1}, {3, 5}, {1, 6}, {1, 1}, {14, 11}};
    enum { TOKENS = 26, MOST_ROWS = 25 };
    runner r = runner_open(target, model, MOST_ROWS, TOKENS);
    size_t vocabulary = r.dims->vocabulary;
    moraine_token *ids[2];
    float *alone[2];
    for (size_t s = 0; s < 2; s++) {
        ids[s] = runner_tokens(&r, TOKENS, 2 + s);
        alone[s] = runner_logit_rows(&r, TOKENS);
        for (uint32_t pass = 0, at = 0; pass < MR_COUNT(passes); at += passes[pass++][s])
            runner_feed(&r, r.states[s], ids[s], at, at + passes[pass][s], MOST_ROWS,
                        alone[s] + at * vocabulary);
        r.backend->ops->state_clear(r.backend, r.states[s]);
    }

    float *together = runner_logit_rows(&r, MOST_ROWS);
    uint32_t positions[2] = {0};
    for (size_t pass = 0; pass < MR_COUNT(passes); pass++) {
        mr_span spans[2];
        for (size_t i = 0; i < 2; i++) {
            size_t s = (i + pass) % 2; /* they take turns to come first */
            spans[i] =
                (mr_span){r.states[s], ids[s], positions[s], passes[pass][s], .logits = passes[pass][s]};
        }
        runner_pass(&r, spans, 2, together);
        for (size_t i = 0; i < 2; i++) {
            size_t s = (i + pass) % 2;
            const float *got = together + i * spans[0].rows * vocabulary;
            const float *expected = alone[s] + positions[s] * vocabulary;
            if (spans[0].rows + spans[1].rows <= MR_DECODE_ROWS)
                runner_assert_same(&r, got, expected, spans[i].rows,
                                   "two sequences in a pass against each alone");
            else
                runner_assert_close(&r, got, expected, spans[i].rows, "prefill chunks that share a pass");
            positions[s] += spans[i].rows;
        }
    }
    free(together);
    for (size_t s = 0; s < 2; s++) {
        free(alone[s]);
        free(ids[s]);
    }
    runner_close(&r);
}

void suite_state_reuse(const suite_target *target, suite_model model) {
    enum { EARLIER = 23, TOKENS = 14 };
    runner r = runner_open(target, model, EARLIER, EARLIER);
    moraine_token *earlier = runner_tokens(&r, EARLIER, 4);
    moraine_token *ids = runner_tokens(&r, TOKENS, 5);
    float *fresh = runner_logit_rows(&r, TOKENS);
    float *reused = runner_logit_rows(&r, TOKENS);
    runner_feed(&r, r.states[0], ids, 0, TOKENS, 7, fresh);

    runner_feed(&r, r.states[1], earlier, 0, EARLIER, EARLIER, NULL);
    assert_true(r.states[1]->capacity >= EARLIER);
    r.backend->ops->state_clear(r.backend, r.states[1]);
    assert_int_equal(r.states[1]->capacity, 0);
    runner_feed(&r, r.states[1], ids, 0, TOKENS, 7, reused);
    runner_assert_same(&r, reused, fresh, TOKENS, "a cleared state against a new one");

    free(reused);
    free(fresh);
    free(ids);
    free(earlier);
    runner_close(&r);
}
