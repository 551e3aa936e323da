// The GEMM of prefill, on quantised weights as they are and int8 activations, like llama.cpp's MMQ. The
// integer matrix instructions multiply one group of 32 columns at a time, and two f32 FMAs scale each result:
//
//   sum += x_scale * (w_scale * (w_codes . x_codes)) - w_offset * sum(x)
//
// Other weights take the same way in f16. A block has MR_K_MMQ_ROWS rows of weights, and each of its warps
// multiplies 32 of them by all of the block's tokens. Shared memory holds the stages of the activations, then
// each warp's unpacked lines, then each warp's chunks.
#ifndef MR_KERNELS_MMQ_H
#define MR_KERNELS_MMQ_H

#include "mmq_activations.h"
#include "mmq_weights.h"

// A warp's share of the product of at most TOKENS tokens. In each pair of tiles, a row is a token and a
// column is a line of weights. Tokens past the end hold whatever was there before, which reaches only results
// that nobody stores.
template <int TOKENS, bool DENSE>
struct Mmq {
    static constexpr bool INT8 = true;
    static constexpr int TILES = TOKENS / 16, STEPS = MR_K_MMQ_STEPS(TOKENS);
    Tile sums[TILES][2] = {};
    int tokens, rows; // the rows are from the warp's first to the matrix's end
    Stages<TOKENS, DENSE> stages;
    mr_k_line *lines;
    WarpRows weights;

    // For the rows of a matrix from `first_row` on, at `offset` from `data`, and for rows row_of(0) to
    // row_of(tokens - 1) of `in`, over the columns from `begin` to `end`. Shared memory is sized for
    // `block_tokens`.
    template <class RowOf>
    MR_MEMBER Mmq(const mr_k_mmq_weights &part, const uint8_t *data, uint32_t offset, uint32_t first_row,
                  const mr_k_mmq_rows &in, int tokens, RowOf row_of, uint32_t block_tokens, uint32_t begin,
                  uint32_t end)
        : tokens(tokens), rows(part.matrix.rows - first_row),
          stages(in, tokens, row_of, block_tokens, begin, end) {
        mr_k_line *all_lines = reinterpret_cast<mr_k_line *>(shared_memory()) + STAGES * STEPS * block_tokens;
        lines = all_lines + warp_id() * WARP;
        weights = warp_rows(
            part, data, offset, first_row,
            reinterpret_cast<uint8_t *>(all_lines + (in.form == MR_K_INT8_FOR_Q2_0 ? 0 : MR_K_MMQ_ROWS)));
    }

    // Calls body(column, the activations' lines, done, copy) for each step of WIDTH columns. That calls
    // done() once it has read its weights from `chunks`. Only Q2_0's calls Stages' `copy`.
    template <int WIDTH, bool Q2_0 = false, class Chunks, class Body>
    MR_MEMBER void for_each_step(const Chunks &chunks, Body body) {
        if (rows > 0 && chunks.bytes)
            chunks.fetch(stages.begin / MR_K_CHUNK);
        stages.template for_each<WIDTH, Q2_0 && STEPS == 1>(
            [&](uint32_t first, const mr_k_line *in, auto copy) {
                auto step = [&](uint32_t column, const mr_k_line *own) {
                    auto done = [&] {
                        const uint32_t next = column + WIDTH;
                        if (!Q2_0 || next % MR_K_CHUNK == 0)
                            sync_warp();
                        if (next % MR_K_CHUNK == 0 && next < stages.end && chunks.bytes)
                            chunks.fetch(next / MR_K_CHUNK);
                    };
                    body(column, own, done, copy);
                };
                if (rows <= 0)
                    return stages.copy_all(copy);
                if constexpr (STEPS == 1) {
                    step(first, in);
                } else if constexpr (Q2_0) {
                    MR_UNROLL
                    for (int i = 0; i < STEPS; i++)
                        if (opaque(first) + i * WIDTH <
                            stages.end) // a branch before each keeps their registers apart
                            step((first & ~(STEPS * WIDTH - 1)) | i * WIDTH, in + i * stages.block_tokens);
                } else {
                    MR_NO_UNROLL
                    for (uint32_t i = 0; i < STEPS && first + i * WIDTH < stages.end; i++) {
                        step(first + i * WIDTH, in + i * stages.block_tokens);
                        sync_warp();
                    }
                }
            });
    }

    template <int T, bool HALVES, class Chunks>
    MR_MEMBER void run_scaled(const Chunks &chunks, bool offsets) {
        for_each_step<MR_K_MMQ_STEP>(chunks, [&](uint32_t column, const mr_k_line *in, auto done, auto) {
            chunks.template unpack<HALVES>(lines, column);
            done();
            schedule_barrier();
            MR_NO_UNROLL
            for (int g = 0; g < 2; g++)
                multiply_group<HALVES>(in, g);
            if (!HALVES && offsets)
                subtract_offsets(in);
        });
    }

    // For weights that unpack to int8, of type T or of ANY_TYPE.
    template <int T, class Chunks>
    MR_MEMBER void run_int8(const Chunks &chunks) {
        bool halves = false, offsets = false;
        with_block_type_of<T>(weights.type, [&](auto format) {
            halves = Chunks::template HALVES<decltype(format)>;
            offsets = format.OFFSET;
        });
        if (halves)
            run_scaled<T, true>(chunks, offsets);
        else
            run_scaled<T, false>(chunks, offsets);
    }

    // Q2_0 needs no lines. Its codes go straight to fragments, a shift and a mask for four: at the top of a
    // byte, and with its low bit flipped, a code is -64 (code - 1).
    MR_MEMBER void run_q2_0() {
        const PlainChunks<MR_Q2_0> chunks(weights);
        const uint32_t flips = opaque(ONES * 0x55); // applied once to each word
        // The lines that a lane reads of a tile are eight apart, and so equally aligned. Its first ones'
        // places are hidden from the compiler, which would compute them again for every step.
        auto place = [&](int line) { return (uint32_t)(chunks.chunk(line, 0) - shared_memory()); };
        uint32_t codes_at[2], scales_at[2][2];
        MR_UNROLL
        for (int j = 0; j < 2; j++) {
            const FragmentB places =
                (make_b_i8)([&](int line, int, int) { return place(16 * j + line) - line * chunks.pitch; });
            __builtin_memcpy(&codes_at[j], &places, sizeof codes_at[j]);
            codes_at[j] = opaque(codes_at[j]);
            scales_at[j][0] = opaque(place(16 * j + tile_col(0)));
            scales_at[j][1] = TILE_PAIRS ? opaque(place(16 * j + tile_col(1))) : 0;
        }
        for_each_step<MR_K_MMQ_STEP, true>(chunks, [&](uint32_t column, const mr_k_line *in, auto done,
                                                       auto copy) {
            const uint8_t *block = shared_memory() + column / MR_K_CHUNK * chunks.bytes % 16 +
                                   column % MR_K_CHUNK / MR_K_MMQ_STEP * Block<MR_Q2_0>::BYTES;
            FragmentB codes[2][2];
            Tile scales[2], biases[2];
            MR_UNROLL
            for (int j = 0; j < 2; j++) {
                MR_UNROLL
                for (int g = 0; g < 2; g++)
                    codes[g][j] = (make_b_i8)([&](int line, int half, int word) {
                        const uint8_t *from = block + codes_at[j] + (line * chunks.pitch + 4 * word) + 2;
                        const uint32_t sixteen = u16(from) | u16(from + 2) << 16;
                        return (sixteen ^ flips) << (6 - 4 * g - 2 * half) & ONES * 0xc0;
                    });
                MR_UNROLL
                for (int i = 0; i < 8; i++) {
                    const int first = TILE_PAIRS ? i & 5 : 0; // the first element in the same column
                    scales[j].v[i] = first < i ? scales[j].v[first]
                                               : f16(block + scales_at[j][i % 2] + i / 4 * 8 * chunks.pitch);
                    biases[j].v[i] = -INT_BIAS * scales[j].v[i];
                }
            }
            done();
            // Where registers allow, a tile's activations load during the products of the tile before.
            constexpr bool AHEAD = ASYNC_COPY && TOKENS == MR_K_MMQ_MOST_TOKENS;
            FragmentA x[TILES][2];
            auto load_tile = [&](int t) {
                x[t][0] = load_a_i8(in[16 * t].codes, LINE);
                x[t][1] = load_a_i8(in[16 * t].codes + MR_K_GROUP, LINE);
            };
            if (AHEAD)
                load_tile(0);
            for_each_tile([&](int t) {
                if (t + AHEAD < TILES)
                    load_tile(t + AHEAD);
                MR_UNROLL
                for (int j = 0; j < 2; j++) {
                    const Tile dots = mma_i8<BOTH_HALVES>(
                        x[t][1], codes[1][j], mma_i8<BOTH_HALVES>(x[t][0], codes[0][j], int_zeros()));
                    MR_UNROLL
                    for (int i = 0; i < 8; i++)
                        sums[t][j].v[i] = fma_f32(fma_f32(dots.v[i], scales[j].v[i], biases[j].v[i]),
                                                  in[16 * t + tile_row(i)].scales[0], sums[t][j].v[i]);
                }
                // Copies in a row would hold up the loads from shared memory. Copy t has no token before tile
                // t.
                if (t < Stages<TOKENS, DENSE>::FETCHES)
                    copy(t);
            });
        });
    }

    // For plain weights in f16. A lane takes a row.
    template <bool ALL_TYPES>
    MR_MEMBER void run_f16() {
        const PlainChunks<ANY_TYPE> chunks(weights);
        for_each_step<MR_K_GROUP>(chunks, [&](uint32_t column, const mr_k_line *in, auto done, auto) {
            MR_NO_UNROLL
            for (int at = 0; at < MR_K_GROUP; at += 8) {
                float x[8];
                plain_floats<ALL_TYPES>(weights, chunks.chunk(lane_id(), column), column + at, x);
                store_x16(reinterpret_cast<uint16_t *>(lines[lane_id()].codes) + at, x);
            }
            done();
            multiply_floats(in);
        });
    }

    // The weights of the next stage wait in registers.
    template <int T>
    MR_MEMBER void run_packed_floats() {
        PackedFloats<T> held[STEPS];
        auto fetch = [&](int step, uint32_t column) {
            if (rows > 0 && column < stages.end)
                held[step].fetch(weights, column);
        };
        MR_UNROLL
        for (int step = 0; step < STEPS; step++)
            fetch(step, stages.begin + step * MR_K_GROUP);
        stages.template for_each<MR_K_GROUP>([&](uint32_t first, const mr_k_line *in, auto) {
            MR_UNROLL
            for (int step = 0; step < STEPS; step++) {
                if (rows <= 0 || first + step * MR_K_GROUP >= stages.end)
                    break;
                held[step].store_to(lines[lane_id()]);
                fetch(step, first + (STEPS + step) * MR_K_GROUP);
                sync_warp();
                multiply_floats(in + step * stages.block_tokens);
                sync_warp();
            }
        });
    }

    // Calls body(t) for each tile that has tokens.
    template <class Body>
    MR_MEMBER void for_each_tile(Body body) {
        MR_UNROLL
        for (int t = 0; t < TILES; t++) {
            if (t > 0 && 16 * t >= tokens)
                break;
            body(t);
            schedule_barrier();
        }
    }

    MR_MEMBER void multiply_floats(const mr_k_line *in) {
        auto at = [](const mr_k_line &line, int k) {
            return reinterpret_cast<const uint16_t *>(line.codes) + k;
        };
        FragmentB codes[2][2];
        MR_UNROLL
        for (int i = 0; i < 4; i++)
            codes[i / 2][i % 2] = load_b(at(lines[i % 2 * 16], i / 2 * 16), LINE / 2);
        MR_UNROLL
        for (int t = 0; t < TILES; t++) {
            if (16 * t >= tokens)
                break;
            MR_UNROLL
            for (int k = 0; k < 2; k++) {
                const FragmentA x = load_a(at(in[16 * t], 16 * k), LINE / 2);
                mma_f16(sums[t][0], x, codes[k][0]);
                mma_f16(sums[t][1], x, codes[k][1]);
            }
        }
    }

    // INT_BIAS times a weight's scale is exact, so the FMA removes it without error. With HALVES the error is
    // less than 1 in the integer sum.
    template <bool HALVES>
    MR_MEMBER void multiply_group(const mr_k_line *in, int g) {
        FragmentB codes[2];
        Tile scales[2], seconds[2], biases[2];
        MR_UNROLL
        for (int j = 0; j < 2; j++) {
            codes[j] = load_b_i8(lines[16 * j].codes + g * MR_K_GROUP, LINE);
            MR_UNROLL
            for (int i = 0; i < 8; i++) {
                const mr_k_line &line = lines[16 * j + tile_col(i)];
                scales[j].v[i] = line.scales[g];
                seconds[j].v[i] = HALVES ? line.extra[g] : 0;
                biases[j].v[i] = -INT_BIAS * (HALVES ? line.scales[g] + line.extra[g] : line.scales[g]);
            }
        }
        for_each_tile([&](int t) {
            const FragmentA x = load_a_i8(in[16 * t].codes + g * MR_K_GROUP, LINE);
            Tile x_scales;
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                x_scales.v[i] = in[16 * t + tile_row(i)].scales[g];
            MR_UNROLL
            for (int j = 0; j < 2; j++) {
                const Tile dots = mma_i8<(HALVES ? FIRST_HALF : BOTH_HALVES)>(x, codes[j], int_zeros());
                const Tile rest = HALVES ? mma_i8<SECOND_HALF>(x, codes[j], int_zeros()) : Tile{};
                MR_UNROLL
                for (int i = 0; i < 8; i++) {
                    float value = fma_f32(dots.v[i], scales[j].v[i], biases[j].v[i]);
                    if (HALVES)
                        value = fma_f32(rest.v[i], seconds[j].v[i], value);
                    sums[t][j].v[i] = fma_f32(value, x_scales.v[i], sums[t][j].v[i]);
                }
                if (HALVES)
                    schedule_barrier();
            }
        });
    }

    MR_MEMBER void subtract_offsets(const mr_k_line *in) {
        Floats2 offsets[2][8];
        MR_UNROLL
        for (int i = 0; i < 16; i++)
            offsets[i / 8][i % 8] = load<Floats2>(lines[i / 8 * 16 + tile_col(i % 8)].extra);
        for_each_tile([&](int t) {
            MR_UNROLL
            for (int i = 0; i < 16; i++) {
                const Floats2 x = load<Floats2>(in[16 * t + tile_row(i % 8)].extra),
                              w = offsets[i / 8][i % 8];
                float &sum = sums[t][i / 8].v[i % 8];
                sum = fma_f32(-w.v[1], x.v[1], fma_f32(-w.v[0], x.v[0], sum));
            }
        });
    }

    // Multiplies the results by `scale`, and makes them zeros in rows that do not exist.
    MR_MEMBER void finish(float scale) {
        if (scale == 1 && rows >= WARP)
            return;
        MR_UNROLL
        for (int n = 0; n < 16 * TILES; n++) {
            float &sum = sums[n / 16][n / 8 % 2].v[n % 8];
            sum = 2 * tile_col(n % 8) + n / 8 % 2 < rows ? scale * sum : 0;
        }
    }

    // Of the lane's first result.
    static MR_MEMBER Place origin() { return {tile_row(0), 2 * tile_col(0)}; }

    // Calls emit(token, row, x) with the results of tile t: x is a Floats4 or a Floats2 of neighbouring rows.
    // Token and row count from the origin, which makes them constants.
    template <class Emit>
    MR_MEMBER void emit_tile(int t, Emit emit) const {
        auto value = [&](int i, int j) { return sums[t][j].v[i]; };
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            const int token = 16 * t + (tile_row(i) - tile_row(0)), row = 2 * (tile_col(i) - tile_col(0));
            if (token >= tokens - tile_row(0))
                continue;
            if (!TILE_PAIRS)
                emit(token, row, Floats2{{value(i, 0), value(i, 1)}});
            else if (i % 2 == 0)
                emit(token, row, Floats4{{value(i, 0), value(i, 1), value(i | 1, 0), value(i | 1, 1)}});
        }
    }
};

#endif
