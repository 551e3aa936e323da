/* Copies size-prefixed structures between versions of moraine.h, and reports this version. */
#include "base/abi.h"

#include "base/numbers.h"

#include <string.h>

enum { LARGEST_SIZE = 4096 }; /* anything above is an uninitialised structure */

/* A later field would fall into padding at the end, which older programs count in `size` but need not clear.
 */
#define ENDS_WITH(type, field)                                                                               \
    _Static_assert(offsetof(type, field) + sizeof((type){0}.field) == sizeof(type),                          \
                   #type " must end with " #field ", and without padding")

ENDS_WITH(moraine_steering, single_layer);
ENDS_WITH(moraine_vision, max_tokens);
ENDS_WITH(moraine_options, multiprocessors);
ENDS_WITH(moraine_pc, vram);
ENDS_WITH(moraine_feed, progress);
ENDS_WITH(moraine_sampling, seed);
ENDS_WITH(moraine_request, revise);

const char *moraine_version(void) {
    return MORAINE_VERSION;
}

static size_t size_of(const void *structure) {
    return *(const size_t *)structure;
}

void mr_sized_copy(void *to, const void *from) {
    size_t shared = MR_MIN(size_of(to), size_of(from));
    if (shared > sizeof(size_t))
        memcpy((size_t *)to + 1, (const size_t *)from + 1, shared - sizeof(size_t));
}

moraine_status mr_sized_read(void *ours, const void *theirs, const char *type, moraine_error *error) {
    if (!theirs)
        return MORAINE_OK;
    size_t size = size_of(theirs);
    if (size < sizeof(size_t) || size > LARGEST_SIZE)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a %s has size %zu: start it from its INIT macro", type,
                       size);
    for (size_t i = size_of(ours); i < size; i++)
        if (((const uint8_t *)theirs)[i] != 0)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "a %s sets fields that Moraine " MORAINE_VERSION " lacks: update the library",
                           type);
    mr_sized_copy(ours, theirs);
    return MORAINE_OK;
}
