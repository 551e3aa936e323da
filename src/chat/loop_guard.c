/* The two tests for a loop: exact periods, and sentences that keep coming back. */
#include "chat/loop_guard.h"

#include "base/hash.h"
#include "base/numbers.h"

enum {
    CHECK_EVERY = 256, /* bytes */
    MIN_PERIODS = 4,
    WORD_LOOP_BYTES = 2048,
    DATA_LOOP_BYTES = 16384,
    SENTENCE_LOOP_BYTES = 4096,
    SENTENCE_TIMES = 3,
};

/* Any byte beyond ASCII counts as a letter. */
static bool is_letter(char byte) {
    return (uint8_t)byte >= 0x80 || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

/* The byte `age` places before the latest. */
static char byte_at(const mr_loop_guard *g, size_t age) {
    return g->window[(g->count - 1 - age) % MR_LOOP_WINDOW];
}

/* ---- Exact periods ---- */

/* Tables and code have few letters, in lines or fields. */
static bool ends_in_data(const mr_loop_guard *g) {
    size_t letters = 0, separators = 0;
    for (size_t age = 0; age < WORD_LOOP_BYTES; age++) {
        const char byte = byte_at(g, age);
        letters += is_letter(byte);
        separators += byte == '\n' || byte == ',' || byte == '\t' || byte == '|';
    }
    return g->code_spans.fence || (2 * letters < WORD_LOOP_BYTES && separators);
}

/* Knuth, Morris and Pratt's failure function of the reversed text gives the shortest period of every suffix,
 * in linear time. */
static bool ends_periodically(mr_loop_guard *g, bool reasoning) {
    const size_t length = MR_MIN(g->count, (size_t)MR_LOOP_WINDOW);
    if (length < (reasoning ? WORD_LOOP_BYTES : MR_LOOP_WINDOW))
        return false;
    const size_t least = !reasoning ? MR_LOOP_WINDOW : ends_in_data(g) ? DATA_LOOP_BYTES : WORD_LOOP_BYTES;
    size_t border = 0;
    for (size_t n = 2; n <= length; n++) {
        const char byte = byte_at(g, n - 1);
        while (border && byte != byte_at(g, border))
            border = g->borders[border - 1];
        border += byte == byte_at(g, border);
        g->borders[n - 1] = (uint16_t)border;
        const size_t period = n - border;
        if (period * MIN_PERIODS > length) /* it can only grow */
            return false;
        if (n >= least && n >= period * MIN_PERIODS)
            return true;
    }
    return false;
}

/* ---- Sentences ---- */

/* Of ASCII, or of Chinese and Japanese: U+3002, U+FF01 and U+FF1F. */
static bool ends_in_full_stop(const mr_loop_guard *g, bool wide) {
    if (!wide)
        return byte_at(g, 0) && strchr(".?!", byte_at(g, 0));
    const char last[] = {byte_at(g, 2), byte_at(g, 1), byte_at(g, 0), 0};
    return !strcmp(last, "\xe3\x80\x82") || !strcmp(last, "\xef\xbc\x81") || !strcmp(last, "\xef\xbc\x9f");
}

static void end_sentence(mr_loop_guard *g) {
    const mr_sentence s = g->sentence;
    g->sentence = (mr_sentence){0};
    if (!s.letters && !s.symbols) /* a blank line, or the number of an item */
        return;
    const size_t slot = s.hash % MR_LOOP_SENTENCES;
    const uint32_t tag = (uint32_t)(s.hash >> 32);
    g->seen[slot].times = g->seen[slot].tag == tag ? g->seen[slot].times + 1 : 1;
    g->seen[slot].tag = tag;
    const bool is_prose = s.punctuated && 2 * s.letters >= s.bytes && 8 * s.symbols <= s.letters;
    if (g->seen[slot].times <= SENTENCE_TIMES || g->code_spans.fence)
        g->repeated = (mr_repeated_run){0};
    else
        g->repeated = (mr_repeated_run){g->repeated.bytes + (is_prose ? s.bytes : 0),
                                        g->repeated.has_digits || s.has_digits};
}

static void add_to_sentence(mr_loop_guard *g, char byte) {
    mr_sentence *s = &g->sentence;
    s->bytes++;
    if (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t') {
        if (byte == '\n' || s->punctuated)
            end_sentence(g);
        return;
    }
    const bool is_digit = byte >= '0' && byte <= '9', wide_stop = ends_in_full_stop(g, true);
    s->has_digits |= is_digit;
    s->hash = is_digit ? s->hash : mr_random_at(s->hash, (uint8_t)byte);
    s->letters += is_letter(byte);
    s->punctuated = wide_stop || ends_in_full_stop(g, false);
    s->symbols += !is_letter(byte) && !is_digit && !s->punctuated && byte != ',' && byte != '\'';
    if (wide_stop)
        end_sentence(g);
}

bool mr_loop_guard_take(mr_loop_guard *guard, mr_text bytes, bool reasoning) {
    bool loops = false;
    for (size_t i = 0; i < bytes.length; i++) {
        guard->window[guard->count++ % MR_LOOP_WINDOW] = bytes.data[i];
        if (reasoning) {
            mr_code_spans_take(&guard->code_spans, bytes.data[i]);
            add_to_sentence(guard, bytes.data[i]);
        }
        loops |=
            guard->repeated.bytes >= (guard->repeated.has_digits ? DATA_LOOP_BYTES : SENTENCE_LOOP_BYTES) ||
            (guard->count % CHECK_EVERY == 0 && ends_periodically(guard, reasoning));
    }
    return loops;
}
