/* The paged KV cache, and the memory of a sequence's state.
 *
 * A state has a fixed part (mr_state_layout) and a page for every MR_K_PAGE tokens. The fixed part starts
 * with the page table. Kernels read and write a page wherever that table points, in VRAM or in pinned RAM, so
 * its place affects only the speed.
 *
 * Normally page i is in the state's VRAM page i. With KV offload a state has at most n = `max_vram_pages` of
 * those. Page 0 keeps the first; page i > 0 has a host page, and uses VRAM page 1 + (i - 1) % (n - 1) while
 * it is among the latest. */
#ifndef MR_BACKEND_GPU_KV_PAGES_H
#define MR_BACKEND_GPU_KV_PAGES_H

#include "backend/gpu/launch.h"
#include "backend/gpu/layout.h"
#include "backend/gpu/pool.h"

/* Pinned RAM for the keys and values of a page. */
typedef struct mr_host_page {
    uint8_t *host;
    mr_address mapped;
} mr_host_page;

typedef struct mr_gpu_page {
    mr_address vram_page;   /* VRAM page i, if the state has that many, */
    uint32_t occupant;      /* and the page that it holds */
    mr_host_page host_page; /* of page i; stale while that page is in VRAM */
} mr_gpu_page;

typedef struct mr_gpu_state {
    mr_state common;
    mr_address address;               /* of the fixed part */
    uint8_t side, accepted, rejected; /* as in mr_k_row */
    mr_gpu_page pages[];
} mr_gpu_state;

typedef struct mr_kv_pages {
    mr_launcher *kernels;
    mr_vram_pool *pool;
    const mr_state_layout *layout;
    mr_host_page free_list;   /* host pages that no sequence has; each starts with the next */
    uint32_t host_page_count; /* the free ones included */
} mr_kv_pages;

/* Allocates the fixed part of a zeroed state. */
moraine_status mr_kv_alloc_state(mr_kv_pages *kv, mr_gpu_state *state, moraine_error *error);
/* Frees its fixed part and its pages. */
void mr_kv_free_state(mr_kv_pages *kv, mr_gpu_state *state);
/* Adds pages until there is room for `tokens`. A failure changes nothing. */
moraine_status mr_kv_reserve(mr_kv_pages *kv, mr_gpu_state *state, uint32_t tokens, moraine_error *error);
/* Frees all but the first `kept` pages: either none, or all that a pass has used. */
void mr_kv_truncate(mr_kv_pages *kv, mr_gpu_state *state, uint32_t kept);
/* Returns the free host pages to the driver. */
void mr_kv_free_host_pages(mr_kv_pages *kv);

/* The address of a page in VRAM, or 0 if it is in RAM. */
mr_address mr_kv_vram_address(const mr_kv_pages *kv, const mr_gpu_state *state, uint32_t page);
/* Before a main pass: swaps the segment's latest pages into VRAM, and those that they replace out to RAM. */
void mr_kv_swap_in(mr_kv_pages *kv, const mr_segment *segment);
/* The VRAM into which prefill copies a layer's KV before the segment attends. It is 0 if reading the host
 * pages in place moves fewer bytes over PCIe. */
uint64_t mr_kv_staged_bytes(const mr_kv_pages *kv, const mr_dims *dims, const mr_segment *segment);

#endif
