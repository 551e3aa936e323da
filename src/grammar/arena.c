/* The arena, as a list of allocations. */
#include "grammar/arena.h"

#include "base/numbers.h"

#include <stdlib.h>

struct mr_arena_block {
    struct mr_arena_block *next;
    max_align_t bytes[];
};

void *mr_arena_take(mr_arena *arena, size_t count, size_t item_bytes) {
    size_t limit = 64 * MR_MIB;
    if (arena->bytes >= limit || count > (limit - arena->bytes) / item_bytes)
        return NULL;
    size_t size = sizeof(struct mr_arena_block) + count * item_bytes;
    struct mr_arena_block *block = mr_work_reserve(size) ? calloc(1, size) : NULL;
    if (!block)
        return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    arena->bytes += size;
    return block->bytes;
}

mr_text mr_arena_copy(mr_arena *arena, mr_text text) {
    char *copy = mr_arena_take(arena, text.length + 1, 1);
    if (copy && text.length)
        memcpy(copy, text.data, text.length);
    return (mr_text){copy, copy ? text.length : 0};
}

void mr_arena_free(mr_arena *arena) {
    for (struct mr_arena_block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    *arena = (mr_arena){0};
}
