/* A JSON Schema validator, as the grammar's oracle. */
#include "validate.h"

#include "base/numbers.h"
#include "grammar/schema.h"
#include "json/json.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <json-c/json.h>
#include <math.h>
#include <pcre2.h>

/* PCRE2 reads some patterns otherwise than ECMA-262 does, and has other line ends and spaces. */
static bool is_comparable(mr_text pattern, mr_text text) {
    static const char *const different[] = {"\\v", "\\u{", "\\x{", "[:",  "[.",
                                            "[=",  "(?>",  "[]",   "[^]", "}{"};
    bool comparable = true;
    for (size_t i = 0; i < MR_COUNT(different); i++)
        comparable &= !mr_text_find(pattern, different[i]);
    for (size_t i = 0; i < text.length; i++)
        comparable &= !strchr("\r\xc2\xe1\xe2\xe3\xef", text.data[i]);
    return comparable;
}

opinion second_opinion(mr_text pattern, mr_text text) {
    const uint32_t options =
        PCRE2_UTF | PCRE2_ALT_BSUX | PCRE2_DOLLAR_ENDONLY | PCRE2_NO_START_OPTIMIZE | PCRE2_NO_AUTO_POSSESS;
    pcre2_code *code = is_comparable(pattern, text)
                           ? pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options, &(int){0},
                                           &(PCRE2_SIZE){0}, NULL)
                           : NULL;
    if (!code)
        return NO_OPINION;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    pcre2_set_match_limit(limits, 5000);
    const int result = pcre2_match(code, (PCRE2_SPTR)text.data, text.length, 0, 0, match, limits);
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return result >= 0 ? FOUND : result == PCRE2_ERROR_NOMATCH ? NOT_FOUND : NO_OPINION;
}

typedef struct judge {
    json_object *root;
    size_t patience; /* schemas that refer to each other can take exponential time */
    bool unsure;     /* something has passed without a full check */
} judge;

static bool fits(judge *j, json_object *schema, json_object *value);

static bool is_number(json_object *value) {
    return mr_type_of(value) & MR_JSON_NUMBER;
}

static bool same(json_object *a, json_object *b) {
    if (is_number(a) && is_number(b))
        return json_object_get_double(a) == json_object_get_double(b);
    bool equal = mr_type_of(a) == mr_type_of(b) && mr_json_count(a) == mr_json_count(b);
    for (size_t i = 0; equal && i < mr_json_count(a); i++)
        equal = same(json_object_array_get_idx(a, i), json_object_array_get_idx(b, i));
    if (!equal || mr_type_of(a) != MR_JSON_OBJECT)
        return equal && (mr_type_of(a) == MR_JSON_ARRAY || json_object_equal(a, b));
    json_object_object_foreach(a, name, member) {
        json_object *other;
        equal = equal && json_object_object_get_ex(b, name, &other) && same(member, other);
    }
    return equal && json_object_object_length(a) == json_object_object_length(b);
}

static bool within(json_object *schema, const char *least, const char *most, double amount) {
    json_object *low = mr_keyword(schema, least), *high = mr_keyword(schema, most);
    return !(is_number(low) && amount < json_object_get_double(low)) &&
           !(is_number(high) && amount > json_object_get_double(high));
}

/* Draft 4 has flags where later ones have numbers. */
static bool is_excluded(json_object *schema, const char *limit, const char *exclusive, double number) {
    json_object *bound = mr_keyword(schema, exclusive);
    if (json_object_is_type(bound, json_type_boolean))
        bound = json_object_get_boolean(bound) ? mr_keyword(schema, limit) : NULL;
    return is_number(bound) && json_object_get_double(bound) == number;
}

static bool fits_number(judge *j, json_object *schema, double number) {
    const bool exact = fabs(number) < 0x1p53;
    j->unsure |= !exact;
    return within(schema, "minimum", "maximum", number) &&
           within(schema, "exclusiveMinimum", "exclusiveMaximum", number) &&
           !(exact && (is_excluded(schema, "minimum", "exclusiveMinimum", number) ||
                       is_excluded(schema, "maximum", "exclusiveMaximum", number)));
}

static bool fits_string(judge *j, json_object *schema, mr_text text) {
    const mr_text pattern = mr_json_text(mr_keyword(schema, "pattern"));
    const opinion found = pattern.length ? second_opinion(pattern, text) : FOUND;
    j->unsure |= found == NO_OPINION || mr_keyword(schema, "format");
    size_t characters = 0;
    for (size_t i = 0; i < text.length; i++)
        characters += (text.data[i] & 0xc0) != 0x80;
    return found != NOT_FOUND && within(schema, "minLength", "maxLength", (double)characters);
}

static bool fits_array(judge *j, json_object *schema, json_object *array) {
    json_object *firsts = mr_keyword(schema, "prefixItems"), *rest = mr_keyword(schema, "items");
    if (json_object_is_type(rest, json_type_array)) {
        firsts = rest;
        rest = mr_keyword(schema, "additionalItems");
    }
    for (size_t i = 0; i < mr_json_count(array); i++)
        if (!fits(j, i < mr_json_count(firsts) ? json_object_array_get_idx(firsts, i) : rest,
                  json_object_array_get_idx(array, i)))
            return false;
    return within(schema, "minItems", "maxItems", (double)mr_json_count(array));
}

static bool fits_object(judge *j, json_object *schema, json_object *object) {
    json_object *required = mr_keyword(schema, "required");
    for (size_t i = 0; i < mr_json_count(required); i++)
        if (!json_object_object_get_ex(object, json_object_get_string(json_object_array_get_idx(required, i)),
                                       NULL))
            return false;
    json_object_object_foreach(object, name, member) {
        json_object *own = mr_keyword(mr_keyword(schema, "properties"), name);
        if ((own || !mr_keyword(schema, "patternProperties")) &&
            !fits(j, own ? own : mr_keyword(schema, "additionalProperties"), member))
            return false;
    }
    return true;
}

static bool fits_some(judge *j, json_object *list, json_object *value, bool constants) {
    for (size_t i = 0; i < mr_json_count(list); i++)
        if (constants ? same(json_object_array_get_idx(list, i), value)
                      : fits(j, json_object_array_get_idx(list, i), value))
            return true;
    return !list;
}

static bool fits_one(judge *j, json_object *list, json_object *value) {
    size_t count = 0;
    for (size_t i = 0; i < mr_json_count(list); i++)
        count += fits(j, json_object_array_get_idx(list, i), value);
    return !list || count == 1 || (count && (j->unsure || !j->patience));
}

static bool fits_its_type(judge *j, json_object *schema, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_string:
        return fits_string(j, schema, mr_json_text(value));
    case json_type_array:
        return fits_array(j, schema, value);
    case json_type_object:
        return fits_object(j, schema, value);
    default:
        return !is_number(value) || fits_number(j, schema, json_object_get_double(value));
    }
}

static bool fits(judge *j, json_object *schema, json_object *value) {
    if (json_object_is_type(schema, json_type_boolean))
        return json_object_get_boolean(schema);
    if (!schema || !j->patience)
        return true;
    j->patience--;
    json_object *negated = mr_keyword(schema, "not");
    const bool forbids_all = mr_type_of(negated) == MR_JSON_OBJECT && !json_object_object_length(negated);
    j->unsure |= negated || mr_keyword(schema, "uniqueItems") || mr_keyword(schema, "propertyNames");
    json_object *constant, *parts = mr_keyword(schema, "allOf");
    for (size_t i = 0; i < mr_json_count(parts); i++)
        if (!fits(j, json_object_array_get_idx(parts, i), value))
            return false;
    return mr_schema_types(mr_keyword(schema, "type")) & mr_type_of(value) && !forbids_all &&
           (!json_object_object_get_ex(schema, "const", &constant) || same(constant, value)) &&
           fits_some(j, mr_keyword(schema, "enum"), value, true) &&
           fits_some(j, mr_keyword(schema, "anyOf"), value, false) &&
           fits_one(j, mr_keyword(schema, "oneOf"), value) &&
           fits(j, mr_schema_follow(j->root, schema), value) && fits_its_type(j, schema, value);
}

bool may_fit(json_object *schema, json_object *value) {
    return fits(&(judge){schema, 10000, false}, schema, value);
}
