/* An arena allocator, and a budget of work. Both bound what a request's schema can cost. */
#ifndef MR_GRAMMAR_ARENA_H
#define MR_GRAMMAR_ARENA_H

#include "base/text.h"
#include "base/work.h"

/* Start from all zeros. */
typedef struct mr_arena {
    struct mr_arena_block *blocks;
    size_t bytes, work;
} mr_arena;

/* Zeroed. NULL if RAM or the arena's 64 MiB run out, or the work is cancelled. */
void *mr_arena_take(mr_arena *arena, size_t count, size_t item_bytes);
/* A zero byte follows the copy. Its `data` is NULL on failure. */
mr_text mr_arena_copy(mr_arena *arena, mr_text text);
void mr_arena_free(mr_arena *arena);

/* Counts steps of some ten nanoseconds. False once there have been too many, or the work is cancelled. */
static inline bool mr_arena_work(mr_arena *arena, size_t steps) {
    return (arena->work += steps) < 40 * 1000 * 1000 && mr_work_step(steps);
}

#endif
