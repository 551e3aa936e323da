/* What a back end shows after each operation of a script, and comparing that with the reference's. */
#ifndef MR_SELFTEST_COMPARE_H
#define MR_SELFTEST_COMPARE_H

#include "selftest/checks.h"

typedef struct mr_sight {
    struct mr_sight *next;
    char check[MR_CHECK_NAME];
    uint32_t rows, width;
    const char *choosing; /* the check of what the rows chose, or NULL */
    uint32_t choice_count;
    uint32_t *choices; /* [rows][choice_count] */
    float values[];    /* [rows][width] */
} mr_sight;

/* Adds a zeroed sight with these sizes to the end of the list. NULL when RAM runs out. */
mr_sight *mr_sights_add(mr_sight **sights, const mr_sight *like);
void mr_sights_free(mr_sight *sights);
/* Both come from the same script. */
void mr_sights_compare(const mr_sight *got, const mr_sight *expected, mr_checks *checks);

#endif
