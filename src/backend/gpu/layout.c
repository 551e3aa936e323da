/* Computing the layouts. Pure, so the memory plan uses them too. */
#include "backend/gpu/layout.h"

#include "backend/gpu/launch.h"

#define FLOAT sizeof(float)
#define HALF sizeof(uint16_t)
#define WORD sizeof(uint32_t)
/* The indexer scores this many floats at a time, so that they are still in L2 for its top-k. */
#define SCORE_FLOATS ((uint64_t)6 << 20)
#define STAGING_BYTES (4 * MR_MIB)
#define SAVED_VERSION 1U /* of checkpoints and pages */

static uint32_t widest_inner(const mr_dims *dims) {
    uint32_t heads = MR_MAX(dims->heads * MR_HEAD, dims->value_heads * MR_DELTA_HEAD);
    uint32_t ffn = dims->experts ? 0 : dims->shared_width;
    return MR_MAX(heads, mr_padded(MR_MAX(dims->ngram_heads * dims->ngram_width, ffn)));
}

static uint64_t expert_table_bytes(const mr_dims *dims) {
    return (uint64_t)mr_id_layers(dims) * dims->experts * sizeof(uint64_t);
}

mr_input_layout mr_lay_out_inputs(const mr_weights *weights, uint32_t rows, mr_address base) {
    mr_input_layout l;
    l.params = mr_bump_alloc(&base, sizeof(mr_k_pass_params));
    l.rows = mr_bump_alloc(&base, rows * sizeof(mr_k_row));
    l.rope = mr_bump_alloc(&base, rows * sizeof(mr_rope_angles));
    l.block_rope = mr_bump_alloc(&base, rows * sizeof(mr_rope_angles));
    l.embeddings = mr_bump_alloc(&base, rows * weights->embedding.row_bytes);
    l.ngram_rows =
        mr_bump_alloc(&base, rows * weights->ngram.table.row_bytes * weights->dims.ngram_heads + 16);
    l.end = base;
    return l;
}

mr_report_layout mr_lay_out_report(const mr_dims *dims, uint32_t rows, mr_address base) {
    mr_report_layout l;
    l.timed_out = mr_bump_alloc(&base, WORD);
    l.layer_stats = mr_bump_alloc(&base, mr_gpu_layers(dims) * sizeof(mr_k_layer_stats));
    l.picks = mr_bump_alloc(&base, HALF * mr_gpu_layers(dims) * rows * dims->experts_used);
    l.end = base;
    return l;
}

static mr_history_layout alloc_history(mr_address *next, uint32_t width, uint32_t tokens) {
    return (mr_history_layout){
        {(uint32_t)mr_bump_alloc(next, FLOAT * 2 * (tokens + MR_K_SPECULATIVE) * width), width}, tokens};
}

mr_state_layout mr_lay_out_state(const mr_dims *dims, const mr_gpu_limits *limits) {
    _Static_assert((int)MR_K_PAGE == (int)MR_PAGE_TOKENS, "a page is saved as it is");
    _Static_assert(MR_CONV_TAPS == MR_INDEX_BLOCK, "convolutions and block keys share a history");
    const uint64_t pages = mr_divide_up(limits->max_context, MR_K_PAGE);
    const uint32_t heads = dims->delta_layers * dims->value_heads;
    const uint32_t streams = dims->mtp_layers * dims->hc_count * mr_padded(dims->hidden_size);
    mr_state_layout l = {0};
    l.kv_bytes = limits->kv == MORAINE_KV_INT8 ? MR_K_INT8_KV_BYTES : MR_K_F16_KV_BYTES;
    l.layer_kv_bytes = MR_K_PAGE * dims->kv_heads * l.kv_bytes;
    l.layer_key_bytes = dims->index_heads ? (uint32_t)HALF * MR_K_PAGE / MR_INDEX_BLOCK * MR_INDEX_HEAD : 0;
    l.page_kv_bytes = l.layer_kv_bytes * MR_MAX(dims->attention_layers + dims->mtp_layers, 1);
    l.page_key_bytes = l.layer_key_bytes * dims->attention_layers;
    l.max_vram_pages =
        limits->kv_resident ? MR_MAX((uint32_t)mr_divide_up(limits->kv_resident, MR_K_PAGE), 2) : 0;
    l.vram_page_bytes = l.page_kv_bytes + (l.max_vram_pages ? 0 : l.page_key_bytes);

    mr_address next = 0;
    mr_bump_alloc(&next, pages * sizeof(mr_address)); /* the page table */
    l.matrix_bytes = (uint32_t)FLOAT * heads * MR_DELTA_HEAD * MR_DELTA_HEAD;
    l.matrices = (uint32_t)mr_bump_alloc(&next, l.matrix_bytes);
    l.updates = (uint32_t)mr_bump_alloc(&next, FLOAT * heads * MR_K_UPDATES);
    l.histories[MR_LAYER_INPUTS] = alloc_history(
        &next, dims->delta_layers * mr_delta_channels(dims) + dims->attention_layers * MR_INDEX_HEAD,
        MR_CONV_TAPS - 1);
    l.histories[MR_NGRAM_INPUTS] =
        alloc_history(&next, dims->ngram_heads ? MR_HC_STREAMS * dims->hidden_size : 0, MR_K_NGRAM_BACK);
    l.histories[MR_LAST_STREAMS] = alloc_history(&next, streams, 1);
    l.mtp_streams = (uint32_t)mr_bump_alloc(&next, FLOAT * streams);
    l.block_keys = mr_bump_alloc(&next, l.max_vram_pages ? pages * l.page_key_bytes : 0);
    l.bytes = mr_round_up(next, l.vram_page_bytes);
    return l;
}

mr_saved_format mr_saved_format_of(const mr_dims *dims, const mr_state_layout *state) {
    mr_saved_format format = {
        .checkpoint_bytes = state->matrix_bytes,
        .page_bytes = (uint64_t)state->page_kv_bytes + state->page_key_bytes,
        .layout = (uint32_t)'G' << 24 | SAVED_VERSION << 16 | dims->mtp_layers << 8 |
                  (state->kv_bytes == MR_K_INT8_KV_BYTES),
    };
    for (size_t i = 0; i < MR_HISTORIES; i++)
        format.checkpoint_bytes += FLOAT * state->histories[i].tokens * state->histories[i].at.width;
    return format;
}

static mr_k_activations alloc_activations(mr_address *next, uint64_t rows, uint32_t stride) {
    uint64_t values = rows * stride;
    mr_k_activations buffer = {.stride = stride};
    buffer.values = mr_bump_alloc(next, values * FLOAT);
    buffer.codes = mr_bump_alloc(next, values);
    buffer.groups = mr_bump_alloc(next, values / MR_K_GROUP * sizeof(mr_k_group));
    return buffer;
}

/* The buffers that last through a pass. */
static void alloc_persistent(mr_pass_buffers *b, const mr_weights *weights, uint64_t rows, mr_address *next) {
    const mr_dims *dims = &weights->dims;
    b->inputs = mr_bump_alloc(next, mr_lay_out_inputs(weights, (uint32_t)rows, 0).end);
    b->streams = mr_bump_alloc(next, rows * dims->hc_count * mr_padded(dims->hidden_size) * FLOAT);
    b->inject = mr_bump_alloc(next, rows * MR_HC_STREAMS * FLOAT);
    b->blocks = mr_bump_alloc(next, rows * dims->index_blocks * WORD);
}

static void alloc_attention(mr_pass_buffers *b, const mr_dims *dims, uint64_t rows, uint32_t context,
                            mr_address *next) {
    uint64_t stride = dims->index_heads ? mr_score_stride(context) : 0;
    b->queries = mr_bump_alloc(next, rows * dims->heads * MR_HEAD * HALF);
    b->index_queries = mr_bump_alloc(next, rows * dims->index_heads * MR_INDEX_HEAD * HALF);
    b->score_floats = MR_MIN(rows * stride, MR_MAX(SCORE_FLOATS, MR_K_SCORE_ROWS * stride));
    b->scores = mr_bump_alloc(next, b->score_floats * FLOAT);
}

mr_decode_layout mr_lay_out_decode(const mr_weights *weights, const mr_dense_sizes *sizes,
                                   uint32_t max_context, mr_address base) {
    const mr_dims *dims = &weights->dims;
    const uint64_t rows = MR_DECODE_ROWS, stride = mr_padded(dims->hidden_size);
    uint32_t columns = MR_MAX(MR_MAX(sizes->delta_columns, sizes->attention_columns),
                              MR_MAX(sizes->ngram_columns, sizes->moe_columns));
    mr_decode_layout l = {0};
    alloc_persistent(&l.common, weights, rows, &base);
    alloc_attention(&l.common, dims, rows, max_context, &base);
    l.common.projected = mr_bump_alloc(&base, rows * columns * FLOAT);
    l.common.hc_partial = mr_bump_alloc(&base, rows * MR_HC_STREAMS * sizes->hc_columns * FLOAT);
    l.common.vectors = mr_bump_alloc(&base, rows * stride * FLOAT);
    l.input = alloc_activations(&base, rows, (uint32_t)stride);
    l.inner = alloc_activations(&base, rows, widest_inner(dims));
    l.mtp_input =
        alloc_activations(&base, rows * dims->hc_count * dims->mtp_layers, mr_padded(2 * dims->hidden_size));
    l.hc_scales = mr_bump_alloc(&base, rows * MR_HC_STREAMS * FLOAT);
    l.attention_partial =
        mr_bump_alloc(&base, rows * dims->heads * MR_K_ATTEND_SPLITS * MR_K_PARTIAL * FLOAT);
    l.routing = mr_bump_alloc(&base, sizeof(mr_k_routing));
    l.hidden = mr_bump_alloc(&base, rows * dims->experts_used * mr_padded(dims->expert_width) * FLOAT);
    l.results = mr_bump_alloc(&base, rows * dims->experts_used * stride * FLOAT);
    l.shared_results = mr_bump_alloc(&base, rows * stride * FLOAT);

    if (!mr_has_next_stage(weights)) {
        l.logits = mr_bump_alloc(&base, rows * dims->vocabulary * FLOAT);
        l.logit_maxima = mr_bump_alloc(&base, rows * MR_K_TOP_SLICES * MR_K_TOP_THREADS * FLOAT);
    }
    l.expert_table = mr_bump_alloc(&base, expert_table_bytes(dims));
    l.report = mr_bump_alloc(&base, mr_lay_out_report(dims, MR_DECODE_ROWS, 0).end);
    l.marks = mr_bump_alloc(&base, MR_MAX_MARKS * sizeof(uint64_t));
    l.end = base;
    return l;
}

/* Operations share their scratch memory. This starts the next one's: a projection's output, and then whatever
 * the caller allocates. `last_end` is where the previous one's ended. */
static mr_address overlay(mr_prefill_layout *l, mr_address last_end, uint64_t projected_floats) {
    l->end = MR_MAX(l->end, last_end);
    mr_address next = l->common.projected;
    mr_bump_alloc(&next, projected_floats * FLOAT);
    return next;
}

mr_prefill_layout mr_lay_out_prefill(const mr_weights *weights, const mr_dense_sizes *sizes,
                                     uint32_t row_count, uint32_t context, uint64_t staged_bytes,
                                     mr_address base) {
    const mr_dims *dims = &weights->dims;
    const uint64_t rows = row_count, picks = rows * dims->experts_used, stride = mr_padded(dims->hidden_size);
    mr_prefill_layout l = {0};
    alloc_persistent(&l.common, weights, rows, &base);
    l.normed = mr_bump_alloc(&base, rows * MR_MAX(dims->hc_count * stride, widest_inner(dims)) * HALF);
    l.input = mr_bump_alloc(&base, rows * stride * HALF);
    const uint32_t mtp_width = dims->mtp_layers * dims->hc_count * mr_padded(2 * dims->hidden_size);
    l.quantized = mr_bump_alloc(
        &base,
        rows * MR_MAX(MR_MAX(stride, mtp_width), MR_MAX(widest_inner(dims), mr_padded(dims->shared_width))) /
            MR_K_MMQ_STEP * sizeof(mr_k_line));
    l.chosen = mr_bump_alloc(&base, picks * WORD);
    l.weights = mr_bump_alloc(&base, picks * FLOAT);
    l.slots = mr_bump_alloc(&base, picks * WORD);
    l.slot_rows = mr_bump_alloc(&base, picks * WORD);
    l.counts = mr_bump_alloc(&base, dims->experts * WORD);
    l.first_slots = mr_bump_alloc(&base, dims->experts * WORD);
    l.common.projected = l.common.hc_partial = l.y = base;

    mr_address next = overlay(&l, base, rows * sizes->ngram_columns);
    l.slice_columns = MR_HC_STREAMS * MR_MAX(sizes->hc_columns, (uint32_t)stride);
    next = overlay(&l, next, rows * l.slice_columns);
    l.hc_hidden = mr_bump_alloc(&next, rows * mr_padded(dims->hc_rank) * HALF);

    next = overlay(&l, next, rows * sizes->delta_columns);
    l.delta_chunks = mr_bump_alloc(
        &next, mr_divide_up(rows, MR_K_DELTA_CHUNK) *
                   (dims->key_heads * MR_K_KEY_CHUNK_BYTES + dims->value_heads * MR_K_VALUE_CHUNK_BYTES));

    next = overlay(&l, next, rows * sizes->attention_columns);
    alloc_attention(&l.common, dims, rows, context, &next);
    l.block_masks = mr_bump_alloc(&next, rows * mr_mask_words(dims) * WORD);
    l.staged_kv = mr_bump_alloc(&next, staged_bytes);

    next = overlay(&l, next, 0);
    l.mtp_input = mr_bump_alloc(&next, rows * mtp_width * HALF);
    l.common.vectors = mr_bump_alloc(&next, rows * stride * FLOAT);

    next = overlay(&l, next, rows * sizes->moe_columns);
    if (dims->experts) {
        l.hidden = mr_bump_alloc(&next, picks * mr_padded(dims->expert_width) * HALF);
        l.shared_hidden = mr_bump_alloc(&next, rows * mr_padded(dims->shared_width) * HALF);
        l.results = mr_bump_alloc(&next, picks * stride * HALF);
        l.shared_results = mr_bump_alloc(&next, rows * stride * FLOAT);
    }
    l.end = MR_MAX(l.end, next);
    return l;
}

mr_host_layout mr_lay_out_host(const mr_weights *weights, const mr_state_layout *state, uint32_t max_rows) {
    const mr_dims *dims = &weights->dims;
    uint64_t cpu_picks = mr_max_cpu_picks(dims, max_rows);
    mr_host_layout l = {0};
    l.mailbox = mr_bump_alloc(&l.end, sizeof(mr_k_mailbox));
    l.inputs = mr_bump_alloc(&l.end, mr_lay_out_inputs(weights, max_rows, 0).end);
    l.report = mr_bump_alloc(&l.end, mr_lay_out_report(dims, MR_DECODE_ROWS, 0).end);
    l.expert_table = mr_bump_alloc(&l.end, expert_table_bytes(dims));
    l.logits = mr_bump_alloc(&l.end, FLOAT * MR_DECODE_ROWS * dims->vocabulary);
    l.top_logits = mr_bump_alloc(&l.end, MR_DECODE_ROWS * sizeof(mr_k_posted_top));
    l.counts = mr_bump_alloc(&l.end, dims->experts * WORD);
    l.first_slots = mr_bump_alloc(&l.end, dims->experts * WORD);
    l.marks = mr_bump_alloc(&l.end, MR_MAX_MARKS * sizeof(uint64_t));
    l.cpu_in = mr_bump_alloc(&l.end, cpu_picks * mr_padded(dims->hidden_size) * FLOAT);
    l.cpu_out = mr_bump_alloc(&l.end, cpu_picks * mr_padded(dims->hidden_size) * FLOAT);
    l.streams = mr_bump_alloc(&l.end, weights->whole ? mr_stream_bytes(dims, max_rows) : 0);
    l.staging_bytes =
        MR_MIN(STAGING_BYTES,
               mr_round_up((state->matrix_bytes ? state->matrix_bytes : state->page_kv_bytes) / 4 + 1, 4096));
    l.staging = mr_bump_alloc(&l.end, 2 * l.staging_bytes);
    return l;
}
