// Flash attention over the paged KV cache, with grouped queries and an output gate:
//
//   out[h] = sigmoid(gate[h]) * sum over s of softmax_s(q[h] . k[s]) v[s]        heads of 256 values
//
// s runs over the blocks that indexer.cu selected and the incomplete block at the end, or, in dense
// attention, over all tokens. rope.cu has scaled q. Keys and values stream through shared memory in tiles of
// 32, under an online softmax.
//
// Every row has its own selection, so a thread block takes one row and one KV head, and that head's queries
// are the rows of its MMA tiles. Decode also splits the keys among blocks (flash-decoding), and
// attention_merge combines the splits. In dense prefill, neighbouring rows share a block. Sparse attention
// takes that path too while its selection is a large part of the context, and masks the other blocks.
#include "copies.h"
#include "kv_cache.h"
#include "tiles.h"

constexpr int KEYS = MR_K_ATTEND_KEYS, WARPS = MR_K_ATTEND_THREADS / WARP;
constexpr int SLICE = MR_HEAD / WARPS; // each warp has its own part of every query, key and value
constexpr int SLICE_STRIDE = SLICE + 8, KEY_STRIDE = KEYS + 8, SCORE_STRIDE = KEYS + 8;

static_assert(MR_MAX_HEAD_GROUP <= 16, "a KV head's queries are the rows of one tile");

struct AttendShared {
    static constexpr int PARTS = WARPS;
    uint16_t keys[WARPS][KEYS][SLICE_STRIDE], values[WARPS][KEYS][SLICE_STRIDE];
    float scores[WARPS][16][SCORE_STRIDE]; // each warp's part
    uint16_t weights[16][KEY_STRIDE];
    float factors[16];
};
static_assert(sizeof(AttendShared) <= MR_K_ATTEND_SHARED, "the host reserves too little");

// Only the MTP layer has a window. It has no key at position 0.
MR_DEVICE int first_token(const mr_k_attention &a, const mr_k_row &row) {
    return !a.window ? 0 : row.position > a.window ? row.position + 1 - a.window : 1;
}

MR_DEVICE int key_count(const mr_k_attention &a, const mr_k_row &row) {
    return selects(a, row) ? a.index_blocks * MR_INDEX_BLOCK + (row.position + 1) % MR_INDEX_BLOCK
                           : row.position + 1 - first_token(a, row);
}

MR_DEVICE float output_gate(const mr_k_attention &a, size_t index, int head, int column) {
    return sigmoid(a.projected[index * a.projected_stride + (2 * head + 1) * MR_HEAD + column]);
}

MR_DEVICE void store_scores(float *to, const Tile &scores) {
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        store_element(to + tile_row(i) * SCORE_STRIDE + tile_col(i), scores, i);
}

using Slices = uint16_t[KEYS][SLICE_STRIDE];
enum Part { KEY, VALUE };

// Lane i finds the address of token i / 8 of block i % 8 of a tile. Keys past the end read one that exists,
// and are masked.
MR_DEVICE uintptr_t locate(const mr_k_attention &a, const mr_k_row &row, size_t index, int start, int count) {
    int listed = start / MR_INDEX_BLOCK + lane_id() % 8, block = listed;
    if (listed * MR_INDEX_BLOCK >= count)
        block = 0;
    else if (selects(a, row))
        block =
            listed < (int)a.index_blocks ? a.blocks[index * a.index_blocks + listed] : complete_blocks(row);
    int token = imin(first_token(a, row) + block * MR_INDEX_BLOCK + lane_id() / 8, row.position);
    return reinterpret_cast<uintptr_t>(kv_of(a, row, token, block_y()));
}

// The address of a tile's `key`, from the lane that has located it.
MR_DEVICE const uint8_t *kv_at(uintptr_t located, int key) {
    const int source_lane = key % MR_INDEX_BLOCK * 8 + key / MR_INDEX_BLOCK;
    return reinterpret_cast<const uint8_t *>(shuffle((uint32_t)located, source_lane) |
                                             (uintptr_t)shuffle((uint32_t)(located >> 32), source_lane)
                                                 << 32);
}

// Dequantises int8 slices to f16 in place, a line for each lane.
MR_DEVICE void dequantize_slices(Slices &slices, Part part, int slice) {
    static_assert(SLICE == MR_K_INT8_GROUP && KEYS == WARP, "a lane has one scale");
    // A code in the second byte of 32768 adds itself to it. Both products below are exact.
    constexpr uint32_t MAGIC = 0x47000000;
    uint16_t *line = slices[lane_id()];
    const float scale = f16_float(line[SLICE + part * WARPS + slice]), zero = -(32768 + 128) * scale;
    Words4 codes[SLICE / 16];
    MR_UNROLL
    for (int i = 0; i < SLICE / 16; i++)
        codes[i] = load<Words4>(line + 8 * i);
    MR_UNROLL
    for (int octet = 0; octet < SLICE / 8; octet++) {
        auto value = [&](int i) {
            const uint32_t word = codes[octet / 2].v[octet % 2 * 2 + i / 4];
            return fma_f32(bits_float(byte_perm(word, MAGIC, 0x7404 | i % 4 << 4)), scale, zero);
        };
        store(line + 8 * octet, Words4{{pack_f16(value(0), value(1)), pack_f16(value(2), value(3)),
                                        pack_f16(value(4), value(5)), pack_f16(value(6), value(7))}});
    }
}

// A warp's copy of one slice of a tile's keys or values. In int8 the codes fill half of a line, and the
// scales go in its padding.
template <bool INT8>
struct SliceCopy {
    static constexpr int SIZE = INT8 ? 1 : 2,
                         LANES = SLICE * SIZE / 16; // bytes of a value; lanes for a slice
    Slices &to;
    const Part part;
    const int slice;
    Copies<LANES + INT8> copies = {};

    // The key of the lane's copy i, and where that goes.
    static MR_MEMBER int key(int i) { return i < LANES ? i * (WARP / LANES) + lane_id() / LANES : lane_id(); }
    MR_MEMBER uint16_t *target(int i) const {
        return i < LANES ? &to[key(0)][lane_id() % LANES * 8] + i * (WARP / LANES) * SLICE_STRIDE
                         : &to[lane_id()][SLICE];
    }

    // `entry(key, offset)` is an address in the entry of one of the tile's keys.
    template <class Entry>
    MR_MEMBER void start(bool wanted, Entry entry) {
        const int offset = (part * MR_HEAD + slice * SLICE) * SIZE + lane_id() % LANES * 16;
        if (wanted) {
            MR_UNROLL
            for (int i = 0; i < LANES + INT8; i++)
                copies.start(i, target(i), entry(key(i), i < LANES ? offset : 2 * MR_HEAD));
        }
        copy_commit();
    }

    // Afterwards the slice is in f16, for whoever passes a barrier.
    template <int PENDING>
    MR_MEMBER void finish() {
        copies.template finish<PENDING>([&](int i) { return target(i); });
        if (INT8) {
            sync_warp();
            dequantize_slices(to, part, slice);
        }
    }
};

// The warp's part of a tile's scores.
MR_DEVICE void score_tile(AttendShared &shared, const FragmentA (&q)[SLICE / 16]) {
    const int warp = warp_id();
    MR_UNROLL
    for (int half = 0; half < KEYS / 16; half++) {
        Tile scores = {};
        MR_UNROLL
        for (int i = 0; i < SLICE / 16; i++)
            mma_f16(scores, q[i], load_b(&shared.keys[warp][16 * half][16 * i], SLICE_STRIDE));
        store_scores(&shared.scores[warp][0][16 * half], scores);
    }
}

// The online softmax: a running maximum and total. LANES threads share a query, and each has every LANES-th
// run of four keys. The maximum rises only when a score passes it by SLACK, so that the sums seldom need
// rescaling, as in FlashAttention-4.
template <int LANES, int SLACK = 0>
struct Softmax {
    static constexpr int RUNS = KEYS / 4 / LANES;
    const int query = own_query(), first_key = thread_id() % LANES * 4;
    float max_score = LOWEST, total = 0;

    // Eight lanes read shared memory together. If they have two queries, those lie in different banks.
    static MR_MEMBER int own_query() {
        const int i = thread_id() / LANES;
        return LANES == 8 ? i : (i & ~3) | (i & 1) << 1 | (i >> 1 & 1);
    }

    // Computes exp(score - maximum) for a tile, and the factors that rescale the sums so far. Of its first
    // `live` keys, those runs count whose bit is set in `mask`. What a query gathers before the first key
    // that counts, that key's factor of 0 wipes out.
    template <class Shared>
    MR_MEMBER void add_tile(Shared &shared, int live, uint32_t mask = ~0U) {
        float x[RUNS][4], new_max = max_score;
        MR_UNROLL
        for (int run = 0; run < RUNS; run++) {
            const int key = first_key + 4 * LANES * run, left = mask >> key / 4 & 1 ? live - key : 0;
            MR_UNROLL
            for (int part = 0; part < Shared::PARTS; part++) {
                const Floats4 four = load<Floats4>(&shared.scores[part][query][key]);
                MR_UNROLL
                for (int i = 0; i < 4; i++)
                    x[run][i] = part ? x[run][i] + four.v[i] : four.v[i];
            }
            MR_UNROLL
            for (int i = 0; i < 4; i++) {
                x[run][i] = i < left ? x[run][i] : LOWEST;
                new_max = maximum(new_max, x[run][i]);
            }
        }
        MR_UNROLL
        for (int distance = LANES / 2; distance; distance /= 2)
            new_max = maximum(new_max, shuffle_xor(new_max, distance));
        if (SLACK && new_max <= max_score + SLACK)
            new_max = max_score;
        const float factor = fast_exp(max_score - new_max);
        max_score = new_max;
        total *= factor;
        MR_UNROLL
        for (int run = 0; run < RUNS; run++) {
            MR_UNROLL
            for (float &value : x[run]) {
                value = fast_exp(value - max_score);
                total += value;
            }
            store(&shared.weights[query][first_key + 4 * LANES * run],
                  Words2{{pack_f16(x[run][0], x[run][1]), pack_f16(x[run][2], x[run][3])}});
        }
        if (first_key == 0)
            shared.factors[query] = factor;
    }
};

MR_DEVICE void add_values(const AttendShared &shared, Tile (&sums)[SLICE / 16]) {
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        float rescale = shared.factors[tile_row(i)];
        MR_UNROLL
        for (Tile &tile : sums)
            tile.v[i] *= rescale;
    }
    MR_UNROLL
    for (int half = 0; half < KEYS / 16; half++) {
        FragmentA weights = load_a(&shared.weights[0][16 * half], KEY_STRIDE);
        MR_UNROLL
        for (int i = 0; i < SLICE / 16; i++)
            mma_f16(sums[i], weights,
                    load_b_transposed(&shared.values[warp_id()][16 * half][16 * i], SLICE_STRIDE));
    }
}

// Writes a split's partial result in decode, and the gated output in prefill.
MR_DEVICE void write_sums(const mr_k_attention &a, size_t index, AttendShared &shared,
                          const Softmax<8> &softmax, const Tile (&sums)[SLICE / 16]) {
    const int queries = a.heads / a.kv_heads, first_head = block_y() * queries;
    const float total = warp_reduce_sum<8>(softmax.total);
    auto partial = [&](int own) {
        return a.partial + ((index * a.heads + first_head + own) * a.splits + block_z()) * MR_K_PARTIAL;
    };
    if (a.partial && softmax.first_key == 0 && softmax.query < queries)
        store(partial(softmax.query) + MR_HEAD, Floats2{{softmax.max_score, total}});
    sync_threads();
    if (softmax.first_key == 0)
        shared.factors[softmax.query] = reciprocal(total);
    sync_threads();
    MR_UNROLL
    for (int i = 0; i < 8 * (SLICE / 16); i++) {
        int own = tile_row(i % 8), column = warp_id() * SLICE + i / 8 * 16 + tile_col(i % 8);
        float sum = sums[i / 8].v[i % 8];
        if (own < queries && a.partial)
            partial(own)[column] = sum;
        else if (own < queries)
            a.x16[(index * a.heads + first_head + own) * MR_HEAD + column] = (uint16_t)pack_x16(
                sum * shared.factors[own] * output_gate(a, index, first_head + own, column), 0);
    }
}

// Block (x, y, z) takes row x, KV head y, and tiles z, z + splits ... The next keys arrive during the softmax
// and the values' MMA, and the next values during the scores.
template <bool INT8>
MR_DEVICE void attention(const mr_k_attention &a) {
    const size_t index = a.first_row + block_x();
    const int warp = warp_id(), lane = lane_id(), queries = a.heads / a.kv_heads;
    const mr_k_row row = a.rows[index];
    const int count = key_count(a, row), first = block_z() * KEYS, step = a.splits * KEYS;
    if (first >= count)
        return;
    AttendShared &shared = *reinterpret_cast<AttendShared *>(shared_memory());
    SliceCopy<INT8> keys{shared.keys[warp], KEY, warp}, values{shared.values[warp], VALUE, warp};

    // The queries pass through the values' buffer on their way to registers.
    Copies<4> own;
    auto line = [&](int i) { return &values.to[4 * i + lane / 8][lane % 8 * 8]; };
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        const int head = block_y() * queries + imin(4 * i + lane / 8, queries - 1);
        own.start(i, line(i), a.queries + (index * a.heads + head) * MR_HEAD + warp * SLICE + lane % 8 * 8);
    }
    copy_commit();
    uintptr_t located = locate(a, row, index, first, count);
    auto entry = [&](int key, int offset) { return kv_at(located, key) + offset; };
    keys.start(true, entry);
    own.finish<1>(line);
    sync_warp();
    FragmentA q[SLICE / 16];
    MR_UNROLL
    for (int i = 0; i < SLICE / 16; i++)
        q[i] = load_a(&values.to[0][16 * i], SLICE_STRIDE);
    sync_warp();
    values.start(true, entry);

    Tile sums[SLICE / 16] = {};
    Softmax<8> softmax;
    MR_NO_UNROLL
    for (int start = first; start < count; start += step) {
        const bool more = start + step < count;
        located = locate(a, row, index, start + step, count);
        keys.template finish<1>();
        sync_warp();
        score_tile(shared, q);
        sync_threads();
        keys.start(more, entry);
        softmax.add_tile(shared, count - start);
        values.template finish<1>();
        sync_threads();
        add_values(shared, sums);
        sync_warp();
        values.start(more, entry);
    }
    write_sums(a, index, shared, softmax, sums);
}

MR_KERNEL(attention_f16, MR_K_ATTEND_THREADS, MR_MIN_BLOCKS(4, 48), mr_k_attention) {
    attention<false>(a);
}
MR_KERNEL(attention_int8, MR_K_ATTEND_THREADS, MR_MIN_BLOCKS(4, 48), mr_k_attention) {
    attention<true>(a);
}

// ---- Dense prefill ----

// A block takes QUERIES of a segment's queries for KV head y, counted row after row, so that each tile of
// keys and values is read once for all of them. Half of its warps fetch keys and half values. For the scores
// a warp has 16 queries and half of their columns; for the sums, all queries and 32 columns.
constexpr int QUERIES = MR_K_DENSE_QUERIES, DEPTH = MR_HEAD / 2, SPAN = 32;
static_assert(MR_K_DENSE_THREADS == 2 * WARPS * WARP && QUERIES == 16 * WARPS,
              "the warps share out the work");

struct DenseShared {
    static constexpr int PARTS = MR_HEAD / DEPTH;
    Slices kv[2][WARPS]; // by Part and slice
    float scores[PARTS][QUERIES][SCORE_STRIDE];
    uint16_t weights[QUERIES][KEY_STRIDE];
    float factors[QUERIES];
    int tokens[QUERIES]; // that each query sees; here they take no registers
};
static_assert(sizeof(DenseShared) <= MR_K_DENSE_SHARED, "the host reserves too little");

// The block's queries. Those past the segment's end repeat its last.
struct Queries {
    const mr_k_attention &a;
    const int group = a.heads / a.kv_heads, total = a.row_count * group;
    const int first = (grid_x() - 1 - block_x()) * QUERIES; // the longest blocks start first

    MR_MEMBER bool exists(int query) const { return first + query < total; }
    MR_MEMBER int depth(int query) const { return imin(first + query, total - 1) / group; } // in the segment
    MR_MEMBER size_t index(int query) const { return a.first_row + depth(query); }
    MR_MEMBER int head(int query) const { return block_y() * group + imin(first + query, total - 1) % group; }
    MR_MEMBER size_t offset(int query) const { return (index(query) * a.heads + head(query)) * MR_HEAD; }
};

// The warp's queries pass through its KV buffer on their way to registers.
MR_DEVICE void load_queries(const Queries &queries, Slices &buffer, FragmentA (&q)[DEPTH / 16]) {
    constexpr int COPIES = KEYS / 4;
    const int lane = lane_id();
    Copies<COPIES> copies;
    auto target = [&](int i) { return &buffer[4 * i + lane / 8][lane % 8 * 8]; };
    MR_UNROLL
    for (int i = 0; i < COPIES; i++)
        copies.start(i, target(i),
                     queries.a.queries + queries.offset(warp_id() / 2 * 16 + i % 4 * 4 + lane / 8) +
                         warp_id() % 2 * DEPTH + i / 4 * SLICE + lane % 8 * 8);
    copy_commit();
    copies.finish<0>(target);
    sync_warp();
    MR_UNROLL
    for (int i = 0; i < DEPTH / 16; i++)
        q[i] = load_a(&buffer[16 * i / SLICE * 16][16 * i % SLICE], SLICE_STRIDE);
    sync_warp();
}

MR_DEVICE void score_tile(DenseShared &shared, const FragmentA (&q)[DEPTH / 16]) {
    const int part = warp_id() % 2, first = warp_id() / 2 * 16;
    const Slices *keys = shared.kv[KEY] + part * (DEPTH / SLICE);
    MR_UNROLL
    for (int half = 0; half < KEYS / 16; half++) {
        Tile scores = {};
        MR_UNROLL
        for (int i = 0; i < DEPTH / 16; i++)
            mma_f16(scores, q[i], load_b(&keys[16 * i / SLICE][16 * half][16 * i % SLICE], SLICE_STRIDE));
        store_scores(&shared.scores[part][first][16 * half], scores);
    }
}

MR_DEVICE void add_values(const DenseShared &shared, Tile (&sums)[QUERIES / 16][SPAN / 16]) {
    const int column = warp_id() * SPAN;
    static_assert(QUERIES == 2 * WARP, "a lane looks at two factors");
    if (warp_ballot(shared.factors[lane_id()] != 1 || shared.factors[WARP + lane_id()] != 1)) {
        MR_UNROLL
        for (int i = 0; i < 8 * (QUERIES / 16); i++) {
            const float rescale = shared.factors[i / 8 * 16 + tile_row(i % 8)];
            MR_UNROLL
            for (Tile &tile : sums[i / 8])
                tile.v[i % 8] *= rescale;
        }
    }
    MR_UNROLL
    for (int half = 0; half < KEYS / 16; half++) {
        schedule_barrier();
        const uint16_t *from = &shared.kv[VALUE][column / SLICE][16 * half][column % SLICE];
        const FragmentB values[] = {load_b_transposed(from, SLICE_STRIDE),
                                    load_b_transposed(from + 16, SLICE_STRIDE)};
        MR_UNROLL
        for (int i = 0; i < QUERIES / 16; i++) {
            const FragmentA weights = load_a(&shared.weights[16 * i][16 * half], KEY_STRIDE);
            mma_f16(sums[i][0], weights, values[0]);
            mma_f16(sums[i][1], weights, values[1]);
        }
    }
}

// 16 queries at a time pass through the KV buffers, so that each thread then has neighbouring columns. A
// query's first score is now 1 / its total.
MR_DEVICE void write_sums(const Queries &queries, DenseShared &shared,
                          const Tile (&sums)[QUERIES / 16][SPAN / 16]) {
    constexpr int STRIDE = MR_HEAD + 8;
    const mr_k_attention &a = queries.a;
    float *lines = reinterpret_cast<float *>(shared.kv);
    MR_UNROLL
    for (int round = 0; round < QUERIES / 16; round++) {
        MR_UNROLL
        for (int i = 0; i < 8 * (SPAN / 16); i++)
            lines[tile_row(i % 8) * STRIDE + warp_id() * SPAN + i / 8 * 16 + tile_col(i % 8)] =
                sums[round][i / 8].v[i % 8];
        sync_threads();
        MR_NO_UNROLL
        for (int line = warp_id(); line < 16 && queries.exists(16 * round + line); line += 2 * WARPS) {
            const int query = 16 * round + line, column = 8 * lane_id();
            float x[8];
            load_floats(lines + line * STRIDE + column, x);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                x[i] *= shared.scores[0][query][0] *
                        output_gate(a, queries.index(query), queries.head(query), column + i);
            store_x16(a.x16 + queries.offset(query) + column, x);
        }
        sync_threads();
    }
}

// A bit for each of the indexer's blocks in the tile from `start` on: whether row `index`, which has
// `tokens`, attends to it.
MR_DEVICE uint32_t tile_mask(const mr_k_attention &a, uint32_t index, int tokens, int start) {
    static_assert(MR_INDEX_BLOCK == 4 && KEYS == 32, "a tile has a byte of the mask");
    if (!a.index_heads || tokens < (int)(a.index_blocks + 1) * MR_INDEX_BLOCK)
        return ~0U;
    return reinterpret_cast<const uint8_t *>(a.masks)[4 * index * a.mask_words + start / KEYS];
}

template <bool INT8>
MR_DEVICE void attention_dense(const mr_k_attention &a) {
    DenseShared &shared = *reinterpret_cast<DenseShared *>(shared_memory());
    const Queries queries{a};
    // After a shuffle the compiler knows that the lanes agree, and keeps what follows out of their registers.
    const int warp = shuffle(warp_id(), 0), slice = warp % WARPS;
    const Part part = warp < WARPS ? KEY : VALUE;
    SliceCopy<INT8> own{shared.kv[part][slice], part, slice};
    const mr_k_row last = a.rows[queries.index(QUERIES - 1)];
    const int count = last.position + 1;
    // A tile lies within a page. Keys past the end read the last, and are masked.
    auto request = [&](int start) {
        const uint8_t *tile = kv_of(a, last, start < count ? start : 0, block_y());
        own.start(start < count, [&](int key, uint32_t offset) {
            return tile + (imin(key, count - 1 - start) * a.kv_heads * a.kv_bytes + offset);
        });
    };

    FragmentA q[DEPTH / 16];
    load_queries(queries, own.to, q);
    if (part == KEY)
        request(0);
    constexpr int LANES = MR_K_DENSE_THREADS / QUERIES;
    Softmax<LANES, 5> softmax; // weights stay below 150
    const int before = count - queries.depth(QUERIES - 1);
    if (softmax.first_key == 0)
        shared.tokens[softmax.query] = before + queries.depth(softmax.query);
    Tile sums[QUERIES / 16][SPAN / 16] = {};
    MR_NO_UNROLL
    for (int start = 0; start < count; start += KEYS) {
        if (part == KEY)
            own.template finish<0>();
        sync_threads();
        if (part == VALUE)
            request(start);
        score_tile(shared, q);
        const int tokens = shared.tokens[softmax.query];
        const uint32_t mask = tile_mask(a, a.first_row + tokens - before, tokens, start);
        sync_threads();
        if (part == KEY)
            request(start + KEYS);
        softmax.add_tile(shared, tokens - start, mask);
        if (part == VALUE)
            own.template finish<0>();
        sync_threads();
        add_values(shared, sums);
    }
    shared.scores[0][softmax.query][softmax.first_key] = reciprocal(warp_reduce_sum<LANES>(softmax.total));
    sync_threads();
    write_sums(queries, shared, sums);
}

MR_KERNEL(attention_dense_f16, MR_K_DENSE_THREADS, MR_MIN_BLOCKS(2, 62), mr_k_attention) {
    attention_dense<false>(a);
}
MR_KERNEL(attention_dense_int8, MR_K_DENSE_THREADS, 1, mr_k_attention) {
    attention_dense<true>(a);
}

// ---- Merging the splits of decode ----

// out = sum(f[i] partial[i]) / sum(f[i] total[i]) over the splits i, with f[i] = exp(max[i] - the overall
// max), then the gate. Block (x, y) takes head x of row y, and a thread one column.
MR_KERNEL(attention_merge, MR_HEAD, 2, mr_k_attention) {
    const int head = block_x(), index = block_y();
    const int splits = imin(MR_K_ATTEND_SPLITS, (key_count(a, a.rows[index]) + KEYS - 1) / KEYS);
    const float *partial = a.partial + (index * a.heads + head) * MR_K_ATTEND_SPLITS * MR_K_PARTIAL;
    const float gate = output_gate(a, index, head, thread_id());
    float values[MR_K_ATTEND_SPLITS], max_score = LOWEST;
    Floats2 stats[MR_K_ATTEND_SPLITS];
    MR_UNROLL
    for (int i = 0; i < MR_K_ATTEND_SPLITS; i++) {
        values[i] = i < splits ? partial[i * MR_K_PARTIAL + thread_id()] : 0;
        stats[i] = i < splits ? load<Floats2>(partial + i * MR_K_PARTIAL + MR_HEAD) : Floats2{{LOWEST, 0}};
    }
    MR_UNROLL
    for (const Floats2 &split : stats)
        max_score = maximum(max_score, split.v[0]);
    float sum = 0, total = 0;
    MR_UNROLL
    for (int i = 0; i < MR_K_ATTEND_SPLITS; i++) {
        float factor = fast_exp(stats[i].v[0] - max_score);
        sum = fma_f32(values[i], factor, sum);
        total = fma_f32(stats[i].v[1], factor, total);
    }
    const float out[1] = {sum * reciprocal(total) * gate};
    store_activations(a.out, index * a.out.stride + head * MR_HEAD + thread_id(), out);
}
