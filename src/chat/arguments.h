/* From a tool call's parameters, which are untyped text, to the fragments of its JSON arguments. The tool's
 * schema gives the types. A string is streamed as it comes. A value that may have another type waits until
 * its type is known. */
#ifndef MR_CHAT_ARGUMENTS_H
#define MR_CHAT_ARGUMENTS_H

#include "chat/tools.h"
#include "grammar/matcher.h"

/* Start from all zeros. */
typedef struct mr_arguments {
    mr_buffer json; /* for the owner to send and empty */
    const mr_tool *tool;
    size_t count;
    mr_buffer value;
    unsigned types;
    const mr_grammar_value *grammar; /* that the value follows, or NULL */
    bool is_string;
    size_t written;    /* bytes of the value */
    size_t next_check; /* the length at which to see whether it can still be JSON */
    mr_matcher *matcher;
} mr_arguments;

/* `tool` is NULL if it is unknown. */
void mr_arguments_start(mr_arguments *arguments, const mr_tool *tool);
void mr_arguments_finish(mr_arguments *arguments);
void mr_arguments_free(mr_arguments *arguments);

/* The owner appends to `value` between these two. */
void mr_arguments_open(mr_arguments *arguments, mr_text name);
void mr_arguments_close(mr_arguments *arguments);
/* Writes as much of an open value as is settled. */
void mr_arguments_stream(mr_arguments *arguments);

#endif
