/* Building json-c's tree of a text. Its own parser, in version 0.16, does not report a lack of RAM, and
 * drops part of a string instead. */
#ifndef MR_JSON_PARSE_H
#define MR_JSON_PARSE_H

#include "base/text.h"

#include <json-c/json_object.h>

/* `text` has passed mr_json_validate, and has fewer than 2^31 bytes. False if RAM runs out or the work is
 * cancelled. Half of a surrogate pair becomes U+FFFD, and an integer beyond 64 bits a double. A double has
 * its spelling as its user data. A member's name ends at U+0000. */
bool mr_tree_build(mr_text text, json_object **value);

#endif
