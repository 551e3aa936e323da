/* moraine bench --url: the standard benchmark's stages, against any OpenAI-compatible server. */
#ifndef MR_CLI_BENCH_REMOTE_REMOTE_H
#define MR_CLI_BENCH_REMOTE_REMOTE_H

#include "cli/options/options.h"

/* Finds wrong usage, with or without --url. */
moraine_status mr_remote_check(const mr_settings *settings, moraine_error *error);
/* Prints the report, even if some requests fail or the user interrupts. */
moraine_status mr_remote_bench(const mr_settings *settings, moraine_error *error);

#endif
