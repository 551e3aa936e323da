/* Sequence slots: the live states that jobs run in. A state is the recurrent layers' state, whose size is
 * fixed, and the KV cache: the keys and values of every token so far in the attention layers, in pages of
 * MR_PAGE_TOKENS tokens.
 *
 * A job acquires a slot, which resumes from the longest prefix of its prompt that the prefix cache has: in
 * the slot itself, in RAM (snapshots.h) or on disk (disk_cache.h). The slot's KV cache then grows a page at a
 * time, within the plan's `sequence_room`. After the job the slot stays idle for a while, so that the
 * conversation's next turn finds its state in place. Evicting a slot saves its state to the prefix cache and
 * frees its memory. */
#ifndef MR_PREFIX_CACHE_SLOTS_H
#define MR_PREFIX_CACHE_SLOTS_H

#include "prefix_cache/snapshots.h"
#include "speculative/lookup.h"

enum { MR_IDLE_SLOTS = 2 }; /* that stay after their jobs, as far as memory allows */

typedef struct mr_seq_slot {
    mr_seq_state seq;
    mr_prompt_lookup lookup;
    uint32_t reserved;     /* tokens for which it holds some of the plan's `sequence_room` */
    uint32_t checkpointed; /* where the latest checkpoint was taken or loaded */
    bool busy;
    bool invalid;       /* the recurrent state is lost, as after a failed pass; the KV cache is intact */
    bool finite_logits; /* in the latest pass; only then do its snapshots go to disk */
    bool needs_flush;   /* idle, and not yet seen by mr_slots_flush_idle */
    double idle_since;
} mr_seq_slot;

typedef struct mr_slots {
    const moraine_plan *plan;
    mr_snapshots snapshots;     /* its `seqs` are the slots; a budget of 0 turns the prefix cache off */
    struct mr_disk_cache *disk; /* NULL without --cache-dir */
    uint64_t transient_salts;   /* how many were handed out */
    double untrimmed_since; /* when a slot last became idle, if mr_slots_trim_idle has not run since; or 0 */
} mr_slots;

/* The plan of one pipeline stage. With a single GPU or none, that is the plan itself. */
static inline const moraine_plan *mr_plan_of_stage(const moraine_plan *plan, uint32_t stage) {
    return plan->card_count ? plan->cards[stage] : plan;
}

/* What a sequence of `tokens` takes of the plan's `sequence_room`. */
uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens);
/* The RAM that a slot takes beside its state. */
uint64_t mr_slot_ram_bytes(uint32_t max_context);
/* Writes the idle slots to the disk cache if there is one, waits for that, and frees everything. */
void mr_slots_close(mr_slots *slots);

/* The back end's `state_new` and `state_reserve`, evicting idle slots if memory is short. */
moraine_status mr_slots_new_state(mr_slots *slots, mr_state **state, moraine_error *error);
moraine_status mr_slots_grow_state(mr_slots *slots, mr_state *state, uint32_t tokens, moraine_error *error);

/* A slot for the prompt, which still has to be resumed. After MORAINE_ERROR_MEMORY, try again when another
 * job has ended. */
moraine_status mr_slots_acquire(mr_slots *slots, const mr_prefix_query *prompt, mr_seq_slot **slot,
                                moraine_error *error);
/* Brings the slot to the longest cached prefix of the prompt that leaves a token to process. Sets `*known` to
 * the longest prefix that the prompt has in common with anything cached. After a failure the slot is
 * invalid. So it is if loading goes past `deadline`, a time of mr_seconds: then the next call goes on. */
moraine_status mr_slots_resume(mr_slots *slots, mr_seq_slot *slot, const mr_prefix_query *prompt,
                               double deadline, uint32_t *known, moraine_error *error);
/* Makes room for `tokens` in all, evicting idle slots if needed. MORAINE_ERROR_MEMORY is as for
 * mr_slots_acquire. */
moraine_status mr_slots_reserve(mr_slots *slots, mr_seq_slot *slot, uint32_t tokens, moraine_error *error);
void mr_slots_checkpoint(mr_slots *slots, mr_seq_slot *slot, mr_purpose purpose);

/* The slot's job is over: the slot becomes idle, or is evicted if it is of no further use. */
void mr_slots_release(mr_slots *slots, mr_seq_slot *slot);
/* The rest of a release: queues disk writes, and bounds the number of idle slots. It can wait until the job's
 * owner has its result, but must come before the next slot is acquired. */
void mr_slots_flush_idle(mr_slots *slots);
/* Evicts the idle slots beyond MR_IDLE_SLOTS. That copies their states, so call it when no first token is
 * due. If it stops at `deadline`, the next call goes on. */
void mr_slots_trim_idle(mr_slots *slots, double deadline);
/* Snapshots the slot, unless it is invalid, and frees it. */
void mr_slots_evict(mr_slots *slots, mr_seq_slot *slot);
/* Evicts the slot that has been idle longest. False if there is none. */
bool mr_slots_evict_idle(mr_slots *slots);
/* After logits that are not finite: invalidates the slot, and drops every cached prefix of its tokens. */
void mr_slots_invalidate(mr_slots *slots, mr_seq_slot *slot);

/* Fills the prefix cache's fields, and without a GPU `ram_sequences`. */
void mr_slots_stats(mr_slots *slots, moraine_stats *stats);

#endif
