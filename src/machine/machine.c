/* moraine_machine: what `moraine doctor` reports. It gathers what the system and the drivers say, measures
 * bandwidths, runs each GPU's self-test, and lists the problems. */
#include "backend/cpu/cpu.h"
#include "base/abi.h"
#include "base/callbacks.h"
#include "base/os_system.h"
#include "base/quota.h"
#include "machine/bandwidth.h"
#include "machine/diagnosis.h"
#include "selftest/selftest.h"

#include <cpuid.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct allocation {
    struct allocation *next;
    max_align_t bytes[];
} allocation;

typedef struct survey {
    moraine_machine machine; /* first, so that it leads to the rest */
    allocation *allocations; /* all that it points to */
    bool out_of_memory;
    moraine_gpu **gpus;
    const moraine_problem **problems;
} survey;

/* Zeroed. NULL when RAM runs out, which the survey records. */
static void *allocate(survey *s, size_t bytes) {
    allocation *made = calloc(1, sizeof *made + bytes);
    s->out_of_memory |= !made;
    if (!made)
        return NULL;
    made->next = s->allocations;
    s->allocations = made;
    return made->bytes;
}

/* NULL for no text. */
static const char *copy_text(survey *s, const char *text) {
    char *copy = text && text[0] ? allocate(s, strlen(text) + 1) : NULL;
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

void moraine_machine_free(moraine_machine *machine) {
    survey *s = (survey *)machine;
    while (s && s->allocations) {
        allocation *next = s->allocations->next;
        free(s->allocations);
        s->allocations = next;
    }
    free(s);
}

/* ---- What the system and the drivers say ---- */

static const char *name_processor(survey *s) {
    unsigned words[13] = {0};
    for (unsigned *at = words, leaf = 0x80000002; at < words + 12; at += 4, leaf++)
        __get_cpuid(leaf, at, at + 1, at + 2, at + 3);
    char *name = (char *)words + strspn((char *)words, " ");
    for (size_t end = strlen(name); end && name[end - 1] == ' ';)
        name[--end] = '\0';
    return copy_text(s, name);
}

static void describe_host(survey *s) {
    const mr_system system = mr_system_describe();
    const mr_quota quota = mr_quota_find();
    s->machine = (moraine_machine){.system = copy_text(s, system.name),
                                   .cpu = name_processor(s),
                                   .cpu_kernels = mr_cpu_level_name(mr_cpu_detect()),
                                   .cpu_quota = quota.processors == UINT32_MAX ? 0 : quota.processors,
                                   .threads = mr_thread_pool_default_threads(),
                                   .ram_installed = system.ram_installed,
                                   .ram_allowed = quota.ram_total,
                                   .ram_available = quota.ram_available,
                                   .huge_pages = copy_text(s, system.huge_pages),
                                   .locked_limit = system.locked_limit,
                                   .file_limit = system.file_limit};
}

static void describe_link(survey *s, moraine_gpu *gpu) {
    const mr_pci_device slot = gpu->bus_id ? mr_pci_describe("", gpu->bus_id) : (mr_pci_device){0};
    gpu->firmware = copy_text(s, slot.firmware);
    gpu->link_lanes = gpu->integrated ? 0 : slot.lanes;
    gpu->link_transfers = gpu->integrated ? 0 : slot.transfers;
}

static void describe_gpu(survey *s, uint32_t index, moraine_gpu *gpu) {
    mr_device_info info;
    moraine_error refusal = {0};
    mr_device_probe(index, &info, &refusal);
    *gpu = (moraine_gpu){.name = copy_text(s, info.name),
                         .target = copy_text(s, info.target),
                         .driver = copy_text(s, info.driver),
                         .driver_release = copy_text(s, info.driver_release),
                         .library = copy_text(s, info.library),
                         .bus_id = copy_text(s, info.bus_id),
                         .refusal = copy_text(s, refusal.message),
                         .vram_total = info.vram_total,
                         .vram_free = info.vram_free,
                         .drives_display = info.drives_display,
                         .integrated = info.integrated,
                         .carve_out = info.carve_out,
                         .shared_limit = info.shared_limit};
    describe_link(s, gpu);
}

static void describe_gpus(survey *s) {
    const uint32_t count = mr_device_count();
    moraine_error reason = {0};
    if (!count && mr_device_probe(0, &(mr_device_info){0}, &reason) != MORAINE_OK)
        s->machine.no_gpu = copy_text(s, reason.message);
    s->gpus = allocate(s, count * sizeof(moraine_gpu *));
    s->machine.gpus = (const moraine_gpu *const *)s->gpus;
    for (uint32_t index = 0; s->gpus && index < count && (s->gpus[index] = allocate(s, sizeof(moraine_gpu)));
         s->machine.gpu_count = ++index)
        describe_gpu(s, index, s->gpus[index]);
}

/* ---- What has to be measured ---- */

static double error_of(const mr_checks *checks, const char *name) {
    for (const mr_check *check = checks->list; check < checks->list + checks->count; check++)
        if (strcmp(check->name, name) == 0)
            return check->error;
    return NAN;
}

/* A fault may have cut either run of the kernels short. */
static void list_checks(survey *s, const mr_selftest *test, moraine_gpu *gpu) {
    const mr_checks *kernels = test->portable.count > test->fast.count ? &test->portable : &test->fast;
    const uint32_t count = kernels->count + test->launches.count;
    const moraine_check **pointers = allocate(s, count * sizeof(moraine_check *));
    moraine_check *checks = allocate(s, count * sizeof *checks);
    for (uint32_t i = 0; checks && pointers && i < count; gpu->check_count = ++i) {
        const bool kernel = i < kernels->count;
        const mr_check *check = kernel ? &kernels->list[i] : &test->launches.list[i - kernels->count];
        checks[i] = (moraine_check){copy_text(s, check->name),
                                    kernel ? error_of(&test->fast, check->name) : check->error,
                                    check->tolerance, error_of(&test->portable, check->name)};
        pointers[i] = &checks[i];
    }
    gpu->checks = pointers;
}

static void test_gpu(survey *s, uint32_t index, const moraine_options *options, mr_selftest *test) {
    moraine_gpu *gpu = s->gpus[index];
    mr_device_info info;
    moraine_error refusal;
    if (mr_device_probe(index, &info, &refusal) != MORAINE_OK ||
        mr_selftest_renew(index, &info, options, test, &refusal) != MORAINE_OK) {
        gpu->refusal = copy_text(s, refusal.message);
        return;
    }
    list_checks(s, test, gpu);
    const char *fault = test->fast.fault.message[0]   ? test->fast.fault.message
                        : mr_checks_pass(&test->fast) ? test->launches.fault.message
                                                      : "";
    gpu->test_seconds = test->seconds;
    gpu->test_failure = copy_text(s, fault[0] ? fault : test->verdict.failure);
    char fallbacks[MR_FALLBACKS_TEXT];
    mr_fallbacks_name(test->verdict.fallbacks, fallbacks, sizeof fallbacks);
    if (mr_selftest_admit(&info, &test->verdict, &refusal) == MORAINE_OK)
        gpu->fallbacks = copy_text(s, fallbacks);
    else
        gpu->refusal = copy_text(s, refusal.message);
}

static void measure_link(survey *s, uint32_t index) {
    moraine_gpu *gpu = s->gpus[index];
    mr_device *device = NULL;
    moraine_error failure;
    if (mr_device_open(index, &device, &failure) != MORAINE_OK) {
        gpu->refusal = copy_text(s, failure.message);
        return;
    }
    if (mr_measure_pcie(device, &gpu->link_rate, &failure) != MORAINE_OK)
        gpu->pin_failure = copy_text(s, failure.message);
    describe_link(s, gpu);
    mr_device_close(device);
}

static void count_problem(void *count, const moraine_problem *problem) {
    (void)problem;
    ++*(size_t *)count;
}

static void keep_problem(void *context, const moraine_problem *problem) {
    survey *s = context;
    moraine_problem *kept = allocate(s, sizeof *kept);
    if (!kept)
        return;
    *kept = *problem;
    kept->message = copy_text(s, problem->message);
    s->problems[s->machine.problem_count++] = kept;
}

static moraine_status examine(survey *s, const moraine_options *options, const char *disk,
                              moraine_error *error) {
    moraine_machine *m = &s->machine;
    const char *stage = "examining", *devices = options->devices ? options->devices : "auto";
    describe_host(s);
    if (strcmp(devices, "cpu") != 0 && strcmp(devices, "reference") != 0)
        describe_gpus(s);
    const uint32_t steps = m->gpu_count + 1;
    MR_TRY(mr_progress(options, stage, 0, steps, error));
    m->ram_rate = mr_measure_ram(m->threads, m->ram_available);
    const mr_disk_speed speed = disk ? mr_measure_disk(disk) : (mr_disk_speed){0};
    m->disk_rate = speed.rate;
    m->disk_seconds = speed.seconds;

    mr_selftest *test = allocate(s, sizeof *test);
    for (uint32_t index = 0; test && index < m->gpu_count; index++) {
        MR_TRY(mr_progress(options, stage, index + 1, steps, error));
        if (!s->gpus[index]->refusal)
            test_gpu(s, index, options, test);
        if (!s->gpus[index]->refusal)
            measure_link(s, index);
    }
    size_t count = 0;
    mr_diagnose(m, count_problem, &count);
    m->problems = s->problems = allocate(s, count * sizeof(moraine_problem *));
    if (s->problems)
        mr_diagnose(m, keep_problem, s);
    return mr_progress(options, stage, steps, steps, error);
}

static moraine_status finish(survey *s, moraine_status status, moraine_machine **machine,
                             moraine_error *error) {
    if (!s || (status == MORAINE_OK && s->out_of_memory))
        status = mr_fail_memory(error, "the description of the machine");
    *machine = (moraine_machine *)s;
    if (status != MORAINE_OK) {
        moraine_machine_free(*machine);
        *machine = NULL;
    }
    return status;
}

moraine_status moraine_machine_describe(moraine_machine **machine, moraine_error *error) {
    survey *s = calloc(1, sizeof *s);
    if (s) {
        describe_host(s);
        describe_gpus(s);
    }
    return finish(s, MORAINE_OK, machine, error);
}

moraine_status moraine_machine_examine(const moraine_options *options, const char *disk,
                                       moraine_machine **machine, moraine_error *error) {
    *machine = NULL;
    moraine_options own = MORAINE_OPTIONS_INIT;
    MR_TRY(mr_sized_read(&own, options, "moraine_options", error));
    survey *s = calloc(1, sizeof *s);
    return finish(s, s ? examine(s, &own, disk, error) : MORAINE_OK, machine, error);
}
