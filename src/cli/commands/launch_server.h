/* The server that `launch` connects an agent to. */
#ifndef MR_CLI_COMMANDS_LAUNCH_SERVER_H
#define MR_CLI_COMMANDS_LAUNCH_SERVER_H

#include "cli/commands/launch_agent.h"
#include "cli/session/client.h"

/* Finds the server at the client's address, or starts one in the background, and waits until it is ready.
 * Fails if its context is too small for the agent. With --print, none is started: `*server` is what it would
 * be. */
moraine_status mr_launch_server(const mr_client *client, const mr_settings *settings, const mr_agent *agent,
                                mr_agent_server *server, moraine_error *error);

#endif
