// The weights' way into the quantised GEMM of mmq.h. A warp fetches a chunk of its 32 rows to shared memory,
// as they are stored, and unpacks it step by step into 32 lines: int8 codes and their scales, or f16 values.
// Line p is row 2 (p % 16) + p / 16, so that a lane's results in the two tiles are neighbours.
#ifndef MR_KERNELS_MMQ_WEIGHTS_H
#define MR_KERNELS_MMQ_WEIGHTS_H

#include "mmq_args.h"
#include "packed.h"

constexpr int WARP_TILES = WARP / MR_K_TILE; // of a packed matrix

// warp_id(), in a form that lets AMD's compiler keep what follows from it in scalar registers.
MR_DEVICE int uniform_warp_id() {
#if defined(__HIP__) && MR_K_TUNED
    return __builtin_amdgcn_readfirstlane(warp_id());
#else
    return warp_id();
#endif
}

MR_DEVICE uint32_t line_row(uint32_t line) {
    return line % 16 * 2 + line / 16;
}

// Where a result belongs, in a block's tokens and a warp's rows.
struct Place {
    int token, row;
};

MR_DEVICE void store_codes(int8_t *to, const Octet (&w)[4]) {
    store(to, Words4{{w[0].low, w[0].high, w[1].low, w[1].high}});
    store(to + 16, Words4{{w[2].low, w[2].high, w[3].low, w[3].high}});
}

// Makes a group's codes signed bytes, and returns its scale and its `extra`. Unsigned codes move to the top
// of their bytes, where flipping a bit centres them.
template <int T>
MR_DEVICE Floats2 centre_group(Octet (&w)[4]) {
    using F = Format<T>;
    constexpr int MIDDLE = !F::OFFSET ? F::BIAS : T == MR_Q4_1 || T == MR_Q4_K ? 8 : 16;
    constexpr int FACTOR = MIDDLE > 1 ? 128 / MIDDLE : 1;
    auto centre = [](uint32_t codes) {
        return MIDDLE ? (MIDDLE > 1 ? codes * FACTOR : codes + ONES * 127) ^ ONES * 128 : codes;
    };
    MR_UNROLL
    for (int l = 0; l < 4; l++) {
        w[l].low = centre(w[l].low);
        w[l].high = centre(w[l].high);
    }
    return {{w[0].scale * (1.0f / FACTOR),
             F::OFFSET ? fma_f32(w[0].scale, -MIDDLE, w[0].offset) : w[2].scale * (1.0f / FACTOR)}};
}

// A warp's rows of a matrix.
struct WarpRows {
    const uint8_t *data; // aligned to 16 bytes
    uint32_t start, end; // in `data`: of the warp's first row or tile, and of the matrix
    uint32_t row_bytes, cols, type;
    uint32_t chunk_bytes, pitch; // as in mr_k_mmq_weights
    uint8_t *chunks;             // the block's, in shared memory
};

// The rows of a matrix from `first_row` on, at `offset` from `data`.
MR_DEVICE WarpRows warp_rows(const mr_k_mmq_weights &part, const uint8_t *data, uint32_t offset,
                             uint32_t first_row, uint8_t *chunks) {
    const mr_k_matrix &matrix = part.matrix;
    const bool packed = matrix.layout == MR_K_PACKED;
    return {data,
            offset + (packed ? first_row / MR_K_TILE : first_row) * matrix.row_bytes,
            offset + (packed ? (matrix.rows + MR_K_TILE - 1) / MR_K_TILE : matrix.rows) * matrix.row_bytes,
            matrix.row_bytes,
            matrix.cols,
            matrix.type,
            part.chunk_bytes,
            part.pitch,
            chunks};
}

// Quantised weights in the layout of packed.h. The last tile stands in for those that do not exist.
template <int T>
struct PackedChunks {
    const WarpRows &rows;
    uint32_t bytes, pitch;
    uint8_t *chunks;

    MR_MEMBER explicit PackedChunks(const WarpRows &rows)
        : rows(rows), bytes(T == ANY_TYPE           ? rows.chunk_bytes
                            : Chunk < T == ANY_TYPE ? MR_Q2_0
                                                    : T > ::BYTES),
          pitch(MR_K_PACKED_PITCH(bytes)), chunks(rows.chunks + warp_id() * WARP_TILES * pitch) {}

    // Q3_K's halves lose their scales in `unpack`.
    template <class F>
    static constexpr bool HALVES = F::HALVES &&F::TYPE != MR_Q3_K;

    // Starts copying chunk `index`. Eight lanes take each tile.
    MR_MEMBER void fetch(uint32_t index) const {
        constexpr int BATCH = 6;
        const uint32_t tile = lane_id() / 8, own = lane_id() % 8 * 16;
        const uint8_t *from =
            rows.data +
            (imin(rows.start + tile * rows.row_bytes, rows.end - rows.row_bytes) + index * bytes + own);
        for (uint32_t first = 0; first < bytes; first += BATCH * CACHE_LINE)
            copy_batch<BATCH>([&](int i, auto use) {
                const uint32_t at = first + i * CACHE_LINE;
                if (at + CACHE_LINE <= bytes || at + own < bytes)
                    use(chunks + tile * pitch + own + at, from + at);
            });
    }

    // A lane takes one group of two rows.
    template <int TYPE>
    MR_MEMBER void unpack_type(mr_k_line *lines, uint32_t column, uint32_t lane) const {
        const uint32_t g = lane / 16;
        Fetched<TYPE> fetched;
        fetched.template fetch<false>(chunks + lane / 4 % WARP_TILES * pitch,
                                      (column % MR_K_CHUNK / MR_K_MMQ_STEP * 2 + g) * 4 + lane % 4);
        MR_UNROLL
        for (int r = 0; r < 2; r++) {
            mr_k_line &line = lines[16 * r + lane % 16];
            Octet w[4];
            MR_UNROLL
            for (int l = 0; l < 4; l++)
                w[l] = fetched.unpack_octet(r, l);
            if constexpr (TYPE == MR_Q3_K) {
                // (4 - code) * sub-scale fits a byte.
                MR_UNROLL
                for (int l = 0; l < 4; l += 2) {
                    const uint32_t factor = opaque(-(int8_t)(fetched.scales.group >> (16 * r + 4 * l)));
                    const uint32_t zero = opaque(ONES * 128 - 4 * ONES * factor);
                    MR_UNROLL
                    for (int i = l; i < l + 2; i++) {
                        w[i].low = (w[i].low * factor + zero) ^ ONES * 128;
                        w[i].high = (w[i].high * factor + zero) ^ ONES * 128;
                    }
                }
                store_codes(line.codes + g * MR_K_GROUP, w);
                line.scales[g] = -f16_float(fetched.scales.block.v[r]);
            } else {
                const Floats2 header = centre_group<TYPE>(w);
                store_codes(line.codes + g * MR_K_GROUP, w);
                line.scales[g] = header.v[0];
                if (Format<TYPE>::HALVES || Format<TYPE>::OFFSET)
                    line.extra[g] = header.v[1];
            }
        }
    }

    // The step at `column`, for a type whose HALVES are as given.
    template <bool WITH_HALVES>
    MR_MEMBER void unpack(mr_k_line *lines, uint32_t column) const {
        if constexpr (T != ANY_TYPE)
            unpack_type<T>(lines, column, lane_id());
        else
            with_packed_type(rows.type, [&, lane = opaque(lane_id()) % WARP](auto format) {
                if constexpr (format.VALUES > 1 && HALVES<decltype(format)> == WITH_HALVES)
                    unpack_type<decltype(format)::TYPE>(lines, column, lane);
            });
    }
};

// Quantised weights as in the file. A row keeps its alignment in shared memory. Rows that do not exist hold
// other bytes of the matrix. With ALL_TYPES false, the type is one that is never packed.
template <int T, bool ALL_TYPES = true>
struct PlainChunks {
    using Known = Block<T == ANY_TYPE ? MR_Q2_0 : T>;
    static constexpr int BYTES = MR_K_CHUNK / Known::VALUES * Known::BYTES;
    const WarpRows &rows;
    uint32_t bytes, pitch;
    uint8_t *chunks;

    MR_MEMBER explicit PlainChunks(const WarpRows &rows)
        : rows(rows), bytes(T == ANY_TYPE ? rows.chunk_bytes : BYTES),
          pitch(T == ANY_TYPE ? rows.pitch : MR_K_PLAIN_PITCH(BYTES)),
          chunks(rows.chunks + warp_id() * WARP * pitch) {}

    template <class F>
    static constexpr bool HALVES = F::HALVES;

    // Starts copying chunk `index`. Eight lanes take each row.
    MR_MEMBER void fetch(uint32_t index) const {
        const uint32_t lane = opaque(lane_id()) % WARP, team = lane / 8, done = index * bytes;
        const uint32_t skews = (rows.start | rows.row_bytes) % 16 ? 15 : 0, last = (rows.end - 1) & ~15u;
        const uint32_t needed = skews + done % 16 + imin(bytes, rows.row_bytes - done);
        MR_NO_UNROLL
        for (uint32_t at = lane % 8 * 16; at < needed; at += CACHE_LINE)
            copy_batch<WARP / 4>([&](int i, auto use) {
                const uint32_t row = rows.start + (line_row(4 * i) + 2 * team) * rows.row_bytes;
                use(chunks + (4 * i + team) * pitch + at,
                    rows.data + (uint32_t)imin((row + (done & ~15u) + at) & ~15u, last));
            });
    }

    // The fetched chunk that has `column` of a line.
    MR_MEMBER const uint8_t *chunk(uint32_t line, uint32_t column) const {
        const uint32_t own = line * pitch + (rows.start + line_row(line) * rows.row_bytes) % 16;
        return chunks + own + column / MR_K_CHUNK * bytes % 16;
    }

    // A lane takes a row. A group past its end gets scales of 0.
    template <int TYPE>
    MR_MEMBER void unpack_group(mr_k_line *lines, uint32_t column, uint32_t g, uint32_t lane) const {
        Octet w[4];
        MR_UNROLL
        for (int l = 0; l < 4; l++)
            w[l] = unpack_octet<TYPE>(chunk(lane, column), column % MR_K_CHUNK / MR_K_MMQ_STEP * 2 + g, l);
        const Floats2 header = centre_group<TYPE>(w);
        store_codes(lines[lane].codes + g * MR_K_GROUP, w);
        const bool exists = Block<TYPE>::VALUES > MR_K_GROUP || column + g * MR_K_GROUP < rows.cols;
        lines[lane].scales[g] = exists ? header.v[0] : 0;
        if (Format<TYPE>::HALVES || Format<TYPE>::OFFSET)
            lines[lane].extra[g] = exists ? header.v[1] : 0;
    }

    // The step at `column`, for a type whose HALVES are as given.
    template <bool WITH_HALVES>
    MR_MEMBER void unpack(mr_k_line *lines, uint32_t column) const {
        if constexpr (T != ANY_TYPE) {
            unpack_group<T>(lines, column, 0, lane_id());
            unpack_group<T>(lines, column, 1, lane_id());
        } else {
            MR_NO_UNROLL
            for (uint32_t g = 0; g < 2; g++)
                with_block_type(rows.type, [&, lane = opaque(lane_id()) % WARP](auto format) {
                    constexpr int TYPE = decltype(format)::TYPE;
                    if constexpr (MR_K_TAKES_INT8(TYPE) && format.HALVES == WITH_HALVES &&
                                  (ALL_TYPES || Packing<TYPE>::BITS == 0))
                        unpack_group<TYPE>(lines, column, g, lane);
                });
        }
    }
};

// The octet at `column` of a lane's row of plain weights. Only Q2_K's is read from the row's `chunk`. With
// ALL_TYPES false the type is Q2_K.
template <bool ALL_TYPES>
MR_DEVICE void plain_floats(const WarpRows &rows, const uint8_t *chunk, uint32_t column, float (&x)[8]) {
    const uint32_t start = imin(rows.start + line_row(lane_id()) * rows.row_bytes, rows.end - rows.row_bytes);
    if (!ALL_TYPES || rows.type == MR_Q2_K)
        whole_octet<MR_Q2_K>(chunk, column % MR_K_CHUNK, x);
    else
        any_octet(rows.type, rows.data + start, column, rows.cols, x);
}

// A lane's row of a packed float matrix, one group at a time.
template <int T>
struct PackedFloats {
    using C = Chunk<T>;
    Words4 words[C::BITS / 4] = {};

    MR_MEMBER void fetch(const WarpRows &rows, uint32_t column) {
        const uint32_t row = line_row(lane_id());
        const uint8_t *chunk =
            rows.data + (imin(rows.start + row / MR_K_TILE * rows.row_bytes, rows.end - rows.row_bytes) +
                         column / MR_K_CHUNK * C::BYTES);
        const int lane = column % MR_K_CHUNK / MR_K_GROUP * 4 + row % MR_K_TILE / 2;
        MR_UNROLL
        for (int i = 0; i < C::BITS / 4; i++)
            words[i] = load_global(chunk + C::word(lane, 0) + (row % 2 * C::BITS / 4 + i) * 16 * WARP);
    }

    MR_MEMBER void store_to(mr_k_line &line) const {
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            float x[8];
            if constexpr (T == MR_F32) {
                MR_UNROLL
                for (int i = 0; i < 8; i++)
                    x[i] = bits_float(words[2 * l + i / 4].v[i % 4]);
            } else {
                widen<T>(words[l], x);
            }
            store(line.codes + 16 * l, Words4{{pack_f16(x[0], x[1]), pack_f16(x[2], x[3]),
                                               pack_f16(x[4], x[5]), pack_f16(x[6], x[7])}});
        }
    }
};

#endif
