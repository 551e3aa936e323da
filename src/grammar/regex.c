/* Parsing a regular expression into a tree, and emitting the tree's NFA. */
#include "grammar/regex.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_BYTES = 4096, MAX_NESTING = 64, MAX_VISITS = 1 << 16, NO_CODE = -1 };
#define UNBOUNDED UINT32_MAX

static const char too_large[] = "is too large", malformed[] = "is not a valid regular expression";

typedef enum tree_kind { EMPTY, SET, SEQUENCE, CHOICE, REPEAT, LOOK, START, END } tree_kind;

/* `a` and `b` are subtrees, but for a set its first range and their count. Tree 0 is the empty one. */
typedef struct tree {
    tree_kind kind;
    uint32_t a, b, min, max;
    bool negated;
} tree;

/* The first problem sticks, and ends the input. */
typedef struct parser {
    mr_regex *regex;
    mr_text rest;
    const char *problem;
    uint32_t tree_count, nesting, visits;
    tree trees[2 * MAX_BYTES];
} parser;

static uint32_t fail(parser *p, const char *problem) {
    p->problem = p->problem ? p->problem : problem;
    p->rest.length = 0;
    return 0;
}

static uint32_t add_tree(parser *p, tree t) {
    if (p->tree_count == MR_COUNT(p->trees))
        return fail(p, too_large);
    p->trees[p->tree_count] = t;
    return p->tree_count++;
}

static bool take(parser *p, const char *word) {
    bool found = mr_text_starts(p->rest, mr_text_of(word));
    if (found)
        p->rest = mr_text_skip(p->rest, strlen(word));
    return found;
}

static int32_t take_code(parser *p) {
    int32_t code = NO_CODE;
    if (p->rest.length)
        p->rest = mr_text_skip(p->rest, mr_utf8_next(p->rest, &code));
    return code < 0 ? (int32_t)fail(p, malformed) : code;
}

/* Returns the count of digits. The value stops growing beyond the last code point. */
static size_t take_number(parser *p, uint32_t base, size_t most_digits, uint32_t *value) {
    static const char digits[] = "0123456789abcdef";
    size_t count = 0;
    for (*value = 0; count < most_digits && p->rest.length; count++) {
        const char *digit = memchr(digits, tolower((unsigned char)p->rest.data[0]), base);
        if (!digit)
            break;
        *value = MR_MIN(*value * base + (uint32_t)(digit - digits), (uint32_t)MR_LAST_CODE + 1);
        p->rest = mr_text_skip(p->rest, 1);
    }
    return count;
}

/* ---- Sets of characters ---- */

static void add_range(parser *p, uint32_t low, uint32_t high) {
    if (p->regex->range_count == MR_REGEX_RANGES)
        fail(p, too_large);
    else
        p->regex->ranges[p->regex->range_count++] = (mr_code_range){low, high};
}

/* `ranges` ascend. */
static void add_ranges(parser *p, const mr_code_range *ranges, size_t count, bool complement) {
    for (size_t i = 0; i < count && !complement; i++)
        add_range(p, ranges[i].low, ranges[i].high);
    for (size_t i = 0; i <= count && complement; i++)
        add_range(p, i ? ranges[i - 1].high + 1 : 0, i < count ? ranges[i].low - 1 : MR_LAST_CODE);
}

static bool add_class(parser *p, int32_t letter) {
    static const mr_code_range digits[] = {{'0', '9'}},
                               word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const mr_code_range spaces[] = {
        {'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
        {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    if (letter == 'd' || letter == 'D')
        add_ranges(p, digits, MR_COUNT(digits), letter == 'D');
    else if (letter == 'w' || letter == 'W')
        add_ranges(p, word, MR_COUNT(word), letter == 'W');
    else if (letter == 's' || letter == 'S')
        add_ranges(p, spaces, MR_COUNT(spaces), letter == 'S');
    else
        return false;
    return true;
}

static int32_t take_hexadecimal(parser *p, size_t digits) {
    uint32_t code;
    bool valid = digits == 4 && take(p, "{") ? take_number(p, 16, 6, &code) && take(p, "}")
                                             : take_number(p, 16, digits, &code) == digits;
    if (code >= 0xd800 && code < 0xe000)
        fail(p, "names a surrogate");
    return (int32_t)(valid && code <= MR_LAST_CODE ? code : fail(p, malformed));
}

/* One character, or NO_CODE after a class such as \d, whose ranges it adds. */
static int32_t take_character(parser *p) {
    static const char letters[] = "fnrtv", controls[] = "\f\n\r\t\v";
    if (!take(p, "\\"))
        return take_code(p);
    int32_t code = take_code(p);
    if (code >= 0x80 || !isalnum(code))
        return code;
    if (add_class(p, code))
        return NO_CODE;
    if (code == 'x' || code == 'u')
        return take_hexadecimal(p, code == 'x' ? 2 : 4);
    const char *letter = strchr(letters, code);
    return letter
               ? controls[letter - letters]
               : (int32_t)fail(p, "has a back reference, a word boundary, a property or an unknown escape");
}

static void take_brackets(parser *p) {
    while (!p->problem && !take(p, "]")) {
        int32_t low = take_character(p), high = low;
        if (low == NO_CODE)
            continue;
        if (!mr_text_starts(p->rest, mr_text_of("-]")) && take(p, "-"))
            high = take_character(p);
        if (high < low)
            fail(p, malformed);
        add_range(p, (uint32_t)low, (uint32_t)high);
    }
}

static uint32_t parse_set(parser *p) {
    static const mr_code_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    tree set = {.kind = SET, .a = p->regex->range_count};
    if (take(p, "[")) {
        set.negated = take(p, "^");
        take_brackets(p);
    } else if (take(p, ".")) {
        add_ranges(p, line_ends, MR_COUNT(line_ends), true);
    } else {
        int32_t code = take_character(p);
        if (code != NO_CODE)
            add_range(p, (uint32_t)code, (uint32_t)code);
    }
    set.b = p->regex->range_count - set.a;
    return add_tree(p, set);
}

/* ---- Structure ---- */

static uint32_t parse_choice(parser *p);

/* After the parenthesis. */
static uint32_t parse_group(parser *p) {
    bool ahead = take(p, "?="), not_ahead = !ahead && take(p, "?!");
    if (!ahead && !not_ahead && !take(p, "?:") && (take(p, "?<") || take(p, "?P<") || take(p, "?"))) {
        while (p->rest.length && (isalnum((unsigned char)p->rest.data[0]) || p->rest.data[0] == '_'))
            take_code(p);
        if (!take(p, ">"))
            return fail(p, "has a lookbehind or flags");
    }
    if (++p->nesting > MAX_NESTING)
        return fail(p, too_large);
    uint32_t inner = parse_choice(p);
    p->nesting--;
    if (!take(p, ")"))
        return fail(p, malformed);
    return ahead || not_ahead ? add_tree(p, (tree){.kind = LOOK, .a = inner, .negated = not_ahead}) : inner;
}

/* A brace that starts no count is an ordinary character. */
static bool take_count(parser *p, tree *repeat) {
    mr_text before = p->rest;
    if (take(p, "{") && take_number(p, 10, SIZE_MAX, &repeat->min)) {
        repeat->max = repeat->min;
        if (take(p, ",") && !take_number(p, 10, SIZE_MAX, &repeat->max))
            repeat->max = UNBOUNDED;
        if (take(p, "}"))
            return true;
    }
    p->rest = before;
    return false;
}

static uint32_t parse_term(parser *p) {
    if (take(p, "^"))
        return add_tree(p, (tree){.kind = START});
    if (take(p, "$"))
        return add_tree(p, (tree){.kind = END});
    if (take(p, "*") || take(p, "+") || take(p, "?"))
        return fail(p, malformed);
    tree repeat = {.kind = REPEAT, .a = take(p, "(") ? parse_group(p) : parse_set(p), .max = UNBOUNDED};
    if (take(p, "+"))
        repeat.min = 1;
    else if (take(p, "?"))
        repeat.max = 1;
    else if (!take(p, "*") && !take_count(p, &repeat))
        return repeat.a;
    take(p, "?"); /* laziness does not change what matches */
    return repeat.min > repeat.max ? fail(p, malformed) : add_tree(p, repeat);
}

static uint32_t parse_sequence(parser *p) {
    uint32_t sequence = 0;
    while (p->rest.length && p->rest.data[0] != '|' && p->rest.data[0] != ')')
        sequence = add_tree(p, (tree){.kind = SEQUENCE, .a = sequence, .b = parse_term(p)});
    return sequence;
}

static uint32_t parse_choice(parser *p) {
    uint32_t choice = parse_sequence(p);
    while (take(p, "|"))
        choice = add_tree(p, (tree){.kind = CHOICE, .a = choice, .b = parse_sequence(p)});
    return choice;
}

/* ---- The program, written from its end ---- */

static uint32_t add_step(parser *p, mr_regex_step step) {
    if (p->problem || p->regex->last_step + 1 == MR_REGEX_STEPS)
        return fail(p, too_large);
    p->regex->steps[++p->regex->last_step] = step;
    return p->regex->last_step;
}

static uint32_t emit(parser *p, uint32_t index, uint32_t next);

static uint32_t emit_repeat(parser *p, const tree *t, uint32_t next) {
    uint32_t entry = next;
    if (t->max == UNBOUNDED) {
        entry = add_step(p, (mr_regex_step){.kind = MR_REGEX_EITHER, .next = next});
        p->regex->steps[entry].other = emit(p, t->a, entry);
    }
    for (uint32_t i = t->min; t->max != UNBOUNDED && i < t->max && !p->problem; i++)
        entry = add_step(
            p, (mr_regex_step){.kind = MR_REGEX_EITHER, .next = next, .other = emit(p, t->a, entry)});
    for (uint32_t i = 0; i < t->min && !p->problem; i++)
        entry = emit(p, t->a, entry);
    return entry;
}

static uint32_t emit(parser *p, uint32_t index, uint32_t next) {
    const tree *t = &p->trees[index];
    for (; t->kind == SEQUENCE; t = &p->trees[t->a])
        next = emit(p, t->b, next);
    if (p->problem || ++p->visits > MAX_VISITS)
        return fail(p, too_large);
    mr_regex_step step = {.next = next, .negated = t->negated};
    switch (t->kind) {
    case SET:
        step.kind = MR_REGEX_SET;
        step.first_range = t->a;
        step.range_count = t->b;
        break;
    case CHOICE:
        step.kind = MR_REGEX_EITHER;
        step.next = emit(p, t->a, next);
        step.other = emit(p, t->b, next);
        break;
    case LOOK:
        step.kind = MR_REGEX_BOTH;
        step.other = emit(p, t->a, 0);
        break;
    case START:
    case END:
        step.kind = t->kind == START ? MR_REGEX_START : MR_REGEX_END;
        break;
    default:
        return t->kind == REPEAT ? emit_repeat(p, t, next) : next;
    }
    return add_step(p, step);
}

const char *mr_regex_add(mr_regex *regex, mr_text pattern) {
    parser *p = pattern.length <= MAX_BYTES ? calloc(1, sizeof *p) : NULL;
    if (!p)
        return too_large;
    p->regex = regex;
    p->rest = pattern;
    p->tree_count = 1;
    uint32_t root = parse_choice(p);
    if (p->rest.length)
        fail(p, malformed);
    tree skip = {.kind = REPEAT, .a = add_tree(p, (tree){.kind = SET, .negated = true}), .max = UNBOUNDED};
    uint32_t entry = emit_repeat(p, &skip, emit(p, root, 0));
    regex->entry = add_step(p, (mr_regex_step){.kind = MR_REGEX_BOTH, .next = regex->entry, .other = entry});
    const char *problem = p->problem;
    free(p);
    return problem;
}
