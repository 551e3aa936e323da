// Dequantisation into memory: of embedding rows, and of the vision encoder's matrices.
#include "formats.h"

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

// A thread takes an octet, and a block step y of 64 rows.
MR_KERNEL(dequantize, MR_K_BLOCK_THREADS, 2, mr_k_dequantize) {
    constexpr int OCTETS = MR_K_GEMM_STEP / 8;
    static_assert(MR_K_BLOCK_THREADS / OCTETS == MR_K_PAD, "the padded rows are whole blocks");
    const int row = block_x() * MR_K_PAD + thread_id() / OCTETS, within = thread_id() % OCTETS * 8;
    const bool exists = row < (int)a.matrix.rows;
    float x[8];
    any_octet(a.matrix.type, matrix_row(a.matrix, exists ? row : 0), block_y() * MR_K_GEMM_STEP + within,
              exists ? a.matrix.cols : 0, x);
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] *= a.matrix.scale;
    store_x16(a.out + ((size_t)block_y() * padded(a.matrix.rows) + row) * MR_K_GEMM_STEP + within, x);
}
