/* The device layer over a vendor's driver table: sticky errors, the lifetime of handles, and the accounting
 * of VRAM. */
#include "device/device.h"

#include "base/numbers.h"
#include "base/os_vram.h"
#include "device/driver.h"
#include "device/watchdog.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Something of the driver's that lives until the device closes. NULL stands for one that could not be made,
 * after which the device has failed. */
typedef struct resource {
    mr_device *device;
    void *handle;
    mr_result (*destroy)(void *handle);
    struct resource *next;
} resource;

struct mr_stream {
    resource base;
    bool capturing;
};
struct mr_event {
    resource base;
};
struct mr_graph {
    resource base;
};
struct mr_kernel {
    resource base;
    char name[];
};

struct mr_device {
    const mr_driver *driver;
    mr_driver_context *context;
    mr_device_info info;
    pthread_mutex_t lock; /* over `resources` and the writing of `failure` */
    resource *resources;
    int64_t pinned_as_vram;  /* what pinning has added to an integrated GPU's account */
    uint64_t suspended_vram; /* the process's, when it was last suspended */
    int64_t others_vram;     /* what a driver without figures by process has charged to it since */
    atomic_bool failed;
    moraine_error failure;
};

/* ---- Failures ---- */

static void fail(mr_device *device, const char *action, const char *object, const char *reason) {
    pthread_mutex_lock(&device->lock);
    if (!device->failed) {
        mr_error_set(&device->failure, MORAINE_ERROR_DEVICE,
                     "the GPU (%s) failed while %s %s: %s. If it fails again, run with --devices cpu",
                     device->info.name, action, object, reason);
        device->failed = true;
    }
    pthread_mutex_unlock(&device->lock);
}

static bool succeeded(mr_device *device, mr_result result, const char *action, const char *object) {
    if (result != MR_RESULT_OK)
        fail(device, action, object, device->driver->explain(result));
    return result == MR_RESULT_OK;
}

moraine_status mr_device_check(mr_device *device, moraine_error *error) {
    if (device->failed)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "%s", device->failure.message);
    return MORAINE_OK;
}

/* ---- Resources ---- */

/* Wraps `handle` in a zeroed structure of `bytes` that starts with a resource. */
static void *adopt(mr_device *device, size_t bytes, void *handle, mr_result (*destroy)(void *)) {
    resource *made = calloc(1, bytes);
    if (!made) {
        if (destroy)
            destroy(handle);
        fail(device, "keeping", "a handle", "out of RAM");
        return NULL;
    }
    pthread_mutex_lock(&device->lock);
    *made = (resource){device, handle, destroy, device->resources};
    device->resources = made;
    pthread_mutex_unlock(&device->lock);
    return made;
}

/* The device of a stream or event, or NULL if work is being skipped. */
static mr_device *working(const void *object) {
    const resource *base = object;
    return base && !base->device->failed ? base->device : NULL;
}

/* ---- Devices ---- */

static bool read_account(const mr_device_info *info, mr_vram_account *account) {
    const mr_pci_vendor vendor = strncmp(info->target, "gfx", 3) ? MR_PCI_NVIDIA : MR_PCI_AMD;
    return mr_vram_account_read(vendor, info->bus_id, account);
}

/* Where the system sets a budget, the vendor's figures do not show it. An integrated GPU's carve-out is known
 * there only from the account, and serves if it is the larger of its two memories. */
static void keep_to_budget(mr_device_info *info) {
    mr_vram_account account;
    if (!read_account(info, &account))
        return;
    if (info->integrated) {
        info->carve_out = account.dedicated;
        info->shared_limit = account.shared;
        info->vram_in_ram = account.dedicated < account.shared;
        info->vram_total = MR_MIN(info->vram_total, MR_MAX(account.dedicated, account.shared));
        info->vram_free = MR_MIN(info->vram_free, info->vram_total - MR_MIN(MR_GIB, info->vram_total / 4));
    }
    info->vram_free = MR_MIN(info->vram_free, account.budget);
}

moraine_status mr_device_probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    *info = (mr_device_info){0};
    const mr_driver *driver = NULL;
    MR_TRY(mr_driver_find(index, &driver, &index, error));
    MR_TRY(driver->probe(index, info, error));
    keep_to_budget(info);
    return MORAINE_OK;
}

static moraine_status limit_multiprocessors(mr_device_info *info, uint64_t count, moraine_error *error) {
    if (count > info->multiprocessors)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--multiprocessors is %llu, but the %s has only %u",
                       (unsigned long long)count, info->name, info->multiprocessors);
    if (count < info->multiprocessors && !info->divisible)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the driver of the %s cannot divide its multiprocessors: --multiprocessors needs an "
                       "NVIDIA driver of CUDA 12.4 or later",
                       info->name);
    info->multiprocessors = (uint32_t)count;
    return MORAINE_OK;
}

moraine_status mr_device_open(uint32_t index, mr_device **device, moraine_error *error) {
    return mr_device_open_part(index, 0, device, error);
}

moraine_status mr_device_open_part(uint32_t index, uint64_t multiprocessors, mr_device **device,
                                   moraine_error *error) {
    *device = NULL;
    const mr_driver *driver = NULL;
    MR_TRY(mr_driver_find(index, &driver, &index, error));
    mr_device_info info = {0};
    MR_TRY(driver->probe(index, &info, error));
    if (multiprocessors)
        MR_TRY(limit_multiprocessors(&info, multiprocessors, error));
    mr_device *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the GPU's bookkeeping");
    made->driver = driver;
    made->info = info;
    moraine_status status = made->driver->open(index, &made->info, &made->context, error);
    if (status != MORAINE_OK) {
        free(made);
        return status;
    }
    keep_to_budget(&made->info);
    if (made->info.drives_display && !made->info.launch_flops)
        made->info.launch_flops = MR_WATCHDOG_FLOPS * made->info.multiprocessors;
    pthread_mutex_init(&made->lock, NULL);
    *device = made;
    return MORAINE_OK;
}

static void release_resources(mr_device *device, bool kernels_too) {
    mr_device_bind(device);
    device->driver->synchronize();
    for (resource **link = &device->resources; *link;) {
        resource *item = *link;
        if (!item->destroy && !kernels_too) {
            link = &item->next;
            continue;
        }
        *link = item->next;
        if (item->destroy)
            item->destroy(item->handle);
        free(item);
    }
}

void mr_device_close(mr_device *device) {
    if (!device)
        return;
    release_resources(device, true);
    device->driver->close(device->context);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

const mr_device_info *mr_device_describe(const mr_device *device) {
    return &device->info;
}

mr_device_info *mr_device_edit_info(mr_device *device) {
    return &device->info;
}

void mr_device_bind(mr_device *device) {
    succeeded(device, device->driver->bind(device->context), "binding", "a thread");
}

static int64_t charged(mr_device *device) {
    mr_vram_account account;
    const bool known = read_account(&device->info, &account) && account.used;
    return (int64_t)(known ? account.used : device->driver->vram_used(device->context));
}

/* A system may keep one account for all that an integrated GPU reaches, and the plan keeps two. */
static int64_t charged_if_integrated(mr_device *device) {
    return device->info.integrated ? charged(device) : 0;
}

uint64_t mr_device_vram_used(mr_device *device) {
    const int64_t used = charged(device) - device->pinned_as_vram - device->others_vram;
    return (uint64_t)MR_MAX(used, 0);
}

int64_t mr_device_vram_available(mr_device *device) {
    mr_vram_account account;
    return read_account(&device->info, &account) ? (int64_t)account.budget - (int64_t)account.used
                                                 : device->driver->vram_available(device->context);
}

/* Page tables for pinned RAM, and what the driver keeps of graphs, stay below this. */
#define SUSPENDED_GROWTH (256 * MR_MIB)

void mr_device_suspend(mr_device *device) {
    release_resources(device, false);
    device->others_vram = 0;
    const uint64_t used = mr_device_vram_used(device);
    device->suspended_vram = MR_MIN(used, device->info.vram_context + SUSPENDED_GROWTH);
    device->others_vram = (int64_t)(used - device->suspended_vram);
}

void mr_device_resume(mr_device *device) {
    mr_device_bind(device);
    device->others_vram = 0;
    const uint64_t used = mr_device_vram_used(device), own = MR_MIN(used, device->suspended_vram);
    device->others_vram = (int64_t)(used - own);
    const int64_t available = device->driver->vram_available(device->context);
    if (available != INT64_MAX)
        device->info.vram_free = MR_MIN((uint64_t)MR_MAX(available, 0) + own, device->info.vram_total);
    keep_to_budget(&device->info);
}

/* ---- Memory ---- */

static double in_mib(uint64_t bytes) {
    return (double)bytes / (double)MR_MIB;
}

moraine_status mr_device_alloc(mr_device *device, uint64_t bytes, const char *what, mr_address *address,
                               moraine_error *error) {
    *address = 0;
    MR_TRY(mr_device_check(device, error));
    if (!bytes)
        return MORAINE_OK;
    mr_address made = 0;
    mr_result result = device->driver->alloc(&made, bytes);
    if (result == MR_RESULT_OUT_OF_MEMORY)
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "out of VRAM for %s: it needs %.1f MiB, and this process already holds %.0f of the "
                       "GPU's %.0f MiB. Lower --vram, or close other programs that use the GPU",
                       what, in_mib(bytes), in_mib(mr_device_vram_used(device)),
                       in_mib(device->info.vram_total));
    if (!succeeded(device, result, "allocating", what))
        return mr_device_check(device, error);
    *address = made;
    return MORAINE_OK;
}

void mr_device_free(mr_device *device, mr_address address) {
    if (address)
        succeeded(device, device->driver->free(address), "freeing", "VRAM");
}

moraine_status mr_device_alloc_host(mr_device *device, uint64_t bytes, const char *what, void **host,
                                    mr_address *address, moraine_error *error) {
    *host = NULL;
    *address = 0;
    MR_TRY(mr_device_check(device, error));
    if (!bytes)
        return MORAINE_OK;
    void *made = NULL;
    mr_result result = device->driver->host_alloc(&made, bytes, MR_HOST_MAPPED);
    if (result == MR_RESULT_OUT_OF_MEMORY)
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "out of pinned RAM for %s, which needs %.1f MiB: close other programs and try again",
                       what, in_mib(bytes));
    if (!succeeded(device, result, "allocating", what))
        return mr_device_check(device, error);
    if (!succeeded(device, device->driver->host_address(address, made, 0), "mapping", what)) {
        device->driver->host_free(made);
        return mr_device_check(device, error);
    }
    *host = memset(made, 0, bytes);
    return MORAINE_OK;
}

void mr_device_free_host(mr_device *device, void *host) {
    if (host)
        succeeded(device, device->driver->host_free(host), "freeing", "pinned RAM");
}

bool mr_device_alloc_pinned(mr_device *device, uint64_t bytes, void **host, mr_address *address) {
    const int64_t before = charged_if_integrated(device);
    if (device->failed || device->driver->host_alloc(host, bytes, MR_HOST_MAPPED) != MR_RESULT_OK)
        return false;
    if (device->driver->host_address(address, *host, 0) != MR_RESULT_OK) {
        device->driver->host_free(*host);
        *address = 0;
        return false;
    }
    device->pinned_as_vram += charged_if_integrated(device) - before;
    return true;
}

void mr_device_free_pinned(mr_device *device, void *host) {
    const int64_t before = charged_if_integrated(device);
    mr_device_free_host(device, host);
    device->pinned_as_vram += charged_if_integrated(device) - before;
}

moraine_status mr_device_pin(mr_device *device, void *host, uint64_t bytes, mr_address *address,
                             moraine_error *error) {
    *address = 0;
    MR_TRY(mr_device_check(device, error));
    const int64_t before = charged_if_integrated(device);
    mr_result result = device->driver->host_register(host, bytes, MR_HOST_MAPPED);
    bool registered = result == MR_RESULT_OK;
    if (registered && device->info.registration == MR_REGISTRATION_ALIAS &&
        !device->driver->reserve_aliases(device->context, host, bytes)) {
        device->driver->host_unregister(host);
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "the GPU's driver happens to map pinned RAM at addresses that the process already uses; "
            "another start is likely to avoid them");
    }
    if (registered)
        result = device->driver->host_address(address, host, 0);
    if (result == MR_RESULT_OK) {
        device->pinned_as_vram += charged_if_integrated(device) - before;
        return MORAINE_OK;
    }
    mr_error_set(error, MORAINE_ERROR_MEMORY, "the GPU's driver refuses to pin %.1f MiB of RAM: %s",
                 in_mib(bytes), device->driver->explain(result));
    if (registered)
        device->driver->host_unregister(host);
    return MORAINE_ERROR_MEMORY;
}

void mr_device_unpin(mr_device *device, void *host) {
    if (!host)
        return;
    const int64_t before = charged_if_integrated(device);
    succeeded(device, device->driver->host_unregister(host), "unpinning", "RAM");
    device->pinned_as_vram += charged_if_integrated(device) - before;
}

/* ---- Streams ---- */

mr_stream *mr_stream_new(mr_device *device) {
    void *handle = NULL;
    if (device->failed || !succeeded(device, device->driver->stream_create(&handle, MR_STREAM_NON_BLOCKING),
                                     "creating", "a stream"))
        return NULL;
    return adopt(device, sizeof(mr_stream), handle, device->driver->stream_destroy);
}

/* Waits even after a failure, because the caller may go on to free what earlier work still reads. */
void mr_stream_sync(mr_stream *stream) {
    if (!stream)
        return;
    mr_device *device = stream->base.device;
    succeeded(device, device->driver->stream_synchronize(stream->base.handle), "running", "a stream");
}

static bool finished(mr_device *device, mr_result query) {
    if (query == MR_RESULT_NOT_READY)
        return false;
    succeeded(device, query, "running", "a stream");
    return true;
}

bool mr_stream_done(mr_stream *stream) {
    mr_device *device = working(stream);
    return !device || finished(device, device->driver->stream_query(stream->base.handle));
}

void mr_stream_wait(mr_stream *stream, mr_event *event) {
    mr_device *device = working(stream);
    if (device)
        succeeded(device, device->driver->stream_wait(stream->base.handle, event->base.handle, 0),
                  "waiting for", "an event");
}

void mr_stream_upload(mr_stream *stream, mr_address to, const void *from, uint64_t bytes) {
    mr_device *device = working(stream);
    if (device && bytes)
        succeeded(device, device->driver->upload(to, from, bytes, stream->base.handle), "copying", "to VRAM");
}

void mr_stream_download(mr_stream *stream, void *to, mr_address from, uint64_t bytes) {
    mr_device *device = working(stream);
    if (device && bytes)
        succeeded(device, device->driver->download(to, from, bytes, stream->base.handle), "copying",
                  "from VRAM");
}

void mr_stream_copy(mr_stream *stream, mr_address to, mr_address from, uint64_t bytes) {
    mr_device *device = working(stream);
    if (device && bytes)
        succeeded(device, device->driver->copy(to, from, bytes, stream->base.handle), "copying",
                  "within VRAM");
}

void mr_stream_zero(mr_stream *stream, mr_address to, uint64_t bytes) {
    mr_device *device = working(stream);
    if (device && bytes)
        succeeded(device, device->driver->fill(to, 0, bytes, stream->base.handle), "zeroing", "VRAM");
}

/* ---- Events ---- */

mr_event *mr_event_new(mr_device *device, bool timed) {
    void *handle = NULL;
    if (device->failed ||
        !succeeded(device, device->driver->event_create(&handle, timed ? 0 : MR_EVENT_UNTIMED), "creating",
                   "an event"))
        return NULL;
    return adopt(device, sizeof(mr_event), handle, device->driver->event_destroy);
}

void mr_event_record(mr_event *event, mr_stream *stream) {
    mr_device *device = working(event);
    if (device)
        succeeded(device, device->driver->event_record(event->base.handle, stream->base.handle), "recording",
                  "an event");
}

void mr_event_sync(mr_event *event) {
    if (!event)
        return;
    mr_device *device = event->base.device;
    succeeded(device, device->driver->event_synchronize(event->base.handle), "running", "a stream");
}

bool mr_event_done(mr_event *event) {
    mr_device *device = working(event);
    return !device || finished(device, device->driver->event_query(event->base.handle));
}

double mr_event_seconds(mr_event *from, mr_event *to) {
    mr_device *device = working(from);
    float milliseconds = 0;
    if (device)
        succeeded(device, device->driver->event_elapsed(&milliseconds, from->base.handle, to->base.handle),
                  "timing", "two events");
    return milliseconds / 1e3;
}

/* ---- Kernels and graphs ---- */

/* Kernels are the only resources that the context itself destroys. */
static mr_kernel *known_kernel(mr_device *device, const void *handle) {
    pthread_mutex_lock(&device->lock);
    resource *item = device->resources;
    while (item && (item->destroy || item->handle != handle))
        item = item->next;
    pthread_mutex_unlock(&device->lock);
    return (mr_kernel *)item;
}

mr_kernel *mr_device_kernel(mr_device *device, const char *name) {
    void *handle = device->driver->find_kernel(device->context, name);
    if (!handle) {
        fail(device, "looking for kernel", name, "this build has none of that name");
        return NULL;
    }
    mr_kernel *kernel = known_kernel(device, handle);
    if (kernel)
        return kernel;
    size_t name_bytes = strlen(name) + 1;
    kernel = adopt(device, sizeof(mr_kernel) + name_bytes, handle, NULL);
    if (kernel)
        memcpy(kernel->name, name, name_bytes);
    return kernel;
}

void mr_stream_launch(mr_stream *stream, mr_kernel *kernel, mr_grid grid, uint32_t threads,
                      uint32_t shared_bytes, const void *arguments, size_t argument_bytes) {
    mr_device *device = working(stream);
    if (!device)
        return;
    const bool dependent = device->info.dependent_launch && !(device->info.fallbacks & MR_EAGER_MODE);
    const mr_result result = (dependent ? device->driver->launch_dependent : device->driver->launch)(
        stream->base.handle, kernel->base.handle, grid, threads, shared_bytes, arguments, argument_bytes);
    succeeded(device, result, "launching kernel", kernel->name);
}

void mr_stream_capture_begin(mr_stream *stream) {
    mr_device *device = working(stream);
    if (device)
        stream->capturing =
            succeeded(device, device->driver->capture_begin(stream->base.handle, MR_CAPTURE_THREAD_LOCAL),
                      "capturing", "a graph");
}

/* Ends the capture even after a failure: until then the driver refuses to wait or to free memory. */
mr_graph *mr_stream_capture_end(mr_stream *stream) {
    if (!stream || !stream->capturing)
        return NULL;
    stream->capturing = false;
    mr_device *device = stream->base.device;
    const mr_driver *driver = device->driver;
    void *capture = NULL, *handle = NULL;
    if (!succeeded(device, driver->capture_end(stream->base.handle, &capture), "capturing", "a graph"))
        return NULL;
    bool built = !device->failed &&
                 succeeded(device, driver->graph_create(&handle, capture, 0), "building", "a graph");
    driver->capture_destroy(capture);
    return built ? adopt(device, sizeof(mr_graph), handle, driver->graph_destroy) : NULL;
}

void mr_stream_launch_graph(mr_stream *stream, mr_graph *graph) {
    mr_device *device = working(stream);
    if (device)
        succeeded(device, device->driver->graph_launch(graph->base.handle, stream->base.handle), "launching",
                  "a graph");
}
