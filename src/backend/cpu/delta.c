/* Gated DeltaNet: linear attention with a recurrent state of fixed size, in place of a KV cache. For a
 * token's input u, with D = MR_DELTA_HEAD:
 *
 *   q, k, v = silu(conv(qkv . u))      [key_heads][D] twice, [value_heads][D]; causal, over 4 tokens
 *   q = l2norm(q) / sqrt(D),  k = l2norm(k)
 *   decay = exp(a * softplus(alpha . u + dt_bias)),  b = sigmoid(beta . u)     [value_heads]
 *
 * Value head h has a state S of [D][D], and takes q and k from key head h mod key_heads. The delta rule is
 *
 *   S = decay * S
 *   S += outer(k, b * (v - k . S))
 *   o[h] = rmsnorm(q . S) * norm
 *
 * and the block's output is out . (o * f(gate . u)), where f is the architecture's `delta_gate`.
 *
 * S cannot be rolled back. So speculative rows advance a copy of it, and their inputs are kept; the accepted
 * ones are replayed into S when it is next used. */
#include "backend/cpu/pass.h"

#include <string.h>

static mr_convolution convolution_of(const mr_cpu *cpu) {
    return (mr_convolution){cpu->layer->delta.conv, cpu->delta.projected, mr_delta_channels(&cpu->dims), 1};
}

static float *history_of(const mr_cpu *cpu, const mr_cpu_state *state) {
    return state->delta_history +
           (size_t)cpu->layer->kind_index * MR_DELTA_RING * mr_delta_channels(&cpu->dims);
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
    mr_cpu_convolve(cpu, &convolution, history_of(cpu, cpu->row_info[row].state), row, heads);
    for (uint32_t head = 0; head < 2 * cpu->dims.key_heads; head++) {
        float *x = heads + (size_t)head * MR_DELTA_HEAD;
        float scale = 1 / sqrtf(cpu->kernels.dot(x, x, MR_DELTA_HEAD) + cpu->dims.epsilon);
        mr_scale(x, head < cpu->dims.key_heads ? scale / sqrtf(MR_DELTA_HEAD) : scale, MR_DELTA_HEAD);
    }
}

/* The inputs of the recurrence, row after row. */
typedef struct step_inputs {
    float *convolved, *alpha, *beta;
} step_inputs;

static step_inputs speculative_inputs(const mr_dims *dims, const mr_cpu_state *state, uint32_t kind_index) {
    const mr_speculative_rows *kept = &state->speculative;
    size_t first = (size_t)kind_index * MR_SPECULATIVE_ROWS;
    return (step_inputs){kept->convolved + first * mr_delta_channels(dims),
                         kept->alpha + first * dims->value_heads, kept->beta + first * dims->value_heads};
}

static mr_delta_step step_of(const mr_dims *dims, const mr_delta *weights, step_inputs inputs, size_t row,
                             size_t head) {
    const float *heads = inputs.convolved + row * mr_delta_channels(dims);
    size_t key_heads = dims->key_heads, at = row * dims->value_heads + head;
    return (mr_delta_step){
        .q = heads + head % key_heads * MR_DELTA_HEAD,
        .k = heads + (key_heads + head % key_heads) * MR_DELTA_HEAD,
        .v = heads + (2 * key_heads + head) * MR_DELTA_HEAD,
        .decay = expf(weights->a[head] * softplus(inputs.alpha[at] + weights->dt_bias[head])),
        .beta = mr_sigmoid(inputs.beta[at]),
    };
}

/* Returns the head's state, after replaying the accepted speculative rows into it. */
static float *replay_head(const mr_cpu *cpu, const mr_layer *layer, const mr_cpu_state *sequence,
                          size_t head) {
    const mr_dims *dims = &cpu->dims;
    float *state = sequence->delta + ((size_t)layer->kind_index * dims->value_heads + head) * MR_DELTA_STATE;
    for (size_t row = 0; row < sequence->speculative.to_replay; row++) {
        float unused[MR_DELTA_HEAD];
        mr_delta_step step =
            step_of(dims, &layer->delta, speculative_inputs(dims, sequence, layer->kind_index), row, head);
        step.out = unused;
        cpu->kernels.delta(state, &step);
    }
    return state;
}

/* Multiplies by sigmoid(gates) or by silu(gates). */
static void gate_head(const mr_cpu *cpu, const float *restrict gates, float *restrict head) {
    cpu->kernels.gate(gates, head, MR_DELTA_HEAD, head);
    if (cpu->dims.delta_gate == MR_DELTA_GATE_SILU)
        for (size_t i = 0; i < MR_DELTA_HEAD; i++)
            head[i] *= gates[i];
}

/* One value head of one segment, token after token. Speculative rows advance a copy of its state. */
static void run_head(void *context, uint32_t item, uint32_t thread) {
    const mr_cpu *cpu = context;
    const mr_delta *weights = &cpu->layer->delta;
    const mr_delta_buffers *buffers = &cpu->delta;
    step_inputs inputs = {buffers->convolved, buffers->alpha, buffers->beta};
    size_t value_heads = cpu->dims.value_heads;
    size_t head = item % value_heads;
    const mr_segment *segment = &cpu->batch->segments[item / value_heads];
    float *state = replay_head(cpu, cpu->layer, (mr_cpu_state *)segment->state, head);

    for (size_t depth = 0; depth < segment->rows; depth++) {
        if (depth == mr_committed_rows(segment))
            state = memcpy(mr_cpu_scratch(cpu, thread), state, sizeof(float[MR_DELTA_STATE]));
        size_t row = segment->first_row + depth;
        size_t at = (row * value_heads + head) * MR_DELTA_HEAD;
        mr_delta_step step = step_of(&cpu->dims, weights, inputs, row, head);
        step.out = buffers->heads + at;
        cpu->kernels.delta(state, &step);
        mr_cpu_norm(cpu, step.out, weights->norm, MR_DELTA_HEAD, step.out);
        gate_head(cpu, buffers->gates + at, step.out);
    }
}

/* Advances the convolution's history, and keeps the speculative rows' inputs in place of those that run_head
 * has replayed. */
static void keep_inputs(const mr_cpu *cpu, const mr_segment *segment) {
    const mr_cpu_state *state = (mr_cpu_state *)segment->state;
    mr_convolution convolution = convolution_of(cpu);
    size_t kind_index = cpu->layer->kind_index, channels = convolution.channels;
    mr_cpu_advance_history(&convolution, segment, history_of(cpu, state),
                           state->speculative.projected + kind_index * MR_SPECULATIVE_ROWS * channels);
    step_inputs kept = speculative_inputs(&cpu->dims, state, cpu->layer->kind_index);
    mr_cpu_keep_speculative(segment, cpu->delta.convolved, channels, kept.convolved);
    mr_cpu_keep_speculative(segment, cpu->delta.alpha, cpu->dims.value_heads, kept.alpha);
    mr_cpu_keep_speculative(segment, cpu->delta.beta, cpu->dims.value_heads, kept.beta);
}

void mr_cpu_delta(mr_cpu *cpu) {
    const mr_delta *weights = &cpu->layer->delta;
    const mr_delta_buffers *buffers = &cpu->delta;
    const mr_batch *batch = cpu->batch;
    mr_cpu_projection projections[] = {{&weights->qkv, buffers->projected},
                                       {&weights->gate, buffers->gates},
                                       {&weights->alpha, buffers->alpha},
                                       {&weights->beta, buffers->beta}};
    mr_cpu_project(cpu, cpu->input, batch->rows, projections, MR_COUNT(projections));

    mr_cpu_each_row(cpu, convolve_row);
    mr_thread_pool_run(cpu->pool, batch->segment_count * cpu->dims.value_heads, run_head, cpu);
    for (uint32_t i = 0; i < batch->segment_count; i++)
        keep_inputs(cpu, &batch->segments[i]);
    mr_cpu_project(cpu, buffers->heads, batch->rows, &(mr_cpu_projection){&weights->out, cpu->output}, 1);
}

typedef struct replay_job {
    const mr_cpu *cpu;
    const mr_cpu_state *state;
} replay_job;

static void replay_item(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const replay_job *job = context;
    uint32_t heads = job->cpu->dims.value_heads;
    const mr_layer *layer = &job->cpu->base.weights->layers[item / heads];
    if (!layer->attends)
        replay_head(job->cpu, layer, job->state, item % heads);
}

void mr_cpu_delta_replay(mr_cpu *cpu, mr_cpu_state *state) {
    if (state->speculative.to_replay > 0)
        mr_thread_pool_run(cpu->pool, cpu->dims.layers * cpu->dims.value_heads, replay_item,
                           &(replay_job){cpu, state});
    state->speculative.to_replay = 0;
}
