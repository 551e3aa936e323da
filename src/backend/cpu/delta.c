/* The gated DeltaNet. */
#include "backend/cpu/pass.h"

static mr_convolution convolution_of(const mr_cpu *cpu) {
    return (mr_convolution){cpu->layer->delta.conv, cpu->delta.projected, mr_delta_channels(&cpu->dims), 1};
}

static float *history_of(const mr_cpu *cpu, const mr_cpu_state *state) {
    return state->delta_history +
           (size_t)cpu->layer->slot * (MR_CONV_TAPS - 1) * mr_delta_channels(&cpu->dims);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

/* Leaves the row as key_heads of q, key_heads of k and value_heads of v. */
static void convolve_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    mr_convolution convolution = convolution_of(cpu);
    float *heads = cpu->delta.convolved + row * convolution.channels;
    mr_cpu_convolve(cpu, &convolution, history_of(cpu, cpu->places[row].state), row, heads);
    for (uint32_t head = 0; head < 2 * cpu->dims.key_heads; head++) {
        float *x = heads + (size_t)head * MR_DELTA_HEAD;
        float scale = 1 / sqrtf(cpu->kernels.dot(x, x, MR_DELTA_HEAD) + cpu->dims.epsilon);
        mr_scale(x, head < cpu->dims.key_heads ? scale / sqrtf(MR_DELTA_HEAD) : scale, MR_DELTA_HEAD);
    }
}

/* One value head of one segment, token after token. */
static void run_head(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_delta *weights = &cpu->layer->delta;
    const mr_delta_buffers *buffers = &cpu->delta;
    size_t key_heads = cpu->dims.key_heads;
    size_t value_heads = cpu->dims.value_heads;
    size_t head = item % value_heads;
    const mr_segment *segment = &cpu->batch->segments[item / value_heads];
    float *state =
        ((mr_cpu_state *)segment->state)->delta + (cpu->layer->slot * value_heads + head) * MR_DELTA_STATE;

    for (size_t row = segment->first_row; row < segment->first_row + segment->rows; row++) {
        const float *heads = buffers->convolved + row * mr_delta_channels(&cpu->dims);
        size_t at = row * value_heads + head;
        mr_delta_step step = {
            .q = heads + head % key_heads * MR_DELTA_HEAD,
            .k = heads + (key_heads + head % key_heads) * MR_DELTA_HEAD,
            .v = heads + (2 * key_heads + head) * MR_DELTA_HEAD,
            .decay = expf(weights->a[head] * softplus(buffers->alpha[at] + weights->dt_bias[head])),
            .beta = mr_sigmoid(buffers->beta[at]),
            .out = buffers->heads + at * MR_DELTA_HEAD,
        };
        cpu->kernels.delta(state, &step);
        mr_cpu_norm(cpu, step.out, weights->norm, MR_DELTA_HEAD, step.out);
        cpu->kernels.gate(buffers->gates + at * MR_DELTA_HEAD, step.out, MR_DELTA_HEAD, step.out);
    }
}

void mr_cpu_delta(mr_cpu *cpu) {
    const mr_delta *weights = &cpu->layer->delta;
    const mr_delta_buffers *buffers = &cpu->delta;
    const mr_batch *batch = cpu->batch;
    mr_projection projections[] = {{&weights->qkv, buffers->projected},
                                   {&weights->gate, buffers->gates},
                                   {&weights->alpha, buffers->alpha},
                                   {&weights->beta, buffers->beta}};
    mr_cpu_project(cpu, cpu->input, batch->rows, projections, MR_COUNT(projections));

    mr_cpu_each_row(cpu, convolve_row);
    mr_convolution convolution = convolution_of(cpu);
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        const mr_segment *segment = &batch->segments[i];
        mr_cpu_remember(&convolution, segment, history_of(cpu, (mr_cpu_state *)segment->state));
    }

    mr_pool_run(cpu->pool, batch->segment_count * cpu->dims.value_heads, run_head, cpu);
    mr_cpu_project(cpu, buffers->heads, batch->rows, &(mr_projection){&weights->out, cpu->output}, 1);
}
