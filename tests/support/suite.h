/* The checks that every back end must pass. Each is called from a cmocka test, opens its own back end and
 * fails that test. */
#ifndef MR_TESTS_SUPPORT_SUITE_H
#define MR_TESTS_SUPPORT_SUITE_H

#include "backend/backend.h"

#define SUITE_EXACT_LIMIT 1e-3

typedef enum suite_tolerance {
    SUITE_EXACT,   /* f32 throughout: every value within 1e-3, experts and blocks equal */
    SUITE_ROUNDED, /* activations of 8 or 16 bits: typical rows are close, and near-ties may flip */
} suite_tolerance;

typedef struct suite_target {
    suite_tolerance tolerance;
    void *user;
    /* At most two states exist at a time, each of at most `max_context` tokens. */
    moraine_status (*open)(void *user, const mr_weights *weights, uint32_t max_rows, uint32_t max_context,
                           mr_backend **backend, moraine_error *error);
    /* NULL if the back end's own `free` does it. */
    void (*close)(void *user, mr_backend *backend);
} suite_target;

typedef enum suite_model {
    SUITE_PICO,      /* the built-in IQ3_S set */
    SUITE_PICO_BF16, /* the same, dequantised and rounded to BF16 */
    SUITE_RANDOM_A,  /* written by tests/tools/random_model.py, with shapes and types that pico lacks */
    SUITE_RANDOM_B,
    SUITE_RANDOM_C,
    SUITE_RANDOM_D, /* qwen35moe */
    SUITE_RANDOM_E, /* qwen35 */
    SUITE_RANDOM_F, /* MXFP4, NVFP4 with scales, and an FP8 table */
    SUITE_RANDOM_G, /* YaRN */

    /* Flags, to be added to the above. */
    SUITE_MTP = 16,            /* with its MTP layer */
    SUITE_STANDALONE_MTP = 32, /* pico's instead, in a sparse file with its own embedding and head */
    SUITE_ADDED = 64,          /* a random model with a control vector that is added, */
    SUITE_PROJECTED = 128,     /* or projected out */
} suite_model;

static inline suite_model suite_without_mtp(suite_model model) {
    return (suite_model)(model % SUITE_MTP);
}

/* The label of a pico's weights in the goldens. */
static inline const char *suite_pico_label(suite_model model) {
    return suite_without_mtp(model) == SUITE_PICO_BF16 ? "IQ3_S_as_BF16" : "IQ3_S";
}

/* As `pass_rows`: each prompt in one pass. */
enum { SUITE_ALL_ROWS = 0 };

/* Every operation of layers.json's pass, through the taps, for both forms of pico's weights. */
void suite_golden_layers(const suite_target *target);
/* The same for any model, on `rows` rows and against the reference back end. Each operation starts from the
 * reference's streams and must be within 3% of what the reference adds to them. */
void suite_layers(const suite_target *target, suite_model model, uint32_t rows);
/* The golden logits and selected blocks, `pass_rows` rows a pass. `prompt` is NULL for all prompts; pico's
 * are "one", "five", "short" (69 tokens) and "long" (700). */
void suite_logits(const suite_target *target, suite_model model, const char *prompt, uint32_t pass_rows);
/* pico's greedy replies, token by token. `chats` is a list of names that ends in NULL, or NULL for all 37. */
void suite_replies(const suite_target *target, suite_model model, const char *const *chats);
/* Three short ones. */
extern const char *const suite_short_chats[];
/* pico repeats a code that occurs at least `distance` tokens before the question. */
void suite_recall(const suite_target *target, uint32_t distance);

/* The logits and residual streams of mtp.json, for a pico with SUITE_MTP, or SUITE_PICO_BF16 with
 * SUITE_STANDALONE_MTP. `prompt` is "five", "long" or NULL for both. */
void suite_golden_mtp(const suite_target *target, suite_model model, const char *prompt);
/* The same for a model of the Qwen3.5 family with SUITE_MTP, whose golden has one chain of MTP steps. */
void suite_qwen35_mtp(const suite_target *target, suite_model model);
/* Chains of MTP steps of any model against the reference back end: after a prefill of `context` tokens and
 * after a decode pass, with both forms of the RMS. */
void suite_mtp(const suite_target *target, suite_model model, uint32_t context);
/* Speculative decoding: a pico with SUITE_MTP gives its greedy replies in rounds that draft, verify and
 * accept. In f32 or with BF16 weights every round is as in speculation.json; with 8-bit activations there may
 * be 5% more rounds. `chats` is a list of names that ends in NULL, or NULL for all 7; "hello" and "repeat"
 * are short and reject drafts. */
void suite_speculation(const suite_target *target, suite_model model, const char *const *chats);

/* A short run of every check for a model of the Qwen3.5 family: goldens, operations, MTP, batches and
 * checkpoints. */
void suite_qwen35(const suite_target *target, suite_model model);
/* Both modes of control vectors, in prefill and in decode passes. */
void suite_control_vectors(const suite_target *target);

/* The rest demand equal bits. */

/* Logits of `tokens` tokens after a prefill of `context`, in passes of 1, 3 and MR_DECODE_ROWS rows. */
void suite_decode_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t tokens);
/* Two sequences that share decode passes, against each alone. Also a pair of prefill chunks in one pass,
 * which need only be within the tolerance. */
void suite_two_sequences(const suite_target *target, suite_model model);
/* A state that is cleared and used again, against a new one. */
void suite_state_reuse(const suite_target *target, suite_model model);

/* In these, a model with an MTP layer has its drafts checked too. Each starts with a prefill of `context`
 * tokens, at least 1. With 250 the passes cross into a second page. pico selects blocks from token 259,
 * and the random models from token 35 or sooner. */

/* Two sequences decode `tokens` tokens each in seeded random passes: alone or batched, with speculative rows
 * of which some are accepted, and now and then moved to each other's state. Against plain passes of each
 * alone. */
void suite_speculative_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t tokens,
                            uint64_t seed);
/* A checkpoint with pages that were saved later, when they held other tokens, rejected drafts and NaN beyond
 * it; loaded into its own state and into another. */
void suite_checkpoints(const suite_target *target, suite_model model, uint32_t context);
/* A prefill whose last `held` rows are speculative. Its checkpoint does not depend on their tokens. Their
 * logits, what follows once they are accepted, and a retry from the checkpoint are within the tolerance of a
 * plain prefill's. */
void suite_held_rows(const suite_target *target, suite_model model, uint32_t context, uint32_t held);
/* A sequence full of NaN gets logits of NaN, and harms neither the other in its passes nor its state's next
 * user. */
void suite_poison(const suite_target *target, suite_model model, uint32_t context);

#endif
