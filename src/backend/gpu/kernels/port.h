// The portability layer: everything that kernels may use of a GPU. CUDA, HIP and the simulator each have a
// header that defines the same names, and port_cuda.h documents them. Blocks have one dimension and whole
// warps of 32 lanes.
#ifndef MR_KERNELS_PORT_H
#define MR_KERNELS_PORT_H

#include <stddef.h>
#include <stdint.h>

constexpr int WARP = 32;

struct alignas(8) Words2 {
    uint32_t v[2];
};
struct alignas(16) Words4 {
    uint32_t v[4];
};
struct alignas(8) Floats2 {
    float v[2];
};
struct alignas(16) Floats4 {
    float v[4];
};

// A lane's share of a 16 x 16 MMA accumulator: element i is at tile_row(i), tile_col(i).
struct Tile {
    float v[8];
};

#if defined(MR_SIMULATED)
#include "port_sim.h"
#elif defined(__HIP__)
#include "port_hip.h"
#else
#include "port_cuda.h"
#endif

// Only CUDA overlaps a kernel with the one before it.
#ifndef MR_EARLY_KERNEL
#define MR_EARLY_KERNEL MR_KERNEL
MR_DEVICE void await_previous_kernel() {}
MR_DEVICE Words4 load_early(const void *from) {
    return *static_cast<const Words4 *>(from);
}
#endif

#endif
