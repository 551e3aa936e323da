// The matrix instructions, D = A B + C on 16 x 16 matrices. The layouts are those of AMD's matrix instruction
// calculator. With r = lane % 16 and h = lane / 16, a lane holds row r of A, and column r of B, C and D:
//
//           of A and B                                       element i of C and D
//   gfx11   all 16 k, the same in both halves of the wave    row 2 i + h
//   gfx12   k = 4 h to 4 h + 3, and 8 more than those        row 8 h + i
#include "rdna/decode.h"
#include "rdna/wave.h"
#include "sim/floats.h"

namespace rdna {
namespace {

constexpr int SIZE = 16;

struct alignas(64) Matrix {
    float at[SIZE][SIZE]; // [k][r]
};

template <float (*WIDEN)(uint32_t)>
void unpack(const Wave &wave, const Instruction &i, const Operand &operand, Matrix &matrix) {
    const bool gfx12 = operand.count == 4;
    for (int word = 0; word < operand.count; word++) {
        const uint32_t *pairs = wave.v[operand.index + word].v;
        if (!gfx12 && std::memcmp(pairs, pairs + SIZE, SIZE * sizeof *pairs) != 0)
            wave.fault(i, "has an operand that differs between the halves of the wave");
        for (int h = 0; h < (gfx12 ? 2 : 1); h++) {
            const int k = gfx12 ? 8 * (word / 2) + 4 * h + 2 * (word % 2) : 2 * word;
            for (int r = 0; r < SIZE; r++) {
                matrix.at[k][r] = WIDEN(pairs[SIZE * h + r] & 0xffff);
                matrix.at[k + 1][r] = WIDEN(pairs[SIZE * h + r] >> 16);
            }
        }
    }
}

template <float (*WIDEN)(uint32_t)>
void multiply(Wave &wave, const Instruction &i) {
    if (wave.exec() != ALL_LANES)
        wave.fault(i, "reads an inactive lane: EXEC is " + hex(wave.exec()));
    Matrix a, b;
    unpack<WIDEN>(wave, i, i.sources[0], a);
    unpack<WIDEN>(wave, i, i.sources[1], b);
    const bool gfx12 = i.sources[0].count == 4;
    float sums[8][2][SIZE];
    for (int element = 0; element < 8; element++) {
        Operand c = i.sources[2];
        c.index += element; // which a constant ignores
        Lanes room;
        std::memcpy(sums[element], &wave.read(c, room), sizeof room);
    }
    for (int k = 0; k < SIZE; k++)
        for (int element = 0; element < 8; element++)
            for (int h = 0; h < 2; h++) {
                const float factor = a.at[k][gfx12 ? 8 * h + element : 2 * element + h];
#pragma GCC unroll 1 // so that this is the loop that is vectorised
                for (int column = 0; column < SIZE; column++)
                    sums[element][h][column] =
                        __builtin_fmaf(factor, b.at[k][column], sums[element][h][column]);
            }
    std::memcpy(&wave.v[i.result.index], sums, sizeof sums);
}

} // namespace

bool decode_wmma(Syntax &syntax, Instruction &instruction) {
    if (syntax.name == "v_wmma_f32_16x16x16_f16")
        instruction.execute = multiply<sim::from_f16>;
    else if (syntax.name == "v_wmma_f32_16x16x16_bf16")
        instruction.execute = multiply<sim::from_bf16>;
    else
        return false;
    instruction.unit = WMMA;
    instruction.result = syntax.result(0);
    for (size_t i = 0; i < 3; i++)
        instruction.sources[i] = syntax.source(i + 1);
    return true;
}

} // namespace rdna
