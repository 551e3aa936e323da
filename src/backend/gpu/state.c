/* The life of a sequence's state, and accepting its speculative rows. kv_pages.c manages its memory. */
#include "backend/gpu/ops.h"

#include <stdlib.h>

static void reset(mr_gpu *gpu, mr_gpu_state *state) {
    mr_stream_zero(gpu->stream, state->address, gpu->state.block_keys);
    state->side = state->accepted = state->rejected = 0;
}

moraine_status mr_gpu_state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *created =
        calloc(1, sizeof *created + mr_blocks(gpu->max_context, MR_K_PAGE) * sizeof(mr_gpu_page));
    if (!created)
        return mr_fail_memory(error, "a sequence");
    moraine_status status = mr_kv_alloc_state(&gpu->kv_pages, created, error);
    if (status != MORAINE_OK) {
        free(created);
        return status;
    }
    reset(gpu, created);
    *state = &created->common;
    return MORAINE_OK;
}

void mr_gpu_state_free(mr_backend *backend, mr_state *state) {
    mr_kv_free_state(&((mr_gpu *)backend)->kv_pages, (mr_gpu_state *)state);
    free(state);
}

void mr_gpu_state_clear(mr_backend *backend, mr_state *state) {
    mr_kv_truncate(&((mr_gpu *)backend)->kv_pages, (mr_gpu_state *)state, 0);
    reset((mr_gpu *)backend, (mr_gpu_state *)state);
}

moraine_status mr_gpu_state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (tokens > gpu->max_context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "%u tokens do not fit a context of %u: raise --max-context", tokens, gpu->max_context);
    return mr_kv_reserve(&gpu->kv_pages, (mr_gpu_state *)state, tokens, error);
}

void mr_gpu_state_shrink(mr_backend *backend, mr_state *state, uint32_t capacity) {
    mr_kv_truncate(&((mr_gpu *)backend)->kv_pages, (mr_gpu_state *)state, capacity / MR_K_PAGE);
}

/* Speculative rows count as rejected until this call. */
void mr_gpu_state_accept(mr_backend *backend, mr_state *state, uint32_t rows) {
    (void)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    rows = MR_MIN(rows, own->rejected);
    own->accepted = (uint8_t)(own->accepted + rows);
    own->rejected = (uint8_t)(own->rejected - rows);
}

void mr_gpu_apply_accepted(mr_gpu *gpu, mr_gpu_state *state) {
    const uint32_t heads = gpu->dims->delta_layers * gpu->dims->value_heads;
    mr_k_delta_replay a = {state->address + gpu->state.matrices, state->address + gpu->state.updates,
                           state->accepted};
    if (state->accepted && heads)
        MR_LAUNCH(&gpu->kernels, delta_replay, "DeltaNet replay", heads, 1, 0, a);
    state->accepted = 0;
}
