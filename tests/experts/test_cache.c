/* The expert cache at work, with the built-in model on the simulated GPU. Where every miss crosses PCIe, the
 * GPU computes every expert, and logits must have the same bits as with all of them in VRAM. */
#include "experts/internal.h"
#include "model/forward.h"
#include "sim/sim.h"
#include "support/contains.h"
#include "support/runner.h"
#include "support/runner_gpu.h"

#include <unistd.h>

enum {
    PROMPT = 12, /* rows, which is too many for a decode pass */
    TOKENS = 40,
    CONTEXT = 16384, /* KV takes far more VRAM than the experts */
    HANG_SECONDS = 600,
};

static const runner_gpu ALL_CACHED = {.cached = 1, .pcie_fraction = 1};
static const runner_gpu TIGHT = {.cached = 1, .in_ram = 1, .pcie_fraction = 1, .tight = true};

typedef struct fixture {
    runner_gpu gpu;
    suite_target target;
    runner runner;
    moraine_token *tokens;
    float *logits; /* a row for each token */
} fixture;

static fixture *open_model(runner_gpu gpu, suite_model model) {
    mr_sim_install(&(mr_sim_config){0});
    fixture *f = allocate(1, sizeof *f);
    f->gpu = gpu;
    f->target = runner_gpu_target(&f->gpu);
    f->runner = runner_open(&f->target, model, PROMPT, CONTEXT);
    f->tokens = runner_tokens(&f->runner, TOKENS, 1);
    f->logits = allocate((size_t)TOKENS * f->runner.dims->vocabulary, sizeof *f->logits);
    return f;
}

static fixture *open_fixture(runner_gpu gpu) {
    return open_model(gpu, SUITE_PICO);
}

static void assert_nothing_is_held(void) {
    assert_int_equal(mr_sim_count().vram_bytes, 0);
    assert_int_equal(mr_sim_count().pinned_bytes, 0);
}

/* Returns the logits, to free. */
static float *close_fixture(fixture *f) {
    float *logits = f->logits;
    runner_close(&f->runner);
    free(f->tokens);
    free(f);
    assert_nothing_is_held();
    return logits;
}

/* Closes it, and frees `expected`. */
static void close_with_logits(fixture *f, float *expected) {
    assert_memory_equal(f->logits, expected, sizeof(float) * TOKENS * f->runner.dims->vocabulary);
    free(expected);
    free(close_fixture(f));
}

static void feed(fixture *f, uint32_t first, uint32_t end, uint32_t pass_rows) {
    runner_feed(&f->runner, f->runner.states[0], f->tokens, first, end, pass_rows,
                f->logits + (size_t)first * f->runner.dims->vocabulary);
}

/* A pass without logits, which may fail. */
static moraine_status try_pass(fixture *f, uint32_t position, uint32_t rows, moraine_error *error) {
    mr_span span = {.state = f->runner.states[0], .tokens = f->tokens, .position = position, .rows = rows};
    mr_batch batch = runner_batch(&f->runner, &span, 1);
    return mr_forward(f->runner.backend, &batch, error);
}

static moraine_stats stats_of(const fixture *f) {
    moraine_stats stats = {0};
    mr_experts_stats(f->gpu.experts, &stats);
    return stats;
}

static uint32_t settled_experts(const fixture *f) {
    assert_ok(mr_experts_settle(f->gpu.experts, &error));
    return stats_of(f).experts_in_vram;
}

static void a_captured_pass_is_one_graph_launch(void **state) {
    (void)state;
    const runner_gpu placements[] = {
        ALL_CACHED, {.in_ram = 1, .pcie_fraction = 0}, {.in_ram = 1, .pcie_fraction = 0.5f}};
    for (size_t i = 0; i < MR_COUNT(placements); i++) {
        fixture *f = open_fixture(placements[i]);
        feed(f, 0, 4, 3); /* captures passes of 3 rows and of 1 */
        for (uint32_t position = 4, rows = 1; position < 12; position += rows, rows = 4 - rows) {
            mr_sim_counts before = mr_sim_count();
            uint64_t on_cpu = stats_of(f).misses_on_cpu;
            feed(f, position, position + rows, rows);
            assert_int_equal(mr_sim_count().replays, before.replays + 1);
            assert_int_equal(mr_sim_count().launches, before.launches);
            assert_int_equal(mr_sim_count().uploaded_bytes, before.uploaded_bytes);
            assert_int_equal(stats_of(f).misses_on_cpu > on_cpu, placements[i].pcie_fraction < 1);
        }
        free(close_fixture(f));
    }
}

/* Reads one token over and over, and returns the share of hits. */
static double repeat_a_token(fixture *f, uint32_t first, uint32_t end) {
    moraine_stats before = stats_of(f);
    for (uint32_t position = first; position < end; position++)
        f->tokens[position] = f->tokens[0];
    feed(f, first, end, 1);
    uint64_t hits = stats_of(f).expert_hits - before.expert_hits;
    uint64_t picks = hits + stats_of(f).expert_misses - before.expert_misses;
    assert_int_equal(picks, (end - first) * f->runner.dims->layers * f->runner.dims->experts_used);
    return (double)hits / (double)picks;
}

static void the_cache_learns_while_logits_stay_the_same(void **state) {
    (void)state;
    enum { WINDOW = 4, REPEATS = TOKENS - MR_DECODE_ROWS };
    fixture *f = open_fixture(ALL_CACHED);
    assert_true(repeat_a_token(f, 0, REPEATS) == 1);
    feed(f, REPEATS, TOKENS, MR_DECODE_ROWS);
    float *expected = close_fixture(f);

    f = open_fixture((runner_gpu){.cached = 0.25f, .in_ram = 1, .pcie_fraction = 1});
    uint32_t slots = stats_of(f).experts_in_vram;
    double early = repeat_a_token(f, 0, WINDOW);
    repeat_a_token(f, WINDOW, REPEATS - WINDOW);
    double late = repeat_a_token(f, REPEATS - WINDOW, REPEATS);
    print_message("hit rate from %.2f to %.2f\n", early, late);
    assert_true(late > early + 0.25);
    assert_true(stats_of(f).expert_swaps > 0);
    feed(f, REPEATS, TOKENS, MR_DECODE_ROWS); /* other tokens, which want the experts that left */
    assert_int_equal(settled_experts(f), slots);
    close_with_logits(f, expected);
}

static void experts_that_cross_pcie_stay_without_a_second_copy(void **state) {
    (void)state;
    enum { RUN = 5 }; /* of one token, which its experts must be kept for */
    float *expected = NULL;
    for (int tiered = 0; tiered < 2; tiered++) {
        fixture *f =
            open_fixture(tiered ? (runner_gpu){.cached = 0.6f, .in_ram = 1, .pcie_fraction = 1} : ALL_CACHED);
        const uint32_t slots = stats_of(f).experts_in_vram;
        uint64_t kept = 0;
        for (uint32_t position = 0; position < TOKENS; position++) {
            f->tokens[position] = f->tokens[position - position % RUN];
            const uint64_t swaps = stats_of(f).expert_swaps, uploaded = mr_sim_count().uploaded_bytes;
            feed(f, position, position + 1, 1);
            mr_stream_sync(f->gpu.experts->copies);
            if (mr_sim_count().uploaded_bytes == uploaded)
                kept += stats_of(f).expert_swaps - swaps;
        }
        print_message("%llu experts kept\n", (unsigned long long)kept);
        assert_int_equal(kept > 0, tiered);
        assert_int_equal(settled_experts(f), slots);
        if (tiered)
            close_with_logits(f, expected);
        else
            expected = close_fixture(f);
    }
}

/* The second prompt repeats the first, and no decode pass comes between, so no swap does. */
static void experts_that_cross_pcie_in_prefill_stay_for_the_next_pass(void **state) {
    (void)state;
    float *expected = NULL;
    for (int tiered = 0; tiered < 2; tiered++) {
        fixture *f =
            open_fixture(tiered ? (runner_gpu){.cached = 0.5f, .in_ram = 1, .pcie_fraction = 1} : ALL_CACHED);
        const uint32_t slots = stats_of(f).experts_in_vram;
        for (uint32_t position = 0; position < TOKENS; position++)
            f->tokens[position] = f->tokens[0];
        feed(f, 0, 3 * PROMPT, PROMPT);
        assert_int_equal(stats_of(f).expert_swaps > 0, tiered);
        assert_int_equal(stats_of(f).experts_in_vram, slots);
        const double hits = repeat_a_token(f, 3 * PROMPT, 3 * PROMPT + 1);
        print_message("the first token after the prompt has a hit rate of %.2f\n", hits);
        assert_true(hits > 0.75);
        if (tiered)
            close_with_logits(f, expected);
        else
            expected = close_fixture(f);
    }
}

/* Of a prompt, four single tokens, and another prompt. */
static float *undisturbed_logits(void) {
    fixture *f = open_fixture(ALL_CACHED);
    feed(f, 0, PROMPT, PROMPT);
    feed(f, PROMPT, PROMPT + 4, 1);
    feed(f, PROMPT + 4, 2 * PROMPT + 4, PROMPT);
    return close_fixture(f);
}

static void reserve_both_contexts(fixture *f) {
    for (size_t i = 0; i < MR_COUNT(f->runner.states); i++)
        assert_ok(
            f->runner.backend->ops->state_reserve(f->runner.backend, f->runner.states[i], CONTEXT, &error));
}

/* Adds a third sequence in place of the second's pages, and grows it until the pool has not a page left. */
static mr_state *exhaust_the_pool(fixture *f) {
    mr_backend *backend = f->runner.backend;
    mr_state *extra = NULL;
    backend->ops->state_clear(backend, f->runner.states[1]);
    assert_ok(backend->ops->state_new(backend, &extra, &error));
    moraine_status status = MORAINE_OK;
    while (status == MORAINE_OK)
        status = backend->ops->state_reserve(backend, extra, extra->capacity + 1, NULL);
    assert_int_equal(status, MORAINE_ERROR_MEMORY);
    return extra;
}

static void pool_allocations_evict_experts_and_settling_brings_them_back(void **state) {
    (void)state;
    float *expected = undisturbed_logits();
    fixture *f = open_fixture(TIGHT);
    const uint32_t all = f->runner.dims->layers * f->runner.dims->experts;
    assert_int_equal(stats_of(f).experts_in_vram, all);
    reserve_both_contexts(f);
    uint32_t room = settled_experts(f);

    feed(f, 0, PROMPT, PROMPT);
    assert_true(stats_of(f).experts_in_vram < room);
    assert_int_equal(settled_experts(f), room);
    feed(f, PROMPT, PROMPT + 1, 1);

    mr_state *extra = exhaust_the_pool(f);
    uint64_t misses = stats_of(f).expert_misses;
    assert_true(settled_experts(f) < room / 2);
    feed(f, PROMPT + 1, PROMPT + 3, 1);
    assert_true(stats_of(f).expert_misses > misses);

    f->runner.backend->ops->state_free(f->runner.backend, extra);
    assert_int_equal(settled_experts(f), all);
    misses = stats_of(f).expert_misses;
    feed(f, PROMPT + 3, PROMPT + 4, 1);
    assert_int_equal(stats_of(f).expert_misses, misses);
    feed(f, PROMPT + 4, 2 * PROMPT + 4, PROMPT);
    close_with_logits(f, expected);
}

static void assert_refused(moraine_status status, const moraine_error *error, const char *what) {
    assert_int_equal(status, MORAINE_ERROR_MEMORY);
    assert_contains(error->message, what);
    assert_contains(error->message, "MiB of VRAM");
    assert_contains(error->message, "--vram");
}

static void a_refused_pool_allocation_changes_nothing(void **state) {
    (void)state;
    float *expected = undisturbed_logits();
    fixture *f = open_fixture(TIGHT);
    mr_backend *backend = f->runner.backend;
    const mr_backend_ops *op = backend->ops;
    reserve_both_contexts(f);
    uint32_t room = settled_experts(f);
    feed(f, 0, PROMPT, PROMPT);
    feed(f, PROMPT, PROMPT + 4, 1);

    mr_state *extra = exhaust_the_pool(f), *another = NULL;
    const uint32_t most = extra->capacity;
    moraine_error refusal;
    assert_refused(op->state_new(backend, &another, &refusal), &refusal, "a sequence");
    assert_null(another);
    assert_refused(try_pass(f, PROMPT + 4, PROMPT, &refusal), &refusal, "a prompt");

    /* The pages that it got before the refusal go back. */
    op->state_clear(backend, extra);
    assert_refused(op->state_reserve(backend, extra, CONTEXT, &refusal), &refusal, "a longer context");
    assert_int_equal(extra->capacity, 0);
    assert_ok(op->state_reserve(backend, extra, most, &error));

    op->state_free(backend, extra);
    reserve_both_contexts(f);
    assert_int_equal(settled_experts(f), room);
    feed(f, PROMPT + 4, 2 * PROMPT + 4, PROMPT);
    close_with_logits(f, expected);
}

/* What the CPU takes does not cross PCIe. */
static void the_cpu_takes_its_share_of_prefill(void **state) {
    (void)state;
    uint64_t uploaded[3];
    for (size_t i = 0; i < MR_COUNT(uploaded); i++) {
        mr_sim_install(&(mr_sim_config){0});
        runner_gpu gpu = {.in_ram = 1, .pcie_fraction = 0.5f * (float)i};
        suite_target target = runner_gpu_target(&gpu);
        suite_logits(&target, SUITE_PICO, "short", SUITE_ALL_ROWS);
        uploaded[i] = mr_sim_count().uploaded_bytes;
    }
    assert_in_range(uploaded[1], uploaded[0] + 1, uploaded[2] - 1);
}

/* Fails the nth kernel of a second pass, if n is not 0. Returns how many ran. */
static uint64_t fault_in_pass(uint32_t rows, uint64_t nth) {
    fixture *f = open_fixture((runner_gpu){.in_ram = 1, .pcie_fraction = 0.5f});
    assert_ok(try_pass(f, 0, 1, &error));
    uint64_t before = mr_sim_count().kernels_run;
    mr_sim_fail_launch(nth);
    moraine_error fault = {0};
    assert_int_equal(try_pass(f, 1, rows, &fault), nth ? MORAINE_ERROR_DEVICE : MORAINE_OK);
    uint64_t kernels = mr_sim_count().kernels_run - before;
    if (nth) {
        assert_contains(fault.message, "GPU");
        assert_int_equal(try_pass(f, 1, 1, NULL), MORAINE_ERROR_DEVICE);
        assert_int_equal(mr_experts_settle(f->gpu.experts, NULL), MORAINE_ERROR_DEVICE);
    }
    free(close_fixture(f));
    return kernels;
}

static void a_fault_in_a_decode_pass_is_an_error(void **state) {
    (void)state;
    uint64_t kernels = fault_in_pass(1, 0);
    for (uint64_t nth = 1; nth < kernels; nth += 2)
        fault_in_pass(1, nth);
    fault_in_pass(1, kernels);
}

/* How many kernels prefill runs depends on when its uploads finish, so only its first half is tried. */
static void a_fault_in_prefill_is_an_error(void **state) {
    (void)state;
    uint64_t kernels = fault_in_pass(PROMPT, 0);
    for (uint64_t nth = 1; nth < kernels / 2; nth += 4)
        fault_in_pass(PROMPT, nth);
}

/* With experts in VRAM, in RAM and on disk, which takes every kind of buffer. */
static void no_failed_allocation_leaks(void **state) {
    (void)state;
    const runner_gpu tiers = {.cached = 0.25f, .in_ram = 0.25f, .pcie_fraction = -1};
    fixture *f = open_fixture(tiers);
    const uint64_t allocations = mr_sim_count().allocations;
    assert_true(allocations > 0);
    feed(f, 0, PROMPT + 1, PROMPT);
    assert_int_equal(mr_sim_count().allocations, allocations); /* so none can fail in a pass */
    free(close_fixture(f));

    for (uint64_t nth = 1; nth <= allocations; nth++) {
        mr_sim_install(&(mr_sim_config){0});
        mr_sim_fail_allocation(nth);
        runner_gpu gpu = tiers;
        mr_backend *backend = NULL;
        moraine_error failure = {0};
        assert_int_equal(runner_gpu_target(&gpu).open(&gpu, &runner_model(SUITE_PICO)->weights, PROMPT,
                                                      CONTEXT, &backend, &failure),
                         MORAINE_ERROR_MEMORY);
        assert_contains(failure.message, "RAM");
        assert_nothing_is_held();
        mr_thread_pool_free(gpu.pool);
        mr_device_close(gpu.device);
    }
}

/* Returns the calls that the profile has. */
static uint64_t profile_passes(fixture *f, uint32_t first, uint32_t end, uint32_t pass_rows) {
    mr_profile profile = {0};
    f->runner.backend->profile = &profile;
    double start = mr_seconds();
    feed(f, first, end, pass_rows);
    double elapsed = mr_seconds() - start, total = 0;
    f->runner.backend->profile = NULL;

    uint64_t calls = 0;
    const moraine_timing *timings = profile.timings;
    for (size_t i = 0; i < profile.count; i++) {
        assert_true(timings[i].calls > 0 && timings[i].seconds >= 0);
        calls += timings[i].calls;
        total += timings[i].seconds;
    }
    assert_at_most(total, elapsed, "the sum of the timings");
    static const char *const words[] = {"hc ", "DeltaNet", "attention", "experts", "n-gram", "logits"};
    for (size_t word = 0; word < MR_COUNT(words); word++) {
        size_t i = 0;
        while (i < profile.count && !(strstr(timings[i].name, words[word]) && timings[i].seconds > 0))
            i++;
        if (i == profile.count)
            fail_with("passes of %u rows have no timing for \"%s\"", pass_rows, words[word]);
    }
    return calls;
}

static void profiles_name_the_time_of_prefill_and_decode(void **state) {
    (void)state;
    float *expected = undisturbed_logits();
    fixture *f = open_fixture(ALL_CACHED);
    profile_passes(f, 0, PROMPT, PROMPT);
    uint64_t while_capturing = profile_passes(f, PROMPT, PROMPT + 1, 1);
    feed(f, PROMPT + 1, PROMPT + 2, 1);
    assert_int_equal(profile_passes(f, PROMPT + 2, PROMPT + 4, 1), 2 * while_capturing);
    feed(f, PROMPT + 4, 2 * PROMPT + 4, PROMPT);
    close_with_logits(f, expected);
}

static void no_swap_sends_an_expert_to_the_disk(void **state) {
    (void)state;
    fixture *f = open_fixture((runner_gpu){.cached = 0.5f, .in_ram = 0.8f, .pcie_fraction = 1});
    repeat_a_token(f, 0, TOKENS);
    assert_true(stats_of(f).expert_swaps > 0);
    assert_int_equal(mr_sim_count().replays,
                     TOKENS); /* with one on the disk, passes would be in eager mode */
    free(close_fixture(f));
}

static void a_draft_is_one_graph_and_its_head_and_no_hit_or_miss(void **state) {
    (void)state;
    fixture *f =
        open_model((runner_gpu){.cached = 0.25f, .in_ram = 1, .pcie_fraction = 0}, SUITE_PICO | SUITE_MTP);
    feed(f, 0, 2, 2);
    const moraine_stats before = stats_of(f);
    for (uint32_t position = 2; position < 5; position++) {
        const mr_sim_counts counts = mr_sim_count();
        mr_span span = {f->runner.states[0], f->tokens,   position,
                        .rows = 1,           .logits = 1, .chained = position > 2};
        runner_mtp_pass(&f->runner, &span, 1, f->logits);
        assert_int_equal(mr_sim_count().replays, counts.replays + 1);
        /* The head, whose rows vary, the report, the saved streams, and perhaps the experts' table. */
        assert_in_range(mr_sim_count().launches, counts.launches + 3, counts.launches + 4);
    }
    assert_int_equal(stats_of(f).expert_hits, before.expert_hits);
    assert_int_equal(stats_of(f).expert_misses, before.expert_misses);
    free(close_fixture(f));
}

/* Of one pass of `rows` rows from the start of a sequence. */
static uint64_t bytes_read(runner_gpu gpu, uint32_t rows, uint32_t *expert_bytes) {
    fixture *f = open_fixture(gpu);
    feed(f, 0, rows, rows);
    const uint64_t bytes = stats_of(f).decode_vram_bytes;
    for (uint32_t layer = 0; expert_bytes && layer < f->runner.dims->layers; layer++)
        *expert_bytes += f->runner.dims->experts_used * mr_bytes_in_layer(f->runner.backend->weights, layer);
    free(close_fixture(f));
    return bytes;
}

static void a_pass_reads_its_dense_weights_and_each_cached_expert_once(void **state) {
    (void)state;
    const runner_gpu uncached = {.in_ram = 1, .pcie_fraction = 1};
    uint32_t experts = 0;
    const uint64_t dense = bytes_read(uncached, 1, &experts), dense_8 = bytes_read(uncached, 8, NULL);
    assert_int_equal(bytes_read(ALL_CACHED, 1, NULL), dense + experts);
    assert_in_range(dense_8, dense + 1, dense + dense / 8); /* only attention reads more */
    assert_in_range(bytes_read(ALL_CACHED, 8, NULL) - dense_8, experts + 1, 8 * experts - 1);
}

static void tiers_and_stats_tell_where_experts_are(void **state) {
    (void)state;
    fixture *f = open_fixture((runner_gpu){.cached = 0.25f, .in_ram = 0.25f, .pcie_fraction = 0});
    const mr_weights *weights = f->runner.backend->weights;
    uint8_t *tiers = allocate(mr_expert_total(weights), 1);
    uint64_t counts[3] = {0}, vram = 0;
    mr_experts_tiers(f->gpu.experts, tiers);
    for (uint32_t expert = 0; expert < mr_expert_total(weights); expert++) {
        counts[tiers[expert]]++;
        vram += tiers[expert] == MORAINE_TIER_VRAM ? mr_bytes_of_expert(weights, expert) : 0;
    }
    assert_int_equal(counts[MORAINE_TIER_VRAM], stats_of(f).experts_in_vram);
    assert_int_equal(vram, stats_of(f).vram_experts);
    assert_in_range(counts[MORAINE_TIER_RAM], 1, counts[MORAINE_TIER_DISK]);
    assert_int_equal(stats_of(f).expert_file_reads, 0);
    feed(f, 0, 1, 1);
    assert_in_range(stats_of(f).expert_file_reads, 1, stats_of(f).expert_misses + stats_of(f).expert_swaps);
    free(tiers);
    free(close_fixture(f));
}

/* The prefix cache's files hold these formats, so a change needs a new version. */
static void saved_formats_are_those_of_version_1(void **state) {
    (void)state;
    for (uint32_t drafts = 0; drafts < 2; drafts++) {
        for (moraine_kv kv = MORAINE_KV_F16; kv <= MORAINE_KV_INT8; kv++) {
            fixture *f = open_model((runner_gpu){.kv = kv, .kv_resident = drafts * 512}, drafts * SUITE_MTP);
            const mr_dims *d = f->runner.dims;
            const mr_saved_format *format = &f->runner.backend->saved;
            const uint64_t delta = d->value_heads * 128 * 128 + 3 * 128 * (2 * d->key_heads + d->value_heads);
            const uint64_t kv_entries = (d->attention_layers + drafts) * d->kv_heads * 256ULL;
            assert_int_equal(format->layout, 0x47010000 + 256 * drafts + kv);
            assert_int_equal(format->checkpoint_bytes,
                             4 * (d->delta_layers * delta + d->attention_layers * 384ULL +
                                  (9ULL + drafts) * 4 * d->hidden_size));
            assert_int_equal(format->page_bytes,
                             kv_entries * (kv ? 528 : 1024) + d->attention_layers * 16384ULL);
            free(close_fixture(f));
        }
    }
}

static void impossible_passes_and_pages_are_refused(void **state) {
    (void)state;
    fixture *f = open_fixture(ALL_CACHED);
    mr_backend *backend = f->runner.backend;
    mr_batch batch = runner_batch(&f->runner, &(mr_span){f->runner.states[0], f->tokens, .rows = 1}, 1);
    mr_segment segment = batch.segments[0];
    batch.segments = &segment;
    moraine_error refusal;
    segment.speculative = 1;
    assert_int_equal(mr_forward(backend, &batch, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_contains(refusal.message, "speculative");
    segment.speculative = 0;
    segment.position = MR_PAGE_TOKENS;
    assert_int_equal(mr_forward(backend, &batch, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_contains(refusal.message, "reserved");
    batch.draft = true;
    assert_int_equal(mr_forward(backend, &batch, &refusal), MORAINE_ERROR_ARGUMENT);
    assert_contains(refusal.message, "MTP layer");
    assert_int_equal(backend->ops->page_save(backend, segment.state, 1, NULL, NULL), MORAINE_ERROR_ARGUMENT);
    free(close_fixture(f));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_captured_pass_is_one_graph_launch),
        cmocka_unit_test(the_cache_learns_while_logits_stay_the_same),
        cmocka_unit_test(no_swap_sends_an_expert_to_the_disk),
        cmocka_unit_test(pool_allocations_evict_experts_and_settling_brings_them_back),
        cmocka_unit_test(a_refused_pool_allocation_changes_nothing),
        cmocka_unit_test(the_cpu_takes_its_share_of_prefill),
        cmocka_unit_test(a_fault_in_a_decode_pass_is_an_error),
        cmocka_unit_test(a_fault_in_prefill_is_an_error),
        cmocka_unit_test(no_failed_allocation_leaks),
        cmocka_unit_test(profiles_name_the_time_of_prefill_and_decode),
        cmocka_unit_test(a_draft_is_one_graph_and_its_head_and_no_hit_or_miss),
        cmocka_unit_test(a_pass_reads_its_dense_weights_and_each_cached_expert_once),
        cmocka_unit_test(experts_that_cross_pcie_stay_without_a_second_copy),
        cmocka_unit_test(experts_that_cross_pcie_in_prefill_stay_for_the_next_pass),
        cmocka_unit_test(tiers_and_stats_tell_where_experts_are),
        cmocka_unit_test(saved_formats_are_those_of_version_1),
        cmocka_unit_test(impossible_passes_and_pages_are_refused),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    alarm(HANG_SECONDS);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
