/* The agents that `launch` can run, and their settings for a server. The table is web/agents.json, which the
 * page's Connect view and docs/clients.md use too. An entry, named after the agent's program, has:
 *
 *   title, api, about, install   for people
 *   tested                       the package that tests/agents runs, if any
 *   min_context, why             the least context that it works with
 *   environment                  variables; an empty one is removed, and an object is written as JSON
 *   arguments                    a list for each flag
 *   file, content, keep_file     a JSON file in the agent's folder, and whether an existing one stays
 *   instructions                 the lines of a system prompt
 *
 * In the strings and member names of environment, arguments and content, {{NAME}} stands for one of the
 * values in launch_agent.c. A string that is nothing else takes that value's type. web/agents.js does the
 * same. */
#ifndef MR_CLI_COMMANDS_LAUNCH_AGENT_H
#define MR_CLI_COMMANDS_LAUNCH_AGENT_H

#include "base/path.h"
#include "json/json.h"

typedef struct mr_agent {
    const char *name, *title, *install, *why;
    uint32_t min_context;
    json_object *entry; /* owns the strings */
} mr_agent;

/* `name` may be NULL, for which the message lists the agents. Close the agent even after a failure. */
moraine_status mr_agent_open(const char *name, mr_agent *agent, moraine_error *error);
void mr_agent_close(mr_agent *agent);

/* What an agent is told about the server. */
typedef struct mr_agent_server {
    const char *url;
    mr_text key; /* empty if the server has none */
    char model[512];
    uint32_t context;
    bool images;
} mr_agent_server;

/* Prints the settings as a shell script, with YOUR_KEY for the key. `extra` are the user's arguments. */
moraine_status mr_agent_print(const mr_agent *agent, const mr_agent_server *server, char *const *extra,
                              moraine_error *error);
/* Writes the agent's file, sets its variables, and runs `program` as mr_program_exec does. */
moraine_status mr_agent_run(const mr_agent *agent, const mr_agent_server *server, const char *program,
                            char *const *extra, int *exit_status, moraine_error *error);

#endif
