/* The part of AMD's HIP runtime that Moraine uses, declared here so that the host code builds without ROCm. A
 * test compares it with HIP's headers. */
#ifndef MR_DEVICE_HIP_API_H
#define MR_DEVICE_HIP_API_H

#include "device/driver_vendor.h"

/* X(name in hip_runtime_api.h, value) */
#define MR_HIP_CONSTANTS(X)                                                                                  \
    X(hipErrorNoDevice, 100)                                                                                 \
    X(hipErrorInvalidDevice, 101)                                                                            \
    X(hipDeviceScheduleSpin, 1)                                                                              \
    X(hipHostMallocCoherent, 0x40000000)

#define MR_HIP_ENUMERATOR(name, value) MR_##name = (value),
enum { MR_HIP_CONSTANTS(MR_HIP_ENUMERATOR) };

/* A GPU's target is only in hipDeviceProp_t, which HIP 6 laid out anew under a new symbol.
 * X(member, its type, how many of that, offset in HIP 5, offset since) */
#define MR_HIP_PROPERTIES(X)                                                                                 \
    X(name, char, 256, 0, 0)                                                                                 \
    X(gcnArchName, char, 256, 396, 1160)                                                                     \
    X(totalGlobalMem, size_t, 1, 256, 288)                                                                   \
    X(sharedMemPerBlock, size_t, 1, 264, 296)                                                                \
    X(warpSize, int, 1, 276, 308)                                                                            \
    X(multiProcessorCount, int, 1, 336, 388)                                                                 \
    X(l2CacheSize, int, 1, 340, 616)                                                                         \
    X(integrated, int, 1, 652, 396)
enum { MR_HIP_PROPERTIES_BYTES = 1472 }; /* of the larger layout */
#define MR_HIP_5_PROPERTIES_SYMBOL "hipGetDeviceProperties"
#define MR_HIP_6_PROPERTIES_SYMBOL "hipGetDevicePropertiesR0600"

typedef struct mr_hip {
    mr_vendor base;
    const char *(*error_string)(mr_result result);
    mr_result (*device_bind)(int device);
    mr_result (*device_flags)(unsigned flags);
    mr_result (*host_alloc)(void **host, size_t bytes, unsigned flags);
    mr_result (*properties)(void *properties, int device);
    bool old_properties; /* `properties` is HIP 5's */
    const char *path;    /* of the library */
} mr_hip;

/* X(member of mr_hip, symbol). All are in HIP 5.7 and 7. */
#define MR_HIP_SYMBOLS(X)                                                                                    \
    X(error_string, hipGetErrorString)                                                                       \
    X(device_bind, hipSetDevice)                                                                             \
    X(device_flags, hipSetDeviceFlags)                                                                       \
    X(host_alloc, hipHostMalloc)                                                                             \
    X(base.init, hipInit)                                                                                    \
    X(base.version, hipRuntimeGetVersion)                                                                    \
    X(base.device_count, hipGetDeviceCount)                                                                  \
    X(base.device_bus_id, hipDeviceGetPCIBusId)                                                              \
    X(base.memory_info, hipMemGetInfo)                                                                       \
    X(base.module_load, hipModuleLoadData)                                                                   \
    X(base.module_unload, hipModuleUnload)                                                                   \
    X(base.module_function, hipModuleGetFunction)                                                            \
    X(base.launch, hipModuleLaunchKernel)                                                                    \
    X(base.table.synchronize, hipDeviceSynchronize)                                                          \
    X(base.table.alloc, hipMalloc)                                                                           \
    X(base.table.free, hipFree)                                                                              \
    X(base.table.host_free, hipHostFree)                                                                     \
    X(base.table.host_register, hipHostRegister)                                                             \
    X(base.table.host_unregister, hipHostUnregister)                                                         \
    X(base.table.host_address, hipHostGetDevicePointer)                                                      \
    X(base.table.stream_create, hipStreamCreateWithFlags)                                                    \
    X(base.table.stream_destroy, hipStreamDestroy)                                                           \
    X(base.table.stream_synchronize, hipStreamSynchronize)                                                   \
    X(base.table.stream_query, hipStreamQuery)                                                               \
    X(base.table.stream_wait, hipStreamWaitEvent)                                                            \
    X(base.table.upload, hipMemcpyHtoDAsync)                                                                 \
    X(base.table.download, hipMemcpyDtoHAsync)                                                               \
    X(base.table.copy, hipMemcpyDtoDAsync)                                                                   \
    X(base.table.fill, hipMemsetD8Async)                                                                     \
    X(base.table.event_create, hipEventCreateWithFlags)                                                      \
    X(base.table.event_destroy, hipEventDestroy)                                                             \
    X(base.table.event_record, hipEventRecord)                                                               \
    X(base.table.event_synchronize, hipEventSynchronize)                                                     \
    X(base.table.event_query, hipEventQuery)                                                                 \
    X(base.table.event_elapsed, hipEventElapsedTime)                                                         \
    X(base.table.capture_begin, hipStreamBeginCapture)                                                       \
    X(base.table.capture_end, hipStreamEndCapture)                                                           \
    X(base.table.capture_destroy, hipGraphDestroy)                                                           \
    X(base.table.graph_create, hipGraphInstantiateWithFlags)                                                 \
    X(base.table.graph_destroy, hipGraphExecDestroy)                                                         \
    X(base.table.graph_launch, hipGraphLaunch)

#define MR_HIP_MEMBER(member, type, count, old_offset, offset) type member[count];
typedef struct mr_hip_properties {
    MR_HIP_PROPERTIES(MR_HIP_MEMBER)
} mr_hip_properties;

/* Finds the runtime's library and fills in all that `hip` has of it. */
moraine_status mr_hip_load(mr_hip *hip, moraine_error *error);
/* Reads either layout. Texts end with a zero. */
mr_result mr_hip_read_properties(const mr_hip *hip, int device, mr_hip_properties *properties);
/* Keeps the process from allocating at the GPUs' addresses of a registered range. Fails if it already has. */
bool mr_hip_reserve_aliases(const mr_hip *hip, int bound_device, void *host, size_t bytes);

#endif
