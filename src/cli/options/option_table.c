/* Every option: its name, its field of mr_settings, the commands that take it, and its line of --help. */
#include "cli/options/option_table.h"

#include "base/numbers.h"
#include "hub/download.h"

enum {
    RUN = MR_COMMAND_RUN,
    PLAN = MR_COMMAND_PLAN,
    LOGITS = MR_COMMAND_LOGITS,
    TOKENIZE = MR_COMMAND_TOKENIZE,
    BENCH = MR_COMMAND_BENCH,
    SERVE = MR_COMMAND_SERVE,
    PULL = MR_COMMAND_PULL,
    LIST = MR_COMMAND_LIST,
    PERPLEXITY = MR_COMMAND_PERPLEXITY,
    DOCTOR = MR_COMMAND_DOCTOR,
    STATUS = MR_COMMAND_STATUS,
    CLIENT = MR_CLIENT_COMMANDS,
    LOADING = MR_LOADING_COMMANDS,
    SAMPLING = RUN | SERVE,
    FETCHING = RUN | SERVE | PULL,
    ALL = LOADING | TOKENIZE | PULL | LIST,
};

enum { INPUT = 1, KEY };

#define INTO(field, value_kind) offsetof(mr_settings, field), .kind = MR_VALUE_##value_kind
#define RANGE(from, to) .low = (from), .high = (to)

const mr_option mr_options[] = {
    {"--prompt", "TEXT", INTO(prompt, TEXT), RUN | TOKENIZE | PERPLEXITY, "the text", .alias = "-p",
     .choice = INPUT, .heading = "Options"},
    {"--prompt-file", "FILE", INTO(prompt_file, FILE), RUN | TOKENIZE | PERPLEXITY,
     "the text, from a file or - for stdin", .choice = INPUT},
    {"--image", "FILE", INTO(images, FILES), RUN,
     "a JPEG, PNG or WebP image before the text; may be repeated"},
    {"--system", "TEXT", INTO(system, TEXT), RUN, "a system message"},
    {"--think", "on|off", INTO(think, SWITCH), SAMPLING, "reason before answering (on)"},
    {"--reasoning-effort", "LEVEL", INTO(effort, EFFORT), SAMPLING, "low, medium or xhigh (xhigh)"},
    {"--max-new", "N", INTO(max_new, INTEGER), SAMPLING | DOCTOR,
     "maximum tokens to generate, reasoning included", RANGE(1, INT32_MAX)},
    {"--chat", "FILE", INTO(chat_file, FILE), TOKENIZE,
     "the prompt for a conversation in JSON, in place of a text", .choice = INPUT},
    {"--special", NULL, INTO(special, FLAG), TOKENIZE | PERPLEXITY,
     "parse special tokens, such as <|im_end|>"},
    {"--pieces", NULL, INTO(pieces, FLAG), TOKENIZE, "one token a line, with its text"},
    {"--tokens-file", "FILE", INTO(tokens_file, FILE), RUN | LOGITS | PERPLEXITY,
     "token ids, as a list or a JSON array; - for stdin", .choice = INPUT},
    {"--out", "FILE", INTO(out, FILE), LOGITS | PERPLEXITY, "write the logits to this file"},
    {"--rows", "N", INTO(rows, INTEGER), LOGITS | PERPLEXITY, "tokens in each forward pass (as --prefill)",
     RANGE(1, INT32_MAX)},
    {"--last", NULL, INTO(last, FLAG), LOGITS, "the last position only"},
    {"--window", "N", INTO(window, INTEGER), PERPLEXITY, "tokens in each independent window (2048)",
     RANGE(2, INT32_MAX)},
    {"--baseline", "FILE", INTO(baseline, FILE), PERPLEXITY, "compare with the logits of an earlier --out"},
    {"--tests", "LIST", INTO(tests, LIST), BENCH, "ppN, tgN, genN, specN, drN or mixN, as in tg32x4@8k"},
    {"--runs", "N", INTO(runs, INTEGER), BENCH, "runs of each test; the median is reported (3)",
     RANGE(1, 1000)},
    {"--warm-up", "PROMPT,STEPS", INTO(warm_up, TEXT), BENCH,
     "prefill and decode tokens before the first test (4096,256)"},
    {"--profile", NULL, INTO(profile, FLAG), BENCH, "run each test once more, timing every operation"},
    {"--url", "URL", INTO(url, TEXT), BENCH, "measure an OpenAI-compatible server instead"},
    {"--ladder", NULL, INTO(ladder, FLAG), BENCH, "with --url: also retrieval from 32K to 256K tokens"},
    {"--concurrency", NULL, INTO(concurrency, FLAG), BENCH, "with --url: also 1, 2 and 4 clients at once"},
    {"--host", "ADDRESS", INTO(host, TEXT), SERVE | CLIENT, "where the server listens (127.0.0.1)"},
    {"--port", "N", INTO(port, INTEGER), SERVE | CLIENT, "its port; `serve` takes a free one for 0 (8080)",
     RANGE(0, 65535)},
    {"--api-key", "KEY", INTO(api_key, TEXT), SERVE | BENCH | CLIENT,
     "the server's key ($MORAINE_API_KEY, or $LLAMA_API_KEY)", .choice = KEY},
    {"--no-api-key", NULL, INTO(no_api_key, FLAG), SERVE, "listen beyond this machine without a key",
     .choice = KEY},
    {"--allowed-hosts", "LIST", INTO(allowed_hosts, LIST), SERVE,
     "further host names that the server answers to"},
    {"--cors-origins", "LIST", INTO(cors_origins, LIST), SERVE,
     "origins that may call it, as in https://example.org"},
    {"--model-name", "NAME", INTO(model_name, TEXT), SERVE | BENCH, "what the API calls the model"},
    {"--queue", "N", INTO(queue, INTEGER), SERVE, "maximum queued requests (32)", RANGE(0, 4096)},
    {"--print", NULL, INTO(print, FLAG), MR_COMMAND_LAUNCH, "show the agent's settings, and start nothing"},
    {"--calibrate", NULL, INTO(calibrate, FLAG), DOCTOR,
     "also run MODEL until its self-tuning settles, and save that"},
    {"--json", NULL, INTO(json, FLAG), RUN | PERPLEXITY | PLAN | TOKENIZE | BENCH | LIST | DOCTOR | STATUS,
     "print JSON"},
    {"--config", "FILE", INTO(config, FILE), ALL | CLIENT,
     "options in JSON, or off (~/.config/moraine/config.json)"},
    {"--help", NULL, INTO(help, FLAG), ALL | CLIENT, "print the command's options", .alias = "-h"},

    {"--model", "MODEL", INTO(model, MODEL), ALL & ~LIST, "another way to name the model", .alias = "-m",
     .heading = "Models and downloads"},
    {"--models-dir", "FOLDER", INTO(models_directory, FOLDER), ALL,
     "where downloads are kept (~/.local/share/moraine/models)"},
    {"--catalog", "FILE", INTO(catalog, FILE), ALL, "further releases, in JSON"},
    {"--yes", NULL, INTO(yes, FLAG), FETCHING, "download the model without asking", .alias = "-y"},
    {"--verify", NULL, INTO(verify, FLAG), PULL, "verify the existing files, and replace damaged ones"},
    {"--connections", "N", INTO(connections, INTEGER), FETCHING, "maximum parallel connections (8)",
     RANGE(1, MR_MAX_HUB_CONNECTIONS)},
    {"--retries", "N", INTO(retries, INTEGER), FETCHING, "maximum retries without progress (10)",
     RANGE(0, 1000)},

    {"--temperature", "T", INTO(temperature, FLOAT), SAMPLING, "0 is greedy", RANGE(0, 100),
     .heading = "Sampling (the defaults are the model's recommendation)"},
    {"--top-k", "N", INTO(top_k, INTEGER), SAMPLING, "keep the N most probable tokens; 0 is off",
     RANGE(0, INT32_MAX)},
    {"--top-p", "P", INTO(top_p, FLOAT), SAMPLING, "keep the top tokens that sum to probability P; 1 is off",
     RANGE(0, 1)},
    {"--min-p", "P", INTO(min_p, FLOAT), SAMPLING, "drop tokens under P times the top probability; 0 is off",
     RANGE(0, 1)},
    {"--presence-penalty", "X", INTO(presence_penalty, FLOAT), SAMPLING,
     "subtract X from the logit of a token already generated", RANGE(-2, 2)},
    {"--frequency-penalty", "X", INTO(frequency_penalty, FLOAT), SAMPLING,
     "subtract X for each time that it was generated", RANGE(-2, 2)},
    {"--repetition-penalty", "X", INTO(repetition_penalty, FLOAT), SAMPLING,
     "penalise tokens in the context by a factor X; 1 is off", RANGE(0.01, 100)},
    {"--seed", "N", INTO(seed, SEED), RUN, "the random seed (random)"},

    {"--devices", "WHICH", INTO(devices, DEVICES), LOADING | LIST,
     "auto, cpu, reference, or GPUs, as in 0 or 0,1 (auto)",
     .heading = "Hardware (`moraine plan` shows the defaults)"},
    {"--vram", "SIZE", INTO(vram, SIZE), LOADING | LIST,
     "VRAM limit, the driver's share included, as in 12G or 7500M"},
    {"--ram", "SIZE", INTO(ram, SIZE), LOADING | LIST, "RAM limit, not counting the page cache"},
    {"--vram-reserve-mib", "N", INTO(vram_reserve_mib, INTEGER), LOADING | LIST,
     "MiB of free VRAM left to others (192, or 768 with a display)", RANGE(0, INT32_MAX)},
    {"--mmap-experts", NULL, INTO(mmap_experts, FLAG), LOADING, "read experts through the page cache"},
    {"--resident-experts", NULL, INTO(resident_experts, FLAG), LOADING,
     "keep in RAM only the experts that VRAM lacks"},
    {"--assume-vram", "LIST", INTO(assume_vram, LIST), PLAN | LIST,
     "for other GPUs, as in 12G, 24G,12G, unified or none"},
    {"--assume-ram", "SIZE", INTO(assume_ram, SIZE), PLAN | LIST, "for a PC with this much RAM installed"},
    {"--max-context", "N", INTO(max_context, INTEGER), LOADING, "context length in tokens",
     RANGE(1, INT32_MAX)},
    {"--threads", "N", INTO(threads, INTEGER), LOADING, "CPU compute threads", RANGE(1, 1024)},
    {"--prefill", "N", INTO(prefill, INTEGER), LOADING, "prefill chunk in tokens, as llama.cpp's -ub",
     RANGE(1, INT32_MAX)},
    {"--max-prefill", "N", INTO(max_prefill, INTEGER), LOADING,
     "the largest chunk that the plan may choose (8192)", RANGE(1, INT32_MAX)},
    {"--expert-cache", "N", INTO(expert_cache, INTEGER), LOADING, "maximum experts in the VRAM expert cache",
     RANGE(0, INT32_MAX)},
    {"--expert-profile", "FILE", INTO(expert_profile, FILE), LOADING,
     "initial expert ranking, in Strata's format (the saved profile)"},
    {"--pcie-frac", "F", INTO(pcie_fraction, FLOAT), LOADING,
     "share of expert cache misses that the GPU computes", RANGE(0, 1)},
    {"--kv", "f16|int8", INTO(kv, KV), LOADING, "type of the KV cache (f16)"},
    {"--kv-resident", "N", INTO(kv_resident, INTEGER), LOADING,
     "keep the KV cache in RAM, and N tokens of it in VRAM", RANGE(0, INT32_MAX)},

    {"--mtp", "FILE", INTO(mtp, FILE), LOADING, "the MTP layer, or off (found beside the model)",
     .heading = "Speculative decoding"},
    {"--mtp-draft-vocab", "FILE", INTO(draft_vocabulary, FILE), LOADING,
     "draft only these tokens, in Strata's format (all)"},
    {"--spec", "N", INTO(spec, INTEGER), LOADING,
     "maximum tokens verified at once, drafts included; 1 is off (8)", RANGE(1, 8)},
    {"--spec-min-p", "P", INTO(spec_min_p, FLOAT), LOADING,
     "stop drafting after a draft with probability under P (0)", RANGE(0, 1)},
    {"--batch", "N", INTO(batch, INTEGER), LOADING, "maximum requests decoded together (4)", RANGE(1, 8),
     .heading = "Batching and the prefix cache"},
    {"--cache", "on|off", INTO(cache, SWITCH), LOADING, "the prefix cache (on)"},
    {"--cache-ram", "SIZE", INTO(cache_ram, SIZE), LOADING, "its RAM limit"},
    {"--cache-dir", "FOLDER", INTO(cache_directory, FOLDER), LOADING,
     "also keep it in this folder, across restarts"},
    {"--cache-disk", "SIZE", INTO(cache_disk, SIZE), LOADING, "its disk limit (20G)"},

    {"--vision", "WHERE", INTO(vision, VISION), LOADING,
     "where images are encoded: auto, gpu, cpu or off (auto)", .heading = "Images"},
    {"--mmproj", "FILE", INTO(mmproj, FILE), LOADING, "the vision encoder, or off (found beside the model)"},
    {"--image-min-tokens", "N", INTO(image_min_tokens, INTEGER), LOADING, "smaller images are scaled up (64)",
     RANGE(1, 16384)},
    {"--image-max-tokens", "N", INTO(image_max_tokens, INTEGER), LOADING,
     "larger images are scaled down (1024)", RANGE(1, 16384)},

    {"--control-vector", "FILE", INTO(control_vectors, FILES), LOADING,
     "add a control vector, in llama.cpp's format", .heading = "Control vectors"},
    {"--control-vector-scaled", "FILE:X", INTO(scaled_control_vectors, SCALED_FILES), LOADING,
     "add one, scaled by X"},
    {"--control-vector-layer-range", "A B", INTO(cvec_layers, RANGE), LOADING,
     "apply them only to layers A to B (all)"},
    {"--cvec-mode", "add|project", INTO(cvec_project, CVEC_MODE), LOADING,
     "add the direction, or remove it (add)"},
    {"--cvec-dir", "WHICH", INTO(cvec_single_layer, CVEC_DIR), LOADING,
     "per-layer, or single:K for layer K's in all (per-layer)"},
};

const mr_option *const mr_options_end = mr_options + MR_COUNT(mr_options);
_Static_assert(MR_COUNT(mr_options) <= MR_MAX_OPTIONS, "mr_given has room for every option");

const mr_option *mr_option_find(mr_text name) {
    for (const mr_option *o = mr_options; o < mr_options_end; o++)
        if (mr_text_is(name, o->name) || (o->alias && mr_text_is(name, o->alias)))
            return o;
    return NULL;
}

bool mr_option_is_given(const mr_option *o, const mr_given *given) {
    for (const mr_option *other = mr_options; other < mr_options_end; other++)
        if (given->options[other - mr_options] && (other == o || (o->choice && other->choice == o->choice)))
            return true;
    return false;
}
