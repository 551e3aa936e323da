// The scalar ALU. Each instruction is a function of its sources, and of the wave for SCC and EXEC.
#include "rdna/decode.h"
#include "rdna/values.h"
#include "rdna/wave.h"

#include <unordered_map>
#include <utility>

namespace rdna {
namespace {

struct Opcode {
    Execute execute;
    std::vector<Type> sources;
    bool has_result;
};

template <class T>
T fetch(const Wave &wave, const Operand &operand) {
    if constexpr (sizeof(T) == 8)
        return from_register<T>(wave.scalar64(operand));
    else
        return from_register<T>(wave.scalar(operand));
}

template <class Function, class Result, class... Sources, size_t... I>
void apply(Wave &wave, const Instruction &i, Function function, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>)
        function(wave, fetch<Sources>(wave, i.sources[I])...);
    else
        wave.set_scalar(i.result, to_register(function(wave, fetch<Sources>(wave, i.sources[I])...)));
}

template <class Function, class Result, class... Sources>
Opcode describe(Function function, Result (Function::*)(Wave &, Sources...) const) {
    static const Function kept = function;
    const Execute execute = [](Wave &wave, const Instruction &i) {
        apply<Function, Result, Sources...>(wave, i, kept, std::index_sequence_for<Sources...>());
    };
    return {execute, {type_of<Sources>()...}, !std::is_void_v<Result>};
}

template <class Function>
Opcode op(Function function) {
    return describe(function, &Function::operator());
}

// Sets SCC if the result is not zero.
template <class T>
T flagged(Wave &wave, T result) {
    wave.scc = result != 0;
    return result;
}

// Sets SCC at a carry, a borrow or an overflow: if the exact result does not fit.
template <class T>
T checked(Wave &wave, i64 exact) {
    wave.scc = exact != static_cast<T>(exact);
    return static_cast<T>(exact);
}

template <class T>
T select(Wave &wave, bool first, T a, T b) {
    wave.scc = first;
    return first ? a : b;
}

u32 save_exec(Wave &wave, u32 mask) {
    return std::exchange(wave.exec(), flagged(wave, mask));
}

// The second source of a bit-field extract has the offset in its low half, and the width in its high half.
u32 width_of(u32 field) {
    return field >> 16 & 127;
}
u64 extract(u64 bits, u32 offset, u32 width) {
    return width < 64 ? bits >> offset & ((u64{1} << width) - 1) : bits >> offset;
}
i64 extract_signed(i64 bits, u32 offset, u32 width) {
    const u32 unused = width < 64 ? 64 - width : 0;
    return width ? static_cast<i64>(static_cast<u64>(bits >> offset) << unused) >> unused : 0;
}

using Table = std::unordered_map<std::string, Opcode>;

template <class T>
void add_bitwise(Table &table, const std::string &type) {
    constexpr u32 LAST = 8 * sizeof(T) - 1;
    table["s_mov_" + type] = op([](Wave &, T a) { return a; });
    table["s_not_" + type] = op([](Wave &w, T a) { return flagged<T>(w, ~a); });
    table["s_cselect_" + type] = op([](Wave &w, T a, T b) { return w.scc ? a : b; });
    table["s_and_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, a & b); });
    table["s_or_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, a | b); });
    table["s_xor_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, a ^ b); });
    table["s_nand_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, ~(a & b)); });
    table["s_nor_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, ~(a | b)); });
    table["s_xnor_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, ~(a ^ b)); });
    table["s_and_not1_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, a & ~b); });
    table["s_or_not1_" + type] = op([](Wave &w, T a, T b) { return flagged<T>(w, a | ~b); });
    table["s_lshl_" + type] = op([](Wave &w, T a, u32 b) { return flagged<T>(w, a << (b & LAST)); });
    table["s_lshr_" + type] = op([](Wave &w, T a, u32 b) { return flagged<T>(w, a >> (b & LAST)); });
    table["s_bitcmp0_" + type] = op([](Wave &w, T a, u32 b) { w.scc = !(a >> (b & LAST) & 1); });
    table["s_bitcmp1_" + type] = op([](Wave &w, T a, u32 b) { w.scc = a >> (b & LAST) & 1; });
    table["s_bcnt1_i32_" + type] = op([](Wave &w, T a) { return flagged(w, __builtin_popcountll(a)); });
}

// A function with one source more than its instruction has operands also reads the result's register.
Table integer_opcodes() {
    Table table = {
        {"s_movk_i32", op([](Wave &, i16 k) { return i32{k}; })},
        {"s_addk_i32", op([](Wave &w, i16 k, i32 d) { return checked<i32>(w, i64{d} + k); })},
        {"s_mulk_i32", op([](Wave &, i16 k, u32 d) { return d * static_cast<u32>(k); })},
        {"s_bitset0_b32", op([](Wave &, u32 a, u32 d) { return d & ~(1U << (a & 31)); })},
        {"s_bitset1_b32", op([](Wave &, u32 a, u32 d) { return d | 1U << (a & 31); })},
        {"s_add_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, i64{a} + b); })},
        {"s_sub_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, i64{a} - b); })},
        {"s_add_i32", op([](Wave &w, i32 a, i32 b) { return checked<i32>(w, i64{a} + b); })},
        {"s_sub_i32", op([](Wave &w, i32 a, i32 b) { return checked<i32>(w, i64{a} - b); })},
        {"s_addc_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, i64{a} + b + w.scc); })},
        {"s_subb_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, i64{a} - b - w.scc); })},
        {"s_add_nc_u64", op([](Wave &, u64 a, u64 b) { return a + b; })},
        {"s_sub_nc_u64", op([](Wave &, u64 a, u64 b) { return a - b; })},
        {"s_mul_u64", op([](Wave &, u64 a, u64 b) { return a * b; })},
        {"s_mul_i32", op([](Wave &, u32 a, u32 b) { return a * b; })},
        {"s_mul_hi_u32", op([](Wave &, u32 a, u32 b) { return static_cast<u32>(u64{a} * b >> 32); })},
        {"s_mul_hi_i32", op([](Wave &, i32 a, i32 b) { return static_cast<i32>(i64{a} * b >> 32); })},
        {"s_lshl1_add_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, 2 * i64{a} + b); })},
        {"s_lshl2_add_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, 4 * i64{a} + b); })},
        {"s_lshl3_add_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, 8 * i64{a} + b); })},
        {"s_lshl4_add_u32", op([](Wave &w, u32 a, u32 b) { return checked<u32>(w, 16 * i64{a} + b); })},
        {"s_abs_i32", op([](Wave &w, i32 a) { return flagged(w, static_cast<u32>(a < 0 ? -i64{a} : a)); })},
        {"s_min_i32", op([](Wave &w, i32 a, i32 b) { return select(w, a < b, a, b); })},
        {"s_min_u32", op([](Wave &w, u32 a, u32 b) { return select(w, a < b, a, b); })},
        {"s_max_i32", op([](Wave &w, i32 a, i32 b) { return select(w, a >= b, a, b); })},
        {"s_max_u32", op([](Wave &w, u32 a, u32 b) { return select(w, a >= b, a, b); })},
        {"s_ashr_i32", op([](Wave &w, i32 a, u32 b) { return flagged(w, a >> (b & 31)); })},
        {"s_ashr_i64", op([](Wave &w, i64 a, u32 b) { return flagged(w, a >> (b & 63)); })},
        {"s_bfm_b32", op([](Wave &, u32 a, u32 b) { return low_bits(a) << (b & 31); })},
        {"s_bfe_u32",
         op([](Wave &w, u32 a, u32 b) { return flagged<u32>(w, extract(a, b & 31, width_of(b))); })},
        {"s_bfe_u64", op([](Wave &w, u64 a, u32 b) { return flagged(w, extract(a, b & 63, width_of(b))); })},
        {"s_bfe_i32",
         op([](Wave &w, i32 a, u32 b) { return flagged<i32>(w, extract_signed(a, b & 31, width_of(b))); })},
        {"s_bfe_i64",
         op([](Wave &w, i64 a, u32 b) { return flagged(w, extract_signed(a, b & 63, width_of(b))); })},
        {"s_sext_i32_i8", op([](Wave &, u32 a) { return sign_extend(a, 8); })},
        {"s_sext_i32_i16", op([](Wave &, u32 a) { return sign_extend(a, 16); })},
        {"s_brev_b32", op([](Wave &, u32 a) { return reverse_bits(a); })},
        {"s_clz_i32_u32", op([](Wave &, u32 a) { return leading_zeros(a); })},
        {"s_ctz_i32_b32", op([](Wave &, u32 a) { return trailing_zeros(a); })},
        {"s_pack_ll_b32_b16", op([](Wave &, u32 a, u32 b) { return (a & 0xffff) | b << 16; })},
        {"s_pack_lh_b32_b16", op([](Wave &, u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); })},
        {"s_pack_hl_b32_b16", op([](Wave &, u32 a, u32 b) { return a >> 16 | b << 16; })},
        {"s_pack_hh_b32_b16", op([](Wave &, u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); })},
        {"s_and_saveexec_b32", op([](Wave &w, u32 a) { return save_exec(w, a & w.exec()); })},
        {"s_or_saveexec_b32", op([](Wave &w, u32 a) { return save_exec(w, a | w.exec()); })},
        {"s_xor_saveexec_b32", op([](Wave &w, u32 a) { return save_exec(w, a ^ w.exec()); })},
        {"s_and_not1_saveexec_b32", op([](Wave &w, u32 a) { return save_exec(w, a & ~w.exec()); })},
    };
    add_bitwise<u32>(table, "b32");
    add_bitwise<u64>(table, "b64");
    return table;
}

// From gfx1150 on.
Table float_opcodes() {
    return {
        {"s_add_f32", op([](Wave &, float a, float b) { return a + b; })},
        {"s_sub_f32", op([](Wave &, float a, float b) { return a - b; })},
        {"s_mul_f32", op([](Wave &, float a, float b) { return a * b; })},
        {"s_add_f16", op([](Wave &, Half a, Half b) { return Half{a.value + b.value}; })},
        {"s_mul_f16", op([](Wave &, Half a, Half b) { return Half{a.value * b.value}; })},
        {"s_min_f32", op([](Wave &, float a, float b) { return min_number(a, b); })},
        {"s_max_f32", op([](Wave &, float a, float b) { return max_number(a, b); })},
        {"s_fmac_f32", op([](Wave &, float a, float b, float d) { return __builtin_fmaf(a, b, d); })},
        {"s_fmaak_f32", op([](Wave &, float a, float b, float k) { return __builtin_fmaf(a, b, k); })},
        {"s_fmamk_f32", op([](Wave &, float a, float k, float b) { return __builtin_fmaf(a, k, b); })},
        {"s_trunc_f32", op([](Wave &, float a) { return __builtin_truncf(a); })},
        {"s_floor_f32", op([](Wave &, float a) { return __builtin_floorf(a); })},
        {"s_ceil_f32", op([](Wave &, float a) { return __builtin_ceilf(a); })},
        {"s_rndne_f32", op([](Wave &, float a) { return __builtin_rintf(a); })},
        {"s_cvt_f32_i32", op([](Wave &, i32 a) { return static_cast<float>(a); })},
        {"s_cvt_f32_u32", op([](Wave &, u32 a) { return static_cast<float>(a); })},
        {"s_cvt_i32_f32", op([](Wave &, float a) { return to_i32(a); })},
        {"s_cvt_u32_f32", op([](Wave &, float a) { return to_u32(a); })},
        {"s_cvt_f16_f32", op([](Wave &, float a) { return Half{a}; })},
        {"s_cvt_f32_f16", op([](Wave &, Half a) { return a.value; })},
        {"s_cvt_hi_f32_f16", op([](Wave &, u32 a) { return sim::from_f16(a >> 16); })},
    };
}

template <class T, class Second = T>
Opcode comparison() {
    const Execute execute = [](Wave &wave, const Instruction &i) {
        wave.scc = compare(fetch<T>(wave, i.sources[0]), T{fetch<Second>(wave, i.sources[1])}) & i.numbers[0];
    };
    return {execute, {type_of<T>(), type_of<Second>()}, false};
}

// s_cmp_lt_i32 is in the table as s_cmp_i32.
const Opcode *find(const std::string &name, Instruction &instruction) {
    static const Table table = [] {
        Table all = {{"s_cmp_i32", comparison<i32>()},      {"s_cmp_u32", comparison<u32>()},
                     {"s_cmp_u64", comparison<u64>()},      {"s_cmp_f32", comparison<float>()},
                     {"s_cmp_f16", comparison<Half>()},     {"s_cmpk_i32", comparison<i32, i16>()},
                     {"s_cmpk_u32", comparison<u32, u16>()}};
        all.merge(integer_opcodes());
        all.merge(float_opcodes());
        return all;
    }();
    std::string key = name;
    if (name.rfind("s_cmp", 0) == 0) {
        const size_t start = name.find('_', 2), length = name.rfind('_') - start;
        instruction.numbers[0] = outcomes_of(name.substr(start + 1, length - 1));
        key.erase(start, length);
    }
    const auto found = table.find(key);
    return found == table.end() ? nullptr : &found->second;
}

} // namespace

bool decode_scalar(Syntax &syntax, Instruction &instruction) {
    const Opcode *opcode = find(syntax.name, instruction);
    if (!opcode)
        return false;
    instruction.execute = opcode->execute;
    if (opcode->has_result)
        instruction.result = syntax.result(0);
    for (size_t i = 0; i < opcode->sources.size(); i++) {
        const size_t place = i + opcode->has_result;
        instruction.sources[i] =
            syntax.source(place == syntax.operand_count() ? 0 : place, opcode->sources[i]);
    }
    return true;
}

} // namespace rdna
