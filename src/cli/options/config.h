/* The config file. A key is an option's name without the dashes, at the top level for all commands or in a
 * section named after one. */
#ifndef MR_CLI_OPTIONS_CONFIG_H
#define MR_CLI_OPTIONS_CONFIG_H

#include "cli/options/json_file.h"
#include "cli/options/option_table.h"

/* Start from all zeros. */
typedef struct mr_config {
    mr_json_file file;
    json_object *strings; /* owns the strings that the settings point to */
    mr_given given;       /* by flags or by the file */
} mr_config;

/* Reads the file that `settings->config` names, or else the default one if it exists, and sets the options of
 * `command` that are not `given`. The whole file is checked. Free `config` even after a failure. */
moraine_status mr_config_apply(mr_config *config, mr_command_id command, const mr_given *given,
                               mr_settings *settings, moraine_error *error);
void mr_config_free(mr_config *config);

#endif
