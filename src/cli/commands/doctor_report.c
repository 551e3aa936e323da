/* The report of `moraine doctor`, as text or JSON. It is meant for bug reports, so it names no user, host or
 * path, except that of the driver's library. */
#include "cli/commands/doctor.h"
#include "cli/io/console.h"
#include "json/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>

/* printf with control characters sanitised, since names come from drivers and firmware. */
__attribute__((format(printf, 1, 2))) static void print(const char *format, ...) {
    char text[2 * sizeof(moraine_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    mr_console_write(stdout, mr_text_of(text));
}

static const char *or_unknown(const char *text) {
    return text ? text : "unknown";
}

static mr_size_text size_or_unknown(uint64_t bytes) {
    return bytes ? mr_format_size(bytes) : (mr_size_text){"unknown"};
}

static void print_rate(const char *before, double rate) {
    if (rate > 0)
        print("%s%.1f GB/s", before, rate / 1e9);
    else
        print("%sspeed not measured", before);
}

static void print_host(const moraine_machine *m) {
    print("Moraine      " MORAINE_VERSION ", GPU targets: %s\n",
          *moraine_gpu_targets() ? moraine_gpu_targets() : "none");
    print("System       %s\n", or_unknown(m->system));
    print("CPU          %s, %s kernels, %u thread%s\n", or_unknown(m->cpu), m->cpu_kernels, m->threads,
          m->threads == 1 ? "" : "s");
    print("RAM          %s, %s allowed, %s available", mr_format_size(m->ram_installed).text,
          mr_format_size(m->ram_allowed).text, mr_format_size(m->ram_available).text);
    print_rate(", ", m->ram_rate);
    print_rate("\nDisk         ", m->disk_rate);
    if (m->disk_seconds > 0)
        print(", %.2f ms for a small read", 1e3 * m->disk_seconds);
    print("\n");
    if (!m->file_limit)
        return;
    print("Limits       huge pages %s, locked memory %s, open files ", or_unknown(m->huge_pages),
          m->locked_limit == UINT64_MAX ? "unlimited" : mr_format_size(m->locked_limit).text);
    if (m->file_limit == UINT64_MAX)
        print("unlimited\n");
    else
        print("%" PRIu64 "\n", m->file_limit);
}

static void print_error(double error, double tolerance) {
    if (isnan(error))
        print("%12s", "not run");
    else
        print(" %6.4f %-4s", error, error <= tolerance ? "ok" : "FAIL");
}

static void print_test(const moraine_gpu *gpu) {
    print("  Self-test  %s in %.1f s\n",
          gpu->refusal     ? "failed"
          : gpu->fallbacks ? "passed with fallbacks"
                           : "passed",
          gpu->test_seconds);
    if (gpu->test_failure)
        print("  Failure    %s\n", gpu->test_failure);
    if (gpu->fallbacks)
        print("  Fallbacks  %s\n", gpu->fallbacks);
    if (gpu->check_count)
        print("    %-40s %9s %6s%s\n", "Check", "Tolerance", "Error",
              gpu->test_failure ? "      Fallback" : "");
    for (uint32_t i = 0; i < gpu->check_count; i++) {
        const moraine_check *check = gpu->checks[i];
        print("    %-40s %9.2f", check->name, check->tolerance);
        print_error(check->error, check->tolerance);
        if (!isnan(check->fallback_error))
            print_error(check->fallback_error, check->tolerance);
        print("\n");
    }
}

static void print_gpu(uint32_t index, const moraine_gpu *gpu) {
    print("\nGPU %-8u %s (%s)%s%s\n", index, or_unknown(gpu->name), or_unknown(gpu->target),
          gpu->integrated ? ", integrated" : "", gpu->drives_display ? ", drives a display" : "");
    print("  Driver     %s, release %s, from %s\n", or_unknown(gpu->driver), or_unknown(gpu->driver_release),
          or_unknown(gpu->library));
    if (gpu->firmware || gpu->integrated)
        print("  Firmware   %s\n", or_unknown(gpu->firmware));
    if (gpu->vram_total)
        print("  VRAM       %s, %s free\n", mr_format_size(gpu->vram_total).text,
              size_or_unknown(gpu->vram_free).text);
    if (gpu->integrated) {
        print("  Memory     carve-out %s, ttm.pages_limit %s\n", size_or_unknown(gpu->carve_out).text,
              size_or_unknown(gpu->shared_limit).text);
    } else if (!gpu->refusal) {
        print_rate("  Link       ", gpu->link_rate);
        if (gpu->link_lanes)
            print(", %u lanes at %g GT/s", gpu->link_lanes, gpu->link_transfers / 1e9);
        print("\n");
    }
    if (gpu->test_seconds > 0)
        print_test(gpu);
}

void mr_doctor_report_print(const moraine_machine *machine, const mr_calibration *calibration) {
    print_host(machine);
    for (uint32_t index = 0; index < machine->gpu_count; index++)
        print_gpu(index, machine->gpus[index]);
    if (calibration)
        print("\nCalibrated on %" PRIu64
              " tokens in %.0f s, and saved. The same question ran at %.1f tokens/s before "
              "and %.1f after.\n",
              calibration->tokens, calibration->seconds, calibration->first_rate, calibration->last_rate);
    print(machine->problem_count ? "\n" : "\nNo problems.\n");
    for (uint32_t i = 0; i < machine->problem_count; i++)
        print("%s: %s.\n", machine->problems[i]->serious ? "Error" : "Warning",
              machine->problems[i]->message);
}

/* ---- JSON, in which null stands for what is unknown ---- */

static void put_measure(mr_buffer *r, const char *key, double value) {
    MR_PUT(r, ", ?: ?", key, value > 0 ? value : NAN);
}

static void put_amount(mr_buffer *r, const char *key, uint64_t value) {
    if (value && value != UINT64_MAX)
        MR_PUT(r, ", ?: ?", key, value);
    else
        MR_PUT(r, ", ?: ?", key, value ? "unlimited" : NULL);
}

static void put_test(mr_buffer *r, const moraine_gpu *gpu) {
    if (gpu->test_seconds <= 0) {
        mr_put(r, ", 'self_test': null");
        return;
    }
    MR_PUT(r, ", 'self_test': {'seconds': ?, 'failure': ?, 'fallbacks': ?", gpu->test_seconds,
           gpu->test_failure, gpu->fallbacks);
    mr_put(r, ", 'checks': [");
    for (uint32_t i = 0; i < gpu->check_count; i++) {
        const moraine_check *check = gpu->checks[i];
        MR_PUT(r, ", {'name': ?, 'passed': ?, 'error': ?", check->name,
               (bool)(check->error <= check->tolerance), check->error);
        MR_PUT(r, ", 'tolerance': ?, 'fallback_error': ?}", check->tolerance, check->fallback_error);
    }
    mr_put(r, "]}");
}

static void put_gpu(mr_buffer *r, const moraine_gpu *gpu) {
    MR_PUT(r, ", {'name': ?, 'target': ?, 'driver': ?", gpu->name, gpu->target, gpu->driver);
    MR_PUT(r, ", 'driver_release': ?, 'library': ?, 'bus_id': ?", gpu->driver_release, gpu->library,
           gpu->bus_id);
    MR_PUT(r, ", 'firmware': ?, 'refusal': ?", gpu->firmware, gpu->refusal);
    put_amount(r, "vram_total_bytes", gpu->vram_total);
    put_amount(r, "vram_free_bytes", gpu->vram_free);
    MR_PUT(r, ", 'drives_display': ?, 'integrated': ?", gpu->drives_display, gpu->integrated);
    put_amount(r, "carve_out_bytes", gpu->carve_out);
    put_amount(r, "shared_limit_bytes", gpu->shared_limit);
    put_amount(r, "link_lanes", gpu->link_lanes);
    put_measure(r, "link_transfers_per_second", gpu->link_transfers);
    put_measure(r, "link_bytes_per_second", gpu->link_rate);
    put_test(r, gpu);
    mr_put(r, "}");
}

static void put_host(mr_buffer *r, const moraine_machine *m) {
    MR_PUT(r, ", 'moraine': ?, 'gpu_targets': ?, 'system': ?", MORAINE_VERSION, moraine_gpu_targets(),
           m->system);
    MR_PUT(r, ", 'cpu': ?, 'cpu_kernels': ?", m->cpu, m->cpu_kernels);
    put_amount(r, "cpu_quota", m->cpu_quota);
    MR_PUT(r, ", 'threads': ?, 'ram_installed_bytes': ?", m->threads, m->ram_installed);
    MR_PUT(r, ", 'ram_allowed_bytes': ?, 'ram_available_bytes': ?", m->ram_allowed, m->ram_available);
    put_measure(r, "ram_bytes_per_second", m->ram_rate);
    put_measure(r, "disk_bytes_per_second", m->disk_rate);
    put_measure(r, "disk_read_seconds", m->disk_seconds);
    MR_PUT(r, ", 'huge_pages': ?", m->huge_pages);
    put_amount(r, "locked_limit_bytes", m->locked_limit);
    put_amount(r, "file_limit", m->file_limit);
}

static void put_calibration(mr_buffer *r, const mr_calibration *calibration) {
    MR_PUT(r, ", 'calibration': {'tokens': ?, 'drafts': ?", calibration->tokens, calibration->drafts);
    MR_PUT(r, ", 'drafts_accepted': ?, 'seconds': ?", calibration->drafts_accepted, calibration->seconds);
    MR_PUT(r, ", 'first_tokens_per_second': ?, 'last_tokens_per_second': ?}", calibration->first_rate,
           calibration->last_rate);
}

moraine_status mr_doctor_report_print_json(const moraine_machine *machine, const mr_calibration *calibration,
                                           moraine_error *error) {
    mr_buffer report = {0}, *r = &report;
    MR_PUT(r, "{'version': ?", 1);
    put_host(r, machine);
    mr_put(r, ", 'gpus': [");
    for (uint32_t index = 0; index < machine->gpu_count; index++)
        put_gpu(r, machine->gpus[index]);
    mr_put(r, "]");
    if (calibration)
        put_calibration(r, calibration);
    mr_put(r, ", 'problems': [");
    for (uint32_t i = 0; i < machine->problem_count; i++) {
        MR_PUT(r, ", {'serious': ?, 'subject': ?, 'message': ?}", machine->problems[i]->serious,
               machine->problems[i]->subject, machine->problems[i]->message);
    }
    mr_put(r, "]}");
    return mr_console_print_json(r, error);
}
