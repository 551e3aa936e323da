/* The growing list of tokens of moraine.h. */
#include "base/error.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

moraine_status moraine_tokens_append(moraine_tokens *tokens, const moraine_token *ids, size_t count,
                                     moraine_error *error) {
    if (count == 0)
        return MORAINE_OK;
    if (count > tokens->capacity - tokens->count) {
        if (count > SIZE_MAX / 2 / sizeof *ids - tokens->count)
            return mr_fail_memory(error, "a list of tokens");
        size_t capacity = MR_MAX(2 * (tokens->count + count), (size_t)64);
        moraine_token *grown = realloc(tokens->ids, capacity * sizeof *ids);
        if (!grown)
            return mr_fail_memory(error, "a list of tokens");
        tokens->ids = grown;
        tokens->capacity = capacity;
    }
    memcpy(tokens->ids + tokens->count, ids, count * sizeof *ids);
    tokens->count += count;
    return MORAINE_OK;
}

void moraine_tokens_free(moraine_tokens *tokens) {
    free(tokens->ids);
    *tokens = (moraine_tokens){0};
}
