// Runs a kernel's grid on the calling thread.
#ifndef MR_TESTS_SIM_EXECUTOR_H
#define MR_TESTS_SIM_EXECUTOR_H

#include "sim/lane.h"

#include <string>

namespace sim {

// What fresh memory holds: NaN in every float format.
constexpr int GARBAGE = 0xff;

struct Launch {
    const Kernel *kernel;
    uint32_t x, y, z;
    uint32_t shared_bytes;
    const void *arguments;
};

// Returns what the kernel did wrong, or nothing.
std::string execute(const Launch &launch);

} // namespace sim

#endif
