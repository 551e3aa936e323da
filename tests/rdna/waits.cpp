// The queues behind s_waitcnt, and the sets of registers that they guard.
#include "rdna/waits.h"

#include <algorithm>

namespace rdna {

namespace {
constexpr size_t COUNTER_LIMIT = 63; // at which a wave stalls until the oldest operation completes
}

void RegisterSet::add(const Operand &operand) {
    const auto set = [this](size_t bit) { words[bit / 64] |= uint64_t{1} << bit % 64; };
    for (size_t i = operand.index; i < size_t{operand.index} + operand.count; i++) {
        if (operand.kind == Operand::SGPR && i < SGPRS)
            set(2 * VGPRS + i);
        if (operand.kind != Operand::VGPR || i >= VGPRS)
            continue;
        if (operand.shift < 16)
            set(2 * i);
        if (operand.shift + operand.bits > 16)
            set(2 * i + 1);
    }
}

void Waits::clear() {
    for (auto &queue : queues_)
        queue.clear();
    pending_ = {};
}

void Waits::issue(const Instruction &instruction) {
    for (Counter counter : {LOAD_COUNTER, LDS_COUNTER, SCALAR_COUNTER}) {
        if (!(instruction.counters >> counter & 1))
            continue;
        if (queues_[counter].size() >= COUNTER_LIMIT)
            wait(counter, COUNTER_LIMIT - 1);
        queues_[counter].push_back(&instruction);
    }
    pending_ |= instruction.writes;
}

void Waits::wait(Counter counter, size_t left) {
    auto &waited = queues_[counter];
    if (waited.size() <= left || (counter == SCALAR_COUNTER && left))
        return;
    waited.erase(waited.begin(), waited.end() - static_cast<std::ptrdiff_t>(left));
    pending_ = {};
    for (const auto &queue : queues_)
        for (const Instruction *operation : queue)
            pending_ |= operation->writes;
}

bool Waits::has_load() const {
    const auto &queue = queues_[LOAD_COUNTER];
    return std::any_of(queue.begin(), queue.end(),
                       [](const Instruction *operation) { return operation->unit == VMEM; });
}

const Instruction *Waits::conflict(const Instruction &instruction, int generation) const {
    // A load may overwrite the result of an earlier one of its kind where those write in order.
    const unsigned in_order = 1U << LDS_COUNTER | (generation < 12 ? 1U << LOAD_COUNTER : 0);
    for (Counter counter : {LOAD_COUNTER, LDS_COUNTER, SCALAR_COUNTER}) {
        const bool may_overwrite = (instruction.counters & in_order) >> counter & 1;
        for (const Instruction *operation : queues_[counter])
            if (operation->writes.overlaps(may_overwrite ? instruction.reads : instruction.touched))
                return operation;
    }
    return nullptr;
}

} // namespace rdna
