// Dequantisation into memory: of embedding rows, and of dense matrices for the GEMMs of prefill.
#include "packed.h"

// Dequantises gathered rows of an embedding table into whichever outputs are set. A thread takes an octet of
// row x.
MR_KERNEL(dequantize_rows, MR_K_BLOCK_THREADS, 4, mr_k_dequantize_rows) {
    const int first = 8 * (block_y() * MR_K_BLOCK_THREADS + thread_id()), stride = padded(a.rows.cols);
    const size_t row = block_x();
    float x[8];
    const uint8_t *source = matrix_row(a.rows, block_x());
    any_octet(a.rows.type, source, first, a.rows.cols, x);
    if (a.rows.type == MR_F8_E4M3) {
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            const uint32_t byte = first + i < (int)a.rows.cols ? source[first + i] : 0;
            x[i] = byte & 0x80 ? -e4m3_magnitude(byte) : e4m3_magnitude(byte);
        }
    }
    if (a.out.values)
        store_activations(a.out, block_x() * stride + first, x, first < stride);
    if (first >= stride)
        return;
    if (a.x16)
        store_x16(a.x16 + row * stride + first, x);
    for (int stream = 0; stream < (int)a.stream_count; stream++)
        store_floats(a.streams + (row * a.stream_count + stream) * stride + first, x);
}

// Calls emit(group, x) with octet l of each of a packed row's groups in one chunk.
template <int T, class Emit>
MR_DEVICE void dequantize_chunk(const mr_k_matrix &matrix, int row, int index, int l, Emit emit) {
    using C = Chunk<T>;
    const uint8_t *chunk = matrix_row(matrix, row / MR_K_TILE) + index * C::BYTES;
    const int r = row % 2;
    float x[CHUNK_GROUPS][8];
    MR_UNROLL
    for (int group = 0; group < CHUNK_GROUPS; group++) {
        const int lane = group * 4 + row % MR_K_TILE / 2;
        if constexpr (Block<T>::VALUES == 1) {
            C::load_values(chunk, lane, r, l, x[group]);
        } else {
            auto words = [&](int i) { return load<uint32_t>(chunk + C::word(lane, r * C::BITS + i)); };
            dequantize_octet<T>(C::unpack_octet(words, C::load_scales(chunk, lane), r, l), x[group]);
        }
    }
    MR_UNROLL
    for (int group = 0; group < CHUNK_GROUPS; group++)
        emit(group, x[group]);
}

// A warp takes chunk y of a tile of the output: a lane has one octet of each group of one row.
MR_KERNEL(dequantize, MR_K_BLOCK_THREADS, 2, mr_k_dequantize) {
    static_assert((int)MR_K_GEMM_STEP == (int)MR_K_GROUP, "a group is a step of the GEMM");
    int out_row = (block_x() * (MR_K_BLOCK_THREADS / WARP) + warp_id()) * MR_K_TILE + lane_id() / 4,
        which = 0;
    while (out_row >= (int)a.first_rows[which + 1])
        which++;
    const mr_k_matrix &matrix = a.matrices[which];
    const int start = block_y() * MR_K_CHUNK, l = lane_id() % 4;
    auto emit = [&](int group, const float(&x)[8]) {
        int column = start + group * MR_K_GROUP;
        float scaled[8];
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            scaled[i] = matrix.scale * x[i];
        if (column < (int)a.stride)
            store_x16(a.out + (size_t)column * a.rows + out_row * MR_K_GROUP + 8 * l, scaled);
    };

    const int row = out_row - a.first_rows[which];
    const bool exists = row < (int)matrix.rows;
    if (exists && matrix.layout == MR_K_PACKED) {
        with_packed_type(matrix.type, [&](auto format) {
            dequantize_chunk<decltype(format)::TYPE>(matrix, row, block_y(), l, emit);
        });
    } else {
        MR_NO_UNROLL
        for (int group = 0; group < CHUNK_GROUPS; group++) {
            float x[8];
            any_octet(matrix.type, matrix_row(matrix, exists ? row : 0), start + group * MR_K_GROUP + 8 * l,
                      exists ? matrix.cols : 0, x);
            emit(group, x);
        }
    }
}
