/* Hyper-connections, which take the place of a transformer's residual connection and pre-norm; and the other
 * operations on the residual streams: the embedding, control vectors and the logits.
 *
 * A token has hc_count = 4 residual streams, R[c] of hidden_size values each, which all start as its
 * embedding. Before each block (attention, DeltaNet or MoE), hc_pre mixes them into the block's input u.
 * After it, hc_post adds the block's output y to each stream with a weight of its own:
 *
 *   hc_pre:   n    = rmsnorm(R[c]) * norm, for each c       [4][hidden_size]
 *             g    = sigmoid(up . silu(down . n / 4))       [4][hidden_size], through [hc_rank]
 *             u    = mean over c of g[c] * n[c]             [hidden_size]
 *             w    = 2 sigmoid(inject . n / 4)              [4]
 *   hc_post:  R[c] += w[c] * y
 *
 * With one stream (the Qwen3.5 family) this is u = rmsnorm(R) * norm and w = 1. The logits are output . u for
 * the u of a last hyper-connection, `output_hc`; there is no other final norm. */
#include "backend/cpu/pass.h"

#include <string.h>

void mr_cpu_embedding(const mr_cpu *cpu, uint32_t row, float *out) {
    const mr_matrix *embedding = &cpu->base.weights->embedding;
    size_t hidden_size = cpu->dims.hidden_size;
    if (cpu->batch->vectors)
        memcpy(out, cpu->batch->vectors + row * hidden_size, hidden_size * sizeof *out);
    else
        mr_dequantize(embedding->type, cpu->batch->embeddings + row * embedding->row_bytes, hidden_size, out);
}

static void embed_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t hidden_size = cpu->dims.hidden_size;
    float *streams = cpu->streams + row * hidden_size * cpu->dims.hc_count;
    mr_cpu_embedding(cpu, row, streams);
    for (size_t stream = 1; stream < cpu->dims.hc_count; stream++)
        memcpy(streams + stream * hidden_size, streams, hidden_size * sizeof(float));
}

void mr_cpu_embed(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, embed_row);
}

typedef struct hc_pre_job {
    const mr_cpu *cpu;
    const mr_hc *hc;
    const uint32_t *rows; /* of the streams; NULL for all */
    float *out;
} hc_pre_job;

static void norm_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const hc_pre_job *job = context;
    const mr_cpu *cpu = job->cpu;
    size_t wide = (size_t)cpu->dims.hc_count * cpu->dims.hidden_size;
    const float *streams = cpu->streams + (job->rows ? job->rows[row] : row) * wide;
    float *normed = mr_has_hc(&cpu->dims) ? cpu->hc.normed : job->out;
    mr_cpu_norm_streams(cpu, streams, job->hc->norm, normed + row * wide);
}

static void mix_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const hc_pre_job *job = context;
    const mr_cpu *cpu = job->cpu;
    size_t hidden_size = cpu->dims.hidden_size;
    size_t wide = MR_HC_STREAMS * hidden_size;
    float *gated = cpu->hc.gates + row * wide;
    float *out = job->out + row * hidden_size;
    cpu->kernels.gate(gated, cpu->hc.normed + row * wide, wide, gated);
    memset(out, 0, hidden_size * sizeof *out);
    for (size_t stream = 0; stream < MR_HC_STREAMS; stream++)
        mr_add_scaled(out, 1.0f / MR_HC_STREAMS, gated + stream * hidden_size, hidden_size);
}

static void hc_pre_rows(mr_cpu *cpu, hc_pre_job job, uint32_t count) {
    const mr_hc_buffers *buffers = &cpu->hc;
    const mr_hc *hc = job.hc;
    mr_thread_pool_run(cpu->pool, count, norm_row, &job); /* n: [count][hc_count][hidden_size] */
    if (!mr_has_hc(&cpu->dims)) {
        for (size_t row = 0; row < count; row++)
            cpu->inject[row] = 1;
        return;
    }
    mr_cpu_projection down[] = {{&hc->down, buffers->low}, {&hc->inject, cpu->inject}};
    mr_cpu_project(cpu, buffers->normed, count, down, MR_COUNT(down));

    for (size_t i = 0; i < (size_t)count * hc->inject.rows; i++)
        cpu->inject[i] = 2 * mr_sigmoid(cpu->inject[i] / MR_HC_STREAMS);
    for (size_t row = 0, rank = cpu->dims.hc_rank; row < count; row++) {
        float *low = buffers->low + row * rank;
        mr_scale(low, 1.0f / MR_HC_STREAMS, rank);
        cpu->kernels.gate(low, low, rank, low);
    }

    mr_cpu_project(cpu, buffers->low, count, &(mr_cpu_projection){&hc->up, buffers->gates}, 1);
    mr_thread_pool_run(cpu->pool, count, mix_row, &job);
}

void mr_cpu_hc_pre(mr_cpu *cpu, const mr_hc *hc) {
    hc_pre_rows(cpu, (hc_pre_job){cpu, hc, NULL, cpu->input}, cpu->batch->rows);
}

static void hc_post_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t hidden_size = cpu->dims.hidden_size, streams = cpu->dims.hc_count;
    for (size_t at = row * streams; at < (row + 1) * streams; at++)
        mr_add_scaled(cpu->streams + at * hidden_size, cpu->inject[at], cpu->output + row * hidden_size,
                      hidden_size);
}

void mr_cpu_hc_post(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, hc_post_row);
}

static void steer_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const float *vector = cpu->layer->control_vector;
    size_t hidden_size = cpu->dims.hidden_size, streams = cpu->dims.hc_count;
    for (size_t at = row * streams; at < (row + 1) * streams; at++) {
        float *stream = cpu->streams + at * hidden_size;
        float scale =
            cpu->base.weights->steering_projects ? -cpu->kernels.dot(stream, vector, hidden_size) : 1;
        mr_add_scaled(stream, scale, vector, hidden_size);
    }
}

void mr_cpu_steer(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, steer_row);
}

void mr_cpu_logits(mr_cpu *cpu) {
    const mr_weights *weights = cpu->base.weights;
    const mr_batch *batch = cpu->batch;
    const mr_hc *hc = batch->draft ? &weights->mtp.output_hc : &weights->output_hc;
    const mr_matrix *head = batch->draft && cpu->draft_head.rows ? &cpu->draft_head : &weights->output;
    for (uint32_t first = 0; first < batch->logit_count; first += MR_LOGIT_ROWS) {
        const uint32_t *rows = batch->logit_rows + first;
        uint32_t count = MR_MIN(MR_LOGIT_ROWS, batch->logit_count - first);
        hc_pre_rows(cpu, (hc_pre_job){cpu, hc, rows, cpu->output}, count);
        mr_cpu_project_head(cpu, cpu->output, count, (mr_cpu_projection){head, cpu->hc.logits},
                            batch->draft ? batch->skipped : 0);
        for (size_t i = 0; i < count && batch->on_logits; i++)
            batch->on_logits(batch->user, rows[i], cpu->hc.logits + i * head->rows);
    }
}
