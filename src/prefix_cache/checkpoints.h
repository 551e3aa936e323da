/* The prefix cache's policy: where a sequence gets checkpoints, and which of them are worth their memory.
 * Pure.
 *
 * Recurrent state cannot be rolled back, so a prompt can resume only from a checkpoint. One can be taken only
 * between passes, and every prefill pass streams all uncached experts to the GPU, so a prompt is split for
 * few checkpoints.
 *
 * Clients share checkpoints and can see which they hit. So that none can guess another's text token by token,
 * a match counts only up to a boundary: the end of a message or of a KV page. */
#ifndef MR_PREFIX_CACHE_CHECKPOINTS_H
#define MR_PREFIX_CACHE_CHECKPOINTS_H

#include "moraine.h"

/* Why a checkpoint was taken. The values are stored in the disk cache's files. */
typedef enum mr_purpose {
    MR_FOR_EDITS,     /* inside a conversation */
    MR_FOR_NEXT_TURN, /* at its end, or before its last reply */
    MR_FOR_SHARING,   /* where conversations diverge */
} mr_purpose;

/* <|im_start|> and <think>; -1 if the model lacks one. */
typedef struct mr_boundary_tokens {
    moraine_token turn, think;
} mr_boundary_tokens;

/* Positions at which a prefill chunk must end, for a checkpoint. 0 is none. */
typedef struct mr_checkpoint_positions {
    uint32_t system; /* the end of a long first message */
    uint32_t fork;   /* where the prompt diverges from a cached one */
    uint32_t tail;   /* before the last few tokens, which the next turn may render differently */
} mr_checkpoint_positions;

/* For a prompt that is prefilled from `start` on, and whose first `known` tokens were seen before. */
mr_checkpoint_positions mr_checkpoints_plan(mr_boundary_tokens boundaries, const moraine_token *prompt,
                                            uint32_t count, uint32_t start, uint32_t known);
/* Adds a checkpoint at the start of the last page, for a prompt whose tail is inside a message. On a GPU
 * the further pass costs as much as hundreds of tokens, so there it must save more. */
void mr_checkpoints_add_page(mr_checkpoint_positions *positions, uint32_t start, bool on_gpu);
/* Rounds `known` down to the end of a message or page of the prompt. */
uint32_t mr_boundary_before(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t known);
/* Whether a page, a message or the prompt ends at `position`. A reply's last token is sampled but never
 * processed, so it may be missing. */
bool mr_is_boundary(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t count,
                    uint32_t position);
/* A hash of the prompt from `position` to the end of its page or message; 0 at the start of a page. */
uint64_t mr_lookahead_hash(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t count,
                           uint32_t position);
/* The first of the positions after `position`, or `end`. */
uint32_t mr_checkpoints_next(mr_checkpoint_positions positions, uint32_t position, uint32_t end);
/* Whether to take a periodic checkpoint at `position`, when the last is at `last`, the next opportunity is at
 * `next`, and the sequence is known to reach `end`. */
bool mr_checkpoints_due(uint32_t last, uint32_t position, uint32_t next, uint32_t end);

typedef struct mr_checkpoint_ref {
    uint32_t position;
    mr_purpose purpose;
    void *owner;
    bool redundant; /* these two are set by mr_checkpoints_thin */
    uint32_t gain;  /* the distance to the previous checkpoint that is kept */
} mr_checkpoint_ref;

/* Sorts the checkpoints of one conversation, and marks as redundant those without which an edit still
 * recomputes no more than about twice its distance from the end. The rest are spaced geometrically. */
void mr_checkpoints_thin(mr_checkpoint_ref *refs, size_t count);

/* The eviction score, weight(purpose) * gain / (bytes * (age + 1)): the lowest goes first. `gain` is the
 * tokens that a hit saves, and `age` counts requests. */
double mr_checkpoints_score(mr_purpose purpose, uint32_t gain, uint64_t bytes, uint64_t age);

/* How many tokens both lists start with. */
uint32_t mr_common_prefix(const moraine_token *a, uint32_t a_count, const moraine_token *b, uint32_t b_count);

#endif
