// A wave's outstanding memory operations. The interpreter completes each as it issues, so this is what finds
// a register that is used before the s_waitcnt that the hardware needs.
#ifndef MR_TESTS_RDNA_WAITS_H
#define MR_TESTS_RDNA_WAITS_H

#include "rdna/instruction.h"

namespace rdna {

class Waits {
  public:
    void clear();
    void issue(const Instruction &instruction);
    // Completes all but the newest `left` operations of a counter. Scalar loads return in any order, so only
    // a wait for all of them completes one.
    void wait(Counter counter, size_t left);

    // Whether a vector load is outstanding. gfx12's global_inv shares their counter, but is none.
    bool has_load() const;

    bool may_conflict(const Instruction &instruction) const { return pending_.overlaps(instruction.touched); }
    // An outstanding operation whose result `instruction` reads or overwrites, or null.
    const Instruction *conflict(const Instruction &instruction, int generation) const;

  private:
    std::array<std::vector<const Instruction *>, COUNTERS> queues_; // oldest first
    RegisterSet pending_;                                           // all that they write
};

} // namespace rdna

#endif
