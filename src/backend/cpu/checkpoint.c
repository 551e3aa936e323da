/* Saves and loads a state's checkpoint and its KV pages, as copies of the state's own bytes. */
#include "backend/cpu/pass.h"

#include <string.h>

enum { VERSION = 1 }; /* of what state.c lays out, and of the kernels' order within a DeltaNet state */

mr_saved_format mr_cpu_saved_format(const mr_dims *dims, mr_cpu_level level, mr_cpu_kv_type type) {
    mr_cpu_needs needs;
    mr_cpu_state_measure(dims, type, &needs);
    return (mr_saved_format){.checkpoint_bytes = needs.checkpoint_bytes,
                             .page_bytes = needs.page_bytes,
                             .layout = 'C' << 24 | VERSION << 16 | level << 8 | type << 4 | dims->mtp_layers};
}

moraine_status mr_cpu_checkpoint_save(mr_backend *backend, mr_state *base, void *to, moraine_error *error) {
    (void)error;
    mr_cpu_state *state = (mr_cpu_state *)base;
    mr_cpu_delta_replay((mr_cpu *)backend, state);
    memcpy(to, state->arena.memory, state->checkpoint_bytes);
    return MORAINE_OK;
}

moraine_status mr_cpu_checkpoint_load(mr_backend *backend, mr_state *base, const void *from,
                                      moraine_error *error) {
    (void)backend;
    (void)error;
    mr_cpu_state *state = (mr_cpu_state *)base;
    memcpy(state->arena.memory, from, state->checkpoint_bytes);
    state->speculative.count = state->speculative.to_replay = 0;
    return MORAINE_OK;
}

static moraine_status check_page(const mr_state *state, uint32_t page, moraine_error *error) {
    if (page >= mr_divide_up(state->capacity, MR_PAGE_TOKENS))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "page %u lies beyond the %u tokens reserved", page,
                       state->capacity);
    return MORAINE_OK;
}

moraine_status mr_cpu_page_save(mr_backend *backend, mr_state *base, uint32_t page, void *to,
                                moraine_error *error) {
    MR_TRY(check_page(base, page, error));
    memcpy(to, ((mr_cpu_state *)base)->pages[page], backend->saved.page_bytes);
    return MORAINE_OK;
}

moraine_status mr_cpu_page_load(mr_backend *backend, mr_state *base, uint32_t page, const void *from,
                                moraine_error *error) {
    MR_TRY(check_page(base, page, error));
    memcpy(((mr_cpu_state *)base)->pages[page], from, backend->saved.page_bytes);
    return MORAINE_OK;
}
