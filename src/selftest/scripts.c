#include "selftest/scripts.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "base/hash.h"
#include "model/forward.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROWS = 48, SMALL_CARD = 1, LARGE_CARD = 128 }; /* the last two in multiprocessors */

struct mr_player {
    const mr_script *script;
    const mr_cast *cast;
    mr_backend *backend;
    const mr_backend_ops *op;
    const mr_dims *dims;
    mr_sight **sights;
    bool starved; /* a sight is missing, for lack of RAM */

    mr_batch batch;
    mr_segment segment;
    mr_rope_angles rotations[MOST_ROWS];
    uint32_t logit_rows[MR_DECODE_ROWS];
    mr_sight *logits;
    uint64_t seed;
    float *streams; /* as they were before the latest operation */
};

typedef struct pass {
    uint32_t rows, card;
    uint32_t tentative, kept;
    uint32_t skipped; /* tokens before the pass, whose keys and values stay zero */
    bool draft, chained;
} pass;

/* ---- Looking ---- */

static bool is_prompt(const mr_player *p) {
    return p->batch.rows > MR_DECODE_ROWS;
}

static uint32_t streams_width(const mr_player *p) {
    return p->dims->hc_count * p->dims->hidden_size;
}

static mr_sight *add_sight(mr_player *p, const char *name, mr_sight like) {
    snprintf(like.check, sizeof like.check, "%s: %s%.31s", is_prompt(p) ? "prompt" : "decode",
             p->dims->arch == MR_ARCH_QWEN4EXP ? "" : "qwen35 ", name);
    like.rows = p->batch.rows;
    mr_sight *sight = mr_sights_add(p->sights, &like);
    p->starved |= !sight;
    return sight;
}

static void see(mr_player *p, const char *name, mr_tap tap, uint32_t width) {
    mr_sight *sight = add_sight(p, name, (mr_sight){.width = width});
    if (sight)
        p->op->get(p->backend, tap, sight->values);
}

static void refresh_streams(mr_player *p) {
    mr_specimen_noise(++p->seed, (size_t)p->batch.rows * streams_width(p), p->streams);
    p->op->set(p->backend, MR_TAP_STREAMS, p->streams);
}

/* What the latest operation added to the streams; and what it chose, if `like` has room for that. */
static void see_change(mr_player *p, const char *name, mr_sight like, mr_tap choices) {
    like.width = streams_width(p);
    mr_sight *sight = add_sight(p, name, like);
    if (!sight)
        return;
    p->op->get(p->backend, MR_TAP_STREAMS, sight->values);
    for (size_t i = 0; i < (size_t)sight->rows * sight->width; i++) {
        const float now = sight->values[i];
        sight->values[i] -= p->streams[i];
        p->streams[i] = now;
    }
    if (sight->choosing)
        p->op->get(p->backend, choices, sight->choices);
}

static void see_sum(mr_player *p, const char *name) {
    see_change(p, name, (mr_sight){0}, MR_TAP_STREAMS);
}

static void see_experts(mr_player *p, const char *name) {
    static const char *const choosing[] = {"decode: choice of experts", "prompt: choice of experts"};
    see_change(p, name,
               (mr_sight){.choosing = p->dims->experts ? choosing[is_prompt(p)] : NULL,
                          .choice_count = p->dims->experts_used},
               MR_TAP_EXPERTS);
}

static void keep_logits(void *user, uint32_t row, const float *logits) {
    const mr_player *p = user;
    if (p->logits)
        memcpy(p->logits->values + (size_t)row * p->logits->width, logits, p->logits->width * sizeof *logits);
}

static void want_logits(mr_player *p) {
    p->batch.logit_count = p->batch.rows;
    p->logits = add_sight(p, "logits", (mr_sight){.width = p->dims->vocabulary});
}

/* ---- Passes ---- */

static void prepare(mr_player *p, const pass *next) {
    const mr_weights *weights = p->backend->weights;
    if (p->cast->card)
        p->cast->card->multiprocessors = next->card;
    p->segment.position += next->skipped;
    p->segment.rows = next->rows;
    p->segment.speculative = next->tentative;
    p->segment.chained = next->chained;
    for (uint32_t row = 0; row < next->rows; row++) {
        for (int i = 0; i < MR_ROPE / 2; i++) {
            const float angle = (float)(p->segment.position + row) / (float)(1 + i * i);
            p->rotations[row].cos[i] = cosf(angle);
            p->rotations[row].sin[i] = sinf(angle);
        }
    }
    const mr_matrix *table = &weights->ngram.table;
    const size_t token = p->segment.position % (p->dims->vocabulary - MOST_ROWS);
    p->batch = (mr_batch){
        .draft = next->draft,
        .rows = next->rows,
        .segment_count = 1,
        .segments = &p->segment,
        .embeddings = weights->embedding.data + token * weights->embedding.row_bytes,
        .ngram_rows =
            p->dims->ngram_heads ? table->data + token * p->dims->ngram_heads * table->row_bytes : NULL,
        .rope = p->rotations,
        .block_rope = p->rotations,
        .logit_rows = p->logit_rows,
        .user = p,
        .on_logits = keep_logits,
    };
}

static moraine_status run_passes(mr_player *p, const pass *passes, size_t count, bool with_logits,
                                 void (*operations)(mr_player *), moraine_error *error) {
    for (const pass *next = passes; next < passes + count; next++) {
        prepare(p, next);
        if (with_logits && !is_prompt(p))
            want_logits(p);
        if (operations) {
            MR_TRY(p->op->begin(p->backend, &p->batch, NULL, error));
            operations(p);
            MR_TRY(p->op->end(p->backend, error));
        } else {
            MR_TRY(mr_forward(p->backend, &p->batch, error));
        }
        if (next->tentative)
            p->op->state_accept(p->backend, p->segment.state, next->kept);
        p->segment.position += next->rows - next->tentative + next->kept;
    }
    return MORAINE_OK;
}

/* ---- Attention ---- */

static void attend(mr_player *p) {
    static const char *const choosing[] = {"decode: choice of blocks", "prompt: choice of blocks"};
    refresh_streams(p);
    p->op->hc_pre(p->backend, 0, MR_BEFORE_ATTENTION);
    p->op->attention(p->backend, 0);
    see_change(p, p->script->limits.kv == MORAINE_KV_INT8 ? "attention, int8" : "attention, f16",
               (mr_sight){.choosing = choosing[is_prompt(p)], .choice_count = p->dims->index_blocks},
               MR_TAP_BLOCKS);
}

static moraine_status zero_pages(mr_player *p, moraine_error *error) {
    void *zeros = calloc(1, p->backend->saved.page_bytes);
    moraine_status status = zeros ? MORAINE_OK : mr_fail_memory(error, "the self-test");
    for (uint32_t page = 0; status == MORAINE_OK && page < p->segment.state->capacity / MR_PAGE_TOKENS;
         page++)
        status = p->op->page_load(p->backend, p->segment.state, page, zeros, error);
    free(zeros);
    return status;
}

/* Both prompts run into a new page. With the third, the second leaves VRAM if K/V is kept in RAM. */
static moraine_status play_attention(mr_player *p, moraine_error *error) {
    static const pass passes[] = {{.rows = MOST_ROWS, .card = SMALL_CARD, .skipped = MR_PAGE_TOKENS - 24},
                                  {.rows = 16, .card = LARGE_CARD, .skipped = MR_PAGE_TOKENS - 32},
                                  {.rows = 1, .card = SMALL_CARD},
                                  {.rows = MR_DECODE_ROWS, .card = LARGE_CARD}};
    MR_TRY(zero_pages(p, error));
    return run_passes(p, passes, MR_COUNT(passes), false, attend, error);
}

/* ---- Layers ---- */

static void check_mixer(mr_player *p, const char *name, mr_hc_role role) {
    p->op->hc_pre(p->backend, 0, role);
    see(p, name, MR_TAP_INPUT, p->dims->hidden_size);
    see(p, name, MR_TAP_INJECT, p->dims->hc_count);
}

static void check_main_layers(mr_player *p) {
    p->op->ngram(p->backend);
    see_sum(p, "n-grams");
    refresh_streams(p);
    check_mixer(p, "mixer, other types", MR_BEFORE_MOE);
    check_mixer(p, "mixer, BF16", MR_BEFORE_ATTENTION);
    p->op->delta(p->backend, 0);
    see_sum(p, "DeltaNet");
}

static void check_sibling_layers(mr_player *p) {
    check_mixer(p, "norm", MR_BEFORE_ATTENTION);
    p->op->delta(p->backend, 0);
    see_sum(p, "DeltaNet");
    p->op->attention(p->backend, 1);
    see_sum(p, "attention");
    p->op->moe(p->backend, 1);
    see_experts(p, p->dims->experts ? "experts" : "FFN");
    refresh_streams(p);
    p->op->steer(p->backend, 1);
    see_sum(p, "control vector");
}

static void run_main_pass(mr_player *p) {
    p->op->embed(p->backend);
    see(p, "embedding", MR_TAP_STREAMS, streams_width(p));
    refresh_streams(p);
    (mr_has_hc(p->dims) ? check_main_layers : check_sibling_layers)(p);
    refresh_streams(p);
    p->op->logits(p->backend);
    p->op->mtp_input(p->backend);
    see(p, "draft layer", MR_TAP_STREAMS, streams_width(p));
    p->op->hc_pre(p->backend, p->dims->layers, MR_BEFORE_ATTENTION);
    p->op->mtp_store_kv(p->backend);
}

static void run_draft_pass(mr_player *p) {
    p->op->mtp_input(p->backend);
    see(p, "draft layer", MR_TAP_STREAMS, streams_width(p));
    refresh_streams(p);
    p->op->hc_pre(p->backend, p->dims->layers, MR_BEFORE_ATTENTION);
    p->op->attention(p->backend, p->dims->layers);
    see_sum(p, "draft layer");
    p->op->logits(p->backend);
}

/* Rows that stand are replayed by a prompt, and then by a decode pass. */
static moraine_status play_layers(mr_player *p, moraine_error *error) {
    static const pass passes[] = {{.rows = MR_DECODE_ROWS, .card = LARGE_CARD, .tentative = 7, .kept = 6},
                                  {.rows = 19, .card = SMALL_CARD},
                                  {.rows = 3, .card = SMALL_CARD, .tentative = 2, .kept = 1},
                                  {.rows = 1, .card = LARGE_CARD}};
    static const pass drafts[] = {{.rows = 1, .card = SMALL_CARD, .draft = true},
                                  {.rows = 1, .card = LARGE_CARD, .draft = true, .chained = true}};
    MR_TRY(run_passes(p, passes, MR_COUNT(passes), true, run_main_pass, error));
    return run_passes(p, drafts, MR_COUNT(drafts), true, run_draft_pass, error);
}

/* ---- Experts ---- */

static void run_experts(mr_player *p) {
    refresh_streams(p);
    p->op->hc_pre(p->backend, 0, MR_BEFORE_MOE);
    for (uint32_t layer = 0; layer < p->dims->layers; layer++) {
        const mr_matrix *parts = p->backend->weights->layers[layer].moe.routed;
        char name[MR_CHECK_NAME];
        snprintf(name, sizeof name, "experts, %s and %s", mr_type_describe(parts[MR_GATE].type)->name,
                 mr_type_describe(parts[MR_DOWN].type)->name);
        p->op->moe(p->backend, layer);
        see_experts(p, name);
    }
}

/* A small card has thin patches where a large one has full ones. */
static moraine_status play_experts(mr_player *p, moraine_error *error) {
    static const pass passes[] = {{.rows = 1, .card = SMALL_CARD},
                                  {.rows = 5, .card = LARGE_CARD},
                                  {.rows = 9, .card = SMALL_CARD},
                                  {.rows = MOST_ROWS, .card = LARGE_CARD}};
    return run_passes(p, passes, MR_COUNT(passes), false, run_experts, error);
}

/* ---- Pictures ---- */

static moraine_status play_picture(mr_player *p, moraine_error *error) {
    enum { TOKENS = MR_PICTURE_SIDE * MR_PICTURE_SIDE };
    const mr_vision *vision = &p->cast->specimen->vision;
    mr_sight *sight = mr_sights_add(
        p->sights, &(mr_sight){.check = "pictures", .rows = TOKENS, .width = vision->output_size});
    if (!sight)
        return mr_fail_memory(error, "the self-test");
    uint8_t rgb[TOKENS * MR_TOKEN_PATCHES * MR_PATCH_VALUES];
    for (size_t i = 0; i < sizeof rgb; i++)
        rgb[i] = (uint8_t)mr_random_at(0, i);
    mr_encoding encoding = {vision, MR_PICTURE_SIDE, MR_PICTURE_SIDE, rgb, .vectors = sight->values};
    if (p->cast->card)
        p->cast->card->multiprocessors = LARGE_CARD;
    const moraine_status status =
        p->cast->card ? mr_gpu_encode(p->backend, &encoding, INFINITY, error)
                      : mr_cpu_encode(&encoding, MR_CPU_REFERENCE, p->cast->pool, INFINITY, error);
    mr_encoding_end(&encoding);
    return status;
}

/* ---- Scripts ---- */

static moraine_status play_whole_passes(mr_player *p, moraine_error *error) {
    static const pass passes[] = {{.rows = 2, .card = SMALL_CARD}, {.rows = 2, .card = SMALL_CARD}};
    return run_passes(p, passes, MR_COUNT(passes), true, NULL, error);
}

#define LIMITS(pages) .max_rows = MOST_ROWS, .max_context = (pages)*MR_PAGE_TOKENS

const mr_script mr_scripts[MR_SCRIPTS] = {
    {MR_SPECIMEN_LAYERS, {LIMITS(1)}, play_layers},
    {MR_SPECIMEN_HEADS, {LIMITS(3), .kv = MORAINE_KV_F16}, play_attention},
    {MR_SPECIMEN_HEADS,
     {LIMITS(3), .kv = MORAINE_KV_INT8, .kv_resident = 2 * MR_PAGE_TOKENS},
     play_attention},
    {MR_SPECIMEN_EXPERTS, {LIMITS(1)}, play_experts},
    {MR_SPECIMEN_QWEN35, {LIMITS(1)}, play_picture},
    {MR_SPECIMEN_QWEN35MOE, {LIMITS(1), .kv = MORAINE_KV_F16}, play_layers},
    {MR_SPECIMEN_QWEN35, {LIMITS(1), .kv = MORAINE_KV_INT8}, play_layers},
};
const mr_script mr_script_of_passes = {MR_SPECIMEN_LAYERS, {LIMITS(1)}, play_whole_passes};

static moraine_status play(mr_player *p, moraine_error *error) {
    if (!(p->streams = calloc((size_t)MOST_ROWS * streams_width(p), sizeof *p->streams)))
        return mr_fail_memory(error, "the self-test");
    for (uint32_t row = 0; row < MR_DECODE_ROWS; row++)
        p->logit_rows[row] = row;
    MR_TRY(p->op->state_new(p->backend, &p->segment.state, error));
    MR_TRY(p->op->state_reserve(p->backend, p->segment.state, p->script->limits.max_context, error));
    MR_TRY(p->script->play(p, error));
    return p->starved ? mr_fail_memory(error, "the self-test") : MORAINE_OK;
}

moraine_status mr_script_play(const mr_script *script, const mr_cast *cast, mr_sight **sights,
                              moraine_error *error) {
    mr_backend *backend = cast->backend;
    mr_player p = {.script = script,
                   .cast = cast,
                   .backend = backend,
                   .op = backend->ops,
                   .dims = &backend->weights->dims,
                   .sights = sights};
    const moraine_status status = play(&p, error);
    if (p.segment.state)
        p.op->state_free(backend, p.segment.state);
    free(p.streams);
    return status;
}
