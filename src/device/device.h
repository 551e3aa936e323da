/* One GPU, reached through its vendor's driver library, with Moraine's kernels loaded.
 *
 * Calls that return nothing cannot be acted on when they fail. The device keeps the first such failure,
 * skips later work, and reports it from mr_device_check. */
#ifndef MR_DEVICE_DEVICE_H
#define MR_DEVICE_DEVICE_H

#include "base/error.h"

typedef struct mr_device mr_device;
typedef struct mr_stream mr_stream;
typedef struct mr_event mr_event;
typedef struct mr_kernel mr_kernel;
typedef struct mr_graph mr_graph;
typedef uint64_t mr_address; /* as kernels see it */

/* What the back end does instead, on a GPU that fails the self-test otherwise. */
typedef enum mr_fallback {
    MR_PORTABLE_DECODE = 1, /* each of these three takes its part of kernels/portable.cu */
    MR_PORTABLE_PREFILL = 2,
    MR_PORTABLE_ATTENTION = 4,
    MR_ALL_PORTABLE = MR_PORTABLE_DECODE | MR_PORTABLE_PREFILL | MR_PORTABLE_ATTENTION,
    MR_EAGER_MODE = 8, /* no graphs or dependent launch, and no kernel waits for the host */
} mr_fallback;

/* What the driver does with the RAM that it is asked to pin. */
typedef enum mr_registration {
    MR_REGISTRATION_PINS,
    MR_REGISTRATION_USERPTR, /* leaves it pageable, and suspends the GPU's queues while a page moves */
    MR_REGISTRATION_ALIAS,   /* pins it under further addresses, which it does not reserve in the process */
} mr_registration;

typedef struct mr_device_info {
    char name[128];
    uint64_t vram_total;
    uint64_t vram_free; /* before this process took any */
    uint64_t
        vram_context; /* what the driver takes for a process; from a probe, an estimate on the high side */
    uint32_t multiprocessors;
    uint32_t multiprocessor_shared_bytes;
    uint32_t shared_bytes; /* the most that a block may use; never above 99 KiB */
    bool drives_display;
    bool dependent_launch; /* each kernel starts before the previous one ends: see port_cuda.h */
    bool divisible;        /* it can be opened with only some of its multiprocessors */
    uint32_t l2_bytes;     /* the cache that all multiprocessors share */
    bool integrated;       /* part of the processor */
    char target[16];       /* of the kernels that it runs, such as "sm_86" or "gfx1100" */
    char driver[32];       /* such as "CUDA 12.8" or "HIP 6.4"; may be empty */
    const char *library;   /* the vendor's library that was loaded; may be NULL */
    char bus_id[32];       /* names the GPU in every process; may be empty */
    mr_registration registration;
    /* Of an integrated GPU. */
    bool vram_in_ram;      /* its allocations come out of the system's RAM, not out of the carve-out */
    uint64_t carve_out;    /* RAM that the firmware keeps from the system for it */
    uint64_t shared_limit; /* the most of the system's RAM that it may use (ttm.pages_limit); 0 if unknown */
    /* For the self-test. */
    char driver_release[32]; /* finer than `driver`, such as "570.86.15"; may be empty */
    uint64_t kernels_digest; /* of the machine code that it runs; 0 if it runs none, and needs no test */
    unsigned fallbacks;      /* a sum of mr_fallback */
    uint64_t launch_flops;   /* the most arithmetic that one launch should take; 0 without a watchdog */
} mr_device_info;

/* Of all vendors, usable or not. */
uint32_t mr_device_count(void);
/* GPUs are numbered from 0 across vendors, NVIDIA's first. This finds the first usable discrete GPU, or else
 * an integrated GPU that is large enough to beat the CPU. The error says what is wrong with each. */
moraine_status mr_device_choose(uint32_t *index, moraine_error *error);
/* Describes GPU `index` without creating a context. The error says why there is none or why it is unusable.
 */
moraine_status mr_device_probe(uint32_t index, mr_device_info *info, moraine_error *error);
moraine_status mr_device_open(uint32_t index, mr_device **device, moraine_error *error);
/* The same, but kernels run on only `multiprocessors`, as its description then says. 0 stands for all. */
moraine_status mr_device_open_part(uint32_t index, uint64_t multiprocessors, mr_device **device,
                                   moraine_error *error);
/* Waits for all work. Also releases the device's streams, events and graphs, but not its memory. */
void mr_device_close(mr_device *device);
/* The same, but the context stays open with its kernels and its pinned RAM. */
void mr_device_suspend(mr_device *device);
/* Ends a suspension, in which other programs may have taken or freed VRAM: `vram_free` is measured again. */
void mr_device_resume(mr_device *device);
const mr_device_info *mr_device_describe(const mr_device *device);
/* The same description, for the self-test to overrule. */
mr_device_info *mr_device_edit_info(mr_device *device);
/* Makes the device usable from the calling thread. */
void mr_device_bind(mr_device *device);
moraine_status mr_device_check(mr_device *device, moraine_error *error);
/* The process's VRAM as the driver reports it, context included. May take a millisecond. */
uint64_t mr_device_vram_used(mr_device *device);
/* The VRAM that the process could still take, or INT64_MAX if the driver does not say. It is negative where
 * the system grants a budget and the process is over it. As slow. */
int64_t mr_device_vram_available(mr_device *device);

/* `what` names the memory in the error. The free calls accept 0 and NULL. */
moraine_status mr_device_alloc(mr_device *device, uint64_t bytes, const char *what, mr_address *address,
                               moraine_error *error);
void mr_device_free(mr_device *device, mr_address address);
/* Zeroed, pinned RAM that kernels can read and write at `*address` while the host does. */
moraine_status mr_device_alloc_host(mr_device *device, uint64_t bytes, const char *what, void **host,
                                    mr_address *address, moraine_error *error);
void mr_device_free_host(mr_device *device, void *host);
/* These four serve pinning.h, which knows when each is safe. A failure leaves the device usable. The first
 * is mr_device_alloc_host without the zeros, and the third registers memory from mr_pages_alloc. */
bool mr_device_alloc_pinned(mr_device *device, uint64_t bytes, void **host, mr_address *address);
void mr_device_free_pinned(mr_device *device, void *host);
moraine_status mr_device_pin(mr_device *device, void *host, uint64_t bytes, mr_address *address,
                             moraine_error *error);
void mr_device_unpin(mr_device *device, void *host);

/* Streams do not wait for one another unless told to. */
mr_stream *mr_stream_new(mr_device *device);
void mr_stream_sync(mr_stream *stream);
/* Also true once the device has failed. */
bool mr_stream_done(mr_stream *stream);
/* Later work waits for what preceded the event's latest record; for nothing, if it has none. */
void mr_stream_wait(mr_stream *stream, mr_event *event);
/* Pinned host memory is read or written when the stream gets there; other memory, before the call returns. */
void mr_stream_upload(mr_stream *stream, mr_address to, const void *from, uint64_t bytes);
void mr_stream_download(mr_stream *stream, void *to, mr_address from, uint64_t bytes);
void mr_stream_copy(mr_stream *stream, mr_address to, mr_address from, uint64_t bytes);
void mr_stream_zero(mr_stream *stream, mr_address to, uint64_t bytes);

mr_event *mr_event_new(mr_device *device, bool timed);
void mr_event_record(mr_event *event, mr_stream *stream);
void mr_event_sync(mr_event *event);
/* Also true if it was never recorded, and once the device has failed. */
bool mr_event_done(mr_event *event);
/* Between two timed events that are done; 0 where the driver's timings cannot be believed. */
double mr_event_seconds(mr_event *from, mr_event *to);

typedef struct mr_grid {
    uint32_t x, y, z;
} mr_grid;

/* A kernel by its name in MR_KERNEL, allowed up to `shared_bytes` of shared memory. */
mr_kernel *mr_device_kernel(mr_device *device, const char *name);
/* A kernel has one parameter, a structure, which is copied before the call returns. */
void mr_stream_launch(mr_stream *stream, mr_kernel *kernel, mr_grid grid, uint32_t threads,
                      uint32_t shared_bytes, const void *arguments, size_t argument_bytes);

/* Graph capture: between these two, launches and copies on the stream go into a graph instead of running. */
void mr_stream_capture_begin(mr_stream *stream);
mr_graph *mr_stream_capture_end(mr_stream *stream);
void mr_stream_launch_graph(mr_stream *stream, mr_graph *graph);

#endif
