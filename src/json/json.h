/* JSON text in and out of json-c's trees. Cancelled work (base/work.h) makes a buffer fail. */
#ifndef MR_JSON_JSON_H
#define MR_JSON_JSON_H

#include "base/text.h"

#include <json-c/json_object.h>

/* Parses one value that fills `text`; `name` says what it is in a message. Nesting beyond 128 levels is
 * refused. The caller releases `*value` with json_object_put. */
moraine_status mr_json_parse(mr_text text, const char *name, json_object **value, moraine_error *error);
/* The length of an array; 0 for any other value. */
size_t mr_json_count(json_object *list);
/* The text of a string; empty for any other value. */
mr_text mr_json_text(json_object *value);
/* Appends what Python's json.dumps(value, ensure_ascii=False) gives, which is the form the model has learnt.
 * But 1e400 stays as it is, since Python's Infinity is no JSON. */
void mr_json_write(mr_buffer *out, json_object *value);
/* One string in that form. Python leaves U+007F to U+009F as they are, but they can control a terminal. */
void mr_json_write_string(mr_buffer *out, mr_text text, bool escape_all_controls);
/* The same without the quotes. */
void mr_json_escape(mr_buffer *out, mr_text text, bool escape_all_controls);

#endif
