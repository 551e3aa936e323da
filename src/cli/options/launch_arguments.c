/* Splits the command line of `launch`, and parses the server's part. */
#include "cli/options/launch_arguments.h"

#include "cli/options/arguments.h"

moraine_status mr_launch_advise(moraine_status status, moraine_error *error) {
    if (status == MORAINE_OK || status == MORAINE_CANCELLED)
        return status;
    const moraine_error cause = *error;
    return mr_fail(error, status, "%s (the agent's own arguments go after --)", cause.message);
}

moraine_status mr_launch_arguments_parse(int count, char **arguments, mr_settings *settings, mr_given *given,
                                         moraine_error *error) {
    if (count > 1 && !strcmp(arguments[0], "--print")) { /* the one flag that may precede the agent */
        char *print = arguments[0];
        arguments[0] = arguments[1];
        arguments[1] = print;
    }
    const bool named = count && arguments[0][0] != '-';
    int end = named;
    while (end < count && strcmp(arguments[end], "--") != 0)
        end++;
    MR_TRY(mr_launch_advise(mr_arguments_parse(MR_COMMAND_LAUNCH | MR_COMMAND_SERVE, end - named,
                                               arguments + named, settings, given, error),
                            error));
    settings->launch = (mr_launch_arguments){.agent = named ? arguments[0] : NULL,
                                             .serve = arguments + named,
                                             .serve_count = (size_t)(end - named),
                                             .agent_arguments = arguments + end + (end < count),
                                             .names_model = settings->model || settings->hf_repo};
    for (const mr_option *o = mr_options; o < mr_options_end && !settings->launch.server_option; o++)
        if (given->options[o - mr_options] && !(o->commands & MR_COMMAND_LAUNCH) &&
            o->kind != MR_VALUE_MODEL && strncmp(o->name, "--hf-", 5) != 0)
            settings->launch.server_option = o->name;
    return MORAINE_OK;
}
