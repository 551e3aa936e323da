/* Finding, refusing, numbering and opening AMD GPUs, against mock libraries and a mock /sys. A process loads
 * one runtime, so each way of finding one has a process of its own. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/path.h"
#include "device/cuda_api.h"
#include "device/driver_amdgpu.h"
#include "device/mock.h"
#include "device/mock_hip.h"
#include "device/pinning.h"
#include "support/contains.h"
#include "support/pages.h"
#include "support/scratch.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const first_file[] = {"add", NULL}, *const second_file[] = {"sort", NULL};

const mr_image mr_images[] = {
    {"gfx1012", 0, false, 0, first_file, MOCK_CODE("g10a")},
    {"gfx1100", 0, false, 0, first_file, MOCK_CODE("g11a")},
    {"gfx1151", 0, false, 0, first_file, MOCK_CODE("halo")},
    {"sm_86", 86, false, 12080, first_file, MOCK_CODE("s86a")},
    {"gfx1100", 0, false, 0, second_file, MOCK_CODE("g11b")},
    {0},
};

static const char *library; /* that this process should find */
static mock_runtime *runtime;

static void write_text(mr_path path, const char *text) {
    scratch_write(path.text, text, strlen(text));
}

static void write_number(mr_path path, uint64_t number) {
    char text[32];
    snprintf(text, sizeof text, "%llu\n", (unsigned long long)number);
    write_text(path, text);
}

/* Adds a GPU as the runtime sees it. */
static void add_gpu(const char *name, const char *target, uint64_t vram) {
    mr_hip_properties *gpu = &runtime->gpus[runtime->count++];
    *gpu = (mr_hip_properties){.totalGlobalMem = {vram},
                               .sharedMemPerBlock = {64 << 10},
                               .warpSize = {32},
                               .multiProcessorCount = {48},
                               .l2CacheSize = {6 << 20}};
    snprintf(gpu->name, sizeof gpu->name, "%s", name);
    snprintf(gpu->gcnArchName, sizeof gpu->gcnArchName, "%s", target);
}

/* Describes that GPU as the kernel does, with 2 GiB in use. Node 0 is the processor. */
static void list_gpu(int device, int version, uint64_t vram) {
    const char *nodes = "sys/class/kfd/kfd/topology/nodes";
    char properties[128];
    snprintf(properties, sizeof properties,
             "simd_count 192\ngfx_target_version %d\nlocation_id %d\ndomain 0\n", version,
             (0xc0 + device) << 8);
    write_text(mr_path_of("%s/0/properties", nodes), "gfx_target_version 0\nlocation_id 0\ndomain 0\n");
    write_text(mr_path_of("%s/%d/properties", nodes, device + 1), properties);
    write_number(mr_path_of("%s/%d/gpu_id", nodes, device + 1), 7000 + device);
    write_number(mr_path_of("sys/bus/pci/devices/0000:c%d:00.0/mem_info_vram_total", device), vram);
    write_number(mr_path_of("sys/bus/pci/devices/0000:c%d:00.0/mem_info_vram_used", device), 2 * MR_GIB);
}

/* A machine with the kernel's driver, and no GPU yet. */
static int boot(void **state) {
    static mr_path root;
    int failed = scratch_create(state);
    root = mr_path_of("%s", scratch_path(""));
    mr_amdgpu_set_root(root.text);
    scratch_write("dev/kfd", "", 0);
    mock = (mock_gpu){.init_result = MR_CUDA_ERROR_NO_DEVICE, .driver_version = 12080, .capability = 86};
    if (runtime)
        *runtime = (mock_runtime){.version = 50731921, .free = 23 * MR_GIB};
    return failed;
}
#define BOOTED(test) cmocka_unit_test_setup_teardown(test, boot, scratch_remove)

static mr_device_info probe(uint32_t index) {
    mr_device_info info;
    assert_ok(mr_device_probe(index, &info, &error));
    return info;
}

static void assert_refused(uint32_t index, const char *reason) {
    mr_device *device = NULL;
    moraine_error error;
    assert_int_equal(mr_device_open(index, &device, &error), MORAINE_ERROR_DEVICE);
    assert_contains(error.message, reason);
}

static void assert_chosen(uint32_t expected) {
    uint32_t index = 99;
    assert_ok(mr_device_choose(&index, &error));
    assert_int_equal(index, expected);
}

static void assert_none_chosen(const char *reason) {
    moraine_error error;
    assert_int_equal(mr_device_choose(&(uint32_t){0}, &error), MORAINE_ERROR_DEVICE);
    assert_contains(error.message, reason);
}

static void describes_a_gpu(void **state) {
    (void)state;
    add_gpu("Radeon Mock", "gfx1012:xnack-", 24 * MR_GIB);
    mr_device_info info = probe(0);
    assert_string_equal(info.name, "Radeon Mock");
    assert_string_equal(info.target, "gfx1012");
    assert_string_equal(info.driver, "HIP 5.7");
    assert_string_equal(info.driver_release, "5.7.31921");
    assert_int_equal(info.kernels_digest, mr_images_digest(mr_images, "gfx1012"));
    assert_true(info.kernels_digest && info.kernels_digest != mr_images_digest(mr_images, "gfx1151"));
    assert_string_equal(info.library, library);
    assert_int_equal(info.vram_total, 24 * MR_GIB);
    assert_int_equal(info.shared_bytes, 64 << 10);
    assert_int_equal(info.multiprocessors, 48);
    assert_int_equal(info.l2_bytes, 6 << 20);
    assert_false(info.integrated);
    /* Without the kernel's word, a desktop is assumed. */
    assert_true(info.drives_display);
    assert_int_equal(info.vram_free, 23 * MR_GIB);

    list_gpu(0, 100102, 24 * MR_GIB);
    const char *outputs = "sys/bus/pci/devices/0000:c0:00.0/drm/card1/card1";
    write_text(mr_path_of("%s-DP-1/enabled", outputs), "disabled\n");
    assert_int_equal(probe(0).vram_free, 22 * MR_GIB);
    assert_false(probe(0).drives_display);
    write_text(mr_path_of("%s-HDMI-A-1/enabled", outputs), "enabled\n");
    assert_true(probe(0).drives_display);
}

static void says_why_there_is_no_gpu(void **state) {
    (void)state;
    assert_refused(0, "the NVIDIA driver finds no GPU");
    assert_refused(0, "finds no GPU: check rocminfo, ROCR_VISIBLE_DEVICES");
    runtime->init_result = MR_hipErrorInvalidDevice;
    assert_none_chosen("finds no GPU: check rocminfo");
    runtime->init_result = 999;
    assert_refused(0, "HIP runtime cannot start: mock failure (HIP error 999)");
    assert_int_equal(unlink(scratch_path("dev/kfd")), 0);
    assert_refused(0, "no AMD driver is loaded");
    list_gpu(0, 110000, 24 * MR_GIB);
    assert_refused(0, "--device /dev/kfd");
}

static void names_a_gpu_that_it_cannot_use(void **state) {
    (void)state;
    static const char *const gpus[][2] = {
        {"gfx906:sramecc+:xnack-", "the Old (gfx906) runs waves of 64 lanes"},
        {"gfx1010:xnack-", "no kernels for the Old (gfx1010): use a GPU that"},
        {"gfx1201", "build again with MORAINE_GPU_TARGETS=gfx1201"},
    };
    for (size_t i = 0; i < MR_COUNT(gpus); i++) {
        runtime->count = 0;
        add_gpu("Old", gpus[i][0], 8 * MR_GIB);
        *runtime->gpus[0].warpSize = i ? 32 : 64;
        assert_refused(0, gpus[i][1]);
        assert_none_chosen(gpus[i][1]);
    }
    add_gpu("New", "gfx1100", 24 * MR_GIB);
    assert_chosen(1);
    runtime->module_result = MR_RESULT_OUT_OF_MEMORY;
    assert_refused(1, "cannot load the kernels: mock failure (HIP error 2). Close other programs");
    assert_int_equal(runtime->modules, 0);
    runtime->version = 50631061;
    assert_refused(1, "is HIP 5.6: install a newer ROCm");
}

static void numbers_span_vendors(void **state) {
    (void)state;
    add_gpu("Radeon Mock", "gfx1100", 24 * MR_GIB);
    assert_chosen(0);
    mock.init_result = 0;
    assert_string_equal(probe(0).name, "Mock 9000");
    assert_string_equal(probe(1).name, "Radeon Mock");
    assert_refused(2, "there is no GPU 2: the drivers find 2");
    assert_chosen(0);
    mock.capability = 61;
    assert_chosen(1);
}

static void tells_where_an_integrated_gpu_takes_its_memory(void **state) {
    (void)state;
    add_gpu("Halo", "gfx1151", 96 * MR_GIB);
    assert_true(probe(0).vram_in_ram);
    assert_int_equal(probe(0).shared_limit, 96 * MR_GIB);

    list_gpu(0, 110501, MR_GIB / 2);
    write_number(mr_path_of("sys/bus/pci/devices/0000:c0:00.0/mem_info_gtt_total"), 96 * MR_GIB);
    write_number(mr_path_of("sys/bus/pci/devices/0000:c0:00.0/mem_info_gtt_used"), MR_GIB);
    write_number(mr_path_of("sys/module/ttm/parameters/pages_limit"), 62 * MR_GIB / 4096);
    mr_device_info info = probe(0);
    assert_true(info.integrated && info.vram_in_ram);
    assert_int_equal(info.carve_out, MR_GIB / 2);
    assert_int_equal(info.shared_limit, 62 * MR_GIB);
    assert_int_equal(info.vram_free, 61 * MR_GIB);
    write_number(mr_path_of("sys/module/amdttm/parameters/pages_limit"), 80 * MR_GIB / 4096);
    assert_int_equal(probe(0).shared_limit, 80 * MR_GIB);

    list_gpu(0, 110501, 96 * MR_GIB);
    assert_false(probe(0).vram_in_ram);
    assert_int_equal(probe(0).vram_free, 94 * MR_GIB);
    *runtime->gpus[0].totalGlobalMem = 16 * MR_GIB; /* a kernel that passes over the carve-out */
    assert_true(probe(0).vram_in_ram);

    assert_chosen(0);
    *runtime->gpus[0].multiProcessorCount = 1;
    assert_none_chosen("the Halo is a small integrated GPU, which is used only on request: --devices 0");
    *runtime->gpus[0].multiProcessorCount = 20;

    /* A GPU comes first, but not a gfx1103 that is passed off as one, or one that the runtime calls
     * integrated. */
    add_gpu("780M", "gfx1100", 16 * MR_GIB);
    assert_chosen(1);
    *runtime->gpus[1].integrated = 1;
    assert_chosen(0);
    *runtime->gpus[1].integrated = 0;
    list_gpu(1, 110003, 4 * MR_GIB);
    assert_chosen(0);
}

static mr_device *open_second_gpu(void) {
    add_gpu("First", "gfx1012", 8 * MR_GIB);
    add_gpu("Second", "gfx1100", 24 * MR_GIB);
    list_gpu(0, 100102, 8 * MR_GIB);
    list_gpu(1, 110000, 24 * MR_GIB);
    mr_device *device = NULL;
    assert_ok(mr_device_open(1, &device, &error));
    return device;
}

static void loads_and_launches_its_own_kernels(void **state) {
    (void)state;
    mr_device *device = open_second_gpu();
    assert_int_equal(runtime->flags, MR_hipDeviceScheduleSpin);
    runtime->device = 0;
    mr_device_bind(device);
    assert_int_equal(runtime->device, 1);

    mr_stream_launch(mr_stream_new(device), mr_device_kernel(device, "sort"), (mr_grid){2, 3, 4}, 64, 512,
                     "abc", 4);
    assert_string_equal(runtime->launched, "sort<2,3,4><64,1,1><512>(abc)");
    void *host = NULL;
    assert_ok(mr_device_alloc_host(device, 64, "a mailbox", &host, &(mr_address){0}, &error));
    assert_int_equal(runtime->host_flags, MR_HOST_MAPPED | MR_hipHostMallocCoherent);
    mr_device_free_host(device, host);
    assert_ok(mr_device_check(device, &error));
    mr_device_close(device);
    assert_string_equal(runtime->unloaded, "g11ag11b");
    assert_int_equal(runtime->modules, 0);
}

static void measures_its_own_vram(void **state) {
    (void)state;
    mr_device *device = open_second_gpu();
    assert_int_equal(mr_device_describe(device)->vram_free, 22 * MR_GIB);
    runtime->free -= 5 * MR_GIB;
    assert_int_equal(mr_device_vram_used(device), 5 * MR_GIB);
    write_number(mr_path_of("sys/class/kfd/kfd/proc/%d/vram_7001", (int)getpid()), MR_GIB);
    assert_int_equal(mr_device_vram_used(device), MR_GIB);
    mr_device_close(device);

    assert_ok(mr_device_open(1, &device, &error));
    assert_int_equal(mr_device_describe(device)->vram_free, 18 * MR_GIB);
    mr_device_close(device);
}

/* With ROCR_VISIBLE_DEVICES the runtime's first GPU is the kernel's second, which is found by its address.
 */
static void follows_the_runtime_past_a_hidden_gpu(void **state) {
    (void)state;
    add_gpu("Visible", "gfx1100", 24 * MR_GIB);
    list_gpu(0, 110000, 24 * MR_GIB);
    list_gpu(1, 110003, MR_GIB / 2);
    const mr_path nodes = mr_path_of("%s", scratch_path("sys/class/kfd/kfd/topology/nodes"));
    for (const char *move = "132132"; *move; move += 2)
        assert_int_equal(rename(mr_path_of("%s/%c", nodes.text, move[0]).text,
                                mr_path_of("%s/%c", nodes.text, move[1]).text),
                         0);
    assert_int_equal(mr_device_count(), 1);
    assert_false(probe(0).integrated);
    assert_int_equal(probe(0).vram_free, 22 * MR_GIB);
}

#define BLOCK (2 * MR_MIB)

/* From now on, the process may lock one block, even as root. */
static void limit_locking(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {{0}};
    assert_int_equal(syscall(SYS_capget, &header, none), 0);
    none[0].effective &= ~(1U << CAP_IPC_LOCK);
    assert_int_equal(syscall(SYS_capset, &header, none), 0);
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){.rlim_cur = 0, .rlim_max = BLOCK}) != 0)
        skip_because("this process may not lock 2 MiB");
}

/* Allocates and pins. `refusal` is part of the error, if there should be one. */
static mr_host_block pin_block(mr_device *device, mr_pinning expected, const char *refusal) {
    mr_host_block block;
    moraine_error error;
    assert_true(mr_host_block_alloc(device, BLOCK, true, &block));
    assert_int_equal(block.pinning, expected);
    mr_host_block_prepare(&block);
    block.data[0] = block.data[BLOCK - 1] = 1;
    assert_int_equal(mr_host_block_pin(device, &block, &error), refusal ? MORAINE_ERROR_MEMORY : MORAINE_OK);
    assert_int_equal(block.address == 0, refusal != NULL);
    if (refusal)
        assert_contains(error.message, refusal);
    assert_ok(mr_device_check(device, &error));
    return block;
}

static void free_blocks(mr_device *device, mr_host_block *blocks, size_t count) {
    for (size_t i = 0; i < count; i++)
        mr_host_block_free(device, &blocks[i]);
    assert_int_equal(runtime->registered, 0);
}

static void a_gpu_registers_only_what_cannot_be_swapped_out(void **state) {
    (void)state;
    limit_locking();
    mr_device *device = open_second_gpu();
    assert_true(runtime->avoids_userptr);
    write_number(mr_path_of("sys/module/ttm/parameters/pages_limit"), 3 * BLOCK / 4096);
    write_text(mr_path_of("proc/meminfo"), "SwapCached:  0 kB\nSwapTotal:       8388604 kB\n");
    for (int round = 0; round < 2; round++) {
        mr_host_block blocks[4];
        blocks[0] = pin_block(device, MR_PINNING_REGISTER, NULL);
        assert_true(pages_have(blocks[0].data, "lo") && !pages_have(blocks[0].data, "hg"));
        blocks[1] = pin_block(device, MR_PINNING_DRIVER, NULL);
        blocks[2] = pin_block(device, MR_PINNING_DRIVER, NULL);
        blocks[3] = pin_block(device, MR_PINNING_NONE, "raise `ulimit -l`");
        assert_int_equal(runtime->registered, 1);
        free_blocks(device, blocks, 4);
    }

    write_text(mr_path_of("proc/meminfo"), "SwapCached:  0 kB\nSwapTotal:       0 kB\n");
    mr_host_block blocks[3];
    for (int i = 0; i < 3; i++)
        blocks[i] = pin_block(device, MR_PINNING_REGISTER, NULL);
    assert_int_equal(runtime->registered, 3);
    free_blocks(device, blocks, 3);
    mr_device_close(device);
}

static void an_integrated_gpu_registers_nothing(void **state) {
    (void)state;
    add_gpu("780M", "gfx1100", 16 * MR_GIB); /* as HSA_OVERRIDE_GFX_VERSION has it */
    list_gpu(0, 110003, 4 * MR_GIB);
    write_number(mr_path_of("sys/bus/pci/devices/0000:c0:00.0/mem_info_gtt_total"), 16 * MR_GIB);
    mr_device *device = NULL;
    assert_ok(mr_device_open(0, &device, &error));
    mr_host_block blocks[3];
    blocks[0] = pin_block(device, MR_PINNING_DRIVER, NULL);
    runtime->host_result = MR_RESULT_OUT_OF_MEMORY;
    blocks[1] = pin_block(device, MR_PINNING_NONE, "raise ttm.pages_limit");
    runtime->host_result = MR_RESULT_OK;
    write_number(mr_path_of("sys/bus/pci/devices/0000:c0:00.0/mem_info_gtt_used"), 16 * MR_GIB - 2 * BLOCK);
    blocks[2] = pin_block(device, MR_PINNING_NONE, "raise ttm.pages_limit");
    assert_int_equal(runtime->registered, 0);
    free_blocks(device, blocks, 3);
    mr_device_close(device);

    /* Under WSL, registering pins. */
    assert_int_equal(unlink(scratch_path("dev/kfd")), 0);
    scratch_write("dev/dxg", "", 0);
    assert_int_equal(probe(0).registration, MR_REGISTRATION_PINS);
}

/* As on Windows, where the GPU that is not used gets an alias too. */
static void nothing_else_lies_at_an_alias(void **state) {
    (void)state;
    mr_device *device = open_second_gpu();
    mr_device_edit_info(device)->registration = MR_REGISTRATION_ALIAS;
    /* A hole of 16 units between two mappings. */
    enum { UNIT = BLOCK / 4 };
    uint8_t *before = mr_pages_alloc(6 * BLOCK), *hole = before + BLOCK, *after = hole + 4 * BLOCK;
    mr_host_block block;
    assert_true(mr_host_block_alloc(device, BLOCK, true, &block));
    mr_pages_free(hole, 4 * BLOCK);

    static const struct {
        size_t units[2]; /* where each GPU's alias of 4 units starts */
        bool refused;
    } cases[] = {{{6, 1}, false}, {{4, 3}, false}, {{0, 8}, false},
                 {{13, 0}, true}, {{0, 13}, true}, {{9, 9}, false}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        for (int gpu = 0; gpu < 2; gpu++)
            runtime->aliases[gpu] = (uintptr_t)hole + cases[i].units[gpu] * UNIT + 4096;
        moraine_error error;
        assert_int_equal(mr_host_block_pin(device, &block, &error) != MORAINE_OK, cases[i].refused);
        assert_int_equal(runtime->registered, !cases[i].refused);
        assert_int_equal(runtime->device, 1);
        assert_int_equal(block.address, cases[i].refused ? 0 : runtime->aliases[1]);
        if (cases[i].refused)
            assert_contains(error.message, "addresses that the process already uses");
        for (size_t at = 0; !cases[i].refused && at <= BLOCK; at += UNIT / 2)
            for (int gpu = 0; gpu < 2; gpu++)
                assert_true(pages_have(hole + cases[i].units[gpu] * UNIT + 4095 + at, "mr"));
        mr_host_block_unpin(device, &block);
    }
    assert_true(pages_have(after, "wr"));

    runtime->aliases[0] = runtime->aliases[1] = 0;
    assert_ok(mr_host_block_pin(device, &block, &error));
    free_blocks(device, &block, 1);
    mr_pages_free(before, BLOCK);
    mr_pages_free(after, BLOCK);
    mr_device_close(device);
}

/* ROCm holds a file for each piece of mapped virtual memory, which Moraine therefore never asks for. */
static void works_with_few_files(void **state) {
    (void)state;
    enum { USUAL_LIMIT = 1024 };
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){USUAL_LIMIT, USUAL_LIMIT}), 0);
    mr_device_close(open_second_gpu());
    write_number(mr_path_of("sys/class/kfd/kfd/proc/%d/vram_7001", (int)getpid()), MR_GIB);
    for (int round = 0; round <= USUAL_LIMIT; round++) {
        mr_device *device = NULL;
        runtime->unloaded[0] = '\0';
        assert_ok(mr_device_open(1, &device, &error));
        assert_int_equal(mr_device_vram_used(device), MR_GIB);
        mr_device_close(device);
    }
#define NAME_OF(member, symbol) #symbol " "
    assert_null(strstr(MR_HIP_SYMBOLS(NAME_OF), "hipMemCreate"));
}

static void names_a_library_that_does_not_load(void **state) {
    (void)state;
    scratch_write("rocm/lib/libamdhip64.so.6", "damaged", 7);
    setenv("ROCM_PATH", scratch_path("rocm"), 1);
    assert_refused(0, "rocm/lib/libamdhip64.so.6) does not load");
}

static void takes_the_newest_of_rocms_folders(void **state) {
    (void)state;
    setenv("ROCM_PATH", scratch_path("rocm"), 1);
    static const char *const better[] = {
        "rocm/lib/libamdhip64.so.7",           "rocm/core-7.9/lib/libamdhip64.so.7",
        "rocm/core-7.14/lib/libamdhip64.so.7", "rocm/core-10.0/lib/libamdhip64.so.7",
        "rocm/core-10.0/lib/libamdhip64.so.8", "rocm/core-10.0/lib/libamdhip64.so.10",
    };
    scratch_write("rocm/core-10.1/lib/librocblas.so.5", "", 0);
    for (size_t i = 0; i < MR_COUNT(better); i++) {
        scratch_write(better[i], "damaged", 7); /* so that the error names the choice */
        moraine_error error;
        assert_int_equal(mr_hip_load(&(mr_hip){0}, &error), MORAINE_ERROR_DEVICE);
        assert_contains(error.message, mr_path_of("%s) does not load", better[i]).text);
    }
}

static int run_with(const char *path) {
    library = path;
    runtime = dlsym(dlopen(path, RTLD_NOW | RTLD_LOCAL), "mock_hip");
    const struct CMUnitTest tests[] = {
        BOOTED(describes_a_gpu),
        BOOTED(says_why_there_is_no_gpu),
        BOOTED(names_a_gpu_that_it_cannot_use),
        BOOTED(numbers_span_vendors),
        BOOTED(tells_where_an_integrated_gpu_takes_its_memory),
        BOOTED(loads_and_launches_its_own_kernels),
        BOOTED(measures_its_own_vram),
        BOOTED(follows_the_runtime_past_a_hidden_gpu),
        BOOTED(a_gpu_registers_only_what_cannot_be_swapped_out),
        BOOTED(an_integrated_gpu_registers_nothing),
        BOOTED(nothing_else_lies_at_an_alias),
        BOOTED(works_with_few_files),
    };
    return !runtime || cmocka_run_group_tests(tests, NULL, NULL);
}

static int rocm_path_comes_first(void) {
    setenv("ROCM_PATH", MOCKS "/hip5", 1);
    setenv("LD_LIBRARY_PATH", MOCKS "/hip7/lib", 1);
    return run_with(MOCKS "/hip5/lib/libamdhip64.so.5");
}

static int library_path_is_read_in_order(void) {
    setenv("ROCM_PATH", MOCKS "/none", 1);
    setenv("LD_LIBRARY_PATH", MOCKS "::" MOCKS "/hip7/lib:" MOCKS "/hip5/lib", 1);
    return run_with(MOCKS "/hip7/lib/libamdhip64.so.7");
}

static int the_library_is_damaged(void) {
    const struct CMUnitTest tests[] = {BOOTED(names_a_library_that_does_not_load),
                                       BOOTED(takes_the_newest_of_rocms_folders)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void) {
    int (*const cases[])(void) = {rocm_path_comes_first, library_path_is_read_in_order,
                                  the_library_is_damaged};
    int failed = 0;
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        pid_t child = fork();
        if (child == 0)
            return cases[i]();
        int status = 1;
        failed += child < 0 || waitpid(child, &status, 0) != child || status != 0;
    }
    return failed;
}
