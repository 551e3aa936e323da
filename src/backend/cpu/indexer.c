/* The indexer of sparse attention: a key for each block of tokens, and each row's best blocks. */
#include "backend/cpu/pass.h"

#include <stdlib.h>
#include <string.h>

static void pool_segment(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_segment *segment = &cpu->batch->segments[item];
    const mr_cpu_state *state = (mr_cpu_state *)segment->state;
    float *sum = state->open_blocks + (size_t)cpu->layer->slot * MR_INDEX_HEAD;
    for (uint32_t i = 0; i < segment->rows; i++) {
        size_t row = segment->first_row + i;
        uint32_t token = segment->position + i;
        mr_add_scaled(sum, 1.0f / MR_INDEX_BLOCK, cpu->attention.index_keys + row * MR_INDEX_HEAD,
                      MR_INDEX_HEAD);
        if ((token + 1) % MR_INDEX_BLOCK != 0)
            continue;
        float *key = mr_cached_block_key(state, cpu->layer->slot, token / MR_INDEX_BLOCK);
        mr_cpu_norm(cpu, sum, cpu->layer->attention.index_k_norm, MR_INDEX_HEAD, key);
        mr_cpu_rotate(key, &cpu->batch->block_rotations[row]);
        memset(sum, 0, MR_INDEX_HEAD * sizeof *sum);
    }
}

/* Of equal scores, the lower index wins. */
static bool is_worse(mr_scored_block a, mr_scored_block b) {
    return a.score < b.score || (a.score == b.score && a.block > b.block);
}

/* The heap has its worst block on top. This replaces that one. */
static void replace_worst(mr_scored_block *heap, size_t size, mr_scored_block entry) {
    size_t at = 0;
    for (size_t child = 1; child < size; child = 2 * at + 1) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = entry;
}

static int compare_indices(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left;
    uint32_t b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static void select_row(void *context, uint32_t row, uint32_t thread) {
    const mr_cpu *cpu = context;
    const mr_place *place = &cpu->places[row];
    if (!mr_cpu_selects(cpu, place->position))
        return;
    size_t heads = cpu->dims.index_heads;
    float *queries = cpu->attention.index_queries + row * heads * MR_INDEX_HEAD;
    for (float *query = queries; query < queries + heads * MR_INDEX_HEAD; query += MR_INDEX_HEAD) {
        mr_cpu_norm(cpu, query, cpu->layer->attention.index_q_norm, MR_INDEX_HEAD, query);
        mr_cpu_rotate(query, &cpu->batch->rotations[row]);
    }

    size_t wanted = cpu->dims.index_blocks;
    mr_scored_block *heap = cpu->attention.heaps + thread * wanted;
    for (size_t i = 0; i < wanted; i++)
        heap[i] = (mr_scored_block){.score = -1}; /* below every real score */

    uint32_t blocks = (place->position + 1) / MR_INDEX_BLOCK;
    for (uint32_t first = 0; first < blocks; first += MR_PAGE_BLOCKS) {
        float dots[MR_MAX_INDEX_HEADS][MR_PAGE_BLOCKS];
        mr_matrix keys = {.data = (const uint8_t *)mr_cached_block_key(place->state, cpu->layer->slot, first),
                          .type = MR_F32,
                          .rows = MR_MIN(MR_PAGE_BLOCKS, blocks - first),
                          .cols = MR_INDEX_HEAD,
                          .row_bytes = sizeof(float[MR_INDEX_HEAD])};
        cpu->kernels.multiply[MR_F32](&(mr_product){keys, queries, keys.row_bytes, (uint32_t)heads,
                                                    &dots[0][0], MR_PAGE_BLOCKS, mr_cpu_scratch(cpu, thread),
                                                    false});
        for (uint32_t i = 0; i < keys.rows; i++) {
            mr_scored_block entry = {.block = first + i};
            for (size_t head = 0; head < heads; head++)
                entry.score += dots[head][i] > 0 ? dots[head][i] : 0;
            if (is_worse(heap[0], entry))
                replace_worst(heap, wanted, entry);
        }
    }

    uint32_t *selected = cpu->blocks + row * wanted;
    for (size_t i = 0; i < wanted; i++)
        selected[i] = heap[i].block;
    qsort(selected, wanted, sizeof *selected, compare_indices);
}

void mr_cpu_index(mr_cpu *cpu) {
    mr_pool_run(cpu->pool, cpu->batch->segment_count, pool_segment, cpu);
    mr_cpu_each_row(cpu, select_row);
}
