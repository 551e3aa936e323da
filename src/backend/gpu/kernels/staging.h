// How a block of THREADS threads copies long ranges of global or host memory to shared memory, all at once.
#ifndef MR_KERNELS_STAGING_H
#define MR_KERNELS_STAGING_H

#include "copies.h"

// Bytes that go to shared memory. They start at a cache line, and are copied in units of 16.
struct Range {
    const uint8_t *from;
    uint32_t to; // in shared memory
    int end;     // from either
};

// A sweep is what the block copies with one instruction. This starts SWEEPS of each range, from byte `done`
// on. The first WHOLE lie within the ranges.
template <int THREADS, int SWEEPS, int WHOLE, int N>
MR_DEVICE void copy_sweeps(const Range (&ranges)[N], int done) {
    constexpr int SWEEP = 16 * THREADS;
    const int at = done + 16 * thread_id();
    if constexpr (ASYNC_COPY) {
        MR_UNROLL
        for (int r = 0; r < N; r++) {
            const uint8_t *from = ranges[r].from + (uint32_t)at;
            uint8_t *to = shared_memory() + ranges[r].to + at;
            MR_UNROLL
            for (int i = 0; i < SWEEPS; i++)
                if (i < WHOLE || at + i * SWEEP < ranges[r].end)
                    copy_async(to + i * SWEEP, from + i * SWEEP);
        }
    } else {
        // Threads past the end repeat the last copy, which is cheaper than a test. Offsets are unsigned, so
        // that a load can add them to the range's start itself.
        auto offset = [&](int i) -> uint32_t {
            const int plain = at + i % SWEEPS * SWEEP;
            return i % SWEEPS < WHOLE ? plain : imin(plain, (ranges[i / SWEEPS].end - 1) & ~15);
        };
        auto target = [&](int i) { return shared_memory() + ranges[i / SWEEPS].to + offset(i); };
        Copies<N * SWEEPS> copies;
        MR_UNROLL
        for (int i = 0; i < N * SWEEPS; i++)
            copies.start(i, target(i), ranges[i / SWEEPS].from + offset(i));
        copies.template finish<0>(target);
    }
}

// Starts copying the ranges, as copy_async does. It takes the fewest instructions if they have about USUAL
// bytes.
template <int THREADS, int USUAL, int N>
MR_DEVICE void copy_ranges(const Range (&ranges)[N]) {
    constexpr int SWEEP = 16 * THREADS;
    constexpr int WHOLE = USUAL / SWEEP, FIRST = (USUAL + SWEEP - 1) / SWEEP, LATER = ASYNC_COPY ? 1 : 6;
    int done = 0;
    if (USUAL && imin(ranges[0].end, ranges[N - 1].end) >= WHOLE * SWEEP) {
        copy_sweeps<THREADS, USUAL ? FIRST : 1, WHOLE>(ranges, 0);
        done = FIRST * SWEEP;
    }
    MR_NO_UNROLL
    for (; done < ranges[0].end || done < ranges[N - 1].end; done += LATER * SWEEP)
        copy_sweeps<THREADS, LATER, 0>(ranges, done);
}

// From sm_90 on one thread can hand whole ranges to the copy engine, which leaves the load units free.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define MR_BULK_COPY

// One thread starts copying ranges that are not read again soon. `barrier` is 8 bytes of shared memory, used
// once.
template <int N>
MR_DEVICE void copy_bulk(const Range (&ranges)[N], void *barrier) {
    uint32_t bytes[N], total = 0;
    MR_UNROLL
    for (int r = 0; r < N; r++)
        total += bytes[r] = (ranges[r].end + 15) & ~15;
    uint64_t policy;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;\n\t"
                 "mbarrier.init.shared.b64 [%1], 1;\n\t"
                 "fence.mbarrier_init.release.cluster;\n\t"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%1], %2;"
                 : "=&l"(policy)
                 : "r"(shared_address(barrier)), "r"(total)
                 : "memory");
    MR_UNROLL
    for (int r = 0; r < N; r++)
        asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared_memory() + ranges[r].to)),
                     "l"(ranges[r].from), "r"(bytes[r]), "r"(shared_address(barrier)), "l"(policy)
                     : "memory");
}

// Returns when they have arrived. A sync_threads must lie between the two calls.
MR_DEVICE void bulk_wait(void *barrier) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }" ::
            "r"(shared_address(barrier))
        : "memory");
}

#endif

#endif
