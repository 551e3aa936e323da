/* A conversation read from JSON, in the form that the chat template takes: an object with `messages` and,
 * optionally, `tools`, `enable_thinking`, `reasoning_effort`, `preserve_thinking` and
 * `continue_final_message`. */
#ifndef MR_CHAT_DOCUMENT_H
#define MR_CHAT_DOCUMENT_H

#include "chat/chat.h"

typedef struct mr_document mr_document;

/* `root` must outlive the document. */
moraine_status mr_document_read(struct json_object *root, mr_document **document, moraine_error *error);
void mr_document_free(mr_document *document);
const mr_chat *mr_document_chat(const mr_document *document);

/* Reads low, medium, xhigh, or high for xhigh. */
bool mr_effort_parse(mr_text name, mr_effort *effort);

#endif
