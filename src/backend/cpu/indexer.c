/* The indexer of sparse attention, which selects the part of the KV cache that a token attends to.
 *
 * Every MR_INDEX_BLOCK = 4 consecutive tokens are a block with one small key, made when its last token
 * arrives. A token scores all complete blocks, and keeps the top index_blocks for all its attention heads:
 *
 *   key[b]   = rope(rmsnorm(mean over block b of index_k . u) * index_k_norm)   [MR_INDEX_HEAD]
 *   query[h] = rope(rmsnorm((index_q . u)[h]) * index_q_norm)                   [index_heads][MR_INDEX_HEAD]
 *   score[b] = sum over h of relu(query[h] . key[b])
 *
 * A block's key has the RoPE position of its first token. While there are at most index_blocks complete
 * blocks, a token takes them all, and only the keys are computed. */
#include "backend/cpu/pass.h"

#include <stdlib.h>
#include <string.h>

static void pool_segment(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_segment *segment = &cpu->batch->segments[item];
    const mr_cpu_state *state = (mr_cpu_state *)segment->state;
    size_t layer = cpu->layer->kind_index;
    float *sum = state->open_blocks + layer * MR_INDEX_HEAD;
    for (uint32_t i = 0, committed = mr_committed_rows(segment); i < segment->rows; i++) {
        if (i >= committed) { /* each speculative row continues in a copy of its own */
            size_t copy = (size_t)(i - committed) * cpu->dims.attention_layers + layer;
            sum = memcpy(state->speculative.open_blocks + copy * MR_INDEX_HEAD, sum,
                         MR_INDEX_HEAD * sizeof *sum);
        }
        size_t row = segment->first_row + i;
        uint32_t token = segment->position + i;
        mr_add_scaled(sum, 1.0f / MR_INDEX_BLOCK, cpu->attention.index_keys + row * MR_INDEX_HEAD,
                      MR_INDEX_HEAD);
        if ((token + 1) % MR_INDEX_BLOCK != 0)
            continue;
        float *key = mr_cached_block_key(state, cpu->layer->kind_index, token / MR_INDEX_BLOCK);
        mr_cpu_norm(cpu, sum, cpu->layer->attention.index_k_norm, MR_INDEX_HEAD, key);
        mr_cpu_rope(key, &cpu->batch->block_rope[row]);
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

/* ---- Top-k selection ----
 * Neighbouring rows form a group, which reads each page of block keys once. Where groups are fewer than
 * threads, the pages are split among several parts, with a heap for each row and part. Blocks are totally
 * ordered, so neither changes what is selected. */

enum {
    GROUP_ROWS = MR_DECODE_ROWS,
    PART_SURPLUS = 4, /* a part sees this many times the blocks that it keeps, or merging would cost more */
};

typedef struct selection {
    const mr_cpu *cpu;
    uint32_t parts;
} selection;

size_t mr_cpu_heaps(uint32_t rows, uint32_t threads) {
    return rows + (size_t)GROUP_ROWS * threads;
}

/* The blocks that a row chooses among: none if it takes them all. */
static uint32_t candidates(const mr_cpu *cpu, uint32_t row) {
    uint32_t position = cpu->row_info[row].position;
    return mr_cpu_selects(cpu, position) ? (position + 1) / MR_INDEX_BLOCK : 0;
}

static float *queries_of(const mr_cpu *cpu, uint32_t row) {
    return cpu->attention.index_queries + (size_t)row * cpu->dims.index_heads * MR_INDEX_HEAD;
}

static mr_scored_block *heap_of(const selection *job, uint32_t row, uint32_t part) {
    return job->cpu->attention.heaps + ((size_t)row * job->parts + part) * job->cpu->dims.index_blocks;
}

static void offer(mr_scored_block *heap, size_t size, mr_scored_block entry) {
    if (is_worse(heap[0], entry))
        replace_worst(heap, size, entry);
}

static void start_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const selection *job = context;
    const mr_cpu *cpu = job->cpu;
    for (size_t head = 0; head < cpu->dims.index_heads; head++) {
        float *query = queries_of(cpu, row) + head * MR_INDEX_HEAD;
        mr_cpu_norm(cpu, query, cpu->layer->attention.index_q_norm, MR_INDEX_HEAD, query);
        mr_cpu_rope(query, &cpu->batch->rope[row]);
    }
    mr_scored_block *heaps = heap_of(job, row, 0);
    for (size_t i = 0; i < (size_t)job->parts * cpu->dims.index_blocks; i++)
        heaps[i] = (mr_scored_block){.score = -1}; /* below every real score */
}

/* A NaN counts as zero, so every block has a score. */
static void score_page(const mr_cpu *cpu, uint32_t row, uint32_t first, mr_scored_block *heap,
                       void *scratch) {
    float dots[MR_MAX_INDEX_HEADS][MR_PAGE_BLOCKS];
    uint32_t heads = cpu->dims.index_heads;
    mr_matrix keys = {
        .data = (const uint8_t *)mr_cached_block_key(cpu->row_info[row].state, cpu->layer->kind_index, first),
        .type = MR_F32,
        .rows = MR_MIN(MR_PAGE_BLOCKS, candidates(cpu, row) - first),
        .cols = MR_INDEX_HEAD,
        .row_bytes = sizeof(float[MR_INDEX_HEAD])};
    cpu->kernels.matmul[MR_F32](&(mr_matmul){keys, queries_of(cpu, row), keys.row_bytes, heads, &dots[0][0],
                                             MR_PAGE_BLOCKS, scratch, false, NULL});
    for (uint32_t i = 0; i < keys.rows; i++) {
        mr_scored_block entry = {.block = first + i};
        for (size_t head = 0; head < heads; head++)
            entry.score += dots[head][i] > 0 ? dots[head][i] : 0;
        offer(heap, cpu->dims.index_blocks, entry);
    }
}

static uint32_t max_candidates(const mr_cpu *cpu, uint32_t first_row, uint32_t end_row) {
    uint32_t max = 0;
    for (uint32_t row = first_row; row < end_row; row++)
        max = MR_MAX(max, candidates(cpu, row));
    return max;
}

static void score_part(void *context, uint32_t item, uint32_t thread) {
    const selection *job = context;
    const mr_cpu *cpu = job->cpu;
    uint32_t part = item % job->parts, first_row = item / job->parts * GROUP_ROWS;
    uint32_t end_row = MR_MIN(first_row + GROUP_ROWS, cpu->batch->rows);
    uint32_t blocks = max_candidates(cpu, first_row, end_row);
    for (uint32_t first = part * MR_PAGE_BLOCKS; first < blocks; first += job->parts * MR_PAGE_BLOCKS)
        for (uint32_t row = first_row; row < end_row; row++)
            if (first < candidates(cpu, row))
                score_page(cpu, row, first, heap_of(job, row, part), mr_cpu_scratch(cpu, thread));
}

static void finish_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const selection *job = context;
    if (candidates(job->cpu, row) == 0)
        return;
    size_t wanted = job->cpu->dims.index_blocks;
    mr_scored_block *heap = heap_of(job, row, 0);
    for (size_t i = wanted; i < job->parts * wanted; i++)
        offer(heap, wanted, heap[i]);
    uint32_t *selected = job->cpu->blocks + row * wanted;
    for (size_t i = 0; i < wanted; i++)
        selected[i] = heap[i].block;
    qsort(selected, wanted, sizeof *selected, compare_indices);
}

void mr_cpu_index(mr_cpu *cpu) {
    mr_thread_pool_run(cpu->pool, cpu->batch->segment_count, pool_segment, cpu);
    uint32_t rows = cpu->batch->rows, blocks = max_candidates(cpu, 0, rows);
    if (blocks == 0)
        return;
    uint32_t groups = (uint32_t)mr_divide_up(rows, GROUP_ROWS);
    uint32_t worthwhile = MR_MAX(1, blocks / PART_SURPLUS / cpu->dims.index_blocks);
    selection job = {cpu,
                     MR_MIN(worthwhile, (uint32_t)mr_divide_up(mr_thread_pool_threads(cpu->pool), groups))};
    mr_thread_pool_run(cpu->pool, rows, start_row, &job);
    mr_thread_pool_run(cpu->pool, groups * job.parts, score_part, &job);
    mr_thread_pool_run(cpu->pool, rows, finish_row, &job);
}
