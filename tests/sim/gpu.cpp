// The simulated GPU's driver calls for contexts and memory, and its faults.
#include "sim/gpu.h"

#include "sim/executor.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace sim {

uint32_t gpu_count;
Gpu *selected = &gpu_at(0); // NOLINT(cert-err58-cpp): the simulator is built without exceptions

namespace {

enum : mr_result { REFUSED = 1, FAULTED = 719 };

thread_local uint64_t bound_context;
thread_local std::string explanation;

mr_result check_not_capturing() {
    return captures ? refuse("this is not allowed while the thread captures a graph") : MR_RESULT_OK;
}

// ---- The context ----

bool vram_in_ram(const mr_sim_config &config = gpu().config) {
    return config.integrated && config.carve_out < config.vram;
}

// The caller holds the lock.
int64_t spare_vram() {
    const mr_sim_counts &counts = gpu().counts;
    return static_cast<int64_t>(gpu().config.vram - gpu().config.vram_context - counts.vram_bytes -
                                counts.others_bytes);
}

moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    if (index >= gpu_count)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "there is no GPU %u: the simulator has %u", index,
                       gpu_count);
    Gpu &probed = gpu_at(index);
    const mr_sim_config &config = probed.config;
    if (config.unsupported)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "this build has no kernels for the Simulated GPU");
    std::lock_guard lock(probed.mutex);
    uint64_t taken = std::min(probed.counts.vram_bytes + probed.counts.others_bytes, config.vram);
    *info = {};
    std::snprintf(info->name, sizeof info->name, "Simulated GPU");
    if (config.gfx11_tiles || config.gfx12_tiles) // which also decides the GEMM of prefill
        std::snprintf(info->target, sizeof info->target, "sim-gfx%d", config.gfx11_tiles ? 11 : 12);
    info->vram_total = config.vram;
    info->vram_free = config.vram - taken;
    info->vram_context = config.vram_context;
    info->multiprocessors = config.multiprocessors;
    info->multiprocessor_shared_bytes = info->shared_bytes = config.shared_bytes;
    info->drives_display = config.drives_display;
    info->launch_flops = config.launch_flops;
    info->l2_bytes = 1 << 20;
    info->integrated = config.integrated;
    info->vram_in_ram = vram_in_ram(config);
    info->carve_out = config.carve_out;
    info->shared_limit = config.shared_limit;
    return MORAINE_OK;
}

Gpu &gpu_of(mr_driver_context *context) {
    return *reinterpret_cast<Gpu *>(context);
}

mr_result bind(mr_driver_context *context) {
    current = &gpu_of(context);
    bound_context = gpu().context;
    return MR_RESULT_OK;
}

moraine_status open(uint32_t index, mr_device_info *, mr_driver_context **context, moraine_error *) {
    *context = reinterpret_cast<mr_driver_context *>(&gpu_at(index));
    bind(*context);
    std::lock_guard lock(gpu().mutex);
    gpu().users++;
    gpu().counts.vram_peak = std::max(gpu().counts.vram_peak, gpu().config.vram_context);
    return MORAINE_OK;
}

void close(mr_driver_context *) {
    std::lock_guard lock(gpu().mutex);
    if (--gpu().users == 0) {
        gpu().context++;
        gpu().faulted = false;
    }
}

// An integrated GPU has one account for all that it reaches.
uint64_t vram_used(mr_driver_context *) {
    std::lock_guard lock(gpu().mutex);
    uint64_t used = gpu().config.vram_context + gpu().counts.vram_bytes;
    for (const auto &[start, region] : gpu().regions)
        used += gpu().config.integrated && region.kind == Kind::REGISTERED ? region.bytes : 0;
    return used;
}

int64_t vram_spare(mr_driver_context *) {
    std::lock_guard lock(gpu().mutex);
    return spare_vram();
}

const char *explain(mr_result result) {
    std::lock_guard lock(gpu().mutex);
    if (result == FAULTED)
        explanation = gpu().fault;
    return result == MR_RESULT_OUT_OF_MEMORY ? "out of memory" : explanation.c_str();
}

mr_result synchronize() {
    std::unique_lock lock(gpu().mutex);
    auto queues = gpu().queues;
    lock.unlock();
    for (const auto &queue : queues)
        queue->stream.drain();
    SIM_TRY(check_not_capturing());
    return check_working();
}

// ---- Memory ----

// The bytes from `address` to the end of the region that holds it, or 0. The caller holds the lock.
size_t room_at(uintptr_t address) {
    auto after = gpu().regions.upper_bound(address);
    if (after == gpu().regions.begin())
        return 0;
    const auto &[start, region] = *std::prev(after);
    return address - start < region.bytes ? region.bytes - (address - start) : 0;
}

uint64_t &tally(Kind kind) {
    return kind == Kind::VRAM ? gpu().counts.vram_bytes : gpu().counts.pinned_bytes;
}

void add_region(const void *start, size_t bytes, Kind kind) {
    mr_sim_counts &counts = gpu().counts;
    gpu().regions[address_of(start)] = {bytes, kind};
    tally(kind) += bytes;
    counts.vram_peak = std::max(counts.vram_peak, gpu().config.vram_context + counts.vram_bytes);
}

// The caller holds the lock.
bool has_room(size_t bytes, Kind kind) {
    if (kind == Kind::VRAM && static_cast<int64_t>(bytes) > spare_vram())
        return false;
    if (!gpu().config.shared_limit || (kind == Kind::VRAM && !vram_in_ram()))
        return true;
    const mr_sim_counts &counts = gpu().counts;
    return counts.pinned_bytes + (vram_in_ram() ? counts.vram_bytes : 0) + bytes <= gpu().config.shared_limit;
}

mr_result allocate(void **memory, size_t bytes, Kind kind) {
    SIM_TRY(check_working());
    SIM_TRY(check_not_capturing());
    std::lock_guard lock(gpu().mutex);
    if (++gpu().counts.allocations == gpu().failing_allocation || !has_room(bytes, kind) ||
        posix_memalign(memory, 256, bytes) != 0)
        return MR_RESULT_OUT_OF_MEMORY;
    std::memset(*memory, GARBAGE, bytes);
    add_region(*memory, bytes, kind);
    return MR_RESULT_OK;
}

// Waits for all work, as a GPU's driver does, and releases the memory even after a fault.
mr_result release(void *memory, Kind kind) {
    mr_result result = synchronize();
    std::lock_guard lock(gpu().mutex);
    auto found = gpu().regions.find(address_of(memory));
    if (found == gpu().regions.end() || found->second.kind != kind)
        return refuse("the address is not the start of such memory");
    tally(kind) -= found->second.bytes;
    gpu().regions.erase(found);
    if (kind != Kind::REGISTERED)
        std::free(memory);
    return result;
}

mr_result alloc(mr_address *address, size_t bytes) {
    void *memory = nullptr;
    SIM_TRY(allocate(&memory, bytes, Kind::VRAM));
    *address = address_of(memory);
    return MR_RESULT_OK;
}

mr_result host_register(void *host, size_t bytes, unsigned) {
    SIM_TRY(check_working());
    SIM_TRY(check_not_capturing());
    std::lock_guard lock(gpu().mutex);
    if (gpu().config.refuse_pins || !has_room(bytes, Kind::REGISTERED))
        return MR_RESULT_OUT_OF_MEMORY;
    auto after = gpu().regions.upper_bound(address_of(host));
    if (!bytes || room_at(address_of(host)) ||
        (after != gpu().regions.end() && after->first < address_of(host) + bytes))
        return refuse("the range is empty or already pinned");
    add_region(host, bytes, Kind::REGISTERED);
    return MR_RESULT_OK;
}

mr_result host_address(mr_address *address, void *host, unsigned) {
    *address = address_of(host);
    return check_working();
}

} // namespace

// Never destroyed, so that a test that fails with work in flight still exits.
Gpu &gpu_at(uint32_t index) {
    static auto *gpus = new std::array<Gpu, 8>;
    return gpus->at(index);
}

mr_result refuse(std::string reason) {
    explanation = std::move(reason);
    return REFUSED;
}

void fault(std::string reason) {
    std::lock_guard lock(gpu().mutex);
    if (!gpu().faulted)
        gpu().fault = std::move(reason);
    gpu().faulted = true;
}

mr_result check_working() {
    if (bound_context != gpu().context)
        return refuse("the thread has not called mr_device_bind");
    return gpu().faulted ? mr_result{FAULTED} : mr_result{MR_RESULT_OK};
}

bool is_mapped(mr_address address) {
    std::lock_guard lock(gpu().mutex);
    return room_at(address) > 0;
}

mr_result check_range(mr_address address, size_t bytes) {
    std::lock_guard lock(gpu().mutex);
    size_t room = room_at(address);
    if (bytes <= room)
        return MR_RESULT_OK;
    return refuse("it touches " + std::to_string(bytes) + " bytes where the allocation has " +
                  std::to_string(room) + " left");
}

void add_gpu_calls(mr_driver &table) {
    table.gpu_count = [] { return gpu_count; };
    table.probe = probe;
    table.open = open;
    table.close = close;
    table.bind = bind;
    table.vram_used = vram_used;
    table.vram_available = vram_spare;
    table.explain = explain;
    table.synchronize = synchronize;
    table.alloc = alloc;
    table.free = [](mr_address address) { return release(pointer_to(address), Kind::VRAM); };
    table.host_alloc = [](void **host, size_t bytes, unsigned) {
        return allocate(host, bytes, Kind::PINNED);
    };
    table.host_free = [](void *host) { return release(host, Kind::PINNED); };
    table.host_register = host_register;
    table.host_unregister = [](void *host) { return release(host, Kind::REGISTERED); };
    table.host_address = host_address;
}

} // namespace sim

void mr_sim_set_others_vram(uint64_t bytes) {
    std::lock_guard lock(sim::selected->mutex);
    sim::selected->counts.others_bytes = bytes;
}
