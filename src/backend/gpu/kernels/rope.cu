// Before attention: normalises and turns a row's heads, and adds its cells and block keys to the pages.
#include "kv_cache.h"

// A warp holds a head, value i in lane i % 32, so that the pairs that turn together share a lane.
template <int SIZE>
struct Head {
    float x[SIZE / WARP];

    MR_MEMBER explicit Head(const float *from) {
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            x[i] = from[i * WARP + lane_id()];
    }

    MR_MEMBER void normalise_and_turn(const float *norm, const float *rotation, float epsilon, float gain) {
        static_assert(MR_ROPE == 2 * WARP, "a lane turns one pair");
        Head weights(norm);
        float cos = rotation[lane_id()], sin = rotation[WARP + lane_id()], squares = 0;
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            squares = fused(x[i], x[i], squares);
        float scale = inverse_rms(lane_sum(squares), SIZE, epsilon) * gain;
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            x[i] *= scale * weights.x[i];
        float first = x[0];
        x[0] = fused(first, cos, -x[1] * sin);
        x[1] = fused(x[1], cos, first * sin);
    }

    MR_MEMBER void store_f16(uint16_t *to) const {
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            to[i * WARP + lane_id()] = (uint16_t)pack_f16(x[i], 0);
    }

    MR_MEMBER void store_int8(uint8_t *codes, uint16_t *scales) const {
        static_assert(MR_K_INT8_GROUP == 2 * WARP, "a lane has two values of a run");
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i += 2) {
            // Compared as bits, so that a NaN wins and shows in the result.
            const uint32_t low = float_bits(absolute(x[i])), high = float_bits(absolute(x[i + 1]));
            const uint32_t scale = pack_f16(bits_float(warp_max(low > high ? low : high)) * (1.0f / 127), 0);
            const float inverse = scale ? reciprocal(f16_float(scale)) : 0;
            MR_UNROLL
            for (int j = i; j < i + 2; j++)
                codes[j * WARP + lane_id()] =
                    (uint8_t)(128 + least(nearest(maximum(x[j] * inverse, -127)), 127));
            if (lane_id() == 0)
                scales[i / 2] = (uint16_t)scale;
        }
    }
};

MR_DEVICE void make_block_key(const mr_k_attention &a, const mr_k_row &row, const float *projected) {
    constexpr int BACK = MR_INDEX_BLOCK - 1, EACH = MR_INDEX_HEAD / WARP;
    using Key = Head<MR_INDEX_HEAD>;
    History<BACK> history(row, a.history, projected + a.index_k_column, a.projected_stride);
    Key keys[] = {Key(history.at(0)), Key(history.at(1)), Key(history.at(2)), Key(history.at(3))};
    MR_UNROLL
    for (int i = 0; i < BACK * EACH; i++)
        if (i / EACH < history.kept)
            history.next(i / EACH)[i % EACH * WARP + lane_id()] = keys[i / EACH].x[i % EACH];
    if (row.position % MR_INDEX_BLOCK != BACK)
        return;
    MR_UNROLL
    for (int i = 0; i < EACH; i++)
        keys[0].x[i] = (keys[3].x[i] + keys[2].x[i] + keys[1].x[i] + keys[0].x[i]) * (1.0f / MR_INDEX_BLOCK);
    keys[0].normalise_and_turn(a.index_k_norm, a.block_rope + block_x() * MR_ROPE, a.epsilon, 1);
    keys[0].store_f16(block_key(a, row, row.position / MR_INDEX_BLOCK));
}

// A warp takes one of a row's queries, keys and values, indexer queries, or its block key.
MR_KERNEL(rope_store_kv, MR_K_BLOCK_THREADS, 4, mr_k_attention) {
    const size_t index = block_x();
    const mr_k_row row = a.rows[index];
    const float *projected = a.projected + index * a.projected_stride, *rotation = a.rope + index * MR_ROPE;
    uint32_t unit = block_y() * (MR_K_BLOCK_THREADS / WARP) + warp_id();
    if (unit < a.heads) {
        Head<MR_HEAD> query(projected + unit * 2 * MR_HEAD);
        query.normalise_and_turn(a.q_norm, rotation, a.epsilon, fast_rsqrt(MR_HEAD));
        query.store_f16(a.queries + (index * a.heads + unit) * MR_HEAD);
    } else if ((unit -= a.heads) < a.kv_heads) {
        Head<MR_HEAD> key(projected + a.k_column + unit * MR_HEAD),
            value(projected + a.v_column + unit * MR_HEAD);
        uint8_t *cell = cell_of(a, row, row.position, unit);
        uint16_t *halves = reinterpret_cast<uint16_t *>(cell);
        key.normalise_and_turn(a.k_norm, rotation, a.epsilon, 1);
        if (a.kv_bytes == MR_K_F16_KV_BYTES) {
            key.store_f16(halves);
            value.store_f16(halves + MR_HEAD);
        } else {
            key.store_int8(cell, halves + MR_HEAD);
            value.store_int8(cell + MR_HEAD, halves + MR_HEAD + MR_HEAD / MR_K_INT8_GROUP);
        }
    } else if ((unit -= a.kv_heads) < a.index_heads) {
        Head<MR_INDEX_HEAD> query(projected + a.index_q_column + unit * MR_INDEX_HEAD);
        query.normalise_and_turn(a.index_q_norm, rotation, a.epsilon, 1);
        query.store_f16(a.index_queries + (index * a.index_heads + unit) * MR_INDEX_HEAD);
    } else if (a.index_heads && unit == a.index_heads) {
        make_block_key(a, row, projected);
    }
}

// A prompt's rows read the same cells many times over, which should not cross PCIe as often. Block x copies
// some of page x.
MR_KERNEL(stage_kv, MR_K_BLOCK_THREADS, 4, mr_k_attention) {
    constexpr int TOGETHER = 4;
    const Words4 *from =
        reinterpret_cast<const Words4 *>(page_of(a.rows[a.first_row], block_x() * MR_K_PAGE) + a.kv_offset);
    Words4 *to = reinterpret_cast<Words4 *>(a.staged + (size_t)block_x() * layer_bytes(a));
    const int pieces = layer_bytes(a) / sizeof(Words4);
    MR_ROLLED
    for (int first = block_y() * TOGETHER * MR_K_BLOCK_THREADS + thread_id(); first < pieces;
         first += MR_K_STAGE_PARTS * TOGETHER * MR_K_BLOCK_THREADS) {
        Words4 held[TOGETHER];
        MR_UNROLL
        for (int i = 0; i < TOGETHER; i++)
            held[i] = load_once<Words4>(from + least(first + i * MR_K_BLOCK_THREADS, pieces - 1));
        MR_UNROLL
        for (int i = 0; i < TOGETHER; i++)
            if (first + i * MR_K_BLOCK_THREADS < pieces)
                to[first + i * MR_K_BLOCK_THREADS] = held[i];
    }
}
