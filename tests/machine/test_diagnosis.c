/* The doctor's verdicts on machines that are only described, and what it reads of a GPU's slot. */
#include "base/numbers.h"
#include "base/os_system.h"
#include "base/path.h"
#include "machine/diagnosis.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <stdio.h>
#include <unistd.h>

static const moraine_gpu DISCRETE = {.vram_total = 24 * MR_GIB, .vram_free = 22 * MR_GIB, .link_rate = 25e9};
static const moraine_gpu HALO = {.target = "gfx1151",
                                 .firmware = "0x80",
                                 .integrated = true,
                                 .carve_out = MR_GIB / 2,
                                 .shared_limit = 58 * MR_GIB};
static const moraine_machine HEALTHY = {.cpu_kernels = "AVX2",
                                        .threads = 8,
                                        .ram_installed = 64 * MR_GIB,
                                        .ram_allowed = 64 * MR_GIB,
                                        .ram_available = 55 * MR_GIB,
                                        .ram_rate = 45e9,
                                        .huge_pages = "madvise",
                                        .locked_limit = 8 * MR_MIB,
                                        .file_limit = 1024,
                                        .disk_rate = 3e9,
                                        .disk_seconds = 1e-4,
                                        .gpu_count = 2};

static void append(void *text, const moraine_problem *problem) {
    sprintf((char *)text + strlen(text), "%s %s: %s\n", problem->serious ? "error" : "warning",
            problem->subject, problem->message);
}

/* There is one problem, which starts with `finding` and has `remedy`; or none, if `finding` is empty. */
static void assert_diagnosis(const moraine_machine *machine, const char *finding, const char *remedy) {
    char text[4096] = "";
    mr_diagnose(machine, append, text);
    if (strncmp(text, finding, strlen(finding)) != 0 ||
        strlen(text) != (*finding ? strcspn(text, "\n") + 1 : 0))
        fail_with("expected \"%s\" alone, and got: %s", finding, text);
    assert_contains(text, remedy);
}

/* `change` may alter the machine `m` and its GPUs `gpu` and `halo`. */
#define FINDS(change, finding, remedy)                                                                       \
    do {                                                                                                     \
        moraine_gpu gpu = DISCRETE, halo = HALO;                                                             \
        moraine_machine m = HEALTHY;                                                                         \
        m.gpus = (const moraine_gpu *const[]){&gpu, &halo};                                                  \
        change;                                                                                              \
        assert_diagnosis(&m, finding, remedy);                                                               \
    } while (0)
#define ACCEPTS(change) FINDS(change, "", "")

static void hosts(void **state) {
    (void)state;
    ACCEPTS((void)m);
    ACCEPTS(m = (moraine_machine){0}); /* nothing is known */
    FINDS(m.cpu_kernels = "reference", "warning cpu: the processor offers no AVX2", "virtual machine");
    FINDS(m.cpu_quota = 8, "warning limits: a quota holds this process to 8", "CPUQuota");
    ACCEPTS(m.cpu_quota = 12);
    FINDS(m.ram_allowed = 56 * MR_GIB, "warning limits: this process may use only 56.0 of the 64.0",
          "MemoryMax");
    FINDS(m.ram_available = 20 * MR_GIB, "warning ram: other programs leave only 20.0", "Close");
    FINDS(m.ram_rate = 17e9, "warning ram: RAM delivers only 17.0 GB/s", "XMP");
    ACCEPTS((m.ram_rate = 17e9, m.threads = 2));
    FINDS(m.huge_pages = "never", "warning ram: huge pages are off", "transparent_hugepage");
    FINDS(m.disk_rate = 0.5e9, "warning disk: the disk reads only 500 MB/s", "NVMe");
    FINDS((m.disk_rate = 0.1e9, m.disk_seconds = 8e-3), "warning disk: a small read from the disk takes 8.0",
          "SSD");
    FINDS(m.file_limit = 256, "warning limits: a process may open only 256", "ulimit -Hn");
}

static void gpus(void **state) {
    (void)state;
    FINDS((m.gpu_count = 0, m.no_gpu = "no driver"), "warning gpu: no GPU is found", "no driver");
    FINDS(halo.refusal = "too old", "warning gpu: GPU 1 cannot be used", "too old");
    FINDS((gpu.refusal = "too old", m.gpu_count = 1), "error gpu: GPU 0 cannot be used", "too old");
    FINDS((gpu.refusal = "it fails", gpu.test_failure = "a check"), "error gpu: GPU 0 cannot", "it fails");
    FINDS(gpu.fallbacks = "eager mode", "warning gpu: GPU 0 fails part of the self-test", "eager mode");
    FINDS(gpu.pin_failure = "no pins", "warning limits: no pins", "ulimit -l");
    FINDS((gpu.pin_failure = "no pins", m.system = "Windows 10.0"), "warning limits: no pins", "Close");
    FINDS(gpu.vram_free = 12 * MR_GIB, "warning gpu: other programs hold 12.0", "Close");
    FINDS(gpu.link_rate = 3.2e9, "warning gpu: GPU 0's link carries only 3.2 GB/s", "x16 slot");
}

static void integrated_gpus(void **state) {
    (void)state;
    FINDS(halo.shared_limit = 32 * MR_GIB, "warning gpu: GPU 1 may use only 32.0 of the 64.0 GiB",
          "ttm.pages_limit=15099494 ");
    FINDS((halo.shared_limit = 32 * MR_GIB, m.system = "Windows 10.0"),
          "warning gpu: GPU 1 may use only 32.0", "Variable Graphics Memory");
    ACCEPTS((halo.shared_limit = 32 * MR_GIB, halo.carve_out = 96 * MR_GIB));
    FINDS(halo.firmware = "0x7c", "warning gpu: GPU 1 has firmware 0x7c", "linux-firmware");
    FINDS(halo.firmware = "0x83", "warning gpu: GPU 1 has firmware 0x83", "linux-firmware");
    ACCEPTS(halo.firmware = "0x86");
    ACCEPTS(halo.firmware = NULL);
    ACCEPTS((halo.firmware = "0x7c", halo.target = "gfx1103"));
}

static void put(const char *folder, const char *name, const char *text) {
    scratch_write(mr_path_of("sys/devices/%s/%s", folder, name).text, text, strlen(text));
}

static void a_card_behind_its_own_switch(void **state) {
    (void)state;
    put("root/slot", "current_link_width", "4\n");
    put("root/slot", "current_link_speed", "8.0 GT/s PCIe\n");
    put("root/slot/gpu", "current_link_width", "16\n");
    put("root/slot/gpu", "current_link_speed", "16.0 GT/s PCIe\n");
    put("root/slot/gpu", "fw_version/mes_fw_version", "0x00000080\n");
    scratch_write("sys/bus/pci/devices/other", "", 0);
    assert_int_equal(
        symlink("../../../devices/root/slot/gpu", scratch_path("sys/bus/pci/devices/0000:c3:00.0")), 0);
    const mr_path root = mr_path_of("%s", scratch_path(""));
    const mr_pci_device found = mr_pci_describe(root.text, "0000:C3:00.0");
    assert_int_equal(found.lanes, 4);
    assert_true(found.transfers == 8e9);
    assert_string_equal(found.firmware, "0x80");
    assert_int_equal(mr_pci_describe(root.text, "0000:04:00.0").lanes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hosts),
        cmocka_unit_test(gpus),
        cmocka_unit_test(integrated_gpus),
        cmocka_unit_test_setup_teardown(a_card_behind_its_own_switch, scratch_create, scratch_remove),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
