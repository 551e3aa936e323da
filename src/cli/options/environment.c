/* A variable of llama.cpp comes to what its flag does, so one whose flag Moraine lacks is refused, unless it
 * is known to change neither an answer nor who may ask. The names are those of its common/arg.cpp. */
#include "cli/options/environment.h"

#include "base/numbers.h"
#include "cli/io/console.h"
#include "cli/options/arguments.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#define PREFIX "LLAMA_ARG_"
#define AS_ALWAYS "" /* in place of a flag: Moraine does so anyway */

typedef struct variable {
    const char *name; /* without the prefix */
    const char *flag; /* NULL if it is the name, in lower case and with dashes */
    const char *off;  /* only for a switch, whose `flag` is then for on */
    bool serving;     /* other commands than serve pass over it, as llama.cpp's do */
    bool names_model; /* it gives way to MODEL */
} variable;

/* Those that need more than their name says. */
static const variable variables[] = {
    {"N_PARALLEL", .flag = "--parallel"},
    {"BATCH", .flag = "--batch-size"},
    {"UBATCH", .flag = "--ubatch-size"},
    {"CACHE_RAM", .flag = "-cram"},
    {"ROPE_SCALING_TYPE", .flag = "--rope-scaling"},
    {"THINK", .flag = "--reasoning-format"},
    {"THINK_BUDGET", .flag = "--reasoning-budget"},
    {"THINK_BUDGET_MESSAGE", .flag = "--reasoning-budget-message"},
    {"CONTEXT_SHIFT", "--context-shift", .off = AS_ALWAYS},
    {"MMPROJ_AUTO", AS_ALWAYS, .off = "--no-mmproj"},
    {"MMPROJ_OFFLOAD", AS_ALWAYS, .off = "--no-mmproj-offload"},
    {"JINJA", AS_ALWAYS, .off = "--no-jinja"},
    {"REASONING_PRESERVE", "--reasoning-preserve", .off = "--no-reasoning-preserve"},
    {"SKIP_CHAT_PARSING", "--skip-chat-parsing", .off = AS_ALWAYS},
    {"MODEL_URL", .names_model = true},
    {"DOCKER_REPO", .names_model = true},
    {"HF_REPO", .names_model = true},
    {"HF_FILE", .names_model = true},
    {"MODELS_DIR", "--models-preset", .serving = true, .names_model = true}, /* not our --models-dir */
    {"MODELS_PRESET", .serving = true, .names_model = true},
    {"CACHE_PROMPT", AS_ALWAYS, .off = "--cache=off", .serving = true},
    {"PREFILL_ASSISTANT", "--prefill-assistant", .off = "--no-prefill-assistant", .serving = true},
    {"EMBEDDINGS", "--embeddings", .off = AS_ALWAYS, .serving = true},
    {"RERANKING", "--reranking", .off = AS_ALWAYS, .serving = true},
    {"AGENT", "--agent", .off = AS_ALWAYS, .serving = true},
    {"UI", AS_ALWAYS, .off = "--no-webui", .serving = true},
    {"ENDPOINT_SLOTS", AS_ALWAYS, .off = "--no-slots", .serving = true},
    {"CONNECT", "--connect", .off = AS_ALWAYS, .serving = true},
    {"STATIC_PATH", "--path", .serving = true},
    {"API_PREFIX", .serving = true},
    {"API_KEY_FILE", .serving = true},
    {"SSL_KEY_FILE", .serving = true},
    {"SSL_CERT_FILE", .serving = true},
    {"CORS_METHODS", .serving = true},
    {"CORS_HEADERS", .serving = true},
    {"TOOLS", .serving = true},
    {"MCP_SERVERS_CONFIG", .serving = true},
    {"MCP_SERVERS_JSON", .serving = true},
};

/* These bear on speed, memory or logs, or on a feature that another variable turns on. A name that ends in _
 * stands for all that start with it. */
static const char *const needless[] = {
    "KV_UNIFIED",
    "KV_UNIFIED_",
    "SWA_FULL",
    "CHECKPOINT_",
    "CACHE_IDLE_SLOTS",
    "FLASH_ATTN",
    "PERF",
    "SHOW_TIMINGS",
    "BACKEND_SAMPLING",
    "POOLING",
    "KV_OFFLOAD",
    "REPACK",
    "NO_HOST",
    "CONT_BATCHING",
    "MTMD_",
    "VIDEO_",
    "RPC",
    "MMAP",
    "MLOCK",
    "LAZY_MODE",
    "CPU_MOE",
    "MOE_CACHE_",
    "N_CPU_FFN",
    "FIT",
    "FIT_",
    "TAGS",
    "SHARD",
    "REUSE_PORT",
    "CORS_CREDENTIALS",
    "UI_",
    "TOOLS_RUNTIME",
    "ALLOW_UNAUTHENTICATED_TOOLS",
    "CONNECT_CODE",
    "TIMEOUT",
    "SSE_PING_INTERVAL",
    "ENDPOINT_METRICS",
    "ENDPOINT_PROPS",
    "SLOT_SAVE_PATH",
    "MEDIA_",
    "MODELS_MAX",
    "MODELS_MEMORY_MARGIN",
    "MODELS_AUTOLOAD",
    "LOG_",
    "OFFLINE",
    "N_GPU_LAYERS_DRAFT",
    "SPEC_DRAFT_",
    "SPEC_SYNTH_",
};

static bool is_needless(const char *name) {
    if (!strcmp(name, "SPEC_DRAFT_MODEL"))
        return false;
    for (size_t i = 0; i < MR_COUNT(needless); i++) {
        const size_t length = strlen(needless[i]);
        if (!strncmp(name, needless[i], length + (needless[i][length - 1] != '_')))
            return true;
    }
    return false;
}

static const variable *find(const char *name) {
    for (const variable *v = variables; v < variables + MR_COUNT(variables); v++)
        if (!strcmp(v->name, name))
            return v;
    return NULL;
}

/* llama.cpp's words for a switch, as "on" or "off". Any other value is returned as it is. */
static const char *as_switch(const char *value) {
    static const char *const words[] = {"on", "off", "enabled", "disabled", "true", "false", "1", "0"};
    for (size_t i = 0; i < MR_COUNT(words); i++)
        if (!strcmp(value, words[i]))
            return words[i % 2];
    return value;
}

static moraine_status take(mr_env_variable taken, const char *name, mr_command_id command,
                           const mr_given *given, mr_settings *settings, moraine_error *error) {
    const char *positive = strncmp(name, "NO_", 3) ? name : name + 3;
    const variable *v = find(positive);
    if (v && v->serving && command != MR_COMMAND_SERVE)
        return MORAINE_OK;
    if (is_needless(name) || is_needless(positive) || (v && v->names_model && settings->model)) {
        mr_console_note("moraine: $%s: ignored; %s", taken.name,
                        v ? "the model is named already" : "it is needless here");
        return MORAINE_OK;
    }
    char flag[128] = "--";
    for (size_t i = 0; name[i] && i + 3 < sizeof flag; i++)
        flag[i + 2] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
    taken.flag = v && v->flag ? v->flag : flag;
    if (!strcmp(name, "REASONING"))
        taken.value = as_switch(taken.value);
    if (v && v->off) {
        const char *state = positive != name ? "off" : as_switch(taken.value);
        if (strcmp(state, "on") != 0 && strcmp(state, "off") != 0)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "$%s takes on or off, not '%s'", taken.name, state);
        taken.flag = !strcmp(state, "on") ? v->flag : v->off;
        taken.value = "";
    }
    return *taken.flag ? mr_arguments_take_variable(command, &taken, given, settings, error) : MORAINE_OK;
}

static moraine_status take_all(mr_command_id command, const mr_given *given, mr_settings *settings,
                               moraine_error *error) {
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0 || !equals || !equals[1])
            continue;
        char name[96];
        snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
        MR_TRY(take((mr_env_variable){.name = name, .value = equals + 1}, name + strlen(PREFIX), command,
                    given, settings, error));
    }
    return MORAINE_OK;
}

static const char *value_of(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static moraine_status take_key(mr_command_id command, mr_settings *settings, moraine_error *error) {
    const mr_option *o = mr_option_find(mr_text_of("--api-key"));
    const char *ours = value_of("MORAINE_API_KEY"), *theirs = value_of("LLAMA_API_KEY");
    if (command != MR_COMMAND_SERVE && !settings->url)
        return MORAINE_OK;
    if (settings->no_api_key) {
        if (settings->api_key || ours || theirs)
            mr_console_note("moraine: a key is set, but with --no-api-key nobody is asked for it");
        return MORAINE_OK;
    }
    if (!settings->api_key && ours)
        MR_TRY(mr_option_set(o, "$MORAINE_API_KEY", ours, settings, error));
    if (settings->api_key && theirs && strcmp(settings->api_key, theirs) != 0)
        mr_console_note("moraine: $LLAMA_API_KEY: ignored; another key goes before it");
    if (settings->api_key || !theirs)
        return MORAINE_OK;
    theirs += strspn(theirs, ",");
    if (!*theirs || *theirs == '"' || strstr(theirs, ",\""))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "$LLAMA_API_KEY must list keys with commas between them, and without quotation marks. "
                       "For a key that has either, use $MORAINE_API_KEY");
    settings->api_key_is_list = true;
    if (settings->url) { /* a client sends one */
        static char first[1024];
        if (strcspn(theirs, ",") >= sizeof first)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "$LLAMA_API_KEY is too long: use $MORAINE_API_KEY");
        snprintf(first, sizeof first, "%.*s", (int)strcspn(theirs, ","), theirs);
        theirs = first;
    }
    return mr_option_set(o, "$LLAMA_API_KEY", theirs, settings, error);
}

moraine_status mr_environment_apply(mr_command_id command, const mr_given *given, mr_settings *settings,
                                    moraine_error *error) {
    if (command & MR_LOADING_COMMANDS && command != MR_COMMAND_DOCTOR && !settings->url)
        MR_TRY(take_all(command, given, settings, error));
    return take_key(command, settings, error);
}
