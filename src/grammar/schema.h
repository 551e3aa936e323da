/* Reading a JSON Schema as it is written: its keywords, types and references. */
#ifndef MR_GRAMMAR_SCHEMA_H
#define MR_GRAMMAR_SCHEMA_H

#include "grammar/arena.h"
#include "json/json.h"

/* NULL if `schema` is no object, or the keyword is absent or null. */
static inline json_object *mr_keyword(json_object *schema, const char *keyword) {
    return json_object_object_get(schema, keyword);
}

/* What the `$ref` of `schema` points to inside `root`, or NULL. */
json_object *mr_schema_follow(json_object *root, json_object *schema);
/* The types that a `type` keyword names: all for NULL, and none if it is malformed. */
unsigned mr_schema_types(json_object *type);
/* A whole number is an integer, however it is spelt. */
unsigned mr_type_of(json_object *value);

/* json-c's objects serve as tables whose keys are addresses. */
typedef struct mr_address_key {
    char text[24];
} mr_address_key;

mr_address_key mr_key_of(const void *address);

/* Refuses all that can be reached from `root` and cannot be enforced. With `partial`, such keywords set that
 * instead. Fills the object `paths` with the JSON pointer of each schema, under the key of its address. */
moraine_status mr_schema_check(mr_arena *arena, json_object *root, const char *name, json_object *paths,
                               bool *partial, moraine_error *error);

#endif
