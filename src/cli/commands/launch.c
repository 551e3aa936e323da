/* moraine launch: runs a coding agent against the server, which it starts if need be. */
#include "base/os_program.h"
#include "cli/commands/handler.h"
#include "cli/commands/launch_server.h"

#include <stdlib.h>

/* The agent's requests, which hold the user's code and key, must not go to a proxy for the internet. Programs
 * differ in which spelling of the variable they read. */
static moraine_status bypass_proxy(const mr_client *client, moraine_error *error) {
    const char *lower = getenv("no_proxy"), *others = lower && *lower ? lower : getenv("NO_PROXY");
    const char *host = strchr(client->url, '/') + 2, *end = strrchr(host, ':');
    const size_t bracket = *host == '[';
    mr_buffer list = {0};
    mr_buffer_add(&list, others ? others : "");
    if (!mr_text_is(mr_buffer_text(&list), "*")) {
        mr_buffer_add(&list, list.length ? "," : "");
        mr_buffer_append(&list, (mr_text){host + bracket, (size_t)(end - host) - 2 * bracket});
    }
    mr_buffer_append(&list, (mr_text){"", 1});
    moraine_status status = list.failed ? mr_fail_memory(error, "the environment")
                                        : mr_program_set_variable("no_proxy", list.data, error);
    if (status == MORAINE_OK)
        status = mr_program_set_variable("NO_PROXY", list.data, error);
    mr_buffer_free(&list);
    return status;
}

static moraine_status launch(const mr_agent *agent, const mr_settings *settings, int *exit_status,
                             moraine_error *error) {
    const mr_path program = mr_program_find(agent->name);
    if (!*program.text && !settings->print)
        return mr_fail(error, MORAINE_ERROR_IO, "%s is not installed, or `%s` is not in PATH: run `%s`",
                       agent->title, agent->name, agent->install);
    const mr_client client = mr_client_of(settings);
    mr_agent_server server;
    MR_TRY(mr_launch_server(&client, settings, agent, &server, error));
    char *const *extra = settings->launch.agent_arguments;
    if (settings->print)
        return mr_agent_print(agent, &server, extra, error);
    MR_TRY(bypass_proxy(&client, error));
    return mr_agent_run(agent, &server, program.text, extra, exit_status, error);
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model;
    mr_agent agent;
    int exit_status = EXIT_SUCCESS;
    moraine_status status = mr_agent_open(settings->launch.agent, &agent, error);
    if (status == MORAINE_OK)
        status = launch(&agent, settings, &exit_status, error);
    mr_agent_close(&agent);
    if (status == MORAINE_OK && exit_status != EXIT_SUCCESS)
        exit(exit_status);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (settings->port.given && !settings->port.value)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "launch finds the server by its port, so that cannot be 0");
    mr_agent agent;
    const moraine_status status = mr_agent_open(settings->launch.agent, &agent, error);
    mr_agent_close(&agent);
    return status;
}

const mr_handler mr_launch_handler = {.check = check, .needs_model = mr_needs_no_model, .run = run};
