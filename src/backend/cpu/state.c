#include "backend/cpu/state.h"

#include <stdlib.h>
#include <string.h>

static void lay_out(mr_cpu_state *state, const mr_dims *dims, mr_type cache_type) {
    mr_arena *arena = &state->arena;
    size_t past = MR_CONV_TAPS - 1;
    state->delta = mr_arena_floats(arena, (size_t)dims->delta_layers * dims->value_heads, MR_DELTA_STATE);
    state->delta_history = mr_arena_floats(arena, dims->delta_layers * past, mr_delta_channels(dims));
    state->ngram_history = mr_arena_floats(arena, past * MR_NGRAM * MR_STREAMS, dims->width);
    state->open_blocks = mr_arena_floats(arena, dims->attention_layers, MR_INDEX_HEAD);

    state->head_bytes = mr_type_bytes(cache_type, MR_HEAD);
    state->layer_bytes = sizeof(float[MR_PAGE_BLOCKS][MR_INDEX_HEAD]) +
                         (size_t)dims->kv_heads * 2 * MR_PAGE_TOKENS * state->head_bytes;
    state->page_bytes = dims->attention_layers * state->layer_bytes;
}

void mr_cpu_state_measure(const mr_dims *dims, mr_type cache_type, mr_cpu_needs *needs) {
    mr_cpu_state state = {0};
    lay_out(&state, dims, cache_type);
    needs->sequence_base = mr_arena_footprint(&state.arena) + state.page_bytes; /* the last is part empty */
    needs->sequence_per_token = state.page_bytes / MR_PAGE_TOKENS;
}

moraine_status mr_cpu_state_new(const mr_dims *dims, mr_type cache_type, mr_state **state,
                                moraine_error *error) {
    *state = NULL;
    mr_cpu_state *made = calloc(1, sizeof *made);
    if (made)
        lay_out(made, dims, cache_type);
    if (!made || !mr_arena_allocate(&made->arena)) {
        free(made);
        return mr_fail_memory(error, "a sequence's state");
    }
    lay_out(made, dims, cache_type);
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
    mr_arena_free(&state->arena);
    free(state);
}

void mr_cpu_state_clear(mr_backend *backend, mr_state *base) {
    (void)backend;
    mr_cpu_state *state = (mr_cpu_state *)base;
    release_cache(state);
    memset(state->arena.memory, 0, state->arena.size);
}

moraine_status mr_cpu_state_reserve(mr_backend *backend, mr_state *base, uint32_t tokens,
                                    moraine_error *error) {
    (void)backend;
    mr_cpu_state *state = (mr_cpu_state *)base;
    if (tokens <= base->capacity)
        return MORAINE_OK;
    size_t held = mr_divide_up(base->capacity, MR_PAGE_TOKENS);
    size_t wanted = mr_divide_up(tokens, MR_PAGE_TOKENS);
    uint8_t **pages = (uint8_t **)realloc((void *)state->pages, wanted * sizeof *pages);
    if (!pages)
        return mr_fail_memory(error, "the K/V cache");
    state->pages = pages;

    for (size_t page = held; page < wanted; page++) {
        pages[page] = malloc(MR_MAX(state->page_bytes, 1));
        if (!pages[page]) {
            free_pages(state, held, page);
            return mr_fail(error, MORAINE_ERROR_MEMORY,
                           "out of RAM for the K/V cache of %u tokens (%.0f MiB): use a shorter context",
                           tokens, (double)(wanted * state->page_bytes) / MR_MIB);
        }
    }
    base->capacity = (uint32_t)MR_MIN(wanted * MR_PAGE_TOKENS, UINT32_MAX);
    return MORAINE_OK;
}
