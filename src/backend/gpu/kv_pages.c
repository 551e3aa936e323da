/* A sequence's pages of K/V. Kernels read and write a page wherever its table says, in VRAM or in pinned RAM,
 * so where it lies changes only the speed. */
#include "backend/gpu/pass.h"

#include <string.h>

static uint32_t frame_for(const mr_gpu *gpu, uint32_t page) {
    return page && gpu->state.max_vram_pages ? 1 + (page - 1) % (gpu->state.max_vram_pages - 1) : page;
}

mr_address mr_gpu_vram_page_of(const mr_gpu *gpu, const mr_gpu_state *state, uint32_t page) {
    const mr_gpu_page *holder = &state->pages[frame_for(gpu, page)];
    return holder->occupant == page ? holder->vram_page : 0;
}

void mr_gpu_publish_page(mr_gpu *gpu, const mr_gpu_state *state, uint32_t page) {
    mr_address frame = mr_gpu_vram_page_of(gpu, state, page);
    mr_k_store entry = {state->address + page * sizeof(mr_address),
                        frame ? frame : state->pages[page].host_page.mapped};
    MR_LAUNCH(gpu, store_word, "page table", 1, 1, 0, entry);
}

/* ---- Homes in RAM. Pinning is slow and unpinning stalls the GPU, so they are kept for the next sequence. */

static mr_host_page take_spare(mr_gpu *gpu) {
    mr_host_page page = gpu->spare;
    memcpy(&gpu->spare, page.host, sizeof gpu->spare);
    return page;
}

static void add_spare(mr_gpu *gpu, mr_host_page *home) {
    if (!home->host)
        return;
    memcpy(home->host, &gpu->spare, sizeof gpu->spare);
    gpu->spare = *home;
    *home = (mr_host_page){0};
}

static moraine_status find_home(mr_gpu *gpu, mr_host_page *home, moraine_error *error) {
    if (gpu->spare.host) {
        *home = take_spare(gpu);
        return MORAINE_OK;
    }
    void *host = NULL;
    MR_TRY(mr_device_alloc_host(gpu->device, gpu->state.page_kv_bytes, "a longer context", &host,
                                &home->mapped, error));
    home->host = host;
    gpu->homes++;
    return MORAINE_OK;
}

uint64_t mr_gpu_host_kv_bytes(const mr_gpu *gpu) {
    return (uint64_t)gpu->homes * gpu->state.page_kv_bytes;
}

void mr_gpu_free_host_pages(mr_gpu *gpu) {
    for (; gpu->spare.host; gpu->homes--)
        mr_device_free_host(gpu->device, take_spare(gpu).host);
}

/* ---- Growing and shrinking ---- */

void mr_gpu_drop_pages(mr_gpu *gpu, mr_gpu_state *state, uint32_t kept) {
    mr_gpu_pool_free_of(gpu, state, kept); /* which leaves the GPU idle */
    for (uint32_t page = kept; page < state->common.capacity / MR_K_PAGE; page++)
        add_spare(gpu, &state->pages[page].host_page);
    state->common.capacity = kept * MR_K_PAGE;
}

void mr_gpu_state_shrink(mr_backend *backend, mr_state *state, uint32_t capacity) {
    mr_gpu_drop_pages((mr_gpu *)backend, (mr_gpu_state *)state, capacity / MR_K_PAGE);
}

static moraine_status add_page(mr_gpu *gpu, mr_gpu_state *state, moraine_error *error) {
    const uint32_t page = state->common.capacity / MR_K_PAGE;
    state->common.capacity += MR_K_PAGE;
    state->pages[page].occupant = page;
    if (frame_for(gpu, page) == page)
        MR_TRY(mr_gpu_pool_alloc_for(gpu, state, page, error));
    if (gpu->state.max_vram_pages && page > 0)
        MR_TRY(find_home(gpu, &state->pages[page].host_page, error));
    mr_gpu_publish_page(gpu, state, page);
    return MORAINE_OK;
}

moraine_status mr_gpu_state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    if (tokens > gpu->max_context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "%u tokens do not fit a context of %u: raise --max-context", tokens, gpu->max_context);
    const uint32_t held = state->capacity / MR_K_PAGE;
    moraine_status status = MORAINE_OK;
    while (state->capacity < tokens && status == MORAINE_OK)
        status = add_page(gpu, (mr_gpu_state *)state, error);
    if (status != MORAINE_OK)
        mr_gpu_drop_pages(gpu, (mr_gpu_state *)state, held);
    return status;
}

/* ---- Between RAM and VRAM ---- */

void mr_gpu_swap_in_pages(mr_gpu *gpu, const mr_segment *segment) {
    mr_gpu_state *state = (mr_gpu_state *)segment->state;
    const uint32_t frames = gpu->state.max_vram_pages,
                   end = mr_blocks(segment->position + segment->rows, MR_K_PAGE);
    if (!frames)
        return;
    for (uint32_t page = end > frames ? end - frames + 1 : 1; page < end; page++) {
        mr_gpu_page *holder = &state->pages[frame_for(gpu, page)];
        const uint32_t tenant = holder->occupant;
        /* Page `end` is there if drafts have reached it, as they soon will again. */
        if (tenant == page || (tenant == end && page + 1 < end))
            continue;
        mr_stream_download(gpu->stream, state->pages[tenant].host_page.host, holder->vram_page,
                           gpu->state.page_kv_bytes);
        if (page * MR_K_PAGE < segment->position)
            mr_stream_upload(gpu->stream, holder->vram_page, state->pages[page].host_page.host,
                             gpu->state.page_kv_bytes);
        holder->occupant = page;
        mr_gpu_publish_page(gpu, state, tenant);
        mr_gpu_publish_page(gpu, state, page);
    }
}

uint64_t mr_gpu_staged_kv_bytes(const mr_gpu *gpu, const mr_segment *segment) {
    const uint32_t end = segment->position + segment->rows, pages = mr_blocks(end, MR_K_PAGE);
    const bool pays = gpu->state.max_vram_pages && pages > gpu->state.max_vram_pages &&
                      mr_tokens_read(gpu->dims, segment->rows) >= end;
    return pays ? (uint64_t)pages * gpu->state.layer_kv_bytes : 0;
}
