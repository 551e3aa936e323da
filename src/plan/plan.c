/* Choosing the default context and micro-batch, and the error messages when nothing fits. */
#include "plan/plan.h"

#include "base/callbacks.h"
#include "plan/placement.h"

#include <inttypes.h>

enum {
    GPU_PREFILL = 8192,     /* every uncached expert crosses PCIe once a chunk, so chunks should be few */
    REDUCED_PREFILL = 2048, /* but this costs less than reading experts from the disk */
    CPU_PREFILL = 512,      /* gives an expert ten rows, enough to pay for decoding its weights */
    MIN_PREFILL = 64,       /* defaults are lowered no further than these two */
    MIN_CONTEXT = 1024,
    AGENT_CONTEXT = 65536, /* a context below this is worse than a small expert cache */
};

static double gib(uint64_t bytes) {
    return (double)bytes / MR_GIB;
}

/* ---- The defaults ---- */

/* Whether a full-length sequence would leave the experts less than they need, and also less than half of the
 * room or three quarters of the RAM. On unified memory the room is that RAM. */
static bool crowds_out_experts(const mr_planner *p, uint32_t context, uint32_t prefill) {
    mr_plan_sizes sizes = mr_plan_measure(p, context, prefill);
    const uint64_t all = mr_plan_room(p, &sizes), for_experts = sizes.plan.unified ? all / 8 * 7 : all / 2;
    return sizes.sequence + MR_MIN(for_experts, p->expert_bytes) > all ||
           sizes.plan.ram_sequences + MR_MIN(sizes.plan.ram_limit / 4 * 3, p->expert_bytes) >
               sizes.plan.ram_limit;
}

static uint32_t default_context(const mr_planner *p, uint32_t prefill) {
    uint32_t context = p->model->weights.dims.context;
    while (context > MIN_CONTEXT && (!mr_plan_fits(p, context, prefill) ||
                                     (context > AGENT_CONTEXT && crowds_out_experts(p, context, prefill))))
        context = MR_MAX(context / 2, MIN_CONTEXT);
    return context;
}

static uint32_t max_prefill(const mr_planner *p) {
    const uint32_t asked = p->options->max_prefill;
    return p->hardware->gpu ? (asked ? asked : GPU_PREFILL)
                            : MR_MIN(asked ? asked : CPU_PREFILL, CPU_PREFILL);
}

static uint32_t default_prefill(const mr_planner *p, uint32_t context) {
    uint32_t prefill = max_prefill(p);
    while (prefill > MIN_PREFILL && !mr_plan_fits(p, context, prefill))
        prefill /= 2;
    return prefill;
}

static bool reads_files(const moraine_plan *plan) {
    return plan->device ? plan->mode >= MORAINE_MODE_DISK : plan->experts_on_disk > 0;
}

/* Lowers the defaults, first the context and then the prefill, if that keeps every expert off the disk. */
static moraine_plan place_off_disk(const mr_planner *p, uint32_t context, uint32_t prefill) {
    const moraine_plan usual = mr_plan_place_experts(p, context, prefill);
    moraine_plan plan = usual;
    while (reads_files(&plan)) {
        if (!p->options->max_context && context > AGENT_CONTEXT)
            context = MR_MAX(context / 2, AGENT_CONTEXT);
        else if (!p->options->prefill && prefill > REDUCED_PREFILL)
            prefill /= 2;
        else
            return usual;
        plan = mr_plan_place_experts(p, context, prefill);
    }
    return plan;
}

/* ---- Refusals ---- */

/* Between a context that fits and one that does not. */
static uint32_t longest_context(const mr_planner *p, uint32_t fitting, uint32_t too_long, uint32_t prefill) {
    while (too_long - fitting > 1) {
        uint32_t middle = fitting + (too_long - fitting) / 2;
        if (mr_plan_fits(p, middle, prefill))
            fitting = middle;
        else
            too_long = middle;
    }
    return fitting;
}

/* The least that a context takes, whether or not it fits. */
static moraine_plan minimal_plan(const mr_planner *p, uint32_t context, uint32_t prefill) {
    const mr_plan_sizes sizes = mr_plan_measure(p, context, prefill);
    moraine_plan plan = sizes.plan;
    plan.mode = MORAINE_MODE_MAPPED;
    plan.sequence_room = sizes.sequence;
    plan.vram_pool = plan.device ? mr_plan_peak_use(p, &sizes) : 0;
    mr_plan_add_up(p, &sizes, &plan);
    plan.page_cache = sizes.mapped_dense;
    plan.experts_in_vram = plan.experts_in_ram = 0;
    plan.experts_on_disk = plan.experts;
    plan.disk_experts = p->expert_bytes;
    return plan;
}

static moraine_status refuse_memory(const char *kind, uint64_t needed, uint64_t limit, const char *remedy,
                                    moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_MEMORY,
                   "the model needs at least %.2f GiB of %s and may use %.2f GiB, which is %" PRIu64
                   " MiB short: %s, or see `moraine list` for a release that fits",
                   gib(needed), kind, gib(limit), mr_divide_up(mr_sub_or_zero(needed, limit), MR_MIB),
                   remedy);
}

static moraine_status refuse_hardware(const mr_planner *p, const moraine_plan *minimal,
                                      moraine_error *error) {
    const moraine_options *options = p->options;
    const uint64_t ram = mr_plan_ram_taken(minimal);
    const uint64_t vram = minimal->vram_bytes + (minimal->unified ? minimal->ram_work : 0);
    if (vram > minimal->vram_limit && (!minimal->unified || ram <= minimal->ram_limit))
        return refuse_memory("VRAM", vram, minimal->vram_limit,
                             options->vram == minimal->vram_limit ? "raise --vram"
                             : options->reserve_vram              ? "lower --vram-reserve-mib"
                             : minimal->unified                   ? "raise ttm.pages_limit"
                                                                  : "close programs that use the GPU",
                             error);
    if (ram <= minimal->ram_limit)
        return refuse_memory("RAM", ram + minimal->page_cache, p->ram_usable, "close other programs", error);
    return refuse_memory("RAM", ram, minimal->ram_limit,
                         minimal->ram_cache                   ? "lower --cache-ram"
                         : options->ram == minimal->ram_limit ? "raise --ram"
                                                              : "close other programs",
                         error);
}

/* Says why `context` and `prefill` do not fit, which is the hardware's fault if nothing would. */
static moraine_status refuse(const mr_planner *p, uint32_t context, uint32_t prefill, moraine_plan *plan,
                             moraine_error *error) {
    uint32_t min_context = MR_MIN(context, MIN_CONTEXT), min_prefill = MR_MIN(prefill, MIN_PREFILL);
    if (!mr_plan_fits(p, min_context, min_prefill)) {
        *plan = minimal_plan(p, min_context, min_prefill);
        return refuse_hardware(p, plan, error);
    }
    if (mr_plan_fits(p, context, min_prefill))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a prefill of %" PRIu32 " rows does not fit beside a context of %" PRIu32
                       " tokens, but one of %" PRIu32 " does: lower --prefill",
                       prefill, context, default_prefill(p, context));
    *plan = minimal_plan(p, context, min_prefill);
    mr_plan_sizes sizes = mr_plan_measure(p, context, min_prefill);
    const bool lacks_room = mr_plan_peak_use(p, &sizes) > mr_plan_room(p, &sizes);
    return mr_fail(
        error, MORAINE_ERROR_CONTEXT,
        "a context of %" PRIu32 " tokens needs %.2f GiB of %s and %.2f GiB are left, enough for %" PRIu32
        ": lower --max-context",
        context, gib(lacks_room ? mr_plan_peak_use(p, &sizes) : sizes.plan.ram_sequences),
        sizes.plan.device && !sizes.plan.unified && lacks_room ? "VRAM" : "RAM",
        gib(lacks_room ? mr_plan_room(p, &sizes)
                       : mr_sub_or_zero(sizes.plan.ram_limit, sizes.plan.ram_work + sizes.plan.ram_cache)),
        longest_context(p, min_context, context, min_prefill));
}

moraine_status mr_plan_make(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options, moraine_plan *plan, moraine_error *error) {
    *plan = (moraine_plan){0};
    uint32_t context = options->max_context, prefill = options->prefill;
    if (options->mode != MORAINE_MODE_AUTO && options->mode != MORAINE_MODE_RESIDENT &&
        options->mode != MORAINE_MODE_MAPPED)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "the mode is %d, but must be AUTO, RESIDENT or MAPPED",
                       (int)options->mode);
    if (context > model->weights.dims.context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "a context of %" PRIu32 " tokens is beyond the model's %" PRIu32
                       ": lower --max-context, or stretch it to at most 1048576 with --rope-scaling yarn and "
                       "--rope-scale",
                       context, model->weights.dims.context);

    mr_planner p = mr_planner_start(model, hardware, options);
    if (!context)
        context = default_context(&p, prefill ? prefill : MR_MIN(max_prefill(&p), MIN_PREFILL));
    if (!prefill)
        prefill = default_prefill(&p, context);
    if (!mr_plan_fits(&p, context, prefill))
        return refuse(&p, context, prefill, plan, error);
    *plan = place_off_disk(&p, context, prefill);
    return MORAINE_OK;
}

void mr_plan_warn(const mr_model *model, const moraine_plan *plan, const moraine_options *options) {
    if (!options->max_context && plan->max_context < MR_MIN(AGENT_CONTEXT, model->weights.dims.context))
        mr_notice(options,
                  "memory allows a context of only %" PRIu32
                  " tokens, and some coding agents refuse less than %d%s",
                  plan->max_context, AGENT_CONTEXT,
                  !plan->device || plan->kv_resident                  ? ""
                  : !model->weights.dims.index_heads || plan->unified ? ": try --kv int8"
                                                                      : ": try --kv int8 or --kv-resident");
    if (plan->experts_on_disk && !options->ram && options->mode == MORAINE_MODE_AUTO)
        mr_notice(options,
                  "memory has no room for %" PRIu32 " of %" PRIu32
                  " experts, which are read from the disk, more slowly: close other programs, or see "
                  "`moraine list`",
                  plan->experts_on_disk, plan->experts);
    if (options->mode == MORAINE_MODE_RESIDENT && plan->mode == MORAINE_MODE_MAPPED)
        mr_notice(options, "--resident-experts: %s, so experts are read through the page cache",
                  plan->device ? "RAM cannot hold those that VRAM lacks" : "no GPU is in use");
}
