/* The kernels that work on floats: matmuls with F32, F16 and BF16 weights, activation functions and the
 * DeltaNet's recurrence. */
#ifndef MR_BACKEND_CPU_SIMD_FLOATS_H
#define MR_BACKEND_CPU_SIMD_FLOATS_H

/* ---- Matmuls ---- */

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

static float dot_rest(mr_type type, const void *w, const float *x, size_t count) {
    return v_sum(load_floats(type, w, count) * load_floats(MR_F32, x, count));
}

/* FLOAT_TILE_ROWS rows times up to FLOAT_TILE_INPUTS inputs. */
typedef struct float_tile {
    const uint8_t *w[FLOAT_TILE_ROWS];
    const float *x[FLOAT_TILE_INPUTS];
    vf sums[FLOAT_TILE_INPUTS][FLOAT_TILE_ROWS];
} float_tile;

MR_INLINE void add_lanes_to_tile(mr_type type, size_t count, size_t col, float_tile *tile) {
    MR_UNROLL
    for (size_t r = 0; r < FLOAT_TILE_ROWS; r++) {
        vf values = load_floats(type, tile->w[r] + col * float_bytes(type), LANES);
        MR_UNROLL
        for (size_t i = 0; i < count; i++)
            tile->sums[i][r] = v_fma(values, v_load_f32(tile->x[i] + col), tile->sums[i][r]);
    }
}

typedef float four_floats __attribute__((vector_size(4 * sizeof(float))));

MR_INLINE four_floats sum_each(const vf x[4]) {
    vu lanes[4] = {(vu)x[0], (vu)x[1], (vu)x[2], (vu)x[3]};
    v_transpose(lanes, lanes);
    union {
        vf whole;
        four_floats quarters[LANES / 4];
    } sums = {((vf)lanes[0] + (vf)lanes[1]) + ((vf)lanes[2] + (vf)lanes[3])};
    four_floats total = sums.quarters[0];
    MR_UNROLL
    for (size_t i = 1; i < LANES / 4; i++)
        total += sums.quarters[i];
    return total;
}

/* Stores a tile's rows that exist, with the columns that fill no vector. Out of line, as it is rare. */
static __attribute__((noinline)) void finish_edge(const mr_matmul *matmul, uint32_t first_row, uint32_t input,
                                                  four_floats totals, float *out) {
    mr_matrix tile = mr_matrix_slice(matmul->weights, first_row, FLOAT_TILE_ROWS);
    size_t rest = tile.cols % LANES;
    const float *x = (const float *)mr_matmul_input(matmul, input) + tile.cols - rest;
    for (size_t r = 0; r < tile.rows; r++) {
        const uint8_t *w = tile.data + (r + 1) * tile.row_bytes - rest * float_bytes(tile.type);
        out[r] = rest ? totals[r] + dot_rest(tile.type, w, x, rest) : totals[r];
    }
}

/* Prefetches for a tile that is `at` bytes into its rows. Short rows are fetched in the order of memory. A
 * long one is fetched within itself, and then in the row that takes its place. */
MR_INLINE void prefetch_tile(const uint8_t *first_row, size_t row_bytes, size_t at) {
    size_t ahead = at + MR_PREFETCH_BYTES / FLOAT_TILE_ROWS;
    size_t step = row_bytes;
    if (FLOAT_TILE_ROWS * row_bytes <= MR_PREFETCH_BYTES) {
        ahead = FLOAT_TILE_ROWS * (row_bytes + at) + MR_PREFETCH_BYTES / 2;
        step = MR_CACHE_LINE;
    } else if (ahead >= row_bytes) {
        ahead += (FLOAT_TILE_ROWS - 1) * row_bytes;
    }
    MR_UNROLL
    for (size_t r = 0; r < FLOAT_TILE_ROWS; r++)
        prefetch(first_row, ahead + r * step);
}

/* At the matrix's end its last row repeats. */
MR_INLINE void matmul_float_tile(mr_type type, size_t count, const mr_matmul *matmul, uint32_t first_row,
                                 uint32_t first_input) {
    const mr_matrix *weights = &matmul->weights;
    size_t rows = MR_MIN(FLOAT_TILE_ROWS, weights->rows - first_row);
    float_tile tile = {0};
    MR_UNROLL
    for (size_t r = 0; r < FLOAT_TILE_ROWS; r++)
        tile.w[r] = weights->data + (first_row + MR_MIN(r, rows - 1)) * weights->row_bytes;
    MR_UNROLL
    for (uint32_t i = 0; i < count; i++)
        tile.x[i] = mr_matmul_input(matmul, first_input + i);

    size_t whole = weights->cols / LANES * (size_t)LANES;
    size_t line = MR_CACHE_LINE / float_bytes(type);
    size_t col = 0;
    /* One or two inputs are memory-bound, so the loop takes a cache line of each row at a time. */
    for (; count <= 2 && col + line <= whole; col += line) {
        prefetch_tile(tile.w[0], weights->row_bytes, col * float_bytes(type));
        MR_UNROLL
        for (size_t part = 0; part < line; part += LANES)
            add_lanes_to_tile(type, count, col + part, &tile);
    }
    for (; col < whole; col += LANES) {
        size_t next_tile = FLOAT_TILE_ROWS * (weights->row_bytes + col * float_bytes(type));
        MR_UNROLL
        for (size_t at = 0; at < float_bytes(type) * FLOAT_TILE_ROWS * LANES; at += MR_CACHE_LINE)
            prefetch(tile.w[0], next_tile + at);
        add_lanes_to_tile(type, count, col, &tile);
    }

    four_floats totals[FLOAT_TILE_INPUTS];
    MR_UNROLL
    for (size_t i = 0; i < count; i++)
        totals[i] = sum_each(tile.sums[i]);
    MR_UNROLL
    for (uint32_t i = 0; i < count; i++) {
        float *out = matmul->out + (first_input + i) * matmul->out_stride + first_row;
        if (rows == FLOAT_TILE_ROWS && whole == weights->cols)
            memcpy(out, &totals[i], sizeof totals[i]);
        else
            finish_edge(matmul, first_row, first_input + i, totals[i], out);
    }
}

MR_INLINE void matmul_floats(mr_type type, const mr_matmul *matmul) {
    uint32_t panel = matmul->count <= MR_DECODE_ROWS ? FLOAT_TILE_ROWS : MR_PANEL_ROWS;
    for (uint32_t first = 0; first < matmul->weights.rows; first += panel) {
        uint32_t end = MR_MIN(first + panel, matmul->weights.rows);
        for (uint32_t input = 0; input < matmul->count; input += FLOAT_TILE_INPUTS)
            for (uint32_t row = first, left = matmul->count - input; row < end; row += FLOAT_TILE_ROWS) {
                if (left == 1)
                    matmul_float_tile(type, 1, matmul, row, input);
                else if (left == 2)
                    matmul_float_tile(type, 2, matmul, row, input);
                else if (left >= FLOAT_TILE_INPUTS)
                    matmul_float_tile(type, FLOAT_TILE_INPUTS, matmul, row, input);
                else
                    matmul_float_tile(type, 3, matmul, row, input);
            }
    }
}

static void matmul_f32(const mr_matmul *matmul) {
    matmul_floats(MR_F32, matmul);
}

static void matmul_f16(const mr_matmul *matmul) {
    matmul_floats(MR_F16, matmul);
}

static void matmul_bf16(const mr_matmul *matmul) {
    matmul_floats(MR_BF16, matmul);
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

/* ---- Recurrence ---- */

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

static void install_float_kernels(mr_cpu_kernels *kernels) {
    kernels->matmul[MR_F32] = matmul_f32;
    kernels->matmul[MR_F16] = matmul_f16;
    kernels->matmul[MR_BF16] = matmul_bf16;
    kernels->dot = dot;
    kernels->gate = gate;
    kernels->exponentiate = exponentiate;
    kernels->delta = delta;
}

#endif
