/* Compares the engine with its f32 reference on a model of any size.
 *
 *   parity MODEL ROWS_FILE [--devices LIST] [--vram GIB] [--expert-cache N] [--pcie-frac F] [CHECK...]
 *
 * ROWS_FILE holds the reference's last logits for eight random prompts of 64 tokens, and is computed if it is
 * missing. `--devices 0,0` checks a pipeline of two stages. The checks:
 *   logits  the mean of |x - y| / |y| over those logits is at most 0.05, with 1, 4 and 64 rows a pass.
 *           Rounding alone flips a few router choices: llama.cpp differs from itself by 0.012 to 0.038
 *           between batch sizes
 *   moe     each layer's MoE output is within 3% of the reference's, on the same input and routing; it needs
 *           one GPU
 *   zeroed  wipes the experts that are not in VRAM, and expects `logits` to fail; it must come last
 * The exit status is 1 if a check does not hold. */
#include "engine/engine.h"
#include "experts/internal.h"
#include "model/forward.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PROMPTS = 8, TOKENS = 64, WARM_UP = 4096, MOE_ROWS = 24 };
static const uint32_t LOGITS_ROWS[] = {1, 4, TOKENS}; /* in a pass */
#define LOGITS_LIMIT 0.05
#define MOE_LIMIT 0.03

static moraine_error error;

static void must(moraine_status status) {
    if (status == MORAINE_OK)
        return;
    fprintf(stderr, "parity: %s\n", error.message);
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    must(memory ? MORAINE_OK : mr_fail_memory(&error, "the comparison"));
    return memory;
}

static void draw(const mr_dims *dims, uint64_t seed, moraine_token *tokens, size_t count) {
    for (size_t i = 0; i < count; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (moraine_token)((seed >> 33) % dims->vocabulary);
    }
}

static double relative_error(const float *got, const float *expected, size_t count) {
    double off = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        off += ((double)got[i] - expected[i]) * ((double)got[i] - expected[i]);
        size += (double)expected[i] * expected[i];
    }
    return sqrt(off / size);
}

static moraine_engine *open_reference(const moraine_model *model) {
    moraine_options options = MORAINE_OPTIONS_INIT;
    options.devices = "reference";
    options.prefill = options.max_context = PROMPTS * TOKENS;
    moraine_engine *engine = NULL;
    must(moraine_engine_open(model, &options, &engine, &error));
    return engine;
}

/* Starts a sequence, and makes a span of its first tokens. */
static mr_span new_span(moraine_engine *engine, const moraine_token *tokens, uint32_t rows) {
    mr_backend *backend = mr_engine_backend(engine);
    mr_span span = {.tokens = tokens, .rows = rows};
    must(backend->ops->state_new(backend, &span.state, &error));
    must(backend->ops->state_reserve(backend, span.state, rows, &error));
    return span;
}

typedef struct rows {
    float *logits;
    size_t vocabulary, count;
} rows;

static void keep(rows *kept, const float *logits) {
    memcpy(kept->logits + kept->count++ * kept->vocabulary, logits, kept->vocabulary * sizeof *logits);
}

static void keep_row(void *user, uint32_t row, const float *logits) {
    (void)row;
    keep(user, logits);
}

static void keep_position(void *user, size_t position, const float *logits) {
    (void)position;
    keep(user, logits);
}

/* All prompts share one pass, so that each weight is decoded once. */
static void compute_reference(const moraine_model *model, rows *expected) {
    moraine_engine *engine = open_reference(model);
    moraine_token tokens[PROMPTS][TOKENS];
    mr_span spans[PROMPTS];
    for (int prompt = 0; prompt < PROMPTS; prompt++) {
        draw(&model->files->weights.dims, prompt + 1, tokens[prompt], TOKENS);
        spans[prompt] = new_span(engine, tokens[prompt], TOKENS);
        spans[prompt].logits = 1;
    }
    mr_batch batch = {0};
    must(mr_inputs_build(engine->inputs, spans, PROMPTS, &batch, &error));
    batch.user = expected;
    batch.on_logits = keep_row;
    must(mr_forward(engine->backend, &batch, &error));
    for (int prompt = 0; prompt < PROMPTS; prompt++)
        engine->backend->ops->state_free(engine->backend, spans[prompt].state);
    moraine_engine_close(engine);
}

/* The file is the model's fingerprint, then the rows. */
static float *reference_rows(const moraine_model *model, const char *path) {
    const size_t count = (size_t)PROMPTS * model->info.vocabulary;
    rows expected = {allocate(count, sizeof(float)), model->info.vocabulary, 0};
    uint64_t fingerprint = model->files->fingerprint;
    FILE *file = fopen(path, "rb");
    bool whole = false;
    if (file) {
        whole = fread(&fingerprint, sizeof fingerprint, 1, file) == 1 &&
                fread(expected.logits, sizeof(float), count, file) == count;
    } else {
        compute_reference(model, &expected);
        file = fopen(path, "wb");
        whole = file && fwrite(&fingerprint, sizeof fingerprint, 1, file) == 1 &&
                fwrite(expected.logits, sizeof(float), count, file) == count;
    }
    if (!file || fclose(file) != 0 || !whole || fingerprint != model->files->fingerprint)
        must(mr_fail(&error, MORAINE_ERROR_IO, "%s cannot be written, or is not of this model: delete it",
                     path));
    return expected.logits;
}

static void feed(moraine_engine *engine, moraine_feed *request) {
    moraine_sequence *sequence = NULL;
    must(moraine_sequence_new(engine, &sequence, &error));
    must(moraine_sequence_feed(sequence, request, &error));
    moraine_sequence_free(sequence);
}

/* So that the cache holds the busiest experts, as it does in use. */
static void warm_up(moraine_engine *engine) {
    moraine_token tokens[WARM_UP];
    draw(&engine->backend->weights->dims, 0, tokens, WARM_UP);
    moraine_feed request = MORAINE_FEED_INIT;
    request.tokens = tokens;
    request.count = MR_MIN(WARM_UP, engine->plan.max_context);
    feed(engine, &request);
    must(moraine_engine_settle(engine, &error));
}

/* Returns how many of the pass sizes are within the limit. */
static size_t logits_within_limit(moraine_engine *engine, const float *expected) {
    const size_t vocabulary = engine->model->info.vocabulary;
    rows got = {allocate(vocabulary, sizeof(float)), vocabulary, 0};
    size_t within = 0;
    for (size_t i = 0; i < MR_COUNT(LOGITS_ROWS); i++) {
        double sum = 0, worst = 0;
        for (int prompt = 0; prompt < PROMPTS; prompt++) {
            moraine_token tokens[TOKENS];
            draw(&engine->backend->weights->dims, prompt + 1, tokens, TOKENS);
            got.count = 0;
            feed(engine, &(moraine_feed){.size = sizeof(moraine_feed),
                                         .tokens = tokens,
                                         .count = TOKENS,
                                         .rows = LOGITS_ROWS[i],
                                         .user = &got,
                                         .on_logits = keep_position});
            double off = relative_error(got.logits, expected + prompt * vocabulary, vocabulary);
            sum += off;
            worst = fmax(worst, off);
        }
        if (isnan(sum))
            must(mr_fail(&error, MORAINE_ERROR_DEVICE, "the logits are not numbers"));
        bool holds = sum / PROMPTS <= LOGITS_LIMIT;
        within += holds;
        printf("logits, %2u rows a pass: mean error %.4f, worst %.4f: %s\n", LOGITS_ROWS[i], sum / PROMPTS,
               worst, holds ? "within the limit" : "BEYOND THE LIMIT");
    }
    free(got.logits);
    return within;
}

static void wipe_missing_of(mr_experts *e) {
    for (uint32_t expert = 0; expert < mr_expert_total(e->weights); expert++) {
        uint8_t *ram = (uint8_t *)mr_store_host_copy(e->store, expert)->ram;
        if (ram && !e->vram.resident[expert])
            memset(ram, 0, mr_bytes_of_expert(e->weights, expert));
    }
}

static void wipe_missing_experts(moraine_engine *engine) {
    must(moraine_engine_settle(engine, &error));
    for (uint32_t stage = 0; stage < engine->gpus.list.count; stage++)
        wipe_missing_of(engine->gpus.stages[stage].experts);
}

typedef struct side {
    mr_backend *backend;
    mr_span span;
    mr_batch batch;
    float *added; /* to the streams, by the MoE */
} side;

static void begin(side *s, moraine_engine *engine, const moraine_token *tokens, uint32_t count) {
    s->backend = engine->backend;
    s->span = new_span(engine, tokens, count);
    s->added =
        allocate((size_t)count * s->backend->weights->dims.hc_count * s->backend->weights->dims.hidden_size,
                 sizeof(float));
    must(mr_inputs_build(engine->inputs, &s->span, 1, &s->batch, &error));
    must(s->backend->ops->begin(s->backend, &s->batch, NULL, &error));
}

static void end(side *s) {
    must(s->backend->ops->end(s->backend, &error));
    s->backend->ops->state_free(s->backend, s->span.state);
    free(s->added);
}

static void run_moe_alone(side *s, uint32_t layer, size_t values) {
    memset(s->added, 0, values * sizeof(float));
    s->backend->ops->set(s->backend, MR_TAP_STREAMS, s->added);
    s->backend->ops->moe(s->backend, layer);
    s->backend->ops->get(s->backend, MR_TAP_STREAMS, s->added);
}

static void hand_over(const side *from, const side *to, mr_tap tap, void *buffer) {
    from->backend->ops->get(from->backend, tap, buffer);
    to->backend->ops->set(to->backend, tap, buffer);
}

/* The greatest error of any row in any layer of one pass. */
static double worst_moe_error(moraine_engine *engine, moraine_engine *reference, uint32_t count) {
    const mr_weights *weights = engine->backend->weights;
    const size_t row = (size_t)weights->dims.hc_count * weights->dims.hidden_size, values = count * row;
    float *streams = allocate(values, sizeof(float)), *buffer = allocate(values, sizeof(float));
    moraine_token tokens[MOE_ROWS];
    draw(&weights->dims, PROMPTS + count, tokens, count);
    side fast, exact;
    begin(&fast, engine, tokens, count);
    begin(&exact, reference, tokens, count);

    const mr_backend_ops *op = fast.backend->ops;
    double worst = 0;
    op->embed(fast.backend);
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++) {
        if (layer == weights->dims.ngram_layer)
            op->ngram(fast.backend);
        op->hc_pre(fast.backend, layer, MR_BEFORE_ATTENTION);
        (weights->layers[layer].attends ? op->attention : op->delta)(fast.backend, layer);
        op->hc_pre(fast.backend, layer, MR_BEFORE_MOE);
        op->get(fast.backend, MR_TAP_STREAMS, streams);
        hand_over(&fast, &exact, MR_TAP_INPUT, buffer);
        hand_over(&fast, &exact, MR_TAP_INJECT, buffer);
        run_moe_alone(&fast, layer, values);
        hand_over(&fast, &exact, MR_TAP_EXPERTS, buffer);
        run_moe_alone(&exact, layer, values);
        for (size_t start = 0; start < values; start += row) {
            double off = relative_error(fast.added + start, exact.added + start, row);
            worst = off > worst || isnan(off) ? off : worst;
        }
        for (size_t i = 0; i < values; i++)
            streams[i] += fast.added[i];
        op->set(fast.backend, MR_TAP_STREAMS, streams);
    }
    end(&fast);
    end(&exact);
    free(streams);
    free(buffer);
    return worst;
}

static bool moe_within_limit(moraine_engine *engine) {
    static const uint32_t pass_rows[] = {1, 4, MOE_ROWS};
    moraine_engine *reference = open_reference(engine->model);
    bool holds = true;
    for (size_t i = 0; i < MR_COUNT(pass_rows); i++) {
        double worst = worst_moe_error(engine, reference, pass_rows[i]);
        holds = holds && worst <= MOE_LIMIT;
        printf("MoE, %2u rows a pass: worst row of any layer %.4f: %s\n", pass_rows[i], worst,
               worst <= MOE_LIMIT ? "within the limit" : "BEYOND THE LIMIT");
    }
    moraine_engine_close(reference);
    return holds;
}

static bool run_check(moraine_engine *engine, const char *name, bool last, const float *expected) {
    if (strcmp(name, "moe") == 0)
        return moe_within_limit(engine);
    if (strcmp(name, "logits") == 0)
        return logits_within_limit(engine, expected) == MR_COUNT(LOGITS_ROWS);
    if (strcmp(name, "zeroed") != 0 || !last)
        must(mr_fail(&error, MORAINE_ERROR_ARGUMENT, "%s is none of logits, moe and a last zeroed", name));
    printf("with the missing experts zeroed, which must show:\n");
    wipe_missing_experts(engine);
    return logits_within_limit(engine, expected) == 0;
}

/* Returns the index of the first check. */
static int read_options(int argc, char **argv, moraine_options *options) {
    int i = 3;
    for (; i + 1 < argc && argv[i][0] == '-'; i += 2) {
        if (strcmp(argv[i], "--devices") == 0) {
            options->devices = argv[i + 1];
            continue;
        }
        char *rest = NULL;
        double value = strtod(argv[i + 1], &rest);
        if (*rest || rest == argv[i + 1] || !(value >= 0 && value < 1e6))
            must(mr_fail(&error, MORAINE_ERROR_ARGUMENT, "%s takes a plain number, not %s", argv[i],
                         argv[i + 1]));
        if (strcmp(argv[i], "--vram") == 0) {
            options->vram = (uint64_t)(value * MR_GIB);
        } else if (strcmp(argv[i], "--expert-cache") == 0) {
            options->limit_experts = true;
            options->expert_cache = (uint32_t)value;
        } else if (strcmp(argv[i], "--pcie-frac") == 0) {
            options->pin_pcie = true;
            options->pcie_fraction = (float)value;
        } else {
            must(mr_fail(&error, MORAINE_ERROR_ARGUMENT, "%s is not an option", argv[i]));
        }
    }
    return i;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: parity MODEL ROWS_FILE [--vram GIB] [--expert-cache N] [--pcie-frac F] [logits] [moe] "
              "[zeroed]\n",
              stderr);
        return 2;
    }
    moraine_options options = MORAINE_OPTIONS_INIT;
    int first_check = read_options(argc, argv, &options);
    moraine_model *model = NULL;
    must(moraine_model_open(argv[1], &model, &error));
    float *expected = reference_rows(model, argv[2]);

    bool holds = true;
    if (first_check < argc) {
        moraine_engine *engine = NULL;
        must(moraine_engine_open(model, &options, &engine, &error));
        warm_up(engine);
        printf("%s, %u of %u experts in VRAM\n", engine->plan.device ? engine->plan.device : "CPU",
               moraine_engine_stats(engine)->experts_in_vram, engine->plan.experts);
        for (int i = first_check; i < argc; i++)
            holds = run_check(engine, argv[i], i == argc - 1, expected) && holds;
        moraine_engine_close(engine);
    }
    free(expected);
    moraine_model_close(model);
    return !holds;
}
