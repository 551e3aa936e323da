/* Validation of finished JSON against a JSON Schema (drafts 4 to 2020-12), for the keywords that a grammar
 * cannot enforce while the text is written. */
#ifndef MR_GRAMMAR_VALIDATOR_H
#define MR_GRAMMAR_VALIDATOR_H

#include "json/json.h"

/* True only if `text` is shown to fit. The work is bounded by the text's length, and what cannot be decided
 * within that, or without more RAM, does not fit. Changes nothing in `schema`, not even a count. */
bool mr_schema_accepts(json_object *schema, mr_text text);
/* Whether the validator can read this `pattern`. */
bool mr_pattern_is_valid(mr_text pattern);

#endif
