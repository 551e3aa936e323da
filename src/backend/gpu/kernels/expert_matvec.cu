// The routed experts of decode that run on the GPU. One kernel computes hidden = silu(gate u) * (up u), and
// another result = down hidden. Block row y takes job y: one expert, which is read once for all rows that
// picked it.
//
// A block takes two panels of consecutive rows: the same rows of gate and of up, or two runs of down. It
// first copies them to shared memory, all at once and in whole cache lines. That saturates memory whatever
// the format's alignment, and works as well across PCIe as from VRAM. A thread then takes one row of each
// panel, and a slice of those: every n-th span. The order of a sum depends on the matrix alone.
#include "spans.h"
#include "staging.h"

constexpr int THREADS = MR_K_EXPERTS_THREADS;

// No row has its top bit set. Testing that keeps the compiler from loading the job's second half only after
// the first has arrived.
MR_DEVICE mr_k_job load_job(const mr_k_experts &a) {
    const Words4 low = load_early(a.jobs + block_y()), high = load_early(&a.jobs[block_y()].picks);
    auto wide = [](const Words4 &words, int i) { return words.v[i] | (uint64_t)words.v[i + 1] << 32; };
    return {reinterpret_cast<const uint8_t *>(wide(low, 0)),
            high.v[2] & 128 ? 0 : low.v[2],
            (uint16_t)low.v[3],
            (uint16_t)(low.v[3] >> 16),
            wide(high, 0),
            wide(high, 2)};
}

// Adds up each of N values over the lanes that are a multiple of STRIDE apart. While a lane has several, it
// hands half of them to its partner. So with L such lanes, lane i ends with the sums of values i, i + L ...
// or, if there are fewer values than lanes, of value i % N. The order of each sum is the same for any N.
template <int STRIDE, int N>
MR_DEVICE void reduce_and_scatter(float (&values)[N]) {
    MR_UNROLL
    for (int mask = STRIDE, left = N; mask < WARP; mask *= 2, left /= 2) {
        const bool upper = left > 1 && lane_id() & mask;
        MR_UNROLL
        for (int i = 0; i < (N + 1) / 2; i++) {
            const float first = values[2 * i], second = values[2 * i + (left > 1)];
            if (i == 0 || 2 * i < left)
                values[i] = (upper ? second : first) + shuffle_xor(upper ? first : second, mask);
        }
    }
}

template <int T, bool DOWN>
struct ExpertBlock {
    static constexpr int GROUPS = MR_K_SPAN_GROUPS(T), SPAN = GROUPS * MR_K_GROUP;
    static constexpr int SPAN_INPUT = MR_K_SPAN_INPUT_BYTES(T), ROWS = MR_K_PANEL_ROWS(T, DOWN);
    static constexpr int SLICES = THREADS / ROWS, WARP_ROWS = WARP / SLICES;
    static constexpr int RANGES = DOWN ? 1 : 2; // down's panels follow each other

    const mr_k_experts &a;
    const mr_k_job &job;

    static MR_MEMBER uint32_t first_row() { return block_x() * (DOWN ? 2 * ROWS : ROWS); }
    static MR_MEMBER uint32_t own_slice() { return lane_id() / WARP_ROWS; }
    // In the block's rows of its matrix. TURNS warps take turns at runs of RUN rows, which avoids bank
    // conflicts at the real model's sizes.
    static MR_MEMBER uint32_t own_row(uint32_t panel) {
        constexpr uint32_t TURNS = T == MR_MXFP4 ? 4 : 2, RUN = DOWN ? TURNS * GROUPS : 1;
        const uint32_t i = lane_id() % WARP_ROWS, warp = warp_id();
        return (DOWN ? panel * ROWS : 0) + warp / TURNS * TURNS * WARP_ROWS +
               (i / RUN * TURNS + warp % TURNS) * RUN + i % RUN;
    }

    // Only in the general kernel can gate and up differ.
    MR_MEMBER const mr_k_expert_part &part(int panel) const {
        return a.parts[T == ANY_TYPE && !DOWN ? panel : 0];
    }
    MR_MEMBER bool has_floats(int panel) const { return T == ANY_TYPE && is_float(part(panel).type); }

    // The range that holds a panel. A matrix starts at a cache line.
    MR_MEMBER Range range(int panel) const {
        const uint32_t row_bytes = part(panel).row_bytes, start = first_row() * row_bytes,
                       i = DOWN ? 0 : panel;
        const uint32_t skew = start % CACHE_LINE, rows = imin(DOWN ? 2 * ROWS : ROWS, a.rows - first_row());
        return {job.expert + (a.parts[i].offset + start - skew), MR_K_CODEBOOK_BYTES(T) + i * a.panel_bytes,
                (int)(skew + rows * row_bytes)};
    }

    // These are offsets in shared memory. A row past the end of the matrix holds anything.
    MR_MEMBER uint32_t row_at(int panel) const {
        const uint32_t row_bytes = part(panel).row_bytes;
        return range(panel).to + first_row() * row_bytes % CACHE_LINE + own_row(panel) * row_bytes;
    }
    MR_MEMBER uint32_t input_at(uint32_t t) const {
        return MR_K_CODEBOOK_BYTES(T) + 2 * a.panel_bytes + t * a.input_bytes;
    }

    MR_MEMBER void start_copies() const {
        Range ranges[RANGES];
        MR_UNROLL
        for (int i = 0; i < RANGES; i++) {
            ranges[i] = range(i);
            if (T == ANY_TYPE && !has_floats(i))
                copy_ranges<THREADS, 0>({ranges[i]});
        }
        if constexpr (T != ANY_TYPE) {
#ifdef MR_BULK_COPY
            if (thread_id() == THREADS - 1)
                copy_bulk(ranges, shared_memory() + input_at(a.batch));
#else
            constexpr int USUAL_VALUES = DOWN ? 2 * ROWS * 640 : ROWS * 2560;
            copy_ranges<THREADS, USUAL_VALUES / Block<T>::VALUES * Block<T>::BYTES>(ranges);
#endif
        }
        copy_commit();
    }

    // Waits for the codebook, the panels and the inputs.
    MR_MEMBER void await_copies() const {
        copy_wait<0>();
        sync_threads();
#ifdef MR_BULK_COPY
        if (T != ANY_TYPE)
            bulk_wait(shared_memory() + input_at(a.batch));
#endif
    }

    // Copies the first job's panels on to the expert cache, if they have crossed PCIe.
    MR_MEMBER void keep() const {
        if (block_y() != 0 || !job.in_ram || !a.keep_at)
            return;
        uint8_t *slot = *a.keep_at;
        MR_UNROLL
        for (int i = 0; i < RANGES; i++) {
            const Range panel = range(i);
            MR_NO_UNROLL
            for (int at = 16 * thread_id(); slot && at < panel.end; at += 16 * THREADS)
                store(slot + (panel.from - job.expert) + at, load<Words4>(shared_memory() + panel.to + at));
        }
    }

    // Where the activations of input t go in shared memory, from `column` on, and their group's header.
    MR_MEMBER uint8_t *codes_at(uint32_t t, uint32_t column) const {
        return shared_memory() + (input_at(t) + column / SPAN * SPAN_INPUT + column % SPAN);
    }
    MR_MEMBER uint8_t *header_at(uint32_t t, uint32_t column) const {
        return codes_at(t, column / SPAN * SPAN) + SPAN + column % SPAN / MR_K_GROUP * sizeof(Words2);
    }

    // Arranges the int8 inputs of gate and up for `count` picks from `first` on, which are at most N. A
    // thread takes one group of each.
    template <int N>
    MR_MEMBER void stage_inputs(int first, int count) const {
        using S = Span<T>;
        MR_NO_UNROLL
        for (uint32_t column = thread_id() * MR_K_GROUP; column < a.cols; column += THREADS * MR_K_GROUP) {
            auto input = [&](int t) {
                const uint32_t row = byte_of(job.rows, first + (t < N ? imin(t, count - 1) : 0));
                return InputGroup(a.in, (row * a.in.stride + column) / MR_K_GROUP);
            };
            auto arrange = [&](int t, const InputGroup &x) {
                const uint32_t *low = x.codes[0].v, *high = x.codes[1].v;
                const Words4 evens = {{low[0], low[1], high[0], high[1]}},
                             odds = {{low[2], low[3], high[2], high[3]}};
                store(codes_at(t, column), S::arrange(S::ALTERNATE ? evens : x.codes[0]));
                store(codes_at(t, column) + 16, S::arrange(S::ALTERNATE ? odds : x.codes[1]));
                store(header_at(t, column), S::header(x.header));
            };
            MR_NO_UNROLL
            for (int t = 0; t < (N > 1 ? count : 1); t += 2) {
                const InputGroup x = input(t), next = N > 1 ? input(t + 1) : x;
                arrange(t, x);
                if (N > 1 && t + 1 < count)
                    arrange(t + 1, next);
            }
        }
    }

    // The same for down, whose inputs are f32. A thread quantises half a group.
    template <int N>
    MR_MEMBER void quantize_inputs(int first, int count) const {
        using S = Span<T>;
        constexpr int HALF = MR_K_GROUP / 2;
        const uint32_t each = a.cols / HALF, total = count * each;
        MR_NO_UNROLL
        for (uint32_t item = thread_id(); item - lane_id() < total; item += THREADS) {
            const bool live = item < total;
            uint32_t t = 0, index = live ? item : 0;
            MR_UNROLL
            for (int i = N / 2; i; i /= 2) {
                t += index >= i * each ? i : 0;
                index -= index >= i * each ? i * each : 0;
            }
            const uint32_t column = index * HALF;
            const float *from = a.hidden + (byte_of(job.picks, first + t) * a.hidden_stride + column -
                                            (S::ALTERNATE ? index % 2 * 8 : 0));
            float octets[2][8], x[HALF];
            load_floats(from, octets[0]);
            load_floats(from + (S::ALTERNATE ? 16 : 8), octets[1]);
            MR_UNROLL
            for (int i = 0; i < HALF; i++)
                x[i] = octets[i / 8][i % 8];
            const Quantized<HALF> q(x);
            const uint32_t upper = shuffle_xor(q.sum, 1);
            if (live)
                store(codes_at(t, column), S::arrange({{q.word(0), q.word(1), q.word(2), q.word(3)}}));
            if (live && index % 2 == 0)
                store(header_at(t, column),
                      S::header({{float_bits(q.scale), (q.sum & 0xffff) | upper << 16}}));
        }
    }

    // Makes sums[R t + r], which starts at 0, the lane's share of the product of input t and the row of panel
    // `panel` + r. There are `count` inputs: N if that is 1, and otherwise at most N.
    template <int TYPE, int N, int R>
    MR_MEMBER void dot_spans(int panel, int count, float *sums) const {
        using S = Span<TYPE, T>;
        auto at = [](uint32_t offset) {
            return T == ANY_TYPE ? shared_memory() + offset : shared_at(offset);
        };
        S rows[2] = {{at(row_at(panel)), own_slice()}, {at(row_at(panel + R - 1)), own_slice()}};
        MR_NO_UNROLL
        for (uint32_t span = input_at(0) + own_slice() * SPAN_INPUT; span < input_at(1);
             span += SLICES * SPAN_INPUT) {
            Octet w[GROUPS][R][S::OCTETS];
            MR_UNROLL
            for (int i = 0; i < GROUPS * R; i++)
                rows[i % R].unpack(i / R, w[i / R][i % R]);
            MR_UNROLL
            for (int r = 0; r < R; r++)
                rows[r].template advance<SLICES>();
            MR_UNROLL
            for (int t = 0; t < N; t++) {
                if (t > 0 && t >= count)
                    break;
                const uint8_t *from = at(span + t * a.input_bytes);
                MR_UNROLL
                for (int group = 0; group < GROUPS; group++) {
                    const InputGroup x(reinterpret_cast<const int8_t *>(from) + group * MR_K_GROUP,
                                       reinterpret_cast<const mr_k_group *>(from + SPAN) + group);
                    MR_UNROLL
                    for (int r = 0; r < R; r++)
                        sums[R * t + r] = S::add(w[group][r], x, sums[R * t + r]);
                }
            }
        }
    }

    // Float weights and their inputs are read where they are.
    template <int TYPE>
    MR_MEMBER float dot_floats(int panel, int pick) const {
        const float *input = DOWN ? a.hidden + byte_of(job.picks, pick) * a.hidden_stride
                                  : a.in.values + byte_of(job.rows, pick) * a.in.stride;
        const uint8_t *row =
            job.expert +
            (part(panel).offset + imin(first_row() + own_row(panel), a.rows - 1) * part(panel).row_bytes);
        const int cols = a.cols;
        float sum = 0;
        MR_NO_UNROLL
        for (int column = 8 * own_slice(); column < cols; column += 8 * SLICES) {
            float x[8], w[8];
            load_floats(input + column, x);
            float_octet<TYPE>(row, column, cols, w);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                sum = column + i < cols ? fma_f32(w[i], x[i], sum) : sum;
        }
        return sum;
    }

    // The general kernel takes its rows in turn, since gate and up may differ in type.
    MR_MEMBER void dot_any(int pick, float (&sums)[2]) const {
        MR_NO_UNROLL
        for (int panel = 0; panel < 2; panel++) {
            float sum = 0;
            with_block_type(part(panel).type,
                            [&](auto format) { dot_spans<decltype(format)::TYPE, 1, 1>(panel, 1, &sum); });
            with_float_type(part(panel).type,
                            [&](auto format) { sum = dot_floats<decltype(format)::TYPE>(panel, pick); });
            sums[0] = panel ? sums[0] : sum;
            sums[1] = sum;
        }
    }

    // Adds up the slices of `count` picks from `first` on. A lane stores for the panel and picks that it
    // gets.
    template <int N>
    MR_MEMBER void store_results(int first, int count, float (&sums)[2 * N]) const {
        reduce_and_scatter<WARP_ROWS>(sums);
        const uint32_t panel = own_slice() % 2, row = first_row() + own_row(panel);
        MR_UNROLL
        for (int i = 0; i < (2 * N + SLICES - 1) / SLICES; i++) {
            const int t = (i * SLICES + own_slice()) / 2;
            float sum = Span<T>::FACTOR * sums[i];
            if (TAKES_SCALES<T> && a.scales)
                sum *= a.scales[3 * job.index + (DOWN ? 2 : panel)];
            const float up = DOWN ? 0 : shuffle_xor(sum, WARP_ROWS);
            const uint32_t pick = byte_of(job.picks, first + (N > 1 && t < count ? t : 0));
            if (DOWN && t < count && row < a.rows)
                a.results[pick * a.in.stride + row] = sum;
            if (!DOWN && t < count && row < a.rows && panel == 0)
                a.hidden[pick * a.hidden_stride + row] = silu(sum) * up;
        }
    }

    template <int N>
    MR_MEMBER void multiply_batch(int first, int count) const {
        if (!has_floats(0) || !has_floats(1)) {
            if constexpr (DOWN)
                quantize_inputs<N>(first, count);
            else
                stage_inputs<N>(first, count);
        }
        await_copies();
        float sums[2 * N] = {};
        if constexpr (T == ANY_TYPE)
            dot_any(first, sums);
        else
            dot_spans<T, N, 2>(0, count, sums);
        store_results<N>(first, count, sums);
    }

    // Most experts have a single pick, whose code is much shorter.
    MR_MEMBER void multiply() const {
        if (T != ANY_TYPE && job.count == 1) {
            multiply_batch<1>(0, 1);
        } else {
            MR_NO_UNROLL
            for (uint32_t first = 0; first < job.count; first += a.batch) {
                if (first)
                    sync_threads();
                multiply_batch<T == ANY_TYPE ? 1 : MR_K_EXPERT_BATCH>(first,
                                                                      imin(a.batch, job.count - first));
            }
        }
        keep();
    }
};

// The grid has a row of blocks for each job that there could be.
template <int T>
MR_DEVICE void gate_and_up(const mr_k_experts &a) {
    if constexpr (MR_K_CODEBOOK_BYTES(T) > 0) {
        copy_ranges<THREADS, USED_BYTES<T>>({Range{codebook_bytes<T>(), 0, USED_BYTES<T>}});
        copy_commit();
    }
    await_previous_kernel();
    const mr_k_job job = load_job(a);
    if (!job.count)
        return copy_wait<0>();
    const ExpertBlock<T, false> block = {a, job};
    block.start_copies();
    block.multiply();
}

// The weights are loaded while gate and up still run.
template <int T>
MR_DEVICE void down(const mr_k_experts &a) {
    const mr_k_job job = load_job(a);
    if (!job.count)
        return await_previous_kernel();
    const ExpertBlock<T, true> block = {a, job};
    block.start_copies();
    await_previous_kernel();
    block.multiply();
}

// The kernels with a codebook need more shared memory, and so fewer blocks fit.
#define MR_EXPERT_KERNEL(name, body, type)                                                                   \
    MR_EARLY_KERNEL(expert_matvec_##name, THREADS, MR_MIN_BLOCKS(MR_K_CODEBOOK_BYTES(type) > 0 ? 5 : 6, 24), \
                    mr_k_experts) {                                                                          \
        (body)(a);                                                                                           \
    }
#define MR_GATE_KERNEL(type) MR_EXPERT_KERNEL(gate_up_##type, gate_and_up<MR_##type>, MR_##type)
#define MR_DOWN_KERNEL(type) MR_EXPERT_KERNEL(down_##type, down<MR_##type>, MR_##type)
MR_K_GATE_TYPES(MR_GATE_KERNEL)
MR_K_DOWN_TYPES(MR_DOWN_KERNEL)
MR_EXPERT_KERNEL(gate_up_any, gate_and_up<ANY_TYPE>, ANY_TYPE)
MR_EXPERT_KERNEL(down_any, down<ANY_TYPE>, ANY_TYPE)
