/* Saving and loading a sequence's state, for the prefix cache and for preemption.
 *
 * A checkpoint is the DeltaNet's matrices, and then the tokens of each history, the latest first. A page is
 * its keys and values, and then its block keys. A change to either needs a new version in mr_saved_format_of.
 * Both have the layout of the whole model: a pipeline stage copies its own parts, and leaves the rest
 * alone. */
#include "backend/gpu/ops.h"

/* Part of a checkpoint or a page: in VRAM, or else in pinned RAM. */
typedef struct extent {
    mr_address vram;
    uint8_t *ram;
    uint64_t bytes;
    uint64_t at; /* in the saved bytes */
} extent;

static moraine_status save(mr_gpu *gpu, const extent *extents, size_t count, uint8_t *to,
                           moraine_error *error) {
    for (const extent *e = extents; e < extents + count; e++) {
        if (e->vram) {
            mr_staging_download(&gpu->staging, to + e->at, e->vram, e->bytes);
        } else {
            mr_stream_sync(gpu->stream);
            mr_staging_memcpy(&gpu->staging, to + e->at, e->ram, e->bytes);
        }
    }
    return mr_device_check(gpu->device, error);
}

static moraine_status load(mr_gpu *gpu, const extent *extents, size_t count, const uint8_t *from,
                           moraine_error *error) {
    for (const extent *e = extents; e < extents + count; e++) {
        if (e->vram) {
            mr_staging_upload(&gpu->staging, e->vram, from + e->at, e->bytes);
        } else {
            mr_stream_sync(gpu->stream);
            mr_staging_memcpy(&gpu->staging, e->ram, from + e->at, e->bytes);
        }
    }
    return mr_device_check(gpu->device, error);
}

/* ---- Checkpoints ---- */

enum { CHECKPOINT_EXTENTS = 1 + 2 * (MR_CONV_TAPS - 1) + 2 };

typedef struct extent_list {
    size_t count;
    extent extents[CHECKPOINT_EXTENTS];
} extent_list;

/* Merges adjacent extents into one copy. */
static void add_extent(extent_list *list, mr_address vram, uint64_t bytes, uint64_t at) {
    extent *last = list->count ? &list->extents[list->count - 1] : NULL;
    if (last && last->vram + last->bytes == vram && last->at + last->bytes == at)
        last->bytes += bytes;
    else if (bytes)
        list->extents[list->count++] = (extent){.vram = vram, .bytes = bytes, .at = at};
}

static mr_address latest_token(const mr_gpu_state *state, const mr_history_layout *history) {
    const uint64_t latest = state->side * (history->tokens + MR_K_SPECULATIVE) + state->rejected;
    return state->address + history->at.offset + latest * history->at.width * sizeof(float);
}

static uint64_t history_bytes(const mr_history_layout *history) {
    return sizeof(float) * history->tokens * history->at.width;
}

static extent_list find_checkpoint(const mr_gpu *gpu, const mr_gpu_state *state) {
    const mr_weights *weights = gpu->backend.weights;
    const mr_dims *own = gpu->dims, *whole = &mr_whole_model(weights)->dims;
    const uint32_t deltas_before = mr_kind_layers_before(weights, false),
                   keys_before = mr_kind_layers_before(weights, true);
    /* Of one layer. */
    const uint64_t matrices = own->value_heads * sizeof(float[MR_DELTA_HEAD][MR_DELTA_HEAD]);
    const uint64_t channels = mr_delta_channels(own) * sizeof(float), key = sizeof(float[MR_INDEX_HEAD]);

    extent_list list = {0};
    add_extent(&list, state->address + gpu->state.matrices, gpu->state.matrix_bytes,
               deltas_before * matrices);
    uint64_t at = whole->delta_layers * matrices;
    const mr_history_layout *history = &gpu->state.histories[MR_LAYER_INPUTS];
    mr_address from = latest_token(state, history);
    for (uint32_t token = 0; token < history->tokens; token++) {
        add_extent(&list, from, own->delta_layers * channels, at + deltas_before * channels);
        from += own->delta_layers * channels;
        at += whole->delta_layers * channels;
        add_extent(&list, from, own->attention_layers * key, at + keys_before * key);
        from += own->attention_layers * key;
        at += whole->attention_layers * key;
    }
    history = &gpu->state.histories[MR_NGRAM_INPUTS];
    add_extent(&list, latest_token(state, history), history_bytes(history), at);
    history = &gpu->state.histories[MR_LAST_STREAMS];
    add_extent(&list, latest_token(state, history), history_bytes(history),
               gpu->backend.saved.checkpoint_bytes - history_bytes(history));
    return list;
}

moraine_status mr_gpu_checkpoint_save(mr_backend *backend, mr_state *state, void *to, moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_apply_accepted(gpu, (mr_gpu_state *)state);
    const extent_list list = find_checkpoint(gpu, (mr_gpu_state *)state);
    return save(gpu, list.extents, list.count, to, error);
}

moraine_status mr_gpu_checkpoint_load(mr_backend *backend, mr_state *state, const void *from,
                                      moraine_error *error) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_gpu_state *own = (mr_gpu_state *)state;
    own->accepted = own->rejected = 0;
    const extent_list list = find_checkpoint(gpu, own);
    return load(gpu, list.extents, list.count, from, error);
}

/* ---- Pages ---- */

enum { PAGE_EXTENTS = 2 };

static moraine_status find_page(const mr_gpu *gpu, const mr_gpu_state *state, uint32_t page, extent *extents,
                                moraine_error *error) {
    const mr_state_layout *layout = &gpu->state;
    if (page >= state->common.capacity / MR_K_PAGE)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "page %u lies past the %u tokens that are reserved",
                       page, state->common.capacity);
    const mr_address vram = mr_kv_vram_address(&gpu->kv_pages, state, page);
    const mr_weights *weights = gpu->backend.weights;
    const uint64_t before = mr_kind_layers_before(weights, true);
    const uint64_t keys_to_end =
        (mr_whole_model(weights)->dims.attention_layers - before) * layout->layer_key_bytes;
    const bool has_kv = !weights->whole || gpu->dims->attention_layers || gpu->dims->mtp_layers;
    extents[0] = (extent){vram, state->pages[page].host_page.host, has_kv ? layout->page_kv_bytes : 0,
                          before * layout->layer_kv_bytes};
    extents[1] = (extent){layout->max_vram_pages
                              ? state->address + layout->block_keys + (uint64_t)page * layout->page_key_bytes
                              : vram + layout->page_kv_bytes,
                          NULL, layout->page_key_bytes, gpu->backend.saved.page_bytes - keys_to_end};
    return MORAINE_OK;
}

moraine_status mr_gpu_page_save(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                moraine_error *error) {
    extent extents[PAGE_EXTENTS] = {0};
    MR_TRY(find_page((mr_gpu *)backend, (mr_gpu_state *)state, page, extents, error));
    return save((mr_gpu *)backend, extents, MR_COUNT(extents), to, error);
}

moraine_status mr_gpu_page_load(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                moraine_error *error) {
    extent extents[PAGE_EXTENTS] = {0};
    MR_TRY(find_page((mr_gpu *)backend, (mr_gpu_state *)state, page, extents, error));
    return load((mr_gpu *)backend, extents, MR_COUNT(extents), from, error);
}
