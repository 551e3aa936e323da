// Attention over the selected blocks. Every row has its own selection, so a block of threads takes one row
// and one K/V head, and that head's queries are the rows of its matrix products.
#include "pages.h"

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
};

MR_DEVICE void make_block_key(const mr_k_attention &a, const mr_k_row &row, const float *projected) {
    constexpr int BACK = MR_INDEX_BLOCK - 1, EACH = MR_INDEX_HEAD / WARP;
    using Key = Head<MR_INDEX_HEAD>;
    History<BACK> history(row, a.history, MR_INDEX_HEAD, projected + a.index_k_column, a.projected_stride);
    Key keys[] = {Key(history.at(0)), Key(history.at(1)), Key(history.at(2)), Key(history.at(3))};
    MR_UNROLL
    for (int i = 0; i < BACK * EACH; i++)
        if (!row.after)
            history.next(i / EACH)[i % EACH * WARP + lane_id()] = keys[i / EACH].x[i % EACH];
    if (row.position % MR_INDEX_BLOCK != BACK)
        return;
    MR_UNROLL
    for (int i = 0; i < EACH; i++)
        keys[0].x[i] = (keys[3].x[i] + keys[2].x[i] + keys[1].x[i] + keys[0].x[i]) * (1.0f / MR_INDEX_BLOCK);
    keys[0].normalise_and_turn(a.index_k_norm, a.block_rotations + block_x() * MR_ROPE, a.epsilon, 1);
    keys[0].store_f16(block_key(a, row, row.position / MR_INDEX_BLOCK));
}

// A warp takes one of a row's queries, keys and values, indexer queries, or its block key.
MR_KERNEL(attention_prepare, MR_K_FLAT_THREADS, 4, mr_k_attention) {
    const size_t index = block_x();
    const mr_k_row row = a.rows[index];
    const float *projected = a.projected + index * a.projected_stride,
                *rotation = a.rotations + index * MR_ROPE;
    uint32_t unit = block_y() * (MR_K_FLAT_THREADS / WARP) + warp_id();
    if (unit < a.heads) {
        Head<MR_HEAD> query(projected + unit * 2 * MR_HEAD);
        query.normalise_and_turn(a.q_norm, rotation, a.epsilon, fast_rsqrt(MR_HEAD));
        query.store_f16(a.queries + (index * a.heads + unit) * MR_HEAD);
    } else if ((unit -= a.heads) < a.kv_heads) {
        Head<MR_HEAD> key(projected + a.k_column + unit * MR_HEAD),
            value(projected + a.v_column + unit * MR_HEAD);
        uint16_t *to = cached_key(a, row, row.position, unit);
        key.normalise_and_turn(a.k_norm, rotation, a.epsilon, 1);
        key.store_f16(to);
        value.store_f16(to + MR_HEAD);
    } else if ((unit -= a.kv_heads) < a.index_heads) {
        Head<MR_INDEX_HEAD> query(projected + a.index_q_column + unit * MR_INDEX_HEAD);
        query.normalise_and_turn(a.index_q_norm, rotation, a.epsilon, 1);
        query.store_f16(a.index_queries + (index * a.index_heads + unit) * MR_INDEX_HEAD);
    } else if (a.index_heads && unit == a.index_heads) {
        make_block_key(a, row, projected);
    }
}

constexpr int KEYS = MR_K_ATTEND_KEYS, WARPS = MR_K_ATTEND_THREADS / WARP;
constexpr int SLICE = MR_HEAD / WARPS; // each warp has its own part of every query, key and value
constexpr int SLICE_STRIDE = SLICE + 8, KEY_STRIDE = KEYS + 8, SCORE_STRIDE = KEYS;

static_assert(MR_MAX_HEAD_GROUP <= 16, "a K/V head's queries are the rows of one tile");

struct AttendShared {
    uint16_t keys[WARPS][KEYS][SLICE_STRIDE], values[WARPS][KEYS][SLICE_STRIDE];
    float scores[WARPS][16][SCORE_STRIDE]; // each warp's part
    uint16_t weights[16][KEY_STRIDE];
    float factors[16];
};
static_assert(sizeof(AttendShared) <= MR_K_ATTEND_SHARED, "the host reserves too little");

MR_DEVICE int key_count(const mr_k_attention &a, const mr_k_row &row) {
    return selects(a, row) ? a.index_blocks * MR_INDEX_BLOCK + (row.position + 1) % MR_INDEX_BLOCK
                           : row.position + 1;
}

MR_DEVICE float output_gate(const mr_k_attention &a, size_t index, int head, int column) {
    return sigmoid(a.projected[index * a.projected_stride + (2 * head + 1) * MR_HEAD + column]);
}

// Where the scores of one query lie, shuffled so that the tiles' stores spread over the banks.
MR_DEVICE int score_column(int query, int key) {
    return key ^ (query & 3) * 8;
}

// Tiles `split`, `split + splits` ... of one row and K/V head. The next keys arrive during the softmax and
// the values' product, and the next values during the scores.
MR_KERNEL(attend, MR_K_ATTEND_THREADS, 4, mr_k_attention) {
    const size_t index = block_x();
    const int kv_head = block_y(), split = block_z(), warp = warp_id(), lane = lane_id();
    const int queries = a.heads / a.kv_heads, first_head = kv_head * queries;
    const mr_k_row row = a.rows[index];
    const int count = key_count(a, row), step = a.splits * KEYS;
    if (split * KEYS >= count)
        return;
    AttendShared &shared = *reinterpret_cast<AttendShared *>(shared_memory());

    // Lane i finds block i % 8 of a tile. Keys past the end read one that exists, and get no weight.
    auto locate = [&](int start) {
        int listed = start / MR_INDEX_BLOCK + lane % 8, block = listed;
        if (listed * MR_INDEX_BLOCK >= count)
            block = 0;
        else if (selects(a, row))
            block = listed < (int)a.index_blocks ? a.blocks[index * a.index_blocks + listed]
                                                 : complete_blocks(row);
        int token = least(block * MR_INDEX_BLOCK + lane / 8, row.position);
        return reinterpret_cast<uintptr_t>(cached_key(a, row, token, kv_head));
    };
    auto fetch = [&](uint16_t(&to)[KEYS][SLICE_STRIDE], uintptr_t located, int offset, bool wanted) {
        MR_UNROLL
        for (int block = 0; block < KEYS / MR_INDEX_BLOCK; block++) {
            if (!wanted)
                break;
            int holder = lane / 8 * 8 + block;
            uintptr_t from = shuffle((uint32_t)located, holder) |
                             (uintptr_t)shuffle((uint32_t)(located >> 32), holder) << 32;
            copy_async(&to[block * MR_INDEX_BLOCK + lane / 8][lane % 8 * 8],
                       reinterpret_cast<const uint16_t *>(from) + offset + warp * SLICE + lane % 8 * 8);
        }
        copy_commit();
    };

    // The queries pass through the values' place on their way to registers.
    for (int query = lane / 8; query < 16; query += 4)
        copy_async(&shared.values[warp][query][lane % 8 * 8],
                   a.queries + (index * a.heads + first_head + least(query, queries - 1)) * MR_HEAD +
                       warp * SLICE + lane % 8 * 8);
    copy_commit();
    uintptr_t located = locate(split * KEYS);
    fetch(shared.keys[warp], located, 0, true);
    copy_wait<1>();
    sync_warp();
    OperandA q[SLICE / 16];
    MR_UNROLL
    for (int i = 0; i < SLICE / 16; i++)
        q[i] = load_a(&shared.values[warp][0][16 * i], SLICE_STRIDE);
    sync_warp();
    fetch(shared.values[warp], located, MR_HEAD, true);

    Tile sums[SLICE / 16] = {};
    const int query = thread_id() / 8, first_key = thread_id() % 8 * 4; // this thread's part of the softmax
    float peak = LOWEST, total = 0;
    MR_ROLLED
    for (int start = split * KEYS; start < count; start += step) {
        const bool more = start + step < count;
        located = locate(start + step);
        copy_wait<1>();
        sync_warp();
        MR_UNROLL
        for (int half = 0; half < KEYS / 16; half++) {
            Tile scores = {};
            MR_UNROLL
            for (int i = 0; i < SLICE / 16; i++)
                multiply_f16(scores, q[i], load_b(&shared.keys[warp][16 * half][16 * i], SLICE_STRIDE));
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                shared.scores[warp][tile_row(i)][score_column(tile_row(i), 16 * half + tile_col(i))] =
                    scores.v[i];
        }
        sync_block();
        fetch(shared.keys[warp], located, 0, more);

        float x[4] = {}, greatest = peak;
        MR_UNROLL
        for (int part = 0; part < WARPS; part++) {
            Floats4 four = load<Floats4>(&shared.scores[part][query][score_column(query, first_key)]);
            MR_UNROLL
            for (int i = 0; i < 4; i++)
                x[i] += four.v[i];
        }
        MR_UNROLL
        for (int i = 0; i < 4; i++) {
            x[i] = start + first_key + i < count ? x[i] : LOWEST;
            greatest = maximum(greatest, x[i]);
        }
        MR_UNROLL
        for (int mask = 4; mask; mask /= 2)
            greatest = maximum(greatest, shuffle_xor(greatest, mask));
        float factor = fast_exp(peak - greatest);
        peak = greatest;
        total *= factor;
        MR_UNROLL
        for (int i = 0; i < 4; i++) {
            x[i] = fast_exp(x[i] - peak);
            total += x[i];
        }
        store(&shared.weights[query][first_key], Words2{{pack_f16(x[0], x[1]), pack_f16(x[2], x[3])}});
        if (first_key == 0)
            shared.factors[query] = factor;
        copy_wait<1>();
        sync_block();

        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            float shrink = shared.factors[tile_row(i)];
            MR_UNROLL
            for (Tile &tile : sums)
                tile.v[i] *= shrink;
        }
        MR_UNROLL
        for (int half = 0; half < KEYS / 16; half++) {
            OperandA weights = load_a(&shared.weights[0][16 * half], KEY_STRIDE);
            MR_UNROLL
            for (int i = 0; i < SLICE / 16; i++)
                multiply_f16(sums[i], weights,
                             load_b_transposed(&shared.values[warp][16 * half][16 * i], SLICE_STRIDE));
        }
        sync_warp();
        fetch(shared.values[warp], located, MR_HEAD, more);
    }

    total = lane_sum<8>(total);
    auto partial = [&](int own) {
        return a.partial + ((index * a.heads + first_head + own) * a.splits + split) * MR_K_PARTIAL;
    };
    if (a.partial && first_key == 0 && query < queries)
        store(partial(query) + MR_HEAD, Floats2{{peak, total}});
    sync_block();
    if (first_key == 0)
        shared.factors[query] = reciprocal(total);
    sync_block();
    MR_UNROLL
    for (int i = 0; i < 8 * (SLICE / 16); i++) {
        int own = tile_row(i % 8), column = warp * SLICE + i / 8 * 16 + tile_col(i % 8);
        float sum = sums[i / 8].v[i % 8];
        if (own < queries && a.partial)
            partial(own)[column] = sum;
        else if (own < queries)
            a.shorts[(index * a.heads + first_head + own) * MR_HEAD + column] = (uint16_t)pack_short(
                sum * shared.factors[own] * output_gate(a, index, first_head + own, column), 0);
    }
}

// Joins the splits of one head in a decode pass.
MR_KERNEL(attention_merge, MR_HEAD, 2, mr_k_attention) {
    const int head = block_x(), index = block_y();
    const int splits = least(MR_K_ATTEND_SPLITS, (key_count(a, a.rows[index]) + KEYS - 1) / KEYS);
    const float *partial = a.partial + (index * a.heads + head) * MR_K_ATTEND_SPLITS * MR_K_PARTIAL;
    const float gate = output_gate(a, index, head, thread_id());
    float values[MR_K_ATTEND_SPLITS], peak = LOWEST;
    Floats2 about[MR_K_ATTEND_SPLITS];
    MR_UNROLL
    for (int i = 0; i < MR_K_ATTEND_SPLITS; i++) {
        values[i] = i < splits ? partial[i * MR_K_PARTIAL + thread_id()] : 0;
        about[i] = i < splits ? load<Floats2>(partial + i * MR_K_PARTIAL + MR_HEAD) : Floats2{{LOWEST, 0}};
    }
    MR_UNROLL
    for (const Floats2 &split : about)
        peak = maximum(peak, split.v[0]);
    float sum = 0, total = 0;
    MR_UNROLL
    for (int i = 0; i < MR_K_ATTEND_SPLITS; i++) {
        float factor = fast_exp(about[i].v[0] - peak);
        sum = fused(values[i], factor, sum);
        total = fused(about[i].v[1], factor, total);
    }
    const float out[1] = {sum * reciprocal(total) * gate};
    publish(a.out, index * a.out.stride + head * MR_HEAD + thread_id(), out);
}
