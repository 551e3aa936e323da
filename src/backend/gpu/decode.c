/* The operations of a decode pass. What they launch depends on the number of rows and on nothing else, so a
 * pass can be recorded once and replayed. */
#include "backend/gpu/pass.h"

#include <stdlib.h>

enum {
    WARP = 32,
    LANE_SHARE = 5,           /* groups or octets of a row that a lane should get at least */
    STAGED_BUDGET = 44 << 10, /* shared memory for a block's weights, where the rows allow a choice */
};

static uint32_t knob(const char *name, uint32_t fallback) {
    const char *text = getenv(name);
    return text ? (uint32_t)atoi(text) : fallback;
}

/* Up to `most` bytes of the dense weights from `from` on. */
static mr_k_ahead ahead_of(const mr_gpu *gpu, mr_address from, uint64_t most) {
    return (mr_k_ahead){from, (uint32_t)MR_MIN(most, gpu->dense.end - from)};
}

static mr_address past(const mr_projection *projection) {
    const mr_k_matrix *last = &projection->matrices[projection->count - 1];
    return mr_round_up(last->data + (uint64_t)last->rows * last->row_bytes, 256);
}

/* The blocks that draw it in. */
static uint32_t drawers(const mr_gpu *gpu, mr_k_ahead ahead, uint32_t busy) {
    uint32_t count = gpu->info->multiprocessors;
    return ahead.bytes ? MR_MAX(count / 4, count - MR_MIN(busy, count)) : 0;
}

static uint32_t staged_bytes(const mr_k_matrix *matrix, uint32_t lanes) {
    bool quantised = mr_type_describe(matrix->type)->block_values > 1;
    return quantised ? (uint32_t)mr_round_up(2ULL * WARP / lanes * matrix->row_bytes + 18, 16) : 0;
}

static mr_k_product product_of(mr_k_matrix matrix, uint32_t column) {
    uint32_t units = matrix.cols / (staged_bytes(&matrix, WARP) ? MR_K_GROUP : 8), lanes = 4;
    while (lanes < WARP &&
           (units >= 2 * lanes * LANE_SHARE || MR_K_DOT_WARPS * staged_bytes(&matrix, lanes) > STAGED_BUDGET))
        lanes *= 2;
    uint32_t blocks = mr_blocks(matrix.rows, MR_K_DOT_WARPS * 2 * WARP / lanes);
    return (mr_k_product){matrix, lanes, blocks, staged_bytes(&matrix, lanes), column};
}

static size_t product_shared(const mr_k_product *product) {
    return (size_t)MR_K_DOT_WARPS * product->staged;
}

/* An expert's down also keeps its inputs there. */
static size_t down_shared(const mr_k_product *product, uint32_t rows) {
    size_t values = (size_t)rows * mr_padded(product->matrix.cols);
    return product->staged ? product_shared(product) + values + values / MR_K_GROUP * sizeof(mr_k_group)
                           : values * sizeof(float);
}

static size_t projection_shared(const mr_projection *projection) {
    size_t most = 0;
    for (uint32_t i = 0; i < projection->count; i++) {
        mr_k_product product = product_of(projection->matrices[i], 0);
        most = MR_MAX(most, product_shared(&product));
    }
    return most;
}

static void run_projection(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_project project) {
    uint32_t blocks = 0;
    project.in.stride = mr_padded(projection->matrices[0].cols);
    for (uint32_t i = 0; i < projection->count; i++) {
        project.products[i] = product_of(projection->matrices[i], projection->columns[i]);
        blocks += project.products[i].blocks;
    }
    MR_LAUNCH(gpu, project, label, blocks + drawers(gpu, project.ahead, blocks), 1, projection_shared(projection),
              project);
}

static void project(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_vectors in, uint64_t ahead) {
    run_projection(gpu, label, projection,
                   (mr_k_project){.in = in,
                                  .out = gpu->buffers->projected,
                                  .out_stride = projection->columns[projection->count],
                                  .rows = gpu->batch->rows,
                                  .ahead = ahead_of(gpu, past(projection), ahead)});
}

/* R += w (out . inner) */
static void write_streams(mr_gpu *gpu, const char *label, const mr_projection *out) {
    run_projection(gpu, label, out,
                   (mr_k_project){.in = gpu->decode.inner,
                                  .out = gpu->buffers->streams,
                                  .inject = gpu->buffers->inject,
                                  .out_stride = gpu->stride,
                                  .rows = gpu->batch->rows,
                                  .ahead = ahead_of(gpu, past(out), knob("K_OUT", 0) << 10)});
}

static mr_k_vectors inner_rows(const mr_gpu *gpu, const mr_projection *reader) {
    mr_k_vectors inner = gpu->decode.inner;
    inner.stride = mr_padded(reader->matrices[0].cols);
    return inner;
}

static void ngram(mr_gpu *gpu) {
    mr_k_unpack unpack = {mr_gpu_ngram_rows(gpu), inner_rows(gpu, &gpu->dense.ngram)};
    MR_LAUNCH(gpu, unpack_rows, "n-gram rows", gpu->batch->rows, mr_blocks(unpack.out.stride / 8, MR_K_FLAT_THREADS), 0,
              unpack);
    project(gpu, "n-gram projection", &gpu->dense.ngram, unpack.out, 0);
    mr_gpu_add_ngram(gpu);
}

static void mix(mr_gpu *gpu, const mr_dense_mixer *dense, mr_address streams, uint32_t rows) {
    const mr_decode_layout *buffers = &gpu->decode;
    mr_k_mixer mixer = {
        .down = dense->down.matrices[MR_MIXER_DOWN],
        .up = dense->up.matrices[0],
        .inject = dense->down.matrices[MR_MIXER_INJECT],
        .streams = streams,
        .norm = dense->norm,
        .partial = buffers->common.mixer_partial,
        .scales = buffers->mixer_scales,
        .weights = buffers->common.inject,
        .out = buffers->input,
        .width = gpu->dims->width,
        .partial_stride = gpu->sizes.mixer_columns,
        .rows = rows,
        .epsilon = gpu->dims->epsilon,
        .ahead = ahead_of(gpu, past(&dense->down), knob("K_DOWN", 0) << 10),
    };
    uint32_t blocks = mr_blocks(mixer.down.rows, MR_K_DOWN_ROWS) + (mixer.inject.rows > 0);
    MR_LAUNCH(gpu, mix_down, "mixer down", blocks + drawers(gpu, mixer.ahead, MR_STREAMS * blocks), MR_STREAMS,
              rows * sizeof(float[MR_K_DOWN_ROWS + 1][MR_K_DOWN_THREADS / WARP]), mixer);

    mixer.ahead = ahead_of(gpu, past(&dense->up), knob("K_UP", 0) << 10);
    blocks = mr_blocks(mixer.width, MR_K_GROUP);
    size_t floats = mr_round_up(mixer.down.rows, MR_K_UP_SPAN) + (size_t)MR_STREAMS * MR_K_GROUP;
    MR_LAUNCH(gpu, mix_up, "mixer up", blocks + drawers(gpu, mixer.ahead, blocks), 1, rows * floats * sizeof(float),
              mixer);
}

static void read_streams(mr_gpu *gpu, const mr_dense_mixer *mixer) {
    mix(gpu, mixer, gpu->buffers->streams, gpu->batch->rows);
}

static void delta(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    uint32_t rows = gpu->batch->rows;
    project(gpu, "DeltaNet in", &dense->in, gpu->decode.input, 0);
    mr_k_delta step = mr_gpu_delta_arguments(gpu, layer);
    step.out = inner_rows(gpu, &dense->out);
    step.ahead = ahead_of(gpu, dense->out.matrices[0].data, knob("K_DELTA", 0) << 10);
    MR_LAUNCH(gpu, delta_step, "DeltaNet", step.value_heads + drawers(gpu, step.ahead, step.value_heads), rows,
              rows * sizeof(float[MR_K_DELTA_FLOATS]), step);
    write_streams(gpu, "DeltaNet out", &dense->out);
}

static void attention(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    project(gpu, "attention in", &dense->in, gpu->decode.input, 0);
    mr_k_attention a = mr_gpu_attention_arguments(gpu, layer);
    a.partial = gpu->decode.attention_partial;
    a.out = inner_rows(gpu, &dense->out);
    a.splits = MR_K_ATTEND_SPLITS;
    a.row_count = gpu->batch->rows;
    a.tile_rows = 1; /* the rows may be of different sequences */
    a.score_stride = mr_score_stride(gpu->max_context);
    a.ahead = ahead_of(gpu, dense->out.matrices[0].data, knob("K_DELTA", 0) << 10);
    mr_gpu_prepare_attention(gpu, &a);
    if (a.index_heads && gpu->max_context / MR_INDEX_BLOCK > a.index_blocks)
        mr_gpu_select_blocks(gpu, &a, MR_MIN(mr_blocks(gpu->max_context, MR_K_PAGE), 2 * gpu->info->multiprocessors));
    mr_gpu_attend(gpu, &a);
    MR_LAUNCH(gpu, attention_merge, "attention merge", a.heads + drawers(gpu, a.ahead, a.heads), a.row_count, 0, a);
    write_streams(gpu, "attention out", &dense->out);
}

static mr_k_moe moe_arguments(const mr_gpu *gpu, uint32_t layer, uint32_t rows) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const mr_decode_layout *buffers = &gpu->decode;
    const mr_dims *dims = gpu->dims;
    mr_report_layout report = mr_lay_out_report(dims, rows, buffers->report);
    mr_k_moe a = {
        .projected = buffers->common.projected,
        .table = buffers->table + sizeof(uint64_t) * layer * dims->experts,
        .orders = gpu->inputs.orders,
        .routing = buffers->routing,
        .record = report.records + layer * sizeof(mr_k_record),
        .picks = report.picks + sizeof(uint16_t) * layer * rows * dims->experts_used,
        .timed_out = report.timed_out,
        .mailbox = gpu->host_address + gpu->host_layout.mailbox,
        .cpu_in = gpu->host_address + gpu->host_layout.cpu_in,
        .cpu_out = gpu->host_address + gpu->host_layout.cpu_out,
        .in = buffers->input,
        .shared_down = product_of(dense->shared_down.matrices[0], 0),
        .hidden = buffers->hidden,
        .results = buffers->results,
        .streams = buffers->common.streams,
        .inject = buffers->common.inject,
        .projected_stride = dense->moe.columns[dense->moe.count],
        .shared_router_column = dense->moe.columns[MR_MOE_SHARED_ROUTER],
        .shared_gate_column = dense->moe.columns[MR_MOE_SHARED_GATE],
        .shared_up_column = dense->moe.columns[MR_MOE_SHARED_UP],
        .layer = layer,
        .rows = rows,
        .experts = dims->experts,
        .used = dims->experts_used,
        .hidden_stride = mr_padded(dims->expert_width),
    };
    for (int part = 0; part < MR_PARTS; part++)
        a.routed[part] = product_of(mr_gpu_expert_part(&gpu->backend.weights->layers[layer].moe, part), 0);
    return a;
}

static size_t experts_in_shared(const mr_k_moe *a) {
    return MR_MAX(product_shared(&a->routed[MR_GATE]), product_shared(&a->routed[MR_UP]));
}

static size_t experts_out_shared(const mr_k_moe *a) {
    return MR_MAX(down_shared(&a->routed[MR_DOWN], a->rows), down_shared(&a->shared_down, a->rows));
}

static void moe(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    project(gpu, "router, shared in", &dense->moe, gpu->decode.input, 0);
    mr_k_moe a = moe_arguments(gpu, layer, gpu->batch->rows);
    uint32_t jobs = MR_MIN(a.rows * a.used, a.experts);
    a.ahead = ahead_of(gpu, past(&dense->moe), knob("K_ROUTE", 0) << 10);
    MR_LAUNCH(gpu, route, "routing", 1 + drawers(gpu, a.ahead, 1), 1, MR_K_ROUTE_SHARED, a);
    if (gpu->mode == MR_PASS_STEPS)
        mr_event_record(gpu->reached, gpu->stream);
    MR_LAUNCH(gpu, experts_in, "experts in", a.routed[MR_GATE].blocks + a.routed[MR_UP].blocks, jobs,
              experts_in_shared(&a), a);
    MR_LAUNCH(gpu, experts_out, "experts out", MR_MAX(a.routed[MR_DOWN].blocks, a.shared_down.blocks), jobs + 1,
              experts_out_shared(&a), a);
    if (gpu->mode == MR_PASS_STEPS) {
        mr_event_sync(gpu->reached);
        mr_mailbox_answer(gpu, layer);
    }
    uint32_t blocks = mr_blocks(gpu->stride / 4, MR_K_COMBINE_THREADS);
    a.ahead = ahead_of(gpu, past(&dense->moe) + a.ahead.bytes, knob("K_COMBINE", 0) << 10);
    MR_LAUNCH(gpu, combine, "experts' sum, CPU wait", blocks + drawers(gpu, a.ahead, blocks), a.rows, 0, a);
}

void mr_decode_logits(mr_gpu *gpu, mr_address streams, uint32_t rows) {
    mix(gpu, &gpu->dense.output_mixer, streams, rows);
    run_projection(gpu, "logits", &gpu->dense.output,
                   (mr_k_project){.in = gpu->decode.input,
                                  .out = gpu->decode.logits,
                                  .out_stride = gpu->dims->vocabulary,
                                  .rows = rows});
}

/* The host gets its report first, and plans the next pass while the logits are made. */
static void logits(mr_gpu *gpu) {
    uint32_t rows = gpu->batch->rows;
    mr_k_copy report = {
        .to = gpu->host_address + gpu->host_layout.report,
        .from = gpu->decode.report,
        .pieces = (uint32_t)(mr_lay_out_report(gpu->dims, rows, 0).end / 16),
        .flag = gpu->host_address + gpu->host_layout.mailbox + offsetof(mr_k_mailbox, posted),
        .flag_value = gpu->inputs.orders + offsetof(mr_k_orders, finish),
    };
    MR_LAUNCH(gpu, copy_pieces, "to the host", 1, 1, 0, report);
    gpu->reported = true;
    if (gpu->batch->logit_count)
        mr_decode_logits(gpu, gpu->buffers->streams, rows);
}

const mr_pass_ops mr_decode_ops = {mr_gpu_embed, ngram, read_streams, delta, attention, moe, logits};

moraine_status mr_decode_check(const mr_gpu *gpu, moraine_error *error) {
    size_t most = MR_MAX(projection_shared(&gpu->dense.ngram), projection_shared(&gpu->dense.output));
    for (uint32_t layer = 0; layer < gpu->dims->layers; layer++) {
        const mr_dense_layer *dense = &gpu->dense.layers[layer];
        mr_k_moe a = moe_arguments(gpu, layer, MR_DECODE_ROWS);
        size_t needs[] = {projection_shared(&dense->in), projection_shared(&dense->out), projection_shared(&dense->moe),
                          experts_in_shared(&a), experts_out_shared(&a)};
        for (size_t i = 0; i < MR_COUNT(needs); i++)
            most = MR_MAX(most, needs[i]);
    }
    if (most > gpu->info->shared_bytes)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "this model's rows need %zu bytes of shared memory and %s has %u: use --devices cpu", most,
                       gpu->info->name, gpu->info->shared_bytes);
    return MORAINE_OK;
}
