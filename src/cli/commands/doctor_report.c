/* The report of `moraine doctor`, as text or JSON. It is meant for bug reports, so it names no user, host or
 * path, except that of the driver's library. */
#include "cli/commands/doctor.h"
#include "cli/io/console.h"
#include "cli/io/report.h"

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

static void put_text(mr_report *r, const char *key, const char *text) {
    mr_report_text(r, key, mr_text_of(text));
}

static void put_measure(mr_report *r, const char *key, double value) {
    mr_report_real(r, key, value > 0 ? value : NAN);
}

static void put_amount(mr_report *r, const char *key, uint64_t value) {
    if (value && value != UINT64_MAX)
        mr_report_whole(r, key, value);
    else
        put_text(r, key, value ? "unlimited" : NULL);
}

static void put_test(mr_report *r, const moraine_gpu *gpu) {
    if (gpu->test_seconds <= 0) {
        put_text(r, "self_test", NULL);
        return;
    }
    mr_report_open(r, "self_test", "{");
    mr_report_real(r, "seconds", gpu->test_seconds);
    put_text(r, "failure", gpu->test_failure);
    put_text(r, "fallbacks", gpu->fallbacks);
    mr_report_open(r, "checks", "[");
    for (uint32_t i = 0; i < gpu->check_count; i++) {
        const moraine_check *check = gpu->checks[i];
        mr_report_open(r, NULL, "{");
        put_text(r, "name", check->name);
        mr_report_truth(r, "passed", check->error <= check->tolerance);
        mr_report_real(r, "error", check->error);
        mr_report_real(r, "tolerance", check->tolerance);
        mr_report_real(r, "fallback_error", check->fallback_error);
        mr_report_close(r, "}");
    }
    mr_report_close(r, "]");
    mr_report_close(r, "}");
}

static void put_gpu(mr_report *r, const moraine_gpu *gpu) {
    mr_report_open(r, NULL, "{");
    put_text(r, "name", gpu->name);
    put_text(r, "target", gpu->target);
    put_text(r, "driver", gpu->driver);
    put_text(r, "driver_release", gpu->driver_release);
    put_text(r, "library", gpu->library);
    put_text(r, "bus_id", gpu->bus_id);
    put_text(r, "firmware", gpu->firmware);
    put_text(r, "refusal", gpu->refusal);
    put_amount(r, "vram_total_bytes", gpu->vram_total);
    put_amount(r, "vram_free_bytes", gpu->vram_free);
    mr_report_truth(r, "drives_display", gpu->drives_display);
    mr_report_truth(r, "integrated", gpu->integrated);
    put_amount(r, "carve_out_bytes", gpu->carve_out);
    put_amount(r, "shared_limit_bytes", gpu->shared_limit);
    put_amount(r, "link_lanes", gpu->link_lanes);
    put_measure(r, "link_transfers_per_second", gpu->link_transfers);
    put_measure(r, "link_bytes_per_second", gpu->link_rate);
    put_test(r, gpu);
    mr_report_close(r, "}");
}

static void put_host(mr_report *r, const moraine_machine *m) {
    put_text(r, "moraine", MORAINE_VERSION);
    put_text(r, "gpu_targets", moraine_gpu_targets());
    put_text(r, "system", m->system);
    put_text(r, "cpu", m->cpu);
    put_text(r, "cpu_kernels", m->cpu_kernels);
    put_amount(r, "cpu_quota", m->cpu_quota);
    mr_report_whole(r, "threads", m->threads);
    mr_report_whole(r, "ram_installed_bytes", m->ram_installed);
    mr_report_whole(r, "ram_allowed_bytes", m->ram_allowed);
    mr_report_whole(r, "ram_available_bytes", m->ram_available);
    put_measure(r, "ram_bytes_per_second", m->ram_rate);
    put_measure(r, "disk_bytes_per_second", m->disk_rate);
    put_measure(r, "disk_read_seconds", m->disk_seconds);
    put_text(r, "huge_pages", m->huge_pages);
    put_amount(r, "locked_limit_bytes", m->locked_limit);
    put_amount(r, "file_limit", m->file_limit);
}

static void put_calibration(mr_report *r, const mr_calibration *calibration) {
    mr_report_open(r, "calibration", "{");
    mr_report_whole(r, "tokens", calibration->tokens);
    mr_report_whole(r, "drafts", calibration->drafts);
    mr_report_whole(r, "drafts_accepted", calibration->drafts_accepted);
    mr_report_real(r, "seconds", calibration->seconds);
    mr_report_real(r, "first_tokens_per_second", calibration->first_rate);
    mr_report_real(r, "last_tokens_per_second", calibration->last_rate);
    mr_report_close(r, "}");
}

moraine_status mr_doctor_report_print_json(const moraine_machine *machine, const mr_calibration *calibration,
                                           moraine_error *error) {
    mr_report report = {0}, *r = &report;
    mr_report_open(r, NULL, "{");
    mr_report_whole(r, "version", 1);
    put_host(r, machine);
    mr_report_open(r, "gpus", "[");
    for (uint32_t index = 0; index < machine->gpu_count; index++)
        put_gpu(r, machine->gpus[index]);
    mr_report_close(r, "]");
    if (calibration)
        put_calibration(r, calibration);
    mr_report_open(r, "problems", "[");
    for (uint32_t i = 0; i < machine->problem_count; i++) {
        mr_report_open(r, NULL, "{");
        mr_report_truth(r, "serious", machine->problems[i]->serious);
        put_text(r, "subject", machine->problems[i]->subject);
        put_text(r, "message", machine->problems[i]->message);
        mr_report_close(r, "}");
    }
    mr_report_close(r, "]");
    mr_report_close(r, "}");
    return mr_report_print(r, error);
}
