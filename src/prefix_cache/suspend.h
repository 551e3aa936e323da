/* Keeping the prefix cache, and the conversations in idle slots, while there is no back end. */
#ifndef MR_PREFIX_CACHE_SUSPEND_H
#define MR_PREFIX_CACHE_SUSPEND_H

#include "prefix_cache/slots.h"

/* An idle slot, as a held snapshot of its end. */
typedef struct mr_suspended_slot {
    mr_snapshot *snapshot;
    mr_boundary_tokens boundaries;
    uint32_t prompt_tail;
    bool finite_logits;
} mr_suspended_slot;

/* Start from zeros. */
typedef struct mr_suspended_cache {
    mr_snapshots snapshots; /* with all their pages in RAM, and without `backend` */
    mr_saved_format format;
    uint64_t transient_salts;
    mr_suspended_slot idle[MR_MAX_SEQ_STATES];
    size_t idle_count;
} mr_suspended_cache;

/* Evicts every slot, none of which may be busy, and moves the snapshots to `cache`. They may exceed their
 * budget for that, and take up to `spare_ram` more. The slots are still to be closed. */
void mr_slots_suspend(mr_slots *slots, uint64_t spare_ram, mr_suspended_cache *cache);
/* Moves the snapshots to slots that have none. If they exceed the budget, the idle slots get their states
 * back first. False if they are dropped instead, because this back end cannot load them. */
bool mr_slots_take_over(mr_slots *slots, mr_suspended_cache *cache);
void mr_suspended_cache_free(mr_suspended_cache *cache);

#endif
