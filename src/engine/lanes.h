/* The states that jobs run in. A lane is made when a job needs one, is brought as far as memory reaches, and
 * stays for a while after the job, so that the conversation's next turn finds its state in place. */
#ifndef MR_ENGINE_LANES_H
#define MR_ENGINE_LANES_H

#include "engine/snapshots.h"
#include "engine/suffix.h"

typedef struct mr_lane {
    mr_track track;
    mr_suffix suffix;
    uint32_t claim;        /* tokens that the plan's room is set aside for */
    uint32_t checkpointed; /* where the latest checkpoint was taken or loaded */
    bool busy;
    bool spoilt; /* a pass failed, so only the K/V is sound */
    bool proven; /* the latest pass gave finite logits */
    bool untidy; /* idle, and not yet seen by mr_lanes_tidy */
    double idle_since;
} mr_lane;

typedef struct mr_lanes {
    const moraine_plan *plan;
    mr_snapshots snapshots;     /* its tracks are the lanes; without a budget nothing is remembered */
    struct mr_archive *archive; /* NULL without a folder */
    uint64_t transient_salts;   /* that were handed out */
} mr_lanes;

/* The RAM that a lane takes beside its state. */
uint64_t mr_lane_measure(uint32_t max_context);
/* Remembers the idle lanes if there is an archive, waits for that, and frees everything. */
void mr_lanes_close(mr_lanes *lanes);

/* The back end's `state_new` and `state_reserve`, at the cost of idle lanes if memory is short. */
moraine_status mr_lanes_new_state(mr_lanes *lanes, mr_state **state, moraine_error *error);
moraine_status mr_lanes_grow_state(mr_lanes *lanes, mr_state *state, uint32_t tokens, moraine_error *error);

/* A lane for the prompt, which still has to be resumed. MORAINE_ERROR_MEMORY may pass when others end. */
moraine_status mr_lanes_acquire(mr_lanes *lanes, const mr_lookup *prompt, mr_lane **lane,
                                moraine_error *error);
/* Brings the lane to the longest remembered start of the prompt that leaves one to read. Sets `*known` to the
 * longest start that anything remembered shares. After a failure the lane is spoilt. */
moraine_status mr_lanes_resume(mr_lanes *lanes, mr_lane *lane, const mr_lookup *prompt, uint32_t *known,
                               moraine_error *error);
/* Makes room for `tokens` in all, at the cost of idle lanes. MORAINE_ERROR_MEMORY as above. */
moraine_status mr_lanes_reserve(mr_lanes *lanes, mr_lane *lane, uint32_t tokens, moraine_error *error);
void mr_lanes_checkpoint(mr_lanes *lanes, mr_lane *lane, mr_purpose purpose);

/* The lane's job is over. */
void mr_lanes_rest(mr_lanes *lanes, mr_lane *lane);
/* The slow part of that, which can wait until the job's owner has its result, but not until a lane is next
 * acquired. */
void mr_lanes_tidy(mr_lanes *lanes);
/* Remembers what the lane has read, unless it is spoilt, and gives its memory back. */
void mr_lanes_park(mr_lanes *lanes, mr_lane *lane);
/* Parks the idle lane that has waited longest. False if there is none. */
bool mr_lanes_park_idle(mr_lanes *lanes);
/* Forgets every snapshot on the way to the lane's state, which gave logits that are not finite. */
void mr_lanes_condemn(mr_lanes *lanes, mr_lane *lane);

/* Fills what concerns conversations. */
void mr_lanes_stats(mr_lanes *lanes, moraine_stats *stats);

#endif
