/* The request fields of OpenAI, Anthropic, llama.cpp, vLLM and Ollama that would change the answer and that
 * this server cannot honour. */
#ifndef MR_SERVER_API_UNSUPPORTED_H
#define MR_SERVER_API_UNSUPPORTED_H

#include "server/api/field.h"

/* Where a field may stand. */
typedef enum mr_field_site {
    MR_IN_CHAT = 1 << 0, /* the body of each API */
    MR_IN_COMPLETIONS = 1 << 1,
    MR_IN_RESPONSES = 1 << 2,
    MR_IN_MESSAGES = 1 << 3,
    MR_IN_TOKENIZE = 1 << 4,
    MR_IN_OPTIONS = 1 << 5, /* Ollama's */
    MR_IN_MESSAGE = 1 << 6,
    MR_IN_PART = 1 << 7,
} mr_field_site;

/* Refuses the first such member of `object` that is not at its neutral value. */
void mr_refuse_unsupported(const mr_field *object, mr_field_site site);

#endif
