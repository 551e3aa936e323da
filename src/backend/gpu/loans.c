/* Lending the pool from its top, so that the experts below keep their places. */
#include "backend/gpu/pass.h"

#include <stdlib.h>
#include <string.h>

static uint64_t floor_above(const mr_gpu *gpu, uint32_t loan) {
    return loan ? gpu->loans[loan - 1].offset : gpu->pool_bytes;
}

mr_address mr_gpu_pool(const mr_gpu *gpu, uint64_t *bytes) {
    *bytes = gpu->pool_bytes;
    return gpu->pool;
}

moraine_status mr_gpu_borrow(mr_gpu *gpu, uint64_t bytes, const char *what, mr_address *address,
                             moraine_error *error) {
    bytes = mr_round_up(bytes, 256);
    uint32_t at = 0;
    while (at < gpu->loan_count &&
           floor_above(gpu, at) - gpu->loans[at].offset - gpu->loans[at].bytes < bytes)
        at++;
    uint64_t top = floor_above(gpu, at);
    if (top < bytes)
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "%s needs %.1f MiB of VRAM and %.1f MiB are left: end another conversation, lower --prefill, "
            "or raise --vram",
            what, (double)bytes / MR_MIB, (double)top / MR_MIB);

    if (gpu->loan_count == gpu->loan_capacity) {
        uint32_t capacity = 2 * gpu->loan_capacity + 16;
        mr_loan *loans = realloc(gpu->loans, capacity * sizeof *loans);
        if (!loans)
            return mr_fail_memory(error, "the list of VRAM in use");
        gpu->loans = loans;
        gpu->loan_capacity = capacity;
    }
    memmove(gpu->loans + at + 1, gpu->loans + at, (gpu->loan_count++ - at) * sizeof *gpu->loans);
    gpu->loans[at] = (mr_loan){top - bytes, bytes};
    *address = gpu->pool + top - bytes;
    if (at == gpu->loan_count - 1)
        gpu->handler.lend(gpu->handler.context, top - bytes);
    return MORAINE_OK;
}

void mr_gpu_give_back(mr_gpu *gpu, mr_address address) {
    uint32_t at = gpu->loan_count - 1;
    while (gpu->pool + gpu->loans[at].offset != address)
        at--;
    memmove(gpu->loans + at, gpu->loans + at + 1, (--gpu->loan_count - at) * sizeof *gpu->loans);
    if (at == gpu->loan_count)
        gpu->handler.lend(gpu->handler.context, floor_above(gpu, at));
}
