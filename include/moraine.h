/* Moraine: an inference engine for Qwen3.8-Flash-Next.
 *
 * A model is the opened files, and an engine is a model loaded onto hardware. A job is one request: the
 * engine runs jobs with continuous batching, chunked prefill, speculative decoding and a prefix cache. A
 * sequence processes tokens under its caller's control, for those who want logits. An engine, its jobs and
 * its sequences belong to one thread at a time; a model and a picture may be shared. The library never prints
 * and never exits.
 *
 * Structures that callers fill start with `size` and only ever grow at the end: set them with their
 * MORAINE_*_INIT macro, which gives every field its default. No call keeps one, or anything that it points to
 * but `user`. Structures that the library fills are owned by it, last as long as the object that they came
 * from, and also only grow at the end. Enumerations may gain values. moraine_error and moraine_tokens never
 * change.
 *
 * `error` may always be NULL, and so may a handle that is freed or closed. Paths and texts are UTF-8. A pass
 * is one forward pass, and each token in it is a row. */
#ifndef MORAINE_H
#define MORAINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MORAINE_VERSION "0.2.0"

/* The MORAINE_VERSION of the library that is running, which may be another than this header's. */
const char *moraine_version(void);

typedef enum moraine_status {
    MORAINE_OK = 0,
    MORAINE_ERROR_ARGUMENT,    /* the caller asked for something impossible */
    MORAINE_ERROR_IO,          /* a file cannot be opened, read or written */
    MORAINE_ERROR_FORMAT,      /* a file is damaged or inconsistent */
    MORAINE_ERROR_UNSUPPORTED, /* a file is valid, but Moraine cannot run it */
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
typedef struct moraine_picture moraine_picture;
typedef struct moraine_engine moraine_engine;
typedef struct moraine_sequence moraine_sequence;
typedef struct moraine_job moraine_job;

/* ---- Models and text ---- */

typedef struct moraine_model_info {
    const char *name;
    const char *chat_template; /* the file's Jinja source, or NULL */
    uint32_t vocabulary, context_length, layers, experts_per_layer, experts_used;
    uint64_t file_bytes;
    const char *path;         /* of the first shard; NULL for the built-in model */
    const char *draft_path;   /* of the MTP layer, or NULL without one */
    const char *architecture; /* qwen4exp, qwen35moe, or qwen35, which has no experts */
    const char *vision_path;  /* of the vision encoder, or NULL without one */
    uint32_t picture_tokens;  /* the most that a picture becomes; 0 without an encoder */
} moraine_model_info;

/* Reads and checks the headers. `path` is any shard of a GGUF, a folder that holds one model, or NULL for
 * the built-in test model. */
moraine_status moraine_model_open(const char *path, moraine_model **model, moraine_error *error);
/* Adds the MTP (multi-token prediction) layer in the file `path`, which drafts for speculative decoding,
 * before any engine is opened. NULL looks for one beside the model, and it is no failure if there is none. A
 * failure leaves the model as it was. */
moraine_status moraine_model_add_draft(moraine_model *model, const char *path, moraine_error *error);
/* These two read files in Strata's formats, before any engine is opened, and bear only on speed. An expert
 * profile fills the expert cache in its order, in place of the learnt one. A draft vocabulary lists the only
 * tokens that the MTP layer scores. A failure leaves the model as it was. */
moraine_status moraine_model_add_expert_profile(moraine_model *model, const char *path, moraine_error *error);
moraine_status moraine_model_add_draft_vocabulary(moraine_model *model, const char *path,
                                                  moraine_error *error);
/* What the user should be told about the files: which were found or passed over, and which keys were
 * corrected. NULL after the last notice. Valid until the next call that adds to the model. */
const char *moraine_model_notice(const moraine_model *model, size_t index);
/* Close its engines and free its pictures first. */
void moraine_model_close(moraine_model *model);
const moraine_model_info *moraine_model_describe(const moraine_model *model);

/* Control vectors in llama.cpp's format. A layer's direction d is the sum of the files' scaled ones, and acts
 * on each residual stream h after that layer. Layer 0 is never steered. */
typedef struct moraine_steering {
    size_t size;
    const char *const *paths;
    const float *scales; /* one for each path; NULL is 1 for all */
    size_t count;
    uint32_t first_layer, last_layer; /* steer only these and those between; 0 is no limit */
    bool project;                     /* h - (h . d) d / |d|, in place of h + d */
    uint32_t single_layer;            /* if not 0, every layer takes this layer's direction */
} moraine_steering;
#define MORAINE_STEERING_INIT                                                                                \
    { .size = sizeof(moraine_steering) }

/* Replaces the model's control vectors, while it has no engine. A failure leaves the model as it was. */
moraine_status moraine_model_steer(moraine_model *model, const moraine_steering *steering,
                                   moraine_error *error);

typedef enum moraine_rope_type {
    MORAINE_ROPE_FROM_FILE,
    MORAINE_ROPE_NONE,
    MORAINE_ROPE_YARN
} moraine_rope_type;

/* A field that is 0 takes its value from the model's keys. */
typedef struct moraine_rope_scaling {
    size_t size;
    moraine_rope_type type;
    float factor;
    uint32_t original_context; /* that the model was trained for */
} moraine_rope_scaling;
#define MORAINE_ROPE_SCALING_INIT                                                                            \
    { .size = sizeof(moraine_rope_scaling) }

/* Replaces the model's RoPE scaling, while it has no engine. With YaRN its context_length becomes factor *
 * original_context, and at most 1,048,576. A failure leaves the model as it was. */
moraine_status moraine_model_scale_rope(moraine_model *model, const moraine_rope_scaling *scaling,
                                        moraine_error *error);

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
/* The same for text that may be far too long: once `tokens` has more than `limit`, the rest of the text may
 * be left out. */
moraine_status moraine_tokenize_within(const moraine_model *model, const char *text, size_t length,
                                       bool special, size_t limit, moraine_tokens *tokens,
                                       moraine_error *error);
/* A token's bytes, which the model owns. They are not terminated, and may end inside a UTF-8 character. Empty
 * for padding and ids out of range. */
const char *moraine_token_text(const moraine_model *model, moraine_token token, size_t *length);
/* The added token with this spelling, or -1. */
moraine_token moraine_token_find(const moraine_model *model, const char *spelling);

/* ---- Pictures (images) ---- */

typedef struct moraine_vision {
    size_t size;
    /* Of the mmproj file. NULL looks beside the model, and it is no failure if there is none. */
    const char *path;
    /* Pictures are scaled to lie within these (64 and 1,024), of 32 x 32 pixels each. */
    uint32_t min_tokens, max_tokens;
} moraine_vision;
#define MORAINE_VISION_INIT                                                                                  \
    { .size = sizeof(moraine_vision) }

/* Adds the vision encoder, before any engine is opened. `vision` may be NULL. A failure leaves the model as
 * it was. */
moraine_status moraine_model_add_vision(moraine_model *model, const moraine_vision *vision,
                                        moraine_error *error);

typedef struct moraine_picture_info {
    uint32_t width, height; /* in pixels, when upright */
    uint32_t columns, rows; /* in tokens */
} moraine_picture_info;

/* Checks and copies a JPEG, PNG, WebP or GIF file of up to 67 megapixels, or a baseline JPEG of 268. */
moraine_status moraine_picture_open(const moraine_model *model, const void *bytes, size_t size,
                                    moraine_picture **picture, moraine_error *error);
/* moraine_picture_open decodes a file only the first time, so its speed tells whether the file was opened
 * before. For a server's clients, this limits that to calls with the same `*scope`. With NULL, the file is
 * always decoded and leaves no trace. */
moraine_status moraine_picture_open_scoped(const moraine_model *model, const void *bytes, size_t size,
                                           const uint64_t *scope, moraine_picture **picture,
                                           moraine_error *error);
/* A job that uses it keeps it for as long as it needs. */
void moraine_picture_free(moraine_picture *picture);
const moraine_picture_info *moraine_picture_describe(const moraine_picture *picture);
/* Appends its place in a prompt: <|vision_start|>, an <|image_pad|> for each of its tokens, and
 * <|vision_end|>. */
moraine_status moraine_picture_tokenize(const moraine_picture *picture, moraine_tokens *tokens,
                                        moraine_error *error);

/* ---- Plans and engines ---- */

/* The type of the KV cache. */
typedef enum moraine_kv { MORAINE_KV_F16, MORAINE_KV_INT8 } moraine_kv;

/* Where the routed experts are that VRAM does not hold. */
typedef enum moraine_mode {
    MORAINE_MODE_AUTO,
    MORAINE_MODE_VRAM,     /* it holds them all */
    MORAINE_MODE_RAM,      /* RAM holds all experts */
    MORAINE_MODE_RESIDENT, /* RAM holds those that VRAM lacks, and the two exchange them */
    MORAINE_MODE_DISK,     /* RAM holds the busiest, and the others are read when they are picked */
    MORAINE_MODE_MAPPED,   /* in the files, of which the system caches what it can */
} moraine_mode;

typedef struct moraine_options {
    size_t size;
    const char *devices;  /* "auto" (or NULL), "cpu", "reference", or indices of GPUs, as "0" or "0,1" */
    uint64_t vram, ram;   /* ceilings in bytes; `vram` holds for each GPU */
    uint32_t max_context; /* tokens in a sequence */
    uint32_t threads;     /* CPU threads that compute */
    uint32_t prefill;     /* the micro-batch, as llama.cpp's -ub: most prompt tokens in a GPU's pass */
    bool limit_experts;   /* keep at most `expert_cache` experts in VRAM */
    uint32_t expert_cache;
    bool pin_pcie; /* send `pcie_fraction` of the misses to the GPU, whatever the timings say */
    float pcie_fraction;
    const char *state_directory; /* for expert profiles, draft statistics and self-tests; NULL for none */
    void *user;                  /* handed to both callbacks */
    bool (*progress)(void *user, const char *stage, uint64_t done, uint64_t total); /* false cancels */
    void (*notice)(void *user, const char *message); /* something the user should know */
    uint32_t batch; /* most jobs that run together, up to 8; the others wait */
    uint32_t spec;  /* speculative decoding: most tokens of a job verified at once, drafts included; up to 8,
                       and 1 is off */
    float spec_min_p; /* no draft follows one that is less likely than this */
    moraine_kv kv;
    uint32_t kv_resident;        /* keep the KV cache in RAM, and this many tokens of a sequence in VRAM */
    bool no_cache;               /* turn the prefix cache off */
    uint64_t cache_ram;          /* bytes of RAM for the prefix cache */
    const char *cache_directory; /* where it survives a restart; NULL for nowhere */
    uint64_t cache_disk;         /* most bytes there */
    moraine_mode mode;           /* AUTO; MAPPED; or RESIDENT, which becomes MAPPED if RAM is too small */
    uint32_t max_prefill;        /* the most that the plan may choose for `prefill` */
    bool vision_on_cpu;          /* encode pictures there although a GPU runs the model */
    bool reserve_vram;           /* leave `vram_reserve` bytes of the free VRAM to others */
    uint64_t vram_reserve;
    uint64_t multiprocessors; /* for benchmarks: use only this many of an NVIDIA GPU's */
} moraine_options;
#define MORAINE_OPTIONS_INIT                                                                                 \
    { .size = sizeof(moraine_options) }

/* The memory plan: what goes where. Sizes are bytes. */
typedef struct moraine_plan {
    const char *device; /* the GPU's name, or NULL when the CPU runs everything */
    const char *cpu_kernels;
    uint32_t threads, max_context, prefill;
    uint64_t vram_limit;    /* the four below add up to no more than this */
    uint64_t vram_driver;   /* the driver's context, the kernels and a margin */
    uint64_t vram_dense;    /* weights other than routed experts */
    uint64_t vram_work;     /* decode buffers and tables */
    uint64_t vram_pool;     /* the expert cache, from which sequences and workspaces are allocated */
    uint64_t sequence_base; /* a sequence's recurrent state; its KV cache adds the next field per token */
    uint64_t sequence_per_token;
    uint64_t prompt_loan; /* the prefill workspace, taken from the pool while a chunk runs */
    uint64_t ram_limit, ram_experts, ram_work;
    uint64_t disk_experts, disk_table;                                  /* read from the files on demand */
    uint32_t experts, experts_in_vram, experts_in_ram, experts_on_disk; /* one may be in VRAM and RAM */
    uint32_t batch, spec;
    moraine_kv kv;
    uint32_t kv_resident;   /* 0 if the KV cache is not kept in RAM */
    uint64_t ram_cache;     /* the prefix cache */
    uint64_t sequence_room; /* what the sequences of all jobs may take together; beyond it, jobs wait */
    uint64_t ram_sequences, ram_per_token; /* with `kv_resident`: all jobs' KV cache, and one token's */
    uint64_t vram_total;                   /* the GPU's */
    const char *driver;                    /* its version, or NULL if unknown */
    moraine_mode mode;
    uint64_t vram_bytes, ram_bytes; /* the most that the engine takes; no byte counts in both */
    uint64_t vram_spare;            /* of the pool: for experts only, and given back when VRAM runs short */
    uint64_t ram_pinned;            /* the most of `ram_experts` that the GPU may reach */
    uint64_t page_cache;            /* mapped weights that the system has room to cache */
    bool integrated;                /* the GPU computes the experts in RAM where they lie */
    bool unified;                   /* its VRAM is RAM too, so `ram_limit` covers `vram_bytes` as well */
    uint32_t device_index, first_layer, layers; /* of one GPU */
    uint32_t card_count;
    const struct moraine_plan *const *cards; /* with several GPUs, each one's plan; the above are sums */
    bool vision_on_gpu;
    uint64_t vision_loan; /* the vision encoder's workspace; `prompt_loan` covers it */
    uint64_t ram_vision;  /* the part of `ram_work` that pictures take */
    uint64_t ram_dense;   /* without a GPU: a copy of the weights other than routed experts, or 0 if they stay
                             mapped */
} moraine_plan;

/* The GPU targets whose kernels are built in, such as "sm_86 gfx1100"; empty if there are none. */
const char *moraine_gpu_targets(void);

/* Plans without loading. Free the result with moraine_plan_free. */
moraine_status moraine_plan_make(const moraine_model *model, const moraine_options *options,
                                 moraine_plan **plan, moraine_error *error);

enum { MORAINE_MOST_GPUS = 8 };

/* A desktop PC, by what is installed in it. */
typedef struct moraine_pc {
    size_t size;
    uint64_t ram;  /* 0 for this PC's */
    bool own_gpus; /* this PC's, in place of the next two */
    uint32_t gpu_count;
    uint64_t vram[MORAINE_MOST_GPUS]; /* 0 for an integrated GPU with unified memory */
} moraine_pc;
#define MORAINE_PC_INIT                                                                                      \
    { .size = sizeof(moraine_pc) }

/* Plans for `pc`, or for this PC if it is NULL. A refusal with MORAINE_ERROR_MEMORY or MORAINE_ERROR_CONTEXT
 * may still set `*plan`, to the least that the options need. */
moraine_status moraine_plan_assess(const moraine_model *model, const moraine_options *options,
                                   const moraine_pc *pc, moraine_plan **plan, moraine_error *error);
void moraine_plan_free(moraine_plan *plan);

/* Loads `model`, which must outlive the engine. */
moraine_status moraine_engine_open(const moraine_model *model, const moraine_options *options,
                                   moraine_engine **engine, moraine_error *error);
/* Saves the expert profile and the draft statistics, with a last `notice` if that fails. Free its jobs and
 * sequences first. */
void moraine_engine_close(moraine_engine *engine);
const moraine_plan *moraine_engine_plan(const moraine_engine *engine);
/* Fails for good, with MORAINE_ERROR_IO, once a file of the model, its MTP layer or its encoder has been
 * written to or cannot be read. Every pass checks this too, and its jobs then end with that error and no
 * further token. Close the engine and the model, and open them again. It takes a few microseconds. */
moraine_status moraine_engine_check(moraine_engine *engine, moraine_error *error);
/* Saves as moraine_engine_close does, frees the VRAM and ends the threads. The prefix cache and what was
 * learnt stay. So do the experts in RAM, and the driver's context that pins them, until moraine_engine_step
 * finds RAM short. It refuses while there are unfinished jobs or sequences, and afterwards none can start;
 * the plan is all zeros. */
moraine_status moraine_engine_unload(moraine_engine *engine, moraine_error *error);
/* Loads an unloaded engine, with the options that opened it. It plans for the memory that is free now, and
 * keeps the context if it can. After a failure the engine is still unloaded. */
moraine_status moraine_engine_wake(moraine_engine *engine, const moraine_options *options,
                                   moraine_error *error);

/* Counts since the engine opened or woke. */
typedef struct moraine_stats {
    double load_seconds;
    uint64_t expert_hits, expert_misses; /* picks in decode passes */
    uint64_t misses_on_cpu;              /* the other misses crossed PCIe */
    uint64_t expert_swaps;
    uint32_t experts_in_vram;   /* now */
    uint64_t peak_vram;         /* as the driver reports it */
    uint64_t expert_file_reads; /* experts read from the files since loading ended */
    uint64_t drafts, drafts_accepted;
    uint32_t jobs_running, jobs_waiting; /* now, as are the rest */
    uint32_t conversations;              /* in the prefix cache */
    uint64_t cache_ram, cache_disk;      /* their bytes */
    uint64_t vram_experts, vram_sequences;
    uint64_t expert_file_bytes;         /* of `expert_file_reads`, since the engine opened */
    uint64_t vram_yielded, ram_yielded; /* given up, for as long as other programs need them */
    /* The KV cache that `kv_resident` keeps in RAM. Without a GPU, the states of jobs and idle slots, but not
     * of a moraine_sequence. */
    uint64_t ram_sequences;
    uint64_t vram_retained, ram_retained; /* while unloaded: the driver's context, and the experts in RAM */
    uint64_t decode_vram_bytes;           /* of weights and states, read by decode and draft passes */
} moraine_stats;

/* Each call fills the same structure anew. */
const moraine_stats *moraine_engine_stats(moraine_engine *engine);

typedef enum moraine_tier { MORAINE_TIER_VRAM, MORAINE_TIER_RAM, MORAINE_TIER_DISK } moraine_tier;

/* Writes the fastest moraine_tier that holds each expert, as [layers][experts_per_layer]. */
void moraine_engine_tiers(moraine_engine *engine, uint8_t *tiers);
/* Reloads the experts that the prefill workspace evicted, and waits for it. Otherwise that happens in the
 * background of later passes; a benchmark calls this to charge it to prefill. */
moraine_status moraine_engine_settle(moraine_engine *engine, moraine_error *error);

typedef struct moraine_timing {
    const char *name;
    uint64_t calls;
    double seconds;
} moraine_timing;

/* Times every operation from now on, which slows passes a little. */
void moraine_engine_profile_start(moraine_engine *engine);
/* Ends the timing. The list stays valid until the next start. */
const moraine_timing *const *moraine_engine_profile_stop(moraine_engine *engine, size_t *count);

/* ---- The machine ----
 *
 * In these structures, NULL and 0 stand for what is unknown or was not measured. */

/* One check of a GPU's self-test. An error is NaN if the check did not run. */
typedef struct moraine_check {
    const char *name;
    double error, tolerance;
    double fallback_error; /* with the kernels that were tried last, if the first ones failed */
} moraine_check;

typedef struct moraine_gpu {
    const char *name, *target, *driver, *driver_release, *library, *bus_id;
    const char *firmware; /* the version of AMD's scheduler (MES), such as "0x80" */
    const char *refusal;  /* why it cannot be used, and what to do */
    uint64_t vram_total, vram_free;
    bool drives_display, integrated;
    uint64_t carve_out;    /* RAM that the firmware keeps from the system for an integrated GPU, */
    uint64_t shared_limit; /* and the most of the rest that it may use (ttm.pages_limit) */
    uint32_t link_lanes;   /* at the narrowest point between it and the processor */
    double link_transfers; /* a second, in each lane */
    double link_rate;      /* bytes a second, to the GPU */
    const char *pin_failure;
    /* The self-test. */
    double test_seconds;
    const char *test_failure; /* the first */
    const char *fallbacks;    /* what it uses because of that */
    uint32_t check_count;
    const moraine_check *const *checks;
} moraine_gpu;

typedef struct moraine_problem {
    bool serious;        /* it keeps Moraine from using a GPU; the others cost speed or are a risk */
    const char *subject; /* "cpu", "ram", "disk", "limits" or "gpu" */
    const char *message; /* names the cause and the remedy */
} moraine_problem;

typedef struct moraine_machine {
    const char *system, *cpu, *cpu_kernels;
    uint32_t threads, cpu_quota; /* the default without a GPU; and the most that the process may keep busy */
    uint64_t ram_installed, ram_allowed, ram_available; /* the second is within the process's limits */
    double ram_rate;                                    /* bytes a second, read by all threads */
    const char *huge_pages;                             /* "always", "madvise" or "never" */
    uint64_t locked_limit, file_limit;                  /* bytes and open files; UINT64_MAX is no limit */
    double disk_rate, disk_seconds;                     /* bytes a second, and the time of one small read */
    const char *no_gpu;                                 /* why the drivers find none */
    uint32_t gpu_count, problem_count;
    const moraine_gpu *const *gpus; /* by index */
    const moraine_problem *const *problems;
} moraine_machine;

/* What the system and the drivers say, without measuring anything. */
moraine_status moraine_machine_describe(moraine_machine **machine, moraine_error *error);
/* Also measures speeds, gives each GPU the self-test afresh, and lists the problems, all in a few seconds.
 * If the last self-test ended its process, this one leaves out the part that did, once.
 * `disk` is a large file to read, or a folder in which to write one for the while; NULL leaves the disk out.
 * Of the options it uses the callbacks, `state_directory`, and `devices`, which may rule out the GPUs.
 * No engine may be open. */
moraine_status moraine_machine_examine(const moraine_options *options, const char *disk,
                                       moraine_machine **machine, moraine_error *error);
void moraine_machine_free(moraine_machine *machine);

/* ---- Sequences ---- */

moraine_status moraine_sequence_new(moraine_engine *engine, moraine_sequence **sequence,
                                    moraine_error *error);
void moraine_sequence_free(moraine_sequence *sequence);
void moraine_sequence_clear(moraine_sequence *sequence);
/* The tokens that the sequence has processed. */
const moraine_token *moraine_sequence_tokens(const moraine_sequence *sequence, size_t *count);

typedef struct moraine_feed {
    size_t size;
    const moraine_token *tokens;
    size_t count;
    uint32_t rows;   /* rows in a pass, at most the plan's `prefill`; 0 makes few, nearly equal passes */
    bool all_logits; /* report every position, not just the last */
    bool as_drafts;  /* run passes of up to 8 rows as drafts are verified, with the same logits */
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

/* The MTP layer's greedy drafts of the `count` tokens, up to 7, that follow the sequence and then `next`. The
 * sequence stays as it is. */
moraine_status moraine_sequence_draft(moraine_sequence *sequence, moraine_token next, size_t count,
                                      moraine_token *drafts, moraine_error *error);

/* ---- Jobs ---- */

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

/* The callbacks run inside moraine_engine_step, and must not call the engine, except moraine_job_suspend. */
typedef struct moraine_request {
    size_t size;
    const moraine_token *prompt; /* the whole conversation: the engine reuses any cached prefix */
    size_t prompt_count;
    const moraine_sampling *sampling; /* NULL is greedy */
    uint32_t max_new;                 /* 0 is until the context is full */
    void *user;
    bool (*on_token)(void *user, moraine_token token); /* stop tokens too; false cancels */
    /* When the job's turn comes, with the tokens that are reused, then after each step of the prompt. False
     * cancels. */
    bool (*progress)(void *user, size_t done, size_t total);
    /* Before each token is chosen, and after `on_token` has seen all earlier ones: bit t % 64 of word t / 64
     * says whether token t may come next. NULL allows all. */
    const uint64_t *(*allowed)(void *user);
    /* Just before `on_token`: the model's own logits, from which that token was chosen. */
    void (*on_logits)(void *user, const float *logits);
    bool ignore_stop;                       /* go on after a stop token */
    bool no_drafts;                         /* one token a pass, whatever the engine's `spec` */
    const moraine_picture *const *pictures; /* one for each place in the prompt, in order */
    size_t picture_count;
    bool no_cache; /* neither read nor write the prefix cache */
    /* The client may be probing the prefix cache for others' prompts. Where its prompt or a short reply ends
     * inside a message, only a prompt whose message ends there too resumes from it; others do from the page
     * before. */
    bool untrusted;
    const void *cache_salt; /* only requests with the same bytes here share the prefix cache */
    size_t cache_salt_bytes;
    /* Sees each token as soon as it is sampled, and returns the one to take: that, or another. */
    moraine_token (*revise)(void *user, moraine_token token);
} moraine_request;
#define MORAINE_REQUEST_INIT                                                                                 \
    { .size = sizeof(moraine_request) }

typedef enum moraine_finish {
    MORAINE_FINISH_STOP,    /* a stop token */
    MORAINE_FINISH_LENGTH,  /* `max_new` */
    MORAINE_FINISH_CONTEXT, /* the context is full */
    MORAINE_FINISH_CANCELLED,
    MORAINE_FINISH_ERROR,
} moraine_finish;

typedef struct moraine_result {
    moraine_finish finish;
    size_t prompt_tokens, reused_tokens, generated_tokens;
    double prompt_seconds, generate_seconds;
    /* The prompt's longest common prefix with anything in the prefix cache, in whole messages or pages of 256
     * tokens; at least `reused_tokens`. */
    size_t known_tokens;
    size_t drafts, drafts_accepted;
    double wait_seconds;                                    /* for its turn */
    uint64_t expert_hits, expert_misses, expert_file_reads; /* of the whole engine, while the job ran */
    moraine_error error;                                    /* with MORAINE_FINISH_ERROR */
    size_t pictures_encoded;                                /* the others were among the reused tokens */
} moraine_result;

/* Checks and copies the request, and queues it. */
moraine_status moraine_job_start(moraine_engine *engine, const moraine_request *request, moraine_job **job,
                                 moraine_error *error);
/* Runs one decode pass or prefill chunk for the jobs. Returns whether any is still unfinished. A finished
 * job's state goes to the prefix cache in the next step, so that its result comes first: take one more when
 * idle. */
bool moraine_engine_step(moraine_engine *engine);
/* NULL until the job has finished. */
const moraine_result *moraine_job_result(const moraine_job *job);
/* Finishes the job now, unless it has finished. What it has processed stays in the prefix cache. */
void moraine_job_cancel(moraine_job *job);
/* Pauses a job while the others go on, or lets it continue. A suspended job keeps its memory, takes part in
 * no pass, and is not asked for a mask. A job may be suspended in its own `on_token`, which gives up the
 * drafts behind that token. */
void moraine_job_suspend(moraine_job *job, bool suspended);
/* Cancels the job first. */
void moraine_job_free(moraine_job *job);

/* Starts a job and steps until it has finished. Cancelling is no failure. `result` may be NULL, and `*result`
 * is valid until the next call. */
moraine_status moraine_generate(moraine_engine *engine, const moraine_request *request,
                                const moraine_result **result, moraine_error *error);

#ifdef __cplusplus
}
#endif

#endif
