/* The suite's checks, put together for the Qwen3.5 family and for control vectors. */
#include "support/suite.h"

void suite_qwen35(const suite_target *target, suite_model model) {
    const suite_model with_mtp = model | SUITE_MTP;
    suite_layers(target, model, 5);
    suite_layers(target, model, 45);
    suite_logits(target, model, NULL, 34); /* two prefill passes and a decode pass */
    suite_qwen35_mtp(target, with_mtp);
    suite_two_sequences(target, model);
    suite_speculative_rows(target, with_mtp, 9, 12, 1);
    suite_checkpoints(target, with_mtp, 14);
    suite_held_rows(target, with_mtp, 11, 5);
}

void suite_control_vectors(const suite_target *target) {
    static const suite_model models[] = {SUITE_RANDOM_B | SUITE_ADDED, SUITE_RANDOM_B | SUITE_PROJECTED,
                                         SUITE_RANDOM_E | SUITE_ADDED, SUITE_RANDOM_E | SUITE_PROJECTED};
    for (size_t i = 0; i < MR_COUNT(models); i++) {
        suite_logits(target, models[i], NULL, 34);
        suite_layers(target, models[i], 3);
    }
}
