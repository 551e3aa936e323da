/* Compares outputs row by row. A row whose top-k choice differs is only counted, since its values say
 * nothing. */
#include "selftest/compare.h"

#include <stdlib.h>
#include <string.h>

/* Of a row. Rounding to 8 and 16 bits leaves about a hundredth, and a value in the wrong place about 1. */
#define TOLERANCE 0.05
/* The share of rows that may choose other experts or blocks, as they do at a near-tie. */
#define MAX_FLIPPED 0.25

mr_test_output *mr_test_outputs_add(mr_test_output **outputs, const mr_test_output *like) {
    const size_t values = (size_t)like->rows * like->width, choices = (size_t)like->rows * like->choice_count;
    while (*outputs)
        outputs = &(*outputs)->next;
    mr_test_output *output = *outputs =
        calloc(1, sizeof *output + values * sizeof(float) + choices * sizeof(uint32_t));
    if (output) {
        *output = *like;
        output->choices = (uint32_t *)(output->values + values);
    }
    return output;
}

void mr_test_outputs_free(mr_test_output *outputs) {
    while (outputs) {
        mr_test_output *next = outputs->next;
        free(outputs);
        outputs = next;
    }
}

/* In any order. */
static bool same_choices(const mr_test_output *got, const mr_test_output *expected, size_t row) {
    const size_t count = expected->choice_count;
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        size_t j = 0;
        while (j < count && got->choices[row * count + j] != expected->choices[row * count + i])
            j++;
        found += j < count;
    }
    return found == count;
}

static double share_flipped(const mr_test_output *got, const mr_test_output *expected,
                            const char *choice_check) {
    uint32_t flipped = 0, rows = 0;
    for (; got; got = got->next, expected = expected->next)
        for (size_t row = 0; got->choice_check == choice_check && row < got->rows; row++, rows++)
            flipped += !same_choices(got, expected, row);
    return (double)flipped / rows;
}

void mr_test_outputs_compare(const mr_test_output *got, const mr_test_output *expected, mr_checks *checks) {
    for (const mr_test_output *a = got, *b = expected; a; a = a->next, b = b->next) {
        for (size_t row = 0; row < a->rows; row++)
            if (same_choices(a, b, row))
                mr_checks_record(
                    checks, a->check,
                    mr_relative_error(a->values + row * a->width, b->values + row * a->width, a->width),
                    TOLERANCE);
        if (a->choice_check)
            mr_checks_record(checks, a->choice_check, share_flipped(got, expected, a->choice_check),
                             MAX_FLIPPED);
    }
}
