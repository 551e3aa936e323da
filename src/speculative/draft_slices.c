/* Choosing the slices of the vocabulary for drafts, from a smoothed histogram of the latest tokens. */
#include "speculative/draft_slices.h"

enum {
    ALWAYS_SCORED = 48 * 1024, /* the lowest ids: 96% of English and code */
    WINDOW = 1024,             /* latest tokens that count */
    REACH = 3,                 /* a token counts for this many slices on either side of its own */
    /* A slice is scored if one token in this many counts for it. That is 0.1% of the text in the slice, at
     * which its rows cost about as much time as the drafts in it save. */
    ONE_IN = 128,
};

mr_slice_set mr_draft_skipped_slices(uint32_t vocabulary, const moraine_token *tokens, uint32_t count) {
    const uint32_t step = mr_slice_tokens(vocabulary), last = (vocabulary - 1) / step;
    const uint32_t first = (uint32_t)mr_divide_up(ALWAYS_SCORED, step);
    uint32_t histogram[MR_VOCAB_SLICES] = {0}, total = 0;
    for (uint32_t i = count - MR_MIN(count, WINDOW); i < count; i++) {
        if (tokens[i] >= 0) {
            histogram[(uint32_t)tokens[i] / step]++;
            total++;
        }
    }
    mr_slice_set skipped = 0;
    for (uint32_t slice = first; slice < last; slice++) {
        uint32_t nearby = 0;
        for (uint32_t other = MR_MAX(slice, first + REACH) - REACH; other <= slice + REACH && other < last;
             other++)
            nearby += histogram[other];
        if (nearby * ONE_IN < total)
            skipped |= 1ULL << slice;
    }
    return skipped;
}
