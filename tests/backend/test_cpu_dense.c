/* The CPU's copy of the dense weights, in which hyper-connections are Q8_0. */
#include "backend/cpu/dense.h"
#include "model/model.h"
#include "support/metrics.h"
#include "support/testing.h"

#include <string.h>

static float *values_of(const mr_matrix *matrix) {
    float *values = allocate((size_t)matrix->rows * matrix->cols, sizeof *values);
    mr_dequantize(matrix->type, matrix->data, (size_t)matrix->rows * matrix->cols, values);
    return values;
}

static void assert_copied(const mr_matrix *copy, const mr_matrix *original) {
    assert_int_equal(copy->type, original->type);
    assert_ptr_not_equal(copy->data, original->data);
    assert_memory_equal(copy->data, original->data, mr_matrix_bytes(original));
}

static uint32_t quantised;

/* Rounding normal values to 1/127 of the largest of 32 leaves an error of 0.55%. */
static void assert_quantised(const mr_matrix *copy, const mr_matrix *original) {
    if (original->type != MR_BF16) {
        assert_copied(copy, original);
        return;
    }
    quantised++;
    assert_int_equal(copy->type, MR_Q8_0);
    assert_int_equal(copy->row_bytes, mr_type_bytes(MR_Q8_0, original->cols));
    float *got = values_of(copy), *expected = values_of(original);
    assert_at_most(relative_error(got, expected, (size_t)copy->rows * copy->cols), 0.008,
                   "the relative error");
    free(got);
    free(expected);
}

static void only_hyper_connections_are_quantised(void **state) {
    (void)state;
    mr_model *model = NULL;
    mr_thread_pool *pool = NULL;
    assert_ok(mr_model_open(MR_SOURCE_DIR "/models/pico", &model, &error));
    assert_ok(mr_thread_pool_new(2, &pool, &error));
    const mr_weights *weights = &model->weights;
    mr_cpu_dense dense = {0};
    assert_ok(mr_cpu_dense_load(&dense, weights, pool, NULL, &error));
    assert_int_equal(mr_cpu_arena_footprint(&dense.arena), mr_cpu_dense_measure(weights));
    for (uint32_t i = 0; i < weights->dims.layers; i++) {
        const mr_layer *copy = &dense.weights.layers[i], *original = &weights->layers[i];
        assert_quantised(&copy->attention_hc.down, &original->attention_hc.down);
        assert_quantised(&copy->moe_hc.up, &original->moe_hc.up);
        assert_copied(&copy->moe_hc.inject, &original->moe_hc.inject);
        assert_copied(&copy->moe.router, &original->moe.router);
    }
    assert_quantised(&dense.weights.output_hc.up, &weights->output_hc.up);
    assert_true(quantised > 0);
    mr_cpu_dense_free(&dense);
    mr_thread_pool_free(pool);
    mr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_hyper_connections_are_quantised)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
