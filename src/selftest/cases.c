/* The self-test's cases. Each runs a back end's operations on random inputs and records their outputs
 * through taps. */
#include "selftest/cases.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "backend/gpu/kernels/mmq_args.h"
#include "base/hash.h"
#include "model/forward.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 48, SMALL_GPU = 1, LARGE_GPU = 128 }; /* the last two in multiprocessors */

struct mr_case_runner {
    const mr_test_case *test_case;
    const mr_test_target *target;
    mr_backend *backend;
    const mr_backend_ops *op;
    const mr_dims *dims;
    mr_test_output **outputs;
    bool out_of_memory; /* an output is missing */

    mr_batch batch;
    mr_segment segment;
    mr_rope_angles rope[MAX_ROWS];
    uint32_t logit_rows[MR_DECODE_ROWS];
    mr_test_output *logits, *top_is_right;
    mr_top_logits top; /* of the latest row */
    uint64_t seed;
    float *streams; /* as they were before the latest operation */
};

typedef struct pass {
    uint32_t rows, multiprocessors;
    uint32_t speculative, accepted;
    uint32_t skipped; /* tokens before the pass, whose keys and values stay zero */
    bool draft, chained;
} pass;

/* ---- Recording outputs ---- */

static bool is_prefill(const mr_case_runner *r) {
    return r->batch.rows > MR_DECODE_ROWS;
}

static uint32_t streams_width(const mr_case_runner *r) {
    return r->dims->hc_count * r->dims->hidden_size;
}

static mr_test_output *add_output(mr_case_runner *r, const char *name, mr_test_output like) {
    snprintf(like.check, sizeof like.check, "%s: %s%.31s", is_prefill(r) ? "prefill" : "decode",
             r->dims->arch == MR_ARCH_QWEN4EXP ? "" : "qwen35 ", name);
    like.rows = r->batch.rows;
    mr_test_output *output = mr_test_outputs_add(r->outputs, &like);
    r->out_of_memory |= !output;
    return output;
}

static void record(mr_case_runner *r, const char *name, mr_tap tap, uint32_t width) {
    mr_test_output *output = add_output(r, name, (mr_test_output){.width = width});
    if (output)
        r->op->get(r->backend, tap, output->values);
}

static void randomise_streams(mr_case_runner *r) {
    mr_random_noise(++r->seed, (size_t)r->batch.rows * streams_width(r), r->streams);
    r->op->set(r->backend, MR_TAP_STREAMS, r->streams);
}

/* What the latest operation added to the streams; and what it chose, if `like` has room for that. */
static void record_change(mr_case_runner *r, const char *name, mr_test_output like, mr_tap choices) {
    like.width = streams_width(r);
    mr_test_output *output = add_output(r, name, like);
    if (!output)
        return;
    r->op->get(r->backend, MR_TAP_STREAMS, output->values);
    for (size_t i = 0; i < (size_t)output->rows * output->width; i++) {
        const float now = output->values[i];
        output->values[i] -= r->streams[i];
        r->streams[i] = now;
    }
    if (output->choice_check)
        r->op->get(r->backend, choices, output->choices);
}

static void record_residual(mr_case_runner *r, const char *name) {
    record_change(r, name, (mr_test_output){0}, MR_TAP_STREAMS);
}

static void record_experts(mr_case_runner *r, const char *name) {
    static const char *const choice_check[] = {"decode: choice of experts", "prefill: choice of experts"};
    record_change(r, name,
                  (mr_test_output){.choice_check = r->dims->experts ? choice_check[is_prefill(r)] : NULL,
                                   .choice_count = r->dims->experts_used},
                  MR_TAP_EXPERTS);
}

static bool keep_top_logits(void *user, uint32_t row, const mr_top_logits *top) {
    (void)row;
    ((mr_case_runner *)user)->top = *top;
    return false;
}

/* Whether they are those of the row, and not none. */
static bool are_top_logits_of(const mr_top_logits *top, const float *logits, uint32_t tokens) {
    uint32_t above = 0, listed = 0;
    for (uint32_t token = 0; token < tokens; token++) {
        if (!(logits[token] > top->threshold))
            continue;
        above++;
        uint32_t i = 0;
        while (i < MR_MIN(top->count, MR_TOP_LOGITS) && top->tokens[i].token != token)
            i++;
        listed += i < MR_MIN(top->count, MR_TOP_LOGITS) && top->tokens[i].logit == logits[token];
    }
    return above > 0 && listed == above && top->count == above;
}

static void keep_logits(void *user, uint32_t row, const float *logits) {
    const mr_case_runner *r = user;
    if (r->top_is_right)
        r->top_is_right->values[row] =
            !r->target->gpu || are_top_logits_of(&r->top, logits, r->dims->vocabulary);
    if (r->logits)
        memcpy(r->logits->values + (size_t)row * r->logits->width, logits, r->logits->width * sizeof *logits);
}

static void want_logits(mr_case_runner *r) {
    r->batch.logit_count = r->batch.rows;
    r->logits = add_output(r, "logits", (mr_test_output){.width = r->dims->vocabulary});
    r->top_is_right = add_output(r, "top logits", (mr_test_output){.width = 1});
}

/* ---- Passes ---- */

static void prepare(mr_case_runner *r, const pass *next) {
    const mr_weights *weights = r->backend->weights;
    if (r->target->gpu)
        r->target->gpu->multiprocessors = next->multiprocessors;
    r->segment.position += next->skipped;
    r->segment.rows = next->rows;
    r->segment.speculative = next->speculative;
    r->segment.chained = next->chained;
    for (uint32_t row = 0; row < next->rows; row++) {
        for (int i = 0; i < MR_ROPE / 2; i++) {
            const float angle = (float)(r->segment.position + row) / (float)(1 + i * i);
            r->rope[row].cos[i] = cosf(angle);
            r->rope[row].sin[i] = sinf(angle);
        }
    }
    const mr_matrix *table = &weights->ngram.table;
    const size_t token = r->segment.position % (r->dims->vocabulary - MAX_ROWS);
    r->batch = (mr_batch){
        .draft = next->draft,
        .rows = next->rows,
        .segment_count = 1,
        .segments = &r->segment,
        .embeddings = weights->embedding.data + token * weights->embedding.row_bytes,
        .ngram_rows =
            r->dims->ngram_heads ? table->data + token * r->dims->ngram_heads * table->row_bytes : NULL,
        .rope = r->rope,
        .block_rope = r->rope,
        .logit_rows = r->logit_rows,
        .user = r,
        .on_logits = keep_logits,
        .on_top_logits = keep_top_logits,
    };
}

static moraine_status run_passes(mr_case_runner *r, const pass *passes, size_t count, bool with_logits,
                                 void (*operations)(mr_case_runner *), moraine_error *error) {
    for (const pass *next = passes; next < passes + count; next++) {
        prepare(r, next);
        if (with_logits && !is_prefill(r))
            want_logits(r);
        if (operations) {
            MR_TRY(r->op->begin(r->backend, &r->batch, NULL, error));
            operations(r);
            MR_TRY(r->op->end(r->backend, error));
        } else {
            MR_TRY(mr_forward(r->backend, &r->batch, error));
        }
        if (next->speculative)
            r->op->state_accept(r->backend, r->segment.state, next->accepted);
        r->segment.position += next->rows - next->speculative + next->accepted;
    }
    return MORAINE_OK;
}

/* ---- Attention ---- */

static void attend(mr_case_runner *r) {
    static const char *const choice_check[] = {"decode: choice of blocks", "prefill: choice of blocks"};
    randomise_streams(r);
    r->op->hc_pre(r->backend, 0, MR_BEFORE_ATTENTION);
    r->op->attention(r->backend, 0);
    record_change(
        r, r->test_case->limits.kv == MORAINE_KV_INT8 ? "attention, int8" : "attention, f16",
        (mr_test_output){.choice_check = choice_check[is_prefill(r)], .choice_count = r->dims->index_blocks},
        MR_TAP_BLOCKS);
}

static moraine_status zero_pages(mr_case_runner *r, moraine_error *error) {
    void *zeros = calloc(1, r->backend->saved.page_bytes);
    moraine_status status = zeros ? MORAINE_OK : mr_fail_memory(error, "the self-test");
    for (uint32_t page = 0; status == MORAINE_OK && page < r->segment.state->capacity / MR_PAGE_TOKENS;
         page++)
        status = r->op->page_load(r->backend, r->segment.state, page, zeros, error);
    free(zeros);
    return status;
}

/* Both prefills run into a new KV page. With the third page, the second leaves VRAM if the KV cache is
 * kept in RAM. */
static moraine_status attention_case(mr_case_runner *r, moraine_error *error) {
    static const pass passes[] = {
        {.rows = MAX_ROWS, .multiprocessors = SMALL_GPU, .skipped = MR_PAGE_TOKENS - 24},
        {.rows = 16, .multiprocessors = LARGE_GPU, .skipped = MR_PAGE_TOKENS - 32},
        {.rows = 1, .multiprocessors = SMALL_GPU},
        {.rows = MR_DECODE_ROWS, .multiprocessors = LARGE_GPU}};
    MR_TRY(zero_pages(r, error));
    return run_passes(r, passes, MR_COUNT(passes), false, attend, error);
}

/* ---- Layers ---- */

static void check_hc_pre(mr_case_runner *r, const char *name, mr_hc_role role) {
    r->op->hc_pre(r->backend, 0, role);
    record(r, name, MR_TAP_INPUT, r->dims->hidden_size);
    record(r, name, MR_TAP_INJECT, r->dims->hc_count);
}

static void check_hc_layers(mr_case_runner *r) {
    r->op->ngram(r->backend);
    record_residual(r, "n-grams");
    randomise_streams(r);
    check_hc_pre(r, "hyper-connection, other types", MR_BEFORE_MOE);
    check_hc_pre(r, "hyper-connection, BF16", MR_BEFORE_ATTENTION);
    r->op->delta(r->backend, 0);
    record_residual(r, "DeltaNet");
}

static void check_single_stream_layers(mr_case_runner *r) {
    check_hc_pre(r, "norm", MR_BEFORE_ATTENTION);
    r->op->delta(r->backend, 0);
    record_residual(r, "DeltaNet");
    r->op->attention(r->backend, 1);
    record_residual(r, "attention");
    r->op->moe(r->backend, 1);
    record_experts(r, r->dims->experts ? "experts" : "FFN");
    randomise_streams(r);
    r->op->steer(r->backend, 1);
    record_residual(r, "control vector");
}

static void run_main_pass(mr_case_runner *r) {
    r->op->embed(r->backend);
    record(r, "embedding", MR_TAP_STREAMS, streams_width(r));
    randomise_streams(r);
    (mr_has_hc(r->dims) ? check_hc_layers : check_single_stream_layers)(r);
    randomise_streams(r);
    r->op->logits(r->backend);
    r->op->mtp_input(r->backend);
    record(r, "MTP layer", MR_TAP_STREAMS, streams_width(r));
    r->op->hc_pre(r->backend, r->dims->layers, MR_BEFORE_ATTENTION);
    r->op->mtp_store_kv(r->backend);
}

static void run_draft_pass(mr_case_runner *r) {
    r->op->mtp_input(r->backend);
    record(r, "MTP layer", MR_TAP_STREAMS, streams_width(r));
    randomise_streams(r);
    r->op->hc_pre(r->backend, r->dims->layers, MR_BEFORE_ATTENTION);
    r->op->attention(r->backend, r->dims->layers);
    record_residual(r, "MTP layer");
    r->op->logits(r->backend);
}

/* Each kind of pass replays rows that were accepted after the other, and a decode pass also its own kind's.
 */
static moraine_status layers_case(mr_case_runner *r, moraine_error *error) {
    static const pass passes[] = {
        {.rows = MR_DECODE_ROWS, .multiprocessors = LARGE_GPU, .speculative = 7, .accepted = 6},
        {.rows = 19, .multiprocessors = SMALL_GPU},
        {.rows = MR_K_MMQ_THIN_TOKENS + 1, .multiprocessors = SMALL_GPU, .speculative = 2, .accepted = 2},
        {.rows = 3, .multiprocessors = SMALL_GPU, .speculative = 2, .accepted = 1},
        {.rows = 2, .multiprocessors = LARGE_GPU},
        {.rows = 1, .multiprocessors = LARGE_GPU}};
    static const pass drafts[] = {{.rows = 1, .multiprocessors = SMALL_GPU, .draft = true},
                                  {.rows = 1, .multiprocessors = LARGE_GPU, .draft = true, .chained = true}};
    MR_TRY(run_passes(r, passes, MR_COUNT(passes), true, run_main_pass, error));
    return run_passes(r, drafts, MR_COUNT(drafts), true, run_draft_pass, error);
}

/* ---- Experts ---- */

static void run_experts(mr_case_runner *r) {
    randomise_streams(r);
    r->op->hc_pre(r->backend, 0, MR_BEFORE_MOE);
    for (uint32_t layer = 0; layer < r->dims->layers; layer++) {
        const mr_matrix *parts = r->backend->weights->layers[layer].moe.routed;
        char name[MR_CHECK_NAME];
        snprintf(name, sizeof name, "experts, %s and %s", mr_type_describe(parts[MR_GATE].type)->name,
                 mr_type_describe(parts[MR_DOWN].type)->name);
        r->op->moe(r->backend, layer);
        record_experts(r, name);
    }
}

/* A small GPU has thin expert tiles where a large one has full ones. */
static moraine_status experts_case(mr_case_runner *r, moraine_error *error) {
    static const pass passes[] = {{.rows = 1, .multiprocessors = SMALL_GPU},
                                  {.rows = 5, .multiprocessors = LARGE_GPU},
                                  {.rows = 9, .multiprocessors = SMALL_GPU},
                                  {.rows = MAX_ROWS, .multiprocessors = LARGE_GPU}};
    return run_passes(r, passes, MR_COUNT(passes), false, run_experts, error);
}

/* ---- The vision encoder ---- */

static moraine_status vision_case(mr_case_runner *r, moraine_error *error) {
    enum { TOKENS = MR_PICTURE_SIDE * MR_PICTURE_SIDE };
    const mr_vision *vision = &r->target->model->vision;
    mr_test_output *output = mr_test_outputs_add(
        r->outputs,
        &(mr_test_output){.check = "vision encoder", .rows = TOKENS, .width = vision->output_size});
    if (!output)
        return mr_fail_memory(error, "the self-test");
    uint8_t rgb[TOKENS * MR_TOKEN_PATCHES * MR_PATCH_VALUES];
    for (size_t i = 0; i < sizeof rgb; i++)
        rgb[i] = (uint8_t)mr_random_at(0, i);
    mr_encoding encoding = {vision, MR_PICTURE_SIDE, MR_PICTURE_SIDE, rgb, .vectors = output->values};
    if (r->target->gpu)
        r->target->gpu->multiprocessors = SMALL_GPU;
    const moraine_status status =
        r->target->gpu ? mr_gpu_encode(r->backend, &encoding, INFINITY, error)
                       : mr_cpu_encode(&encoding, MR_CPU_REFERENCE, r->target->pool, INFINITY, error);
    mr_encoding_end(&encoding);
    return status;
}

/* ---- The list of cases ---- */

static moraine_status whole_passes_case(mr_case_runner *r, moraine_error *error) {
    static const pass passes[] = {{.rows = 2, .multiprocessors = SMALL_GPU},
                                  {.rows = 2, .multiprocessors = SMALL_GPU}};
    return run_passes(r, passes, MR_COUNT(passes), true, NULL, error);
}

#define LIMITS(pages) .max_rows = MAX_ROWS, .max_context = (pages)*MR_PAGE_TOKENS

const mr_test_case mr_test_cases[MR_TEST_CASES] = {
    {MR_RANDOM_LAYERS, {LIMITS(1)}, layers_case},
    {MR_RANDOM_ATTENTION, {LIMITS(3), .kv = MORAINE_KV_F16}, attention_case},
    {MR_RANDOM_ATTENTION,
     {LIMITS(3), .kv = MORAINE_KV_INT8, .kv_resident = 2 * MR_PAGE_TOKENS},
     attention_case},
    {MR_RANDOM_EXPERTS, {LIMITS(1)}, experts_case},
    {MR_RANDOM_QWEN35, {LIMITS(1)}, vision_case},
    {MR_RANDOM_QWEN35MOE, {LIMITS(1), .kv = MORAINE_KV_F16}, layers_case},
    {MR_RANDOM_QWEN35, {LIMITS(1), .kv = MORAINE_KV_INT8}, layers_case},
};
const mr_test_case mr_whole_passes_case = {MR_RANDOM_LAYERS, {LIMITS(1)}, whole_passes_case};

static moraine_status run(mr_case_runner *r, moraine_error *error) {
    if (!(r->streams = calloc((size_t)MAX_ROWS * streams_width(r), sizeof *r->streams)))
        return mr_fail_memory(error, "the self-test");
    for (uint32_t row = 0; row < MR_DECODE_ROWS; row++)
        r->logit_rows[row] = row;
    MR_TRY(r->op->state_new(r->backend, &r->segment.state, error));
    MR_TRY(r->op->state_reserve(r->backend, r->segment.state, r->test_case->limits.max_context, error));
    MR_TRY(r->test_case->run(r, error));
    return r->out_of_memory ? mr_fail_memory(error, "the self-test") : MORAINE_OK;
}

moraine_status mr_test_case_run(const mr_test_case *test_case, const mr_test_target *target,
                                mr_test_output **outputs, moraine_error *error) {
    mr_backend *backend = target->backend;
    mr_case_runner r = {.test_case = test_case,
                        .target = target,
                        .backend = backend,
                        .op = backend->ops,
                        .dims = &backend->weights->dims,
                        .outputs = outputs};
    const moraine_status status = run(&r, error);
    if (r.segment.state)
        r.op->state_free(backend, r.segment.state);
    free(r.streams);
    return status;
}
