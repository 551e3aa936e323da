// The simulated GPU. port_cuda.h documents these names. Warp-wide calls take their source line, by which
// the executor tells that lanes have diverged.
#ifndef MR_TESTS_SIM_PORT_SIM_H
#define MR_TESTS_SIM_PORT_SIM_H

#include "sim/floats.h"
#include "sim/lane.h"

// In two steps, because `name` may itself be a macro.
#define MR_KERNEL(name, threads, blocks, Arguments) SIM_KERNEL(name, threads, Arguments)
#define SIM_KERNEL(name, threads, Arguments)                                                                 \
    static void name##_body(const Arguments &a);                                                             \
    static const sim::Kernel name##_kernel(#name, threads, sizeof(Arguments), [](const void *arguments) {    \
        name##_body(*static_cast<const Arguments *>(arguments));                                             \
    });                                                                                                      \
    static void name##_body([[maybe_unused]] const Arguments &a)
#define MR_DEVICE [[maybe_unused]] static inline
// Kernel files are separate programs on hardware, and may reuse a type's name, so no member gets a symbol.
#define MR_MEMBER inline __attribute__((always_inline))
#define MR_TABLE [[maybe_unused]] static const
#define MR_UNROLL
#define MR_NO_UNROLL

MR_DEVICE int thread_id() {
    return sim::block.lane->thread;
}
MR_DEVICE int block_x() {
    return sim::block.x;
}
MR_DEVICE int block_y() {
    return sim::block.y;
}
MR_DEVICE int block_z() {
    return sim::block.z;
}
MR_DEVICE int grid_x() {
    return sim::block.grid_x;
}
MR_DEVICE uint8_t *shared_memory() {
    return sim::block.shared;
}

MR_DEVICE uint32_t float_bits(float value) {
    return sim::to_bits(value);
}
MR_DEVICE float bits_float(uint32_t bits) {
    return sim::from_bits(bits);
}

MR_DEVICE void sync_threads(int line = __builtin_LINE()) {
    sim::meet(sim::Call::SYNC_THREADS, line);
}
MR_DEVICE void sync_warp(int line = __builtin_LINE()) {
    sim::meet(sim::Call::SYNC_WARP, line);
}
MR_DEVICE uint32_t shuffle(uint32_t value, int lane, int line = __builtin_LINE()) {
    return sim::meet(sim::Call::SHUFFLE, line, value, lane);
}
MR_DEVICE uint32_t shuffle_xor(uint32_t value, int mask, int line = __builtin_LINE()) {
    return shuffle(value, thread_id() ^ mask, line);
}
MR_DEVICE float shuffle_xor(float value, int mask, int line = __builtin_LINE()) {
    return bits_float(shuffle_xor(float_bits(value), mask, line));
}
MR_DEVICE uint32_t warp_ballot(bool vote, int line = __builtin_LINE()) {
    return sim::meet(sim::Call::WARP_BALLOT, line, vote);
}
MR_DEVICE uint32_t warp_max(uint32_t value, int line = __builtin_LINE()) {
    return sim::meet(sim::Call::WARP_MAX, line, value);
}

MR_DEVICE uint32_t opaque(uint32_t value) {
    return value;
}
MR_DEVICE void schedule_barrier() {}

MR_DEVICE int dp4a(uint32_t x, uint32_t y, int sum) {
    auto product = [=](int shift) { return int8_t(x >> shift) * int8_t(y >> shift); };
    return int(uint32_t(sum) + uint32_t(product(0) + product(8) + product(16) + product(24)));
}
// A nibble above 7 copies its byte's sign, as NVIDIA's does, so that a kernel that forgets to mask fails.
MR_DEVICE uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    auto pick = [=](int i) { return uint32_t(uint8_t(bytes >> (selector >> 4 * i & 7) * 8)) << 8 * i; };
    uint32_t result = pick(0) | pick(1) | pick(2) | pick(3);
    for (int i = 0; i < 4 && (selector & 0x8888); i++)
        if (selector >> 4 * i & 8)
            result = result & 0x80U << 8 * i ? result | 0xffU << 8 * i : result & ~(0xffU << 8 * i);
    return result;
}
MR_DEVICE int popcount(uint32_t value) {
    return __builtin_popcount(value);
}

MR_DEVICE float fma_f32(float x, float y, float sum) {
#ifdef __FMA__
    return __builtin_fmaf(x, y, sum);
#else // The product is exact in a double. Rounding the sum twice differs from fmaf about once in 2^29.
    return float(double(x) * y + sum);
#endif
}
MR_DEVICE float maximum(float x, float y) {
    return x > y || __builtin_isnan(y) ? x : y;
}
MR_DEVICE float absolute(float x) {
    return __builtin_fabsf(x);
}
// Saturates, and gives 0 for NaN.
MR_DEVICE int round_to_int(float x) {
    if (absolute(x) < 0x1p31f)
        return int(double(x) + 0x1.8p52 - 0x1.8p52);
    return __builtin_isnan(x) ? 0 : x > 0 ? INT32_MAX : INT32_MIN;
}
MR_DEVICE float fast_exp(float x) {
    return __builtin_expf(x);
}
MR_DEVICE float fast_log(float x) {
    return __builtin_logf(x);
}
MR_DEVICE float fast_rsqrt(float x) {
    return 1.0f / __builtin_sqrtf(x);
}
MR_DEVICE float reciprocal(float x) {
    return 1.0f / x;
}

MR_DEVICE float f16_float(uint32_t bits) {
    return sim::from_f16(bits);
}
MR_DEVICE uint32_t pack_f16(float low, float high) {
    return sim::to_f16(low) | sim::to_f16(high) << 16;
}
MR_DEVICE uint32_t pack_bf16(float low, float high) {
    return sim::to_bf16(low) | sim::to_bf16(high) << 16;
}

MR_DEVICE uint32_t atomic_add(uint32_t *word, uint32_t value) {
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

MR_DEVICE uint32_t host_acquire(const uint32_t *flag) {
    return sim::host_acquire(flag);
}
MR_DEVICE void host_release(uint32_t *flag, uint32_t value) {
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}
MR_DEVICE void host_fence() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}
MR_DEVICE Floats4 host_load(const Floats4 *from) {
    return *from;
}
MR_DEVICE uint64_t nanoseconds() {
    return sim::nanoseconds();
}

MR_DEVICE void prefetch(const void *) {}
template <class T>
MR_DEVICE T load_streaming(const void *from) {
    return *static_cast<const T *>(from);
}

MR_DEVICE Words4 load_global(const void *from) {
    return *static_cast<const Words4 *>(from);
}

constexpr bool ASYNC_COPY = true;
MR_DEVICE void copy_async(void *to, const void *from) {
    sim::copy_async(to, from);
}
MR_DEVICE void copy_commit() {
    sim::copy_commit();
}
template <int PENDING>
MR_DEVICE void copy_wait() {
    sim::copy_wait(PENDING);
}

struct FragmentA : sim::Operand {};
struct FragmentB : sim::Operand {};

MR_DEVICE int tile_row(int i) {
    return sim::tile_row(thread_id() % WARP, i);
}
MR_DEVICE int tile_col(int i) {
    return sim::tile_col(thread_id() % WARP, i);
}
#define TILE_PAIRS (!sim::target.gfx11_tiles && !sim::target.gfx12_tiles)

MR_DEVICE FragmentA load_a(const uint16_t *from, int stride) {
    return {sim::load_operand(from, stride, false)};
}
MR_DEVICE FragmentB load_b(const uint16_t *from, int stride) {
    return {sim::load_operand(from, stride, false)};
}
MR_DEVICE FragmentB load_b_transposed(const uint16_t *from, int stride) {
    return {sim::load_operand(from, stride, true)};
}

namespace sim {
SIM_HOT inline void multiply(Call call, Tile &tile, const Operand &a, const Operand &b, int line,
                             int halves = 0) {
    block.lane->tile = tile.v;
    block.lane->a = &a;
    block.lane->b = &b;
    meet(call, line, halves);
}
} // namespace sim

MR_DEVICE void mma_f16(Tile &tile, const FragmentA &a, const FragmentB &b, int line = __builtin_LINE()) {
    sim::multiply(sim::Call::MMA_F16, tile, a, b, line);
}

MR_DEVICE FragmentA load_a_i8(const int8_t *from, int stride) {
    return load_a(reinterpret_cast<const uint16_t *>(from), stride / 2);
}
MR_DEVICE FragmentB load_b_i8(const int8_t *from, int stride) {
    return load_b(reinterpret_cast<const uint16_t *>(from), stride / 2);
}
template <class Word>
MR_DEVICE FragmentB make_b_i8(Word word) {
    uint32_t words[4];
    for (int i = 0; i < 4; i++)
        words[i] = word(thread_id() % 16, thread_id() % WARP / 16, i);
    FragmentB b = {};
    __builtin_memcpy(b.v, words, sizeof words);
    return b;
}
template <Depth DEPTH>
MR_DEVICE Tile mma_i8(const FragmentA &a, const FragmentB &b, Tile tile, int line = __builtin_LINE()) {
    sim::multiply(sim::Call::MMA_I8, tile, a, b, line, DEPTH);
    return tile;
}

#endif
