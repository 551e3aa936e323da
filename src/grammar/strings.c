/* The pushdown automaton's transitions in a string. Part of a UTF-8 character or of an escape stands for a
 * range of code points, and is accepted only if one of those can lead to the string's end. */
#include "base/numbers.h"
#include "grammar/call_tags.h"
#include "grammar/stacks.h"

#include <ctype.h>

enum { OPENING, BODY, CHARACTER, DECIDED, ESCAPE, SHORT_ESCAPE, HEX, PAIR_BACKSLASH, PAIR_LETTER, PAIR_HEX };
enum { HIGH_SURROGATES = 0xd800, LOW_SURROGATES = 0xdc00, AFTER_SURROGATES = 0xe000 };

static bool is_bare(const mr_frame *f) {
    return f->shape->kind == MR_SHAPE_STRING && f->shape->style == MR_STYLE_PARAMETER;
}

/* Whether a character from `low` to `high` may come next. */
static bool allows(const mr_frame *f, uint32_t low, uint32_t high) {
    const mr_dfa *a = f->shape->dfa;
    if (low > high || (low >= HIGH_SURROGATES && high < AFTER_SURROGATES) || f->count >= f->shape->max)
        return false;
    if (!a)
        return true;
    uint32_t room = MR_MIN(f->shape->max - f->count, (uint32_t)MR_DFA_DEAD);
    for (uint32_t class = mr_dfa_class(a, low); a->firsts[class] <= high; class ++)
        if (a->distance[mr_dfa_next(a, (uint32_t)f->state, class)] < room)
            return true;
    return false;
}

static void take(mr_frame *f, uint32_t code) {
    const mr_dfa *a = f->shape->dfa;
    if (a)
        f->state = mr_dfa_next(a, (uint32_t)f->state, mr_dfa_class(a, code));
    f->count += f->shape->max != MR_NO_LIMIT || (!a && f->count < f->shape->min);
    f->step = BODY;
    f->code = f->run = 0;
}

static bool take_if_allowed(mr_frame *f, uint32_t code) {
    bool allowed = allows(f, code, code);
    if (allowed)
        take(f, code);
    return allowed;
}

/* Once all characters that start so are valid and alike, the frame forgets which it is. */
static bool continue_character(mr_frame *f) {
    static const uint32_t smallest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const mr_dfa *a = f->shape->dfa;
    uint32_t low = f->code << 6 * f->remaining, high = low + (1U << 6 * f->remaining) - 1;
    if (!allows(f, MR_MAX(low, smallest[f->run]), MR_MIN(high, (uint32_t)MR_LAST_CODE)))
        return false;
    bool valid = low >= smallest[f->run] && high <= MR_LAST_CODE &&
                 (high < HIGH_SURROGATES || low >= AFTER_SURROGATES);
    if (valid && (!a || high < a->firsts[mr_dfa_class(a, low) + 1])) {
        take(f, low);
        f->step = f->remaining ? DECIDED : BODY;
    }
    return true;
}

static bool start_character(mr_frame *f, uint8_t byte) {
    if (byte < 0x80)
        return take_if_allowed(f, byte);
    f->step = CHARACTER;
    f->run = byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
    f->remaining = f->run - 1;
    f->code = byte & 0x7fU >> f->run;
    return byte >= 0xc2 && byte <= 0xf4 && continue_character(f);
}

static uint32_t join_surrogates(uint32_t high, uint32_t low) {
    return 0x10000 + ((high - HIGH_SURROGATES) << 10) + (low - LOW_SURROGATES);
}

/* In the second half of a pair, the first is in the upper bits of `code`. */
static bool take_hex(mr_frame *f, uint8_t byte) {
    if (!isxdigit(byte))
        return false;
    f->remaining--;
    f->code |= (uint32_t)(isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10) << 4 * f->remaining;
    bool second = f->step == PAIR_HEX;
    uint32_t first = f->code >> 16, low = f->code & 0xffff, high = low + (1U << 4 * f->remaining) - 1;
    uint32_t low_half = MR_MAX(low, (uint32_t)(second ? LOW_SURROGATES : HIGH_SURROGATES));
    uint32_t high_half = MR_MIN(high, (uint32_t)(second ? AFTER_SURROGATES : LOW_SURROGATES) - 1);
    bool as_pair = low_half <= high_half &&
                   (second ? allows(f, join_surrogates(first, low_half), join_surrogates(first, high_half))
                           : allows(f, join_surrogates(low_half, LOW_SURROGATES),
                                    join_surrogates(high_half, AFTER_SURROGATES - 1)));
    if (!as_pair && (second || !allows(f, low, high)))
        return false;
    if (!f->remaining && as_pair && !second) {
        f->step = PAIR_BACKSLASH;
        f->code <<= 16;
    } else if (!f->remaining) {
        take(f, second ? join_surrogates(first, low) : low);
    }
    return true;
}

/* While a name could still be one that the object lists, it must be spelt as the list spells it. */
static bool take_escape(mr_frame *f, uint8_t byte) {
    static const char letters[] = "\"\\/bfnrt", codes[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, byte, sizeof letters - 1);
    if (f->step == SHORT_ESCAPE && (byte == 'u' || byte == '/'))
        return false;
    if (letter)
        return take_if_allowed(f, (uint8_t)codes[letter - letters]);
    f->step = HEX;
    f->remaining = 4;
    return byte == 'u';
}

static bool long_enough(const mr_frame *f) {
    return f->shape->dfa ? f->shape->dfa->distance[f->state] == 0 : f->count >= f->shape->min;
}

/* A bare string cannot hold the line that ends it. */
static bool take_bare(mr_frame *f, uint8_t byte) {
    static const char end[] = "\n" MR_PARAMETER_END;
    f->offset = byte == (uint8_t)end[f->offset] ? f->offset + 1 : byte == '\n';
    return f->offset < sizeof end - 1 && start_character(f, byte);
}

static bool take_byte(mr_frame *f, uint8_t byte, bool could_be_listed) {
    switch (f->step) {
    case OPENING:
        f->step = BODY;
        return is_bare(f) ? take_bare(f, byte) : byte == '"';
    case BODY:
        if (is_bare(f))
            return take_bare(f, byte);
        if (byte != '\\')
            return byte >= ' ' && start_character(f, byte);
        f->step = could_be_listed ? SHORT_ESCAPE : ESCAPE;
        return allows(f, 0, MR_LAST_CODE);
    case CHARACTER:
        f->code = f->code << 6 | (byte & 0x3fU);
        f->remaining--;
        return byte >> 6 == 2 && continue_character(f);
    case DECIDED:
        f->step = --f->remaining ? DECIDED : BODY;
        return byte >> 6 == 2;
    case ESCAPE:
    case SHORT_ESCAPE:
        return take_escape(f, byte);
    case PAIR_BACKSLASH:
    case PAIR_LETTER:
        f->remaining = 4;
        return byte == (f->step++ == PAIR_BACKSLASH ? '\\' : 'u');
    default:
        return take_hex(f, byte);
    }
}

void mr_string_step(mr_stacks *stacks, mr_frame frame, uint8_t byte) {
    bool could_be_listed = frame.high, listed = could_be_listed && mr_frame_narrow(&frame, byte);
    if (frame.step == BODY && byte == '"' && !is_bare(&frame)) {
        if (!listed && long_enough(&frame))
            mr_stacks_add(stacks, frame.parent);
    } else if (take_byte(&frame, byte, could_be_listed)) {
        mr_stacks_keep(stacks, &frame);
    }
}

bool mr_string_may_end(const mr_frame *frame) {
    return is_bare(frame) && frame->step <= BODY && long_enough(frame);
}

mr_frame mr_string_for_name(const mr_shape *object, uint32_t parent) {
    return (mr_frame){.shape = object,
                      .parent = parent,
                      .kind = MR_FRAME_STRING,
                      .step = BODY,
                      .high = object->entry_count};
}

uint32_t mr_string_room(const mr_frame *frame) {
    if (!frame->shape || frame->kind != MR_FRAME_STRING || frame->shape->dfa)
        return 0;
    bool in_body = is_bare(frame) ? frame->step <= BODY && !frame->offset : frame->step == BODY;
    return in_body ? frame->shape->max - frame->count : 0;
}

mr_frame mr_string_canonical(mr_frame frame, uint32_t characters) {
    const mr_dfa *a = frame.kind == MR_FRAME_STRING ? frame.shape->dfa : NULL;
    if (a && frame.step == BODY && frame.shape->max - frame.count > characters + a->farthest)
        frame.count = 0;
    return frame;
}
