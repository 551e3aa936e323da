/* moraine bench, on a model in this process or, with --url, on a server. */
#ifndef MR_CLI_BENCH_BENCH_H
#define MR_CLI_BENCH_BENCH_H

#include "cli/commands/handler.h"

extern const mr_handler mr_bench_handler;

#endif
