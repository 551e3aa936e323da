/* Shared by the two halves of the schema compiler: grammar.c resolves references and choices into lists of
 * schemas that must all hold, and shapes.c makes the shapes of one such list. */
#ifndef MR_GRAMMAR_COMPILER_H
#define MR_GRAMMAR_COMPILER_H

#include "grammar/grammar.h"
#include "grammar/schema.h"

enum { MR_MAX_SCHEMAS = 64 };

typedef struct mr_schemas {
    json_object *list[MR_MAX_SCHEMAS];
    uint32_t count;
} mr_schemas;

/* The first failure is kept. */
typedef struct mr_compiler {
    mr_arena *arena;
    json_object *root, *paths;
    json_object *made;  /* a table of what must be made only once */
    json_object *owned; /* a list of the schemas written for constants */
    struct mr_pending_value *first, *last;
    struct mr_exclusion *exclusions;
    const char *name;
    bool *partial; /* as in mr_grammar_compile_partly; NULL if all must be enforced */
    moraine_status status;
    moraine_error *error;
} mr_compiler;

/* A value while it is compiled. */
typedef struct mr_pending_value {
    struct mr_pending_value *next, *previous;
    mr_grammar_value value;
    mr_style style;
    mr_buffer words[2]; /* entries: of strings, and of the other constants */
    unsigned word_types[2];
    uint32_t schema_count;
    json_object *schemas[];
} mr_pending_value;

/* These three return false, or NULL, once anything has failed. */
bool mr_compiler_require(mr_compiler *c, bool fits);
bool mr_compiler_work(mr_compiler *c, size_t steps);
void *mr_compiler_alloc(mr_compiler *c, size_t count, size_t item_bytes);
void mr_compiler_refuse(mr_compiler *c, json_object *schema, const char *keyword, const char *problem);

/* `key` need not end in a zero. */
void *mr_compiler_find(mr_compiler *c, mr_buffer *key);
void mr_compiler_keep(mr_compiler *c, mr_buffer *key, const void *made);

/* Skips NULL. */
void mr_schemas_add(mr_compiler *c, mr_schemas *schemas, json_object *schema);
/* The value that fits all of `schemas`. Its shapes come later. */
const mr_grammar_value *mr_compiler_value(mr_compiler *c, const mr_schemas *schemas, mr_style style);

/* The list of an `enum`, or a `const` as a list of one. */
typedef struct mr_constants {
    json_object *value;
    bool given, is_list;
    bool compound; /* some are arrays or objects */
    size_t count;
} mr_constants;

mr_constants mr_constants_of(mr_compiler *c, json_object *schema, bool is_list);
json_object *mr_constant_at(const mr_constants *constants, size_t index);

/* Handles neither references and choices nor compound constants. */
void mr_shapes_add(mr_compiler *c, mr_pending_value *pending, const mr_schemas *schemas);
/* Turns the value's words into shapes. */
void mr_shapes_finish(mr_compiler *c, mr_pending_value *pending);

/* Whether no JSON of these `types` fits both, as far as types, constants, bounds and required members show
 * it. */
bool mr_values_exclude(mr_arena *arena, const mr_grammar_value *a, const mr_grammar_value *b, unsigned types);

#endif
