// The largest logits of each row (mr_top_logits), without sorting anything.
//
// Token t belongs to class t % THREADS. The threshold is the median of the classes' maxima, which about
// THREADS * ln 2 = 177 tokens exceed. Likely tokens have neighbouring ids, and so fall into different
// classes. A cell is the tokens of one class in one slice of the vocabulary: only cells whose maximum exceeds
// the threshold are read a second time.
#include "common.h"
#include "logits_args.h"

constexpr int THREADS = MR_K_TOP_THREADS;
constexpr int LOADS = 16; // in flight for a thread: a whole cell of the real vocabulary
constexpr uint32_t INFINITE = 0x7f800000;

// Calls `visit` with each logit of a cell and its token.
template <class Visit>
MR_DEVICE void for_cell(const mr_k_top_logits &a, int slice, int token_class, Visit visit) {
    const float *logits = a.logits + (size_t)block_y() * a.stride;
    const int start = slice * a.slice_tokens, end = imin(start + a.slice_tokens, a.tokens);
    MR_NO_UNROLL
    for (int first = start + ((token_class - start) & (THREADS - 1)); first < end; first += LOADS * THREADS) {
        float x[LOADS];
        MR_UNROLL
        for (int i = 0; i < LOADS; i++)
            x[i] = first + i * THREADS < end ? logits[first + i * THREADS] : LOWEST;
        MR_UNROLL
        for (int i = 0; i < LOADS; i++)
            visit(x[i], first + i * THREADS);
    }
}

// Block (x, y) takes slice x of row y, and a thread one cell. A logit that is not finite counts as infinity.
MR_KERNEL(logit_maxima, THREADS, 2, mr_k_top_logits) {
    float best = LOWEST;
    if (!(a.skipped >> block_x() & 1))
        for_cell(a, block_x(), thread_id(), [&](float logit, int) {
            best = (float_bits(logit) & INFINITE) == INFINITE ? bits_float(INFINITE) : maximum(best, logit);
        });
    a.maxima[(block_y() * MR_K_TOP_SLICES + block_x()) * THREADS + thread_id()] = best;
}

struct TopShared {
    float class_maxima[THREADS];
    mr_token_logit tokens[MR_TOP_LOGITS];
    uint32_t cells[MR_TOP_LOGITS]; // slice * THREADS + class
    uint32_t cell_count, token_count, not_finite;
    float threshold;
};
static_assert(sizeof(TopShared) <= MR_K_TOP_SHARED, "the host reserves too little");
static_assert(MR_TOP_LOGITS == THREADS, "a thread takes one cell, and writes one token");

// Returns the old count. The offset is always 0, but hides from the compiler that all lanes add to one word.
// It would combine them with shuffles, and this kernel also serves GPUs on which those fail the self-test.
MR_DEVICE uint32_t count_one(const mr_k_top_logits &a, uint32_t *counter) {
    return atomic_add(counter + (thread_id() >= THREADS * (int)a.slices), 1);
}

// How many classes have a larger maximum than this thread's. Among equals the lower class ranks first.
MR_DEVICE int rank_of(const TopShared &shared, float own) {
    int rank = 0;
    MR_NO_UNROLL
    for (int first = 0; first < THREADS; first += 8) {
        float others[8];
        load_floats(shared.class_maxima + first, others);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            rank += (others[i] > own) | ((others[i] == own) & (first + i < thread_id()));
    }
    return rank;
}

// Block (0, y) takes row y. If the tokens do not fit, it posts none.
MR_KERNEL(top_logits, THREADS, 1, mr_k_top_logits) {
    TopShared &shared = *reinterpret_cast<TopShared *>(shared_memory());
    const float *maxima = a.maxima + block_y() * MR_K_TOP_SLICES * THREADS + thread_id();
    float cells[MR_K_TOP_SLICES], own = LOWEST;
    MR_UNROLL
    for (int slice = 0; slice < MR_K_TOP_SLICES; slice++)
        cells[slice] = slice < (int)a.slices ? maxima[slice * THREADS] : LOWEST;
    const uint32_t seq_no = *a.seq_no;
    MR_UNROLL
    for (int slice = 0; slice < MR_K_TOP_SLICES; slice++)
        own = maximum(own, cells[slice]);
    shared.class_maxima[thread_id()] = own;
    if (thread_id() == 0)
        shared.cell_count = shared.token_count = 0;
    sync_threads();

    const int rank = rank_of(shared, own);
    if (rank == 0)
        shared.not_finite = float_bits(own) == INFINITE;
    if (rank == THREADS / 2)
        shared.threshold = own;
    sync_threads();

    const float threshold = shared.threshold;
    uint64_t above = 0;
    MR_UNROLL
    for (int slice = 0; slice < MR_K_TOP_SLICES; slice++)
        above |= (uint64_t)(cells[slice] > threshold) << slice;
    for (; above; above &= above - 1) {
        const uint64_t below = (above - 1) & ~above;
        const uint32_t at = count_one(a, &shared.cell_count);
        if (at < MR_TOP_LOGITS)
            shared.cells[at] = (popcount((uint32_t)below) + popcount(below >> 32)) * THREADS + thread_id();
    }
    sync_threads();

    if (thread_id() < (int)shared.cell_count) {
        const uint32_t cell = shared.cells[thread_id()];
        for_cell(a, cell / THREADS, cell % THREADS, [&](float logit, int token) {
            const uint32_t at = logit > threshold ? count_one(a, &shared.token_count) : UINT32_MAX;
            if (at < MR_TOP_LOGITS)
                shared.tokens[at] = {logit, (uint32_t)token};
        });
    }
    sync_threads();

    const bool complete =
        !shared.not_finite && shared.cell_count <= MR_TOP_LOGITS && shared.token_count <= MR_TOP_LOGITS;
    const uint32_t count = complete ? shared.token_count : 0;
    mr_k_posted_top &out = a.out[block_y()];
    if (thread_id() < (int)count)
        store(out.top.tokens + thread_id(), load<Words2>(shared.tokens + thread_id()));
    if (thread_id() == 0)
        store(&out.top, Words2{{complete ? float_bits(threshold) : INFINITE, count}});
    sync_threads();
    if (thread_id() == 0)
        host_release(&out.posted, seq_no);
}
