// Runs a grid block by block, with a fiber for each lane, and checks barriers and asynchronous copies.
#include "sim/executor.h"

#include "sim/sim.h"
#include "sim/warp.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

namespace sim {

__thread Block block;
__thread Target target;

namespace {

constexpr size_t STACK_BYTES = size_t{256} << 10;
constexpr size_t GUARD_BYTES = 4096;
constexpr size_t COPY_BYTES = 16;

// A lane's asynchronous copies that have not landed, oldest first.
struct Copies {
    struct Copy {
        void *to;
        const void *from;
        int group;
    };
    std::vector<Copy> pending;
    int groups = 0; // committed so far
};

class Executor {
  public:
    Executor() = default;
    Executor(const Executor &) = delete;
    Executor &operator=(const Executor &) = delete;
    ~Executor();

    std::string run(const Launch &launch);

    // For the running lane.
    void fail(const char *mistake);
    bool is_shared(const void *start, size_t bytes) const;
    Copies &copies() { return copies_[block.lane->thread]; }
    bool repeats_poll(const uint32_t *flag, uint32_t value);

  private:
    static void lane_main();
    bool add_stacks(size_t threads);
    void restart_lane(size_t thread);
    void run_block(bool backwards);
    Call run_warp(Lane *lanes, bool backwards);
    void report_divergence(const Lane &one, const Lane &other);

    Lane lanes_[MAX_THREADS] = {};
    Copies copies_[MAX_THREADS];
    Lane self_ = {};
    std::vector<uint8_t *> stacks_;
    Launch launch_ = {};
    uint64_t launches_ = 0;
    std::string fault_;
    struct {
        const Lane *lane;
        const uint32_t *flag;
        uint32_t value;
    } last_poll_ = {};
};

__thread Executor *running;

Executor::~Executor() {
    for (uint8_t *stack : stacks_) {
        ASAN_UNPOISON_MEMORY_REGION(stack, STACK_BYTES);
        munmap(stack, STACK_BYTES);
    }
}

// A fiber serves its lane in every block of every launch, so starting a block costs one switch a lane.
void Executor::lane_main() {
    for (;;) {
        running->launch_.kernel->body(running->launch_.arguments);
        Copies &copies = running->copies();
        copies.pending.clear();
        copies.groups = 0;
        meet(Call::EXIT, 0);
    }
}

void Executor::restart_lane(size_t thread) {
    ASAN_UNPOISON_MEMORY_REGION(stacks_[thread], STACK_BYTES);
    // The tops are staggered, or a warp's frames would all compete for the same few cache sets.
    auto *top = reinterpret_cast<void **>(stacks_[thread] + STACK_BYTES - thread % LANES * 1152);
    *--top = nullptr; // a return address that ends stack traces
    lanes_[thread].fiber = {top, nullptr, reinterpret_cast<void *>(&lane_main)};
    lanes_[thread].thread = static_cast<int>(thread);
    copies_[thread] = {};
}

bool Executor::add_stacks(size_t threads) {
    while (stacks_.size() < threads) {
        void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (stack == MAP_FAILED)
            return false;
        mprotect(stack, GUARD_BYTES, PROT_NONE);
        stacks_.push_back(static_cast<uint8_t *>(stack));
        restart_lane(stacks_.size() - 1);
    }
    return true;
}

void Executor::fail(const char *mistake) {
    if (fault_.empty())
        fault_ = "thread " + std::to_string(block.lane->thread) + " " + mistake;
}

bool Executor::is_shared(const void *start, size_t bytes) const {
    uintptr_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(block.shared);
    return bytes <= launch_.shared_bytes && offset <= launch_.shared_bytes - bytes;
}

bool Executor::repeats_poll(const uint32_t *flag, uint32_t value) {
    bool repeats = last_poll_.lane == block.lane && last_poll_.flag == flag && last_poll_.value == value;
    last_poll_ = {block.lane, flag, value};
    return repeats;
}

void Executor::report_divergence(const Lane &one, const Lane &other) {
    auto place = [](const Lane &lane) {
        uint32_t line = lane.site >> 8;
        return "thread " + std::to_string(lane.thread) + " is at " + call_name(static_cast<Call>(lane.site)) +
               (line ? " on line " + std::to_string(line) : "");
    };
    if (fault_.empty())
        fault_ = "a warp is deadlocked: " + place(one) + ", but " + place(other);
}

// Runs a warp until it reaches the block's barrier or its end, and says which.
Call Executor::run_warp(Lane *lanes, bool backwards) {
    for (;;) {
        block.lane = backwards ? lanes + LANES - 1 : lanes;
        switch_fiber(&self_.fiber, &block.lane->fiber);
        for (int i = 1; i < LANES; i++)
            if (lanes[i].site != lanes[0].site)
                report_divergence(lanes[0], lanes[i]);
        auto call = static_cast<Call>(lanes[0].site);
        if (!fault_.empty())
            return Call::EXIT;
        if (call == Call::EXIT || call == Call::SYNC_THREADS)
            return call;
        carry_out(call, lanes);
    }
}

void Executor::run_block(bool backwards) {
    int threads = static_cast<int>(launch_.kernel->threads), warps = threads / LANES;
    for (int i = 0; i < threads; i++) {
        bool last = i % LANES == (backwards ? 0 : LANES - 1);
        lanes_[i].next = last ? &self_ : &lanes_[backwards ? i - 1 : i + 1];
    }
    std::memset(block.shared, GARBAGE, launch_.shared_bytes);

    bool ended[MAX_THREADS / LANES] = {};
    for (int live = warps; live;)
        for (int turn = 0; turn < warps; turn++) {
            int warp = backwards ? warps - 1 - turn : turn;
            if (ended[warp] || run_warp(lanes_ + warp * LANES, backwards) != Call::EXIT)
                continue;
            if (!fault_.empty())
                return;
            ended[warp] = true;
            live--;
        }
}

std::string Executor::run(const Launch &launch) {
    if (!add_stacks(launch.kernel->threads))
        return "the simulator is out of RAM for stacks";
    running = this;
    launch_ = launch;
    fault_.clear();
    std::unique_ptr<uint8_t[]> shared(new uint8_t[launch.shared_bytes]);
    block.shared = shared.get();
    block.grid_x = static_cast<int>(launch.x);

    uint64_t blocks = uint64_t{launch.x} * launch.y * launch.z;
    bool odd_launch = launches_++ % 2;
    for (uint64_t turn = 0; turn < blocks && fault_.empty(); turn++) {
        uint64_t index = odd_launch ? blocks - 1 - turn : turn;
        block.x = static_cast<int>(index % launch.x);
        block.y = static_cast<int>(index / launch.x % launch.y);
        block.z = static_cast<int>(index / launch.x / launch.y);
        run_block(odd_launch != (index % 2 == 1));
    }
    if (fault_.empty())
        return {};

    for (size_t thread = 0; thread < launch.kernel->threads; thread++)
        restart_lane(thread);
    return "in block (" + std::to_string(block.x) + ", " + std::to_string(block.y) + ", " +
           std::to_string(block.z) + ") of kernel " + launch.kernel->name + ", " + fault_;
}

bool is_aligned(const void *pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

const Kernel *all_kernels;

} // namespace

std::string execute(const Launch &launch) {
    static thread_local auto executor = std::make_unique<Executor>();
    return executor->run(launch);
}

Operand load_operand(const uint16_t *from, int stride, bool k_major) {
    int lane = block.lane->thread % LANES;
    const uint16_t *share = from + lane % 16 * stride + lane / 16 * 8;
    Operand operand = {{}, k_major};
    if (is_aligned(share) && running->is_shared(share, sizeof operand.v))
        std::memcpy(operand.v, share, sizeof operand.v);
    else
        running->fail("loads a matrix that is misaligned or outside shared memory");
    return operand;
}

void copy_async(void *to, const void *from) {
    if (!is_aligned(to) || !is_aligned(from))
        return running->fail("calls copy_async with a misaligned address");
    if (!running->is_shared(to, COPY_BYTES))
        return running->fail("calls copy_async with a destination outside shared memory");
    std::memset(to, GARBAGE, COPY_BYTES);
    Copies &copies = running->copies();
    copies.pending.push_back({to, from, copies.groups});
}

void copy_commit() {
    running->copies().groups++;
}

void copy_wait(int pending) {
    Copies &copies = running->copies();
    auto copy = copies.pending.begin();
    for (; copy != copies.pending.end() && copy->group < copies.groups - pending; ++copy)
        std::memcpy(copy->to, copy->from, COPY_BYTES);
    copies.pending.erase(copies.pending.begin(), copy);
}

uint32_t host_acquire(const uint32_t *flag) {
    uint32_t value = __atomic_load_n(flag, __ATOMIC_ACQUIRE);
    if (running->repeats_poll(flag, value))
        std::this_thread::yield();
    return value;
}

uint64_t nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Kernel::Kernel(const char *name, uint32_t threads, size_t argument_bytes, void (*body)(const void *)) noexcept
    : name(name), threads(threads), argument_bytes(argument_bytes), body(body), next(all_kernels) {
    all_kernels = this;
}

const Kernel *Kernel::find(const char *name) {
    const Kernel *kernel = all_kernels;
    while (kernel && std::strcmp(kernel->name, name) != 0)
        kernel = kernel->next;
    return kernel;
}

} // namespace sim

const char *mr_sim_kernel_name(uint32_t number) {
    const sim::Kernel *kernel = sim::all_kernels;
    for (; kernel && number; number--)
        kernel = kernel->next;
    return kernel ? kernel->name : nullptr;
}
