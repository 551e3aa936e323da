// Gated DeltaNet in prefill: the recurrence of delta_net.h in its chunked form (Yang, Kautz and Hatamizadeh,
// "Gated Delta Networks"), on tensor cores. The rows of Q, K and V are a chunk's 32 tokens, S is the state
// before it, g[i] is the sum of the log decays up to token i, and G[i][j] = exp(g[i] - g[j]) for j <= i:
//
//   T = G * ((I + diag(beta) strictly_lower(K K^T))^-1 diag(beta))      [32][32]
//   P = G * (Q K^T)                                                     [32][32]
//   D = T (V - exp(g) K S)                                              the tokens' deltas
//   O = exp(g) Q S + P D
//   S = exp(g[31]) S + K^T (exp(g[31] - g) D)
//
// delta_prepare makes all that does not depend on S, for all chunks at once, and delta_scan then takes them
// in turn. Operands are f16; S and all sums are f32. A launch takes one segment, whose last chunk is padded
// with tokens that change nothing.
#include "delta_net.h"
#include "tiles.h"

constexpr int HEAD = MR_DELTA_HEAD, BACK = MR_CONV_TAPS - 1, CHUNK = MR_K_DELTA_CHUNK, HALVES = CHUNK / 16;
constexpr int THREADS = MR_K_BLOCK_THREADS, WARPS = THREADS / WARP;
constexpr int HEAD_STRIDE = HEAD + 8, CHUNK_STRIDE = CHUNK + 8;
static_assert(CHUNK == WARP && HEAD == 16 * WARPS, "a lane has a token, and a warp 16 columns");

enum { Q, K };
enum { T, P };
enum { SINCE_START, UNTIL_END };

// What delta_prepare leaves of a chunk: one of these for each key head, then one for each value head.
struct KeyChunk {
    uint16_t lines[2][CHUNK][HEAD]; // Q and K, both of length 1
};
struct ValueChunk {
    Words4 values[WARPS][HALVES][WARP]; // the tiles of V^T, as the scan's lanes hold them
    uint16_t squares[2][CHUNK][CHUNK];  // T and P
    float decays[2][CHUNK];             // exp(g) and exp(g[31] - g)
};
static_assert(sizeof(KeyChunk) == MR_K_KEY_CHUNK_BYTES && sizeof(ValueChunk) == MR_K_VALUE_CHUNK_BYTES,
              "the host allocates these");

MR_DEVICE KeyChunk *key_chunks(const mr_k_delta &a, int chunk) {
    return reinterpret_cast<KeyChunk *>(
        a.chunks + chunk * (a.key_heads * sizeof(KeyChunk) + a.value_heads * sizeof(ValueChunk)));
}
MR_DEVICE ValueChunk *value_chunks(const mr_k_delta &a, int chunk) {
    return reinterpret_cast<ValueChunk *>(key_chunks(a, chunk) + a.key_heads);
}

// ---- Preparing the chunks ----

struct PrepareShared {
    uint16_t lines[2][CHUNK][HEAD_STRIDE]; // Q and K, or the V of two heads
    float products[2][CHUNK][CHUNK + 4];   // Q K^T and K K^T
};
static_assert(sizeof(PrepareShared) <= MR_K_PREPARE_SHARED, "the host reserves too little");

constexpr int RUN = 2 * CHUNK / WARPS; // tokens that a warp convolves

// The convolution of one head's channels, four to a lane, at the segment's tokens from `first` on. The warp
// that has the last token saves the history.
MR_DEVICE void convolve(const mr_k_delta &a, int head, int first, Floats4 (&out)[RUN]) {
    const int channel = head * HEAD + 4 * lane_id(), last = a.row_count - 1;
    auto history_at = [&](int token) {
        const int row = a.first_row + token;
        return History<BACK>(a.rows[row], a.history, projected_row(a, row), a.projected_stride);
    };
    Floats4 x[BACK + RUN], taps[4];
    MR_UNROLL
    for (int i = BACK + RUN - 1; i >= 0; i--) {
        const float *from = i < BACK && first == 0
                                ? history_at(0).at(BACK - i)
                                : projected_row(a, a.first_row + imin(first + i - BACK, last));
        x[i] = load<Floats4>(from + channel);
    }
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        taps[i] = load<Floats4>(a.conv + MR_CONV_TAPS * (channel + i));
    MR_UNROLL
    for (int i = 0; i < 4 * RUN; i++) {
        float sum = 0;
        MR_UNROLL
        for (int tap = 0; tap < MR_CONV_TAPS; tap++)
            sum = fma_f32(taps[i % 4].v[tap], x[i / 4 + tap].v[i % 4], sum);
        out[i / 4].v[i % 4] = silu(sum);
    }
    if (first <= last && last < first + RUN) {
        const History<BACK> history = history_at(last);
        MR_UNROLL
        for (int back = 0; back < BACK; back++)
            x[back] = load<Floats4>(history.at(back) + channel);
        MR_UNROLL
        for (int back = 0; back < BACK; back++)
            store(history.next(back) + channel, x[back]);
    }
}

MR_DEVICE Words2 pack_scaled(const Floats4 &x, float scale) {
    return {{pack_f16(x.v[0] * scale, x.v[1] * scale), pack_f16(x.v[2] * scale, x.v[3] * scale)}};
}

// A warp makes T, P and the decays of one value head. Lane j has token j's gates, and finds column j of the
// inverse by forward substitution.
MR_DEVICE void solve(const mr_k_delta &a, const PrepareShared &shared, int head) {
    // A steeper decay leaves nothing either, and would cost the differences of g their precision.
    constexpr float STEEPEST = -30;
    const int lane = lane_id(), token = block_x() * CHUNK + lane;
    const bool exists = token < (int)a.row_count;
    const DeltaGates gates = delta_gates(a, a.first_row + (exists ? token : 0), head);
    const float beta = exists ? gates.beta : 0;
    float g = !exists ? 0 : gates.log_decay < STEEPEST ? STEEPEST : gates.log_decay;
    auto of_lane = [](float value, int source) { return bits_float(shuffle(float_bits(value), source)); };
    MR_UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        const float earlier = of_lane(g, (lane - distance) & (WARP - 1));
        g += lane >= distance ? earlier : 0;
    }
    ValueChunk &out = value_chunks(a, block_x())[head];
    out.decays[SINCE_START][lane] = fast_exp(g);
    out.decays[UNTIL_END][lane] = fast_exp(of_lane(g, CHUNK - 1) - g);

    float column[CHUNK];
    MR_UNROLL
    for (int i = 0; i < CHUNK; i++) {
        float sums[2] = {i == lane ? 1.0f : 0.0f, 0};
        MR_UNROLL
        for (int quad = 0; quad < CHUNK; quad += 4) {
            const Floats4 products = quad < i ? load<Floats4>(&shared.products[K][i][quad]) : Floats4{};
            MR_UNROLL
            for (int j = 0; j < 4; j++)
                if (quad + j < i)
                    sums[j % 2] = fma_f32(-products.v[j], column[quad + j], sums[j % 2]);
        }
        column[i] = of_lane(beta, i) * (sums[0] + sums[1]);
        const float difference = of_lane(g, i) - g, decay = lane <= i ? fast_exp(difference) : 0;
        const uint32_t pair = pack_f16(decay * column[i], decay * shared.products[Q][i][lane]);
        out.squares[T][i][lane] = (uint16_t)pair;
        out.squares[P][i][lane] = (uint16_t)(pair >> 16);
        schedule_barrier();
    }
}

MR_DEVICE void prepare_keys(const mr_k_delta &a, PrepareShared &shared, int part, int line,
                            const Floats4 (&x)[RUN]) {
    KeyChunk &out = key_chunks(a, block_x())[block_y()];
    MR_UNROLL
    for (int i = 0; i < RUN; i++) {
        const Words2 four = pack_scaled(x[i], fast_rsqrt(warp_dot(x[i], x[i]) + a.epsilon));
        store(&shared.lines[part][line + i][4 * lane_id()], four);
        store(&out.lines[part][line + i][4 * lane_id()], four);
    }
    sync_threads();

    const int row = warp_id() / 2 % 2 * 16, column = warp_id() % 2 * 16;
    Tile products = {};
    MR_UNROLL
    for (int at = 0; at < HEAD; at += 16)
        mma_f16(products, load_a(&shared.lines[part][row][at], HEAD_STRIDE),
                load_b(&shared.lines[K][column][at], HEAD_STRIDE));
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        shared.products[part][row + tile_row(i)][column + tile_col(i)] = products.v[i];
    sync_threads();

    // Successive blocks start with other warps, which spreads this work over a multiprocessor's schedulers.
    const int turn = (warp_id() + block_x()) % WARPS;
    MR_NO_UNROLL
    for (uint32_t head = block_y() + turn * a.key_heads; head < a.value_heads; head += WARPS * a.key_heads)
        solve(a, shared, head);
}

MR_DEVICE void prepare_values(const mr_k_delta &a, PrepareShared &shared, int first_head, int part, int line,
                              const Floats4 (&x)[RUN]) {
    MR_UNROLL
    for (int i = 0; i < RUN; i++)
        store(&shared.lines[part][line + i][4 * lane_id()], pack_scaled(x[i], 1));
    sync_threads();
    MR_UNROLL
    for (int tile = 0; tile < 2 * HALVES; tile++) {
        const int which = tile / HALVES, half = tile % HALVES;
        auto value = [&](int i) -> uint32_t {
            return shared.lines[which][16 * half + tile_col(i)][16 * warp_id() + tile_row(i)];
        };
        if (first_head + which < (int)a.value_heads)
            value_chunks(a, block_x())[first_head + which].values[warp_id()][half][lane_id()] = {
                {value(0) | value(1) << 16, value(2) | value(3) << 16, value(4) | value(5) << 16,
                 value(6) | value(7) << 16}};
    }
}

// Block (x, y) takes chunk x of key head y, or, after the key heads, of two value heads. Half of its warps
// convolve each of the two. Only a data-centre GPU is asked for three blocks at once: sm_120 would spill.
MR_KERNEL(delta_prepare, THREADS, MR_MIN_BLOCKS(3, 48), mr_k_delta) {
    PrepareShared &shared = *reinterpret_cast<PrepareShared *>(shared_memory());
    const int part = warp_id() / (WARPS / 2), line = warp_id() % (WARPS / 2) * RUN;
    const int key_heads = a.key_heads, value_head = 2 * (block_y() - key_heads);
    const int head = value_head < 0 ? part * key_heads + block_y() : 2 * key_heads + value_head + part;
    Floats4 x[RUN] = {};
    if (head < 2 * key_heads + (int)a.value_heads)
        convolve(a, head, block_x() * CHUNK + line, x);
    if (value_head < 0)
        prepare_keys(a, shared, part, line, x);
    else
        prepare_values(a, shared, value_head, part, line, x);
}

// ---- The scan ----

struct ScanShared {
    uint16_t lines[2][CHUNK][HEAD_STRIDE];
    uint16_t squares[2][CHUNK][CHUNK_STRIDE];
    float decays[2][CHUNK];
    float outputs[CHUNK][HEAD + 4], norm[HEAD];
    TileScratch scratch[WARPS];
};
static_assert(sizeof(ScanShared) <= MR_K_SCAN_SHARED, "the host reserves too little");

// A thread's share of the next chunk, which is loaded into registers while the block computes this one.
struct NextChunk {
    static constexpr int VECTORS = sizeof(KeyChunk) / sizeof(Words4) / THREADS;
    Words4 lines[VECTORS], square, values[HALVES];
    float decay;

    MR_MEMBER void fetch(const mr_k_delta &a, int chunk) {
        const KeyChunk &keys = key_chunks(a, chunk)[block_x() % a.key_heads];
        const ValueChunk &own = value_chunks(a, chunk)[block_x()];
        MR_UNROLL
        for (int i = 0; i < VECTORS; i++)
            lines[i] = load<Words4>(reinterpret_cast<const Words4 *>(keys.lines) + i * THREADS + thread_id());
        square = load_streaming<Words4>(reinterpret_cast<const Words4 *>(own.squares) + thread_id());
        MR_UNROLL
        for (int half = 0; half < HALVES; half++)
            values[half] = load_streaming<Words4>(&own.values[warp_id()][half][lane_id()]);
        decay = own.decays[warp_id() % 2][lane_id()];
    }

    MR_MEMBER void share(ScanShared &shared) const {
        MR_UNROLL
        for (int i = 0; i < VECTORS; i++) {
            const int line = (i * THREADS + thread_id()) / (HEAD / 8);
            store(&shared.lines[line / CHUNK][line % CHUNK][thread_id() % (HEAD / 8) * 8], lines[i]);
        }
        const int line = thread_id() / (CHUNK / 8);
        store(&shared.squares[line / CHUNK][line % CHUNK][thread_id() % (CHUNK / 8) * 8], square);
        if (warp_id() < 2)
            shared.decays[warp_id()][lane_id()] = decay;
    }
};

// 16 columns of S, which no other warp needs. Every matrix is transposed, so that each result is the left
// operand of the next product.
struct StateColumns {
    Tile tiles[HEAD / 16];

    static MR_MEMBER float *find(const mr_k_delta &a) {
        return reinterpret_cast<float *>(a.rows[a.first_row].state + a.matrices) + block_x() * HEAD * HEAD;
    }
    static MR_MEMBER float *element(float *head, int i) {
        return head + state_index(tile_col(i % 8), 16 * warp_id() + tile_row(i % 8)) +
               state_index(i / 8 * 16, 0);
    }

    MR_MEMBER explicit StateColumns(const mr_k_delta &a) {
        float *head = find(a);
        auto at = [&](int i) { return element(head, i); };
        MR_UNROLL
        for (int i = 0; i < HEAD / 2; i += 2) {
            const Floats2 pair = TILE_PAIRS ? load<Floats2>(at(i)) : Floats2{{*at(i), *at(i + 1)}};
            tiles[i / 8].v[i % 8] = pair.v[0];
            tiles[i / 8].v[i % 8 + 1] = pair.v[1];
        }
    }

    MR_MEMBER void save(const mr_k_delta &a) const {
        float *head = find(a);
        MR_UNROLL
        for (int i = 0; i < HEAD / 2; i++)
            store_element(element(head, i), tiles[i / 8], i % 8);
    }

    // Takes the chunk in `shared`, and adds its O^T to `out`, which is zero.
    MR_MEMBER void advance(ScanShared &shared, const Words4 (&values)[HALVES], Tile (&out)[HALVES]) {
        TileScratch &scratch = shared.scratch[warp_id()];
        Tile errors[HALVES] = {}, deltas[HALVES] = {};
        auto add_lower = [&](Tile(&sums)[HALVES], const Tile(&left)[HALVES], int square) {
            MR_UNROLL
            for (int from = 0; from < HALVES; from++) {
                const FragmentA operand = as_operand(left[from], scratch);
                MR_UNROLL
                for (int to = from; to < HALVES; to++)
                    mma_f16(sums[to], operand,
                            load_b(&shared.squares[square][16 * to][16 * from], CHUNK_STRIDE));
            }
        };

        MR_UNROLL
        for (int j = 0; j < HEAD / 16; j++) {
            const FragmentA state = as_operand(tiles[j], scratch);
            MR_UNROLL
            for (int half = 0; half < HALVES; half++) {
                mma_f16(errors[half], state, load_b(&shared.lines[K][16 * half][16 * j], HEAD_STRIDE));
                mma_f16(out[half], state, load_b(&shared.lines[Q][16 * half][16 * j], HEAD_STRIDE));
            }
            schedule_barrier();
        }
        MR_UNROLL
        for (int i = 0; i < 8 * HALVES; i++) {
            const float decay = shared.decays[SINCE_START][i / 8 * 16 + tile_col(i % 8)];
            const float value = f16_float(values[i / 8].v[i % 8 / 2] >> i % 2 * 16);
            errors[i / 8].v[i % 8] = fma_f32(-decay, errors[i / 8].v[i % 8], value);
            out[i / 8].v[i % 8] *= decay;
        }
        add_lower(deltas, errors, T);
        add_lower(out, deltas, P);

        const float decay = shared.decays[SINCE_START][CHUNK - 1];
        FragmentA decayed[HALVES];
        MR_UNROLL
        for (int half = 0; half < HALVES; half++) {
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                deltas[half].v[i] *= shared.decays[UNTIL_END][16 * half + tile_col(i)];
            decayed[half] = as_operand(deltas[half], scratch);
        }
        MR_UNROLL
        for (int j = 0; j < HEAD / 16; j++) {
            MR_UNROLL
            for (float &value : tiles[j].v)
                value *= decay;
            MR_UNROLL
            for (int half = 0; half < HALVES; half++)
                mma_f16(tiles[j], decayed[half],
                        load_b_transposed(&shared.lines[K][16 * half][16 * j], HEAD_STRIDE));
            schedule_barrier();
        }
    }
};

// The norm and the gate of a chunk's outputs. Eight threads take a token.
struct Output {
    static constexpr int LANES = THREADS / CHUNK, QUADS = HEAD / 4 / LANES;
    Floats4 gates[QUADS] = {};
    uint32_t token = UINT32_MAX;

    static MR_MEMBER int column(int quad) { return 4 * (quad * LANES + thread_id() % LANES); }

    MR_MEMBER void fetch(const mr_k_delta &a, int chunk) {
        token = chunk * CHUNK + thread_id() / LANES;
        const float *row = projected_row(a, a.first_row + imin(token, a.row_count - 1));
        MR_UNROLL
        for (int quad = 0; quad < QUADS; quad++)
            gates[quad] = load_streaming<Floats4>(row + a.gate_column + block_x() * HEAD + column(quad));
    }

    template <bool SILU>
    MR_MEMBER void write(const mr_k_delta &a, const ScanShared &shared) const {
        Floats4 x[QUADS];
        float squares = 0;
        MR_UNROLL
        for (int quad = 0; quad < QUADS; quad++) {
            x[quad] = load<Floats4>(&shared.outputs[thread_id() / LANES][column(quad)]);
            MR_UNROLL
            for (float value : x[quad].v)
                squares = fma_f32(value, value, squares);
        }
        // O lacks q's factor of 1 / sqrt(128), which only epsilon notices.
        const float scale = inverse_rms(warp_reduce_sum<LANES>(squares), HEAD, a.epsilon * HEAD);
        uint16_t *to = a.x16 + ((size_t)(a.first_row + token) * a.value_heads + block_x()) * HEAD;
        MR_UNROLL
        for (int quad = 0; quad < QUADS; quad++) {
            const Floats4 norm = load<Floats4>(shared.norm + column(quad));
            auto value = [&](int i) {
                const float gate = gates[quad].v[i];
                return x[quad].v[i] * scale * norm.v[i] * (SILU ? silu(gate) : sigmoid(gate));
            };
            const Words2 four = {{pack_x16(value(0), value(1)), pack_x16(value(2), value(3))}};
            if (token < a.row_count)
                store(to + column(quad), four);
        }
    }
};

// Prefetches all that the block reads of a chunk. Only so many loads can be in flight, so they should be
// short.
MR_DEVICE void prefetch_chunk(const mr_k_delta &a, int chunk) {
    constexpr int LINES = sizeof(KeyChunk) / CACHE_LINE, LINE = CACHE_LINE / sizeof(float);
    static_assert(2 * LINES == THREADS && LINES * LINE == CHUNK * HEAD, "a thread takes a line or two");
    const int line = thread_id() % LINES;
    if (thread_id() < LINES) {
        const int token = imin(chunk * CHUNK + line / (HEAD / LINE), a.row_count - 1);
        prefetch(reinterpret_cast<const float *>(&key_chunks(a, chunk)[block_x() % a.key_heads]) +
                 line * LINE);
        prefetch(projected_row(a, a.first_row + token) + a.gate_column + block_x() * HEAD +
                 line * LINE % HEAD);
    } else if (line * CACHE_LINE < (int)sizeof(ValueChunk)) {
        prefetch(reinterpret_cast<const float *>(&value_chunks(a, chunk)[block_x()]) + line * LINE);
    }
}

// Block x takes value head x through the segment. A chunk's outputs are finished during the next one. Loads
// start just before a barrier, past which the assembler cannot delay them.
template <bool SILU>
MR_DEVICE void scan(const mr_k_delta &a) {
    ScanShared &shared = *reinterpret_cast<ScanShared *>(shared_memory());
    const int chunks = (a.row_count + CHUNK - 1) / CHUNK;
    NextChunk next;
    next.fetch(a, 0);
    StateColumns state(a);
    if (thread_id() < HEAD)
        shared.norm[thread_id()] = a.norm[thread_id()];
    Output output;
    int chunk = 0;
    MR_NO_UNROLL
    do {
        const Words4 values[HALVES] = {next.values[0], next.values[1]};
        next.share(shared);
        next.fetch(a, imin(chunk + 1, chunks - 1));
        prefetch_chunk(a, imin(chunk + 2, chunks - 1));
        sync_threads();
        Tile out[HALVES] = {};
        state.advance(shared, values, out);
        output.write<SILU>(a, shared);
        sync_threads();
        output.fetch(a, chunk);
        MR_UNROLL
        for (int i = 0; i < 8 * HALVES; i++)
            shared.outputs[i / 8 * 16 + tile_col(i % 8)][16 * warp_id() + tile_row(i % 8)] =
                out[i / 8].v[i % 8];
    } while (++chunk < chunks);
    state.save(a);
    sync_threads();
    output.write<SILU>(a, shared);
}

MR_KERNEL(delta_scan, THREADS, 1, mr_k_delta) {
    scan<false>(a);
}
MR_KERNEL(delta_scan_silu, THREADS, 1, mr_k_delta) {
    scan<true>(a);
}
