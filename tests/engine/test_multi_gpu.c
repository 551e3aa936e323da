/* A model split over several GPUs: on unlike simulated ones, and on one GPU named more than once, simulated
 * and real. An argument chooses tests by name, as "real*" does those that need a real GPU. */
#include "engine/engine.h"
#include "model/forward.h"
#include "pico.h"
#include "sim/sim.h"
#include "support/scratch.h"

#include <math.h>
#include <stdio.h>

enum { UBATCH = 16, CONTEXT = 1024 };

static moraine_model *model;
static char notices[4 * sizeof(moraine_error)];

static int set_up(void **state) {
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_model_add_draft(model, NULL, &error));
    return scratch_create(state);
}

static int tear_down(void **state) {
    moraine_model_close(model);
    return scratch_remove(state);
}

/* ---- Machines ---- */

static const mr_sim_config APU = {
    .vram = MR_GIB, .shared_bytes = 64 << 10, .gfx11_tiles = true, .integrated = true, .multiprocessors = 4};
static const mr_sim_config RADEON = {.vram = MR_GIB, .shared_bytes = 64 << 10, .gfx12_tiles = true};
static const mr_sim_config GEFORCE = {.vram = MR_GIB, .vram_context = 64 * MR_MIB};

static void install(const mr_sim_config *first, const mr_sim_config *second) {
    mr_sim_install(first);
    if (second)
        mr_sim_add(second);
    notices[0] = '\0';
}

static void use_real_gpu(void) {
    mr_sim_remove();
    moraine_error error;
    if (mr_device_probe(0, &(mr_device_info){0}, &error) != MORAINE_OK)
        skip_because(error.message);
}

static mr_sim_counts count_of(uint32_t index) {
    mr_sim_select(index);
    return mr_sim_count();
}

static void assert_nothing_is_held(void) {
    for (uint32_t index = 0; index < 2; index++)
        assert_true(count_of(index).vram_bytes == 0 && count_of(index).pinned_bytes == 0);
}

static void keep_notice(void *user, const char *message) {
    (void)user;
    snprintf(notices + strlen(notices), sizeof notices - strlen(notices), "%s\n", message);
}

static moraine_options options_for(const char *devices) {
    return (moraine_options){.size = sizeof(moraine_options),
                             .devices = devices,
                             .threads = 2,
                             .max_context = CONTEXT,
                             .prefill = UBATCH,
                             .notice = keep_notice};
}

static moraine_engine *open_engine(moraine_options options) {
    moraine_engine *engine = NULL;
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

/* ---- Replies ---- */

static void assert_replies_together(moraine_engine *engine, const char *const *names, size_t count) {
    static chat chats[MR_DECODE_ROWS];
    static answer answers[MR_DECODE_ROWS];
    moraine_job *jobs[MR_DECODE_ROWS];
    for (size_t i = 0; i < count; i++) {
        chats[i] = golden_chat(names[i]);
        answers[i].count = 0;
        moraine_request request = request_for(&chats[i]);
        request.user = &answers[i];
        request.on_token = collect_token;
        assert_ok(moraine_job_start(engine, &request, &jobs[i], &error));
    }
    uint32_t most_running = 0;
    while (moraine_engine_step(engine))
        most_running = MR_MAX(most_running, moraine_engine_stats(engine)->jobs_running);
    assert_int_equal(most_running, count);
    for (size_t i = 0; i < count; i++) {
        assert_string_equal(moraine_job_result(jobs[i])->error.message, "");
        assert_int_equal(answers[i].count, chats[i].reply_count);
        assert_memory_equal(answers[i].tokens, chats[i].tokens + chats[i].prompt_count,
                            answers[i].count * sizeof(moraine_token));
        moraine_job_free(jobs[i]);
    }
}

/* The RAM that sends the experts of both GPUs to the disk, but for some. */
static uint64_t ram_for_disk_mode(moraine_options options) {
    moraine_plan *plan = NULL;
    assert_ok(moraine_plan_make(model, &options, &plan, &error));
    const uint64_t least = plan->ram_work;
    moraine_plan_free(plan);
    for (options.ram = least; options.ram < least + 8 * MR_MIB; options.ram += MR_MIB / 8) {
        const bool found = moraine_plan_make(model, &options, &plan, NULL) == MORAINE_OK &&
                           plan->cards[0]->mode == MORAINE_MODE_DISK &&
                           plan->cards[1]->mode == MORAINE_MODE_DISK;
        moraine_plan_free(plan);
        if (found)
            break;
    }
    return options.ram;
}

static void check_replies(moraine_options options, moraine_mode mode) {
    options.limit_experts = true;
    options.expert_cache = 24;
    if (mode == MORAINE_MODE_DISK)
        options.ram = ram_for_disk_mode(options);
    else if (mode != MORAINE_MODE_RAM)
        options.mode = mode;
    moraine_engine *engine = open_engine(options);
    assert_int_equal(moraine_engine_plan(engine)->mode, mode);
    assert_int_equal(moraine_engine_plan(engine)->card_count, 2);
    assert_replies_together(engine, (const char *[]){"sum", "count", "capital"}, 3);
    const moraine_stats *stats = moraine_engine_stats(engine);
    assert_true(stats->drafts_accepted > 0 && stats->expert_hits > 0 && stats->expert_misses > 0);
    assert_in_range(stats->experts_in_vram, 1, options.expert_cache);
    assert_in_range(stats->peak_vram, 1, moraine_engine_plan(engine)->vram_limit);
    moraine_engine_close(engine);
}

static void unlike_gpus_give_the_replies(void **state) {
    (void)state;
    install(&APU, &RADEON);
    check_replies(options_for("0,1"), MORAINE_MODE_RESIDENT);
    assert_true(count_of(0).replays > 0 && count_of(1).replays > count_of(0).replays); /* by the drafts */
    assert_nothing_is_held();
}

static void a_gpu_named_twice_gives_the_replies_within_its_ceiling(void **state) {
    (void)state;
    install(&GEFORCE, NULL);
    moraine_options options = options_for("0,0");
    options.vram = 300 * MR_MIB;
    check_replies(options, MORAINE_MODE_DISK);
    assert_true(count_of(0).vram_peak <= options.vram);
    assert_nothing_is_held();
}

static void real_gpu_named_twice_gives_the_replies(void **state) {
    (void)state;
    use_real_gpu();
    for (moraine_mode mode = MORAINE_MODE_RAM; mode <= MORAINE_MODE_MAPPED; mode++)
        check_replies(options_for("0,0"), mode);
    moraine_engine *engine = open_engine(options_for("0,0"));
    assert_replies_together(engine, (const char *[]){"story", "recall_long", "tool_call", "count_long"}, 4);
    moraine_engine_close(engine);
}

/* ---- Conversations ---- */

/* Each list of GPUs resumes from what the one before left on the disk. */
static void check_conversations(const char *folder, const char *const *device_lists, size_t count) {
    char *directory = strdup(scratch_path(folder));
    const chat c = golden_chat("recall_system");
    for (size_t i = 0; i < count; i++) {
        moraine_options options = options_for(device_lists[i]);
        options.cache_directory = directory;
        options.kv = MORAINE_KV_INT8;
        options.kv_resident = i % 2 ? 0 : 512;
        moraine_engine *engine = open_engine(options);
        assert_int_equal(assert_golden_reply(engine, &c) > c.prompt_count / 2, i > 0);
        moraine_engine_close(engine);
    }
    free(directory);
}

static void a_saved_conversation_outlives_a_change_of_gpus(void **state) {
    (void)state;
    install(&APU, &RADEON);
    check_conversations("simulated", (const char *[]){"0,1", "1,0,1", "1"}, 3);
    assert_nothing_is_held();
}

static void real_gpu_restores_conversations(void **state) {
    (void)state;
    use_real_gpu();
    check_conversations("real", (const char *[]){"0,0", "0,0,0", "0", "0,0"}, 4);
}

/* An even split would leave the last micro-batch with speculative rows alone. */
static void held_rows_stay_in_the_last_micro_batch(void **state) {
    (void)state;
    enum { ROWS = MR_DECODE_ROWS + 2, HELD = MR_DECODE_ROWS - 1 };
    install(&GEFORCE, NULL);
    moraine_options options = options_for("0,0");
    options.prefill = ROWS - 1;
    moraine_engine *engine = open_engine(options);
    mr_backend *backend = engine->backend;
    const chat c = golden_chat("hello");
    uint8_t *checkpoints[2];
    for (uint32_t i = 0; i < 2; i++) {
        mr_span span = {.tokens = c.tokens, .rows = ROWS - i * HELD, .speculative = HELD - i * HELD};
        mr_batch batch = {0};
        assert_ok(backend->ops->state_new(backend, &span.state, &error));
        assert_ok(backend->ops->state_reserve(backend, span.state, ROWS, &error));
        assert_ok(mr_inputs_build(engine->inputs, &span, 1, &batch, &error));
        assert_ok(mr_forward(backend, &batch, &error));
        checkpoints[i] = allocate(backend->saved.checkpoint_bytes, 1);
        assert_ok(backend->ops->checkpoint_save(backend, span.state, checkpoints[i], &error));
        backend->ops->state_free(backend, span.state);
    }
    /* Both micro-batches take the decode kernels, whose bits do not depend on the batch. */
    assert_memory_equal(checkpoints[0], checkpoints[1], backend->saved.checkpoint_bytes);
    free(checkpoints[0]);
    free(checkpoints[1]);
    moraine_engine_close(engine);
}

/* ---- Bits ---- */

/* pico's layers twice over, so that stages start at later layers of both kinds. */
static int double_layers(void **state) {
    static mr_weights plain;
    static mr_layer layers[9];
    mr_weights *weights = &model->files->weights;
    plain = *weights;
    *state = &plain;
    for (uint32_t i = 0; i < MR_COUNT(layers); i++) {
        layers[i] = plain.layers[i < 4 ? i : i - 4];
        layers[i].kind_index += i < 4               ? 0
                                : layers[i].attends ? plain.dims.attention_layers
                                                    : plain.dims.delta_layers;
    }
    weights->layers = layers;
    weights->dims.layers *= 2;
    weights->dims.attention_layers *= 2;
    weights->dims.delta_layers *= 2;
    return plain.dims.layers != 4;
}

static int restore_layers(void **state) {
    model->files->weights = *(mr_weights *)*state;
    return 0;
}

enum { PROMPT = 2 * UBATCH, STEP = 3 };

typedef struct trace {
    float logits[PROMPT + STEP][PICO_VOCABULARY];
    moraine_token drafts[2];
    uint8_t *checkpoint, *page;
    size_t checkpoint_bytes;
    uint32_t position; /* of a pass's first row */
} trace;

static void keep_logits(void *user, size_t position, const float *logits) {
    memcpy(((trace *)user)->logits[position], logits,
           moraine_model_describe(model)->vocabulary * sizeof *logits);
}

static void keep_row(void *user, uint32_t row, const float *logits) {
    keep_logits(user, ((trace *)user)->position + row, logits);
}

/* Its rows come as floats, as a picture's do. One GPU takes it in two passes, and several in one. */
static void prefill(moraine_sequence *sequence, trace *t) {
    moraine_engine *engine = sequence->engine;
    const size_t hidden_size = engine->backend->weights->dims.hidden_size;
    float *vectors = allocate(PROMPT * hidden_size, sizeof *vectors);
    for (size_t i = 0; i < PROMPT * hidden_size; i++)
        vectors[i] = (float)(i * i % 199) / 100 - 1;
    for (size_t i = 0; i < PROMPT; i++)
        sequence->tokens[i] = (moraine_token)(37 * i % 256);
    assert_ok(engine->backend->ops->state_reserve(engine->backend, sequence->state, PROMPT, &error));
    const uint32_t rows = MR_MIN(engine->plan.prefill, PROMPT);
    for (; sequence->count < PROMPT; sequence->count += rows) {
        t->position = sequence->count;
        const mr_span span = {.state = sequence->state,
                              .tokens = sequence->tokens,
                              .position = t->position,
                              .rows = rows,
                              .logits = rows};
        mr_batch batch = {.user = t, .on_logits = keep_row};
        assert_ok(mr_inputs_build(engine->inputs, &span, 1, &batch, &error));
        batch.vectors = vectors + t->position * hidden_size;
        assert_ok(mr_forward(engine->backend, &batch, &error));
    }
    free(vectors);
}

static void take_step(moraine_sequence *sequence, trace *t) {
    const moraine_feed rows = {.size = sizeof rows,
                               .tokens = (moraine_token[STEP]){7, 8, 9},
                               .count = STEP,
                               .all_logits = true,
                               .as_drafts = true,
                               .user = t,
                               .on_logits = keep_logits};
    assert_ok(moraine_sequence_feed(sequence, &rows, &error));
}

/* Prefills and saves the state; then resumes from `other`'s saved state, or without one, from its own. */
static trace *trace_on(const char *devices, const trace *other) {
    moraine_options options = options_for(devices);
    options.max_context = MR_PAGE_TOKENS;
    moraine_engine *engine = open_engine(options);
    mr_backend *backend = engine->backend;
    trace *t = allocate(1, sizeof *t);
    t->checkpoint = allocate(t->checkpoint_bytes = backend->saved.checkpoint_bytes, 1);
    t->page = allocate(backend->saved.page_bytes, 1);
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    prefill(sequence, t);
    assert_ok(backend->ops->checkpoint_save(backend, sequence->state, t->checkpoint, &error));
    assert_ok(backend->ops->page_save(backend, sequence->state, 0, t->page, &error));
    if (other) {
        uint8_t *ones = memset(allocate(backend->saved.page_bytes, 1), 0xff, backend->saved.page_bytes);
        assert_ok(backend->ops->page_load(backend, sequence->state, 0, ones, &error));
        free(ones);
        backend->ops->state_clear(backend, sequence->state);
        assert_ok(backend->ops->state_reserve(backend, sequence->state, PROMPT, &error));
        assert_ok(backend->ops->checkpoint_load(backend, sequence->state, other->checkpoint, &error));
        assert_ok(backend->ops->page_load(backend, sequence->state, 0, other->page, &error));
    }
    take_step(sequence, t);
    assert_ok(moraine_sequence_draft(sequence, 5, MR_COUNT(t->drafts), t->drafts, &error));
    moraine_sequence_free(sequence);
    moraine_engine_close(engine);
    return t;
}

static void free_trace(trace *t) {
    free(t->checkpoint);
    free(t->page);
    free(t);
}

static void check_bits(const char *const *device_lists, size_t count) {
    trace *whole = trace_on("0", NULL);
    assert_true(isnormal(whole->logits[PROMPT - 1][0]) && isnormal(whole->logits[PROMPT + STEP - 1][0]));
    for (size_t i = 0; i < count; i++) {
        trace *split = trace_on(device_lists[i], whole);
        assert_memory_equal(split->logits, whole->logits, sizeof whole->logits);
        assert_memory_equal(split->drafts, whole->drafts, sizeof whole->drafts);
        assert_int_equal(split->checkpoint_bytes, whole->checkpoint_bytes);
        assert_memory_equal(split->checkpoint, whole->checkpoint, whole->checkpoint_bytes);
        free_trace(split);
    }
    free_trace(whole);
}

static void a_split_has_the_bits_of_one_gpu(void **state) {
    (void)state;
    install(&(mr_sim_config){0}, NULL);
    check_bits((const char *[]){"0,0,0,0,0,0,0,0", "0,0,0"}, 2);
}

static int keep_model(void **state) {
    *state = model;
    return 0;
}

static int restore_model(void **state) {
    model = *state;
    return 0;
}

/* One stream, with experts and without, and a control vector on each layer. */
static void check_qwen35(void) {
    static const char *const variants[][2] = {{"d", "d-control"}, {"e", "e-control"}};
    for (size_t i = 0; i < MR_COUNT(variants); i++) {
        assert_true(run_tool("random_model.py", variants[i][0], scratch_path(variants[i][0])));
        assert_ok(moraine_model_open(scratch_path(variants[i][0]), &model, &error));
        assert_ok(moraine_model_add_draft(model, NULL, &error));
        const char *control = scratch_path(variants[i][1]);
        assert_true(run_tool("random_model.py", variants[i][1], control));
        const moraine_steering steering = {.size = sizeof steering, .paths = &control, .count = 1};
        assert_ok(moraine_model_steer(model, &steering, &error));
        check_bits((const char *[]){"0,0"}, 1);
        moraine_model_close(model);
    }
}

static void the_qwen35_family_splits_too(void **state) {
    (void)state;
    install(&(mr_sim_config){0}, NULL);
    check_qwen35();
}

static void real_gpu_splits_the_qwen35_family(void **state) {
    (void)state;
    use_real_gpu();
    check_qwen35();
}

static void real_gpu_split_has_the_bits_of_one(void **state) {
    (void)state;
    use_real_gpu();
    check_bits((const char *[]){"0,0", "0,0,0", "0,0,0,0,0,0,0,0"}, 3);
}

/* ---- What the engine tells and learns ---- */

static moraine_status feed_some(moraine_engine *engine, size_t count, moraine_error *failure) {
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    const chat c = golden_chat("recall_system");
    const moraine_status status = moraine_sequence_feed(
        sequence, &(moraine_feed){.size = sizeof(moraine_feed), .tokens = c.tokens, .count = count}, failure);
    moraine_sequence_free(sequence);
    return status;
}

static void a_decode_pass_is_one_launch_on_each_gpu(void **state) {
    (void)state;
    install(&GEFORCE, &RADEON);
    moraine_engine *engine = open_engine(options_for("0,1"));
    moraine_sequence *sequence = NULL;
    assert_ok(moraine_sequence_new(engine, &sequence, &error));
    const moraine_feed one = {.size = sizeof one, .tokens = (moraine_token[]){5}, .count = 1};
    assert_ok(moraine_sequence_feed(sequence, &one, &error));
    const mr_sim_counts before[] = {count_of(0), count_of(1)};
    assert_ok(moraine_sequence_feed(sequence, &one, &error));
    for (uint32_t index = 0; index < 2; index++) {
        assert_int_equal(count_of(index).replays, before[index].replays + 1);
        assert_int_equal(count_of(index).launches, before[index].launches);
    }

    moraine_engine_profile_start(engine);
    assert_ok(moraine_sequence_feed(sequence, &one, &error));
    size_t count = 0, routed = 0, handed = 0;
    for (const moraine_timing *const *timings = moraine_engine_profile_stop(engine, &count); count--;) {
        const moraine_timing *timing = timings[count];
        routed += strcmp(timing->name, "top-k, shared down") == 0 ? timing->calls : 0;
        handed += strcmp(timing->name, "to the next GPU") == 0 ? timing->calls : 0;
    }
    assert_true(routed == 4 && handed == 1);
    moraine_sequence_free(sequence);
    moraine_engine_close(engine);
}

/* The tiers that an engine starts with, with room for a quarter of the experts; it then reads `tokens`. */
static void learn_on(const char *devices, const char *folder, size_t tokens, uint8_t *tiers) {
    moraine_options options = options_for(devices);
    char *directory = strdup(scratch_path(folder));
    options.state_directory = directory;
    options.limit_experts = true;
    options.expert_cache = PICO_EXPERTS / 4;
    moraine_engine *engine = open_engine(options);
    moraine_engine_tiers(engine, memset(tiers, 0xff, PICO_EXPERTS));
    assert_null(memchr(tiers, 0xff, PICO_EXPERTS));
    assert_ok(feed_some(engine, tokens, &error));
    moraine_engine_close(engine);
    free(directory);
}

static void the_expert_profile_outlives_a_change_of_gpus(void **state) {
    (void)state;
    install(&GEFORCE, &GEFORCE);
    uint8_t fresh[PICO_EXPERTS], from_one[PICO_EXPERTS], from_two[PICO_EXPERTS];
    learn_on("0", "one", UBATCH, fresh);
    learn_on("0,1", "two", UBATCH, fresh);
    learn_on("0,1", "one", 0, from_one);
    learn_on("0,1", "two", 0, from_two);
    assert_memory_equal(from_one, from_two, PICO_EXPERTS);
    for (size_t layer = 0; layer < 4; layer++)
        assert_memory_not_equal(from_two + layer * PICO_EXPERTS / 4, fresh + layer * PICO_EXPERTS / 4,
                                PICO_EXPERTS / 4);
    assert_string_equal(notices, "");
}

/* ---- Failures, and the choice of GPUs ---- */

static void a_failed_allocation_on_the_second_gpu_leaves_nothing(void **state) {
    (void)state;
    install(&GEFORCE, &RADEON);
    const moraine_options options = options_for("0,1");
    moraine_engine_close(open_engine(options));
    for (uint64_t nth = count_of(1).allocations; nth > 0; nth--) {
        mr_sim_select(1);
        mr_sim_fail_allocation(nth);
        assert_int_equal(moraine_engine_open(model, &options, &(moraine_engine *){0}, NULL),
                         MORAINE_ERROR_MEMORY);
        assert_nothing_is_held();
    }
}

static moraine_engine *open_with_context_in_ram(void) {
    install(&GEFORCE, &RADEON);
    moraine_options options = options_for("0,1");
    options.kv_resident = 512;
    return open_engine(options);
}

static void a_page_that_the_second_gpu_refuses_is_given_back_by_the_first(void **state) {
    (void)state;
    moraine_engine *engine = open_with_context_in_ram();
    mr_backend *backend = engine->backend;
    mr_state *own = NULL;
    assert_ok(backend->ops->state_new(backend, &own, &error));
    assert_ok(backend->ops->state_reserve(backend, own, 1, &error));
    const uint64_t held = moraine_engine_stats(engine)->vram_sequences;
    mr_sim_select(1);
    mr_sim_fail_allocation(1);
    assert_int_equal(backend->ops->state_reserve(backend, own, CONTEXT, NULL), MORAINE_ERROR_MEMORY);
    assert_int_equal(own->capacity, MR_PAGE_TOKENS);
    assert_int_equal(moraine_engine_stats(engine)->vram_sequences, held);
    backend->ops->state_free(backend, own);
    moraine_engine_close(engine);
    assert_nothing_is_held();
}

static void context_in_ram_is_counted_once_over_all_gpus(void **state) {
    (void)state;
    moraine_engine *engine = open_with_context_in_ram();
    mr_backend *backend = engine->backend;
    assert_true(engine->plan.ram_per_token > 0);
    for (int round = 0; round < 2; round++) { /* the second sequence takes over the first one's pages */
        mr_state *own = NULL;
        assert_ok(backend->ops->state_new(backend, &own, &error));
        assert_ok(backend->ops->state_reserve(backend, own, 4 * MR_PAGE_TOKENS, &error));
        assert_int_equal(moraine_engine_stats(engine)->ram_sequences,
                         engine->plan.ram_per_token * 3 * MR_PAGE_TOKENS); /* the first page stays in VRAM */
        backend->ops->state_free(backend, own);
    }
    moraine_engine_close(engine);
    assert_nothing_is_held();
}

static void a_fault_on_either_gpu_fails_a_prompt_in_micro_batches(void **state) {
    (void)state;
    for (uint32_t index = 0; index < 2; index++) {
        install(&GEFORCE, &RADEON);
        moraine_engine *engine = open_engine(options_for("0,1"));
        mr_sim_select(index);
        mr_sim_fail_launch(5);
        moraine_error failure;
        assert_int_equal(feed_some(engine, UBATCH + 2, &failure), MORAINE_ERROR_DEVICE);
        assert_mentions(failure.message, "injected fault");
        moraine_engine_close(engine);
        assert_nothing_is_held();
    }
}

static void wrong_lists_are_refused(void **state) {
    (void)state;
    install(&GEFORCE, &RADEON);
    static const char *const wrong[][2] = {
        {"0,", "as in 0 or 0,1"},           {",0", "as in 0 or 0,1"},
        {"0, 1", "as in 0 or 0,1"},         {"0,cpu", "as in 0 or 0,1"},
        {"0,2", "there is no GPU 2"},       {"0,1,0,1,0", "cannot share 4 layers"},
        {"0,0,0,0,0,0,0,0,0", "at most 8"},
    };
    for (size_t i = 0; i < MR_COUNT(wrong); i++) {
        const moraine_options options = options_for(wrong[i][0]);
        moraine_error failure;
        assert_int_not_equal(moraine_engine_open(model, &options, &(moraine_engine *){0}, &failure),
                             MORAINE_OK);
        assert_mentions(failure.message, wrong[i][1]);
    }
    assert_nothing_is_held();
}

static void assert_auto_takes(moraine_options options, uint32_t gpu_count, uint32_t first,
                              const char *notice) {
    moraine_engine *engine = open_engine(options);
    const moraine_plan *plan = moraine_engine_plan(engine);
    assert_true(plan->device && plan->card_count == gpu_count && plan->device_index == first);
    assert_mentions(notices, notice);
    moraine_engine_close(engine);
}

static void auto_says_what_it_leaves_out(void **state) {
    (void)state;
    install(&(mr_sim_config){.unsupported = true}, &RADEON);
    assert_auto_takes(options_for("auto"), 0, 1, "leaving out GPU 0: this build has no kernels");
    install(&(mr_sim_config){.multiprocessors = 1}, &(mr_sim_config){.multiprocessors = 64});
    assert_auto_takes(options_for("auto"), 0, 1, "leaving out GPU 0 (Simulated GPU)");
    mr_sim_select(1);
    mr_sim_fail_allocation(1);
    assert_auto_takes(options_for("auto"), 0, 0, "trying GPU 0 alone: out of VRAM");
}

static void auto_splits_a_model_that_fits_neither_gpu(void **state) {
    (void)state;
    install(&GEFORCE, &GEFORCE);
    moraine_options options = options_for("0");
    moraine_plan *plan = NULL;
    for (options.vram = 160 * MR_MIB; moraine_plan_make(model, &options, &plan, NULL) != MORAINE_OK;)
        options.vram += MR_MIB / 4;
    moraine_plan_free(plan);
    options.devices = "auto";
    options.vram -= MR_MIB / 4;
    assert_auto_takes(options, 2, 1, "");
    assert_string_equal(notices, "");

    mr_sim_select(1);
    mr_sim_fail_allocation(1);
    moraine_engine *engine = open_engine(options);
    assert_null(moraine_engine_plan(engine)->device);
    assert_mentions(notices, "running on the CPU: out of VRAM");
    moraine_engine_close(engine);
    assert_nothing_is_held();
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unlike_gpus_give_the_replies),
        cmocka_unit_test(a_gpu_named_twice_gives_the_replies_within_its_ceiling),
        cmocka_unit_test(a_saved_conversation_outlives_a_change_of_gpus),
        cmocka_unit_test_setup_teardown(a_split_has_the_bits_of_one_gpu, double_layers, restore_layers),
        cmocka_unit_test_setup_teardown(the_qwen35_family_splits_too, keep_model, restore_model),
        cmocka_unit_test(a_decode_pass_is_one_launch_on_each_gpu),
        cmocka_unit_test(the_expert_profile_outlives_a_change_of_gpus),
        cmocka_unit_test(a_failed_allocation_on_the_second_gpu_leaves_nothing),
        cmocka_unit_test(a_page_that_the_second_gpu_refuses_is_given_back_by_the_first),
        cmocka_unit_test(context_in_ram_is_counted_once_over_all_gpus),
        cmocka_unit_test(a_fault_on_either_gpu_fails_a_prompt_in_micro_batches),
        cmocka_unit_test(wrong_lists_are_refused),
        cmocka_unit_test(auto_says_what_it_leaves_out),
        cmocka_unit_test(auto_splits_a_model_that_fits_neither_gpu),
        cmocka_unit_test(real_gpu_named_twice_gives_the_replies),
        cmocka_unit_test(real_gpu_restores_conversations),
        cmocka_unit_test(held_rows_stay_in_the_last_micro_batch),
        cmocka_unit_test_setup_teardown(real_gpu_splits_the_qwen35_family, keep_model, restore_model),
        cmocka_unit_test_setup_teardown(real_gpu_split_has_the_bits_of_one, double_layers, restore_layers),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
