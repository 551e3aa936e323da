// Reads and writes a wave's operands.
#include "rdna/wave.h"

#include "rdna/code_object.h"
#include "sim/floats.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace rdna {

const Lanes &Wave::read_slowly(const Operand &operand, Lanes &room) const {
    if (operand.kind == Operand::VGPR) {
        room = v[operand.index];
    } else {
        const uint32_t value = scalar(operand);
        EACH_LANE room.v[lane] = value;
    }
    if (operand.plain)
        return room;
    const int above = 32 - operand.shift - operand.bits, unused = 32 - operand.bits;
    if (operand.sign_extend)
        EACH_LANE room.v[lane] = static_cast<uint32_t>(static_cast<int32_t>(room.v[lane] << above) >> unused);
    else
        EACH_LANE room.v[lane] = room.v[lane] << above >> unused;
    const uint32_t keep = operand.keep, flip = operand.flip;
    EACH_LANE room.v[lane] = (room.v[lane] & keep) ^ flip;
    if (operand.from_f16)
        EACH_LANE room.v[lane] = sim::to_bits(sim::from_f16(room.v[lane]));
    return room;
}

const Lanes &Wave::read_high(const Operand &operand, Lanes &room) const {
    if (operand.kind == Operand::VGPR)
        return v[operand.index + 1];
    const auto value = static_cast<uint32_t>(scalar64(operand) >> 32);
    EACH_LANE room.v[lane] = value;
    return room;
}

void Wave::write_slowly(const Operand &operand, const Lanes &values, int after) {
    Lanes made = values;
    if (operand.clamp)
        EACH_LANE {
            const float x = sim::from_bits(made.v[lane]);
            made.v[lane] = sim::to_bits(x > 1 ? 1 : x > 0 ? x : 0); // a NaN gives 0
        }
    Lanes &to = v[operand.index + after];
    const uint32_t shift = operand.shift, field = ~0U >> (32 - operand.bits) << shift;
    const uint32_t written = operand.preserve ? field : ~0U, active = exec();
    EACH_LANE {
        const uint32_t changed = active >> lane & 1 ? written : 0;
        to.v[lane] = (to.v[lane] & ~changed) | (made.v[lane] << shift & field & changed);
    }
}

void Wave::fault(const Instruction &instruction, const std::string &what) const {
    using std::to_string;
    const Kernel &kernel = *dispatch->kernel;
    const auto &[x, y, z] = dispatch->workgroup;
    stop("kernel " + kernel.name + "+" + hex(instruction.address - kernel.code.start) + ", workgroup (" +
         to_string(x) + ", " + to_string(y) + ", " + to_string(z) + "), wave " + to_string(number) + ": `" +
         instruction.text + "` " + what);
}

void stop(const std::string &message) {
    std::fprintf(stderr, "RDNA interpreter: %s\n", message.c_str());
    std::_Exit(70);
}

std::string hex(uint64_t number) {
    char text[24];
    std::snprintf(text, sizeof text, "0x%" PRIx64, number);
    return text;
}

} // namespace rdna
