/* The settings: every option as given by a flag, the config file or the environment. */
#ifndef MR_CLI_OPTIONS_OPTIONS_H
#define MR_CLI_OPTIONS_OPTIONS_H

#include "chat/chat.h"

#include <stdio.h>

/* Bits, so that an option can name the commands that take it. */
typedef enum mr_command_id {
    MR_COMMAND_RUN = 1,
    MR_COMMAND_PLAN = 2,
    MR_COMMAND_LOGITS = 4,
    MR_COMMAND_TOKENIZE = 8,
    MR_COMMAND_BENCH = 16,
    MR_COMMAND_SERVE = 32,
    MR_COMMAND_PULL = 64,
    MR_COMMAND_LIST = 128,
    MR_COMMAND_DOCTOR = 256,
    MR_COMMAND_PERPLEXITY = 512,
    MR_COMMAND_STATUS = 1024,
    MR_COMMAND_STOP = 2048,
    MR_COMMAND_LAUNCH = 4096,
    MR_COMMAND_RM = 8192,
} mr_command_id;

/* The commands that call a running server. They find it by `serve`'s settings too. */
enum { MR_CLIENT_COMMANDS = MR_COMMAND_STATUS | MR_COMMAND_STOP | MR_COMMAND_LAUNCH };

/* Values are zero unless given. */
typedef struct mr_optional_int {
    bool given;
    uint64_t value;
} mr_optional_int;

typedef struct mr_optional_float {
    bool given;
    float value;
} mr_optional_float;

enum { MR_MAX_REPEATS = 32 };

/* The values of an option that may be repeated. */
typedef struct mr_repeated {
    const char *values[MR_MAX_REPEATS];
    size_t count;
} mr_repeated;

typedef struct mr_range {
    uint32_t first, last;
} mr_range;

/* Where the vision encoder runs. A GPU that cannot run it falls back to the CPU. */
typedef enum mr_vision_device {
    MR_VISION_AUTO,
    MR_VISION_GPU,
    MR_VISION_CPU,
    MR_VISION_OFF
} mr_vision_device;

/* The parts of the command line of `launch`. */
typedef struct mr_launch_arguments {
    const char *agent;
    char **serve; /* for the server that it may start */
    size_t serve_count;
    char **agent_arguments;    /* ends with NULL */
    bool names_model;          /* rather than the config file */
    const char *server_option; /* one that only a new server can follow, or NULL */
} mr_launch_arguments;

/* Strings point into the arguments or the config, and are NULL unless given. */
typedef struct mr_settings {
    const char *model, *config;
    bool help, json, calibrate;
    /* Downloads */
    const char *models_directory, *catalog, *hf_repo, *hf_file, *hf_token;
    mr_optional_int connections, retries;
    bool yes, verify, offline;
    /* Hardware */
    const char *devices, *expert_profile;
    mr_optional_int vram, ram, max_context, threads, prefill, expert_cache;
    mr_optional_float pcie_fraction;
    mr_optional_int rope_scaling, yarn_orig_ctx;
    mr_optional_float rope_scale;
    mr_optional_int vram_reserve_mib, max_prefill, assume_ram;
    const char *assume_vram;
    bool mmap_experts, resident_experts;
    /* Speculative decoding, KV cache and prefix cache */
    const char *mtp, *draft_vocabulary, *cache_directory;
    mr_optional_int batch, spec, kv, kv_resident, cache, cache_ram, cache_disk;
    mr_optional_float spec_min_p;
    /* Control vectors */
    mr_repeated control_vectors, scaled_control_vectors;
    mr_range cvec_layers;
    bool cvec_project;
    uint32_t cvec_single_layer;
    /* Server */
    const char *host, *api_key, *allowed_hosts, *cors_origins, *model_name;
    mr_optional_int port, queue, idle_unload;
    bool no_api_key;
    bool api_key_is_list; /* of keys with commas between them, as llama.cpp takes it */
    bool api_key_is_flag; /* rather than from the config file */
    /* Agents */
    mr_launch_arguments launch;
    bool print;
    /* Text */
    const char *prompt, *prompt_file, *system, *chat_file;
    bool special, pieces;
    mr_optional_int think, think_budget, preserve_thinking, max_new;
    mr_effort effort;
    /* Images */
    const char *mmproj;
    mr_repeated images;
    mr_optional_int vision, image_min_tokens, image_max_tokens;
    /* Sampling */
    mr_optional_float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
    mr_optional_int top_k, seed;
    /* Logits and perplexity */
    const char *tokens_file, *out, *baseline;
    mr_optional_int rows, window;
    bool last;
    /* Benchmark */
    const char *tests, *warm_up, *url;
    mr_optional_int runs, multiprocessors;
    bool profile, ladder, concurrency;
} mr_settings;

/* Reads decimal digits and advances `*text` past them. False if there are none, or they exceed `limit`. */
bool mr_parse_digits(const char **text, uint64_t limit, uint64_t *value);
/* A number with its unit, M or G. */
bool mr_parse_size(const char *text, mr_optional_int *size);

#endif
