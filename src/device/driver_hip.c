/* The driver table for AMD GPUs, filled from libamdhip64. */
#include "base/numbers.h"
#include "device/driver_amdgpu.h"
#include "device/hip_api.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAJOR = 10000000, /* steps of the runtime's version */
    MINOR = 100000,
    OLDEST_VERSION = 5 * MAJOR + 7 * MINOR,
    MAX_SHARED_BYTES = 64 << 10,
};

/* For the kernels, and for the queues and staging buffers that the runtime makes only once they are used. */
#define CONTEXT_BYTES (256 * MR_MIB)

/* The targets that port_hip.h serves. cmake/gpu_targets.cmake has the same two lists. */
static const char *const DISCRETE[] = {"gfx1011", "gfx1012", "gfx1030", "gfx1031", "gfx1032", "gfx1034",
                                       "gfx1100", "gfx1101", "gfx1102", "gfx1200", "gfx1201", NULL};
static const char *const INTEGRATED[] = {"gfx1033", "gfx1035", "gfx1036", "gfx1103",
                                         "gfx1150", "gfx1151", "gfx1152", NULL};

typedef struct hip_context {
    int device;
    char bus_id[32];
    mr_modules loaded;
    uint64_t free_before; /* by the runtime's count, before the kernels were loaded */
} hip_context;

static mr_hip hip;
static moraine_error load_failure;

/* ---- The library ---- */

static const char *explain(mr_result result) {
    static _Thread_local char message[192];
    const char *text = hip.error_string(result);
    snprintf(message, sizeof message, "%s (HIP error %d)", text ? text : "unknown error", result);
    return message;
}

static moraine_status check(mr_result result, const char *action, moraine_error *error) {
    return mr_vendor_check(&hip.base, result, action, error);
}

static void load_once(void) {
    mr_hip_load(&hip, &load_failure);
}

/* The library takes long to load, so a machine without the kernel's driver is spared that. */
static moraine_status count_gpus(uint32_t *gpus, moraine_error *error) {
    MR_TRY(mr_amdgpu_check_access(error));
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (load_failure.status != MORAINE_OK)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "%s", load_failure.message);

    int count = 0;
    mr_result result = hip.base.init(0);
    if (result == MR_RESULT_OK)
        result = hip.base.device_count(&count);
    /* Releases differ in how they say that there is none. */
    if (result != MR_hipErrorNoDevice && result != MR_hipErrorInvalidDevice)
        MR_TRY(check(result, "start", error));
    if (count <= 0)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "AMD's HIP runtime (%s) finds no GPU: check rocminfo, ROCR_VISIBLE_DEVICES and "
                       "HIP_VISIBLE_DEVICES. A new GPU needs a new ROCm",
                       hip.path);
    *gpus = (uint32_t)count;
    return MORAINE_OK;
}

/* ---- Probing ---- */

static bool is_among(const char *target, const char *const *targets) {
    while (*targets && strcmp(*targets, target) != 0)
        targets++;
    return *targets != NULL;
}

static moraine_status check_runtime(mr_device_info *info, moraine_error *error) {
    int version = 0;
    MR_TRY(check(hip.base.version(&version), "tell its version", error));
    snprintf(info->driver, sizeof info->driver, "HIP %d.%d", version / MAJOR, version % MAJOR / MINOR);
    snprintf(info->driver_release, sizeof info->driver_release, "%d.%d.%d", version / MAJOR,
             version % MAJOR / MINOR, version % MINOR);
    info->library = hip.path;
    if (version < OLDEST_VERSION)
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "the %s needs HIP 5.7 or later, and %s is %s: install a newer ROCm, or set ROCM_PATH to "
            "its folder",
            info->name, hip.path, info->driver);
    return MORAINE_OK;
}

static moraine_status check_target(const mr_device_info *info, int lanes, moraine_error *error) {
    if (lanes != 32)
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "the %s (%s) runs waves of %d lanes, and Moraine's kernels need 32: use a Radeon RX 5500, "
            "RX 6000 or later, or --devices cpu",
            info->name, info->target, lanes);
    if (!is_among(info->target, DISCRETE) && !is_among(info->target, INTEGRATED))
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "Moraine has no kernels for the %s (%s): use a GPU that docs/hardware.md lists, or "
                       "--devices cpu",
                       info->name, info->target);
    for (const mr_image *image = mr_images; image->target; image++)
        if (strcmp(image->target, info->target) == 0)
            return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_DEVICE,
                   "this build has no kernels for the %s: install the newest clang and lld, and build again "
                   "with MORAINE_GPU_TARGETS=%s",
                   info->name, info->target);
}

/* The runtime allocates from the carve-out only if that is the size which it reports. */
static void describe_shared_memory(mr_device_info *info, const mr_amdgpu_reading *reading) {
    uint64_t gap = MR_MAX(info->vram_total, reading->total) - MR_MIN(info->vram_total, reading->total);
    info->vram_in_ram = gap >= reading->total / 128;
    info->carve_out = reading->total;
    info->shared_limit = reading->shared_limit;
    if (!info->vram_in_ram)
        return;
    if (!info->shared_limit)
        info->shared_limit = info->vram_total;
    info->vram_total = MR_MIN(info->vram_total, info->shared_limit);
    info->vram_free = info->vram_total - MR_MIN(reading->shared_used, info->vram_total);
}

static void read_bus_id(int device, char *id, size_t bytes) {
    if (hip.base.device_bus_id(id, (int)bytes, device) != MR_RESULT_OK)
        id[0] = '\0';
}

static moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    mr_hip_properties properties;
    MR_TRY(check(mr_hip_read_properties(&hip, (int)index, &properties), "describe the GPU", error));
    snprintf(info->name, sizeof info->name, "%.127s", properties.name[0] ? properties.name : "AMD GPU");
    /* Features follow a colon, as in gfx1012:xnack-. The images suit either setting. */
    properties.gcnArchName[strcspn(properties.gcnArchName, ":")] = '\0';
    snprintf(info->target, sizeof info->target, "%.15s", properties.gcnArchName);
    MR_TRY(check_runtime(info, error));
    MR_TRY(check_target(info, *properties.warpSize, error));
    info->vram_total = *properties.totalGlobalMem;
    info->kernels_digest = mr_images_digest(mr_images, info->target);
    info->vram_context = CONTEXT_BYTES;
    info->multiprocessor_shared_bytes = info->shared_bytes =
        (uint32_t)MR_MIN(*properties.sharedMemPerBlock, MAX_SHARED_BYTES);
    info->multiprocessors = (uint32_t)*properties.multiProcessorCount; /* pairs of compute units */
    info->l2_bytes = (uint32_t)*properties.l2CacheSize;

    read_bus_id((int)index, info->bus_id, sizeof info->bus_id);
    mr_amdgpu_reading reading;
    mr_amdgpu_read(info->bus_id, &reading);
    info->registration = reading.registration;
    /* Older runtimes leave the flag unset, and users often pass an integrated GPU off as a discrete one. */
    info->integrated =
        *properties.integrated || !is_among(reading.target[0] ? reading.target : info->target, DISCRETE);

    /* Where the kernel does not say, assume a desktop. */
    info->drives_display = reading.drives_display || !reading.total;
    info->vram_free = reading.total ? MR_MIN(reading.free, info->vram_total)
                                    : info->vram_total - MR_MIN(MR_GIB, info->vram_total / 4);
    if (info->integrated)
        describe_shared_memory(info, &reading);
    return MORAINE_OK;
}

/* ---- Contexts ---- */

static mr_result bind_context(mr_driver_context *opaque) {
    hip_context *context = (hip_context *)opaque;
    return hip.device_bind(context->device);
}

static void close_context(mr_driver_context *opaque) {
    hip_context *context = (hip_context *)opaque;
    mr_modules_unload(&context->loaded, &hip.base);
    free(context);
}

static moraine_status prepare_context(hip_context *context, mr_device_info *info, moraine_error *error) {
    MR_TRY(check(bind_context((mr_driver_context *)context), "open the GPU", error));
    /* A sleeping wait costs more than a layer takes. A runtime that refuses still works. */
    hip.device_flags(MR_hipDeviceScheduleSpin);
    read_bus_id(context->device, context->bus_id, sizeof context->bus_id);

    /* The runtime's figure leaves out what a desktop holds, so it can only lower the probe's. */
    size_t free_bytes = 0, total = 0;
    MR_TRY(check(hip.base.memory_info(&free_bytes, &total), "measure free VRAM", error));
    context->free_before = free_bytes;
    info->vram_free = MR_MIN(info->vram_free, free_bytes);
    return mr_modules_load(&context->loaded, &hip.base, info->target, error);
}

static moraine_status open_context(uint32_t index, mr_device_info *info, mr_driver_context **context,
                                   moraine_error *error) {
    hip_context *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the GPU's bookkeeping");
    made->device = (int)index;
    moraine_status status = prepare_context(made, info, error);
    if (status == MORAINE_OK)
        *context = (mr_driver_context *)made;
    else
        close_context((mr_driver_context *)made);
    return status;
}

/* Without the process's own entry, whatever the GPU has lost since the open counts as this process's. */
static uint64_t vram_used(mr_driver_context *opaque) {
    hip_context *context = (hip_context *)opaque;
    mr_amdgpu_reading reading;
    mr_amdgpu_read(context->bus_id, &reading);
    size_t free_bytes = 0, total = 0;
    if (reading.own || hip.base.memory_info(&free_bytes, &total) != MR_RESULT_OK)
        return reading.own;
    return context->free_before - MR_MIN(free_bytes, context->free_before);
}

/* The runtime's figure leaves out what other programs hold, and the kernel's does not. */
static int64_t vram_available(mr_driver_context *opaque) {
    hip_context *context = (hip_context *)opaque;
    mr_amdgpu_reading reading;
    mr_amdgpu_read(context->bus_id, &reading);
    size_t free_bytes = 0, total = 0;
    if (hip.base.memory_info(&free_bytes, &total) != MR_RESULT_OK)
        return INT64_MAX;
    return (int64_t)(reading.total ? MR_MIN(reading.free, free_bytes) : free_bytes);
}

/* A running kernel sees the host's writes only in coherent memory, which is not HIP's default. */
static mr_result host_alloc(void **host, size_t bytes, unsigned flags) {
    return hip.host_alloc(host, bytes, flags | MR_hipHostMallocCoherent);
}

static bool reserve_aliases(mr_driver_context *opaque, void *host, size_t bytes) {
    hip_context *context = (hip_context *)opaque;
    return mr_hip_reserve_aliases(&hip, context->device, host, bytes);
}

/* ---- Kernels ---- */

static void *find_kernel(mr_driver_context *opaque, const char *name) {
    hip_context *context = (hip_context *)opaque;
    return mr_modules_find(&context->loaded, name);
}

static mr_result launch(void *stream, void *function, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                        const void *arguments, size_t argument_bytes) {
    (void)argument_bytes;
    return mr_vendor_launch(&hip.base, stream, function, grid, threads, shared_bytes, arguments);
}

static mr_hip hip = {.base = {.title = "AMD's HIP runtime",
                              .keeps_code = true,
                              .count = count_gpus,
                              .table = {.probe = probe,
                                        .open = open_context,
                                        .close = close_context,
                                        .bind = bind_context,
                                        .vram_used = vram_used,
                                        .vram_available = vram_available,
                                        .find_kernel = find_kernel,
                                        .launch = launch,
                                        .reserve_aliases = reserve_aliases,
                                        .explain = explain,
                                        .host_alloc = host_alloc}}};

const mr_vendor *mr_vendor_amd(void) {
    return &hip.base;
}
