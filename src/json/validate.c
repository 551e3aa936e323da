#include "json/validate.h"

#include "base/work.h"

typedef struct scanner {
    mr_text rest;
    mr_json_scan found;
    size_t run;
} scanner;

enum { STRIDE = 1024, VALUE_STEPS = 8 };

/* For each byte or character of a run. */
static bool keep_going(scanner *s) {
    return ++s->run % STRIDE || mr_work_step(STRIDE);
}

/* Takes the next byte if it is one of `choices`. */
static bool take(scanner *s, const char *choices) {
    if (!s->rest.length || !s->rest.data[0] || !strchr(choices, s->rest.data[0]))
        return false;
    s->rest = mr_text_skip(s->rest, 1);
    return true;
}

static bool take_run(scanner *s, const char *choices) {
    size_t before = s->rest.length;
    while (take(s, choices) && keep_going(s))
        continue;
    return s->rest.length < before;
}

static bool take_word(scanner *s, const char *word) {
    if (!mr_text_starts(s->rest, mr_text_of(word)))
        return false;
    s->rest = mr_text_skip(s->rest, strlen(word));
    return true;
}

static bool take_mark(scanner *s, const char *mark) {
    take_run(s, " \t\r\n");
    return take(s, mark);
}

static bool scan_escape(scanner *s) {
    if (!take(s, "u"))
        return take(s, "\"\\/bfnrt");
    for (int i = 0; i < 4; i++)
        if (!take(s, "0123456789abcdefABCDEF"))
            return false;
    return true;
}

/* After the opening quote. */
static bool scan_string(scanner *s) {
    while (s->rest.length && keep_going(s)) {
        int32_t code;
        size_t size = mr_utf8_next(s->rest, &code);
        if (code < ' ')
            return false;
        s->rest = mr_text_skip(s->rest, size);
        if (code == '"')
            return true;
        if (code == '\\' && !scan_escape(s))
            return false;
    }
    return false;
}

static unsigned scan_number(scanner *s) {
    static const char digits[] = "0123456789";
    take(s, "-");
    if (!take(s, "0") && !take_run(s, digits))
        return 0;
    bool fraction = take(s, ".");
    if (fraction && !take_run(s, digits))
        return 0;
    if (!take(s, "eE"))
        return fraction ? MR_JSON_FRACTION : MR_JSON_INTEGER;
    take(s, "+-");
    return take_run(s, digits) ? MR_JSON_FRACTION : 0;
}

static unsigned scan_value(scanner *s, unsigned depth_left);

/* After the opening bracket. */
static bool scan_members(scanner *s, bool object, unsigned depth_left) {
    const char *closer = object ? "}" : "]";
    if (depth_left == 0) {
        s->found.too_deep = true;
        return false;
    }
    ++*(object ? &s->found.objects : &s->found.arrays);
    if (take_mark(s, closer))
        return true;
    do {
        if (object && !(take_mark(s, "\"") && scan_string(s) && take_mark(s, ":")))
            return false;
        if (!scan_value(s, depth_left - 1))
            return false;
    } while (take_mark(s, ","));
    return take(s, closer);
}

static unsigned scan_value(scanner *s, unsigned depth_left) {
    s->found.values++;
    if (!mr_work_step(VALUE_STEPS))
        return 0;
    if (take_mark(s, "\""))
        return scan_string(s) ? MR_JSON_STRING : 0;
    if (take(s, "{"))
        return scan_members(s, true, depth_left) ? MR_JSON_OBJECT : 0;
    if (take(s, "["))
        return scan_members(s, false, depth_left) ? MR_JSON_ARRAY : 0;
    if (take_word(s, "true") || take_word(s, "false"))
        return MR_JSON_BOOLEAN;
    return take_word(s, "null") ? MR_JSON_NULL : scan_number(s);
}

mr_json_scan mr_json_validate(mr_text text, unsigned most_depth) {
    scanner s = {.rest = text};
    unsigned type = scan_value(&s, most_depth);
    if (type)
        take_run(&s, " \t\r\n");
    s.found.type = s.rest.length || !mr_work_step(0) ? 0 : type;
    s.found.stopped = text.length - s.rest.length;
    return s.found;
}
