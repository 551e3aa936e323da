/* Constrained decoding (structured output, guided decoding): before each token is sampled, a mask leaves only
 * the tokens that keep the text within a grammar. Here a grammar is a compiled JSON Schema; there is no GBNF.
 *
 *     schema.h      checks a schema, and finds what cannot be enforced
 *     grammar.c     compiles it, with shapes.c; patterns become DFAs (regex.h, dfa.h)
 *     stacks.h      follows the grammar a byte at a time, as a pushdown automaton
 *     matcher.h     caches those steps, and walks the vocabulary's trie (vocab_trie.h) for a mask
 *     validator.h   checks the finished text, where the grammar is only part of the schema
 *
 * In a compiled grammar, references, intersections and nested choices are gone. A value is a choice of
 * shapes. A shape is one alternative: a set of literals (words), a number, a string, an array or an object,
 * whose members are values again. All of it lives in an arena and never changes once made. docs/prompts.md
 * lists the keywords. */
#ifndef MR_GRAMMAR_GRAMMAR_H
#define MR_GRAMMAR_GRAMMAR_H

#include "grammar/dfa.h"
#include "grammar/number.h"
#include "json/json.h"

/* The nesting of what the model writes, which must still fit inside a later request. */
enum { MR_ANSWER_DEPTH = 100 };
enum { MR_MAX_SHAPES = 256, MR_IMPOSSIBLE = MR_ANSWER_DEPTH + 1, MR_NAME_BYTES = 128 };
#define MR_NO_LIMIT UINT32_MAX

/* How a value is spelt. */
typedef enum mr_style {
    MR_STYLE_JSON,
    MR_STYLE_PARAMETER, /* as JSON, but a string is its bare text */
    MR_STYLE_CALL,      /* an object, as the parameters of a call up to the line of </function> */
} mr_style;

typedef enum mr_shape_kind {
    MR_SHAPE_WORDS, /* one of the entries */
    MR_SHAPE_NUMBER,
    MR_SHAPE_STRING,
    MR_SHAPE_ARRAY,
    MR_SHAPE_OBJECT,
} mr_shape_kind;

typedef struct mr_grammar_value mr_grammar_value;

typedef struct mr_word {
    mr_text text;                 /* a word; or a member's name, with the quote or bracket that ends it */
    uint32_t member;              /* its index */
    const mr_grammar_value *then; /* what follows a word, or NULL */
} mr_word;

typedef struct mr_member {
    const mr_grammar_value *value;
    uint32_t next_required; /* the first from this one on, or their count */
} mr_member;

typedef struct mr_shape {
    struct mr_shape *next; /* of the same value */
    mr_shape_kind kind;
    mr_style style;
    unsigned types;
    uint32_t depth;     /* the minimum nesting of a text that matches, or MR_IMPOSSIBLE */
    uint32_t min, max;  /* characters or items */
    mr_word *entries;   /* sorted */
    mr_member *members; /* an object's in the schema's order, or an array's first items; and one more */
    uint32_t entry_count, member_count;
    const mr_grammar_value *rest; /* other members or items; NULL if there are none */
    const mr_dfa *dfa;            /* of a string, or NULL; it includes `min` */
    mr_bounds bounds;
} mr_shape;

struct mr_grammar_value {
    mr_shape *shapes;
    uint32_t shape_count, depth;
    unsigned types;
};

/* Keeps no reference to `schema`. `name` is its place in the request, for messages. A value in the style of a
 * call has one shape. */
moraine_status mr_grammar_compile(mr_arena *arena, struct json_object *schema, mr_style style,
                                  const char *name, const mr_grammar_value **value, moraine_error *error);
/* The same, but what cannot be enforced sets `*partial` and is left to validator.h: the grammar then allows
 * more than the schema does. `*value` is NULL for a call whose arguments have several shapes. */
moraine_status mr_grammar_compile_partly(mr_arena *arena, struct json_object *schema, mr_style style,
                                         const char *name, const mr_grammar_value **value, bool *partial,
                                         moraine_error *error);
/* A choice of `count` words, whose entries are reordered and kept. NULL if the arena is full. */
const mr_grammar_value *mr_grammar_of_words(mr_arena *arena, mr_word *entries, uint32_t count);

/* NULL if there is none. */
const mr_word *mr_shape_find(const mr_shape *shape, mr_text text);
/* The value of the member with this entry's text, or NULL if there can be none. */
const mr_grammar_value *mr_shape_member(const mr_shape *object, mr_text text);

/* Whether a name can stand in a tag of a call. */
bool mr_name_fits_tag(mr_text name);

#endif
