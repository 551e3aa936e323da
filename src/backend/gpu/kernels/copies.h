// Copies to shared memory that overlap other work on every GPU. Where copy_async is a plain load and store,
// each copy would wait for memory in turn, so there the data waits in registers until it is needed.
#ifndef MR_KERNELS_COPIES_H
#define MR_KERNELS_COPIES_H

#include "common.h"

// A thread's N copies of 16 bytes from global or host memory. Start them all and call copy_commit. `finish`
// then works as copy_wait does, and is told each copy's target again.
template <int N>
struct Copies {
#if defined(MR_SIMULATED) || (defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800)
    MR_MEMBER void start(int, void *to, const void *from) {
        copy_async(to, from);
    }

    template <int PENDING, class Target>
    MR_MEMBER void finish(Target) const {
        copy_wait<PENDING>();
    }
#else
    Words4 held[N];

    MR_MEMBER void start(int i, void *, const void *from) {
        held[i] = load_global(from);
    }

    template <int PENDING, class Target>
    MR_MEMBER void finish(Target target) const {
        MR_UNROLL
        for (int i = 0; i < N; i++)
            store(target(i), held[i]);
    }

    // On AMD, load_streaming also says that the address is not in shared memory.
    static MR_MEMBER Words4 load_global(const void *from) {
#ifdef __HIP__
        return load_streaming<Words4>(from);
#else
        return load<Words4>(from);
#endif
    }
#endif
};

#endif
