// The simulated GPU's streams, events and graphs.
#include "sim/gpu.h"

#include <algorithm>
#include <cstring>
#include <future>

namespace sim {
namespace {

using Time = std::chrono::steady_clock::time_point;

struct Event {
    Gpu *owner;
    bool timed;
    std::shared_future<Time> reached; // not valid before the first record
};

template <typename Object>
mr_result check_owner(void *object) {
    SIM_TRY(check_working());
    if (static_cast<Object *>(object)->owner != &gpu())
        return refuse("it is another GPU's: the thread has not called mr_device_bind");
    return MR_RESULT_OK;
}

mr_result check_live(void *stream) {
    if (static_cast<Queue *>(stream)->capture)
        return refuse("only launches and copies can be captured in a graph");
    return check_owner<Queue>(stream);
}

// ---- Streams ----

mr_result stream_create(void **stream, unsigned) {
    SIM_TRY(check_working());
    std::lock_guard lock(gpu().mutex);
    *stream = gpu().queues.emplace_back(std::make_shared<Queue>()).get();
    static_cast<Queue *>(*stream)->owner = &gpu();
    return MR_RESULT_OK;
}

mr_result stream_destroy(void *stream) {
    static_cast<Queue *>(stream)->stream.drain();
    std::lock_guard lock(gpu().mutex);
    auto &queues = gpu().queues;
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
        std::lock_guard lock(gpu().mutex);
        gpu().counts.uploaded_bytes += bytes;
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
    *event = new Event{&gpu(), !(flags & MR_EVENT_UNTIMED), {}};
    return MR_RESULT_OK;
}

mr_result event_record(void *event, void *stream) {
    SIM_TRY(check_live(stream));
    auto promise = std::make_shared<std::promise<Time>>();
    static_cast<Event *>(event)->reached = promise->get_future();
    static_cast<Queue *>(stream)->stream.push(
        [promise] { promise->set_value(std::chrono::steady_clock::now()); });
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
        std::chrono::duration<float, std::milli>(end->reached.get() - start->reached.get()).count();
    return MR_RESULT_OK;
}

// ---- Graphs ----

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
        std::lock_guard lock(gpu().mutex);
        gpu().counts.replays++;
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

} // namespace

mr_result submit(void *stream, Command work) {
    SIM_TRY(check_owner<Queue>(stream));
    auto *queue = static_cast<Queue *>(stream);
    Command command = [owner = queue->owner, work = std::move(work)] {
        current = owner;
        if (!gpu().faulted)
            work();
    };
    if (queue->capture)
        queue->capture->push_back(std::move(command));
    else
        queue->stream.push(std::move(command));
    return MR_RESULT_OK;
}

void add_queue_calls(mr_driver &table) {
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
}

} // namespace sim
