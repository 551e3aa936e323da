// The simulator's filling of the driver table: streams, events, kernels and graphs.
#include "sim/card.h"
#include "sim/executor.h"

#include <algorithm>
#include <cstring>
#include <future>

namespace sim {
namespace {

constexpr size_t MAX_ARGUMENT_BYTES = 4096;
constexpr uint32_t MAX_GRID_X = INT32_MAX, MAX_GRID_YZ = 65535;

struct Event {
    Card *owner;
    bool timed;
    std::shared_future<uint64_t> reached; // in nanoseconds; not valid before the first record
};

template <typename Object>
mr_result check_owner(void *object) {
    SIM_TRY(check_working());
    if (static_cast<Object *>(object)->owner != &card())
        return refuse("it is another card's: the thread has not called mr_device_bind");
    return MR_RESULT_OK;
}

mr_result check_live(void *stream) {
    if (static_cast<Queue *>(stream)->capture)
        return refuse("only launches and copies can be recorded in a graph");
    return check_owner<Queue>(stream);
}

// ---- Streams ----

mr_result stream_create(void **stream, unsigned) {
    SIM_TRY(check_working());
    std::lock_guard lock(card().mutex);
    *stream = card().queues.emplace_back(std::make_shared<Queue>()).get();
    static_cast<Queue *>(*stream)->owner = &card();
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
    SIM_TRY(check_owner<Queue>(stream));
    auto *queue = static_cast<Queue *>(stream);
    Command command = [owner = queue->owner, work = std::move(work)] {
        current = owner;
        if (!card().faulted)
            work();
    };
    if (queue->capture)
        queue->capture->push_back(std::move(command));
    else
        queue->stream.push(std::move(command));
    return MR_RESULT_OK;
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
    *event = new Event{&card(), !(flags & MR_EVENT_UNTIMED), {}};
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
    return check_owner<Event>(event);
}

mr_result event_query(void *event) {
    auto reached = static_cast<Event *>(event)->reached;
    bool done = !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    SIM_TRY(check_owner<Event>(event));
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
    target = {card().config.gfx11_tiles, card().config.gfx12_tiles, card().config.short_f16};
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
    add_card_calls(table);
    table.find_kernel = find_kernel;
    table.launch = launch;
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

using sim::watched;

void mr_sim_install(const mr_sim_config *config) {
    sim::card_count = 0;
    mr_sim_add(config);
    mr_sim_watch(0);
}

void mr_sim_add(const mr_sim_config *config) {
    static const mr_driver driver = sim::make_driver();
    sim::Card &card = sim::card_at(sim::card_count++);
    std::lock_guard lock(card.mutex);
    mr_sim_config &chosen = card.config = *config;
    chosen.vram = chosen.vram ? chosen.vram : uint64_t{4} << 30;
    chosen.shared_bytes = chosen.shared_bytes ? chosen.shared_bytes : 99 << 10;
    chosen.multiprocessors = chosen.multiprocessors ? chosen.multiprocessors : 2;
    card.counts = {};
    card.regions.clear();
    card.failing_allocation = card.failing_kernel = 0;
    card.users = 0;
    card.faulted = false;
    mr_driver_select(&driver);
}

void mr_sim_watch(uint32_t index) {
    watched = &sim::card_at(index);
}

void mr_sim_remove(void) {
    mr_driver_select(nullptr);
}

void mr_sim_fail_allocation(uint64_t nth) {
    std::lock_guard lock(watched->mutex);
    watched->failing_allocation = watched->counts.allocations + nth;
}

void mr_sim_fail_launch(uint64_t nth) {
    std::lock_guard lock(watched->mutex);
    watched->failing_kernel = watched->counts.kernels_run + nth;
}

mr_sim_counts mr_sim_count(void) {
    std::lock_guard lock(watched->mutex);
    return watched->counts;
}
