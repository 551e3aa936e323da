#include "cli/io/report.h"

#include "cli/io/console.h"
#include "json/json.h"

#include <inttypes.h>
#include <math.h>

static void put(mr_report *report, const char *key, const char *value) {
    mr_buffer_add(&report->json, report->needs_comma ? ", " : "");
    if (key) {
        mr_json_write_string(&report->json, mr_text_of(key), false);
        mr_buffer_add(&report->json, ": ");
    }
    mr_buffer_add(&report->json, value);
    report->needs_comma = true;
}

void mr_report_open(mr_report *report, const char *key, const char *bracket) {
    put(report, key, bracket);
    report->needs_comma = false;
}

void mr_report_close(mr_report *report, const char *bracket) {
    mr_buffer_add(&report->json, bracket);
    report->needs_comma = true;
}

void mr_report_text(mr_report *report, const char *key, mr_text text) {
    put(report, key, text.data ? "" : "null");
    if (text.data)
        mr_json_write_string(&report->json, text, true);
}

void mr_report_whole(mr_report *report, const char *key, uint64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    put(report, key, digits);
}

void mr_report_truth(mr_report *report, const char *key, bool value) {
    put(report, key, value ? "true" : "false");
}

void mr_report_real(mr_report *report, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", value);
    put(report, key, isfinite(value) ? digits : "null");
}

moraine_status mr_report_print(mr_report *report, moraine_error *error) {
    mr_buffer_add(&report->json, "\n");
    bool failed = report->json.failed;
    if (!failed)
        mr_console_write(stdout, mr_buffer_text(&report->json));
    mr_buffer_free(&report->json);
    *report = (mr_report){0};
    return failed ? mr_fail_memory(error, "the report") : mr_console_flush(error);
}
