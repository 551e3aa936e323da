/* The CPU back end as an mr_backend: its memory, its passes and its taps. */
#include "backend/cpu/pass.h"

#include <stdlib.h>
#include <string.h>

/* ---- Memory ---- */

/* The most values in an input of any matmul. */
static uint32_t widest_input(const mr_dims *dims) {
    uint32_t widths[] = {dims->hc_count * dims->hidden_size,
                         2 * dims->hidden_size,
                         dims->hc_rank,
                         dims->heads * MR_HEAD,
                         dims->value_heads * MR_DELTA_HEAD,
                         dims->ngram_heads * dims->ngram_width,
                         dims->shared_width};
    uint32_t widest = MR_HEAD;
    for (size_t i = 0; i < MR_COUNT(widths); i++)
        widest = MR_MAX(widest, widths[i]);
    return widest;
}

static void lay_out_operations(mr_cpu *cpu, uint32_t threads) {
    const mr_dims *dims = &cpu->dims;
    mr_cpu_arena *arena = &cpu->arena;
    size_t start = arena->used;
    size_t rows = cpu->max_rows;
    size_t picks = rows * dims->experts_used;
    size_t wide = (size_t)dims->hc_count * dims->hidden_size;

    cpu->hc.normed = mr_cpu_arena_floats(arena, rows, wide);
    cpu->hc.low = mr_cpu_arena_floats(arena, rows, dims->hc_rank);
    cpu->hc.gates = mr_cpu_arena_floats(arena, rows, wide);
    cpu->hc.logits = mr_cpu_arena_floats(arena, MR_MIN(rows, MR_LOGIT_ROWS), dims->vocabulary);

    arena->used = start;
    cpu->ngram.rows = mr_cpu_arena_floats(arena, rows * dims->ngram_heads, dims->ngram_width);
    cpu->ngram.keys = mr_cpu_arena_floats(arena, rows, wide);
    cpu->ngram.values = mr_cpu_arena_floats(arena, rows, dims->hidden_size);
    cpu->ngram.gated = mr_cpu_arena_floats(arena, rows, wide);
    cpu->ngram.normed = mr_cpu_arena_floats(arena, rows, wide);

    arena->used = start;
    cpu->delta.projected = mr_cpu_arena_floats(arena, rows, mr_delta_channels(dims));
    cpu->delta.convolved = mr_cpu_arena_floats(arena, rows, mr_delta_channels(dims));
    cpu->delta.gates = mr_cpu_arena_floats(arena, rows * dims->value_heads, MR_DELTA_HEAD);
    cpu->delta.alpha = mr_cpu_arena_floats(arena, rows, dims->value_heads);
    cpu->delta.beta = mr_cpu_arena_floats(arena, rows, dims->value_heads);
    cpu->delta.heads = mr_cpu_arena_floats(arena, rows * dims->value_heads, MR_DELTA_HEAD);

    arena->used = start;
    cpu->attention.queries = mr_cpu_arena_floats(arena, rows * dims->heads * 2, MR_HEAD);
    cpu->attention.keys = mr_cpu_arena_floats(arena, rows * dims->kv_heads, MR_HEAD);
    cpu->attention.values = mr_cpu_arena_floats(arena, rows * dims->kv_heads, MR_HEAD);
    cpu->attention.index_queries = mr_cpu_arena_floats(arena, rows * dims->index_heads, MR_INDEX_HEAD);
    cpu->attention.index_keys = mr_cpu_arena_floats(arena, rows, MR_INDEX_HEAD);
    cpu->attention.heads = mr_cpu_arena_floats(arena, rows * dims->heads, MR_HEAD);
    cpu->attention.heaps = mr_cpu_arena_take(arena, mr_cpu_heaps(cpu->max_rows, threads) * dims->index_blocks,
                                             sizeof(mr_scored_block));

    arena->used = start;
    const uint32_t max_experts = mr_experts_in(dims, dims->layers);
    cpu->moe.scores = mr_cpu_arena_floats(arena, rows, max_experts);
    cpu->moe.shared_score = mr_cpu_arena_floats(arena, rows, 1);
    cpu->moe.shared_gate = mr_cpu_arena_floats(arena, rows, dims->shared_width);
    cpu->moe.shared_up = mr_cpu_arena_floats(arena, rows, dims->shared_width);
    cpu->moe.tasks = mr_cpu_arena_take(arena, max_experts, sizeof(mr_expert_task));
    cpu->moe.pick_rows = mr_cpu_arena_take(arena, picks, sizeof(uint32_t));
    cpu->moe.picks = mr_cpu_arena_take(arena, picks, sizeof(uint32_t));
    cpu->moe.pick_out = mr_cpu_arena_floats(arena, picks, dims->hidden_size);

    arena->used = start;
    cpu->pairs = mr_cpu_arena_floats(arena, rows * dims->mtp_layers, 2 * wide);
}

static void lay_out(mr_cpu *cpu, mr_cpu_level level, uint32_t threads) {
    const mr_dims *dims = &cpu->dims;
    mr_cpu_arena *arena = &cpu->arena;
    size_t rows = cpu->max_rows;
    cpu->row_info = mr_cpu_arena_take(arena, rows, sizeof(mr_cpu_row));
    cpu->streams = mr_cpu_arena_floats(arena, rows * dims->hc_count, dims->hidden_size);
    cpu->input = mr_cpu_arena_floats(arena, rows, dims->hidden_size);
    cpu->inject = mr_cpu_arena_floats(arena, rows, dims->hc_count);
    cpu->output = mr_cpu_arena_floats(arena, rows, dims->hidden_size);
    cpu->experts = mr_cpu_arena_take(arena, rows * dims->experts_used, sizeof(uint32_t));
    cpu->expert_weights = mr_cpu_arena_floats(arena, rows, dims->experts_used);
    cpu->blocks = mr_cpu_arena_take(arena, rows * dims->index_blocks, sizeof(uint32_t));

    uint32_t widest = widest_input(dims);
    for (mr_input_format format = MR_INPUT_Q8_QUADS; level != MR_CPU_REFERENCE && format < MR_INPUT_FORMATS;
         format++) {
        size_t pairs =
            (size_t)dims->mtp_layers * dims->hc_count * mr_input_bytes(format, 2 * dims->hidden_size);
        cpu->packed[format] = mr_cpu_arena_take(arena, rows, MR_MAX(mr_input_bytes(format, widest), pairs));
    }
    cpu->scratch_bytes = MR_MAX(mr_matmul_scratch_bytes(widest), sizeof(float[MR_DELTA_STATE]));
    cpu->scratch = mr_cpu_arena_take(arena, threads, cpu->scratch_bytes);
    cpu->draft_head.data = mr_cpu_arena_take(arena, cpu->draft_head.rows, cpu->draft_head.row_bytes);
    lay_out_operations(cpu, threads);
}

mr_cpu_needs mr_cpu_measure(const mr_weights *weights, mr_cpu_level level, moraine_kv kv, uint32_t threads,
                            uint32_t max_rows) {
    mr_cpu cpu = {.dims = weights->dims, .max_rows = max_rows, .draft_head = mr_draft_head(weights)};
    lay_out(&cpu, level, threads);
    mr_cpu_needs needs = {.work = sizeof cpu + mr_cpu_arena_footprint(&cpu.arena) +
                                  mr_cpu_experts_measure(weights, threads, max_rows * cpu.dims.experts_used)};
    mr_cpu_state_measure(&cpu.dims, mr_cpu_kv_type_for(level, kv), &needs);
    return needs;
}

static void free_backend(mr_backend *backend) {
    mr_cpu *cpu = (mr_cpu *)backend;
    if (!cpu)
        return;
    mr_cpu_experts_free(cpu->routed);
    mr_cpu_arena_free(&cpu->arena);
    free(cpu);
}

static moraine_status state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    const mr_cpu *cpu = (mr_cpu *)backend;
    return mr_cpu_state_new(&cpu->dims, cpu->kv_type, state, error);
}

/* ---- Passes ---- */

static moraine_status begin(mr_backend *backend, const mr_batch *batch, bool *replayed,
                            moraine_error *error) {
    mr_cpu *cpu = (mr_cpu *)backend;
    if (replayed)
        *replayed = false;
    if (batch->rows > cpu->max_rows)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a pass of %u rows exceeds the batch size of %u",
                       batch->rows, cpu->max_rows);
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        const mr_segment *segment = &batch->segments[i];
        if ((uint64_t)segment->position + segment->rows > segment->state->capacity)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%u rows after %u tokens exceed the %u reserved",
                           segment->rows, segment->position, segment->state->capacity);
        for (uint32_t depth = 0; depth < segment->rows; depth++)
            cpu->row_info[segment->first_row + depth] =
                (mr_cpu_row){segment, (mr_cpu_state *)segment->state, segment->position + depth, depth};
    }
    cpu->batch = batch;
    cpu->experts_given = false;
    mr_thread_pool_wake(cpu->pool);
    return MORAINE_OK;
}

/* The pass has replayed the rows that were accepted before it, and keeps its own speculative rows in their
 * place. */
static void note_speculative_rows(const mr_batch *batch) {
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        const mr_segment *segment = &batch->segments[i];
        mr_speculative_rows *kept = &((mr_cpu_state *)segment->state)->speculative;
        kept->position = segment->position + mr_committed_rows(segment);
        kept->count = segment->speculative;
        kept->to_replay = 0;
    }
}

static moraine_status end(mr_backend *backend, moraine_error *error) {
    (void)error;
    mr_cpu *cpu = (mr_cpu *)backend;
    if (cpu->batch->draft)
        mr_cpu_keep_draft_streams(cpu);
    else
        note_speculative_rows(cpu->batch);
    cpu->batch = NULL;
    return MORAINE_OK;
}

static void note_time(mr_backend *backend, const char *name, double start) {
    if (backend->profile)
        mr_profile_add(backend->profile, name, mr_seconds() - start);
}

static void run_timed(mr_backend *backend, const char *name, void (*operation)(mr_cpu *)) {
    double start = mr_seconds();
    operation((mr_cpu *)backend);
    note_time(backend, name, start);
}

/* An attention, DeltaNet or MoE block, and then hc_post. */
static void run_block(mr_backend *backend, uint32_t layer, const char *name, void (*operation)(mr_cpu *)) {
    ((mr_cpu *)backend)->layer = &backend->weights->layers[layer];
    run_timed(backend, name, operation);
    run_timed(backend, "hc_post", mr_cpu_hc_post);
}

static void embed(mr_backend *backend) {
    run_timed(backend, "embed", mr_cpu_embed);
}

static void ngram(mr_backend *backend) {
    run_timed(backend, "ngram", mr_cpu_ngram);
}

static void hc_pre(mr_backend *backend, uint32_t layer, mr_hc_role role) {
    const mr_layer *weights = &backend->weights->layers[layer];
    double start = mr_seconds();
    mr_cpu_hc_pre((mr_cpu *)backend, role == MR_BEFORE_MOE ? &weights->moe_hc : &weights->attention_hc);
    note_time(backend, "hc_pre", start);
}

static void delta(mr_backend *backend, uint32_t layer) {
    run_block(backend, layer, "delta", mr_cpu_delta);
}

static void attention(mr_backend *backend, uint32_t layer) {
    run_block(backend, layer, "attention", mr_cpu_attention);
}

static void moe(mr_backend *backend, uint32_t layer) {
    run_block(backend, layer, "moe", mr_cpu_moe);
}

static void steer(mr_backend *backend, uint32_t layer) {
    ((mr_cpu *)backend)->layer = &backend->weights->layers[layer];
    run_timed(backend, "steer", mr_cpu_steer);
}

static void logits(mr_backend *backend) {
    run_timed(backend, "logits", mr_cpu_logits);
}

static void mtp_input(mr_backend *backend) {
    run_timed(backend, "mtp_input", mr_cpu_mtp_input);
}

static void mtp_store_kv(mr_backend *backend) {
    ((mr_cpu *)backend)->layer = &backend->weights->layers[backend->weights->dims.layers];
    run_timed(backend, "mtp_store_kv", mr_cpu_store_kv);
}

/* ---- Taps ---- */

static void *find_tap(const mr_cpu *cpu, mr_tap tap, size_t *bytes) {
    const mr_dims *dims = &cpu->dims;
    const struct {
        void *values;
        uint32_t per_row;
    } taps[] = {
        [MR_TAP_STREAMS] = {cpu->streams, dims->hc_count * dims->hidden_size},
        [MR_TAP_INPUT] = {cpu->input, dims->hidden_size},
        [MR_TAP_INJECT] = {cpu->inject, dims->hc_count},
        [MR_TAP_EXPERTS] = {cpu->experts, dims->experts_used},
        [MR_TAP_EXPERT_WEIGHTS] = {cpu->expert_weights, dims->experts_used},
        [MR_TAP_BLOCKS] = {cpu->blocks, dims->index_blocks},
    };
    *bytes = sizeof(uint32_t) * cpu->batch->rows * taps[tap].per_row;
    return taps[tap].values;
}

static void get(mr_backend *backend, mr_tap tap, void *out) {
    size_t bytes = 0;
    const void *values = find_tap((mr_cpu *)backend, tap, &bytes);
    memcpy(out, values, bytes);
}

static void set(mr_backend *backend, mr_tap tap, const void *in) {
    mr_cpu *cpu = (mr_cpu *)backend;
    size_t bytes = 0;
    void *values = find_tap(cpu, tap, &bytes);
    memcpy(values, in, bytes);
    if (tap == MR_TAP_EXPERTS)
        cpu->experts_given = true;
}

static const mr_backend_ops operations = {
    .free = free_backend,
    .state_new = state_new,
    .state_free = mr_cpu_state_free,
    .state_clear = mr_cpu_state_clear,
    .state_reserve = mr_cpu_state_reserve,
    .state_accept = mr_cpu_state_accept,
    .checkpoint_save = mr_cpu_checkpoint_save,
    .checkpoint_load = mr_cpu_checkpoint_load,
    .page_save = mr_cpu_page_save,
    .page_load = mr_cpu_page_load,
    .begin = begin,
    .embed = embed,
    .ngram = ngram,
    .hc_pre = hc_pre,
    .delta = delta,
    .attention = attention,
    .moe = moe,
    .steer = steer,
    .logits = logits,
    .mtp_input = mtp_input,
    .mtp_store_kv = mtp_store_kv,
    .end = end,
    .get = get,
    .set = set,
};

static moraine_status set_up(mr_cpu *cpu, mr_cpu_level level, moraine_error *error) {
    MR_TRY(mr_cpu_kernels_init(&cpu->kernels, level, error));
    lay_out(cpu, level, mr_thread_pool_threads(cpu->pool));
    if (!mr_cpu_arena_allocate(&cpu->arena))
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "out of RAM for the activations of %u rows (%.0f MiB): lower --prefill", cpu->max_rows,
                       (double)cpu->arena.size / MR_MIB);
    lay_out(cpu, level, mr_thread_pool_threads(cpu->pool));
    MR_TRY(mr_draft_head_read(cpu->base.weights, 0, mr_matrix_bytes(&cpu->draft_head),
                              (uint8_t *)cpu->draft_head.data, error));
    return mr_cpu_experts_new(cpu->base.weights, level, cpu->pool, cpu->max_rows * cpu->dims.experts_used,
                              &cpu->routed, error);
}

moraine_status mr_cpu_new(const mr_weights *weights, mr_cpu_level level, moraine_kv kv, mr_thread_pool *pool,
                          uint32_t max_rows, mr_backend **backend, moraine_error *error) {
    *backend = NULL;
    mr_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return mr_fail_memory(error, "the CPU back end");
    mr_cpu_kv_type type = mr_cpu_kv_type_for(level, kv);
    *cpu = (mr_cpu){.base = {.ops = &operations,
                             .weights = weights,
                             .saved = mr_cpu_saved_format(&weights->dims, level, type)},
                    .dims = weights->dims,
                    .kv_type = type,
                    .pool = pool,
                    .draft_head = mr_draft_head(weights),
                    .max_rows = max_rows};
    moraine_status status = set_up(cpu, level, error);
    if (status == MORAINE_OK)
        *backend = &cpu->base;
    else
        free_backend(&cpu->base);
    return status;
}
