// The vision encoder (a ViT), apart from its GEMMs: residual adds and LayerNorm, GELU, 2D RoPE, and
// bidirectional attention. vision_args.h has the shapes.
#include "common.h"
#include "vision_args.h"

constexpr int THREADS = MR_K_VISION_THREADS, WARPS = THREADS / WARP, HEAD = MR_K_VISION_HEAD;

// x += y + bias, then LayerNorm. A warp takes a row, and each lane reads again only what it has written.
MR_KERNEL(vision_add, THREADS, 4, mr_k_vision_add) {
    const size_t row = block_x() * WARPS + warp_id();
    if (row >= a.rows)
        return;
    const int width = a.width;
    float *x = a.x + row * width, sum = 0, squares = 0;
    for (int i = lane_id(); i < width; i += WARP) {
        float value = x[i];
        if (a.y)
            x[i] = value += a.y[row * padded(width) + i] + a.bias[i];
        sum += value;
    }
    if (!a.normed)
        return;
    const float mean = warp_reduce_sum(sum) * reciprocal((float)width);
    for (int i = lane_id(); i < width; i += WARP)
        squares = fma_f32(x[i] - mean, x[i] - mean, squares);
    const float scale = inverse_rms(warp_reduce_sum(squares), width, a.epsilon);
    for (int i = lane_id(); i < (int)a.normed_stride; i += WARP)
        a.normed[row * a.normed_stride + i] = (uint16_t)pack_x16(
            i < width ? fma_f32((x[i] - mean) * scale, a.norm_scale[i], a.norm_bias[i]) : 0, 0);
}

// The standard normal CDF, to 1e-7: formula 7.1.26 of Abramowitz and Stegun.
MR_DEVICE float normal_cdf(float x) {
    const float z = absolute(x) * 0.70710678f, t = reciprocal(fma_f32(0.3275911f, z, 1));
    const float series =
        fma_f32(fma_f32(fma_f32(fma_f32(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f),
                t, 0.254829592f);
    const float tail = 0.5f * series * t * fast_exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

// gelu(y + bias). A thread takes an octet of row x.
MR_KERNEL(vision_gelu, THREADS, 4, mr_k_vision_gelu) {
    const int first = 8 * (block_y() * THREADS + thread_id()), stride = padded(a.width);
    if (first >= stride)
        return;
    const size_t at = (size_t)block_x() * stride + first;
    float values[8];
    load_floats(a.y + at, values);
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        const float x = first + i < (int)a.width ? values[i] + a.bias[first + i] : 0;
        values[i] = x * (a.exact ? normal_cdf(x) : sigmoid(1.5957691216f * fma_f32(0.044715f * x * x, x, x)));
    }
    store_x16(a.out + at, values);
}

MR_DEVICE float clamp_to_f16(float x) {
    return x > 65504 ? 65504 : x < -65504 ? -65504 : x;
}

// Adds the bias, splits q, k and v into f16 heads, and applies 2D RoPE to q and k: half of the pairs rotate
// by the patch's row, and half by its column. q is also scaled by 1 / sqrt(head). A block takes a patch, and
// a thread two neighbouring values at a time.
MR_KERNEL(vision_rope, THREADS, 4, mr_k_vision_attention) {
    const int patch = block_x(), size = a.head, half = size / 2, quarter = size / 4, heads = a.heads;
    const int row = patch / 4 / a.columns * 2 + patch / 2 % 2, column = patch / 4 % a.columns * 2 + patch % 2;
    const float *y = a.y + (size_t)patch * padded(3 * heads * size);
    MR_NO_UNROLL
    for (int at = 2 * thread_id(); at < 3 * heads * HEAD; at += 2 * THREADS) {
        const int head = at / HEAD, first = at % HEAD;
        auto read = [&](int i) { return y[head * size + i] + a.bias[head * size + i]; };
        auto value = [&](int i) {
            if (head >= 2 * heads)
                return read(i);
            const int pair = i < half ? i : i - half;
            const Floats2 angle = load<Floats2>(
                a.rope + (pair < quarter ? row * half + 2 * pair : column * half + 2 * (pair - quarter)));
            const float rotated =
                fma_f32(read(i), angle.v[0], (i < half ? -read(i + half) : read(pair)) * angle.v[1]);
            return head < heads ? rotated * fast_rsqrt((float)size) : rotated;
        };
        store(a.parts + ((size_t)head * a.patches + patch) * HEAD + first,
              first < size ? pack_f16(clamp_to_f16(value(first)), clamp_to_f16(value(first + 1))) : 0u);
    }
}

// ---- Attention ----

constexpr int KEYS = 32, QUERIES = MR_K_VISION_QUERIES, LINE = HEAD + 8, WEIGHT_LINE = KEYS + 8,
              SLICES = HEAD / 16;

struct VisionShared {
    uint16_t lines[2][2 * KEYS][LINE]; // two stages of keys and then values; at first, the queries
    uint16_t weights[QUERIES][WEIGHT_LINE];
};
static_assert(sizeof(VisionShared) <= MR_K_VISION_SHARED && QUERIES == 4 * KEYS && QUERIES == 16 * WARPS,
              "a warp has a tile of queries");

// Starts copying RUNS runs of COUNT patches from `first` on, of head `head` and of the same in the parts that
// follow. Past the last patch it copies that one.
template <int RUNS, int COUNT>
MR_DEVICE void fetch_heads(const mr_k_vision_attention &a, uint16_t *to, int head, int first) {
    constexpr int VECTORS = HEAD / 8;
    MR_NO_UNROLL
    for (int item = thread_id(); item < RUNS * COUNT * VECTORS; item += THREADS) {
        const int line = item / VECTORS, offset = item % VECTORS * 8;
        const size_t from =
            (head + line / COUNT * a.heads) * a.patches + imin(first + line % COUNT, a.patches - 1);
        copy_async(to + line * LINE + offset, a.parts + from * HEAD + offset);
    }
    copy_commit();
}

// Elements i and row_slot(i) of a tile are in the same row, which is spread over row_lanes() lanes.
MR_DEVICE int row_slot(int i) {
    return TILE_PAIRS ? i & 2 : i;
}
MR_DEVICE int row_lanes() {
    return TILE_PAIRS ? 4 : 16;
}

// The online softmax of a warp's 16 queries. Each lane sums its own part of a row's total.
struct VisionSoftmax {
    float maxima[8] = {LOWEST, LOWEST, LOWEST, LOWEST, LOWEST, LOWEST, LOWEST, LOWEST}, totals[8] = {};

    // Turns scores into weights, and rescales the sums so far.
    MR_MEMBER void add(Tile (&scores)[KEYS / 16], Tile (&sums)[SLICES]) {
        float new_maxima[8], factors[8] = {};
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            new_maxima[i] = maxima[i];
        MR_UNROLL
        for (int i = 0; i < KEYS / 2; i++)
            new_maxima[row_slot(i % 8)] = maximum(new_maxima[row_slot(i % 8)], scores[i / 8].v[i % 8]);
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            if (row_slot(i) != i)
                continue;
            MR_UNROLL
            for (int mask = row_lanes() / 2; mask; mask /= 2)
                new_maxima[i] = maximum(new_maxima[i], shuffle_xor(new_maxima[i], mask));
            factors[i] = fast_exp(maxima[i] - new_maxima[i]);
            maxima[i] = new_maxima[i];
            totals[i] *= factors[i];
        }
        MR_UNROLL
        for (int i = 0; i < KEYS / 2; i++) {
            float &score = scores[i / 8].v[i % 8];
            score = fast_exp(score - maxima[row_slot(i % 8)]);
            totals[row_slot(i % 8)] += score;
        }
        MR_UNROLL
        for (int i = 0; i < 8 * SLICES; i++)
            sums[i / 8].v[i % 8] *= factors[row_slot(i % 8)];
    }

    // Leaves the reciprocals of the rows' totals.
    MR_MEMBER void finish() {
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            if (row_slot(i) == i)
                totals[i] =
                    reciprocal(TILE_PAIRS ? warp_reduce_sum<4>(totals[i]) : warp_reduce_sum<16>(totals[i]));
    }
};

MR_DEVICE void store_weights(uint16_t *to, const Tile &tile) {
    MR_UNROLL
    for (int i = 0; i < 8; i += 2) {
        const uint32_t pair = pack_f16(tile.v[i], tile.v[i + 1]);
        uint16_t *first = to + tile_row(i) * WEIGHT_LINE + tile_col(i);
        if (TILE_PAIRS) {
            store(first, pair);
        } else {
            *first = (uint16_t)pair;
            to[tile_row(i + 1) * WEIGHT_LINE + tile_col(i + 1)] = (uint16_t)(pair >> 16);
        }
    }
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define VISION_BLOCKS 1 // copies pass through registers there, and two blocks would spill
#else
#define VISION_BLOCKS 2
#endif

// Flash attention without a mask: softmax(q k^T) v. A block takes QUERIES queries of head y, and a warp 16 of
// them. The next tile of keys and values arrives while one is used.
MR_KERNEL(vision_attention, THREADS, VISION_BLOCKS, mr_k_vision_attention) {
    VisionShared &shared = *reinterpret_cast<VisionShared *>(shared_memory());
    const int patches = a.patches, first = a.first_query + block_x() * QUERIES;
    uint16_t *lines = &shared.lines[0][0][0], *weights = shared.weights[16 * warp_id()];
    auto fetch = [&](int key) {
        fetch_heads<2, KEYS>(a, shared.lines[key / KEYS % 2][0], a.heads + block_y(), key);
    };

    fetch_heads<1, QUERIES>(a, lines, block_y(), first);
    copy_wait<0>();
    sync_threads();
    FragmentA q[SLICES];
    MR_UNROLL
    for (int i = 0; i < SLICES; i++)
        q[i] = load_a(lines + 16 * warp_id() * LINE + 16 * i, LINE);
    sync_threads();
    fetch(0);

    Tile sums[SLICES] = {};
    VisionSoftmax softmax;
    MR_NO_UNROLL
    for (int key = 0; key < patches; key += KEYS) {
        copy_wait<0>();
        sync_threads();
        if (key + KEYS < patches)
            fetch(key + KEYS);
        const uint16_t *keys = shared.lines[key / KEYS % 2][0], *values = keys + KEYS * LINE;
        Tile scores[KEYS / 16] = {};
        MR_UNROLL
        for (int i = 0; i < KEYS / 16 * SLICES; i++)
            mma_f16(scores[i % 2], q[i / 2], load_b(keys + i % 2 * 16 * LINE + i / 2 * 16, LINE));
        MR_UNROLL
        for (int i = 0; i < KEYS / 2; i++)
            if (key + i / 8 * 16 + tile_col(i % 8) >= patches)
                scores[i / 8].v[i % 8] = LOWEST;
        softmax.add(scores, sums);
        store_weights(weights, scores[0]);
        store_weights(weights + 16, scores[1]);
        sync_warp();
        MR_UNROLL
        for (int half = 0; half < KEYS / 16; half++) {
            const FragmentA own = load_a(weights + 16 * half, WEIGHT_LINE);
            MR_UNROLL
            for (int i = 0; i < SLICES; i++)
                mma_f16(sums[i], own, load_b_transposed(values + 16 * half * LINE + 16 * i, LINE));
        }
    }

    softmax.finish();
    uint16_t *out = a.out + block_y() * a.head;
    MR_UNROLL
    for (int i = 0; i < 8 * SLICES; i += 2) {
        auto result = [&](int j) { return sums[i / 8].v[j] * softmax.totals[row_slot(j)]; };
        store_tile_pair(i % 8, pack_x16(result(i % 8), result(i % 8 + 1)), [&](int j) {
            const int query = first + 16 * warp_id() + tile_row(j), column = i / 8 * 16 + tile_col(j);
            return query < patches && column < (int)a.head
                       ? out + (size_t)query * padded(a.heads * a.head) + column
                       : nullptr;
        });
    }
}
