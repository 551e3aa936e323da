#include "device/cuda_api.h"
#include "device/mock.h"

#include <stdio.h>
#include <string.h>

int cuInit(void) {
    return mock.init_result;
}

int cuDriverGetVersion(int *version) {
    *version = mock.driver_version;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetName(char *name, int bytes) {
    snprintf(name, (size_t)bytes, "Mock 9000");
    return 0;
}

int cuDeviceGetPCIBusId(char *id, int bytes) {
    snprintf(id, (size_t)bytes, MOCK_BUS_ID);
    return 0;
}

int cuDeviceTotalMem_v2(size_t *bytes) {
    *bytes = mock.total;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    const int values[] = {
        [MR_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
        [MR_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
        [MR_CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT] = mock.watchdog,
        [MR_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
        [MR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = mock.capability / 10,
        [MR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = mock.capability % 10,
        [MR_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
        [MR_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 227 << 10,
    };
    *value = values[attribute];
    return 0;
}

int cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) {
    mock.flags = flags;
    return device;
}

int cuDevicePrimaryCtxRetain(void **context) {
    *context = &mock;
    mock.contexts++;
    mock.contexts_ever++;
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(void) {
    mock.contexts--;
    return 0;
}

int cuCtxSetLimit(int limit, size_t value) {
    if (limit == MR_CU_LIMIT_STACK_SIZE)
        mock.stack_bytes = value;
    return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = mock_free_bytes();
    *total = mock.total;
    return 0;
}

int cuModuleLoadData(void **module, const char *image) {
    if (mock.module_result)
        return mock.module_result;
    size_t used = strlen(mock.loaded);
    snprintf(mock.loaded + used, sizeof mock.loaded - used, "%s", image);
    *module = &mock;
    mock.modules++;
    return 0;
}

int cuModuleUnload(void) {
    mock.modules--;
    return 0;
}

int cuModuleGetFunction(const char **function, mock_gpu *module, const char *name) {
    *function = name;
    module->functions++;
    return 0;
}

/* A kernel needs 8 bytes of stack for each letter of its name. */
int cuFuncGetAttribute(int *value, int attribute, const char *function) {
    *value = attribute == MR_CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES ? 8 * (int)strlen(function) : 0;
    return 0;
}

int cuFuncSetAttribute(const char *function, int attribute, int value) {
    if (attribute == MR_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        mock.shared_bytes = value;
    if (attribute == MR_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        mock.carve_out = value;
    return function == NULL;
}

int cuLaunchKernelEx(const mr_cuda_launch *launch) {
    mock.dependent_launches += launch->attribute_count == 1 &&
                               launch->attributes->id == MR_CU_DEPENDENT_LAUNCH && launch->attributes->value;
    return 0;
}

int cuDeviceGetDevResource(int device, mr_cuda_resource *resource) {
    resource->multiprocessors = 132;
    return device;
}

/* In steps of two, as an H100 does. */
int cuDevSmResourceSplitByCount(mr_cuda_resource *parts, const unsigned *count, const mr_cuda_resource *whole,
                                const mr_cuda_resource *rest, unsigned flags, unsigned at_least) {
    parts->multiprocessors = at_least + at_least % 2;
    return *count != 1 || at_least > whole->multiprocessors || rest || flags != MR_CU_SPLIT_FINELY;
}

int cuDevResourceGenerateDesc(void **description, mr_cuda_resource *resources) {
    *description = resources;
    return 0;
}

int cuGreenCtxCreate(void **green, const mr_cuda_resource *description) {
    *green = &mock.green_multiprocessors;
    mock.green_multiprocessors = mock.green_result ? 0 : description->multiprocessors;
    return mock.green_result;
}

int cuCtxFromGreenCtx(void **context, void *green) {
    *context = green;
    return 0;
}

int cuGreenCtxDestroy(unsigned *green) {
    *green = 0;
    return 0;
}

int cuCtxSetCurrent(const void *context) {
    mock.green_bound = context == &mock.green_multiprocessors;
    return 0;
}
