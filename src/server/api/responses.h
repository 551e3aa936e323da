/* Reading a request to OpenAI's Responses API. The server stores no responses. */
#ifndef MR_SERVER_API_RESPONSES_H
#define MR_SERVER_API_RESPONSES_H

#include "server/api/query.h"

void mr_responses_read(mr_query *query);
/* Only `input`. Read the tools first. */
void mr_read_input(mr_query *query);

#endif
