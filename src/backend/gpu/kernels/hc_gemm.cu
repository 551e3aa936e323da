// The two low-rank products of a hyper-connection in prefill; hc_prefill.cu shows where they fit. They read
// the 8-bit weights of hc_weights.h as they are, so a few rows cost little more than those bytes.
//
// A block takes 128 rows, and a warp two tiles of them, 64 rows apart, with all of the block's columns. The
// operands of the next step arrive while the block multiplies those in shared memory.
#include "copies.h"
#include "f16_pairs.h"
#include "hc_weights.h"
#include "tiles.h"

constexpr int THREADS = MR_K_HC_GEMM_THREADS, STEP = MR_K_HC_GEMM_STEP, STRIDE = STEP + 8;
constexpr int HALF = MR_K_HC_GEMM_ROWS / 2, OCTETS = STEP / 8;
static_assert(HALF == 16 * THREADS / WARP, "a warp has a tile of each half");

// On AMD a step's inputs pass from registers through shared memory in two phases, so that four blocks fit.
#if defined(__HIP__)
constexpr int IN_STEP = STEP / 2, SHARED = MR_K_HC_GEMM_HIP_SHARED;
#else
constexpr int IN_STEP = STEP, SHARED = MR_K_HC_GEMM_SHARED;
#endif
constexpr int IN_STRIDE = IN_STEP + 8;

struct GemmShared {
    uint16_t in[MR_K_HC_GEMM_ROWS][IN_STRIDE], weights[THREADS][STRIDE];
};
static_assert(sizeof(GemmShared) <= SHARED, "the host reserves too little");

MR_DEVICE int first_row() {
    return block_y() * MR_K_HC_GEMM_ROWS;
}
// The row of element i of the warp's tile in `half`.
MR_DEVICE int row_of(int half, int i) {
    return first_row() + half * HALF + 16 * warp_id() + tile_row(i);
}

// One of the two octets in `codes`, in f16.
MR_DEVICE Words4 dequantize_half(const Words4 &codes, int half, float scale) {
    return dequantize_bytes<128>({{codes.v[2 * half], codes.v[2 * half + 1]}}, scale);
}

// tiles += in weights^T, over the depth from `start` to `end`. Rows past the last repeat it.
template <int HALVES, int ACROSS, class Weights>
MR_DEVICE void multiply(const mr_k_hc_gemm &a, Weights weights, int start, int end,
                        Tile (&tiles)[HALVES][ACROSS]) {
    constexpr int LINES = WARP / OCTETS, COPIES = HALVES * 16 / LINES, DEPTHS = STEP / 16;
    GemmShared &shared = *reinterpret_cast<GemmShared *>(shared_memory());
    const int column = lane_id() % OCTETS * 8, rows = a.rows - first_row();
    const uint16_t *in = a.in + (size_t)first_row() * a.matrix.cols;
    // A warp copies its own rows.
    Copies<COPIES> copies;
    const int line = 16 * warp_id() + lane_id() / OCTETS;
    auto below = [](int i) { return i * LINES / 16 * HALF + i * LINES % 16; };
    auto target = [&](int i) { return &shared.in[line][column % IN_STEP] + below(i) * IN_STRIDE; };
    auto stage_inputs = [&](int phase) {
        if (column / IN_STEP == phase)
            copies.template finish<0>(target);
    };
    auto fetch_inputs = [&](int at) {
        const uint32_t pitch = a.matrix.cols, first = line * pitch + at + column;
        const uint32_t last = (rows - 1) * pitch + at + column;
        MR_UNROLL
        for (int i = 0; i < COPIES; i++)
            copies.start(i, target(i), in + (uint32_t)imin(first + below(i) * pitch, last));
        copy_commit();
    };
    constexpr int HELD = ASYNC_COPY ? DEPTHS : 1;
    FragmentA left[HELD][HALVES];
    auto read_inputs = [&](int depth) {
        MR_UNROLL
        for (int half = 0; half < HALVES; half++)
            left[depth % HELD][half] =
                load_a(&shared.in[half * HALF + 16 * warp_id()][16 * depth % IN_STEP], IN_STRIDE);
    };

    weights.fetch(start);
    await_previous_kernel();
    fetch_inputs(start);
    MR_NO_UNROLL
    for (int at = start; at < end; at += STEP) {
        weights.dequantize(shared);
        stage_inputs(0);
        // The next inputs wait either in registers or in shared memory, and then these must leave it.
        if (ASYNC_COPY) {
            sync_warp();
            MR_UNROLL
            for (int depth = 0; depth < DEPTHS; depth++)
                read_inputs(depth);
            sync_warp();
        }
        if (at + STEP < end) {
            weights.fetch(at + STEP);
            if (IN_STEP == STEP)
                fetch_inputs(at + STEP);
        }
        sync_threads();
        if (HALVES > 1 || 16 * warp_id() < rows) {
            MR_UNROLL
            for (int depth = 0; depth < DEPTHS; depth++) {
                if (16 * depth == IN_STEP) {
                    sync_warp();
                    stage_inputs(1);
                    sync_warp();
                    fetch_inputs(imin(at + STEP, end - STEP));
                }
                if (!ASYNC_COPY)
                    read_inputs(depth);
                MR_UNROLL
                for (int across = 0; across < ACROSS; across++) {
                    const FragmentB right = load_b(&shared.weights[16 * across][16 * depth], STRIDE);
                    MR_UNROLL
                    for (int half = 0; half < HALVES; half++)
                        mma_f16(tiles[half][across], left[depth % HELD][half], right);
                    if (across % 2)
                        schedule_barrier();
                }
            }
        }
        sync_threads();
    }
}

// ---- down and inject ----

constexpr int DOWN_COLUMNS = MR_K_HC_DOWN_COLUMNS, TILE = MR_K_HC_DOWN_ROWS;

// A thread has an octet of each row of a tile, and multiplies them by the norm's weights, which `in` lacks.
struct DownWeights {
    const mr_k_hc_gemm &a;
    const uint8_t *tile;
    const int line = thread_id() / OCTETS * TILE, column = thread_id() % OCTETS * 8;
    Words4 pairs[TILE / 2], scales;
    float norms[8];

    // The last tile of the results is inject's. Nothing reads those that neither matrix has.
    MR_MEMBER DownWeights(const mr_k_hc_gemm &a, int start, int end) : a(a) {
        const uint32_t row = block_x() * DOWN_COLUMNS + imin(line, DOWN_COLUMNS - TILE);
        tile = row < a.matrix.rows ? a.matrix.data + row / TILE * a.matrix.row_bytes
               : a.inject          ? a.inject
                                   : a.matrix.data;
        const int ahead = imin(start + thread_id() % OCTETS * STEP, end - STEP);
        MR_UNROLL
        for (int i = 0; i < TILE / 2; i++)
            prefetch(tile + hc_down_octet(a.matrix, 2 * i, ahead).codes);
        prefetch(tile + hc_down_octet(a.matrix, 0, ahead).scale);
    }

    MR_MEMBER void fetch(int at) {
        MR_UNROLL
        for (int i = 0; i < TILE / 2; i++)
            pairs[i] = load<Words4>(tile + hc_down_octet(a.matrix, 2 * i, at + column).codes);
        scales = load<Words4>(tile + hc_down_octet(a.matrix, 0, at + column).scale);
        load_floats(a.norm + at + column, norms);
    }

    MR_MEMBER void dequantize(GemmShared &shared) const {
        const Words4 factors = pack_octet(norms);
        MR_UNROLL
        for (int r = 0; r < TILE; r++) {
            Words4 x = dequantize_half(pairs[r / 2], r % 2, hc_scale(scales.v[r / 2], r % 2));
            MR_UNROLL
            for (int i = 0; i < 4; i++)
                x.v[i] = fma_pair(x.v[i], factors.v[i], 0);
            store(&shared.weights[line + r][column], x);
        }
    }
};

template <int HALVES>
MR_DEVICE void down(const mr_k_hc_gemm &a) {
    constexpr int ACROSS = DOWN_COLUMNS / 16;
    const int start = block_z() * a.depth, end = imin(start + a.depth, a.matrix.cols);
    Tile tiles[HALVES][ACROSS] = {};
    multiply(a, DownWeights(a, start, end), start, end, tiles);

    const int columns = grid_x() * DOWN_COLUMNS;
    float *out = a.partial + (size_t)block_z() * a.rows * columns + block_x() * DOWN_COLUMNS;
    MR_UNROLL
    for (int i = 0; i < 8 * HALVES; i++) {
        const int row = row_of(i / 8, i % 8);
        if (row >= (int)a.rows)
            continue;
        float *to = out + (size_t)row * columns + tile_col(i % 8);
        MR_UNROLL
        for (int across = 0; across < ACROSS; across++)
            store_element(to + 16 * across, tiles[i / 8][across], i % 8);
    }
}

// Block (x, y, z) takes columns x and rows y of down n and inject n, over slice z of the depth (split-K).
MR_EARLY_KERNEL(hc_gemm_down, THREADS, 2, mr_k_hc_gemm) {
    if (first_row() + HALF < (int)a.rows)
        down<2>(a);
    else
        down<1>(a);
}

// ---- up, and u ----

// A block has 32 columns of each stream, in two tiles. They are dealt to the tiles' columns so that the
// elements that a lane has of a row are neighbours in memory: 8 of them where tiles hold pairs, and else 2.
MR_DEVICE int up_column(int tile, int column) {
    return TILE_PAIRS ? column % 8 / 2 * 8 + 4 * tile + column / 8 * 2 + column % 2 : 2 * column + tile;
}

// A thread has a row of up: a warp takes a stream.
struct UpWeights {
    static constexpr int GROUPS = STEP / MR_K_GROUP;
    const mr_k_matrix &matrix;
    const int row = block_x() * WARP + up_column(lane_id() / 16, lane_id() % 16);
    Words4 codes[GROUPS][2];
    uint32_t scales[GROUPS];

    MR_MEMBER explicit UpWeights(const mr_k_matrix &matrix) : matrix(matrix) {
        if (block_y() == 0) // later blocks find them in L2
            prefetch_share<THREADS>({matrix.data + block_x() * matrix.row_bytes, matrix.row_bytes}, 0, 1);
    }

    MR_MEMBER void fetch(int at) {
        MR_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            const int column = at + group * MR_K_GROUP;
            MR_UNROLL
            for (int half = 0; half < 2; half++)
                codes[group][half] =
                    load<Words4>(matrix.data + hc_up_octet(matrix, warp_id(), row, column + 16 * half).codes);
            scales[group] = load<uint16_t>(matrix.data + hc_up_octet(matrix, warp_id(), row, column).scale);
        }
    }

    MR_MEMBER void dequantize(GemmShared &shared) const {
        MR_UNROLL
        for (int octet = 0; octet < OCTETS; octet++)
            store(&shared.weights[thread_id()][8 * octet],
                  dequantize_half(codes[octet / 4][octet / 2 % 2], octet % 2, hc_scale(scales[octet / 4])));
    }
};

template <int PAIRS>
struct alignas(4 * PAIRS) Run {
    uint32_t v[PAIRS];
};

// u = mean over c of sigmoid(gates[c]) * n[c], for a warp's tiles of one half. Of each of its rows, a lane
// has PAIRS pairs of columns.
template <int PAIRS>
MR_DEVICE void mix(const mr_k_hc_gemm &a, int half, const Tile (&gates)[2 * MR_HC_STREAMS]) {
    constexpr int ROWS = 8 / PAIRS;
    const int stride = a.matrix.rows / MR_HC_STREAMS, first = block_x() * WARP + up_column(0, tile_col(0));
    // Which element of a tile holds the lane's column j of its row r.
    auto element = [](int r, int j) { return PAIRS == 1 ? r : 2 * r + j % 2 + j / 2 % 2 * 4; };
    auto row = [&](int r) { return row_of(half, element(r, 0)); };
    Run<PAIRS> normed[MR_HC_STREAMS][ROWS];
    MR_UNROLL
    for (int i = 0; i < MR_HC_STREAMS * ROWS; i++)
        normed[i / ROWS][i % ROWS] = load<Run<PAIRS>>(
            a.normed + (size_t)imin(row(i % ROWS), a.rows - 1) * a.matrix.rows + i / ROWS * stride + first);

    float u[ROWS][2 * PAIRS] = {};
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
        MR_UNROLL
        for (int pair = 0; pair < PAIRS; pair++) {
            const Floats2 norms = load<Floats2>(a.norm + stream * stride + first + 2 * pair);
            MR_UNROLL
            for (int i = 0; i < 2 * ROWS; i++) {
                const int r = i / 2, j = 2 * pair + i % 2;
                const float gate = sigmoid(gates[2 * stream + j / PAIRS].v[element(r, j)]);
                u[r][j] =
                    fma_f32(gate * norms.v[i % 2], unpack_x16(normed[stream][r].v[pair]).v[i % 2], u[r][j]);
            }
        }
    }
    MR_UNROLL
    for (int r = 0; r < ROWS; r++) {
        Run<PAIRS> run;
        MR_UNROLL
        for (int pair = 0; pair < PAIRS; pair++)
            run.v[pair] = pack_x16(u[r][2 * pair] * (1.0f / MR_HC_STREAMS),
                                   u[r][2 * pair + 1] * (1.0f / MR_HC_STREAMS));
        if (row(r) < (int)a.rows)
            store(a.mixed + (size_t)row(r) * stride + first, run);
    }
}

template <int HALVES>
MR_DEVICE void up(const mr_k_hc_gemm &a) {
    const UpWeights weights(a.matrix);
    const uint16_t *normed = a.normed + (size_t)imin(first_row() + thread_id(), a.rows - 1) * a.matrix.rows;
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++)
        prefetch(normed + stream * (a.matrix.rows / MR_HC_STREAMS) + block_x() * WARP);
    Tile gates[HALVES][2 * MR_HC_STREAMS] = {};
    multiply(a, weights, 0, a.matrix.cols, gates);
    MR_UNROLL
    for (int half = 0; half < HALVES; half++) {
        schedule_barrier();
        if (TILE_PAIRS)
            mix<4>(a, half, gates[half]);
        else
            mix<1>(a, half, gates[half]);
    }
}

// Block (x, y) takes 32 columns x and rows y of u.
MR_EARLY_KERNEL(hc_gemm_up, THREADS, 2, mr_k_hc_gemm) {
    if (first_row() + HALF < (int)a.rows)
        up<2>(a);
    else
        up<1>(a);
}
