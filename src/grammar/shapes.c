/* The schema compiler's second half: from schemas that must all hold to a shape for each JSON type that they
 * allow. */
#include "base/numbers.h"
#include "grammar/call_tags.h"
#include "grammar/compiler.h"
#include "grammar/validator.h"

#include <json-c/json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void add_shape(mr_compiler *c, mr_pending_value *pending, mr_shape shape) {
    mr_shape *kept = mr_compiler_alloc(c, 1, sizeof *kept), **link = &pending->value.shapes;
    if (!kept || !mr_compiler_require(c, ++pending->value.shape_count <= MR_MAX_SHAPES))
        return;
    *kept = shape;
    kept->style = pending->style;
    while (*link)
        link = &(*link)->next;
    *link = kept;
}

/* Consumes `text`. */
static mr_text keep_text(mr_compiler *c, mr_buffer *text) {
    mr_text kept = mr_arena_copy(c->arena, mr_buffer_text(text));
    mr_compiler_require(c, kept.data && !text->failed && mr_arena_work(c->arena, 20 + text->length));
    mr_buffer_free(text);
    return kept;
}

static mr_shape with_counts(mr_shape shape, const mr_schemas *all, const char *min, const char *max) {
    shape.max = MR_NO_LIMIT;
    for (uint32_t i = 0; i < all->count; i++) {
        json_object *upper = mr_keyword(all->list[i], max);
        shape.min = (uint32_t)fmin(fmax(shape.min, json_object_get_double(mr_keyword(all->list[i], min))),
                                   MR_NO_LIMIT - 1);
        shape.max = upper ? (uint32_t)fmin(shape.max, json_object_get_double(upper)) : shape.max;
    }
    return shape;
}

/* ---- Numbers and strings ---- */

/* Reading a number exactly takes a while. */
enum { NUMBER_WORK = 1000 };

static mr_shape number_shape(mr_compiler *c, const mr_schemas *all, unsigned types) {
    static const char *const keywords[2][2] = {{"minimum", "exclusiveMinimum"},
                                               {"maximum", "exclusiveMaximum"}};
    mr_shape shape = {.kind = MR_SHAPE_NUMBER, .types = types & MR_JSON_NUMBER};
    shape.bounds = mr_bounds_all(!(types & MR_JSON_FRACTION));
    for (uint32_t i = 0; i < all->count; i++) {
        for (int upper = 0; upper < 2; upper++) {
            json_object *limit = mr_keyword(all->list[i], keywords[upper][0]),
                        *exclusive = mr_keyword(all->list[i], keywords[upper][1]);
            if ((limit || exclusive) && !mr_compiler_work(c, NUMBER_WORK))
                return shape;
            bool is_flag = mr_type_of(exclusive) == MR_JSON_BOOLEAN; /* as in draft 4 */
            if (mr_type_of(limit) & MR_JSON_NUMBER)
                mr_bounds_narrow(&shape.bounds, limit, upper, is_flag && json_object_get_boolean(exclusive));
            if (exclusive && !is_flag)
                mr_bounds_narrow(&shape.bounds, exclusive, upper, true);
        }
    }
    return shape;
}

enum { PATTERN_WORK = 10000 }; /* of one that is left to the validator */

/* A schema has two: its `pattern`, and that of its `format`. */
static mr_text pattern_at(const mr_schemas *all, uint32_t index) {
    json_object *schema = all->list[index / 2];
    return index % 2 ? mr_text_of(mr_format_pattern(mr_json_text(mr_keyword(schema, "format"))))
                     : mr_json_text(mr_keyword(schema, "pattern"));
}

static const mr_dfa *make_automaton(mr_compiler *c, const mr_schemas *all, const char *length) {
    mr_regex *regex = calloc(1, sizeof *regex);
    if (!regex) {
        mr_compiler_require(c, false);
        return NULL;
    }
    const char *problem = NULL;
    uint32_t blamed = 0;
    for (uint32_t i = 0; i < 2 * all->count && !problem; i++)
        if (pattern_at(all, i).length)
            problem = mr_regex_add(regex, pattern_at(all, blamed = i));
    const mr_dfa *made =
        problem || mr_regex_add(regex, mr_text_of(length)) ? NULL : mr_dfa_make(c->arena, regex);
    if (!made && c->partial && mr_compiler_work(c, PATTERN_WORK) &&
        mr_pattern_is_valid(pattern_at(all, blamed)))
        *c->partial = true;
    else if (!made)
        mr_compiler_refuse(c, all->list[blamed / 2], blamed % 2 ? "format" : "pattern",
                           problem ? problem : "is too large to enforce");
    free(regex);
    return made;
}

static mr_shape string_shape(mr_compiler *c, const mr_schemas *all) {
    mr_shape shape = with_counts((mr_shape){.kind = MR_SHAPE_STRING, .types = MR_JSON_STRING}, all,
                                 "minLength", "maxLength");
    mr_buffer key = {0};
    for (uint32_t i = 0; i < 2 * all->count; i++)
        if (pattern_at(all, i).length && mr_compiler_work(c, pattern_at(all, i).length))
            mr_json_write_string(&key, pattern_at(all, i), false);
    if (key.length || key.failed) {
        char length[32];
        snprintf(length, sizeof length, "^[^]{%u}", shape.min);
        mr_buffer_add(&key, length);
        shape.dfa = mr_compiler_find(c, &key);
        if (!shape.dfa && c->status == MORAINE_OK && (shape.dfa = make_automaton(c, all, length)))
            mr_compiler_keep(c, &key, shape.dfa);
    }
    mr_buffer_free(&key);
    return shape;
}

static bool string_can_exist(const mr_shape *shape) {
    uint32_t shortest = shape->dfa ? shape->dfa->distance[0] : shape->min;
    return shortest <= shape->max && !(shape->dfa && shortest == MR_DFA_DEAD);
}

static bool string_fits(const mr_shape *shape, mr_text text) {
    const mr_dfa *a = shape->dfa;
    uint32_t count = 0, state = 0;
    for (; text.length; count++) {
        int32_t code;
        text = mr_text_skip(text, mr_utf8_next(text, &code));
        state = a ? mr_dfa_next(a, state, mr_dfa_class(a, (uint32_t)code)) : 0;
    }
    return count >= shape->min && count <= shape->max && (!a || a->distance[state] == 0);
}

/* ---- Constants ---- */

static void add_word(mr_compiler *c, mr_pending_value *pending, unsigned type, mr_buffer *text) {
    mr_word entry = {.text = keep_text(c, text)};
    int group = type != MR_JSON_STRING;
    mr_buffer_append(&pending->words[group], (mr_text){(const char *)&entry, sizeof entry});
    pending->word_types[group] |= type;
}

static void add_fixed_word(mr_compiler *c, mr_pending_value *pending, unsigned type, const char *word) {
    mr_buffer text = {0};
    mr_buffer_add(&text, word);
    add_word(c, pending, type, &text);
}

static void add_constant(mr_compiler *c, mr_pending_value *pending, json_object *constant) {
    unsigned type = mr_type_of(constant);
    mr_buffer text = {0};
    if (type == MR_JSON_STRING && pending->style == MR_STYLE_PARAMETER) {
        static const char end[] = "\n" MR_PARAMETER_END;
        mr_text bare = mr_json_text(constant);
        if (mr_text_find(bare, end))
            return;
        mr_buffer_append(&text, bare);
    } else {
        mr_json_write(&text, constant);
        if (type == MR_JSON_INTEGER && text.length > 2 && !memcmp(text.data + text.length - 2, ".0", 2))
            text.length -= 2;
    }
    add_word(c, pending, type, &text);
}

static bool lists(mr_compiler *c, const mr_constants *constants, json_object *value) {
    for (size_t i = 0; i < constants->count && mr_compiler_work(c, 2 + mr_json_text(value).length / 64);
         i++) {
        json_object *other = mr_constant_at(constants, i);
        bool spelt_apart = json_object_get_type(other) != json_object_get_type(value) &&
                           mr_type_of(other) == MR_JSON_INTEGER && mr_type_of(value) == MR_JSON_INTEGER;
        if (spelt_apart ? json_object_get_double(other) == json_object_get_double(value)
                        : json_object_equal(other, value))
            return true;
    }
    return false;
}

/* False if no schema has scalar constants. */
static bool add_constants(mr_compiler *c, mr_pending_value *pending, const mr_schemas *all, unsigned types) {
    mr_constants sets[2 * MR_MAX_SCHEMAS];
    size_t count = 0;
    for (uint32_t i = 0; i < 2 * all->count; i++) {
        sets[count] = mr_constants_of(c, all->list[i / 2], i % 2);
        count += sets[count].given && !sets[count].compound;
    }
    if (!count)
        return false;
    mr_shape number = number_shape(c, all, MR_JSON_NUMBER), string = string_shape(c, all);
    for (size_t i = 0; i < sets[0].count && mr_compiler_work(c, 100); i++) {
        json_object *constant = mr_constant_at(&sets[0], i);
        unsigned type = mr_type_of(constant);
        bool fits =
            (type & types) &&
            mr_compiler_work(c, type & MR_JSON_NUMBER ? NUMBER_WORK : mr_json_text(constant).length) &&
            (type != MR_JSON_STRING || string_fits(&string, mr_json_text(constant))) &&
            (!(type & MR_JSON_NUMBER) ||
             (isfinite(json_object_get_double(constant)) && mr_bounds_hold(&number.bounds, constant)));
        for (size_t other = 1; fits && other < count; other++)
            fits = lists(c, &sets[other], constant);
        if (fits)
            add_constant(c, pending, constant);
    }
    return true;
}

void mr_shapes_finish(mr_compiler *c, mr_pending_value *pending) {
    for (int group = 0; group < 2; group++) {
        mr_buffer *words = &pending->words[group];
        mr_shape shape = {.kind = MR_SHAPE_WORDS, .types = pending->word_types[group]};
        size_t count = words->length / sizeof(mr_word);
        if (mr_compiler_require(c, !words->failed) && count &&
            (shape.entries = mr_compiler_alloc(c, count, sizeof(mr_word)))) {
            mr_word *found = (mr_word *)words->data;
            qsort(found, count, sizeof *found, mr_text_compare);
            for (size_t i = 0; i < count; i++)
                if (i == 0 || !mr_text_equal(found[i - 1].text, found[i].text))
                    shape.entries[shape.entry_count++] = found[i];
            add_shape(c, pending, shape);
        }
        mr_buffer_free(words);
    }
}

/* ---- Arrays ---- */

/* Before draft 2020-12, a list of `items` was the prefix. */
static json_object *prefix_of(json_object *schema) {
    json_object *items = mr_keyword(schema, "items");
    return json_object_is_type(items, json_type_array) ? items : mr_keyword(schema, "prefixItems");
}

static const mr_grammar_value *item_value(mr_compiler *c, const mr_schemas *all, size_t index) {
    mr_schemas item = {0};
    for (uint32_t i = 0; i < all->count; i++) {
        json_object *schema = all->list[i], *prefix = prefix_of(schema), *items = mr_keyword(schema, "items");
        mr_schemas_add(c, &item,
                       index < mr_json_count(prefix) ? json_object_array_get_idx(prefix, index)
                       : items && items == prefix    ? mr_keyword(schema, "additionalItems")
                                                     : items);
    }
    return mr_compiler_value(c, &item, MR_STYLE_JSON);
}

static void add_array(mr_compiler *c, mr_pending_value *pending, const mr_schemas *all) {
    mr_shape shape =
        with_counts((mr_shape){.kind = MR_SHAPE_ARRAY, .types = MR_JSON_ARRAY}, all, "minItems", "maxItems");
    for (uint32_t i = 0; i < all->count; i++)
        shape.member_count = MR_MAX(shape.member_count, (uint32_t)mr_json_count(prefix_of(all->list[i])));
    if (shape.min > shape.max ||
        !(shape.members = mr_compiler_alloc(c, shape.member_count, sizeof(mr_member))))
        return;
    for (uint32_t i = 0; i < shape.member_count && c->status == MORAINE_OK; i++)
        shape.members[i].value = item_value(c, all, i);
    shape.rest = item_value(c, all, SIZE_MAX);
    add_shape(c, pending, shape);
}

/* ---- Objects ---- */

/* Fills `names` in the schemas' order. A required one gets a value, and the others null. */
static void collect_names(mr_compiler *c, const mr_schemas *all, json_object *names) {
    for (uint32_t i = 0; i < all->count; i++) {
        json_object *properties = mr_keyword(all->list[i], "properties");
        if (!properties)
            continue;
        json_object_object_foreach(properties, name, unused) {
            (void)unused;
            if (!mr_compiler_work(c, 50 + strlen(name)) ||
                !mr_compiler_require(c, json_object_object_add(names, name, NULL) == 0))
                return;
        }
    }
    for (uint32_t i = 0; i < all->count; i++) {
        json_object *required = mr_keyword(all->list[i], "required");
        for (size_t r = 0; r < mr_json_count(required); r++) {
            json_object *name = json_object_array_get_idx(required, r);
            if (!mr_compiler_work(c, 50 + mr_json_text(name).length) ||
                !mr_compiler_require(c,
                                     json_object_object_add(names, json_object_get_string(name), name) == 0))
                return;
            json_object_get(name);
        }
    }
}

/* `name` is NULL for the members that no schema names. A call has those only if a schema speaks of them. */
static const mr_grammar_value *member_value(mr_compiler *c, const mr_schemas *all, const char *name,
                                            bool in_call) {
    mr_schemas member = {0};
    bool open = false;
    for (uint32_t i = 0; i < all->count && mr_compiler_work(c, 10); i++) {
        json_object *named = name ? mr_keyword(mr_keyword(all->list[i], "properties"), name) : NULL;
        /* Which members are additional to patterns is left to the validator. */
        const bool has_patterns = mr_keyword(all->list[i], "patternProperties");
        open |= has_patterns;
        if (named || !has_patterns)
            mr_schemas_add(c, &member, named ? named : mr_keyword(all->list[i], "additionalProperties"));
    }
    if (in_call && !name && !member.count && !open)
        return NULL;
    return mr_compiler_value(c, &member, in_call ? MR_STYLE_PARAMETER : MR_STYLE_JSON);
}

static mr_text spell_name(mr_compiler *c, const char *name, bool in_call) {
    mr_buffer text = {0};
    if (in_call && !mr_name_fits_tag(mr_text_of(name)))
        mr_compiler_refuse(c, c->root, "properties",
                           "has a name that is empty, over 128 bytes, or holds < or >");
    if (in_call)
        mr_buffer_add(&text, name);
    else
        mr_json_escape(&text, mr_text_of(name), false);
    mr_buffer_add(&text, in_call ? ">" : "\"");
    return keep_text(c, &text);
}

static void add_named_object(mr_compiler *c, mr_pending_value *pending, const mr_schemas *all,
                             json_object *names) {
    bool in_call = pending->style == MR_STYLE_CALL;
    uint32_t count = (uint32_t)json_object_object_length(names);
    mr_shape shape = {
        .kind = MR_SHAPE_OBJECT,
        .types = MR_JSON_OBJECT,
        .max = MR_NO_LIMIT,
        .entries = mr_compiler_alloc(c, count, sizeof(mr_word)),
        .members = mr_compiler_alloc(c, count + 1, sizeof(mr_member)),
        .entry_count = count,
    };
    if (!shape.entries || !shape.members)
        return;
    json_object_object_foreach(names, name, required) {
        uint32_t index = shape.member_count++;
        shape.entries[index] = (mr_word){.text = spell_name(c, name, in_call), .member = index};
        shape.members[index] = (mr_member){member_value(c, all, name, in_call), required ? index : count};
    }
    shape.members[count].next_required = count;
    for (uint32_t i = count; i-- > 0;)
        shape.members[i].next_required =
            MR_MIN(shape.members[i].next_required, shape.members[i + 1].next_required);
    qsort(shape.entries, count, sizeof *shape.entries, mr_text_compare);
    shape.rest = member_value(c, all, NULL, in_call);
    add_shape(c, pending, shape);
}

static void add_object(mr_compiler *c, mr_pending_value *pending, const mr_schemas *all) {
    json_object *names = json_object_new_object();
    if (mr_compiler_require(c, names != NULL)) {
        collect_names(c, all, names);
        add_named_object(c, pending, all, names);
    }
    json_object_put(names);
}

/* ---- All of them ---- */

static unsigned types_of(json_object *schema) {
    bool is_false = json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema);
    json_object *negated = mr_keyword(schema, "not");
    is_false |= json_object_is_type(negated, json_type_object) && !json_object_object_length(negated);
    return is_false ? 0 : mr_schema_types(mr_keyword(schema, "type"));
}

void mr_shapes_add(mr_compiler *c, mr_pending_value *pending, const mr_schemas *schemas) {
    unsigned types = pending->style == MR_STYLE_CALL ? MR_JSON_OBJECT : MR_JSON_ANY;
    for (uint32_t i = 0; i < schemas->count; i++)
        types &= types_of(schemas->list[i]);
    if (!mr_compiler_work(c, 200 * (schemas->count + 1)) || !types ||
        add_constants(c, pending, schemas, types))
        return;
    if (types & MR_JSON_NULL)
        add_fixed_word(c, pending, MR_JSON_NULL, "null");
    if (types & MR_JSON_BOOLEAN) {
        add_fixed_word(c, pending, MR_JSON_BOOLEAN, "true");
        add_fixed_word(c, pending, MR_JSON_BOOLEAN, "false");
    }
    if (types & MR_JSON_NUMBER) {
        mr_shape number = number_shape(c, schemas, types);
        if (number.bounds.low <= number.bounds.high)
            add_shape(c, pending, number);
    }
    if (types & MR_JSON_STRING) {
        mr_shape string = string_shape(c, schemas);
        if (string_can_exist(&string))
            add_shape(c, pending, string);
    }
    if (types & MR_JSON_ARRAY)
        add_array(c, pending, schemas);
    if (types & MR_JSON_OBJECT)
        add_object(c, pending, schemas);
}
