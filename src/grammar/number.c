/* A prefix of a number stands for an interval of values, and is accepted if that meets the bounds. */
#include "grammar/number.h"

#include "base/numbers.h"

#include <json-c/json_object.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WHOLE_DIGITS = 20, FRACTION_DIGITS = 18, EXPONENT_DIGITS = 2 };
enum { START, SIGN, ZERO, WHOLE, POINT, FRACTION, LETTER, EXPONENT_SIGN, EXPONENT };

#define ONE ((mr_fixed)1000000000000000000)
#define LARGEST (ONE * ONE * 100 - 1)

static mr_fixed power_of_ten(int exponent) {
    mr_fixed power = 1;
    while (exponent-- > 0)
        power *= 10;
    return power;
}

/* ---- Bounds ---- */

/* Rounds up or down, and takes the shortest decimal that reads back as `value` for the value itself. */
static mr_fixed fixed_of(double value, bool up) {
    if (!(fabs(value) < 1e20))
        return value < 0 ? -LARGEST - 1 : LARGEST + 1;
    char form[48];
    int decimals = -1;
    do
        snprintf(form, sizeof form, "%.*f", ++decimals, value);
    while (decimals < FRACTION_DIGITS && strtod(form, NULL) != value);
    mr_fixed count = 0;
    for (const char *digit = form; *digit; digit++)
        count = *digit >= '0' ? count * 10 + (*digit - '0') : count;
    count *= value < 0 ? -power_of_ten(FRACTION_DIGITS - decimals) : power_of_ten(FRACTION_DIGITS - decimals);
    double read = strtod(form, NULL);
    return count + (up && read < value) - (!up && read > value);
}

static mr_fixed fixed_of_json(json_object *number, bool up) {
    if (!json_object_is_type(number, json_type_int))
        return fixed_of(json_object_get_double(number), up);
    int64_t whole = json_object_get_int64(number);
    return ONE * (whole < 0 ? (mr_fixed)whole : (mr_fixed)json_object_get_uint64(number));
}

static mr_fixed round_to_whole(mr_fixed value, bool up) {
    mr_fixed down = value - (value % ONE + ONE) % ONE;
    return up && down < value ? down + ONE : down;
}

mr_bounds mr_bounds_all(bool whole) {
    mr_fixed high = whole ? round_to_whole(LARGEST, false) : LARGEST;
    return (mr_bounds){.low = -high, .high = high, .whole = whole};
}

void mr_bounds_narrow(mr_bounds *bounds, json_object *limit, bool upper, bool exclusive) {
    mr_fixed value = fixed_of_json(limit, !upper);
    /* Readers hold a fraction in a double, where it must not round to the limit. */
    if (exclusive && !bounds->whole)
        value = fixed_of(nextafter(json_object_get_double(limit), upper ? -INFINITY : INFINITY), !upper);
    else if (exclusive)
        value += upper ? -1 : 1;
    if (bounds->whole)
        value = round_to_whole(value, !upper);
    if (upper)
        bounds->high = MR_MIN(bounds->high, value);
    else
        bounds->low = MR_MAX(bounds->low, value);
    *(upper ? &bounds->has_high : &bounds->has_low) = true;
}

bool mr_bounds_hold(const mr_bounds *bounds, json_object *number) {
    return (!bounds->has_low || fixed_of_json(number, false) >= bounds->low) &&
           (!bounds->has_high || fixed_of_json(number, true) <= bounds->high);
}

/* ---- Reading ---- */

static mr_fixed magnitude_of(const mr_number_parser *n) {
    mr_fixed magnitude;
    memcpy(&magnitude, n->magnitude, sizeof magnitude);
    return magnitude;
}

/* Whether any magnitude from `min` to `max` is within the bounds. */
static bool reaches(const mr_number_parser *n, const mr_bounds *b, mr_fixed min, mr_fixed max) {
    return n->negative ? -max <= b->high && -min >= b->low : min <= b->high && max >= b->low;
}

static bool fits_scaled(const mr_number_parser *n, const mr_bounds *b, uint32_t exponent, bool down) {
    mr_fixed min = magnitude_of(n), max = min;
    for (; exponent && (down ? max > 1 || min : max); exponent--) {
        if (!down && max > LARGEST / 10)
            return !(n->negative ? b->has_low : b->has_high);
        min = down ? min / 10 : min * 10;
        max = down ? (max + 9) / 10 : min;
    }
    return reaches(n, b, min, min) && reaches(n, b, max, max);
}

static bool fits_some_exponent(const mr_number_parser *n, const mr_bounds *b, uint32_t first, uint32_t last,
                               bool down) {
    for (uint32_t exponent = first; exponent <= last; exponent++)
        if (fits_scaled(n, b, exponent, down))
            return true;
    return false;
}

static bool can_go_on(const mr_number_parser *n, const mr_bounds *b) {
    mr_fixed min = magnitude_of(n), width = ONE;
    switch (n->step) {
    case SIGN:
        return b->low < 0;
    case WHOLE:
        for (int digits = n->digits; digits < WHOLE_DIGITS && !reaches(n, b, min, min + width - 1);
             digits++) {
            min *= 10;
            width *= 10;
        }
        break;
    case FRACTION:
        width = power_of_ten(FRACTION_DIGITS - n->digits);
        break;
    case LETTER:
        return fits_some_exponent(n, b, 0, 99, false) || fits_some_exponent(n, b, 0, 99, true);
    case EXPONENT_SIGN:
        return fits_some_exponent(n, b, 0, 99, n->exponent_negative);
    case EXPONENT:
        return mr_number_may_end(n, b) ||
               (n->digits < EXPONENT_DIGITS &&
                fits_some_exponent(n, b, n->exponent * 10, n->exponent * 10 + 9, n->exponent_negative));
    default:
        break;
    }
    return reaches(n, b, min, min + width - 1);
}

static bool take_digit(mr_number_parser *n, int digit) {
    mr_fixed magnitude = magnitude_of(n);
    n->digits++;
    if (n->step >= LETTER) {
        n->exponent = n->exponent * 10 + (uint32_t)digit;
        n->step = EXPONENT;
        return n->digits <= EXPONENT_DIGITS;
    }
    if (n->step == ZERO || n->digits > (n->step >= POINT ? FRACTION_DIGITS : WHOLE_DIGITS))
        return false;
    if (n->step >= POINT)
        magnitude += digit * power_of_ten(FRACTION_DIGITS - n->digits);
    else
        magnitude = magnitude * 10 + digit * ONE;
    n->step = n->step >= POINT ? FRACTION : magnitude ? WHOLE : ZERO;
    memcpy(n->magnitude, &magnitude, sizeof magnitude);
    return true;
}

static bool take_mark(mr_number_parser *n, bool whole, uint8_t byte) {
    bool after_whole = !whole && (n->step == ZERO || n->step == WHOLE);
    if (byte == '-' && n->step == START) {
        n->negative = true;
        n->step = SIGN;
    } else if (byte == '.' && after_whole) {
        n->step = POINT;
    } else if ((byte == 'e' || byte == 'E') && (after_whole || n->step == FRACTION)) {
        n->step = LETTER;
    } else if ((byte == '-' || byte == '+') && n->step == LETTER) {
        n->exponent_negative = byte == '-';
        n->step = EXPONENT_SIGN;
    } else {
        return false;
    }
    n->digits = 0;
    return true;
}

bool mr_number_take(mr_number_parser *parser, const mr_bounds *bounds, uint8_t byte) {
    bool taken =
        byte >= '0' && byte <= '9' ? take_digit(parser, byte - '0') : take_mark(parser, bounds->whole, byte);
    return taken && can_go_on(parser, bounds);
}

bool mr_number_may_end(const mr_number_parser *parser, const mr_bounds *bounds) {
    bool after_digit =
        parser->step == ZERO || parser->step == WHOLE || parser->step == FRACTION || parser->step == EXPONENT;
    return after_digit && fits_scaled(parser, bounds, parser->exponent, parser->exponent_negative);
}
