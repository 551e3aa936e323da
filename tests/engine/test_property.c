/* Whatever requests, edits, cancellations and failures come together, every token is chosen from exactly the
 * logits that one sequence, read alone from its start, gives. The model is noise, where no drift hides behind
 * a wide margin. A prefill of 8 keeps every row on the decode kernels, which alone promise this.
 *
 *   test_property                         the CPU, and a short form on the simulated GPU
 *   test_property DEVICE REQUESTS [SEED]  that many requests in each setting, on cpu or on a real GPU, such
 * as 0
 */
#include "base/hash.h"
#include "engine/job.h"
#include "experts/internal.h"
#include "sim/sim.h"
#include "spy.h"
#include "support/random.h"
#include "support/scratch.h"
#include "support/testing.h"

#include <stdio.h>

enum { CONTEXT = 1024, CLIENTS = 6, HISTORIES = 5, LONGEST_ANSWER = 24, MASK_WORDS = 8 };

typedef struct setting {
    uint32_t requests, longest_message;
    moraine_options options;
    bool tight; /* there is room for one full sequence only */
    bool restarts;
} setting;

typedef struct history {
    moraine_token tokens[CONTEXT + 1];
    uint32_t count;
} history;

typedef struct client {
    moraine_job *job;
    history text; /* the prompt, then the answer */
    uint32_t prompt_count, max_new, cancel_at;
    moraine_sampling sampling;
    uint32_t period; /* if set, the answer must mostly repeat itself at this distance, so that drafts pass */
    uint64_t mask[MASK_WORDS];
    uint64_t logits[LONGEST_ANSWER]; /* hashes */
    history *topic;
} client;

static struct {
    const char *device;
    uint32_t requests;
    uint64_t seed;
} asked = {.seed = 1};

static moraine_model *model;
static uint32_t vocabulary;
static moraine_engine *engine;
static uint64_t random_state;
static history topics[HISTORIES];
static struct { size_t tokens, reused, drafts, accepted, together; } totals;

static uint32_t below(uint32_t limit) {
    return (uint32_t)(random_bits(&random_state) % limit);
}

static void open_model(const char *variant, const char *draft_variant) {
    moraine_model_close(model);
    assert_true(run_tool("random_model.py", variant, scratch_path(variant)));
    assert_ok(moraine_model_open(scratch_path(variant), &model, &error));
    assert_true(run_tool("random_model.py", draft_variant, scratch_path(draft_variant)));
    assert_ok(moraine_model_add_draft(model, scratch_path(draft_variant), &error));
    vocabulary = moraine_model_describe(model)->vocabulary;
}

static void open_engine(const setting *s) {
    moraine_options options = s->options;
    options.size = sizeof options;
    options.threads = 1;
    options.max_context = CONTEXT;
    options.prefill = MR_DECODE_ROWS;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    if (s->tight)
        engine->plan.sequence_room = mr_plan_sequence(&engine->plan, CONTEXT) + engine->plan.sequence_base;
    for (uint32_t i = 0; options.limit_experts && i < engine->gpus.stages[0].experts->vram.slot_count; i++)
        engine->gpus.stages[0].experts->vram.slots[i].locked = true;
    spy_on(engine);
}

/* ---- Clients ---- */

static const uint64_t *allowed_at(client *c, uint32_t position) {
    if (!c->period || position < c->period || mr_random_at(c->sampling.seed, position) % 9 == 0)
        return NULL;
    const moraine_token token = c->text.tokens[position - c->period];
    memset(c->mask, 0, sizeof c->mask);
    c->mask[token / 64] = 1ULL << token % 64;
    return c->mask;
}

static const uint64_t *allowed(void *user) {
    return allowed_at(user, ((client *)user)->text.count);
}

static void on_logits(void *user, const float *logits) {
    client *c = user;
    c->logits[c->text.count - c->prompt_count] = mr_hash_bytes(logits, vocabulary * sizeof *logits);
}

static bool on_token(void *user, moraine_token token) {
    client *c = user;
    c->text.tokens[c->text.count++] = token;
    return c->text.count - c->prompt_count != c->cancel_at;
}

/* A follow-up, a repetition, an edit, a branch from another topic, or something new. */
static void compose(history *text, const history *topic, uint32_t longest) {
    const uint32_t kind = below(8);
    *text = kind == 0 ? topics[below(HISTORIES)] : *topic;
    if (text->count > CONTEXT - longest - 2 * LONGEST_ANSWER || kind == 1)
        text->count = below(2) * below(text->count / 2 + 1);
    else if (kind <= 3)
        text->count -= below(MR_MIN(text->count, kind == 2 ? LONGEST_ANSWER : CONTEXT) + 1);
    const uint32_t added = kind == 2 && text->count ? 0 : 1 + below(below(3) ? MR_MIN(longest, 12) : longest);
    for (uint32_t i = 0; i < added; i++)
        text->tokens[text->count++] = (moraine_token)below(vocabulary);
}

static void start(client *c, const setting *s) {
    *c = (client){.topic = &topics[below(HISTORIES)], .sampling = MORAINE_SAMPLING_INIT};
    compose(&c->text, c->topic, s->longest_message);
    c->prompt_count = c->text.count;
    c->max_new = 1 + below(MR_MIN(LONGEST_ANSWER, 2 * s->longest_message));
    c->cancel_at = below(4) ? 0 : 1 + below(c->max_new);
    c->period = below(3) ? 1 + below(3) : 0;
    c->sampling.seed = random_bits(&random_state);
    if (below(2)) {
        c->sampling.temperature = 0.8F;
        c->sampling.presence_penalty = c->sampling.frequency_penalty = 0.5F;
        c->sampling.repetition_penalty = 1.1F;
    }
    moraine_request request = {.size = sizeof request,
                               .prompt = c->text.tokens,
                               .prompt_count = c->prompt_count,
                               .sampling = &c->sampling,
                               .max_new = c->max_new,
                               .user = c,
                               .on_token = on_token,
                               .allowed = allowed,
                               .on_logits = on_logits,
                               .ignore_stop = true};
    assert_ok(moraine_job_start(engine, &request, &c->job, &error));
}

/* ---- The oracle ---- */

static void verify_row(void *user, size_t position, const float *logits) {
    client *c = user;
    const uint32_t next = (uint32_t)position + 1;
    if (mr_hash_bytes(logits, vocabulary * sizeof *logits) != c->logits[next - c->prompt_count])
        fail_with("other logits at position %zu, after a prompt of %u", position, c->prompt_count);
    const mr_sampler_context before = {c->text.tokens, next, c->prompt_count, allowed_at(c, next), 0};
    moraine_token token = -1;
    assert_ok(mr_sampler_choose(engine->sampler, &c->sampling, logits, &before, &token, &error));
    assert_int_equal(token, c->text.tokens[next]);
}

static void verify(client *c) {
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    moraine_feed feed = {.size = sizeof feed, .tokens = c->text.tokens, .count = c->prompt_count - 1};
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    feed.tokens += feed.count;
    feed.count = c->text.count - c->prompt_count;
    feed.rows = 1 + below(MR_DECODE_ROWS);
    feed.all_logits = true;
    feed.user = c;
    feed.on_logits = verify_row;
    assert_ok(moraine_sequence_feed(sequence, &feed, &error));
    moraine_sequence_free(sequence);
}

static void conclude(client *c) {
    const moraine_result *result = moraine_job_result(c->job);
    if (result->finish == MORAINE_FINISH_ERROR)
        fail_with("%s", result->error.message);
    assert_int_equal(result->generated_tokens, c->text.count - c->prompt_count);
    assert_true(result->finish == MORAINE_FINISH_CANCELLED || result->generated_tokens == c->max_new);
    assert_true(result->reused_tokens < c->prompt_count && result->reused_tokens <= result->known_tokens);
    totals.tokens += result->generated_tokens;
    totals.reused += result->reused_tokens;
    totals.drafts += result->drafts;
    totals.accepted += result->drafts_accepted;
    if (result->generated_tokens)
        verify(c);
    *c->topic = c->text;
    moraine_job_free(c->job);
    c->job = NULL;
}

/* ---- Settings ---- */

static void step(void) {
    bool is_retrying = false;
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        is_retrying |= job->retries > 0;
    spy.failures = !is_retrying && below(60) == 0;
    /* Random numbers take the place of timings, so that a seed repeats its run. */
    engine->chunk_budget = (mr_chunk_budget){.owed = below(3), .overtaken = 10 * below(2)};
    favour_drafts(engine, below(3));
    engine->tuner.credit = below(8) == 0;
    moraine_engine_step(engine);
    spy.failures = 0;
    totals.together = MR_MAX(totals.together, spy.most_segments);
    assert_true(moraine_engine_stats(engine)->cache_ram <= engine->plan.ram_cache);
}

/* All start alike, as with a system prompt. */
static void start_topics(uint32_t length) {
    topics[0].count = length;
    for (uint32_t i = 0; i < length; i++)
        topics[0].tokens[i] = (moraine_token)below(vocabulary);
    for (size_t i = 1; i < HISTORIES; i++)
        topics[i] = topics[0];
}

static void run_setting(setting s) {
    static client clients[CLIENTS];
    random_state = mr_random_at(asked.seed++, 0);
    start_topics(s.longest_message > MR_DECODE_ROWS ? MR_PAGE_TOKENS - 16 : 3);
    print_message("seed %llu\n", (unsigned long long)asked.seed - 1);
    open_engine(&s);
    uint32_t started = 0, active = 0;
    while (started < s.requests || active) {
        client *c = &clients[below(CLIENTS)];
        if (!c->job && started < s.requests && (active < 2 || below(MR_MIN(s.longest_message, 16)) < 2)) {
            start(c, &s);
            started++, active++;
        } else if (c->job && below(150) == 0) {
            moraine_job_cancel(c->job);
        }
        step();
        for (c = clients; c < clients + CLIENTS; c++)
            if (c->job && moraine_job_result(c->job)) {
                conclude(c);
                active--;
            }
        if (s.restarts && started % 8 == 0 && active && below(10) == 0) {
            for (c = clients; c < clients + CLIENTS; c++)
                if (c->job) {
                    moraine_job_cancel(c->job);
                    conclude(c);
                }
            active = 0;
            moraine_engine_close(engine);
            open_engine(&s);
        }
    }
    if (s.options.limit_experts) {
        const moraine_stats *stats = moraine_engine_stats(engine);
        assert_true(stats->expert_hits > 0 && stats->expert_misses > 0 && stats->expert_swaps == 0);
        assert_int_equal(stats->misses_on_cpu, s.options.pcie_fraction ? 0 : stats->expert_misses);
    }
    moraine_engine_close(engine);
}

/* Or the run has shown less than it claims. */
static void assert_everything_happened(void) {
    print_message("%zu tokens, %zu reused, %zu of %zu drafts accepted, up to %zu together\n", totals.tokens,
                  totals.reused, totals.accepted, totals.drafts, totals.together);
    assert_true(totals.accepted > 0 && totals.accepted < totals.drafts && totals.reused > 0 &&
                totals.together > 1);
    memset(&totals, 0, sizeof totals);
}

static void run_memories(const char *device, uint32_t requests, uint32_t longest) {
    char *folder = strdup(scratch_path("cache"));
    run_setting((setting){requests, longest, {.devices = device, .batch = 8}, false, false});
    run_setting((setting){requests,
                          longest,
                          {.devices = device, .cache_ram = 24 * MR_MIB, .kv = MORAINE_KV_INT8},
                          true,
                          false});
    run_setting(
        (setting){requests, longest, {.devices = device, .cache_directory = folder, .spec = 3}, false, true});
    run_setting((setting){requests / 2, longest, {.devices = device, .no_cache = true}, true, false});
    free(folder);
}

/* Each expert must be computed on the same side every time. So the cache, of some experts, is frozen, and its
 * misses all go to the CPU, or all to the GPU. */
static void run_placements(uint32_t requests, uint32_t longest) {
    moraine_options options = {.devices = asked.device ? asked.device : "0",
                               .limit_experts = true,
                               .expert_cache = 16,
                               .pin_pcie = true};
    run_setting((setting){requests, longest, options, false, false});
    options.pcie_fraction = 1;
    options.kv_resident = MR_PAGE_TOKENS;
    run_setting((setting){requests, longest, options, false, false});
}

static void on_the_cpu(void **state) {
    (void)state;
    open_model("b", "b-mtp");
    run_memories("cpu", SHORTENED ? 8 : 24, 100);
    assert_everything_happened();
}

static void on_the_simulated_gpu(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    run_setting((setting){6, 4, {.devices = "0"}, false, false});
    if (!SHORTENED)
        run_placements(4, 4);
    assert_everything_happened();
}

static void at_length(void **state) {
    (void)state;
    open_model("a", "a-mtp");
    run_memories(asked.device, asked.requests, 300);
    if (strcmp(asked.device, "cpu") != 0)
        run_placements(asked.requests, 300);
    assert_everything_happened();
}

static int tear_down(void **state) {
    moraine_model_close(model);
    return scratch_remove(state);
}

int main(int count, char **arguments) {
    const struct CMUnitTest usual[] = {cmocka_unit_test(on_the_cpu), cmocka_unit_test(on_the_simulated_gpu)};
    const struct CMUnitTest longer[] = {cmocka_unit_test(at_length)};
    if (count < 3)
        return cmocka_run_group_tests(usual, scratch_create, tear_down);
    asked.device = arguments[1];
    asked.requests = (uint32_t)strtoul(arguments[2], NULL, 10);
    asked.seed = count > 3 ? strtoull(arguments[3], NULL, 10) : 1;
    return cmocka_run_group_tests(longer, scratch_create, tear_down);
}
