#include "engine/plan.h"

#include "base/callbacks.h"
#include "engine/gallery.h"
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
#define RAM_RESERVE_DIVISOR_UNIFIED 8     /* the desktop's graphics live there too */
#define RAM_RESERVE_RESIDENT (4 * MR_GIB) /* at least, as --resident-experts promises */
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
    GPU_PREFILL = 8192,     /* every uncached expert crosses PCIe once a chunk, so chunks should be few */
    THRIFTY_PREFILL = 2048, /* but this is a lower price than reading experts from the disk */
    CPU_PREFILL = 256,      /* the CPU is bound by arithmetic long before this */
    LEAST_PREFILL = 64,     /* defaults are lowered no further than these two */
    LEAST_CONTEXT = 1024,
    AGENT_CONTEXT = 65536, /* a context below this is a higher price than a squeezed cache */
    DEFAULT_BATCH = 4,
    /* Conversations get this part of the RAM even if experts could use it, */
    CACHE_LEAST_DIVISOR = 16,
    /* and of what is left over, half, but no more than this many full contexts and checkpoints take. */
    CACHE_CONTEXTS = 2,
    CACHE_CHECKPOINTS = 64,
    CACHE_THRIFTY_CHECKPOINTS = 4, /* they make do with this if it keeps experts off the disk */
    /* RAM for less than this part of the experts that VRAM lacks serves better as page cache. */
    LEAST_BEDS_DIVISOR = 8,
};

typedef struct planner {
    const mr_model *model;
    const mr_hardware *hardware;
    const moraine_options *options;
    moraine_plan fixed; /* the fields that depend on neither the context nor the prefill */
    uint64_t expert_bytes, largest_expert, smallest_expert;
    uint64_t ram_usable; /* by the plan and the page cache together */
} planner;

/* What a plan with a certain context and prefill takes. */
typedef struct layout {
    moraine_plan plan;
    uint64_t sequence; /* at its full length */
    uint64_t stream_loan;
    uint64_t mapped_dense; /* weights that the CPU needs in the page cache */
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

static bool is_unified(const mr_hardware *hardware) {
    return hardware->gpu && hardware->gpu->vram_in_ram;
}

uint64_t mr_plan_ram_limit(const mr_hardware *hardware, const moraine_options *options) {
    const uint64_t share =
        hardware->ram_total / (is_unified(hardware) ? RAM_RESERVE_DIVISOR_UNIFIED : RAM_RESERVE_DIVISOR);
    const uint64_t least = options->mode == MORAINE_MODE_RESIDENT ? RAM_RESERVE_RESIDENT : RAM_RESERVE_LEAST;
    return ceiling(options->ram, hardware->ram_available, MR_MIN(MR_MAX(share, least), RAM_RESERVE_MOST),
                   RAM_RESERVE_ALWAYS);
}

uint64_t mr_plan_vram_limit(const mr_hardware *hardware, const moraine_options *options) {
    const mr_device_info *gpu = hardware->gpu;
    if (!gpu)
        return 0;
    const uint64_t usual = gpu->drives_display ? VRAM_RESERVE_DISPLAY : VRAM_RESERVE;
    const uint64_t limit = options->reserve_vram
                               ? ceiling(options->vram, less(gpu->vram_free, options->vram_reserve), 0, 0)
                               : ceiling(options->vram, gpu->vram_free, usual, 0);
    return is_unified(hardware) ? MR_MIN(limit, mr_plan_ram_limit(hardware, options)) : limit;
}

static planner start(const mr_model *model, const mr_hardware *hardware, const moraine_options *options) {
    const mr_weights *weights = &model->weights;
    planner p = {.model = model,
                 .hardware = hardware,
                 .options = options,
                 .expert_bytes = mr_all_expert_bytes(weights),
                 .largest_expert = mr_largest_expert(weights),
                 .smallest_expert = mr_largest_expert(weights)};
    for (uint32_t layer = 0; layer < mr_expert_layers(weights); layer++)
        p.smallest_expert = MR_MIN(p.smallest_expert, mr_bytes_in_layer(weights, layer));

    p.fixed = (moraine_plan){
        .cpu_kernels = mr_cpu_level_name(hardware->level),
        .threads = options->threads ? options->threads : hardware->threads,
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
        p.fixed.unified = is_unified(hardware);
        p.fixed.kv_resident = p.fixed.unified ? 0 : options->kv_resident;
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
    plan->vision_on_gpu =
        p->model->mmproj && p->hardware->gpu && !p->options->vision_on_cpu && weights->first_layer == 0;
    const mr_gallery_needs pictures = mr_gallery_measure(p->model, plan);
    plan->vision_loan = pictures.vram;
    plan->ram_vision = pictures.ram;
    plan->ram_work =
        pictures.ram + RAM_PROGRAM + (uint64_t)RAM_PER_WORD * weights->dims.vocabulary +
        (plan->batch + MR_IDLE_LANES) * (mr_lane_measure(context) + context * sizeof(moraine_token)) +
        mr_inputs_measure(p->model, plan->prefill);

    if (p->hardware->gpu) {
        mr_experts_needs needs = mr_experts_measure(weights, plan);
        plan->vram_dense = needs.vram_dense;
        plan->vram_work = needs.vram_work;
        plan->sequence_base = needs.sequence_base;
        plan->sequence_per_token = needs.sequence_per_token;
        plan->prompt_loan = MR_MAX(needs.prompt_loan, plan->vision_loan);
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
        l.mapped_dense = mr_experts_measure(weights, plan).vram_dense;
    }
    l.sequence = mr_plan_sequence(plan, context);
    return l;
}

/* The RAM that a plan cannot do without, beside what `room` counts. */
static uint64_t least_ram(const moraine_plan *plan) {
    return plan->ram_work + plan->ram_sequences + plan->ram_cache;
}

/* What sequences, prompts and experts share: VRAM beyond the dense weights, or else RAM. */
static uint64_t room(const planner *p, const layout *l) {
    const moraine_plan *plan = &l->plan;
    if (!plan->device)
        return less(MR_MIN(plan->ram_limit, less(p->ram_usable, l->mapped_dense)), l->base);
    const uint64_t shared = less(plan->ram_limit, least_ram(plan));
    return less(plan->unified ? MR_MIN(less(plan->vram_limit, plan->ram_work), shared) : plan->vram_limit,
                l->base);
}

/* On unified memory the GPU finds them in RAM. */
static uint32_t most_cached(const planner *p) {
    return p->fixed.unified || !p->fixed.device ? 0
           : p->options->limit_experts          ? MR_MIN(p->options->expert_cache, p->fixed.experts)
                                                : p->fixed.experts;
}

static bool all_experts_stay(const planner *p, const layout *l) {
    return l->plan.device && most_cached(p) == l->plan.experts &&
           p->expert_bytes + l->sequence + l->plan.prompt_loan <= room(p, l);
}

/* The most that one sequence and its prompts take from the room. */
static uint64_t borrowed(const planner *p, const layout *l) {
    return l->sequence + l->plan.prompt_loan + (all_experts_stay(p, l) ? 0 : l->stream_loan);
}

static bool fits(const planner *p, uint32_t context, uint32_t prefill) {
    layout l = lay_out(p, context, prefill);
    return borrowed(p, &l) <= room(p, &l) && least_ram(&l.plan) <= l.plan.ram_limit;
}

/* ---- Placing the experts ---- */

/* How many experts of average size `bytes` hold. */
static uint32_t experts_within(const planner *p, uint64_t bytes) {
    return bytes >= p->expert_bytes ? p->fixed.experts
                                    : (uint32_t)(bytes / mr_divide_up(p->expert_bytes, p->fixed.experts));
}

/* The states beside the first. */
static uint64_t other_lanes(const planner *p, const moraine_plan *plan) {
    return plan->batch - 1 + (p->options->no_cache ? 0 : MR_IDLE_LANES);
}

/* The pool has room for the other jobs' sequences if experts do not need it. Otherwise they may push experts
 * out of up to half of it, but not on an integrated GPU, where nothing comes back by itself. */
static void share_vram(const planner *p, const layout *l, moraine_plan *plan) {
    const uint64_t cached = MR_MIN(p->expert_bytes, most_cached(p) * p->largest_expert);
    const uint64_t others = plan->unified ? 0 : (plan->batch - 1 + MR_IDLE_LANES) * l->sequence;
    plan->vram_pool = MR_MIN(room(p, l), cached + borrowed(p, l) + others);
    plan->prompt_loan = borrowed(p, l) - l->sequence;
    const uint64_t kept =
        all_experts_stay(p, l) || plan->integrated ? cached : MR_MIN(cached, plan->vram_pool / 2);
    plan->sequence_room = MR_MAX(l->sequence, less(plan->vram_pool, plan->prompt_loan + kept));
    plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
}

/* The RAM for all that VRAM lacks while all is lent that can be, and for beds to exchange experts through. */
static uint64_t resident_ram(const planner *p, const moraine_plan *plan) {
    uint64_t kept = less(plan->vram_spare, p->largest_expert);
    if (most_cached(p) < plan->experts)
        kept = MR_MIN(kept, most_cached(p) * p->smallest_expert);
    const uint32_t spare = mr_spare_beds(plan->experts) + mr_expert_layers(&p->model->weights);
    const uint64_t exchange = plan->integrated ? 0 : spare * mr_divide_up(p->expert_bytes, plan->experts);
    return MR_MIN(p->expert_bytes, less(p->expert_bytes, kept) + exchange);
}

/* Gives the other jobs' sequences no more of the pool than `ram` has beds for. False if that is too little
 * even for one sequence. */
static bool make_resident(const planner *p, const layout *l, moraine_plan *plan, uint64_t ram,
                          uint64_t wary) {
    moraine_plan least = *plan;
    least.vram_spare += plan->sequence_room - l->sequence;
    if (resident_ram(p, &least) > ram)
        return false;
    const uint64_t affordable = less(ram, resident_ram(p, &least) + wary);
    if (resident_ram(p, plan) > resident_ram(p, &least) + affordable) {
        plan->sequence_room = MR_MIN(plan->sequence_room, l->sequence + affordable);
        plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
    }
    plan->ram_experts = resident_ram(p, plan);
    return true;
}

/* Experts may take `ram`, and should leave `wary` of it unless that keeps them off the disk. */
static moraine_mode choose_mode(const planner *p, const layout *l, moraine_plan *plan, uint64_t ram,
                                uint64_t wary) {
    const moraine_mode asked = p->options->mode;
    if (all_experts_stay(p, l))
        return MORAINE_MODE_VRAM;
    if (!plan->device || asked == MORAINE_MODE_MAPPED)
        return MORAINE_MODE_MAPPED;
    if (asked != MORAINE_MODE_RESIDENT && !plan->integrated && p->expert_bytes + wary <= ram) {
        plan->ram_experts = p->expert_bytes;
        return MORAINE_MODE_RAM;
    }
    if (make_resident(p, l, plan, ram, wary))
        return plan->ram_experts == p->expert_bytes ? MORAINE_MODE_RAM : MORAINE_MODE_RESIDENT;
    if (asked == MORAINE_MODE_RESIDENT ||
        less(ram, wary) <= less(p->expert_bytes, plan->vram_pool) / LEAST_BEDS_DIVISOR)
        return MORAINE_MODE_MAPPED;
    plan->ram_experts = ram - wary;
    return MORAINE_MODE_DISK;
}

/* A least share for conversations, then experts, then more for conversations, then the other jobs' K/V. */
static void share_ram(const planner *p, const layout *l, moraine_plan *plan) {
    const bool sizes_cache = !p->options->no_cache && !p->options->cache_ram;
    const uint64_t checkpoint = mr_snapshot_footprint(l->checkpoint_bytes);
    const uint64_t ample = CACHE_CHECKPOINTS * checkpoint + (uint64_t)CACHE_CONTEXTS *
                                                                mr_pages_of(plan->max_context) *
                                                                mr_snapshot_footprint(l->page_bytes);
    uint64_t left = plan->ram_limit - least_ram(plan) -
                    (!plan->device   ? l->sequence
                     : plan->unified ? l->base + plan->vram_pool
                                     : 0);
    const uint64_t usual =
        sizes_cache ? MR_MIN(MR_MIN(plan->ram_limit / CACHE_LEAST_DIVISOR, left / 2), ample) : 0;
    const uint64_t thrifty = MR_MIN(usual, CACHE_THRIFTY_CHECKPOINTS * checkpoint);
    plan->mode = choose_mode(p, l, plan, left - thrifty, usual - thrifty);
    left -= plan->ram_experts;

    const uint64_t cacheable = plan->mode == MORAINE_MODE_MAPPED ? l->mapped_dense + p->expert_bytes : 0;
    if (sizes_cache) {
        plan->ram_cache = MR_MIN(MR_MAX(less(left, cacheable) / 2, MR_MIN(usual, left)), ample);
        left -= plan->ram_cache;
    }
    const uint64_t others = other_lanes(p, plan);
    if (!plan->device) {
        const uint64_t most = less(room(p, l), l->sequence + (sizes_cache ? plan->ram_cache : 0));
        const uint64_t fair = left > cacheable ? left - cacheable : left / 4;
        plan->sequence_room = l->sequence + MR_MIN(MR_MIN(fair, most), others * l->sequence);
    } else if (plan->unified) {
        const uint64_t unneeded = less(room(p, l), plan->vram_pool + plan->ram_experts);
        const uint64_t more = MR_MIN(MR_MIN(less(left, cacheable), unneeded), others * l->sequence);
        plan->sequence_room += more;
        plan->vram_pool += more;
    } else {
        plan->ram_sequences += MR_MIN(left, others * plan->ram_sequences);
    }
}

/* An integrated GPU's limit covers whatever it reaches of the system's RAM. */
static uint64_t pinnable(const planner *p, const moraine_plan *plan) {
    const mr_device_info *gpu = p->hardware->gpu;
    if (!plan->integrated || !gpu->shared_limit)
        return plan->ram_experts;
    const uint64_t taken = plan->ram_work + plan->ram_sequences +
                           (plan->unified ? plan->vram_bytes + less(gpu->vram_total, gpu->vram_free) : 0);
    return MR_MIN(plan->ram_experts, less(gpu->shared_limit, taken));
}

/* The counts are those of an engine at rest. */
static void add_up(const planner *p, const layout *l, moraine_plan *plan) {
    plan->vram_bytes = plan->device ? l->base + plan->vram_pool : 0;
    plan->ram_bytes = least_ram(plan) + plan->ram_experts + (plan->device ? 0 : plan->sequence_room);
    plan->ram_pinned = pinnable(p, plan);
    const uint64_t in_vram = plan->integrated ? plan->vram_spare : less(plan->vram_pool, plan->sequence_base);
    plan->experts_in_vram = MR_MIN(most_cached(p), experts_within(p, in_vram));
    plan->experts_in_ram = experts_within(p, plan->ram_experts);
    if (plan->mode == MORAINE_MODE_MAPPED) {
        plan->page_cache =
            MR_MIN(l->mapped_dense + less(p->expert_bytes, plan->experts_in_vram * p->smallest_expert),
                   less(p->ram_usable, mr_plan_ram_taken(plan)));
        plan->experts_in_ram = experts_within(p, less(plan->page_cache, l->mapped_dense));
    }
    if (plan->mode == MORAINE_MODE_DISK || plan->mode == MORAINE_MODE_MAPPED)
        plan->experts_on_disk =
            (uint32_t)less(plan->experts, (uint64_t)plan->experts_in_vram + plan->experts_in_ram);
    else
        plan->experts_in_ram = MR_MAX(plan->experts_in_ram, plan->experts - plan->experts_in_vram);
    if (plan->experts_on_disk)
        plan->disk_experts =
            (uint64_t)((double)p->expert_bytes * ((double)plan->experts_on_disk / plan->experts));
}

/* The context and the prefill fit. */
static moraine_plan place(const planner *p, uint32_t context, uint32_t prefill) {
    const layout l = lay_out(p, context, prefill);
    moraine_plan plan = l.plan;
    if (plan.device)
        share_vram(p, &l, &plan);
    share_ram(p, &l, &plan);
    add_up(p, &l, &plan);
    return plan;
}

/* ---- The defaults ---- */

/* Whether a full sequence would leave the experts less than half of the room or three quarters of the RAM,
 * and less than they need. On unified memory the room is that RAM. */
static bool squeezes(const planner *p, uint32_t context, uint32_t prefill) {
    layout l = lay_out(p, context, prefill);
    const uint64_t all = room(p, &l), due = l.plan.unified ? all / 8 * 7 : all / 2;
    return l.sequence + MR_MIN(due, p->expert_bytes) > all ||
           l.plan.ram_sequences + MR_MIN(l.plan.ram_limit / 4 * 3, p->expert_bytes) > l.plan.ram_limit;
}

static uint32_t default_context(const planner *p, uint32_t prefill) {
    uint32_t context = p->model->weights.dims.context;
    while (context > LEAST_CONTEXT &&
           (!fits(p, context, prefill) || (context > AGENT_CONTEXT && squeezes(p, context, prefill))))
        context = MR_MAX(context / 2, LEAST_CONTEXT);
    return context;
}

static uint32_t most_prefill(const planner *p) {
    const uint32_t asked = p->options->max_prefill;
    return p->hardware->gpu ? (asked ? asked : GPU_PREFILL)
                            : MR_MIN(asked ? asked : CPU_PREFILL, CPU_PREFILL);
}

static uint32_t default_prefill(const planner *p, uint32_t context) {
    uint32_t prefill = most_prefill(p);
    while (prefill > LEAST_PREFILL && !fits(p, context, prefill))
        prefill /= 2;
    return prefill;
}

static bool reads_files(const moraine_plan *plan) {
    return plan->device ? plan->mode >= MORAINE_MODE_DISK : plan->experts_on_disk > 0;
}

/* Lowers the defaults, first the context and then the prefill, if that keeps every expert off the disk. */
static moraine_plan place_thriftily(const planner *p, uint32_t context, uint32_t prefill) {
    const moraine_plan usual = place(p, context, prefill);
    moraine_plan plan = usual;
    while (reads_files(&plan)) {
        if (!p->options->max_context && context > AGENT_CONTEXT)
            context = MR_MAX(context / 2, AGENT_CONTEXT);
        else if (!p->options->prefill && prefill > THRIFTY_PREFILL)
            prefill /= 2;
        else
            return usual;
        plan = place(p, context, prefill);
    }
    return plan;
}

/* ---- Refusals ---- */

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

/* The least that a context takes, whether or not it fits. */
static moraine_plan least_plan(const planner *p, uint32_t context, uint32_t prefill) {
    const layout l = lay_out(p, context, prefill);
    moraine_plan plan = l.plan;
    plan.mode = MORAINE_MODE_MAPPED;
    plan.sequence_room = l.sequence;
    plan.vram_pool = plan.device ? borrowed(p, &l) : 0;
    add_up(p, &l, &plan);
    plan.page_cache = l.mapped_dense;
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
                   gib(needed), kind, gib(limit), mr_divide_up(less(needed, limit), MR_MIB), remedy);
}

static moraine_status refuse_hardware(const planner *p, const moraine_plan *least, moraine_error *error) {
    const moraine_options *options = p->options;
    const uint64_t ram = mr_plan_ram_taken(least);
    const uint64_t vram = least->vram_bytes + (least->unified ? least->ram_work : 0);
    if (vram > least->vram_limit && (!least->unified || ram <= least->ram_limit))
        return refuse_memory("VRAM", vram, least->vram_limit,
                             options->vram == least->vram_limit ? "raise --vram"
                             : options->reserve_vram            ? "lower --vram-reserve-mib"
                             : least->unified                   ? "raise ttm.pages_limit"
                                                                : "close programs that use the GPU",
                             error);
    if (ram <= least->ram_limit)
        return refuse_memory("RAM", ram + least->page_cache, p->ram_usable, "close other programs", error);
    return refuse_memory("RAM", ram, least->ram_limit,
                         least->ram_cache                   ? "lower --cache-ram"
                         : options->ram == least->ram_limit ? "raise --ram"
                                                            : "close other programs",
                         error);
}

/* Says why `context` and `prefill` do not fit, which is the hardware's fault if nothing would. */
static moraine_status refuse(const planner *p, uint32_t context, uint32_t prefill, moraine_plan *plan,
                             moraine_error *error) {
    uint32_t least_context = MR_MIN(context, LEAST_CONTEXT), least_prefill = MR_MIN(prefill, LEAST_PREFILL);
    if (!fits(p, least_context, least_prefill)) {
        *plan = least_plan(p, least_context, least_prefill);
        return refuse_hardware(p, plan, error);
    }
    if (fits(p, context, least_prefill))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a prefill of %" PRIu32 " rows does not fit beside a context of %" PRIu32
                       " tokens, but one of %" PRIu32 " does: lower --prefill",
                       prefill, context, default_prefill(p, context));
    *plan = least_plan(p, context, least_prefill);
    layout l = lay_out(p, context, least_prefill);
    const bool lacks_room = borrowed(p, &l) > room(p, &l);
    return mr_fail(error, MORAINE_ERROR_CONTEXT,
                   "a context of %" PRIu32
                   " tokens needs %.2f GiB of %s and %.2f GiB are left, enough for %" PRIu32
                   ": lower --max-context",
                   context, gib(lacks_room ? borrowed(p, &l) : l.plan.ram_sequences),
                   l.plan.device && !l.plan.unified && lacks_room ? "VRAM" : "RAM",
                   gib(lacks_room ? room(p, &l) : less(l.plan.ram_limit, l.plan.ram_work + l.plan.ram_cache)),
                   longest_context(p, least_context, context, least_prefill));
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
                       ": lower --max-context",
                       context, model->weights.dims.context);

    planner p = start(model, hardware, options);
    if (!context)
        context = default_context(&p, prefill ? prefill : MR_MIN(most_prefill(&p), LEAST_PREFILL));
    if (!prefill)
        prefill = default_prefill(&p, context);
    if (!fits(&p, context, prefill))
        return refuse(&p, context, prefill, plan, error);
    *plan = place_thriftily(&p, context, prefill);
    return MORAINE_OK;
}

void mr_plan_warn(const mr_model *model, const moraine_plan *plan, const moraine_options *options) {
    if (!options->max_context && plan->max_context < MR_MIN(AGENT_CONTEXT, model->weights.dims.context))
        mr_notice(options,
                  "memory allows a context of only %" PRIu32
                  " tokens, and some coding agents refuse less than %d%s",
                  plan->max_context, AGENT_CONTEXT,
                  !plan->device || plan->kv_resident             ? ""
                  : model->weights.dims.sibling || plan->unified ? ": try --kv int8"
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
