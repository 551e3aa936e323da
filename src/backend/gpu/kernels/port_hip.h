// AMD gfx11 in wave32, on clang's builtins alone. port_cuda.h documents these names. Kernels are compiled for
// it to keep them portable; no driver loads the result.
#ifndef MR_KERNELS_PORT_HIP_H
#define MR_KERNELS_PORT_HIP_H

#define MR_KERNEL(name, threads, blocks, Arguments)                                                          \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name(             \
        [[maybe_unused]] const Arguments a)
#define MR_DEVICE static inline __attribute__((device, always_inline, unused))
#define MR_MEMBER inline __attribute__((device, always_inline))
#define MR_TABLE static __attribute__((device, unused)) const
#define MR_UNROLL _Pragma("unroll")
#define MR_ROLLED _Pragma("unroll 1")

MR_DEVICE int thread_id() {
    return __builtin_amdgcn_workitem_id_x();
}
MR_DEVICE int block_x() {
    return __builtin_amdgcn_workgroup_id_x();
}
MR_DEVICE int block_y() {
    return __builtin_amdgcn_workgroup_id_y();
}
MR_DEVICE int block_z() {
    return __builtin_amdgcn_workgroup_id_z();
}
MR_DEVICE int grid_x() {
    return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

MR_DEVICE uint8_t *shared_memory() {
    extern __attribute__((shared)) Words4 shared_words[];
    return reinterpret_cast<uint8_t *>(shared_words);
}

MR_DEVICE uint32_t float_bits(float value) {
    return __builtin_bit_cast(uint32_t, value);
}
MR_DEVICE float bits_float(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

MR_DEVICE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
MR_DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
MR_DEVICE uint32_t shuffle(uint32_t value, int lane) {
    return __builtin_amdgcn_ds_bpermute((lane & (WARP - 1)) * 4, value);
}
MR_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
    return shuffle(value, thread_id() ^ mask);
}
MR_DEVICE float shuffle_xor(float value, int mask) {
    return bits_float(shuffle_xor(float_bits(value), mask));
}
MR_DEVICE uint32_t warp_votes(bool vote) {
    return __builtin_amdgcn_ballot_w32(vote);
}
MR_DEVICE uint32_t warp_max(uint32_t value) {
    MR_UNROLL
    for (int mask = WARP / 2; mask; mask /= 2)
        value = __builtin_elementwise_max(value, shuffle_xor(value, mask));
    return value;
}

MR_DEVICE int dot4(uint32_t x, uint32_t y, int sum) {
    return __builtin_amdgcn_sudot4(true, x, true, y, sum, false);
}
// The instruction takes a byte for each nibble of `selector`.
MR_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t pairs = (selector & 0xff) | (selector & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
MR_DEVICE int count_bits(uint32_t value) {
    return __builtin_popcount(value);
}

MR_DEVICE float fused(float x, float y, float sum) {
    return __builtin_fmaf(x, y, sum);
}
MR_DEVICE float maximum(float x, float y) {
    return __builtin_fmaxf(x, y);
}
MR_DEVICE float absolute(float x) {
    return __builtin_fabsf(x);
}
MR_DEVICE int nearest(float x) {
    return static_cast<int>(__builtin_rintf(x));
}
// The instructions work in base 2.
MR_DEVICE float fast_exp(float x) {
    return __builtin_amdgcn_exp2f(x * 1.44269504f);
}
MR_DEVICE float fast_log(float x) {
    return __builtin_amdgcn_logf(x) * 0.693147181f;
}
MR_DEVICE float fast_rsqrt(float x) {
    return __builtin_amdgcn_rsqf(x);
}
MR_DEVICE float reciprocal(float x) {
    return __builtin_amdgcn_rcpf(x);
}

MR_DEVICE float f16_float(uint32_t bits) {
    return __builtin_bit_cast(_Float16, static_cast<uint16_t>(bits));
}
MR_DEVICE uint32_t pack_f16(float low, float high) {
    using Pair = _Float16 __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(uint32_t, Pair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

MR_DEVICE uint32_t atomic_add(uint32_t *word, uint32_t value) {
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MR_DEVICE uint32_t host_acquire(const uint32_t *flag) {
    return __hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}
MR_DEVICE void host_release(uint32_t *flag, uint32_t value) {
    __hip_atomic_store(flag, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}
MR_DEVICE void host_fence() {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
// Volatile loads go past the caches.
MR_DEVICE Floats4 host_load(const Floats4 *from) {
    using Vector = float __attribute__((ext_vector_type(4)));
    Vector value = *reinterpret_cast<const volatile Vector *>(from);
    return {{value.x, value.y, value.z, value.w}};
}

// The steady counter runs at 100 MHz.
MR_DEVICE uint64_t nanoseconds() {
    return __builtin_readsteadycounter() * 10;
}

// gfx11 has no prefetch for data and no asynchronous copy.
MR_DEVICE void prefetch(const void *) {}
template <class T>
MR_DEVICE T load_once(const void *from) {
    return *static_cast<const T *>(from);
}

MR_DEVICE void copy_async(void *to, const void *from) {
    *static_cast<Words4 *>(to) = *static_cast<const Words4 *>(from);
}
MR_DEVICE void copy_commit() {}
template <int PENDING>
MR_DEVICE void copy_wait() {}

// A lane holds all 16 k of row lane % 16 of A or B, so both half-waves hold the same.
using OperandBits = short __attribute__((ext_vector_type(16), aligned(16), may_alias));
using OperandF16 = _Float16 __attribute__((ext_vector_type(16)));
using TileVector = float __attribute__((ext_vector_type(8)));

struct OperandA {
    OperandBits v;
};
struct OperandB {
    OperandBits v;
};

MR_DEVICE int tile_row(int i) {
    return 2 * i + thread_id() % WARP / 16;
}
MR_DEVICE int tile_col(int) {
    return thread_id() % 16;
}
[[maybe_unused]] constexpr bool TILE_PAIRS = false;

MR_DEVICE OperandA load_a(const uint16_t *from, int stride) {
    return {*reinterpret_cast<const OperandBits *>(from + thread_id() % 16 * stride)};
}
MR_DEVICE OperandB load_b(const uint16_t *from, int stride) {
    return {load_a(from, stride).v};
}
MR_DEVICE OperandB load_b_transposed(const uint16_t *from, int stride) {
    OperandB b;
    MR_UNROLL
    for (int k = 0; k < 16; k++)
        b.v[k] = static_cast<short>(from[k * stride + thread_id() % 16]);
    return b;
}

MR_DEVICE void multiply_f16(Tile &tile, const OperandA &a, const OperandB &b) {
    tile =
        __builtin_bit_cast(Tile, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(
                                     __builtin_bit_cast(OperandF16, a.v), __builtin_bit_cast(OperandF16, b.v),
                                     __builtin_bit_cast(TileVector, tile)));
}

MR_DEVICE uint32_t pack_short(float low, float high) {
    using Pair = __bf16 __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(uint32_t, Pair{static_cast<__bf16>(low), static_cast<__bf16>(high)});
}
MR_DEVICE Floats2 unpack_short(uint32_t pair) {
    return {{bits_float(pair << 16), bits_float(pair & 0xffff0000)}};
}
MR_DEVICE void multiply_short(Tile &tile, const OperandA &a, const OperandB &b) {
    tile = __builtin_bit_cast(
        Tile, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a.v, b.v, __builtin_bit_cast(TileVector, tile)));
}

#endif
