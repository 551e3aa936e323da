// An instruction's text, as LLVM's disassembler prints it, cut into its parts.
#ifndef MR_TESTS_RDNA_SYNTAX_H
#define MR_TESTS_RDNA_SYNTAX_H

#include "rdna/instruction.h"

#include <optional>
#include <stdexcept>
#include <string_view>

namespace rdna {

// An instruction, or a form of one, that the interpreter has not been taught.
struct Unknown : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// How an instruction reads an operand, which decides what its constants and modifiers mean.
enum class Type : uint8_t { B16, F16, B32, F32, B64, I64, LANE_MASK, LANE_NUMBER };

class Syntax {
  public:
    Syntax(std::string_view text, int generation);

    std::string name; // as gfx11 spells it, without the suffix of its encoding
    int generation;   // 10, 11 or 12

    size_t operand_count() const { return operands_.size(); }
    std::string_view operand_text(size_t i) const { return operands_.at(i); }
    Operand source(size_t i, Type type = Type::B32) const;
    Operand result(size_t i) const;

    // Each of these uses up the modifier, which is written `name`, `name:value` or `name(value)`.
    std::optional<std::string> take(std::string_view modifier);
    int32_t take_number(std::string_view modifier, int32_t absent = 0);
    // A list such as op_sel:[0,1,0], with element i in bit i.
    uint32_t take_bits(std::string_view modifier, uint32_t absent = 0);
    // Throws if a modifier is left, since ignoring it could change a result.
    void finish() const;

  private:
    std::vector<std::string> operands_;
    std::vector<std::pair<std::string, std::string>> modifiers_;
};

// The numbers of a list such as [1,0,3,2].
std::vector<int> numbers_of(const std::string &list);

} // namespace rdna

#endif
