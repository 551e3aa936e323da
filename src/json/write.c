#include "json/write.h"

#include "base/work.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static void put_value(mr_buffer *out, const mr_json_arg *value) {
    char plain[32] = "null";
    switch (value->kind) {
    case MR_AS_FLAG:
        snprintf(plain, sizeof plain, "%s", value->whole ? "true" : "false");
        break;
    case MR_AS_WHOLE:
        snprintf(plain, sizeof plain, "%" PRId64, value->whole);
        break;
    case MR_AS_REAL:
        if (isfinite(value->real))
            snprintf(plain, sizeof plain, "%.7g", value->real);
        break;
    case MR_AS_TEXT:
        if (!value->text.data)
            break;
        mr_json_write_string(out, value->text, true);
        return;
    case MR_AS_TREE:
        mr_json_write(out, value->tree);
        return;
    }
    mr_buffer_add(out, plain);
}

void mr_put_values(mr_buffer *out, const char *pattern, const mr_json_arg *values, size_t count) {
    if (*pattern == ',' && out->length && strchr("[{", out->data[out->length - 1]))
        pattern++;
    size_t used = 0;
    mr_work_step(10 + 10 * count);
    for (;; pattern++) {
        size_t plain = strcspn(pattern, "'?");
        mr_buffer_append(out, (mr_text){pattern, plain});
        pattern += plain;
        if (!*pattern)
            break;
        assert(*pattern == '\'' || used < count);
        if (*pattern == '\'')
            mr_buffer_add(out, "\"");
        else if (used < count)
            put_value(out, &values[used++]);
    }
    assert(used == count);
}
