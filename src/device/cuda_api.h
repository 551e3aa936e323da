/* The part of NVIDIA's driver API that Moraine uses, declared here so that the host code builds without the
 * CUDA toolkit. A test compares it with the toolkit's headers. */
#ifndef MR_DEVICE_CUDA_API_H
#define MR_DEVICE_CUDA_API_H

#include "device/driver_vendor.h"

/* X(name in cuda.h, value) */
#define MR_CUDA_CONSTANTS(X)                                                                                 \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                           \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                             \
    X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)                                                                \
    X(CU_CTX_SCHED_SPIN, 1)                                                                                  \
    X(CU_LIMIT_STACK_SIZE, 0)                                                                                \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                          \
    X(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, 17)                                                           \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                                 \
    X(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39)                                                \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                      \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                      \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81)                                          \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                             \
    X(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                                                                \
    X(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, 3)                                                                 \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                                    \
    X(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)                                                 \
    X(CU_SHAREDMEM_CARVEOUT_MAX_SHARED, 100)

#define MR_CUDA_ENUMERATOR(name, value) MR_##name = (value),
enum { MR_CUDA_CONSTANTS(MR_CUDA_ENUMERATOR) };

enum { MR_CU_DEPENDENT_LAUNCH = 6 }; /* CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION */

/* CUlaunchAttribute, with an integer as its value, and CUlaunchConfig. */
typedef struct mr_cuda_launch_attribute {
    int id, padding, value, rest[15];
} mr_cuda_launch_attribute;

typedef struct mr_cuda_launch {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const mr_cuda_launch_attribute *attributes;
    unsigned attribute_count;
} mr_cuda_launch;

/* For green contexts, which have a part of a GPU's multiprocessors. */
enum {
    MR_CU_RESOURCE_SM = 1,         /* CU_DEV_RESOURCE_TYPE_SM */
    MR_CU_SPLIT_FINELY = 1,        /* CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING */
    MR_CU_WITH_DEFAULT_STREAM = 1, /* CU_GREEN_CTX_DEFAULT_STREAM */
};

/* CUdevResource, with multiprocessors as its kind. */
typedef struct mr_cuda_resource {
    uint64_t head[12];
    unsigned multiprocessors, rest[11];
} mr_cuda_resource;

typedef struct mr_cuda {
    mr_vendor base;
    mr_result (*error_string)(mr_result result, const char **text);
    mr_result (*device_get)(int *device, int index);
    mr_result (*device_name)(char *name, int bytes, int device);
    mr_result (*device_memory)(size_t *bytes, int device);
    mr_result (*device_attribute)(int *value, int attribute, int device);
    mr_result (*context_flags)(int device, unsigned flags);
    mr_result (*context_retain)(void **context, int device);
    mr_result (*context_release)(int device);
    mr_result (*context_bind)(void *context);
    mr_result (*context_limit)(int limit, size_t value);
    mr_result (*function_get)(int *value, int attribute, void *function);
    mr_result (*function_set)(void *function, int attribute, int value);
    /* cuLaunchKernelEx, which older drivers lack. */
    mr_result (*launch_with)(const mr_cuda_launch *launch, void *function, void **parameters, void **extra);
    mr_result (*resource_get)(int device, mr_cuda_resource *resource, int type);
    mr_result (*resource_split)(mr_cuda_resource *parts, unsigned *count, const mr_cuda_resource *whole,
                                mr_cuda_resource *rest, unsigned flags, unsigned at_least);
    mr_result (*resource_describe)(void **description, mr_cuda_resource *resources, unsigned count);
    mr_result (*green_create)(void **green, void *description, int device, unsigned flags);
    mr_result (*green_context)(void **context, void *green);
    mr_result (*green_destroy)(void *green);
} mr_cuda;

/* X(member of mr_cuda, symbol). Drivers keep every old symbol, so these are the oldest with 64-bit sizes and
 * today's meaning. All are in CUDA 11.4. */
#define MR_CUDA_SYMBOLS(X)                                                                                   \
    X(base.init, cuInit)                                                                                     \
    X(base.version, cuDriverGetVersion)                                                                      \
    X(error_string, cuGetErrorString)                                                                        \
    X(base.device_count, cuDeviceGetCount)                                                                   \
    X(device_get, cuDeviceGet)                                                                               \
    X(device_name, cuDeviceGetName)                                                                          \
    X(base.device_bus_id, cuDeviceGetPCIBusId)                                                               \
    X(device_memory, cuDeviceTotalMem_v2)                                                                    \
    X(device_attribute, cuDeviceGetAttribute)                                                                \
    X(context_flags, cuDevicePrimaryCtxSetFlags_v2)                                                          \
    X(context_retain, cuDevicePrimaryCtxRetain)                                                              \
    X(context_release, cuDevicePrimaryCtxRelease_v2)                                                         \
    X(context_bind, cuCtxSetCurrent)                                                                         \
    X(context_limit, cuCtxSetLimit)                                                                          \
    X(base.memory_info, cuMemGetInfo_v2)                                                                     \
    X(base.module_load, cuModuleLoadData)                                                                    \
    X(base.module_unload, cuModuleUnload)                                                                    \
    X(base.module_function, cuModuleGetFunction)                                                             \
    X(function_get, cuFuncGetAttribute)                                                                      \
    X(function_set, cuFuncSetAttribute)                                                                      \
    X(base.launch, cuLaunchKernel)                                                                           \
    X(base.table.synchronize, cuCtxSynchronize)                                                              \
    X(base.table.alloc, cuMemAlloc_v2)                                                                       \
    X(base.table.free, cuMemFree_v2)                                                                         \
    X(base.table.host_alloc, cuMemHostAlloc)                                                                 \
    X(base.table.host_free, cuMemFreeHost)                                                                   \
    X(base.table.host_register, cuMemHostRegister_v2)                                                        \
    X(base.table.host_unregister, cuMemHostUnregister)                                                       \
    X(base.table.host_address, cuMemHostGetDevicePointer_v2)                                                 \
    X(base.table.stream_create, cuStreamCreate)                                                              \
    X(base.table.stream_destroy, cuStreamDestroy_v2)                                                         \
    X(base.table.stream_synchronize, cuStreamSynchronize)                                                    \
    X(base.table.stream_query, cuStreamQuery)                                                                \
    X(base.table.stream_wait, cuStreamWaitEvent)                                                             \
    X(base.table.upload, cuMemcpyHtoDAsync_v2)                                                               \
    X(base.table.download, cuMemcpyDtoHAsync_v2)                                                             \
    X(base.table.copy, cuMemcpyDtoDAsync_v2)                                                                 \
    X(base.table.fill, cuMemsetD8Async)                                                                      \
    X(base.table.event_create, cuEventCreate)                                                                \
    X(base.table.event_destroy, cuEventDestroy_v2)                                                           \
    X(base.table.event_record, cuEventRecord)                                                                \
    X(base.table.event_synchronize, cuEventSynchronize)                                                      \
    X(base.table.event_query, cuEventQuery)                                                                  \
    X(base.table.event_elapsed, cuEventElapsedTime)                                                          \
    X(base.table.capture_begin, cuStreamBeginCapture_v2)                                                     \
    X(base.table.capture_end, cuStreamEndCapture)                                                            \
    X(base.table.capture_destroy, cuGraphDestroy)                                                            \
    X(base.table.graph_create, cuGraphInstantiateWithFlags)                                                  \
    X(base.table.graph_destroy, cuGraphExecDestroy)                                                          \
    X(base.table.graph_launch, cuGraphLaunch)

/* The same for green contexts, which came with CUDA 12.4. */
#define MR_CUDA_GREEN_SYMBOLS(X)                                                                             \
    X(resource_get, cuDeviceGetDevResource)                                                                  \
    X(resource_split, cuDevSmResourceSplitByCount)                                                           \
    X(resource_describe, cuDevResourceGenerateDesc)                                                          \
    X(green_create, cuGreenCtxCreate)                                                                        \
    X(green_context, cuCtxFromGreenCtx)                                                                      \
    X(green_destroy, cuGreenCtxDestroy)

#endif
