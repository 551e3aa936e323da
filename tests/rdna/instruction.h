// A decoded RDNA instruction.
#ifndef MR_TESTS_RDNA_INSTRUCTION_H
#define MR_TESTS_RDNA_INSTRUCTION_H

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace rdna {

constexpr int LANES = 32;
constexpr uint32_t ALL_LANES = ~0U;

// One vector register.
struct alignas(64) Lanes {
    uint32_t v[LANES];
};

// Scalar registers, numbered as in the instruction set. Writes to `null` land behind them.
enum : uint16_t { VCC = 106, TTMP = 108, M0 = 124, EXEC = 126, SGPRS = 128, DISCARDED = 128 };
// The interpreter has two vector registers of its own.
enum : uint16_t { VGPRS = 256, SPARE_RESULT = 256, SPARE_SOURCE = 257 };

// The flat address of the workgroup's LDS. No allocation of the host is as high.
constexpr uint64_t LDS_APERTURE = uint64_t{1} << 56;

struct Operand {
    enum Kind : uint8_t { NONE, VGPR, SGPR, CONSTANT };
    Kind kind = NONE;
    bool plain = true; // none of the fields below `value` changes it
    uint16_t index = 0, count = 1;
    uint64_t value = 0; // of a constant

    uint8_t shift = 0, bits = 32; // the part of the register that is read or written
    bool sign_extend = false;
    bool from_f16 = false;         // a source of a mixed-precision instruction
    bool preserve = false;         // a result leaves the rest of its register alone
    bool clamp = false;            // an f32 result is held to [0, 1]
    uint32_t keep = ~0U, flip = 0; // abs and neg of a source, as (x & keep) ^ flip
};

// Each half of each VGPR, and then each SGPR.
struct RegisterSet {
    std::array<uint64_t, (2 * VGPRS + SGPRS) / 64> words = {};

    void add(const Operand &operand);
    RegisterSet &operator|=(const RegisterSet &other) {
        for (size_t i = 0; i < words.size(); i++)
            words[i] |= other.words[i];
        return *this;
    }
    bool overlaps(const RegisterSet &other) const {
        uint64_t common = 0;
        for (size_t i = 0; i < words.size(); i++)
            common |= words[i] & other.words[i];
        return common != 0;
    }
};

// What executed instructions are counted by. A dual-issue pair counts once.
enum Unit : uint8_t { SALU, SMEM, VALU, TRANSCENDENTAL, CROSS_LANE, WMMA, LDS, VMEM, WAIT, UNITS };

// The queues of operations that complete after they issue, and that s_waitcnt waits for.
enum Counter : uint8_t { LOAD_COUNTER, LDS_COUNTER, SCALAR_COUNTER, COUNTERS };

struct Wave;
struct Instruction;
using Execute = void (*)(Wave &, const Instruction &);

struct Instruction {
    Execute execute = nullptr;
    Unit unit = SALU;
    uint8_t counters = 0; // a bit for each Counter that it raises
    RegisterSet touched;  // `reads` and `writes` together
    Operand result, carry;
    std::array<Operand, 4> sources;
    // Offsets of a memory instruction; the distance of a branch; what may stay outstanding after a wait.
    std::array<int32_t, COUNTERS> numbers = {};
    // The lane that each lane reads through DPP, or -1 for a zero; and the lanes that take part.
    std::array<int32_t, LANES> from_lane = {};
    uint32_t enabled = ALL_LANES;
    std::vector<Instruction> parts; // of a dual-issue, packed or DPP instruction

    RegisterSet reads, writes;
    uint64_t address = 0; // as the program counter reads
    uint32_t bytes = 0;
    std::string text;
};

} // namespace rdna

#endif
