/* The residual streams: filling, reading and writing them, and the logits at their end. */
#include "backend/cpu/pass.h"

#include <string.h>

void mr_cpu_embedding(const mr_cpu *cpu, uint32_t row, float *out) {
    const mr_matrix *embedding = &cpu->base.weights->embedding;
    size_t width = cpu->dims.hidden_size;
    if (cpu->batch->vectors)
        memcpy(out, cpu->batch->vectors + row * width, width * sizeof *out);
    else
        mr_dequantize(embedding->type, cpu->batch->embeddings + row * embedding->row_bytes, width, out);
}

static void embed_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t width = cpu->dims.hidden_size;
    float *streams = cpu->streams + row * width * cpu->dims.hc_count;
    mr_cpu_embedding(cpu, row, streams);
    for (size_t stream = 1; stream < cpu->dims.hc_count; stream++)
        memcpy(streams + stream * width, streams, width * sizeof(float));
}

void mr_cpu_embed(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, embed_row);
}

typedef struct reading {
    const mr_cpu *cpu;
    const mr_hc *mixer;
    const uint32_t *rows; /* of the streams; NULL for all */
    float *out;
} reading;

static void norm_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const reading *read = context;
    const mr_cpu *cpu = read->cpu;
    size_t wide = (size_t)cpu->dims.hc_count * cpu->dims.hidden_size;
    const float *streams = cpu->streams + (read->rows ? read->rows[row] : row) * wide;
    float *normed = mr_has_hc(&cpu->dims) ? cpu->hc.normed : read->out;
    mr_cpu_norm_streams(cpu, streams, read->mixer->norm, normed + row * wide);
}

static void mix_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const reading *read = context;
    const mr_cpu *cpu = read->cpu;
    size_t width = cpu->dims.hidden_size;
    size_t wide = MR_HC_STREAMS * width;
    float *gated = cpu->hc.gates + row * wide;
    float *out = read->out + row * width;
    cpu->kernels.gate(gated, cpu->hc.normed + row * wide, wide, gated);
    memset(out, 0, width * sizeof *out);
    for (size_t stream = 0; stream < MR_HC_STREAMS; stream++)
        mr_add_scaled(out, 1.0f / MR_HC_STREAMS, gated + stream * width, width);
}

static void read_rows(mr_cpu *cpu, reading read, uint32_t count) {
    const mr_hc_buffers *buffers = &cpu->hc;
    const mr_hc *mixer = read.mixer;
    mr_thread_pool_run(cpu->pool, count, norm_row, &read); /* n: [count][streams][width] */
    if (!mr_has_hc(&cpu->dims)) {
        for (size_t row = 0; row < count; row++)
            cpu->inject[row] = 1;
        return;
    }
    mr_cpu_projection down[] = {{&mixer->down, buffers->low}, {&mixer->inject, cpu->inject}};
    mr_cpu_project(cpu, buffers->normed, count, down, MR_COUNT(down));

    for (size_t i = 0; i < (size_t)count * mixer->inject.rows; i++)
        cpu->inject[i] = 2 * mr_sigmoid(cpu->inject[i] / MR_HC_STREAMS);
    for (size_t row = 0, rank = cpu->dims.hc_rank; row < count; row++) {
        float *low = buffers->low + row * rank;
        mr_scale(low, 1.0f / MR_HC_STREAMS, rank);
        cpu->kernels.gate(low, low, rank, low);
    }

    mr_cpu_project(cpu, buffers->low, count, &(mr_cpu_projection){&mixer->up, buffers->gates}, 1);
    mr_thread_pool_run(cpu->pool, count, mix_row, &read);
}

void mr_cpu_hc_pre(mr_cpu *cpu, const mr_hc *mixer) {
    read_rows(cpu, (reading){cpu, mixer, NULL, cpu->input}, cpu->batch->rows);
}

static void write_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t width = cpu->dims.hidden_size, streams = cpu->dims.hc_count;
    for (size_t at = row * streams; at < (row + 1) * streams; at++)
        mr_add_scaled(cpu->streams + at * width, cpu->inject[at], cpu->output + row * width, width);
}

void mr_cpu_hc_post(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, write_row);
}

static void steer_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const float *vector = cpu->layer->control_vector;
    size_t width = cpu->dims.hidden_size, streams = cpu->dims.hc_count;
    for (size_t at = row * streams; at < (row + 1) * streams; at++) {
        float *stream = cpu->streams + at * width;
        float scale = cpu->base.weights->steering_projects ? -cpu->kernels.dot(stream, vector, width) : 1;
        mr_add_scaled(stream, scale, vector, width);
    }
}

void mr_cpu_steer(mr_cpu *cpu) {
    mr_cpu_each_row(cpu, steer_row);
}

void mr_cpu_logits(mr_cpu *cpu) {
    const mr_weights *weights = cpu->base.weights;
    const mr_batch *batch = cpu->batch;
    const mr_hc *mixer = batch->draft ? &weights->mtp.output_hc : &weights->output_hc;
    const mr_matrix *head = batch->draft && cpu->draft_head.rows ? &cpu->draft_head : &weights->output;
    for (uint32_t first = 0; first < batch->logit_count; first += MR_LOGIT_ROWS) {
        const uint32_t *rows = batch->logit_rows + first;
        uint32_t count = MR_MIN(MR_LOGIT_ROWS, batch->logit_count - first);
        read_rows(cpu, (reading){cpu, mixer, rows, cpu->output}, count);
        mr_cpu_project(cpu, cpu->output, count, &(mr_cpu_projection){head, cpu->hc.logits}, 1);
        for (size_t i = 0; i < count && batch->on_logits; i++)
            batch->on_logits(batch->user, rows[i], cpu->hc.logits + i * head->rows);
    }
}
