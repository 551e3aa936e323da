/* Checking JSON text against RFC 8259 without building a tree. json-c lets more through, such as NaN. */
#ifndef MR_JSON_VALIDATE_H
#define MR_JSON_VALIDATE_H

#include "base/text.h"

/* JSON Schema's types, as bits. A number is an integer or a fraction, by its spelling. */
enum {
    MR_JSON_NULL = 1,
    MR_JSON_BOOLEAN = 2,
    MR_JSON_INTEGER = 4,
    MR_JSON_FRACTION = 8,
    MR_JSON_STRING = 16,
    MR_JSON_ARRAY = 32,
    MR_JSON_OBJECT = 64,
    MR_JSON_NUMBER = MR_JSON_INTEGER | MR_JSON_FRACTION,
    MR_JSON_ANY = 127,
};

/* The nesting of what the model writes, which must still fit inside a later request. */
enum { MR_ANSWER_DEPTH = 100 };

typedef struct mr_json_scan {
    unsigned type;  /* of the one value that fills the text, or 0 if there is none */
    size_t stopped; /* at this byte */
    size_t values, objects, arrays;
    bool too_deep;
} mr_json_scan;

/* Cancelled work (base/work.h) finds no value. */
mr_json_scan mr_json_validate(mr_text text, unsigned most_depth);

#endif
