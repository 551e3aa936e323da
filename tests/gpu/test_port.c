/* The kernels' primitives against plain C, on each simulated target and on a real GPU. */
#include "base/numbers.h"
#include "device/harness.h"

#include <math.h>
#include <string.h>

static const mr_grid ONE = {1, 1, 1};

/* Bits with no pattern that matters. */
static uint32_t scramble(uint32_t i) {
    uint32_t product = (i + 1) * 2654435761U;
    return (product ^ product >> 15) * 2246822519U;
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void lanes_exchange_words(void **state) {
    const harness *gpu = *state;
    uint32_t words[PROBE_THREADS];
    for (uint32_t i = 0; i < PROBE_THREADS; i++) {
        words[i] = scramble(i);
    }
    struct {
        probe_lanes_row rows[PROBE_THREADS];
        uint32_t sum;
    } out = {0};
    mr_stream_upload(gpu->stream, gpu->in, words, sizeof words);
    mr_stream_upload(gpu->stream, gpu->out, &out, sizeof out);
    /* At the very end of the largest shared memory. */
    uint32_t shared_bytes = mr_device_describe(gpu->device)->shared_bytes;
    harness_launch(gpu, "probe_lanes", ONE, PROBE_THREADS + 32, shared_bytes,
                   shared_bytes / 4 - PROBE_THREADS);
    harness_read(gpu, &out, sizeof out);

    uint64_t old_sums = 0;
    for (uint32_t i = 0; i < PROBE_THREADS; i++) {
        const uint32_t *warp = words + (i & ~31U);
        uint32_t votes = 0, max = 0;
        for (int lane = 0; lane < 32; lane++) {
            votes |= (warp[lane] & 1) << lane;
            max = MR_MAX(max, warp[lane]);
        }
        assert_int_equal(out.rows[i].shuffled, warp[words[i] % 32]);
        assert_int_equal(out.rows[i].mirrored, words[i ^ 31]);
        assert_int_equal(out.rows[i].votes, votes);
        assert_int_equal(out.rows[i].max, max);
        assert_int_equal(out.rows[i].neighbour, words[(i + 33) % PROBE_THREADS]);
        old_sums |= (uint64_t)1 << out.rows[i].old_sum % 64;
    }
    assert_true(old_sums == UINT64_MAX);
    assert_int_equal(out.sum, PROBE_THREADS);
}

static float half_value(uint32_t bits) {
    int exponent = (int)(bits >> 10 & 31);
    float fraction = (float)(bits & 1023);
    float size = exponent == 31 ? (fraction != 0 ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits & 0x8000 ? -size : size;
}

/* To `digits` significant bits, in steps of at least 2^`finest`, with ties to even. */
static float round_to(float value, int digits, int finest) {
    int step = MR_MAX(ilogbf(value) + 1 - digits, finest);
    return ldexpf(rintf(ldexpf(value, -step)), step);
}

static float round_to_f16(float value, float overflow) {
    float rounded = round_to(value, 11, -24);
    return fabsf(rounded) > 65504 ? copysignf(overflow, value) : rounded;
}

static void assert_same(float actual, float expected) {
    if (bits_of(actual) != bits_of(expected) && !(isnan(actual) && isnan(expected)))
        fail_msg("%a should be %a", actual, expected);
}

static void assert_near(float actual, double expected) {
    if (!(fabs(actual - expected) <= 4e-6 * fabs(expected) + 1e-6))
        fail_msg("%a should be near %a", actual, expected);
}

static void check_integers(const probe_arithmetic_row *row, const float *in, int index) {
    uint32_t x = bits_of(in[0]), y = bits_of(in[1]), z = bits_of(in[2]), picked = 0;
    int dot = index;
    for (int i = 0; i < 4; i++) {
        dot += (int8_t)(x >> 8 * i) * (int8_t)(y >> 8 * i);
        uint32_t nibble = z >> 4 * i & 7;
        picked |= ((nibble < 4 ? x : y) >> nibble % 4 * 8 & 0xff) << 8 * i;
    }
    assert_int_equal(row->dot, dot);
    assert_int_equal(row->picked, picked);
    assert_int_equal(row->bits, __builtin_popcount(x));
    assert_int_equal(row->round_to_int, lrintf(in[0]));
}

static void check_floats(const probe_arithmetic_row *row, const float *in) {
    float x = in[0], y = in[1], z = in[2];
    for (int i = 0; i < 2; i++) {
        assert_same(half_value(row->packed >> 16 * i), round_to_f16(in[i], INFINITY));
        assert_same(row->x16[i], round_to_f16(in[i], 65504));
    }
    assert_same(row->half, half_value(bits_of(z)));
    assert_same(row->fma_f32, fmaf(x, y, z));
    assert_same(row->maximum, fmaxf(x, y));
    assert_same(row->absolute, fabsf(x));
    assert_near(row->exp, expf(z));
    assert_near(row->log, logf(fabsf(x)));
    assert_near(row->rsqrt, 1 / sqrtf(fabsf(x)));
    assert_near(row->reciprocal, 1 / x);
}

static void arithmetic_matches_c(void **state) {
    const harness *gpu = *state;
    enum { BLOCKS = 16, COUNT = BLOCKS * PROBE_THREADS };
    /* Ties, and the ends of f16's range. */
    static const float edges[] = {1e6f,    2.5f,     -3.5f,    0x1.002p0f, 0x1.006p0f, 0x1.01p0f,   0x1.03p0f,
                                  65519.f, -65520.f, 0x1p-25f, 0x3p-25f,   0x1p-14f,   0x1.ffep-15f};
    static float in[COUNT][3];
    static probe_arithmetic_row rows[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        for (uint32_t j = 0; j < 3; j++)
            in[i][j] = ldexpf((float)(int32_t)scramble(3 * i + j), j == 2 ? -28 : (int)((i + j) % 46) - 58);
        if (i < MR_COUNT(edges))
            in[i][0] = edges[i];
    }
    mr_stream_upload(gpu->stream, gpu->in, in, sizeof in);
    harness_launch(gpu, "probe_arithmetic", (mr_grid){BLOCKS, 1, 1}, PROBE_THREADS, 0, 0);
    harness_read(gpu, rows, sizeof rows);

    for (int i = 0; i < COUNT; i++) {
        check_integers(&rows[i], in[i], i);
        check_floats(&rows[i], in[i]);
    }
    assert_true(isnan(rows[0].x16_nan));
}

static void mma_matches_c(void **state) {
    const harness *gpu = *state;
    float in[2][16][16];
    for (uint32_t i = 0; i < 512; i++)
        in[i / 256][i / 16 % 16][i % 16] = (float)(scramble(i) >> 26) / 4 - 8; /* exact in every format */
    mr_stream_upload(gpu->stream, gpu->in, in, sizeof in);

    for (uint32_t kind = 0; kind <= PROBE_TRANSPOSED; kind++) {
        struct {
            float product[16][16], pairs_as_promised[32];
        } out;
        mr_stream_zero(gpu->stream, gpu->out, sizeof out);
        harness_launch(gpu, "probe_mma", ONE, 32, 2 * 16 * PROBE_STRIDE * 2, kind);
        harness_read(gpu, &out, sizeof out);
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 16; n++) {
                float sum = 0;
                for (int k = 0; k < 16; k++)
                    sum += in[0][m][k] * (kind & PROBE_TRANSPOSED ? in[1][k][n] : in[1][n][k]);
                assert_true(out.product[m][n] == 2 * sum);
            }
        for (int lane = 0; lane < 32; lane++)
            assert_true(out.pairs_as_promised[lane] == 1);
    }
}

/* Rows 0 and 1 give the largest sums of either sign. */
static void integer_mma_matches_c(void **state) {
    const harness *gpu = *state;
    int8_t in[2][16][32];
    for (uint32_t i = 0; i < sizeof in; i++)
        in[i / 512][i / 32 % 16][i % 32] = (int8_t)(i % 512 < 32   ? -128
                                                    : i % 512 < 64 ? 127
                                                                   : (int)(scramble(i) >> 24));
    mr_stream_upload(gpu->stream, gpu->in, in, sizeof in);
    float products[3][16][16];
    harness_launch(gpu, "probe_mma_i8", ONE, 32, sizeof in, 0);
    harness_read(gpu, products, sizeof products);
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 16; n++) {
            int halves[2] = {0};
            for (int k = 0; k < 32; k++)
                halves[k / 16] += in[0][m][k] * in[1][n][k];
            assert_same(products[0][m][n], (float)halves[0]);
            assert_same(products[1][m][n], (float)(halves[0] + halves[1]));
            assert_same(products[2][m][n], (float)(halves[0] + halves[1]));
        }
}

static void async_copies_complete_by_their_wait(void **state) {
    const harness *gpu = *state;
    uint32_t in[PROBE_STAGES][PROBE_THREADS][4] = {0}, expected[PROBE_THREADS] = {0}, sums[PROBE_THREADS];
    for (uint32_t stage = 0; stage < PROBE_STAGES; stage++)
        for (uint32_t i = 0; i < PROBE_THREADS; i++)
            expected[PROBE_THREADS - 1 - i] += in[stage][i][0] = scramble(stage * PROBE_THREADS + i);
    mr_stream_upload(gpu->stream, gpu->in, in, sizeof in);
    harness_launch(gpu, "probe_pipeline", (mr_grid){2, 1, 1}, PROBE_THREADS, 2 * sizeof in[0], 0);
    harness_read(gpu, sums, sizeof sums);
    assert_memory_equal(sums, expected, sizeof sums);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        HARNESSED(lanes_exchange_words),
        HARNESSED(arithmetic_matches_c),
        HARNESSED(mma_matches_c),
        HARNESSED(integer_mma_matches_c),
        HARNESSED(async_copies_complete_by_their_wait),
    };
    const mr_sim_config targets[] = {
        {0},
        {.gfx11_tiles = true, .shared_bytes = 64 << 10},
        {.gfx12_tiles = true, .shared_bytes = 64 << 10},
    };
    int failed = 0;
    for (size_t i = 0; i < MR_COUNT(targets); i++) {
        mr_sim_install(&targets[i]);
        failed += cmocka_run_group_tests_name("simulator", tests, NULL, NULL);
    }
    return failed + harness_run_on_gpu(tests, MR_COUNT(tests));
}
