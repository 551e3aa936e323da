/* Prompt lookup's index maps the hash of a 3-gram and of a 12-gram to where it last ended. Entries are only
 * hints: each is checked against the tokens, so collisions and edits do no harm. */
#include "speculative/lookup.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <string.h>

static const uint32_t NGRAM_SIZES[] = {MR_LOOKUP_MIN_MATCH, 12};

static uint32_t *entry(const mr_prompt_lookup *lookup, const moraine_token *end, uint32_t n) {
    uint64_t sum = n;
    for (const moraine_token *token = end - n; token < end; token++)
        sum = sum * MR_RANDOM_STEP + (uint32_t)*token;
    return &lookup->table[mr_random_at(sum, 0) & lookup->mask];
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

void mr_lookup_clear(mr_prompt_lookup *lookup) {
    memset(lookup->table, 0, (lookup->mask + 1ULL) * sizeof *lookup->table);
    lookup->indexed = lookup->offset = 0;
}

mr_lookup_match mr_lookup_find(mr_prompt_lookup *lookup, const moraine_token *tokens, uint32_t count) {
    for (; lookup->indexed < count; lookup->indexed++)
        for (size_t i = 0; i < MR_COUNT(NGRAM_SIZES) && NGRAM_SIZES[i] <= lookup->indexed; i++)
            *entry(lookup, tokens + lookup->indexed, NGRAM_SIZES[i]) = lookup->indexed;

    /* A copy that is under way goes on from the same place, unless another matches better. */
    mr_lookup_match best = {0};
    consider(&best, tokens, count, count - lookup->offset);
    for (size_t i = 0; i < MR_COUNT(NGRAM_SIZES) && NGRAM_SIZES[i] <= count; i++)
        consider(&best, tokens, count, *entry(lookup, tokens + count, NGRAM_SIZES[i]));
    if (best.length)
        lookup->offset = count - best.next;
    return best;
}
