/* Single operations of the GPU back end against the reference, at the real shapes, with every type and every
 * kind of scale. Each case is a layer of a synthetic model, and every row of it must be within 3%.
 *
 *   test_kernels [--simulated] [PATTERN]
 *
 * It runs on the machine's GPU if there is one. The simulated GPU gets the real row lengths, but fewer heads,
 * experts and tokens, and one kind of scale for each type in each role. */
#include "sim/sim.h"
#include "support/metrics.h"
#include "support/runner.h"
#include "support/runner_gpu.h"
#include "support/single_op.h"
#include "support/synthetic.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define LIMIT 0.03

enum {
    HIDDEN_SIZE = 2560,
    HC_RANK = 320,
    EXPERT_WIDTH = 640,
    EXPERTS = 512,
    EXPERTS_USED = 10,
    INDEX_BLOCKS = 512,
    LONG_BLOCK = 256, /* types with such blocks get rows that are rounded up to it */
    FEW_ROWS = 64,    /* of a matrix on the simulated GPU */
    REFERENCE_THREADS = 8,
};

#define TYPE(name, id, values, bytes) MR_##name,
static const mr_type types[] = {MR_TYPES(TYPE)};
static const char *const scale_names[SCALE_KINDS] = {"ordinary", "zero", "subnormal", "extreme"};

static bool simulated;
static bool one_multiprocessor; /* on which the GEMMs of prefill take their widest tiles */

/* ---- Comparing ---- */

typedef struct label {
    char text[96];
} label;

typedef struct comparison {
    op_case op_case;
    uint32_t rows;
    op_result got, expected;
} comparison;

/* What a test is not about is as small as it can be. */
static mr_dims smallest_dims(uint32_t layers) {
    return (mr_dims){.layers = layers,
                     .hidden_size = HIDDEN_SIZE,
                     .vocabulary = 64,
                     .context = 4096,
                     .hc_count = MR_HC_STREAMS,
                     .hc_rank = 32,
                     .heads = 1,
                     .kv_heads = 1,
                     .index_heads = 4,
                     .index_blocks = INDEX_BLOCKS,
                     .key_heads = 1,
                     .value_heads = 1,
                     .experts = 2,
                     .experts_used = 1,
                     .expert_width = 32,
                     .shared_width = 32,
                     .ngram_heads = 1,
                     .ngram_width = 32,
                     .epsilon = 1e-6f,
                     .rope_base = 1e7f};
}

static const uint32_t *usual_passes(void) {
    static const uint32_t few[] = {1, 3, 9, MR_DECODE_ROWS, 0}, many[] = {1, 3, 37, MR_DECODE_ROWS, 0};
    return simulated ? few : many;
}

static float *random_streams(synthetic *model, const uint32_t *passes) {
    size_t count = (size_t)op_case_rows(passes) * MR_HC_STREAMS * model->weights.dims.hidden_size;
    return random_floats(count, 1, &model->seed);
}

static moraine_status open_device(mr_device **device, moraine_error *error) {
    MR_TRY(runner_gpu_open_device(device, error));
    if (one_multiprocessor)
        mr_device_edit_info(*device)->multiprocessors = 1;
    return MORAINE_OK;
}

/* Half of each layer's experts are cached, and the others cross PCIe. The reference reads all rows at once.
 */
static comparison run_both(op_case t, bool same_routing) {
    comparison d = {.op_case = t, .rows = op_case_rows(t.passes)};
    runner_gpu gpu = {.cached = 0.5f, .in_ram = 1, .pcie_fraction = 1, .open_device = open_device};
    suite_target target = runner_gpu_target(&gpu);
    d.got = op_case_run(&target, &t, NULL);
    assert_int_equal(gpu.stats.experts_in_vram, t.weights->dims.layers * t.weights->dims.experts / 2);

    runner_cpu cpu = {.level = MR_CPU_REFERENCE,
                      .threads = MR_MIN(mr_thread_pool_default_threads(), REFERENCE_THREADS)};
    target = runner_cpu_target(&cpu);
    t.passes = (uint32_t[]){d.rows, 0};
    d.expected = op_case_run(&target, &t, same_routing ? &d.got : NULL);
    return d;
}

static void free_comparison(comparison *d) {
    op_result_free(&d->got);
    op_result_free(&d->expected);
}

/* `row` counts through all layers. NaN if the reference is all zeros, which would prove nothing. */
static double row_error(const comparison *d, size_t row) {
    size_t values = d->got.value_count, weights = d->got.weight_count;
    const float *expected = d->expected.values + row * values;
    size_t first = 0;
    while (first < values && expected[first] == 0)
        first++;
    if (first == values)
        return NAN;
    double error = relative_error(d->got.values + row * values, expected, values);
    double other =
        relative_error(d->got.weights + row * weights, d->expected.weights + row * weights, weights);
    return isnan(other) || other > error ? other : error;
}

static bool same_choices(const comparison *d, size_t row) {
    size_t count = d->got.choice_count;
    return memcmp(d->got.choices + row * count, d->expected.choices + row * count,
                  count * sizeof(uint32_t)) == 0;
}

/* Compares a model's layers, names each pass that is wrong, and frees the model. */
static void check_layers(synthetic *model, op_kind operation, const uint32_t *passes, const label *labels) {
    float *streams = random_streams(model, passes);
    comparison d = run_both((op_case){&model->weights, operation, passes, streams}, true);
    uint32_t wrong = 0;
    double worst = 0;
    for (size_t layer = 0, row = 0; layer < model->weights.dims.layers; layer++) {
        for (const uint32_t *pass = passes; *pass; pass++) {
            double error = 0;
            for (size_t end = row + *pass; row < end; row++) {
                double next = row_error(&d, row);
                error = isnan(next) || next > error ? next : error;
            }
            worst = fmax(worst, error);
            if (!(error <= LIMIT)) {
                print_error("%s, in a pass of %u rows: an error of %g\n", labels[layer].text, *pass, error);
                wrong++;
            }
        }
    }
    print_message("cases: %u, largest error of a row: %.4f\n", model->weights.dims.layers, worst);
    free_comparison(&d);
    free(streams);
    synthetic_free(model);
    assert_int_equal(wrong, 0);
}

/* ---- Every type, with every kind of scale ---- */

/* The types that fit one model, and a kind of scale for each. */
typedef struct selection {
    uint32_t count, granule; /* rows must be multiples of `granule` */
    mr_type types[MR_COUNT(types)];
    random_scales scales[MR_COUNT(types)];
    const uint32_t *passes;
} selection;

static label label_of(const char *role, mr_type type, random_scales scales) {
    label made;
    snprintf(made.text, sizeof made.text, "%s %s with %s scales", mr_type_describe(type)->name, role,
             scale_names[scales]);
    return made;
}

/* Each type takes the first `kinds` kinds of scale. On the simulated GPU the types take them in turn,
 * starting with `first`. */
static void select_scales(void (*check)(const selection *), random_scales first, uint32_t kinds,
                          const uint32_t *passes) {
    for (uint32_t round = 0; round < (simulated ? 1 : kinds); round++) {
        for (int long_blocks = 0; long_blocks < 2; long_blocks++) {
            selection s = {.granule = long_blocks ? LONG_BLOCK : 1, .passes = passes};
            for (size_t i = 0; i < MR_COUNT(types); i++) {
                if ((mr_type_describe(types[i])->block_values == LONG_BLOCK) != long_blocks)
                    continue;
                s.types[s.count] = types[i];
                s.scales[s.count++] = simulated ? (first + i) % kinds : round;
            }
            check(&s);
        }
    }
}

/* The activations that subnormal and extreme scales call for are beyond f16, which prefill holds them in. */
static void for_each_selection(void (*check)(const selection *), random_scales first) {
    select_scales(check, first, SCALE_KINDS, (uint32_t[]){1, 2, 3, MR_DECODE_ROWS, 0});
    select_scales(check, first, SCALES_SUBNORMAL,
                  simulated ? (uint32_t[]){9, 0} : (uint32_t[]){9, 37, 300, 0});
}

/* A norm that undoes the gain keeps the gates from saturating. */
static void check_hc_down(const selection *s) {
    mr_dims dims = smallest_dims(s->count);
    dims.hc_rank = simulated ? 32 : HC_RANK;
    synthetic model = synthetic_new(dims, false);
    label labels[MR_COUNT(types)];
    for (uint32_t i = 0; i < s->count; i++) {
        mr_hc *hc = &model.weights.layers[i].attention_hc;
        float gain = synthetic_retype(&model, &hc->down, s->types[i], s->scales[i]);
        synthetic_retype(&model, &hc->inject, s->types[i], s->scales[i]);
        hc->norm = synthetic_vector(&model, (size_t)MR_HC_STREAMS * HIDDEN_SIZE, MR_HC_STREAMS / gain);
        labels[i] = label_of("hyper-connection down and inject", s->types[i], s->scales[i]);
    }
    check_layers(&model, OP_HC_PRE, s->passes, labels);
}

static void check_hc_up(const selection *s) {
    mr_dims dims = smallest_dims(s->count);
    dims.hc_rank = (uint32_t)mr_round_up(HC_RANK, s->granule);
    dims.hidden_size = simulated ? FEW_ROWS : HIDDEN_SIZE;
    synthetic model = synthetic_new(dims, false);
    label labels[MR_COUNT(types)];
    for (uint32_t i = 0; i < s->count; i++) {
        mr_hc *hc = &model.weights.layers[i].attention_hc;
        float gain = synthetic_retype(&model, &hc->up, s->types[i], s->scales[i]);
        hc->down = synthetic_floats(&model, 2 / gain, hc->down.rows, hc->down.cols);
        labels[i] = label_of("hyper-connection up", s->types[i], s->scales[i]);
    }
    check_layers(&model, OP_HC_PRE, s->passes, labels);
}

static void check_projections(const selection *s) {
    mr_dims dims = smallest_dims(s->count);
    dims.key_heads = simulated ? 1 : 16;
    dims.value_heads = simulated ? 2 : 48;
    synthetic model = synthetic_new(dims, false);
    label labels[MR_COUNT(types)];
    for (uint32_t i = 0; i < s->count; i++) {
        mr_layer *layer = &model.weights.layers[i];
        mr_delta *d = &layer->delta;
        float gain = synthetic_retype(&model, &d->qkv, s->types[i], s->scales[i]);
        mr_matrix *others[] = {&d->gate, &d->alpha, &d->beta, &d->out};
        for (size_t j = 0; j < MR_COUNT(others); j++)
            synthetic_retype(&model, others[j], s->types[i], s->scales[i]);
        layer->attention_hc = synthetic_hc(&model, MR_HC_STREAMS / gain);
        labels[i] = label_of("DeltaNet projections", s->types[i], s->scales[i]);
    }
    check_layers(&model, OP_DELTA, s->passes, labels);
}

/* More than half of the experts are used, so that each row has some that are cached and some that are not. */
static synthetic new_experts_model(uint32_t layers, uint32_t width, uint32_t expert_width) {
    mr_dims dims = smallest_dims(layers);
    dims.hidden_size = width;
    dims.experts = simulated ? 2 : EXPERTS_USED + 2;
    dims.experts_used = simulated ? 2 : EXPERTS_USED;
    dims.expert_width = dims.shared_width = expert_width;
    return synthetic_new(dims, false);
}

/* Shared and routed experts get the same types, and so the same share of the output. */
static void retype_experts(synthetic *model, uint32_t layer, const mr_type parts[MR_PARTS],
                           random_scales scales) {
    mr_moe *moe = &model->weights.layers[layer].moe;
    float gains[MR_PARTS];
    for (int part = 0; part < MR_PARTS; part++) {
        gains[part] = synthetic_retype(model, &moe->shared[part], parts[part], scales);
        synthetic_retype_experts(model, moe, part, parts[part], scales);
    }
    model->weights.layers[layer].moe_hc = synthetic_hc(model, MR_HC_STREAMS / gains[MR_GATE]);
    moe->router = synthetic_floats(model, gains[MR_GATE] / 2, moe->router.rows, moe->router.cols);
    moe->shared_router = synthetic_floats(model, gains[MR_GATE] / 2, 1, moe->router.cols);
}

static void check_experts_of_size(const selection *s, uint32_t width, uint32_t expert_width) {
    synthetic model = new_experts_model(s->count, (uint32_t)mr_round_up(width, s->granule),
                                        (uint32_t)mr_round_up(expert_width, s->granule));
    label labels[MR_COUNT(types)];
    for (uint32_t i = 0; i < s->count; i++) {
        retype_experts(&model, i, (mr_type[]){s->types[i], s->types[i], s->types[i]}, s->scales[i]);
        labels[i] = label_of("experts", s->types[i], s->scales[i]);
    }
    check_layers(&model, OP_MOE, s->passes, labels);
}

static void check_experts(const selection *s) {
    if (simulated) {
        check_experts_of_size(s, HIDDEN_SIZE, FEW_ROWS);
        check_experts_of_size(s, 2 * LONG_BLOCK, EXPERT_WIDTH);
    } else {
        check_experts_of_size(s, HIDDEN_SIZE, EXPERT_WIDTH);
    }
}

/* With short blocks, rows end inside a chunk. */
static void check_narrow_experts(const selection *s) {
    check_experts_of_size(s, LONG_BLOCK + FEW_ROWS, FEW_ROWS);
}

static void hc_down(void **state) {
    (void)state;
    for_each_selection(check_hc_down, SCALES_ORDINARY);
}

static void hc_up(void **state) {
    (void)state;
    for_each_selection(check_hc_up, SCALES_ZERO);
}

static void projections(void **state) {
    (void)state;
    for_each_selection(check_projections, SCALES_SUBNORMAL);
}

static void experts(void **state) {
    (void)state;
    for_each_selection(check_experts, SCALES_EXTREME);
}

static void experts_of_mixed_types(void **state) {
    (void)state;
    static const mr_type mixes[][MR_PARTS] = {
        {MR_IQ3_S, MR_IQ3_S, MR_IQ4_NL}, {MR_IQ2_XS, MR_F16, MR_Q2_0}, {MR_BF16, MR_Q4_K, MR_Q8_0},
        {MR_Q2_0, MR_Q6_K, MR_F32},      {MR_Q8_0, MR_IQ1_M, MR_Q5_1},
    };
    uint32_t count = simulated ? 2 : MR_COUNT(mixes);
    synthetic model = new_experts_model(count, HIDDEN_SIZE, EXPERT_WIDTH);
    label labels[MR_COUNT(mixes)];
    for (uint32_t i = 0; i < count; i++) {
        retype_experts(&model, i, mixes[i], i % 2 ? SCALES_ZERO : SCALES_ORDINARY);
        snprintf(labels[i].text, sizeof labels[i].text, "gate %s, up %s, down %s",
                 mr_type_describe(mixes[i][MR_GATE])->name, mr_type_describe(mixes[i][MR_UP])->name,
                 mr_type_describe(mixes[i][MR_DOWN])->name);
    }
    check_layers(&model, OP_MOE, usual_passes(), labels);
}

/* A real GPU has one GEMM of prefill, and the simulated one both. The tests above took its int8 one. */
static void dequantizing_gemm(void **state) {
    if (!simulated)
        skip();
    const uint32_t passes[] = {9, 0};
    mr_sim_install(&(mr_sim_config){.gfx12_tiles = true});
    select_scales(check_projections, SCALES_ORDINARY, SCALES_SUBNORMAL, passes);
    select_scales(check_narrow_experts, SCALES_ORDINARY, SCALES_SUBNORMAL, passes);
    experts_of_mixed_types(state);
    mr_sim_install(&(mr_sim_config){0});
}

/* Every type in blocks of many tokens, whole and not, at sizes that suit the interpreter. The shared expert
 * takes the dense GEMM. */
static void wide_tiles(void **state) {
    (void)state;
    if (simulated)
        skip();
    const uint32_t passes[] = {77, 128, 169, 0};
    one_multiprocessor = true;
    select_scales(check_narrow_experts, SCALES_ORDINARY, 1, passes);
    one_multiprocessor = false;
}

/* ---- Operations with cases of their own ---- */

static void ngram_rows_of_160(void **state) {
    (void)state;
    mr_dims dims = smallest_dims(1);
    dims.hidden_size = simulated ? 256 : HIDDEN_SIZE;
    dims.ngram_heads = 16;
    dims.ngram_width = 160;
    synthetic model = synthetic_new(dims, false);
    synthetic_retype(&model, &model.weights.ngram.table, MR_IQ4_NL, SCALES_ZERO);
    check_layers(&model, OP_NGRAM, usual_passes(), &(label){"the n-gram table"});
}

static void logits_of_an_odd_vocabulary(void **state) {
    (void)state;
    mr_dims dims = smallest_dims(1);
    dims.hc_rank = HC_RANK;
    dims.vocabulary = 1001;
    synthetic model = synthetic_new(dims, false);
    synthetic_retype(&model, &model.weights.output, MR_Q6_K, SCALES_EXTREME);
    check_layers(&model, OP_LOGITS, usual_passes(), &(label){"the logits"});
}

/* From heads that forget everything at each token to heads that forget next to nothing. */
static void delta_with_steep_decays(void **state) {
    (void)state;
    mr_dims dims = smallest_dims(1);
    dims.hidden_size = simulated ? 256 : HIDDEN_SIZE;
    dims.key_heads = 16;
    dims.value_heads = 48;
    synthetic model = synthetic_new(dims, false);
    float *a = synthetic_vector(&model, dims.value_heads, 0);
    float *dt_bias = synthetic_vector(&model, dims.value_heads, 0);
    static const float biases[] = {25, 0, -8, 4};
    for (uint32_t head = 0; head < dims.value_heads; head++) {
        a[head] = -158 * powf(0.4f, (float)(head % 13));
        dt_bias[head] = biases[head % MR_COUNT(biases)];
    }
    mr_delta *delta = &model.weights.layers[0].delta;
    delta->a = a;
    delta->dt_bias = dt_bias;
    synthetic_retype(&model, &delta->out, MR_Q6_K, SCALES_ORDINARY);
    check_layers(&model, OP_DELTA, (uint32_t[]){1, 3, simulated ? 40 : 300, MR_DECODE_ROWS, 21, 1, 0},
                 &(label){"DeltaNet"});
}

/* A token that is repeated gives every chunk parallel keys, whose updates nearly cancel, and a state that
 * forgets nothing keeps every error. The passes end just before, at and just after a chunk's end. */
static void delta_with_repeated_tokens(void **state) {
    (void)state;
    enum { RUN = 50 };
    mr_dims dims = smallest_dims(1);
    dims.hidden_size = 256;
    dims.key_heads = 1;
    dims.value_heads = 9;
    synthetic model = synthetic_new(dims, false);
    float *a = synthetic_vector(&model, dims.value_heads, 0);
    for (uint32_t head = 0; head < dims.value_heads; head++)
        a[head] = -powf(0.1f, (float)head);
    model.weights.layers[0].delta.a = a;
    const uint32_t passes[] = {31, 32, 33, 2, simulated ? 130 : 4000, 1, 0};
    const size_t wide = (size_t)MR_HC_STREAMS * dims.hidden_size;
    float *streams = random_streams(&model, passes);
    for (size_t row = 0; row < op_case_rows(passes); row++)
        memmove(streams + row * wide, streams + row / RUN * RUN * wide, wide * sizeof *streams);
    comparison d = run_both((op_case){&model.weights, OP_DELTA, passes, streams}, true);
    double worst = 0;
    for (size_t row = 0; row < d.rows; row++) {
        assert_at_most(row_error(&d, row), LIMIT, "the error of row %zu", row);
        worst = fmax(worst, row_error(&d, row));
    }
    print_message("largest error of a row: %.4f\n", worst);
    free_comparison(&d);
    free(streams);
    synthetic_free(&model);
}

/* Prefill takes 128 rows at a time, in two halves. The rank is no multiple of a tile. */
static void hc_of_many_rows(void **state) {
    (void)state;
    mr_dims dims = smallest_dims(1);
    dims.hidden_size = simulated ? 160 : HIDDEN_SIZE;
    dims.hc_rank = 148;
    synthetic model = synthetic_new(dims, false);
    check_layers(&model, OP_HC_PRE, (uint32_t[]){5, 64, 65, 129, simulated ? 200 : 1500, 0},
                 &(label){"the hyper-connection"});
}

/* Rows from `first` on that chose as the reference did must be within the limit. The others flipped at a
 * near-tie and say nothing; few may. */
static void check_choices(const comparison *d, size_t first, size_t end, const char *what) {
    uint32_t flipped = 0;
    for (size_t row = first; row < end; row++) {
        if (same_choices(d, row))
            assert_at_most(row_error(d, row), LIMIT, "the error of row %zu", row);
        else
            flipped++;
    }
    print_message("%u of %zu rows have other %s\n", flipped, end - first, what);
    assert_at_most(flipped, (double)(end - first) / 5, "rows with other %s", what);
}

/* Layer 0 has each row of its router four times, so the cut falls within a tie. Layer 1's is all zeros. */
static void router_with_ties(void **state) {
    (void)state;
    enum { COPIES = 4, DISTINCT = EXPERTS / COPIES };
    mr_dims dims = smallest_dims(2);
    dims.experts = EXPERTS;
    dims.experts_used = EXPERTS_USED;
    synthetic model = synthetic_new(dims, false);
    mr_moe *moe = &model.weights.layers[0].moe;
    for (int part = 0; part < MR_PARTS; part++)
        synthetic_retype_experts(&model, moe, part, MR_Q4_0, SCALES_ORDINARY);
    /* Neighbours tie, and so do experts that lie far apart. */
    uint8_t *router = (uint8_t *)moe->router.data;
    for (size_t expert = 0; expert < EXPERTS; expert++)
        memmove(router + expert * moe->router.row_bytes,
                router + expert % (2 * DISTINCT) / 2 * 2 * moe->router.row_bytes, moe->router.row_bytes);
    model.weights.layers[1].moe = *moe;
    model.weights.layers[1].moe.router = synthetic_floats(&model, 0, EXPERTS, HIDDEN_SIZE);

    const uint32_t passes[] = {1, 3, simulated ? 9 : 300, MR_DECODE_ROWS, 0};
    float *streams = random_streams(&model, passes);
    comparison d = run_both((op_case){&model.weights, OP_MOE, passes, streams}, false);
    for (size_t row = 0; row < d.rows; row++) {
        const uint32_t *tied = d.got.choices + row * EXPERTS_USED;
        const uint32_t *zeros = tied + (size_t)d.rows * EXPERTS_USED;
        for (uint32_t i = 0; i < EXPERTS_USED; i++) {
            uint32_t lowest = tied[i - i % COPIES] % (2 * DISTINCT) / 2 * 2;
            assert_int_equal(tied[i], lowest + i % 2 + i % COPIES / 2 * 2 * DISTINCT);
            assert_int_equal(zeros[i], i);
        }
    }
    check_choices(&d, 0, d.rows, "experts");
    check_choices(&d, d.rows, 2 * (size_t)d.rows, "experts");
    free_comparison(&d);
    free(streams);
    synthetic_free(&model);
}

enum { KEY_COLUMNS = 32, BLOCK_KINDS = 7, EARLY_TOKENS = INDEX_BLOCKS * MR_INDEX_BLOCK };

/* The indexer's keys come to depend on the first columns of the streams alone. */
static void narrow_the_indexer(synthetic *model) {
    mr_layer *layer = &model->weights.layers[0];
    layer->attention_hc.up =
        synthetic_floats(model, 0, layer->attention_hc.up.rows, layer->attention_hc.up.cols);
    const mr_matrix *keys = &layer->attention.index_k;
    size_t kept = mr_type_bytes(keys->type, KEY_COLUMNS);
    for (size_t row = 0; row < keys->rows; row++)
        memset((uint8_t *)keys->data + row * keys->row_bytes + kept, 0, keys->row_bytes - kept);
}

/* Early blocks are of a few kinds, with equal keys. Early tokens are also so faint that their norm leaves
 * them a tenth of the size, which lets a single later token stand out in a sum over two thousand. */
static float *streams_with_tied_blocks(synthetic *model, const uint32_t *passes) {
    float *streams = random_streams(model, passes);
    size_t width = model->weights.dims.hidden_size, wide = MR_HC_STREAMS * width;
    for (size_t token = 0; token < EARLY_TOKENS; token++) {
        const float *kind = streams + token / MR_INDEX_BLOCK % BLOCK_KINDS * MR_INDEX_BLOCK * wide;
        float *row = streams + token * wide;
        for (size_t i = 0; i < wide; i++)
            row[i] = copysignf(0x1p-13f, i % width < KEY_COLUMNS ? kind[i] : row[i]);
    }
    return streams;
}

/* Token 2051 is the first that drops a block. Each size of pass then meets all four lengths of tail. */
static void attention_past_the_budget(void **state) {
    (void)state;
    mr_dims dims = smallest_dims(1);
    dims.hidden_size = simulated ? FEW_ROWS : HIDDEN_SIZE;
    dims.heads = simulated ? 2 : 24;
    dims.kv_heads = simulated ? 1 : 2;
    synthetic model = synthetic_new(dims, true);
    narrow_the_indexer(&model);
    const uint32_t prefill = simulated ? 22 : 150;
    const uint32_t passes[] = {EARLY_TOKENS, 3, 1, 1, 1, 1, 3, 3, MR_DECODE_ROWS, prefill, 0};
    float *streams = streams_with_tied_blocks(&model, passes);
    comparison d = run_both((op_case){&model.weights, OP_ATTENTION, passes, streams}, false);

    size_t row = 0;
    for (; (row + 1) / MR_INDEX_BLOCK <= INDEX_BLOCKS; row++)
        assert_at_most(row_error(&d, row), LIMIT, "the error of row %zu", row);
    check_choices(&d, row, d.rows - prefill, "blocks");
    check_choices(&d, d.rows - prefill, d.rows, "blocks");
    free_comparison(&d);
    free(streams);
    synthetic_free(&model);
}

/* Keeps a real GPU's context alive, which saves making one for each model. */
static int hold_gpu(void **state) {
    mr_device *device = NULL;
    if (!simulated)
        assert_ok(runner_gpu_open_device(&device, &error));
    *state = device;
    return 0;
}

static int release_gpu(void **state) {
    if (*state) {
        mr_device_bind(*state);
        mr_device_close(*state);
    }
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hc_down),
        cmocka_unit_test(hc_up),
        cmocka_unit_test(projections),
        cmocka_unit_test(experts),
        cmocka_unit_test(experts_of_mixed_types),
        cmocka_unit_test(dequantizing_gemm),
        cmocka_unit_test(wide_tiles),
        cmocka_unit_test(ngram_rows_of_160),
        cmocka_unit_test(logits_of_an_odd_vocabulary),
        cmocka_unit_test(delta_with_steep_decays),
        cmocka_unit_test(delta_with_repeated_tokens),
        cmocka_unit_test(hc_of_many_rows),
        cmocka_unit_test(router_with_ties),
        cmocka_unit_test(attention_past_the_budget),
    };
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--simulated") == 0)
            simulated = true;
        else
            cmocka_set_test_filter(argv[i]);
    }
    mr_device_info info;
    moraine_error error = {.message = "as asked"};
    uint32_t index = 0;
    simulated = simulated || mr_device_choose(&index, &error) != MORAINE_OK ||
                mr_device_probe(index, &info, &error) != MORAINE_OK;
    if (simulated) {
        mr_sim_install(&(mr_sim_config){0});
        print_message("A selection of the cases, on the simulated GPU: %s\n", error.message);
    } else {
        print_message("All cases, on %s\n", info.name);
    }
    return cmocka_run_group_tests(tests, hold_gpu, release_gpu);
}
