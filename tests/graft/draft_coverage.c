/* Reads token ids of the real vocabulary, as i32, and prints two shares: of the tokens, those that a draft
 * can be after only the 200 before them; and of the output head, the rows that such a draft reads. */
#include "speculative/draft_slices.h"

#include <stdio.h>

enum { VOCABULARY = 248320, CONTEXT = 200, MAX_TOKENS = 1 << 20 };

int main(void) {
    static moraine_token tokens[MAX_TOKENS];
    const size_t count = fread(tokens, sizeof *tokens, MAX_TOKENS, stdin);
    if (count <= CONTEXT)
        return 1;
    double covered = 0, rows = 0;
    for (size_t at = CONTEXT; at < count; at++) {
        const mr_slice_set skipped = mr_draft_skipped_slices(VOCABULARY, tokens + at - CONTEXT, CONTEXT);
        covered += !mr_slices_contain(skipped, VOCABULARY, (uint32_t)tokens[at]);
        for (mr_token_range range = {0}; mr_slices_next_range(skipped, VOCABULARY, &range);)
            rows += range.end - range.first;
    }
    const double drafts = (double)(count - CONTEXT);
    printf("%f %f\n", covered / drafts, rows / drafts / VOCABULARY);
    return 0;
}
