/* Bytes that may start a tag are held back until they match one, or turn out to be part of a value. */
#include "chat/call_parser.h"

#include "chat/history.h"
#include "chat/markers.h"
#include "grammar/call_tags.h"
#include "grammar/validator.h"

/* ---- Reading the held bytes ---- */

enum { MAX_SPACES = 32, MAX_NAME = 2 * MR_NAME_BYTES };

/* `wants_more` says that a tag failed to match only because the text ended. */
typedef struct cursor {
    mr_text rest;
    bool wants_more, saw_newline;
} cursor;

static bool take(cursor *c, const char *tag) {
    mr_text text = mr_text_of(tag);
    if (!mr_text_starts(c->rest, text)) {
        c->wants_more |= mr_text_starts(text, c->rest);
        return false;
    }
    c->rest = mr_text_skip(c->rest, text.length);
    return true;
}

static void take_spaces(cursor *c) {
    for (int i = 0; i < MAX_SPACES && c->rest.length && c->rest.data[0] && strchr(" \t\r\n", c->rest.data[0]);
         i++) {
        c->saw_newline |= c->rest.data[0] == '\n';
        c->rest = mr_text_skip(c->rest, 1);
    }
}

static bool is_whole_utf8(mr_text text) {
    int32_t code = 0;
    while (text.length && code >= 0)
        text = mr_text_skip(text, mr_utf8_next(text, &code));
    return code >= 0;
}

/* A whole tag such as <function=NAME>. */
static bool take_named(cursor *c, const char *start, mr_text *name) {
    cursor after = *c;
    bool started = take(&after, start);
    size_t length = 0;
    while (started && length < after.rest.length && (uint8_t)after.rest.data[length] >= ' ' &&
           after.rest.data[length] != '<' && after.rest.data[length] != '>')
        length++;
    *name = (mr_text){after.rest.data, length};
    after.rest = mr_text_skip(after.rest, length);
    bool taken = started && length <= MAX_NAME && take(&after, ">") && length && is_whole_utf8(*name);
    c->wants_more = after.wants_more;
    c->rest = taken ? after.rest : c->rest;
    return taken;
}

/* What the held bytes are. The last three are starts of tags too. */
typedef enum tag_match {
    NO_TAG,
    NAMED,       /* a function's tag in the header, else a parameter's */
    VALUE_END,   /* in a constrained call */
    UNFINISHED,  /* perhaps the start of tags */
    HALF_CLOSED, /* the call's end, with one closing tag missing */
    CLOSED,
} tag_match;

static mr_text held_text(const mr_call_parser *p) {
    return mr_text_skip(mr_buffer_text(&p->raw), p->raw.length - p->held);
}

static bool starts_parameter(const mr_call_parser *p, const cursor *c, mr_text name) {
    if (p->part == MR_CALL_BODY)
        return true;
    bool quoted =
        p->quoted_functions || (p->quoted_parameters && !mr_tool_parameter(p->arguments.tool, name));
    return !quoted && (c->saw_newline || !p->on_own_line);
}

static tag_match read_tags(const mr_call_parser *p, cursor *c, mr_text *name) {
    if (p->part == MR_CALL_HEADER) {
        take_spaces(c);
        return take_named(c, MR_FUNCTION_START, name) ? NAMED : NO_TAG;
    }
    if (p->part == MR_CALL_VALUE && p->tools->call)
        return take(c, "\n" MR_PARAMETER_END) ? VALUE_END : NO_TAG;
    c->saw_newline = take(c, "\n");
    bool value_closed = p->part == MR_CALL_BODY || take(c, MR_PARAMETER_END);
    if (value_closed) {
        take_spaces(c);
        if (take_named(c, MR_PARAMETER_START, name))
            return starts_parameter(p, c, *name) ? NAMED : NO_TAG;
        if (!c->rest.length)
            return HALF_CLOSED;
    }
    if (!take(c, MR_FUNCTION_END))
        return NO_TAG;
    take_spaces(c);
    if (take(c, MR_CALL_END))
        take_spaces(c);
    return c->rest.length ? (c->wants_more ? UNFINISHED : NO_TAG) : value_closed ? CLOSED : HALF_CLOSED;
}

static tag_match match_held(const mr_call_parser *p, mr_text *name) {
    cursor c = {.rest = held_text(p)};
    tag_match found = read_tags(p, &c, name);
    return found == NO_TAG && c.wants_more ? UNFINISHED : found;
}

/* ---- Acting on them ---- */

static void send(mr_call_parser *p, mr_chat_event_kind kind, mr_text text) {
    p->handler(p->user, &(mr_chat_event){kind, text, p->begun - 1});
}

/* The schema that the arguments must be checked against before anyone sees them, or NULL. */
static json_object *schema_to_check(const mr_call_parser *p) {
    return p->arguments.tool ? p->arguments.tool->schema : NULL;
}

static void send_arguments(mr_call_parser *parser) {
    if (parser->arguments.json.length && !mr_call_parser_failed(parser))
        send(parser, MR_EVENT_ARGUMENTS, mr_buffer_text(&parser->arguments.json));
    parser->arguments.json.length = 0;
}

void mr_call_parser_send(mr_call_parser *parser) {
    if (parser->part == MR_CALL_VALUE)
        mr_arguments_stream(&parser->arguments);
    if (!schema_to_check(parser))
        send_arguments(parser);
}

static bool ends_in(mr_text text, const char *tag, bool at_line_start) {
    size_t length = strlen(tag);
    return text.length >= length && mr_text_is(mr_text_skip(text, text.length - length), tag) &&
           (!at_line_start || text.length == length || text.data[text.length - length - 1] == '\n');
}

/* The first held byte is part of the value. */
static void release(mr_call_parser *p) {
    mr_buffer_append(&p->arguments.value, (mr_text){held_text(p).data, 1});
    p->held--;
    mr_text value = mr_buffer_text(&p->arguments.value);
    p->quoted_functions +=
        ends_in(value, MR_FUNCTION_START, true) || ends_in(value, MR_CALL_START MR_FUNCTION_START, false);
    p->quoted_functions -= p->quoted_functions && ends_in(value, MR_FUNCTION_END, false);
    p->quoted_parameters += ends_in(value, MR_PARAMETER_START, true);
    p->quoted_parameters -= p->quoted_parameters && ends_in(value, MR_PARAMETER_END, false);
}

static void close_value(mr_call_parser *p) {
    if (p->part == MR_CALL_VALUE)
        mr_arguments_close(&p->arguments);
    p->part = MR_CALL_BODY;
    p->held = p->quoted_functions = p->quoted_parameters = 0;
}

/* Models now and then put spaces or quotes around a name. */
static mr_text bare_name(const mr_call_parser *p, mr_text name) {
    mr_text bare = mr_trim(name);
    if (bare.length > 2 && bare.data[0] == '"' && bare.data[bare.length - 1] == '"')
        bare = (mr_text){bare.data + 1, bare.length - 2};
    return p->tools->call || !bare.length ? name : bare;
}

static void open_named(mr_call_parser *p, mr_text name) {
    bool is_function = p->part == MR_CALL_HEADER;
    close_value(p);
    if (is_function) {
        p->begun++;
        mr_arguments_start(&p->arguments, mr_tools_find(p->tools, name));
        send(p, MR_EVENT_CALL, name);
    } else {
        mr_arguments_open(&p->arguments, name);
        p->part = MR_CALL_VALUE;
        p->at_value_start = true;
    }
}

void mr_call_parser_open(mr_call_parser *parser) {
    parser->part = MR_CALL_HEADER;
    parser->raw.length = parser->held = 0;
    parser->at_value_start = false;
    mr_buffer_add(&parser->raw, MR_CALL_START);
}

bool mr_call_parser_cut(mr_call_parser *parser) {
    bool begun = parser->part != MR_CALL_HEADER;
    if (begun) {
        mr_call_parser_send(parser);
        send(parser, MR_EVENT_CALL_CUT, mr_text_of(""));
    }
    parser->part = MR_CALL_HEADER;
    return begun;
}

mr_call_state mr_call_parser_take(mr_call_parser *parser, char byte) {
    mr_call_parser *p = parser;
    mr_buffer_append(&p->raw, (mr_text){&byte, 1});
    if (p->at_value_start)
        p->on_own_line = byte == '\n';
    p->held += !p->raw.failed && !(p->at_value_start && p->on_own_line);
    p->at_value_start = false;
    while (p->held) {
        mr_text name = {0};
        tag_match found = match_held(p, &name);
        if (found >= UNFINISHED)
            break;
        if (found == NAMED) {
            open_named(p, bare_name(p, name));
        } else if (found == VALUE_END) {
            close_value(p);
        } else if (p->part == MR_CALL_VALUE) {
            release(p);
        } else {
            mr_call_parser_cut(p);
            return MR_CALL_MALFORMED;
        }
    }
    return MR_CALL_INCOMPLETE;
}

mr_call_state mr_call_parser_boundary(mr_call_parser *parser, mr_boundary boundary) {
    mr_text name;
    tag_match found = match_held(parser, &name);
    bool closed = found == CLOSED || (found == HALF_CLOSED && boundary == MR_AT_CALL_END);
    if (parser->part == MR_CALL_VALUE && boundary != MR_AT_TURN_END && (!closed || parser->quoted_functions))
        return MR_CALL_INCOMPLETE;
    if (closed) {
        close_value(parser);
        mr_arguments_finish(&parser->arguments);
    }
    if (!closed || mr_call_parser_failed(parser)) {
        mr_call_parser_cut(parser);
        return MR_CALL_MALFORMED;
    }
    if (schema_to_check(parser) &&
        !mr_schema_accepts(schema_to_check(parser), mr_buffer_text(&parser->arguments.json))) {
        mr_call_parser_cut(parser);
        return MR_CALL_INVALID;
    }
    send_arguments(parser);
    send(parser, MR_EVENT_CALL_END, mr_text_of(""));
    parser->part = MR_CALL_HEADER;
    return MR_CALL_COMPLETE;
}

bool mr_call_parser_failed(const mr_call_parser *parser) {
    return parser->raw.failed || parser->arguments.json.failed || parser->arguments.value.failed;
}

void mr_call_parser_free(mr_call_parser *parser) {
    mr_buffer_free(&parser->raw);
    mr_arguments_free(&parser->arguments);
}
