/* Allocating KV pages, keeping the page tables, and swapping pages between VRAM and RAM. */
#include "backend/gpu/kv_pages.h"

#include <assert.h>
#include <string.h>

/* In the pool, a VRAM page is tagged with its index, and the fixed part with this. */
#define FIXED_PART UINT32_MAX

static uint32_t page_count(const mr_gpu_state *state) {
    return state->common.capacity / MR_K_PAGE;
}

/* The index of the VRAM page that `page` uses. */
static uint32_t vram_index(const mr_kv_pages *kv, uint32_t page) {
    const uint32_t vram_pages = kv->layout->max_vram_pages;
    return page && vram_pages ? 1 + (page - 1) % (vram_pages - 1) : page;
}

static bool needs_host_page(const mr_kv_pages *kv, uint32_t page) {
    return kv->layout->max_vram_pages && page > 0;
}

#ifndef NDEBUG
/* Each VRAM page lies among the pool's sequence blocks, and holds a reserved page that maps to it. Just the
 * pages that can be swapped out have a host page. */
static bool is_consistent(const mr_kv_pages *kv, const mr_gpu_state *state) {
    const mr_address end = kv->pool->base + kv->pool->bytes, start = end - mr_vram_pool_owned_bytes(kv->pool);
    for (uint32_t i = 0; i < page_count(state); i++) {
        const mr_gpu_page *page = &state->pages[i];
        if ((page->host_page.host != NULL) != needs_host_page(kv, i))
            return false;
        if (vram_index(kv, i) == i &&
            (page->vram_page < start || page->vram_page + kv->layout->vram_page_bytes > end ||
             page->occupant >= page_count(state) || vram_index(kv, page->occupant) != i))
            return false;
    }
    return state->common.capacity % MR_K_PAGE == 0 && state->address >= start &&
           state->address + kv->layout->bytes <= end;
}
#endif

mr_address mr_kv_vram_address(const mr_kv_pages *kv, const mr_gpu_state *state, uint32_t page) {
    assert(page < page_count(state));
    const mr_gpu_page *holder = &state->pages[vram_index(kv, page)];
    return holder->occupant == page ? holder->vram_page : 0;
}

static void update_page_table(mr_kv_pages *kv, const mr_gpu_state *state, uint32_t page) {
    const mr_address vram = mr_kv_vram_address(kv, state, page);
    const mr_k_store entry = {state->address + page * sizeof(mr_address),
                              vram ? vram : state->pages[page].host_page.mapped};
    assert(entry.value);
    MR_LAUNCH(kv->kernels, store_word, "page table", 1, 1, 0, entry);
}

/* ---- Host pages. Pinning is slow and unpinning stalls the GPU, so they go on a free list. ---- */

static mr_host_page pop_host_page(mr_kv_pages *kv) {
    const mr_host_page page = kv->free_list;
    memcpy(&kv->free_list, page.host, sizeof kv->free_list);
    return page;
}

static void release_host_page(mr_kv_pages *kv, mr_host_page *page) {
    if (!page->host)
        return;
    memcpy(page->host, &kv->free_list, sizeof kv->free_list);
    kv->free_list = *page;
    *page = (mr_host_page){0};
}

static moraine_status alloc_host_page(mr_kv_pages *kv, mr_host_page *page, moraine_error *error) {
    assert(!page->host);
    if (kv->free_list.host) {
        *page = pop_host_page(kv);
        return MORAINE_OK;
    }
    void *host = NULL;
    MR_TRY(mr_device_alloc_host(kv->kernels->device, kv->layout->page_kv_bytes, "a longer context", &host,
                                &page->mapped, error));
    page->host = host;
    kv->host_page_count++;
    return MORAINE_OK;
}

void mr_kv_free_host_pages(mr_kv_pages *kv) {
    for (; kv->free_list.host; kv->host_page_count--) {
        assert(kv->host_page_count > 0);
        mr_device_free_host(kv->kernels->device, pop_host_page(kv).host);
    }
}

/* ---- Growing and shrinking ---- */

/* Follows a block of any sequence that the pool's compaction has moved. */
static void block_moved(void *kv, const mr_pool_block *block, mr_address address) {
    mr_gpu_state *state = block->owner;
    if (block->tag == FIXED_PART) {
        state->address = address;
        return;
    }
    state->pages[block->tag].vram_page = address;
    update_page_table(kv, state, state->pages[block->tag].occupant);
}

/* Frees the pages from `kept` on, and the state's further blocks up to `last_tag`. */
static void free_from(mr_kv_pages *kv, mr_gpu_state *state, uint32_t kept, uint32_t last_tag) {
    assert(kept <= page_count(state));
    /* This leaves the GPU idle, so no kernel still uses the host pages. */
    mr_vram_pool_free_owned(kv->pool, state, kept, last_tag, block_moved, kv);
    for (uint32_t page = kept; page < page_count(state); page++)
        release_host_page(kv, &state->pages[page].host_page);
    state->common.capacity = kept * MR_K_PAGE;
}

void mr_kv_truncate(mr_kv_pages *kv, mr_gpu_state *state, uint32_t kept) {
    free_from(kv, state, kept, FIXED_PART - 1);
    assert(is_consistent(kv, state));
}

void mr_kv_free_state(mr_kv_pages *kv, mr_gpu_state *state) {
    free_from(kv, state, 0, FIXED_PART);
}

moraine_status mr_kv_alloc_state(mr_kv_pages *kv, mr_gpu_state *state, moraine_error *error) {
    assert(kv->layout->bytes % kv->layout->vram_page_bytes == 0); /* as the pool's compaction needs */
    const mr_pool_block block = {.bytes = kv->layout->bytes, .owner = state, .tag = FIXED_PART};
    return mr_vram_pool_alloc(kv->pool, block, "a sequence", &state->address, error);
}

static moraine_status add_page(mr_kv_pages *kv, mr_gpu_state *state, moraine_error *error) {
    const uint32_t index = page_count(state);
    mr_gpu_page *page = &state->pages[index];
    state->common.capacity += MR_K_PAGE;
    page->occupant = index;
    if (vram_index(kv, index) == index) {
        const mr_pool_block block = {.bytes = kv->layout->vram_page_bytes, .owner = state, .tag = index};
        MR_TRY(mr_vram_pool_alloc(kv->pool, block, "a longer context", &page->vram_page, error));
    }
    if (needs_host_page(kv, index))
        MR_TRY(alloc_host_page(kv, &page->host_page, error));
    update_page_table(kv, state, index);
    return MORAINE_OK;
}

moraine_status mr_kv_reserve(mr_kv_pages *kv, mr_gpu_state *state, uint32_t tokens, moraine_error *error) {
    const uint32_t before = page_count(state);
    moraine_status status = MORAINE_OK;
    while (state->common.capacity < tokens && status == MORAINE_OK)
        status = add_page(kv, state, error);
    if (status != MORAINE_OK)
        mr_kv_truncate(kv, state, before);
    assert(is_consistent(kv, state));
    return status;
}

/* ---- KV offload ---- */

void mr_kv_swap_in(mr_kv_pages *kv, const mr_segment *segment) {
    mr_gpu_state *state = (mr_gpu_state *)segment->state;
    mr_stream *stream = kv->kernels->stream;
    const uint32_t vram_pages = kv->layout->max_vram_pages, bytes = kv->layout->page_kv_bytes;
    const uint32_t end = mr_blocks(segment->position + segment->rows, MR_K_PAGE);
    assert(end <= page_count(state));
    if (!vram_pages)
        return;
    for (uint32_t page = end > vram_pages ? end - vram_pages + 1 : 1; page < end; page++) {
        mr_gpu_page *holder = &state->pages[vram_index(kv, page)];
        const uint32_t victim = holder->occupant;
        /* Page `end` is in VRAM if rejected drafts have reached it. It stays, as it is soon needed again. */
        if (victim == page || (victim == end && page + 1 < end))
            continue;
        mr_stream_download(stream, state->pages[victim].host_page.host, holder->vram_page, bytes);
        if (page * MR_K_PAGE < segment->position)
            mr_stream_upload(stream, holder->vram_page, state->pages[page].host_page.host, bytes);
        holder->occupant = page;
        update_page_table(kv, state, victim);
        update_page_table(kv, state, page);
    }
    assert(is_consistent(kv, state));
}

uint64_t mr_kv_staged_bytes(const mr_kv_pages *kv, const mr_dims *dims, const mr_segment *segment) {
    const uint32_t end = segment->position + segment->rows, pages = mr_blocks(end, MR_K_PAGE);
    const bool offloaded = kv->layout->max_vram_pages && pages > kv->layout->max_vram_pages;
    return offloaded && mr_tokens_read(dims, segment->rows) >= end
               ? (uint64_t)pages * kv->layout->layer_kv_bytes
               : 0;
}
