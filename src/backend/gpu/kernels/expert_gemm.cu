// Experts by the rows of a prompt. Most experts have few rows, so their weights are decoded on the way to the
// matrix units and never written out: a block fetches a chunk of each of its rows as it lies in the file, and
// decodes it step by step into shared memory.
#include "formats.h"

enum { GATE, UP, DOWN };
constexpr int STEP = MR_K_TILE_STEP, STRIDE = MR_K_TILE_STRIDE, CHUNK = MR_K_TILE_CHUNK;

template <int T>
MR_DEVICE void decode_group(const uint8_t *row, int group, uint16_t *to) {
    MR_UNROLL
    for (int l = 0; l < 4; l++) {
        float x[8];
        octet_floats<T>(decode<T>(row, group, l), x);
        store_shorts(to + 8 * l, x);
    }
}

// Q2_0 has four values to a block, so a code picks its short's two bytes from two tables.
template <>
MR_MEMBER void decode_group<MR_Q2_0>(const uint8_t *row, int group, uint16_t *to) {
    const uint8_t *block = row + (group >> 1) * Block<MR_Q2_0>::BYTES;
    const float scale = f16(block);
    const uint32_t first = pack_short(-scale, 0), second = pack_short(scale, 2 * scale);
    const uint32_t lows = pick_bytes(first, second, 0x6420), highs = pick_bytes(first, second, 0x7531);
    const Words2 codes = Unaligned(block + 2 + 8 * (group & 1)).pair(0);
    MR_UNROLL
    for (int l = 0; l < 4; l++) {
        uint32_t nibbles = pick_bytes(codes.v[l / 2], 0, l % 2 ? 0x4342 : 0x4140);
        nibbles = (nibbles | nibbles << 4) & 0x0f0f0f0f;
        nibbles = (nibbles | nibbles << 2) & 0x33333333;
        Words4 pairs;
        MR_UNROLL
        for (int half = 0; half < 2; half++) {
            uint32_t low = pick_bytes(lows, 0, nibbles >> 16 * half),
                     high = pick_bytes(highs, 0, nibbles >> 16 * half);
            pairs.v[2 * half] = pick_bytes(low, high, 0x5140);
            pairs.v[2 * half + 1] = pick_bytes(low, high, 0x7362);
        }
        store(to + 8 * l, pairs);
    }
}

// A block's slots by its MR_K_TILE_ROWS rows of weights. A warp has 16 rows of each half of them, and every
// other 16 slots.
struct ExpertProduct {
    Tile tiles[4][2] = {};
    int first_slot, slots;

    // Two threads decode `row` of `matrix`, or zeros if there is none.
    MR_MEMBER ExpertProduct(const mr_k_expert_gemm &a, const mr_k_matrix &matrix, int row, const uint16_t *in,
                            int in_stride, const uint32_t *slot_rows) {
        const mr_k_tile tile = a.tiles[block_y()];
        first_slot = tile.slots >> 8;
        slots = tile.slots & 255;
        const int line = thread_id() / 2, half = thread_id() % 2;
        uint16_t *weights = reinterpret_cast<uint16_t *>(shared_memory());
        uint16_t *inputs = weights + MR_K_TILE_ROWS * STRIDE; // two stages
        const int stage_size = a.tile_slots * STRIDE;
        uint8_t *raw = reinterpret_cast<uint8_t *>(inputs + 2 * stage_size) + line * a.raw_stride;

        const int cols = row < (int)matrix.rows ? matrix.cols : 0;
        const uint8_t *source = a.base + (size_t)tile.expert * 256 +
                                reinterpret_cast<uintptr_t>(matrix.data) +
                                (size_t)(cols ? row : 0) * matrix.row_bytes;
        int chunk_bytes = 0;
        with_block_type(matrix.type,
                        [&](auto format) { chunk_bytes = CHUNK / format.VALUES * format.BYTES; });
        auto skew_of = [&](int chunk) {
            return (int)((reinterpret_cast<uintptr_t>(source) + chunk * chunk_bytes) % 16);
        };
        auto fetch_raw = [&](int chunk) {
            const int start = chunk * chunk_bytes, skew = skew_of(chunk),
                      left = (int)matrix.row_bytes - start;
            if (chunk * CHUNK < cols && chunk_bytes) {
                for (int at = 16 * half; at < skew + least(chunk_bytes, left); at += 32)
                    copy_async(raw + at, source + start - skew + at);
                draw_in(source + start + chunk_bytes, least(chunk_bytes + CACHE_STEP, left - chunk_bytes),
                        half, 2);
            }
            copy_commit();
        };

        // Eight threads fetch a slot's step.
        constexpr int LINES = MR_K_TILE_THREADS / 8;
        const int piece = thread_id() % 8 * 8;
        uint32_t starts[MR_K_TILE_SLOTS / LINES];
        MR_UNROLL
        for (int i = 0; i < MR_K_TILE_SLOTS / LINES; i++) {
            int slot = first_slot + least(i * LINES + thread_id() / 8, slots - 1);
            starts[i] = (slot_rows ? slot_rows[slot] : slot) * in_stride + piece;
        }
        auto fetch_inputs = [&](int step) {
            MR_UNROLL
            for (int i = 0; i < MR_K_TILE_SLOTS / LINES; i++) {
                int slot = i * LINES + thread_id() / 8;
                if (slot < slots && step * STEP < in_stride)
                    copy_async(inputs + step % 2 * stage_size + slot * STRIDE + piece,
                               in + step * STEP + starts[i]);
            }
            copy_commit();
        };

        fetch_raw(0);
        fetch_inputs(0);
        MR_ROLLED
        for (int step = 0; step * STEP < in_stride; step++) {
            constexpr int CHUNK_STEPS = CHUNK / STEP;
            const int chunk = step / CHUNK_STEPS, first = step * STEP + half * MR_K_GROUP;
            copy_wait<0>();
            sync_block();
            fetch_inputs(step + 1);
            uint16_t *to = weights + line * STRIDE + half * MR_K_GROUP;
            if (first < cols && chunk_bytes) {
                with_block_type(matrix.type, [&](auto format) {
                    decode_group<decltype(format)::TYPE>(raw + skew_of(chunk), first % CHUNK / MR_K_GROUP,
                                                         to);
                });
            } else {
                MR_ROLLED
                for (int at = 0; at < MR_K_GROUP; at += 8) {
                    float x[8] = {};
                    with_float_type(matrix.type, [&](auto format) {
                        float_octet<decltype(format)::TYPE>(source, first + at, cols, x);
                    });
                    store_shorts(to + at, x);
                }
            }
            sync_block();
            if (step % CHUNK_STEPS == CHUNK_STEPS - 1)
                fetch_raw(chunk + 1);
            multiply(weights, inputs + step % 2 * stage_size);
        }
    }

    MR_MEMBER int slot_of(int tile) const { return (2 * tile + warp_id() / 4) * 16; }
    MR_MEMBER int column_of(int i) const { return warp_id() % 4 * 16 + tile_col(i); }

    // Slots past the end hold whatever was there before, which reaches only results that nobody stores.
    MR_MEMBER void multiply(const uint16_t *weights, const uint16_t *inputs) {
        if (slot_of(0) >= slots)
            return;
        OperandB operands[STEP / 16][2];
        MR_UNROLL
        for (int i = 0; i < STEP / 16 * 2; i++)
            operands[i / 2][i % 2] = load_b(
                weights + (i % 2 * (MR_K_TILE_ROWS / 2) + warp_id() % 4 * 16) * STRIDE + i / 2 * 16, STRIDE);
        MR_UNROLL
        for (int tile = 0; tile < 4; tile++) {
            if (slot_of(tile) >= slots)
                break;
            MR_UNROLL
            for (int k = 0; k < STEP / 16; k++) {
                OperandA in = load_a(inputs + slot_of(tile) * STRIDE + 16 * k, STRIDE);
                multiply_short(tiles[tile][0], in, operands[k][0]);
                multiply_short(tiles[tile][1], in, operands[k][1]);
            }
        }
    }

    // Stores value(tile, i) for the 64 columns from `first_column`.
    template <class Value>
    MR_MEMBER void store(uint16_t *out, int stride, int first_column, Value value) const {
        MR_UNROLL
        for (int tile = 0; tile < 4; tile++) {
            if (slot_of(tile) >= slots || first_column >= stride)
                break;
            MR_UNROLL
            for (int i = 0; i < 8; i += 2)
                store_tile_pair(i, value(tile, i), value(tile, i + 1), [&](int j) {
                    int slot = slot_of(tile) + tile_row(j);
                    return slot < slots
                               ? out + (size_t)(first_slot + slot) * stride + first_column + column_of(j)
                               : nullptr;
                });
        }
    }
};

constexpr int HALF = MR_K_TILE_ROWS / 2;

MR_KERNEL(expert_gemm_in, MR_K_TILE_THREADS, 2, mr_k_expert_gemm) {
    const int line = thread_id() / 2, first = block_x() * HALF;
    const ExpertProduct product(a, a.parts[line < HALF ? GATE : UP], first + line % HALF, a.in, a.stride,
                                a.slot_rows);
    product.store(a.hidden, a.hidden_stride, first, [&](int tile, int i) {
        return silu(product.tiles[tile][0].v[i]) * product.tiles[tile][1].v[i];
    });
}

MR_KERNEL(expert_gemm_out, MR_K_TILE_THREADS, 2, mr_k_expert_gemm) {
    const int first = block_x() * MR_K_TILE_ROWS;
    const ExpertProduct product(a, a.parts[DOWN], first + thread_id() / 2, a.hidden, a.hidden_stride,
                                nullptr);
    MR_UNROLL
    for (int half = 0; half < 2; half++)
        product.store(a.results, a.stride, first + half * HALF,
                      [&](int tile, int i) { return product.tiles[tile][half].v[i]; });
}
