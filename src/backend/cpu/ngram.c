/* The n-gram embedding (GGUF's per-layer embedding, ple), which is added to the residual streams before one
 * layer. Hashes of a token and its two predecessors pick ngram_heads rows of a table (model/inputs.h), which
 * together are e. Each rmsnorm is of one stream:
 *
 *   K = rmsnorm(key . e) * key_norm,  Q = rmsnorm(R) * query_norm        [hc_count][hidden_size]
 *   s[c] = K[c] . Q[c] / sqrt(hidden_size)
 *   G[c] = sigmoid(sign(s[c]) * sqrt(|s[c]|)) * (value . e)              [hc_count][hidden_size]
 *   R += G + silu(conv(rmsnorm(G) * conv_norm))
 *
 * The convolution is causal and depthwise, with 4 taps that are MR_NGRAM tokens apart. */
#include "backend/cpu/pass.h"

static mr_convolution convolution_of(const mr_cpu *cpu) {
    return (mr_convolution){cpu->base.weights->ngram.conv, cpu->ngram.normed,
                            (size_t)MR_HC_STREAMS * cpu->dims.hidden_size, MR_NGRAM};
}

static void dequantize_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_matrix *table = &cpu->base.weights->ngram.table;
    size_t heads = cpu->dims.ngram_heads;
    size_t values = heads * cpu->dims.ngram_width;
    mr_dequantize(table->type, cpu->batch->ngram_rows + row * heads * table->row_bytes, values,
                  cpu->ngram.rows + row * values);
}

/* G, and its norm for the convolution. */
static void gate_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_ngram_weights *weights = &cpu->base.weights->ngram;
    size_t hidden_size = cpu->dims.hidden_size;
    size_t start = row * hidden_size * MR_HC_STREAMS;
    const float *value = cpu->ngram.values + row * hidden_size;
    float *keys = cpu->ngram.keys + start;
    float *gated = cpu->ngram.gated + start;
    float *queries = cpu->ngram.normed + start;

    mr_cpu_norm_streams(cpu, keys, weights->key_norm, keys);
    mr_cpu_norm_streams(cpu, cpu->streams + start, weights->query_norm, queries);
    for (size_t at = 0; at < MR_HC_STREAMS * hidden_size; at += hidden_size) {
        float score = cpu->kernels.dot(keys + at, queries + at, hidden_size) / sqrtf((float)hidden_size);
        float root = score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score);
        float gate = mr_sigmoid(root);
        for (size_t i = 0; i < hidden_size; i++)
            gated[at + i] = gate * value[i];
    }
    mr_cpu_norm_streams(cpu, gated, weights->conv_norm, cpu->ngram.normed + start);
}

static void add_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    mr_convolution convolution = convolution_of(cpu);
    size_t start = row * convolution.channels;
    float *sum = cpu->ngram.keys + start; /* the keys are no longer needed */
    mr_cpu_convolve(cpu, &convolution, cpu->row_info[row].state->ngram_history, row, sum);
    mr_add_scaled(sum, 1, cpu->ngram.gated + start, convolution.channels);
    mr_add_scaled(cpu->streams + start, 1, sum, convolution.channels);
}

void mr_cpu_ngram(mr_cpu *cpu) {
    const mr_ngram_weights *weights = &cpu->base.weights->ngram;
    const mr_batch *batch = cpu->batch;
    mr_cpu_each_row(cpu, dequantize_row);
    mr_cpu_projection projections[] = {{&weights->key, cpu->ngram.keys},
                                       {&weights->value, cpu->ngram.values}};
    mr_cpu_project(cpu, cpu->ngram.rows, batch->rows, projections, MR_COUNT(projections));
    mr_cpu_each_row(cpu, gate_row);
    mr_cpu_each_row(cpu, add_row);

    mr_convolution convolution = convolution_of(cpu);
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        const mr_segment *segment = &batch->segments[i];
        const mr_cpu_state *state = (mr_cpu_state *)segment->state;
        mr_cpu_advance_history(&convolution, segment, state->ngram_history, state->speculative.ngram);
    }
}
