#include "cli/options.h"

#include "base/numbers.h"
#include "chat/document.h"

#include <stdlib.h>

typedef enum value_kind {
    FLAG,    /* bool */
    TEXT,    /* const char * */
    DEVICES, /* const char * */
    WHOLE,   /* mr_whole */
    SEED,    /* mr_whole, of all 64 bits */
    SIZE,    /* mr_whole, in bytes */
    SWITCH,  /* mr_whole, 1 for on */
    KV,      /* mr_whole, a moraine_kv */
    REAL,    /* mr_real */
    EFFORT,  /* mr_effort */
} value_kind;

typedef struct option {
    const char *name, *value_name;
    size_t offset; /* in mr_settings */
    value_kind kind;
    unsigned commands;
    const char *help;
    double low, high;    /* for WHOLE and REAL */
    const char *alias;   /* a short form */
    const char *heading; /* starts a group in --help */
} option;

enum {
    RUN = MR_COMMAND_RUN,
    PLAN = MR_COMMAND_PLAN,
    LOGITS = MR_COMMAND_LOGITS,
    TOKENIZE = MR_COMMAND_TOKENIZE,
    BENCH = MR_COMMAND_BENCH,
    SERVE = MR_COMMAND_SERVE,
    LOADING = RUN | PLAN | LOGITS | BENCH | SERVE,
    SAMPLING = RUN | SERVE,
};

#define INTO(field, value_kind) offsetof(mr_settings, field), .kind = (value_kind)
#define RANGE(from, to) .low = (from), .high = (to)

static const option options[] = {
    {"--prompt", "TEXT", INTO(prompt, TEXT), RUN | TOKENIZE, "the text", .alias = "-p", .heading = "Options"},
    {"--prompt-file", "FILE", INTO(prompt_file, TEXT), RUN | TOKENIZE,
     "the text, from a file or - for stdin"},
    {"--system", "TEXT", INTO(system, TEXT), RUN, "a system message"},
    {"--think", "on|off", INTO(think, SWITCH), SAMPLING, "reason before answering (on)"},
    {"--reasoning-effort", "LEVEL", INTO(effort, EFFORT), SAMPLING, "low, medium or xhigh (xhigh)"},
    {"--max-new", "N", INTO(max_new, WHOLE), SAMPLING, "most tokens in an answer, reasoning included",
     RANGE(1, INT32_MAX)},
    {"--chat", "FILE", INTO(chat_file, TEXT), TOKENIZE,
     "the prompt for a conversation in JSON, in place of a text"},
    {"--special", NULL, INTO(special, FLAG), TOKENIZE, "read spellings such as <|im_end|> as their token"},
    {"--pieces", NULL, INTO(pieces, FLAG), TOKENIZE, "one token a line, with its text"},
    {"--tokens-file", "FILE", INTO(tokens_file, TEXT), LOGITS,
     "ids between spaces or commas, or a JSON array; - for stdin"},
    {"--out", "FILE", INTO(out, TEXT), LOGITS, "where the logits go; - for stdout"},
    {"--rows", "N", INTO(rows, WHOLE), LOGITS, "rows in a pass (the prefill)", RANGE(1, INT32_MAX)},
    {"--last", NULL, INTO(last, FLAG), LOGITS, "the last position only"},
    {"--tests", "LIST", INTO(tests, TEXT), BENCH, "ppN, tgN or tgNxROWS, each with an optional @DEPTH"},
    {"--runs", "N", INTO(runs, WHOLE), BENCH, "runs of each test, of which the median counts (3)",
     RANGE(1, 1000)},
    {"--warm-up", "PROMPT,STEPS", INTO(warm_up, TEXT), BENCH, "tokens before the first test (4096,256)"},
    {"--profile", NULL, INTO(profile, FLAG), BENCH, "run each test once more, timing every operation"},
    {"--url", "URL", INTO(url, TEXT), BENCH, "measure an OpenAI-compatible server instead"},
    {"--ladder", NULL, INTO(ladder, FLAG), BENCH, "with --url: also retrieval from 32K to 256K tokens"},
    {"--concurrency", NULL, INTO(concurrency, FLAG), BENCH, "with --url: also 1, 2 and 4 clients at once"},
    {"--host", "ADDRESS", INTO(host, TEXT), SERVE, "where to listen (127.0.0.1)"},
    {"--port", "N", INTO(port, WHOLE), SERVE, "0 takes a free one (8080)", RANGE(0, 65535)},
    {"--api-key", "KEY", INTO(api_key, TEXT), SERVE | BENCH, "the server's key ($MORAINE_API_KEY)"},
    {"--no-api-key", NULL, INTO(no_api_key, FLAG), SERVE, "listen beyond this machine without a key"},
    {"--allowed-hosts", "LIST", INTO(allowed_hosts, TEXT), SERVE,
     "further names that clients reach the server by"},
    {"--cors-origins", "LIST", INTO(cors_origins, TEXT), SERVE,
     "web pages that may call it, as in https://example.org"},
    {"--model-name", "NAME", INTO(model_name, TEXT), SERVE | BENCH, "what the API calls the model"},
    {"--queue", "N", INTO(queue, WHOLE), SERVE, "most requests that wait for their turn (32)",
     RANGE(0, 4096)},
    {"--json", NULL, INTO(json, FLAG), RUN | PLAN | TOKENIZE | BENCH, "print JSON"},
    {"--help", NULL, INTO(help, FLAG), LOADING | TOKENIZE, "print this", .alias = "-h"},

    {"--temperature", "T", INTO(temperature, REAL), SAMPLING, "0 always takes the likeliest token",
     RANGE(0, 100), .heading = "Sampling (the defaults are the model's recommendation)"},
    {"--top-k", "N", INTO(top_k, WHOLE), SAMPLING, "keep the N likeliest tokens; 0 is off",
     RANGE(0, INT32_MAX)},
    {"--top-p", "P", INTO(top_p, REAL), SAMPLING, "keep the likeliest that add up to P; 1 is off",
     RANGE(0, 1)},
    {"--min-p", "P", INTO(min_p, REAL), SAMPLING, "drop those under P times the likeliest; 0 is off",
     RANGE(0, 1)},
    {"--presence-penalty", "X", INTO(presence_penalty, REAL), SAMPLING,
     "subtract X if the answer has the token", RANGE(-2, 2)},
    {"--frequency-penalty", "X", INTO(frequency_penalty, REAL), SAMPLING,
     "subtract X for each time that it has it", RANGE(-2, 2)},
    {"--repetition-penalty", "X", INTO(repetition_penalty, REAL), SAMPLING,
     "divide by X if the conversation has it; 1 is off", RANGE(0.01, 100)},
    {"--seed", "N", INTO(seed, SEED), RUN, "repeat the same draws (random)"},

    {"--devices", "WHICH", INTO(devices, DEVICES), LOADING, "auto, cpu, reference, or a GPU's index (auto)",
     .heading = "Hardware (`moraine plan` shows the defaults)"},
    {"--vram", "SIZE", INTO(vram, SIZE), LOADING,
     "most VRAM, the driver's share included, as in 12G or 7500M"},
    {"--ram", "SIZE", INTO(ram, SIZE), LOADING, "most RAM, page cache apart"},
    {"--max-context", "N", INTO(max_context, WHOLE), LOADING, "most tokens in a conversation",
     RANGE(1, INT32_MAX)},
    {"--threads", "N", INTO(threads, WHOLE), LOADING, "CPU threads that compute", RANGE(1, 1024)},
    {"--prefill", "N", INTO(prefill, WHOLE), LOADING, "most prompt tokens in a pass", RANGE(1, INT32_MAX)},
    {"--expert-cache", "N", INTO(expert_cache, WHOLE), LOADING, "most experts in VRAM", RANGE(0, INT32_MAX)},
    {"--pcie-frac", "F", INTO(pcie_fraction, REAL), LOADING,
     "share of the missed experts that the GPU computes", RANGE(0, 1)},
    {"--kv", "f16|int8", INTO(kv, KV), LOADING, "how keys and values are stored (f16)"},
    {"--kv-resident", "N", INTO(kv_resident, WHOLE), LOADING, "keep K/V in RAM, and N tokens of it in VRAM",
     RANGE(0, INT32_MAX)},

    {"--mtp", "FILE", INTO(mtp, TEXT), LOADING, "the draft layer, or off (found beside the model)",
     .heading = "Drafts and conversations"},
    {"--spec", "N", INTO(spec, WHOLE), LOADING, "most rows of an answer in a pass; 1 is no drafts (8)",
     RANGE(1, 8)},
    {"--spec-min-p", "P", INTO(spec_min_p, REAL), LOADING,
     "stop drafting after a draft less likely than P (0)", RANGE(0, 1)},
    {"--batch", "N", INTO(batch, WHOLE), LOADING, "most answers that run together (4)", RANGE(1, 8)},
    {"--cache", "on|off", INTO(cache, SWITCH), LOADING, "remember conversations (on)"},
    {"--cache-ram", "SIZE", INTO(cache_ram, SIZE), LOADING, "RAM for them"},
    {"--cache-dir", "FOLDER", INTO(cache_directory, TEXT), LOADING, "keep them there across restarts"},
    {"--cache-disk", "SIZE", INTO(cache_disk, SIZE), LOADING, "most that they take there (20G)"},
};

bool mr_parse_digits(const char **text, uint64_t limit, uint64_t *value) {
    const char *start = *text;
    for (*value = 0; **text >= '0' && **text <= '9'; ++*text)
        if (__builtin_mul_overflow(*value, 10, value) || __builtin_add_overflow(*value, **text - '0', value))
            return false;
    return *text > start && *value <= limit;
}

static bool parse_whole(const char *text, uint64_t low, uint64_t high, mr_whole *whole) {
    whole->given = true;
    return mr_parse_digits(&text, high, &whole->value) && !*text && whole->value >= low;
}

static bool parse_real(const char *text, double low, double high, mr_real *real) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high))
        return false;
    *real = (mr_real){true, (float)value};
    return true;
}

/* The unit is required: `--vram 12` is a slip, not twelve bytes. */
static bool parse_size(const char *text, mr_whole *size) {
    char *unit;
    double bytes = strtod(text, &unit);
    if (unit != text + strspn(text, "0123456789.") || !*unit || !strchr("MmGg", *unit) || unit[1])
        return false;
    bytes *= (double)(*unit == 'M' || *unit == 'm' ? MR_MIB : MR_GIB);
    if (bytes < 1 || bytes > 0x1p60)
        return false;
    *size = (mr_whole){true, (uint64_t)bytes};
    return true;
}

static bool names_devices(const char *text) {
    bool indices = *text >= '0' && *text <= '9' && !text[strspn(text, "0123456789,")];
    return indices || !strcmp(text, "auto") || !strcmp(text, "cpu") || !strcmp(text, "reference");
}

static moraine_status set(const option *o, const char *value, mr_settings *settings, moraine_error *error) {
    void *field = (char *)settings + o->offset;
    char range[64];
    const char *expected = NULL; /* set if `value` is wrong */
    switch (o->kind) {
    case FLAG:
        *(bool *)field = true;
        break;
    case TEXT:
        *(const char **)field = value;
        break;
    case DEVICES:
        *(const char **)field = value;
        expected = names_devices(value) ? NULL : "auto, cpu, reference or a GPU's index";
        break;
    case WHOLE:
        snprintf(range, sizeof range, "a whole number from %.0f to %.0f", o->low, o->high);
        expected = parse_whole(value, (uint64_t)o->low, (uint64_t)o->high, field) ? NULL : range;
        break;
    case SEED:
        expected = parse_whole(value, 0, UINT64_MAX, field) ? NULL : "a whole number below 2^64";
        break;
    case SIZE:
        expected = parse_size(value, field) ? NULL : "a size in M or G, such as 12G";
        break;
    case SWITCH:
        *(mr_whole *)field = (mr_whole){true, !strcmp(value, "on")};
        expected = !strcmp(value, "on") || !strcmp(value, "off") ? NULL : "on or off";
        break;
    case KV:
        *(mr_whole *)field = (mr_whole){true, strcmp(value, "int8") ? MORAINE_KV_F16 : MORAINE_KV_INT8};
        expected = !strcmp(value, "f16") || !strcmp(value, "int8") ? NULL : "f16 or int8";
        break;
    case REAL:
        snprintf(range, sizeof range, "a number from %g to %g", o->low, o->high);
        expected = parse_real(value, o->low, o->high, field) ? NULL : range;
        break;
    case EFFORT:
        expected = mr_effort_parse(mr_text_of(value), field) ? NULL : "low, medium or xhigh";
        break;
    }
    return expected
               ? mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes %s, not '%s'", o->name, expected, value)
               : MORAINE_OK;
}

static moraine_status find(mr_command_id command, mr_text name, const option **found, moraine_error *error) {
    for (const option *o = options; o < options + MR_COUNT(options); o++) {
        if (!mr_text_is(name, o->name) && !mr_text_is(name, o->alias))
            continue;
        if (!(o->commands & command))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s belongs to another command", o->name);
        *found = o;
        return MORAINE_OK;
    }
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "unknown option '%.*s'", (int)name.length, name.data);
}

moraine_status mr_options_parse(mr_command_id command, int count, char **arguments, mr_settings *settings,
                                moraine_error *error) {
    *settings = (mr_settings){0};
    bool options_ended = false;
    for (int i = 0; i < count; i++) {
        const char *argument = arguments[i];
        if (options_ended || argument[0] != '-') {
            if (settings->model)
                return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                               "'%s' is the model, so '%s' is one argument too many", settings->model,
                               argument);
            settings->model = argument;
            continue;
        }
        if (!strcmp(argument, "--")) {
            options_ended = true;
            continue;
        }
        const option *o = NULL;
        mr_text name = {argument, strcspn(argument, "=")};
        MR_TRY(find(command, name, &o, error));
        bool attached = argument[name.length] == '=';
        if (o->kind == FLAG && attached)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes no value", o->name);
        if (o->kind != FLAG && !attached && i + 1 == count)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s needs a value: %s", o->name, o->value_name);
        const char *value = o->kind == FLAG ? "" : attached ? argument + name.length + 1 : arguments[++i];
        MR_TRY(set(o, value, settings, error));
    }
    return MORAINE_OK;
}

void mr_options_print_help(mr_command_id command, FILE *stream) {
    const char *heading = NULL; /* not printed yet */
    for (const option *o = options; o < options + MR_COUNT(options); o++) {
        heading = o->heading ? o->heading : heading;
        if (!(o->commands & command))
            continue;
        if (heading)
            fprintf(stream, "\n%s:\n", heading);
        heading = NULL;
        char form[64];
        snprintf(form, sizeof form, "%s%s%s %s", o->alias ? o->alias : "", o->alias ? ", " : "", o->name,
                 o->value_name ? o->value_name : "");
        fprintf(stream, "  %-25s %s\n", form, o->help);
    }
}
