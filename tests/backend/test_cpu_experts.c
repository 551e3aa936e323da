/* mr_cpu_experts_run at the real shapes, against the formula in double precision. */
#include "backend/cpu/cpu.h"
#include "support/metrics.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

enum { EXPERTS = 3, INPUT_ROWS = 5, PADDING = 3 };

typedef struct layer {
    mr_weights weights;
    mr_moe moe;
    mr_matrix parts[EXPERTS][MR_PARTS];
    size_t stride;
    float *input; /* [INPUT_ROWS][stride] */
} layer;

static layer make_layer(const mr_type types[MR_PARTS], uint32_t width, uint32_t hidden) {
    uint64_t seed = types[MR_GATE];
    layer l = {.weights.dims = {.hidden_size = width, .expert_width = hidden}, .stride = width + PADDING};
    for (size_t expert = 0; expert < EXPERTS; expert++)
        for (int part = 0; part < MR_PARTS; part++)
            l.moe.routed[part] = l.parts[expert][part] =
                random_matrix(types[part], SCALES_ORDINARY, part == MR_DOWN ? width : hidden,
                              part == MR_DOWN ? hidden : width, &seed);
    l.input = random_floats(INPUT_ROWS * l.stride, 1, &seed);
    return l;
}

static void free_layer(layer *l) {
    for (size_t expert = 0; expert < EXPERTS; expert++)
        for (int part = 0; part < MR_PARTS; part++)
            random_matrix_free(&l->parts[expert][part]);
    free(l->input);
}

static float *apply(const mr_matrix *matrix, const float *x) {
    float *out = allocate(matrix->rows, sizeof *out);
    float *row = allocate(matrix->cols, sizeof *row);
    for (size_t r = 0; r < matrix->rows; r++) {
        mr_dequantize(matrix->type, matrix->data + r * matrix->row_bytes, matrix->cols, row);
        double sum = 0;
        for (size_t i = 0; i < matrix->cols; i++)
            sum += (double)row[i] * x[i];
        out[r] = (float)sum;
    }
    free(row);
    return out;
}

static float *apply_expert(const mr_matrix parts[MR_PARTS], const float *x) {
    float *gate = apply(&parts[MR_GATE], x);
    float *up = apply(&parts[MR_UP], x);
    for (size_t i = 0; i < parts[MR_GATE].rows; i++)
        gate[i] *= up[i] / (1 + expf(-gate[i]));
    float *out = apply(&parts[MR_DOWN], gate);
    free(up);
    free(gate);
    return out;
}

/* Pick i of expert e reads input row e + i, modulo the rows. */
static float *run(const layer *l, mr_cpu_level level, uint32_t threads, const uint32_t counts[EXPERTS]) {
    uint32_t rows[128];
    mr_expert_task tasks[EXPERTS];
    uint32_t picks = 0;
    for (uint32_t expert = 0; expert < EXPERTS; expert++) {
        const mr_matrix *parts = l->parts[expert];
        tasks[expert] =
            (mr_expert_task){{parts[0].data, parts[1].data, parts[2].data}, picks, counts[expert], expert};
        for (uint32_t i = 0; i < counts[expert]; i++)
            rows[picks++] = (expert + i) % INPUT_ROWS;
    }
    mr_thread_pool *pool = NULL;
    mr_cpu_experts *experts = NULL;
    assert_ok(mr_thread_pool_new(threads, &pool, &error));
    assert_ok(mr_cpu_experts_new(&l->weights, level, pool, picks, &experts, &error));
    float *out = allocate(picks * l->stride, sizeof *out);
    /* Nothing may be left over from a run on other inputs. */
    mr_cpu_experts_run(experts, &l->moe, tasks, 1, rows, l->input + 1, l->stride, out);
    mr_cpu_experts_run(experts, &l->moe, tasks, 0, rows, l->input, l->stride, out);
    mr_cpu_experts_run(experts, &l->moe, tasks, EXPERTS, rows, l->input, l->stride, out);
    mr_cpu_experts_free(experts);
    mr_thread_pool_free(pool);
    return out;
}

static void check_layer(const mr_type types[MR_PARTS], uint32_t width, uint32_t hidden) {
    static const uint32_t singles[EXPERTS] = {1, 1, 1};
    static const uint32_t crowds[EXPERTS] = {2, 53, 7};
    layer l = make_layer(types, width, hidden);
    for (mr_cpu_level level = MR_CPU_REFERENCE; level <= mr_cpu_detect(); level++) {
        float *alone = run(&l, level, 1, singles);
        float *crowded = run(&l, level, 3, crowds), *in_long_items = run(&l, level, 1, crowds);
        assert_memory_equal(in_long_items, crowded,
                            (crowds[0] + crowds[1] + crowds[2]) * l.stride * sizeof *crowded);
        free(in_long_items);
        for (size_t expert = 0, first = 0; expert < EXPERTS; first += crowds[expert++]) {
            const float *got = alone + expert * l.stride;
            float *expected = apply_expert(l.parts[expert], l.input + expert * l.stride);
            assert_at_most(relative_error(got, expected, width), level == MR_CPU_REFERENCE ? 1e-5 : 0.015,
                           "%s with the %s kernels", mr_type_describe(types[MR_GATE])->name,
                           mr_cpu_level_name(level));
            free(expected);
            assert_memory_equal(got + width, (float[PADDING]){0}, sizeof(float[PADDING]));
            for (size_t i = 0; i < crowds[expert]; i += INPUT_ROWS)
                assert_memory_equal(crowded + (first + i) * l.stride, got, l.stride * sizeof *got);
        }
        free(crowded);
        free(alone);
    }
    free_layer(&l);
}

static void test_published_types(void **state) {
    (void)state;
    static const mr_type mixes[][MR_PARTS] = {
        {MR_Q2_0, MR_Q2_0, MR_Q2_0},   {MR_IQ2_S, MR_IQ2_S, MR_Q2_0}, {MR_IQ3_XXS, MR_IQ3_XXS, MR_IQ4_NL},
        {MR_IQ3_S, MR_IQ3_S, MR_Q8_0}, {MR_Q4_K, MR_Q4_K, MR_Q5_1},
    };
    for (size_t i = 0; i < MR_COUNT(mixes); i++)
        check_layer(mixes[i], 2560, 640);
}

static void test_mixed_formats_and_odd_widths(void **state) {
    (void)state;
    check_layer((mr_type[]){MR_Q2_0, MR_IQ4_NL, MR_BF16}, 192, 75);
    check_layer((mr_type[]){MR_F32, MR_F16, MR_Q5_0}, 101, 96);
    check_layer((mr_type[]){MR_F16, MR_Q4_0, MR_Q6_K}, 32, 256);
}

static void test_missing_instruction_set_is_refused(void **state) {
    (void)state;
    if (mr_cpu_detect() == MR_CPU_AVX512)
        skip_because("this processor has every instruction set");
    mr_weights weights = {.dims = {.hidden_size = 64, .expert_width = 64}};
    mr_thread_pool *pool = NULL;
    assert_ok(mr_thread_pool_new(1, &pool, &error));
    mr_cpu_experts *experts = NULL;
    moraine_error refusal;
    assert_int_equal(mr_cpu_experts_new(&weights, MR_CPU_AVX512, pool, 1, &experts, &refusal),
                     MORAINE_ERROR_UNSUPPORTED);
    assert_non_null(strstr(refusal.message, "AVX-512"));
    assert_null(experts);
    mr_thread_pool_free(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_published_types),
        cmocka_unit_test(test_mixed_formats_and_odd_widths),
        cmocka_unit_test(test_missing_instruction_set_is_refused),
    };
    print_message("up to the %s kernels\n", mr_cpu_level_name(mr_cpu_detect()));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
