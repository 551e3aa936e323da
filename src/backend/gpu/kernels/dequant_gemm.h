// The GEMM of prefill for GPUs on which f16 matrix instructions are faster than mmq.h's int8 ones with their
// scaling: sm_90, gfx11 and gfx12. Weights are dequantised to f16 in registers, and activations stay x16.
//
// Blocks and warps divide the work as in mmq.h. Shared memory holds the stages of the activations, then each
// warp's scratch, then each warp's chunks.
//
// On AMD a SIMD has four waves only if a block takes at most 32 KiB, and the experts' chunks need two thirds
// of that. So their wide tiles stage a step in two phases, each with two octets of every group, and the gaps
// between the tokens serve as scratch.
#ifndef MR_KERNELS_DEQUANT_GEMM_H
#define MR_KERNELS_DEQUANT_GEMM_H

#include "copies.h"
#include "dequant_weights.h"

// A warp's share of the product of at most TOKENS tokens.
template <int TOKENS, bool DENSE>
struct DequantGemm {
    static constexpr bool INT8 = false;
    static constexpr int TILES = TOKENS / 16, PLANES = DEQUANT_STEP / MR_K_PAD; // of 64 columns
    static constexpr int PHASES = !ASYNC_COPY && !DENSE && TOKENS > MR_K_MMQ_THIN_TOKENS ? 2 : 1;
    static constexpr int OCTETS = 4 / PHASES, PITCH = PHASES > 1 ? MR_K_DEQUANT_HALF_PITCH : TOKEN_PITCH;
    // Many copies in a row would hold up the loads from shared memory, so they are spread among the products.
    static constexpr bool SPREAD = ASYNC_COPY && TOKENS > MR_K_MMQ_THIN_TOKENS;
    // So many threads copy a token's phase, and the block copies a phase in so many rounds.
    static constexpr int COPIERS = 2 * OCTETS, ROUNDS = TILES / PHASES, ROUND = TOKENS / ROUNDS;
    using Fragments = OctetFragments<OCTETS, PITCH>;
    Tile sums[TILES][2] = {};
    int tokens, rows; // the rows are from the warp's first to the matrix's end
    uint32_t begin, end, stage_bytes, row_bytes;
    const uint8_t *in;
    uint32_t sources[ROUNDS];
    Copies<PLANES> copies[TILES]; // [phase][round]
    uint8_t *scratch;
    WarpRows weights;

    // As Mmq's.
    template <class RowOf>
    MR_MEMBER DequantGemm(const mr_k_mmq_weights &part, const uint8_t *data, uint32_t offset,
                          uint32_t first_row, const mr_k_mmq_rows &in, int tokens, RowOf row_of,
                          uint32_t block_tokens, uint32_t begin, uint32_t end)
        : tokens(tokens), rows(part.matrix.rows - first_row), begin(begin), end(end),
          stage_bytes((PHASES > 1 ? TOKENS : block_tokens) * PITCH), row_bytes(in.row_bytes), in(in.data) {
        const int piece = thread_id() % COPIERS / OCTETS * 4 + thread_id() % OCTETS;
        MR_UNROLL
        for (int i = 0; i < ROUNDS; i++)
            sources[i] =
                row_of(imin(ROUND * i + thread_id() / COPIERS, tokens - 1)) * in.row_bytes + 16 * piece;
        uint8_t *rest = shared_memory() + STAGES * stage_bytes;
        scratch = PHASES > 1 ? shared_memory() + (warp_id() * WARP + 1) * PITCH - sizeof(Words4)
                             : rest + warp_id() * (MR_K_DEQUANT_SCRATCH / (MR_K_MMQ_THREADS / WARP));
        weights = warp_rows(part, data, offset, first_row, rest + (PHASES > 1 ? 0 : MR_K_DEQUANT_SCRATCH));
    }

    // Where the thread's piece of a round's plane goes.
    static MR_MEMBER uint8_t *target(uint32_t stage, int round, int plane) {
        return shared_memory() + (stage + thread_id() / COPIERS * PITCH + thread_id() % COPIERS * 16) +
               (ROUND * round * PITCH + group_offset<OCTETS>(2 * plane));
    }

    // Starts copying the activations of the step at `column`. Past the end, where the weights are zeros, the
    // last columns repeat. Registers are always all loaded, or their old contents would have to be kept.
    MR_MEMBER void fetch(uint32_t stage, uint32_t column) {
        for_each_tile<(ASYNC_COPY ? 1 : TILES)>([&](int t) { fetch_tile(stage, column, t); });
    }

    // Dense tokens are evenly spaced until the last repeats, so two registers can stand for eight.
    MR_MEMBER uint32_t source_of(int round) const {
        if constexpr (DENSE && SPREAD) {
            const uint32_t own = opaque(sources[0]) + round * (ROUND * row_bytes), last = sources[ROUNDS - 1];
            return own < last ? own : last;
        }
        return sources[round];
    }

    MR_MEMBER void fetch_tile(uint32_t stage, uint32_t column, int t) {
        const uint32_t own = source_of(t % ROUNDS);
        MR_UNROLL
        for (int plane = 0; plane < PLANES; plane++)
            copies[t].start(plane, target(stage, t % ROUNDS, plane),
                            in + (2 * imin(column + plane * MR_K_PAD, end - MR_K_PAD) + own) +
                                t / ROUNDS * 16 * OCTETS);
    }

    // Makes the activations of a phase, which have been fetched, visible to the block.
    MR_MEMBER void share(uint32_t stage, int phase) {
        if constexpr (!ASYNC_COPY) {
            sync_threads();
            MR_UNROLL
            for (int i = 0; i < ROUNDS; i++)
                if (i == 0 || ROUND * i < tokens)
                    copies[phase * ROUNDS + i].template finish<0>(
                        [&](int plane) { return target(stage, i, plane); });
        }
        sync_threads();
    }

    template <class Source>
    MR_MEMBER void run() {
        fetch(0, begin);
        Source source(weights, begin);
        MR_NO_UNROLL
        for (uint32_t column = begin, stage = 0; column < end; column += DEQUANT_STEP) {
            const uint32_t other = (STAGES - 1) * (stage_bytes - stage);
            copy_commit();
            copy_wait<0>();
            share(stage, 0);
            const bool more = column + DEQUANT_STEP < end;
            if (ASYNC_COPY && more && (!SPREAD || rows <= 0))
                fetch(other, column + DEQUANT_STEP);
            source.advance(column, end);
            if constexpr (PHASES > 1) {
                if (rows > 0)
                    multiply(source, shared_memory() + stage, 0, [](int) {});
                share(stage, 1);
            }
            if (!ASYNC_COPY) // after the weights, whose wait would include these loads
                fetch(other, column + DEQUANT_STEP);
            if (rows > 0)
                multiply(source, shared_memory() + stage, 4 - OCTETS, [&](int t) {
                    if (SPREAD && more)
                        fetch_tile(other, column + DEQUANT_STEP, t);
                });
            stage = other;
        }
    }

    // A tile's activations load during the products of the tile before. So the last load may be of the
    // scratch. fetch_next(t) is called once for each tile, before the last octet.
    template <class Source, class Fetch>
    MR_MEMBER void multiply(Source &source, const uint8_t *stage, int first_octet, Fetch fetch_next) {
        // Where registers allow, the number of tokens is tested only for every other tile.
        constexpr int RUN = ROW_LANES == 4 && !Source::HOLDS_STEP ? 2 : 1;
        MR_UNROLL
        for (int l = 0; l < OCTETS; l++) {
            typename Fragments::Tokens x[TILES];
            auto load_tile = [&](int t) { x[t] = Fragments::load_tokens(stage + 16 * t * PITCH + 16 * l); };
            load_tile(0);
            Words4 octets[LANE_PAIRS][2];
            MR_UNROLL
            for (int i = 0; i < 2 * LANE_PAIRS; i++)
                octets[i / 2][i % 2] = source.octet(i / 2, i % 2, first_octet + l);
            const Fragments fragments(octets, scratch);
            for_each_tile<RUN>([&](int t) {
                if (t + 1 < TILES)
                    load_tile(t + 1);
                if (t % 3 == l)
                    fetch_next(t);
                fragments.multiply(sums[t], x[t]);
            });
        }
    }

    // Calls body(t) for each tile that has tokens, and for the rest of its run of N.
    template <int N, class Body>
    MR_MEMBER void for_each_tile(Body body) {
        MR_UNROLL
        for (int t = 0; t < TILES; t++) {
            if (t > 0 && t % N == 0 && 16 * t >= tokens)
                break;
            body(t);
        }
    }

    // These three are as Mmq's, with a Floats2 for x.
    MR_MEMBER void finish(float scale) {
        if (ASYNC_COPY && scale == 1 && rows >= WARP) // for AMD, clang 19 would spill around this branch
            return;
        MR_UNROLL
        for (int t = 0; t < TILES; t++)
            Fragments::for_each_result(sums[t], [&](int, int pair, float &even, float &odd) {
                even = 2 * pair < rows ? scale * even : 0;
                odd = 2 * pair + 1 < rows ? scale * odd : 0;
            });
    }

    static MR_MEMBER Place origin() { return {Fragments::first_token(), 2 * lane_pair(0)}; }

    template <class Emit>
    MR_MEMBER void emit_tile(int t, Emit emit) {
        Fragments::for_each_result(sums[t], [&](int in_tile, int pair, float even, float odd) {
            const int token = 16 * t + (in_tile - origin().token);
            if (token < tokens - origin().token)
                emit(token, 2 * (pair - lane_pair(0)), Floats2{{even, odd}});
        });
    }
};

#endif
