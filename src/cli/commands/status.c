/* moraine status: prints the running server's /status. */
#include "base/numbers.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/session/client.h"

#include <json-c/json_pointer.h>
#include <stdarg.h>

/* `path` is a JSON pointer. NULL if the value is missing or null. */
static json_object *find(json_object *status, const char *path) {
    json_object *value = NULL;
    return json_pointer_get(status, path, &value) ? NULL : value;
}

static const char *text_at(json_object *status, const char *path, const char *otherwise) {
    const mr_text text = mr_json_text(find(status, path));
    return text.data ? text.data : otherwise;
}

static unsigned long long count_at(json_object *status, const char *path) {
    return json_object_get_uint64(find(status, path));
}

__attribute__((format(printf, 2, 3))) static void print_row(const char *label, const char *format, ...) {
    char value[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    printf("%-14s", label);
    mr_console_write(stdout, mr_text_of(value));
    putchar('\n');
}

static void print_status(const mr_client *client, json_object *status) {
    const unsigned long long minutes = count_at(status, "/uptime_s") / 60;
    print_row("Server", "%s, version %s, up %llu h %llu min", client->url, text_at(status, "/version", "?"),
              minutes / 60, minutes % 60);
    print_row("State", "%s", text_at(status, "/state", "?"));
    if (*text_at(status, "/loading/stage", ""))
        print_row("Loading", "%s, %.0f%%", text_at(status, "/loading/stage", ""),
                  100.0 * (double)count_at(status, "/loading/done") /
                      (double)MR_MAX(count_at(status, "/loading/total"), 1));
    print_row("Model", "%s", text_at(status, "/model/name", "?"));
    if (!find(status, "/plan"))
        return;
    print_row("Device", "%s", text_at(status, "/device/gpu", "CPU"));
    if (find(status, "/device/gpu"))
        print_row(
            "VRAM", "%s",
            mr_format_size(count_at(status, "/memory/vram/driver") + count_at(status, "/memory/vram/dense") +
                           count_at(status, "/memory/vram/work") + count_at(status, "/memory/vram/experts") +
                           count_at(status, "/memory/vram/sequences"))
                .text);
    print_row("Context", "%llu tokens", count_at(status, "/plan/max_context"));
    print_row("Requests", "%llu running, %llu waiting, %llu ended", count_at(status, "/running"),
              count_at(status, "/waiting"), count_at(status, "/totals/requests"));
    print_row("Conversations", "%llu in the prefix cache", count_at(status, "/cache/conversations"));
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model;
    const mr_client client = mr_client_of(settings);
    mr_client_reply reply;
    moraine_status status = mr_client_health(&client, &reply, error);
    json_object_put(reply.body);
    MR_TRY(status);
    status = mr_client_call(&client, "/status", NULL, &reply, error);
    if (status == MORAINE_OK && settings->json) {
        mr_buffer json = {0};
        MR_PUT(&json, "?", reply.body);
        status = mr_console_print_json(&json, error);
    } else if (status == MORAINE_OK) {
        print_status(&client, reply.body);
    }
    json_object_put(reply.body);
    return status;
}

const mr_handler mr_status_handler = {.needs_model = mr_needs_no_model, .run = run};
