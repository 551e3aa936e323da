/* The streaming parser of tool calls, in Qwen's XML-like format. It takes what follows a <tool_call> token, a
 * byte at a time:
 *
 *     <function=NAME>  <parameter=NAME>VALUE</parameter> ...  </function>  </tool_call>
 *
 * The syntax has no escapes. So a value ends only where </parameter> is followed by another parameter or by
 * the end of the call, and not even there if it has opened a quoted call or parameter of its own. A
 * constrained call needs no such guesses: its grammar keeps "\n</parameter>" out of values. */
#ifndef MR_CHAT_CALL_PARSER_H
#define MR_CHAT_CALL_PARSER_H

#include "chat/arguments.h"

typedef enum mr_call_part { MR_CALL_HEADER, MR_CALL_BODY, MR_CALL_VALUE } mr_call_part;

/* Set the first three fields, and leave the others zero. */
typedef struct mr_call_parser {
    const mr_tools *tools;
    mr_chat_event_handler *handler;
    void *user;
    uint32_t begun; /* calls that have had their first event */
    mr_buffer raw;  /* all the text of the present call */
    mr_call_part part;
    size_t held; /* bytes at the end of `raw` that may be tags */
    mr_arguments arguments;
    bool at_value_start, on_own_line;
    size_t quoted_functions, quoted_parameters; /* that the value has opened */
} mr_call_parser;

/* The tokens that can end a call. */
typedef enum mr_boundary { MR_AT_CALL_END, MR_AT_CALL_START, MR_AT_TURN_END } mr_boundary;

typedef enum mr_call_state {
    MR_CALL_INCOMPLETE,
    MR_CALL_COMPLETE,
    MR_CALL_MALFORMED, /* `raw` is ordinary text after all */
    MR_CALL_INVALID,   /* it has ended, but was cut since its arguments do not fit the tool's schema */
} mr_call_state;

void mr_call_parser_open(mr_call_parser *parser);
mr_call_state mr_call_parser_take(mr_call_parser *parser, char byte);
/* If the call goes on, the token is quoted: give its bytes to mr_call_parser_take. */
mr_call_state mr_call_parser_boundary(mr_call_parser *parser, mr_boundary boundary);
/* Sends the arguments so far. */
void mr_call_parser_send(mr_call_parser *parser);
/* Ends a call that was interrupted. Returns whether it had begun; if not, `raw` is text. */
bool mr_call_parser_cut(mr_call_parser *parser);
bool mr_call_parser_failed(const mr_call_parser *parser);
void mr_call_parser_free(mr_call_parser *parser);

#endif
