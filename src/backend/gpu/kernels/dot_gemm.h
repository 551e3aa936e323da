// The GEMM of prefill on gfx10, which has dot instructions and no matrix ones. Its operands, arithmetic and
// blocks are those of mmq.h.
//
// A lane has a row of weights, which it unpacks into its own registers, and that row's sum for every token.
// It also holds the activations of one token in 16, which the other lanes read through DPP. Shared memory
// holds the stage of the activations, then each warp's chunks.
#ifndef MR_KERNELS_DOT_GEMM_H
#define MR_KERNELS_DOT_GEMM_H

#include "mmq_activations.h"
#include "mmq_weights.h"

// The bits of INT_BIAS + a . b. The forms with DPP add in place, and would need a move to start from.
MR_DEVICE uint32_t first_int8_products(uint32_t a, uint32_t b) {
    uint32_t sum;
    asm("v_dot4_i32_i8 %0, %1, %2, %3" : "=v"(sum) : "v"(a), "v"(b), "s"(float_bits(INT_BIAS)));
    return sum;
}

// Words of a lane's row, with the scale and `extra` of an mr_k_line.
template <int WORDS>
struct RowCodes {
    uint32_t words[WORDS];
    float scale, extra;
};
using GroupCodes = RowCodes<MR_K_GROUP / 4>;

template <int T, class Unpack>
MR_DEVICE GroupCodes group_codes(Unpack unpack) {
    Octet w[4] = {unpack(0), unpack(1), unpack(2), unpack(3)};
    const Floats2 header = centre_group<T>(w);
    return {{w[0].low, w[0].high, w[1].low, w[1].high, w[2].low, w[2].high, w[3].low, w[3].high},
            header.v[0],
            header.v[1]};
}

// A group of a lane's row of a packed matrix, as it is stored.
template <int T>
struct PackedGroup {
    using C = Chunk<T>;
    uint32_t words[C::BITS];
    typename C::Scales scales;

    MR_MEMBER void fetch(const WarpRows &rows, uint32_t column) {
        const uint32_t row = line_row(lane_id()), pair = row % MR_K_TILE / 2;
        const uint8_t *chunk =
            rows.data + (imin(rows.start + row / MR_K_TILE * rows.row_bytes, rows.end - rows.row_bytes) +
                         column / MR_K_CHUNK * C::BYTES);
        const int lane = column % MR_K_CHUNK / MR_K_GROUP * 4 + pair;
        constexpr int RUN = C::BITS % 4 == 0 ? 4 : C::BITS % 2 == 0 ? 2 : 1; // of words that lie together
        MR_UNROLL
        for (int i = 0; i < C::BITS; i++) {
            const int first = i - i % RUN;
            words[i] = load_streaming<uint32_t>(
                chunk + (row % 2 ? C::word(lane, C::BITS + first) : C::word(lane, first)) + i % RUN * 4);
        }
        scales = C::template load_scales<true>(chunk, lane);
    }

    MR_MEMBER GroupCodes unpack() const {
        return group_codes<T>([&](int l) {
            return C::unpack_octet([&](int i) { return words[i]; }, scales, line_row(lane_id()) % 2, l);
        });
    }
};

// A warp's share of the product of at most TOKENS tokens, with the interface of Mmq.
template <int TOKENS, bool DENSE>
struct DotGemm {
    static constexpr bool INT8 = true;
    static constexpr int TILES = TOKENS / 16, STEPS = MR_K_MMQ_STEPS(TOKENS);
    static constexpr int RUN = 8; // tokens that are multiplied together
    float sums[TILES][16] = {};
    int tokens, rows;
    Stages<TOKENS, DENSE> stages;
    WarpRows weights;

    template <class RowOf>
    MR_MEMBER DotGemm(const mr_k_mmq_weights &part, const uint8_t *data, uint32_t offset, uint32_t first_row,
                      const mr_k_mmq_rows &in, int tokens, RowOf row_of, uint32_t block_tokens,
                      uint32_t begin, uint32_t end)
        : tokens(tokens), rows(part.matrix.rows - first_row),
          stages(in, tokens, row_of, block_tokens, begin, end),
          weights(warp_rows(part, data, offset, first_row, shared_memory() + STEPS * block_tokens * LINE)) {}

    // Calls body(column, lines, g) for each part g of SPAN columns in the activations' lines, which have
    // WIDTH.
    template <int WIDTH, int SPAN, class Body>
    MR_MEMBER void for_each_span(Body body) {
        stages.template for_each<WIDTH>([&](uint32_t first, const mr_k_line *in, auto) {
            const uint32_t end = rows > 0 ? imin(imin(first + STEPS * WIDTH, stages.end), weights.cols) : 0;
            MR_NO_UNROLL
            for (uint32_t at = 0; first + at < end; at += SPAN)
                body(first + at, in + at / WIDTH * stages.block_tokens, at % WIDTH / SPAN);
        });
    }

    // The same for plain weights, as multiply(lines, g, unpack(the lane's row in its chunk, column)).
    template <int WIDTH, int SPAN, class Chunks, class Unpack, class Multiply>
    MR_MEMBER void for_each_plain_span(const Chunks &chunks, Unpack unpack, Multiply multiply) {
        if (rows > 0 && chunks.bytes)
            chunks.fetch(stages.begin / MR_K_CHUNK);
        for_each_span<WIDTH, SPAN>([&](uint32_t column, const mr_k_line *in, int g) {
            const auto codes = unpack(chunks.chunk(opaque(lane_id()) % WARP, column), column);
            sync_warp();
            const uint32_t next = column + SPAN;
            if (next % MR_K_CHUNK == 0 && next < stages.end && chunks.bytes)
                chunks.fetch(next / MR_K_CHUNK);
            sync_warp();
            multiply(in, g, codes);
        });
    }

    // Calls body(the sums of a run, its first token in the tile, what load(the tile's lines) gave) for each
    // run that has tokens.
    template <class Load, class Body>
    MR_MEMBER void for_each_run(const mr_k_line *in, Load load, Body body) {
        MR_UNROLL
        for (int t = 0; t < TILES; t++) {
            const auto x = load(in + 16 * t);
            MR_UNROLL
            for (int first = 0; first < 16; first += RUN) {
                body(sums[t] + first, first, x);
                if (16 * t + first + RUN >= tokens)
                    return;
            }
        }
    }

    // Those of the lane's token in a tile, from byte `at` of its line on.
    template <int WORDS>
    static MR_MEMBER RowCodes<WORDS> token_codes(const mr_k_line *tile, int at) {
        const mr_k_line &line = tile[lane_id() % 16];
        RowCodes<WORDS> x = {{}, line.scales[at / MR_K_GROUP], 0};
        MR_UNROLL
        for (int i = 0; i < WORDS; i += 4)
            copy_words(x.words + i, load<Words4>(line.codes + at + 4 * i).v);
        return x;
    }

    // With HALVES, the second half's products are added to the first's, and the scales allow for that.
    template <bool HALVES, int WORDS>
    MR_MEMBER void multiply_int8(const mr_k_line *in, int g, const RowCodes<WORDS> &w) {
        struct Tokens {
            RowCodes<WORDS> own;
            uint32_t firsts[16];
        };
        auto load_tile = [&](const mr_k_line *tile) {
            Tokens x = {token_codes<WORDS>(tile, g * MR_K_GROUP), {}};
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                x.firsts[i] = load<uint32_t>(tile[i].codes + g * MR_K_GROUP);
            return x;
        };
        const float bias = -INT_BIAS * w.scale, scale = HALVES ? w.scale - w.extra : w.scale;
        for_each_run(in, load_tile, [&](float *run, int first, const Tokens &x) {
            uint32_t dots[RUN];
            float values[RUN];
            MR_UNROLL
            for (int k = 0; k < WORDS; k++) {
                MR_UNROLL
                for (int i = 0; i < RUN; i++) {
                    if (k == 0)
                        dots[i] = first_int8_products(x.firsts[first + i], w.words[0]);
                    else
                        add_int8_products(first + i, dots[i], x.own.words[k], w.words[k]);
                    if (k + 1 == (HALVES ? WORDS / 2 : WORDS))
                        values[i] = fma_f32(bits_float(dots[i]), scale, bias);
                    else if (k + 1 == WORDS)
                        values[i] = fma_f32(bits_float(dots[i]), w.extra, values[i]);
                }
            }
            MR_UNROLL
            for (int i = 0; i < RUN; i++)
                add_product(first + i, run[i], x.own.scale, values[i]);
        });
    }

    MR_MEMBER void multiply_group(const mr_k_line *in, int g, const GroupCodes &w, bool halves,
                                  bool offsets) {
        if (halves)
            return multiply_int8<true>(in, g, w);
        multiply_int8<false>(in, g, w);
        if (offsets)
            for_each_run(
                in, [&](const mr_k_line *tile) { return tile[lane_id() % 16].extra[g]; },
                [&](float *run, int first, float sum) {
                    MR_UNROLL
                    for (int i = 0; i < RUN; i++)
                        add_product(first + i, run[i], sum, -w.extra);
                });
    }

    MR_MEMBER void multiply_floats(const mr_k_line *in, const mr_k_line &w) {
        constexpr int WORDS = MR_K_GROUP / 2;
        for_each_run(
            in, [](const mr_k_line *tile) { return token_codes<WORDS>(tile, 0); },
            [&](float *run, int first, const RowCodes<WORDS> &x) {
                MR_UNROLL
                for (int i = 0; i < RUN * WORDS; i++)
                    add_f16_products(first + i % RUN, run[i % RUN], x.words[i / RUN],
                                     load<uint32_t>(w.codes + i / RUN * 4));
            });
    }

    // The weights of the next group wait in registers.
    template <class Held, int WIDTH, class Unpack, class Multiply>
    MR_MEMBER void for_each_packed_group(Unpack unpack, Multiply multiply) {
        Held held;
        held.fetch(weights, stages.begin);
        for_each_span<WIDTH, MR_K_GROUP>([&](uint32_t column, const mr_k_line *in, int g) {
            const auto codes = unpack(held);
            held.fetch(weights, imin(column + MR_K_GROUP, stages.end - MR_K_GROUP));
            multiply(in, g, codes);
        });
    }

    template <int T>
    MR_MEMBER void run_packed() {
        if constexpr (Block<T>::VALUES == 1)
            for_each_packed_group<PackedFloats<T>, MR_K_GROUP>(
                [](const PackedFloats<T> &held) {
                    alignas(16) mr_k_line line;
                    held.store_to(line);
                    return line;
                },
                [&](const mr_k_line *in, int, const mr_k_line &w) { multiply_floats(in, w); });
        else
            for_each_packed_group<PackedGroup<T>, MR_K_MMQ_STEP>(
                [](const PackedGroup<T> &held) { return held.unpack(); },
                [&](const mr_k_line *in, int g, const GroupCodes &w) {
                    multiply_group(in, g, w, Format<T>::HALVES, Format<T>::OFFSET);
                });
    }

    // For plain weights that unpack to int8. With ALL_TYPES false, the type is one that is never packed.
    template <bool ALL_TYPES>
    MR_MEMBER void run_plain() {
        bool halves = false, offsets = false;
        with_block_type(weights.type, [&](auto format) {
            halves = format.HALVES;
            offsets = format.OFFSET;
        });
        auto unpack = [&](const uint8_t *row, uint32_t column) {
            GroupCodes codes = {};
            with_block_type(weights.type, [&](auto format) {
                constexpr int T = decltype(format)::TYPE;
                if constexpr (MR_K_TAKES_INT8(T) && (ALL_TYPES || Packing<T>::BITS == 0))
                    codes = group_codes<T>(
                        [&](int l) { return unpack_octet<T>(row, column % MR_K_CHUNK / MR_K_GROUP, l); });
            });
            return codes;
        };
        const PlainChunks<ANY_TYPE> chunks(weights);
        if (halves)
            for_each_plain_span<MR_K_MMQ_STEP, MR_K_GROUP>(
                chunks, unpack, [&](const mr_k_line *in, int g, const GroupCodes &w) {
                    multiply_group(in, g, w, true, false);
                });
        else
            for_each_plain_span<MR_K_MMQ_STEP, MR_K_GROUP>(
                chunks, unpack, [&](const mr_k_line *in, int g, const GroupCodes &w) {
                    multiply_group(in, g, w, false, offsets);
                });
    }

    // Its codes are made as Mmq's are.
    MR_MEMBER void run_q2_0() {
        using BlockCodes = RowCodes<MR_K_MMQ_STEP / 4>;
        for_each_plain_span<MR_K_MMQ_STEP, MR_K_MMQ_STEP>(
            PlainChunks<MR_Q2_0>(weights),
            [](const uint8_t *row, uint32_t column) {
                const uint8_t *block = row + column % MR_K_CHUNK / MR_K_MMQ_STEP * Block<MR_Q2_0>::BYTES;
                BlockCodes codes = {{}, f16(block), 0};
                MR_UNROLL
                for (int i = 0; i < 16; i++)
                    codes.words[i] =
                        (Unaligned(block + 2).word(i % 4) ^ ONES * 0x55) << (6 - i / 4 * 2) & ONES * 0xc0;
                return codes;
            },
            [&](const mr_k_line *in, int, const BlockCodes &w) { multiply_int8<false>(in, 0, w); });
    }

    // As Mmq's. The loop is not unrolled, so each octet enters at the end, and moves forward.
    template <bool ALL_TYPES>
    MR_MEMBER void run_f16() {
        for_each_plain_span<MR_K_GROUP, MR_K_GROUP>(
            PlainChunks<ANY_TYPE>(weights),
            [&](const uint8_t *chunk, uint32_t column) {
                alignas(16) mr_k_line line = {};
                MR_NO_UNROLL
                for (int at = 0; at < MR_K_GROUP; at += 8) {
                    float x[8];
                    plain_floats<ALL_TYPES>(weights, chunk, column + at, x);
                    MR_UNROLL
                    for (int i = 16; i < MR_K_MMQ_STEP; i += 16)
                        store(line.codes + i - 16, load<Words4>(line.codes + i));
                    store_x16(reinterpret_cast<uint16_t *>(line.codes) + MR_K_GROUP - 8, x);
                }
                return line;
            },
            [&](const mr_k_line *in, int, const mr_k_line &w) { multiply_floats(in, w); });
    }

    // These three are as Mmq's, with a float for x.
    MR_MEMBER void finish(float scale) {
        if (scale == 1 && rows >= WARP)
            return;
        MR_UNROLL
        for (int n = 0; n < TOKENS; n++)
            sums[n / 16][n % 16] = origin().row < rows ? scale * sums[n / 16][n % 16] : 0;
    }

    static MR_MEMBER Place origin() { return {0, (int)line_row(lane_id())}; }

    template <class Emit>
    MR_MEMBER void emit_tile(int t, Emit emit) const {
        MR_UNROLL
        for (int i = 0; i < 16; i++)
            if (16 * t + i < tokens)
                emit(16 * t + i, 0, sums[t][i]);
    }
};

#endif
