/* Requests, from a route's handler to the last byte of its reply. A script takes the model's place. */
#include "base/base64.h"
#include "chat/document.h"
#include "picture/format.h"
#include "play.h"
#include "server/access.h"
#include "server/internal.h"
#include "server/web_page.h"
#include "json/json.h"

#include <math.h>

static mr_server server;
static mr_text script;

/* ---- In place of the engine. The linker gives these their names. ---- */

bool submit(mr_engine_thread *thread, mr_task *task,
            mr_http_error *http_error) __asm__("__wrap_mr_engine_thread_submit");
moraine_status start(moraine_engine *engine, const moraine_request *request, moraine_job **job,
                     moraine_error *error) __asm__("__wrap_moraine_job_start");
moraine_status really_start(moraine_engine *engine, const moraine_request *request, moraine_job **job,
                            moraine_error *error) __asm__("__real_moraine_job_start");
void suspend(moraine_job *job, bool suspended) __asm__("__wrap_moraine_job_suspend");
void really_suspend(moraine_job *job, bool suspended) __asm__("__real_moraine_job_suspend");

moraine_status start(moraine_engine *engine, const moraine_request *request, moraine_job **job,
                     moraine_error *error) {
    if (engine)
        return really_start(engine, request, job, error);
    static const float logits[4096] = {1, 2, 3};
    const moraine_sampling *s = request->sampling;
    require(request->prompt_count && s->temperature >= 0 && s->top_p <= 1 && s->repetition_penalty > 0);
    request->progress(request->user, request->prompt_count, request->prompt_count);
    player p = {.script = script, .cuts = 1, .ad_lib = 3};
    const mr_outcome *outcome = mr_turn_outcome(((mr_task *)request->user)->turn);
    for (bool going = true;
         going && outcome->ending == MR_ENDING_CUT && (!request->max_new || p.said < request->max_new);) {
        const moraine_token token = next_token(&p, request->allowed ? request->allowed(request->user) : NULL);
        if (request->on_logits)
            request->on_logits(request->user, logits);
        going = token >= 0 && request->on_token(request->user, token);
        mr_task *task = request->user;
        if (task->masking == MR_MASK_DUE) { /* in place of the masker */
            task->mask = mr_turn_allowed(task->turn);
            task->masking = MR_MASK_READY;
        }
    }
    return MORAINE_OK;
}

void suspend(moraine_job *job, bool suspended) {
    if (job)
        really_suspend(job, suspended);
}

bool submit(mr_engine_thread *thread, mr_task *task, mr_http_error *http_error) {
    (void)thread, (void)http_error;
    const moraine_request *request = &task->request;
    if (strcmp(task->api, mr_completions_api.name) != 0)
        check_prompt(request->prompt, request->prompt_count, request->picture_count);
    require_ok(mr_task_start(task, NULL, &error));
    mr_task_finish(task, &(moraine_result){.finish = MORAINE_FINISH_LENGTH,
                                           .prompt_tokens = request->prompt_count,
                                           .known_tokens = request->prompt_count / 2,
                                           .generated_tokens = task->generated});
    return true;
}

/* ---- Routes ---- */

static void set_up(void) {
    if (server.vocab)
        return;
    server.setup = (mr_server_setup){
        .model = pico(), .model_name = "pico", .host = "127.0.0.1", .keep_alive_seconds = 100};
    server.defaults = (mr_api_defaults){.model = pico(),
                                        .model_name = "pico",
                                        .thinking = true,
                                        .effort = MR_EFFORT_MEDIUM,
                                        .sampling = {NAN, NAN, NAN, NAN, NAN, NAN, NAN}};
    mr_connections_init(&server.connections, 1, &server.log);
    mr_slices_init(&server.slices, 1);
    server.vocab = (mr_vocab_trie *)pico_vocab();
    require_ok(mr_monitor_init(&server.monitor, pico(), &error));
    mr_monitor_ready(&server.monitor,
                     &(moraine_plan){.cpu_kernels = "none", .max_context = 4096, .batch = 1});
}

static void check_json(mr_text text) {
    require(mr_json_validate(text, 256).type == MR_JSON_OBJECT);
}

/* No text of the client's or the model's breaks out of an event. */
static void check_stream(mr_text events) {
    require(events.length > 2 && mr_text_is(mr_text_skip(events, events.length - 2), "\n\n"));
    while (events.length) {
        const mr_text line = take_until(&events, '\n');
        require(!memchr(line.data, '\r', line.length));
        if (!mr_text_starts(line, mr_text_of("data: ")))
            require(!line.length || line.data[0] == ':' || mr_text_starts(line, mr_text_of("event: ")));
        else if (!mr_text_is(line, "data: [DONE]"))
            check_json(mr_text_skip(line, strlen("data: ")));
    }
}

static void check_error(const mr_http_error *http_error) {
    require(http_error->status / 100 == 4 && http_error->message[0]);
    for (int anthropic = 0; anthropic < 2; anthropic++) {
        mr_buffer out = {0};
        (anthropic ? mr_http_error_put_anthropic : mr_http_error_put_openai)(http_error, &out);
        check_json(mr_buffer_text(&out));
        mr_buffer_free(&out);
    }
}

static void send_request(const char *path, mr_text body) {
    const mr_route *route = mr_route_find(path);
    char *copy = exact_copy(body);
    mr_supervision supervision = {.connections = &server.connections,
                                  .connection = &(mr_connection){.socket = -1},
                                  .slices = &server.slices};
    mr_http_request v = {.server = &server,
                         .supervision = &supervision,
                         .api = route->api,
                         .socket = -1,
                         .body = {copy, body.length},
                         .accept = ""};
    route->handler(&v);
    free(copy);
    while (v.stream && mr_generation_next(v.stream, &v.out))
        continue;
    mr_supervision_end(&supervision);
    if (v.error.status)
        check_error(&v.error);
    else
        (v.stream ? check_stream : check_json)(mr_buffer_text(&v.out));
    mr_generation_free(v.stream);
    mr_buffer_free(&v.out);
}

/* A letter for the route; then bodies and scripts in turn, which share the server's token memo. */
static void post(mr_text input) {
    static const char *const paths[] = {"/v1/chat/completions",
                                        "/v1/completions",
                                        "/v1/responses",
                                        "/v1/messages",
                                        "/v1/responses/input_tokens",
                                        "/v1/messages/count_tokens",
                                        "/apply-template",
                                        "/tokenize",
                                        "/detokenize"};
    const char *path = paths[(uint8_t)(take_byte(&input) - 'a') % MR_COUNT(paths)];
    set_up();
    mr_log_init(&server.log);
    require_ok(mr_token_memo_new(4096, &server.memo, &error));
    for (int i = 0; i < 3 && input.length; i++) {
        const mr_text body = take_until(&input, 0);
        script = take_until(&input, 0);
        send_request(path, body);
    }
    mr_token_memo_free(server.memo);
    mr_log_free(&server.log);
}

/* A path, Host, Origin, Authorization and x-api-key. */
static void headers(mr_text input) {
    char *fields[5];
    for (size_t i = 0; i < MR_COUNT(fields); i++)
        fields[i] = i == 0 || input.length ? string_of(take_until(&input, 0)) : NULL;
    mr_web_file file;
    if (!mr_route_find(fields[0]) && mr_web_file_find(mr_text_of(fields[0]), &file))
        require(file.body.length && !strstr(fields[0], ".."));
    const mr_caller caller = {fields[1], fields[2], fields[3], fields[4]};
    for (int keyed = 0; keyed < 2; keyed++) {
        const mr_server_setup setup = {.host = "127.0.0.1",
                                       .api_key = keyed ? "sesame" : NULL,
                                       .allowed_hosts = "pc.example",
                                       .cors_origins = "http://page.example/"};
        mr_http_error http_error = {0};
        mr_access_check(&setup, &caller, true, &http_error);
        if (http_error.status)
            check_error(&http_error);
        else if (keyed)
            require((fields[3] && strstr(fields[3], "sesame")) ||
                    (fields[4] && !strcmp(fields[4], "sesame")));
    }
    for (size_t i = 0; i < MR_COUNT(fields); i++)
        free(fields[i]);
}

/* What `moraine tokenize --chat` reads. */
static void document(mr_text input) {
    json_object *root;
    mr_document *read = NULL;
    mr_prompt prompt;
    moraine_error error = {0};
    if (accepted(mr_json_parse(input, "the chat", &root, &error), &error) &&
        accepted(mr_document_read(root, &read, &error), &error)) {
        if (accepted(mr_prompt_make(pico(), NULL, mr_document_chat(read), &prompt, &error), &error))
            check_prompt(prompt.tokens.ids, prompt.tokens.count, 0);
        mr_prompt_free(&prompt);
        mr_document_free(read);
    }
    json_object_put(root);
}

/* ---- Pictures ---- */

static void mend_png_checksums(uint8_t *bytes, size_t size) {
    for (size_t at = 8, length;
         at + 12 <= size && (length = mr_read_number(bytes + at, 4, true)) <= size - at - 12;
         at += length + 12) {
        uint32_t sum = UINT32_MAX;
        for (size_t bit = 0; bit < 8 * (length + 4); bit++)
            sum = sum >> 1 ^ ((sum ^ bytes[at + 4 + bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
        sum = __builtin_bswap32(~sum);
        memcpy(bytes + at + 8 + length, &sum, 4);
    }
}

static void send_inline(mr_text file) {
    mr_buffer body = {0}, decoded = {0};
    mr_buffer_add(
        &body, "d{\"messages\":[{\"role\":\"user\",\"content\":[{\"type\":\"image\",\"source\":{\"data\":\"");
    const size_t start = body.length;
    mr_base64_encode(file, &body);
    require(mr_base64_decode(mr_text_skip(mr_buffer_text(&body), start), &decoded) &&
            mr_text_equal(mr_buffer_text(&decoded), file));
    mr_buffer_add(&body, "\"}}]}]}");
    post(mr_buffer_text(&body));
    mr_buffer_free(&body);
    mr_buffer_free(&decoded);
}

static void picture(mr_text input) {
    uint8_t *bytes = exact_copy(input), rgb[5 * 3 * 3];
    if (mr_text_starts(input, mr_text_of("\x89PNG")))
        mend_png_checksums(bytes, input.length);
    mr_picture_file file;
    moraine_error error = {0};
    if (accepted(mr_picture_inspect(bytes, input.length, &file, &error), &error)) {
        const mr_extent grid = mr_picture_grid(mr_picture_extent(&file), 32, 64, 1024);
        require(grid.width && grid.height && grid.width * grid.height <= 1024 && file.orientation - 1 < 8);
        if (file.width * file.height <= 4096) { /* more would only be slower */
            const bool sound = accepted(mr_picture_try(&file, &error), &error);
            require(sound == accepted(mr_picture_render(&file, (mr_extent){5, 3}, rgb, &error), &error));
            send_inline((mr_text){(const char *)bytes, input.length});
        }
    }
    free(bytes);
}

static void exif(mr_text input) {
    mr_picture_file file = {.orientation = 1};
    mr_read_exif(&file, (const uint8_t *)input.data, input.length);
    require(file.orientation - 1 < 8);
}

const fuzz_target request_target = {"request", {post, headers, document, picture, exif}, .mutations = 2000};
