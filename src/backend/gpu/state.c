/* A sequence's state: a fixed part and pages of K/V, all borrowed from the pool. */
#include "backend/gpu/pass.h"

#include <stdlib.h>

/* Whoever gets the pages next may use another stream, so this one must have finished with them. */
static void drop_pages(mr_gpu *gpu, mr_gpu_state *state, uint32_t kept, uint32_t held) {
    mr_stream_sync(gpu->stream);
    while (held > kept)
        mr_gpu_give_back(gpu, state->pages[--held]);
    state->common.capacity = kept * MR_K_PAGE;
}

moraine_status mr_gpu_state_new(mr_backend *backend, mr_state **state, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *created =
        calloc(1, sizeof *created + mr_blocks(gpu->max_context, MR_K_PAGE) * sizeof(mr_address));
    if (!created)
        return mr_fail_memory(error, "a sequence");
    moraine_status status = mr_gpu_borrow(gpu, gpu->state.bytes, "a sequence", &created->address, error);
    if (status != MORAINE_OK) {
        free(created);
        return status;
    }
    *state = &created->common;
    mr_gpu_state_clear(backend, *state);
    return MORAINE_OK;
}

void mr_gpu_state_free(mr_backend *backend, mr_state *state) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    drop_pages(gpu, own, 0, state->capacity / MR_K_PAGE);
    mr_gpu_give_back(gpu, own->address);
    free(own);
}

void mr_gpu_state_clear(mr_backend *backend, mr_state *state) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    drop_pages(gpu, own, 0, state->capacity / MR_K_PAGE);
    mr_stream_zero(gpu->stream, own->address, gpu->state.bytes);
}

moraine_status mr_gpu_state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    if (tokens > gpu->max_context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "%u tokens do not fit a context of %u: raise --max-context", tokens, gpu->max_context);
    const uint32_t held = state->capacity / MR_K_PAGE;
    for (uint32_t page = held; page * MR_K_PAGE < tokens; page++) {
        moraine_status status =
            mr_gpu_borrow(gpu, gpu->state.page_bytes, "a longer context", &own->pages[page], error);
        if (status != MORAINE_OK) {
            drop_pages(gpu, own, held, page);
            return status;
        }
        mr_k_store entry = {own->address + page * sizeof(mr_address), own->pages[page]};
        MR_LAUNCH(gpu, store_word, "page table", 1, 1, 0, entry);
        state->capacity += MR_K_PAGE;
    }
    return MORAINE_OK;
}
