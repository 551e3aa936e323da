/* The --control-vector options. */
#ifndef MR_CLI_OPTIONS_CONTROL_VECTORS_H
#define MR_CLI_OPTIONS_CONTROL_VECTORS_H

#include "cli/options/options.h"

/* Whether `list` is a comma-separated list of FILE or, if `scaled`, of FILE:SCALE. */
bool mr_cvec_is_list(const char *list, bool scaled);
/* Gives the model the control vectors that the settings name, if any. */
moraine_status mr_cvec_apply_settings(const mr_settings *settings, moraine_model *model,
                                      moraine_error *error);

#endif
