/* Lending the pool from its top, so that the experts below keep their places. Loans leave no gaps: a pass's
 * are the lowest, and sequences are moved up when one above them shrinks. */
#include "backend/gpu/pass.h"

#include <stdlib.h>
#include <string.h>

static uint64_t floor_above(const mr_gpu *gpu, uint32_t loan) {
    return loan ? gpu->loans[loan - 1].offset : gpu->pool_bytes;
}

static void tell_floor(mr_gpu *gpu) {
    gpu->handler.set_pool_limit(gpu->handler.context, floor_above(gpu, gpu->loan_count));
}

mr_address mr_gpu_pool(const mr_gpu *gpu, uint64_t *bytes) {
    *bytes = gpu->pool_bytes;
    return gpu->pool;
}

uint64_t mr_gpu_sequence_bytes(const mr_gpu *gpu) {
    uint32_t count = gpu->loan_count;
    while (count && !gpu->loans[count - 1].owner)
        count--;
    return gpu->pool_bytes - floor_above(gpu, count);
}

/* ---- Passes ---- */

moraine_status mr_gpu_pool_alloc(mr_gpu *gpu, uint64_t bytes, const char *what, mr_address *address,
                                 moraine_error *error) {
    bytes = mr_round_up(bytes, 256);
    uint64_t top = floor_above(gpu, gpu->loan_count);
    if (top < bytes)
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "%s needs %.1f MiB of VRAM and %.1f MiB are left: end another conversation, lower --prefill, "
            "or raise --vram",
            what, (double)bytes / MR_MIB, (double)top / MR_MIB);

    if (gpu->loan_count == gpu->loan_capacity) {
        uint32_t capacity = 2 * gpu->loan_capacity + 16;
        mr_pool_block *loans = realloc(gpu->loans, capacity * sizeof *loans);
        if (!loans)
            return mr_fail_memory(error, "the list of VRAM in use");
        gpu->loans = loans;
        gpu->loan_capacity = capacity;
    }
    gpu->loans[gpu->loan_count++] = (mr_pool_block){.offset = top - bytes, .bytes = bytes};
    *address = gpu->pool + top - bytes;
    tell_floor(gpu);
    return MORAINE_OK;
}

void mr_gpu_pool_free(mr_gpu *gpu) {
    gpu->loan_count--;
    tell_floor(gpu);
}

/* ---- Sequences ---- */

static mr_address *owners_address(mr_gpu_state *owner, uint32_t frame) {
    return frame == MR_FIXED_PART ? &owner->address : &owner->pages[frame].vram_page;
}

moraine_status mr_gpu_pool_alloc_for(mr_gpu *gpu, mr_gpu_state *owner, uint32_t frame, moraine_error *error) {
    const bool fixed = frame == MR_FIXED_PART;
    MR_TRY(mr_gpu_pool_alloc(gpu, fixed ? gpu->state.bytes : gpu->state.vram_page_bytes,
                             fixed ? "a sequence" : "a longer context", owners_address(owner, frame), error));
    gpu->loans[gpu->loan_count - 1].owner = owner;
    gpu->loans[gpu->loan_count - 1].vram_page = frame;
    return MORAINE_OK;
}

/* A copy must not overlap its source, so a short way is gone in pieces, the highest first. */
static void move_up(mr_gpu *gpu, mr_pool_block *loan, uint64_t offset) {
    for (uint64_t left = loan->bytes; left > 0;) {
        const uint64_t piece = MR_MIN(left, offset - loan->offset);
        left -= piece;
        mr_stream_copy(gpu->stream, gpu->pool + offset + left, gpu->pool + loan->offset + left, piece);
    }
    loan->offset = offset;
    *owners_address(loan->owner, loan->vram_page) = gpu->pool + offset;
    if (loan->vram_page != MR_FIXED_PART)
        mr_gpu_publish_page(gpu, loan->owner, loan->owner->pages[loan->vram_page].occupant);
}

/* Each gap takes the lowest loan that fits it, or else the one below slides up. Every size is a multiple of a
 * frame's, so none is left. */
static void close_gaps(mr_gpu *gpu) {
    mr_pool_block *loans = gpu->loans;
    for (uint32_t at = 0; at < gpu->loan_count; at++) {
        const uint64_t top = floor_above(gpu, at), gap = top - loans[at].offset - loans[at].bytes;
        if (!gap)
            continue;
        uint32_t from = gpu->loan_count - 1;
        while (from > at && loans[from].bytes > gap)
            from--;
        mr_pool_block moved = loans[from];
        move_up(gpu, &moved, top - moved.bytes);
        memmove(loans + at + 1, loans + at, (from - at) * sizeof *loans);
        loans[at] = moved;
    }
}

void mr_gpu_pool_free_of(mr_gpu *gpu, const mr_gpu_state *owner, uint32_t first) {
    uint32_t kept = 0;
    for (const mr_pool_block *loan = gpu->loans; loan < gpu->loans + gpu->loan_count; loan++) {
        const bool named =
            first == MR_FIXED_PART || (loan->vram_page >= first && loan->vram_page != MR_FIXED_PART);
        if (loan->owner != owner || !named)
            gpu->loans[kept++] = *loan;
    }
    gpu->loan_count = kept;
    close_gaps(gpu);
    mr_stream_sync(gpu->stream); /* experts arrive on another stream */
    tell_floor(gpu);
}
