/* Gated grouped-query attention (GQA), sparse or dense. For a token's input u:
 *
 *   query, gate = q . u                              [heads][2][MR_HEAD]
 *   Q = rope(rmsnorm(query) * q_norm)                [heads][MR_HEAD]
 *   K = rope(rmsnorm(k . u) * k_norm),  V = v . u    [kv_heads][MR_HEAD], appended to the KV cache
 *   o = softmax(Q . K / sqrt(MR_HEAD)) . V           heads / kv_heads neighbouring heads share K and V
 *   y = out . (o * sigmoid(gate))                    [hidden_size]
 *
 * A dense layer attends to every token so far, and the MTP layer to the last MR_MTP_WINDOW. In sparse
 * attention a token attends to the blocks that the indexer selects (indexer.c), and to the tail: the 0 to 3
 * tokens after the last complete block.
 *
 * The softmax is online, a chunk of tokens at a time, so it needs no memory that grows with the context. */
#include "backend/cpu/pass.h"

enum { CHUNK = 256 };

/* Up to MR_QUERY_TILE query heads of one row that share a KV head. */
typedef struct group {
    const mr_cpu *cpu;
    const mr_cpu_state *state;
    const float *queries[MR_QUERY_TILE]; /* each followed by its gate; the last repeats to fill the list */
    uint32_t kv_head, heads;

    uint32_t count; /* tokens in the chunk */
    const void *keys[CHUNK], *values[CHUNK];
    float scores[MR_QUERY_TILE][CHUNK];
    float max_score[MR_QUERY_TILE], total[MR_QUERY_TILE];
    float out[MR_QUERY_TILE][MR_HEAD];
} group;

static void store_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_kv_kernels *kv = &cpu->kernels.kv[cpu->kv_type];
    const mr_cpu_row *info = &cpu->row_info[row];
    for (uint32_t head = 0; head < cpu->dims.kv_heads; head++) {
        size_t at = ((size_t)row * cpu->dims.kv_heads + head) * MR_HEAD;
        float *key = cpu->attention.keys + at;
        mr_cpu_norm(cpu, key, cpu->layer->attention.k_norm, MR_HEAD, key);
        mr_cpu_rope(key, &cpu->batch->rope[row]);
        kv->store(key, mr_cached_key(info->state, cpu->layer->kind_index, head, info->position));
        kv->store(cpu->attention.values + at,
                  mr_cached_value(info->state, cpu->layer->kind_index, head, info->position));
    }
}

static void prepare_row(void *context, uint32_t row, uint32_t thread) {
    const mr_cpu *cpu = context;
    for (size_t head = 0; head < cpu->dims.heads; head++) {
        float *query = cpu->attention.queries + ((size_t)row * cpu->dims.heads + head) * 2 * MR_HEAD;
        mr_cpu_norm(cpu, query, cpu->layer->attention.q_norm, MR_HEAD, query);
        mr_cpu_rope(query, &cpu->batch->rope[row]);
        mr_scale(query, 1 / sqrtf(MR_HEAD), MR_HEAD);
    }
    store_row(context, row, thread);
}

static void add_chunk(group *g) {
    const mr_cpu *cpu = g->cpu;
    const mr_kv_kernels *kv = &cpu->kernels.kv[cpu->kv_type];
    kv->score(g->queries, g->keys, g->count, &g->scores[0][0], CHUNK);
    for (uint32_t head = 0; head < g->heads; head++) {
        float *scores = g->scores[head];
        float max_score = g->max_score[head];
        for (uint32_t i = 0; i < g->count; i++)
            max_score = MR_MAX(max_score, scores[i]);
        float rescale = expf(g->max_score[head] - max_score);
        mr_scale(g->out[head], rescale, MR_HEAD);
        cpu->kernels.exponentiate(scores, max_score, g->count);
        float total = 0;
        for (uint32_t i = 0; i < g->count; i++)
            total += scores[i];
        g->total[head] = g->total[head] * rescale + total;
        g->max_score[head] = max_score;
    }
    kv->weighted_sum(&g->scores[0][0], CHUNK, g->values, g->count, g->out);
    g->count = 0;
}

static void attend_to(group *g, uint32_t first, uint32_t end) {
    for (uint32_t token = first; token < end; token++) {
        if (g->count == CHUNK)
            add_chunk(g);
        g->keys[g->count] = mr_cached_key(g->state, g->cpu->layer->kind_index, g->kv_head, token);
        g->values[g->count++] = mr_cached_value(g->state, g->cpu->layer->kind_index, g->kv_head, token);
    }
}

static uint32_t groups_per_kv_head(const mr_dims *dims) {
    return (uint32_t)mr_divide_up(dims->heads / dims->kv_heads, MR_QUERY_TILE);
}

static void attend_group(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    const mr_dims *dims = &cpu->dims;
    uint32_t groups = groups_per_kv_head(dims);
    uint32_t sharing = dims->heads / dims->kv_heads;
    uint32_t skipped = item % groups * MR_QUERY_TILE;
    uint32_t kv_head = item / groups % dims->kv_heads;
    size_t row = item / groups / dims->kv_heads;
    size_t first_head = (row * dims->kv_heads + kv_head) * sharing + skipped;
    const mr_cpu_row *info = &cpu->row_info[row];
    group g = {.cpu = cpu,
               .state = info->state,
               .kv_head = kv_head,
               .heads = MR_MIN(MR_QUERY_TILE, sharing - skipped)};
    for (size_t head = 0; head < MR_QUERY_TILE; head++) {
        g.queries[head] = cpu->attention.queries + (first_head + MR_MIN(head, g.heads - 1)) * 2 * MR_HEAD;
        g.max_score[head] = -INFINITY;
    }

    uint32_t end = info->position + 1;
    uint32_t tail = 0;
    if (cpu->batch->draft) {
        tail = end > MR_MTP_WINDOW ? end - MR_MTP_WINDOW : 1; /* the MTP layer has no KV at position 0 */
    } else if (mr_cpu_selects(cpu, info->position)) {
        const uint32_t *blocks = cpu->blocks + row * dims->index_blocks;
        for (size_t i = 0; i < dims->index_blocks; i++)
            attend_to(&g, blocks[i] * MR_INDEX_BLOCK, (blocks[i] + 1) * MR_INDEX_BLOCK);
        tail = end - end % MR_INDEX_BLOCK;
    }
    attend_to(&g, tail, end);
    add_chunk(&g);

    for (size_t head = 0; head < g.heads; head++) {
        mr_scale(g.out[head], 1 / g.total[head], MR_HEAD);
        cpu->kernels.gate(g.queries[head] + MR_HEAD, g.out[head], MR_HEAD,
                          cpu->attention.heads + (first_head + head) * MR_HEAD);
    }
}

void mr_cpu_attention(mr_cpu *cpu) {
    const mr_attention *weights = &cpu->layer->attention;
    const mr_attention_buffers *buffers = &cpu->attention;
    uint32_t rows = cpu->batch->rows;
    mr_cpu_projection projections[] = {{&weights->q, buffers->queries},
                                       {&weights->k, buffers->keys},
                                       {&weights->v, buffers->values},
                                       {&weights->index_q, buffers->index_queries},
                                       {&weights->index_k, buffers->index_keys}};
    mr_cpu_project(cpu, cpu->input, rows, projections, MR_COUNT(projections));
    mr_cpu_each_row(cpu, prepare_row);
    if (weights->sparse)
        mr_cpu_index(cpu);
    mr_thread_pool_run(cpu->pool, rows * cpu->dims.kv_heads * groups_per_kv_head(&cpu->dims), attend_group,
                       cpu);
    mr_cpu_project(cpu, buffers->heads, rows, &(mr_cpu_projection){&weights->out, cpu->output}, 1);
}

void mr_cpu_store_kv(mr_cpu *cpu) {
    const mr_attention *weights = &cpu->layer->attention;
    mr_cpu_projection projections[] = {{&weights->k, cpu->attention.keys},
                                       {&weights->v, cpu->attention.values}};
    mr_cpu_project(cpu, cpu->input, cpu->batch->rows, projections, MR_COUNT(projections));
    mr_cpu_each_row(cpu, store_row);
}
