/* The doctor's rules for the CPU, RAM, disk, limits and GPUs. */
#include "machine/diagnosis.h"

#include "backend/cpu/cpu.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Bytes a second: less than two channels of DDR4 give, than 8 lanes of PCIe 4, and than any NVMe drive. */
#define SLOW_RAM 25e9
#define SLOW_LINK 10e9
#define SLOW_DISK 0.6e9
#define SPINNING_SECONDS 2e-3

enum {
    SATURATING_THREADS = 4, /* fewer cannot read as fast as RAM delivers */
    MIN_OPEN_FILES = 1024,
    TTM_PAGE = 4096,
    /* Of gfx1151's scheduler, by AMD's answers in ROCm's issue tracker: the first works, and the second was
     * withdrawn. */
    FIRST_GOOD_FIRMWARE = 0x80,
    WITHDRAWN_FIRMWARE = 0x83,
};

typedef struct diagnosis {
    const moraine_machine *machine;
    mr_problem_callback *on_problem;
    void *user;
    bool serious; /* applies to the next problem */
} diagnosis;

__attribute__((format(printf, 3, 4))) static void report(diagnosis *d, const char *subject,
                                                         const char *format, ...) {
    char message[sizeof(moraine_error) + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    d->on_problem(d->user, &(moraine_problem){d->serious, subject, message});
    d->serious = false;
}

static double gib(uint64_t bytes) {
    return (double)bytes / MR_GIB;
}

static bool is(const char *text, const char *word) {
    return text && strcmp(text, word) == 0;
}

static bool runs_windows(const moraine_machine *m) {
    return m->system && strncmp(m->system, "Windows", strlen("Windows")) == 0;
}

static bool is_below(double measured, double minimum) {
    return measured > 0 && measured < minimum;
}

static void check_cpu(diagnosis *d) {
    const moraine_machine *m = d->machine;
    if (is(m->cpu_kernels, mr_cpu_level_name(MR_CPU_REFERENCE)))
        report(
            d, "cpu",
            "the processor offers no AVX2, so it computes experts many times more slowly. In a virtual "
            "machine, pass the host's processor through; otherwise choose a model whose experts fit in VRAM");
    if (m->cpu_quota && m->threads >= m->cpu_quota)
        report(d, "limits",
               "a quota holds this process to %u of the processor's threads. Raise that of its container or "
               "service, as with docker's --cpus or systemd's CPUQuota",
               m->cpu_quota);
}

static void check_ram(diagnosis *d) {
    const moraine_machine *m = d->machine;
    if (m->ram_allowed < m->ram_installed / 10 * 9)
        report(d, "limits",
               "this process may use only %.1f of the %.1f GiB of RAM. Raise the memory limit of its "
               "container or "
               "service, as with docker's --memory or systemd's MemoryMax",
               gib(m->ram_allowed), gib(m->ram_installed));
    if (m->ram_available < m->ram_allowed / 2)
        report(d, "ram",
               "other programs leave only %.1f of %.1f GiB of RAM, and experts that do not fit are read from "
               "the "
               "disk. Close some of them",
               gib(m->ram_available), gib(m->ram_allowed));
    if (is_below(m->ram_rate, SLOW_RAM) && m->threads >= SATURATING_THREADS)
        report(d, "ram",
               "RAM delivers only %.1f GB/s, which bounds the speed of experts on the CPU. Turn on XMP or "
               "EXPO in "
               "the firmware, and check that both memory channels have a module",
               m->ram_rate / 1e9);
    if (is(m->huge_pages, "never"))
        report(d, "ram",
               "huge pages are off, which slows loading and the CPU's experts. Run `echo madvise | sudo tee "
               "/sys/kernel/mm/transparent_hugepage/enabled`");
}

static void check_disk(diagnosis *d) {
    const moraine_machine *m = d->machine;
    if (m->disk_seconds > SPINNING_SECONDS)
        report(d, "disk",
               "a small read from the disk takes %.1f ms, and every token needs some. Keep the models on an "
               "SSD: "
               "see --models-dir",
               m->disk_seconds * 1e3);
    else if (is_below(m->disk_rate, SLOW_DISK))
        report(d, "disk",
               "the disk reads only %.0f MB/s, so a model takes minutes to load. Keep the models on an NVMe "
               "drive: "
               "see --models-dir",
               m->disk_rate / 1e6);
    if (m->file_limit && m->file_limit < MIN_OPEN_FILES)
        report(d, "limits",
               "a process may open only %" PRIu64 " files, and each client of the server takes one. Raise "
               "`ulimit -Hn`, or the service's LimitNOFILE, to %d or more",
               m->file_limit, MIN_OPEN_FILES);
}

static void check_integrated(diagnosis *d, uint32_t index, const moraine_gpu *gpu) {
    const uint64_t ram = d->machine->ram_installed, wanted = ram / 10 * 9;
    const bool confined =
        gpu->shared_limit && gpu->shared_limit + gpu->carve_out < (ram + gpu->carve_out) / 4 * 3;
    if (confined && runs_windows(d->machine))
        report(d, "gpu",
               "GPU %u may use only %.1f of the %.1f GiB of RAM, beside its carve-out of %.1f GiB. Raise "
               "the carve-out: Variable Graphics Memory in AMD Software, or the UMA frame buffer in the "
               "firmware",
               index, gib(gpu->shared_limit), gib(ram), gib(gpu->carve_out));
    else if (confined)
        report(d, "gpu",
               "GPU %u may use only %.1f of the %.1f GiB of RAM, beside its carve-out of %.1f GiB. Add "
               "ttm.pages_limit=%" PRIu64 " to the kernel's command line (amdttm.pages_limit with AMD's DKMS "
               "driver), remove any amdgpu.gttsize, and restart",
               index, gib(gpu->shared_limit), gib(ram), gib(gpu->carve_out), wanted / TTM_PAGE);
    const unsigned long firmware = gpu->firmware ? strtoul(gpu->firmware, NULL, 16) : 0;
    if (is(gpu->target, "gfx1151") && firmware &&
        (firmware < FIRST_GOOD_FIRMWARE || firmware == WITHDRAWN_FIRMWARE))
        report(d, "gpu",
               "GPU %u has firmware %s, with which this chip is known to hang or reset. Update the package "
               "linux-firmware, and restart",
               index, gpu->firmware);
}

static void check_discrete(diagnosis *d, uint32_t index, const moraine_gpu *gpu) {
    const uint64_t taken = gpu->vram_total - MR_MIN(gpu->vram_free, gpu->vram_total);
    if (taken > MR_MAX(2 * MR_GIB, gpu->vram_total / 5))
        report(d, "gpu",
               "other programs hold %.1f of GPU %u's %.1f GiB of VRAM, which could cache experts. Close some "
               "of them",
               gib(taken), index, gib(gpu->vram_total));
    if (is_below(gpu->link_rate, SLOW_LINK))
        report(
            d, "gpu",
            "GPU %u's link carries only %.1f GB/s, which slows prefill. Put the card in the x16 slot nearest "
            "the processor, without a riser, and check the slot's generation in the firmware",
            index, gpu->link_rate / 1e9);
}

static void check_gpu(diagnosis *d, uint32_t index, bool any_usable) {
    const moraine_gpu *gpu = d->machine->gpus[index];
    if (gpu->refusal) {
        d->serious = !any_usable || gpu->test_failure;
        report(d, "gpu", "GPU %u cannot be used: %s", index, gpu->refusal);
        return;
    }
    if (gpu->fallbacks)
        report(d, "gpu",
               "GPU %u fails part of the self-test, so it runs more slowly, with %s. That is most likely a "
               "fault of Moraine's, or of the compiler that built its kernels: please report all that is "
               "printed here",
               index, gpu->fallbacks);
    if (gpu->pin_failure)
        report(d, "limits", "%s. Experts then reach GPU %u more slowly. %s", gpu->pin_failure, index,
               runs_windows(d->machine) ? "Close other programs that use the GPU"
                                        : "Raise `ulimit -l`, or give a container --ulimit memlock=-1");
    (gpu->integrated ? check_integrated : check_discrete)(d, index, gpu);
}

void mr_diagnose(const moraine_machine *machine, mr_problem_callback *on_problem, void *user) {
    diagnosis d = {machine, on_problem, user, false};
    bool any_usable = false;
    for (uint32_t index = 0; index < machine->gpu_count; index++)
        any_usable |= !machine->gpus[index]->refusal;
    for (uint32_t index = 0; index < machine->gpu_count; index++)
        check_gpu(&d, index, any_usable);
    if (machine->no_gpu)
        report(&d, "gpu", "no GPU is found, so all runs on the CPU. If there is one, see to its driver: %s",
               machine->no_gpu);
    check_cpu(&d);
    check_ram(&d);
    check_disk(&d);
}
