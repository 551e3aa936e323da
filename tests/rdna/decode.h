// From an instruction's text to something that a wave can execute. Meanings follow AMD's RDNA 1 to 4
// instruction set guides, and spellings LLVM's AMDGPU assembler syntax.
#ifndef MR_TESTS_RDNA_DECODE_H
#define MR_TESTS_RDNA_DECODE_H

#include "rdna/syntax.h"

namespace rdna {

// Throws Unknown.
Instruction decode(std::string_view text, int generation);

// Each of these fills in the instructions of its own kind, and returns false for any other.
bool decode_control(Syntax &syntax, Instruction &instruction);
bool decode_scalar(Syntax &syntax, Instruction &instruction);
bool decode_vector(Syntax &syntax, Instruction &instruction);
bool decode_memory(Syntax &syntax, Instruction &instruction);
bool decode_cross_lane(Syntax &syntax, Instruction &instruction);
bool decode_wmma(Syntax &syntax, Instruction &instruction);

// If `syntax` has DPP modifiers, makes `instruction` read its first source from other lanes.
void add_dpp(Syntax &syntax, Instruction &instruction);
// Makes one instruction of two that both read their sources before either writes.
Instruction side_by_side(Instruction first, Instruction second);

} // namespace rdna

#endif
