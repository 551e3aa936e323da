/* The encoder's fast paths against the reference, with random weights.
 *
 *   test_encoder          on the CPU and the simulated GPU, and on a real one if there is one
 *   test_encoder --full   times all 27 layers on the CPU and on a real GPU, and compares the two
 */
#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "backend/gpu/gpu.h"
#include "sim/sim.h"
#include "support/metrics.h"
#include "support/runner_gpu.h"
#include "support/synthetic.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Of the worst token. The CPU only sums in another order, unless it rounds inputs to 8 bits. The GPU rounds
 * them to bf16, which is 0.2% at each of a layer's four matmuls. */
#define FLOAT_ERROR 1e-5
#define ROUNDED_ERROR 0.02
#define DEEP_ERROR 0.05 /* after 27 layers */

static const mr_vision REAL = {
    .hidden_size = 1152, .mlp_size = 4304, .heads = 16, .output_size = 2560, .table_side = 48};

/* The GPU's back end needs a language model. This one's state is large enough for the real one's staging
 * buffers. */
static synthetic model;
static mr_thread_pool *pool;

static mr_affine affine(float gain, uint32_t rows, uint32_t cols) {
    float *bias = synthetic_vector(&model, rows, 1);
    for (uint32_t i = 0; i < rows; i++)
        bias[i] -= 1;
    return (mr_affine){synthetic_floats(&model, gain, rows, cols), bias};
}

static mr_layer_norm layer_norm(uint32_t width) {
    return (mr_layer_norm){synthetic_vector(&model, width, 1), affine(1, width, 1).bias};
}

/* The gain of `qkv` makes attention choosy, so that its faults show. Free the layers. */
static mr_vision make_vision(mr_vision v, uint32_t layers) {
    v.layer_count = layers;
    v.head = v.hidden_size / v.heads;
    v.epsilon = 1e-6f;
    v.positions = synthetic_vector(&model, (size_t)v.table_side * v.table_side * v.hidden_size, 2);
    v.patch = affine(2, v.hidden_size, MR_PATCH_VALUES);
    v.layers = allocate(layers, sizeof *v.layers);
    for (uint32_t i = 0; i < layers; i++)
        v.layers[i] = (mr_vision_layer){layer_norm(v.hidden_size),
                                        layer_norm(v.hidden_size),
                                        affine(1.4f, 3 * v.hidden_size, v.hidden_size),
                                        affine(0.7f, v.hidden_size, v.hidden_size),
                                        affine(1, v.mlp_size, v.hidden_size),
                                        affine(1, v.hidden_size, v.mlp_size)};
    v.merge_norm = layer_norm(v.hidden_size);
    v.merge_in = affine(1, MR_TOKEN_PATCHES * v.hidden_size, MR_TOKEN_PATCHES * v.hidden_size);
    v.merge_out = affine(1, v.output_size, MR_TOKEN_PATCHES * v.hidden_size);
    return v;
}

typedef struct trial {
    mr_vision vision;
    uint32_t rows, columns;
    uint8_t *rgb;
    float *expected;
    uint32_t calls; /* these three are of the latest run */
    double seconds, longest_call;
} trial;

/* On `gpu`, or else at `level`. Each call gets `step` seconds. */
static float *encode(trial *t, mr_backend *gpu, mr_cpu_level level, double step) {
    mr_encoding e = {&t->vision, t->rows, t->columns, t->rgb,
                     .vectors =
                         allocate((size_t)t->rows * t->columns * t->vision.output_size, sizeof(float))};
    t->seconds = t->longest_call = 0;
    for (t->calls = 0; !e.done; t->calls++) {
        const double start = mr_seconds();
        assert_ok(gpu ? mr_gpu_encode(gpu, &e, start + step, &error)
                      : mr_cpu_encode(&e, level, pool, start + step, &error));
        t->longest_call = fmax(t->longest_call, mr_seconds() - start);
        t->seconds += mr_seconds() - start;
    }
    mr_encoding_end(&e);
    return e.vectors;
}

static trial start(mr_vision vision, uint32_t rows, uint32_t columns, mr_cpu_level level) {
    const size_t bytes = (size_t)3 * MR_TOKEN_SIDE * MR_TOKEN_SIDE * rows * columns;
    trial t = {vision, rows, columns, .rgb = allocate(bytes, 1)};
    for (size_t i = 0; i < bytes; i++)
        t.rgb[i] = (uint8_t)random_bits(&model.seed);
    t.expected = encode(&t, NULL, level, level == MR_CPU_REFERENCE ? INFINITY : 0.3);
    return t;
}

static void finish(trial *t) {
    free(t->rgb);
    free(t->expected);
    free(t->vision.layers);
}

/* Frees `got`. */
static double check(const trial *t, float *got, double limit) {
    const size_t width = t->vision.output_size;
    double worst = 0;
    for (size_t token = 0; token < (size_t)t->rows * t->columns; token++) {
        const double error = relative_error(got + token * width, t->expected + token * width, width);
        assert_at_most(error, limit, "token %zu", token);
        worst = fmax(worst, error);
    }
    free(got);
    return worst;
}

/* Also checks that stopping as often as possible changes no bit, if `in_steps`. */
static void check_both_ways(trial *t, mr_backend *gpu, mr_cpu_level level, double limit, bool in_steps) {
    float *whole = encode(t, gpu, level, INFINITY);
    assert_int_equal(t->calls, 1);
    if (in_steps) {
        float *stepped = encode(t, gpu, level, 0);
        assert_true(t->calls >= t->vision.layer_count);
        assert_memory_equal(whole, stepped, sizeof(float) * t->rows * t->columns * t->vision.output_size);
        free(stepped);
    }
    print_message("%s: %.2g\n", gpu ? "GPU" : mr_cpu_level_name(level), check(t, whole, limit));
}

static void check_cpu(trial *t, double limit, bool in_steps) {
    for (mr_cpu_level level = MR_CPU_AVX2; level <= mr_cpu_detect(); level++)
        check_both_ways(t, NULL, level, limit, in_steps);
}

typedef struct test_gpu {
    mr_device *device;
    mr_backend *backend;
    uint64_t workspace, floor, pool_bytes;
} test_gpu;

static void note_floor(void *context, uint64_t floor) {
    ((test_gpu *)context)->floor = floor;
}

/* The workspace ends where the pool does, so the simulator sees what reaches past it. False if there is no
 * GPU. */
static bool open_gpu(test_gpu *c, const trial *t) {
    mr_gpu *gpu = NULL;
    if (runner_gpu_open_device(&c->device, NULL) != MORAINE_OK)
        return false;
    const mr_gpu_config config = {.weights = &model.weights,
                                  .device = c->device,
                                  .threads = pool,
                                  .limits = {.max_rows = 1, .max_context = 1},
                                  .handler = {.context = c, .set_pool_limit = note_floor},
                                  .callbacks = &(moraine_options)MORAINE_OPTIONS_INIT};
    c->workspace = mr_gpu_encoder_measure(&t->vision, t->rows * t->columns).vram;
    c->pool_bytes = MR_MAX(c->workspace, 32 * MR_MIB);
    assert_ok(mr_gpu_new(&config, &gpu, &error));
    assert_ok(mr_gpu_create_pool(gpu, c->pool_bytes, UINT64_MAX, &error));
    c->backend = mr_gpu_backend(gpu);
    return true;
}

static void close_gpu(test_gpu *c) {
    assert_int_equal(c->floor, c->pool_bytes);
    c->backend->ops->free(c->backend);
    mr_device_close(c->device);
}

/* Without `simulated`, on a real GPU if there is one. */
static void check_gpu(trial *t, const mr_sim_config *simulated, bool in_steps) {
    test_gpu c;
    if (simulated)
        mr_sim_install(simulated);
    if (open_gpu(&c, t)) {
        check_both_ways(t, c.backend, MR_CPU_REFERENCE, ROUNDED_ERROR, in_steps);
        close_gpu(&c);
    } else {
        assert_null(simulated);
        print_message("skipped on a real GPU: there is none\n");
    }
    if (simulated)
        mr_sim_remove();
}

/* 280 patches end in the middle of every kind of tile. */
static void many_patches_with_the_real_head(void **state) {
    (void)state;
    trial t = start(
        make_vision(
            (mr_vision){.hidden_size = 144, .mlp_size = 208, .heads = 2, .output_size = 72, .table_side = 5},
            2),
        7, 10, MR_CPU_REFERENCE);
    check_cpu(&t, FLOAT_ERROR, true);
    check_gpu(&t, &(mr_sim_config){0}, true);
    check_gpu(&t, &(mr_sim_config){.gfx11_tiles = true, .shared_bytes = 65536}, false);
    check_gpu(&t, &(mr_sim_config){.gfx12_tiles = true, .shared_bytes = 65536, .launch_flops = 1}, false);
    check_gpu(&t, NULL, true);
    finish(&t);
}

static void one_token_with_other_heads_and_types(void **state) {
    (void)state;
    mr_vision v = make_vision(
        (mr_vision){.hidden_size = 128, .mlp_size = 96, .heads = 2, .output_size = 1024, .table_side = 1}, 2);
    synthetic_retype(&model, &v.layers[0].up.matrix, MR_Q8_0, SCALES_ORDINARY);
    synthetic_retype(&model, &v.layers[1].down.matrix, MR_F16, SCALES_ORDINARY);
    synthetic_retype(&model, &v.patch.matrix, MR_F32, SCALES_ORDINARY);
    synthetic_retype(&model, &v.merge_out.matrix, MR_Q8_0, SCALES_ORDINARY);
    trial t = start(v, 1, 1, MR_CPU_REFERENCE);
    check_cpu(&t, ROUNDED_ERROR, false);
    check_gpu(&t, &(mr_sim_config){0}, false);
    check_gpu(&t, NULL, false);
    finish(&t);
}

static void the_real_widths(void **state) {
    (void)state;
    trial t = start(make_vision(REAL, 2), 3, 4, MR_CPU_REFERENCE);
    check_cpu(&t, FLOAT_ERROR, false);
    check_gpu(&t, &(mr_sim_config){0}, false);
    check_gpu(&t, NULL, true);
    finish(&t);
}

static void report(const trial *t, const char *where) {
    const double patches = MR_TOKEN_PATCHES * t->rows * t->columns,
                 operations = (0.84e9 + 124416 * patches) * patches;
    print_message("%u tokens on %s: %.3f s, %.2f TFLOP/s, longest step %.3f s\n", t->rows * t->columns, where,
                  t->seconds, 1e-12 * operations / t->seconds, t->longest_call);
}

static void the_real_size(void **state) {
    (void)state;
    const uint32_t grids[][2] = {{15, 20}, {32, 32}};
    const mr_vision vision = make_vision(REAL, 27);
    print_message("%u threads\n", mr_thread_pool_threads(pool));
    for (size_t i = 0; i < MR_COUNT(grids); i++) {
        trial t = start(vision, grids[i][0], grids[i][1], mr_cpu_detect());
        report(&t, mr_cpu_level_name(mr_cpu_detect()));
        test_gpu c;
        const bool has_gpu = open_gpu(&c, &t);
        for (int run = 0; run < 2 && has_gpu; run++) {
            float *got = encode(&t, c.backend, MR_CPU_REFERENCE, 0.3);
            report(&t, mr_device_describe(c.device)->name);
            print_message("  %.0f MiB of VRAM; the worst token is %.2g off\n", (double)c.workspace / MR_MIB,
                          check(&t, got, DEEP_ERROR));
        }
        t.vision.layers = has_gpu && i + 1 < MR_COUNT(grids) ? NULL : vision.layers;
        finish(&t);
        if (!has_gpu) {
            skip_because("there is no GPU");
            return;
        }
        close_gpu(&c);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_patches_with_the_real_head),
        cmocka_unit_test(one_token_with_other_heads_and_types),
        cmocka_unit_test(the_real_widths),
    };
    const struct CMUnitTest full[] = {cmocka_unit_test(the_real_size)};
    const bool is_full = argc > 1 && !strcmp(argv[1], "--full");
    model = synthetic_new((mr_dims){.layers = 6,
                                    .hidden_size = 64,
                                    .vocabulary = 64,
                                    .context = 256,
                                    .hc_rank = 16,
                                    .heads = 1,
                                    .kv_heads = 1,
                                    .index_heads = 1,
                                    .index_blocks = 4,
                                    .key_heads = 1,
                                    .value_heads = 48,
                                    .experts = 2,
                                    .experts_used = 1,
                                    .expert_width = 64,
                                    .shared_width = 64,
                                    .ngram_heads = 2,
                                    .ngram_width = 32,
                                    .epsilon = 1e-6f,
                                    .rope_base = 1e7f},
                          false);
    if (mr_thread_pool_new(is_full ? mr_thread_pool_default_threads() : 2, &pool, NULL) != MORAINE_OK)
        return 1;
    const int failed =
        is_full ? cmocka_run_group_tests(full, NULL, NULL) : cmocka_run_group_tests(tests, NULL, NULL);
    mr_thread_pool_free(pool);
    synthetic_free(&model);
    return failed;
}
