/* Writing what --json prints, member by member. */
#ifndef MR_CLI_IO_REPORT_H
#define MR_CLI_IO_REPORT_H

#include "base/text.h"

/* Start from all zeros. `key` is NULL for the outermost value and inside an array. */
typedef struct mr_report {
    mr_buffer json;
    bool needs_comma;
} mr_report;

/* `bracket` is one of "{" and "[", then "}" and "]". */
void mr_report_open(mr_report *report, const char *key, const char *bracket);
void mr_report_close(mr_report *report, const char *bracket);
/* null if `text.data` is NULL. Control characters are escaped, and bytes that are not UTF-8 replaced. */
void mr_report_text(mr_report *report, const char *key, mr_text text);
void mr_report_whole(mr_report *report, const char *key, uint64_t value);
void mr_report_truth(mr_report *report, const char *key, bool value);
/* null unless finite. */
void mr_report_real(mr_report *report, const char *key, double value);

/* Prints the report as one line of standard output, and frees it. */
moraine_status mr_report_print(mr_report *report, moraine_error *error);

#endif
