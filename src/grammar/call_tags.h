/* The tags inside a tool call, in Qwen's XML-like format. They are ordinary text, not added tokens. */
#ifndef MR_GRAMMAR_CALL_TAGS_H
#define MR_GRAMMAR_CALL_TAGS_H

#define MR_FUNCTION_START "<function="
#define MR_FUNCTION_END "</function>"
#define MR_PARAMETER_START "<parameter="
#define MR_PARAMETER_END "</parameter>"

#endif
