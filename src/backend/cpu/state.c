/* Lays out, grows and clears a sequence's state, and commits its accepted speculative rows. */
#include "backend/cpu/state.h"

#include <stdlib.h>
#include <string.h>

static size_t ngram_channels(const mr_dims *dims) {
    return dims->ngram_heads ? (size_t)MR_HC_STREAMS * dims->hidden_size : 0;
}

static void lay_out(mr_cpu_state *state, const mr_dims *dims, mr_cpu_kv_type type) {
    mr_cpu_arena *arena = &state->arena;
    size_t layers = dims->delta_layers, channels = mr_delta_channels(dims);
    size_t wide = (size_t)dims->hc_count * dims->hidden_size,
           index_keys = (size_t)dims->attention_layers * MR_INDEX_HEAD;
    state->delta = mr_cpu_arena_floats(arena, layers * dims->value_heads, MR_DELTA_STATE);
    state->delta_history = mr_cpu_arena_floats(arena, layers * MR_DELTA_RING, channels);
    state->ngram_history = mr_cpu_arena_floats(arena, MR_NGRAM_RING, ngram_channels(dims));
    state->open_blocks = mr_cpu_arena_floats(arena, 1, index_keys);
    state->streams = mr_cpu_arena_floats(arena, dims->mtp_layers, wide);
    state->checkpoint_bytes = arena->used;

    mr_speculative_rows *kept = &state->speculative;
    kept->projected = mr_cpu_arena_floats(arena, layers * MR_SPECULATIVE_ROWS, channels);
    kept->ngram = mr_cpu_arena_floats(arena, MR_SPECULATIVE_ROWS, ngram_channels(dims));
    kept->open_blocks = mr_cpu_arena_floats(arena, MR_SPECULATIVE_ROWS, index_keys);
    kept->streams = mr_cpu_arena_floats(arena, MR_SPECULATIVE_ROWS, dims->mtp_layers * wide);
    kept->convolved = mr_cpu_arena_floats(arena, layers * MR_SPECULATIVE_ROWS, channels);
    kept->alpha = mr_cpu_arena_floats(arena, layers * MR_SPECULATIVE_ROWS, dims->value_heads);
    kept->beta = mr_cpu_arena_floats(arena, layers * MR_SPECULATIVE_ROWS, dims->value_heads);
    state->draft_streams = mr_cpu_arena_floats(arena, dims->mtp_layers, wide);

    state->head_bytes = mr_head_bytes(type);
    state->heads_bytes = (size_t)dims->kv_heads * 2 * MR_PAGE_TOKENS * state->head_bytes;
    state->layer_bytes =
        state->heads_bytes + (dims->index_heads ? sizeof(float[MR_PAGE_BLOCKS][MR_INDEX_HEAD]) : 0);
    state->page_bytes = dims->attention_layers * state->layer_bytes + dims->mtp_layers * state->heads_bytes;
}

void mr_cpu_state_measure(const mr_dims *dims, mr_cpu_kv_type type, mr_cpu_needs *needs) {
    mr_cpu_state state = {0};
    lay_out(&state, dims, type);
    needs->sequence_base =
        mr_cpu_arena_footprint(&state.arena) + state.page_bytes; /* the last is part empty */
    needs->sequence_per_token = state.page_bytes / MR_PAGE_TOKENS;
    needs->checkpoint_bytes = state.checkpoint_bytes;
    needs->page_bytes = state.page_bytes;
}

moraine_status mr_cpu_state_new(const mr_dims *dims, mr_cpu_kv_type type, mr_state **state,
                                moraine_error *error) {
    *state = NULL;
    mr_cpu_state *made = calloc(1, sizeof *made);
    if (made)
        lay_out(made, dims, type);
    if (!made || !mr_cpu_arena_allocate(&made->arena)) {
        free(made);
        return mr_fail_memory(error, "a sequence's state");
    }
    lay_out(made, dims, type);
    *state = &made->base;
    return MORAINE_OK;
}

static void free_pages(mr_cpu_state *state, size_t first, size_t end) {
    for (size_t page = first; page < end; page++)
        free(state->pages[page]);
}

static void release_cache(mr_cpu_state *state) {
    free_pages(state, 0, mr_divide_up(state->base.capacity, MR_PAGE_TOKENS));
    free((void *)state->pages);
    state->pages = NULL;
    state->base.capacity = 0;
}

void mr_cpu_state_free(mr_backend *backend, mr_state *base) {
    (void)backend;
    mr_cpu_state *state = (mr_cpu_state *)base;
    if (!state)
        return;
    release_cache(state);
    mr_cpu_arena_free(&state->arena);
    free(state);
}

void mr_cpu_state_clear(mr_backend *backend, mr_state *base) {
    (void)backend;
    mr_cpu_state *state = (mr_cpu_state *)base;
    release_cache(state);
    memset(state->arena.memory, 0, state->checkpoint_bytes);
    state->speculative.count = state->speculative.to_replay = 0;
}

moraine_status mr_cpu_state_reserve(mr_backend *backend, mr_state *base, uint32_t tokens,
                                    moraine_error *error) {
    (void)backend;
    mr_cpu_state *state = (mr_cpu_state *)base;
    if (tokens <= base->capacity)
        return MORAINE_OK;
    size_t have = mr_divide_up(base->capacity, MR_PAGE_TOKENS);
    size_t wanted = mr_divide_up(tokens, MR_PAGE_TOKENS);
    uint8_t **pages = (uint8_t **)realloc((void *)state->pages, wanted * sizeof *pages);
    if (!pages)
        return mr_fail_memory(error, "the KV cache");
    state->pages = pages;

    for (size_t page = have; page < wanted; page++) {
        pages[page] = calloc(1, MR_MAX(state->page_bytes, 1)); /* a saved page must show no stale memory */
        if (!pages[page]) {
            free_pages(state, have, page);
            return mr_fail(error, MORAINE_ERROR_MEMORY,
                           "out of RAM for the KV cache of %u tokens (%.0f MiB): use a shorter context",
                           tokens, (double)(wanted * state->page_bytes) / MR_MIB);
        }
    }
    base->capacity = (uint32_t)MR_MIN(wanted * MR_PAGE_TOKENS, UINT32_MAX);
    return MORAINE_OK;
}

void mr_ring_write(float *ring, uint32_t ring_rows, size_t channels, uint32_t position, const float *rows,
                   uint32_t count) {
    for (uint32_t i = count - MR_MIN(count, ring_rows); i < count; i++)
        memcpy(ring + (position + i) % ring_rows * channels, rows + i * channels, channels * sizeof *rows);
}

/* Keys and values need nothing: those of rejected rows lie past the sequence's end. */
void mr_cpu_state_accept(mr_backend *backend, mr_state *base, uint32_t rows) {
    const mr_dims *dims = &backend->weights->dims;
    mr_cpu_state *state = (mr_cpu_state *)base;
    mr_speculative_rows *kept = &state->speculative;
    rows = MR_MIN(rows, kept->count);
    kept->count = 0;
    if (rows == 0)
        return;

    size_t channels = mr_delta_channels(dims), wide = (size_t)dims->hc_count * dims->hidden_size;
    size_t index_keys = (size_t)dims->attention_layers * MR_INDEX_HEAD;
    for (size_t layer = 0; layer < dims->delta_layers; layer++)
        mr_ring_write(state->delta_history + layer * MR_DELTA_RING * channels, MR_DELTA_RING, channels,
                      kept->position, kept->projected + layer * MR_SPECULATIVE_ROWS * channels, rows);
    mr_ring_write(state->ngram_history, MR_NGRAM_RING, ngram_channels(dims), kept->position, kept->ngram,
                  rows);
    memcpy(state->open_blocks, kept->open_blocks + (rows - 1) * index_keys, index_keys * sizeof(float));
    if (dims->mtp_layers)
        memcpy(state->streams, kept->streams + (rows - 1) * wide, wide * sizeof(float));
    kept->to_replay = rows;
}
