/* Wraps the simulator's driver table to inject the faults of faulty.h. */
#include "selftest/faulty.h"

#include "backend/gpu/kernels/args.h"
#include "base/numbers.h"
#include "device/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct kernel {
    char name[64];
    void *handle;
    bool launched;
} kernel;

static mr_driver real, faulty;
static faults present;
static kernel kernels[256];
static bool capturing, crashed;
static void *latest_graph;

static bool starts(const char *name, const char *start) {
    return start && strncmp(name, start, strlen(start)) == 0;
}

static moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    MR_TRY(real.probe(index, info, error));
    info->kernels_digest = 1;
    snprintf(info->driver, sizeof info->driver, "%s", present.driver ? present.driver : "");
    return MORAINE_OK;
}

static moraine_status open_context(uint32_t index, mr_device_info *info, mr_driver_context **context,
                                   moraine_error *error) {
    if (crashed && present.stays_down)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "the GPU has crashed");
    return real.open(index, info, context, error);
}

static void *find_kernel(mr_driver_context *context, const char *name) {
    void *handle = real.find_kernel(context, name);
    kernel *k = kernels;
    while (k->handle && k->handle != handle)
        k++;
    k->handle = handle;
    snprintf(k->name, sizeof k->name, "%s", name);
    return handle;
}

static mr_result launch(void *stream, void *handle, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                        const void *arguments, size_t argument_bytes) {
    kernel *k = kernels;
    while (k->handle != handle)
        k++;
    k->launched = true;
    if (starts(k->name, present.idle))
        return MR_RESULT_OK;
    if (starts(k->name, present.fatal))
        _Exit(3);
    if (starts(k->name, present.crashing)) {
        crashed = true;
        if (!capturing) /* or else an earlier kernel that is still queued would take the fault */
            real.stream_synchronize(stream);
        mr_sim_fail_launch(1);
    }
    mr_k_combine unanswered;
    if (capturing && present.dead_mailbox && starts(k->name, "moe_combine")) {
        static const mr_k_mailbox silent;
        memcpy(&unanswered, arguments, sizeof unanswered);
        unanswered.mailbox = (uintptr_t)&silent;
        arguments = &unanswered;
    }
    return real.launch(stream, handle, grid, threads, shared_bytes, arguments, argument_bytes);
}

static mr_result capture_begin(void *stream, int mode) {
    capturing = true;
    return real.capture_begin(stream, mode);
}

static mr_result capture_end(void *stream, void **capture) {
    capturing = false;
    return real.capture_end(stream, capture);
}

static mr_result graph_create(void **graph, void *capture, unsigned long long flags) {
    latest_graph = NULL;
    return present.no_graphs ? MR_RESULT_OUT_OF_MEMORY : real.graph_create(graph, capture, flags);
}

static mr_result graph_launch(void *graph, void *stream) {
    const bool again = graph == latest_graph;
    latest_graph = graph;
    return again && present.stale_graphs ? MR_RESULT_OK : real.graph_launch(graph, stream);
}

void faulty_install(const mr_sim_config *config, faults chosen) {
    mr_sim_install(config);
    mr_sim_misplace_tiles(chosen.wrong_tiles);
    const mr_driver *driver = NULL;
    mr_driver_find(0, &driver, &(uint32_t){0}, NULL);
    faulty = real = *driver;
    faulty.probe = probe;
    faulty.open = open_context;
    faulty.find_kernel = find_kernel;
    faulty.launch = launch;
    faulty.capture_begin = capture_begin;
    faulty.capture_end = capture_end;
    faulty.graph_create = graph_create;
    faulty.graph_launch = graph_launch;
    mr_driver_select(&faulty);

    present = chosen;
    crashed = false;
    memset(kernels, 0, sizeof kernels);
}

bool faulty_has_launched(const char *name) {
    for (const kernel *k = kernels; k < kernels + MR_COUNT(kernels) && k->handle; k++)
        if (strcmp(k->name, name) == 0)
            return k->launched;
    return false;
}
