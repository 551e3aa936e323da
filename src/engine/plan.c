#include "engine/plan.h"

#include "base/callbacks.h"
#include "engine/lanes.h"
#include "experts/experts.h"
#include "experts/sizes.h"
#include "model/inputs.h"

#include <inttypes.h>

/* VRAM left to other programs. On a card that drives a display, a browser alone can take half a GiB. */
#define VRAM_RESERVE (192 * MR_MIB)
#define VRAM_RESERVE_DISPLAY (768 * MR_MIB)
/* What the driver adds to its context later: graphs, page tables, rounding of allocations. */
#define VRAM_MARGIN (96 * MR_MIB)

/* RAM left to the system and its page cache: this share of the total, within these bounds. */
#define RAM_RESERVE_DIVISOR 12
#define RAM_RESERVE_LEAST (2 * MR_GIB)
#define RAM_RESERVE_MOST (6 * MR_GIB)
/* Left even when --ram allows more. Pinned RAM cannot be swapped out, so taking the last of it stalls the PC.
 */
#define RAM_RESERVE_ALWAYS MR_GIB
/* RAM that no back end counts: stacks and headers, the tokenizer and the sampler, a GPU driver's heap. */
#define RAM_PROGRAM (24 * MR_MIB)
#define RAM_PER_WORD 256
#define RAM_DRIVER (256 * MR_MIB)

enum {
    GPU_PREFILL = 8192, /* every uncached expert crosses PCIe once a chunk, so chunks should be few */
    CPU_PREFILL = 256,  /* the CPU is bound by arithmetic long before this */
    LEAST_PREFILL = 64, /* defaults are lowered no further than these two */
    LEAST_CONTEXT = 1024,
    AGENT_CONTEXT = 65536, /* a context below this is a higher price than a squeezed cache */
    DEFAULT_BATCH = 4,
    /* Conversations get this part of the RAM even if experts could use it, */
    CACHE_LEAST_DIVISOR = 16,
    /* and of what is left over, half, but no more than this many full contexts and checkpoints take. */
    CACHE_CONTEXTS = 2,
    CACHE_CHECKPOINTS = 64,
};

typedef struct planner {
    const mr_model *model;
    const mr_hardware *hardware;
    const moraine_options *options;
    moraine_plan fixed; /* the fields that depend on neither the context nor the prefill */
    uint64_t expert_bytes, largest_expert;
} planner;

/* What a plan with a certain context and prefill takes. */
typedef struct layout {
    moraine_plan plan;
    uint64_t sequence; /* at its full length */
    uint64_t stream_loan;
    uint64_t checkpoint_bytes, page_bytes;
    uint64_t base; /* of the memory that holds sequences, what is taken before any */
} layout;

static double gib(uint64_t bytes) {
    return (double)bytes / MR_GIB;
}

static uint64_t less(uint64_t bytes, uint64_t taken) {
    return bytes > taken ? bytes - taken : 0;
}

/* A ceiling that was asked for replaces the usual reserve with the least one. */
static uint64_t ceiling(uint64_t asked, uint64_t free_bytes, uint64_t usual_reserve, uint64_t least_reserve) {
    uint64_t reserve = asked ? least_reserve : usual_reserve;
    uint64_t usable = free_bytes - MR_MIN(reserve, free_bytes / 2);
    return asked ? MR_MIN(asked, usable) : usable;
}

static planner start(const mr_model *model, const mr_hardware *hardware, const moraine_options *options) {
    const mr_weights *weights = &model->weights;
    planner p = {.model = model,
                 .hardware = hardware,
                 .options = options,
                 .largest_expert = mr_largest_expert(weights)};
    for (uint32_t layer = 0; layer < mr_expert_layers(weights); layer++)
        p.expert_bytes += (uint64_t)mr_bytes_in_layer(weights, layer) * weights->dims.experts;

    uint64_t ram_reserve = MR_MAX(hardware->ram_total / RAM_RESERVE_DIVISOR, RAM_RESERVE_LEAST);
    p.fixed = (moraine_plan){
        .cpu_kernels = mr_cpu_level_name(hardware->level),
        .threads = options->threads ? options->threads : hardware->threads,
        .ram_limit = ceiling(options->ram, hardware->ram_available, MR_MIN(ram_reserve, RAM_RESERVE_MOST),
                             RAM_RESERVE_ALWAYS),
        .disk_table = mr_matrix_bytes(&weights->ngram.table),
        .experts = mr_expert_total(weights),
        .kv = options->kv,
        .ram_cache = options->no_cache ? 0 : options->cache_ram,
    };
    const mr_device_info *gpu = hardware->gpu;
    if (gpu) {
        p.fixed.device = gpu->name;
        p.fixed.driver = gpu->driver[0] ? gpu->driver : NULL;
        p.fixed.vram_total = gpu->vram_total;
        p.fixed.kv_resident = options->kv_resident;
        p.fixed.vram_limit = ceiling(options->vram, gpu->vram_free,
                                     gpu->drives_display ? VRAM_RESERVE_DISPLAY : VRAM_RESERVE, 0);
        p.fixed.vram_driver = gpu->vram_context + VRAM_MARGIN;
    }
    return p;
}

uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens) {
    uint64_t held = mr_round_up(tokens, MR_PAGE_TOKENS);
    return plan->sequence_base +
           (plan->kv_resident ? MR_MIN(held, plan->kv_resident) : held) * plan->sequence_per_token;
}

static layout lay_out(const planner *p, uint32_t context, uint32_t prefill) {
    const mr_weights *weights = &p->model->weights;
    layout l = {.plan = p->fixed};
    moraine_plan *plan = &l.plan;
    plan->max_context = context;
    plan->prefill = MR_MIN(prefill, context);
    plan->batch = MR_MIN(p->options->batch ? p->options->batch : DEFAULT_BATCH, plan->prefill);
    plan->spec = MR_MIN(p->options->spec ? p->options->spec : MR_DECODE_ROWS, plan->prefill);
    plan->ram_work =
        RAM_PROGRAM + (uint64_t)RAM_PER_WORD * weights->dims.vocabulary +
        (plan->batch + MR_IDLE_LANES) * (mr_lane_measure(context) + context * sizeof(moraine_token)) +
        mr_inputs_measure(p->model, plan->prefill);

    if (p->hardware->gpu) {
        mr_experts_needs needs = mr_experts_measure(weights, plan);
        plan->vram_dense = needs.vram_dense;
        plan->vram_work = needs.vram_work;
        plan->sequence_base = needs.sequence_base;
        plan->sequence_per_token = needs.sequence_per_token;
        plan->prompt_loan = needs.prompt_loan;
        plan->ram_work += RAM_DRIVER + needs.ram_work;
        plan->kv_resident = needs.ram_per_token ? needs.resident_tokens : 0;
        plan->ram_per_token = needs.ram_per_token;
        plan->ram_sequences = mr_round_up(context, MR_PAGE_TOKENS) * needs.ram_per_token;
        l.checkpoint_bytes = needs.checkpoint_bytes;
        l.page_bytes = needs.page_bytes;
        l.stream_loan = needs.stream_loan;
        l.base = plan->vram_driver + plan->vram_dense + plan->vram_work;
    } else {
        mr_cpu_needs needs =
            mr_cpu_measure(weights, p->hardware->level, plan->kv, plan->threads, plan->prefill);
        plan->sequence_base = needs.sequence_base;
        plan->sequence_per_token = needs.sequence_per_token;
        plan->ram_work += needs.work;
        l.checkpoint_bytes = needs.checkpoint_bytes;
        l.page_bytes = needs.page_bytes;
        l.base = plan->ram_work + plan->ram_cache;
    }
    l.sequence = mr_plan_sequence(plan, context);
    return l;
}

/* What sequences, prompts and experts share: VRAM beyond the dense weights, or else RAM. */
static uint64_t room(const layout *l) {
    return less(l->plan.device ? l->plan.vram_limit : l->plan.ram_limit, l->base);
}

static uint32_t most_cached(const planner *p) {
    return p->options->limit_experts ? MR_MIN(p->options->expert_cache, p->fixed.experts) : p->fixed.experts;
}

static bool all_experts_stay(const planner *p, const layout *l) {
    return l->plan.device && most_cached(p) == l->plan.experts &&
           p->expert_bytes + l->sequence + l->plan.prompt_loan <= room(l);
}

/* The most that one sequence and its prompts take from the room. */
static uint64_t borrowed(const planner *p, const layout *l) {
    return l->sequence + l->plan.prompt_loan + (all_experts_stay(p, l) ? 0 : l->stream_loan);
}

/* The RAM that a plan cannot do without: with a GPU, beside what `room` counts. */
static uint64_t least_ram(const moraine_plan *plan) {
    return plan->ram_work + plan->ram_sequences + plan->ram_cache;
}

static bool fits(const planner *p, uint32_t context, uint32_t prefill) {
    layout l = lay_out(p, context, prefill);
    return borrowed(p, &l) <= room(&l) && least_ram(&l.plan) <= l.plan.ram_limit;
}

/* Whether a full sequence would leave the experts less than half of the room or three quarters of the RAM,
 * and less than they need. */
static bool squeezes(const planner *p, uint32_t context, uint32_t prefill) {
    layout l = lay_out(p, context, prefill);
    return l.sequence + MR_MIN(room(&l) / 2, p->expert_bytes) > room(&l) ||
           l.plan.ram_sequences + MR_MIN(l.plan.ram_limit / 4 * 3, p->expert_bytes) > l.plan.ram_limit;
}

static uint32_t default_context(const planner *p, uint32_t prefill) {
    uint32_t context = p->model->weights.dims.context;
    while (context > LEAST_CONTEXT &&
           (!fits(p, context, prefill) || (context > AGENT_CONTEXT && squeezes(p, context, prefill))))
        context = MR_MAX(context / 2, LEAST_CONTEXT);
    return context;
}

static uint32_t default_prefill(const planner *p, uint32_t context) {
    uint32_t prefill = p->hardware->gpu ? GPU_PREFILL : CPU_PREFILL;
    while (prefill > LEAST_PREFILL && !fits(p, context, prefill))
        prefill /= 2;
    return prefill;
}

/* Between a context that fits and one that does not. */
static uint32_t longest_context(const planner *p, uint32_t fitting, uint32_t too_long, uint32_t prefill) {
    while (too_long - fitting > 1) {
        uint32_t middle = fitting + (too_long - fitting) / 2;
        if (fits(p, middle, prefill))
            fitting = middle;
        else
            too_long = middle;
    }
    return fitting;
}

static moraine_status refuse_hardware(const planner *p, uint32_t context, uint32_t prefill,
                                      moraine_error *error) {
    layout l = lay_out(p, context, prefill);
    const moraine_plan *plan = &l.plan;
    if (plan->device && borrowed(p, &l) > room(&l))
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "the model needs at least %.2f GiB of VRAM and may use %.2f GiB of %s: %s",
                       gib(l.base + borrowed(p, &l)), gib(plan->vram_limit), plan->device,
                       p->options->vram == plan->vram_limit ? "raise --vram"
                                                            : "close programs that use the GPU");
    return mr_fail(error, MORAINE_ERROR_MEMORY,
                   "the model needs at least %.2f GiB of RAM and may use %.2f GiB: %s",
                   gib(least_ram(plan) + (plan->device ? 0 : l.sequence)), gib(plan->ram_limit),
                   plan->ram_cache                      ? "lower --cache-ram"
                   : p->options->ram == plan->ram_limit ? "raise --ram"
                                                        : "close other programs");
}

/* Says why `context` and `prefill` do not fit, which is the hardware's fault if nothing would. */
static moraine_status refuse(const planner *p, uint32_t context, uint32_t prefill, moraine_error *error) {
    uint32_t least_context = MR_MIN(context, LEAST_CONTEXT), least_prefill = MR_MIN(prefill, LEAST_PREFILL);
    if (!fits(p, least_context, least_prefill))
        return refuse_hardware(p, least_context, least_prefill, error);
    if (fits(p, context, least_prefill))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a prefill of %" PRIu32 " rows does not fit beside a context of %" PRIu32
                       " tokens, but one of %" PRIu32 " does: lower --prefill",
                       prefill, context, default_prefill(p, context));
    layout l = lay_out(p, context, least_prefill);
    const bool lacks_room = borrowed(p, &l) > room(&l);
    return mr_fail(error, MORAINE_ERROR_CONTEXT,
                   "a context of %" PRIu32
                   " tokens needs %.2f GiB of %s and %.2f GiB are left, enough for %" PRIu32
                   ": lower --max-context",
                   context, gib(lacks_room ? borrowed(p, &l) : l.plan.ram_sequences),
                   l.plan.device && lacks_room ? "VRAM" : "RAM",
                   gib(lacks_room ? room(&l) : less(l.plan.ram_limit, l.plan.ram_work + l.plan.ram_cache)),
                   longest_context(p, least_context, context, least_prefill));
}

/* How many experts of average size `bytes` hold. */
static uint32_t experts_within(const planner *p, uint64_t bytes) {
    return bytes >= p->expert_bytes ? p->fixed.experts
                                    : (uint32_t)(bytes / mr_divide_up(p->expert_bytes, p->fixed.experts));
}

/* The pool has room for the other jobs' sequences if experts do not need it. Otherwise they may push experts
 * out of up to half of it, unless the experts have no home in RAM. */
static void share_vram(const planner *p, const layout *l, moraine_plan *plan) {
    const uint64_t cached = MR_MIN(p->expert_bytes, most_cached(p) * p->largest_expert);
    const uint64_t others = (plan->batch + MR_IDLE_LANES - 1) * l->sequence;
    plan->vram_pool = MR_MIN(room(l), cached + borrowed(p, l) + others);
    plan->experts_in_vram = MR_MIN(most_cached(p), experts_within(p, plan->vram_pool - plan->sequence_base));
    plan->prompt_loan = borrowed(p, l) - l->sequence;
    const uint64_t kept = all_experts_stay(p, l) ? cached : MR_MIN(cached, plan->vram_pool / 2);
    plan->sequence_room = MR_MAX(l->sequence, less(plan->vram_pool, plan->prompt_loan + kept));
}

/* Conversations, then experts, then the other jobs' K/V. Without a GPU the system caches the experts. */
static void share_ram(const planner *p, const layout *l, moraine_plan *plan) {
    const uint64_t wanted = all_experts_stay(p, l) ? 0 : p->expert_bytes;
    uint64_t left = plan->ram_limit - least_ram(plan) - (plan->device ? 0 : l->sequence);
    if (!p->options->no_cache && !p->options->cache_ram) {
        const uint64_t ample =
            CACHE_CHECKPOINTS * mr_snapshot_footprint(l->checkpoint_bytes) +
            (uint64_t)CACHE_CONTEXTS * mr_pages_of(plan->max_context) * mr_snapshot_footprint(l->page_bytes);
        const uint64_t fair =
            MR_MAX(less(left, wanted) / 2, MR_MIN(plan->ram_limit / CACHE_LEAST_DIVISOR, left / 2));
        plan->ram_cache = MR_MIN(fair, ample);
        left -= plan->ram_cache;
    }
    const uint64_t others = plan->batch + MR_IDLE_LANES - 1;
    if (plan->device) {
        plan->ram_experts = MR_MIN(wanted, left);
        plan->experts_in_ram = experts_within(p, plan->ram_experts);
        plan->ram_sequences += MR_MIN(left - plan->ram_experts, others * plan->ram_sequences);
    } else {
        plan->sequence_room =
            l->sequence + MR_MIN(MR_MAX(less(left, wanted), left / 4), others * l->sequence);
    }
}

static moraine_plan place_experts(const planner *p, const layout *l) {
    moraine_plan plan = l->plan;
    if (plan.device)
        share_vram(p, l, &plan);
    share_ram(p, l, &plan);
    plan.experts_on_disk = (uint32_t)less(plan.experts, (uint64_t)plan.experts_in_vram + plan.experts_in_ram);
    plan.disk_experts = (uint64_t)((double)p->expert_bytes * ((double)plan.experts_on_disk / plan.experts));
    return plan;
}

moraine_status mr_plan_make(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options, moraine_plan *plan, moraine_error *error) {
    uint32_t context = options->max_context, prefill = options->prefill;
    if (context > model->weights.dims.context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "a context of %" PRIu32 " tokens is beyond the model's %" PRIu32
                       ": lower --max-context",
                       context, model->weights.dims.context);

    planner p = start(model, hardware, options);
    if (!context)
        context = default_context(&p, prefill ? prefill : LEAST_PREFILL);
    if (!prefill)
        prefill = default_prefill(&p, context);
    if (!fits(&p, context, prefill))
        return refuse(&p, context, prefill, error);

    layout l = lay_out(&p, context, prefill);
    *plan = place_experts(&p, &l);
    return MORAINE_OK;
}

void mr_plan_warn(const mr_model *model, const moraine_plan *plan, const moraine_options *options) {
    if (!options->max_context && plan->max_context < MR_MIN(AGENT_CONTEXT, model->weights.dims.context))
        mr_notice(options,
                  "memory allows a context of only %" PRIu32
                  " tokens, and some coding agents refuse less than %d%s",
                  plan->max_context, AGENT_CONTEXT,
                  plan->device && !plan->kv_resident ? ": try --kv int8 or --kv-resident" : "");
}
