/* Byte-pair encoding: the ranked merges, and their use on one piece of text. */
#ifndef MR_FORMAT_MERGES_H
#define MR_FORMAT_MERGES_H

#include "format/vocabulary.h"

typedef struct mr_merge {
    moraine_token left, right, result;
} mr_merge;

typedef struct mr_merges {
    mr_merge *by_rank;
    uint32_t *slots; /* a hash table by left and right: 1 + rank, or 0 */
    uint32_t slot_mask;
} mr_merges;

/* `merges` is all zeros, and needs freeing even after a failure. */
moraine_status mr_merges_read(mr_merges *merges, const mr_vocabulary *vocabulary, const mr_gguf *gguf,
                              moraine_error *error);
void mr_merges_free(mr_merges *merges);

enum { MR_MERGE_WINDOW = 4096 };

/* Memory that one piece leaves to the next. Start from all zeros. */
typedef struct mr_merge_scratch {
    struct mr_bpe_symbol *symbols;
    uint64_t *queue;
    size_t capacity;
    size_t window; /* new bytes that are merged at once; 0 for MR_MERGE_WINDOW */
} mr_merge_scratch;

void mr_merge_scratch_free(mr_merge_scratch *scratch);

/* Appends the tokens of `piece`, which has fewer than 2^32 bytes and at least one. It stops early once
 * `tokens` has more than `max`. */
moraine_status mr_merges_encode(const mr_merges *merges, const mr_vocabulary *vocabulary, mr_text piece,
                                size_t max, mr_merge_scratch *scratch, moraine_tokens *tokens,
                                moraine_error *error);

#endif
