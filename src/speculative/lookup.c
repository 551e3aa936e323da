/* The table maps the hash of a short and of a long run of tokens to where it last ended. Entries are only
 * hints: each is checked against the tokens, so collisions and edits do no harm. */
#include "speculative/lookup.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <string.h>

static const uint32_t RUNS[] = {MR_LOOKUP_MIN_MATCH, 12};

static uint32_t *entry(const mr_prompt_lookup *suffix, const moraine_token *end, uint32_t run) {
    uint64_t sum = run;
    for (const moraine_token *token = end - run; token < end; token++)
        sum = sum * MR_RANDOM_STEP + (uint32_t)*token;
    return &suffix->table[mr_random_at(sum, 0) & suffix->mask];
}

static void consider(mr_lookup_match *best, const moraine_token *tokens, uint32_t count, uint32_t next) {
    if (next >= count)
        return;
    uint32_t length = 0;
    while (length < MR_MIN(next, MR_LOOKUP_MAX_MATCH) &&
           tokens[next - 1 - length] == tokens[count - 1 - length])
        length++;
    if (length >= MR_LOOKUP_MIN_MATCH && length > best->length)
        *best = (mr_lookup_match){next, length};
}

void mr_lookup_clear(mr_prompt_lookup *suffix) {
    memset(suffix->table, 0, (suffix->mask + 1ULL) * sizeof *suffix->table);
    suffix->indexed = suffix->offset = 0;
}

mr_lookup_match mr_lookup_find(mr_prompt_lookup *suffix, const moraine_token *tokens, uint32_t count) {
    for (; suffix->indexed < count; suffix->indexed++)
        for (size_t i = 0; i < MR_COUNT(RUNS) && RUNS[i] <= suffix->indexed; i++)
            *entry(suffix, tokens + suffix->indexed, RUNS[i]) = suffix->indexed;

    /* A copy that is under way goes on from the same place, unless another matches better. */
    mr_lookup_match best = {0};
    consider(&best, tokens, count, count - suffix->offset);
    for (size_t i = 0; i < MR_COUNT(RUNS) && RUNS[i] <= count; i++)
        consider(&best, tokens, count, *entry(suffix, tokens + count, RUNS[i]));
    if (best.length)
        suffix->offset = count - best.next;
    return best;
}
