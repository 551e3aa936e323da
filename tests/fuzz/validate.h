/* JSON Schema, checked in the plainest way, as a second opinion on the grammars. */
#ifndef MR_TESTS_FUZZ_VALIDATE_H
#define MR_TESTS_FUZZ_VALIDATE_H

#include "chat/json.h"

/* False only if `value` surely breaks `schema`, which mr_schema_check has passed. Patterns and formats are
 * not looked at, `oneOf` counts as `anyOf`, and numbers are compared as doubles. */
bool may_fit(json_object *schema, json_object *value);

#endif
