// The simulator's filling of the driver table, with kernels that were compiled for the host.
#include "sim/executor.h"
#include "sim/gpu.h"

#include <algorithm>

namespace sim {
namespace {

constexpr size_t MAX_ARGUMENT_BYTES = 4096;
constexpr uint32_t MAX_GRID_X = INT32_MAX, MAX_GRID_YZ = 65535;

void *find_kernel(mr_driver_context *, const char *name) {
    return const_cast<Kernel *>(Kernel::find(name));
}

mr_result check_launch(const Kernel &kernel, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                       size_t argument_bytes) {
    using std::to_string;
    if (threads != kernel.threads || threads % LANES || threads > MAX_THREADS)
        return refuse("it has " + to_string(threads) + " threads a block, and is written for " +
                      to_string(kernel.threads));
    if (shared_bytes > gpu().config.shared_bytes)
        return refuse("it asks for " + to_string(shared_bytes) +
                      " bytes of shared memory, and the limit is " + to_string(gpu().config.shared_bytes));
    if (argument_bytes != kernel.argument_bytes || argument_bytes > MAX_ARGUMENT_BYTES)
        return refuse("it has " + to_string(argument_bytes) + " bytes of arguments, and is written for " +
                      to_string(kernel.argument_bytes) + " of at most " + to_string(MAX_ARGUMENT_BYTES));
    if (!grid.x || !grid.y || !grid.z || grid.x > MAX_GRID_X || std::max(grid.y, grid.z) > MAX_GRID_YZ)
        return refuse("its grid of " + to_string(grid.x) + " x " + to_string(grid.y) + " x " +
                      to_string(grid.z) + " is empty or too large");
    return MR_RESULT_OK;
}

void run_kernel(const Launch &launch) {
    std::unique_lock lock(gpu().mutex);
    bool doomed = ++gpu().counts.kernels_run == gpu().failing_kernel;
    target = {gpu().config.gfx11_tiles, gpu().config.gfx12_tiles};
    lock.unlock();
    std::string mistake =
        doomed ? std::string("injected fault in kernel ") + launch.kernel->name : execute(launch);
    if (!mistake.empty())
        fault(std::move(mistake));
}

mr_result launch(void *stream, void *handle, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                 const void *arguments, size_t argument_bytes) {
    const auto *kernel = static_cast<const Kernel *>(handle);
    SIM_TRY(check_launch(*kernel, grid, threads, shared_bytes, argument_bytes));
    if (!static_cast<Queue *>(stream)->capture) {
        std::lock_guard lock(gpu().mutex);
        gpu().counts.launches++;
    }
    const auto *bytes = static_cast<const uint8_t *>(arguments);
    return submit(stream, [=, copied = std::vector<uint8_t>(bytes, bytes + argument_bytes)] {
        run_kernel({kernel, grid.x, grid.y, grid.z, shared_bytes, copied.data()});
    });
}

mr_driver make_driver() {
    mr_driver table = {};
    add_gpu_calls(table);
    add_queue_calls(table);
    table.find_kernel = find_kernel;
    table.launch = launch;
    return table;
}

} // namespace
} // namespace sim

using sim::selected;

void mr_sim_install(const mr_sim_config *config) {
    sim::gpu_count = 0;
    mr_sim_add(config);
    mr_sim_select(0);
}

void mr_sim_add(const mr_sim_config *config) {
    static const mr_driver driver = sim::make_driver();
    sim::Gpu &gpu = sim::gpu_at(sim::gpu_count++);
    std::lock_guard lock(gpu.mutex);
    mr_sim_config &chosen = gpu.config = *config;
    chosen.vram = chosen.vram ? chosen.vram : uint64_t{4} << 30;
    chosen.shared_bytes = chosen.shared_bytes ? chosen.shared_bytes : 99 << 10;
    chosen.multiprocessors = chosen.multiprocessors ? chosen.multiprocessors : 2;
    gpu.counts = {};
    gpu.regions.clear();
    gpu.failing_allocation = gpu.failing_kernel = 0;
    gpu.users = 0;
    gpu.faulted = false;
    mr_driver_select(&driver);
}

void mr_sim_select(uint32_t index) {
    selected = &sim::gpu_at(index);
}

void mr_sim_remove(void) {
    mr_driver_select(nullptr);
}

void mr_sim_fail_allocation(uint64_t nth) {
    std::lock_guard lock(selected->mutex);
    selected->failing_allocation = selected->counts.allocations + nth;
}

void mr_sim_fail_launch(uint64_t nth) {
    std::lock_guard lock(selected->mutex);
    selected->failing_kernel = selected->counts.kernels_run + nth;
}

mr_sim_counts mr_sim_count(void) {
    std::lock_guard lock(selected->mutex);
    return selected->counts;
}
