/* moraine stop: asks the running server to shut down, and waits until it has. */
#include "base/os_process.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/session/client.h"

#define POLL_SECONDS 0.1

/* The server answers until it has finished its requests, saved everything and closed the engine. */
static bool is_draining(const mr_client *client) {
    mr_client_reply reply;
    mr_client_health(client, &reply, NULL);
    const bool draining = reply.status == 503;
    json_object_put(reply.body);
    return draining;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model;
    const mr_client client = mr_client_of(settings);
    mr_client_reply reply;
    moraine_status status = mr_client_health(&client, &reply, error);
    json_object_put(reply.body);
    MR_TRY(status);
    status = mr_client_call(&client, "/shutdown", "{}", &reply, error);
    const int requests = json_object_get_int(json_object_object_get(reply.body, "requests"));
    json_object_put(reply.body);
    MR_TRY(status);
    if (requests)
        mr_console_note("moraine: waiting for %d request%s; a second `moraine stop` cancels %s", requests,
                        requests > 1 ? "s" : "", requests > 1 ? "them" : "it");
    while (is_draining(&client))
        mr_sleep(POLL_SECONDS);
    mr_console_note("moraine: the server at %s has stopped", client.url);
    return MORAINE_OK;
}

const mr_handler mr_stop_handler = {.needs_model = mr_needs_no_model, .run = run};
