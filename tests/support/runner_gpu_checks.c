/* Checks of what only the GPU back end has: expert and KV placement, compaction of the VRAM pool, the MTP
 * layer's attention window and the indexer's top-k kernel. */
#include "support/runner_gpu.h"

#include "backend/gpu/kernels/args.h"
#include "support/random.h"
#include "support/runner.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { ROUND = 4 }; /* rows of logits that a round makes */

/* One MTP step, then a pass of one committed and two speculative rows, of which one is accepted. Returns the
 * next position. */
static uint32_t run_round(runner *r, mr_state *state, const moraine_token *tokens, uint32_t position,
                          float **logits) {
    mr_span span = {.state = state, .tokens = tokens, .position = position, .rows = 1, .logits = 1};
    runner_mtp_pass(r, &span, 1, *logits);
    span.rows = span.logits = ROUND - 1;
    span.speculative = 2;
    runner_pass(r, &span, 1, *logits + r->dims->vocabulary);
    r->backend->ops->state_accept(r->backend, state, 1);
    *logits += (size_t)ROUND * r->dims->vocabulary;
    return position + 2;
}

static moraine_stats stats_of(const runner_gpu *gpu) {
    moraine_stats stats = {0};
    mr_experts_stats(gpu->experts, &stats);
    return stats;
}

/* ---- Placement ---- */

enum { PLACEMENT_ROUNDS = 4 };

/* The first page's end, the next rounds and the return each swap KV pages if the KV cache is in RAM. */
static float *placed_logits(runner_gpu *gpu, suite_model model, uint32_t count) {
    const uint32_t end = count / MR_PAGE_TOKENS * MR_PAGE_TOKENS - 1, early = end - MR_PAGE_TOKENS - 20;
    suite_target target = runner_gpu_target(gpu);
    runner r = runner_open(&target, model, MR_PAGE_TOKENS, end + MR_DECODE_ROWS);
    mr_state *state = r.states[0];
    moraine_token *tokens = runner_tokens(&r, end + MR_DECODE_ROWS, 1);
    float *logits = runner_logit_rows(&r, PLACEMENT_ROUNDS * ROUND), *next = logits;
    void *checkpoint = allocate(r.backend->saved.checkpoint_bytes, 1);
    assert_int_equal(gpu->needs.checkpoint_bytes, r.backend->saved.checkpoint_bytes);
    assert_int_equal(gpu->needs.page_bytes, r.backend->saved.page_bytes);

    runner_feed(&r, state, tokens, 0, early, MR_PAGE_TOKENS, NULL);
    uint32_t position = run_round(&r, state, tokens, early, &next);
    assert_ok(r.backend->ops->checkpoint_save(r.backend, state, checkpoint, &error));
    runner_feed(&r, state, tokens, position, end - 1, MR_PAGE_TOKENS, NULL);
    run_round(&r, state, tokens, run_round(&r, state, tokens, end - 1, &next), &next);
    assert_int_equal(stats_of(gpu).vram_sequences,
                     runner_gpu_sequence_bytes(gpu, state->capacity) + runner_gpu_sequence_bytes(gpu, 0));
    assert_ok(r.backend->ops->checkpoint_load(r.backend, state, checkpoint, &error));
    run_round(&r, state, tokens, position, &next);

    free(checkpoint);
    free(tokens);
    runner_close(&r);
    return logits;
}

void runner_gpu_check_placement(runner_gpu gpu, suite_model model, uint32_t tokens) {
    float *expected =
        placed_logits(&(runner_gpu){.cached = 1, .pcie_fraction = 1, .kv = gpu.kv}, model, tokens);
    float *got = placed_logits(&gpu, model, tokens);
    runner_assert_same(&(runner){.dims = &runner_model(model)->weights.dims}, got, expected,
                       PLACEMENT_ROUNDS * ROUND, "logits with another placement");
    free(expected);
    free(got);
}

/* ---- Compaction ---- */

void runner_gpu_check_moves(runner_gpu gpu, suite_model model) {
    enum { PROMPT = 12, PAGES = 4, ROUNDS = 3, TOKENS = PROMPT + ROUNDS * ROUND };
    suite_target target = runner_gpu_target(&gpu);
    runner r = runner_open(&target, model, PROMPT, PAGES * MR_PAGE_TOKENS);
    const mr_backend_ops *op = r.backend->ops;
    moraine_token *tokens = runner_tokens(&r, TOKENS, 2);
    float *logits[] = {runner_logit_rows(&r, ROUNDS * ROUND), runner_logit_rows(&r, ROUNDS * ROUND)};
    float *next[] = {logits[0], logits[1]};

    runner_feed(&r, r.states[0], tokens, 0, PROMPT, PROMPT, NULL);
    for (uint32_t position = PROMPT; position < PROMPT + 2 * ROUNDS;)
        position = run_round(&r, r.states[0], tokens, position, &next[0]);

    /* From the top of the pool: the first sequence and its page, the second, and their pages in turn. */
    op->state_free(r.backend, r.states[1]);
    assert_ok(op->state_new(r.backend, &r.states[1], &error));
    for (uint32_t page = 0; page < 2 * PAGES; page++)
        assert_ok(op->state_reserve(r.backend, r.states[page % 2], (page / 2 + 1) * MR_PAGE_TOKENS, &error));
    const uint64_t full = runner_gpu_sequence_bytes(&gpu, PAGES * MR_PAGE_TOKENS);
    runner_feed(&r, r.states[1], tokens, 0, PROMPT, PROMPT, NULL);
    uint32_t position = run_round(&r, r.states[1], tokens, PROMPT, &next[1]);

    op->state_clear(r.backend, r.states[0]); /* pages move */
    assert_int_equal(stats_of(&gpu).vram_sequences, full + runner_gpu_sequence_bytes(&gpu, 0));
    position = run_round(&r, r.states[1], tokens, position, &next[1]);
    op->state_free(r.backend, r.states[0]); /* the other pages and the fixed part move */
    assert_int_equal(stats_of(&gpu).vram_sequences, full);
    assert_ok(op->state_new(r.backend, &r.states[0], &error)); /* which wipes where they were */
    run_round(&r, r.states[1], tokens, position, &next[1]);

    runner_assert_same(&r, logits[1], logits[0], ROUNDS * ROUND, "logits of a moved sequence");
    free(logits[0]);
    free(logits[1]);
    free(tokens);
    runner_close(&r);
}

/* ---- The MTP layer's window ---- */

void runner_gpu_check_window(runner_gpu gpu, suite_model model) {
    enum { TOKENS = MR_MTP_WINDOW + MR_PAGE_TOKENS };
    suite_target target = runner_gpu_target(&gpu);
    runner r = runner_open(&target, model, MR_DECODE_ROWS, TOKENS);
    moraine_token *tokens = runner_tokens(&r, TOKENS, 3);
    float *logits = runner_logit_rows(&r, 1);
    uint8_t *bytes = allocate(r.backend->saved.page_bytes, 1);
    assert_ok(r.backend->ops->state_reserve(r.backend, r.states[0], TOKENS, &error));
    for (uint32_t page = 0; page < TOKENS / MR_PAGE_TOKENS; page++) {
        memset(bytes, page ? 0 : 0xff, r.backend->saved.page_bytes); /* the first is NaN */
        assert_ok(r.backend->ops->page_load(r.backend, r.states[0], page, bytes, &error));
    }
    for (uint32_t position = TOKENS - 1; position >= TOKENS - 2; position--) {
        mr_span span = {.state = r.states[0], .tokens = tokens, .position = position, .rows = 1, .logits = 1};
        runner_mtp_pass(&r, &span, 1, logits);
        assert_int_equal(isfinite(logits[0]) != 0, position == TOKENS - 1);
    }
    free(bytes);
    free(logits);
    free(tokens);
    runner_close(&r);
}

/* ---- Selection ---- */

enum { BEST = 512, MOST_BLOCKS = 262144 };

typedef struct selection {
    float scores[MOST_BLOCKS];
    uint32_t blocks[BEST];
    mr_k_row row;
} selection;

static int descending(const void *left, const void *right) {
    float x = *(const float *)left, y = *(const float *)right;
    return (x < y) - (x > y);
}

static void assert_best_are_listed(const selection *s, uint32_t count) {
    float *sorted = memcpy(allocate(count, sizeof *sorted), s->scores, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, descending);
    const float last = sorted[BEST - 1];
    uint32_t ties = 0, listed = 0;
    for (uint32_t i = 0; i < BEST; i++)
        ties += sorted[i] == last;
    free(sorted);
    for (uint32_t block = 0; block < count; block++) {
        const bool ties_in = s->scores[block] == last && ties > 0;
        ties -= ties_in;
        if (ties_in || s->scores[block] > last)
            assert_int_equal(s->blocks[listed++], block);
    }
}

void runner_gpu_check_selection(void) {
    enum { WORDS = 64 * 1024 / 4 - MR_K_EXCHANGE_BYTES / 4, RUNS = WORDS - MR_K_SELECT_WORDS - BEST };
    static const uint32_t counts[] = {BEST + 1,   2049, 16384, 16385, 40003, RUNS * MR_K_SELECT_RUN,
                                      MOST_BLOCKS};
    static const uint32_t levels[] = {1, 40, 1 << 24}; /* that scores take */
    mr_device *device = NULL;
    mr_address vram = 0;
    assert_ok(runner_gpu_open_device(&device, &error));
    assert_ok(mr_device_alloc(device, sizeof(selection), "scores", &vram, &error));
    mr_stream *stream = mr_stream_new(device);
    selection *s = allocate(1, sizeof *s);
    const mr_k_attention a = {.rows = vram + offsetof(selection, row),
                              .scores = vram,
                              .blocks = vram + offsetof(selection, blocks),
                              .index_heads = 1,
                              .index_blocks = BEST,
                              .max_runs = RUNS};
    uint64_t seed = 4;
    for (size_t i = 0; i < MR_COUNT(counts) * MR_COUNT(levels); i++) {
        const uint32_t count = counts[i / MR_COUNT(levels)], level = levels[i % MR_COUNT(levels)];
        for (uint32_t block = 0; block < MOST_BLOCKS; block++)
            s->scores[block] = block < count ? (float)(random_bits(&seed) % level) : INFINITY;
        s->scores[count - 1] = (float)(level - 1);
        s->row.position = count * MR_INDEX_BLOCK - 1;
        mr_stream_upload(stream, vram, s, sizeof *s);
        mr_stream_launch(stream, mr_device_kernel(device, "indexer_top_k"), (mr_grid){1, 1, 1},
                         MR_K_SELECT_THREADS, sizeof(uint32_t[WORDS]), &a, sizeof a);
        mr_stream_download(stream, s->blocks, a.blocks, sizeof s->blocks);
        mr_stream_sync(stream);
        assert_ok(mr_device_check(device, &error));
        assert_best_are_listed(s, count);
    }
    free(s);
    mr_device_free(device, vram);
    mr_device_close(device);
}
