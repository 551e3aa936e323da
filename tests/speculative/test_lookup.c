/* Prompt lookup. */
#include "base/numbers.h"
#include "speculative/lookup.h"
#include "support/testing.h"

#include <string.h>

static void the_longest_match_is_found(void **state) {
    (void)state;
    static uint32_t table[4096];
    mr_prompt_lookup lookup = {.table = table, .mask = MR_COUNT(table) - 1};
    moraine_token tokens[200];
    for (int i = 0; i < 200; i++)
        tokens[i] = i;
    memcpy(tokens + 100, (moraine_token[]){28, 29, 30}, 3 * sizeof *tokens); /* a later but shorter match */
    memcpy(tokens + 110, tokens + 15, 80 * sizeof *tokens);
    assert_int_equal(mr_lookup_find(&lookup, tokens, 112).length, 0);
    assert_int_equal(mr_lookup_find(&lookup, tokens, 126).next, 31); /* asked for the first time here */
    for (uint32_t count = 127; count <= 190; count++) {
        mr_lookup_match match = mr_lookup_find(&lookup, tokens, count);
        assert_true(match.next == count - 95 && match.length == MR_MIN(count - 110, MR_LOOKUP_MAX_MATCH));
    }
    assert_int_equal(mr_lookup_find(&lookup, tokens, 191).length, 0);

    lookup.indexed = 20; /* an edit leaves entries that point past the end */
    memcpy(tokens + 20, (moraine_token[]){50, 51, 52}, 3 * sizeof *tokens);
    assert_int_equal(mr_lookup_find(&lookup, tokens, 23).length, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
