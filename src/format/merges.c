/* BPE merges: a hash table from pairs of tokens to ranks, and the merging of a piece of text. */
#include "format/merges.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/work.h"

#include <stdlib.h>

enum { MAX_MERGES = 1 << 26, BATCH = MR_FIND_BATCH / 3, OVERLAP_TOKENS = 4, BYTE_STEPS = 6 };

/* ---- The table ---- */

static uint32_t first_slot(const mr_merges *m, moraine_token left, moraine_token right) {
    return (uint32_t)mr_random_at((uint64_t)left, (uint64_t)right) & m->slot_mask;
}

/* The slot that holds the pair, or the empty one where it belongs. */
static uint32_t *find_slot(const mr_merges *m, moraine_token left, moraine_token right) {
    uint32_t at = first_slot(m, left, right);
    for (; m->slots[at]; at = (at + 1) & m->slot_mask) {
        const mr_merge *merge = &m->by_rank[m->slots[at] - 1];
        if (merge->left == left && merge->right == right)
            break;
    }
    return &m->slots[at];
}

/* Turns "left right" into the bytes of the left token, the right one and their result, in `bytes`, which has
 * room for the line. All three are empty, which no token is, if the line is malformed. */
static void split_line(mr_text line, char *bytes, mr_text parts[3]) {
    const char *space = memchr(line.data, ' ', line.length);
    size_t split = space ? (size_t)(space - line.data) : 0, left = 0, right = 0;
    if (!space || !mr_decode_gpt2_bytes((mr_text){line.data, split}, bytes, &left) ||
        !mr_decode_gpt2_bytes((mr_text){space + 1, line.length - split - 1}, bytes + left, &right))
        left = right = 0;
    parts[0] = (mr_text){bytes, left};
    parts[1] = (mr_text){bytes + left, right};
    parts[2] = (mr_text){bytes, left + right};
}

/* Reads the `count` merges from rank `first`. `bytes` has room for their lines. Of equal pairs the first
 * counts. */
static moraine_status read_batch(mr_merges *m, const mr_vocabulary *vocabulary, mr_gguf_texts *list,
                                 uint32_t first, uint32_t count, char *bytes, const char *path,
                                 moraine_error *error) {
    mr_text lines[BATCH];
    mr_text parts[3 * BATCH] = {0};
    moraine_token ids[3 * BATCH];
    for (uint32_t i = 0; i < count; bytes += lines[i++].length) {
        lines[i] = mr_gguf_next_text(list);
        split_line(lines[i], bytes, &parts[3 * i]);
    }
    mr_vocabulary_find(vocabulary, parts, 3 * count, ids);
    mr_merge *merges = m->by_rank + first;
    for (uint32_t i = 0; i < count; i++) {
        merges[i] = (mr_merge){ids[3 * i], ids[3 * i + 1], ids[3 * i + 2]};
        if (merges[i].left < 0 || merges[i].right < 0 || merges[i].result < 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT,
                           "%s: merge %u, '%.*s', does not join two tokens of the vocabulary into a third",
                           path, first + i, (int)MR_MIN(lines[i].length, 60), lines[i].data);
        __builtin_prefetch(&m->slots[first_slot(m, merges[i].left, merges[i].right)]);
    }
    for (uint32_t i = 0; i < count; i++) {
        uint32_t *slot = find_slot(m, merges[i].left, merges[i].right);
        *slot = *slot ? *slot : first + i + 1;
    }
    return MORAINE_OK;
}

moraine_status mr_merges_read(mr_merges *merges, const mr_vocabulary *vocabulary, const mr_gguf *gguf,
                              moraine_error *error) {
    mr_gguf_texts lines;
    MR_TRY(mr_gguf_get_texts(gguf, "tokenizer.ggml.merges", &lines, error));
    uint32_t count = lines.count;
    if (count > MAX_MERGES)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: tokenizer.ggml.merges has %u entries, more than %d",
                       mr_gguf_path(gguf), count, MAX_MERGES);
    merges->slot_mask = mr_table_mask(count);
    merges->by_rank = calloc((size_t)count + 1, sizeof *merges->by_rank);
    merges->slots = calloc((size_t)merges->slot_mask + 1, sizeof *merges->slots);
    char *bytes = malloc(lines.text_bytes + 1);
    moraine_status status = MORAINE_OK;
    if (!merges->by_rank || !merges->slots || !bytes)
        status = mr_fail_memory(error, "the tokenizer's merges");
    for (uint32_t rank = 0; rank < count && status == MORAINE_OK; rank += BATCH)
        status = read_batch(merges, vocabulary, &lines, rank, MR_MIN(count - rank, BATCH), bytes,
                            mr_gguf_path(gguf), error);
    free(bytes);
    return status;
}

void mr_merges_free(mr_merges *merges) {
    free(merges->by_rank);
    free(merges->slots);
}

/* ---- Encoding ----
 * A piece is a linked list of symbols, each at the index of its first byte. A heap holds every pair that has
 * a merge, by rank and then position. Entries that a neighbouring merge has outdated are skipped when they
 * come up. So a byte costs a few heap operations, however long the piece. */

typedef struct mr_bpe_symbol {
    moraine_token token; /* -1 once merged into the symbol before it */
    uint32_t previous, next;
} symbol;

typedef struct piece_state {
    const mr_merges *merges;
    symbol *symbols;
    uint32_t length;
    uint64_t *heap; /* rank << 32 | position */
    size_t count;
} piece_state;

static void offer_pair(piece_state *p, uint32_t at) {
    const symbol *left = &p->symbols[at];
    uint32_t slot =
        left->next < p->length ? *find_slot(p->merges, left->token, p->symbols[left->next].token) : 0;
    if (!slot)
        return;
    uint64_t entry = (uint64_t)(slot - 1) << 32 | at;
    size_t hole = p->count++;
    for (; hole > 0 && p->heap[(hole - 1) / 2] > entry; hole = (hole - 1) / 2)
        p->heap[hole] = p->heap[(hole - 1) / 2];
    p->heap[hole] = entry;
}

static uint64_t take_best_pair(piece_state *p) {
    uint64_t best = p->heap[0], last = p->heap[--p->count];
    size_t hole = 0;
    for (size_t child = 1; child < p->count; hole = child, child = 2 * child + 1) {
        child += child + 1 < p->count && p->heap[child + 1] < p->heap[child];
        if (p->heap[child] >= last)
            break;
        p->heap[hole] = p->heap[child];
    }
    p->heap[hole] = last;
    return best;
}

static void merge_all(piece_state *p) {
    for (uint32_t at = 0; at < p->length; at++)
        offer_pair(p, at);
    while (p->count) {
        uint64_t entry = take_best_pair(p);
        const mr_merge *merge = &p->merges->by_rank[entry >> 32];
        uint32_t at = (uint32_t)entry;
        symbol *left = &p->symbols[at];
        if (left->token != merge->left || left->next == p->length ||
            p->symbols[left->next].token != merge->right)
            continue;
        symbol *right = &p->symbols[left->next];
        left->token = merge->result;
        left->next = right->next;
        right->token = -1;
        if (left->next < p->length)
            p->symbols[left->next].previous = at;
        if (at > 0)
            offer_pair(p, left->previous);
        offer_pair(p, at);
    }
}

void mr_merge_scratch_free(mr_merge_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->queue);
    *scratch = (mr_merge_scratch){.window = scratch->window};
}

/* Leaves the tokens in the scratch's symbols. */
static moraine_status merge_window(const mr_merges *merges, const mr_vocabulary *vocabulary, mr_text piece,
                                   mr_merge_scratch *scratch, moraine_error *error) {
    if (piece.length > scratch->capacity) {
        mr_merge_scratch_free(scratch);
        scratch->symbols = calloc(piece.length, sizeof *scratch->symbols);
        scratch->queue =
            calloc(piece.length, 2 * sizeof *scratch->queue); /* a merge takes one and adds two */
        if (!scratch->symbols || !scratch->queue)
            return mr_fail_memory(error, "tokenizing");
        scratch->capacity = piece.length;
    }
    piece_state p = {merges, scratch->symbols, (uint32_t)piece.length, scratch->queue, 0};
    for (uint32_t at = 0; at < p.length; at++)
        p.symbols[at] = (symbol){vocabulary->byte_tokens[(unsigned char)piece.data[at]], at - 1, at + 1};
    merge_all(&p);
    return MORAINE_OK;
}

/* A long piece is merged a window at a time, with the same result. Tokens are the right ones exactly if each
 * two neighbours are what their own bytes merge to. So a window starts a few tokens back, and is accepted if
 * it begins with the token that is there already. Otherwise it starts further back. */
moraine_status mr_merges_encode(const mr_merges *merges, const mr_vocabulary *vocabulary, mr_text piece,
                                size_t max, mr_merge_scratch *scratch, moraine_tokens *tokens,
                                moraine_error *error) {
    const size_t first = tokens->count, step = scratch->window ? scratch->window : MR_MERGE_WINDOW;
    for (size_t done = 0, overlap = OVERLAP_TOKENS; done < piece.length && tokens->count <= max;) {
        const size_t end = MR_MIN(done + step, piece.length);
        size_t kept = tokens->count, start = done;
        while (kept > first && tokens->count - kept < overlap)
            start -= mr_vocabulary_text(vocabulary, tokens->ids[--kept]).length;
        if (!mr_work_step(BYTE_STEPS * (end - start + 1)))
            return mr_fail_cancelled(error);
        MR_TRY(merge_window(merges, vocabulary, (mr_text){piece.data + start, end - start}, scratch, error));
        if (kept > first && scratch->symbols[0].token != tokens->ids[kept]) {
            overlap *= 2;
            continue;
        }
        tokens->count = kept;
        for (uint32_t at = 0; at < end - start; at = scratch->symbols[at].next)
            MR_TRY(moraine_tokens_append(tokens, &scratch->symbols[at].token, 1, error));
        done = end;
        overlap = OVERLAP_TOKENS;
    }
    return MORAINE_OK;
}
