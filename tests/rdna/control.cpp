// Branches, barriers, waits and the clock.
#include "rdna/code_object.h"
#include "rdna/decode.h"

#include <chrono>
#include <map>
#include <set>
#include <thread>

namespace rdna {
namespace {

constexpr int32_t NO_LIMIT = INT32_MAX;

void do_nothing(Wave &, const Instruction &) {}

void jump(Wave &wave, const Instruction &instruction, uint64_t address) {
    wave.next = wave.dispatch->kernel->instruction_at(address);
    if (!wave.next)
        wave.fault(instruction, "jumps to no instruction of its kernel");
}

template <bool (*TAKEN)(const Wave &)>
void branch(Wave &wave, const Instruction &instruction) {
    if (TAKEN(wave))
        jump(wave, instruction,
             instruction.address + instruction.bytes + 4 * int64_t{instruction.numbers[0]});
}

bool always(const Wave &) {
    return true;
}
template <bool WANTED>
bool scc_is(const Wave &wave) {
    return wave.scc == WANTED;
}
template <int REGISTER, bool WANTED>
bool any_lane(const Wave &wave) {
    return (wave.s[REGISTER] != 0) == WANTED;
}

void wait(Wave &wave, const Instruction &instruction) {
    for (Counter counter : {LOAD_COUNTER, LDS_COUNTER, SCALAR_COUNTER})
        wave.waits.wait(counter, instruction.numbers[counter]);
}

// The counter runs at 100 MHz. A kernel that reads it is often waiting for the host, which may need this
// core.
void read_clock(Wave &wave, const Instruction &instruction) {
    std::this_thread::yield();
    const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    wave.set_scalar(instruction.result, now.count() / 10);
}

bool decode_wait(Syntax &syntax, Instruction &instruction) {
    auto &left = instruction.numbers;
    left.fill(NO_LIMIT);
    const auto number = [&] { return static_cast<int32_t>(syntax.source(0).value); };
    if (syntax.name == "s_waitcnt") {
        left[LOAD_COUNTER] = syntax.take_number("vmcnt", NO_LIMIT);
        left[LDS_COUNTER] = left[SCALAR_COUNTER] = syntax.take_number("lgkmcnt", NO_LIMIT);
        syntax.take("expcnt");
    } else if (syntax.name == "s_wait_loadcnt") {
        left[LOAD_COUNTER] = number();
    } else if (syntax.name == "s_wait_dscnt") {
        left[LDS_COUNTER] = number();
    } else if (syntax.name == "s_wait_kmcnt") {
        left[SCALAR_COUNTER] = number();
    } else if (syntax.name == "s_wait_loadcnt_dscnt") {
        left[LOAD_COUNTER] = number() >> 8 & 63;
        left[LDS_COUNTER] = number() & 63;
    } else if (syntax.name == "s_wait_storecnt_dscnt") {
        left[LDS_COUNTER] = number() & 63;
    } else {
        left = {};
        return false;
    }
    instruction.execute = wait;
    instruction.unit = WAIT;
    return true;
}

// Scheduling hints, and waits and cache operations that only order memory, which is always in order here.
bool has_no_effect(const Syntax &syntax) {
    static const std::set<std::string_view> names = {
        "s_nop",           "s_clause",         "s_delay_alu",
        "s_wait_alu",      "s_waitcnt_depctr", "s_waitcnt_vscnt",
        "s_wait_storecnt", "s_wait_samplecnt", "s_wait_bvhcnt",
        "s_wait_expcnt",   "s_inst_prefetch",  "s_set_inst_prefetch_distance",
        "s_setprio",       "s_barrier_signal", "buffer_gl0_inv",
        "buffer_gl1_inv",  "global_wb",        "global_inv",
        "v_nop",           "s_code_end"};
    return names.count(syntax.name) ||
           (syntax.name == "s_sendmsg" && syntax.operand_text(0) == "sendmsg(MSG_DEALLOC_VGPRS)");
}

} // namespace

bool decode_control(Syntax &syntax, Instruction &instruction) {
    static const std::map<std::string_view, Execute> branches = {
        {"s_branch", branch<always>},
        {"s_cbranch_scc0", branch<scc_is<false>>},
        {"s_cbranch_scc1", branch<scc_is<true>>},
        {"s_cbranch_vccz", branch<any_lane<VCC, false>>},
        {"s_cbranch_vccnz", branch<any_lane<VCC, true>>},
        {"s_cbranch_execz", branch<any_lane<EXEC, false>>},
        {"s_cbranch_execnz", branch<any_lane<EXEC, true>>},
    };
    const std::string name = syntax.name;
    if (has_no_effect(syntax)) {
        instruction.execute = do_nothing;
        instruction.unit = WAIT;
        instruction.counters = name == "global_inv" ? 1 << LOAD_COUNTER : 0;
        syntax = Syntax(name, syntax.generation); // nor have its modifiers
    } else if (auto found = branches.find(name); found != branches.end()) {
        instruction.execute = found->second;
        instruction.numbers[0] = static_cast<int16_t>(syntax.source(0).value);
    } else if (name == "s_endpgm") {
        instruction.execute = [](Wave &wave, const Instruction &) { wave.state = Wave::ENDED; };
    } else if (name == "s_barrier" || name == "s_barrier_wait") {
        instruction.execute = [](Wave &wave, const Instruction &) { wave.state = Wave::AT_BARRIER; };
        instruction.unit = WAIT;
    } else if (name == "s_getpc_b64") {
        instruction.execute = [](Wave &wave, const Instruction &i) {
            wave.set_scalar(i.result, i.address + i.bytes);
        };
        instruction.result = syntax.result(0);
    } else if (name == "s_setpc_b64") {
        instruction.execute = [](Wave &wave, const Instruction &i) {
            jump(wave, i, wave.scalar64(i.sources[0]));
        };
        instruction.sources[0] = syntax.source(0, Type::B64);
    } else if (name == "s_memrealtime" ||
               (name == "s_sendmsg_rtn_b64" && syntax.operand_text(1) == "sendmsg(MSG_RTN_GET_REALTIME)")) {
        instruction.execute = read_clock;
        instruction.unit = SMEM;
        instruction.counters = 1 << SCALAR_COUNTER;
        instruction.result = syntax.result(0);
    } else {
        return decode_wait(syntax, instruction);
    }
    return true;
}

} // namespace rdna
