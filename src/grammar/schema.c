/* Checking that a JSON Schema is well formed, and uses only keywords that can be enforced. */
#include "grammar/schema.h"

#include "base/numbers.h"
#include "json/json.h"

#include <ctype.h>
#include <json-c/json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PATH_BYTES = 400, MAX_CHAIN = 48, MAX_SCHEMAS = 50000, NAME_BYTES = 512 /* in the tables */ };

json_object *mr_schema_follow(json_object *root, json_object *schema) {
    mr_text reference = mr_json_text(mr_keyword(schema, "$ref"));
    char pointer[PATH_BYTES], *out = pointer;
    if (!reference.length || reference.length > sizeof pointer || reference.data[0] != '#')
        return NULL;
    for (const char *in = reference.data + 1; *in; in++) {
        bool escaped = in[0] == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2]);
        *out++ = escaped ? (char)strtol((char[]){in[1], in[2], 0}, NULL, 16) : *in;
        in += escaped ? 2 : 0;
    }
    *out = 0;
    json_object *target = NULL;
    return json_pointer_get(root, pointer, &target) == 0 ? target : NULL;
}

static unsigned type_named(json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", MR_JSON_NULL},     {"boolean", MR_JSON_BOOLEAN}, {"integer", MR_JSON_INTEGER},
                 {"number", MR_JSON_NUMBER}, {"string", MR_JSON_STRING},   {"array", MR_JSON_ARRAY},
                 {"object", MR_JSON_OBJECT}};
    for (size_t i = 0; i < MR_COUNT(names); i++)
        if (mr_text_is(mr_json_text(name), names[i].name))
            return names[i].types;
    return 0;
}

unsigned mr_schema_types(json_object *type) {
    unsigned types = type ? type_named(type) : MR_JSON_ANY;
    if (mr_json_count(type) > 16)
        return 0;
    for (size_t i = 0; i < mr_json_count(type); i++) {
        unsigned named = type_named(json_object_array_get_idx(type, i));
        if (!named)
            return 0;
        types |= named;
    }
    return types;
}

unsigned mr_type_of(json_object *value) {
    static const unsigned types[] = {
        [json_type_null] = MR_JSON_NULL,     [json_type_boolean] = MR_JSON_BOOLEAN,
        [json_type_int] = MR_JSON_INTEGER,   [json_type_double] = MR_JSON_FRACTION,
        [json_type_string] = MR_JSON_STRING, [json_type_array] = MR_JSON_ARRAY,
        [json_type_object] = MR_JSON_OBJECT};
    unsigned type = types[json_object_get_type(value)];
    double number = type == MR_JSON_FRACTION ? json_object_get_double(value) : NAN;
    return number == floor(number) ? MR_JSON_INTEGER : type;
}

mr_address_key mr_key_of(const void *address) {
    mr_address_key key;
    snprintf(key.text, sizeof key.text, "%p", address);
    return key;
}

/* ---- Checking ---- */

/* What a keyword's value must be. */
typedef enum form {
    ANYTHING,
    TYPE,
    COUNT,
    BOUND,
    TEXT,
    LIST,
    NAMES,
    REFERENCE,
    PART,       /* a schema for a part of the value */
    PART_LIST,  /* a list of those */
    ITEMS,      /* either */
    PROPERTIES, /* an object of those */
    BRANCHES,   /* a list of schemas for the value itself */
    /* These are supported only where they demand nothing, or forbid everything. */
    ONLY_FALSE,
    ONLY_EMPTY,
    ONLY_STRINGS,
} form;

static const struct {
    const char *names; /* each between spaces */
    form form;
} keywords[] = {
    {" type ", TYPE},
    {" minLength maxLength minItems maxItems ", COUNT},
    {" minimum maximum exclusiveMinimum exclusiveMaximum ", BOUND},
    {" pattern format ", TEXT},
    {" enum ", LIST},
    {" required ", NAMES},
    {" $ref ", REFERENCE},
    {" additionalProperties additionalItems ", PART},
    {" prefixItems ", PART_LIST},
    {" items ", ITEMS},
    {" properties ", PROPERTIES},
    {" allOf anyOf oneOf ", BRANCHES},
    {" uniqueItems ", ONLY_FALSE},
    {" not ", ONLY_EMPTY},
    {" propertyNames ", ONLY_STRINGS},
    {" const $defs definitions $schema $id id $anchor $comment title description default example examples "
     "deprecated readOnly writeOnly nullable discriminator contentEncoding contentMediaType contentSchema "
     "markdownDescription enumDescriptions propertyOrdering ",
     ANYTHING},
};

typedef struct checker {
    mr_arena *arena;
    json_object *root, *paths;
    json_object *waiting; /* a list of parts */
    json_object *visited; /* a table: true once a schema is done */
    const char *name;
    bool *partial; /* may be NULL */
    moraine_error *error;
} checker;

static const char *path_of(const checker *c, json_object *schema) {
    return json_object_get_string(mr_keyword(c->paths, mr_key_of(schema).text));
}

static moraine_status refuse(const checker *c, json_object *schema, const char *keyword,
                             const char *problem) {
    return mr_fail(c->error, MORAINE_ERROR_ARGUMENT, "%s: `%.100s` at %s %s", c->name, keyword,
                   path_of(c, schema), problem);
}

static bool is_schema(json_object *value) {
    return mr_type_of(value) & (MR_JSON_OBJECT | MR_JSON_BOOLEAN);
}

static moraine_status name_schema(checker *c, json_object *schema, const char *path) {
    if (json_object_object_length(c->paths) >= MAX_SCHEMAS || !mr_arena_work(c->arena, 200) ||
        !mr_work_reserve(NAME_BYTES))
        return mr_fail(c->error, MORAINE_ERROR_ARGUMENT, "%s is too large to enforce: use fewer parts",
                       c->name);
    json_object *text = path_of(c, schema) ? NULL : json_object_new_string(path);
    if (text && json_object_object_add(c->paths, mr_key_of(schema).text, text) != 0)
        json_object_put(text);
    return path_of(c, schema) ? MORAINE_OK : mr_fail_memory(c->error, "a schema");
}

static moraine_status check_schema(checker *c, json_object *schema, unsigned chain);

/* Parts wait, so that a chain holds only schemas of one value, and a cycle in it reads nothing. */
static moraine_status check_child(checker *c, json_object *parent, const char *keyword, const char *step,
                                  json_object *child, unsigned chain) {
    if (!is_schema(child))
        return refuse(c, parent, keyword, "must hold schemas, which are objects or booleans");
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%.250s/%.30s%s%.100s", path_of(c, parent), keyword, *step ? "/" : "", step);
    MR_TRY(name_schema(c, child, path));
    if (chain)
        return check_schema(c, child, chain);
    if (json_object_array_add(c->waiting, child) != 0)
        return mr_fail_memory(c->error, "a schema");
    json_object_get(child);
    return MORAINE_OK;
}

static moraine_status check_list(checker *c, json_object *schema, const char *keyword, unsigned chain) {
    json_object *list = mr_keyword(schema, keyword);
    if (!json_object_is_type(list, json_type_array))
        return refuse(c, schema, keyword, "must be a list of schemas");
    for (size_t i = 0; i < mr_json_count(list); i++) {
        char index[24];
        snprintf(index, sizeof index, "%zu", i);
        MR_TRY(check_child(c, schema, keyword, index, json_object_array_get_idx(list, i), chain));
    }
    return MORAINE_OK;
}

static moraine_status check_properties(checker *c, json_object *schema, json_object *properties) {
    if (!json_object_is_type(properties, json_type_object))
        return refuse(c, schema, "properties", "must be an object");
    json_object_object_foreach(properties, name, property) {
        MR_TRY(check_child(c, schema, "properties", name, property, 0));
    }
    return MORAINE_OK;
}

static moraine_status check_reference(checker *c, json_object *schema, unsigned chain) {
    json_object *target = mr_schema_follow(c->root, schema);
    if (!is_schema(target))
        return refuse(c, schema, "$ref", "must point to a schema in the same document, as #/$defs/NAME does");
    MR_TRY(name_schema(c, target, json_object_get_string(mr_keyword(schema, "$ref"))));
    return check_schema(c, target, chain);
}

static bool all_strings(json_object *list) {
    for (size_t i = 0; i < mr_json_count(list); i++)
        if (mr_type_of(json_object_array_get_idx(list, i)) != MR_JSON_STRING)
            return false;
    return json_object_is_type(list, json_type_array);
}

static const char unsupported[] = "is not supported: remove it, or check it after the answer";

static moraine_status cannot_enforce(const checker *c, json_object *schema, const char *keyword) {
    if (!c->partial)
        return refuse(c, schema, keyword, unsupported);
    *c->partial = true;
    return MORAINE_OK;
}

/* What is wrong with a value that holds no schemas, or NULL. */
static const char *problem_of(form f, json_object *value) {
    unsigned type = mr_type_of(value);
    int members = type == MR_JSON_OBJECT ? json_object_object_length(value) : -1;
    switch (f) {
    case TYPE:
        return value && mr_schema_types(value) ? NULL : "must name JSON types";
    case COUNT:
        return type == MR_JSON_INTEGER && json_object_get_double(value) >= 0 ? NULL : "must be a count";
    case BOUND:
        return type & (MR_JSON_NUMBER | MR_JSON_BOOLEAN) ? NULL : "must be a number";
    case TEXT:
        return type == MR_JSON_STRING ? NULL : "must be a string";
    case LIST:
        return type == MR_JSON_ARRAY ? NULL : "must be a list";
    case NAMES:
        return all_strings(value) ? NULL : "must be a list of names";
    case ONLY_FALSE:
        return type == MR_JSON_BOOLEAN && !json_object_get_boolean(value) ? NULL : unsupported;
    case ONLY_EMPTY:
        return members == 0 ? NULL : unsupported;
    case ONLY_STRINGS:
        return members == 0 || (members == 1 && type_named(mr_keyword(value, "type")) == MR_JSON_STRING)
                   ? NULL
                   : unsupported;
    default:
        return NULL;
    }
}

static bool find_form(const char *keyword, form *found) {
    char word[32];
    if (strchr(keyword, ' ') || snprintf(word, sizeof word, " %s ", keyword) >= (int)sizeof word)
        return false;
    for (size_t i = 0; i < MR_COUNT(keywords); i++) {
        *found = keywords[i].form;
        if (strstr(keywords[i].names, word))
            return true;
    }
    return false;
}

static moraine_status check_keyword(checker *c, json_object *schema, const char *keyword, unsigned chain) {
    json_object *value = mr_keyword(schema, keyword);
    form f;
    mr_work_step(20 + mr_json_count(value));
    if (!strncmp(keyword, "x-", 2))
        return MORAINE_OK;
    if (!find_form(keyword, &f))
        return cannot_enforce(c, schema, keyword);
    if (f == REFERENCE)
        return check_reference(c, schema, chain + 1);
    if (f == PROPERTIES)
        return check_properties(c, schema, value);
    if (f == BRANCHES || f == PART_LIST || (f == ITEMS && json_object_is_type(value, json_type_array)))
        return check_list(c, schema, keyword, f == BRANCHES ? chain + 1 : 0);
    if (f == PART || f == ITEMS)
        return check_child(c, schema, keyword, "", value, 0);
    const char *problem = problem_of(f, value);
    if (problem == unsupported)
        return cannot_enforce(c, schema, keyword);
    return problem ? refuse(c, schema, keyword, problem) : MORAINE_OK;
}

static moraine_status check_schema(checker *c, json_object *schema, unsigned chain) {
    json_object *done = mr_keyword(c->visited, mr_key_of(schema).text);
    if (json_object_get_boolean(done) || !json_object_is_type(schema, json_type_object))
        return MORAINE_OK;
    if (done || chain > MAX_CHAIN)
        return refuse(c, schema, "$ref",
                      done ? "leads back to itself before any JSON is read" : "is nested too deep");
    done = json_object_new_boolean(false);
    if (!done || json_object_object_add(c->visited, mr_key_of(schema).text, done) != 0) {
        json_object_put(done);
        return mr_fail_memory(c->error, "a schema");
    }
    json_object_object_foreach(schema, keyword, unused) {
        (void)unused;
        MR_TRY(check_keyword(c, schema, keyword, chain));
    }
    json_object_set_boolean(done, true);
    return MORAINE_OK;
}

moraine_status mr_schema_check(mr_arena *arena, json_object *root, const char *name, json_object *paths,
                               bool *partial, moraine_error *error) {
    if (!is_schema(root))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s must be a JSON Schema, which is an object", name);
    checker c = {arena, root, paths, json_object_new_array(), json_object_new_object(), name, partial, error};
    moraine_status status =
        c.waiting && c.visited ? name_schema(&c, root, "#") : mr_fail_memory(error, "a schema");
    if (status == MORAINE_OK)
        status = check_schema(&c, root, 0);
    for (size_t i = 0; status == MORAINE_OK && i < mr_json_count(c.waiting); i++)
        status = check_schema(&c, json_object_array_get_idx(c.waiting, i), 0);
    json_object_put(c.waiting);
    json_object_put(c.visited);
    return status;
}
