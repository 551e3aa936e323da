/* Mutations that keep an input's structure, which libFuzzer's own mostly break. */
#include "base/hash.h"
#include "fuzz.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

typedef struct span {
    size_t at, length;
} span;

typedef struct mutation {
    mr_buffer *input;
    const fuzz_seeds *seeds;
    mr_text donor;
    uint64_t seed, draws;
} mutation;

static size_t below(mutation *m, size_t limit) {
    return limit ? mr_random_at(m->seed, m->draws++) % limit : 0;
}

static mr_text text_at(mr_text text, span part) {
    return (mr_text){text.data + part.at, part.length};
}

static void replace(mutation *m, span old, mr_text text, const char *after, size_t times) {
    mr_buffer made = {0};
    mr_buffer_append(&made, (mr_text){m->input->data, old.at});
    for (size_t i = 0; i < times; i++) {
        mr_buffer_append(&made, text);
        mr_buffer_add(&made, after);
    }
    mr_buffer_append(&made, mr_text_skip(mr_buffer_text(m->input), old.at + old.length));
    mr_buffer_free(m->input);
    *m->input = made;
}

/* ---- Bytes ---- */

/* Never the first byte. */
static span any_span(mutation *m, mr_text text, size_t longest) {
    const size_t at = 1 + below(m, text.length), length = below(m, longest + 1);
    return (span){at, MR_MIN(length, text.length - at)};
}

static void change_number(mutation *m) {
    const size_t bytes = (size_t)1 << below(m, 4), at = any_span(m, mr_buffer_text(m->input), 0).at;
    if (at + bytes > m->input->length)
        return;
    uint64_t old = 0;
    memcpy(&old, m->input->data + at, bytes);
    const uint64_t power = (uint64_t)1 << below(m, 8 * bytes);
    const uint64_t choices[] = {0,     1,         old + 1,     old - 1,    old * 2,    old / 2,
                                power, power - 1, old ^ power, UINT64_MAX, 0x7f800000, below(m, 256)};
    memcpy(m->input->data + at, &choices[below(m, MR_COUNT(choices))], bytes);
}

/* Of recipes and arguments too. */
static void change_digits(mutation *m) {
    const mr_text text = mr_buffer_text(m->input);
    span old = any_span(m, text, 0);
    while (old.at < text.length && !isdigit((unsigned char)text.data[old.at]))
        old.at++;
    while (old.at + old.length < text.length && isdigit((unsigned char)text.data[old.at + old.length]))
        old.length++;
    const uint64_t power = (uint64_t)1 << below(m, below(m, 4) ? 16 : 64);
    const uint64_t choices[] = {below(m, 4), below(m, 44), 32 * below(m, 20), power, power - 1, power + 1};
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, choices[below(m, MR_COUNT(choices))]);
    replace(m, old, mr_text_of(digits), "", 1);
}

static void change_bytes(mutation *m) {
    const span old = any_span(m, mr_buffer_text(m->input), below(m, 2) * 12);
    const mr_text piece = text_at(m->donor, any_span(m, m->donor, 24));
    replace(m, old, piece, "", below(m, 16) ? below(m, 3) : below(m, 300));
}

/* ---- JSON, loosely ---- */

/* Where the value or member at `at` ends. */
static size_t end_of(mr_text text, size_t at) {
    bool quoted = false;
    for (size_t depth = 0; at < text.length && text.data[at]; at++) {
        const char c = text.data[at];
        if (!quoted && !depth && strchr(",]}", c))
            break;
        depth += !quoted && (c == '[' || c == '{');
        depth -= !quoted && (c == ']' || c == '}');
        quoted ^= c == '"';
        at += quoted && c == '\\' && at + 1 < text.length;
    }
    return at;
}

/* What follows one of the `marks`. Empty if there is none. */
static span any_after(mutation *m, mr_text text, const char *marks) {
    span found = {text.length, 0};
    for (size_t at = 1, seen = 0; at < text.length; at++)
        if (text.data[at] && strchr(marks, text.data[at]) && !below(m, ++seen))
            found.at = at + 1;
    found.length = end_of(text, found.at) - found.at;
    return found;
}

/* A value that some seed has in a like place: after the same few bytes. */
static mr_text like_value(mutation *m, span old) {
    const size_t wanted = 2 + 3 * below(m, 3), length = MR_MIN(old.at, wanted);
    const char *place = m->input->data + old.at - length;
    mr_text found = mr_text_of("null");
    for (size_t i = 0, seen = 0; i < m->seeds->count; i++) {
        mr_text rest = mr_buffer_text(&m->seeds->items[i]);
        for (const char *at; (at = memmem(rest.data, rest.length, place, length));) {
            rest = mr_text_skip(rest, (size_t)(at - rest.data) + length);
            if (!below(m, ++seen))
                found = rest;
        }
    }
    return (mr_text){found.data, end_of(found, 0)};
}

static const char extremes[] =
    "[0,null,true,false,-1,0,1,2,3,0.5,-0.0,255,65536,1e19,1e400,-1e400,1e-400,1e308,2.5e-9,2147483648,"
    "4294967295,"
    "4294967296,18446744073709551616,9223372036854775807,-9223372036854775808,[],{},[null],[[]],[{}],\"\","
    "\"\\u0000\",\"\\ud800\",\"<|im_end|>\",\"%n%s\\n\\u001b\"]";

static bool change_json(mutation *m) {
    enum { EXTREME, LIKE, ANY, ADD_LIKE, ADD_MEMBER, REMOVE, REPEAT, KINDS };
    const size_t kind = below(m, KINDS);
    const char *marks = kind <= ANY ? ":[" : kind == ADD_MEMBER ? "{" : "{[,";
    const mr_text text = mr_buffer_text(m->input), all = mr_text_of(extremes);
    const span old = any_after(m, text, marks), before = {old.at, 0};
    const size_t end = old.at + old.length;
    if (old.at == text.length)
        return false;
    if (kind == EXTREME)
        replace(m, old, below(m, 4) ? text_at(all, any_after(m, all, ",[")) : all, "", 1);
    else if (kind <= ANY)
        replace(m, old, kind == LIKE ? like_value(m, old) : text_at(m->donor, any_after(m, m->donor, marks)),
                "", 1);
    else if (kind <= ADD_MEMBER)
        replace(m, before,
                kind == ADD_LIKE ? like_value(m, old) : text_at(m->donor, any_after(m, m->donor, "{,")),
                old.length ? "," : "", 1);
    else if (kind == REMOVE)
        replace(m, (span){old.at, old.length + (end < text.length && text.data[end] == ',')}, all, "", 0);
    else
        replace(m, before, text_at(text, old), ",", below(m, 16) ? 1 : below(m, 80));
    return true;
}

static bool is_text(mr_text text) {
    size_t printable = 0;
    for (size_t i = 0; i < text.length; i++)
        printable += isprint((unsigned char)text.data[i]) != 0;
    return 5 * printable > 4 * text.length;
}

void mutate(mr_buffer *input, const fuzz_seeds *seeds, uint64_t random) {
    mutation m = {.input = input, .seeds = seeds, .seed = random};
    if (!input->length)
        mr_buffer_add(input, "0");
    do {
        char *own = exact_copy(mr_buffer_text(input));
        m.donor = below(&m, 4) ? mr_buffer_text(&seeds->items[below(&m, seeds->count)])
                               : (mr_text){own, input->length};
        if (!is_text(mr_buffer_text(input)))
            (below(&m, 8) ? change_number : change_bytes)(&m);
        else if (!below(&m, 4) || !change_json(&m))
            (below(&m, 2) ? change_digits : below(&m, 4) ? change_bytes : change_number)(&m);
        free(own);
    } while (below(&m, 2));
}
