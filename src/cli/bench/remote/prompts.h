/* The benchmark's prompts, and the grading of their responses. */
#ifndef MR_CLI_BENCH_REMOTE_PROMPTS_H
#define MR_CLI_BENCH_REMOTE_PROMPTS_H

#include "cli/bench/remote/stream.h"

typedef enum mr_remote_task {
    MR_TASK_ESSAY,      /* a short question with a long answer */
    MR_TASK_REVIEW,     /* records, then a long answer about them */
    MR_TASK_THREE_KEYS, /* records that hide three codes */
    /* The checks: each has MR_REMOTE_VARIANTS forms. */
    MR_TASK_INSTRUCTION,
    MR_TASK_RETRIEVAL,
    MR_TASK_TOOL,
} mr_remote_task;

enum {
    MR_REMOTE_VARIANTS = 4,
    MR_REMOTE_RECORD_BLOCK = 16, /* every block of so many records holds the same words, in another order */
};

typedef struct mr_remote_question {
    mr_remote_task task;
    uint32_t variant, records, seed, max_tokens;
    uint64_t marker; /* a nonce at the start of the prompt, which defeats prefix caching */
} mr_remote_question;

typedef struct mr_remote_params {
    mr_text model;
    bool plain; /* send only what OpenAI's own API takes */
} mr_remote_params;

/* Appends the body of a chat completion request. */
void mr_remote_write_request(mr_buffer *body, const mr_remote_question *question,
                             const mr_remote_params *params, bool stream);
/* How many things a task checks in an answer, and how many of them are right in this one. */
uint32_t mr_remote_checks(mr_remote_task task);
uint32_t mr_remote_grade(const mr_remote_question *question, const mr_remote_stream *answer);

#endif
