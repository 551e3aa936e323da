// Each instruction is written for one lane. Its parameters' types say how the operands are read.
#include "rdna/vector_opcodes.h"

#include "rdna/values.h"
#include "rdna/wave.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace rdna {
namespace {

template <class T>
struct Carried {
    T value;
    u32 carry;
};
template <class T>
struct Parts {
    using Value = T;
    static constexpr bool CARRY = false;
};
template <class T>
struct Parts<Carried<T>> {
    using Value = T;
    static constexpr bool CARRY = true;
};

template <class T>
class Source {
  public:
    Source(const Wave &wave, const Operand &operand) {
        if constexpr (!std::is_same_v<T, LaneNumber>)
            low_ = &wave.read(operand, room_[0]);
        if constexpr (sizeof(T) == 8)
            high_ = &wave.read_high(operand, room_[1]);
    }
    Source(const Source &) = delete;

    T operator[](int lane) const {
        if constexpr (std::is_same_v<T, LaneNumber>)
            return {static_cast<u32>(lane)};
        else if constexpr (std::is_same_v<T, Bit>)
            return {low_->v[lane] >> lane & 1};
        else if constexpr (sizeof(T) == 8)
            return from_register<T>(low_->v[lane] | u64{high_->v[lane]} << 32);
        else
            return from_register<T>(low_->v[lane]);
    }

  private:
    Lanes room_[sizeof(T) == 8 ? 2 : 1];
    const Lanes *low_ = nullptr, *high_ = nullptr;
};

template <class Result, class Function, class... Sources>
[[gnu::flatten]] void compute(Wave &wave, const Instruction &i, Function function,
                              const Sources &...sources) {
    using Value = typename Parts<Result>::Value;
    Lanes low, high, carry;
    EACH_LANE {
        const Result result = function(sources[lane]...);
        decltype(to_register(Value{})) bits;
        if constexpr (Parts<Result>::CARRY) {
            bits = to_register(result.value);
            carry.v[lane] = result.carry;
        } else {
            bits = to_register(result);
        }
        low.v[lane] = static_cast<u32>(bits);
        if constexpr (sizeof(Value) == 8)
            high.v[lane] = static_cast<u32>(bits >> 32);
    }
    if constexpr (std::is_same_v<Value, bool>)
        wave.s[i.result.index] = mask_of(low) & wave.exec();
    else
        wave.write(i.result, low);
    if constexpr (sizeof(Value) == 8)
        wave.write(i.result, high, 1);
    if constexpr (Parts<Result>::CARRY)
        wave.s[i.carry.index] = mask_of(carry) & wave.exec();
}

template <class Result, class... Sources, class Function, size_t... I>
void apply(Wave &wave, const Instruction &i, Function function, std::index_sequence<I...>) {
    compute<Result>(wave, i, function, Source<Sources>(wave, i.sources[I])...);
}

template <class Function, class Result, class... Sources>
VectorOpcode describe(Function function, Unit unit, Result (Function::*)(Sources...) const) {
    static const Function kept = function;
    const Execute execute = [](Wave &wave, const Instruction &i) {
        apply<Result, Sources...>(wave, i, kept, std::index_sequence_for<Sources...>());
    };
    return {execute,
            type_of<typename Parts<Result>::Value>(),
            {type_of<Sources>()...},
            Parts<Result>::CARRY,
            unit};
}

template <class Function>
VectorOpcode op(Function function, Unit unit = VALU) {
    return describe(function, unit, &Function::operator());
}

template <class T>
VectorOpcode comparison() {
    const Execute execute = [](Wave &wave, const Instruction &i) {
        const auto holds = [outcomes = i.numbers[0]](T a, T b) { return (compare(a, b) & outcomes) != 0; };
        apply<bool, T, T>(wave, i, holds, std::index_sequence<0, 1>());
    };
    return {execute, Type::LANE_MASK, {type_of<T>(), type_of<T>()}, false, VALU};
}

using Table = std::unordered_map<std::string, VectorOpcode>;

// ---- Integers ----

Carried<u32> add(u32 a, u32 b, u32 carry) {
    const u32 sum = a + b + carry;
    return {sum, ((a & b) | ((a | b) & ~sum)) >> 31};
}
Carried<u32> subtract(u32 a, u32 b, u32 borrow) {
    const u32 difference = a - b - borrow;
    return {difference, ((~a & b) | ((~a | b) & difference)) >> 31};
}

template <class T>
T saturate(i64 exact) {
    return static_cast<T>(
        std::clamp<i64>(exact, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

u32 u24(u32 x) {
    return x & 0xffffff;
}
i64 i24(u32 x) {
    return sign_extend(x, 24);
}

// Selectors 0 to 7 are bytes of high:low, 8 to 11 the signs of its halves, 12 is 0, and the rest 0xff.
u32 permuted_byte(u32 high, u32 low, u32 selector) {
    const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3);
    const u32 sign = -((selector & 2 ? high : low) >> (15 + 16 * (selector & 1)) & 1);
    const u32 special = selector < 12 ? sign : -u32{selector > 12};
    return (selector < 8 ? byte : special) & 0xff;
}

// A and B are i32 for signed bytes, and u32 for unsigned ones.
template <class A, class B>
u32 dot4(u32 a, u32 b, u32 sum) {
    const auto product = [=](int above) -> u32 {
        return (static_cast<A>(a << above) >> 24) * (static_cast<B>(b << above) >> 24);
    };
    return sum + product(0) + product(8) + product(16) + product(24);
}

template <class T>
void add_orderings(Table &table, const std::string &type) {
    using std::max, std::min;
    table["v_cmp_" + type] = comparison<T>();
    table["v_min_" + type] = op([](T a, T b) { return min(a, b); });
    table["v_max_" + type] = op([](T a, T b) { return max(a, b); });
    table["v_min3_" + type] = op([](T a, T b, T c) { return min(min(a, b), c); });
    table["v_max3_" + type] = op([](T a, T b, T c) { return max(max(a, b), c); });
    table["v_med3_" + type] = op([](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); });
    if constexpr (sizeof(T) == 4) {
        table["v_minmax_" + type] = op([](T a, T b, T c) { return max(min(a, b), c); });
        table["v_maxmin_" + type] = op([](T a, T b, T c) { return min(max(a, b), c); });
    }
}

template <class T>
void add_bitwise(Table &table, const std::string &type) {
    constexpr u32 LAST = 8 * sizeof(T) - 1;
    table["v_mov_" + type] = op([](T a) { return a; });
    table["v_not_" + type] = op([](T a) -> T { return ~a; });
    table["v_and_" + type] = op([](T a, T b) -> T { return a & b; });
    table["v_or_" + type] = op([](T a, T b) -> T { return a | b; });
    table["v_xor_" + type] = op([](T a, T b) -> T { return a ^ b; });
    table["v_lshlrev_" + type] = op([](T a, T b) -> T { return u32{b} << (a & LAST); });
    table["v_lshrrev_" + type] = op([](T a, T b) -> T { return b >> (a & LAST); });
    table["v_cndmask_" + type] = op([](T a, T b, Bit c) { return c.value ? b : a; });
}

Table bit_opcodes() {
    Table table = {
        {"v_xnor_b32", op([](u32 a, u32 b) { return ~(a ^ b); })},
        {"v_or3_b32", op([](u32 a, u32 b, u32 c) { return a | b | c; })},
        {"v_xor3_b32", op([](u32 a, u32 b, u32 c) { return a ^ b ^ c; })},
        {"v_and_or_b32", op([](u32 a, u32 b, u32 c) { return (a & b) | c; })},
        {"v_lshl_or_b32", op([](u32 a, u32 b, u32 c) { return a << (b & 31) | c; })},
        {"v_ashrrev_i16", op([](u16 a, i16 b) -> i16 { return b >> (a & 15); })},
        {"v_ashrrev_i32", op([](u32 a, i32 b) { return b >> (a & 31); })},
        {"v_ashrrev_i64", op([](u32 a, i64 b) { return b >> (a & 63); })},
        {"v_lshlrev_b64", op([](u32 a, u64 b) { return b << (a & 63); })},
        {"v_lshrrev_b64", op([](u32 a, u64 b) { return b >> (a & 63); })},
        {"v_bfe_u32", op([](u32 a, u32 b, u32 c) { return a >> (b & 31) & low_bits(c); })},
        {"v_bfe_i32", op([](i32 a, u32 b, u32 c) { return sign_extend(a >> (b & 31), c & 31); })},
        {"v_bfi_b32", op([](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); })},
        {"v_bfm_b32", op([](u32 a, u32 b) { return low_bits(a) << (b & 31); })},
        {"v_bfrev_b32", op([](u32 a) { return reverse_bits(a); })},
        {"v_alignbit_b32", op([](u32 a, u32 b, u32 c) -> u32 { return (u64{a} << 32 | b) >> (c & 31); })},
        {"v_alignbyte_b32", op([](u32 a, u32 b, u32 c) -> u32 { return (u64{a} << 32 | b) >> 8 * (c & 3); })},
        {"v_perm_b32", op([](u32 a, u32 b, u32 c) {
             const auto byte = [=](int shift) { return permuted_byte(a, b, c >> shift & 0xff) << shift; };
             return byte(0) | byte(8) | byte(16) | byte(24);
         })},
        {"v_bcnt_u32_b32", op([](u32 a, u32 b) { return __builtin_popcount(a) + b; })},
        {"v_clz_i32_u32", op([](u32 a) { return leading_zeros(a); })},
        {"v_ctz_i32_b32", op([](u32 a) { return trailing_zeros(a); })},
        {"v_mbcnt_lo_u32_b32",
         op([](u32 a, u32 b, LaneNumber lane) { return __builtin_popcount(a & low_bits(lane.value)) + b; })},
        {"v_pack_b32_f16", op([](Half a, Half b) { return to_register(a) | to_register(b) << 16; })},
        {"v_cvt_u32_u16", op([](u16 a) { return u32{a}; })},
        {"v_cvt_i32_i16", op([](i16 a) { return i32{a}; })},
    };
    add_bitwise<u16>(table, "b16");
    add_bitwise<u32>(table, "b32");
    return table;
}

Table integer_opcodes() {
    Table table = {
        {"v_add_nc_u32", op([](u32 a, u32 b) { return a + b; })},
        {"v_sub_nc_u32", op([](u32 a, u32 b) { return a - b; })},
        {"v_subrev_nc_u32", op([](u32 a, u32 b) { return b - a; })},
        {"v_add_nc_u32 clamp", op([](u32 a, u32 b) { return saturate<u32>(i64{a} + b); })},
        {"v_sub_nc_u32 clamp", op([](u32 a, u32 b) { return saturate<u32>(i64{a} - b); })},
        {"v_add_nc_i32 clamp", op([](i32 a, i32 b) { return saturate<i32>(i64{a} + b); })},
        {"v_sub_nc_i32 clamp", op([](i32 a, i32 b) { return saturate<i32>(i64{a} - b); })},
        {"v_add_nc_u16", op([](u16 a, u16 b) -> u16 { return a + b; })},
        {"v_sub_nc_u16", op([](u16 a, u16 b) -> u16 { return a - b; })},
        {"v_sub_nc_u16 clamp", op([](u16 a, u16 b) { return saturate<u16>(i64{a} - b); })},
        {"v_add_co_u32", op([](u32 a, u32 b) { return add(a, b, 0); })},
        {"v_sub_co_u32", op([](u32 a, u32 b) { return subtract(a, b, 0); })},
        {"v_subrev_co_u32", op([](u32 a, u32 b) { return subtract(b, a, 0); })},
        {"v_add_co_ci_u32", op([](u32 a, u32 b, Bit c) { return add(a, b, c.value); })},
        {"v_sub_co_ci_u32", op([](u32 a, u32 b, Bit c) { return subtract(a, b, c.value); })},
        {"v_subrev_co_ci_u32", op([](u32 a, u32 b, Bit c) { return subtract(b, a, c.value); })},
        {"v_add3_u32", op([](u32 a, u32 b, u32 c) { return a + b + c; })},
        {"v_xad_u32", op([](u32 a, u32 b, u32 c) { return (a ^ b) + c; })},
        {"v_sad_u32", op([](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; })},
        {"v_lshl_add_u32", op([](u32 a, u32 b, u32 c) { return (a << (b & 31)) + c; })},
        {"v_add_lshl_u32", op([](u32 a, u32 b, u32 c) { return (a + b) << (c & 31); })},
        {"v_mul_lo_u16", op([](u16 a, u16 b) -> u16 { return u32{a} * b; })},
        {"v_mad_u16", op([](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; })},
        {"v_mad_u32_u16", op([](u16 a, u16 b, u32 c) { return u32{a} * b + c; })},
        {"v_mad_i32_i16", op([](i16 a, i16 b, u32 c) { return a * b + c; })},
        {"v_mul_lo_u32", op([](u32 a, u32 b) { return a * b; })},
        {"v_mul_hi_u32", op([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; })},
        {"v_mul_hi_i32", op([](i32 a, i32 b) -> u32 { return i64{a} * b >> 32; })},
        {"v_mul_u32_u24", op([](u32 a, u32 b) { return u24(a) * u24(b); })},
        {"v_mul_i32_i24", op([](u32 a, u32 b) -> u32 { return i24(a) * i24(b); })},
        {"v_mul_hi_u32_u24", op([](u32 a, u32 b) -> u32 { return u64{u24(a)} * u24(b) >> 32; })},
        {"v_mul_hi_i32_i24", op([](u32 a, u32 b) -> u32 { return i24(a) * i24(b) >> 32; })},
        {"v_mad_u32_u24", op([](u32 a, u32 b, u32 c) { return u24(a) * u24(b) + c; })},
        {"v_mad_i32_i24", op([](u32 a, u32 b, u32 c) -> u32 { return i24(a) * i24(b) + c; })},
        {"v_mad_u64_u32", op([](u32 a, u32 b, u64 c) {
             const u64 sum = u64{a} * b + c;
             return Carried<u64>{sum, sum < c};
         })},
        // The carry is bit 64 of the exact sum.
        {"v_mad_i64_i32", op([](i32 a, i32 b, i64 c) {
             const i64 product = i64{a} * b;
             const u64 sum = static_cast<u64>(product) + c;
             return Carried<u64>{sum, static_cast<i64>((product & c) | ((product ^ c) & sum)) < 0};
         })},
        {"v_dot4_i32_i8", op([](u32 a, u32 b, u32 c) { return dot4<i32, i32>(a, b, c); })},
        {"v_dot4_i32_i8_u8", op([](u32 a, u32 b, u32 c) { return dot4<i32, u32>(a, b, c); })},
        {"v_dot4_i32_u8_i8", op([](u32 a, u32 b, u32 c) { return dot4<u32, i32>(a, b, c); })},
        {"v_dot4_u32_u8", op([](u32 a, u32 b, u32 c) { return dot4<u32, u32>(a, b, c); })},
        {"v_cmp_u64", comparison<u64>()},
        {"v_cmp_i64", comparison<i64>()},
    };
    table["v_dot4c_i32_i8"] = table["v_dot4_i32_i8"];
    add_orderings<u16>(table, "u16");
    add_orderings<i16>(table, "i16");
    add_orderings<u32>(table, "u32");
    add_orderings<i32>(table, "i32");
    return table;
}

// ---- Floats ----

// The transcendental unit takes subnormals for zero, in sources and results. Here it is otherwise exact.
float flush(float x) {
    return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x;
}

// The bit of v_cmp_class's mask: signalling and quiet NaN; then from -infinity to +infinity.
u32 class_of(float x) {
    if (std::isnan(x))
        return sim::to_bits(x) >> 22 & 1;
    const u32 size = std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0;
    return std::signbit(x) ? 5 - size : 6 + size;
}

float median(float a, float b, float c) {
    if (std::isnan(a) || std::isnan(b) || std::isnan(c))
        return min_number(min_number(a, b), c);
    return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

// Sums of f16 products are exact in a double. Rounding that twice is wrong about once in 2^29 near-ties.
Half fma_f16(Half a, Half b, Half c) {
    return {static_cast<float>(double{a.value} * b.value + c.value)};
}

Table float_opcodes() {
    using sim::from_f16;
    Table table = {
        {"v_add_f32", op([](float a, float b) { return a + b; })},
        {"v_sub_f32", op([](float a, float b) { return a - b; })},
        {"v_subrev_f32", op([](float a, float b) { return b - a; })},
        {"v_mul_f32", op([](float a, float b) { return a * b; })},
        {"v_mad_f32", op([](float a, float b, float c) { // rounds twice, and has no subnormals
             auto flush = [](float x) {
                 return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
             };
             return flush(flush(flush(a) * flush(b)) + flush(c));
         })},
        {"v_fma_f32", op([](float a, float b, float c) { return std::fma(a, b, c); })},
        {"v_fma_mixlo_f16", op([](float a, float b, float c) { return Half{std::fma(a, b, c)}; })},
        {"v_min_f32", op([](float a, float b) { return min_number(a, b); })},
        {"v_max_f32", op([](float a, float b) { return max_number(a, b); })},
        {"v_min3_f32", op([](float a, float b, float c) { return min_number(min_number(a, b), c); })},
        {"v_max3_f32", op([](float a, float b, float c) { return max_number(max_number(a, b), c); })},
        {"v_minmax_f32", op([](float a, float b, float c) { return max_number(min_number(a, b), c); })},
        {"v_maxmin_f32", op([](float a, float b, float c) { return min_number(max_number(a, b), c); })},
        {"v_med3_f32", op([](float a, float b, float c) { return median(a, b, c); })},
        {"v_ldexp_f32", op([](float a, i32 b) { return std::ldexp(a, b); })},
        {"v_trunc_f32", op([](float a) { return std::trunc(a); })},
        {"v_floor_f32", op([](float a) { return std::floor(a); })},
        {"v_ceil_f32", op([](float a) { return std::ceil(a); })},
        {"v_rndne_f32", op([](float a) { return std::rint(a); })},
        {"v_rcp_f32", op([](float a) { return flush(1 / flush(a)); }, TRANSCENDENTAL)},
        {"v_rsq_f32", op([](float a) { return flush(1 / std::sqrt(flush(a))); }, TRANSCENDENTAL)},
        {"v_sqrt_f32", op([](float a) { return std::sqrt(flush(a)); }, TRANSCENDENTAL)},
        {"v_exp_f32", op([](float a) { return flush(std::exp2(a)); }, TRANSCENDENTAL)},
        {"v_log_f32", op([](float a) { return std::log2(flush(a)); }, TRANSCENDENTAL)},
        {"v_cvt_f32_i32", op([](i32 a) { return static_cast<float>(a); })},
        {"v_cvt_f32_u32", op([](u32 a) { return static_cast<float>(a); })},
        {"v_cvt_i32_f32", op([](float a) { return to_i32(a); })},
        {"v_cvt_u32_f32", op([](float a) { return to_u32(a); })},
        {"v_cvt_f32_ubyte0", op([](u32 a) { return static_cast<float>(a & 0xff); })},
        {"v_cvt_f32_ubyte1", op([](u32 a) { return static_cast<float>(a >> 8 & 0xff); })},
        {"v_cvt_f32_ubyte2", op([](u32 a) { return static_cast<float>(a >> 16 & 0xff); })},
        {"v_cvt_f32_ubyte3", op([](u32 a) { return static_cast<float>(a >> 24); })},
        {"v_cvt_f32_f16", op([](Half a) { return a.value; })},
        {"v_cvt_f16_f32", op([](float a) { return Half{a}; })},
        {"v_add_f16", op([](Half a, Half b) { return Half{a.value + b.value}; })},
        {"v_sub_f16", op([](Half a, Half b) { return Half{a.value - b.value}; })},
        {"v_mul_f16", op([](Half a, Half b) { return Half{a.value * b.value}; })},
        {"v_fma_f16", op([](Half a, Half b, Half c) { return fma_f16(a, b, c); })},
        {"v_dot2_f32_f16", op([](u32 a, u32 b, float c) {
             return c + from_f16(a) * from_f16(b) + from_f16(a >> 16) * from_f16(b >> 16);
         })},
        {"v_cmp_f32", comparison<float>()},
        {"v_cmp_f16", comparison<Half>()},
        {"v_cmp_class_f32", op([](float a, u32 b) { return (b >> class_of(a) & 1) != 0; })},
    };
    // The same operations, with their operands in other places.
    for (const char *name : {"v_fmac_f32", "v_fmaak_f32", "v_fmamk_f32", "v_fma_mix_f32"})
        table[name] = table["v_fma_f32"];
    table["v_fmac_f16"] = table["v_fma_f16"];
    table["v_fma_mixhi_f16"] = table["v_fma_mixlo_f16"];
    table["v_dot2acc_f32_f16"] = table["v_dot2_f32_f16"];
    table["v_rcp_iflag_f32"] = table["v_rcp_f32"];
    return table;
}

} // namespace

const VectorOpcode *find_vector_opcode(const std::string &name) {
    static const Table table = [] {
        Table all = bit_opcodes();
        all.merge(integer_opcodes());
        all.merge(float_opcodes());
        return all;
    }();
    const auto found = table.find(name);
    return found == table.end() ? nullptr : &found->second;
}

} // namespace rdna
