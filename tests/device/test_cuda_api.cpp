// cuda_api.h against the CUDA toolkit's header, and against its stub of the driver's library.
#include "support/testing.h"

#ifdef MR_CUDA_STUB

extern "C" {
#include "device/cuda_api.h"
}

#include "device/signatures.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#define CHECK_CALL(member, name)                                                                             \
    static_assert(same_call(decltype(mr_cuda{}.member){}, static_cast<decltype(&(name))>(nullptr)), #name);
MR_CUDA_SYMBOLS(CHECK_CALL)

#define CHECK_CONSTANT(name, value) static_assert(int{name} == (value), #name);
MR_CUDA_CONSTANTS(CHECK_CONSTANT)
CHECK_CONSTANT(CUDA_SUCCESS, MR_RESULT_OK)
CHECK_CONSTANT(CUDA_ERROR_OUT_OF_MEMORY, MR_RESULT_OUT_OF_MEMORY)
CHECK_CONSTANT(CUDA_ERROR_NOT_READY, MR_RESULT_NOT_READY)
CHECK_CONSTANT(CU_MEMHOSTALLOC_DEVICEMAP, MR_HOST_MAPPED)
CHECK_CONSTANT(CU_MEMHOSTREGISTER_DEVICEMAP, MR_HOST_MAPPED)
CHECK_CONSTANT(CU_STREAM_NON_BLOCKING, MR_STREAM_NON_BLOCKING)
CHECK_CONSTANT(CU_EVENT_DISABLE_TIMING, MR_EVENT_UNTIMED)
CHECK_CONSTANT(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, MR_CAPTURE_THREAD_LOCAL)

#define CHECK_FIELD(ours, member, theirs, their_member)                                                      \
    static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, member) == offsetof(theirs, their_member));
#if CUDA_VERSION >= 11080
CHECK_FIELD(mr_cuda_launch_attribute, value, CUlaunchAttribute, value)
CHECK_FIELD(mr_cuda_launch, block, CUlaunchConfig, blockDimX)
CHECK_FIELD(mr_cuda_launch, shared_bytes, CUlaunchConfig, sharedMemBytes)
CHECK_FIELD(mr_cuda_launch, stream, CUlaunchConfig, hStream)
CHECK_FIELD(mr_cuda_launch, attributes, CUlaunchConfig, attrs)
CHECK_FIELD(mr_cuda_launch, attribute_count, CUlaunchConfig, numAttrs)
CHECK_CONSTANT(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, MR_CU_DEPENDENT_LAUNCH)
#endif
#if CUDA_VERSION >= 12050
CHECK_FIELD(mr_cuda_resource, multiprocessors, CUdevResource, sm.smCount)
CHECK_CONSTANT(CU_DEV_RESOURCE_TYPE_SM, MR_CU_RESOURCE_SM)
CHECK_CONSTANT(CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, MR_CU_SPLIT_FINELY)
CHECK_CONSTANT(CU_GREEN_CTX_DEFAULT_STREAM, MR_CU_WITH_DEFAULT_STREAM)
#endif

#define QUOTE(name) #name
#define SPELLINGS(member, name) {#name, QUOTE(name)},

// cuda.h renames a call when a newer symbol replaces it.
static void symbols_are_current_and_exported(void **) {
    static const char *const spellings[][2] = {MR_CUDA_SYMBOLS(SPELLINGS)};
    void *stub = dlopen(MR_CUDA_STUB, RTLD_NOW | RTLD_LOCAL);
    assert_non_null(stub);
    for (const auto &[ours, current] : spellings) {
        if (std::strcmp(ours, "cuEventElapsedTime") != 0) // its successor needs a driver of CUDA 12.8
            assert_string_equal(ours, current);
        if (!dlsym(stub, ours))
            fail_with("libcuda does not export %s", ours);
    }
}

#else

static void symbols_are_current_and_exported(void **) {
    skip_because("the CUDA toolkit is not installed");
}

#endif

int main() {
    const CMUnitTest tests[] = {cmocka_unit_test(symbols_are_current_and_exported)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
