/* Reading a JSON number a byte at a time, so that it can always still end within its bounds.
 *
 * A number has at most 20 digits before its point, 18 after it and 2 in its exponent. So without the exponent
 * it is a whole count of 1e-18, and bounds are rounded inwards to such counts. */
#ifndef MR_GRAMMAR_NUMBER_H
#define MR_GRAMMAR_NUMBER_H

#include <stdbool.h>
#include <stdint.h>

struct json_object;

__extension__ typedef __int128 mr_fixed;

typedef struct mr_bounds {
    mr_fixed low, high; /* inclusive */
    bool has_low, has_high, whole;
} mr_bounds;

mr_bounds mr_bounds_all(bool whole);
/* `limit` is a JSON number. */
void mr_bounds_narrow(mr_bounds *bounds, struct json_object *limit, bool upper, bool exclusive);
bool mr_bounds_hold(const mr_bounds *bounds, struct json_object *number);

/* Start from all zeros. It has no padding. */
typedef struct mr_number_parser {
    uint64_t magnitude[2]; /* an mr_fixed, without its alignment */
    uint8_t step, digits;  /* of the present part */
    bool negative, exponent_negative;
    uint32_t exponent;
} mr_number_parser;

/* False if no number within the bounds goes on so. */
bool mr_number_take(mr_number_parser *parser, const mr_bounds *bounds, uint8_t byte);
bool mr_number_may_end(const mr_number_parser *parser, const mr_bounds *bounds);

#endif
