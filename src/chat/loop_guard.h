/* Detection of degenerate repetition in generated text.
 *
 * Tables, logs and generated code repeat honestly, but they vary, or they end. Stopping them destroys work,
 * while stopping a loop late only costs time, so data may repeat for far longer than words. Text is suspect
 * after:
 *
 *     one token 256 times, or 8,192 times if it is in code or a run of a digit or fill character;
 *     32 KiB that are exactly periodic, with at least 4 periods;
 *     in reasoning, 2 KiB of that, or 16 KiB if they are laid out as a list, a table or code;
 *     in reasoning, 4 KiB of sentences in any order, each of which has been written 3 times before. Those
 *     that differ in their numbers are the same sentence, but then it takes 16 KiB.
 *
 * A period is data if it has that layout and is not plain words, or if it is an unbroken string. Data must
 * also have reached 8,192 periods, 256 KiB, or half the tokens that the answer may take.
 *
 * It is a loop if it stays suspect beyond an allowance, which is the sum of:
 *
 *     as many bytes as the prompt has of the same text, since the model may be copying them;
 *     for a periodic answer, as many bytes as came before the repetition. Ending a file or a call early
 *     wastes all of those, so waiting for as long again at most doubles the loss.
 *
 * Honest text that repeats for longer cannot be told from a loop: up to there, the two are the same bytes. */
#ifndef MR_CHAT_LOOP_GUARD_H
#define MR_CHAT_LOOP_GUARD_H

#include "base/text.h"
#include "chat/code_spans.h"

enum { MR_LOOP_WINDOW = 1 << 15, MR_LOOP_SENTENCES = 1 << 10 };

/* What a token is part of. The arguments of a call and a JSON answer are code; fences are found here. */
typedef enum mr_loop_place { MR_LOOP_IN_REASONING, MR_LOOP_IN_TEXT, MR_LOOP_IN_CODE } mr_loop_place;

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

/* The end of the text, if it is exactly periodic; otherwise `period` is 0. */
typedef struct mr_periodic_run {
    size_t period, bytes;
    size_t tokens; /* since it was found */
    bool tabular, fenced, words;
} mr_periodic_run;

/* Owns nothing. The fields are private. */
typedef struct mr_loop_guard {
    const moraine_model *model;
    const moraine_tokens *prompt;
    size_t max_tokens;
    size_t count;                /* of all bytes */
    char window[MR_LOOP_WINDOW]; /* a ring of the latest */
    uint16_t scratch[MR_LOOP_WINDOW];
    mr_code_spans code_spans;
    moraine_token last;
    size_t repeats; /* of `last` */
    mr_periodic_run run;
    mr_sentence sentence; /* the unfinished one */
    struct {
        uint32_t tag, times;
    } seen[MR_LOOP_SENTENCES];
    mr_repeated_run repeated;
    size_t suspect_bytes, allowance;
} mr_loop_guard;

/* Borrows `prompt`, which may be NULL. `max_tokens` is the most that the request and the context leave for
 * the answer, or 0 for no limit. */
void mr_loop_guard_start(mr_loop_guard *guard, const moraine_model *model, const moraine_tokens *prompt,
                         size_t max_tokens);
/* Forgets the text so far: call it where the reasoning ends. */
void mr_loop_guard_restart(mr_loop_guard *guard);
/* Takes the next token, and returns whether the text has fallen into a loop. */
bool mr_loop_guard_take(mr_loop_guard *guard, moraine_token token, mr_loop_place place);

#endif
