// The forms of the vector ALU's instructions: operand selects, packed halves, mixed precision, comparisons.
#include "rdna/decode.h"
#include "rdna/values.h"
#include "rdna/vector_opcodes.h"
#include "rdna/wave.h"

#include <utility>

namespace rdna {
namespace {

bool starts(const std::string &name, const char *start) {
    return name.rfind(start, 0) == 0;
}

bool is_narrow(Type type) {
    return type == Type::B16 || type == Type::F16;
}

Operand scalar_register(uint16_t index) {
    Operand operand;
    operand.kind = Operand::SGPR;
    operand.index = index;
    return operand;
}

// The text may have named the half already, as in v1.h. From gfx10 on, a result leaves the other half alone.
void select_half(Operand &operand, bool high) {
    if (operand.bits == 32)
        operand.shift = high ? 16 : 0;
    operand.bits = 16;
    operand.preserve = true;
}

// gfx10's sub-dword addressing.
void select_field(Operand &operand, const std::string &field) {
    operand.bits = field == "DWORD" ? 32 : starts(field, "WORD") ? 16 : 8;
    operand.shift = field == "DWORD" ? 0 : operand.bits * (field.back() - '0');
}

void add_sdwa(Syntax &syntax, Instruction &instruction) {
    if (const auto field = syntax.take("dst_sel")) {
        const auto unused = syntax.take("dst_unused");
        if (unused == "UNUSED_SEXT")
            throw Unknown("dst_unused:UNUSED_SEXT");
        select_field(instruction.result, *field);
        instruction.result.preserve = unused == "UNUSED_PRESERVE";
    }
    for (int i = 0; i < 2; i++)
        if (const auto field = syntax.take(i ? "src1_sel" : "src0_sel"))
            select_field(instruction.sources[i], *field);
}

// Bit i of `halves` selects the high half of source i, and the next bit that of the result.
Instruction with_operands(const Syntax &syntax, const VectorOpcode &opcode, uint32_t halves) {
    Instruction instruction;
    instruction.execute = opcode.execute;
    instruction.unit = opcode.unit;
    size_t place = 0;
    instruction.result = starts(syntax.name, "v_cmpx_") ? scalar_register(EXEC) : syntax.result(place++);
    if (is_narrow(opcode.result))
        select_half(instruction.result, halves >> opcode.sources.size() & 1);
    if (opcode.has_carry)
        instruction.carry = syntax.result(place++);
    for (size_t i = 0; i < opcode.sources.size() && opcode.sources[i] != Type::LANE_NUMBER; i++, place++) {
        const Type type = opcode.sources[i];
        const bool implicit = place == syntax.operand_count();
        Operand &source = instruction.sources[i];
        source = implicit && type == Type::LANE_MASK ? scalar_register(VCC)
                                                     : syntax.source(implicit ? 0 : place, type);
        if (is_narrow(type))
            select_half(source, halves >> i & 1);
        else if (halves >> i & 1)
            throw Unknown("op_sel on a source of 32 bits");
    }
    return instruction;
}

// op_sel_hi says which sources are f16, and op_sel which half of those is meant.
Instruction mixed_precision(Syntax &syntax, const VectorOpcode &opcode) {
    const uint32_t halves = syntax.take_bits("op_sel"), narrow = syntax.take_bits("op_sel_hi");
    Instruction instruction = with_operands(syntax, opcode, syntax.name == "v_fma_mixhi_f16" ? 8 : 0);
    for (size_t i = 0; i < 3; i++)
        if (narrow >> i & 1) {
            Operand &source = instruction.sources[i] = syntax.source(i + 1, Type::F16);
            select_half(source, halves >> i & 1);
            source.from_f16 = true;
        }
    return instruction;
}

// A packed instruction is a 16-bit one for each half of its result.
bool decode_packed(Syntax &syntax, Instruction &instruction) {
    std::string name = "v_" + syntax.name.substr(std::string_view("v_pk_").size());
    if (name == "v_add_u16" || name == "v_sub_u16" || name == "v_add_i16" || name == "v_sub_i16")
        name = name.substr(0, std::string_view("v_add").size()) + "_nc_u16";
    const VectorOpcode *opcode = find_vector_opcode(name);
    if (!opcode || !is_narrow(opcode->result))
        return false;
    const size_t count = opcode->sources.size();
    const auto half = [&](uint32_t halves, uint32_t negated) {
        Instruction part = with_operands(syntax, *opcode, halves);
        for (size_t i = 0; i < count; i++)
            part.sources[i].flip = negated >> i & 1 ? 0x8000 : 0;
        return part;
    };
    const uint32_t low = syntax.take_bits("op_sel"), high = syntax.take_bits("op_sel_hi", low_bits(count));
    instruction = side_by_side(half(low, syntax.take_bits("neg_lo")),
                               half(high | 1U << count, syntax.take_bits("neg_hi")));
    return true;
}

// gfx12's v_s_rcp_f32 and its like have scalar operands, and ignore EXEC.
void run_on_scalars(Wave &wave, const Instruction &instruction) {
    const uint32_t exec = std::exchange(wave.exec(), ALL_LANES);
    instruction.parts[0].execute(wave, instruction.parts[0]);
    wave.exec() = exec;
    wave.set_scalar(instruction.result, wave.v[SPARE_RESULT].v[0]);
}

Instruction on_scalars(Instruction vector) {
    Instruction instruction;
    instruction.execute = run_on_scalars;
    instruction.unit = vector.unit;
    instruction.result = vector.result;
    vector.result.kind = Operand::VGPR;
    vector.result.index = SPARE_RESULT;
    instruction.parts = {std::move(vector)};
    return instruction;
}

Instruction decode_swap(const Syntax &syntax) {
    const VectorOpcode &move = *find_vector_opcode(syntax.name == "v_swap_b16" ? "v_mov_b16" : "v_mov_b32");
    Instruction first = with_operands(syntax, move, 0), second = first;
    std::swap(second.result, second.sources[0]);
    return side_by_side(std::move(first), std::move(second));
}

// The name under which find_vector_opcode knows the instruction, and a comparison's outcomes.
std::string opcode_name(Syntax &syntax, int32_t &outcomes) {
    const std::string &name = syntax.name;
    if (starts(name, "v_cmp")) {
        const size_t start = name.find('_', 2) + 1, end = name.rfind('_');
        const std::string predicate = name.substr(start, end - start);
        if (predicate == "class")
            return "v_cmp_class" + name.substr(end);
        outcomes = outcomes_of(predicate);
        return "v_cmp" + name.substr(end);
    }
    if (name == "v_dot4_i32_iu8") { // neg_lo says which factors are signed
        static const char *const names[] = {"v_dot4_u32_u8", "v_dot4_i32_i8_u8", "v_dot4_i32_u8_i8",
                                            "v_dot4_i32_i8"};
        return names[syntax.take_bits("neg_lo") & 3];
    }
    return starts(name, "v_s_") ? "v" + name.substr(3) : name;
}

} // namespace

bool decode_vector(Syntax &syntax, Instruction &instruction) {
    if (starts(syntax.name, "v_pk_"))
        return decode_packed(syntax, instruction);
    if (starts(syntax.name, "v_swap_b")) {
        instruction = decode_swap(syntax);
        return true;
    }
    int32_t outcomes = 0;
    const std::string name = opcode_name(syntax, outcomes);
    const VectorOpcode *opcode = find_vector_opcode(name);
    const bool clamps_float = opcode && opcode->result == Type::F32 && syntax.take("clamp");
    if (const VectorOpcode *saturating = find_vector_opcode(name + " clamp");
        saturating && syntax.take("clamp"))
        opcode = saturating;
    if (!opcode)
        return false;

    instruction = starts(name, "v_fma_mix") ? mixed_precision(syntax, *opcode)
                                            : with_operands(syntax, *opcode, syntax.take_bits("op_sel"));
    instruction.numbers[0] = outcomes;
    instruction.result.clamp = clamps_float;
    add_sdwa(syntax, instruction);
    add_dpp(syntax, instruction);
    if (starts(syntax.name, "v_s_"))
        instruction = on_scalars(std::move(instruction));
    return true;
}

} // namespace rdna
