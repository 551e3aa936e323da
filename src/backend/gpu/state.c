/* A sequence's state: a fixed part and pages of K/V, all borrowed from the pool. */
#include "backend/gpu/pass.h"

#include <stdlib.h>

static void start_afresh(mr_gpu *gpu, mr_gpu_state *state) {
    mr_stream_zero(gpu->stream, state->address, gpu->state.block_keys);
    state->side = state->accepted = state->dropped = 0;
}

moraine_status mr_gpu_state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *created =
        calloc(1, sizeof *created + mr_blocks(gpu->max_context, MR_K_PAGE) * sizeof(mr_gpu_page));
    if (!created)
        return mr_fail_memory(error, "a sequence");
    moraine_status status = mr_gpu_pool_alloc_for(gpu, created, MR_FIXED_PART, error);
    if (status != MORAINE_OK) {
        free(created);
        return status;
    }
    start_afresh(gpu, created);
    *state = &created->common;
    return MORAINE_OK;
}

void mr_gpu_state_free(mr_backend *backend, mr_state *state) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    mr_gpu_pool_free_of(gpu, own, MR_FIXED_PART); /* all at once, so that others move only once */
    mr_gpu_drop_pages(gpu, own, 0);
    free(own);
}

void mr_gpu_state_clear(mr_backend *backend, mr_state *state) {
    mr_gpu_drop_pages((mr_gpu *)backend, (mr_gpu_state *)state, 0);
    start_afresh((mr_gpu *)backend, (mr_gpu_state *)state);
}

void mr_gpu_state_keep(mr_backend *backend, mr_state *state, uint32_t rows) {
    (void)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    rows = MR_MIN(rows, own->dropped);
    own->accepted = (uint8_t)(own->accepted + rows);
    own->dropped = (uint8_t)(own->dropped - rows);
}

void mr_gpu_apply_accepted(mr_gpu *gpu, mr_gpu_state *state) {
    const uint32_t heads = gpu->dims->delta_layers * gpu->dims->value_heads;
    mr_k_delta_replay replay = {state->address + gpu->state.matrices, state->address + gpu->state.updates,
                                state->accepted};
    if (state->accepted && heads)
        MR_LAUNCH(gpu, delta_replay, "DeltaNet replay", heads, 1, 0, replay);
    state->accepted = 0;
}
