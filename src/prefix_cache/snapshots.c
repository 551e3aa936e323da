/* The prefix cache in RAM: its memory budget, eviction, lookup, and the lazy copying of KV pages. */
#include "prefix_cache/snapshots.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* ---- Invariants ---- */

#ifndef NDEBUG
static bool has_contents(const mr_snapshots *s, const mr_kv_page *page) {
    bool found = page->bytes;
    for (size_t i = 0; i < MR_MAX_SEQ_STATES && !found; i++)
        found = s->seqs[i] && s->seqs[i]->pages[page->index] == page;
    return found;
}

/* Every listed snapshot can be restored: it has its checkpoint, and each of its pages is in RAM or in a live
 * sequence. */
static bool is_consistent(const mr_snapshots *s) {
    uint32_t count = 0;
    for (const mr_snapshot *at = s->list; at; at = at->next, count++) {
        if (!at->refs || !at->checkpoint)
            return false;
        for (uint32_t i = 0; i < mr_pages_of(at->count); i++)
            if (!at->pages[i]->refs || at->pages[i]->index != i || !has_contents(s, at->pages[i]))
                return false;
    }
    return count == s->count && count <= MR_MAX_SNAPSHOTS;
}
#endif

/* ---- Memory ---- */

static uint64_t record_bytes(uint32_t count) {
    return sizeof(mr_snapshot) + mr_pages_of(count) * sizeof(mr_kv_page *) + count * sizeof(moraine_token);
}

/* Of a snapshot that shares nothing. */
static uint64_t unshared_bytes(const mr_snapshots *s, uint32_t count) {
    const mr_saved_format *form = &s->backend->saved;
    return record_bytes(count) + mr_snapshot_footprint(form->checkpoint_bytes) +
           mr_pages_of(count) * mr_snapshot_footprint(form->page_bytes);
}

static void deallocate(mr_snapshots *s, void *memory, uint64_t bytes) {
    mr_pages_free(memory, bytes);
    s->bytes -= memory ? mr_snapshot_footprint(bytes) : 0;
}

static void drop_spare(mr_snapshots *s) {
    deallocate(s, mr_spares_take(&s->spares), s->backend->saved.checkpoint_bytes);
}

static void *allocate(mr_snapshots *s, uint64_t bytes) {
    void *memory = s->bytes + mr_snapshot_footprint(bytes) <= s->budget ? mr_pages_alloc(bytes) : NULL;
    s->bytes += memory ? mr_snapshot_footprint(bytes) : 0;
    return memory;
}

static void release_page(mr_snapshots *s, mr_kv_page *page) {
    assert(!page || page->refs > 0);
    if (!page || --page->refs)
        return;
    for (size_t i = 0; i < MR_MAX_SEQ_STATES; i++)
        if (s->seqs[i] && s->seqs[i]->pages[page->index] == page)
            s->seqs[i]->pages[page->index] = NULL;
    deallocate(s, page->bytes, s->backend->saved.page_bytes);
    free(page);
}

void mr_snapshots_hold(mr_snapshot *snapshot) {
    assert(snapshot->refs > 0);
    snapshot->refs++;
}

void mr_snapshots_release(mr_snapshots *s, mr_snapshot *snapshot) {
    assert(snapshot->refs > 0);
    if (--snapshot->refs)
        return;
    for (uint32_t i = 0; i < mr_pages_of(snapshot->count); i++)
        release_page(s, snapshot->pages[i]);
    if (snapshot->checkpoint) {
        if (s->spares.count == MR_SPARES)
            drop_spare(s);
        mr_spares_add(&s->spares, snapshot->checkpoint);
    }
    s->bytes -= record_bytes(snapshot->count);
    free(snapshot);
}

static void drop(mr_snapshots *s, mr_snapshot *snapshot) {
    mr_snapshot **link = &s->list;
    while (*link != snapshot)
        link = &(*link)->next;
    *link = snapshot->next;
    s->count--;
    mr_snapshots_release(s, snapshot);
}

static bool evict(mr_snapshots *s) {
    mr_snapshot *victim = NULL;
    double lowest = 0;
    for (mr_snapshot *at = s->list; at; at = at->next) {
        uint32_t gain = at->purpose == MR_FOR_EDITS ? at->gain : at->count;
        double score =
            mr_checkpoints_score(at->purpose, gain, unshared_bytes(s, at->count), s->clock - at->used);
        if (at->refs == 1 && (!victim || score <= lowest)) {
            victim = at;
            lowest = score;
        }
    }
    if (victim)
        drop(s, victim);
    return victim;
}

void mr_snapshots_clear(mr_snapshots *s) {
    while (s->list)
        drop(s, s->list);
    while (s->spares.count)
        drop_spare(s);
    mr_spares_close(&s->spares);
    assert(s->count == 0 && s->bytes == 0);
}

void mr_snapshots_limit(mr_snapshots *s, uint64_t budget) {
    s->budget = budget;
    while (s->bytes > budget && (s->spares.count || evict(s)))
        drop_spare(s);
}

void mr_snapshots_prepare(mr_snapshots *s) {
    const uint64_t bytes = s->backend->saved.checkpoint_bytes;
    const uint32_t before = s->spares.count;
    for (void *buffer; s->spares.count < MR_SPARES && (buffer = allocate(s, bytes));)
        mr_spares_add(&s->spares, buffer);
    mr_spares_page_in(&s->spares, s->spares.count - before, bytes);
}

/* ---- Taking and finding ---- */

static bool is_prefix(const mr_snapshot *snapshot, const mr_prefix_query *query) {
    return mr_digest_equal(snapshot->salt, query->salt) && snapshot->count <= query->count &&
           !memcmp(snapshot->tokens, query->tokens, snapshot->count * sizeof *query->tokens);
}

static bool serves(const mr_snapshot *snapshot, const mr_prefix_query *query) {
    return mr_query_accepts(query, snapshot->count, snapshot->unaligned) &&
           mr_query_follows(query, snapshot->count, snapshot->lookahead);
}

/* Marks the snapshots of the prefixes of `seq` as used, and thins them out. Returns the one at its end, if
 * any. */
static mr_snapshot *thin_prefixes(mr_snapshots *s, const mr_seq_state *seq, bool new_turn) {
    mr_checkpoint_ref refs[MR_MAX_SNAPSHOTS + 1];
    size_t count = 0;
    mr_snapshot *last = NULL;
    const mr_prefix_query query = mr_seq_query(seq);
    for (mr_snapshot *at = s->list; at; at = at->next) {
        if (!is_prefix(at, &query) || !serves(at, &query))
            continue;
        at->used = s->clock;
        if (at->count == seq->count) {
            last = at;
            continue;
        }
        at->extended = true;
        if (new_turn && at->purpose == MR_FOR_NEXT_TURN)
            at->purpose = MR_FOR_EDITS;
        refs[count++] = (mr_checkpoint_ref){.position = at->count, .purpose = at->purpose, .owner = at};
    }
    refs[count] = (mr_checkpoint_ref){.position = seq->count};
    mr_checkpoints_thin(refs, count + 1);
    for (size_t i = 0; i < count; i++) {
        ((mr_snapshot *)refs[i].owner)->gain = refs[i].gain;
        if (refs[i].redundant)
            drop(s, refs[i].owner);
    }
    return last;
}

static bool share_pages(mr_snapshot *snapshot, mr_seq_state *seq) {
    for (uint32_t i = 0; i < mr_pages_of(snapshot->count); i++) {
        if (!seq->pages[i] && !(seq->pages[i] = calloc(1, sizeof(mr_kv_page))))
            return false;
        snapshot->pages[i] = seq->pages[i];
        snapshot->pages[i]->index = i;
        snapshot->pages[i]->refs++;
    }
    return true;
}

static bool save_checkpoint(mr_snapshots *s, mr_snapshot *snapshot, const mr_seq_state *seq) {
    const uint64_t bytes = s->backend->saved.checkpoint_bytes;
    while (s->count == MR_MAX_SNAPSHOTS ||
           s->bytes + (s->spares.count ? 0 : mr_snapshot_footprint(bytes)) > s->budget) {
        if (s->spares.count > 1)
            drop_spare(s);
        else if (!evict(s))
            return false;
    }
    snapshot->checkpoint = s->spares.count ? mr_spares_take(&s->spares) : allocate(s, bytes);
    return snapshot->checkpoint &&
           s->backend->ops->checkpoint_save(s->backend, seq->state, snapshot->checkpoint, NULL) == MORAINE_OK;
}

void mr_snapshots_take(mr_snapshots *s, mr_seq_state *seq, mr_purpose purpose, bool new_turn) {
    const uint32_t count = seq->count;
    if (count == 0 ||
        record_bytes(count) + mr_snapshot_footprint(s->backend->saved.checkpoint_bytes) > s->budget)
        return;
    mr_snapshot *snapshot = thin_prefixes(s, seq, new_turn);
    if (snapshot) {
        snapshot->purpose = MR_MAX(snapshot->purpose, purpose);
        snapshot->unaligned &= mr_seq_is_unaligned(seq);
        snapshot->lookahead = snapshot->lookahead ? seq->lookahead : 0;
        return;
    }
    if (!(snapshot = calloc(1, record_bytes(count))))
        return;
    s->bytes += record_bytes(count);
    *snapshot = (mr_snapshot){.count = count,
                              .refs = 1,
                              .gain = count,
                              .used = s->clock,
                              .purpose = purpose,
                              .unaligned = mr_seq_is_unaligned(seq),
                              .lookahead = seq->lookahead,
                              .salt = seq->salt};
    snapshot->tokens =
        memcpy(snapshot->pages + mr_pages_of(count), seq->tokens, count * sizeof(moraine_token));
    if (!share_pages(snapshot, seq) || !save_checkpoint(s, snapshot, seq)) {
        mr_snapshots_release(s, snapshot);
        return;
    }
    snapshot->next = s->list;
    s->list = snapshot;
    s->count++;
    s->taken++;
    assert(is_consistent(s));
}

mr_snapshot *mr_snapshots_find(const mr_snapshots *s, const mr_prefix_query *query, uint32_t limit,
                               uint32_t *known) {
    mr_snapshot *best = NULL;
    for (mr_snapshot *at = s->list; at; at = at->next) {
        if (!mr_digest_equal(at->salt, query->salt))
            continue;
        uint32_t common = mr_common_prefix(at->tokens, at->count, query->tokens, limit);
        *known = MR_MAX(*known, common);
        if (common == at->count && (!best || at->count > best->count) && serves(at, query))
            best = at;
    }
    return best;
}

void mr_snapshots_drop_prefixes(mr_snapshots *s, const mr_prefix_query *query) {
    for (mr_snapshot *at = s->list, *next; at; at = next) {
        next = at->next;
        if (is_prefix(at, query))
            drop(s, at);
    }
}

/* ---- Copying pages ---- */

static bool uses(const mr_snapshot *snapshot, const mr_kv_page *page) {
    return page->index < mr_pages_of(snapshot->count) && snapshot->pages[page->index] == page;
}

/* Drops the snapshots that use `page`, have more than `kept` tokens and take more than `most` bytes. Returns
 * whether any that has more than `kept` tokens still uses it. */
static bool drop_users(mr_snapshots *s, const mr_kv_page *page, uint32_t kept, uint64_t most) {
    bool left = false;
    for (mr_snapshot *at = s->list, *next; at; at = next) {
        next = at->next;
        if (at->count <= kept || !uses(at, page))
            continue;
        if (unshared_bytes(s, at->count) > most)
            drop(s, at);
        else
            left = true;
    }
    return left;
}

/* The caller holds a reference to the page, since making room can evict every snapshot that uses it. */
static bool copy_page(mr_snapshots *s, mr_seq_state *seq, mr_kv_page *page) {
    assert(!page->bytes && seq->pages[page->index] == page);
    const uint64_t size = s->backend->saved.page_bytes;
    while (s->bytes + mr_snapshot_footprint(size) > s->budget) {
        if (s->spares.count)
            drop_spare(s);
        else if (!evict(s))
            return false;
    }
    void *bytes = allocate(s, size);
    if (!bytes ||
        s->backend->ops->page_save(s->backend, seq->state, page->index, bytes, NULL) != MORAINE_OK) {
        deallocate(s, bytes, size);
        return false;
    }
    page->bytes = bytes;
    if (seq->count <
        (page->index + 1) * MR_PAGE_TOKENS) /* a partial page: the sequence will append to its own */
        seq->pages[page->index] = NULL;
    return true;
}

bool mr_snapshots_fill(mr_snapshots *s, mr_snapshot *snapshot, uint32_t first) {
    for (uint32_t index = first; index < mr_pages_of(snapshot->count); index++) {
        mr_kv_page *page = snapshot->pages[index];
        if (!page->bytes && unshared_bytes(s, snapshot->count) > s->budget)
            return false;
        for (size_t i = 0; i < MR_MAX_SEQ_STATES && !page->bytes; i++)
            if (s->seqs[i] && s->seqs[i]->pages[index] == page)
                copy_page(s, s->seqs[i], page);
        if (!page->bytes)
            return false;
    }
    return true;
}

bool mr_snapshots_copy_out(mr_snapshots *s, mr_seq_state *seq, double deadline) {
    for (uint32_t index = 0; index < seq->count / MR_PAGE_TOKENS; index++) {
        mr_kv_page *page = seq->pages[index];
        if (!page || page->bytes)
            continue;
        page->refs++;
        const bool copied = drop_users(s, page, 0, s->budget) && copy_page(s, seq, page);
        release_page(s, page);
        if (!copied)
            break;
        if (mr_seconds() >= deadline)
            return false;
    }
    return true;
}

void mr_snapshots_detach(mr_snapshots *s, mr_seq_state *seq, uint32_t kept) {
    for (uint32_t index = kept / MR_PAGE_TOKENS; index < mr_pages_of(seq->count); index++) {
        mr_kv_page *page = seq->pages[index];
        if (!page)
            continue;
        page->refs++;
        if (!page->bytes && drop_users(s, page, kept, s->budget) && !copy_page(s, seq, page))
            drop_users(s, page, kept, 0);
        if (page->bytes || index >= mr_pages_of(kept))
            seq->pages[index] = NULL;
        release_page(s, page);
    }
    assert(is_consistent(s));
}
