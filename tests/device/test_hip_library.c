/* The real libamdhip64, of whichever release is installed or ROCM_PATH names. */
#include "device/driver_amdgpu.h"
#include "device/hip_api.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <unistd.h>

static void has_every_symbol_and_finds_no_gpu(void **state) {
    (void)state;
    mr_hip hip = {0};
    moraine_error error;
    if (mr_hip_load(&hip, &error) != MORAINE_OK) {
        assert_contains(error.message, "needs the HIP runtime");
        skip_because("libamdhip64 is not installed");
    }
    print_message("%s\n", hip.path);
    if (access("/dev/kfd", F_OK) == 0 || access("/dev/dxg", F_OK) == 0)
        skip_because("this machine may have an AMD GPU");

    /* With the kernel's driver seemingly there, the library is asked. */
    scratch_write("dev/kfd", "", 0);
    mr_amdgpu_set_root(scratch_path(""));
    for (int repeat = 0; repeat < 2; repeat++) {
        uint32_t gpus = 0;
        assert_int_equal(mr_vendor_amd()->count(&gpus, &error), MORAINE_ERROR_DEVICE);
        assert_contains(error.message, hip.path);
        assert_contains(error.message, "finds no GPU");
    }
}

/* The library keeps what it allocates at its start. */
const char *__asan_default_options(void) { // NOLINT(bugprone-reserved-identifier)
    return "detect_leaks=0";
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(has_every_symbol_and_finds_no_gpu)};
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
