/* A deterministic finite automaton (DFA) over code points, for a string's `pattern` and `format`. It knows
 * each state's distance to acceptance, so that a matcher can honour `maxLength` and never enters a dead
 * end. */
#ifndef MR_GRAMMAR_DFA_H
#define MR_GRAMMAR_DFA_H

#include "grammar/arena.h"
#include "grammar/regex.h"

enum { MR_DFA_DEAD = UINT16_MAX };

/* It starts in state 0. A class is a range of code points that it cannot tell apart. */
typedef struct mr_dfa {
    uint32_t state_count, class_count;
    uint32_t *firsts;   /* of each class, and then one past the last code point */
    uint16_t *next;     /* [state][class] */
    uint16_t *distance; /* the fewest characters that must follow, or MR_DFA_DEAD */
    uint32_t farthest;  /* of the other distances */
} mr_dfa;

/* NULL if it would be too large. */
const mr_dfa *mr_dfa_make(mr_arena *arena, const mr_regex *regex);
uint32_t mr_dfa_class(const mr_dfa *dfa, uint32_t code);

static inline uint32_t mr_dfa_next(const mr_dfa *dfa, uint32_t state, uint32_t class) {
    return dfa->next[state * dfa->class_count + class];
}

#endif
