/* Chunked prefill beside decode, on made-up machines. */
#include "base/numbers.h"
#include "engine/chunk_budget.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>

static uint64_t seed = 1;

static double uniform(void) {
    return (double)(random_bits(&seed) >> 11) * 0x1p-53;
}

static double noisy(double seconds) {
    return seconds * (0.95 + 0.1 * uniform());
}

typedef struct machine {
    double streaming, per_row, decode; /* seconds */
} machine;

/* A chunk streams the experts that its rows use, which soon is all of them. */
static double chunk_seconds(machine m, uint32_t rows) {
    return m.streaming * (1 - exp(-sqrt(rows) / 20)) + m.per_row * rows;
}

/* Prefills a prompt while other jobs decode. Returns the share of its own rate that it kept. */
static double prefill_beside_decode(machine m, mr_chunk_budget *budget, double *longest_gap) {
    enum { PREFILL = 8192, TOKENS = 8 * PREFILL };
    double total = 0;
    *longest_gap = 0;
    for (uint32_t left = TOKENS, rows; left; left -= rows) {
        rows = mr_even_chunk(left, mr_budget_chunk_rows(budget, PREFILL));
        const double seconds = noisy(chunk_seconds(m, rows));
        mr_budget_chunk_ran(budget, rows, PREFILL, seconds, false);
        *longest_gap = fmax(*longest_gap, seconds + m.decode);
        assert_true(budget->owed > 0);
        total += seconds;
        while (budget->owed > 0) {
            mr_budget_decode_ran(budget, m.decode);
            total += m.decode;
        }
    }
    return 8 * chunk_seconds(m, PREFILL) / total;
}

static void decode_gets_its_tokens_and_prefill_half_its_rate(void **state) {
    (void)state;
    const machine fast[] = {{0.25, 6e-5, 0.006}, {0, 6e-5, 0.004}, {0.05, 4e-4, 0.02}},
                  slow = {2.5, 3e-4, 0.03};
    double gap;
    for (size_t i = 0; i < 3 * MR_COUNT(fast); i++) {
        mr_chunk_budget budget = {0};
        if (i % 3 == 2) /* it has prefilled a short prompt before, */
            mr_budget_chunk_ran(&budget, 32, 8192, chunk_seconds(fast[i / 3], 32), false);
        if (i % 3) /* and a long one */
            mr_budget_chunk_ran(&budget, 8192, 8192, chunk_seconds(fast[i / 3], 8192), false);
        assert_at_most(0.5, prefill_beside_decode(fast[i / 3], &budget, &gap),
                       "the prompt's share in case %zu", i);
        assert_at_most(gap, 0.5, "the longest gap in case %zu", i);
    }
    mr_chunk_budget budget = {0};
    mr_budget_chunk_ran(&budget, 8192, 8192, chunk_seconds(slow, 8192), false);
    assert_at_most(0.5, prefill_beside_decode(slow, &budget, &gap),
                   "the prompt's share where both cannot be had");
}

static void short_prompts_cannot_starve_a_long_one(void **state) {
    (void)state;
    mr_chunk_budget budget = {0};
    assert_false(mr_budget_overtakes(&budget, 20000, 30000));
    double others = 0, oldest = 0;
    for (int turn = 0; turn < 1000; turn++) {
        const bool overtakes = mr_budget_overtakes(&budget, 500, 30000);
        assert_true(overtakes || turn > 0);
        mr_budget_chunk_ran(&budget, overtakes ? 500 : 8192, 8192, overtakes ? 0.1 : 0.7, overtakes);
        *(overtakes ? &others : &oldest) += overtakes ? 0.1 : 0.7;
    }
    assert_at_most(fabs(others - oldest), 2, "the difference between their shares");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decode_gets_its_tokens_and_prefill_half_its_rate),
        cmocka_unit_test(short_prompts_cannot_starve_a_long_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
