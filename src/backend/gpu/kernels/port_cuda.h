// port.h for NVIDIA GPUs, sm_75 and later. Only dependent launch is newer than sm_80.
#ifndef MR_KERNELS_PORT_CUDA_H
#define MR_KERNELS_PORT_CUDA_H

// Defines a kernel with __launch_bounds__(threads, blocks). Its body sees the structure that it was launched
// with as `a`, and may index that at run time.
#define MR_KERNEL(name, threads, blocks, Arguments) MR_CUDA_KERNEL(name, threads, blocks, Arguments)
#define MR_CUDA_KERNEL(name, threads, blocks, Arguments)                                                     \
    MR_DEVICE void name##_body(const Arguments &a);                                                          \
    MR_CUDA_ENTRY(name, threads, blocks, Arguments) {                                                        \
        await_previous_kernel();                                                                             \
        name##_body(a);                                                                                      \
    }                                                                                                        \
    MR_DEVICE void name##_body(const Arguments &a)
// The same for a kernel that calls await_previous_kernel itself, after it has started to load its weights.
#define MR_EARLY_KERNEL(name, threads, blocks, Arguments) MR_CUDA_ENTRY(name, threads, blocks, Arguments)
#define MR_CUDA_ENTRY(name, threads, blocks, Arguments)                                                      \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Arguments a)
// `blocks` for a kernel whose blocks each take about `kib` of shared memory. It is capped at the number that
// fit, so that registers are not reserved for an occupancy that shared memory rules out.
#define MR_MIN_BLOCKS(blocks, kib) ((blocks) * (kib) <= MR_SHARED_KIB ? (blocks) : MR_SHARED_KIB / (kib))
// Shared memory of a multiprocessor. sm_80 has more, but its PTX also serves consumer GPUs that lack machine
// code.
#define MR_SHARED_KIB (__CUDA_ARCH__ < 800 ? 64 : __CUDA_ARCH__ == 900 ? 228 : 100)
#define MR_DEVICE static __device__ __forceinline__
#define MR_MEMBER __device__ __forceinline__
#define MR_TABLE static __device__ const // a constant array in global memory
#define MR_UNROLL _Pragma("unroll")
#define MR_NO_UNROLL _Pragma("unroll 1")

MR_DEVICE int thread_id() {
    return threadIdx.x & 1023; // the mask tells the compiler that divisions need no sign
}
MR_DEVICE int block_x() {
    return blockIdx.x;
}
MR_DEVICE int block_y() {
    return blockIdx.y;
}
MR_DEVICE int block_z() {
    return blockIdx.z;
}
MR_DEVICE int grid_x() {
    return gridDim.x;
}

// The block's shared memory, as sized at launch: 16-byte aligned, with arbitrary contents.
MR_DEVICE uint8_t *shared_memory() {
    extern __shared__ Words4 shared_words[];
    return reinterpret_cast<uint8_t *>(shared_words);
}

// Programmatic dependent launch, from sm_90 on: a kernel starts while the one before it still runs. This call
// waits until that one has ended, and then lets the next one start. Before it, a thread writes no global
// memory, and reads only what no kernel has written since the first of the pass, or else uses load_early.
// Some thread of every kernel must call it, and any may do so again.
MR_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// Reads, even before that call, what any kernel but the previous one wrote. It bypasses L1.
MR_DEVICE Words4 load_early(const void *from) {
    const uint4 value = __ldcg(static_cast<const uint4 *>(from));
    return {{value.x, value.y, value.z, value.w}};
}

// All 32 lanes reach each warp-wide call together. Whole warps may return before a block's barrier.
MR_DEVICE void sync_threads() {
    __syncthreads();
}
MR_DEVICE void sync_warp() {
    __syncwarp();
}
MR_DEVICE uint32_t shuffle(uint32_t value, int lane) {
    return __shfl_sync(~0u, value, lane);
}
MR_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}
MR_DEVICE float shuffle_xor(float value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}
MR_DEVICE uint32_t warp_ballot(bool vote) {
    return __ballot_sync(~0u, vote);
}

MR_DEVICE uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (int mask = WARP / 2; mask; mask /= 2)
        value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

// Returns `value`, which the compiler must take to be new.
MR_DEVICE uint32_t opaque(uint32_t value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Returns a constant, which the assembler must keep in a register. It would otherwise make it anew for each
// instruction that has no room for it.
MR_DEVICE uint32_t in_register(uint32_t value) {
    return value + threadIdx.y;
}

// The compiler moves no instruction across this. Only AMD's needs it, where it would otherwise run out of
// registers.
MR_DEVICE void schedule_barrier() {}

// sum + the four products of signed bytes.
MR_DEVICE int dp4a(uint32_t x, uint32_t y, int sum) {
    return __dp4a((int)x, (int)y, sum);
}
// Byte i of the result is the byte of high:low that nibble i of `selector` names. Those four nibbles are
// 0 to 7; the upper half of `selector` is ignored. Here and in the simulator, but not on AMD, a nibble from 8
// on fills the byte with the top bit of that byte.
MR_DEVICE uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}
MR_DEVICE int popcount(uint32_t value) {
    return __popc(value);
}

MR_DEVICE uint32_t float_bits(float value) {
    return __float_as_uint(value);
}
MR_DEVICE float bits_float(uint32_t bits) {
    return __uint_as_float(bits);
}
MR_DEVICE float fma_f32(float x, float y, float sum) {
    return __fmaf_rn(x, y, sum);
}
MR_DEVICE float maximum(float x, float y) {
    return fmaxf(x, y);
}
MR_DEVICE float absolute(float x) {
    return fabsf(x);
}
MR_DEVICE int round_to_int(float x) {
    return __float2int_rn(x);
}
// These four may be a few units in the last place off, and give 0 for a subnormal result.
// reciprocal(infinity) is 0.
MR_DEVICE float fast_exp(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
}
MR_DEVICE float fast_log(float x) {
    return __logf(x);
}
MR_DEVICE float fast_rsqrt(float x) {
    return rsqrtf(x);
}
MR_DEVICE float reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// Reads the low 16 bits.
MR_DEVICE float f16_float(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
}

// Rounds to nearest even and puts `low` in the low half.
MR_DEVICE uint32_t pack_f16(float low, float high) {
    uint32_t pair;
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
}

// Global or shared memory; returns the old value.
MR_DEVICE uint32_t atomic_add(uint32_t *word, uint32_t value) {
    return atomicAdd(word, value);
}

// Acquire, release and fence at system scope, for flags in pinned host memory.
MR_DEVICE uint32_t host_acquire(const uint32_t *flag) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}
MR_DEVICE void host_release(uint32_t *flag, uint32_t value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
MR_DEVICE void host_fence() {
    __threadfence_system();
}
// Reads what the host wrote while this kernel or graph was running.
MR_DEVICE Floats4 host_load(const Floats4 *from) {
    float4 value = __ldcv(reinterpret_cast<const float4 *>(from));
    return {{value.x, value.y, value.z, value.w}};
}

// The GPU's global timer, which all multiprocessors share. It may tick only every microsecond.
MR_DEVICE uint64_t nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Prefetches into L2. It never faults.
MR_DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int BYTES>
struct Bits;
template <>
struct Bits<2> {
    using Type = uint16_t;
};
template <>
struct Bits<4> {
    using Type = uint32_t;
};
template <>
struct Bits<8> {
    using Type = uint2;
};
template <>
struct Bits<16> {
    using Type = uint4;
};

// An evict-first load (ld.cs), for global memory that is not read again soon, such as weights. The caches
// then keep activations, code and prefetched lines.
template <class T>
MR_DEVICE T load_streaming(const void *from) {
    using Plain = typename Bits<sizeof(T)>::Type;
    Plain bits = __ldcs(static_cast<const Plain *>(from));
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// A load that is known not to be from shared memory.
MR_DEVICE Words4 load_global(const void *from) {
    return *static_cast<const Words4 *>(from);
}

MR_DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// cp.async: starts copying 16 aligned bytes from global or host memory to shared memory. copy_commit closes a
// group of such copies, and copy_wait returns when all but this thread's latest PENDING groups are complete.
// Other threads see them after a barrier that follows the wait. There is no evict-first form: given a cache
// hint, the assembler of CUDA 13.0 sometimes emits an illegal instruction.
MR_DEVICE void copy_async(void *to, const void *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
    *static_cast<Words4 *>(to) = *static_cast<const Words4 *>(from);
#endif
}

#if __CUDA_ARCH__ >= 800
constexpr bool ASYNC_COPY = true;
#else
constexpr bool ASYNC_COPY = false;
#endif

MR_DEVICE void copy_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
MR_DEVICE void copy_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Tensor-core MMA: tile[m][n] += sum over k of A[m][k] B[n][k], all sizes 16, by a whole warp. Fragments are
// loaded from 16-bit values in shared memory, in rows that are 16-byte aligned and `stride` values apart.
struct FragmentA {
    uint32_t v[4];
};
struct FragmentB {
    uint32_t v[4];
};

MR_DEVICE int tile_row(int i) {
    return thread_id() % WARP / 4 + (i & 2) * 4;
}
MR_DEVICE int tile_col(int i) {
    return thread_id() % 4 * 2 + (i & 1) + (i & 4) * 2;
}
// Elements i and i + 1, for even i, are neighbours in a row.
constexpr bool TILE_PAIRS = true;

MR_DEVICE void load_matrices(uint32_t (&v)[4], const uint16_t *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// From [m][k].
MR_DEVICE FragmentA load_a(const uint16_t *from, int stride) {
    int lane = thread_id() % WARP;
    FragmentA a;
    load_matrices(a.v, from + lane % 16 * stride + lane / 16 * 8);
    return a;
}

// From [n][k].
MR_DEVICE FragmentB load_b(const uint16_t *from, int stride) {
    int lane = thread_id() % WARP;
    FragmentB b;
    load_matrices(b.v, from + (lane % 8 + lane / 16 * 8) * stride + (lane & 8));
    return b;
}

// From [k][n].
MR_DEVICE FragmentB load_b_transposed(const uint16_t *from, int stride) {
    int lane = thread_id() % WARP;
    FragmentB b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.v[0]), "=r"(b.v[1]), "=r"(b.v[2]), "=r"(b.v[3])
                 : "r"(shared_address(from + lane % 16 * stride + lane / 16 * 8))
                 : "memory");
    return b;
}

// Rounds a tile to f16, with its columns as k. Other ports leave this to tiles.h, which needs the scratch.
MR_DEVICE void tile_to_a(FragmentA &a, const Tile &tile, uint16_t *) {
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        a.v[i] = pack_f16(tile.v[2 * i], tile.v[2 * i + 1]);
}

MR_DEVICE void mma_f16(Tile &tile, const FragmentA &a, const FragmentB &b) {
    MR_UNROLL
    for (int n = 0; n < 2; n++) {
        float *c = tile.v + 4 * n;
#if __CUDA_ARCH__ >= 800
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "r"(b.v[2 * n]), "r"(b.v[2 * n + 1]));
#else
        MR_UNROLL
        for (int k = 0; k < 2; k++)
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
                "{%0, %1, %2, %3};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                : "r"(a.v[2 * k]), "r"(a.v[2 * k + 1]), "r"(b.v[2 * n + k]));
#endif
    }
}

// The same fragments hold 16 rows of 32 int8 values, which are `stride` bytes apart.
MR_DEVICE FragmentA load_a_i8(const int8_t *from, int stride) {
    return load_a(reinterpret_cast<const uint16_t *>(from), stride / 2);
}
MR_DEVICE FragmentB load_b_i8(const int8_t *from, int stride) {
    return load_b(reinterpret_cast<const uint16_t *>(from), stride / 2);
}

// From registers: word(n, half, i) is word i of one half of row n.
template <class Word>
MR_DEVICE FragmentB make_b_i8(Word word) {
    const int n = thread_id() % WARP / 4, i = thread_id() % 4;
    return {{word(n, 0, i), word(n, 1, i), word(n + 8, 0, i), word(n + 8, 1, i)}};
}

// Returns tile[m][n] + the sum over DEPTH of A[m][k] B[n][k]. The tile is int_zeros(), or such a result.
template <Depth DEPTH>
MR_DEVICE Tile mma_i8(const FragmentA &a, const FragmentB &b, Tile tile) {
    MR_UNROLL
    for (int n = 0; n < 2; n++) {
        uint32_t c[4];
        MR_UNROLL
        for (int i = 0; i < 4; i++)
            c[i] = float_bits(tile.v[4 * n + i]);
#if __CUDA_ARCH__ >= 800
        constexpr int HALF = DEPTH == SECOND_HALF;
        if (DEPTH == BOTH_HALVES)
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
                "%9}, "
                "{%0, %1, %2, %3};"
                : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "r"(b.v[2 * n]), "r"(b.v[2 * n + 1]));
        else
            asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
                "{%0, %1, %2, %3};"
                : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                : "r"(a.v[2 * HALF]), "r"(a.v[2 * HALF + 1]), "r"(b.v[2 * n + HALF]));
#else
        MR_UNROLL
        for (int i = 0; i < 4; i++)
            if (DEPTH >> i / 2 & 1)
                asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                    : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                    : "r"(a.v[i]), "r"(b.v[2 * n + i / 2]));
#endif
        MR_UNROLL
        for (int i = 0; i < 4; i++)
            tile.v[4 * n + i] = bits_float(c[i]);
    }
    return tile;
}

// c += a b, for 16 x 32 by 32 x 8 int8 values, in the layout of PTX's mma.m16n8k32. Only this port has it.
#define MR_NARROW_MMA
MR_DEVICE void mma_i8_narrow(uint32_t (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(b[i / 2]));
#endif
}

// As pack_f16, to bf16.
MR_DEVICE uint32_t pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto round = [](float x) {
        return x != x ? 0x7fff : (float_bits(x) + 0x7fff + (float_bits(x) >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

#endif
