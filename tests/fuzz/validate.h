/* JSON Schema, checked in the plainest way, as a second opinion on the grammars. */
#ifndef MR_TESTS_FUZZ_VALIDATE_H
#define MR_TESTS_FUZZ_VALIDATE_H

#include "json/json.h"

typedef enum opinion { NOT_FOUND, FOUND, NO_OPINION } opinion;

/* Whether PCRE2 finds the pattern in `text`, which is UTF-8. */
opinion second_opinion(mr_text pattern, mr_text text);
/* False only if `value` surely breaks `schema`, which mr_schema_check has passed. Formats are not looked at.
 */
bool may_fit(json_object *schema, json_object *value);

#endif
