/* From a regular expression's NFA to a DFA. With lookahead, what remains to be matched is not a set of the
 * NFA's states, as in the subset construction, but a Boolean formula of them. Formulas are kept as binary
 * decision diagrams, in which equal ones are the same node: so each is a state of the DFA. Variable s says
 * that the rest of the text matches from step s, a set of characters; variable 0 that it is empty. */
#include "grammar/dfa.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <stdlib.h>

enum { MAX_NODES = 1 << 16, MAX_STATES = 1 << 13, MAX_CLASSES = 256, MEMOS = 1 << 12 };
enum { NO, YES }; /* the first two nodes */
enum { AT_END = 0, NO_VARIABLE = MR_REGEX_STEPS };

typedef struct node {
    uint32_t variable, no, yes;
    uint32_t state;               /* plus one, if it is one */
    uint32_t stepped, stepped_in; /* what it became, and in which round */
} node;

typedef struct builder {
    mr_arena *arena;
    const mr_regex *regex;
    mr_dfa *made;
    bool failed;
    uint32_t node_count, round;
    node nodes[MAX_NODES];
    uint16_t table[2 * MAX_NODES];
    uint32_t memos[MEMOS][4];
    uint32_t after[MR_REGEX_STEPS]; /* plus one: the formula that follows a set */
    bool entered[MR_REGEX_STEPS];
    uint32_t states[MAX_STATES];
    uint16_t next[MAX_STATES * MAX_CLASSES];
} builder;

static bool proceed(builder *b, size_t work) {
    b->failed |= !mr_arena_work(b->arena, work);
    return !b->failed;
}

static uint64_t hash_three(uint32_t a, uint32_t b, uint32_t c) {
    return mr_random_at((uint64_t)a << 32 | b, c);
}

static uint32_t find_node(builder *b, uint32_t variable, uint32_t no, uint32_t yes) {
    if (no == yes)
        return no;
    size_t slot = hash_three(variable, no, yes) % MR_COUNT(b->table);
    for (; b->table[slot]; slot = (slot + 1) % MR_COUNT(b->table)) {
        const node *n = &b->nodes[b->table[slot]];
        if (n->variable == variable && n->no == no && n->yes == yes)
            return b->table[slot];
    }
    if (b->node_count == MAX_NODES) {
        b->failed = true;
        return NO;
    }
    b->nodes[b->node_count] = (node){.variable = variable, .no = no, .yes = yes};
    b->table[slot] = (uint16_t)b->node_count;
    return b->node_count++;
}

static uint32_t cofactor(const builder *b, uint32_t formula, uint32_t variable, bool value) {
    const node *n = &b->nodes[formula];
    return n->variable != variable ? formula : value ? n->yes : n->no;
}

/* If `test` then `yes` else `no`. */
static uint32_t if_then_else(builder *b, uint32_t test, uint32_t yes, uint32_t no) {
    if (test <= YES || yes == no)
        return test == NO ? no : yes;
    if (yes == YES && no == NO)
        return test;
    uint32_t *memo = b->memos[hash_three(test, yes, no) % MEMOS];
    if (memo[0] == test && memo[1] == yes && memo[2] == no)
        return memo[3];
    if (!proceed(b, 4))
        return NO;
    uint32_t v = MR_MIN(b->nodes[yes].variable, b->nodes[no].variable), sides[2];
    v = MR_MIN(v, b->nodes[test].variable);
    for (int side = 0; side < 2; side++)
        sides[side] =
            if_then_else(b, cofactor(b, test, v, side), cofactor(b, yes, v, side), cofactor(b, no, v, side));
    uint32_t result = find_node(b, v, sides[0], sides[1]);
    memcpy(memo, (uint32_t[]){test, yes, no, result}, sizeof b->memos[0]);
    return result;
}

/* The formula of a step. Going round a loop without reading anything adds nothing. */
static uint32_t formula_of(builder *b, uint32_t index, bool at_start) {
    const mr_regex_step *step = &b->regex->steps[index];
    if (step->kind == MR_REGEX_MATCH || step->kind == MR_REGEX_SET)
        return step->kind == MR_REGEX_MATCH ? YES : find_node(b, index, NO, YES);
    if (b->entered[index] || (step->kind == MR_REGEX_START && !at_start) || !proceed(b, 1))
        return NO;
    b->entered[index] = true;
    uint32_t result = formula_of(b, step->next, at_start);
    if (step->kind == MR_REGEX_END) {
        result = if_then_else(b, find_node(b, AT_END, NO, YES), result, NO);
    } else if (step->kind != MR_REGEX_START) {
        uint32_t other = formula_of(b, step->other, at_start);
        result = step->kind == MR_REGEX_EITHER ? if_then_else(b, other, YES, result)
                 : step->negated               ? if_then_else(b, other, NO, result)
                                               : if_then_else(b, other, result, NO);
    }
    b->entered[index] = false;
    return result;
}

static uint32_t read_variable(builder *b, uint32_t variable, uint32_t code) {
    const mr_regex_step *set = &b->regex->steps[variable];
    const mr_code_range *ranges = b->regex->ranges + set->first_range;
    bool inside = false;
    for (uint32_t i = 0; i < set->range_count; i++)
        inside |= code >= ranges[i].low && code <= ranges[i].high;
    if (variable == AT_END || inside == set->negated || !proceed(b, 1))
        return NO;
    if (!b->after[variable])
        b->after[variable] = formula_of(b, set->next, false) + 1;
    return b->after[variable] - 1;
}

/* What `formula` demands of the text after `code`. */
static uint32_t read_code(builder *b, uint32_t formula, uint32_t code) {
    node *n = &b->nodes[formula];
    if (formula <= YES || !proceed(b, 1 + b->regex->steps[n->variable].range_count / 8))
        return formula == YES;
    if (n->stepped_in != b->round) {
        uint32_t test = read_variable(b, n->variable, code);
        uint32_t yes = test == NO ? NO : read_code(b, n->yes, code), no = read_code(b, n->no, code);
        n->stepped = if_then_else(b, test, yes, no);
        n->stepped_in = b->round;
    }
    return n->stepped;
}

static bool accepts(const builder *b, uint32_t formula) {
    while (formula > YES)
        formula = b->nodes[formula].variable == AT_END ? b->nodes[formula].yes : b->nodes[formula].no;
    return formula == YES;
}

static uint16_t state_of(builder *b, uint32_t formula) {
    node *n = &b->nodes[formula];
    if (!n->state && b->made->state_count == MAX_STATES) {
        b->failed = true;
        return 0;
    }
    if (!n->state) {
        b->states[b->made->state_count] = formula;
        n->state = ++b->made->state_count;
    }
    return (uint16_t)(n->state - 1);
}

uint32_t mr_dfa_class(const mr_dfa *dfa, uint32_t code) {
    uint32_t low = 0, high = dfa->class_count;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        *(dfa->firsts[middle] <= code ? &low : &high) = middle;
    }
    return low;
}

static void split_class(builder *b, uint32_t first) {
    mr_dfa *a = b->made;
    uint32_t at = mr_dfa_class(a, first) + 1;
    if (first > MR_LAST_CODE || a->firsts[at - 1] == first)
        return;
    b->failed |= a->class_count == MAX_CLASSES;
    if (b->failed)
        return;
    memmove(a->firsts + at + 1, a->firsts + at, (++a->class_count - at) * sizeof *a->firsts);
    a->firsts[at] = first;
}

static void find_states(builder *b) {
    mr_dfa *a = b->made;
    a->class_count = 1;
    a->firsts[1] = MR_LAST_CODE + 1;
    split_class(b, 0xd800);
    split_class(b, 0xe000);
    for (uint32_t i = 0; i < b->regex->range_count; i++) {
        split_class(b, b->regex->ranges[i].low);
        split_class(b, b->regex->ranges[i].high + 1);
    }
    b->nodes[NO].variable = b->nodes[YES].variable = NO_VARIABLE;
    b->node_count = 2;
    state_of(b, formula_of(b, b->regex->entry, true));
    for (uint32_t state = 0; state < a->state_count && !b->failed; state++) {
        for (uint32_t class = 0; class < a->class_count; class ++) {
            uint32_t code = a->firsts[class];
            b->round++;
            b->next[state * a->class_count + class] =
                state_of(b, code == 0xd800 ? NO : read_code(b, b->states[state], code));
        }
    }
}

/* States are numbered outwards from the start, so going backwards settles nearly all in the first round. */
static void compute_distances(builder *b) {
    mr_dfa *a = b->made;
    for (uint32_t state = 0; state < a->state_count; state++)
        a->distance[state] = accepts(b, b->states[state]) ? 0 : MR_DFA_DEAD;
    for (bool changed = true; changed && proceed(b, a->state_count * a->class_count / 4);) {
        changed = false;
        for (uint32_t state = a->state_count; state-- > 0;) {
            for (uint32_t class = 0; class < a->class_count; class ++) {
                uint32_t distance = a->distance[mr_dfa_next(a, state, class)] + 1U;
                if (distance < a->distance[state]) {
                    a->distance[state] = (uint16_t)distance;
                    changed = true;
                }
            }
        }
    }
}

static bool build(builder *b) {
    mr_dfa *a = b->made = mr_arena_take(b->arena, 1, sizeof *a);
    if (!a || !(a->firsts = mr_arena_take(b->arena, MAX_CLASSES + 1, sizeof *a->firsts)) ||
        !proceed(b, 50000))
        return false;
    find_states(b);
    size_t transitions = (size_t)a->state_count * a->class_count;
    if (b->failed || !(a->next = mr_arena_take(b->arena, transitions + a->state_count, sizeof *a->next)))
        return false;
    memcpy(a->next, b->next, transitions * sizeof *a->next);
    a->distance = a->next + transitions;
    compute_distances(b);
    for (uint32_t state = 0; state < a->state_count; state++)
        if (a->distance[state] != MR_DFA_DEAD)
            a->farthest = MR_MAX(a->farthest, a->distance[state]);
    return !b->failed;
}

const mr_dfa *mr_dfa_make(mr_arena *arena, const mr_regex *regex) {
    if (!mr_work_reserve(sizeof(builder)))
        return NULL;
    builder *b = calloc(1, sizeof *b);
    if (b) {
        b->arena = arena;
        b->regex = regex;
    }
    const mr_dfa *made = b && build(b) ? b->made : NULL;
    free(b);
    mr_work_release(sizeof(builder));
    return made;
}
