/* Checks each fast CPU kernel against the reference's, on random and extreme inputs. */
#include "support/cpu_kernels.h"

#include "support/metrics.h"
#include "support/random.h"
#include "support/testing.h"

#include <string.h>

#define TYPE_ID(name, id, values, bytes) MR_##name,
static const mr_type types[] = {MR_TYPES(TYPE_ID)};
#undef TYPE_ID

/* Those of the real model, pico's narrow ones, and some that only float types can have. */
static const uint32_t widths[] = {2560, 640, 320, 6144, 10240, 160, 256, 64, 32, 1, 7, 43};

static const mr_cpu_kernels *tested, *overriding;
static mr_cpu_kernels reference;

static const mr_cpu_kernels *fast(void) {
    if (!tested)
        skip_because("this processor lacks the instruction set");
    return tested;
}

/* ---- Matrix multiplication ---- */

/* Every buffer is exactly as large as promised, so that a sanitizer sees any step beyond. */
static float *multiply(const mr_cpu_kernels *kernels, const mr_matrix *weights, const float *x,
                       uint32_t count) {
    mr_input_format form = kernels->input_format[weights->type];
    size_t bytes = form == MR_INPUT_F32 ? weights->cols * sizeof *x : mr_input_bytes(form, weights->cols);
    uint8_t *packed = allocate(count, bytes);
    for (size_t i = 0; i < count; i++)
        kernels->pack[form](x + i * weights->cols, weights->cols, packed + i * bytes);
    float *out = allocate((size_t)count * weights->rows, sizeof *out);
    void *scratch = allocate(1, mr_matmul_scratch_bytes(weights->cols));
    kernels->matmul[weights->type](
        &(mr_matmul){*weights, packed, bytes, count, out, weights->rows, scratch, true, NULL});
    free(scratch);
    free(packed);
    return out;
}

static void compare_product(const mr_matrix *weights, const float *x, uint32_t count, double limit) {
    float *got = multiply(fast(), weights, x, count);
    float *expected = multiply(&reference, weights, x, count);
    assert_at_most(relative_error(got, expected, (size_t)count * weights->rows), limit,
                   "%s, %u wide, %u inputs", mr_type_describe(weights->type)->name, weights->cols, count);
    free(expected);
    free(got);
}

/* Inputs that 8 bits hold exactly: in each group of 16, integers up to 127 times a power of two. */
static float *exact_inputs(uint32_t count, uint32_t cols, uint64_t *seed) {
    float *x = allocate((size_t)count * cols, sizeof *x);
    for (size_t input = 0; input < count; input++)
        for (size_t first = 0; first < cols; first += 16) {
            float scale = ldexpf(random_bits(seed) % 2 ? 1 : -1, -(int)(random_bits(seed) % 4));
            size_t peak = random_bits(seed) % 16;
            for (size_t i = 0; i < 16 && first + i < cols; i++)
                x[input * cols + first + i] =
                    scale * (i == peak ? 127 : (float)(random_bits(seed) % 255) - 127);
        }
    return x;
}

static bool fits(mr_type type, uint32_t cols) {
    return cols % mr_type_describe(type)->block_values == 0;
}

/* With such inputs only f32's rounding is left, so one wrong bit of one weight shows. */
static void test_products_decode_exactly(void **state) {
    (void)state;
    fast();
    uint64_t seed = 1;
    for (size_t t = 0; t < MR_COUNT(types); t++)
        for (size_t w = 0; w < MR_COUNT(widths); w++)
            for (random_scales scales = 0; fits(types[t], widths[w]) && scales < SCALE_KINDS; scales++) {
                mr_matrix weights = random_matrix(types[t], scales, 7, widths[w], &seed);
                float *x = exact_inputs(2, widths[w], &seed);
                compare_product(&weights, x, 1, 1e-5);
                compare_product(&weights, x, 2, 1e-5);
                free(x);
                random_matrix_free(&weights);
            }
}

static void test_products_round_inputs_finely(void **state) {
    (void)state;
    fast();
    static const float spreads[] = {1, 1e-20f, 1e20f};
    uint64_t seed = 2;
    for (size_t t = 0; t < MR_COUNT(types); t++)
        for (size_t s = 0; s < MR_COUNT(spreads); s++) {
            mr_matrix weights = random_matrix(types[t], SCALES_ORDINARY, 32, 2560, &seed);
            float *x = random_floats(2560, spreads[s], &seed);
            x[77] *= 100;                       /* an outlier must cost only its own group */
            memset(x + 512, 0, 64 * sizeof *x); /* and a group may be all zeros */
            x[520] = -0.0f;
            x[540] = 1e-42f;
            compare_product(&weights, x, 1, 0.015);
            free(x);
            random_matrix_free(&weights);
        }
}

/* The largest codes against the largest inputs: sums of 16 bits must not overflow. */
static void test_products_do_not_saturate(void **state) {
    (void)state;
    fast();
    static const uint8_t fills[] = {0x00, 0xff, 0x80, 0x7f};
    enum { COLS = 512, ROWS = MR_COUNT(fills) };
    float x[2][COLS];
    for (size_t i = 0; i < COLS; i++) {
        x[0][i] = 127;
        x[1][i] = -127;
    }
    uint64_t seed = 3;
    for (size_t t = 0; t < MR_COUNT(types); t++) {
        mr_matrix weights = random_matrix(types[t], SCALES_ORDINARY, ROWS, COLS, &seed);
        for (size_t r = 0; r < ROWS; r++) {
            uint8_t *row = (uint8_t *)weights.data + r * weights.row_bytes;
            memset(row, fills[r], weights.row_bytes);
            random_block_scales(types[t], SCALES_ORDINARY, COLS, row, &seed);
        }
        compare_product(&weights, x[0], 1, 1e-4);
        compare_product(&weights, x[0], 2, 1e-4);
        random_matrix_free(&weights);
    }
}

static void check_company(mr_type type, uint32_t cols, uint64_t *seed) {
    static const uint32_t counts[] = {2, 3, 4, 5, 8, 11};
    enum { ROWS = MR_PANEL_ROWS + 3, MOST = 11 };
    mr_matrix weights = random_matrix(type, SCALES_ORDINARY, ROWS, cols, seed);
    float *x = random_floats((size_t)MOST * cols, 1, seed);
    float alone[MOST][ROWS];
    for (size_t i = 0; i < MOST; i++) {
        float *out = multiply(fast(), &weights, x + i * cols, 1);
        memcpy(alone[i], out, sizeof alone[i]);
        free(out);
    }
    for (uint32_t c = 0; c < MR_COUNT(counts); c++) {
        mr_matrix slice = mr_matrix_slice(weights, c % 3, ROWS);
        float *out = multiply(fast(), &slice, x, counts[c]);
        for (size_t i = 0; i < counts[c]; i++)
            assert_memory_equal(out + i * slice.rows, alone[i] + c % 3, slice.rows * sizeof *out);
        free(out);
    }
    free(x);
    random_matrix_free(&weights);
}

static void test_products_do_not_depend_on_company(void **state) {
    (void)state;
    fast();
    uint64_t seed = 4;
    for (size_t t = 0; t < MR_COUNT(types); t++)
        check_company(types[t], fits(types[t], 301) ? 301 : fits(types[t], 320) ? 320 : 512, &seed);
}

static void test_products_keep_a_nan(void **state) {
    (void)state;
    fast();
    uint64_t seed = 5;
    for (size_t t = 0; t < MR_COUNT(types); t++) {
        mr_matrix weights = random_matrix(types[t], SCALES_ORDINARY, 1, 256, &seed);
        float *x = random_floats(256, 1, &seed);
        x[random_bits(&seed) % 256] = NAN;
        float *out = multiply(fast(), &weights, x, 1);
        assert_true(isnan(out[0]));
        free(out);
        free(x);
        random_matrix_free(&weights);
    }
}

static void test_overrides_give_the_same_bits(void **state) {
    (void)state;
    static const uint32_t counts[] = {1, 3, MR_DECODE_ROWS + 1}, some_widths[] = {64, 640, 2560};
    enum { ROWS = MR_PANEL_ROWS + 1 };
    uint64_t seed = 9;
    uint32_t compared = 0;
    for (size_t t = 0; t < MR_COUNT(types); t++) {
        if (fast()->matmul[types[t]] == overriding->matmul[types[t]])
            continue;
        for (size_t i = 0; i < MR_COUNT(some_widths) * MR_COUNT(counts); i++) {
            const uint32_t cols = some_widths[i / MR_COUNT(counts)], count = counts[i % MR_COUNT(counts)];
            if (!fits(types[t], cols))
                continue;
            mr_matrix weights = random_matrix(types[t], i % SCALE_KINDS, ROWS, cols, &seed);
            float *x = random_floats((size_t)count * cols, 1, &seed);
            float *expected = multiply(fast(), &weights, x, count),
                  *got = multiply(overriding, &weights, x, count);
            assert_memory_equal(got, expected, sizeof(float) * count * ROWS);
            compared++;
            free(got);
            free(expected);
            free(x);
            random_matrix_free(&weights);
        }
    }
    assert_true(compared > 0);
}

/* ---- The others ---- */

static void test_activations(void **state) {
    (void)state;
    const mr_cpu_kernels *kernels = fast();
    static const float extremes[] = {0.0f,  -0.0f,  68,       -68,       100,   -100,
                                     3e38f, -3e38f, INFINITY, -INFINITY, 1e-42f};
    enum { COUNT = 1003 };
    uint64_t seed = 6;
    float *gates = random_floats(COUNT, 8, &seed);
    float *x = random_floats(COUNT, 1, &seed);
    assert_at_most(fabs((double)kernels->dot(gates, x, COUNT) - reference.dot(gates, x, COUNT)), 1e-3, "dot");

    float got[COUNT];
    float expected[COUNT];
    memcpy(gates, extremes, sizeof extremes);
    kernels->gate(gates, x, COUNT, got);
    reference.gate(gates, x, COUNT, expected);
    for (size_t i = 0; i < COUNT; i++)
        assert_at_most(fabsf(got[i] - expected[i]), 1e-6 * fabsf(expected[i]) + 1e-29, "the gate at %g",
                       gates[i]);

    for (size_t i = 0; i < COUNT; i++)
        got[i] = expected[i] = 3 - fabsf(gates[i]);
    kernels->exponentiate(got, 3, COUNT);
    reference.exponentiate(expected, 3, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        assert_at_most(fabsf(got[i] - expected[i]), 1e-6 * expected[i] + 1e-29, "exp(-|%g|)", gates[i]);

    kernels->gate(&(float){NAN}, x, 1, got);
    assert_true(isnan(got[0]));
    free(x);
    free(gates);
}

static void test_delta(void **state) {
    (void)state;
    const mr_cpu_kernels *kernels[] = {fast(), &reference};
    static const float decays[] = {0.9f, 1, 0.5f, 0.99f, 0, 0.7f, 1e-40f, 0.9f};
    float(*states)[MR_DELTA_HEAD * MR_DELTA_HEAD] = allocate(2, sizeof *states);
    uint64_t seed = 7;
    for (size_t token = 0; token < MR_COUNT(decays); token++) {
        float(*qkv)[MR_DELTA_HEAD] =
            (float(*)[MR_DELTA_HEAD])random_floats((size_t)3 * MR_DELTA_HEAD, 0.1f, &seed);
        float out[2][MR_DELTA_HEAD];
        for (size_t i = 0; i < 2; i++)
            kernels[i]->delta(states[i],
                              &(mr_delta_step){qkv[0], qkv[1], qkv[2], decays[token], 0.6f, out[i]});
        assert_at_most(relative_error(out[0], out[1], MR_DELTA_HEAD), 1e-5, "token %zu", token);
        free(qkv);
    }
    free(states);
}

enum { TOKENS = 21, STRIDE = 32 };

/* Stores the heads in memory of their exact size, and leaves in `values` what the stored bytes mean. */
static void store_heads(mr_cpu_kv_type type, float *values, void **cached) {
    for (size_t t = 0; t < TOKENS; t++) {
        float *head = values + t * MR_HEAD;
        cached[t] = allocate(1, mr_head_bytes(type));
        fast()->kv[type].store(head, cached[t]);
        const uint16_t *halves = cached[t];
        const mr_int8_head *bytes = cached[t];
        for (size_t first = 0; first < MR_HEAD; first += MR_HEAD_GROUP) {
            float peak = 0;
            for (size_t i = first; i < first + MR_HEAD_GROUP; i++)
                peak = fmaxf(peak, fabsf(head[i]));
            for (size_t i = first; i < first + MR_HEAD_GROUP; i++) {
                float exact = head[i];
                if (type == MR_CPU_KV_F16) {
                    assert_int_equal(halves[i], mr_f32_to_f16(exact));
                    head[i] = mr_f16_to_f32(halves[i]);
                } else {
                    head[i] = (float)bytes->codes[i] * mr_f16_to_f32(bytes->scales[i / MR_HEAD_GROUP]);
                    assert_at_most(fabsf(head[i] - exact), peak / 253.0, "the rounding of %g", exact);
                }
            }
        }
    }
}

static void check_cache(const mr_kv_kernels *kernels, const void *const *cached, const float *values) {
    const mr_kv_kernels *plain = &reference.kv[MR_CPU_KV_F32];
    uint64_t seed = 9;
    float *weights = random_floats((size_t)MR_QUERY_TILE * STRIDE, 1, &seed);
    const void *exact[TOKENS];
    for (size_t t = 0; t < TOKENS; t++)
        exact[t] = values + t * MR_HEAD;
    float got[MR_QUERY_TILE][MR_HEAD] = {{1, 2}, {3}, {4}};
    float expected[MR_QUERY_TILE][MR_HEAD] = {{1, 2}, {3}, {4}};
    kernels->weighted_sum(weights, STRIDE, cached, TOKENS, got);
    plain->weighted_sum(weights, STRIDE, exact, TOKENS, expected);
    for (size_t head = 0; head < MR_QUERY_TILE; head++)
        assert_at_most(relative_error(got[head], expected[head], MR_HEAD), 1e-6, "head %zu", head);

    const float *queries[MR_QUERY_TILE] = {expected[0], expected[1], expected[2]};
    float scores[3][MR_QUERY_TILE * STRIDE] = {0};
    plain->score(queries, exact, TOKENS, scores[0], STRIDE);
    kernels->score(queries, cached, TOKENS, scores[1], STRIDE);
    assert_at_most(relative_error(scores[1], scores[0], MR_COUNT(scores[0])), 1e-6, "the scores");
    for (size_t t = 0; t < TOKENS; t++)
        kernels->score(queries, cached + t, 1, scores[2] + t, STRIDE);
    assert_memory_equal(scores[2], scores[1], sizeof scores[1]);
    free(weights);
}

static void test_cache(void **state) {
    (void)state;
    fast();
    for (mr_cpu_kv_type type = MR_CPU_KV_F16; type <= MR_CPU_KV_INT8; type++) {
        uint64_t seed = 8;
        float *values = random_floats((size_t)TOKENS * MR_HEAD, 1, &seed);
        values[MR_HEAD + 3] = -20; /* an outlier must cost only its own group */
        memset(values, 0, MR_HEAD_GROUP * sizeof *values);
        void *cached[TOKENS];
        store_heads(type, values, cached);
        check_cache(&fast()->kv[type], (const void *const *)cached, values);
        check_cache(&reference.kv[type], (const void *const *)cached, values);
        for (size_t t = 0; t < TOKENS; t++)
            free(cached[t]);
        free(values);
    }
}

/* What a head whose first value is `x`, and whose others are `rest`, gives back as its first. */
static float through_cache(const mr_kv_kernels *kernels, float x, float rest) {
    float head[MR_HEAD] = {x}, cached[MR_HEAD], out[MR_QUERY_TILE][MR_HEAD] = {0};
    for (size_t i = 1; i < MR_HEAD; i++)
        head[i] = rest;
    kernels->store(head, cached);
    kernels->weighted_sum((float[MR_QUERY_TILE]){1}, 1, (const void *[]){cached}, 1, out);
    return out[0][0];
}

static void test_cache_extremes(void **state) {
    (void)state;
    const mr_cpu_kernels *both[] = {fast(), &reference};
    for (size_t i = 0; i < MR_COUNT(both); i++)
        for (mr_cpu_kv_type type = MR_CPU_KV_F16; type <= MR_CPU_KV_INT8; type++) {
            const mr_kv_kernels *kernels = &both[i]->kv[type];
            float largest = type == MR_CPU_KV_INT8 ? 127 * 65504 : 65504;
            assert_true(through_cache(kernels, -1e9f, 1) == -largest);
            assert_true(through_cache(kernels, INFINITY, 1) == largest);
            assert_true(through_cache(kernels, 1e-30f, 0) == 0);
            assert_true(isnan(through_cache(kernels, NAN, 1)));
        }
}

int run_cpu_kernel_tests(const char *name, const mr_cpu_kernels *kernels) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_products_decode_exactly),
        cmocka_unit_test(test_products_round_inputs_finely),
        cmocka_unit_test(test_products_do_not_saturate),
        cmocka_unit_test(test_products_do_not_depend_on_company),
        cmocka_unit_test(test_products_keep_a_nan),
        cmocka_unit_test(test_activations),
        cmocka_unit_test(test_delta),
        cmocka_unit_test(test_cache),
        cmocka_unit_test(test_cache_extremes),
    };
    tested = kernels;
    mr_cpu_kernels_reference(&reference);
    print_message("%s kernels\n", name);
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}

int run_cpu_override_tests(const char *name, const mr_cpu_kernels *kernels, const mr_cpu_kernels *overrides) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_overrides_give_the_same_bits)};
    tested = kernels;
    overriding = overrides;
    print_message("%s kernels\n", name);
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}
