/* Look-ups in a compiled grammar's words and members, and the test that two values exclude each other. */
#include "grammar/compiler.h"

#include <stdlib.h>

const mr_grammar_value *mr_grammar_of_words(mr_arena *arena, mr_word *entries, uint32_t count) {
    mr_shape *shape = mr_arena_take(arena, 1, sizeof *shape);
    mr_grammar_value *value = mr_arena_take(arena, 1, sizeof *value);
    if (!shape || !value)
        return NULL;
    qsort(entries, count, sizeof *entries, mr_text_compare);
    *shape = (mr_shape){.kind = MR_SHAPE_WORDS, .entries = entries, .entry_count = count};
    *value = (mr_grammar_value){.shapes = shape, .shape_count = 1};
    return value;
}

const mr_word *mr_shape_find(const mr_shape *shape, mr_text text) {
    return bsearch(&text, shape->entries, shape->entry_count, sizeof *shape->entries, mr_text_compare);
}

const mr_grammar_value *mr_shape_member(const mr_shape *object, mr_text text) {
    const mr_word *entry = mr_shape_find(object, text);
    return entry ? object->members[entry->member].value : object->rest;
}

bool mr_name_fits_tag(mr_text name) {
    if (!name.length || name.length > MR_NAME_BYTES)
        return false;
    while (name.length) {
        int32_t code;
        name = mr_text_skip(name, mr_utf8_next(name, &code));
        if (code < ' ' || code == '<' || code == '>')
            return false;
    }
    return true;
}

static bool values_exclude(mr_arena *arena, const mr_grammar_value *a, const mr_grammar_value *b,
                           unsigned types, int levels);

/* Whether `a` requires a member that `b` cannot have. */
static bool members_exclude(mr_arena *arena, const mr_shape *a, const mr_shape *b, int levels) {
    for (uint32_t i = 0; levels && i < a->entry_count && mr_arena_work(arena, 10); i++) {
        const mr_member *member = &a->members[a->entries[i].member];
        if (member->next_required == a->entries[i].member &&
            values_exclude(arena, member->value, mr_shape_member(b, a->entries[i].text), MR_JSON_ANY,
                           levels - 1))
            return true;
    }
    return false;
}

static bool shapes_exclude(mr_arena *arena, const mr_shape *a, const mr_shape *b, int levels) {
    if (a->kind != b->kind)
        return false;
    if (a->kind == MR_SHAPE_NUMBER)
        return a->bounds.high < b->bounds.low || b->bounds.high < a->bounds.low;
    if (a->kind == MR_SHAPE_OBJECT)
        return members_exclude(arena, a, b, levels) || members_exclude(arena, b, a, levels);
    for (uint32_t i = 0; i < a->entry_count; i++)
        if (mr_shape_find(b, a->entries[i].text) || !mr_arena_work(arena, 10))
            return false;
    return a->kind == MR_SHAPE_WORDS;
}

static bool values_exclude(mr_arena *arena, const mr_grammar_value *a, const mr_grammar_value *b,
                           unsigned types, int levels) {
    for (const mr_shape *left = a->shapes; left; left = left->next)
        for (const mr_shape *right = b->shapes; right; right = right->next)
            if (!mr_arena_work(arena, 1) ||
                ((left->types & right->types & types) && !shapes_exclude(arena, left, right, levels)))
                return false;
    return true;
}

bool mr_values_exclude(mr_arena *arena, const mr_grammar_value *a, const mr_grammar_value *b,
                       unsigned types) {
    return values_exclude(arena, a, b, types, 3);
}
