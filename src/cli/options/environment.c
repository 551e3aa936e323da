/* Each LLAMA_ARG_* variable is treated as its flag. One whose flag Moraine lacks is refused, unless it is
 * known to affect neither the output nor access control. The names are those of llama.cpp's
 * common/arg.cpp. */
#include "cli/options/environment.h"

#include "base/numbers.h"
#include "cli/io/console.h"
#include "cli/options/arguments.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#define PREFIX "LLAMA_ARG_"
#define NO_EFFECT "" /* in place of a flag: Moraine does so anyway */

typedef struct variable {
    const char *name; /* without the prefix */
    const char *flag; /* NULL if it is the name, in lower case and with dashes */
    const char *off;  /* only for a switch, whose `flag` is then for on */
    bool serve_only;  /* other commands skip it, as llama.cpp's do */
    bool names_model; /* ignored if MODEL is given */
} variable;

/* Variables whose flag does not follow from their name, or that need special handling. */
static const variable variables[] = {
    {"N_PARALLEL", .flag = "--parallel"},
    {"BATCH", .flag = "--batch-size"},
    {"UBATCH", .flag = "--ubatch-size"},
    {"CACHE_RAM", .flag = "-cram"},
    {"ROPE_SCALING_TYPE", .flag = "--rope-scaling"},
    {"THINK", .flag = "--reasoning-format"},
    {"THINK_BUDGET", .flag = "--reasoning-budget"},
    {"THINK_BUDGET_MESSAGE", .flag = "--reasoning-budget-message"},
    {"CONTEXT_SHIFT", "--context-shift", .off = NO_EFFECT},
    {"MMPROJ_AUTO", NO_EFFECT, .off = "--no-mmproj"},
    {"MMPROJ_OFFLOAD", NO_EFFECT, .off = "--no-mmproj-offload"},
    {"JINJA", NO_EFFECT, .off = "--no-jinja"},
    {"REASONING_PRESERVE", "--reasoning-preserve", .off = "--no-reasoning-preserve"},
    {"SKIP_CHAT_PARSING", "--skip-chat-parsing", .off = NO_EFFECT},
    {"MODEL_URL", .names_model = true},
    {"DOCKER_REPO", .names_model = true},
    {"HF_REPO", .names_model = true},
    {"HF_FILE", .names_model = true},
    {"MODELS_DIR", "--models-preset", .serve_only = true, .names_model = true}, /* not our --models-dir */
    {"MODELS_PRESET", .serve_only = true, .names_model = true},
    {"CACHE_PROMPT", NO_EFFECT, .off = "--cache=off", .serve_only = true},
    {"PREFILL_ASSISTANT", "--prefill-assistant", .off = "--no-prefill-assistant", .serve_only = true},
    {"EMBEDDINGS", "--embeddings", .off = NO_EFFECT, .serve_only = true},
    {"RERANKING", "--reranking", .off = NO_EFFECT, .serve_only = true},
    {"AGENT", "--agent", .off = NO_EFFECT, .serve_only = true},
    {"UI", NO_EFFECT, .off = "--no-webui", .serve_only = true},
    {"ENDPOINT_SLOTS", NO_EFFECT, .off = "--no-slots", .serve_only = true},
    {"CONNECT", "--connect", .off = NO_EFFECT, .serve_only = true},
    {"STATIC_PATH", "--path", .serve_only = true},
    {"API_PREFIX", .serve_only = true},
    {"API_KEY_FILE", .serve_only = true},
    {"SSL_KEY_FILE", .serve_only = true},
    {"SSL_CERT_FILE", .serve_only = true},
    {"CORS_METHODS", .serve_only = true},
    {"CORS_HEADERS", .serve_only = true},
    {"TOOLS", .serve_only = true},
    {"MCP_SERVERS_CONFIG", .serve_only = true},
    {"MCP_SERVERS_JSON", .serve_only = true},
};

/* Ignored with a notice: they affect only speed, memory, logs, or a feature that another variable enables. A
 * name that ends in _ is a prefix. */
static const char *const ignored[] = {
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

static bool is_ignored(const char *name) {
    if (!strcmp(name, "SPEC_DRAFT_MODEL"))
        return false;
    for (size_t i = 0; i < MR_COUNT(ignored); i++) {
        const size_t length = strlen(ignored[i]);
        if (!strncmp(name, ignored[i], length + (ignored[i][length - 1] != '_')))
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

static moraine_status apply_variable(mr_env_variable setting, const char *name, mr_command_id command,
                                     const mr_given *given, mr_settings *settings, moraine_error *error) {
    const char *positive = strncmp(name, "NO_", 3) ? name : name + 3;
    const variable *v = find(positive);
    if (v && v->serve_only && command != MR_COMMAND_SERVE)
        return MORAINE_OK;
    if (is_ignored(name) || is_ignored(positive) || (v && v->names_model && settings->model)) {
        mr_console_note("moraine: $%s: ignored; %s", setting.name,
                        v ? "the model is named already" : "it is not needed here");
        return MORAINE_OK;
    }
    char flag[128] = "--";
    for (size_t i = 0; name[i] && i + 3 < sizeof flag; i++)
        flag[i + 2] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
    setting.flag = v && v->flag ? v->flag : flag;
    if (!strcmp(name, "REASONING"))
        setting.value = as_switch(setting.value);
    if (v && v->off) {
        const char *state = positive != name ? "off" : as_switch(setting.value);
        if (strcmp(state, "on") != 0 && strcmp(state, "off") != 0)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "$%s takes on or off, not '%s'", setting.name,
                           state);
        setting.flag = !strcmp(state, "on") ? v->flag : v->off;
        setting.value = "";
    }
    return *setting.flag ? mr_arguments_take_variable(command, &setting, given, settings, error) : MORAINE_OK;
}

static moraine_status apply_llama_variables(mr_command_id command, const mr_given *given,
                                            mr_settings *settings, moraine_error *error) {
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0 || !equals || !equals[1])
            continue;
        char name[96];
        snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
        MR_TRY(apply_variable((mr_env_variable){.name = name, .value = equals + 1}, name + strlen(PREFIX),
                              command, given, settings, error));
    }
    return MORAINE_OK;
}

static const char *value_of(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static moraine_status apply_api_key(mr_command_id command, mr_settings *settings, moraine_error *error) {
    const mr_option *o = mr_option_find(mr_text_of("--api-key"));
    const char *ours = value_of("MORAINE_API_KEY"), *theirs = value_of("LLAMA_API_KEY");
    if (!(command & (MR_COMMAND_SERVE | MR_CLIENT_COMMANDS)) && !settings->url)
        return MORAINE_OK;
    if (settings->no_api_key) {
        if (settings->api_key || ours || theirs)
            mr_console_note("moraine: a key is set, but with --no-api-key nobody is asked for it");
        return MORAINE_OK;
    }
    if (!settings->api_key && ours)
        MR_TRY(mr_option_set(o, "$MORAINE_API_KEY", ours, settings, error));
    if (settings->api_key && theirs && strcmp(settings->api_key, theirs) != 0)
        mr_console_note("moraine: $LLAMA_API_KEY: ignored; another key takes precedence");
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

/* A client needs only the two that say where the server listens. */
static moraine_status apply_address(mr_settings *settings, moraine_error *error) {
    const char *host = value_of(PREFIX "HOST"), *port = value_of(PREFIX "PORT");
    if (host && !settings->host)
        MR_TRY(mr_option_set(mr_option_find(mr_text_of("--host")), "$" PREFIX "HOST", host, settings, error));
    if (port && !settings->port.given)
        MR_TRY(mr_option_set(mr_option_find(mr_text_of("--port")), "$" PREFIX "PORT", port, settings, error));
    return MORAINE_OK;
}

moraine_status mr_environment_apply(mr_command_id command, const mr_given *given, mr_settings *settings,
                                    moraine_error *error) {
    if (command & MR_LOADING_COMMANDS && command != MR_COMMAND_DOCTOR && !settings->url)
        MR_TRY(apply_llama_variables(command, given, settings, error));
    else if (command & MR_CLIENT_COMMANDS)
        MR_TRY(apply_address(settings, error));
    return apply_api_key(command, settings, error);
}
