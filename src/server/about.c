/* The routes that describe the server: /health, /models, /props and /slots. */
#include "base/os_process.h"
#include "server/internal.h"

#include <stdlib.h>
#include <time.h>

static bool has_vision(const mr_server_setup *setup) {
    return moraine_model_describe(setup->model)->vision_path;
}

void mr_handle_health(mr_http_request *request) {
    static const char *const names[] = {"loading", "ok", "draining", "ok"};
    const mr_server_setup *setup = &request->server->setup;
    mr_server_status snapshot;
    mr_monitor_status(&request->server->monitor, &snapshot);
    moraine_error cause;
    const char *trouble = mr_health_check(&request->server->health, &cause);
    request->status = mr_takes_requests(&snapshot) && !trouble ? 200 : 503;
    MR_PUT(&request->out, "{'status':?,'service':'moraine','model':?,'loaded':?,'images':?,'api_key':?",
           trouble ? trouble : names[snapshot.state], setup->model_name,
           (bool)(snapshot.loaded && !snapshot.unloaded), has_vision(setup), (bool)setup->api_key);
    if (trouble && !setup->api_key) /* this route needs no key, and the cause may name a file */
        MR_PUT(&request->out, ",'error':?", (const char *)cause.message);
    if (snapshot.loaded)
        MR_PUT(&request->out, ",'max_context':?", snapshot.plan.max_context);
    else
        mr_put_loading(&snapshot, &request->out);
    mr_put(&request->out, "}");
}

/* One entry in the words of OpenAI, Anthropic, vLLM, OpenRouter and llama.cpp together. */
static void put_model(mr_http_request *request, uint32_t context) {
    const mr_server *server = request->server;
    const moraine_model_info *info = moraine_model_describe(server->setup.model);
    char date[32];
    const struct tm parts = mr_utc(server->created);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", &parts);
    mr_buffer *out = &request->out;
    MR_PUT(out, "{'id':?,'object':'model','created':?,'owned_by':'moraine'", server->setup.model_name,
           server->created);
    MR_PUT(out, ",'type':'model','display_name':?,'created_at':?,'lifecycle':'active','max_input_tokens':?",
           server->setup.model_name, date, context);
    MR_PUT(out,
           ",'max_model_len':?,'context_length':?,'meta':{'n_ctx':?,'n_ctx_train':?,'n_vocab':?,'size':?}",
           context, context, context, info->context_length, info->vocabulary, info->file_bytes);
    mr_put(out, ",'status':{'value':'loaded'},'architecture':{'input_modalities':['text'");
    mr_put(out, has_vision(&server->setup) ? ",'image'" : "");
    mr_put(out, "],'output_modalities':['text']}}");
}

void mr_handle_model(mr_http_request *request) {
    mr_server_status snapshot;
    if (mr_require_loaded(request, &snapshot))
        put_model(request, snapshot.plan.max_context);
}

void mr_handle_models(mr_http_request *request) {
    const char *name = request->server->setup.model_name;
    MR_PUT(&request->out, "{'object':'list','has_more':false,'first_id':?,'last_id':?,'data':[", name, name);
    mr_handle_model(request);
    mr_put(&request->out, "]}");
}

void mr_handle_props(mr_http_request *request) {
    mr_server_status snapshot;
    if (!mr_require_loaded(request, &snapshot))
        return;
    const mr_server_setup *setup = &request->server->setup;
    const moraine_model_info *info = moraine_model_describe(setup->model);
    moraine_sampling s = mr_query_sampling(
        &(mr_query){.defaults = &request->server->defaults, .sampling = setup->sampling}, setup->thinking, 0);
    mr_buffer *out = &request->out;
    MR_PUT(
        out,
        "{'default_generation_settings':{'n_ctx':?,'params':{'temperature':?,'top_k':?,'top_p':?,'min_p':?,"
        "'presence_penalty':?,'frequency_penalty':?,'repeat_penalty':?}}",
        snapshot.plan.max_context, s.temperature, s.top_k, s.top_p, s.min_p, s.presence_penalty,
        s.frequency_penalty, s.repetition_penalty);
    MR_PUT(out, ",'total_slots':?,'model_alias':?,'model_path':?,'chat_template':?,'build_info':?",
           snapshot.plan.batch, setup->model_name, info->path ? info->path : "",
           info->chat_template ? info->chat_template : "", "moraine " MORAINE_VERSION);
    mr_put(out, ",'chat_template_caps':{'supports_tools':true,'supports_tool_calls':true,"
                "'supports_parallel_tool_calls':true,'supports_system_role':true,"
                "'supports_preserve_reasoning':true,'supports_string_content':true,"
                "'supports_typed_content':true}");
    MR_PUT(out, ",'modalities':{'vision':?,'audio':false}}", has_vision(setup));
}

void mr_handle_slots(mr_http_request *request) {
    mr_server_status snapshot;
    if (!mr_require_loaded(request, &snapshot))
        return;
    mr_server_load load = mr_engine_thread_load(request->server->engine_thread);
    free(load.tasks);
    mr_put(&request->out, "[");
    for (uint32_t slot = 0; slot < snapshot.plan.batch; slot++)
        MR_PUT(&request->out, ",{'id':?,'n_ctx':?,'is_processing':?}", slot, snapshot.plan.max_context,
               (bool)(slot < load.running));
    mr_put(&request->out, "]");
}
