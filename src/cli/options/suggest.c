/* Ranks candidate names by edit distance. */
#include "cli/options/suggest.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdio.h>

enum { MAX_LENGTH = 48, MIN_SUBSTRING = 4 };

/* Leading dashes, case, and the choice between - and _ make no difference. */
static size_t normalize(mr_text text, char normalized[static MAX_LENGTH + 1]) {
    size_t length = 0;
    for (size_t i = 0; i < text.length && length < MAX_LENGTH; i++)
        if (length || text.data[i] != '-')
            normalized[length++] = (char)(text.data[i] == '_' ? '-' : tolower((unsigned char)text.data[i]));
    normalized[length] = '\0';
    return length;
}

/* Damerau-Levenshtein distance (optimal string alignment). */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t cost[MAX_LENGTH + 1][MAX_LENGTH + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t best = i + j;
            if (i && j)
                best = MR_MIN(MR_MIN(cost[i - 1][j], cost[i][j - 1]) + 1,
                              cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MR_MIN(best, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[a_length][b_length];
}

void mr_suggestion_consider(mr_suggestion *suggestion, const char *candidate) {
    char typed[MAX_LENGTH + 1], name[MAX_LENGTH + 1];
    size_t typed_length = normalize(suggestion->typed, typed),
           name_length = normalize(mr_text_of(candidate), name);
    size_t distance = edit_distance(typed, typed_length, name, name_length);
    bool near = 3 * distance <= MR_MAX(typed_length, name_length) ||
                (typed_length >= MIN_SUBSTRING && strstr(name, typed));
    if (near && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

const char *mr_suggestion_text(mr_suggestion *suggestion) {
    if (suggestion->best)
        snprintf(suggestion->text, sizeof suggestion->text, "; did you mean '%s'?", suggestion->best);
    return suggestion->text;
}
