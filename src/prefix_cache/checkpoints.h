/* Where a conversation gets checkpoints, and which of them are worth their memory. Pure.
 *
 * Recurrent state cannot be wound back, so a prompt can only go on from a checkpoint. One can be taken only
 * between passes, and every pass of a prompt streams all uncached experts, so cuts must be few.
 *
 * Clients share checkpoints and can see which they get. So that none can guess another's text token by token,
 * a match counts only up to a whole message or page. */
#ifndef MR_PREFIX_CACHE_CHECKPOINTS_H
#define MR_PREFIX_CACHE_CHECKPOINTS_H

#include "moraine.h"

/* The values are stored in the cache's files. */
typedef enum mr_purpose {
    MR_FOR_EDITS,     /* inside a conversation */
    MR_FOR_NEXT_TURN, /* at its end, or before its last answer */
    MR_FOR_SHARING,   /* where conversations part */
} mr_purpose;

/* The tokens that start a turn and a thought; -1 if the model has none. */
typedef struct mr_boundary_tokens {
    moraine_token turn, think;
} mr_boundary_tokens;

/* Positions at which a pass must end. 0 is none. */
typedef struct mr_checkpoint_positions {
    uint32_t system; /* the end of a long first message */
    uint32_t fork;   /* where the prompt leaves a remembered one */
    uint32_t tail;   /* before the last few tokens, which the next turn may render differently */
} mr_checkpoint_positions;

/* For a prompt that is read from `start` on, and whose first `known` tokens were seen before. */
mr_checkpoint_positions mr_checkpoints_plan(mr_boundary_tokens landmarks, const moraine_token *prompt,
                                            uint32_t count, uint32_t start, uint32_t known);
/* Adds a cut at the last page's start, for a prompt whose tail is inside a message. */
void mr_checkpoints_add_page(mr_checkpoint_positions *cuts, uint32_t start);
/* The whole messages or pages among a prompt's first `known` tokens. */
uint32_t mr_boundary_before(mr_boundary_tokens landmarks, const moraine_token *prompt, uint32_t known);
/* Whether a page, a message or the prompt ends at `position`, but for the token that was chosen and not read.
 */
bool mr_is_boundary(mr_boundary_tokens landmarks, const moraine_token *prompt, uint32_t count,
                    uint32_t position);
/* A hash of the prompt from `position` to the end of its page or message; 0 at the start of a page. */
uint64_t mr_lookahead_hash(mr_boundary_tokens landmarks, const moraine_token *prompt, uint32_t count,
                           uint32_t position);
/* The first cut after `position`, or `end`. */
uint32_t mr_checkpoints_next(mr_checkpoint_positions cuts, uint32_t position, uint32_t end);
/* Whether to take a checkpoint between passes at `position`, when the last is at `last`, the next chance
 * comes at `next`, and the conversation is known to reach `end`. */
bool mr_checkpoints_due(uint32_t last, uint32_t position, uint32_t next, uint32_t end);

typedef struct mr_checkpoint_ref {
    uint32_t position;
    mr_purpose purpose;
    void *owner;
    bool redundant; /* set by mr_checkpoints_thin, as is */
    uint32_t gain;  /* the distance to the mark before it that stays */
} mr_checkpoint_ref;

/* Sorts the checkpoints of one conversation, and finds those without which an edit still costs no more than
 * about twice its distance from the last. */
void mr_checkpoints_thin(mr_checkpoint_ref *marks, size_t count);

/* The least worth is evicted first. `gain` is the tokens that a hit saves, and `age` counts requests. */
double mr_checkpoints_score(mr_purpose purpose, uint32_t gain, uint64_t bytes, uint64_t age);

/* How many tokens both lists start with. */
uint32_t mr_common_prefix(const moraine_token *a, uint32_t a_count, const moraine_token *b, uint32_t b_count);

#endif
