// Runs a kernel's grid on the calling thread.
#ifndef MR_TESTS_RDNA_DISPATCH_H
#define MR_TESTS_RDNA_DISPATCH_H

#include "rdna/code_object.h"

namespace rdna {

struct Launch {
    const Kernel *kernel;
    std::array<uint32_t, 3> grid; // in workgroups
    uint32_t threads, dynamic_lds_bytes;
    std::vector<uint8_t> arguments;
};

// Instructions executed, each by one wave: by Unit, then the vector loads, and then those of them that began
// a batch, because the wave had no other in flight.
enum : uint8_t { LOADS = UNITS, LOAD_BATCHES, COUNTS };
using Counts = std::array<uint64_t, COUNTS>;

// `allocations` is all the memory that the kernel may write. A fault ends the process.
Counts run(const Launch &launch, std::vector<Range> allocations);

} // namespace rdna

#endif
