// Starts each workgroup's waves with the registers that the descriptor asks for, and runs them to the end.
#include "rdna/dispatch.h"

#include <algorithm>
#include <atomic>
#include <memory>

namespace rdna {
namespace {

// What registers and LDS hold at the start: a NaN as f32, f16 and bf16, and no valid address or index.
constexpr uint32_t POISON = 0xffa5ffa5;

// hsa_kernel_dispatch_packet_t, as far as kernels read it.
struct alignas(64) Packet {
    uint16_t header, dimensions, workgroup[3], reserved;
    uint32_t grid[3]; // in threads
    uint32_t scratch_bytes, lds_bytes;
};

// Scalar loads may read past the arguments, up to their alignment.
struct alignas(64) Arguments {
    uint8_t bytes[4096];
};

template <class T>
Range range_of(const T &object, size_t bytes = sizeof(T)) {
    const auto start = reinterpret_cast<uintptr_t>(&object);
    return {start, start + bytes};
}

// The user SGPRs come first, in this order, each if its bit of the kernel's properties is set.
void set_user_registers(Wave &wave, const Kernel &kernel, uint64_t packet, uint64_t arguments) {
    enum { DISPATCH_POINTER = 1, ARGUMENT_POINTER = 3 };
    constexpr int SIZES[] = {4, 2, 2, 2, 2, 2, 1};
    uint32_t *next = wave.s;
    for (int bit = 0; bit < static_cast<int>(std::size(SIZES)); bit++) {
        if (!(kernel.descriptor.properties >> bit & 1))
            continue;
        if (bit == DISPATCH_POINTER || bit == ARGUMENT_POINTER)
            std::memcpy(next, bit == DISPATCH_POINTER ? &packet : &arguments, sizeof(uint64_t));
        next += SIZES[bit];
    }
}

void set_ids(Wave &wave, const Kernel &kernel) {
    const auto &workgroup = wave.dispatch->workgroup;
    const uint32_t rsrc2 = kernel.descriptor.rsrc2;
    if (kernel.generation >= 12) {
        wave.s[TTMP + 7] = workgroup[1] | workgroup[2] << 16;
        wave.s[TTMP + 8] = wave.number << 25;
        wave.s[TTMP + 9] = workgroup[0];
    } else {
        uint32_t *next = wave.s + (rsrc2 >> 1 & 31);
        for (int axis = 0; axis < 3; axis++)
            if (rsrc2 >> (7 + axis) & 1)
                *next++ = workgroup[axis];
    }
    // Workgroups have one dimension. gfx10 has a register for each axis, where later ones pack them in v0.
    EACH_LANE wave.v[0].v[lane] = wave.number * LANES + lane;
    if (kernel.generation == 10)
        std::fill_n(wave.v + 1, rsrc2 >> 11 & 3, Lanes{});
}

// Until the wave ends or reaches a barrier.
void execute(Wave &wave, Counts &counts) {
    wave.state = Wave::RUNNING;
    do {
        const Instruction &instruction = *wave.next++;
        counts[instruction.unit]++;
        if (wave.waits.may_conflict(instruction))
            if (const Instruction *load = wave.waits.conflict(instruction, wave.dispatch->kernel->generation))
                wave.fault(instruction, "uses a register before the wait for `" + load->text + "`");
        instruction.execute(wave, instruction);
        if (instruction.unit == VMEM && instruction.counters >> LOAD_COUNTER & 1) {
            counts[LOADS]++;
            counts[LOAD_BATCHES] += !wave.waits.has_load();
        }
        if (instruction.counters)
            wave.waits.issue(instruction);
    } while (wave.state == Wave::RUNNING);
}

// Each wave runs from one barrier to the next in one go, so a missing barrier shows in one of the two orders.
void run_workgroup(Wave *waves, uint32_t count, bool backwards, Counts &counts) {
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (uint32_t turn = 0; turn < count; turn++) {
            Wave &wave = waves[backwards ? count - 1 - turn : turn];
            if (wave.state != Wave::ENDED)
                execute(wave, counts);
            waiting |= wave.state == Wave::AT_BARRIER;
        }
    }
}

} // namespace

Counts run(const Launch &launch, std::vector<Range> allocations) {
    static std::atomic<uint32_t> launches;
    const uint32_t parity = launches++ % 2;
    const Kernel &kernel = *launch.kernel;
    const auto [x, y, z] = launch.grid;

    Dispatch dispatch;
    dispatch.kernel = &kernel;
    dispatch.lds.resize(kernel.descriptor.lds_bytes + launch.dynamic_lds_bytes);
    const Packet packet = {0,
                           3,
                           {static_cast<uint16_t>(launch.threads), 1, 1},
                           0,
                           {x * launch.threads, y, z},
                           0,
                           static_cast<uint32_t>(dispatch.lds.size())};
    Arguments arguments;
    std::memset(&arguments, 0xff, sizeof arguments);
    std::copy(launch.arguments.begin(), launch.arguments.end(), arguments.bytes);
    dispatch.readable = {range_of(arguments, (launch.arguments.size() + 15) / 16 * 16), kernel.image,
                         range_of(packet)};
    dispatch.readable.insert(dispatch.readable.end(), allocations.begin(), allocations.end());
    dispatch.writable = std::move(allocations);

    Lanes poisoned;
    EACH_LANE poisoned.v[lane] = POISON;
    std::vector<uint8_t> poisoned_lds(dispatch.lds.size());
    for (size_t i = 0; i < poisoned_lds.size(); i++)
        poisoned_lds[i] = static_cast<uint8_t>(POISON >> i % 4 * 8);
    const uint32_t wave_count = (launch.threads + LANES - 1) / LANES;
    const std::unique_ptr<Wave[]> waves(new Wave[wave_count]);
    Counts counts = {};
    for (uint64_t turn = 0, total = uint64_t{x} * y * z; turn < total; turn++) {
        const uint64_t number = parity ? total - 1 - turn : turn;
        dispatch.workgroup = {static_cast<uint32_t>(number % x), static_cast<uint32_t>(number / x % y),
                              static_cast<uint32_t>(number / x / y)};
        dispatch.lds = poisoned_lds;
        for (uint32_t i = 0; i < wave_count; i++) {
            Wave &wave = waves[i];
            std::fill_n(wave.v, kernel.vgprs, poisoned);
            std::fill(std::begin(wave.s), std::end(wave.s), POISON);
            wave.scc = parity;
            wave.state = Wave::RUNNING;
            wave.next = kernel.instructions().data();
            wave.waits.clear();
            wave.dispatch = &dispatch;
            wave.number = i;
            wave.exec() = ALL_LANES >> (LANES - std::min<uint32_t>(launch.threads - i * LANES, LANES));
            set_user_registers(wave, kernel, range_of(packet).start, range_of(arguments).start);
            set_ids(wave, kernel);
        }
        run_workgroup(waves.get(), wave_count, (turn + parity) % 2, counts);
    }
    return counts;
}

} // namespace rdna
