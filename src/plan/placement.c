/* Which tier each expert gets, and how the rest of the memory is shared, once the sizes are known to fit. */
#include "plan/placement.h"

#include "backend/cpu/dense.h"
#include "experts/sizes.h"
#include "prefix_cache/slots.h"

enum {
    /* Conversations get this part of the RAM even if experts could use it, */
    CACHE_LEAST_DIVISOR = 16,
    /* and of what is left over, half, but no more than this many full contexts and checkpoints take. */
    CACHE_CONTEXTS = 2,
    CACHE_CHECKPOINTS = 64,
    CACHE_THRIFTY_CHECKPOINTS = 4, /* they make do with this if it keeps experts off the disk */
    /* RAM for less than this part of the experts that VRAM lacks serves better as page cache. */
    LEAST_BEDS_DIVISOR = 8,
};

/* How many experts of average size `bytes` hold. */
static uint32_t experts_within(const mr_planner *p, uint64_t bytes) {
    return bytes >= p->expert_bytes ? p->fixed.experts
                                    : (uint32_t)(bytes / mr_divide_up(p->expert_bytes, p->fixed.experts));
}

/* The states beside the first. */
static uint64_t other_lanes(const mr_planner *p, const moraine_plan *plan) {
    return plan->batch - 1 + (p->options->no_cache ? 0 : MR_IDLE_SLOTS);
}

/* The pool has room for the other jobs' sequences if experts do not need it. Otherwise they may push experts
 * out of up to half of it, but not on an integrated GPU, where nothing comes back by itself. */
static void share_vram(const mr_planner *p, const mr_plan_sizes *l, moraine_plan *plan) {
    const uint64_t cached = MR_MIN(p->expert_bytes, mr_plan_max_cached(p) * p->largest_expert);
    const uint64_t others = plan->unified ? 0 : (plan->batch - 1 + MR_IDLE_SLOTS) * l->sequence;
    plan->vram_pool = MR_MIN(mr_plan_room(p, l), cached + mr_plan_peak_use(p, l) + others);
    plan->prompt_loan = mr_plan_peak_use(p, l) - l->sequence;
    const uint64_t kept =
        mr_plan_all_in_vram(p, l) || plan->integrated ? cached : MR_MIN(cached, plan->vram_pool / 2);
    plan->sequence_room = MR_MAX(l->sequence, mr_sub_or_zero(plan->vram_pool, plan->prompt_loan + kept));
    plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
}

/* The RAM for all that VRAM lacks while all is lent that can be, and for beds to exchange experts through. */
static uint64_t resident_ram(const mr_planner *p, const moraine_plan *plan) {
    uint64_t kept = mr_sub_or_zero(plan->vram_spare, p->largest_expert);
    if (mr_plan_max_cached(p) < plan->experts)
        kept = MR_MIN(kept, mr_plan_max_cached(p) * p->smallest_expert);
    const uint32_t spare = mr_spare_ram_slots(plan->experts) + mr_expert_layers(&p->model->weights);
    const uint64_t exchange =
        plan->integrated ? 0 : spare * mr_divide_up(p->expert_bytes, MR_MAX(plan->experts, 1));
    return MR_MIN(p->expert_bytes, mr_sub_or_zero(p->expert_bytes, kept) + exchange);
}

/* Gives the other jobs' sequences no more of the pool than `ram` has beds for. False if that is too little
 * even for one sequence. */
static bool make_resident(const mr_planner *p, const mr_plan_sizes *l, moraine_plan *plan, uint64_t ram,
                          uint64_t wary) {
    moraine_plan least = *plan;
    least.vram_spare += plan->sequence_room - l->sequence;
    if (resident_ram(p, &least) > ram)
        return false;
    const uint64_t affordable = mr_sub_or_zero(ram, resident_ram(p, &least) + wary);
    if (resident_ram(p, plan) > resident_ram(p, &least) + affordable) {
        plan->sequence_room = MR_MIN(plan->sequence_room, l->sequence + affordable);
        plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
    }
    plan->ram_experts = resident_ram(p, plan);
    return true;
}

/* Experts may take `ram`, and should leave `wary` of it unless that keeps them off the disk. */
static moraine_mode choose_mode(const mr_planner *p, const mr_plan_sizes *l, moraine_plan *plan, uint64_t ram,
                                uint64_t wary) {
    const moraine_mode asked = p->options->mode;
    if (mr_plan_all_in_vram(p, l))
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
        mr_sub_or_zero(ram, wary) <= mr_sub_or_zero(p->expert_bytes, plan->vram_pool) / LEAST_BEDS_DIVISOR)
        return MORAINE_MODE_MAPPED;
    plan->ram_experts = ram - wary;
    return MORAINE_MODE_DISK;
}

/* A least share for conversations, then experts, then more for conversations, then the other jobs' K/V. */
static void share_ram(const mr_planner *p, const mr_plan_sizes *l, moraine_plan *plan) {
    const bool sizes_cache = !p->options->no_cache && !p->options->cache_ram;
    const uint64_t checkpoint = mr_snapshot_footprint(l->checkpoint_bytes);
    const uint64_t ample = CACHE_CHECKPOINTS * checkpoint + (uint64_t)CACHE_CONTEXTS *
                                                                mr_pages_of(plan->max_context) *
                                                                mr_snapshot_footprint(l->page_bytes);
    uint64_t left = plan->ram_limit - mr_plan_min_ram(plan) -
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
        plan->ram_cache = MR_MIN(MR_MAX(mr_sub_or_zero(left, cacheable) / 2, MR_MIN(usual, left)), ample);
        left -= plan->ram_cache;
    }
    const uint64_t others = other_lanes(p, plan);
    if (!plan->device) {
        const uint64_t most =
            mr_sub_or_zero(mr_plan_room(p, l), l->sequence + (sizes_cache ? plan->ram_cache : 0));
        const uint64_t fair = left > cacheable ? (left - cacheable) / 2 : left / 4;
        plan->sequence_room = l->sequence + MR_MIN(MR_MIN(fair, most), others * l->sequence);
    } else if (plan->unified) {
        const uint64_t unneeded = mr_sub_or_zero(mr_plan_room(p, l), plan->vram_pool + plan->ram_experts);
        const uint64_t more = MR_MIN(MR_MIN(mr_sub_or_zero(left, cacheable), unneeded), others * l->sequence);
        plan->sequence_room += more;
        plan->vram_pool += more;
    } else {
        plan->ram_sequences += MR_MIN(left, others * plan->ram_sequences);
    }
}

/* The CPU's copy of the dense weights takes the place of the page cache's, so it comes last, if it fits. */
static uint64_t dense_copy(const mr_planner *p, const moraine_plan *plan) {
    if (plan->device || p->hardware->level == MR_CPU_REFERENCE || p->options->mode == MORAINE_MODE_MAPPED)
        return 0;
    const uint64_t bytes = mr_cpu_dense_measure(&p->model->weights);
    return mr_plan_min_ram(plan) + plan->sequence_room + bytes <= plan->ram_limit ? bytes : 0;
}

/* An integrated GPU's limit covers whatever it reaches of the system's RAM. */
static uint64_t pinnable(const mr_planner *p, const moraine_plan *plan) {
    const mr_device_info *gpu = p->hardware->gpu;
    if (!plan->integrated || !gpu->shared_limit)
        return plan->ram_experts;
    const uint64_t taken =
        plan->ram_work + plan->ram_sequences +
        (plan->unified ? plan->vram_bytes + mr_sub_or_zero(gpu->vram_total, gpu->vram_free) : 0);
    return MR_MIN(plan->ram_experts, mr_sub_or_zero(gpu->shared_limit, taken));
}

void mr_plan_add_up(const mr_planner *p, const mr_plan_sizes *l, moraine_plan *plan) {
    plan->vram_bytes = plan->device ? l->base + plan->vram_pool : 0;
    plan->ram_bytes = mr_plan_min_ram(plan) + plan->ram_experts + plan->ram_dense +
                      (plan->device ? 0 : plan->sequence_room);
    plan->ram_pinned = pinnable(p, plan);
    const uint64_t in_vram =
        plan->integrated ? plan->vram_spare : mr_sub_or_zero(plan->vram_pool, plan->sequence_base);
    plan->experts_in_vram = MR_MIN(mr_plan_max_cached(p), experts_within(p, in_vram));
    plan->experts_in_ram = experts_within(p, plan->ram_experts);
    if (plan->mode == MORAINE_MODE_MAPPED) {
        const uint64_t dense = plan->ram_dense ? 0 : l->mapped_dense;
        plan->page_cache =
            MR_MIN(dense + mr_sub_or_zero(p->expert_bytes, plan->experts_in_vram * p->smallest_expert),
                   mr_sub_or_zero(p->ram_usable, mr_plan_ram_taken(plan)));
        plan->experts_in_ram = experts_within(p, mr_sub_or_zero(plan->page_cache, dense));
    }
    if (plan->mode == MORAINE_MODE_DISK || plan->mode == MORAINE_MODE_MAPPED)
        plan->experts_on_disk =
            (uint32_t)mr_sub_or_zero(plan->experts, (uint64_t)plan->experts_in_vram + plan->experts_in_ram);
    else
        plan->experts_in_ram = MR_MAX(plan->experts_in_ram, plan->experts - plan->experts_in_vram);
    if (plan->experts_on_disk)
        plan->disk_experts =
            (uint64_t)((double)p->expert_bytes * ((double)plan->experts_on_disk / plan->experts));
}

moraine_plan mr_plan_place_experts(const mr_planner *p, uint32_t context, uint32_t prefill) {
    const mr_plan_sizes l = mr_plan_measure(p, context, prefill);
    moraine_plan plan = l.plan;
    if (plan.device)
        share_vram(p, &l, &plan);
    share_ram(p, &l, &plan);
    plan.ram_dense = dense_copy(p, &plan);
    mr_plan_add_up(p, &l, &plan);
    return plan;
}
