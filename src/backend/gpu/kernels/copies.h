// Copies to shared memory that overlap other work on every GPU. Where copy_async is a plain load and store,
// each copy would wait for memory in turn, so there the data waits in registers until it is needed.
#ifndef MR_KERNELS_COPIES_H
#define MR_KERNELS_COPIES_H

#include "common.h"

// A thread's N copies of 16 bytes from global or host memory. Start them all and call copy_commit. `finish`
// then works as copy_wait does, and is told each copy's target again.
template <int N>
struct Copies {
    Words4 held[N];

    MR_MEMBER void start([[maybe_unused]] int i, [[maybe_unused]] void *to, const void *from) {
        if constexpr (ASYNC_COPY)
            copy_async(to, from);
        else
            held[i] = load_global(from);
    }

    template <int PENDING, class Target>
    MR_MEMBER void finish([[maybe_unused]] Target target) const {
        copy_wait<PENDING>();
        if constexpr (!ASYNC_COPY) {
            MR_UNROLL
            for (int i = 0; i < N; i++)
                store(target(i), held[i]);
        }
    }
};

#endif
