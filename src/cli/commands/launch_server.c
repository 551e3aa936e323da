/* Finds or starts the server for an agent, and waits for it. */
#include "cli/commands/launch_server.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_program.h"
#include "base/os_write.h"
#include "cli/commands/assume.h"
#include "cli/io/console.h"
#include "cli/io/files.h"
#include "cli/io/signals.h"
#include "cli/options/launch_arguments.h"
#include "cli/options/paths.h"
#include "cli/session/models.h"
#include "cli/session/session.h"

#include <inttypes.h>
#include <stdlib.h>

#define POLL_SECONDS 0.1
enum { NOT_OURS = -1 }; /* in place of the watch on a server that we started */

static json_object *member(json_object *object, const char *name) {
    return json_object_object_get(object, name);
}

static const char *string_in(json_object *object, const char *name) {
    const char *text = mr_json_text(member(object, name)).data;
    return text ? text : "";
}

static moraine_status check_context(const mr_agent *agent, const char *whose, uint32_t context,
                                    const char *remedy, moraine_error *error) {
    if (context >= agent->min_context)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_CONTEXT, "%s needs a context of %u tokens, as %s, and %s is %u: %s",
                   agent->title, agent->min_context, agent->why, whose, context, remedy);
}

/* ---- Waiting ---- */

/* Sets `*ready` and describes the server, or shows its progress. */
static moraine_status read_health(json_object *health, int watch, mr_agent_server *server, bool *ready,
                                  moraine_error *error) {
    const char *state = string_in(health, "status");
    json_object *loading = member(health, "loading");
    *ready = !strcmp(state, "ok"); /* also while unloaded */
    if (*ready) {
        snprintf(server->model, sizeof server->model, "%s", string_in(health, "model"));
        server->context = (uint32_t)json_object_get_int(member(health, "max_context"));
        server->images = json_object_get_boolean(member(health, "images"));
        if (!json_object_get_boolean(member(health, "api_key")))
            server->key = (mr_text){0};
    } else if (!strcmp(state, "loading")) {
        if (json_object_get_uint64(member(loading, "total")))
            mr_progress_show(string_in(loading, "stage"), json_object_get_uint64(member(loading, "done")),
                             json_object_get_uint64(member(loading, "total")));
    } else if (watch == NOT_OURS || strcmp(state, "failed") != 0) { /* ours ends, and its log says why */
        return mr_fail(error, MORAINE_ERROR_IO,
                       "the server at %s takes no requests (%s): run `moraine stop`, then launch again",
                       server->url, state);
    }
    return MORAINE_OK;
}

/* If our server ends because another took the port at the same moment, that one is waited for. */
static moraine_status wait_until_ready(const mr_client *client, int watch, mr_agent_server *server,
                                       moraine_error *error) {
    moraine_status status = MORAINE_OK;
    for (bool ready = false; status == MORAINE_OK && !ready;) {
        const bool running = watch != NOT_OURS && !mr_program_has_ended(watch);
        mr_client_reply reply;
        status = mr_client_health(client, &reply, error);
        if (status == MORAINE_OK)
            status = read_health(reply.body, running ? watch : NOT_OURS, server, &ready, error);
        else if (running && !reply.status)
            status = MORAINE_OK;
        else if (reply.absent)
            status = mr_fail(error, MORAINE_ERROR_IO, "the server ended before it was ready");
        json_object_put(reply.body);
        if (mr_interrupted())
            status = mr_fail(error, MORAINE_CANCELLED, "interrupted");
        if (status == MORAINE_OK && !ready)
            mr_sleep(POLL_SECONDS);
    }
    mr_progress_end();
    return status;
}

/* A word that names no model may be the agent's command or prompt, as in `launch codex exec`. */
static moraine_status resolve_model(mr_settings *settings, mr_command_id command, mr_path *path,
                                    moraine_error *error) {
    const moraine_status status = mr_models_resolve(settings, command, path, error);
    return status == MORAINE_ERROR_ARGUMENT && settings->launch.names_model ? mr_launch_advise(status, error)
                                                                            : status;
}

/* ---- A server that runs already ---- */

/* By the name and size of its files, as the server's path may be relative to another folder. */
static moraine_status check_model(const mr_client *client, mr_settings settings, json_object *served,
                                  moraine_error *error) {
    const char *wanted = settings.hf_repo ? settings.hf_repo : settings.model;
    mr_path path;
    moraine_model *model;
    MR_TRY(resolve_model(&settings, MR_COMMAND_LAUNCH, &path, error));
    MR_TRY(moraine_model_open(settings.model, &model, error));
    const moraine_model_info *info = moraine_model_describe(model);
    mr_client_reply props;
    const moraine_status status = mr_client_call(client, "/props", NULL, &props, error);
    const bool same = info->file_bytes == json_object_get_uint64(member(served, "file_bytes")) &&
                      !strcmp(mr_path_name(info->path), mr_path_name(string_in(props.body, "model_path")));
    json_object_put(props.body);
    moraine_model_close(model);
    if (status != MORAINE_OK || same)
        return status;
    return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                   "the server at %s runs another model (%s): leave out %s, or run `moraine stop` first",
                   client->url, string_in(served, "name"), wanted);
}

static moraine_status join(const mr_client *client, const mr_settings *settings, mr_agent_server *server,
                           moraine_error *error) {
    MR_TRY(wait_until_ready(client, NOT_OURS, server, error));
    mr_client_reply reply;
    moraine_status status = mr_client_call(client, "/status", NULL, &reply, error); /* which tries the key */
    if (status == MORAINE_OK && settings->launch.names_model)
        status = check_model(client, *settings, member(reply.body, "model"), error);
    json_object_put(reply.body);
    MR_TRY(status);
    if (settings->launch.server_option)
        mr_console_note("moraine: the server at %s runs already, and keeps its options: for %s to apply, run "
                        "`moraine stop` first",
                        client->url, settings->launch.server_option);
    return MORAINE_OK;
}

/* ---- A new server ---- */

/* Describes the server that the settings would start. A default context is raised to the agent's minimum. */
static moraine_status plan_server(const moraine_model *model, const mr_settings *settings,
                                  const mr_agent *agent, mr_agent_server *server, moraine_error *error) {
    const moraine_model_info *info = moraine_model_describe(model);
    snprintf(server->model, sizeof server->model, "%s",
             settings->model_name ? settings->model_name : info->name);
    server->images = info->vision_path;
    server->context = (uint32_t)settings->max_context.value;
    MR_TRY(check_context(agent, "the model's", info->context_length, "choose another model or agent", error));
    if (settings->max_context.given)
        return check_context(agent, "--max-context", server->context, "raise it, or leave it out", error);
    moraine_plan *plan = NULL;
    const moraine_status status = mr_assume_plan(model, settings, false, &plan, error);
    if (status == MORAINE_OK)
        server->context = plan->max_context;
    moraine_plan_free(plan);
    return status;
}

/* The server's own messages, without its progress. */
static void show_log(const char *path) {
    mr_buffer log = {0};
    if (mr_input_read_bytes(path, &log, &(moraine_error){0}) == MORAINE_OK)
        for (const char *line = log.data; line && *line; line += strspn(line, "\n")) {
            const int length = (int)strcspn(line, "\n");
            if (mr_text_starts(mr_text_of(line), mr_text_of("moraine: ")))
                mr_console_note("%.*s", length, line);
            line += length;
        }
    mr_buffer_free(&log);
}

/* Runs `serve` with launch's arguments, and with what launch's section of the config file may have set. */
static moraine_status detach(const mr_settings *settings, uint32_t raised_context, const char *log,
                             int *watch, moraine_error *error) {
    const mr_launch_arguments *given = &settings->launch;
    if (settings->api_key && !settings->api_key_is_list && !settings->no_api_key)
        MR_TRY(mr_program_set_variable("MORAINE_API_KEY", settings->api_key, error));
    char port[32], context[32];
    snprintf(port, sizeof port, "--port=%" PRIu64, settings->port.value);
    snprintf(context, sizeof context, "--max-context=%u", raised_context);
    const mr_path self = mr_program_self();
    const char **arguments = calloc(given->serve_count + 8, sizeof *arguments), **next = arguments;
    if (!arguments)
        return mr_fail_memory(error, "the server's arguments");
    *next++ = self.text;
    *next++ = "serve";
    for (size_t i = 0; i < given->serve_count; i++)
        *next++ = given->serve[i];
    if (settings->host) {
        *next++ = "--host";
        *next++ = settings->host;
    }
    if (settings->port.given)
        *next++ = port;
    if (!settings->idle_unload.given) /* nobody sees this server, so it is easily forgotten */
        *next++ = "--idle-unload=30m";
    if (raised_context)
        *next = context;
    const moraine_status status = mr_program_detach(arguments, log, watch, error);
    free(arguments);
    return status;
}

static moraine_status start(const mr_client *client, const mr_settings *settings, const mr_agent *agent,
                            mr_agent_server *server, moraine_error *error) {
    mr_settings resolved = *settings;
    mr_path path;
    moraine_model *model;
    MR_TRY(resolve_model(&resolved, settings->print ? MR_COMMAND_LAUNCH : MR_COMMAND_SERVE, &path, error));
    MR_TRY(mr_session_open_model(&resolved, MR_COMMAND_SERVE, &model, error));
    moraine_status status = plan_server(model, &resolved, agent, server, error);
    moraine_model_close(model);
    MR_TRY(status);
    const uint32_t raised_context = server->context < agent->min_context ? agent->min_context : 0;
    server->context = MR_MAX(server->context, agent->min_context);
    if (!resolved.model)
        mr_console_note("moraine: no model is named, so this is pico, the test model, which cannot code. "
                        "`moraine list` shows the others");
    if (settings->print) {
        mr_console_note(
            "moraine: no server runs at %s; these settings are for the one that launch would start",
            client->url);
        return MORAINE_OK;
    }

    const char *state = mr_user_path(MR_USER_STATE);
    if (!state)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "there is no folder for the server's log: set HOME or MORAINE_HOME");
    const mr_path log = mr_path_of("%s/launch/serve-%s.log", state, strrchr(client->url, ':') + 1);
    int watch;
    MR_TRY(mr_file_replace(log.text, "", 0, error));
    MR_TRY(detach(settings, raised_context, log.text, &watch, error));
    mr_console_note("moraine: starting a server, which runs until `moraine stop`. Its log is %s", log.text);
    status = wait_until_ready(client, watch, server, error);
    mr_descriptor_close(watch);
    show_log(log.text);
    return status;
}

moraine_status mr_launch_server(const mr_client *client, const mr_settings *settings, const mr_agent *agent,
                                mr_agent_server *server, moraine_error *error) {
    *server = (mr_agent_server){.url = client->url, .key = client->key};
    mr_client_reply reply;
    const moraine_status status = mr_client_health(client, &reply, error);
    json_object_put(reply.body);
    if (status != MORAINE_OK && !reply.absent)
        return status;
    MR_TRY(reply.absent ? start(client, settings, agent, server, error)
                        : join(client, settings, server, error));
    char remedy[128];
    snprintf(remedy, sizeof remedy, "run `moraine stop`, then launch again with --max-context %u or more",
             agent->min_context);
    return check_context(agent, "the server's", server->context, remedy, error);
}
