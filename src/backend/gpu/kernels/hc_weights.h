// The hyper-connections' matrices in VRAM. Whatever their type in the file, they are held in 8 bits with a
// 16-bit scale for each group of 32, like Q8_0, and in the order in which hc_decode.cu loads them. A code has
// 128 added. A scale is bits 15 to 30 of an f32, so that it has the range of every source. Each stream and
// the rank are padded with zeros.
//
//   down, inject   [rows][4 * stride]. A tile of 8 rows is codes [pair of rows][octet][2][8], then scales
//                  [group][8].
//   up             [4 * stride][padded rank], with the streams' rows interleaved 16 at a time. A tile has 32
//                  rows of each stream. Each of its groups is codes [stream][half of the group][row][16],
//                  then scales [row][stream].
#ifndef MR_KERNELS_HC_WEIGHTS_H
#define MR_KERNELS_HC_WEIGHTS_H

#include "formats.h"

constexpr int HC_UP_CODES = MR_HC_STREAMS * WARP * MR_K_GROUP; // in a group of a tile
constexpr int HC_UP_BYTES = HC_UP_CODES + 2 * HC_UP_CODES / MR_K_GROUP;

// The offsets of an octet's codes and of its scale.
struct HcOctet {
    uint32_t codes, scale;
};

MR_DEVICE HcOctet hc_down_octet(const mr_k_matrix &matrix, uint32_t row, uint32_t column) {
    const uint32_t tile = row / MR_K_HC_DOWN_ROWS * matrix.row_bytes, r = row % MR_K_HC_DOWN_ROWS;
    return {tile + 2 * (r / 2 * matrix.cols + column) + r % 2 * 8,
            tile + MR_K_HC_DOWN_ROWS * matrix.cols + 2 * (column / MR_K_GROUP * MR_K_HC_DOWN_ROWS + r)};
}

MR_DEVICE HcOctet hc_up_octet(const mr_k_matrix &matrix, uint32_t stream, uint32_t row, uint32_t column) {
    const uint32_t group = row / WARP * matrix.row_bytes + column / MR_K_GROUP * HC_UP_BYTES;
    return {group + ((2 * stream + column / 16 % 2) * WARP + row % WARP) * 16 + column % 16,
            group + HC_UP_CODES + 2 * (row % WARP * MR_HC_STREAMS + stream)};
}

// Which stream an interleaved row of up belongs to, and which of that stream's rows it is.
MR_DEVICE int hc_up_stream(int row) {
    return row / 16 % MR_HC_STREAMS;
}
MR_DEVICE int hc_up_row(int row) {
    return row / (16 * MR_HC_STREAMS) * 16 + row % 16;
}

MR_DEVICE HcOctet hc_octet(const mr_k_matrix &matrix, int row, int column) {
    return matrix.layout == MR_K_HC_UP ? hc_up_octet(matrix, hc_up_stream(row), hc_up_row(row), column)
                                       : hc_down_octet(matrix, row, column);
}

// The scale in half `half` of a word.
MR_DEVICE float hc_scale(uint32_t word, int half = 0) {
    return bits_float(field(word, 16 * half, 16) << 15);
}

// Weight i of the four in `codes`, exactly. The byte is placed so that it adds to 2^15, which is faster than
// a conversion instruction.
MR_DEVICE float hc_weight(uint32_t codes, int i, float scale) {
    return fma_f32(bits_float(byte_perm(codes, 0x47000000, 0x7404 + 16 * i)), scale, -(32768 + 128) * scale);
}

#endif
