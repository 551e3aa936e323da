#include "selftest/compare.h"

#include <stdlib.h>
#include <string.h>

/* Of a row. Rounding to 8 and 16 bits leaves about a hundredth, and a value in the wrong place about 1. */
#define TOLERANCE 0.05
/* The share of rows that may choose other experts or blocks, as they do at a near-tie. */
#define MOST_FLIPPED 0.25

mr_sight *mr_sights_add(mr_sight **sights, const mr_sight *like) {
    const size_t values = (size_t)like->rows * like->width, choices = (size_t)like->rows * like->choice_count;
    while (*sights)
        sights = &(*sights)->next;
    mr_sight *sight = *sights =
        calloc(1, sizeof *sight + values * sizeof(float) + choices * sizeof(uint32_t));
    if (sight) {
        *sight = *like;
        sight->choices = (uint32_t *)(sight->values + values);
    }
    return sight;
}

void mr_sights_free(mr_sight *sights) {
    while (sights) {
        mr_sight *next = sights->next;
        free(sights);
        sights = next;
    }
}

/* In any order. */
static bool chooses_alike(const mr_sight *got, const mr_sight *expected, size_t row) {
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

static double share_flipped(const mr_sight *got, const mr_sight *expected, const char *choosing) {
    uint32_t flipped = 0, rows = 0;
    for (; got; got = got->next, expected = expected->next)
        for (size_t row = 0; got->choosing == choosing && row < got->rows; row++, rows++)
            flipped += !chooses_alike(got, expected, row);
    return (double)flipped / rows;
}

void mr_sights_compare(const mr_sight *got, const mr_sight *expected, mr_checks *checks) {
    for (const mr_sight *a = got, *b = expected; a; a = a->next, b = b->next) {
        for (size_t row = 0; row < a->rows; row++)
            if (chooses_alike(a, b, row))
                mr_checks_note(
                    checks, a->check,
                    mr_relative_error(a->values + row * a->width, b->values + row * a->width, a->width),
                    TOLERANCE);
        if (a->choosing)
            mr_checks_note(checks, a->choosing, share_flipped(got, expected, a->choosing), MOST_FLIPPED);
    }
}
