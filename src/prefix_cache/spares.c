/* A short queue of buffers, and the thread that touches their pages. */
#include "prefix_cache/spares.h"

#include <assert.h>
#include <string.h>

enum { SMALL_PAGE = 4096 };

void mr_spares_add(mr_spares *spares, void *buffer) {
    assert(spares->count < MR_SPARES);
    spares->buffers[spares->count++] = buffer;
}

static moraine_status touch(void *context, uint32_t item, moraine_error *error) {
    (void)error;
    const mr_spares *spares = context;
    volatile uint8_t *buffer = spares->paging[item];
    for (uint64_t at = 0; at < spares->bytes; at += SMALL_PAGE)
        buffer[at] = 0;
    return MORAINE_OK;
}

void mr_spares_page_in(mr_spares *spares, uint32_t count, uint64_t bytes) {
    assert(count <= spares->count);
    if (!count || (!spares->thread && mr_io_threads_new(1, &spares->thread, NULL) != MORAINE_OK))
        return;
    mr_io_threads_wait(spares->thread, spares->paging_count, NULL);
    memcpy(spares->paging, spares->buffers + spares->count - count, count * sizeof *spares->paging);
    spares->paging_count = count;
    spares->bytes = bytes;
    mr_io_threads_start(spares->thread, count, touch, spares);
}

void *mr_spares_take(mr_spares *spares) {
    if (!spares->count)
        return NULL;
    void *buffer = spares->buffers[0];
    memmove(spares->buffers, spares->buffers + 1, --spares->count * sizeof *spares->buffers);
    for (uint32_t i = 0; i < spares->paging_count; i++)
        if (spares->paging[i] == buffer)
            mr_io_threads_wait(spares->thread, i + 1, NULL);
    return buffer;
}

void mr_spares_close(mr_spares *spares) {
    assert(spares->count == 0);
    mr_io_threads_free(spares->thread);
    *spares = (mr_spares){0};
}
