// The activations' way into the quantised GEMM of mmq.h: how they are stored, and how a block stages them in
// shared memory.
#ifndef MR_KERNELS_MMQ_ACTIVATIONS_H
#define MR_KERNELS_MMQ_ACTIVATIONS_H

#include "common.h"
#include "mmq_args.h"

constexpr int MMQ_THREADS = MR_K_MMQ_THREADS, LINE = sizeof(mr_k_line);
// Of the activations, in shared memory. Without asynchronous copies the next one waits in registers.
constexpr int STAGES = ASYNC_COPY ? 2 : 1;

// Stores an octet of activations that starts at `column` of a row. Eight neighbouring lanes have one line.
MR_DEVICE void store_octet(const mr_k_mmq_rows &out, uint32_t row, uint32_t column, const float (&x)[8],
                           bool live) {
    uint8_t *start = out.data + (size_t)row * out.row_bytes;
    if (out.form == MR_K_X16) {
        if (live)
            store_x16(reinterpret_cast<uint16_t *>(start) + column, x);
        return;
    }
    mr_k_line &line =
        *reinterpret_cast<mr_k_line *>(start + (size_t)(column / MR_K_MMQ_STEP) * out.step_bytes);
    const uint32_t octet = column % MR_K_MMQ_STEP / 8;
    if (out.form == MR_K_INT8_FOR_Q2_0) {
        const Quantized<8, MR_K_MMQ_STEP> own(x);
        const uint32_t low = byte_perm(own.word(0), own.word(1), 0x5140),
                       high = byte_perm(own.word(0), own.word(1), 0x7362);
        const uint32_t odd = octet % 2, other = shuffle_xor(odd ? low : high, 1);
        const uint32_t first = odd ? other : low, second = odd ? high : other;
        if (!live)
            return;
        store(line.codes + 32 * odd + octet / 2 * 4, byte_perm(first, second, 0x5410));
        store(line.codes + 32 * odd + octet / 2 * 4 + 16, byte_perm(first, second, 0x7632));
        if (octet == 0)
            store(line.scales, Floats4{{own.scale * (-1.0f / 64)}});
        return;
    }
    const Quantized<8> own(x);
    const float sum = warp_reduce_sum<4>(x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7]);
    if (!live)
        return;
    store(line.codes + 8 * octet, own.codes);
    if (octet % 4 == 0) {
        line.scales[octet / 4] = own.scale;
        line.extra[octet / 4] = sum;
    }
}

// The block's activations, which pass through shared memory. A stage is STEPS steps of
// `block_tokens` lines. DENSE tokens are neighbouring rows.
template <int TOKENS, bool DENSE>
struct Stages {
    static constexpr int STEPS = MR_K_MMQ_STEPS(TOKENS), PIECES = LINE / 16,
                         FETCHES = (STEPS * TOKENS * PIECES + MMQ_THREADS - 1) / MMQ_THREADS;
    const mr_k_mmq_rows &in;
    uint32_t tokens, block_tokens, begin, end;
    uint32_t sources[FETCHES]; // of the thread's pieces, or ~0

    // Token t is row row_of(t) of `in`.
    template <class RowOf>
    MR_MEMBER Stages(const mr_k_mmq_rows &in, uint32_t tokens, RowOf row_of, uint32_t block_tokens,
                     uint32_t begin, uint32_t end)
        : in(in), tokens(tokens), block_tokens(block_tokens), begin(begin), end(end) {
        MR_UNROLL
        for (int i = 0; i < FETCHES; i++) {
            const uint32_t item = i * MMQ_THREADS + thread_id(), line = item / PIECES, piece = item % PIECES;
            const uint32_t step = STEPS == 1 ? 0 : block_tokens == 16 ? line / 16 : line / 32;
            const uint32_t token = line - step * block_tokens;
            const bool exists = token < tokens && step < STEPS && piece < PIECES - (in.form == MR_K_X16);
            sources[i] = exists ? row_of(token) * in.row_bytes + step * in.step_bytes + 16 * piece : ~0u;
        }
    }

    // Calls body(column, lines, copy) for each stage, while the next is copied. A step is WIDTH columns. With
    // SPREAD the body starts those copies itself, as copy(i) for each i below FETCHES that may have tokens.
    // Otherwise `copy` does nothing.
    template <int WIDTH, bool SPREAD = false, class Body>
    MR_MEMBER void for_each(Body body) const {
        if constexpr (ASYNC_COPY)
            for_each_copied<WIDTH, SPREAD>(body);
        else
            for_each_held<WIDTH>(body);
    }

    template <class Copy>
    static MR_MEMBER void copy_all(Copy copy) {
        MR_UNROLL
        for (int i = 0; i < FETCHES; i++)
            copy(i);
    }

    // Every load is made, of some other piece if need be, so that a later wait can tell how many are pending.
    template <int WIDTH, class Body>
    MR_MEMBER void for_each_held(Body body) const {
        constexpr uint32_t STAGE = STEPS * WIDTH;
        Words4 *const stage = reinterpret_cast<Words4 *>(shared_memory()), held[FETCHES];
        auto fetch = [&](uint32_t column) {
            const uint8_t *from = in.data + (size_t)(column / WIDTH) * in.step_bytes;
            const int items = (end - column) / WIDTH * PIECES * block_tokens; // that are left
            MR_UNROLL
            for (int i = 0; i < FETCHES; i++) {
                const bool exists =
                    sources[i] != ~0u && (STEPS == 1 || i * MMQ_THREADS + thread_id() < items);
                held[i] = load_global(from + (exists ? sources[i] : 0));
            }
        };
        if (MR_K_TUNED)
            fetch(begin);
        MR_NO_UNROLL
        for (uint32_t column = begin; column < end; column += STAGE) {
            if (!MR_K_TUNED) // the portable kernels have no registers to spare
                fetch(column);
            sync_threads();
            MR_UNROLL
            for (int i = 0; i < FETCHES; i++)
                if (sources[i] != ~0u)
                    stage[i * MMQ_THREADS + thread_id()] = held[i];
            sync_threads();
            if (MR_K_TUNED)
                fetch(column + STAGE < end ? column + STAGE : column);
            body(column, reinterpret_cast<const mr_k_line *>(stage), [](int) {});
        }
    }

    template <int WIDTH, bool SPREAD, class Body>
    MR_MEMBER void for_each_copied(Body body) const {
        constexpr uint32_t STAGE = STEPS * WIDTH;
        Words4 *const first = reinterpret_cast<Words4 *>(shared_memory());
        const uint32_t size = STEPS * PIECES * block_tokens;
        const uint8_t *next = in.data + (size_t)(begin / WIDTH) * in.step_bytes;
        auto copier = [&](uint32_t stage, uint32_t column) {
            Words4 *to = reinterpret_cast<Words4 *>(shared_memory() + opaque(16 * (stage + thread_id())));
            const int items = (end - column) / WIDTH * PIECES * block_tokens; // that are left
            const uint8_t *from = next;
            next += STEPS * in.step_bytes;
            return [this, to, items, from](int i) {
                const int item = i * MMQ_THREADS + thread_id();
                if (DENSE && STEPS == 1 && WIDTH == MR_K_MMQ_STEP) { // one run, which saves registers
                    if (item < (int)tokens * PIECES)
                        copy_async(to + i * MMQ_THREADS, from + sources[0] + 16 * i * MMQ_THREADS);
                } else if (sources[i] != ~0u && ((STEPS == 1 && !SPREAD) || item < items)) {
                    copy_async(to + i * MMQ_THREADS, from + sources[i]);
                }
            };
        };
        copy_all(copier(0, begin));
        MR_NO_UNROLL
        for (uint32_t column = begin, stage = 0; column < end; column += STAGE, stage = size - stage) {
            copy_commit();
            copy_wait<0>();
            sync_threads();
            const mr_k_line *lines = reinterpret_cast<const mr_k_line *>(first + stage);
            if constexpr (SPREAD) {
                body(column, lines, copier(size - stage, column + STAGE));
            } else {
                if (column + STAGE < end)
                    copy_all(copier(size - stage, column + STAGE));
                body(column, lines, [](int) {});
            }
        }
    }
};

#endif
