/* The self-test's named checks, each with its error and tolerance. */
#ifndef MR_SELFTEST_CHECKS_H
#define MR_SELFTEST_CHECKS_H

#include "base/error.h"

enum { MR_MAX_CHECKS = 96, MR_CHECK_NAME = 48 };

typedef struct mr_check {
    char name[MR_CHECK_NAME];
    double error, tolerance; /* an error that is not finite is INFINITY */
} mr_check;

/* Start from all zeros. */
typedef struct mr_checks {
    uint32_t count;
    mr_check list[MR_MAX_CHECKS];
    moraine_error fault; /* of the GPU, if that cut the checks short */
} mr_checks;

/* A check that is recorded again keeps its greatest error. */
void mr_checks_record(mr_checks *checks, const char *name, double error, double tolerance);
bool mr_checks_pass(const mr_checks *checks);
/* Names the first failure, and counts the others. */
void mr_checks_explain(const mr_checks *checks, char *text, size_t bytes);

/* |got - expected| / |expected|, in the L2 norm. */
double mr_relative_error(const float *got, const float *expected, size_t count);

#endif
