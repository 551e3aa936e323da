/* The table of routes. */
#include "base/numbers.h"
#include "server/internal.h"

static void refuse_vram(mr_http_request *request) {
    mr_http_error_set(&request->error, 501, "not_supported",
                      "the share of VRAM is fixed while the server runs: restart it with --vram");
}

static void refuse_slot(mr_http_request *request) {
    mr_http_error_set(
        &request->error, 501, "not_supported",
        "slots are not saved or restored by request: the prefix cache keeps conversations by itself, "
        "and with --cache-dir across restarts");
}

static void refuse_model_choice(mr_http_request *request) {
    mr_http_error_set(&request->error, 501, "not_supported",
                      "this server has one model: POST /load or /unload");
}

static const mr_route routes[] = {
    {"POST", "/chat/completions", mr_handle_generate, .api = &mr_chat_api},
    {"POST", "/completions", mr_handle_generate, .api = &mr_completions_api},
    {"POST", "/responses", mr_handle_generate, .api = &mr_responses_api},
    {"POST", "/responses/input_tokens", mr_handle_count, .api = &mr_responses_api},
    {"POST", "/messages", mr_handle_generate, .api = &mr_messages_api},
    {"POST", "/messages/count_tokens", mr_handle_count, .api = &mr_messages_api},
    {"POST", "/apply-template", mr_handle_template, .api = &mr_chat_api},
    {"POST", "/tokenize", .handler = mr_handle_tokenize},
    {"POST", "/detokenize", .handler = mr_handle_detokenize},
    {"GET", "/health", mr_handle_health, .needs_no_key = true},
    {"GET", "/models", .handler = mr_handle_models},
    {"POST", "/models/load", .handler = refuse_model_choice}, /* of llama.cpp's router */
    {"POST", "/models/unload", .handler = refuse_model_choice},
    {"GET", "/models/*", .handler = mr_handle_model},
    {"GET", "/props", .handler = mr_handle_props},
    {"GET", "/slots", .handler = mr_handle_slots},
    {"GET", "/status", .handler = mr_handle_status},
    {"GET", "/status/experts", .handler = mr_handle_experts},
    {"GET", "/metrics", .handler = mr_handle_metrics},
    {"GET", "/metrics/prometheus", .handler = mr_handle_llama_metrics},
    {"POST", "/load", mr_handle_load, .controls = true},
    {"POST", "/unload", mr_handle_unload, .controls = true},
    {"POST", "/shutdown", mr_handle_shutdown, .controls = true},
    {"POST", "/vram", .handler = refuse_vram},
    {"POST", "/slots/*", .handler = refuse_slot},
};

const mr_route *mr_route_find(const char *path) {
    mr_text rest = {path, strlen(path)};
    if (mr_text_starts(rest, mr_text_of("/v1/")))
        rest = mr_text_skip(rest, strlen("/v1"));
    while (rest.length && rest.data[rest.length - 1] == '/')
        rest.length--;
    for (const mr_route *route = routes; route < routes + MR_COUNT(routes); route++) {
        mr_text stem = {route->path, strcspn(route->path, "*")};
        if (route->path[stem.length] ? mr_text_starts(rest, stem) : mr_text_equal(rest, stem))
            return route;
    }
    return NULL;
}
