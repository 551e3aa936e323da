/* Choosing kernels, opening a GPU and measuring its VRAM, against mock libraries. */
#include "base/numbers.h"
#include "device/cuda_api.h"
#include "device/driver_amdgpu.h"
#include "device/mock.h"
#include "support/testing.h"

#include <string.h>
#include <unistd.h>

#define IMAGE(target, capability, ptx, kernels, letters)                                                     \
    { target, capability, ptx, 12080, kernels, MOCK_CODE(letters) }

static const char *const first_file[] = {"add", "multiply", NULL}, *const second_file[] = {"sort", NULL};

const mr_image mr_images[] = {
    IMAGE("compute_80", 80, true, first_file, "p80a"), IMAGE("sm_80", 80, false, first_file, "s80a"),
    IMAGE("sm_86", 86, false, first_file, "s86a"),     IMAGE("compute_80", 80, true, second_file, "p80b"),
    IMAGE("sm_80", 80, false, second_file, "s80b"),    IMAGE("sm_86", 86, false, second_file, "s86b"),
    IMAGE("sm_100", 100, false, second_file, "s100"),  {0},
};

static int plug_in(void **state) {
    (void)state;
    mock = (mock_gpu){.driver_version = 12080,
                      .capability = 86,
                      .total = 24 * MR_GIB,
                      .others = 2 * MR_GIB,
                      .context_cost = 300 * MR_MIB,
                      .pid = (unsigned)getpid()};
    return 0;
}

static mr_device_info probe(void) {
    mr_device_info info;
    assert_ok(mr_device_probe(0, &info, &error));
    return info;
}

static void assert_refused(uint32_t index, const char *reason) {
    mr_device *device = NULL;
    moraine_error error;
    assert_int_equal(mr_device_open(index, &device, &error), MORAINE_ERROR_DEVICE);
    if (!strstr(error.message, reason))
        fail_with("\"%s\" is not in \"%s\"", reason, error.message);
    assert_int_equal(mock.contexts, 0);
}

static void probes_without_a_context(void **state) {
    (void)state;
    mock.display = true;
    mr_device_info info = probe();
    assert_string_equal(info.name, "Mock 9000");
    assert_string_equal(info.target, "sm_86");
    assert_string_equal(info.driver, "CUDA 12.8");
    assert_int_equal(info.vram_total, 24 * MR_GIB);
    assert_int_equal(info.vram_free, 22 * MR_GIB);
    assert_int_equal(info.shared_bytes, 99 << 10);
    assert_int_equal(info.multiprocessors, 132);
    assert_int_equal(info.l2_bytes, 50 << 20);
    assert_true(info.drives_display);

    mock.no_nvml = true;
    assert_int_equal(probe().vram_free, 24 * MR_GIB);
    mock.watchdog = true;
    assert_int_equal(probe().vram_free, 23 * MR_GIB);
    assert_int_equal(mock.contexts_ever, 0);
}

static void says_why_a_gpu_is_unusable(void **state) {
    assert_refused(1, "there is no GPU 1: the drivers find 1");
    mock.module_result = MR_RESULT_OUT_OF_MEMORY;
    assert_refused(0, "cannot load the kernels: unknown error (CUDA error 2). Close other programs");
    mock.driver_version = 11080;
    assert_refused(0, "supports CUDA 11.8, and this build's sm_86 kernels need 12.0: update the driver");
    mock.driver_version = 12040;
    mock.capability = 120;
    assert_refused(0, "compute_80 kernels need 12.8");
    mock.capability = 75;
    assert_refused(0, "no kernels for the Mock 9000: build again with MORAINE_GPU_TARGETS=sm_75");
    mock.capability = 61;
    assert_refused(0, "(sm_61) is too old");

    plug_in(state);
    mock.init_result = MR_CUDA_ERROR_NO_DEVICE;
    assert_refused(0, "finds no GPU");
    mock.init_result = MR_CUDA_ERROR_STUB_LIBRARY;
    assert_refused(0, "no NVIDIA driver");
    mock.init_result = MR_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    assert_refused(0, "restart the computer");
}

static void says_when_the_build_has_no_sound_kernels(void **state) {
    (void)state;
    const mr_image *chosen = NULL;
    moraine_error error;
    assert_int_equal(mr_image_choose(&(mr_image){0}, "GPU", 86, 12080, &chosen, &error),
                     MORAINE_ERROR_DEVICE);
    assert_non_null(strstr(error.message, "install the CUDA toolkit"));

    mr_image cut = mr_images[0];
    cut.packed_bytes--;
    char *code = NULL;
    assert_int_equal(mr_image_unpack(&cut, &code, &error), MORAINE_ERROR_DEVICE);
    assert_null(code);
}

static void loads_every_kernel_of_the_best_target(void **state) {
    static const struct {
        int capability;
        const char *loaded;
    } gpus[] = {{80, "s80as80b"}, {86, "s86as86b"}, {89, "s86as86b"}, {90, "p80ap80b"}};
    for (size_t i = 0; i < MR_COUNT(gpus); i++) {
        plug_in(state);
        mock.capability = gpus[i].capability;
        mr_device *device = NULL;
        assert_ok(mr_device_open(0, &device, &error));
        assert_string_equal(mock.loaded, gpus[i].loaded);
        assert_non_null(mr_device_kernel(device, "sort"));
        assert_int_equal(mock.functions, 3);
        assert_int_equal(mock.flags, MR_CU_CTX_SCHED_SPIN);
        assert_int_equal(mock.shared_bytes, 99 << 10);
        assert_int_equal(mock.carve_out, 100);
        assert_int_equal(mock.stack_bytes, 8 * strlen("multiply"));
        mr_device_close(device);
        assert_int_equal(mock.modules, 0);
        assert_int_equal(mock.contexts, 0);
    }
}

/* Kernels from the PTX of an older GPU do not wait for the kernel before them. */
static void overlaps_kernels_only_if_they_wait(void **state) {
    static const struct {
        int capability, driver_version, dependent_launches;
    } gpus[] = {{100, 12080, 1}, {100, 12020, 0}, {90, 12080, 0}, {89, 12080, 0}};
    for (size_t i = 0; i < MR_COUNT(gpus); i++) {
        plug_in(state);
        mock.capability = gpus[i].capability;
        mock.driver_version = gpus[i].driver_version;
        mr_device *device = NULL;
        assert_ok(mr_device_open(0, &device, &error));
        mr_stream *stream = mr_stream_new(device);
        mr_kernel *kernel = mr_device_kernel(device, "sort");
        mr_stream_launch(stream, kernel, (mr_grid){1, 1, 1}, 32, 0, &i, sizeof i);
        assert_int_equal(mock.dependent_launches, gpus[i].dependent_launches);
        mr_stream_capture_begin(stream);
        mr_stream_launch(stream, kernel, (mr_grid){1, 1, 1}, 32, 0, &i, sizeof i);
        assert_non_null(mr_stream_capture_end(stream));
        assert_int_equal(mock.dependent_launches, 2 * gpus[i].dependent_launches);
        mr_device_close(device);
    }
}

/* The process takes 1 GiB after the open, and another program takes 4. */
static void assert_measures(uint64_t context, uint64_t used) {
    mr_device *device = NULL;
    assert_ok(mr_device_open(0, &device, &error));
    const mr_device_info *info = mr_device_describe(device);
    assert_int_equal(info->vram_context, context);
    assert_int_equal(info->vram_free - info->vram_context, mock_free_bytes());
    mock.allocated += MR_GIB;
    mock.others += 4 * MR_GIB;
    assert_int_equal(mr_device_vram_used(device), context + used);
    mr_device_close(device);
}

static void measures_its_own_vram(void **state) {
    assert_measures(300 * MR_MIB, MR_GIB);
    plug_in(state);
    mock.pid += 1000; /* a container */
    assert_measures(300 * MR_MIB, MR_GIB);
}

static void errs_on_the_high_side_without_a_process_list(void **state) {
    mock.no_process_list = true;
    assert_measures(300 * MR_MIB, 5 * MR_GIB);
    plug_in(state);
    mock.no_nvml = true;
    assert_measures(probe().vram_context, 5 * MR_GIB);
    plug_in(state);
    mock.no_nvml = true;
    mock.others = 0;
    assert_measures(300 * MR_MIB, 5 * MR_GIB);
}

static void assert_part_refused(uint64_t multiprocessors, const char *reason) {
    mr_device *device = NULL;
    moraine_error error;
    assert_int_equal(mr_device_open_part(0, multiprocessors, &device, &error), MORAINE_ERROR_ARGUMENT);
    if (!strstr(error.message, reason))
        fail_with("\"%s\" is not in \"%s\"", reason, error.message);
    assert_int_equal(mock.contexts, 0);
}

static void opens_a_part_of_the_multiprocessors(void **state) {
    (void)state;
    for (uint32_t count = 28; count <= 132; count += 104) {
        mr_device *device = NULL;
        assert_ok(mr_device_open_part(0, count, &device, &error));
        assert_int_equal(mr_device_describe(device)->multiprocessors, count);
        assert_int_equal(mock.green_multiprocessors, count % 132);
        assert_int_equal(mock.green_bound, count < 132);
        mr_device_close(device);
        assert_int_equal(mock.green_multiprocessors, 0);
    }
    assert_part_refused(133, "has only 132");
    assert_part_refused(27, "--multiprocessors to 28, not 27");
    mock.green_result = 801;
    assert_part_refused(28, "(CUDA error 801)): leave out --multiprocessors");
}

int main(void) {
    mr_amdgpu_set_root("/dev/null"); /* which hides any AMD GPU */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(probes_without_a_context, plug_in),
        cmocka_unit_test_setup(says_why_a_gpu_is_unusable, plug_in),
        cmocka_unit_test(says_when_the_build_has_no_sound_kernels),
        cmocka_unit_test(loads_every_kernel_of_the_best_target),
        cmocka_unit_test(overlaps_kernels_only_if_they_wait),
        cmocka_unit_test_setup(opens_a_part_of_the_multiprocessors, plug_in),
        cmocka_unit_test_setup(measures_its_own_vram, plug_in),
        cmocka_unit_test_setup(errs_on_the_high_side_without_a_process_list, plug_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
