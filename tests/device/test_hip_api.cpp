// hip_api.h against HIP's own headers, of whichever release is installed.
#include "support/testing.h"

#ifdef MR_HAVE_HIP_HEADERS

extern "C" {
#include "device/hip_api.h"
}

#include "device/signatures.h"

// The C interface, without the overloads that would make its names ambiguous.
#define __HIP_PLATFORM_AMD__          // NOLINT(bugprone-reserved-identifier)
#define __HIP_DISABLE_CPP_FUNCTIONS__ // NOLINT(bugprone-reserved-identifier)
#include <hip/hip_runtime_api.h>

// Picks the one function of a name that is no template.
#define CHECK_CALL(member, name)                                                                             \
    static_assert(same_call(decltype(mr_hip{}.member){}, decltype(plain(name)){}), #name);
template <typename Result, typename... Parameters>
auto plain(Result (*function)(Parameters...)) -> decltype(function);
MR_HIP_SYMBOLS(CHECK_CALL)
CHECK_CALL(properties, hipGetDeviceProperties)

#define CHECK_CONSTANT(name, value) static_assert(int{name} == (value), #name);
MR_HIP_CONSTANTS(CHECK_CONSTANT)
CHECK_CONSTANT(hipSuccess, MR_RESULT_OK)
CHECK_CONSTANT(hipErrorOutOfMemory, MR_RESULT_OUT_OF_MEMORY)
CHECK_CONSTANT(hipErrorNotReady, MR_RESULT_NOT_READY)
CHECK_CONSTANT(hipHostMallocMapped, MR_HOST_MAPPED)
CHECK_CONSTANT(hipHostRegisterMapped, MR_HOST_MAPPED)
CHECK_CONSTANT(hipStreamNonBlocking, MR_STREAM_NON_BLOCKING)
CHECK_CONSTANT(hipEventDisableTiming, MR_EVENT_UNTIMED)
CHECK_CONSTANT(hipStreamCaptureModeThreadLocal, MR_CAPTURE_THREAD_LOCAL)

constexpr bool HIP_5 = HIP_VERSION_MAJOR < 6;
#define CHECK_PROPERTY(member, type, count, old_offset, offset)                                              \
    static_assert(offsetof(hipDeviceProp_t, member) ==                                                       \
                      size_t{HIP_5} * (old_offset) + size_t{!HIP_5} * (offset),                              \
                  #member);                                                                                  \
    static_assert(sizeof(hipDeviceProp_t::member) == sizeof(mr_hip_properties::member), #member);
MR_HIP_PROPERTIES(CHECK_PROPERTY)
static_assert(sizeof(hipDeviceProp_t) <= MR_HIP_PROPERTIES_BYTES);

#define QUOTE(name) #name
#define EXPANDED(name) QUOTE(name)
#define SPELLINGS(member, name) {#name, QUOTE(name)},

// The header renames a call when a newer symbol replaces it.
static void symbols_are_current(void **) {
    print_message("headers of HIP %d.%d\n", HIP_VERSION_MAJOR, HIP_VERSION_MINOR);
    static const char *const spellings[][2] = {MR_HIP_SYMBOLS(SPELLINGS)};
    for (const auto &[ours, current] : spellings)
        assert_string_equal(ours, current);
    assert_string_equal(HIP_5 ? MR_HIP_5_PROPERTIES_SYMBOL : MR_HIP_6_PROPERTIES_SYMBOL,
                        EXPANDED(hipGetDeviceProperties));
}

#else

static void symbols_are_current(void **) {
    skip_because("HIP's headers are not installed (libamdhip64-dev)");
}

#endif

int main() {
    const CMUnitTest tests[] = {cmocka_unit_test(symbols_are_current)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
