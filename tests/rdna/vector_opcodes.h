// The vector ALU's instructions that work within each lane.
#ifndef MR_TESTS_RDNA_VECTOR_OPCODES_H
#define MR_TESTS_RDNA_VECTOR_OPCODES_H

#include "rdna/syntax.h"

namespace rdna {

struct VectorOpcode {
    Execute execute;
    Type result;
    std::vector<Type> sources; // if the text has one fewer, the last is VCC or the result's register
    bool has_carry;            // a lane mask, which follows the result
    Unit unit;
};

// Comparisons are listed by type alone, as v_cmp_f32, and take their outcomes from `numbers[0]`. An integer
// instruction that saturates has " clamp" after its name. Null if there is none.
const VectorOpcode *find_vector_opcode(const std::string &name);

} // namespace rdna

#endif
