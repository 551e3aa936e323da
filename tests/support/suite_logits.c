/* The suite's checks of whole passes against transformers. */
#include "format/tokenizer.h"
#include "support/golden.h"
#include "support/metrics.h"
#include "support/runner.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>

#define ROUNDED_BLOCK_SHARE 0.05 /* of the selected blocks may be others */

/* With rounded activations a routing decision flips now and then, so the worst row is not bounded. */
typedef struct model_goldens {
    const char *file, *variant; /* a case's values are under `variant`, or in the case itself */
    double median_row, mean_kl;
} model_goldens;

static const model_goldens goldens[] = {
    [SUITE_PICO] = {"logits", "IQ3_S", 0.5, 1e-3},
    [SUITE_PICO_BF16] = {"logits", "IQ3_S_as_BF16", 0.1, 1e-4},
    [SUITE_RANDOM_A] = {"random_a", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_B] = {"random_b", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_C] = {"random_c", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_D] = {"random_d", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_E] = {"random_e", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_F] = {"random_f", NULL, 0.2, 1e-3}, /* its head, too, takes 8-bit activations */
    [SUITE_RANDOM_G] = {"random_g", NULL, 0.1, 1e-3},
    [SUITE_RANDOM_B | SUITE_ADDED] = {"steered_b", "add", 0.1, 1e-3},
    [SUITE_RANDOM_B | SUITE_PROJECTED] = {"steered_b", "project", 0.1, 1e-3},
    [SUITE_RANDOM_E | SUITE_ADDED] = {"steered_e", "add", 0.1, 1e-3},
    [SUITE_RANDOM_E | SUITE_PROJECTED] = {"steered_e", "project", 0.1, 1e-3},
};

enum { MAX_STORED_ROWS = 1024, MAX_TOKENS = 1024 };

typedef struct error_stats {
    size_t rows;
    double errors[MAX_STORED_ROWS]; /* each row's largest */
    double kl;
    size_t blocks, other_blocks;
} error_stats;

typedef struct prompt_case {
    const char *name;
    json_object *values;
    moraine_token *tokens;
    int32_t *positions;
    size_t token_count, position_count;
} prompt_case;

static json_object *golden_blocks(const prompt_case *prompt, uint32_t layer) {
    char key[32];
    snprintf(key, sizeof key, "blocks_layer_%u", layer);
    return json_object_object_get(prompt->values, key);
}

static bool selects(const mr_dims *dims, uint32_t position) {
    return (position + 1) / MR_INDEX_BLOCK > dims->index_blocks;
}

static void compare_blocks(const runner *r, const prompt_case *prompt, const mr_span *span,
                           json_object *lists, error_stats *t) {
    size_t count = r->dims->index_blocks;
    uint32_t *selected = allocate(span->rows * count, sizeof *selected);
    r->backend->ops->get(r->backend, MR_TAP_BLOCKS, selected);
    for (size_t i = 0; i < prompt->position_count; i++) {
        uint32_t position = (uint32_t)prompt->positions[i];
        if (position < span->position || position >= span->position + span->rows ||
            !selects(r->dims, position))
            continue;
        const uint32_t *got = selected + (position - span->position) * count;
        int32_t *expected = golden_integers(json_object_array_get_idx(lists, i), NULL);
        for (size_t a = 0, b = 0; a < count; a++) {
            assert_true(a == 0 || got[a] > got[a - 1]);
            while (b < count && (uint32_t)expected[b] < got[a])
                b++;
            t->other_blocks += b == count || (uint32_t)expected[b] != got[a];
        }
        t->blocks += count;
        free(expected);
    }
    free(selected);
}

/* A pass by single operations, for the sake of the taps. */
static void pass_with_blocks(runner *r, const prompt_case *prompt, const mr_span *span, error_stats *t) {
    mr_backend *backend = r->backend;
    const mr_backend_ops *op = backend->ops;
    mr_batch batch = runner_batch(r, span, 1);
    assert_ok(op->begin(backend, &batch, NULL, &error));
    op->embed(backend);
    for (uint32_t layer = 0; layer < r->dims->layers; layer++) {
        if (layer == r->dims->ngram_layer)
            op->ngram(backend);
        op->hc_pre(backend, layer, MR_BEFORE_ATTENTION);
        (backend->weights->layers[layer].attends ? op->attention : op->delta)(backend, layer);
        json_object *lists = golden_blocks(prompt, layer);
        if (lists)
            compare_blocks(r, prompt, span, lists, t);
        op->hc_pre(backend, layer, MR_BEFORE_MOE);
        op->moe(backend, layer);
    }
    assert_ok(op->end(backend, &error));
}

static void check_blocks(runner *r, const prompt_case *prompt, uint32_t pass_rows, error_stats *t) {
    bool stored = false;
    for (uint32_t layer = 0; layer < r->dims->layers; layer++)
        stored |= golden_blocks(prompt, layer) != NULL;
    uint32_t end = (uint32_t)prompt->token_count;
    if (!stored || !selects(r->dims, end - 1))
        return;
    mr_span span = {.state = r->states[1], .tokens = prompt->tokens};
    for (; span.position < end; span.position += span.rows) {
        span.rows = MR_MIN(pass_rows, end - span.position);
        pass_with_blocks(r, prompt, &span, t);
    }
    assert_true(t->blocks > 0);
    r->backend->ops->state_clear(r->backend, span.state);
}

static void check_logits(runner *r, const prompt_case *prompt, uint32_t pass_rows, error_stats *t) {
    size_t vocabulary = r->dims->vocabulary;
    float *logits = allocate(prompt->token_count * vocabulary, sizeof *logits);
    runner_feed(r, r->states[0], prompt->tokens, 0, (uint32_t)prompt->token_count, pass_rows, logits);
    r->backend->ops->state_clear(r->backend, r->states[0]);

    size_t values = 0;
    float *stored = golden_floats(golden_field(prompt->values, "logits"), &values);
    assert_int_equal(values, prompt->position_count * vocabulary);
    assert_true(t->rows + prompt->position_count <= MAX_STORED_ROWS);
    for (size_t i = 0; i < prompt->position_count; i++) {
        const float *got = logits + (size_t)prompt->positions[i] * vocabulary;
        double error = largest_difference(got, stored + i * vocabulary, vocabulary);
        if (r->target->tolerance == SUITE_EXACT)
            assert_at_most(error, SUITE_EXACT_LIMIT, "the logits of \"%s\" at %d", prompt->name,
                           prompt->positions[i]);
        t->errors[t->rows++] = error;
        t->kl += kl_divergence(got, stored + i * vocabulary, vocabulary);
    }
    free(stored);
    free(logits);
}

static bool is_chosen(json_object *entry, const char *name) {
    return !name || strcmp(json_object_get_string(golden_field(entry, "name")), name) == 0;
}

void suite_logits(const suite_target *target, suite_model model, const char *prompt, uint32_t pass_rows) {
    const model_goldens *golden = &goldens[model & ~(SUITE_MTP | SUITE_STANDALONE_MTP)];
    json_object *cases = golden_load(golden->file);
    uint32_t longest = 0;
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        uint32_t length = (uint32_t)json_object_array_length(golden_field(entry, "tokens"));
        longest = is_chosen(entry, prompt) ? MR_MAX(longest, length) : longest;
    }
    assert_true(longest > 0);
    pass_rows = pass_rows == SUITE_ALL_ROWS ? longest : pass_rows;

    runner r = runner_open(target, model, pass_rows, longest);
    error_stats t = {0};
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        if (!is_chosen(entry, prompt))
            continue;
        prompt_case one = {.name = json_object_get_string(golden_field(entry, "name")),
                           .values = golden->variant ? golden_field(entry, golden->variant) : entry};
        one.tokens = golden_integers(golden_field(entry, "tokens"), &one.token_count);
        one.positions = golden_integers(golden_field(entry, "positions"), &one.position_count);
        check_logits(&r, &one, pass_rows, &t);
        check_blocks(&r, &one, pass_rows, &t);
        free(one.positions);
        free(one.tokens);
    }
    runner_close(&r);
    json_object_put(cases);

    double median_row = median(t.errors, t.rows);
    double mean_kl = t.kl / (double)t.rows;
    print_message("%s %s, %u rows a pass: median row %.2g, mean KL %.2g, %zu of %zu blocks differ\n",
                  golden->file, golden->variant ? golden->variant : "", pass_rows, median_row, mean_kl,
                  t.other_blocks, t.blocks);
    assert_at_most(median_row, golden->median_row, "the median row's error");
    assert_at_most(mean_kl, golden->mean_kl, "the mean KL divergence");
    assert_at_most((double)t.other_blocks,
                   target->tolerance == SUITE_EXACT ? 0 : ROUNDED_BLOCK_SHARE * (double)t.blocks,
                   "blocks that differ");
}

const char *const suite_short_chats[] = {"hello", "sum", "capital", NULL};

enum { CHAT_PASS_ROWS = 256 };

/* Fed the reply, the model must rank each next token of it first. That is greedy decoding. */
static void check_reply(runner *r, const char *name, const moraine_token *tokens, size_t prompt_count,
                        size_t reply_count, float *logits) {
    uint32_t last_chunk = ((uint32_t)prompt_count - 1) / CHAT_PASS_ROWS * CHAT_PASS_ROWS;
    runner_feed(r, r->states[0], tokens, 0, last_chunk, CHAT_PASS_ROWS, NULL);
    mr_span span = {.state = r->states[0], .tokens = tokens, .position = last_chunk, .logits = 1};
    for (uint32_t next = (uint32_t)prompt_count; next < prompt_count + reply_count; span.position = next++) {
        span.rows = next - span.position;
        runner_pass(r, &span, 1, logits);
        moraine_token best = runner_argmax(r, logits);
        if (best != tokens[next])
            fail_with("token %zu of the reply \"%s\" is %d, not %d", next - prompt_count, name, best,
                      tokens[next]);
    }
    r->backend->ops->state_clear(r->backend, r->states[0]);
}

static void check_chat(runner *r, json_object *chat, float *logits) {
    const char *name = json_object_get_string(golden_field(chat, "name"));
    size_t prompt_count = 0;
    size_t reply_count = 0;
    moraine_token *prompt = golden_integers(golden_field(chat, "prompt_tokens"), &prompt_count);
    moraine_token *reply = golden_integers(golden_field(chat, "reply_tokens"), &reply_count);
    moraine_token tokens[MAX_TOKENS];
    assert_true(prompt_count + reply_count <= MAX_TOKENS);
    memcpy(tokens, prompt, prompt_count * sizeof *tokens);
    memcpy(tokens + prompt_count, reply, reply_count * sizeof *tokens);
    free(prompt);
    free(reply);
    check_reply(r, name, tokens, prompt_count, reply_count, logits);
}

void suite_replies(const suite_target *target, suite_model model, const char *const *chats) {
    runner r = runner_open(target, model, CHAT_PASS_ROWS, MAX_TOKENS);
    json_object *cases = golden_load("chats");
    float *logits = allocate(r.dims->vocabulary, sizeof *logits);
    for (size_t i = 0; chats ? chats[i] != NULL : i < json_object_array_length(cases); i++)
        check_chat(&r, chats ? golden_case(cases, chats[i]) : json_object_array_get_idx(cases, i), logits);
    free(logits);
    json_object_put(cases);
    runner_close(&r);
}

static void append(const mr_tokenizer *tokenizer, const char *text, moraine_tokens *tokens) {
    assert_ok(mr_tokenizer_encode(tokenizer, text, strlen(text), true, tokens, &error));
}

/* The filler is that of tools/pico/chat_cases.py. */
void suite_recall(const suite_target *target, uint32_t distance) {
    static const char *const things[] = {"key", "map", "ball", "stone", "book", "bell", "hat"};
    static const char *const places[] = {"forest", "village", "castle", "garden", "cave"};
    mr_tokenizer *tokenizer;
    assert_ok(mr_tokenizer_new(runner_model(SUITE_PICO)->gguf, &tokenizer, &error));
    moraine_tokens tokens = {0};
    append(tokenizer, "<|im_start|>user\nThe code for boat is 60417.", &tokens);
    for (size_t day = 1, end = tokens.count + distance; tokens.count < end; day++) {
        char line[128];
        snprintf(line, sizeof line, " On day %zu, Tom found a %s near the %s.", day,
                 things[day % MR_COUNT(things)], places[day % MR_COUNT(places)]);
        append(tokenizer, line, &tokens);
    }
    append(tokenizer,
           "\n\nWhat is the code for boat?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
           &tokens);
    size_t prompt_count = tokens.count;
    append(tokenizer, "The code for boat is 60417.<|im_end|>", &tokens);
    mr_tokenizer_free(tokenizer);

    runner r = runner_open(target, SUITE_PICO, CHAT_PASS_ROWS, (uint32_t)tokens.count);
    float *logits = runner_logit_rows(&r, 1);
    check_reply(&r, "recall", tokens.ids, prompt_count, tokens.count - prompt_count, logits);
    free(logits);
    free(tokens.ids);
    runner_close(&r);
}
