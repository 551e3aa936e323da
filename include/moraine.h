/* Moraine: an inference engine for Qwen3.8-Flash-Next.
 *
 * A model is the opened files, an engine is a model loaded onto hardware, and a sequence is one
 * conversation's state in an engine. An engine and its sequences belong to one thread at a time; a model
 * may be shared. The library never prints and never exits.
 *
 * Structures that callers fill start with `size` and only ever grow at the end: set them with their
 * MORAINE_*_INIT macro, where zero always means "choose for me". Structures that the library fills are
 * owned by it and also only grow at the end. */
#ifndef MORAINE_H
#define MORAINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MORAINE_VERSION "0.1.0"

typedef enum moraine_status {
    MORAINE_OK = 0,
    MORAINE_ERROR_ARGUMENT,    /* the caller asked for something impossible */
    MORAINE_ERROR_IO,          /* a file cannot be opened, read or written */
    MORAINE_ERROR_FORMAT,      /* a file is damaged or inconsistent */
    MORAINE_ERROR_UNSUPPORTED, /* a file is sound, but Moraine cannot run it */
    MORAINE_ERROR_MEMORY,      /* RAM or VRAM is too small */
    MORAINE_ERROR_DEVICE,      /* the GPU is missing or failed */
    MORAINE_ERROR_CONTEXT,     /* the tokens do not fit the context */
    MORAINE_CANCELLED,         /* a callback asked to stop */
} moraine_status;

/* Filled when a call fails. The message names the cause and the remedy. */
typedef struct moraine_error {
    moraine_status status;
    char message[1020];
} moraine_error;

typedef int32_t moraine_token;
typedef struct moraine_model moraine_model;
typedef struct moraine_engine moraine_engine;
typedef struct moraine_sequence moraine_sequence;

/* ---- Models and text ---- */

typedef struct moraine_model_info {
    const char *name;
    const char *chat_template; /* the file's Jinja source, or NULL */
    uint32_t vocabulary, context_length, layers, experts_per_layer, experts_used;
    uint64_t file_bytes;
} moraine_model_info;

/* Reads and checks the headers. `path` is any shard of a GGUF, a folder that holds one model, or NULL for
 * the built-in test model. */
moraine_status moraine_model_open(const char *path, moraine_model **model, moraine_error *error);
void moraine_model_close(moraine_model *model);
const moraine_model_info *moraine_model_describe(const moraine_model *model);

/* A growing list. Start from all zeros. */
typedef struct moraine_tokens {
    moraine_token *ids;
    size_t count, capacity;
} moraine_tokens;

moraine_status moraine_tokens_append(moraine_tokens *tokens, const moraine_token *ids, size_t count,
                                     moraine_error *error);
void moraine_tokens_free(moraine_tokens *tokens);

/* Appends the tokens of `text`. Spellings such as <|im_end|> become their token only with `special`. */
moraine_status moraine_tokenize(const moraine_model *model, const char *text, size_t length, bool special,
                                moraine_tokens *tokens, moraine_error *error);
/* A token's bytes, which may end inside a UTF-8 character. Empty for padding and ids out of range. */
const char *moraine_token_text(const moraine_model *model, moraine_token token, size_t *length);
/* The added token with this spelling, or -1. */
moraine_token moraine_token_find(const moraine_model *model, const char *spelling);

/* ---- Plans and engines ---- */

typedef struct moraine_options {
    size_t size;
    const char *devices;  /* "auto" (or NULL), "cpu", "reference", or a GPU's index */
    uint64_t vram, ram;   /* ceilings in bytes */
    uint32_t max_context; /* tokens in a sequence */
    uint32_t threads;     /* CPU threads that compute */
    uint32_t batch;       /* most rows in a pass */
    bool limit_experts;   /* keep at most `expert_cache` experts in VRAM */
    uint32_t expert_cache;
    bool pin_pcie; /* send `pcie_fraction` of the misses to the GPU, whatever the timings say */
    float pcie_fraction;
    const char *state_directory; /* where learnt profiles are read and saved; NULL for nowhere */
    void *user;                  /* handed to both callbacks */
    bool (*progress)(void *user, const char *stage, uint64_t done, uint64_t total); /* false cancels */
    void (*notice)(void *user, const char *message); /* something the user should know */
} moraine_options;
#define MORAINE_OPTIONS_INIT                                                                                 \
    { .size = sizeof(moraine_options) }

/* What goes where. Sizes are bytes. */
typedef struct moraine_plan {
    const char *device; /* the GPU's name, or NULL when the CPU runs everything */
    const char *cpu_kernels;
    uint32_t threads, max_context, batch;
    uint64_t vram_limit;    /* the four below add up to no more than this */
    uint64_t vram_driver;   /* the driver's context, the kernels and a margin */
    uint64_t vram_dense;    /* weights other than routed experts */
    uint64_t vram_work;     /* decode buffers and tables */
    uint64_t vram_pool;     /* experts, less what sequences and prompts borrow */
    uint64_t sequence_base; /* a sequence borrows this, plus */
    uint64_t sequence_per_token;
    uint64_t prompt_loan; /* borrowed while a chunk of `batch` rows runs */
    uint64_t ram_limit, ram_experts, ram_work;
    uint64_t disk_experts, disk_table;                                  /* read from the files on demand */
    uint32_t experts, experts_in_vram, experts_in_ram, experts_on_disk; /* one may be in VRAM and RAM */
} moraine_plan;

/* Plans without loading. Free the result with moraine_plan_free. */
moraine_status moraine_plan_make(const moraine_model *model, const moraine_options *options,
                                 moraine_plan **plan, moraine_error *error);
void moraine_plan_free(moraine_plan *plan);

/* Loads `model`, which must outlive the engine. */
moraine_status moraine_engine_open(const moraine_model *model, const moraine_options *options,
                                   moraine_engine **engine, moraine_error *error);
/* Saves what the engine has learnt, with a last `notice` if that fails. Free its sequences first. */
void moraine_engine_close(moraine_engine *engine);
const moraine_plan *moraine_engine_plan(const moraine_engine *engine);

/* Counts since the engine opened. */
typedef struct moraine_stats {
    double load_seconds;
    uint64_t expert_hits, expert_misses; /* picks in decode passes */
    uint64_t misses_on_cpu;              /* the other misses crossed PCIe */
    uint64_t expert_swaps;
    uint32_t experts_in_vram; /* now */
    uint64_t peak_vram;       /* as the driver reports it */
} moraine_stats;

const moraine_stats *moraine_engine_stats(moraine_engine *engine);
/* Refills what prompts borrowed from the expert cache, and waits for it. Otherwise that happens in the
 * background of later passes; a benchmark calls this to charge it to the prompt. */
moraine_status moraine_engine_settle(moraine_engine *engine, moraine_error *error);

typedef struct moraine_timing {
    const char *name;
    uint64_t calls;
    double seconds;
} moraine_timing;

/* Times every operation from now on, which slows passes a little. */
void moraine_engine_profile_start(moraine_engine *engine);
/* Ends the timing. The list stays valid until the next start. */
const moraine_timing *moraine_engine_profile_stop(moraine_engine *engine, size_t *count);

/* ---- Sequences ---- */

moraine_status moraine_sequence_new(moraine_engine *engine, moraine_sequence **sequence,
                                    moraine_error *error);
void moraine_sequence_free(moraine_sequence *sequence);
void moraine_sequence_clear(moraine_sequence *sequence);
/* The tokens that the sequence has read. */
const moraine_token *moraine_sequence_tokens(const moraine_sequence *sequence, size_t *count);

typedef struct moraine_feed {
    size_t size;
    const moraine_token *tokens;
    size_t count;
    uint32_t rows;   /* rows in a pass, at most the plan's `batch`; 0 makes few, nearly equal passes */
    bool all_logits; /* report every position, not just the last */
    void *user;
    /* `logits` has one value per token of the vocabulary and is valid during the call. May be NULL. */
    void (*on_logits)(void *user, size_t position, const float *logits);
    bool (*progress)(void *user, size_t done, size_t total); /* after each pass; false cancels */
} moraine_feed;
#define MORAINE_FEED_INIT                                                                                    \
    { .size = sizeof(moraine_feed) }

/* Appends tokens. A refusal changes nothing, a cancellation keeps the passes that ran, and a pass that
 * fails clears the sequence. */
moraine_status moraine_sequence_feed(moraine_sequence *sequence, const moraine_feed *feed,
                                     moraine_error *error);

typedef struct moraine_sampling {
    size_t size;
    float temperature;      /* 0 is greedy */
    uint32_t top_k;         /* 0 is off */
    float top_p;            /* 1 is off */
    float min_p;            /* 0 is off */
    float presence_penalty; /* these two count the tokens generated so far; 0 is off */
    float frequency_penalty;
    float repetition_penalty; /* counts the prompt too; 1 is off */
    uint64_t seed;            /* a draw depends only on the seed, the position and the logits */
} moraine_sampling;
#define MORAINE_SAMPLING_INIT                                                                                \
    { .size = sizeof(moraine_sampling), .top_p = 1, .repetition_penalty = 1 }

/* Overwrites all but the seed with what the model's makers recommend. */
void moraine_sampling_recommend(const moraine_model *model, bool thinking, moraine_sampling *sampling);

typedef struct moraine_request {
    size_t size;
    const moraine_token *prompt; /* the whole conversation: the sequence reuses what it can */
    size_t prompt_count;
    const moraine_sampling *sampling; /* NULL is greedy */
    uint32_t max_new;                 /* 0 is until the context is full */
    void *user;
    bool (*on_token)(void *user, moraine_token token);       /* stop tokens too; false cancels */
    bool (*progress)(void *user, size_t done, size_t total); /* while reading the prompt; false cancels */
} moraine_request;
#define MORAINE_REQUEST_INIT                                                                                 \
    { .size = sizeof(moraine_request) }

typedef enum moraine_finish {
    MORAINE_FINISH_STOP,    /* a stop token */
    MORAINE_FINISH_LENGTH,  /* `max_new` */
    MORAINE_FINISH_CONTEXT, /* the context is full */
    MORAINE_FINISH_CANCELLED,
} moraine_finish;

typedef struct moraine_result {
    moraine_finish finish;
    size_t prompt_tokens, reused_tokens, generated_tokens;
    double prompt_seconds, generate_seconds;
} moraine_result;

/* Answers a prompt. Cancelling is no failure. `*result` is valid until the sequence's next call. */
moraine_status moraine_generate(moraine_sequence *sequence, const moraine_request *request,
                                const moraine_result **result, moraine_error *error);

#ifdef __cplusplus
}
#endif

#endif
