// Before attention: QK-norm, RoPE (rotary position embedding), and the write to the KV cache.
//
//   q = rope(rmsnorm(q)) / sqrt(256),  k = rope(rmsnorm(k))          each head has 256 values
//   rope: (x[j], x[j+32]) = (x[j] cos - x[j+32] sin, x[j+32] cos + x[j] sin), for j < 32
//
// That is NeoX's pairing, on the first 64 values. The host supplies each row's cos and sin, with M-RoPE and
// YaRN applied. The indexer's queries and block keys, of 128 values, get the same norm and RoPE.
#include "kv_cache.h"

// A warp holds a head, value i in lane i % 32, so that the two values of a RoPE pair share a lane.
template <int SIZE>
struct Head {
    float x[SIZE / WARP];

    MR_MEMBER explicit Head(const float *from) {
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            x[i] = from[i * WARP + lane_id()];
    }

    MR_MEMBER void norm_and_rope(const float *norm, const float *rope, float epsilon, float gain) {
        static_assert(MR_ROPE == 2 * WARP, "a lane rotates one pair");
        Head weights(norm);
        float cos = rope[lane_id()], sin = rope[WARP + lane_id()], squares = 0;
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            squares = fma_f32(x[i], x[i], squares);
        float scale = inverse_rms(warp_reduce_sum(squares), SIZE, epsilon) * gain;
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            x[i] *= scale * weights.x[i];
        float first = x[0];
        x[0] = fma_f32(first, cos, -x[1] * sin);
        x[1] = fma_f32(x[1], cos, first * sin);
    }

    MR_MEMBER void store_f16(uint16_t *to) const {
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i++)
            to[i * WARP + lane_id()] = (uint16_t)pack_f16(x[i], 0);
    }

    MR_MEMBER void store_int8(uint8_t *codes, uint16_t *scales) const {
        static_assert(MR_K_INT8_GROUP == 2 * WARP, "a lane has two values of a group");
        MR_UNROLL
        for (int i = 0; i < SIZE / WARP; i += 2) {
            // Compared as bits, so that a NaN wins and shows in the result.
            const uint32_t low = float_bits(absolute(x[i])), high = float_bits(absolute(x[i + 1]));
            const uint32_t scale = pack_f16(bits_float(warp_max(low > high ? low : high)) * (1.0f / 127), 0);
            const float inverse = scale ? reciprocal(f16_float(scale)) : 0;
            MR_UNROLL
            for (int j = i; j < i + 2; j++)
                codes[j * WARP + lane_id()] =
                    (uint8_t)(128 + imin(round_to_int(maximum(x[j] * inverse, -127)), 127));
            if (lane_id() == 0)
                scales[i / 2] = (uint16_t)scale;
        }
    }
};

// At the last token of a block of four: key = rope(rmsnorm(the mean of their indexer keys)), at the position
// of the block's first token.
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
    keys[0].norm_and_rope(a.index_k_norm, a.block_rope + block_x() * MR_ROPE, a.epsilon, 1);
    keys[0].store_f16(block_key(a, row, row.position / MR_INDEX_BLOCK));
}

// A warp takes one unit of row x: a query head, a KV head, an indexer query, or the block key.
MR_KERNEL(rope_store_kv, MR_K_BLOCK_THREADS, 4, mr_k_attention) {
    const size_t index = block_x();
    const mr_k_row row = a.rows[index];
    const float *projected = a.projected + index * a.projected_stride, *rope = a.rope + index * MR_ROPE;
    uint32_t unit = block_y() * (MR_K_BLOCK_THREADS / WARP) + warp_id();
    if (unit < a.heads) {
        Head<MR_HEAD> query(projected + unit * 2 * MR_HEAD);
        query.norm_and_rope(a.q_norm, rope, a.epsilon, fast_rsqrt(MR_HEAD));
        query.store_f16(a.queries + (index * a.heads + unit) * MR_HEAD);
    } else if ((unit -= a.heads) < a.kv_heads) {
        Head<MR_HEAD> key(projected + a.k_column + unit * MR_HEAD),
            value(projected + a.v_column + unit * MR_HEAD);
        uint8_t *kv = kv_of(a, row, row.position, unit);
        uint16_t *halves = reinterpret_cast<uint16_t *>(kv);
        key.norm_and_rope(a.k_norm, rope, a.epsilon, 1);
        if (a.kv_bytes == MR_K_F16_KV_BYTES) {
            key.store_f16(halves);
            value.store_f16(halves + MR_HEAD);
        } else {
            key.store_int8(kv, halves + MR_HEAD);
            value.store_int8(kv + MR_HEAD, halves + MR_HEAD + MR_HEAD / MR_K_INT8_GROUP);
        }
    } else if ((unit -= a.kv_heads) < a.index_heads) {
        Head<MR_INDEX_HEAD> query(projected + a.index_q_column + unit * MR_INDEX_HEAD);
        query.norm_and_rope(a.index_q_norm, rope, a.epsilon, 1);
        query.store_f16(a.index_queries + (index * a.index_heads + unit) * MR_INDEX_HEAD);
    } else if (a.index_heads && unit == a.index_heads) {
        make_block_key(a, row, projected);
    }
}

// Copies one layer of a KV cache that is kept in RAM to VRAM, since prefill reads it many times and it should
// cross PCIe only once. Block (x, y) copies part y of page x.
MR_KERNEL(stage_kv, MR_K_BLOCK_THREADS, 4, mr_k_attention) {
    constexpr int UNROLL = 4;
    const Words4 *from =
        reinterpret_cast<const Words4 *>(page_of(a.rows[a.first_row], block_x() * MR_K_PAGE) + a.kv_offset);
    Words4 *to = reinterpret_cast<Words4 *>(a.staged + (size_t)block_x() * layer_bytes(a));
    const int vectors = layer_bytes(a) / sizeof(Words4);
    MR_NO_UNROLL
    for (int first = block_y() * UNROLL * MR_K_BLOCK_THREADS + thread_id(); first < vectors;
         first += MR_K_STAGE_PARTS * UNROLL * MR_K_BLOCK_THREADS) {
        Words4 loaded[UNROLL];
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++)
            loaded[i] = load_streaming<Words4>(from + imin(first + i * MR_K_BLOCK_THREADS, vectors - 1));
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++)
            if (first + i * MR_K_BLOCK_THREADS < vectors)
                to[first + i * MR_K_BLOCK_THREADS] = loaded[i];
    }
}
