// The simulated GPU: its context, its memory and its failures. Calls refuse what NVIDIA's driver refuses.
#ifndef MR_TESTS_SIM_GPU_H
#define MR_TESTS_SIM_GPU_H

#include "sim/sim.h"
#include "sim/stream.h"

extern "C" {
#include "device/driver.h"
}

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#define SIM_TRY(call)                                                                                        \
    do {                                                                                                     \
        if (mr_result result = (call))                                                                       \
            return result;                                                                                   \
    } while (0)

namespace sim {

enum class Kind : uint8_t { VRAM, PINNED, REGISTERED };
struct Region {
    size_t bytes;
    Kind kind;
};

using Graph = std::vector<Command>;

struct Gpu;

struct Queue {
    Gpu *owner;
    Stream stream;
    std::unique_ptr<Graph> capture;
};

// All who open a GPU share its context.
struct Gpu {
    std::mutex mutex; // over the members up to `fault`
    mr_sim_config config = {};
    mr_sim_counts counts = {};
    std::map<uintptr_t, Region> regions;
    std::vector<std::shared_ptr<Queue>> queues;
    uint64_t failing_allocation = 0, failing_kernel = 0;
    int users = 0;
    std::string fault;
    std::atomic<bool> faulted = false;
    std::atomic<uint64_t> context = 1; // a number that changes when the last user closes it
};

Gpu &gpu_at(uint32_t index);
extern uint32_t gpu_count;
// The GPU of mr_sim_select.
extern Gpu *selected;

// The GPU that this thread is bound to, or whose stream it runs.
inline thread_local Gpu *current;
inline Gpu &gpu() {
    return current ? *current : gpu_at(0);
}

// How many graphs this thread is capturing.
inline thread_local int captures;

// Fails one call, for a reason that the table's `explain` gives.
mr_result refuse(std::string reason);
// Fails every call until the GPU is closed.
void fault(std::string reason);
mr_result check_working();

// Whether `address` is in VRAM or pinned RAM.
bool is_mapped(mr_address address);
mr_result check_range(mr_address address, size_t bytes);

inline mr_address address_of(const void *pointer) {
    return reinterpret_cast<uintptr_t>(pointer);
}

inline void *pointer_to(mr_address address) {
    return reinterpret_cast<void *>(address);
}

// Fills the table's calls for the context and for memory.
void add_gpu_calls(mr_driver &table);
// And those for streams, events and graphs.
void add_queue_calls(mr_driver &table);
// Queues or captures work, which is dropped if the GPU has faulted by its turn.
mr_result submit(void *stream, Command work);

} // namespace sim

#endif
