/* The draft layer's input, and the streams that sequences keep for it. */
#include "backend/cpu/pass.h"

#include <string.h>

static size_t streams_size(const mr_cpu *cpu) {
    return (size_t)MR_STREAMS * cpu->dims.width;
}

static const float *streams_before(const mr_cpu *cpu, uint32_t row) {
    const mr_place *place = &cpu->places[row];
    if (place->depth > 0)
        return cpu->streams + (row - 1) * streams_size(cpu);
    return cpu->batch->draft && place->segment->chained ? place->state->draft_streams : place->state->streams;
}

/* Leaves [MR_STREAMS] pairs of the embedding and a stream, both normalised. */
static void pair_row(void *context, uint32_t row, uint32_t thread) {
    const mr_cpu *cpu = context;
    const mr_weights *weights = cpu->base.weights;
    size_t width = cpu->dims.width, wide = streams_size(cpu);
    float *pairs = cpu->pairs + 2 * wide * row;
    mr_cpu_embedding(cpu, row, pairs);
    mr_cpu_norm(cpu, pairs, weights->draft.embedding_norm, width, pairs);

    float *normed = mr_cpu_scratch(cpu, thread);
    if (cpu->places[row].segment->joint_rms)
        mr_cpu_norm(cpu, streams_before(cpu, row), weights->draft.streams_norm, wide, normed);
    else
        mr_cpu_norm_streams(cpu, streams_before(cpu, row), weights->draft.streams_norm, normed);
    for (size_t stream = 0; stream < MR_STREAMS; stream++) {
        float *pair = pairs + 2 * width * stream;
        if (stream > 0)
            memcpy(pair, pairs, width * sizeof *pair);
        memcpy(pair + width, normed + stream * width, width * sizeof *pair);
    }
}

static void remember_streams(const mr_cpu *cpu, const mr_segment *segment) {
    const mr_cpu_state *state = (mr_cpu_state *)segment->state;
    size_t wide = streams_size(cpu);
    const float *last_firm = cpu->streams + (segment->first_row + mr_firm_rows(segment) - 1) * wide;
    memcpy(state->streams, last_firm, wide * sizeof(float));
    mr_cpu_hold(segment, cpu->streams, wide, state->held.streams);
}

void mr_cpu_join(mr_cpu *cpu) {
    const mr_batch *batch = cpu->batch;
    mr_cpu_each_row(cpu, pair_row);
    for (uint32_t i = 0; i < batch->segment_count && !batch->draft; i++)
        remember_streams(cpu, &batch->segments[i]);
    mr_cpu_project(cpu, cpu->pairs, batch->rows * MR_STREAMS,
                   &(mr_projection){&cpu->base.weights->draft.join, cpu->streams}, 1);
}

void mr_cpu_finish_drafts(mr_cpu *cpu) {
    size_t wide = streams_size(cpu);
    for (uint32_t row = 0; row < cpu->batch->rows; row++)
        memcpy(cpu->places[row].state->draft_streams, cpu->streams + row * wide, wide * sizeof(float));
}
