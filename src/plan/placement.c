/* Dividing the VRAM pool and the RAM, and choosing the moraine_mode. */
#include "plan/placement.h"

#include "backend/cpu/dense.h"
#include "experts/sizes.h"
#include "prefix_cache/slots.h"

enum {
    /* The prefix cache gets this part of the RAM even if experts could use it, */
    CACHE_MIN_DIVISOR = 16,
    /* and of what is left over, half, but no more than this many full contexts and checkpoints take. */
    CACHE_CONTEXTS = 2,
    CACHE_CHECKPOINTS = 64,
    CACHE_MIN_CHECKPOINTS = 4, /* it shrinks to this if that keeps experts off the disk */
    /* RAM for less than this part of the experts that VRAM lacks serves better as page cache. */
    MIN_RAM_CACHE_DIVISOR = 8,
    /* Unless the user says how much VRAM or how many jobs, it is taken for this many tokens of each other
       slot. */
    USUAL_TOKENS = 32768,
};

/* How many experts of average size `bytes` hold. */
static uint32_t experts_within(const mr_planner *p, uint64_t bytes) {
    return bytes >= p->expert_bytes ? p->fixed.experts
                                    : (uint32_t)(bytes / mr_divide_up(p->expert_bytes, p->fixed.experts));
}

/* The sequence slots beside the first. */
static uint64_t other_slots(const mr_planner *p, const moraine_plan *plan) {
    return plan->batch - 1 + (p->options->no_cache ? 0 : MR_IDLE_SLOTS);
}

/* The pool has room for the other jobs' sequences if experts do not need it. Otherwise they may push experts
 * out of up to half of it, but not on an integrated GPU, where nothing comes back by itself. */
static void share_vram(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan) {
    const uint64_t cached = MR_MIN(p->expert_bytes, mr_plan_max_cached(p) * p->largest_expert);
    const uint64_t each = p->options->vram || p->options->batch
                              ? sizes->sequence
                              : mr_plan_sequence(plan, MR_MIN(plan->max_context, USUAL_TOKENS));
    const uint64_t others = plan->unified ? 0 : (plan->batch - 1 + MR_IDLE_SLOTS) * each;
    plan->vram_pool = MR_MIN(mr_plan_room(p, sizes), cached + mr_plan_peak_use(p, sizes) + others);
    plan->prompt_loan = mr_plan_peak_use(p, sizes) - sizes->sequence;
    const uint64_t kept =
        mr_plan_all_in_vram(p, sizes) || plan->integrated ? cached : MR_MIN(cached, plan->vram_pool / 2);
    plan->sequence_room = MR_MAX(sizes->sequence, mr_sub_or_zero(plan->vram_pool, plan->prompt_loan + kept));
    plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
}

/* The RAM for all experts that VRAM lacks when sequences and prefill take the most of the pool, and for the
 * spare slots that swaps go through. */
static uint64_t resident_ram(const mr_planner *p, const moraine_plan *plan) {
    uint64_t kept = mr_sub_or_zero(plan->vram_spare, p->largest_expert);
    if (mr_plan_max_cached(p) < plan->experts)
        kept = MR_MIN(kept, mr_plan_max_cached(p) * p->smallest_expert);
    const uint32_t spare = mr_spare_ram_slots(plan->experts) + mr_expert_layers(&p->model->weights);
    const uint64_t exchange =
        plan->integrated ? 0 : spare * mr_divide_up(p->expert_bytes, MR_MAX(plan->experts, 1));
    return MR_MIN(p->expert_bytes, mr_sub_or_zero(p->expert_bytes, kept) + exchange);
}

/* Gives the other jobs' sequences no more of the pool than `ram` can take evicted experts from. False if that
 * is too little even for one sequence. */
static bool make_resident(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan, uint64_t ram,
                          uint64_t soft_reserve) {
    moraine_plan minimal = *plan;
    minimal.vram_spare += plan->sequence_room - sizes->sequence;
    if (resident_ram(p, &minimal) > ram)
        return false;
    const uint64_t affordable = mr_sub_or_zero(ram, resident_ram(p, &minimal) + soft_reserve);
    if (resident_ram(p, plan) > resident_ram(p, &minimal) + affordable) {
        plan->sequence_room = MR_MIN(plan->sequence_room, sizes->sequence + affordable);
        plan->vram_spare = plan->vram_pool - plan->prompt_loan - plan->sequence_room;
    }
    plan->ram_experts = resident_ram(p, plan);
    return true;
}

/* Experts may take `ram`, but leave `soft_reserve` of it unless taking that keeps them off the disk. */
static moraine_mode choose_mode(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan,
                                uint64_t ram, uint64_t soft_reserve) {
    const moraine_mode asked = p->options->mode;
    if (mr_plan_all_in_vram(p, sizes))
        return MORAINE_MODE_VRAM;
    if (!plan->device || asked == MORAINE_MODE_MAPPED)
        return MORAINE_MODE_MAPPED;
    if (asked != MORAINE_MODE_RESIDENT && !plan->integrated && p->expert_bytes + soft_reserve <= ram) {
        plan->ram_experts = p->expert_bytes;
        return MORAINE_MODE_RAM;
    }
    if (make_resident(p, sizes, plan, ram, soft_reserve))
        return plan->ram_experts == p->expert_bytes ? MORAINE_MODE_RAM : MORAINE_MODE_RESIDENT;
    if (asked == MORAINE_MODE_RESIDENT ||
        mr_sub_or_zero(ram, soft_reserve) <=
            mr_sub_or_zero(p->expert_bytes, plan->vram_pool) / MIN_RAM_CACHE_DIVISOR)
        return MORAINE_MODE_MAPPED;
    plan->ram_experts = ram - soft_reserve;
    return MORAINE_MODE_DISK;
}

/* In order: a minimum for the prefix cache, the experts, more for the prefix cache, and the other jobs' KV
 * cache. */
static void share_ram(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan) {
    const bool sizes_cache = !p->options->no_cache && !p->options->cache_ram;
    const uint64_t checkpoint = mr_snapshot_footprint(sizes->checkpoint_bytes);
    const uint64_t largest = CACHE_CHECKPOINTS * checkpoint + (uint64_t)CACHE_CONTEXTS *
                                                                  mr_pages_of(plan->max_context) *
                                                                  mr_snapshot_footprint(sizes->page_bytes);
    uint64_t left = plan->ram_limit - mr_plan_min_ram(plan) -
                    (!plan->device   ? sizes->sequence
                     : plan->unified ? sizes->base + plan->vram_pool
                                     : 0);
    const uint64_t usual =
        sizes_cache ? MR_MIN(MR_MIN(plan->ram_limit / CACHE_MIN_DIVISOR, left / 2), largest) : 0;
    const uint64_t reduced = MR_MIN(usual, CACHE_MIN_CHECKPOINTS * checkpoint);
    plan->mode = choose_mode(p, sizes, plan, left - reduced, usual - reduced);
    left -= plan->ram_experts;

    const uint64_t cacheable = plan->mode == MORAINE_MODE_MAPPED ? sizes->mapped_dense + p->expert_bytes : 0;
    if (sizes_cache) {
        plan->ram_cache = MR_MIN(MR_MAX(mr_sub_or_zero(left, cacheable) / 2, MR_MIN(usual, left)), largest);
        left -= plan->ram_cache;
    }
    const uint64_t others = other_slots(p, plan);
    if (!plan->device) {
        const uint64_t most =
            mr_sub_or_zero(mr_plan_room(p, sizes), sizes->sequence + (sizes_cache ? plan->ram_cache : 0));
        const uint64_t fair = left > cacheable ? (left - cacheable) / 2 : left / 4;
        plan->sequence_room = sizes->sequence + MR_MIN(MR_MIN(fair, most), others * sizes->sequence);
    } else if (plan->unified) {
        const uint64_t unneeded = mr_sub_or_zero(mr_plan_room(p, sizes), plan->vram_pool + plan->ram_experts);
        const uint64_t more =
            MR_MIN(MR_MIN(mr_sub_or_zero(left, cacheable), unneeded), others * sizes->sequence);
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

void mr_plan_add_up(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan) {
    plan->vram_bytes = plan->device ? sizes->base + plan->vram_pool : 0;
    plan->ram_bytes = mr_plan_min_ram(plan) + plan->ram_experts + plan->ram_dense +
                      (plan->device ? 0 : plan->sequence_room);
    plan->ram_pinned = pinnable(p, plan);
    const uint64_t in_vram =
        plan->integrated ? plan->vram_spare : mr_sub_or_zero(plan->vram_pool, plan->sequence_base);
    plan->experts_in_vram = MR_MIN(mr_plan_max_cached(p), experts_within(p, in_vram));
    plan->experts_in_ram = experts_within(p, plan->ram_experts);
    if (plan->mode == MORAINE_MODE_MAPPED) {
        const uint64_t dense = plan->ram_dense ? 0 : sizes->mapped_dense;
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
    const mr_plan_sizes sizes = mr_plan_measure(p, context, prefill);
    moraine_plan plan = sizes.plan;
    if (plan.device)
        share_vram(p, &sizes, &plan);
    share_ram(p, &sizes, &plan);
    plan.ram_dense = dense_copy(p, &plan);
    mr_plan_add_up(p, &sizes, &plan);
    return plan;
}
