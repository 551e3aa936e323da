/* The allocator of the VRAM pool, and its compaction. */
#include "backend/gpu/pool.h"

#include "base/numbers.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* Where block `index` must end. For `count`, the limit of the expert cache. */
static uint64_t top_of(const mr_vram_pool *pool, uint32_t index) {
    return index ? pool->blocks[index - 1].offset : pool->bytes;
}

#ifndef NDEBUG
/* The blocks are aligned, they fill the top of the pool without gaps, and the workspaces are the lowest. */
static bool is_consistent(const mr_vram_pool *pool) {
    for (uint32_t i = 0; i < pool->count; i++) {
        const mr_pool_block *block = &pool->blocks[i];
        if (block->offset % MR_POOL_ALIGNMENT || block->offset > top_of(pool, i) ||
            block->offset + block->bytes != top_of(pool, i) || (block->owner && i && !block[-1].owner))
            return false;
    }
    return pool->count <= pool->capacity;
}
#endif

static void announce_limit(const mr_vram_pool *pool) {
    assert(is_consistent(pool));
    pool->set_limit(pool->context, top_of(pool, pool->count));
}

moraine_status mr_vram_pool_alloc(mr_vram_pool *pool, mr_pool_block block, const char *what,
                                  mr_address *address, moraine_error *error) {
    block.bytes = mr_round_up(block.bytes, MR_POOL_ALIGNMENT);
    const uint64_t top = top_of(pool, pool->count);
    if (top < block.bytes)
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "%s needs %.1f MiB of VRAM and %.1f MiB are left: end another conversation, lower --prefill, "
            "or raise --vram",
            what, (double)block.bytes / MR_MIB, (double)top / MR_MIB);

    if (pool->count == pool->capacity) {
        const uint32_t capacity = 2 * pool->capacity + 16;
        mr_pool_block *blocks = realloc(pool->blocks, capacity * sizeof *blocks);
        if (!blocks)
            return mr_fail_memory(error, "the list of VRAM in use");
        pool->blocks = blocks;
        pool->capacity = capacity;
    }
    block.offset = top - block.bytes;
    pool->blocks[pool->count++] = block;
    *address = pool->base + block.offset;
    announce_limit(pool);
    return MORAINE_OK;
}

void mr_vram_pool_free_workspace(mr_vram_pool *pool) {
    assert(pool->count > 0 && !pool->blocks[pool->count - 1].owner);
    pool->count--;
    announce_limit(pool);
}

/* A device copy must not overlap its source, so a short move is made in pieces, the highest first. */
static void move_up(const mr_vram_pool *pool, mr_pool_block *block, uint64_t offset) {
    assert(block->owner && offset > block->offset);
    for (uint64_t left = block->bytes; left > 0;) {
        const uint64_t piece = MR_MIN(left, offset - block->offset);
        left -= piece;
        mr_stream_copy(pool->stream, pool->base + offset + left, pool->base + block->offset + left, piece);
    }
    block->offset = offset;
}

/* Fills each gap with the lowest block that fits it, or else slides the next block up. All sizes are
 * multiples of the smallest, so no gap remains. */
static void compact(mr_vram_pool *pool, mr_pool_moved *moved, void *context) {
    mr_pool_block *blocks = pool->blocks;
    for (uint32_t at = 0; at < pool->count; at++) {
        const uint64_t top = top_of(pool, at), gap = top - blocks[at].offset - blocks[at].bytes;
        if (!gap)
            continue;
        uint32_t from = pool->count - 1;
        while (from > at && blocks[from].bytes > gap)
            from--;
        mr_pool_block block = blocks[from];
        move_up(pool, &block, top - block.bytes);
        moved(context, &block, pool->base + block.offset);
        memmove(blocks + at + 1, blocks + at, (from - at) * sizeof *blocks);
        blocks[at] = block;
    }
}

void mr_vram_pool_free_owned(mr_vram_pool *pool, const void *owner, uint32_t first_tag, uint32_t last_tag,
                             mr_pool_moved *moved, void *context) {
    assert(owner && (pool->count == 0 || pool->blocks[pool->count - 1].owner)); /* a workspace cannot move */
    uint32_t kept = 0;
    for (uint32_t i = 0; i < pool->count; i++) {
        const mr_pool_block block = pool->blocks[i];
        if (block.owner != owner || block.tag < first_tag || block.tag > last_tag)
            pool->blocks[kept++] = block;
    }
    pool->count = kept;
    compact(pool, moved, context);
    mr_stream_sync(pool->stream); /* experts are uploaded into the freed space on another stream */
    announce_limit(pool);
}

uint64_t mr_vram_pool_owned_bytes(const mr_vram_pool *pool) {
    uint32_t count = pool->count;
    while (count && !pool->blocks[count - 1].owner)
        count--;
    return pool->bytes - top_of(pool, count);
}

void mr_vram_pool_destroy(mr_vram_pool *pool, mr_device *device) {
    mr_device_free(device, pool->base);
    free(pool->blocks);
}
