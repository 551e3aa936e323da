// Runs AMD's matrix operations on the host, for the family that is defined, such as __GFX11__. The
// instructions are modelled on the lane layouts of AMD's matrix instruction calculator. Fails if a product is
// wrong.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define MR_DEVICE [[maybe_unused]] static inline
#define MR_UNROLL

enum { WARP = 32, SIDE = 16, STRIDE = 24, MOST_INSTRUCTIONS = 64 };
struct Tile {
    float v[8];
};
struct Floats2 {
    float v[2];
};

static int lane, instruction;
static uint16_t registers[MOST_INSTRUCTIONS][WARP][2][SIDE];

MR_DEVICE int thread_id() {
    return WARP + lane;
}
MR_DEVICE float bits_float(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}
MR_DEVICE float f16_float(uint32_t bits) {
    return __builtin_bit_cast(_Float16, uint16_t(bits));
}
MR_DEVICE float bf16_float(uint32_t bits) {
    return bits_float(bits << 16);
}
uint32_t pack_f16(float low, float high);
float maximum(float x, float y);

// All lanes run twice. The first time leaves their operands here, for the second to read.
template <class Operand>
static auto &share(const Operand &a, const Operand &b) {
    auto &all = registers[instruction++];
    memcpy(all[lane][0], &a, sizeof a);
    memcpy(all[lane][1], &b, sizeof b);
    return all;
}

template <int LANE>
static void dot2_across(float &sum, uint32_t a, uint32_t b) {
    const uint16_t *across = share(a, b)[lane / SIDE * SIDE + LANE][0];
    sum += f16_float(across[0]) * f16_float(b) + f16_float(across[1]) * f16_float(b >> 16);
}

template <class Operand, class Sums>
static Sums wmma(float (*value)(uint32_t), Operand a, Operand b, Sums sums) {
    const auto &all = share(a, b);
    const int half = lane / SIDE, column = lane % SIDE;
    for (int i = 0; i < 8; i++) {
        for (int k = 0; k < SIDE; k++) {
#ifdef __GFX12__ // a row of lanes has k 0 to 3 and 8 to 11, or the others
            const int row = 8 * half + i, first = k / 4 % 2 * SIDE, at = k / 8 * 4 + k % 4;
#else // each row of lanes has all
            const int row = 2 * i + half, first = half * SIDE, at = k;
#endif
            sums[i] += value(all[first + row][0][at]) * value(all[first + column][1][at]);
        }
    }
    return sums;
}

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
#ifdef __GFX12__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) wmma(f16_float, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) wmma(bf16_float, __VA_ARGS__)
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) wmma(f16_float, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) wmma(bf16_float, __VA_ARGS__)
#endif
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

#include "backend/gpu/kernels/tiles_hip.h"

// Small whole numbers, whose products are exact in either format.
static float element(int matrix, int row, int k) {
    return float((uint32_t(matrix * 256 + row * SIDE + k + 1) * 2654435761U >> 13) % 61) - 30;
}

static int count_wrong(bool shorts, bool transposed) {
#ifdef __GFX10__
    const bool bf16 = false;
#else
    const bool bf16 = shorts;
#endif
    auto encode = [=](float x) {
        return bf16 ? uint16_t(__builtin_bit_cast(uint32_t, x) >> 16)
                    : __builtin_bit_cast(uint16_t, _Float16(x));
    };
    alignas(16) uint16_t a[SIDE * STRIDE] = {}, b[SIDE * STRIDE] = {};
    for (int row = 0; row < SIDE; row++) {
        for (int k = 0; k < SIDE; k++) {
            a[row * STRIDE + k] = encode(element(0, row, k));
            b[transposed ? k * STRIDE + row : row * STRIDE + k] = encode(element(1, row, k));
        }
    }
    float product[SIDE][SIDE] = {};
    for (int turn = 0; turn < 2 * WARP; turn++) {
        lane = turn % WARP;
        instruction = 0;
        Tile tile = {{1, 2, 3, 4, 5, 6, 7, 8}};
        (shorts ? multiply_short : multiply_f16)(tile, load_a(a, STRIDE),
                                                 (transposed ? load_b_transposed : load_b)(b, STRIDE));
        for (int i = 0; i < 8 && turn >= WARP; i++)
            product[tile_row(i)][tile_col(i)] += tile.v[i] - float(i + 1);
    }
    int wrong = 0;
    for (int i = 0; i < SIDE * SIDE; i++) {
        float expected = 0;
        for (int k = 0; k < SIDE; k++)
            expected += element(0, i / SIDE, k) * element(1, i % SIDE, k);
        wrong += product[i / SIDE][i % SIDE] != expected;
    }
    printf("%s%s: %d wrong\n", shorts ? "shorts" : "f16", transposed ? ", transposed" : "", wrong);
    return wrong;
}

int main() {
    int wrong = 0;
    for (int form = 0; form < 4; form++)
        wrong += count_wrong(form / 2, form % 2);
    return wrong > 0;
}
