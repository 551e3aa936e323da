/* A recursive JSON Schema validator. PCRE2 matches the patterns. */
#include "grammar/validator.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "grammar/regex.h"
#include "grammar/schema.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <json-c/json.h>
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>

/* In the steps of base/work.h. */
enum { BASE_STEPS = 1 << 20, BYTE_STEPS = 256, SCHEMA_STEPS = 100, PATTERN_BYTE_STEPS = 16 };
enum { MAX_LEVELS = 400, MAX_PATTERN_BYTES = 4096, PATTERN_HEAP_KIB = 4096 };

typedef struct validator {
    json_object *root;
    size_t steps_left;
    unsigned level;
    bool undecided; /* which `not` must not turn into a success */
} validator;

static bool spend(validator *v, size_t steps) {
    v->undecided |= steps > v->steps_left;
    v->steps_left -= MR_MIN(steps, v->steps_left);
    return !v->undecided;
}

static bool is_object(json_object *value) {
    return json_object_is_type(value, json_type_object);
}

static bool is_number(json_object *value) {
    return mr_type_of(value) & MR_JSON_NUMBER;
}

/* Of an array's items or an object's members. */
static size_t part_count(json_object *value) {
    return is_object(value) ? (size_t)json_object_object_length(value) : mr_json_count(value);
}

static bool within(json_object *schema, const char *min, const char *max, double amount) {
    json_object *low = mr_keyword(schema, min), *high = mr_keyword(schema, max);
    return !(is_number(low) && amount < json_object_get_double(low)) &&
           !(is_number(high) && amount > json_object_get_double(high));
}

/* ---- Equality ---- */

/* Equal values have the same: 1 is 1.0, and members have no order. */
static uint64_t hash_of(validator *v, json_object *value) {
    const mr_text text = mr_json_text(value);
    const unsigned type = mr_type_of(value);
    uint64_t hash = mr_random_at(type, 0);
    if (!spend(v, 4 + text.length / 8))
        return 0;
    const double number = type & MR_JSON_NUMBER ? json_object_get_double(value) : 0;
    if (type == MR_JSON_BOOLEAN || (type == MR_JSON_INTEGER && fabs(number) < 0x1p63))
        return mr_random_at(hash, (uint64_t)json_object_get_int64(value));
    if (type & MR_JSON_NUMBER)
        return mr_random_at(hash, mr_hash_bytes(&number, sizeof number));
    if (type == MR_JSON_OBJECT) {
        json_object_object_foreach(value, name, member) {
            if (spend(v, strlen(name) / 8))
                hash += mr_random_at(mr_hash_bytes(name, strlen(name)), hash_of(v, member));
        }
    }
    for (size_t i = 0; i < mr_json_count(value) && !v->undecided; i++)
        hash = mr_random_at(hash, hash_of(v, json_object_array_get_idx(value, i)));
    return mr_random_at(hash, mr_hash_bytes(text.data, text.length));
}

static bool fits_constants(validator *v, json_object *schema, json_object *value) {
    json_object *constant, *list = mr_keyword(schema, "enum");
    if (json_object_object_get_ex(schema, "const", &constant) && hash_of(v, constant) != hash_of(v, value))
        return false;
    const uint64_t hash = list ? hash_of(v, value) : 0;
    for (size_t i = 0; i < mr_json_count(list) && !v->undecided; i++)
        if (hash_of(v, json_object_array_get_idx(list, i)) == hash)
            return true;
    return !list;
}

static int compare_hashes(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static bool has_unique_items(validator *v, json_object *array) {
    const size_t count = mr_json_count(array);
    uint64_t *hashes = spend(v, 16 * count) ? calloc(count + 1, sizeof *hashes) : NULL;
    v->undecided |= !hashes;
    if (!hashes)
        return false;
    for (size_t i = 0; i < count; i++)
        hashes[i] = hash_of(v, json_object_array_get_idx(array, i));
    qsort(hashes, count, sizeof *hashes, compare_hashes);
    bool unique = true;
    for (size_t i = 1; i < count; i++)
        unique &= hashes[i - 1] != hashes[i];
    free(hashes);
    return unique;
}

/* ---- Numbers and strings ---- */

static bool fits_number(json_object *schema, double number) {
    static const char *const bounds[][2] = {{"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}};
    for (size_t i = 0; i < MR_COUNT(bounds); i++) {
        json_object *excluded = mr_keyword(schema, bounds[i][1]);
        if (mr_type_of(excluded) == MR_JSON_BOOLEAN) /* as in draft 4 */
            excluded = json_object_get_boolean(excluded) ? mr_keyword(schema, bounds[i][0]) : NULL;
        if (is_number(excluded) && json_object_get_double(excluded) == number)
            return false;
    }
    /* Decimal fractions are inexact in binary: 0.3 / 0.1 is not quite 3. */
    json_object *factor = mr_keyword(schema, "multipleOf");
    const double quotient = is_number(factor) ? number / json_object_get_double(factor) : 0;
    const double slack = mr_type_of(factor) == MR_JSON_FRACTION ? fabs(quotient) * 0x1p-51 : 0;
    return fabs(quotient - nearbyint(quotient)) <= slack && within(schema, "minimum", "maximum", number) &&
           within(schema, "exclusiveMinimum", "exclusiveMaximum", number);
}

/* With the options that bring PCRE2 nearest to ECMA-262, and a callout before each item. */
static pcre2_code *compile_pattern(mr_text pattern) {
    const uint32_t options = PCRE2_UTF | PCRE2_ALT_BSUX | PCRE2_DOLLAR_ENDONLY | PCRE2_ALLOW_EMPTY_CLASS |
                             PCRE2_MATCH_UNSET_BACKREF | PCRE2_AUTO_CALLOUT;
    if (pattern.length > MAX_PATTERN_BYTES)
        return NULL;
    return pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options, &(int){0}, &(PCRE2_SIZE){0},
                         NULL);
}

bool mr_pattern_is_valid(mr_text pattern) {
    pcre2_code *code = compile_pattern(pattern);
    const bool valid = code;
    pcre2_code_free(code);
    return valid;
}

typedef struct meter {
    validator *v;
    size_t position;
} meter;

/* PCRE2's own limit starts anew at each place in the text, and does not count what a repeat scans. */
static int on_callout(pcre2_callout_block *block, void *user) {
    meter *m = user;
    const size_t at = block->current_position, moved = MR_MAX(at, m->position) - MR_MIN(at, m->position);
    m->position = at;
    return spend(m->v, 2 + moved / 8) ? 0 : PCRE2_ERROR_CALLOUT;
}

static bool matches(validator *v, mr_text pattern, mr_text text) {
    if (!pattern.length || !spend(v, SCHEMA_STEPS + PATTERN_BYTE_STEPS * pattern.length + text.length / 8))
        return true;
    pcre2_code *code = compile_pattern(pattern);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    int result = PCRE2_ERROR_NOMEMORY;
    if (code && data && context) {
        meter m = {.v = v};
        pcre2_set_callout(context, on_callout, &m);
        pcre2_set_heap_limit(context, PATTERN_HEAP_KIB);
        result = pcre2_match(code, (PCRE2_SPTR)text.data, text.length, 0, 0, data, context);
    }
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    v->undecided |= result < 0 && result != PCRE2_ERROR_NOMATCH;
    return result >= 0;
}

static bool fits_string(validator *v, json_object *schema, mr_text text) {
    if (!spend(v, text.length / 8))
        return false;
    size_t characters = 0;
    for (size_t i = 0; i < text.length; i++)
        characters += (text.data[i] & 0xc0) != 0x80;
    return within(schema, "minLength", "maxLength", (double)characters) &&
           matches(v, mr_json_text(mr_keyword(schema, "pattern")), text) &&
           matches(v, mr_text_of(mr_format_pattern(mr_json_text(mr_keyword(schema, "format")))), text);
}

/* ---- Arrays and objects ----
 *
 * `evaluated` has a flag for each part of the value, which says that some schema has spoken of it. That is
 * what unevaluatedItems and unevaluatedProperties ask. */

/* Sets flags only if the value fits. `schema` and `evaluated` may be NULL. */
static bool fits(validator *v, json_object *schema, json_object *value, bool *evaluated);

static bool fits_part(validator *v, json_object *schema, json_object *part, bool *evaluated) {
    *evaluated |= schema != NULL;
    return fits(v, schema, part, NULL);
}

static bool fits_array(validator *v, json_object *schema, json_object *array, bool *evaluated) {
    json_object *firsts = mr_keyword(schema, "prefixItems"), *rest = mr_keyword(schema, "items"),
                *contains = mr_keyword(schema, "contains");
    if (json_object_is_type(rest, json_type_array)) {
        firsts = rest;
        rest = mr_keyword(schema, "additionalItems");
    }
    size_t contained = 0;
    for (size_t i = 0; i < mr_json_count(array); i++) {
        json_object *item = json_object_array_get_idx(array, i);
        if (!fits_part(v, i < mr_json_count(firsts) ? json_object_array_get_idx(firsts, i) : rest, item,
                       &evaluated[i]))
            return false;
        const bool counts = contains && fits(v, contains, item, NULL);
        contained += counts;
        evaluated[i] |= counts;
    }
    if (contains && (!(contained || mr_keyword(schema, "minContains")) ||
                     !within(schema, "minContains", "maxContains", (double)contained)))
        return false;
    return within(schema, "minItems", "maxItems", (double)mr_json_count(array)) &&
           (!json_object_get_boolean(mr_keyword(schema, "uniqueItems")) || has_unique_items(v, array));
}

static bool has_all(validator *v, json_object *object, json_object *names) {
    for (size_t i = 0; i < mr_json_count(names); i++) {
        const mr_text name = mr_json_text(json_object_array_get_idx(names, i));
        if (!spend(v, 8 + name.length / 8) ||
            (name.data && !json_object_object_get_ex(object, name.data, NULL)))
            return false;
    }
    return true;
}

static bool fits_name(validator *v, json_object *schema, const char *name) {
    if (!schema)
        return true;
    json_object *text = json_object_new_string(name);
    v->undecided |= !text;
    const bool valid = fits(v, schema, text, NULL);
    json_object_put(text);
    return valid;
}

static bool fits_member(validator *v, json_object *schema, const char *name, json_object *member,
                        bool *evaluated) {
    json_object *own = mr_keyword(mr_keyword(schema, "properties"), name),
                *patterns = mr_keyword(schema, "patternProperties");
    bool named = false, valid = fits_part(v, own, member, &named);
    if (is_object(patterns)) {
        json_object_object_foreach(patterns, pattern, patterned) {
            if (!valid || !spend(v, 1))
                return false;
            valid =
                !matches(v, mr_text_of(pattern), mr_text_of(name)) || fits_part(v, patterned, member, &named);
        }
    }
    *evaluated |= named;
    return valid && fits_name(v, mr_keyword(schema, "propertyNames"), name) &&
           (named || fits_part(v, mr_keyword(schema, "additionalProperties"), member, evaluated));
}

static bool fits_object(validator *v, json_object *schema, json_object *object, bool *evaluated) {
    static const char *const dependencies[] = {"dependencies", "dependentRequired", "dependentSchemas"};
    size_t index = 0;
    json_object_object_foreach(object, name, member) {
        if (!spend(v, 32 + strlen(name)) || !fits_member(v, schema, name, member, &evaluated[index++]))
            return false;
        for (size_t i = 0; i < MR_COUNT(dependencies); i++) { /* each a list of names, or a schema */
            json_object *demand = mr_keyword(mr_keyword(schema, dependencies[i]), name);
            if (!has_all(v, object, demand) || !fits(v, demand, object, evaluated))
                return false;
        }
    }
    return has_all(v, object, mr_keyword(schema, "required")) &&
           within(schema, "minProperties", "maxProperties", (double)index);
}

static bool fits_unevaluated(validator *v, json_object *schema, json_object *value, bool *evaluated) {
    json_object *rest = mr_keyword(schema, is_object(value) ? "unevaluatedProperties" : "unevaluatedItems");
    size_t index = 0;
    if (rest && is_object(value)) {
        json_object_object_foreach(value, name, member) {
            (void)name;
            if (!evaluated[index] && !fits_part(v, rest, member, &evaluated[index]))
                return false;
            index++;
        }
    }
    for (; rest && index < mr_json_count(value); index++)
        if (!evaluated[index] &&
            !fits_part(v, rest, json_object_array_get_idx(value, index), &evaluated[index]))
            return false;
    return true;
}

/* ---- Any value ---- */

static bool fits_own_type(validator *v, json_object *schema, json_object *value, bool *evaluated) {
    switch (json_object_get_type(value)) {
    case json_type_string:
        return fits_string(v, schema, mr_json_text(value));
    case json_type_array:
        return fits_array(v, schema, value, evaluated);
    case json_type_object:
        return fits_object(v, schema, value, evaluated);
    default:
        return !is_number(value) || fits_number(schema, json_object_get_double(value));
    }
}

static size_t count_fitting(validator *v, json_object *branches, json_object *value, bool *evaluated) {
    size_t count = 0;
    for (size_t i = 0; i < mr_json_count(branches) && !v->undecided; i++)
        count += fits(v, json_object_array_get_idx(branches, i), value, evaluated);
    return count;
}

static bool fits_combinations(validator *v, json_object *schema, json_object *value, bool *evaluated) {
    json_object *all = mr_keyword(schema, "allOf"), *any = mr_keyword(schema, "anyOf"),
                *one = mr_keyword(schema, "oneOf"), *negated = mr_keyword(schema, "not"),
                *condition = mr_keyword(schema, "if"), *target = mr_schema_follow(v->root, schema);
    v->undecided |= (mr_keyword(schema, "$ref") && !target) || mr_keyword(schema, "$dynamicRef") ||
                    mr_keyword(schema, "$recursiveRef");
    return fits(v, target, value, evaluated) &&
           count_fitting(v, all, value, evaluated) == mr_json_count(all) &&
           (!any || count_fitting(v, any, value, evaluated)) &&
           (!one || count_fitting(v, one, value, evaluated) == 1) &&
           !(negated && fits(v, negated, value, NULL)) &&
           (!condition || fits(v, mr_keyword(schema, fits(v, condition, value, evaluated) ? "then" : "else"),
                               value, evaluated));
}

static bool fits(validator *v, json_object *schema, json_object *value, bool *evaluated) {
    if (!is_object(schema))
        return spend(v, 1) && (mr_type_of(schema) != MR_JSON_BOOLEAN || json_object_get_boolean(schema));
    const size_t parts = part_count(value);
    bool *own =
        spend(v, SCHEMA_STEPS + parts) && v->level < MAX_LEVELS ? calloc(parts + 1, sizeof *own) : NULL;
    v->undecided |= !own;
    if (!own)
        return false;
    v->level++;
    const bool valid = (mr_schema_types(mr_keyword(schema, "type")) & mr_type_of(value)) &&
                       fits_constants(v, schema, value) && fits_own_type(v, schema, value, own) &&
                       fits_combinations(v, schema, value, own) && fits_unevaluated(v, schema, value, own);
    v->level--;
    for (size_t i = 0; valid && evaluated && i < parts; i++)
        evaluated[i] |= own[i];
    free(own);
    return valid;
}

bool mr_schema_accepts(json_object *schema, mr_text text) {
    validator v = {.root = schema, .steps_left = BASE_STEPS + BYTE_STEPS * text.length};
    json_object *value = NULL;
    const bool valid =
        mr_json_parse(text, "the value", &value, NULL) == MORAINE_OK && fits(&v, schema, value, NULL);
    json_object_put(value);
    return valid && !v.undecided;
}
