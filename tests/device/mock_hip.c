#include "device/mock_hip.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

mock_runtime mock_hip;

int hipInit(void) {
    const char *userptr = getenv("HSA_USERPTR_FOR_PAGED_MEM"), *least = getenv("GPU_PINNED_MIN_XFER_SIZE");
    mock_hip.avoids_userptr =
        userptr && strcmp(userptr, "0") == 0 && least && strtol(least, NULL, 10) >= 1 << 20;
    return mock_hip.init_result;
}

const char *hipGetErrorString(void) {
    return "mock failure";
}

int hipRuntimeGetVersion(int *version) {
    *version = mock_hip.version;
    return 0;
}

int hipGetDeviceCount(int *count) {
    *count = mock_hip.count;
    return *count ? 0 : MR_hipErrorNoDevice;
}

int hipDeviceGetPCIBusId(char *id, int bytes, int device) {
    snprintf(id, (size_t)bytes, "0000:C%d:00.0", device);
    return 0;
}

#define PUT(member, offset)                                                                                  \
    memcpy(bytes + (offset), mock_hip.gpus[device].member, sizeof mock_hip.gpus->member);
#define PUT_OLD(member, type, count, old_offset, offset) PUT(member, old_offset)
#define PUT_NEW(member, type, count, old_offset, offset) PUT(member, offset)

/* Later releases keep this symbol, with its layout. */
int hipGetDeviceProperties(char *bytes, int device) {
    MR_HIP_PROPERTIES(PUT_OLD)
    return 0;
}

#if MOCK_HIP >= 6
int hipGetDevicePropertiesR0600(char *bytes, int device) {
    MR_HIP_PROPERTIES(PUT_NEW)
    return 0;
}
#endif

int hipSetDevice(int device) {
    mock_hip.device = device;
    return 0;
}

int hipSetDeviceFlags(unsigned flags) {
    mock_hip.flags = flags;
    return 0;
}

int hipMemGetInfo(size_t *free, size_t *total) {
    *free = mock_hip.free;
    *total = *mock_hip.gpus[mock_hip.device].totalGlobalMem;
    return 0;
}

int hipHostMalloc(void **host, size_t bytes, unsigned flags) {
    mock_hip.host_flags = flags;
    *host = mock_hip.host_result ? NULL : malloc(bytes);
    return mock_hip.host_result;
}

int hipHostRegister(void) {
    mock_hip.registered++;
    return 0;
}

int hipHostUnregister(void) {
    mock_hip.registered--;
    return 0;
}

int hipHostGetDevicePointer(mr_address *address, void *host) {
    *address = mock_hip.aliases[mock_hip.device] ? mock_hip.aliases[mock_hip.device] : (uintptr_t)host;
    return 0;
}

int hipHostFree(void *host) {
    free(host);
    return 0;
}

/* A module is its image, which the real library does not copy either. */
int hipModuleLoadData(const char **module, const char *image) {
    *module = image;
    mock_hip.modules += !mock_hip.module_result;
    return mock_hip.module_result;
}

int hipModuleUnload(const char *module) {
    size_t used = strlen(mock_hip.unloaded);
    snprintf(mock_hip.unloaded + used, sizeof mock_hip.unloaded - used, "%s", module);
    mock_hip.modules--;
    return 0;
}

int hipModuleGetFunction(const char **function, const char *module, const char *name) {
    *function = name;
    return module == NULL;
}

int hipModuleLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                          unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,
                          const char **parameters, void **extra) {
    (void)stream;
    snprintf(mock_hip.launched, sizeof mock_hip.launched, "%s<%u,%u,%u><%u,%u,%u><%u>(%s)", function, x, y, z,
             threads_x, threads_y, threads_z, shared_bytes, parameters[0]);
    return extra != NULL;
}
