/* Adding up what the back end, the sequence slots, pictures and the program itself need. */
#include "plan/budget.h"

#include "experts/experts.h"
#include "experts/sizes.h"
#include "model/inputs.h"
#include "plan/pictures.h"
#include "prefix_cache/slots.h"

/* What the driver adds to its context later: graphs, page tables, rounding of allocations. */
#define VRAM_MARGIN (96 * MR_MIB)

/* RAM that no back end counts: stacks and headers, the tokenizer and the sampler, a GPU driver's heap. */
#define RAM_PROGRAM (24 * MR_MIB)
#define RAM_PER_VOCAB_ENTRY 256
#define RAM_DRIVER (256 * MR_MIB)

enum { DEFAULT_BATCH = 4 };

mr_planner mr_planner_start(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options) {
    const mr_weights *weights = &model->weights;
    mr_planner p = {.model = model,
                    .hardware = hardware,
                    .options = options,
                    .expert_bytes = mr_all_expert_bytes(weights),
                    .largest_expert = mr_largest_expert(weights),
                    .smallest_expert = mr_largest_expert(weights)};
    for (uint32_t layer = 0; layer < mr_expert_layers(weights); layer++)
        p.smallest_expert = MR_MIN(p.smallest_expert, mr_bytes_in_layer(weights, layer));

    p.fixed = (moraine_plan){
        .cpu_kernels = mr_cpu_level_name(hardware->level),
        .threads = options->threads ? options->threads
                                    : MR_MAX(hardware->threads, hardware->gpu ? hardware->bulk_threads : 0),
        .ram_limit = mr_plan_ram_limit(hardware, options),
        .vram_limit = mr_plan_vram_limit(hardware, options),
        .disk_table = mr_matrix_bytes(&weights->ngram.table),
        .experts = mr_expert_total(weights),
        .kv = options->kv,
        .ram_cache = options->no_cache ? 0 : options->cache_ram,
        .layers = weights->dims.layers,
    };
    p.ram_usable = MR_MAX(p.fixed.ram_limit, mr_plan_ram_limit(hardware, &(moraine_options){0}));
    const mr_device_info *gpu = hardware->gpu;
    if (gpu) {
        p.fixed.device = gpu->name;
        p.fixed.driver = gpu->driver[0] ? gpu->driver : NULL;
        p.fixed.vram_total = gpu->vram_total;
        p.fixed.integrated = gpu->integrated;
        p.fixed.unified = gpu->vram_in_ram;
        p.fixed.kv_resident = p.fixed.unified ? 0 : options->kv_resident;
        p.fixed.vram_driver = gpu->vram_context + VRAM_MARGIN;
    }
    return p;
}

mr_plan_sizes mr_plan_measure(const mr_planner *p, uint32_t context, uint32_t prefill) {
    const mr_weights *weights = &p->model->weights;
    mr_plan_sizes sizes = {.plan = p->fixed};
    moraine_plan *plan = &sizes.plan;
    plan->max_context = context;
    plan->prefill = MR_MIN(prefill, context);
    plan->batch = MR_MIN(p->options->batch ? p->options->batch : DEFAULT_BATCH, plan->prefill);
    plan->spec = MR_MIN(p->options->spec ? p->options->spec : MR_DECODE_ROWS, plan->prefill);
    plan->vision_on_gpu =
        p->model->mmproj && p->hardware->gpu && !p->options->vision_on_cpu && weights->first_layer == 0;
    const mr_pictures_needs pictures = mr_plan_pictures(p->model, plan);
    plan->vision_loan = pictures.vram;
    plan->ram_vision = pictures.ram;
    plan->ram_work =
        pictures.ram + RAM_PROGRAM + (uint64_t)RAM_PER_VOCAB_ENTRY * weights->dims.vocabulary +
        (plan->batch + MR_IDLE_SLOTS) * (mr_slot_ram_bytes(context) + context * sizeof(moraine_token)) +
        mr_inputs_measure(p->model, plan->prefill);

    if (p->hardware->gpu) {
        mr_experts_needs needs = mr_experts_measure(weights, plan);
        plan->vram_dense = needs.vram_dense;
        plan->vram_work = needs.vram_work;
        plan->sequence_base = needs.sequence_base;
        plan->sequence_per_token = needs.sequence_per_token;
        plan->prompt_loan = MR_MAX(needs.prefill_workspace, plan->vision_loan);
        plan->ram_work += RAM_DRIVER + needs.ram_work;
        plan->kv_resident = needs.ram_per_token ? needs.resident_tokens : 0;
        plan->ram_per_token = needs.ram_per_token;
        plan->ram_sequences = mr_round_up(context, MR_PAGE_TOKENS) * needs.ram_per_token;
        sizes.checkpoint_bytes = needs.checkpoint_bytes;
        sizes.page_bytes = needs.page_bytes;
        sizes.stream_buffers = needs.stream_buffers;
        sizes.base = plan->vram_driver + plan->vram_dense + plan->vram_work;
    } else {
        mr_cpu_needs needs =
            mr_cpu_measure(weights, p->hardware->level, plan->kv, plan->threads, plan->prefill);
        plan->sequence_base = needs.sequence_base;
        plan->sequence_per_token = needs.sequence_per_token;
        plan->ram_work += needs.work;
        sizes.checkpoint_bytes = needs.checkpoint_bytes;
        sizes.page_bytes = needs.page_bytes;
        sizes.base = plan->ram_work + plan->ram_cache;
        sizes.mapped_dense = mr_experts_measure(weights, plan).vram_dense;
    }
    sizes.sequence = mr_plan_sequence(plan, context);
    return sizes;
}

uint64_t mr_plan_min_ram(const moraine_plan *plan) {
    return plan->ram_work + plan->ram_sequences + plan->ram_cache;
}

uint64_t mr_plan_room(const mr_planner *p, const mr_plan_sizes *sizes) {
    const moraine_plan *plan = &sizes->plan;
    if (!plan->device)
        return mr_sub_or_zero(MR_MIN(plan->ram_limit, mr_sub_or_zero(p->ram_usable, sizes->mapped_dense)),
                              sizes->base);
    const uint64_t shared = mr_sub_or_zero(plan->ram_limit, mr_plan_min_ram(plan));
    return mr_sub_or_zero(plan->unified ? MR_MIN(mr_sub_or_zero(plan->vram_limit, plan->ram_work), shared)
                                        : plan->vram_limit,
                          sizes->base);
}

uint32_t mr_plan_max_cached(const mr_planner *p) {
    return p->fixed.unified || !p->fixed.device ? 0
           : p->options->limit_experts          ? MR_MIN(p->options->expert_cache, p->fixed.experts)
                                                : p->fixed.experts;
}

bool mr_plan_all_in_vram(const mr_planner *p, const mr_plan_sizes *sizes) {
    return sizes->plan.device && mr_plan_max_cached(p) == sizes->plan.experts &&
           p->expert_bytes + sizes->sequence + sizes->plan.prompt_loan <= mr_plan_room(p, sizes);
}

uint64_t mr_plan_peak_use(const mr_planner *p, const mr_plan_sizes *sizes) {
    return sizes->sequence + sizes->plan.prompt_loan +
           (mr_plan_all_in_vram(p, sizes) ? 0 : sizes->stream_buffers);
}

bool mr_plan_fits(const mr_planner *p, uint32_t context, uint32_t prefill) {
    mr_plan_sizes sizes = mr_plan_measure(p, context, prefill);
    return mr_plan_peak_use(p, &sizes) <= mr_plan_room(p, &sizes) &&
           mr_plan_min_ram(&sizes.plan) <= sizes.plan.ram_limit;
}
