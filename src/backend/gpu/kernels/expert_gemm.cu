// The routed experts of prefill, as a grouped GEMM over picks that are sorted by expert:
//
//   hidden[slot]  = silu(gate u[row of slot]) * (up u[row of slot])        [slots][expert width]
//   results[slot] = down hidden[slot]                                      [slots][hidden size]
//
// Block (x, y) takes expert tile y, which is some of one expert's slots, and the x-th MR_K_EXPERT_TILE_ROWS
// rows of weights. Most experts have few slots, so their weights are dequantised on the way to the tensor
// cores and never written out: a block fetches a chunk of each of its rows in the file's format, and
// dequantises it step by step into shared memory.
#include "formats.h"

enum { GATE, UP, DOWN };
constexpr int STEP = MR_K_EXPERT_TILE_STEP, STRIDE = MR_K_EXPERT_TILE_STRIDE, CHUNK = MR_K_CHUNK,
              HALF = MR_K_EXPERT_TILE_ROWS / 2;

template <int T>
MR_DEVICE void dequantize_group(const uint8_t *row, uint32_t group, uint16_t *to) {
    if constexpr (T == MR_Q2_0) {
        // A block has four values, so a code only has to pick the two bytes of one.
        const uint8_t *block = row + group / 2 * Block<T>::BYTES;
        const float scale = f16(block);
        const uint32_t first = pack_x16(-scale, 0), second = pack_x16(scale, 2 * scale);
        const Words2 codes = Unaligned(block + 2 + group % 2 * 8).pair(0);
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            const Words2 picks = look_up_pairs(0x76543210, codes.v[l / 2], l % 2);
            store(to + 8 * l,
                  Words4{{byte_perm(first, second, picks.v[0]), byte_perm(first, second, picks.v[0] >> 16),
                          byte_perm(first, second, picks.v[1]), byte_perm(first, second, picks.v[1] >> 16)}});
        }
    } else {
        Octet octets[4];
        MR_UNROLL
        for (int l = 0; l < 4; l++)
            octets[l] = unpack_octet<T>(row, group, l);
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            float x[8];
            dequantize_octet<T>(octets[l], x);
            store_x16(to + 8 * l, x);
        }
    }
}

// The GEMM of up to SLOTS slots by MR_K_EXPERT_TILE_ROWS rows of weights. A warp has 16 rows of each half of
// the weights, and every other 16 slots.
template <int T, int SLOTS>
struct ExpertGemm {
    static constexpr int TILES = SLOTS / 32;
    Tile tiles[TILES][2] = {};
    int first_slot, slots;

    // Two threads dequantise `row` of `matrix`. A row that does not exist gives columns that must not be
    // used.
    MR_MEMBER ExpertGemm(const mr_k_expert_gemm &a, const mr_k_matrix &matrix, int row, const uint16_t *in,
                         int in_stride, const uint32_t *slot_rows) {
        const mr_k_expert_tile expert_tile = a.tiles[block_y()];
        first_slot = expert_tile.slots >> 8;
        slots = expert_tile.slots & 255;
        const int line = thread_id() / 2, half = thread_id() % 2, cols = matrix.cols;
        uint16_t *weights = reinterpret_cast<uint16_t *>(shared_memory());
        uint16_t *inputs = weights + MR_K_EXPERT_TILE_ROWS * STRIDE; // two stages
        const int stage_size = a.tile_slots * STRIDE;
        uint8_t *raw = reinterpret_cast<uint8_t *>(inputs + 2 * stage_size) + line * a.raw_stride;
        uint16_t *dequantized = weights + line * STRIDE + half * MR_K_GROUP;

        // Offsets in the expert, whose start is aligned.
        const uint8_t *expert = a.base + (size_t)expert_tile.expert * 256;
        uint32_t next = (uint32_t) reinterpret_cast<uintptr_t>(matrix.data) +
                        imin(row, matrix.rows - 1) * matrix.row_bytes;
        const uint32_t start = next, end = next + matrix.row_bytes;
        int chunk_bytes = 0;
        with_block_type_of<T>(matrix.type,
                              [&](auto format) { chunk_bytes = CHUNK / format.VALUES * format.BYTES; });
        // A skew is at most 14, except in MXFP4, whose chunk of 136 bytes leaves the loop room for 15.
        auto fetch_raw = [&]() {
            const int skew = next % 16, bytes = skew + imin(chunk_bytes, end - next);
            const uint8_t *from = expert + (next - skew + 16 * half);
            for (int at = 0; at < chunk_bytes + 14; at += 32)
                if (chunk_bytes && next < end && at + 16 * half < bytes)
                    copy_async(raw + 16 * half + at, from + at);
            copy_commit();
            next += chunk_bytes;
            const uint32_t later = next + (half + 1) * chunk_bytes / 2;
            if (later < end)
                prefetch(expert + later);
            return raw + skew;
        };

        // Eight threads fetch one step of a slot's input. To save registers, the offset of its row is kept in
        // the padding of its line in shared memory.
        constexpr int LINES = MR_K_EXPERT_TILE_THREADS / 8, FETCHES = SLOTS / LINES;
        const int offset = thread_id() % 8 * 8, left = slots - thread_id() / 8;
        uint16_t *input_line = inputs + thread_id() / 8 * STRIDE;
        MR_UNROLL
        for (int i = 0; i < FETCHES; i++) {
            const uint32_t slot = first_slot + i * LINES + thread_id() / 8;
            if (offset == 0 && i * LINES < left)
                store(input_line + i * LINES * STRIDE + STEP,
                      (slot_rows ? slot_rows[slot] : slot) * in_stride);
        }
        sync_warp();
        auto fetch_inputs = [&](int column, int stage) {
            MR_UNROLL
            for (int i = 0; i < FETCHES; i++) {
                uint16_t *to = input_line + i * LINES * STRIDE;
                if (i * LINES < left)
                    copy_async(to + stage * stage_size + offset,
                               in + (load<uint32_t>(to + STEP) + column + offset));
            }
            copy_commit();
        };

        const int count = (slots - slot_of(0) + 31) / 32; // of this warp's tiles
        const uint16_t *own_weights = weights + warp_id() % 4 * 16 * STRIDE,
                       *own_inputs = inputs + slot_of(0) * STRIDE;
        const uint8_t *chunk = fetch_raw();
        auto run_step = [&](int column, int within) {
            copy_wait<0>();
            sync_threads();
            if (column + STEP < in_stride)
                fetch_inputs(column + STEP, (within + 1) % 2);
            const int first = column + half * MR_K_GROUP;
            if (first < cols && chunk_bytes) {
                with_block_type_of<T>(matrix.type, [&](auto format) {
                    dequantize_group<decltype(format)::TYPE>(chunk, 2 * within + half, dequantized);
                });
            } else {
                MR_NO_UNROLL
                for (int at = 0; at < MR_K_GROUP; at += 8) {
                    float x[8] = {};
                    if constexpr (T == ANY_TYPE)
                        with_float_type(matrix.type, [&](auto format) {
                            float_octet<decltype(format)::TYPE>(expert + start, first + at, cols, x);
                        });
                    store_x16(dequantized + at, x);
                }
            }
            sync_threads();
            if (within == CHUNK / STEP - 1)
                chunk = fetch_raw();
            const uint16_t *stage = own_inputs + within % 2 * stage_size;
            mma_up_to<TILES>(count, own_weights, stage);
        };

        fetch_inputs(0, 0);
        // Unrolled where dequantising is short beside the loop's overhead, unless wide fragments leave too
        // few registers.
        constexpr int UNROLL = T == MR_Q2_0 && sizeof(FragmentB) < 32 ? CHUNK / STEP : 1;
        MR_NO_UNROLL
        for (int column = 0; column < in_stride; column += UNROLL * STEP) {
            MR_UNROLL
            for (int i = 0; i < UNROLL; i++)
                if (i == 0 || column + i * STEP < in_stride)
                    run_step(column + i * STEP, UNROLL > 1 ? i : (uint32_t)column % CHUNK / STEP);
        }
    }

    MR_MEMBER int slot_of(int tile) const { return (2 * tile + warp_id() / 4) * 16; }

    // Slots past the end hold whatever was there before, which reaches only results that nobody stores.
    template <int COUNT>
    MR_MEMBER void mma(const uint16_t *weights, const uint16_t *inputs) {
        MR_UNROLL
        for (int k = 0; k < STEP; k += 16) {
            const FragmentB halves[2] = {load_b(weights + k, STRIDE),
                                         load_b(weights + HALF * STRIDE + k, STRIDE)};
            FragmentA in[COUNT];
            MR_UNROLL
            for (int tile = 0; tile < COUNT; tile++)
                in[tile] = load_a(inputs + 32 * tile * STRIDE + k, STRIDE);
            MR_UNROLL
            for (int i = 0; i < 2 * COUNT; i++)
                mma_x16(tiles[i / 2][i % 2], in[i / 2], halves[i % 2]);
            if constexpr (T == ANY_TYPE) // whose dequantisers leave few registers
                schedule_barrier();
        }
    }

    template <int MAX>
    MR_MEMBER void mma_up_to(int count, const uint16_t *weights, const uint16_t *inputs) {
        if (count == MAX)
            mma<MAX>(weights, inputs);
        else if constexpr (MAX > 1)
            mma_up_to<MAX - 1>(count, weights, inputs);
    }

    // Stores value(tile, i) for the HALF columns from `first` on, and zeros for those past `columns`.
    template <bool BF16, class Value>
    MR_MEMBER void store_half(uint16_t *out, int stride, int first, int columns, Value value) const {
        first += warp_id() % 4 * 16;
        out += (size_t)first_slot * stride + first;
        MR_UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            if (slot_of(tile) >= slots || first >= stride)
                break;
            auto pack = [](float low, float high) {
                return BF16 ? pack_bf16(low, high) : pack_x16(low, high);
            };
            auto checked = [&](int i) { return first + tile_col(i) < columns ? value(tile, i) : 0; };
            MR_UNROLL
            for (int i = 0; i < 8; i += 2)
                store_tile_pair(i, pack(checked(i), checked(i + 1)), [&](int j) {
                    int slot = slot_of(tile) + tile_row(j);
                    return slot < slots ? out + (slot * stride + tile_col(j)) : nullptr;
                });
        }
    }
};

// It comes before any rounding to x16, whose range the unscaled results exceed.
template <int T>
MR_DEVICE float scale_of(const mr_k_expert_gemm &a, int part) {
    if (!TAKES_SCALES<T> || !a.scales)
        return 1;
    return a.scales[3 * field(a.scaled.indices[block_y() / 2], block_y() % 2 * 16, 16) + part];
}

template <int T, int SLOTS>
MR_DEVICE void run_gate_up(const mr_k_expert_gemm &a) {
    const int line = thread_id() / 2, first = block_x() * HALF;
    const ExpertGemm<T, SLOTS> gemm(a, a.parts[line < HALF ? GATE : UP], first + line % HALF, a.in, a.stride,
                                    a.slot_rows);
    const float gate = scale_of<T>(a, GATE), up = scale_of<T>(a, UP);
    gemm.template store_half<false>(
        a.hidden, a.hidden_stride, first, a.parts[GATE].rows, [&](int tile, int i) {
            return silu(gate * gemm.tiles[tile][0].v[i]) * (up * gemm.tiles[tile][1].v[i]);
        });
}

template <int T, int SLOTS>
MR_DEVICE void run_down(const mr_k_expert_gemm &a) {
    const int first = block_x() * MR_K_EXPERT_TILE_ROWS;
    const ExpertGemm<T, SLOTS> gemm(a, a.parts[DOWN], first + thread_id() / 2, a.hidden, a.hidden_stride,
                                    nullptr);
    const float scale = scale_of<T>(a, DOWN);
    MR_UNROLL
    for (int half = 0; half < 2; half++)
        gemm.template store_half<true>(a.results, a.stride, first + half * HALF, a.parts[DOWN].rows,
                                       [&](int tile, int i) { return scale * gemm.tiles[tile][half].v[i]; });
}

// A thin tile, of few slots, is bound by latency, so its kernels run at twice the occupancy.
#define MR_KERNEL_PAIR(side, name, type)                                                                     \
    MR_KERNEL(expert_gemm_##side##_##name, MR_K_EXPERT_TILE_THREADS, MR_MIN_BLOCKS(2, 60),                   \
              mr_k_expert_gemm) {                                                                            \
        run_##side<type, MR_K_EXPERT_TILE_SLOTS>(a);                                                         \
    }                                                                                                        \
    MR_KERNEL(thin_expert_gemm_##side##_##name, MR_K_EXPERT_TILE_THREADS, MR_MIN_BLOCKS(4, 32),              \
              mr_k_expert_gemm) {                                                                            \
        run_##side<type, MR_K_THIN_TILE_SLOTS>(a);                                                           \
    }
#define MR_GATE_KERNELS(type) MR_KERNEL_PAIR(gate_up, type, MR_##type)
#define MR_DOWN_KERNELS(type) MR_KERNEL_PAIR(down, type, MR_##type)
MR_K_GATE_TYPES(MR_GATE_KERNELS)
MR_K_DOWN_TYPES(MR_DOWN_KERNELS)
MR_KERNEL_PAIR(gate_up, any, ANY_TYPE)
MR_KERNEL_PAIR(down, any, ANY_TYPE)
