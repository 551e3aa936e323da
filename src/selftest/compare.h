/* A back end's outputs after each operation of a case, and their comparison with the reference's. */
#ifndef MR_SELFTEST_COMPARE_H
#define MR_SELFTEST_COMPARE_H

#include "selftest/checks.h"

typedef struct mr_test_output {
    struct mr_test_output *next;
    char check[MR_CHECK_NAME];
    uint32_t rows, width;
    const char *choice_check; /* the name of the check of the rows' top-k choices, or NULL */
    uint32_t choice_count;
    uint32_t *choices; /* [rows][choice_count] */
    float values[];    /* [rows][width] */
} mr_test_output;

/* Adds a zeroed output with these sizes to the end of the list. NULL when RAM runs out. */
mr_test_output *mr_test_outputs_add(mr_test_output **outputs, const mr_test_output *like);
void mr_test_outputs_free(mr_test_output *outputs);
/* Both come from the same case. */
void mr_test_outputs_compare(const mr_test_output *got, const mr_test_output *expected, mr_checks *checks);

#endif
