// The matrix instructions, D = A B + C on 16 x 16 matrices. The layouts are those of AMD's matrix instruction
// calculator. With r = lane % 16 and h = lane / 16, a lane holds row r of A, and column r of B, C and D:
//
//           of A and B                                       element i of C and D
//   gfx11   all 16 k, the same in both halves of the wave    row 2 i + h
//   gfx12   k = 4 h to 4 h + 3, and 8 more than those        row 8 h + i
//
// Of int8 operands, a lane of gfx12 has k = 8 h to 8 h + 7.
#include "rdna/decode.h"
#include "rdna/wave.h"
#include "sim/floats.h"

namespace rdna {
namespace {

constexpr int SIZE = 16;

struct alignas(64) Matrix {
    float at[SIZE][SIZE]; // [k][r]
};

void check_halves(const Wave &wave, const Instruction &i, const uint32_t *words) {
    if (std::memcmp(words, words + SIZE, SIZE * sizeof *words) != 0)
        wave.fault(i, "has an operand that differs between the halves of the wave");
}

void unpack_i8(const Wave &wave, const Instruction &i, const Operand &operand, Matrix &matrix) {
    const bool gfx12 = operand.count == 2;
    for (int word = 0; word < operand.count; word++) {
        const uint32_t *quads = wave.v[operand.index + word].v;
        if (!gfx12)
            check_halves(wave, i, quads);
        for (int h = 0; h < (gfx12 ? 2 : 1); h++)
            for (int byte = 0; byte < 4; byte++)
                for (int r = 0; r < SIZE; r++)
                    matrix.at[8 * h + 4 * word + byte][r] = int8_t(quads[SIZE * h + r] >> 8 * byte);
    }
}

void unpack_f16(const Wave &wave, const Instruction &i, const Operand &operand, Matrix &matrix) {
    const bool gfx12 = operand.count == 4;
    for (int word = 0; word < operand.count; word++) {
        const uint32_t *pairs = wave.v[operand.index + word].v;
        if (!gfx12)
            check_halves(wave, i, pairs);
        for (int h = 0; h < (gfx12 ? 2 : 1); h++) {
            const int k = gfx12 ? 8 * (word / 2) + 4 * h + 2 * (word % 2) : 2 * word;
            for (int r = 0; r < SIZE; r++) {
                matrix.at[k][r] = sim::from_f16(pairs[SIZE * h + r] & 0xffff);
                matrix.at[k + 1][r] = sim::from_f16(pairs[SIZE * h + r] >> 16);
            }
        }
    }
}

// Floats hold the sum of 16 integer products exactly.
template <bool INTEGER>
void multiply(Wave &wave, const Instruction &i) {
    if (wave.exec() != ALL_LANES)
        wave.fault(i, "reads an inactive lane: EXEC is " + hex(wave.exec()));
    Matrix a, b;
    (INTEGER ? unpack_i8 : unpack_f16)(wave, i, i.sources[0], a);
    (INTEGER ? unpack_i8 : unpack_f16)(wave, i, i.sources[1], b);
    const bool gfx12 = i.sources[0].count == (INTEGER ? 2 : 4);
    uint32_t added[8][2 * SIZE];
    for (int element = 0; element < 8; element++) {
        Operand c = i.sources[2];
        c.index += element; // which a constant ignores
        Lanes room;
        std::memcpy(added[element], &wave.read(c, room), sizeof room);
    }
    float sums[8][2][SIZE] = {};
    if (!INTEGER)
        std::memcpy(sums, added, sizeof sums);
    for (int k = 0; k < SIZE; k++)
        for (int element = 0; element < 8; element++)
            for (int h = 0; h < 2; h++) {
                const float factor = a.at[k][gfx12 ? 8 * h + element : 2 * element + h];
#pragma GCC unroll 1 // so that this is the loop that is vectorised
                for (int column = 0; column < SIZE; column++)
                    sums[element][h][column] =
                        __builtin_fmaf(factor, b.at[k][column], sums[element][h][column]);
            }
    if (INTEGER)
        for (int element = 0; element < 8; element++)
            for (int lane = 0; lane < 2 * SIZE; lane++)
                added[element][lane] += uint32_t(int32_t(sums[element][lane / SIZE][lane % SIZE]));
    else
        std::memcpy(added, sums, sizeof sums);
    std::memcpy(&wave.v[i.result.index], added, sizeof added);
}

} // namespace

bool decode_wmma(Syntax &syntax, Instruction &instruction) {
    if (syntax.name == "v_wmma_f32_16x16x16_f16")
        instruction.execute = multiply<false>;
    else if (syntax.name == "v_wmma_i32_16x16x16_iu8" && syntax.take_bits("neg_lo") == 3) // both are signed
        instruction.execute = multiply<true>;
    else
        return false;
    instruction.unit = WMMA;
    instruction.result = syntax.result(0);
    for (size_t i = 0; i < 3; i++)
        instruction.sources[i] = syntax.source(i + 1);
    return true;
}

} // namespace rdna
