/* A deterministic automaton over code points, which also knows how far each state is from accepting. */
#ifndef MR_CHAT_AUTOMATON_H
#define MR_CHAT_AUTOMATON_H

#include "chat/arena.h"
#include "chat/regex.h"

enum { MR_TOO_FAR = UINT16_MAX };

/* It starts in state 0. A class is a range of code points that it cannot tell apart. */
typedef struct mr_automaton {
    uint32_t state_count, class_count;
    uint32_t *firsts;   /* of each class, and then one past the last code point */
    uint16_t *next;     /* [state][class] */
    uint16_t *distance; /* the fewest characters that must follow, or MR_TOO_FAR */
    uint32_t farthest;  /* of the other distances */
} mr_automaton;

/* NULL if it would be too large. */
const mr_automaton *mr_automaton_make(mr_arena *arena, const mr_regex *regex);
uint32_t mr_automaton_class(const mr_automaton *automaton, uint32_t code);

static inline uint32_t mr_automaton_next(const mr_automaton *automaton, uint32_t state, uint32_t class) {
    return automaton->next[state * automaton->class_count + class];
}

#endif
