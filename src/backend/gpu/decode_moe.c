/* The MoE of a decode pass: y = sigmoid(shared_router . u) * Shared(u) + the sum over the top-k experts e of
 * p[e] * Expert[e](u), where an expert is down . (silu(gate . u) * (up . u)).
 *
 * The routing kernel looks each pick up in the expert table, and posts the CPU's share of the cache misses to
 * the mailbox. The GPU computes the hits and its own share meanwhile, and the combining kernel waits for the
 * CPU. */
#include "backend/gpu/kernels/expert_args.h"
#include "backend/gpu/ops.h"

enum { CACHE_LINE = 128 };

/* The shared memory in which a block keeps the inputs of a matrix of type `type`. */
static size_t input_bytes(mr_type type, uint32_t width, uint32_t rows) {
    size_t values = (size_t)rows * mr_padded(width);
    return mr_is_quantised(type) ? values + values / MR_K_GROUP * sizeof(mr_k_group) : values * sizeof(float);
}

static size_t route_shared(const mr_moe *moe, uint32_t rows) {
    const mr_matrix *down = &moe->shared[MR_DOWN];
    return MR_MAX(MR_K_ROUTE_SHARED + rows * sizeof(uint32_t[MR_K_TOP_K_WORDS]),
                  MR_K_MATVEC_SHARED + input_bytes(down->type, down->cols, rows + rows % 2));
}

typedef struct expert_launch {
    mr_k_experts arguments;
    uint32_t blocks;
    size_t shared;
} expert_launch;

/* Whether a multiprocessor holds two blocks, so that one computes while the other's weights arrive. */
static bool two_blocks_fit(const mr_gpu *gpu, size_t shared) {
    enum { RESERVED = 1024 }; /* by CUDA, for each block */
    return 2 * (shared + RESERVED) <= gpu->info->multiprocessor_shared_bytes;
}

/* For gate and up together, or for down. */
static expert_launch plan_experts(const mr_gpu *gpu, uint32_t layer, int first_part, uint32_t rows) {
    const mr_moe *moe = &gpu->backend.weights->layers[layer].moe;
    const bool down = first_part == MR_DOWN;
    const int type = down ? gpu->kernels.experts[layer].out_type : gpu->kernels.experts[layer].in_type;
    const uint32_t panel_rows = MR_K_PANEL_ROWS(type, down);
    mr_k_experts a = {
        .jobs = gpu->decode.routing + offsetof(mr_k_routing, jobs),
        .scales = gpu->dense.layers[layer].expert_scales,
        .rows = moe->routed[first_part].rows,
        .cols = moe->routed[first_part].cols,
        .batch = type < 0 ? 1 : MR_MIN(rows, MR_K_EXPERT_BATCH),
        .in = gpu->decode.input,
        .hidden_stride = mr_padded(gpu->dims->expert_width),
        .hidden = gpu->decode.hidden,
        .results = gpu->decode.results,
    };
    for (int i = 0; i < (down ? 1 : 2); i++) {
        const int part = first_part + i;
        const mr_matrix *matrix = &moe->routed[part];
        a.parts[i].offset = (uint32_t)mr_expert_offset(moe, part);
        a.parts[i].row_bytes = (uint32_t)matrix->row_bytes;
        a.parts[i].type = matrix->type;
        /* A panel may start anywhere in a cache line, and the kernel reads one word past it. */
        if (mr_is_quantised(matrix->type))
            a.panel_bytes =
                MR_MAX(a.panel_bytes,
                       (uint32_t)mr_round_up(panel_rows * matrix->row_bytes + CACHE_LINE + 4, CACHE_LINE));
    }
    if (a.panel_bytes)
        a.input_bytes = a.cols / (MR_K_SPAN_GROUPS(type) * MR_K_GROUP) * MR_K_SPAN_INPUT_BYTES(type);

    const size_t fixed = MR_K_CODEBOOK_BYTES(type) + 2 * (size_t)a.panel_bytes + MR_K_EXPERT_BARRIER;
    const size_t each = a.input_bytes;
    while (a.batch > 1 &&
           (fixed + a.batch * each > mr_launch_shared_limit(&gpu->kernels) ||
            (two_blocks_fit(gpu, fixed + 2 * each) && !two_blocks_fit(gpu, fixed + a.batch * each))))
        a.batch--;
    return (expert_launch){a, mr_blocks(a.rows, (uint64_t)panel_rows * (down ? 2 : 1)),
                           fixed + a.batch * each};
}

static void run_experts(mr_gpu *gpu, uint32_t layer) {
    const mr_expert_kernels *kernels = &gpu->kernels.experts[layer];
    const uint32_t rows = gpu->pass.batch->rows,
                   jobs = MR_MIN(rows * gpu->dims->experts_used, mr_experts_in(gpu->dims, layer));
    expert_launch in = plan_experts(gpu, layer, MR_GATE, rows), out = plan_experts(gpu, layer, MR_DOWN, rows);
    if (layer < MR_K_KEEPING_LAYERS)
        in.arguments.keep_at = out.arguments.keep_at =
            gpu->pass.inputs.params + offsetof(mr_k_pass_params, keep_at) + layer * sizeof(mr_address);

    mr_launch(&gpu->kernels, kernels->in, "experts gate, up", (mr_grid){in.blocks, jobs, 1}, in.shared,
              &in.arguments, sizeof in.arguments);
    mr_launch(&gpu->kernels, kernels->out, "experts down", (mr_grid){out.blocks, jobs, 1}, out.shared,
              &out.arguments, sizeof out.arguments);
}

static mr_k_route route_arguments(const mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const mr_dims *dims = gpu->dims;
    const uint32_t rows = gpu->pass.batch->rows;
    const mr_report_layout report = mr_lay_out_report(dims, rows, gpu->decode.report);
    return (mr_k_route){
        .layer = layer,
        .rows = rows,
        .experts = mr_experts_in(dims, layer),
        .used = dims->experts_used,
        .projected = gpu->pass.buffers->projected,
        .projected_stride = dense->moe.columns[dense->moe.count],
        .gate_column = dense->moe.columns[MR_MOE_SHARED_GATE],
        .up_column = dense->moe.columns[MR_MOE_SHARED_UP],
        .stride = gpu->stride,
        .table = gpu->decode.expert_table + sizeof(uint64_t) * layer * dims->experts,
        .params = gpu->pass.inputs.params,
        .routing = gpu->decode.routing,
        .stats = report.layer_stats + layer * sizeof(mr_k_layer_stats),
        .picks = report.picks + sizeof(uint16_t) * layer * rows * dims->experts_used,
        .shared_down = mr_matvec_plan(gpu, dense->shared_down.matrices[0]),
        .shared_results = gpu->decode.shared_results,
        .mailbox = gpu->host_address + gpu->host_layout.mailbox,
        .in = gpu->decode.input.values,
        .cpu_in = gpu->host_address + gpu->host_layout.cpu_in,
    };
}

void mr_decode_moe(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_decode_matvec_batch(gpu, "router, shared gate, up", &dense->moe, gpu->decode.input);
    const mr_k_route route = route_arguments(gpu, layer);
    MR_LAUNCH(&gpu->kernels, moe_route, "top-k, shared down", 1 + mr_matvec_blocks(&route.shared_down), 1,
              route_shared(&gpu->backend.weights->layers[layer].moe, route.rows), route);

    if (gpu->pass.mode == MR_PASS_EAGER)
        mr_event_record(gpu->pass.routed, gpu->stream);
    run_experts(gpu, layer);
    if (gpu->pass.mode == MR_PASS_EAGER) {
        mr_event_sync(gpu->pass.routed);
        mr_mailbox_answer(gpu, layer);
    }

    mr_k_combine combine = {
        .stride = gpu->stride,
        .used = route.used,
        .logit_stride = route.projected_stride,
        .layer = layer,
        .routing = route.routing,
        .results = gpu->decode.results,
        .shared_results = route.shared_results,
        .shared_logits = route.projected + sizeof(float) * dense->moe.columns[MR_MOE_SHARED_ROUTER],
        .streams = gpu->pass.buffers->streams,
        .inject = gpu->pass.buffers->inject,
        .stats = route.stats,
        .params = route.params,
        .timed_out = mr_lay_out_report(gpu->dims, route.rows, gpu->decode.report).timed_out,
        .mailbox = route.mailbox,
        .cpu_out = gpu->host_address + gpu->host_layout.cpu_out,
    };
    MR_LAUNCH_EITHER(&gpu->kernels, mr_has_hc(gpu->dims), moe_combine, moe_combine_single,
                     "MoE combine, CPU wait", mr_blocks(gpu->stride / 4, MR_K_COMBINE_THREADS), route.rows, 0,
                     combine);
}

/* The kernels copy what they have staged in shared memory, and they stage only quantised matrices. */
bool mr_gpu_can_keep(const mr_gpu *gpu, uint32_t layer) {
    const mr_matrix *parts = gpu->backend.weights->layers[layer].moe.routed;
    return layer < MR_K_KEEPING_LAYERS && mr_is_quantised(parts[MR_GATE].type) &&
           mr_is_quantised(parts[MR_UP].type) && mr_is_quantised(parts[MR_DOWN].type);
}

void mr_gpu_keep_at(mr_gpu *gpu, uint32_t layer, mr_address slot) {
    mr_k_pass_params *params = mr_host(gpu, gpu->host_layout.inputs);
    params->keep_at[layer] = slot;
}

moraine_status mr_decode_check(const mr_gpu *gpu, moraine_error *error) {
    for (uint32_t layer = 0; gpu->dims->experts && layer < mr_gpu_layers(gpu->dims); layer++) {
        const mr_moe *moe = &gpu->backend.weights->layers[layer].moe;
        size_t in = plan_experts(gpu, layer, MR_GATE, MR_DECODE_ROWS).shared;
        size_t out = plan_experts(gpu, layer, MR_DOWN, MR_DECODE_ROWS).shared;
        size_t route = route_shared(moe, MR_DECODE_ROWS), needed = MR_MAX(MR_MAX(in, out), route);
        if (needed > mr_launch_shared_limit(&gpu->kernels))
            return mr_fail(
                error, MORAINE_ERROR_DEVICE,
                "the experts of layer %u need %zu bytes of shared memory and %s has %u: use --devices cpu",
                layer, needed, gpu->info->name, mr_launch_shared_limit(&gpu->kernels));
    }
    return MORAINE_OK;
}
