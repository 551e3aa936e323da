/* A request's tools, as tool calling needs them: their names, the types of their parameters, and the grammar
 * of a tool call where that is enforced. */
#ifndef MR_CHAT_TOOLS_H
#define MR_CHAT_TOOLS_H

#include "chat/turn.h"
#include "grammar/grammar.h"

typedef struct mr_parameter {
    mr_text name;
    unsigned types;
} mr_parameter;

typedef struct mr_tool {
    mr_text name;
    size_t index;
    bool strict;
    mr_parameter *parameters; /* sorted */
    size_t parameter_count;
    unsigned other_types;              /* of parameters that it does not list */
    const mr_grammar_value *arguments; /* NULL unless calls are constrained, and this tool may be called */
    struct json_object *schema;        /* of a strict tool, if `arguments` is only part of it; else NULL */
} mr_tool;

typedef struct mr_tools {
    mr_tool *list; /* sorted */
    size_t count;
    const mr_grammar_value *call; /* what follows <tool_call> if calls are constrained, else NULL */
} mr_tools;

/* Calls are constrained if one is required or if a tool is strict. A constrained call of a tool that is not
 * strict has the right names and types, and all that is required. */
moraine_status mr_tools_make(mr_arena *arena, struct json_object *definitions, const mr_rules *rules,
                             mr_tools *tools, moraine_error *error);
/* Releases the schemas, after a failure too. All else is the arena's. */
void mr_tools_free(mr_tools *tools);
/* These two return NULL for an unknown name. `tool` may be NULL. */
const mr_tool *mr_tools_find(const mr_tools *tools, mr_text name);
const mr_parameter *mr_tool_parameter(const mr_tool *tool, mr_text name);

#endif
