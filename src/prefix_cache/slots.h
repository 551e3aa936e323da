/* The states that jobs run in. A lane is made when a job needs one, is brought as far as memory reaches, and
 * stays for a while after the job, so that the conversation's next turn finds its state in place. */
#ifndef MR_PREFIX_CACHE_SLOTS_H
#define MR_PREFIX_CACHE_SLOTS_H

#include "prefix_cache/snapshots.h"
#include "speculative/lookup.h"

enum { MR_IDLE_SLOTS = 2 }; /* that stay after their jobs, as far as memory allows */

typedef struct mr_seq_slot {
    mr_seq_state seq;
    mr_prompt_lookup lookup;
    uint32_t reserved;     /* tokens that the plan's room is set aside for */
    uint32_t checkpointed; /* where the latest checkpoint was taken or loaded */
    bool busy;
    bool invalid;       /* a pass failed, so only the K/V is sound */
    bool finite_logits; /* the latest pass gave finite logits */
    bool needs_flush;   /* idle, and not yet seen by mr_slots_flush_idle */
    double idle_since;
} mr_seq_slot;

typedef struct mr_slots {
    const moraine_plan *plan;
    mr_snapshots snapshots;     /* its tracks are the lanes; without a budget nothing is remembered */
    struct mr_disk_cache *disk; /* NULL without a folder */
    uint64_t transient_salts;   /* that were handed out */
} mr_slots;

/* The plan of one pipeline stage. With a single GPU or none, that is the plan itself. */
static inline const moraine_plan *mr_plan_of_stage(const moraine_plan *plan, uint32_t stage) {
    return plan->card_count ? plan->cards[stage] : plan;
}

/* What a sequence of `tokens` takes of the plan's `sequence_room`. */
uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens);
/* The RAM that a lane takes beside its state. */
uint64_t mr_slot_ram_bytes(uint32_t max_context);
/* Remembers the idle lanes if there is an archive, waits for that, and frees everything. */
void mr_slots_close(mr_slots *lanes);

/* The back end's `state_new` and `state_reserve`, at the cost of idle lanes if memory is short. */
moraine_status mr_slots_new_state(mr_slots *lanes, mr_state **state, moraine_error *error);
moraine_status mr_slots_grow_state(mr_slots *lanes, mr_state *state, uint32_t tokens, moraine_error *error);

/* A lane for the prompt, which still has to be resumed. MORAINE_ERROR_MEMORY may pass when others end. */
moraine_status mr_slots_acquire(mr_slots *lanes, const mr_prefix_query *prompt, mr_seq_slot **lane,
                                moraine_error *error);
/* Brings the lane to the longest remembered start of the prompt that leaves one to read. Sets `*known` to the
 * longest start that anything remembered shares. After a failure the lane is spoilt. */
moraine_status mr_slots_resume(mr_slots *lanes, mr_seq_slot *lane, const mr_prefix_query *prompt,
                               uint32_t *known, moraine_error *error);
/* Makes room for `tokens` in all, at the cost of idle lanes. MORAINE_ERROR_MEMORY as above. */
moraine_status mr_slots_reserve(mr_slots *lanes, mr_seq_slot *lane, uint32_t tokens, moraine_error *error);
void mr_slots_checkpoint(mr_slots *lanes, mr_seq_slot *lane, mr_purpose purpose);

/* The lane's job is over. */
void mr_slots_release(mr_slots *lanes, mr_seq_slot *lane);
/* The slow part of that, which can wait until the job's owner has its result, but not until a lane is next
 * acquired. */
void mr_slots_flush_idle(mr_slots *lanes);
/* Remembers what the lane has read, unless it is spoilt, and gives its memory back. */
void mr_slots_evict(mr_slots *lanes, mr_seq_slot *lane);
/* Parks the idle lane that has waited longest. False if there is none. */
bool mr_slots_evict_idle(mr_slots *lanes);
/* Forgets every snapshot on the way to the lane's state, which gave logits that are not finite. */
void mr_slots_invalidate(mr_slots *lanes, mr_seq_slot *lane);

/* Fills what concerns conversations. */
void mr_slots_stats(mr_slots *lanes, moraine_stats *stats);

#endif
