// Expressions that have nothing to do with the product's kernels, for comparing the interpreter with the host.
// Compiled for a Radeon, `per_lane` becomes vector instructions and `per_wave` scalar ones.
#include <stdint.h>

#ifdef __HIP__
#define DEVICE static inline __attribute__((device, always_inline))
#else
#define DEVICE static inline
#endif

using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int RESULTS = 96; // for each three words of input

// Any NaN is as good as another, and so is either zero from a minimum.
DEVICE u32 bits(float x) {
    return x != x ? 1 : __builtin_bit_cast(u32, x + 0.0f);
}
DEVICE u32 fold(u64 x) {
    return (u32)x * 3 + (u32)(x >> 32);
}
template <class T>
DEVICE T lower(T a, T b) {
    return a < b ? a : b;
}
template <class T>
DEVICE T higher(T a, T b) {
    return a > b ? a : b;
}

DEVICE u32 *integers(u32 a, u32 b, u32 c, u32 *out) {
    const i32 p = a, q = b, r = c;
    const u64 wide = (u64)a << 32 | b, other = (u64)c << 32 | a;
    const u32 results[] = {
        a + b + c, a - b, (a ^ b) + c, (a << (b & 31)) + c, (a + b) << (c & 31), a << 3 | b, (a & b) | c,
        a ^ b ^ c, ~(a ^ b), a & ~b, a | ~b, (a & b) | (~a & c), a >> (b & 31), (u32)(p >> (b & 31)),
        a >> 5 & 0x7ff, (u32)((i32)(a << 9) >> 20), a >> (b & 31) & ((1U << (c & 31)) - 1),
        a << (b & 31) | a >> (-b & 31), __builtin_bswap32(a), (a & 0xff00) | b >> 24 | c << 16,
        (u32)__builtin_popcount(a) + b, (u32)(a ? __builtin_clz(a) : 32), (u32)(a ? __builtin_ctz(a) : 32),
        a * b + c, (a & 0xffffff) * (b & 0xffffff) + c, (u32)((i64)(p >> 8) * (q >> 8)), (u32)((u64)a * b >> 32),
        (u32)((i64)p * q >> 32), fold((u64)a * b + other), fold((u64)((i64)p * q) + other), fold(wide * other),
        fold(wide + other), fold(wide - other), fold(wide << (c & 63)), fold(wide >> (c & 63)),
        fold((i64)wide >> (c & 63)), fold((i64)p * 12), a / (b | 1), a % (b | 1), (u32)(p / ((q & ~1) | 2)), a / 7,
        lower(a, b), (u32)higher(p, q), lower(lower(a, b), c), (u32)higher(lower(p, q), r),
        (u32)lower(higher(p, -5), 900), p < 0 ? -a : a, a > b ? a - b : 0, a + b < a ? ~0U : a + b,
        a < b ? c : 1, p <= q ? c : 2, a != 0x1234 ? c : 3, p > -300 ? c : 4, wide < other ? c : 5,
        (i64)wide >= (i64)other ? c : 6, wide == other ? c : 7, a & 64 ? b : c, (u32)(int8_t)(a >> 8) + (i16)b,
        (u16)((u16)a + (u16)(b >> 16)), (u16)((u32)(u16)a * (u16)b + c), (u32)((i16)a >> (b & 15)),
        (u32)(u16)((u16)a << (b & 15)) | c << 16, (i16)a < (i16)b ? c : 8, (u32)higher((u16)a, (u16)b),
    };
    for (u32 result : results)
        *out++ = result;
    return out;
}

DEVICE void floats(u32 a, u32 b, u32 c, u32 *out) {
    // Arithmetic makes a signalling NaN quiet, as it is by the time that a kernel compares it.
    const float x = __builtin_bit_cast(float, a) + 0.0f, y = __builtin_bit_cast(float, b) + 0.0f;
    const float z = __builtin_bit_cast(float, c) + 0.0f;
    const _Float16 g = __builtin_bit_cast(_Float16, (u16)a), h = __builtin_bit_cast(_Float16, (u16)(b >> 16));
    const float results[] = {
        x + y, x - __builtin_fabsf(y), -x * y, x * 0.5f - 4.0f, __builtin_fmaf(x, y, z), __builtin_fmaf(x, 1.7f, -z),
        __builtin_fmaf(x, y, 1.7f), __builtin_fmaxf(x, y), __builtin_fminf(__builtin_fminf(x, y), z),
        __builtin_fminf(__builtin_fmaxf(x, -9.0f), 9.0f), __builtin_rintf(x), __builtin_floorf(x),
        __builtin_truncf(x), __builtin_copysignf(x, y), (float)a, (float)(i32)a, (float)(a >> 8 & 255),
        __builtin_fabsf(x) < 2e9f ? (float)((i32)x ^ 1) : 0, x >= 0 && x < 4e9f ? (float)((u32)x >> 1) : 0,
        x < y ? z : 1, !(x >= y) ? z : 2, x != y ? z : 3, __builtin_isinf(x) ? z : 4, (float)g, (float)h * y,
        __builtin_fmaf((float)g, y, -(float)h), (float)(_Float16)x,
    };
    for (float result : results)
        *out++ = bits(result);
}

DEVICE void evaluate(const u32 *in, u32 *out, u32 row) {
    const u32 a = in[3 * row], b = in[3 * row + 1], c = in[3 * row + 2];
    floats(a, b, c, integers(a, b, c, out + RESULTS * row));
}

#ifdef __HIP__
struct Arguments {
    const u32 *in;
    u32 *out;
};
extern "C" __attribute__((global)) void per_lane(Arguments a) {
    evaluate(a.in, a.out, __builtin_amdgcn_workgroup_id_x() * 32 + __builtin_amdgcn_workitem_id_x());
}
extern "C" __attribute__((global)) void per_wave(Arguments a) {
    evaluate(a.in, a.out, __builtin_amdgcn_workgroup_id_x());
}
#else
extern "C" void on_host(const u32 *in, u32 *out, u32 rows) {
    for (u32 row = 0; row < rows; row++)
        evaluate(in, out, row);
}
#endif
