/* A lazy DFA over bytes, whose states are lists of stacks (stacks.h). States and transitions are made when
 * they are first needed, so that a walk through the vocabulary's trie costs one table look-up for each node,
 * and skips all that lies below a refused byte. Masks that took long are cached by state. */
#include "grammar/matcher.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/work.h"
#include "grammar/stacks.h"
#include "grammar/trie.h"

#include <stdlib.h>

enum { UNKNOWN, DEAD, FIRST_STATE };
enum {
    /* Beyond these, all states but the current one are dropped. */
    KEPT_STATES = 1 << 13,
    KEPT_FRAMES = 1 << 17,
    KEPT_LISTS = 4 << 20,
    MAX_STATES = 1 << 15,
    WALK_STATES = MAX_STATES - 1024, /* the rest are for the token that is taken */
    /* Steps of a frame. */
    BYTE_WORK = 2048,
    WALK_WORK = 1 << 19,
    SURE_STACKS = 4, /* the first so many are followed within BYTE_WORK */
    FRAME_STEPS = 8, /* what one of those is to base/work.h */
    MASKS = 32,
    COSTLY_WALK = 2000, /* nodes */
};

typedef struct state {
    uint16_t next[256];
    uint32_t first, count; /* in the lists */
} state;

struct mr_matcher {
    mr_stacks stacks;
    mr_buffer lists; /* of frame numbers */
    state *states;
    uint32_t state_count, state_capacity;
    uint16_t table[2 * MAX_STATES];
    uint16_t current;
    struct {
        uint64_t *bits;
        uint16_t state;
        bool plain; /* only the plain tokens */
    } masks[MASKS];
    uint32_t masks_made;
    bool failed;
};

static const uint32_t *list_of(const mr_matcher *m, uint16_t number) {
    return (const uint32_t *)m->lists.data + m->states[number].first;
}

static bool make_room(mr_matcher *m) {
    if (m->state_count < m->state_capacity)
        return true;
    uint32_t capacity = m->state_capacity ? 2 * m->state_capacity : 64;
    if (capacity > MAX_STATES)
        return false;
    state *states = realloc(m->states, capacity * sizeof *states);
    m->failed |= !states;
    if (!states)
        return false;
    m->states = states;
    m->state_capacity = capacity;
    return true;
}

/* The state of the stacks that were found, which it clears. */
static uint16_t intern_state(mr_matcher *m) {
    uint32_t count = m->stacks.found_count;
    mr_text list = {(const char *)m->stacks.found, count * sizeof(uint32_t)};
    m->stacks.found_count = 0;
    m->failed |= m->stacks.failed;
    if (!count || m->stacks.failed)
        return DEAD;
    size_t slot = mr_hash_bytes(list.data, list.length) % MR_COUNT(m->table);
    for (; m->table[slot]; slot = (slot + 1) % MR_COUNT(m->table))
        if (m->states[m->table[slot]].count == count &&
            !memcmp(list_of(m, m->table[slot]), list.data, list.length))
            return m->table[slot];
    uint32_t first = (uint32_t)(m->lists.length / sizeof(uint32_t));
    mr_buffer_append(&m->lists, list);
    if (m->lists.failed || !make_room(m))
        return DEAD;
    m->states[m->state_count] = (state){.first = first, .count = count};
    return m->table[slot] = (uint16_t)m->state_count++;
}

/* The first stack is always followed, so some byte always goes on. */
static uint16_t follow(mr_matcher *m, uint16_t from, uint8_t byte) {
    if (m->states[from].next[byte] == UNKNOWN) {
        size_t limit = m->stacks.work + BYTE_WORK;
        for (uint32_t i = 0; i < m->states[from].count && m->stacks.work < limit; i++)
            mr_stacks_step(&m->stacks, list_of(m, from)[i], byte);
        uint16_t to = intern_state(m);
        m->states[from].next[byte] = to;
    }
    return m->states[from].next[byte];
}

/* The same, while a mask is made. Returns UNKNOWN once the work is cancelled. */
static uint16_t explore(mr_matcher *m, uint16_t from, uint8_t byte) {
    const size_t before = m->stacks.work;
    const uint16_t to = follow(m, from, byte);
    const size_t found = to >= FIRST_STATE && m->stacks.work > before ? m->states[to].count : 0;
    return mr_work_step(FRAME_STEPS * (m->stacks.work - before) + found * found / 32) ? to : UNKNOWN;
}

static uint32_t copy_stack(mr_stacks *to, const mr_frame *frames, uint32_t number) {
    if (number == MR_FRAME_DONE)
        return number;
    mr_frame frame = frames[number];
    frame.parent = copy_stack(to, frames, frame.parent);
    return mr_stacks_intern(to, &frame);
}

static void reset_if_large(mr_matcher *m) {
    if (m->state_count < KEPT_STATES && m->stacks.count < KEPT_FRAMES && m->lists.length < KEPT_LISTS)
        return;
    mr_stacks old = m->stacks;
    m->stacks = (mr_stacks){0};
    for (uint32_t i = 0; m->current != DEAD && i < m->states[m->current].count; i++)
        mr_stacks_add(&m->stacks, copy_stack(&m->stacks, old.frames, list_of(m, m->current)[i]));
    mr_stacks_free(&old);
    m->lists.length = 0;
    m->state_count = FIRST_STATE;
    memset(m->table, 0, sizeof m->table);
    for (size_t i = 0; i < MASKS; i++)
        m->masks[i].state = UNKNOWN;
    m->current = intern_state(m);
}

mr_matcher *mr_matcher_new(void) {
    mr_matcher *m = calloc(1, sizeof *m);
    if (m) {
        m->state_count = FIRST_STATE;
        m->current = DEAD;
    }
    return m;
}

void mr_matcher_free(mr_matcher *matcher) {
    if (!matcher)
        return;
    for (size_t i = 0; i < MASKS; i++)
        free(matcher->masks[i].bits);
    mr_stacks_free(&matcher->stacks);
    mr_buffer_free(&matcher->lists);
    free(matcher->states);
    free(matcher);
}

bool mr_matcher_failed(const mr_matcher *matcher) {
    return matcher->failed || matcher->lists.failed;
}

void mr_matcher_start(mr_matcher *matcher, const mr_grammar_value *value, unsigned except) {
    mr_stacks_open(&matcher->stacks, value, except, MR_FRAME_DONE);
    matcher->current = intern_state(matcher);
}

bool mr_matcher_accept(mr_matcher *matcher, mr_text bytes) {
    for (size_t i = 0; i < bytes.length && matcher->current != DEAD; i++) {
        matcher->current = follow(matcher, matcher->current, (uint8_t)bytes.data[i]);
        reset_if_large(matcher);
    }
    return matcher->current != DEAD;
}

bool mr_matcher_complete(const mr_matcher *matcher) {
    for (uint32_t i = 0; matcher->current != DEAD && i < matcher->states[matcher->current].count; i++)
        if (mr_stacks_complete(&matcher->stacks, list_of(matcher, matcher->current)[i]))
            return true;
    return false;
}

/* Returns how many nodes it visited. Once the work has reached `limit`, only known transitions are taken. */
static size_t walk(mr_matcher *m, uint16_t from, const mr_trie *trie, size_t limit, uint64_t *mask) {
    uint16_t path[MR_TOKEN_BYTES + 1] = {from};
    size_t visited = 0;
    for (uint32_t at = 0; at < trie->count; visited++) {
        const mr_trie_node *node = &trie->nodes[at];
        uint16_t to = m->states[path[node->depth]].next[node->byte];
        if (to == UNKNOWN && m->stacks.work < limit && m->state_count < WALK_STATES) {
            if ((to = explore(m, path[node->depth], node->byte)) == UNKNOWN)
                break;
        }
        if (to < FIRST_STATE) {
            at = node->after;
            continue;
        }
        if (node->token >= 0)
            mr_mask_set(mask, node->token);
        path[node->depth + 1] = to;
        at++;
    }
    return visited;
}

static void cache_mask(mr_matcher *m, uint16_t from, bool plain, const uint64_t *mask, size_t bytes) {
    if (!mr_work_step(0)) /* the mask is incomplete */
        return;
    size_t slot = m->masks_made++ % MASKS;
    if (!m->masks[slot].bits && !(m->masks[slot].bits = malloc(bytes)))
        return;
    memcpy(m->masks[slot].bits, mask, bytes);
    m->masks[slot].state = from;
    m->masks[slot].plain = plain;
}

static bool find_cached_mask(const mr_matcher *m, uint16_t from, bool plain, uint64_t *mask, size_t bytes) {
    for (size_t i = 0; i < MASKS; i++) {
        if (m->masks[i].state == from && m->masks[i].plain == plain) {
            memcpy(mask, m->masks[i].bits, bytes);
            return true;
        }
    }
    return false;
}

/* A string with a length limit has a new state at each character, but mostly allows the same plain tokens.
 * Such states share one cached mask. */
static uint16_t canonical_state(mr_matcher *m) {
    uint32_t number = list_of(m, m->current)[0];
    if (m->states[m->current].count > 1 || number == MR_FRAME_DONE)
        return m->current;
    mr_frame frame = mr_string_canonical(m->stacks.frames[number], MR_PLAIN_CHARACTERS);
    mr_stacks_keep(&m->stacks, &frame);
    uint16_t found = intern_state(m);
    return found == DEAD ? m->current : found;
}

/* Sets `mask` to the plain tokens that may come next, and returns how many nodes that took. */
static size_t allow_plain(mr_matcher *m, const mr_vocab_trie *vocab, size_t limit, uint64_t *mask) {
    size_t bytes = vocab->words * sizeof *mask;
    uint32_t count = m->states[m->current].count, room = 0;
    for (uint32_t i = 0; i < MR_MIN(count, (uint32_t)SURE_STACKS); i++)
        room = MR_MAX(room, mr_string_room(&m->stacks.frames[list_of(m, m->current)[i]]));
    room = MR_MIN(room, (uint32_t)MR_PLAIN_CHARACTERS);
    memcpy(mask, vocab->plain_masks + room * vocab->words, bytes);
    if (room == MR_PLAIN_CHARACTERS || (room && count == 1))
        return 0;
    uint16_t from = canonical_state(m);
    if (find_cached_mask(m, from, true, mask, bytes))
        return 0;
    size_t visited = walk(m, from, &vocab->plain, limit, mask);
    if (visited >= COSTLY_WALK && m->stacks.work < limit && m->state_count < WALK_STATES)
        cache_mask(m, from, true, mask, bytes);
    return visited;
}

void mr_matcher_fill_mask(mr_matcher *matcher, const mr_vocab_trie *vocab, uint64_t *mask) {
    mr_matcher *m = matcher;
    size_t bytes = vocab->words * sizeof *mask;
    if (m->current == DEAD) {
        memset(mask, 0, bytes);
        return;
    }
    if (find_cached_mask(m, m->current, false, mask, bytes))
        return;
    /* Every byte is a token, so these alone rule out a dead end. */
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++)
        if (explore(m, m->current, (uint8_t)byte) == UNKNOWN)
            return;
    size_t limit = m->stacks.work + WALK_WORK, visited = allow_plain(m, vocab, limit, mask);
    if (visited + walk(m, m->current, &vocab->other, limit, mask) >= COSTLY_WALK)
        cache_mask(m, m->current, false, mask, bytes);
}
