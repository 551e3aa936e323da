// The calls that a warp's lanes make together.
#ifndef MR_TESTS_SIM_WARP_H
#define MR_TESTS_SIM_WARP_H

#include "sim/lane.h"

namespace sim {

// Reads the operands that all 32 lanes left, and leaves each its result.
void carry_out(Call call, Lane *lanes);
const char *call_name(Call call);

} // namespace sim

#endif
