/* Why the routes of OpenAI, Anthropic, llama.cpp, vLLM and Ollama that this server lacks are not here. */
#include "server/absent_routes.h"

#include "base/numbers.h"
#include "base/text.h"

#define WRONG_BASE "check the client's base URL"

/* The first that matches counts. */
static const struct {
    const char *starts[10]; /* without /v1 */
    const char *advice;
} absent[] = {
    {{"/api/v1/chat/completions", "/api/chat/completions", "/api/v1/messages", "/api/v1/responses",
      "/chat/completions/chat/", "/chat/completions/v1/"},
     WRONG_BASE},
    {{"/embedding", "/api/embed", "/rerank", "/v2/rerank", "/score", "/pooling", "/classify"},
     "this server only generates text, so run a model for embeddings or reranking in another"},
    {{"/api/"},
     "this server does not have Ollama's API or LM Studio's, so choose the client's OpenAI-compatible "
     "provider"},
    {{"/audio/", "/images/", "/videos", "/realtime", "/moderations"},
     "this server only generates text, so use another for that"},
    {{"/files", "/uploads", "/batches", "/messages/batches", "/vector_stores", "/conversations",
      "/assistants", "/threads", "/responses/", "/chat/completions/"},
     "this server stores nothing for later, so send the whole conversation with each request"},
    {{"/completion", "/complete", "/infill", "/generate"}, "send a raw prompt to /v1/completions"},
    {{"/lora-adapters", "/load_lora_adapter", "/fine_tuning/"},
     "this server runs one model as it is, so merge an adapter into its file"},
};

const char *mr_absent_route_advice(const char *path) {
    mr_text rest = mr_text_of(path);
    if (mr_text_starts(rest, mr_text_of("/v1/")))
        rest = mr_text_skip(rest, strlen("/v1"));
    for (size_t i = 0; i < MR_COUNT(absent); i++)
        for (size_t s = 0; s < MR_COUNT(absent[i].starts) && absent[i].starts[s]; s++)
            if (mr_text_starts(rest, mr_text_of(absent[i].starts[s])))
                return absent[i].advice;
    return WRONG_BASE;
}
