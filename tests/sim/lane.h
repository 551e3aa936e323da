// What a running kernel sees of the simulator. Each lane is a fiber. At a warp-wide call it leaves its
// operands here and switches to the next lane; the last lane switches to the executor, which carries out
// the call for the whole warp. Kernel files include this, so it includes no library header.
#ifndef MR_TESTS_SIM_LANE_H
#define MR_TESTS_SIM_LANE_H

#include <stddef.h>
#include <stdint.h>

namespace sim {

constexpr int LANES = 32;
constexpr int MAX_THREADS = 1024;

enum class Call : uint8_t {
    EXIT,
    SYNC_THREADS,
    SYNC_WARP,
    SHUFFLE,
    WARP_BALLOT,
    WARP_MAX,
    MMA_F16,
    MMA_I8,
};

// A lane's share of a 16 x 16 operand: 8 values of stored row lane % 16, from column lane / 16 * 8. Kernels
// cannot look inside an operand, so unlike a tile it need not follow a vendor's layout.
struct Operand {
    uint16_t v[8];
    bool k_major; // the stored rows are k
};

struct Fiber {
    void *stack, *frame, *resume;
};

struct Lane {
    Fiber fiber;
    Lane *next;
    int thread;
    uint32_t site; // the source line, and the Call in the low byte
    uint32_t value, source;
    float *tile;
    const Operand *a, *b;
};

// The block that this host thread is running.
struct Block {
    Lane *lane;
    int x, y, z, grid_x;
    uint8_t *shared;
};

extern __thread Block block __attribute__((tls_model("initial-exec")));

// The arithmetic of the GPU whose kernel this thread runs.
struct Target {
    bool gfx11_tiles, gfx12_tiles;
};

extern __thread Target target __attribute__((tls_model("initial-exec")));

// Inlined, so that only live registers are saved and each site's jump is predicted on its own.
__attribute__((always_inline)) inline void switch_fiber(Fiber *from, Fiber *to) {
    asm volatile("lea 1f(%%rip), %%rax\n\t"
                 "mov %%rsp, (%0)\n\t"
                 "mov %%rbp, 8(%0)\n\t"
                 "mov %%rax, 16(%0)\n\t"
                 "mov (%1), %%rsp\n\t"
                 "mov 8(%1), %%rbp\n\t"
                 "jmp *16(%1)\n"
                 "1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
                   "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                   "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

// For the few instructions that run at every switch: they touch only the simulator's own structures.
#ifdef __SANITIZE_ADDRESS__
#define SIM_HOT __attribute__((no_sanitize("address", "undefined")))
#else
#define SIM_HOT __attribute__((always_inline))
#endif

// Returns, with the lane's result, once the executor has carried out `call`.
SIM_HOT inline uint32_t meet(Call call, int line, uint32_t value = 0, uint32_t source = 0) {
    Lane *self = block.lane;
    self->site = static_cast<uint32_t>(line) << 8 | static_cast<uint32_t>(call);
    self->value = value;
    self->source = source;
    block.lane = self->next;
    switch_fiber(&self->fiber, &self->next->fiber);
    return block.lane->value;
}

inline int tile_row(int lane, int i) {
    if (target.gfx12_tiles)
        return 8 * (lane / 16) + i;
    return target.gfx11_tiles ? 2 * i + lane / 16 : lane / 4 + (i & 2) * 4;
}

inline int tile_col(int lane, int i) {
    return target.gfx11_tiles || target.gfx12_tiles ? lane % 16 : lane % 4 * 2 + (i & 1) + (i & 4) * 2;
}

// Fails the launch unless `from` is an aligned 16 x 16 matrix in shared memory.
Operand load_operand(const uint16_t *from, int stride, bool k_major);
void copy_async(void *to, const void *from);
void copy_commit();
void copy_wait(int pending);
uint32_t host_acquire(const uint32_t *flag);
uint64_t nanoseconds();

// MR_KERNEL defines one of these, which adds itself to the list of all.
struct Kernel {
    Kernel(const char *name, uint32_t threads, size_t argument_bytes, void (*body)(const void *)) noexcept;
    static const Kernel *find(const char *name);

    const char *name;
    uint32_t threads;
    size_t argument_bytes;
    void (*body)(const void *arguments);
    const Kernel *next;
};

} // namespace sim

#endif
