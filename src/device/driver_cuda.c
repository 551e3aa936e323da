/* The driver table for NVIDIA GPUs, filled from libcuda. */
#include "base/numbers.h"
#include "base/os_library.h"
#include "device/cuda_api.h"
#include "device/libraries.h"
#include "device/nvml.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* What sm_86, sm_89 and sm_120 offer. Larger GPUs get no more, so that all run the same kernel shapes. */
enum { MAX_SHARED_BYTES = 99 << 10 };
/* Dependent launch needs kernels that were compiled to wait, and a driver that captures it into graphs. */
enum { DEPENDENT_LAUNCH_CAPABILITY = 90, DEPENDENT_LAUNCH_DRIVER = 12030 };

typedef struct cuda_gpu {
    int device;
    char bus_id[32];
    const mr_image *image; /* the first of those that suit it */
} cuda_gpu;

typedef struct cuda_context {
    cuda_gpu gpu;
    void *handle;
    void *green; /* if set, `handle` is its context, and not the primary one */
    mr_modules loaded;
    bool listed; /* the management library reports this process, as `pid` */
    unsigned pid;
    uint64_t cost, free_at_open;
} cuda_context;

static mr_cuda cuda;
static moraine_error load_failure;
static bool has_green_contexts;

/* ---- The library ---- */

static const char *explain(mr_result result) {
    static _Thread_local char message[192];
    const char *text = NULL;
    cuda.error_string(result, &text);
    snprintf(message, sizeof message, "%s (CUDA error %d)", text ? text : "unknown error", result);
    return message;
}

static moraine_status check(mr_result result, const char *action, moraine_error *error) {
    return mr_vendor_check(&cuda.base, result, action, error);
}

static moraine_status load_symbols(moraine_error *error) {
    void *library = mr_library_open(mr_cuda_library_name);
    if (!library)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "no NVIDIA driver is installed (%s)",
                       mr_library_failure());

#define SYMBOL(member, name) {#name, offsetof(mr_cuda, member)},
    static const mr_symbol symbols[] = {MR_CUDA_SYMBOLS(SYMBOL)};
    const char *missing = mr_symbols_find(library, symbols, MR_COUNT(symbols), &cuda);
    if (missing)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "the NVIDIA driver is too old (it lacks %s): update it",
                       missing);
    mr_symbols_find(library, &(mr_symbol){"cuLaunchKernelEx", offsetof(mr_cuda, launch_with)}, 1, &cuda);
    static const mr_symbol green[] = {MR_CUDA_GREEN_SYMBOLS(SYMBOL)};
    has_green_contexts = !mr_symbols_find(library, green, MR_COUNT(green), &cuda);
    return MORAINE_OK;
}

static void load_once(void) {
    load_symbols(&load_failure);
}

static moraine_status count_gpus(uint32_t *gpus, moraine_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (load_failure.status != MORAINE_OK)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "%s", load_failure.message);

    mr_result result = cuda.base.init(0);
    int count = 0;
    if (result == MR_RESULT_OK)
        MR_TRY(check(cuda.base.device_count(&count), "count the GPUs", error));
    *gpus = (uint32_t)count;
    switch (result == MR_RESULT_OK && !count ? MR_CUDA_ERROR_NO_DEVICE : result) {
    case MR_CUDA_ERROR_STUB_LIBRARY:
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "no NVIDIA driver is installed (libcuda.so.1 is only the CUDA toolkit's stub)");
    case MR_CUDA_ERROR_NO_DEVICE:
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES");
    case MR_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "the NVIDIA driver's library and kernel module differ in version, as they do after an "
                       "update: restart the computer");
    default:
        return check(result, "start", error);
    }
}

/* ---- Probing ---- */

static int attribute(const cuda_gpu *gpu, int which) {
    int value = 0;
    cuda.device_attribute(&value, which, gpu->device);
    return value;
}

static moraine_status find_gpu(uint32_t index, cuda_gpu *gpu, mr_device_info *info, moraine_error *error) {
    const char *action = "describe the GPU";
    size_t total = 0;
    int version = 0;
    MR_TRY(check(cuda.base.version(&version), action, error));
    snprintf(info->driver, sizeof info->driver, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    info->library = mr_cuda_library_name;
    MR_TRY(check(cuda.device_get(&gpu->device, (int)index), action, error));
    MR_TRY(check(cuda.device_name(info->name, sizeof info->name, gpu->device), action, error));
    MR_TRY(check(cuda.device_memory(&total, gpu->device), action, error));
    info->vram_total = total;
    if (cuda.base.device_bus_id(gpu->bus_id, sizeof gpu->bus_id, gpu->device) != MR_RESULT_OK)
        gpu->bus_id[0] = '\0';
    snprintf(info->bus_id, sizeof info->bus_id, "%s", gpu->bus_id);

    int capability = 10 * attribute(gpu, MR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                     attribute(gpu, MR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    MR_TRY(mr_image_choose(mr_images, info->name, capability, version, &gpu->image, error));
    snprintf(info->target, sizeof info->target, "%s", gpu->image->target);
    info->kernels_digest = mr_images_digest(mr_images, info->target);
    info->dependent_launch = cuda.launch_with && version >= DEPENDENT_LAUNCH_DRIVER &&
                             gpu->image->capability >= DEPENDENT_LAUNCH_CAPABILITY;
    return MORAINE_OK;
}

/* A context holds the driver's own buffers and a stack of 1 KiB for every thread that the GPU can run. */
static uint64_t estimate_context(const cuda_gpu *gpu, uint32_t multiprocessors) {
    uint64_t threads = (uint64_t)attribute(gpu, MR_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    return 224 * MR_MIB + threads * multiprocessors * 1536;
}

static moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    cuda_gpu gpu;
    MR_TRY(find_gpu(index, &gpu, info, error));
    int shared_bytes = attribute(&gpu, MR_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    info->shared_bytes = (uint32_t)MR_MIN(shared_bytes, MAX_SHARED_BYTES);
    info->multiprocessor_shared_bytes =
        (uint32_t)attribute(&gpu, MR_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    info->multiprocessors = (uint32_t)attribute(&gpu, MR_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info->divisible = has_green_contexts;
    info->l2_bytes = (uint32_t)attribute(&gpu, MR_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    info->vram_context = estimate_context(&gpu, info->multiprocessors);

    mr_nvml_reading reading;
    mr_nvml_read(gpu.bus_id, &reading);
    snprintf(info->driver_release, sizeof info->driver_release, "%.31s", reading.release);
    /* Only a GPU that serves a desktop has a watchdog. */
    info->drives_display =
        reading.drives_display || attribute(&gpu, MR_CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT);
    uint64_t desktop = info->drives_display ? MR_MIN(MR_GIB, info->vram_total / 4) : 0;
    info->vram_free =
        reading.knows_free ? MR_MIN(reading.free, info->vram_total) : info->vram_total - desktop;
    return MORAINE_OK;
}

/* ---- Contexts ---- */

/* Raises `*stack_bytes` to what the kernel needs. */
static moraine_status set_up_kernel(const mr_loaded_kernel *kernel, uint32_t shared_bytes, int *stack_bytes,
                                    moraine_error *error) {
    char action[160];
    snprintf(action, sizeof action, "load kernel %s", kernel->name);
    void *function = kernel->function;
    int fixed = 0, local = 0;
    MR_TRY(check(cuda.function_get(&fixed, MR_CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), action, error));
    MR_TRY(check(cuda.function_get(&local, MR_CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function), action, error));
    *stack_bytes = MR_MAX(*stack_bytes, local);
    MR_TRY(check(cuda.function_set(function, MR_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   (int)shared_bytes - fixed),
                 action, error));
    /* With one split between shared memory and cache, a multiprocessor never drains to change it. */
    return check(cuda.function_set(function, MR_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                   MR_CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
                 action, error);
}

static moraine_status load_images(cuda_context *context, uint32_t shared_bytes, moraine_error *error) {
    MR_TRY(mr_modules_load(&context->loaded, &cuda.base, context->gpu.image->target, error));
    int stack_bytes = 0;
    for (size_t i = 0; i < context->loaded.kernel_count; i++)
        MR_TRY(set_up_kernel(&context->loaded.kernels[i], shared_bytes, &stack_bytes, error));
    /* Stacks of just the size that the kernels need free up to 260 MiB, and do not grow at a launch. A driver
     * that refuses keeps its default, which works too. */
    cuda.context_limit(MR_CU_LIMIT_STACK_SIZE, (size_t)stack_bytes);
    return MORAINE_OK;
}

/* Finds the context's cost from the best source there is: the process's own entry, the fall in free memory,
 * or else the probe's estimate, within all that is in use. */
static moraine_status measure_context(cuda_context *context, const mr_nvml_reading *before,
                                      mr_device_info *info, moraine_error *error) {
    size_t free_bytes = 0, total = 0;
    MR_TRY(check(cuda.base.memory_info(&free_bytes, &total), "measure free VRAM", error));
    mr_nvml_reading after;
    mr_nvml_read(context->gpu.bus_id, &after);

    uint64_t own = 0;
    if (mr_nvml_identify(before, &after, &context->pid))
        own = mr_nvml_process_bytes(&after, context->pid);
    context->listed = own > 0;
    if (context->listed)
        context->cost = own;
    else if (before->knows_free && after.knows_free && after.free < before->free)
        context->cost = before->free - after.free;
    else
        context->cost = MR_MIN(info->vram_context, total - free_bytes);

    context->free_at_open = free_bytes;
    info->vram_context = context->cost;
    info->vram_free = MR_MIN(free_bytes + context->cost, info->vram_total);
    return MORAINE_OK;
}

static mr_result bind_context(mr_driver_context *opaque) {
    cuda_context *context = (cuda_context *)opaque;
    return cuda.context_bind(context->handle);
}

static void close_context(mr_driver_context *opaque) {
    cuda_context *context = (cuda_context *)opaque;
    mr_modules_unload(&context->loaded, &cuda.base);
    if (context->green)
        cuda.green_destroy(context->green);
    if (context->handle)
        cuda.context_release(context->gpu.device);
    free(context);
}

/* Replaces the primary context by one whose kernels run on only `info->multiprocessors`. A refusal counts as
 * the option's fault, since running elsewhere instead would measure something else. */
static moraine_status enter_green_context(cuda_context *context, const mr_device_info *info,
                                          moraine_error *error) {
    const int device = context->gpu.device;
    mr_cuda_resource whole = {0}, part = {0};
    unsigned parts = 1;
    void *description = NULL, *green = NULL, *handle = NULL;
    mr_result result = cuda.resource_get(device, &whole, MR_CU_RESOURCE_SM);
    if (result == MR_RESULT_OK)
        result = cuda.resource_split(&part, &parts, &whole, NULL, MR_CU_SPLIT_FINELY, info->multiprocessors);
    if (result == MR_RESULT_OK && part.multiprocessors != info->multiprocessors)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the %s divides its multiprocessors in steps: set --multiprocessors to %u, not %u",
                       info->name, part.multiprocessors, info->multiprocessors);
    if (result == MR_RESULT_OK)
        result = cuda.resource_describe(&description, &part, 1);
    if (result == MR_RESULT_OK)
        result = cuda.green_create(&green, description, device, MR_CU_WITH_DEFAULT_STREAM);
    if (result == MR_RESULT_OK) {
        context->green = green;
        result = cuda.green_context(&handle, green);
    }
    if (result != MR_RESULT_OK)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the driver cannot divide the %s's multiprocessors (%s): leave out --multiprocessors",
                       info->name, explain(result));
    context->handle = handle;
    return MORAINE_OK;
}

static moraine_status prepare_context(cuda_context *context, uint32_t index, mr_device_info *info,
                                      moraine_error *error) {
    MR_TRY(find_gpu(index, &context->gpu, info, error));
    mr_nvml_reading before;
    mr_nvml_read(context->gpu.bus_id, &before);

    /* A sleeping wait costs more than a layer takes. A context that is already in use may keep its flags. */
    cuda.context_flags(context->gpu.device, MR_CU_CTX_SCHED_SPIN);
    void *handle = NULL;
    MR_TRY(check(cuda.context_retain(&handle, context->gpu.device), "open the GPU", error));
    context->handle = handle;
    if ((int)info->multiprocessors < attribute(&context->gpu, MR_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))
        MR_TRY(enter_green_context(context, info, error));
    MR_TRY(check(bind_context((mr_driver_context *)context), "open the GPU", error));
    MR_TRY(load_images(context, info->shared_bytes, error));
    return measure_context(context, &before, info, error);
}

static moraine_status open_context(uint32_t index, mr_device_info *info, mr_driver_context **context,
                                   moraine_error *error) {
    cuda_context *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the GPU's bookkeeping");
    moraine_status status = prepare_context(made, index, info, error);
    if (status == MORAINE_OK)
        *context = (mr_driver_context *)made;
    else
        close_context((mr_driver_context *)made);
    return status;
}

/* Without the process's own entry, whatever the GPU has lost since the open counts as this process's. */
static uint64_t vram_used(mr_driver_context *opaque) {
    cuda_context *context = (cuda_context *)opaque;
    if (context->listed) {
        mr_nvml_reading reading;
        mr_nvml_read(context->gpu.bus_id, &reading);
        uint64_t own = mr_nvml_process_bytes(&reading, context->pid);
        if (own)
            return own;
    }
    size_t free_bytes = 0, total = 0;
    if (cuda.base.memory_info(&free_bytes, &total) != MR_RESULT_OK || free_bytes > context->free_at_open)
        return context->cost;
    return context->cost + context->free_at_open - free_bytes;
}

static int64_t vram_available(mr_driver_context *context) {
    (void)context;
    size_t free_bytes = 0, total = 0;
    return cuda.base.memory_info(&free_bytes, &total) == MR_RESULT_OK ? (int64_t)free_bytes : INT64_MAX;
}

/* ---- Kernels ---- */

static void *find_kernel(mr_driver_context *opaque, const char *name) {
    cuda_context *context = (cuda_context *)opaque;
    return mr_modules_find(&context->loaded, name);
}

static mr_result launch(void *stream, void *function, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                        const void *arguments, size_t argument_bytes) {
    (void)argument_bytes;
    return mr_vendor_launch(&cuda.base, stream, function, grid, threads, shared_bytes, arguments);
}

static mr_result launch_dependent(void *stream, void *function, mr_grid grid, uint32_t threads,
                                  uint32_t shared_bytes, const void *arguments, size_t argument_bytes) {
    (void)argument_bytes;
    _Alignas(8) const mr_cuda_launch_attribute overlap = {.id = MR_CU_DEPENDENT_LAUNCH, .value = 1};
    const mr_cuda_launch config = {
        {grid.x, grid.y, grid.z}, {threads, 1, 1}, shared_bytes, stream, &overlap, 1};
    return cuda.launch_with(&config, function, (void *[]){(void *)arguments}, NULL);
}

static mr_cuda cuda = {.base = {.title = "the NVIDIA driver",
                                .count = count_gpus,
                                .table = {.probe = probe,
                                          .open = open_context,
                                          .close = close_context,
                                          .bind = bind_context,
                                          .vram_used = vram_used,
                                          .vram_available = vram_available,
                                          .find_kernel = find_kernel,
                                          .launch = launch,
                                          .launch_dependent = launch_dependent,
                                          .explain = explain}}};

const mr_vendor *mr_vendor_nvidia(void) {
    return &cuda.base;
}
