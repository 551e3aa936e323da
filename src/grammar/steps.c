/* The pushdown automaton's transitions in words, numbers, arrays, objects and tool calls. */
#include "base/numbers.h"
#include "grammar/call_tags.h"
#include "grammar/stacks.h"

#include <ctype.h>

enum { MAX_INDENT = 64, MAX_OTHER_NAME = 64 };
enum { OPENING, FIRST, NEXT, NAME, COLON, VALUE, AFTER, PARAMETER_TAG, FUNCTION_TAG };

static void step(mr_stacks *s, mr_frame f, uint8_t byte);

static mr_frame opening_of(const mr_shape *shape, uint32_t parent, uint32_t depth) {
    uint32_t words = shape->kind == MR_SHAPE_WORDS ? shape->entry_count : 0;
    return (mr_frame){.shape = shape, .parent = parent, .kind = shape->kind, .depth = depth, .high = words};
}

static void open_value(mr_stacks *s, const mr_grammar_value *value, unsigned except, uint32_t parent,
                       uint32_t depth) {
    for (const mr_shape *shape = value->shapes; shape; shape = shape->next) {
        mr_frame opening = opening_of(shape, parent, depth);
        if (!(shape->types & except) && depth + shape->depth <= MR_ANSWER_DEPTH)
            mr_stacks_keep(s, &opening);
    }
}

void mr_stacks_open(mr_stacks *stacks, const mr_grammar_value *value, unsigned except, uint32_t parent) {
    open_value(stacks, value, except, parent, 0);
}

/* Whether a member of `f` could be finished within the limit of nesting. */
static bool fits(const mr_frame *f, const mr_grammar_value *value) {
    return value && f->depth + 1U + value->depth <= MR_ANSWER_DEPTH;
}

static uint32_t after_value(mr_stacks *s, mr_frame container) {
    container.step = AFTER;
    container.code = container.run = 0;
    return mr_stacks_intern(s, &container);
}

static void enter(mr_stacks *s, mr_frame container, const mr_grammar_value *value, uint8_t byte) {
    uint32_t parent = after_value(s, container), depth = container.depth + 1U;
    for (const mr_shape *shape = value->shapes; shape; shape = shape->next)
        if (depth + shape->depth <= MR_ANSWER_DEPTH)
            step(s, opening_of(shape, parent, depth), byte);
}

static void move(mr_stacks *s, mr_frame f, uint16_t next_step) {
    f.step = next_step;
    f.offset = f.run = 0;
    mr_stacks_keep(s, &f);
}

/* A gap is a space, or a new line and its indentation. Returns whether the byte is whitespace. */
static bool take_gap(mr_stacks *s, mr_frame f, uint8_t byte) {
    bool blank = byte == ' ' || byte == '\t', indenting = f.run >= 2;
    if (indenting ? blank && f.run < 2 + MAX_INDENT : byte == '\n' || (byte == ' ' && !f.run)) {
        f.run = byte == '\n' ? 2 : f.run + 1;
        mr_stacks_keep(s, &f);
    }
    return blank || byte == '\n';
}

static void step_word(mr_stacks *s, mr_frame f, uint8_t byte) {
    if (!mr_frame_narrow(&f, byte))
        return;
    const mr_word *last = &f.shape->entries[f.high - 1];
    if (last->text.length > f.offset)
        mr_stacks_keep(s, &f);
    else if (last->then)
        mr_stacks_open(s, last->then, 0, f.parent);
    else
        mr_stacks_add(s, f.parent);
}

static void step_array(mr_stacks *s, mr_frame f, uint8_t byte) {
    const mr_shape *shape = f.shape;
    const mr_grammar_value *item =
        f.count < shape->member_count ? shape->members[f.count].value : shape->rest;
    bool may_close = f.count >= shape->min, may_grow = f.count < shape->max && fits(&f, item);
    if (f.step == OPENING) {
        if (byte == '[')
            move(s, f, FIRST);
    } else if (byte == ']') {
        if (may_close && f.step != NEXT)
            mr_stacks_add(s, f.parent);
    } else if (f.step == AFTER) {
        if (byte == ',' && may_grow && !f.run)
            move(s, f, NEXT);
        else if (may_close)
            take_gap(s, f, byte);
    } else if (!take_gap(s, f, byte) && may_grow) {
        f.count += shape->max != MR_NO_LIMIT || f.count < MR_MAX(shape->min, shape->member_count);
        enter(s, f, item, byte);
    }
}

/* ---- Members. Those of an object come in the schema's order, and then any others. ---- */

static bool in_any_order(const mr_frame *f) {
    return f->shape->style == MR_STYLE_CALL && f->shape->member_count <= 64;
}

static bool may_come(const mr_frame *f, uint32_t member) {
    const mr_member *members = f->shape->members;
    bool due = in_any_order(f) ? !(f->state >> member & 1)
                               : member >= f->count && member <= members[f->count].next_required;
    return due && fits(f, members[member].value);
}

static bool has_required(const mr_frame *f) {
    const mr_member *members = f->shape->members;
    uint32_t missing = members[f->count].next_required;
    while (in_any_order(f) && missing < f->shape->member_count && f->state >> missing & 1)
        missing = members[missing + 1].next_required;
    return missing == f->shape->member_count;
}

static bool other_may_come(const mr_frame *f) {
    return fits(f, f->shape->rest) && (in_any_order(f) || has_required(f));
}

static bool listed_may_come(mr_stacks *s, const mr_frame *f, uint32_t low, uint32_t high) {
    uint32_t at = low;
    while (at < high && !may_come(f, f->shape->entries[at].member))
        at++;
    s->work += (at - low) / 8;
    return at < high;
}

static bool any_may_come(mr_stacks *s, const mr_frame *f) {
    return !has_required(f) || other_may_come(f) || listed_may_come(s, f, 0, f->shape->entry_count);
}

static void start_name(mr_stacks *s, mr_frame f) {
    f.offset = f.run = 0;
    mr_frame listed = f;
    listed.high = f.shape->entry_count;
    if (listed_may_come(s, &listed, 0, listed.high))
        move(s, listed, NAME);
    if (!other_may_come(&f))
        return;
    f.step = COLON;
    f.code = MR_OTHER_MEMBER;
    f.count = in_any_order(&f) ? 0 : f.shape->member_count;
    mr_frame other = mr_string_for_name(f.shape, mr_stacks_intern(s, &f));
    if (f.shape->style == MR_STYLE_CALL)
        other.kind = MR_FRAME_OTHER_PARAMETER;
    mr_stacks_keep(s, &other);
}

static void step_name(mr_stacks *s, mr_frame f, uint8_t byte) {
    if (!mr_frame_narrow(&f, byte) || !listed_may_come(s, &f, f.low, f.high))
        return;
    const mr_word *entry = &f.shape->entries[f.low];
    if (entry->text.length > f.offset) {
        mr_stacks_keep(s, &f);
        return;
    }
    f.code = entry->member;
    f.low = f.high = 0;
    if (in_any_order(&f))
        f.state |= (uint64_t)1 << entry->member;
    else
        f.count = entry->member + 1;
    move(s, f, COLON);
}

static const mr_grammar_value *value_due(const mr_frame *f) {
    return f->code == MR_OTHER_MEMBER ? f->shape->rest : f->shape->members[f->code].value;
}

static void step_object(mr_stacks *s, mr_frame f, uint8_t byte) {
    if (f.step == OPENING || f.step == COLON) {
        if (byte == (f.step == OPENING ? '{' : ':'))
            move(s, f, f.step == OPENING ? FIRST : VALUE);
    } else if (f.step == VALUE) {
        if (!take_gap(s, f, byte))
            enter(s, f, value_due(&f), byte);
    } else if (byte == '}') {
        if (f.step != NEXT && has_required(&f))
            mr_stacks_add(s, f.parent);
    } else if (f.step == AFTER) {
        if (byte == ',' && !f.run && any_may_come(s, &f))
            move(s, f, NEXT);
        else if (has_required(&f))
            take_gap(s, f, byte);
    } else if (!take_gap(s, f, byte) && byte == '"') {
        start_name(s, f);
    }
}

/* ---- Calls ---- */

/* Returns whether the byte is the last of `text`. */
static bool take_text(mr_stacks *s, mr_frame f, const char *text, uint8_t byte) {
    if (byte != (uint8_t)text[f.offset++])
        return false;
    if (text[f.offset])
        mr_stacks_keep(s, &f);
    return !text[f.offset];
}

static void step_call(mr_stacks *s, mr_frame f, uint8_t byte) {
    switch (f.step) {
    case OPENING:
    case AFTER:
        if (!take_text(s, f, f.step == AFTER ? "\n" MR_PARAMETER_END "\n" : "\n", byte))
            break;
        if (any_may_come(s, &f))
            move(s, f, PARAMETER_TAG);
        if (has_required(&f))
            move(s, f, FUNCTION_TAG);
        break;
    case PARAMETER_TAG:
        if (take_text(s, f, MR_PARAMETER_START, byte))
            start_name(s, f);
        break;
    case FUNCTION_TAG:
        if (take_text(s, f, MR_FUNCTION_END "\n", byte))
            mr_stacks_add(s, f.parent);
        break;
    default:
        if (byte == '\n')
            open_value(s, value_due(&f), 0, after_value(s, f), f.depth + 1U);
    }
}

/* Its length counts from where it stops being the start of a listed name. */
static void step_other_parameter(mr_stacks *s, mr_frame f, uint8_t byte) {
    bool begun = f.count || f.offset, listed = f.high && mr_frame_narrow(&f, byte);
    f.count += !listed;
    if (byte == '>' && begun && !listed)
        mr_stacks_add(s, f.parent);
    else if (byte < 0x80 && (isalnum(byte) || byte == '_' || byte == '-' || byte == '.') &&
             f.count <= MAX_OTHER_NAME)
        mr_stacks_keep(s, &f);
}

/* ---- Any frame ---- */

/* Whether it could end here, with no byte of its own to say so. */
static bool may_end(const mr_frame *f) {
    if (f->kind == MR_FRAME_WORD)
        return f->shape->entries[f->low].text.length == f->offset;
    if (f->kind == MR_FRAME_NUMBER)
        return mr_number_may_end(&f->parser, &f->shape->bounds);
    return f->kind == MR_FRAME_STRING && mr_string_may_end(f);
}

static void step(mr_stacks *s, mr_frame f, uint8_t byte) {
    s->work++;
    if (may_end(&f))
        mr_stacks_step(s, f.parent, byte);
    switch (f.kind) {
    case MR_FRAME_WORD:
        step_word(s, f, byte);
        break;
    case MR_FRAME_NUMBER:
        if (mr_number_take(&f.parser, &f.shape->bounds, byte))
            mr_stacks_keep(s, &f);
        break;
    case MR_FRAME_STRING:
        mr_string_step(s, f, byte);
        break;
    case MR_FRAME_ARRAY:
        step_array(s, f, byte);
        break;
    case MR_FRAME_OBJECT:
        (f.step == NAME ? step_name : f.shape->style == MR_STYLE_CALL ? step_call : step_object)(s, f, byte);
        break;
    default:
        step_other_parameter(s, f, byte);
    }
}

void mr_stacks_step(mr_stacks *stacks, uint32_t number, uint8_t byte) {
    if (number != MR_FRAME_DONE)
        step(stacks, stacks->frames[number], byte);
}

bool mr_stacks_complete(const mr_stacks *stacks, uint32_t number) {
    return number == MR_FRAME_DONE ||
           (stacks->frames[number].parent == MR_FRAME_DONE && may_end(&stacks->frames[number]));
}
