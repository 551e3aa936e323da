/* The VRAM pool: one allocation that the KV cache, the recurrent states, the workspaces and the expert cache
 * share.
 *
 *     0                    limit                                      bytes
 *     | cached experts ... | workspaces | sequences' states and KV pages |
 *
 * Blocks are allocated downward from the top, and the expert cache has all that is below them. So an
 * allocation evicts the experts in its way, and the others keep their addresses. Workspaces last for one pass
 * and are freed like a stack. When a sequence frees blocks, the others are compacted upward. */
#ifndef MR_BACKEND_GPU_POOL_H
#define MR_BACKEND_GPU_POOL_H

#include "device/device.h"

enum { MR_POOL_ALIGNMENT = 256 };

typedef struct mr_pool_block {
    uint64_t offset, bytes;
    void *owner;  /* a sequence's state, or NULL in a workspace */
    uint32_t tag; /* tells an owner's blocks apart */
} mr_pool_block;

typedef struct mr_vram_pool {
    mr_address base;
    uint64_t bytes;
    mr_stream *stream; /* on which blocks are moved */
    /* Told the offset of the lowest block after every change. It evicts the experts above that. */
    void (*set_limit)(void *context, uint64_t limit);
    void *context;

    mr_pool_block *blocks; /* from the top down, without gaps */
    uint32_t count, capacity;
} mr_vram_pool;

/* Allocates `block.bytes` for `block.owner`. `what` names it in the error, and a failure changes nothing. An
 * owner may allocate only while there is no workspace, and in multiples of the smallest size that any owner
 * uses. */
moraine_status mr_vram_pool_alloc(mr_vram_pool *pool, mr_pool_block block, const char *what,
                                  mr_address *address, moraine_error *error);
/* Frees the latest workspace. */
void mr_vram_pool_free_workspace(mr_vram_pool *pool);

/* Called once a copy of `block` to its new `address` is queued. */
typedef void mr_pool_moved(void *context, const mr_pool_block *block, mr_address address);
/* Frees the owner's blocks with tags from `first_tag` to `last_tag`, and compacts the rest. The stream is
 * idle afterwards. */
void mr_vram_pool_free_owned(mr_vram_pool *pool, const void *owner, uint32_t first_tag, uint32_t last_tag,
                             mr_pool_moved *moved, void *context);

/* The bytes of all blocks but the workspaces. */
uint64_t mr_vram_pool_owned_bytes(const mr_vram_pool *pool);
void mr_vram_pool_destroy(mr_vram_pool *pool, mr_device *device);

#endif
