// Instructions that read other lanes. The hardware gives a zero or a stale value for a lane that is not
// active, which no kernel means to read: so here that is a fault.
#include "rdna/code_object.h"
#include "rdna/decode.h"

#include <map>
#include <utility>

namespace rdna {
namespace {

constexpr int ROW = 16, NO_LANE = -1;

// Gives each lane the value of lane from[lane]. `blamed` is the whole instruction, for the message.
void gather(Wave &wave, const Instruction &blamed, const Lanes &values, const Lanes &from, uint32_t readers,
            Lanes &to) {
    const uint32_t inactive = ~wave.exec();
    if (inactive)
        EACH_LANE {
            if (readers >> lane & 1 && from.v[lane] < LANES && inactive >> from.v[lane] & 1)
                wave.fault(blamed, "reads an inactive lane: lane " + std::to_string(lane) + " reads lane " +
                                       std::to_string(from.v[lane]) + ", and EXEC is " + hex(wave.exec()));
        }
#if defined(__clang__)
    EACH_LANE to.v[lane] = values.v[from.v[lane] % LANES];
#else // GCC does not find the host's own permutes by itself
    using Vector = uint32_t __attribute__((vector_size(sizeof(Lanes)), aligned(alignof(Lanes)), may_alias));
    *reinterpret_cast<Vector *>(to.v) = __builtin_shuffle(*reinterpret_cast<const Vector *>(values.v),
                                                          *reinterpret_cast<const Vector *>(from.v));
#endif
    EACH_LANE to.v[lane] = from.v[lane] < LANES ? to.v[lane] : 0;
}

// ---- DPP ----

void run_dpp(Wave &wave, const Instruction &instruction) {
    Lanes from;
    EACH_LANE from.v[lane] = static_cast<uint32_t>(instruction.from_lane[lane]);
    const uint32_t exec = wave.exec(), readers = exec & instruction.enabled;
    gather(wave, instruction, wave.v[instruction.sources[0].index], from, readers, wave.v[SPARE_SOURCE]);
    wave.exec() = readers;
    instruction.parts[0].execute(wave, instruction.parts[0]);
    wave.exec() = exec;
}

// The place that `place` reads in its row of 16 lanes, which may lie outside the row.
using RowRule = int (*)(int place, int n);

std::optional<std::array<int32_t, LANES>> take_pattern(Syntax &syntax) {
    static const std::map<std::string_view, RowRule> rules = {
        {"row_shl", [](int place, int n) { return place + n; }},
        {"row_shr", [](int place, int n) { return place - n; }},
        {"row_ror", [](int place, int n) { return (place - n) & (ROW - 1); }},
        {"row_mirror", [](int place, int) { return place ^ 15; }},
        {"row_half_mirror", [](int place, int) { return place ^ 7; }},
        {"row_share", [](int, int n) { return n; }},
        {"row_xmask", [](int place, int n) { return place ^ n; }},
    };
    std::array<int32_t, LANES> from = {};
    for (const char *name : {"quad_perm", "dpp8"})
        if (const auto list = syntax.take(name)) {
            const std::vector<int> places = numbers_of(*list);
            const int group = static_cast<int>(places.size());
            EACH_LANE from[lane] = lane - lane % group + places[lane % group];
            return from;
        }
    for (const auto &[name, rule] : rules)
        if (const int n = syntax.take_number(name, -1); n >= 0) {
            EACH_LANE {
                const int place = rule(lane % ROW, n);
                from[lane] = place < 0 || place >= ROW ? NO_LANE : (lane & ROW) + place;
            }
            return from;
        }
    return std::nullopt;
}

// ---- Whole instructions ----

// Two scalars hold a place of 4 bits for each lane of a row.
template <int OTHER_ROW>
void permute_rows(Wave &wave, const Instruction &i) {
    const uint64_t places = wave.scalar(i.sources[1]) | uint64_t{wave.scalar(i.sources[2])} << 32;
    Lanes from, values;
    EACH_LANE from.v[lane] = ((lane & ROW) ^ OTHER_ROW) + (places >> 4 * (lane % ROW) & 15);
    gather(wave, i, wave.v[i.sources[0].index], from, wave.exec(), values);
    wave.write(i.result, values);
}

// Lanes are named by byte addresses.
void permute_backward(Wave &wave, const Instruction &i) {
    Lanes from, values;
    EACH_LANE from.v[lane] = (wave.v[i.sources[0].index].v[lane] + i.numbers[0]) / 4 % LANES;
    gather(wave, i, wave.v[i.sources[1].index], from, wave.exec(), values);
    wave.write(i.result, values);
}

void read_first_lane(Wave &wave, const Instruction &i) {
    wave.set_scalar(i.result, wave.v[i.sources[0].index].v[wave.exec() ? __builtin_ctz(wave.exec()) : 0]);
}

// These two ignore EXEC. Compilers spill scalar registers with them.
void read_lane(Wave &wave, const Instruction &i) {
    wave.set_scalar(i.result, wave.v[i.sources[0].index].v[wave.scalar(i.sources[1]) % LANES]);
}
void write_lane(Wave &wave, const Instruction &i) {
    wave.v[i.result.index].v[wave.scalar(i.sources[1]) % LANES] = wave.scalar(i.sources[0]);
}

// M0 is added to the number of the source's register, or of the result's.
template <bool SOURCE>
void move_relative(Wave &wave, const Instruction &i) {
    Operand from = i.sources[0], to = i.result;
    uint16_t &moved = SOURCE ? from.index : to.index;
    if (uint64_t{moved} + wave.s[M0] >= wave.dispatch->kernel->vgprs)
        wave.fault(i, "reaches past the kernel's registers");
    moved += wave.s[M0];
    Lanes room;
    wave.write(to, wave.read(from, room));
}

} // namespace

// A lane whose source lies outside its row reads a zero with bound_ctrl, and is otherwise left out.
void add_dpp(Syntax &syntax, Instruction &instruction) {
    const auto pattern = take_pattern(syntax);
    if (!pattern)
        return;
    if (instruction.result.kind == Operand::SGPR && instruction.result.index == EXEC)
        throw Unknown("v_cmpx with DPP");
    Instruction dpp;
    dpp.execute = run_dpp;
    dpp.unit = CROSS_LANE;
    dpp.from_lane = *pattern;
    const int32_t rows = syntax.take_number("row_mask", 15), banks = syntax.take_number("bank_mask", 15);
    const bool zeros = syntax.take("bound_ctrl").has_value();
    EACH_LANE {
        if (!(rows >> lane / ROW & banks >> lane / 4 % 4 & 1) || (dpp.from_lane[lane] == NO_LANE && !zeros))
            dpp.enabled &= ~(1U << lane);
    }
    dpp.sources[0] = instruction.sources[0];
    instruction.sources[0].index = SPARE_SOURCE;
    dpp.parts = {std::move(instruction)};
    instruction = std::move(dpp);
}

bool decode_cross_lane(Syntax &syntax, Instruction &instruction) {
    static const std::map<std::string_view, std::pair<Execute, Unit>> opcodes = {
        {"v_permlane16_b32", {permute_rows<0>, CROSS_LANE}},
        {"v_permlanex16_b32", {permute_rows<ROW>, CROSS_LANE}},
        {"ds_bpermute_b32", {permute_backward, CROSS_LANE}},
        {"v_readfirstlane_b32", {read_first_lane, VALU}},
        {"v_readlane_b32", {read_lane, VALU}},
        {"v_writelane_b32", {write_lane, VALU}},
        {"v_movrels_b32", {move_relative<true>, VALU}},
        {"v_movreld_b32", {move_relative<false>, VALU}},
    };
    const auto found = opcodes.find(syntax.name);
    if (found == opcodes.end())
        return false;
    std::tie(instruction.execute, instruction.unit) = found->second;
    instruction.result = syntax.result(0);
    for (size_t i = 1; i < syntax.operand_count(); i++)
        instruction.sources.at(i - 1) = syntax.source(i);
    if (syntax.name == "ds_bpermute_b32") {
        instruction.counters = 1 << LDS_COUNTER;
        instruction.numbers[0] = syntax.take_number("offset");
    }
    return true;
}

} // namespace rdna
