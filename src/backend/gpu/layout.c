#include "backend/gpu/layout.h"

#define FLOAT sizeof(float)
#define SHORT sizeof(uint16_t)
#define WORD sizeof(uint32_t)
/* Rows are scored this many floats at a time, which the cache can hold until they are selected from. */
#define SCORE_FLOATS ((uint64_t)6 << 20)
#define FERRY_BYTES (4 * MR_MIB)
#define SAVED_VERSION 1U /* of checkpoints and pages */

static uint32_t widest_inner(const mr_dims *dims) {
    uint32_t heads = MR_MAX(dims->heads * MR_HEAD, dims->value_heads * MR_DELTA_HEAD);
    uint32_t ffn = dims->experts ? 0 : dims->shared_width;
    return MR_MAX(heads, mr_padded(MR_MAX(dims->ngram_heads * dims->ngram_width, ffn)));
}

static uint64_t table_bytes(const mr_dims *dims) {
    return (uint64_t)mr_id_layers(dims) * dims->experts * sizeof(uint64_t);
}

mr_input_layout mr_lay_out_inputs(const mr_weights *weights, uint32_t rows, mr_address base) {
    mr_input_layout l;
    l.orders = mr_carve(&base, sizeof(mr_k_orders));
    l.rows = mr_carve(&base, rows * sizeof(mr_k_row));
    l.rotations = mr_carve(&base, rows * sizeof(mr_rotation));
    l.block_rotations = mr_carve(&base, rows * sizeof(mr_rotation));
    l.embeddings = mr_carve(&base, rows * weights->embedding.row_bytes);
    l.ngram_rows = mr_carve(&base, rows * weights->ngram.table.row_bytes * weights->dims.ngram_heads + 16);
    l.end = base;
    return l;
}

mr_report_layout mr_lay_out_report(const mr_dims *dims, uint32_t rows, mr_address base) {
    mr_report_layout l;
    l.timed_out = mr_carve(&base, WORD);
    l.records = mr_carve(&base, mr_gpu_layers(dims) * sizeof(mr_k_record));
    l.picks = mr_carve(&base, SHORT * mr_gpu_layers(dims) * rows * dims->experts_used);
    l.end = base;
    return l;
}

static mr_history_layout carve_history(mr_address *next, uint32_t width, uint32_t back) {
    return (mr_history_layout){{(uint32_t)mr_carve(next, FLOAT * 2 * (back + MR_K_TENTATIVE) * width), width},
                               back};
}

mr_state_layout mr_lay_out_state(const mr_dims *dims, const mr_gpu_limits *limits) {
    _Static_assert((int)MR_K_PAGE == (int)MR_PAGE_TOKENS, "a page is saved as it is");
    _Static_assert(MR_CONV_TAPS == MR_INDEX_BLOCK, "convolutions and block keys share a history");
    const uint64_t pages = mr_divide_up(limits->max_context, MR_K_PAGE);
    const uint32_t heads = dims->delta_layers * dims->value_heads;
    const uint32_t streams = dims->draft_layers * mr_streams(dims) * mr_padded(dims->width);
    mr_state_layout l = {0};
    l.cell_bytes = limits->kv == MORAINE_KV_INT8 ? MR_K_INT8_CELL : MR_K_F16_CELL;
    l.layer_cells = MR_K_PAGE * dims->kv_heads * l.cell_bytes;
    l.layer_keys = dims->index_heads ? (uint32_t)SHORT * MR_K_PAGE / MR_INDEX_BLOCK * MR_INDEX_HEAD : 0;
    l.page_cells = l.layer_cells * MR_MAX(dims->attention_layers + dims->draft_layers, 1);
    l.page_keys = l.layer_keys * dims->attention_layers;
    l.frames = limits->kv_resident ? MR_MAX((uint32_t)mr_divide_up(limits->kv_resident, MR_K_PAGE), 2) : 0;
    l.frame_bytes = l.page_cells + (l.frames ? 0 : l.page_keys);

    mr_address next = 0;
    mr_carve(&next, pages * sizeof(mr_address));
    l.matrix_bytes = (uint32_t)FLOAT * heads * MR_DELTA_HEAD * MR_DELTA_HEAD;
    l.matrices = (uint32_t)mr_carve(&next, l.matrix_bytes);
    l.updates = (uint32_t)mr_carve(&next, FLOAT * heads * MR_K_UPDATES);
    l.histories[MR_LAYER_INPUTS] = carve_history(
        &next, dims->delta_layers * mr_delta_channels(dims) + dims->attention_layers * MR_INDEX_HEAD,
        MR_CONV_TAPS - 1);
    l.histories[MR_NGRAM_INPUTS] =
        carve_history(&next, dims->ngram_heads ? MR_STREAMS * dims->width : 0, MR_K_NGRAM_BACK);
    l.histories[MR_LAST_STREAMS] = carve_history(&next, streams, 1);
    l.drafted = (uint32_t)mr_carve(&next, FLOAT * streams);
    l.block_keys = mr_carve(&next, l.frames ? pages * l.page_keys : 0);
    l.bytes = mr_round_up(next, l.frame_bytes);
    return l;
}

mr_saved_form mr_saved_form_of(const mr_dims *dims, const mr_state_layout *state) {
    mr_saved_form form = {
        .checkpoint_bytes = state->matrix_bytes,
        .page_bytes = (uint64_t)state->page_cells + state->page_keys,
        .layout = (uint32_t)'G' << 24 | SAVED_VERSION << 16 | dims->draft_layers << 8 |
                  (state->cell_bytes == MR_K_INT8_CELL),
    };
    for (size_t i = 0; i < MR_HISTORIES; i++)
        form.checkpoint_bytes += FLOAT * state->histories[i].back * state->histories[i].at.width;
    return form;
}

static mr_k_vectors carve_vectors(mr_address *next, uint64_t rows, uint32_t stride) {
    uint64_t values = rows * stride;
    mr_k_vectors vectors = {.stride = stride};
    vectors.values = mr_carve(next, values * FLOAT);
    vectors.codes = mr_carve(next, values);
    vectors.groups = mr_carve(next, values / MR_K_GROUP * sizeof(mr_k_group));
    return vectors;
}

/* Those that last through a pass. */
static void carve_lasting(mr_pass_buffers *b, const mr_weights *weights, uint64_t rows, mr_address *next) {
    const mr_dims *dims = &weights->dims;
    b->inputs = mr_carve(next, mr_lay_out_inputs(weights, (uint32_t)rows, 0).end);
    b->streams = mr_carve(next, rows * mr_streams(dims) * mr_padded(dims->width) * FLOAT);
    b->inject = mr_carve(next, rows * MR_STREAMS * FLOAT);
    b->blocks = mr_carve(next, rows * dims->index_blocks * WORD);
}

static void carve_attention(mr_pass_buffers *b, const mr_dims *dims, uint64_t rows, uint32_t context,
                            mr_address *next) {
    uint64_t stride = dims->index_heads ? mr_score_stride(context) : 0;
    b->queries = mr_carve(next, rows * dims->heads * MR_HEAD * SHORT);
    b->index_queries = mr_carve(next, rows * dims->index_heads * MR_INDEX_HEAD * SHORT);
    b->score_floats = MR_MIN(rows * stride, MR_MAX(SCORE_FLOATS, MR_K_SCORE_ROWS * stride));
    b->scores = mr_carve(next, b->score_floats * FLOAT);
}

mr_decode_layout mr_lay_out_decode(const mr_weights *weights, const mr_dense_sizes *sizes,
                                   uint32_t max_context, mr_address base) {
    const mr_dims *dims = &weights->dims;
    const uint64_t rows = MR_DECODE_ROWS, stride = mr_padded(dims->width);
    uint32_t columns = MR_MAX(MR_MAX(sizes->delta_columns, sizes->attention_columns),
                              MR_MAX(sizes->ngram_columns, sizes->moe_columns));
    mr_decode_layout l = {0};
    carve_lasting(&l.common, weights, rows, &base);
    carve_attention(&l.common, dims, rows, max_context, &base);
    l.common.projected = mr_carve(&base, rows * columns * FLOAT);
    l.common.mixer_partial = mr_carve(&base, rows * MR_STREAMS * sizes->mixer_columns * FLOAT);
    l.common.vectors = mr_carve(&base, rows * stride * FLOAT);
    l.input = carve_vectors(&base, rows, (uint32_t)stride);
    l.woven = mr_carve(&base, rows * stride);
    l.inner = carve_vectors(&base, rows, widest_inner(dims));
    l.joined = carve_vectors(&base, rows * mr_streams(dims) * dims->draft_layers, mr_padded(2 * dims->width));
    l.mixer_scales = mr_carve(&base, rows * MR_STREAMS * FLOAT);
    l.attention_partial = mr_carve(&base, rows * dims->heads * MR_K_ATTEND_SPLITS * MR_K_PARTIAL * FLOAT);
    l.routing = mr_carve(&base, sizeof(mr_k_routing));
    l.hidden = mr_carve(&base, rows * dims->experts_used * 2 * mr_padded(dims->expert_width) * FLOAT);
    l.results = mr_carve(&base, rows * dims->experts_used * stride * FLOAT);
    l.shared_results = mr_carve(&base, rows * stride * FLOAT);

    l.table = mr_carve(&base, table_bytes(dims));
    l.report = mr_carve(&base, mr_lay_out_report(dims, MR_DECODE_ROWS, 0).end);
    l.marks = mr_carve(&base, MR_MAX_MARKS * sizeof(uint64_t));
    l.end = base;
    return l;
}

/* Starts one operation's scratch, which overlays the others': a projection's output, then whatever follows.
 */
static mr_address overlay(mr_prompt_layout *l, mr_address last_end, uint64_t projected_floats) {
    l->end = MR_MAX(l->end, last_end);
    mr_address next = l->common.projected;
    mr_carve(&next, projected_floats * FLOAT);
    return next;
}

mr_prompt_layout mr_lay_out_prompt(const mr_weights *weights, const mr_dense_sizes *sizes, uint32_t row_count,
                                   uint32_t context, uint64_t staged_bytes, mr_address base) {
    const mr_dims *dims = &weights->dims;
    const uint64_t rows = row_count, picks = rows * dims->experts_used, stride = mr_padded(dims->width);
    mr_prompt_layout l = {0};
    carve_lasting(&l.common, weights, rows, &base);
    l.normed = mr_carve(&base, rows * MR_MAX(mr_streams(dims) * stride, widest_inner(dims)) * SHORT);
    l.input = mr_carve(&base, rows * stride * SHORT);
    l.expanded = mr_carve(&base, sizes->expanded * SHORT);
    l.chosen = mr_carve(&base, picks * WORD);
    l.weights = mr_carve(&base, picks * FLOAT);
    l.slots = mr_carve(&base, picks * WORD);
    l.slot_rows = mr_carve(&base, picks * WORD);
    l.counts = mr_carve(&base, dims->experts * WORD);
    l.first_slots = mr_carve(&base, dims->experts * WORD);
    l.common.projected = l.common.mixer_partial = l.y = base;

    mr_address next = overlay(&l, base, rows * sizes->ngram_columns);
    l.slice_columns = MR_STREAMS * MR_MAX(sizes->mixer_columns, (uint32_t)stride);
    next = overlay(&l, next, rows * l.slice_columns);
    l.mixer_hidden = mr_carve(&next, rows * mr_padded(dims->mixer_rank) * SHORT);

    next = overlay(&l, next, rows * sizes->delta_columns);
    l.mixed = mr_carve(&next, rows * mr_delta_channels(dims) * FLOAT);
    l.gates = mr_carve(&next, rows * dims->value_heads * 4 * FLOAT);

    next = overlay(&l, next, rows * sizes->attention_columns);
    carve_attention(&l.common, dims, rows, context, &next);
    l.staged = mr_carve(&next, staged_bytes);

    next = overlay(&l, next, 0);
    l.joined =
        mr_carve(&next, rows * mr_streams(dims) * dims->draft_layers * mr_padded(2 * dims->width) * SHORT);
    l.common.vectors = mr_carve(&next, rows * stride * FLOAT);

    next = overlay(&l, next, rows * sizes->moe_columns);
    if (dims->experts) {
        l.hidden = mr_carve(&next, picks * mr_padded(dims->expert_width) * SHORT);
        l.shared_hidden = mr_carve(&next, rows * mr_padded(dims->shared_width) * SHORT);
        l.results = mr_carve(&next, picks * stride * SHORT);
        l.shared_results = mr_carve(&next, rows * stride * FLOAT);
    }
    l.end = MR_MAX(l.end, next);
    return l;
}

mr_host_layout mr_lay_out_host(const mr_weights *weights, const mr_state_layout *state, uint32_t max_rows) {
    const mr_dims *dims = &weights->dims;
    uint64_t cpu_picks = mr_most_cpu_picks(dims, max_rows);
    mr_host_layout l = {0};
    l.mailbox = mr_carve(&l.end, sizeof(mr_k_mailbox));
    l.inputs = mr_carve(&l.end, mr_lay_out_inputs(weights, max_rows, 0).end);
    l.report = mr_carve(&l.end, mr_lay_out_report(dims, MR_DECODE_ROWS, 0).end);
    l.table = mr_carve(&l.end, table_bytes(dims));
    l.logits = mr_carve(&l.end, FLOAT * MR_DECODE_ROWS * dims->vocabulary);
    l.counts = mr_carve(&l.end, dims->experts * WORD);
    l.first_slots = mr_carve(&l.end, dims->experts * WORD);
    l.marks = mr_carve(&l.end, MR_MAX_MARKS * sizeof(uint64_t));
    l.cpu_in = mr_carve(&l.end, cpu_picks * mr_padded(dims->width) * FLOAT);
    l.cpu_out = mr_carve(&l.end, cpu_picks * mr_padded(dims->width) * FLOAT);
    l.streams = mr_carve(&l.end, weights->whole ? mr_stream_bytes(dims, max_rows) : 0);
    l.ferry_bytes =
        MR_MIN(FERRY_BYTES,
               mr_round_up((state->matrix_bytes ? state->matrix_bytes : state->page_cells) / 4 + 1, 4096));
    l.ferries = mr_carve(&l.end, 2 * l.ferry_bytes);
    return l;
}
