/* JSON Schema's patterns (ECMA-262), compiled to a Thompson NFA over code points, whose states are called
 * steps. Lookahead is supported; lookbehind, back references, word boundaries and Unicode properties are
 * not. */
#ifndef MR_GRAMMAR_REGEX_H
#define MR_GRAMMAR_REGEX_H

#include "base/text.h"

enum { MR_REGEX_STEPS = 4096, MR_REGEX_RANGES = 4096, MR_LAST_CODE = 0x10ffff };

typedef struct mr_code_range {
    uint32_t low, high; /* inclusive */
} mr_code_range;

typedef enum mr_regex_kind {
    MR_REGEX_MATCH,  /* whatever follows */
    MR_REGEX_SET,    /* one character, then `next` */
    MR_REGEX_EITHER, /* `next` or `other` */
    MR_REGEX_BOTH,   /* `next`, and from the same place `other`, or its opposite if `negated` */
    MR_REGEX_START,  /* `next`, at the start of the text only */
    MR_REGEX_END,
} mr_regex_kind;

typedef struct mr_regex_step {
    mr_regex_kind kind;
    uint32_t next, other;
    uint32_t first_range, range_count;
    bool negated;
} mr_regex_step;

/* Start from all zeros, which matches everything. */
typedef struct mr_regex {
    uint32_t entry, last_step, range_count;
    mr_regex_step steps[MR_REGEX_STEPS];
    mr_code_range ranges[MR_REGEX_RANGES];
} mr_regex;

/* Requires in addition that `pattern` is found somewhere. Returns NULL, or what the pattern does wrong. */
const char *mr_regex_add(mr_regex *regex, mr_text pattern);
/* The pattern of a JSON Schema `format`, or NULL if that is only an annotation. */
const char *mr_format_pattern(mr_text format);

#endif
