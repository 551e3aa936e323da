// The weights' way into dequant_gemm.h. Each source serves one step at a time: `advance` takes the step at a
// column and starts to load a later one, and `octet` then gives, in f16, octet l of the lane's group in row r
// of its pair i.
#ifndef MR_KERNELS_DEQUANT_WEIGHTS_H
#define MR_KERNELS_DEQUANT_WEIGHTS_H

#include "dequant_fragments.h"
#include "f16_pairs.h"
#include "mmq_weights.h"

constexpr int DEQUANT_STEP = ROW_LANES * MR_K_GROUP; // columns

// An octet in f16, or zeros unless it `exists`.
template <int T>
MR_DEVICE Words4 dequantize_f16(const Octet &w, bool exists = true) {
    using F = Format<T>;
    constexpr uint32_t LIFT = F::BIAS || F::OFFSET ? 0 : 128; // of signed codes
    return dequantize_bytes<LIFT + F::BIAS>({{w.low ^ LIFT * ONES, w.high ^ LIFT * ONES}},
                                            exists ? w.scale : 0,
                                            exists && F::OFFSET ? pack_f16(-w.offset, -w.offset) : 0);
}

template <int T>
MR_DEVICE Words4 floats_to_f16(const Words4 (&words)[Block<T>::BYTES / 2]) {
    float x[8];
    if constexpr (T == MR_F32) {
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            x[i] = bits_float(words[i / 4].v[i % 4]);
    } else {
        widen<T>(words[0], x);
    }
    return T == MR_F16 ? words[0] : pack_octet(x);
}

// Where a lane's pairs are in a packed matrix. The last tile stands in for those that do not exist.
template <int T>
struct PackedPairs {
    const uint8_t *data;
    uint32_t tiles[LANE_PAIRS];

    MR_MEMBER explicit PackedPairs(const WarpRows &rows) : data(rows.data) {
        MR_UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            tiles[i] = imin(rows.start + lane_pair(i) / 4 * rows.row_bytes, rows.end - rows.row_bytes);
    }
    MR_MEMBER const uint8_t *chunk(int i, uint32_t column) const {
        return data + (tiles[i] + column / MR_K_CHUNK * Chunk<T>::BYTES);
    }
    // The lane of packed.h that has them.
    static MR_MEMBER int lane(uint32_t column) {
        return (column % MR_K_CHUNK / MR_K_GROUP + lane_group()) * 4 + lane_pair(0) % 4;
    }
};

// Packed weights of at most 16 bits go straight to registers, a step ahead.
template <int T>
struct PackedSource {
    static constexpr bool HOLDS_STEP = false;
    const PackedPairs<T> pairs;
    Fetched<T> current[LANE_PAIRS], next[LANE_PAIRS];

    MR_MEMBER PackedSource(const WarpRows &rows, uint32_t begin) : pairs(rows) {
        fetch(begin);
        // NVIDIA waits for all loads together. Unless these are used before the loop, each step would wait
        // for the next one's. The compiler cannot know that this changes nothing.
        const uint32_t zero = begin % MR_K_GROUP;
        MR_UNROLL
        for (int i = 0; i < (ROW_LANES == 4 ? LANE_PAIRS : 0); i++) {
            MR_UNROLL
            for (uint32_t &word : next[i].words)
                word ^= zero;
            next[i].scales.group ^= zero;
            next[i].scales.block.v[0] ^= zero;
        }
    }

    // Other blocks need the same weights soon, so CUDA's loads must not be streaming ones.
    MR_MEMBER void fetch(uint32_t column) {
        MR_UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            next[i].template fetch<!ASYNC_COPY>(pairs.chunk(i, column), pairs.lane(column));
    }

    MR_MEMBER void advance(uint32_t column, uint32_t end) {
        MR_UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            current[i] = next[i];
        fetch(column + DEQUANT_STEP < end ? column + DEQUANT_STEP : column);
    }

    MR_MEMBER Words4 octet(int i, int r, int l) const {
        if constexpr (Block<T>::VALUES == 1) {
            const uint32_t *words = current[i].words + 16 * r + 4 * l;
            return floats_to_f16<T>({{{words[0], words[1], words[2], words[3]}}});
        } else {
            return dequantize_f16<T>(current[i].unpack_octet(r, l));
        }
    }
};

// For packed floats of which two steps would not fit. An octet is loaded only AHEAD octets before its turn.
template <int T>
struct PackedFloatSource {
    using C = Chunk<T>;
    static constexpr bool HOLDS_STEP = false;
    static constexpr int WORDS = C::BITS / 16, AHEAD = 2 / WORDS;
    const PackedPairs<T> pairs;
    Words4 held[LANE_PAIRS][2][AHEAD][WORDS];
    uint32_t columns[2]; // of this step and the next

    MR_MEMBER PackedFloatSource(const WarpRows &rows, uint32_t begin) : pairs(rows) {
        MR_UNROLL
        for (int i = 0; i < 2 * LANE_PAIRS * AHEAD; i++)
            fetch(i / AHEAD / 2, i / AHEAD % 2, i % AHEAD, begin);
    }

    MR_MEMBER void fetch(int i, int r, int l, uint32_t column) {
        MR_UNROLL
        for (int j = 0; j < WORDS; j++)
            held[i][r][l % AHEAD][j] = load_global(
                pairs.chunk(i, column) + C::word(pairs.lane(column), r * C::BITS + 4 * (WORDS * l + j)));
    }

    MR_MEMBER void advance(uint32_t column, uint32_t end) {
        columns[0] = column;
        columns[1] = column + DEQUANT_STEP < end ? column + DEQUANT_STEP : column;
    }

    MR_MEMBER Words4 octet(int i, int r, int l) {
        const Words4 values = floats_to_f16<T>(held[i][r][l % AHEAD]);
        fetch(i, r, (l + AHEAD) % 4, columns[(l + AHEAD) / 4]);
        return values;
    }
};

// Weights as in the file. Quantised ones pass through shared memory, a chunk at a time. A whole step is
// dequantised at once, so that all types share the code that multiplies. With ALL_TYPES false, the type is
// one that is never packed.
template <bool ALL_TYPES>
struct PlainSource {
    static constexpr bool HOLDS_STEP = true;
    static constexpr int OCTETS = 8 * LANE_PAIRS;
    const PlainChunks<ANY_TYPE> chunks;
    Words4 step[OCTETS]; // [pair][row][octet]

    MR_MEMBER PlainSource(const WarpRows &rows, uint32_t begin) : chunks(rows) {
        if (chunks.bytes)
            chunks.fetch(begin / MR_K_CHUNK);
    }

    MR_MEMBER void clear() {
        MR_UNROLL
        for (Words4 &octet : step)
            octet = {};
    }

    template <int T>
    MR_MEMBER void dequantize(uint32_t column) {
        const uint32_t first = opaque(column + lane_group() * MR_K_GROUP);
        const bool exists = Block<T>::VALUES == MR_K_CHUNK || first < chunks.rows.cols;
        MR_UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            MR_UNROLL
            for (int n = 0; n < 8; n++) {
                const uint8_t *row = chunks.chunk(n / 4 * 16 + lane_pair(i), column);
                const uint32_t group = first % MR_K_CHUNK / MR_K_GROUP;
                if constexpr (Format<T>::SIGN_BITS) {
                    const SignedOctet w = unpack_magnitudes<T>(row, group, n % 4);
                    step[8 * i + n] = dequantize_magnitudes(w.magnitudes, w.signs, w.scale);
                } else {
                    step[8 * i + n] = dequantize_f16<T>(unpack_octet<T>(row, group, n % 4), exists);
                }
            }
            sync_warp(); // for the next fetch, and to keep the pairs' registers apart
        }
    }

    // Floats are rare, and unrolled this would spill. So each octet enters at the end, and moves forward.
    MR_MEMBER void convert_floats(uint32_t column) {
        const WarpRows &rows = chunks.rows;
        MR_NO_UNROLL
        for (int n = 0; n < OCTETS; n++) {
            const uint32_t start = rows.start + (2 * lane_pair(n / 8) + n / 4 % 2) * rows.row_bytes;
            const uint8_t *row = rows.data + imin(start, rows.end - rows.row_bytes);
            float x[8] = {};
            with_float_type(rows.type, [&](auto format) {
                float_octet<decltype(format)::TYPE>(row, column + lane_group() * MR_K_GROUP + n % 4 * 8,
                                                    rows.cols, x);
            });
            MR_UNROLL
            for (int i = 1; i < OCTETS; i++)
                step[i - 1] = step[i];
            step[OCTETS - 1] = pack_octet(x);
        }
    }

    // Every path sets the whole step, or the last one would stay in registers.
    MR_MEMBER void advance(uint32_t column, uint32_t end) {
#define MR_CASE(name, id, values, bytes)                                                                     \
    case id:                                                                                                 \
        if constexpr (ALL_TYPES || Packing<id>::BITS == 0)                                                   \
            dequantize<id>(column);                                                                          \
        else                                                                                                 \
            clear();                                                                                         \
        break;
        switch (chunks.rows.type) {
            MR_BLOCK_TYPES(MR_CASE)
        default:
            clear();
            if (ALL_TYPES)
                convert_floats(column);
        }
#undef MR_CASE
        const uint32_t next = column + DEQUANT_STEP;
        if (next % MR_K_CHUNK == 0 && next < end && chunks.bytes)
            chunks.fetch(next / MR_K_CHUNK);
    }

    MR_MEMBER Words4 octet(int i, int r, int l) const {
        return step[8 * i + 4 * r + l];
    }
};

#endif
