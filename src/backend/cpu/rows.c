/* Steps on one row that several operations share: RMSNorm, RoPE and the causal convolution. */
#include "backend/cpu/pass.h"

#include <string.h>

void mr_cpu_norm(const mr_cpu *cpu, const float *x, const float *weights, size_t count, float *out) {
    float scale = 1 / sqrtf(cpu->kernels.dot(x, x, count) / (float)count + cpu->dims.epsilon);
    for (size_t i = 0; i < count; i++)
        out[i] = x[i] * scale * weights[i];
}

void mr_cpu_norm_streams(const mr_cpu *cpu, const float *x, const float *weights, float *out) {
    size_t hidden_size = cpu->dims.hidden_size;
    for (size_t at = 0; at < cpu->dims.hc_count * hidden_size; at += hidden_size)
        mr_cpu_norm(cpu, x + at, weights + at, hidden_size, out + at);
}

void mr_cpu_rope(float *head, const mr_rope_angles *angles) {
    for (size_t j = 0; j < MR_ROPE / 2; j++) {
        float a = head[j];
        float b = head[j + MR_ROPE / 2];
        head[j] = a * angles->cos[j] - b * angles->sin[j];
        head[j + MR_ROPE / 2] = b * angles->cos[j] + a * angles->sin[j];
    }
}

void mr_cpu_convolve(const mr_cpu *cpu, const mr_convolution *convolution, const float *history, uint32_t row,
                     float *out) {
    const mr_cpu_row *info = &cpu->row_info[row];
    size_t channels = convolution->channels;
    uint32_t ring = (MR_CONV_TAPS - 1) * convolution->stride;
    const float *x[MR_CONV_TAPS];
    for (uint32_t tap = 0; tap < MR_CONV_TAPS; tap++) {
        uint32_t back = ring - tap * convolution->stride;
        /* A token before the first falls on a row of the ring that is still zero. */
        x[tap] = back <= info->depth ? convolution->input + (row - back) * channels
                                     : history + (info->position % ring + ring - back) % ring * channels;
    }
    _Static_assert(MR_CONV_TAPS == 4, "the sum is written out");
    for (size_t c = 0; c < channels; c++) {
        const float *w = convolution->taps + MR_CONV_TAPS * c;
        out[c] = w[0] * x[0][c] + w[1] * x[1][c] + w[2] * x[2][c] + w[3] * x[3][c];
    }
    cpu->kernels.gate(out, out, channels, out);
}

void mr_cpu_keep_speculative(const mr_segment *segment, const float *rows, size_t cols, float *kept) {
    memcpy(kept, rows + (segment->first_row + mr_committed_rows(segment)) * cols,
           segment->speculative * cols * sizeof *rows);
}

void mr_cpu_advance_history(const mr_convolution *convolution, const mr_segment *segment, float *history,
                            float *kept) {
    size_t channels = convolution->channels;
    mr_ring_write(history, (MR_CONV_TAPS - 1) * convolution->stride, channels, segment->position,
                  convolution->input + segment->first_row * channels, mr_committed_rows(segment));
    mr_cpu_keep_speculative(segment, convolution->input, channels, kept);
}
