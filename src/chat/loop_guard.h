/* Detection of degenerate repetition in generated text. It reads bytes, so the tokenizer does not matter.
 *
 * Tables, logs and generated code repeat honestly, but they vary, or they end. So a loop is one of:
 *
 *     32 KiB that are exactly periodic, with at least 4 periods;
 *     in reasoning, 2 KiB of that, or 16 KiB if they look like a table or code;
 *     in reasoning, 4 KiB of sentences in any order, each of which has been written 3 times before. Those
 *     that differ in their numbers are the same sentence, but then it takes 16 KiB. */
#ifndef MR_CHAT_LOOP_GUARD_H
#define MR_CHAT_LOOP_GUARD_H

#include "base/text.h"
#include "chat/code_spans.h"

enum { MR_LOOP_WINDOW = 1 << 15, MR_LOOP_SENTENCES = 1 << 10 };

typedef struct mr_sentence {
    uint64_t hash; /* of all but its digits */
    size_t bytes, letters, symbols;
    bool has_digits, punctuated;
} mr_sentence;

/* The prose since the last new sentence. */
typedef struct mr_repeated_run {
    size_t bytes;
    bool has_digits;
} mr_repeated_run;

/* Start from all zeros. The fields are private. */
typedef struct mr_loop_guard {
    size_t count;                     /* of all bytes */
    char window[MR_LOOP_WINDOW];      /* a ring of the latest */
    uint16_t borders[MR_LOOP_WINDOW]; /* scratch */
    mr_code_spans code_spans;
    mr_sentence sentence; /* the unfinished one */
    struct {
        uint32_t tag, times;
    } seen[MR_LOOP_SENTENCES];
    mr_repeated_run repeated;
} mr_loop_guard;

/* Takes the next bytes, and returns whether the text has fallen into a loop. */
bool mr_loop_guard_take(mr_loop_guard *guard, mr_text bytes, bool reasoning);

static inline void mr_loop_guard_reset(mr_loop_guard *guard) {
    memset(guard, 0, sizeof *guard);
}

#endif
