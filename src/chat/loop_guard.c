/* The signs of a loop (one token, exact periods, sentences that keep coming back), and how long they may
 * last. */
#include "chat/loop_guard.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "chat/markers.h"
#include "grammar/vocab_trie.h"

enum {
    CHECK_EVERY = 256, /* bytes */
    MIN_PERIODS = 4,
    LONGEST_PERIOD = MR_LOOP_WINDOW / MIN_PERIODS,
    WORD_LOOP_TOKENS = 256,
    DATA_LOOP_TIMES = 8192, /* of a token or a period */
    WORD_LOOP_BYTES = 2048,
    LIST_LOOP_BYTES = 16384,
    DATA_LOOP_BYTES = 262144,
    SENTENCE_LOOP_BYTES = 4096,
    SENTENCE_TIMES = 3,
    LONGEST_WORD = 32,
};

/* Any byte beyond ASCII counts as a letter. */
static bool is_letter(char byte) {
    return (uint8_t)byte >= 0x80 || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

static bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

static bool is_one_of(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static bool is_alphanumeric(char byte) {
    return (uint8_t)byte < 0x80 && (is_letter(byte) || is_digit(byte));
}

/* What numbers, padding, horizontal rules and the ends of nested brackets are runs of. */
static bool is_fill(char byte) {
    return is_alphanumeric(byte) || is_one_of(byte, " -=_*#.~)]}>");
}

/* The byte `age` places before the latest. */
static char byte_at(const mr_loop_guard *g, size_t age) {
    return g->window[(g->count - 1 - age) % MR_LOOP_WINDOW];
}

/* ---- Exact periods ---- */

/* Counts of what a period is made of. Rows are lines with fields; items end in a comma or a semicolon. */
typedef struct unit {
    size_t letters, pictograms, alphanumerics, symbols, full_stops, separators, lines, rows, items;
} unit;

static unit count_unit(const mr_loop_guard *g, size_t period) {
    unit u = {0};
    bool has_fields = false;
    for (size_t age = 2 * period; age-- > 0;) {
        if (age == period - 1) /* the period before was read only to learn how the line began */
            u = (unit){0};
        const char byte = byte_at(g, age), before = byte_at(g, age + 1);
        u.letters += is_letter(byte);
        u.pictograms += byte == '\xe2'; /* U+2000 to U+2FFF, of 3 bytes: arrows, box drawing, shapes */
        u.alphanumerics += is_alphanumeric(byte);
        u.symbols += !is_letter(byte) && !is_one_of(byte, " \r\n.,?!:'*-");
        u.full_stops += is_one_of(before, ".?!") && is_one_of(byte, " \r\n*\"");
        u.separators += is_one_of(byte, "\n\t,;|");
        u.lines += byte == '\n';
        u.rows += byte == '\n' && has_fields;
        u.items += byte == '\n' && is_one_of(before, ",;");
        has_fields =
            byte != '\n' && (has_fields || byte == '|' || (byte == '\t' && !is_one_of(before, "\n\t ")));
    }
    u.letters = u.letters == 3 * u.pictograms ? 0 : u.letters;
    return u;
}

/* Tables and code have few letters, in lines or fields, or are mostly items, or rows that are not words. A
 * string, such as padding or Base64, has too few breaks to be words. Words end a sentence, or have few digits
 * and symbols among them. */
static mr_periodic_run start_run(const mr_loop_guard *g, size_t period, size_t bytes) {
    while (bytes < MR_MIN(g->count, (size_t)MR_LOOP_WINDOW) &&
           byte_at(g, bytes) == byte_at(g, bytes - period))
        bytes++;
    const unit u = count_unit(g, period);
    const bool string = (period == 1 && is_fill(byte_at(g, 0))) ||
                        (u.letters && u.alphanumerics > LONGEST_WORD * (period - u.alphanumerics));
    const bool words = !string && u.letters && (u.full_stops || 8 * u.symbols <= u.letters);
    return (mr_periodic_run){
        .period = period,
        .bytes = bytes,
        .tabular = string || (2 * u.letters < period && u.separators) || 2 * u.items > u.lines ||
                   (!words && 2 * u.rows > u.lines),
        .fenced = g->code_spans.fence,
        .words = words,
    };
}

/* Knuth, Morris and Pratt's failure function of the reversed text gives the shortest period of every suffix,
 * in linear time. */
static mr_periodic_run find_run(mr_loop_guard *g) {
    const size_t length = MR_MIN(g->count, (size_t)MR_LOOP_WINDOW);
    size_t border = 0;
    for (size_t n = 2; n <= length; n++) {
        const char byte = byte_at(g, n - 1);
        while (border && byte != byte_at(g, border))
            border = g->scratch[border - 1];
        border += byte == byte_at(g, border);
        g->scratch[n - 1] = (uint16_t)border;
        const size_t period = n - border;
        if (period * MIN_PERIODS > length) /* it can only grow */
            break;
        if (n >= WORD_LOOP_BYTES && n >= period * MIN_PERIODS)
            return start_run(g, period, n);
    }
    return (mr_periodic_run){0};
}

/* Once its period is known, a run is followed by counting, so it may be longer than the window. */
static void add_to_run(mr_loop_guard *g, char byte) {
    if (g->run.period && byte == byte_at(g, g->run.period)) {
        g->run.bytes++;
        g->run.fenced &= g->code_spans.fence != 0;
    } else {
        g->run = g->count % CHECK_EVERY ? (mr_periodic_run){0} : find_run(g);
    }
}

static size_t suspect_periodic_bytes(const mr_loop_guard *g, bool reasoning) {
    const mr_periodic_run *run = &g->run;
    const bool list = run->tabular || run->fenced;
    if (run->bytes < (!reasoning ? MR_LOOP_WINDOW : list ? LIST_LOOP_BYTES : WORD_LOOP_BYTES))
        return 0;
    const bool too_long = run->bytes >= MR_MIN(run->period * DATA_LOOP_TIMES, (size_t)DATA_LOOP_BYTES) ||
                          (g->max_tokens && run->tokens >= g->max_tokens / 2);
    return !list || run->words || too_long ? run->bytes : 0;
}

/* ---- Sentences ---- */

/* Of ASCII, or of Chinese and Japanese: U+3002, U+FF01 and U+FF1F. */
static bool ends_in_full_stop(const mr_loop_guard *g, bool wide) {
    if (!wide)
        return is_one_of(byte_at(g, 0), ".?!");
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
    const bool digit = is_digit(byte), wide_stop = ends_in_full_stop(g, true);
    s->has_digits |= digit;
    s->hash = digit ? s->hash : mr_random_at(s->hash, (uint8_t)byte);
    s->letters += is_letter(byte);
    s->punctuated = wide_stop || ends_in_full_stop(g, false);
    s->symbols += !is_letter(byte) && !digit && !s->punctuated && byte != ',' && byte != '\'';
    if (wide_stop)
        end_sentence(g);
}

static size_t suspect_sentence_bytes(const mr_loop_guard *g) {
    const size_t least = g->repeated.has_digits ? LIST_LOOP_BYTES : SENTENCE_LOOP_BYTES;
    return g->repeated.bytes >= least ? g->repeated.bytes : 0;
}

/* ---- Copies of the prompt ---- */

/* The last 16 bytes of a text. Shingles are found in the prompt even where it numbers a file's lines. */
typedef struct shingle {
    uint64_t older, newer;
} shingle;

static shingle shift_in(shingle s, char byte) {
    return (shingle){s.older << 8 | s.newer >> 56, s.newer << 8 | (uint8_t)byte};
}

static shingle shingle_at(const mr_loop_guard *g, size_t age) {
    shingle s = {0};
    for (size_t i = sizeof s; i-- > 0;)
        s = shift_in(s, byte_at(g, age + i));
    return s;
}

/* `scratch` as a hash table: 1 + the age of a shingle, or 0. One that is lost to a collision is covered by
 * its neighbours. */
static uint16_t *slot_of(mr_loop_guard *g, shingle s) {
    return &g->scratch[mr_random_at(mr_random_at(0, s.older), s.newer) % MR_LOOP_WINDOW];
}

static bool is_indexed(mr_loop_guard *g, shingle s) {
    const size_t slot = *slot_of(g, s);
    if (!slot)
        return false;
    const shingle found = shingle_at(g, slot - 1);
    return found.older == s.older && found.newer == s.newer;
}

/* Whether the turn whose role starts at token number `at` is the assistant's. */
static bool is_own_turn(const mr_loop_guard *g, size_t at) {
    const mr_text role = at < g->prompt->count ? mr_token_text(g->model, g->prompt->ids[at]) : (mr_text){0};
    return role.length && mr_text_starts(mr_text_of("assistant"), role);
}

/* How many bytes of the prompt are covered by shingles of the last `span` bytes. The model's own turns do not
 * count, or each loop in the history would lengthen the next. */
static size_t bytes_in_prompt(mr_loop_guard *g, size_t span) {
    if (!g->prompt)
        return 0;
    memset(g->scratch, 0, sizeof g->scratch);
    for (size_t age = 0; age + sizeof(shingle) <= MR_MIN(span, (size_t)LONGEST_PERIOD); age++)
        *slot_of(g, shingle_at(g, age)) = (uint16_t)(age + 1);
    const moraine_token turn_start = moraine_token_find(g->model, MR_TURN_START);
    size_t covered = 0, gap = 0;
    shingle s = {0};
    bool own = false;
    for (size_t i = 0; i < g->prompt->count; i++) {
        const moraine_token token = g->prompt->ids[i];
        own = token == turn_start ? is_own_turn(g, i + 1) : own;
        const mr_text bytes = own ? (mr_text){0} : mr_token_text(g->model, token);
        for (size_t at = 0; at < bytes.length; at++) {
            s = shift_in(s, bytes.data[at]);
            gap++;
            if (is_indexed(g, s)) {
                covered += MR_MIN(gap, sizeof s);
                gap = 0;
            }
        }
    }
    return covered;
}

/* ---- The verdict ---- */

void mr_loop_guard_start(mr_loop_guard *guard, const moraine_model *model, const moraine_tokens *prompt,
                         size_t max_tokens) {
    memset(guard, 0, sizeof *guard);
    guard->model = model;
    guard->prompt = prompt;
    guard->max_tokens = max_tokens;
}

void mr_loop_guard_restart(mr_loop_guard *guard) {
    mr_loop_guard_start(guard, guard->model, guard->prompt, guard->max_tokens);
}

static void take_byte(mr_loop_guard *g, char byte, bool reasoning) {
    g->window[g->count++ % MR_LOOP_WINDOW] = byte;
    mr_code_spans_take(&g->code_spans, byte);
    if (reasoning)
        add_to_sentence(g, byte);
    add_to_run(g, byte);
}

static bool is_fill_token(mr_text bytes) {
    return bytes.length && is_fill(bytes.data[0]) && !memcmp(bytes.data, bytes.data + 1, bytes.length - 1);
}

bool mr_loop_guard_take(mr_loop_guard *guard, moraine_token token, mr_loop_place place) {
    mr_loop_guard *g = guard;
    const mr_text bytes = mr_token_text(g->model, token);
    const bool reasoning = place == MR_LOOP_IN_REASONING;
    for (size_t i = 0; i < bytes.length; i++)
        take_byte(g, bytes.data[i], reasoning);
    g->repeats = token == g->last ? g->repeats + 1 : 1;
    g->last = token;
    g->run.tokens++;

    const bool is_data = place == MR_LOOP_IN_CODE || g->code_spans.fence || is_fill_token(bytes);
    const bool stuck = g->repeats >= (is_data ? DATA_LOOP_TIMES : WORD_LOOP_TOKENS);
    const size_t periodic_bytes = suspect_periodic_bytes(g, reasoning);
    const size_t span = stuck            ? g->repeats * bytes.length
                        : periodic_bytes ? periodic_bytes
                                         : suspect_sentence_bytes(g);
    if (!stuck && !span) {
        g->suspect_bytes = 0;
        return false;
    }
    if (!g->suspect_bytes)
        g->allowance = bytes_in_prompt(g, span) + (stuck || reasoning ? 0 : g->count - span);
    g->suspect_bytes += MR_MAX(bytes.length, (size_t)1); /* a token may have no text */
    return g->suspect_bytes > g->allowance;
}
