/* The kernels that work on floats: products with F32, F16 and BF16 weights, activations, the DeltaNet's
 * recurrence and attention's sum. */
#ifndef MR_BACKEND_CPU_SIMD_FLOATS_H
#define MR_BACKEND_CPU_SIMD_FLOATS_H

/* ---- Products ---- */

enum { FLOAT_TILE_ROWS = 4 };

MR_INLINE size_t float_bytes(mr_type type) {
    return type == MR_F32 ? 4 : 2;
}

/* `count` values, followed by zeros. */
MR_INLINE vf load_floats(mr_type type, const void *p, size_t count) {
    vf padded = {0};
    if (count < LANES)
        p = memcpy(&padded, p, count * float_bytes(type));
    return type == MR_F32 ? v_load_f32(p) : type == MR_F16 ? v_load_f16(p) : v_load_bf16(p);
}

MR_INLINE void store_floats(float *p, vf x, size_t count) {
    if (count < LANES)
        memcpy(p, &x, count * sizeof *p);
    else
        v_store_f32(p, x);
}

/* Out of line, so that the loops that end with it keep their sums in registers. */
static __attribute__((noinline)) float dot_rest(mr_type type, const void *w, const float *x, size_t count) {
    return v_sum(load_floats(type, w, count) * load_floats(MR_F32, x, count));
}

/* FLOAT_TILE_ROWS rows times `count` inputs. At the matrix's end its last row repeats. */
MR_INLINE void multiply_float_tile(mr_type type, size_t count, const mr_product *product, uint32_t first_row,
                                   uint32_t first_input) {
    const mr_matrix *weights = &product->weights;
    size_t rows = MR_MIN(FLOAT_TILE_ROWS, weights->rows - first_row);
    const uint8_t *w[FLOAT_TILE_ROWS];
    const float *x[4];
    MR_UNROLL
    for (size_t r = 0; r < FLOAT_TILE_ROWS; r++)
        w[r] = weights->data + (first_row + MR_MIN(r, rows - 1)) * weights->row_bytes;
    MR_UNROLL
    for (uint32_t i = 0; i < count; i++)
        x[i] = mr_product_input(product, first_input + i);
    /* A long row is read ahead within itself, a short one in a later tile. */
    size_t tile_bytes = FLOAT_TILE_ROWS * weights->row_bytes;
    size_t ahead = weights->row_bytes > MR_PREFETCH_BYTES ? MR_PREFETCH_BYTES / 2 : 2 * tile_bytes;

    vf sums[4][FLOAT_TILE_ROWS] = {0};
    size_t whole = weights->cols / LANES * (size_t)LANES;
    for (size_t col = 0; col < whole; col += LANES) {
        MR_UNROLL
        for (size_t r = 0; r < FLOAT_TILE_ROWS; r++) {
            const uint8_t *at = w[r] + col * float_bytes(type);
            prefetch(at, ahead);
            vf values = load_floats(type, at, LANES);
            MR_UNROLL
            for (size_t i = 0; i < count; i++)
                sums[i][r] = v_fma(values, v_load_f32(x[i] + col), sums[i][r]);
        }
    }

    float totals[4][FLOAT_TILE_ROWS];
    MR_UNROLL
    for (size_t i = 0; i < count * FLOAT_TILE_ROWS; i++)
        totals[i / FLOAT_TILE_ROWS][i % FLOAT_TILE_ROWS] =
            v_sum(sums[i / FLOAT_TILE_ROWS][i % FLOAT_TILE_ROWS]);
    for (size_t i = 0; i < count; i++)
        for (size_t r = 0; r < rows; r++) {
            if (whole < weights->cols)
                totals[i][r] +=
                    dot_rest(type, w[r] + whole * float_bytes(type), x[i] + whole, weights->cols - whole);
            product->out[(first_input + i) * product->out_stride + first_row + r] = totals[i][r];
        }
}

MR_INLINE void multiply_floats(mr_type type, const mr_product *product) {
    uint32_t panel = product->count <= MR_DECODE_ROWS ? FLOAT_TILE_ROWS : MR_PANEL_ROWS;
    for (uint32_t first = 0; first < product->weights.rows; first += panel) {
        uint32_t end = MR_MIN(first + panel, product->weights.rows);
        for (uint32_t input = 0; input < product->count; input += FLOAT_TILE_INPUTS)
            for (uint32_t row = first, left = product->count - input; row < end; row += FLOAT_TILE_ROWS) {
                if (left == 1)
                    multiply_float_tile(type, 1, product, row, input);
                else if (left == 2)
                    multiply_float_tile(type, 2, product, row, input);
                else if (left >= FLOAT_TILE_INPUTS)
                    multiply_float_tile(type, FLOAT_TILE_INPUTS, product, row, input);
                else
                    multiply_float_tile(type, 3, product, row, input);
            }
    }
}

static void multiply_f32(const mr_product *product) {
    multiply_floats(MR_F32, product);
}

static void multiply_f16(const mr_product *product) {
    multiply_floats(MR_F16, product);
}

static void multiply_bf16(const mr_product *product) {
    multiply_floats(MR_BF16, product);
}

static float dot(const float *a, const float *b, size_t count) {
    vf sum = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        sum = v_fma(v_load_f32(a + i), v_load_f32(b + i), sum);
    return v_sum(sum) + (i < count ? dot_rest(MR_F32, a + i, b + i, count - i) : 0);
}

/* ---- Activations ---- */

/* exp(x) = 2^n exp(r), with |r| at most ln(2) / 2 and Taylor's series for that. Arguments are held within 69,
 * so that results, and their products with ordinary numbers, are neither infinite nor subnormal. */
MR_INLINE vf exponential(vf x) {
    static const float series[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    x = v_clamp(x, 69);
    vf shifted = v_fma(x, v_splat_f32(1.44269504f), v_splat_f32(rounder));
    vf n = shifted - rounder;
    vf r = v_fma(n, v_splat_f32(1.90465430e-9f), v_fma(n, v_splat_f32(-0.693147182f), x));
    vf sum = v_splat_f32(1.0f / 720);
    MR_UNROLL
    for (size_t i = 0; i < MR_COUNT(series); i++)
        sum = v_fma(sum, r, v_splat_f32(series[i]));
    return sum * (vf)(((vu)shifted + 127) << 23);
}

MR_INLINE void gate_lanes(const float *gates, const float *x, size_t count, float *out) {
    store_floats(out, load_floats(MR_F32, x, count) / (1 + exponential(-load_floats(MR_F32, gates, count))),
                 count);
}

static void gate(const float *gates, const float *x, size_t count, float *out) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        gate_lanes(gates + i, x + i, LANES, out + i);
    if (i < count)
        gate_lanes(gates + i, x + i, count - i, out + i);
}

static void exponentiate(float *x, float shift, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        v_store_f32(x + i, exponential(v_load_f32(x + i) - shift));
    if (i < count)
        store_floats(x + i, exponential(load_floats(MR_F32, x + i, count - i) - shift), count - i);
}

/* ---- Recurrence and attention ---- */

enum { STRIP = 4 }; /* vectors that are worked on together */

/* The state is cut into strips of value columns, each [key][STRIP vectors]. A strip is read twice, the second
 * time from the first-level cache. */
static void delta(float *state, const mr_delta_step *step) {
    const float *k = step->k;
    const float *q = step->q;
    float decay = step->decay;
    vf(*strip)[STRIP] = (vf(*)[STRIP])state;
    for (size_t col = 0; col < MR_DELTA_HEAD; col += (size_t)STRIP * LANES, strip += MR_DELTA_HEAD) {
        vf change[STRIP] = {0};
        vf out[STRIP] = {0};
        for (size_t i = 0; i < MR_DELTA_HEAD; i++) {
            MR_UNROLL
            for (size_t j = 0; j < STRIP; j++)
                change[j] = v_fma(strip[i][j], v_splat_f32(k[i]), change[j]);
        }
        MR_UNROLL
        for (size_t j = 0; j < STRIP; j++)
            change[j] = step->beta * (v_load_f32(step->v + col + j * LANES) - decay * change[j]);
        for (size_t i = 0; i < MR_DELTA_HEAD; i++) {
            vf key = v_splat_f32(k[i]);
            vf query = v_splat_f32(q[i]);
            MR_UNROLL
            for (size_t j = 0; j < STRIP; j++) {
                strip[i][j] = v_fma(change[j], key, decay * strip[i][j]);
                out[j] = v_fma(strip[i][j], query, out[j]);
            }
        }
        MR_UNROLL
        for (size_t j = 0; j < STRIP; j++)
            v_store_f32(step->out + col + j * LANES, out[j]);
    }
}

static void store(const float *head, void *cached) {
    for (size_t i = 0; i < MR_HEAD; i += LANES)
        v_store_f16((uint16_t *)cached + i, v_clamp(v_load_f32(head + i), 65504));
}

static void blend(const float *weights, size_t stride, const void *const *values, uint32_t count,
                  float (*out)[MR_HEAD]) {
    for (size_t col = 0; col < MR_HEAD; col += (size_t)STRIP * LANES) {
        vf sums[MR_BLEND_HEADS * STRIP];
        MR_UNROLL
        for (size_t i = 0; i < MR_COUNT(sums); i++)
            sums[i] = v_load_f32(out[i / STRIP] + col + i % STRIP * LANES);
        for (size_t t = 0; t < count; t++) {
            MR_UNROLL
            for (size_t j = 0; j < STRIP; j++) {
                vf value = v_load_f16((const uint16_t *)values[t] + col + j * LANES);
                MR_UNROLL
                for (size_t head = 0; head < MR_BLEND_HEADS; head++)
                    sums[head * STRIP + j] =
                        v_fma(value, v_splat_f32(weights[head * stride + t]), sums[head * STRIP + j]);
            }
        }
        MR_UNROLL
        for (size_t i = 0; i < MR_COUNT(sums); i++)
            v_store_f32(out[i / STRIP] + col + i % STRIP * LANES, sums[i]);
    }
}

static void install_float_kernels(mr_cpu_kernels *kernels) {
    kernels->multiply[MR_F32] = multiply_f32;
    kernels->multiply[MR_F16] = multiply_f16;
    kernels->multiply[MR_BF16] = multiply_bf16;
    kernels->dot = dot;
    kernels->gate = gate;
    kernels->exponentiate = exponentiate;
    kernels->delta = delta;
    kernels->store = store;
    kernels->blend = blend;
}

#endif
