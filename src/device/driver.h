/* The table of calls that a GPU's driver fills. Only the device layer calls it. */
#ifndef MR_DEVICE_DRIVER_H
#define MR_DEVICE_DRIVER_H

#include "device/device.h"

/* A handle to a driver's own structure for one open GPU. */
typedef struct mr_driver_context mr_driver_context;

/* Results and flags have the numbers that the vendors' libraries give them. */
typedef int mr_result;
enum {
    MR_RESULT_OK = 0,
    MR_RESULT_OUT_OF_MEMORY = 2,
    MR_RESULT_NOT_READY = 600,
};
enum {
    MR_HOST_MAPPED = 2,
    MR_STREAM_NON_BLOCKING = 1,
    MR_EVENT_UNTIMED = 2,
    MR_CAPTURE_THREAD_LOCAL = 1,
};

typedef struct mr_driver {
    /* The GPUs of a driver that mr_driver_select was given; NULL for one. */
    uint32_t (*gpu_count)(void);

    /* What differs between vendors. `probe` succeeds before any other call is made. */
    moraine_status (*probe)(uint32_t index, mr_device_info *info, moraine_error *error);
    /* Binds a context to the thread, loads every kernel, and replaces the probe's estimates in `info`. A
     * GPU that is `divisible` uses only as many multiprocessors as `info` then has. */
    moraine_status (*open)(uint32_t index, mr_device_info *info, mr_driver_context **context,
                           moraine_error *error);
    void (*close)(mr_driver_context *context);
    mr_result (*bind)(mr_driver_context *context);
    uint64_t (*vram_used)(mr_driver_context *context);
    int64_t (*vram_available)(mr_driver_context *context);
    /* NULL if there is none of that name. */
    void *(*find_kernel)(mr_driver_context *context, const char *name);
    mr_result (*launch)(void *stream, void *kernel, mr_grid grid, uint32_t threads, uint32_t shared_bytes,
                        const void *arguments, size_t argument_bytes);
    /* The same, overlapping the previous kernel, on a GPU with `dependent_launch`. */
    mr_result (*launch_dependent)(void *stream, void *kernel, mr_grid grid, uint32_t threads,
                                  uint32_t shared_bytes, const void *arguments, size_t argument_bytes);
    /* Only with MR_REGISTRATION_ALIAS, after `host_register`. Fails if the process uses those addresses. */
    bool (*reserve_aliases)(mr_driver_context *context, void *host, size_t bytes);
    /* Valid until the thread's next call. */
    const char *(*explain)(mr_result result);

    /* The library's own entry points, which act on the thread's context. */
    mr_result (*synchronize)(void);
    mr_result (*alloc)(mr_address *address, size_t bytes);
    mr_result (*free)(mr_address address);
    mr_result (*host_alloc)(void **host, size_t bytes, unsigned flags);
    mr_result (*host_free)(void *host);
    mr_result (*host_register)(void *host, size_t bytes, unsigned flags);
    mr_result (*host_unregister)(void *host);
    mr_result (*host_address)(mr_address *address, void *host, unsigned flags);

    mr_result (*stream_create)(void **stream, unsigned flags);
    mr_result (*stream_destroy)(void *stream);
    mr_result (*stream_synchronize)(void *stream);
    mr_result (*stream_query)(void *stream);
    mr_result (*stream_wait)(void *stream, void *event, unsigned flags);
    mr_result (*upload)(mr_address to, const void *from, size_t bytes, void *stream);
    mr_result (*download)(void *to, mr_address from, size_t bytes, void *stream);
    mr_result (*copy)(mr_address to, mr_address from, size_t bytes, void *stream);
    mr_result (*fill)(mr_address to, unsigned char value, size_t bytes, void *stream);

    mr_result (*event_create)(void **event, unsigned flags);
    mr_result (*event_destroy)(void *event);
    mr_result (*event_record)(void *event, void *stream);
    mr_result (*event_synchronize)(void *event);
    mr_result (*event_query)(void *event);
    mr_result (*event_elapsed)(float *milliseconds, void *from, void *to);

    mr_result (*capture_begin)(void *stream, int mode);
    mr_result (*capture_end)(void *stream, void **capture);
    mr_result (*capture_destroy)(void *capture);
    mr_result (*graph_create)(void **graph, void *capture, unsigned long long flags);
    mr_result (*graph_destroy)(void *graph);
    mr_result (*graph_launch)(void *graph, void *stream);
} mr_driver;

/* The driver of GPU `index`, and its own number for that GPU. */
moraine_status mr_driver_find(uint32_t index, const mr_driver **driver, uint32_t *own_index,
                              moraine_error *error);

/* Makes later probes and opens use `driver`; NULL restores the machine's own. */
void mr_driver_select(const mr_driver *driver);

#endif
