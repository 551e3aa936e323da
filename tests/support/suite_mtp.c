/* The suite's checks of the MTP layer and of speculative decoding. */
#include "support/golden.h"
#include "support/metrics.h"
#include "support/runner.h"
#include "support/testing.h"

#include <string.h>

/* pico's limits for rounded activations. The MTP layer's weights are Q4_K_M. */
#define ROUNDED_ROW 0.5
#define ROUNDED_KL 1e-3
#define ROUNDED_STREAMS 0.05

enum { STEPS = 3, PASS_ROWS = 256, MAX_TOKENS = 1024 };

static mr_span mtp_span(const runner *r, const moraine_token *tokens, uint32_t position, uint32_t step) {
    return (mr_span){r->states[0],       tokens,      position + step,
                     .rows = 1,          .logits = 1, .joint_rms = r->joint_rms,
                     .chained = step > 0};
}

/* Drafts the STEPS tokens after `tokens[position]`, which is not yet in the first state. */
static void draft_greedily(runner *r, moraine_token *tokens, uint32_t position, float *logits) {
    for (uint32_t step = 0; step < STEPS; step++, logits += r->dims->vocabulary) {
        mr_span span = mtp_span(r, tokens, position, step);
        runner_mtp_pass(r, &span, 1, logits);
        tokens[position + step + 1] = runner_argmax(r, logits);
    }
}

/* Copies a golden list to `tokens`, and returns its length. */
static uint32_t copy_tokens(json_object *list, moraine_token *tokens, size_t room) {
    size_t count = 0;
    moraine_token *values = golden_integers(list, &count);
    assert_true(count <= room);
    memcpy(tokens, values, count * sizeof *tokens);
    free(values);
    return (uint32_t)count;
}

static void assert_drafts(json_object *entry, const moraine_token *drafts) {
    moraine_token expected[STEPS];
    assert_int_equal(copy_tokens(golden_field(entry, "drafts"), expected, STEPS), STEPS);
    for (size_t step = 0; step < STEPS; step++)
        assert_int_equal(drafts[step], expected[step]);
}

static bool has_text(json_object *entry, const char *key, const char *text) {
    return strcmp(json_object_get_string(golden_field(entry, key)), text) == 0;
}

/* ---- mtp.json ---- */

/* A pass by single operations, for the sake of the tap. */
static void mtp_streams(runner *r, const mr_span *span, float *streams) {
    mr_backend *backend = r->backend;
    const mr_backend_ops *op = backend->ops;
    mr_batch batch = runner_mtp_batch(r, span, 1);
    batch.logit_count = 0;
    assert_ok(op->begin(backend, &batch, NULL, &error));
    op->mtp_input(backend);
    op->hc_pre(backend, r->dims->layers, MR_BEFORE_ATTENTION);
    op->attention(backend, r->dims->layers);
    op->hc_pre(backend, r->dims->layers, MR_BEFORE_MOE);
    op->moe(backend, r->dims->layers);
    op->get(backend, MR_TAP_STREAMS, streams);
    op->logits(backend);
    assert_ok(op->end(backend, &error));
}

static void check_streams(runner *r, json_object *entry, const moraine_token *tokens, uint32_t length,
                          bool exact) {
    size_t wide = (size_t)MR_HC_STREAMS * r->dims->hidden_size;
    float *stored = golden_floats(golden_field(entry, "streams"), NULL);
    float *streams = allocate(STEPS * wide, sizeof *streams);
    for (uint32_t step = 0; step < STEPS; step++) {
        mr_span span = mtp_span(r, tokens, length, step);
        mtp_streams(r, &span, streams + step * wide);
    }
    if (exact)
        assert_at_most(largest_difference(streams, stored, STEPS * wide), SUITE_EXACT_LIMIT,
                       "the drafts' streams");
    assert_at_most(relative_error(streams, stored, STEPS * wide), ROUNDED_STREAMS, "the drafts' streams");
    free(streams);
    free(stored);
}

static void check_golden(runner *r, json_object *entry, json_object *prompts) {
    const char *name = json_object_get_string(golden_field(entry, "prompt"));
    uint32_t length = (uint32_t)json_object_get_int(golden_field(entry, "length"));
    moraine_token tokens[MAX_TOKENS];
    copy_tokens(golden_field(golden_case(prompts, name), "tokens"), tokens, MAX_TOKENS - 1 - STEPS);
    tokens[length] = json_object_get_int(golden_field(entry, "next_token"));
    r->joint_rms = has_text(entry, "rms", "joint");
    r->backend->ops->state_clear(r->backend, r->states[0]);
    runner_feed(r, r->states[0], tokens, 0, length, PASS_ROWS, NULL);

    size_t vocabulary = r->dims->vocabulary;
    float *logits = runner_logit_rows(r, STEPS), *stored = golden_floats(golden_field(entry, "logits"), NULL);
    draft_greedily(r, tokens, length, logits);
    assert_drafts(entry, tokens + length + 1);
    /* Where a file's indexer would select, the back ends attend densely, which is only close. */
    bool selects = json_object_get_boolean(golden_field(entry, "sparse")) &&
                   (length + STEPS) / MR_INDEX_BLOCK > r->dims->index_blocks;
    bool exact = r->target->tolerance == SUITE_EXACT && !selects;
    double errors[STEPS], kl = 0;
    for (size_t step = 0; step < STEPS; step++) {
        errors[step] = largest_difference(logits + step * vocabulary, stored + step * vocabulary, vocabulary);
        kl += kl_divergence(logits + step * vocabulary, stored + step * vocabulary, vocabulary) / STEPS;
        if (exact)
            assert_at_most(errors[step], SUITE_EXACT_LIMIT, "the logits of draft %zu after \"%s\"", step,
                           name);
    }
    double median_row = median(errors, STEPS);
    print_message("drafts after %s, %s RMS: median row %.2g, mean KL %.2g\n", name,
                  r->joint_rms ? "joint" : "per-stream", median_row, kl);
    assert_at_most(median_row, ROUNDED_ROW, "the median row's error");
    assert_at_most(kl, ROUNDED_KL, "the mean KL divergence");
    check_streams(r, entry, tokens, length, exact);
    free(stored);
    free(logits);
}

void suite_golden_mtp(const suite_target *target, suite_model model, const char *prompt) {
    runner r = runner_open(target, model, PASS_ROWS, MAX_TOKENS);
    const bool sparse = model & SUITE_STANDALONE_MTP;
    json_object *cases = golden_load("mtp"), *prompts = golden_load("logits");
    size_t checked = 0;
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        if (has_text(entry, "weights", suite_pico_label(model)) &&
            json_object_get_boolean(golden_field(entry, "sparse")) == sparse &&
            (!prompt || has_text(entry, "prompt", prompt))) {
            check_golden(&r, entry, prompts);
            checked++;
        }
    }
    assert_true(checked > 0);
    json_object_put(prompts);
    json_object_put(cases);
    runner_close(&r);
}

void suite_qwen35_mtp(const suite_target *target, suite_model model) {
    json_object *cases = golden_load(suite_without_mtp(model) == SUITE_RANDOM_D ? "random_d" : "random_e");
    json_object *entry = json_object_array_get_idx(cases, 0);
    moraine_token tokens[MAX_TOKENS];
    const uint32_t length = copy_tokens(golden_field(entry, "tokens"), tokens, MAX_TOKENS - STEPS);
    assert_int_equal(copy_tokens(golden_field(entry, "draft_inputs"), tokens + length, STEPS), STEPS);

    runner r = runner_open(target, model, length, length + STEPS);
    runner_feed(&r, r.states[0], tokens, 0, length, length - 2, NULL); /* a prefill, then a decode pass */
    const size_t vocabulary = r.dims->vocabulary;
    float *logits = runner_logit_rows(&r, STEPS),
          *stored = golden_floats(golden_field(entry, "drafts"), NULL);
    for (uint32_t step = 0; step < STEPS; step++) {
        mr_span span = mtp_span(&r, tokens, length, step);
        runner_mtp_pass(&r, &span, 1, logits + step * vocabulary);
    }
    if (target->tolerance == SUITE_EXACT)
        assert_at_most(largest_difference(logits, stored, STEPS * vocabulary), SUITE_EXACT_LIMIT,
                       "the drafts");
    runner_assert_close(&r, logits, stored, STEPS, "the drafts");
    free(stored);
    free(logits);
    runner_close(&r);
    json_object_put(cases);
}

/* ---- Against the reference ---- */

enum { DECODED = 3, CHAINS = 4 };

/* [CHAINS][STEPS] rows of logits on given tokens, in memory to free. */
static float *mtp_chains(runner *r, uint32_t context) {
    moraine_token *tokens = runner_tokens(r, context + DECODED + STEPS, 8);
    float *logits = runner_logit_rows(r, CHAINS * STEPS), *row = logits;
    for (uint32_t chain = 0; chain < CHAINS; chain++) {
        uint32_t first = chain % 2 ? context : 0, end = chain % 2 ? context + DECODED : context;
        if (first == 0)
            r->backend->ops->state_clear(r->backend, r->states[0]);
        r->joint_rms = chain >= CHAINS / 2;
        runner_feed(r, r->states[0], tokens, first, end, end, NULL);
        for (uint32_t step = 0; step < STEPS; step++, row += r->dims->vocabulary) {
            mr_span span = mtp_span(r, tokens, end, step);
            runner_mtp_pass(r, &span, 1, row);
        }
    }
    free(tokens);
    return logits;
}

void suite_mtp(const suite_target *target, suite_model model, uint32_t context) {
    uint32_t end = context + DECODED + STEPS;
    runner_cpu cpu = {.level = MR_CPU_REFERENCE, .threads = 2};
    suite_target reference = runner_cpu_target(&cpu);
    runner r = runner_open(&reference, model, end, end);
    float *expected = mtp_chains(&r, context);
    runner_close(&r);

    r = runner_open(target, model, end, end);
    float *got = mtp_chains(&r, context);
    for (size_t chain = 0, values = (size_t)STEPS * r.dims->vocabulary; chain < CHAINS; chain++)
        runner_assert_close(&r, got + chain * values, expected + chain * values, STEPS, "a chain of drafts");
    free(got);
    free(expected);
    runner_close(&r);
}

/* ---- speculation.json ---- */

/* Goes through the drafts of the golden round, and returns for how many the layer prefers another token. */
static uint32_t draft_as_stored(runner *r, json_object *entry, moraine_token *tokens, uint32_t position,
                                float *logits) {
    assert_int_equal(copy_tokens(golden_field(entry, "drafts"), tokens + position + 1, STEPS), STEPS);
    uint32_t others = 0;
    for (uint32_t step = 0; step < STEPS; step++) {
        mr_span span = mtp_span(r, tokens, position, step);
        runner_mtp_pass(r, &span, 1, logits);
        others += runner_argmax(r, logits) != tokens[position + step + 1];
    }
    return others;
}

/* Decodes the chat's reply with drafts, and returns the rounds that took. `rounds` is what each must be, or
 * NULL. */
static size_t speculate(runner *r, json_object *chat, json_object *rounds, float *logits,
                        size_t *other_drafts) {
    moraine_token truth[MAX_TOKENS], tokens[MAX_TOKENS + STEPS];
    uint32_t known = copy_tokens(golden_field(chat, "prompt_tokens"), truth, MAX_TOKENS);
    uint32_t end = known + copy_tokens(golden_field(chat, "reply_tokens"), truth + known, MAX_TOKENS - known);
    memcpy(tokens, truth, (known + 1) * sizeof *tokens);
    r->backend->ops->state_clear(r->backend, r->states[0]);
    runner_feed(r, r->states[0], tokens, 0, known, PASS_ROWS, NULL);

    size_t vocabulary = r->dims->vocabulary, round = 0;
    for (; known + 1 < end; round++) {
        json_object *entry = rounds ? json_object_array_get_idx(rounds, round) : NULL;
        if (rounds)
            *other_drafts += draft_as_stored(r, entry, tokens, known, logits);
        else
            draft_greedily(r, tokens, known, logits);
        mr_span span = {r->states[0],
                        tokens,
                        known,
                        1 + STEPS,
                        .logits = 1 + STEPS,
                        .speculative = STEPS,
                        .joint_rms = r->joint_rms};
        runner_pass(r, &span, 1, logits);
        uint32_t accepted = 0;
        while (accepted < STEPS && known + 1 + accepted < end &&
               tokens[known + 1 + accepted] == runner_argmax(r, logits + accepted * vocabulary))
            accepted++;
        if (rounds)
            assert_int_equal(accepted, json_object_get_int(golden_field(entry, "accepted")));
        r->backend->ops->state_accept(r->backend, span.state, accepted);
        known += 1 + accepted;
        tokens[known] = runner_argmax(r, logits + accepted * vocabulary);
    }
    assert_memory_equal(tokens, truth, end * sizeof *tokens);
    return round;
}

static bool is_listed(const char *const *names, const char *name) {
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != NULL;
}

void suite_speculation(const suite_target *target, suite_model model, const char *const *chats) {
    runner r = runner_open(target, model, PASS_ROWS, MAX_TOKENS);
    r.joint_rms = true;
    json_object *cases = golden_load("speculation"), *all_chats = golden_load("chats");
    float *logits = runner_logit_rows(&r, 1 + STEPS);
    /* With 8-bit activations a close draft may flip, so the layer drafts for itself and the rounds are
     * counted. */
    bool as_stored = target->tolerance == SUITE_EXACT || suite_without_mtp(model) == SUITE_PICO_BF16;
    size_t taken = 0, stored = 0, other_drafts = 0;
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        const char *name = json_object_get_string(golden_field(entry, "chat"));
        if (!chats || is_listed(chats, name)) {
            json_object *rounds = golden_field(entry, "rounds");
            taken +=
                speculate(&r, golden_case(all_chats, name), as_stored ? rounds : NULL, logits, &other_drafts);
            stored += json_object_array_length(rounds);
        }
    }
    print_message("speculation: %zu rounds against %zu, %zu other drafts\n", taken, stored, other_drafts);
    /* In f32 every draft is the stored one. Rounding flips a close choice of the router in about one row in a
     * hundred, which moves logits by up to 2: enough to turn a draft of "story" that leads by 0.6. */
    assert_in_range(other_drafts, 0, target->tolerance == SUITE_EXACT ? 0 : STEPS * stored / 200);
    assert_in_range(taken, 1, stored + stored / 20);
    free(logits);
    json_object_put(all_chats);
    json_object_put(cases);
    runner_close(&r);
}
