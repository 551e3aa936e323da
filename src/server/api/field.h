/* Typed access to a request's JSON. A field knows its path, so an error can name it, as in
 * `messages[2].content`. Null counts as absent, and an invalid field sets the error and then reads as
 * absent. */
#ifndef MR_SERVER_API_FIELD_H
#define MR_SERVER_API_FIELD_H

#include "server/api/http_error.h"
#include "json/json.h"

typedef struct mr_field {
    json_object *value; /* NULL if absent */
    mr_http_error *http_error;
    const struct mr_field *parent; /* NULL for the body */
    const char *key;               /* NULL for an item of a list */
    size_t index;
} mr_field;

/* Parses a body, which must be one object. The caller releases the value with json_object_put. */
mr_field mr_field_parse(mr_text body, mr_http_error *http_error);

/* Both point to their parent. */
mr_field mr_field_member(const mr_field *object, const char *key);
mr_field mr_field_item(const mr_field *list, size_t index);
/* The length of a list. 0 once there is an error, which ends the loops over it. */
size_t mr_field_count(const mr_field *list);

static inline bool mr_field_is(const mr_field *field, json_type type) {
    return json_object_is_type(field->value, type);
}

/* Sets a 400 error, whose message is the field's path and then this text. */
void mr_field_refuse(const mr_field *field, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A string that must be there. */
mr_text mr_field_text(const mr_field *field);
bool mr_field_integer(const mr_field *field, int64_t low, int64_t high, int64_t *value);

/* ---- Members. Those that return a bool say whether it was given, and leave `*value` alone if not. ---- */

/* The data is NULL if it is absent. */
mr_text mr_get_text(const mr_field *object, const char *key);
mr_text mr_need_text(const mr_field *object, const char *key);
json_object *mr_get_object(const mr_field *object, const char *key);
bool mr_get_flag(const mr_field *object, const char *key, bool *value);
bool mr_get_integer(const mr_field *object, const char *key, int64_t low, int64_t high, int64_t *value);
bool mr_get_real(const mr_field *object, const char *key, double low, double high, double *value);

#endif
