// A stand-in for libamdhip64 with one Radeon, whose kernels run in the interpreter. Memory, streams, events
// and graphs are the simulated GPU's. It reads these variables:
//
//   MORAINE_RDNA_TARGET   the GPU, such as gfx1100
//   MORAINE_RDNA_COUNTS   a file to which each loaded kernel's launches and instructions are appended at exit
#include "rdna/dispatch.h"
#include "sim/gpu.h"

extern "C" {
#include "device/hip_api.h"
}

#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace {

struct Gpu {
    const char *target, *name;
    int workgroup_processors, l2_mib;
    bool integrated;
};

constexpr Gpu GPUS[] = {
    {"gfx1011", "Pro V520", 18, 4, false},   {"gfx1012", "RX 5500 XT", 11, 2, false},
    {"gfx1030", "RX 6900 XT", 40, 4, false}, {"gfx1031", "RX 6700 XT", 20, 3, false},
    {"gfx1032", "RX 6600 XT", 16, 2, false}, {"gfx1033", "Steam Deck", 4, 1, true},
    {"gfx1034", "RX 6500 XT", 8, 1, false},  {"gfx1035", "680M", 6, 2, true},
    {"gfx1036", "610M", 1, 2, true},         {"gfx1100", "RX 7900 XTX", 48, 6, false},
    {"gfx1101", "RX 7800 XT", 30, 4, false}, {"gfx1102", "RX 7600", 16, 2, false},
    {"gfx1103", "780M", 6, 2, true},         {"gfx1150", "890M", 8, 2, true},
    {"gfx1151", "8060S", 20, 2, true},       {"gfx1152", "860M", 4, 1, true},
    {"gfx1200", "RX 9060 XT", 16, 4, false}, {"gfx1201", "RX 9070 XT", 32, 8, false},
};
constexpr uint64_t VRAM = uint64_t{4} << 30;
constexpr uint32_t LDS_BYTES = 64 << 10, MAX_THREADS = 1024;
constexpr int VERSION = 70100000;
constexpr mr_result NOT_FOUND = 500;

const Gpu &chosen_gpu() {
    const char *target = std::getenv("MORAINE_RDNA_TARGET");
    std::string known;
    for (const Gpu &gpu : GPUS) {
        if (target && std::string_view(target) == gpu.target)
            return gpu;
        known += std::string(" ") + gpu.target;
    }
    rdna::stop("set MORAINE_RDNA_TARGET to one of" + known);
}

const mr_driver &simulated() {
    static const mr_driver table = [] {
        mr_driver calls = {};
        sim::add_gpu_calls(calls);
        sim::add_queue_calls(calls);
        sim::gpu_at(0).config.vram = VRAM;
        return calls;
    }();
    return table;
}

// The waves of a launch that a SIMD can hold. A workgroup processor has four SIMDs, and twice a workgroup's
// LDS.
uint32_t occupancy(const rdna::Launch &launch) {
    const std::string &target = launch.kernel->target;
    const bool large = target == "gfx1100" || target == "gfx1101" || target == "gfx1151" || target >= "gfx12";
    const uint32_t file = large ? 1536 : 1024, granule = large ? 24 : 16;
    const uint32_t by_registers = file / granule / ((launch.kernel->vgprs + granule - 1) / granule);
    const uint32_t lds_kib = (launch.kernel->descriptor.lds_bytes + launch.dynamic_lds_bytes + 1023) / 1024;
    const uint32_t workgroups = 2 * LDS_BYTES / 1024 / std::max(lds_kib, 1U);
    return std::min({16U, by_registers, workgroups * launch.threads / rdna::LANES / 4});
}

class Tally {
  public:
    void add(const std::string &kernel, uint32_t waves, uint64_t launches, const rdna::Counts &counts) {
        const std::lock_guard lock(mutex_);
        Row &row = rows_[{kernel, waves}];
        row.launches += launches;
        for (size_t unit = 0; unit < counts.size(); unit++)
            row.counts[unit] += counts[unit];
    }

    ~Tally() {
        const char *path = std::getenv("MORAINE_RDNA_COUNTS");
        if (!path)
            return;
        std::ofstream file(path, std::ios::app | std::ios::ate);
        if (file.tellp() == 0)
            file << "kernel,waves,launches,salu,smem,valu,transcendental,cross_lane,wmma,lds,vmem,wait,"
                    "loads,load_batches\n";
        for (const auto &[key, row] : rows_) {
            file << key.first << ',' << key.second << ',' << row.launches;
            for (uint64_t count : row.counts)
                file << ',' << count;
            file << '\n';
        }
    }

  private:
    struct Row {
        uint64_t launches;
        rdna::Counts counts;
    };
    std::mutex mutex_;
    std::map<std::pair<std::string, uint32_t>, Row> rows_; // by kernel and occupancy
};

Tally &tally() {
    static Tally all;
    return all;
}

std::vector<rdna::Range> allocations() {
    const std::lock_guard lock(sim::gpu().mutex);
    std::vector<rdna::Range> ranges;
    for (const auto &[start, region] : sim::gpu().regions)
        ranges.push_back({start, start + region.bytes});
    return ranges;
}

// The host polls in a loop, and an interpreted kernel takes so long that this would cost a whole core.
mr_result pause_if_busy(mr_result result) {
    if (result == MR_RESULT_NOT_READY)
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return result;
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

mr_result hipInit(unsigned) {
    chosen_gpu();
    simulated();
    return MR_RESULT_OK;
}

mr_result hipRuntimeGetVersion(int *version) {
    *version = VERSION;
    return MR_RESULT_OK;
}

mr_result hipGetDeviceCount(int *count) {
    *count = 1;
    return MR_RESULT_OK;
}

mr_result hipSetDevice(int) {
    return simulated().bind(reinterpret_cast<mr_driver_context *>(&sim::gpu_at(0)));
}

mr_result hipSetDeviceFlags(unsigned) {
    return MR_RESULT_OK;
}

mr_result hipDeviceGetPCIBusId(char *id, int bytes, int) {
    std::snprintf(id, bytes, "ffff:ff:1f.7"); // where no real GPU is
    return MR_RESULT_OK;
}

mr_result hipGetDevicePropertiesR0600(void *properties, int) {
    const Gpu &gpu = chosen_gpu();
    mr_hip_properties made = {};
    std::snprintf(made.name, sizeof made.name, "Interpreted Radeon %s", gpu.name);
    std::snprintf(made.gcnArchName, sizeof made.gcnArchName, "%s", gpu.target);
    *made.totalGlobalMem = VRAM;
    *made.sharedMemPerBlock = LDS_BYTES;
    *made.warpSize = rdna::LANES;
    *made.multiProcessorCount = gpu.workgroup_processors;
    *made.l2CacheSize = gpu.l2_mib << 20;
    *made.integrated = gpu.integrated;
#define PLACE(member, type, count, old_offset, offset)                                                       \
    std::memcpy(static_cast<char *>(properties) + (offset), made.member, sizeof made.member);
    MR_HIP_PROPERTIES(PLACE)
    return MR_RESULT_OK;
}

mr_result hipMemGetInfo(size_t *free_bytes, size_t *total) {
    *free_bytes = simulated().vram_available(nullptr);
    *total = VRAM;
    return MR_RESULT_OK;
}

const char *hipGetErrorString(mr_result result) {
    return result == NOT_FOUND ? "named symbol not found" : simulated().explain(result);
}

mr_result hipModuleLoadData(void **module, const void *image) {
    auto *object = new rdna::CodeObject(image, chosen_gpu().target);
    for (const auto &[name, kernel] : object->kernels)
        tally().add(name, 0, 0, {});
    *module = object;
    return MR_RESULT_OK;
}

mr_result hipModuleUnload(void *module) {
    const mr_result result = simulated().synchronize();
    delete static_cast<rdna::CodeObject *>(module);
    return result;
}

mr_result hipModuleGetFunction(void **function, void *module, const char *name) {
    auto &kernels = static_cast<rdna::CodeObject *>(module)->kernels;
    const auto found = kernels.find(name);
    if (found == kernels.end())
        return NOT_FOUND;
    *function = &found->second;
    return MR_RESULT_OK;
}

// Kernels have one argument, a structure.
mr_result hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                unsigned threads_y, unsigned threads_z, unsigned lds_bytes, void *stream,
                                void **parameters, void **) {
    const auto *kernel = static_cast<const rdna::Kernel *>(function);
    if (!x || !y || !z || !threads || threads > MAX_THREADS || threads_y != 1 || threads_z != 1)
        return sim::refuse("its grid or its workgroup is empty or too large");
    if (kernel->descriptor.lds_bytes + lds_bytes > LDS_BYTES)
        return sim::refuse("it asks for " + std::to_string(lds_bytes) + " bytes of LDS");
    const auto *arguments = static_cast<const uint8_t *>(parameters[0]);
    rdna::Launch launch = {
        kernel, {x, y, z}, threads, lds_bytes, {arguments, arguments + kernel->descriptor.argument_bytes}};
    return sim::submit(stream, [launch = std::move(launch)] {
        tally().add(launch.kernel->name, occupancy(launch), 1, rdna::run(launch, allocations()));
    });
}

mr_result hipStreamQuery(void *stream) {
    return pause_if_busy(simulated().stream_query(stream));
}

mr_result hipEventQuery(void *event) {
    return pause_if_busy(simulated().event_query(event));
}

// The rest are the simulated GPU's own calls, whose parameters are HIP's.
#define FORWARD(name, call, parameters, arguments)                                                           \
    mr_result name parameters {                                                                              \
        return simulated().call arguments;                                                                   \
    }

FORWARD(hipDeviceSynchronize, synchronize, (), ())
FORWARD(hipMalloc, alloc, (mr_address * address, size_t bytes), (address, bytes))
FORWARD(hipFree, free, (mr_address address), (address))
FORWARD(hipHostMalloc, host_alloc, (void **host, size_t bytes, unsigned flags), (host, bytes, flags))
FORWARD(hipHostFree, host_free, (void *host), (host))
FORWARD(hipHostRegister, host_register, (void *host, size_t bytes, unsigned flags), (host, bytes, flags))
FORWARD(hipHostUnregister, host_unregister, (void *host), (host))
FORWARD(hipHostGetDevicePointer, host_address, (mr_address * to, void *host, unsigned flags),
        (to, host, flags))
FORWARD(hipStreamCreateWithFlags, stream_create, (void **stream, unsigned flags), (stream, flags))
FORWARD(hipStreamDestroy, stream_destroy, (void *stream), (stream))
FORWARD(hipStreamSynchronize, stream_synchronize, (void *stream), (stream))
FORWARD(hipStreamWaitEvent, stream_wait, (void *stream, void *event, unsigned flags), (stream, event, flags))
FORWARD(hipMemcpyHtoDAsync, upload, (mr_address to, const void *from, size_t n, void *s), (to, from, n, s))
FORWARD(hipMemcpyDtoHAsync, download, (void *to, mr_address from, size_t n, void *s), (to, from, n, s))
FORWARD(hipMemcpyDtoDAsync, copy, (mr_address to, mr_address from, size_t n, void *s), (to, from, n, s))
FORWARD(hipMemsetD8Async, fill, (mr_address to, unsigned char value, size_t n, void *s), (to, value, n, s))
FORWARD(hipEventCreateWithFlags, event_create, (void **event, unsigned flags), (event, flags))
FORWARD(hipEventDestroy, event_destroy, (void *event), (event))
FORWARD(hipEventRecord, event_record, (void *event, void *stream), (event, stream))
FORWARD(hipEventSynchronize, event_synchronize, (void *event), (event))
FORWARD(hipEventElapsedTime, event_elapsed, (float *milliseconds, void *from, void *to),
        (milliseconds, from, to))
FORWARD(hipStreamBeginCapture, capture_begin, (void *stream, int mode), (stream, mode))
FORWARD(hipStreamEndCapture, capture_end, (void *stream, void **capture), (stream, capture))
FORWARD(hipGraphDestroy, capture_destroy, (void *capture), (capture))
FORWARD(hipGraphInstantiateWithFlags, graph_create, (void **graph, void *from, unsigned long long flags),
        (graph, from, flags))
FORWARD(hipGraphExecDestroy, graph_destroy, (void *graph), (graph))
FORWARD(hipGraphLaunch, graph_launch, (void *graph, void *stream), (graph, stream))
}
#pragma GCC visibility pop
