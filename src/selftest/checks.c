/* The list of checks, and the words for its failures. */
#include "selftest/checks.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

void mr_checks_record(mr_checks *checks, const char *name, double error, double tolerance) {
    mr_check *check = checks->list;
    while (check < checks->list + checks->count && strcmp(check->name, name) != 0)
        check++;
    if (check == checks->list + checks->count) {
        assert(checks->count < MR_MAX_CHECKS);
        checks->count++;
        *check = (mr_check){.tolerance = tolerance};
        snprintf(check->name, sizeof check->name, "%s", name);
    }
    check->error = fmax(check->error, isnan(error) ? INFINITY : error);
}

static uint32_t count_failures(const mr_checks *checks, const mr_check **first) {
    uint32_t failures = 0;
    for (const mr_check *check = checks->list; check < checks->list + checks->count; check++)
        if (check->error > check->tolerance && failures++ == 0)
            *first = check;
    return failures;
}

bool mr_checks_pass(const mr_checks *checks) {
    return checks->fault.status == MORAINE_OK && !count_failures(checks, &(const mr_check *){NULL});
}

void mr_checks_explain(const mr_checks *checks, char *text, size_t bytes) {
    const mr_check *first = NULL;
    const uint32_t failures = count_failures(checks, &first);
    const char *fault = checks->fault.message,
               *remedy = strstr(fault, ". "); /* which is the caller's to give */
    if (!first)
        snprintf(text, bytes, "%.*s", remedy ? (int)(remedy - fault) : (int)bytes - 1, fault);
    else if (failures == 1)
        snprintf(text, bytes, "the check \"%s\"", first->name);
    else
        snprintf(text, bytes, "the check \"%s\" and %u more", first->name, failures - 1);
}

double mr_relative_error(const float *got, const float *expected, size_t count) {
    double difference = 0, norm = 0;
    for (size_t i = 0; i < count; i++) {
        difference += ((double)got[i] - expected[i]) * ((double)got[i] - expected[i]);
        norm += (double)expected[i] * expected[i];
    }
    return sqrt(difference / norm);
}
