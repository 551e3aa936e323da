// port.h for AMD's RDNA GPUs (gfx10, gfx11 and gfx12) in wave32, on clang's builtins alone. port_cuda.h
// documents these names.
#ifndef MR_KERNELS_PORT_HIP_H
#define MR_KERNELS_PORT_HIP_H

#define MR_KERNEL(name, threads, blocks, Arguments)                                                          \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name(             \
        [[maybe_unused]] const Arguments a)
#define MR_DEVICE static inline __attribute__((device, always_inline, unused))
#define MR_MEMBER inline __attribute__((device, always_inline))
#define MR_TABLE static __attribute__((device, unused)) const
#define MR_UNROLL _Pragma("unroll")
#define MR_NO_UNROLL _Pragma("unroll 1")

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

MR_DEVICE void sync_threads() {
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
// Lanes form two rows of 16. DPP reads a register across a row, and permlanex16 from the other row, without
// the trip through LDS that `shuffle` takes.
template <int MASK>
MR_DEVICE uint32_t row_xor(uint32_t value) {
    constexpr int ROW_XMASK = 0x160, ALL = 0xf;
    return __builtin_amdgcn_update_dpp(0U, value, ROW_XMASK + MASK, ALL, ALL, true);
}
MR_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
    switch (__builtin_constant_p(mask) ? mask : 0) {
    case 1:
        return row_xor<1>(value);
    case 2:
        return row_xor<2>(value);
    case 4:
        return row_xor<4>(value);
    case 8:
        return row_xor<8>(value);
    case 16:
        return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
    default:
        return shuffle(value, thread_id() ^ mask);
    }
}
MR_DEVICE float shuffle_xor(float value, int mask) {
    return bits_float(shuffle_xor(float_bits(value), mask));
}
MR_DEVICE uint32_t warp_ballot(bool vote) {
    return __builtin_amdgcn_ballot_w32(vote);
}
MR_DEVICE uint32_t warp_max(uint32_t value) {
    MR_UNROLL
    for (int mask = WARP / 2; mask; mask /= 2)
        value = __builtin_elementwise_max(value, shuffle_xor(value, mask));
    return value;
}

MR_DEVICE uint32_t opaque(uint32_t value) {
    asm volatile("" : "+v"(value));
    return value;
}
MR_DEVICE void schedule_barrier() {
    __builtin_amdgcn_sched_barrier(0);
}

MR_DEVICE int dp4a(uint32_t x, uint32_t y, int sum) {
#ifdef __GFX10__
    return __builtin_amdgcn_sdot4(x, y, sum, false);
#else
    return __builtin_amdgcn_sudot4(true, x, true, y, sum, false);
#endif
}
// The instruction takes a byte for each nibble of `selector`.
MR_DEVICE uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t pairs = (selector & 0xff) | (selector & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
MR_DEVICE int popcount(uint32_t value) {
    return __builtin_popcount(value);
}

MR_DEVICE float fma_f32(float x, float y, float sum) {
    return __builtin_fmaf(x, y, sum);
}
MR_DEVICE float maximum(float x, float y) {
    return __builtin_fmaxf(x, y);
}
MR_DEVICE float absolute(float x) {
    return __builtin_fabsf(x);
}
MR_DEVICE int round_to_int(float x) {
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
MR_DEVICE uint32_t pack_bf16(float low, float high) {
    using Pair = __bf16 __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(uint32_t, Pair{static_cast<__bf16>(low), static_cast<__bf16>(high)});
}

MR_DEVICE uint32_t atomic_add(uint32_t *word, uint32_t value) {
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// gfx12 keeps plain stores to host memory in its L2 cache. A release at the system's scope writes that back.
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

// The steady counter follows the board's reference clock, which is 100 MHz on RDNA.
MR_DEVICE uint64_t nanoseconds() {
    return __builtin_readsteadycounter() * 10;
}

// RDNA has no prefetch for a lane's own address, and no asynchronous copy.
MR_DEVICE void prefetch(const void *) {}

// A load that might be from shared memory makes every later use of shared memory wait for it, and the
// compiler cannot tell where an address from a table points.
template <class T>
MR_DEVICE T load_streaming(const void *from) {
    typedef uint16_t Plain __attribute__((ext_vector_type(sizeof(T) / 2), may_alias));
    return __builtin_bit_cast(T, *(const __attribute__((address_space(1))) Plain *)from);
}

MR_DEVICE Words4 load_global(const void *from) {
    return load_streaming<Words4>(from);
}

constexpr bool ASYNC_COPY = false;
MR_DEVICE void copy_async(void *to, const void *from) {
    *static_cast<Words4 *>(to) = *static_cast<const Words4 *>(from);
}
MR_DEVICE void copy_commit() {}
template <int PENDING>
MR_DEVICE void copy_wait() {}

#ifdef __GFX10__
// These multiply `b` by the `a` of lane `lane` in this row of 16 lanes, which must be a constant. Written as
// builtins, the reads across lanes would become moves of their own, and be kept in registers.
#define MR_ACROSS(name, instruction, Sum, Operand)                                                           \
    MR_DEVICE void name(int lane, Sum &sum, Operand a, Operand b) {                                          \
        asm(instruction "_dpp %0, %1, %2 row_share:%3 row_mask:0xf bank_mask:0xf"                            \
            : "+v"(sum)                                                                                      \
            : "v"(a), "v"(b), "n"(lane));                                                                    \
    }
MR_ACROSS(add_int8_products, "v_dot4c_i32_i8", uint32_t, uint32_t)
MR_ACROSS(add_f16_products, "v_dot2c_f32_f16", float, uint32_t)
MR_ACROSS(add_product, "v_fmac_f32", float, float)
#undef MR_ACROSS
#endif

#include "mma_hip.h"

#endif
