// The GPU's routed experts in a decode pass. An expert is read once for all rows that picked it.
//
// A warp first copies its rows to shared memory, all at once and in whole cache lines. That keeps memory busy
// whatever the format's alignment, and works as well across PCIe as from VRAM.
#include "dot.h"

constexpr int THREADS = MR_K_EXPERT_WARPS * WARP, LINE = 128;

// A kernel that is made for Q2_0 gets its inputs woven, and needs only a shift and a mask for four codes.
template <int T, bool WOVEN>
MR_DEVICE void decode_group(const uint8_t *row, uint32_t group, Octet (&w)[4]) {
    MR_UNROLL
    for (int l = 0; l < 4; l++) {
        if constexpr (WOVEN) {
            const uint8_t *block = row + group / 2 * Block<MR_Q2_0>::BYTES;
            uint32_t word = Unaligned(block + 2 + group % 2 * 8).word(l / 2) >> l % 2 * 4;
            w[l] = {word & ONES * 3, word >> 2 & ONES * 3, f16(block), 0};
        } else {
            w[l] = decode<T>(row, group, l);
        }
    }
}

// The rows of one part of an expert that fall to one warp. LANES lanes share two of them.
template <int T, int LANES>
struct WarpRows {
    static constexpr int ROWS = 2 * WARP / LANES;
    const uint8_t *global, *shared;
    int first, count, row_bytes;
    uint32_t type;

    MR_MEMBER WarpRows(const mr_k_experts &a, const mr_k_job &job, int part, int block)
        : first((block * MR_K_EXPERT_WARPS + warp_id()) * ROWS), count(least(ROWS, a.rows - first)),
          row_bytes(a.parts[part].row_bytes), type(a.parts[part].type) {
        const uint32_t start = a.parts[part].offset + (count > 0 ? first * row_bytes : 0);
        const int skew = start % LINE, end = skew + count * row_bytes;
        uint8_t *stage = shared_memory() + warp_id() * a.staged;
        global = job.expert + start;
        shared = stage + skew;
        if (has_floats())
            return;
        const uint8_t *line = global - skew;
        int at = 16 * lane_id();
        if (at + 16 > skew && at < end)
            copy_async(stage + at, line + at);
        MR_ROLLED
        for (at += 16 * WARP; at < end; at += 16 * WARP)
            copy_async(stage + at, line + at);
        copy_commit();
    }

    MR_MEMBER bool has_floats() const { return T == ANY_TYPE && is_float(type); }

    template <int TYPE>
    MR_MEMBER void dot_blocks(const int (&offsets)[2], int cols, const mr_k_vectors &in, int input,
                              float (&sums)[2]) const {
        // Where the lanes cover whole blocks, each stays in the same group of its block.
        constexpr bool WHOLE = LANES * MR_K_GROUP % Block<TYPE>::VALUES == 0;
        constexpr int STEP = WHOLE ? LANES * MR_K_GROUP / Block<TYPE>::VALUES * Block<TYPE>::BYTES : 0;
        const uint32_t lane = lane_id() % LANES, start = input * (in.stride / MR_K_GROUP);
        const uint8_t *rows[2] = {shared + offsets[0], shared + offsets[1]};
        MR_ROLLED
        for (uint32_t group = lane; group < (uint32_t)cols / MR_K_GROUP; group += LANES) {
            const InputGroup x(in, start + group);
            MR_UNROLL
            for (int r = 0; r < 2; r++) {
                Octet w[4];
                decode_group<TYPE, T == MR_Q2_0>(rows[r], WHOLE ? lane : group, w);
                sums[r] = x.add<TYPE>(w, sums[r]);
                rows[r] += STEP;
            }
        }
    }

    template <int TYPE>
    MR_MEMBER void dot_floats(const int (&offsets)[2], int cols, const mr_k_vectors &in, int input,
                              float (&sums)[2]) const {
        MR_ROLLED
        for (int column = lane_id() % LANES * 8; column < cols; column += 8 * LANES) {
            float x[8], w[2][8];
            load_floats(in.values + input * in.stride + column, x);
            float_octet<TYPE>(global + offsets[0], column, cols, w[0]);
            float_octet<TYPE>(global + offsets[1], column, cols, w[1]);
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                sums[i % 2] = fused(w[i % 2][i / 2], x[i / 2], sums[i % 2]);
        }
    }

    // Multiplies by row input(t) of `in` for each of the job's picks, and stores the rows from out(t) on.
    template <class Input, class Out>
    MR_MEMBER void multiply(int cols, const mr_k_vectors &in, int picks, Input input, Out out) const {
        if (count <= 0)
            return;
        const int own = lane_id() / LANES * 2;
        const int offsets[2] = {least(own, count - 1) * row_bytes, least(own + 1, count - 1) * row_bytes};
        copy_wait<0>();
        sync_warp();
        MR_ROLLED
        for (int t = 0; t < picks; t++) {
            float sums[2] = {};
            with_block_type_of<T>(type, [&](auto format) {
                dot_blocks<decltype(format)::TYPE>(offsets, cols, in, input(t), sums);
            });
            if constexpr (T == ANY_TYPE)
                with_float_type(type, [&](auto format) {
                    dot_floats<decltype(format)::TYPE>(offsets, cols, in, input(t), sums);
                });
            const bool second = lane_id() & LANES / 2;
            const float sum = lane_sum<LANES / 2>((second ? sums[1] : sums[0]) +
                                                  shuffle_xor(second ? sums[0] : sums[1], LANES / 2));
            if (lane_id() % (LANES / 2) == 0 && own + second < count)
                out(t)[first + own + second] = sum;
        }
    }
};

// One request for the whole job, which the compiler would otherwise split around the test of its count.
MR_DEVICE mr_k_job load_job(const mr_k_experts &a) {
    const Words4 low = load<Words4>(a.jobs + block_y()), high = load<Words4>(&a.jobs[block_y()].picks);
    auto wide = [](const Words4 &words, int i) { return words.v[i] | (uint64_t)words.v[i + 1] << 32; };
    return {reinterpret_cast<const uint8_t *>(wide(low, 0)), wide(low, 2), wide(high, 0), wide(high, 2)};
}

// The grid has a line of blocks for each job that there could be. They take gate and up in turn.
template <int T>
MR_DEVICE void gate_and_up(const mr_k_experts &a) {
    const mr_k_job job = load_job(a);
    if (!job.count)
        return;
    const int up = block_x() % 2;
    const WarpRows<T, MR_K_GATE_LANES> rows(a, job, up, block_x() / 2);
    // Have the first input in this multiprocessor's cache by the time the weights land.
    const int column = thread_id() % WARP * LINE, at = byte_of(job.rows, 0) * a.in.stride + column;
    if (warp_id() < 2 && column < (int)a.cols)
        prefetch_near(warp_id() ? static_cast<const void *>(a.in.groups + at / MR_K_GROUP) : a.in.codes + at);
    rows.multiply(
        a.cols, a.in, (int)job.count, [&](int t) { return byte_of(job.rows, t); },
        [&](int t) { return a.hidden + (2 * byte_of(job.picks, t) + up) * a.hidden_stride; });
}

// Each block makes its own copy of the inputs while its weights arrive.
template <int T>
MR_DEVICE void down(const mr_k_experts &a) {
    const mr_k_job job = load_job(a);
    if (!job.count)
        return;
    const WarpRows<T, MR_K_DOWN_LANES> rows(a, job, 0, block_x());
    const mr_k_vectors in =
        make_hidden<THREADS>(shared_memory() + MR_K_EXPERT_WARPS * a.staged, a.cols, (int)job.count,
                             rows.has_floats(), T == MR_Q2_0, a.hidden_stride,
                             [&](int t) { return a.hidden + 2 * byte_of(job.picks, t) * a.hidden_stride; });
    rows.multiply(
        a.cols, in, (int)job.count, [](int t) { return t; },
        [&](int t) { return a.results + byte_of(job.picks, t) * a.in.stride; });
}

#define MR_GATE_KERNEL(type)                                                                                 \
    MR_KERNEL(experts_in_##type, THREADS, 8, mr_k_experts) {                                                 \
        gate_and_up<MR_##type>(a);                                                                           \
    }
#define MR_DOWN_KERNEL(type)                                                                                 \
    MR_KERNEL(experts_out_##type, THREADS, 8, mr_k_experts) {                                                \
        down<MR_##type>(a);                                                                                  \
    }
MR_K_GATE_TYPES(MR_GATE_KERNEL)
MR_K_DOWN_TYPES(MR_DOWN_KERNEL)
MR_KERNEL(experts_in_any, THREADS, 6, mr_k_experts) {
    gate_and_up<ANY_TYPE>(a);
}
MR_KERNEL(experts_out_any, THREADS, 6, mr_k_experts) {
    down<ANY_TYPE>(a);
}
