// The state of one wave of 32 lanes, and its operands.
#ifndef MR_TESTS_RDNA_WAVE_H
#define MR_TESTS_RDNA_WAVE_H

#include "rdna/waits.h"

#include <cstring>

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

namespace rdna {

struct Kernel;

struct Range {
    uint64_t start = 0, end = 0;
    bool holds(uint64_t first, uint64_t last) const { return start <= first && first <= last && last < end; }
};

// What the waves of one dispatch share.
struct Dispatch {
    const Kernel *kernel = nullptr;
    std::vector<Range> readable, writable;
    std::vector<uint8_t> lds; // of the workgroup that is running
    std::array<uint32_t, 3> workgroup = {};
};

struct Wave {
    enum State : uint8_t { RUNNING, AT_BARRIER, ENDED };

    Lanes v[VGPRS + 2];
    uint32_t s[SGPRS + 2];
    bool scc;
    State state;
    const Instruction *next;
    Waits waits;
    Dispatch *dispatch;
    uint32_t number; // in its workgroup

    uint32_t &exec() { return s[EXEC]; }

    uint32_t scalar(const Operand &operand) const {
        return operand.kind == Operand::SGPR ? s[operand.index] : static_cast<uint32_t>(operand.value);
    }
    uint64_t scalar64(const Operand &operand) const {
        return operand.kind == Operand::SGPR ? s[operand.index] | uint64_t{s[operand.index + 1]} << 32
                                             : operand.value;
    }
    void set_scalar(const Operand &operand, uint64_t value) {
        s[operand.index] = static_cast<uint32_t>(value);
        if (operand.count == 2)
            s[operand.index + 1] = static_cast<uint32_t>(value >> 32);
    }

    // Each lane's value of a source of up to 32 bits, which may be left in `room`.
    const Lanes &read(const Operand &operand, Lanes &room) const {
        return operand.kind == Operand::VGPR && operand.plain ? v[operand.index] : read_slowly(operand, room);
    }
    // The upper 32 bits of a source of 64.
    const Lanes &read_high(const Operand &operand, Lanes &room) const;
    // Writes the active lanes of the result's register, or of the one `after` it.
    void write(const Operand &operand, const Lanes &values, int after = 0) {
        if (operand.plain && exec() == ALL_LANES)
            v[operand.index + after] = values;
        else
            write_slowly(operand, values, after);
    }

    // Ends the process, as AMD's runtime does at a kernel's fault.
    [[noreturn]] void fault(const Instruction &instruction, const std::string &what) const;

  private:
    const Lanes &read_slowly(const Operand &operand, Lanes &room) const;
    void write_slowly(const Operand &operand, const Lanes &values, int after);
};

// Bit 0 of each lane.
inline uint32_t mask_of(const Lanes &values) {
    uint32_t mask = 0;
    EACH_LANE mask |= (values.v[lane] & 1) << lane;
    return mask;
}

// Ends the process with a message and the exit status 70.
[[noreturn]] void stop(const std::string &message);

std::string hex(uint64_t number);

} // namespace rdna

#endif
