/* The reference outputs in tests/golden. Anything missing or malformed fails the test. */
#ifndef MR_TESTS_SUPPORT_GOLDEN_H
#define MR_TESTS_SUPPORT_GOLDEN_H

#include "moraine.h"

#include <json-c/json.h>

/* The list of cases in NAME.json. Release it with json_object_put. */
json_object *golden_load(const char *name);
json_object *golden_field(json_object *object, const char *key);
/* The case with this "name". */
json_object *golden_case(json_object *cases, const char *name);

/* These two return memory to free. `count` may be NULL. */

/* A list of integers, or a list of such lists laid end to end. */
int32_t *golden_integers(json_object *list, size_t *count);
/* The values that a {"file", "offset", "shape"} object names. */
float *golden_floats(json_object *array, size_t *count);

#endif
