#include "cli/options/suggest.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdio.h>

enum { LONGEST = 48, LEAST_PART = 4 };

/* Leading dashes, case, and the choice between - and _ make no difference. */
static size_t fold(mr_text text, char folded[static LONGEST + 1]) {
    size_t length = 0;
    for (size_t i = 0; i < text.length && length < LONGEST; i++)
        if (length || text.data[i] != '-')
            folded[length++] = (char)(text.data[i] == '_' ? '-' : tolower((unsigned char)text.data[i]));
    folded[length] = '\0';
    return length;
}

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edits(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t cost[LONGEST + 1][LONGEST + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t least = i + j;
            if (i && j)
                least = MR_MIN(MR_MIN(cost[i - 1][j], cost[i][j - 1]) + 1,
                               cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                least = MR_MIN(least, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (uint8_t)least;
        }
    }
    return cost[a_length][b_length];
}

void mr_suggestion_consider(mr_suggestion *nearest, const char *candidate) {
    char typed[LONGEST + 1], name[LONGEST + 1];
    size_t typed_length = fold(nearest->typed, typed), name_length = fold(mr_text_of(candidate), name);
    size_t distance = edits(typed, typed_length, name, name_length);
    bool near = 3 * distance <= MR_MAX(typed_length, name_length) ||
                (typed_length >= LEAST_PART && strstr(name, typed));
    if (near && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}

const char *mr_suggestion_text(mr_suggestion *nearest) {
    if (nearest->best)
        snprintf(nearest->remark, sizeof nearest->remark, "; did you mean '%s'?", nearest->best);
    return nearest->remark;
}
