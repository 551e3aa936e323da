/* The pushdown automaton that follows a grammar, a byte at a time.
 *
 * A frame is a position inside one shape, and its parent is where matching goes on afterwards, so a frame
 * stands for a whole stack. Frames are interned: equal ones are stored once, and known by their number. An
 * ambiguous grammar leads to several stacks at a time, as in llama.cpp's grammars. Each of them can be
 * completed, so dropping some never leads to a dead end. */
#ifndef MR_GRAMMAR_STACKS_H
#define MR_GRAMMAR_STACKS_H

#include "grammar/grammar.h"

enum { MR_FRAME_DONE = 0, MR_MAX_STACKS = MR_MAX_SHAPES };
#define MR_OTHER_MEMBER UINT32_MAX

typedef enum mr_frame_kind {
    MR_FRAME_WORD = MR_SHAPE_WORDS,
    MR_FRAME_NUMBER = MR_SHAPE_NUMBER,
    MR_FRAME_STRING = MR_SHAPE_STRING, /* or the name of a member that its object does not list */
    MR_FRAME_ARRAY = MR_SHAPE_ARRAY,
    MR_FRAME_OBJECT = MR_SHAPE_OBJECT,
    MR_FRAME_OTHER_PARAMETER, /* such a name in a call */
} mr_frame_kind;

/* It has no padding, and what a step does not need is zero. */
typedef struct mr_frame {
    const mr_shape *shape;
    uint32_t parent;
    uint32_t count;         /* characters, items or members so far, as long as that matters */
    uint16_t kind;          /* mr_frame_kind */
    uint16_t step;          /* 0 before the first byte */
    uint16_t depth;         /* of the arrays and objects around it */
    uint8_t run, remaining; /* spaces so far, or the bytes of a character; those still to come */
    union {
        struct {
            uint32_t low, high, offset; /* the entries that start with the `offset` bytes so far */
            uint32_t code;              /* a character so far, or the member whose value comes */
            uint64_t state;             /* of the automaton, or a bit for each parameter that was given */
        };
        mr_number_parser parser;
    };
} mr_frame;

/* Start from all zeros. When RAM runs out it sets `failed`. */
typedef struct mr_stacks {
    mr_frame *frames;
    uint32_t *table;
    uint32_t count, capacity;
    uint32_t found[MR_MAX_STACKS], found_count; /* what the calls below add to */
    size_t work;
    bool failed;
} mr_stacks;

void mr_stacks_free(mr_stacks *stacks);
uint32_t mr_stacks_intern(mr_stacks *stacks, const mr_frame *frame);
void mr_stacks_add(mr_stacks *stacks, uint32_t number);

static inline void mr_stacks_keep(mr_stacks *stacks, const mr_frame *frame) {
    mr_stacks_add(stacks, mr_stacks_intern(stacks, frame));
}

/* Adds the stacks before the first byte of those shapes of `value` that have none of the types `except`. */
void mr_stacks_open(mr_stacks *stacks, const mr_grammar_value *value, unsigned except, uint32_t parent);
/* Adds those that stack `number` becomes with `byte`. */
void mr_stacks_step(mr_stacks *stacks, uint32_t number, uint8_t byte);
bool mr_stacks_complete(const mr_stacks *stacks, uint32_t number);

/* Keeps the entries that go on with `byte`, and returns whether there are any. */
bool mr_frame_narrow(mr_frame *frame, uint8_t byte);

/* ---- Strings ---- */

void mr_string_step(mr_stacks *stacks, mr_frame frame, uint8_t byte);
/* Only a bare one ends without a byte of its own. */
bool mr_string_may_end(const mr_frame *frame);
/* The name of a member that `object` does not list, after its opening quote. */
mr_frame mr_string_for_name(const mr_shape *object, uint32_t parent);
/* How many characters of any plain text the frame is sure to take. */
uint32_t mr_string_room(const mr_frame *frame);
/* A frame that takes the same plain texts of up to `characters`, with what they cannot notice left out. */
mr_frame mr_string_canonical(mr_frame frame, uint32_t characters);

#endif
