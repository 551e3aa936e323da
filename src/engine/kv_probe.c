/* Compares a saved KV page with the model's own, layer by layer, against the model's own rounding noise. */
#include "engine/kv_probe.h"

#include "backend/cpu/state.h"
#include "base/hash.h"
#include "engine/engine.h"
#include "format/quant.h"
#include "model/forward.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define EXACT_TOLERANCE 2e-4 /* of a token's relative error, on the CPU */
#define NOISE 5e-3f          /* the relative RMS of a rounding to 8 bits */
#define MARGIN 3             /* a saved page may differ this many times as much as the noisy one */

/* ---- Saved pages ---- */

/* Where version 1 of a saved format has each key and value. Strides are in bytes. */
typedef struct page_layout {
    mr_cpu_kv_type type;
    size_t layer, head, token, value; /* the last is from a key to its value */
    size_t scales, value_scales;      /* of int8: from a key to its f16 scales, and to its value's */
    uint8_t zero;                     /* of int8: the code of 0 */
} page_layout;

enum { KEY, VALUE, SCALE_BYTES = MR_HEAD / MR_HEAD_GROUP * sizeof(uint16_t) };

static page_layout layout_of(const mr_backend *backend) {
    const mr_dims *dims = &backend->weights->dims;
    const uint32_t format = backend->saved.layout;
    const bool gpu = format >> 24 == 'G';
    assert((format >> 16 & 0xff) == 1);
    page_layout l = {.type = !gpu ? format >> 4 & 0xf : format & 1 ? MR_CPU_KV_INT8 : MR_CPU_KV_F16};
    const size_t head_bytes = mr_head_bytes(l.type);
    l.layer = head_bytes * 2 * dims->kv_heads * MR_PAGE_TOKENS;
    if (gpu) { /* [token][head][key, value], and the scales of both after them */
        l.head = 2 * head_bytes;
        l.token = dims->kv_heads * l.head;
        l.value = l.type == MR_CPU_KV_INT8 ? MR_HEAD : head_bytes;
        l.scales = 2 * l.value;
        l.value_scales = l.scales + SCALE_BYTES;
        l.zero = 128;
    } else { /* [head][key, value][token], and then the indexer's block keys */
        l.token = head_bytes;
        l.value = MR_PAGE_TOKENS * l.token;
        l.head = 2 * l.value;
        l.scales = MR_HEAD;
        l.value_scales = l.value + l.scales;
        l.layer += dims->index_heads ? sizeof(float[MR_PAGE_BLOCKS][MR_INDEX_HEAD]) : 0;
    }
    return l;
}

/* Reads the key at `key`, or its value. */
static void read_head(const page_layout *l, const uint8_t *key, int part, float out[MR_HEAD]) {
    const uint8_t *data = key + (part == VALUE ? l->value : 0);
    if (l->type != MR_CPU_KV_INT8) {
        mr_dequantize(l->type == MR_CPU_KV_F16 ? MR_F16 : MR_F32, data, MR_HEAD, out);
        return;
    }
    float scales[MR_HEAD / MR_HEAD_GROUP];
    mr_dequantize(MR_F16, key + (part == VALUE ? l->value_scales : l->scales), MR_COUNT(scales), scales);
    for (size_t i = 0; i < MR_HEAD; i++) {
        const size_t group = i / MR_HEAD_GROUP;
        out[i] = (float)(int8_t)(data[i] - l->zero) * scales[group];
    }
}

/* ---- The probe ---- */

typedef struct probe {
    moraine_engine *engine;
    mr_backend *backend;
    mr_state *state;
    page_layout layout;
    const moraine_token *tokens;
    uint32_t count;
    uint8_t *own, *noisy; /* pages */
    float *vectors;       /* [count][hidden_size] */
} probe;

/* The batch's embeddings, each value times 1 + u, where u is uniform with an RMS of NOISE. */
static void add_noise(const probe *p, mr_batch *batch, uint32_t position) {
    const mr_matrix *table = &p->backend->weights->embedding;
    for (size_t row = 0; row < batch->rows; row++) {
        float *x = p->vectors + row * table->cols;
        mr_dequantize(table->type, batch->embeddings + row * table->row_bytes, table->cols, x);
        for (size_t i = 0; i < table->cols; i++)
            x[i] *= 1 + NOISE * sqrtf(3) * ((float)(mr_random_at(position + row, i) >> 40) / (1 << 23) - 1);
    }
    batch->vectors = p->vectors;
}

static moraine_status prefill(const probe *p, bool noisy, void *page, moraine_error *error) {
    moraine_engine *engine = p->engine;
    mr_backend *backend = p->backend;
    mr_span span = {.state = p->state, .tokens = p->tokens};
    backend->ops->state_clear(backend, p->state);
    MR_TRY(backend->ops->state_reserve(backend, p->state, p->count, error));
    for (; span.position < p->count; span.position += span.rows) {
        span.rows = MR_MIN(p->count - span.position, engine->plan.prefill);
        mr_batch batch = {0};
        MR_TRY(mr_inputs_build(engine->inputs, &span, 1, &batch, error));
        if (noisy)
            add_noise(p, &batch, span.position);
        MR_TRY(mr_forward(backend, &batch, error));
    }
    MR_TRY(mr_weight_files_check(&engine->files, error));
    return backend->ops->page_save(backend, span.state, 0, page, error);
}

/* A pass is interrupted when the process is suspended, for one. */
static moraine_status prefill_with_retry(const probe *p, bool noisy, void *page, moraine_error *error) {
    p->backend->interrupted = false;
    const moraine_status status = prefill(p, noisy, page, error);
    return status != MORAINE_OK && p->backend->interrupted ? prefill(p, noisy, page, error) : status;
}

/* Of one token's keys, or values, in all heads of a layer. Infinite if any is not a number. */
static double relative_error(const probe *p, const uint8_t *page, uint32_t layer, uint32_t token, int part) {
    const page_layout *l = &p->layout;
    double squares = 0, error_squares = 0;
    for (uint32_t head = 0; head < p->backend->weights->dims.kv_heads; head++) {
        const size_t at = layer * l->layer + head * l->head + token * l->token;
        float own[MR_HEAD], other[MR_HEAD];
        read_head(l, p->own + at, part, own);
        read_head(l, page + at, part, other);
        for (size_t i = 0; i < MR_HEAD; i++) {
            const double difference = (double)other[i] - own[i];
            squares += (double)own[i] * own[i];
            error_squares += difference * difference;
        }
    }
    return error_squares == 0 ? 0 : isfinite(error_squares) ? sqrt(error_squares / squares) : INFINITY;
}

static int ascending(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

enum { MEDIAN = 2, UPPER_QUARTILE = 3, MAXIMUM = 4 };

/* Of the tokens' errors. */
static double error_quartile(const probe *p, const uint8_t *page, uint32_t layer, int part, int quartile) {
    double errors[MR_KV_PROBE_TOKENS];
    for (uint32_t token = 0; token < p->count; token++)
        errors[token] = relative_error(p, page, layer, token, part);
    qsort(errors, p->count, sizeof *errors, ascending);
    return errors[(p->count - 1) * quartile / 4];
}

/* Other weights move every token, whereas a router's other choice moves a few tokens far: hence the median.
 * The noisy page's upper quartile allows for such choices being a little more frequent in the saved one. */
static bool is_within_noise(const probe *p, const uint8_t *saved, uint32_t layer, int part) {
    const double noise = fmax(error_quartile(p, p->noisy, layer, part, UPPER_QUARTILE), NOISE);
    return isfinite(noise) && error_quartile(p, saved, layer, part, MEDIAN) <= MARGIN * noise;
}

/* The MTP layer is left out, as it only shapes drafts. */
static moraine_status compare(const probe *p, const uint8_t *saved, bool *agrees, moraine_error *error) {
    const bool exact = !mr_engine_has_gpu(p->engine);
    MR_TRY(prefill_with_retry(p, false, p->own, error));
    if (!exact)
        MR_TRY(prefill_with_retry(p, true, p->noisy, error));
    *agrees = true;
    for (uint32_t layer = 0; layer < p->backend->weights->dims.attention_layers; layer++)
        for (int part = KEY; part <= VALUE; part++)
            *agrees &= exact ? error_quartile(p, saved, layer, part, MAXIMUM) <= EXACT_TOLERANCE
                             : is_within_noise(p, saved, layer, part);
    return MORAINE_OK;
}

static moraine_status probe_on(moraine_engine *engine, mr_backend *backend, const moraine_token *tokens,
                               uint32_t count, const void *page, bool *agrees, moraine_error *error) {
    probe p = {.engine = engine,
               .backend = backend,
               .layout = layout_of(backend),
               .tokens = tokens,
               .count = count,
               .own = malloc(backend->saved.page_bytes),
               .noisy = malloc(backend->saved.page_bytes),
               .vectors = calloc((size_t)count * backend->weights->dims.hidden_size, sizeof(float))};
    moraine_status status = p.own && p.noisy && p.vectors
                                ? backend->ops->state_new(backend, &p.state, error)
                                : mr_fail_memory(error, "checking a saved conversation");
    if (status == MORAINE_OK) {
        status = compare(&p, page, agrees, error);
        backend->ops->state_free(backend, p.state);
    }
    free(p.vectors);
    free(p.noisy);
    free(p.own);
    return status;
}

moraine_status mr_kv_probe(moraine_engine *engine, const moraine_token *tokens, uint32_t count,
                           const void *page, bool *agrees, moraine_error *error) {
    assert(count > 0 && count <= MR_KV_PROBE_TOKENS);
    if (!engine->plan.ram_dense)
        return probe_on(engine, mr_engine_backend(engine), tokens, count, page, agrees, error);
    /* The CPU's copy of the weights is not exact (cpu/dense.h), so another back end reads the files'. */
    mr_backend *exact = NULL;
    MR_TRY(mr_cpu_new(&engine->model->files->weights, engine->level, engine->plan.kv, engine->pool,
                      MR_MIN(MR_KV_PROBE_TOKENS, engine->plan.prefill), &exact, error));
    const moraine_status status = probe_on(engine, exact, tokens, count, page, agrees, error);
    exact->ops->free(exact);
    return status;
}
