// Chooses the decoder of an instruction, and works out which registers it reads and writes.
#include "rdna/decode.h"

#include "rdna/wave.h"

namespace rdna {
namespace {

void settle(Operand &operand) {
    operand.plain = operand.bits == 32 && operand.keep == ~0U && !operand.flip && !operand.clamp;
}

// Works out what follows from the operands.
void complete(Instruction &instruction) {
    for (Operand *result : {&instruction.result, &instruction.carry}) {
        settle(*result);
        instruction.writes.add(*result);
    }
    for (Operand &source : instruction.sources) {
        settle(source);
        instruction.reads.add(source);
    }
    for (Instruction &part : instruction.parts) {
        complete(part);
        instruction.reads |= part.reads;
        instruction.writes |= part.writes;
    }
    instruction.touched = instruction.reads;
    instruction.touched |= instruction.writes;
}

Instruction decode_one(std::string_view text, int generation) {
    Syntax syntax(text, generation);
    Instruction instruction;
    for (auto decoder :
         {decode_control, decode_scalar, decode_vector, decode_memory, decode_cross_lane, decode_wmma})
        if (decoder(syntax, instruction)) {
            syntax.finish();
            return instruction;
        }
    throw Unknown("the opcode " + syntax.name);
}

void run_parts(Wave &wave, const Instruction &instruction) {
    for (const Instruction &part : instruction.parts)
        part.execute(wave, part);
}

void run_parts_and_move(Wave &wave, const Instruction &instruction) {
    run_parts(wave, instruction);
    wave.write(instruction.result, wave.v[SPARE_RESULT]);
}

} // namespace

Instruction side_by_side(Instruction first, Instruction second) {
    Instruction both;
    both.unit = VALU;
    both.execute = run_parts;
    for (const Operand &source : second.sources)
        if (source.kind == Operand::VGPR && source.index == first.result.index) {
            both.execute = run_parts_and_move;
            both.result = first.result;
            first.result = {};
            first.result.kind = Operand::VGPR;
            first.result.index = SPARE_RESULT;
        }
    both.parts = {std::move(first), std::move(second)};
    return both;
}

Instruction decode(std::string_view text, int generation) {
    const size_t cut = text.find("::");
    Instruction instruction = cut == std::string_view::npos
                                  ? decode_one(text, generation)
                                  : side_by_side(decode_one(text.substr(0, cut), generation),
                                                 decode_one(text.substr(cut + 2), generation));
    complete(instruction);
    instruction.text = text;
    return instruction;
}

} // namespace rdna
