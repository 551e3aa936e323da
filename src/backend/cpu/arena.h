/* Cuts one allocation into buffers. The same code runs twice: without memory to find the size, then with. */
#ifndef MR_BACKEND_CPU_ARENA_H
#define MR_BACKEND_CPU_ARENA_H

#include "backend/cpu/kernels.h"

typedef struct mr_cpu_arena {
    uint8_t *memory; /* NULL while measuring */
    size_t used;     /* setting it back overlays later buffers on earlier ones */
    size_t size;
} mr_cpu_arena;

static inline void *mr_cpu_arena_take(mr_cpu_arena *arena, size_t count, size_t item_bytes) {
    size_t offset = arena->used;
    arena->used += mr_round_up(count * item_bytes, MR_CACHE_LINE);
    arena->size = MR_MAX(arena->size, arena->used);
    return arena->memory ? arena->memory + offset : NULL;
}

static inline float *mr_cpu_arena_floats(mr_cpu_arena *arena, size_t rows, size_t cols) {
    return mr_cpu_arena_take(arena, rows * cols, sizeof(float));
}

/* The RAM that mr_cpu_arena_allocate takes for what was measured. */
static inline uint64_t mr_cpu_arena_footprint(const mr_cpu_arena *arena) {
    return mr_round_up(arena->size, 2 * MR_MIB);
}

/* Gives a measured arena its zeroed memory, and starts it again. */
static inline bool mr_cpu_arena_allocate(mr_cpu_arena *arena) {
    arena->memory = mr_pages_alloc(arena->size);
    arena->used = 0;
    return arena->memory != NULL;
}

static inline void mr_cpu_arena_free(mr_cpu_arena *arena) {
    if (arena->memory)
        mr_pages_free(arena->memory, arena->size);
}

#endif
