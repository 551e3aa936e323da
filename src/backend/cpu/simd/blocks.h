/* Matmuls of quantised weights with int8 activations.
 *
 * For a few inputs (matvec), weights are unpacked in registers. For many (GEMM), they are unpacked once into
 * scratch. Both ways take the same steps in the same order, and so give the same bits. unpack.h defines a
 * step.
 *
 * A row that is not a whole number of steps has its last step end with the row. The values that this step
 * shares with the one before, or that lie before the row, are zero in the input. */
#ifndef MR_BACKEND_CPU_SIMD_BLOCKS_H
#define MR_BACKEND_CPU_SIMD_BLOCKS_H

#include "backend/cpu/simd/codebooks.h"

/* An input is scale * code. */
typedef struct input_step {
    vu codes[4];
    vf scale, sum; /* the sum of the codes */
} input_step;

_Static_assert(sizeof(input_step) == STEP * 3 / 2 && sizeof(weight_step) == sizeof(input_step),
               "mr_input_bytes must hold the steps of a row");

enum {
    TILE_INPUTS = 4,
    SPAN_STEPS = 3072 / STEP
}; /* a span of a tile's inputs stays in the first-level cache */

/* ---- Inputs ---- */

MR_INLINE void pack_step(mr_input_format packing, const float *x, input_step *out) {
    vf values[4][4]; /* [group of the quarter][4 values of it] */
    vu peaks[4];
    MR_UNROLL
    for (size_t j = 0; j < 4; j++) {
        peaks[j] = v_splat(0x0d800000); /* 2^-100, whose inverse is finite */
        MR_UNROLL
        for (size_t k = 0; k < 4; k++) {
            values[j][k] = (vf)v_quarters(x + 16 * j + 4 * k, sizeof(float[64]), sizeof(float[128]));
            /* Compared as integers, a NaN is the largest and so reaches the result. */
            peaks[j] = v_max_unsigned(peaks[j], (vu)values[j][k] & 0x7fffffff);
        }
    }
    v_transpose(peaks, peaks);
    vf peak = (vf)v_max_unsigned(v_max_unsigned(peaks[0], peaks[1]), v_max_unsigned(peaks[2], peaks[3]));
    vf inverse = 127 / peak;

    vu groups[4];
    MR_UNROLL
    for (uint32_t j = 0; j < 4; j++) {
        MR_UNROLL
        for (size_t k = 0; k < 4; k++)
            values[j][k] *= (vf)v_pick_lanes((vu)inverse, v_splat(j));
        groups[j] = v_round_to_bytes(values[j]);
        if (packing == MR_INPUT_Q8_PLANES)
            groups[j] = v_shuffle_bytes(groups[j], v_lanes() % 4 * 0x01010101 + 0x0c080400);
    }
    v_transpose(groups, out->codes);
    vu ones = v_splat(0x01010101);
    out->scale = peak * (1.0f / 127);
    out->sum = v_to_floats((vu)v_dot(CODES_SMALL, (vu[]){ones, ones, ones, ones}, out->codes));
}

MR_INLINE void pack(mr_input_format packing, const float *x, size_t cols, input_step *out) {
    float last[STEP];
    for (size_t col = 0; col < cols; col += STEP) {
        const float *from = x + col;
        size_t rest = cols - col;
        if (rest < STEP) {
            memset(last, 0, sizeof last);
            memcpy(last + STEP - rest, from, rest * sizeof *x);
            from = last;
        }
        pack_step(packing, from, out++);
    }
}

/* ---- Rows of weights ---- */

MR_INLINE vf add_scaled(code_kind kind, vs codes_dot, const weight_step *w, const input_step *x, vf sum) {
    vf dot = v_to_floats((vu)codes_dot) * w->scale;
    if (!has_signs(kind))
        dot = v_fma(w->offset, x->sum, dot);
    return v_fma(dot, x->scale, sum);
}

/* Known when compiling. A unit is a block or a step, whichever is longer. */
typedef struct format {
    mr_type type;
    code_kind kind;
    size_t unit_steps, unit_bytes;
    bool gathers; /* the unpacker expects a codebook's entries in its codes */
} format;

enum { MAX_UNIT_BYTES = 256 / 32 * 34 };

MR_INLINE format format_of(mr_type type, size_t block_values, size_t block_bytes) {
    size_t unit = MR_MAX(block_values, STEP);
    return (format){type, kind_of(type), unit / STEP, unit / block_values * block_bytes,
                    long_entries_of(type) || short_entries_of(type)};
}

/* What a matmul prefetches. The loops take a copy, which no store of theirs can alias. */
typedef struct read_ahead {
    const uint8_t *weights, *ahead;
    size_t half; /* of the weights' bytes */
    bool long_run;
} read_ahead;

MR_INLINE read_ahead read_ahead_of(const mr_matmul *matmul) {
    return (read_ahead){matmul->weights.data, matmul->ahead, mr_matrix_bytes(&matmul->weights) / 2,
                        matmul->long_run};
}

/* The unit at byte `at` of a row that has at least one. */
MR_INLINE const uint8_t *reach_unit(format f, const uint8_t *row, size_t row_bytes, size_t at,
                                    read_ahead reading) {
    const uint8_t *unit = row + MR_MIN(at, row_bytes - f.unit_bytes);
    if (reading.ahead) { /* in two streams, for the reason that mr_prefetch_far gives */
        const uint8_t *first = reading.ahead + (size_t)(unit - reading.weights) / 2;
        MR_UNROLL
        for (size_t line = 0; line < f.unit_bytes / 2; line += MR_CACHE_LINE) {
            prefetch(first, line);
            prefetch(first, line + reading.half);
        }
    } else if (reading.long_run) {
        MR_UNROLL
        for (size_t lines = 0; lines < f.unit_bytes; lines += MR_FAR_BYTES)
            mr_prefetch_far(unit + lines);
    } else {
        MR_UNROLL
        for (size_t line = 0; line < f.unit_bytes; line += MR_CACHE_LINE)
            prefetch(unit, line + MR_PREFETCH_BYTES);
    }
    return unit;
}

/* Adds a step's products with each of `count` inputs, `x` being the first one's, to every LANES-th sum. */
MR_INLINE void add_step(code_kind kind, const weight_step *w, const input_step *x, size_t input_bytes,
                        size_t count, vf *restrict sums) {
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++, sums += LANES, x = (const void *)((const char *)x + input_bytes))
        *sums = add_scaled(kind, v_dot(kind, w->codes, x->codes), w, x, *sums);
}

/* Stores the totals of `rows` of the LANES sums. */
MR_INLINE void store_totals(const vf *sums, size_t rows, float *out) {
    if (rows == LANES)
        v_store_f32(out, v_sum_each(sums));
    else
        for (size_t r = 0; r < rows; r++)
            out[r] = v_sum(sums[r]);
}

/* For up to MR_DECODE_ROWS inputs. With `single`, there is one, whose sum stays in a register. */
MR_INLINE void matvec(format f, unpacker *unpack, bool single, const mr_matmul *matmul) {
    const size_t row_bytes = matmul->weights.row_bytes, input_bytes = matmul->input_bytes;
    const size_t count = single ? 1 : matmul->count;
    const uint8_t *row = matmul->weights.data;
    const uint8_t *end = row + matmul->weights.rows * row_bytes;
    const read_ahead reading = read_ahead_of(matmul);
    block_indices indices[2];
    size_t current = 0;
    if (row < end && INDICES_AHEAD && f.gathers)
        find_indices(f.type, row, &indices[0]);
    for (size_t first = 0; first < matmul->weights.rows; first += LANES) {
        const size_t rows = MR_MIN(LANES, matmul->weights.rows - first);
        vf sums[MR_DECODE_ROWS][LANES];
        for (size_t r = 0; r < rows; r++, row += row_bytes) {
            const input_step *x = matmul->inputs;
            vf sum = {0};
            for (size_t i = 0; !single && i < count; i++)
                sums[i][r] = sum;
            for (size_t at = 0; at < row_bytes; at += f.unit_bytes, current ^= INDICES_AHEAD) {
                const uint8_t *unit = reach_unit(f, row, row_bytes, at, reading);
                if (f.gathers)
                    find_indices(f.type,
                                 INDICES_AHEAD ? MR_MIN(unit + f.unit_bytes, end - f.unit_bytes) : unit,
                                 &indices[current ^ INDICES_AHEAD]);
                MR_UNROLL
                for (size_t half = 0; half < f.unit_steps; half++) {
                    weight_step w;
                    if (f.gathers)
                        look_up_entries(f.type, &indices[current], half, w.codes);
                    unpack(unit, half, &w);
                    add_step(f.kind, &w, x++, input_bytes, count, single ? &sum : &sums[0][r]);
                }
            }
            if (single)
                sums[0][r] = sum;
        }
        for (size_t i = 0; i < count; i++)
            store_totals(sums[i], rows, matmul->out + i * matmul->out_stride + first);
    }
}

MR_INLINE void unpack_row(format f, unpacker *unpack, const uint8_t *row, size_t row_bytes,
                          read_ahead reading, weight_step *restrict out) {
    uint8_t padded[MAX_UNIT_BYTES];
    if (row_bytes < f.unit_bytes) {
        memset(padded, 0, f.unit_bytes);
        memcpy(padded + f.unit_bytes - row_bytes, row, row_bytes);
        row = padded;
        row_bytes = f.unit_bytes;
    }
    for (size_t at = 0; at < row_bytes; at += f.unit_bytes) {
        const uint8_t *unit = reach_unit(f, row, row_bytes, at, reading);
        block_indices indices;
        if (f.gathers)
            find_indices(f.type, unit, &indices);
        MR_UNROLL
        for (size_t half = 0; half < f.unit_steps; half++) {
            weight_step w;
            if (f.gathers)
                look_up_entries(f.type, &indices, half, w.codes);
            unpack(unit, half, &w);
            *out++ = w;
        }
    }
}

/* ---- Many inputs ---- */

/* Adds `steps` steps of a row. A step's products are scaled during the next one's, as waiting for them would
 * clog the processor's queues. */
MR_INLINE void add_steps(code_kind kind, size_t count, const weight_step *w, const input_step *const *x,
                         size_t steps, vf *sums) {
    vs dots[TILE_INPUTS];
    MR_UNROLL
    for (size_t i = 0; i < count; i++)
        dots[i] = v_dot(kind, w->codes, x[i]->codes);
    for (size_t step = 1; step < steps; step++, w++) {
        MR_UNROLL
        for (size_t i = 0; i < count; i++) {
            sums[i] = add_scaled(kind, dots[i], w, x[i] + step - 1, sums[i]);
            dots[i] = v_dot(kind, w[1].codes, x[i][step].codes);
        }
    }
    MR_UNROLL
    for (size_t i = 0; i < count; i++)
        sums[i] = add_scaled(kind, dots[i], w, x[i] + steps - 1, sums[i]);
}

/* The unpacked rows `first_row` onward, times `count` inputs. */
MR_INLINE void gemm_tile(code_kind kind, size_t count, const mr_matmul *matmul, uint32_t first_row,
                         uint32_t rows, uint32_t first_input) {
    const size_t steps = mr_divide_up(matmul->weights.cols, STEP);
    float *out = matmul->out + first_input * matmul->out_stride + first_row;
    vf unfinished[MR_PANEL_ROWS][TILE_INPUTS];
    for (size_t first = 0; first < steps; first += SPAN_STEPS) {
        const size_t span = MR_MIN(SPAN_STEPS, steps - first);
        const weight_step *w = (const weight_step *)matmul->scratch + first;
        const input_step *x[TILE_INPUTS];
        MR_UNROLL
        for (uint32_t i = 0; i < count; i++)
            x[i] = (const input_step *)mr_matmul_input(matmul, first_input + i) + first;
        for (size_t r = 0; r < rows; r++, w += steps) {
            vf sums[TILE_INPUTS] = {0};
            MR_UNROLL
            for (size_t i = 0; i < count; i++)
                if (first)
                    sums[i] = unfinished[r][i];
            add_steps(kind, count, w, x, span, sums);
            MR_UNROLL
            for (size_t i = 0; i < count; i++) {
                if (first + span < steps)
                    unfinished[r][i] = sums[i];
                else
                    out[i * matmul->out_stride + r] = v_sum(sums[i]);
            }
        }
    }
}

MR_INLINE void gemm_panel(code_kind kind, const mr_matmul *matmul, uint32_t first_row, uint32_t rows) {
    uint32_t input = 0;
    for (; input + TILE_INPUTS <= matmul->count; input += TILE_INPUTS)
        gemm_tile(kind, TILE_INPUTS, matmul, first_row, rows, input);
    if (matmul->count - input == 3)
        gemm_tile(kind, 3, matmul, first_row, rows, input);
    else if (matmul->count - input == 2)
        gemm_tile(kind, 2, matmul, first_row, rows, input);
    else if (matmul->count - input == 1)
        gemm_tile(kind, 1, matmul, first_row, rows, input);
}

typedef void row_unpacker(const uint8_t *row, size_t row_bytes, const read_ahead *reading, weight_step *out);

static void gemm(code_kind kind, row_unpacker *unpack, const mr_matmul *matmul) {
    const mr_matrix *weights = &matmul->weights;
    size_t steps = mr_divide_up(weights->cols, STEP);
    read_ahead reading = read_ahead_of(matmul);
    reading.long_run = false; /* with many inputs, memory has time enough */
    for (uint32_t first = 0; first < weights->rows; first += MR_PANEL_ROWS) {
        uint32_t rows = MR_MIN(MR_PANEL_ROWS, weights->rows - first);
        for (size_t r = 0; r < rows; r++)
            unpack(weights->data + (first + r) * weights->row_bytes, weights->row_bytes, &reading,
                   (weight_step *)matmul->scratch + r * steps);
        if (kind == CODES_SMALL || !HAS_SIGNED_DOT)
            gemm_panel(CODES_SMALL, matmul, first, rows);
        else if (kind == CODES_MEDIUM)
            gemm_panel(CODES_MEDIUM, matmul, first, rows);
        else if (kind == CODES_LARGE)
            gemm_panel(CODES_LARGE, matmul, first, rows);
        else
            gemm_panel(CODES_SIGNED, matmul, first, rows);
    }
}

/* Defines matmul_NAME, for a format and its unpack_NAME. */
#define DEFINE_MATMUL(name, f)                                                                               \
    static void unpack_row_##name(const uint8_t *row, size_t row_bytes, const read_ahead *reading,           \
                                  weight_step *out) {                                                        \
        unpack_row(f, unpack_##name, row, row_bytes, *reading, out);                                         \
    }                                                                                                        \
    static void matmul_##name(const mr_matmul *matmul) {                                                     \
        if (matmul->count > MR_DECODE_ROWS || matmul->weights.cols < STEP)                                   \
            gemm((f).kind, unpack_row_##name, matmul);                                                       \
        else if (matmul->count == 1)                                                                         \
            matvec(f, unpack_##name, true, matmul);                                                          \
        else                                                                                                 \
            matvec(f, unpack_##name, false, matmul);                                                         \
    }

#endif
