// The simulator's filling of the driver table. It refuses what NVIDIA's driver refuses.
#include "sim/sim.h"

#include "sim/executor.h"
#include "sim/stream.h"

// The library's C++ guard covers only its public header.
#include "moraine.h"
extern "C" {
#include "backend/gpu/driver.h"
}

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <memory>
#include <vector>

namespace sim {
namespace {

enum : mr_result { REFUSED = 1, FAULTED = 719 };
constexpr size_t MAX_ARGUMENT_BYTES = 4096;
constexpr uint32_t MAX_GRID_X = INT32_MAX, MAX_GRID_YZ = 65535;

enum class Kind : uint8_t { VRAM, PINNED, REGISTERED };
struct Region {
    size_t bytes;
    Kind kind;
};

using Graph = std::vector<Command>;

struct Queue {
    Stream stream;
    std::unique_ptr<Graph> capture;
};

struct Event {
    bool timed;
    std::shared_future<uint64_t> reached; // in nanoseconds; not valid before the first record
};

// There is one card, and all who open it share its context.
struct Card {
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

// Never destroyed, so that a test that fails with work in flight still exits.
Card &card() {
    static Card *the_card = new Card;
    return *the_card;
}

thread_local uint64_t bound_context;
thread_local int captures;
thread_local std::string explanation;

mr_result refuse(std::string reason) {
    explanation = std::move(reason);
    return REFUSED;
}

void fault(std::string reason) {
    std::lock_guard lock(card().mutex);
    if (!card().faulted)
        card().fault = std::move(reason);
    card().faulted = true;
}

#define SIM_TRY(call)                                                                                        \
    do {                                                                                                     \
        if (mr_result result = (call))                                                                       \
            return result;                                                                                   \
    } while (0)

mr_result check_working() {
    if (bound_context != card().context)
        return refuse("the thread has not called mr_device_bind");
    return card().faulted ? mr_result{FAULTED} : mr_result{MR_RESULT_OK};
}

mr_result check_not_capturing() {
    return captures ? refuse("this is not allowed while the thread records a graph") : MR_RESULT_OK;
}

mr_result check_live(void *stream) {
    if (static_cast<Queue *>(stream)->capture)
        return refuse("only launches and copies can be recorded in a graph");
    return check_working();
}

// ---- The context ----

moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    if (index)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "there is no GPU %u: the simulator has only GPU 0",
                       index);
    const mr_sim_config &config = card().config;
    std::lock_guard lock(card().mutex);
    uint64_t taken = card().counts.vram_bytes;
    *info = {"Simulated GPU",        config.vram,         config.vram - taken,  config.vram_context,
             config.multiprocessors, config.shared_bytes, config.drives_display};
    return MORAINE_OK;
}

mr_result bind(mr_driver_context *) {
    bound_context = card().context;
    return MR_RESULT_OK;
}

moraine_status open(uint32_t, mr_device_info *, mr_driver_context **context, moraine_error *) {
    std::lock_guard lock(card().mutex);
    card().users++;
    card().counts.vram_peak = std::max(card().counts.vram_peak, card().config.vram_context);
    *context = nullptr;
    bind(nullptr);
    return MORAINE_OK;
}

void close(mr_driver_context *) {
    std::lock_guard lock(card().mutex);
    if (--card().users == 0) {
        card().context++;
        card().faulted = false;
    }
}

uint64_t vram_used(mr_driver_context *) {
    std::lock_guard lock(card().mutex);
    return card().config.vram_context + card().counts.vram_bytes;
}

const char *explain(mr_result result) {
    std::lock_guard lock(card().mutex);
    if (result == FAULTED)
        explanation = card().fault;
    return result == MR_RESULT_OUT_OF_MEMORY ? "out of memory" : explanation.c_str();
}

mr_result synchronize() {
    std::unique_lock lock(card().mutex);
    auto queues = card().queues;
    lock.unlock();
    for (const auto &queue : queues)
        queue->stream.drain();
    SIM_TRY(check_not_capturing());
    return check_working();
}

// ---- Memory ----

uintptr_t address_of(const void *pointer) {
    return reinterpret_cast<uintptr_t>(pointer);
}

void *pointer_to(mr_address address) {
    return reinterpret_cast<void *>(address); // NOLINT(performance-no-int-to-ptr): they are host pointers
}

// The bytes from `address` to the end of the region that holds it, or 0. The caller holds the lock.
size_t room_at(uintptr_t address) {
    auto after = card().regions.upper_bound(address);
    if (after == card().regions.begin())
        return 0;
    const auto &[start, region] = *std::prev(after);
    return address - start < region.bytes ? region.bytes - (address - start) : 0;
}

uint64_t &tally(Kind kind) {
    return kind == Kind::VRAM ? card().counts.vram_bytes : card().counts.pinned_bytes;
}

void add_region(const void *start, size_t bytes, Kind kind) {
    mr_sim_counts &counts = card().counts;
    card().regions[address_of(start)] = {bytes, kind};
    tally(kind) += bytes;
    counts.vram_peak = std::max(counts.vram_peak, card().config.vram_context + counts.vram_bytes);
}

mr_result allocate(void **memory, size_t bytes, Kind kind) {
    SIM_TRY(check_working());
    SIM_TRY(check_not_capturing());
    std::lock_guard lock(card().mutex);
    bool fits = kind != Kind::VRAM ||
                card().config.vram_context + card().counts.vram_bytes + bytes <= card().config.vram;
    if (++card().counts.allocations == card().failing_allocation || !fits ||
        posix_memalign(memory, 256, bytes) != 0)
        return MR_RESULT_OUT_OF_MEMORY;
    std::memset(*memory, GARBAGE, bytes);
    add_region(*memory, bytes, kind);
    return MR_RESULT_OK;
}

// Waits for all work, as a card's driver does, and releases the memory even after a fault.
mr_result release(void *memory, Kind kind) {
    mr_result result = synchronize();
    std::lock_guard lock(card().mutex);
    auto found = card().regions.find(address_of(memory));
    if (found == card().regions.end() || found->second.kind != kind)
        return refuse("the address is not the start of such memory");
    tally(kind) -= found->second.bytes;
    card().regions.erase(found);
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
    std::lock_guard lock(card().mutex);
    if (card().config.refuse_pins)
        return MR_RESULT_OUT_OF_MEMORY;
    auto after = card().regions.upper_bound(address_of(host));
    if (!bytes || room_at(address_of(host)) ||
        (after != card().regions.end() && after->first < address_of(host) + bytes))
        return refuse("the range is empty or already pinned");
    add_region(host, bytes, Kind::REGISTERED);
    return MR_RESULT_OK;
}

mr_result host_address(mr_address *address, void *host, unsigned) {
    *address = address_of(host);
    return check_working();
}

// ---- Streams ----

mr_result stream_create(void **stream, unsigned) {
    SIM_TRY(check_working());
    std::lock_guard lock(card().mutex);
    *stream = card().queues.emplace_back(std::make_shared<Queue>()).get();
    return MR_RESULT_OK;
}

mr_result stream_destroy(void *stream) {
    static_cast<Queue *>(stream)->stream.drain();
    std::lock_guard lock(card().mutex);
    auto &queues = card().queues;
    queues.erase(std::find_if(queues.begin(), queues.end(), [=](auto &one) { return one.get() == stream; }));
    return MR_RESULT_OK;
}

mr_result stream_synchronize(void *stream) {
    static_cast<Queue *>(stream)->stream.drain();
    return check_live(stream);
}

// Hosts poll in a loop, and the stream's thread may need their core.
mr_result not_ready() {
    std::this_thread::yield();
    return MR_RESULT_NOT_READY;
}

mr_result stream_query(void *stream) {
    bool idle = static_cast<Queue *>(stream)->stream.idle();
    SIM_TRY(check_live(stream));
    return idle ? mr_result{MR_RESULT_OK} : not_ready();
}

// Queues or records work, which is dropped if the card has faulted by its turn.
mr_result submit(void *stream, Command work) {
    SIM_TRY(check_working());
    auto *queue = static_cast<Queue *>(stream);
    Command command = [work = std::move(work)] {
        if (!card().faulted)
            work();
    };
    if (queue->capture)
        queue->capture->push_back(std::move(command));
    else
        queue->stream.push(std::move(command));
    return MR_RESULT_OK;
}

bool is_mapped(uintptr_t address) {
    std::lock_guard lock(card().mutex);
    return room_at(address) > 0;
}

mr_result check_range(uintptr_t address, size_t bytes) {
    std::lock_guard lock(card().mutex);
    size_t room = room_at(address);
    if (bytes <= room)
        return MR_RESULT_OK;
    return refuse("it touches " + std::to_string(bytes) + " bytes where the allocation has " +
                  std::to_string(room) + " left");
}

mr_result copy(mr_address to, mr_address from, size_t bytes, void *stream) {
    SIM_TRY(check_range(to, bytes));
    SIM_TRY(check_range(from, bytes));
    if (to < from + bytes && from < to + bytes)
        return refuse("the source and the destination overlap");
    return submit(stream, [=] { std::memcpy(pointer_to(to), pointer_to(from), bytes); });
}

mr_result check_pageable_copy(mr_address device, size_t bytes, void *stream) {
    if (static_cast<Queue *>(stream)->capture)
        return refuse("a graph can copy only pinned RAM");
    return check_range(device, bytes);
}

mr_result upload(mr_address to, const void *from, size_t bytes, void *stream) {
    {
        std::lock_guard lock(card().mutex);
        card().counts.uploaded_bytes += bytes;
    }
    if (is_mapped(address_of(from)))
        return copy(to, address_of(from), bytes, stream);
    SIM_TRY(check_pageable_copy(to, bytes, stream));
    const auto *source = static_cast<const uint8_t *>(from);
    return submit(stream, [to, staged = std::vector<uint8_t>(source, source + bytes)] {
        std::memcpy(pointer_to(to), staged.data(), staged.size());
    });
}

mr_result download(void *to, mr_address from, size_t bytes, void *stream) {
    if (is_mapped(address_of(to)))
        return copy(address_of(to), from, bytes, stream);
    SIM_TRY(check_pageable_copy(from, bytes, stream));
    SIM_TRY(submit(stream, [=] { std::memcpy(to, pointer_to(from), bytes); }));
    return stream_synchronize(stream);
}

mr_result fill(mr_address to, unsigned char value, size_t bytes, void *stream) {
    SIM_TRY(check_range(to, bytes));
    return submit(stream, [=] { std::memset(pointer_to(to), value, bytes); });
}

// ---- Events ----

mr_result event_create(void **event, unsigned flags) {
    SIM_TRY(check_working());
    *event = new Event{!(flags & MR_EVENT_UNTIMED), {}};
    return MR_RESULT_OK;
}

mr_result event_record(void *event, void *stream) {
    SIM_TRY(check_live(stream));
    auto promise = std::make_shared<std::promise<uint64_t>>();
    static_cast<Event *>(event)->reached = promise->get_future();
    static_cast<Queue *>(stream)->stream.push([promise] { promise->set_value(nanoseconds()); });
    return MR_RESULT_OK;
}

mr_result stream_wait(void *stream, void *event, unsigned) {
    SIM_TRY(check_live(stream));
    auto reached = static_cast<Event *>(event)->reached;
    return reached.valid() ? submit(stream, [reached] { reached.wait(); }) : MR_RESULT_OK;
}

mr_result event_synchronize(void *event) {
    if (auto reached = static_cast<Event *>(event)->reached; reached.valid())
        reached.wait();
    return check_working();
}

mr_result event_query(void *event) {
    auto reached = static_cast<Event *>(event)->reached;
    bool done = !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    SIM_TRY(check_working());
    return done ? mr_result{MR_RESULT_OK} : not_ready();
}

mr_result event_elapsed(float *milliseconds, void *from, void *to) {
    auto *start = static_cast<Event *>(from), *end = static_cast<Event *>(to);
    for (Event *event : {start, end})
        if (!event->timed || !event->reached.valid() || event_query(event) != MR_RESULT_OK)
            return refuse("one is untimed, unrecorded or not done");
    *milliseconds =
        static_cast<float>(static_cast<int64_t>(end->reached.get() - start->reached.get())) / 1e6f;
    return MR_RESULT_OK;
}

// ---- Kernels and graphs ----

void *find_kernel(mr_driver_context *, const char *name) {
    return const_cast<Kernel *>(Kernel::find(name));
}

mr_result check_launch(const Kernel &kernel, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                       size_t argument_bytes) {
    using std::to_string;
    if (threads != kernel.threads || threads % LANES || threads > MAX_THREADS)
        return refuse("it has " + to_string(threads) + " threads a block, and is written for " +
                      to_string(kernel.threads));
    if (shared_bytes > card().config.shared_bytes)
        return refuse("it asks for " + to_string(shared_bytes) +
                      " bytes of shared memory, and the limit is " + to_string(card().config.shared_bytes));
    if (argument_bytes != kernel.argument_bytes || argument_bytes > MAX_ARGUMENT_BYTES)
        return refuse("it has " + to_string(argument_bytes) + " bytes of arguments, and is written for " +
                      to_string(kernel.argument_bytes) + " of at most " + to_string(MAX_ARGUMENT_BYTES));
    if (!grid.x || !grid.y || !grid.z || grid.x > MAX_GRID_X || std::max(grid.y, grid.z) > MAX_GRID_YZ)
        return refuse("its grid of " + to_string(grid.x) + " x " + to_string(grid.y) + " x " +
                      to_string(grid.z) + " is empty or too large");
    return MR_RESULT_OK;
}

void run_kernel(const Launch &launch) {
    std::unique_lock lock(card().mutex);
    bool doomed = ++card().counts.kernels_run == card().failing_kernel;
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
        std::lock_guard lock(card().mutex);
        card().counts.launches++;
    }
    const auto *bytes = static_cast<const uint8_t *>(arguments);
    return submit(stream, [=, copied = std::vector<uint8_t>(bytes, bytes + argument_bytes)] {
        run_kernel({kernel, grid.x, grid.y, grid.z, shared_bytes, copied.data()});
    });
}

mr_result capture_begin(void *stream, int) {
    SIM_TRY(check_live(stream));
    static_cast<Queue *>(stream)->capture = std::make_unique<Graph>();
    captures++;
    return MR_RESULT_OK;
}

mr_result capture_end(void *stream, void **capture) {
    *capture = static_cast<Queue *>(stream)->capture.release();
    captures--;
    return MR_RESULT_OK;
}

mr_result graph_create(void **graph, void *capture, unsigned long long) {
    SIM_TRY(check_working());
    *graph = new Graph(*static_cast<Graph *>(capture));
    return MR_RESULT_OK;
}

mr_result graph_launch(void *graph, void *stream) {
    SIM_TRY(check_live(stream));
    {
        std::lock_guard lock(card().mutex);
        card().counts.replays++;
    }
    return submit(stream, [graph] {
        for (const Command &command : *static_cast<Graph *>(graph))
            command();
    });
}

template <typename Object>
mr_result destroy(void *object) {
    delete static_cast<Object *>(object);
    return MR_RESULT_OK;
}

mr_driver make_driver() {
    mr_driver table = {};
    table.probe = probe;
    table.open = open;
    table.close = close;
    table.bind = bind;
    table.vram_used = vram_used;
    table.find_kernel = find_kernel;
    table.launch = launch;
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
    table.stream_create = stream_create;
    table.stream_destroy = stream_destroy;
    table.stream_synchronize = stream_synchronize;
    table.stream_query = stream_query;
    table.stream_wait = stream_wait;
    table.upload = upload;
    table.download = download;
    table.copy = copy;
    table.fill = fill;
    table.event_create = event_create;
    table.event_destroy = destroy<Event>;
    table.event_record = event_record;
    table.event_synchronize = event_synchronize;
    table.event_query = event_query;
    table.event_elapsed = event_elapsed;
    table.capture_begin = capture_begin;
    table.capture_end = capture_end;
    table.capture_destroy = destroy<Graph>;
    table.graph_create = graph_create;
    table.graph_destroy = destroy<Graph>;
    table.graph_launch = graph_launch;
    return table;
}

} // namespace
} // namespace sim

using sim::card;

void mr_sim_install(const mr_sim_config *config) {
    static const mr_driver driver = sim::make_driver();
    std::lock_guard lock(card().mutex);
    mr_sim_config &chosen = card().config = *config;
    chosen.vram = chosen.vram ? chosen.vram : uint64_t{4} << 30;
    chosen.shared_bytes = chosen.shared_bytes ? chosen.shared_bytes : 99 << 10;
    chosen.multiprocessors = chosen.multiprocessors ? chosen.multiprocessors : 2;
    card().counts = {};
    card().regions.clear();
    card().failing_allocation = card().failing_kernel = 0;
    card().users = 0;
    card().faulted = false;
    sim::target = {config->gfx11_tiles, config->short_f16};
    mr_driver_select(&driver);
}

void mr_sim_remove(void) {
    mr_driver_select(nullptr);
}

void mr_sim_fail_allocation(uint64_t nth) {
    std::lock_guard lock(card().mutex);
    card().failing_allocation = card().counts.allocations + nth;
}

void mr_sim_fail_launch(uint64_t nth) {
    std::lock_guard lock(card().mutex);
    card().failing_kernel = card().counts.kernels_run + nth;
}

mr_sim_counts mr_sim_count(void) {
    std::lock_guard lock(card().mutex);
    return card().counts;
}
