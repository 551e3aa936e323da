/* Queries /health, /props, /v1/models and /status, and counts the tokens of two sample prompts. */
#include "cli/bench/remote/target.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"
#include "cli/io/console.h"

#include <math.h>
#include <time.h>

#define BYTES_PER_TOKEN 2.7 /* of the records, whose digits are a token each */

typedef struct probe {
    mr_remote_target *target;
    mr_remote_http *http;
    const char *key;
} probe;

static bool contains(mr_text text, const char *part) {
    return part && *part && mr_text_find(text, part);
}

/* Sets a label unless it is already known. Of a path, only the last part is kept. */
static void set_label(const probe *p, mr_remote_label *label, mr_text text) {
    if (label->text[0])
        return;
    bool secret = contains(text, p->key);
    for (size_t at = text.length ? text.length - 1 : 0; at-- > 0;)
        if (text.data[at] == '/' || text.data[at] == '\\') {
            text = mr_text_skip(text, at + 1);
            break;
        }
    if (secret || contains(text, p->http->host))
        text = mr_text_of("(withheld)");
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        size_t size = mr_utf8_next(mr_text_skip(text, at), &code);
        if (code < ' ' || at + size >= sizeof label->text)
            break;
        memcpy(label->text + at, text.data + at, size);
        at += size;
    }
}

static void set_number(double *number, json_object *root, const char *pointer) {
    double value = mr_remote_number(root, pointer);
    if (isnan(*number) && value > 0)
        *number = value;
}

/* `*reply` is NULL unless the server has the route. */
static moraine_status get(const probe *p, const char *base, const char *path, json_object **reply,
                          moraine_error *error) {
    mr_remote_call call = {.base = base, .path = path};
    moraine_status status = mr_remote_http_run(p->http, &call, 1, error);
    *reply = status == MORAINE_OK && call.status == 200 ? json_object_get(call.reply) : NULL;
    json_object_put(call.reply);
    return status;
}

static moraine_status wait_until_loaded(const probe *p, moraine_error *error) {
    double start = mr_seconds();
    for (bool told = false;; told = true) {
        mr_remote_call call = {.base = p->http->root, .path = "/health"};
        moraine_status status = mr_remote_http_run(p->http, &call, 1, error);
        json_object_put(call.reply);
        MR_TRY(status);
        if (!call.status)
            return mr_fail(error, MORAINE_ERROR_IO,
                           "no answer from %s (%s): start the server, or check --url", p->http->root,
                           call.problem);
        if (call.status != 503 || mr_seconds() - start > MR_REMOTE_TIMEOUT_SECONDS)
            return MORAINE_OK;
        if (!told)
            mr_console_note("Waiting for the server to load its model.");
        mr_sleep(0.5);
    }
}

/* The entry of the named model, or else the first. */
static json_object *choose_model(json_object *list, const char *name) {
    size_t count = mr_json_count(list);
    for (size_t i = 0; name && i < count; i++)
        if (mr_text_is(mr_remote_text(json_object_array_get_idx(list, i), "/id"), name))
            return json_object_array_get_idx(list, i);
    return count == 1 || (count && !name) ? json_object_array_get_idx(list, 0) : NULL;
}

static moraine_status probe_model(const probe *p, const char *name, moraine_error *error) {
    mr_remote_target *t = p->target;
    json_object *reply;
    MR_TRY(get(p, p->http->root, "/props", &reply, error));
    set_number(&t->context, reply, "/default_generation_settings/n_ctx");
    set_label(p, &t->version, mr_remote_text(reply, "/build_info"));
    json_object_put(reply);

    MR_TRY(get(p, p->http->api, "/models", &reply, error));
    json_object *model = choose_model(mr_remote_member(reply, "/data"), name);
    set_number(&t->context, model, "/max_model_len");
    set_number(&t->context, model, "/context_length");
    set_number(&t->context, model, "/meta/n_ctx");
    mr_buffer_append(&t->model_id, name ? mr_text_of(name) : mr_remote_text(model, "/id"));
    json_object_put(reply);
    set_label(p, &t->model, mr_buffer_text(&t->model_id));
    t->params.model = t->model_id.length ? mr_buffer_text(&t->model_id) : mr_text_of("default");
    return t->model_id.failed ? mr_fail_memory(error, "the model's name") : MORAINE_OK;
}

static moraine_status probe_hardware(const probe *p, moraine_error *error) {
    mr_remote_target *t = p->target;
    json_object *reply;
    MR_TRY(get(p, p->http->root, "/status", &reply, error));
    if (json_object_object_get_ex(mr_remote_member(reply, "/device"), "gpu", NULL)) {
        t->hardware_source = "server";
        set_label(p, &t->gpu, mr_remote_text(reply, "/device/gpu"));
        set_label(p, &t->driver, mr_remote_text(reply, "/device/driver"));
        set_number(&t->vram, reply, "/device/vram_total");
    }
    json_object_put(reply);

    if (t->hardware_source || !p->http->loopback)
        return MORAINE_OK;
    moraine_machine *machine = NULL;
    MR_TRY(moraine_machine_describe(&machine, error));
    const moraine_gpu *local = machine->gpu_count ? machine->gpus[0] : NULL;
    if (local && local->vram_total) {
        t->hardware_source = "local";
        t->vram = (double)local->vram_total;
        set_label(p, &t->gpu, mr_text_of(local->name));
        set_label(p, &t->driver, mr_text_of(local->driver));
    }
    moraine_machine_free(machine);
    return MORAINE_OK;
}

/* Has the server count a prompt by asking for one token of its answer. Unlike /tokenize, that works
 * everywhere and includes the chat template. `*tokens` is NaN if the request fails. */
static moraine_status count_tokens(const probe *p, uint32_t records, mr_remote_call *call, double *tokens,
                                   moraine_error *error) {
    mr_remote_target *t = p->target;
    const mr_remote_question question = {
        .task = MR_TASK_REVIEW, .records = records, .max_tokens = 1, .marker = mr_remote_target_marker(t)};
    mr_buffer body = {0};
    mr_remote_write_request(&body, &question, &t->params, false);
    *call =
        (mr_remote_call){.base = p->http->api, .path = "/chat/completions", .body = mr_buffer_text(&body)};
    moraine_status status =
        body.failed ? mr_fail_memory(error, "a request") : mr_remote_http_run(p->http, call, 1, error);
    *tokens = mr_remote_number(call->reply, "/usage/prompt_tokens");
    if (!call->problem[0] && !mr_remote_member(call->reply, "/choices"))
        snprintf(call->problem, sizeof call->problem, "the reply is not a chat completion");
    if (!call->problem[0] && !(*tokens > 0)) {
        t->sizes_guessed = true;
        *tokens = (double)body.length / BYTES_PER_TOKEN;
    }
    json_object_put(call->reply);
    mr_buffer_free(&body);
    return status;
}

static moraine_status probe_sizes(const probe *p, moraine_error *error) {
    mr_remote_target *t = p->target;
    mr_remote_call call;
    MR_TRY(count_tokens(p, 0, &call, &t->short_tokens, error));
    if (mr_remote_refused(&call)) {
        mr_console_note("The server refuses the standard's settings (%s). Trying with OpenAI's alone.",
                        call.problem);
        t->params.plain = true;
        MR_TRY(count_tokens(p, 0, &call, &t->short_tokens, error));
    }
    if (call.problem[0])
        return mr_fail(error, MORAINE_ERROR_IO, "%s/chat/completions gives no answer (%s): check %s",
                       p->http->api, call.problem,
                       call.status == 401 || call.status == 403 ? "--api-key" : "--url and --model-name");
    double tokens;
    MR_TRY(count_tokens(p, MR_REMOTE_RECORD_BLOCK, &call, &tokens, error));
    if (call.problem[0] && !mr_remote_refused(&call))
        return mr_fail(error, MORAINE_ERROR_IO, "the server fails on a short prompt (%s): see its log",
                       call.problem);
    t->record_tokens = (tokens - t->short_tokens) / MR_REMOTE_RECORD_BLOCK;
    return MORAINE_OK;
}

moraine_status mr_remote_target_probe(mr_remote_target *target, mr_remote_http *http, const char *model,
                                      const char *key, moraine_error *error) {
    *target = (mr_remote_target){
        .vram = NAN, .context = NAN, .markers = mr_random_at((uint64_t)time(NULL), mr_process_id())};
    const probe p = {target, http, key};
    MR_TRY(wait_until_loaded(&p, error));
    MR_TRY(probe_model(&p, model, error));
    MR_TRY(probe_hardware(&p, error));
    return probe_sizes(&p, error);
}

void mr_remote_target_free(mr_remote_target *target) {
    mr_buffer_free(&target->model_id);
}

uint64_t mr_remote_target_marker(mr_remote_target *target) {
    return mr_random_at(0, target->markers++);
}

bool mr_remote_refused(const mr_remote_call *call) {
    return call->status == 400 || call->status == 413 || call->status == 422;
}
