// The routed experts of decode that run on the GPU: result = down (silu(gate u) * (up u)). One kernel does
// gate and up, [expert width][hidden] each, and another down. Block row y takes job y: one expert, which is
// read once for all rows that picked it. A warp takes a few rows of its matrix.
//
// A warp first copies its rows to shared memory, all at once and in whole cache lines. That saturates memory
// whatever the format's alignment, and works as well across PCIe as from VRAM.
#include "dot.h"

constexpr int THREADS = MR_K_EXPERT_WARPS * WARP;

constexpr int UNIT = MR_K_Q2_0_UNIT;

// The ROWS rows of an expert's gate, up or down that one warp takes.
template <int T, int ROWS>
struct WarpRows {
    static constexpr int BATCH = T == MR_Q2_0 ? 12 : 6; // of 16-byte copies, for a lane
    static constexpr int LANES = 2 * WARP / ROWS;       // share two rows, except in Q2_0
    int first, count, row_bytes;
    uint32_t type;
    float scale;
    const uint8_t *global;
    uint8_t *stage; // in shared memory, aligned to cache lines as `global` is
    int skew, end;

    // Starts copying the rows.
    MR_MEMBER WarpRows(const mr_k_expert_matvec &a, const mr_k_job &job, int part, int block)
        : first((block * MR_K_EXPERT_WARPS + warp_id()) * ROWS), count(imin(ROWS, a.rows - first)),
          row_bytes(a.parts[part].row_bytes), type(a.parts[part].type),
          scale(TAKES_SCALES<T> && a.scales ? a.scales[3 * job.index + part] : 1),
          stage(shared_memory() + warp_id() * a.staged) {
        const uint32_t start = a.parts[part].offset + (count > 0 ? first * row_bytes : 0);
        global = job.expert + start;
        skew = start % CACHE_LINE;
        end = has_floats() || count <= 0 ? 0 : skew + count * row_bytes;
        MR_NO_UNROLL
        for (int at = 16 * lane_id(); at < end; at += 16 * WARP * BATCH)
            copy_batch<BATCH>([&](int i, auto copy) {
                if ((i > 0 || at + 16 > skew) && at < end - 16 * WARP * i)
                    copy(stage + at + 16 * WARP * i, global - skew + at + 16 * WARP * i);
            });
        copy_commit();
    }

    // Copies the first job's rows on to the expert cache, if they have crossed PCIe.
    MR_MEMBER void keep(const mr_k_expert_matvec &a) const {
        uint8_t *slot = block_y() == 0 && a.keep_at && a.jobs->in_ram ? *a.keep_at : nullptr;
        MR_NO_UNROLL
        for (int at = 16 * lane_id(); slot && at < end; at += 16 * WARP)
            if (at + 16 > skew)
                store(slot + (global - skew - a.jobs->expert) + at, load<Words4>(stage + at));
    }

    MR_MEMBER bool has_floats() const { return T == ANY_TYPE && is_float(type); }

    // Dot products with the N rows of `in` from `input` on.
    template <int TYPE, int N>
    MR_MEMBER void dot_blocks(const int (&offsets)[2], int cols, const mr_k_activations &in, int input,
                              float (&sums)[N][2]) const {
        // Where the lanes cover whole blocks, each stays in the same group of its block.
        constexpr bool WHOLE = LANES * MR_K_GROUP % Block<TYPE>::VALUES == 0;
        constexpr int STEP = WHOLE ? LANES * MR_K_GROUP / Block<TYPE>::VALUES * Block<TYPE>::BYTES : 0;
        const uint32_t lane = lane_id() % LANES, pitch = in.stride / MR_K_GROUP, start = input * pitch;
        const uint8_t *rows[2] = {stage + skew + offsets[0], stage + skew + offsets[1]};
        MR_NO_UNROLL
        for (uint32_t group = lane; group < (uint32_t)cols / MR_K_GROUP; group += LANES) {
            const InputGroup x[2] = {{in, start + group}, {in, start + (N - 1) * pitch + group}};
            MR_UNROLL
            for (int r = 0; r < 2; r++) {
                Octet w[4];
                MR_UNROLL
                for (int l = 0; l < 4; l++)
                    w[l] = unpack_octet<TYPE>(rows[r], WHOLE ? lane : group, l);
                MR_UNROLL
                for (int t = 0; t < N; t++)
                    sums[t][r] = x[t].template add<TYPE>(w, sums[t][r]);
                rows[r] += STEP;
            }
        }
    }

    template <int TYPE>
    MR_MEMBER void dot_floats(const int (&offsets)[2], int cols, const mr_k_activations &in, int input,
                              float (&sums)[2]) const {
        MR_NO_UNROLL
        for (int column = lane_id() % LANES * 8; column < cols; column += 8 * LANES) {
            float x[8], w[2][8];
            load_floats(in.values + input * in.stride + column, x);
            float_octet<TYPE>(global + offsets[0], column, cols, w[0]);
            float_octet<TYPE>(global + offsets[1], column, cols, w[1]);
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                sums[i % 2] = fma_f32(w[i % 2][i / 2], x[i / 2], sums[i % 2]);
        }
    }

    // Q2_0 unpacks so quickly that reading shared memory would be the bottleneck. So a lane takes a unit of
    // two blocks of one row, which is nine aligned words free of bank conflicts, and the activations are
    // interleaved, so that a shift and a mask give four codes. Units of the input are `pitch` bytes apart.
    template <int N>
    MR_MEMBER void dot_units(int cols, const mr_k_activations &in, int pitch, int input,
                             float (&sums)[N][2]) const {
        const uint8_t *row = stage + skew + imin(lane_id() % ROWS, count - 1) * row_bytes;
        const int units = in.stride / UNIT;
        MR_NO_UNROLL
        for (int unit = lane_id() / ROWS; unit < cols / UNIT; unit += WARP / ROWS) {
            uint32_t words[9];
            MR_UNROLL
            for (int i = 0; i < 9; i++)
                words[i] = load<uint32_t>(row + unit * sizeof words + 4 * i);
            const float scales[2] = {f16_float(words[0]), f16_float(words[4] >> 16)};
            MR_UNROLL
            for (int group = 0; group < UNIT / MR_K_GROUP; group++) {
                Octet w[4];
                MR_UNROLL
                for (int l = 0; l < 4; l++) {
                    const int i = 2 * group + l / 2;
                    uint32_t word =
                        (i < 4 ? byte_perm(words[i], words[i + 1], 0x5432) : words[i + 1]) >> l % 2 * 4;
                    w[l] = {word & ONES * 3, word >> 2 & ONES * 3, scales[group / 2], 0};
                }
                MR_UNROLL
                for (int t = 0; t < N; t++) {
                    const int at = (input + t) * units + unit;
                    const InputGroup x(in.codes + at * pitch + group * MR_K_GROUP,
                                       in.groups + at * (UNIT / MR_K_GROUP) + group);
                    sums[t][group % 2] = x.add<MR_Q2_0>(w, sums[t][group % 2]);
                }
            }
        }
    }

    // Adds up the lanes' sums for one input.
    MR_MEMBER void store_rows(const float (&sums)[2], float *out) const {
        if constexpr (T == MR_Q2_0) {
            float sum = sums[0] + sums[1];
            MR_UNROLL
            for (int mask = ROWS; mask < WARP; mask *= 2)
                sum += shuffle_xor(sum, mask);
            if (lane_id() < count)
                out[first + lane_id()] = sum;
        } else {
            const bool second = lane_id() & LANES / 2;
            const int own = lane_id() / LANES * 2 + second;
            const float sum = warp_reduce_sum<LANES / 2>((second ? sums[1] : sums[0]) +
                                                         shuffle_xor(second ? sums[0] : sums[1], LANES / 2));
            if (lane_id() % (LANES / 2) == 0 && own < count)
                out[first + own] = TAKES_SCALES<T> ? scale * sum : sum;
        }
    }

    // Multiplies by the N rows of `in` from `input` on, for the job's picks from `pick` on.
    template <int N, class Out>
    MR_MEMBER void multiply_picks(int cols, const mr_k_activations &in, int pitch, int input, int pick,
                                  Out out) const {
        float sums[N][2] = {};
        if constexpr (T == MR_Q2_0) {
            dot_units(cols, in, pitch, input, sums);
        } else {
            const int own = lane_id() / LANES * 2;
            const int offsets[2] = {imin(own, count - 1) * row_bytes, imin(own + 1, count - 1) * row_bytes};
            with_block_type_of<T>(type, [&](auto format) {
                dot_blocks<decltype(format)::TYPE>(offsets, cols, in, input, sums);
            });
            if constexpr (T == ANY_TYPE)
                with_float_type(type, [&](auto format) {
                    dot_floats<decltype(format)::TYPE>(offsets, cols, in, input, sums[0]);
                });
        }
        MR_UNROLL
        for (int t = 0; t < N; t++)
            store_rows(sums[t], out(pick + t));
    }

    // Multiplies by row input(t) of `in` for each of the job's picks, and stores the rows from out(t) on. The
    // expert with the most picks decides the kernel's time, so picks go in pairs, which share the unpacking.
    template <class Input, class Out>
    MR_MEMBER void multiply(int cols, const mr_k_activations &in, int pitch, int picks, Input input,
                            Out out) const {
        if (count <= 0)
            return;
        const int singles = T == ANY_TYPE ? picks : picks % 2;
        MR_NO_UNROLL
        for (int t = 0; t < singles; t++)
            multiply_picks<1>(cols, in, pitch, input(t), t, out);
        if constexpr (T != ANY_TYPE) {
            MR_NO_UNROLL
            for (int t = singles; t < picks; t += 2)
                multiply_picks<2>(cols, in, pitch, t, t, out);
        }
    }
};

// Loads the whole job at once. The compiler would otherwise split the load around the test of its count.
MR_DEVICE mr_k_job load_job(const mr_k_expert_matvec &a) {
    const Words4 low = load_early(a.jobs + block_y()), high = load_early(&a.jobs[block_y()].picks);
    auto wide = [](const Words4 &words, int i) { return words.v[i] | (uint64_t)words.v[i + 1] << 32; };
    return {reinterpret_cast<const uint8_t *>(wide(low, 0)),
            low.v[2],
            (uint16_t)low.v[3],
            (uint16_t)(low.v[3] >> 16),
            wide(high, 0),
            wide(high, 2)};
}

// Starts copying the job's int8 activations to shared memory, with GAP bytes after each unit of codes.
template <int GAP>
MR_DEVICE mr_k_activations stage_inputs(const mr_k_expert_matvec &a, const mr_k_job &job) {
    constexpr int RATIO = MR_K_GROUP / sizeof(mr_k_group);
    const int stride = a.in.stride, count = (int)job.count;
    int8_t *codes = reinterpret_cast<int8_t *>(shared_memory() + MR_K_EXPERT_WARPS * a.staged);
    const int spread = stride + stride / UNIT * GAP;
    int8_t *groups = codes + count * spread;
    MR_NO_UNROLL
    for (int t = 0; t < count; t++) {
        const int start = byte_of(job.rows, t) * stride;
        MR_NO_UNROLL
        for (int at = 16 * thread_id(); at < stride + stride / RATIO; at += 16 * THREADS) {
            if (at < stride)
                copy_async(codes + t * spread + at + at / UNIT * GAP, a.in.codes + start + at);
            else
                copy_async(groups + t * (stride / RATIO) + at - stride,
                           reinterpret_cast<const int8_t *>(a.in.groups) + start / RATIO + at - stride);
        }
    }
    copy_commit();
    return {nullptr, codes, reinterpret_cast<mr_k_group *>(groups), a.in.stride};
}

// The grid has a row of blocks for each job that there could be. Even blocks take gate, and odd ones up.
template <int T>
MR_DEVICE void gate_and_up(const mr_k_expert_matvec &a) {
    const mr_k_job job = load_job(a);
    if (!job.count)
        return;
    const int up = block_x() & 1; // a signed division would cost the last free registers
    constexpr int GAP = T == MR_Q2_0 ? MR_K_Q2_0_GAP : 0;
    WarpRows<T, T == MR_Q2_0 ? MR_K_Q2_0_GATE_ROWS : MR_K_GATE_ROWS> rows(a, job, up, block_x() >> 1);
    const bool in_place = rows.has_floats() || (T == ANY_TYPE && a.in_place);
    const mr_k_activations in = in_place ? a.in : stage_inputs<GAP>(a, job);
    copy_wait<0>();
    sync_threads();
    rows.keep(a);
    rows.multiply(
        a.cols, in, UNIT + GAP, (int)job.count, [&](int t) { return in_place ? byte_of(job.rows, t) : t; },
        [&](int t) { return a.hidden + (2 * byte_of(job.picks, t) + up) * a.hidden_stride; });
}

// The weights are loaded while gate and up still run. Each block then computes silu(gate) * up for itself.
template <int T>
MR_DEVICE void down(const mr_k_expert_matvec &a) {
    const mr_k_job job = load_job(a);
    if (!job.count)
        return await_previous_kernel();
    WarpRows<T, T == MR_Q2_0 ? MR_K_Q2_0_DOWN_ROWS : MR_K_DOWN_ROWS> rows(a, job, 0, block_x());
    await_previous_kernel();
    const mr_k_activations in =
        swiglu_to_shared<THREADS>(shared_memory() + MR_K_EXPERT_WARPS * a.staged, a.cols, (int)job.count,
                                  rows.has_floats(), T == MR_Q2_0, a.hidden_stride, [&](int t) {
                                      return a.hidden + 2 * byte_of(job.picks, t) * a.hidden_stride;
                                  });
    copy_wait<0>();
    sync_threads();
    rows.keep(a);
    rows.multiply(
        a.cols, in, UNIT, (int)job.count, [](int t) { return t; },
        [&](int t) { return a.results + byte_of(job.picks, t) * a.in.stride; });
}

#define MR_GATE_KERNEL(type)                                                                                 \
    MR_KERNEL(expert_matvec_gate_up_##type, THREADS, MR_MIN_BLOCKS(MR_##type == MR_Q2_0 ? 6 : 8, 18),        \
              mr_k_expert_matvec) {                                                                          \
        gate_and_up<MR_##type>(a);                                                                           \
    }
#define MR_DOWN_KERNEL(type)                                                                                 \
    MR_EARLY_KERNEL(expert_matvec_down_##type, THREADS, MR_MIN_BLOCKS(MR_##type == MR_Q2_0 ? 6 : 8, 18),     \
                    mr_k_expert_matvec) {                                                                    \
        down<MR_##type>(a);                                                                                  \
    }
MR_K_GATE_TYPES(MR_GATE_KERNEL)
MR_K_DOWN_TYPES(MR_DOWN_KERNEL)
MR_KERNEL(expert_matvec_gate_up_any, THREADS, MR_MIN_BLOCKS(6, 18), mr_k_expert_matvec) {
    gate_and_up<ANY_TYPE>(a);
}
MR_EARLY_KERNEL(expert_matvec_down_any, THREADS, MR_MIN_BLOCKS(6, 18), mr_k_expert_matvec) {
    down<ANY_TYPE>(a);
}
