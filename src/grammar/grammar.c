/* The schema compiler's first half. It expands $ref, allOf, anyOf and oneOf into disjunctive normal form,
 * where each conjunction of schemas gives shapes (shapes.c). Then it drops the shapes that no finite text can
 * match, and checks that the branches of each oneOf exclude each other. */
#include "base/numbers.h"
#include "grammar/compiler.h"

#include <json-c/json.h>

/* The branches of a oneOf. It is enforced as an anyOf, which is right only if they exclude each other. */
typedef struct mr_exclusion {
    struct mr_exclusion *next;
    json_object *schema;
    size_t count;
    const mr_grammar_value *branches[];
} mr_exclusion;

bool mr_compiler_require(mr_compiler *c, bool fits) {
    if (!fits && c->status == MORAINE_OK)
        c->status = mr_fail(c->error, MORAINE_ERROR_ARGUMENT,
                            "%s is too large to enforce: use fewer parts, choices or patterns", c->name);
    return c->status == MORAINE_OK;
}

bool mr_compiler_work(mr_compiler *c, size_t steps) {
    return mr_compiler_require(c, mr_arena_work(c->arena, steps));
}

void *mr_compiler_alloc(mr_compiler *c, size_t count, size_t item_bytes) {
    void *memory = mr_arena_take(c->arena, count, item_bytes);
    return mr_compiler_require(c, memory != NULL) ? memory : NULL;
}

void mr_compiler_refuse(mr_compiler *c, json_object *schema, const char *keyword, const char *problem) {
    const char *path = json_object_get_string(mr_keyword(c->paths, mr_key_of(schema).text));
    if (c->status == MORAINE_OK)
        c->status = mr_fail(c->error, MORAINE_ERROR_ARGUMENT, "%s: `%s` at %s %s", c->name, keyword,
                            path ? path : "#", problem);
}

static bool end_key(mr_compiler *c, mr_buffer *key) {
    mr_buffer_append(key, (mr_text){"", 1});
    return mr_compiler_require(c, !key->failed) && mr_compiler_work(c, 50 + key->length);
}

void *mr_compiler_find(mr_compiler *c, mr_buffer *key) {
    return end_key(c, key) ? (void *)(intptr_t)json_object_get_int64(mr_keyword(c->made, key->data)) : NULL;
}

void mr_compiler_keep(mr_compiler *c, mr_buffer *key, const void *made) {
    json_object *address = end_key(c, key) ? json_object_new_int64((intptr_t)made) : NULL;
    if (!mr_compiler_require(c, address && json_object_object_add(c->made, key->data, address) == 0))
        json_object_put(address);
}

static bool holds(const mr_schemas *schemas, const json_object *schema) {
    for (uint32_t i = 0; i < schemas->count; i++)
        if (schemas->list[i] == schema)
            return true;
    return false;
}

void mr_schemas_add(mr_compiler *c, mr_schemas *schemas, json_object *schema) {
    if (schema && !holds(schemas, schema) && mr_compiler_require(c, schemas->count < MR_MAX_SCHEMAS))
        schemas->list[schemas->count++] = schema;
}

const mr_grammar_value *mr_compiler_value(mr_compiler *c, const mr_schemas *schemas, mr_style style) {
    mr_buffer key = {0};
    mr_buffer_append(&key, (mr_text){(char[]){(char)('0' + style)}, 1});
    for (uint32_t i = 0; i < schemas->count; i++)
        mr_buffer_add(&key, mr_key_of(schemas->list[i]).text);
    mr_pending_value *pending = mr_compiler_find(c, &key);
    size_t list_bytes = schemas->count * sizeof(json_object *);
    if (!pending && (pending = mr_compiler_alloc(c, 1, sizeof *pending + list_bytes))) {
        pending->previous = c->last;
        pending->value.depth = MR_IMPOSSIBLE;
        pending->style = style;
        pending->schema_count = schemas->count;
        memcpy(pending->schemas, schemas->list, list_bytes);
        *(c->last ? &c->last->next : &c->first) = pending;
        c->last = pending;
        mr_compiler_keep(c, &key, pending);
    }
    mr_buffer_free(&key);
    return pending ? &pending->value : NULL;
}

/* ---- Constants ---- */

json_object *mr_constant_at(const mr_constants *constants, size_t index) {
    return constants->is_list ? json_object_array_get_idx(constants->value, index) : constants->value;
}

mr_constants mr_constants_of(mr_compiler *c, json_object *schema, bool is_list) {
    mr_constants found = {.is_list = is_list};
    found.given = json_object_object_get_ex(schema, is_list ? "enum" : "const", &found.value);
    found.count = is_list ? mr_json_count(found.value) : found.given;
    for (size_t i = 0; i < found.count && mr_compiler_work(c, 1); i++)
        found.compound |= (mr_type_of(mr_constant_at(&found, i)) & (MR_JSON_ARRAY | MR_JSON_OBJECT)) != 0;
    return found;
}

static void write_schema_of(mr_buffer *out, json_object *constant);

static void write_object_schema(mr_buffer *out, json_object *object) {
    mr_put(out, "{'type': 'object', 'additionalProperties': false, 'required': [");
    json_object_object_foreach(object, required, unused) {
        (void)unused;
        MR_PUT(out, ",?", required);
    }
    mr_put(out, "], 'properties': {");
    json_object_object_foreach(object, name, member) {
        MR_PUT(out, ",?:", name);
        write_schema_of(out, member);
    }
    mr_put(out, "}}");
}

/* A schema that only `constant` fits, and whose own constants are all scalars. */
static void write_schema_of(mr_buffer *out, json_object *constant) {
    if (json_object_is_type(constant, json_type_object)) {
        write_object_schema(out, constant);
    } else if (json_object_is_type(constant, json_type_array)) {
        MR_PUT(out, "{'type': 'array', 'items': false, 'minItems': ?, 'prefixItems': [",
               mr_json_count(constant));
        for (size_t i = 0; i < mr_json_count(constant); i++) {
            mr_put(out, ",");
            write_schema_of(out, json_object_array_get_idx(constant, i));
        }
        mr_put(out, "]}");
    } else {
        MR_PUT(out, "{'const': ?}", constant);
    }
}

/* Compound constants become a choice of schemas, so that they intersect with others like any schema. */
static json_object *branches_of(mr_compiler *c, const mr_constants *constants) {
    mr_buffer text = {0};
    json_object *branches = NULL;
    for (size_t i = 0; i < constants->count; i++) {
        mr_buffer_add(&text, i ? "," : "[");
        write_schema_of(&text, mr_constant_at(constants, i));
    }
    mr_buffer_add(&text, "]");
    bool made = mr_compiler_work(c, 40 * text.length) && !text.failed &&
                mr_json_parse(mr_buffer_text(&text), "", &branches, NULL) == MORAINE_OK &&
                json_object_array_add(c->owned, branches) == 0;
    mr_buffer_free(&text);
    if (mr_compiler_require(c, made))
        return branches;
    json_object_put(made ? NULL : branches);
    return NULL;
}

/* ---- References and choices ---- */

/* Schemas whose own keywords must hold, and lists of which one branch must. */
typedef struct conjunction {
    mr_schemas plain, choices;
    uint32_t chosen; /* the first so many of the choices */
} conjunction;

static void note_exclusion(mr_compiler *c, json_object *schema, json_object *branches) {
    for (const mr_exclusion *known = c->exclusions; known && mr_compiler_work(c, 1); known = known->next)
        if (known->schema == schema)
            return;
    size_t count = mr_json_count(branches);
    mr_exclusion *e = mr_compiler_alloc(c, 1, sizeof *e + count * sizeof(const mr_grammar_value *));
    if (!e)
        return;
    *e = (mr_exclusion){c->exclusions, schema, count};
    c->exclusions = e;
    for (size_t i = 0; i < count; i++)
        e->branches[i] =
            mr_compiler_value(c, &(mr_schemas){{json_object_array_get_idx(branches, i)}, 1}, MR_STYLE_JSON);
}

static void include(mr_compiler *c, conjunction *all, json_object *schema) {
    if (!schema || holds(&all->plain, schema) || !mr_compiler_work(c, 100))
        return;
    mr_schemas_add(c, &all->plain, schema);
    include(c, all, mr_schema_follow(c->root, schema));
    json_object *parts = mr_keyword(schema, "allOf"), *exclusive = mr_keyword(schema, "oneOf");
    for (size_t i = 0; i < mr_json_count(parts); i++)
        include(c, all, json_object_array_get_idx(parts, i));
    mr_schemas_add(c, &all->choices, mr_keyword(schema, "anyOf"));
    mr_schemas_add(c, &all->choices, exclusive);
    if (exclusive)
        note_exclusion(c, schema, exclusive);
    for (int is_list = 0; is_list < 2; is_list++) {
        mr_constants constants = mr_constants_of(c, schema, is_list);
        if (constants.compound)
            mr_schemas_add(c, &all->choices, branches_of(c, &constants));
    }
}

static void distribute(mr_compiler *c, mr_pending_value *pending, const conjunction *all) {
    if (all->chosen == all->choices.count) {
        mr_shapes_add(c, pending, &all->plain);
        return;
    }
    json_object *branches = all->choices.list[all->chosen];
    for (size_t i = 0; i < mr_json_count(branches) && mr_compiler_work(c, 10); i++) {
        conjunction narrower = *all;
        narrower.chosen++;
        include(c, &narrower, json_object_array_get_idx(branches, i));
        distribute(c, pending, &narrower);
    }
}

static void complete(mr_compiler *c, mr_pending_value *pending) {
    conjunction all = {0};
    for (uint32_t i = 0; i < pending->schema_count; i++)
        include(c, &all, pending->schemas[i]);
    distribute(c, pending, &all);
    mr_shapes_finish(c, pending);
}

/* ---- What can be finished ---- */

static uint32_t min_depth(const mr_shape *shape) {
    if (shape->kind != MR_SHAPE_ARRAY && shape->kind != MR_SHAPE_OBJECT)
        return 0;
    uint32_t inner = 0;
    for (uint32_t i = 0; i < shape->member_count; i++)
        if (shape->kind == MR_SHAPE_ARRAY ? i < shape->min : shape->members[i].next_required == i)
            inner = MR_MAX(inner, shape->members[i].value->depth);
    if (shape->min > shape->member_count)
        inner = MR_MAX(inner, shape->rest->depth);
    return MR_MIN(inner + 1, (uint32_t)MR_IMPOSSIBLE);
}

/* Members are mostly made after their parents, so going backwards takes few rounds. */
static void compute_depths(mr_compiler *c) {
    for (bool changed = true; changed;) {
        changed = false;
        for (mr_pending_value *pending = c->last; pending; pending = pending->previous) {
            for (mr_shape *s = pending->value.shapes; s && mr_compiler_work(c, 2 + s->member_count);
                 s = s->next) {
                s->depth = min_depth(s);
                changed |= s->depth < pending->value.depth;
                pending->value.depth = MR_MIN(pending->value.depth, s->depth);
            }
        }
    }
}

static void drop_impossible_shapes(mr_grammar_value *value) {
    for (mr_shape **link = &value->shapes; *link;) {
        if ((*link)->depth == MR_IMPOSSIBLE) {
            *link = (*link)->next;
            value->shape_count--;
        } else {
            value->types |= (*link)->types;
            link = &(*link)->next;
        }
    }
}

static bool may_overlap(mr_compiler *c, const mr_exclusion *e) {
    unsigned types = mr_schema_types(mr_keyword(e->schema, "type"));
    for (size_t i = 0; i < e->count && c->status == MORAINE_OK; i++)
        for (size_t j = 0; j < i && mr_compiler_work(c, 1); j++)
            if (!mr_values_exclude(c->arena, e->branches[i], e->branches[j], types) && mr_compiler_work(c, 1))
                return true;
    return false;
}

static void check_exclusion(mr_compiler *c, const mr_exclusion *e) {
    if (!may_overlap(c, e))
        return;
    if (c->partial)
        *c->partial = true;
    else
        mr_compiler_refuse(c, e->schema, "oneOf",
                           "has branches that may overlap: use anyOf, or give each a required constant");
}

static const mr_grammar_value *compile(mr_compiler *c, mr_style style) {
    const mr_grammar_value *root = mr_compiler_value(c, &(mr_schemas){{c->root}, 1}, style);
    for (mr_pending_value *pending = c->first; pending && c->status == MORAINE_OK; pending = pending->next)
        complete(c, pending);
    compute_depths(c);
    for (mr_pending_value *pending = c->first; pending && c->status == MORAINE_OK; pending = pending->next)
        drop_impossible_shapes(&pending->value);
    for (const mr_exclusion *e = c->exclusions; e; e = e->next)
        check_exclusion(c, e);
    if (c->status == MORAINE_OK && style == MR_STYLE_CALL && root->shape_count > 1 && c->partial) {
        *c->partial = true;
        return NULL;
    }
    if (c->status == MORAINE_OK && style == MR_STYLE_CALL && root->shape_count != 1)
        c->status = mr_fail(c->error, MORAINE_ERROR_ARGUMENT,
                            "%s must describe one kind of object, and one that can exist", c->name);
    if (c->status == MORAINE_OK && !root->shape_count)
        c->status = mr_fail(c->error, MORAINE_ERROR_ARGUMENT,
                            "%s cannot be met: its demands contradict each other", c->name);
    return root;
}

moraine_status mr_grammar_compile(mr_arena *arena, json_object *schema, mr_style style, const char *name,
                                  const mr_grammar_value **value, moraine_error *error) {
    return mr_grammar_compile_partly(arena, schema, style, name, value, NULL, error);
}

moraine_status mr_grammar_compile_partly(mr_arena *arena, json_object *schema, mr_style style,
                                         const char *name, const mr_grammar_value **value, bool *partial,
                                         moraine_error *error) {
    mr_compiler c = {
        .arena = arena,
        .root = schema,
        .paths = json_object_new_object(),
        .made = json_object_new_object(),
        .owned = json_object_new_array(),
        .name = name,
        .partial = partial,
        .error = error,
    };
    c.status = c.paths && c.made && c.owned ? mr_schema_check(arena, schema, name, c.paths, partial, error)
                                            : mr_fail_memory(error, "a schema");
    *value = c.status == MORAINE_OK ? compile(&c, style) : NULL;
    json_object_put(c.paths);
    json_object_put(c.made);
    json_object_put(c.owned);
    return c.status;
}
