/* The input of the MTP layer, and the residual streams that sequences keep for it. model/mtp.h explains the
 * layer. For a row's token x, and the streams H of the token before it:
 *
 *   e    = rmsnorm(embedding[x]) * embedding_norm     [hidden_size]
 *   n    = rmsnorm(H) * streams_norm                  [hc_count][hidden_size]
 *   R[c] = eh_proj . concat(e, n[c])                  [hc_count][hidden_size]
 */
#include "backend/cpu/pass.h"

#include <string.h>

static size_t streams_size(const mr_cpu *cpu) {
    return (size_t)cpu->dims.hc_count * cpu->dims.hidden_size;
}

/* H for a row. A model with one stream takes it after the final norm, which is computed in `room`. */
static const float *streams_before(const mr_cpu *cpu, uint32_t row, float *room) {
    const mr_weights *weights = cpu->base.weights;
    const mr_cpu_row *info = &cpu->row_info[row];
    const bool drafted = cpu->batch->draft && info->segment->chained;
    const float *streams = info->depth > 0 ? cpu->streams + (row - 1) * streams_size(cpu)
                           : drafted       ? info->state->draft_streams
                                           : info->state->streams;
    if (mr_has_hc(&cpu->dims))
        return streams;
    mr_cpu_norm_streams(cpu, streams, drafted ? weights->mtp.output_hc.norm : weights->output_hc.norm, room);
    return room;
}

/* Leaves a pair for each stream: the embedding and that stream, both normalised. */
static void pair_row(void *context, uint32_t row, uint32_t thread) {
    const mr_cpu *cpu = context;
    const mr_weights *weights = cpu->base.weights;
    size_t hidden_size = cpu->dims.hidden_size, wide = streams_size(cpu);
    float *pairs = cpu->pairs + 2 * wide * row;
    mr_cpu_embedding(cpu, row, pairs);
    mr_cpu_norm(cpu, pairs, weights->mtp.embedding_norm, hidden_size, pairs);

    float *normed = mr_cpu_scratch(cpu, thread);
    const float *before = streams_before(cpu, row, normed);
    if (cpu->row_info[row].segment->joint_rms)
        mr_cpu_norm(cpu, before, weights->mtp.streams_norm, wide, normed);
    else
        mr_cpu_norm_streams(cpu, before, weights->mtp.streams_norm, normed);
    for (size_t stream = 0; stream < cpu->dims.hc_count; stream++) {
        float *pair = pairs + 2 * hidden_size * stream;
        if (stream > 0)
            memcpy(pair, pairs, hidden_size * sizeof *pair);
        memcpy(pair + hidden_size, normed + stream * hidden_size, hidden_size * sizeof *pair);
    }
}

static void keep_last_streams(const mr_cpu *cpu, const mr_segment *segment) {
    const mr_cpu_state *state = (mr_cpu_state *)segment->state;
    size_t wide = streams_size(cpu);
    const float *last_committed = cpu->streams + (segment->first_row + mr_committed_rows(segment) - 1) * wide;
    memcpy(state->streams, last_committed, wide * sizeof(float));
    mr_cpu_keep_speculative(segment, cpu->streams, wide, state->speculative.streams);
}

void mr_cpu_mtp_input(mr_cpu *cpu) {
    const mr_batch *batch = cpu->batch;
    mr_cpu_each_row(cpu, pair_row);
    for (uint32_t i = 0; i < batch->segment_count && !batch->draft; i++)
        keep_last_streams(cpu, &batch->segments[i]);
    mr_cpu_project(cpu, cpu->pairs, batch->rows * cpu->dims.hc_count,
                   &(mr_cpu_projection){&cpu->base.weights->mtp.eh_proj, cpu->streams}, 1);
}

void mr_cpu_keep_draft_streams(mr_cpu *cpu) {
    size_t wide = streams_size(cpu);
    for (uint32_t row = 0; row < cpu->batch->rows; row++)
        memcpy(cpu->row_info[row].state->draft_streams, cpu->streams + row * wide, wide * sizeof(float));
}
