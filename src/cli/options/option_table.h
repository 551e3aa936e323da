/* The table of options, which drives the flags, the config file, --help, the manual page and completions. */
#ifndef MR_CLI_OPTIONS_OPTION_TABLE_H
#define MR_CLI_OPTIONS_OPTION_TABLE_H

#include "cli/options/options.h"

enum {
    MR_MAX_OPTIONS = 128,
    MR_LOADING_COMMANDS = MR_COMMAND_RUN | MR_COMMAND_PLAN | MR_COMMAND_LOGITS | MR_COMMAND_BENCH |
                          MR_COMMAND_SERVE | MR_COMMAND_PERPLEXITY | MR_COMMAND_DOCTOR,
};

typedef enum mr_value_kind {
    MR_VALUE_FLAG,         /* bool */
    MR_VALUE_TEXT,         /* const char *, as are the next five */
    MR_VALUE_LIST,         /* comma-separated */
    MR_VALUE_MODEL,        /* a path, or a name in the catalog */
    MR_VALUE_FILE,         /* a path, or - or off where the option says so */
    MR_VALUE_FOLDER,       /* a path */
    MR_VALUE_DEVICES,      /* as moraine_options takes them */
    MR_VALUE_INTEGER,      /* mr_optional_int */
    MR_VALUE_SEED,         /* mr_optional_int, of all 64 bits */
    MR_VALUE_SIZE,         /* mr_optional_int, in bytes */
    MR_VALUE_DURATION,     /* mr_optional_int, in seconds; 0 for off */
    MR_VALUE_SWITCH,       /* mr_optional_int, 1 for on */
    MR_VALUE_KV,           /* mr_optional_int, a moraine_kv */
    MR_VALUE_VISION,       /* mr_optional_int, an mr_vision_device */
    MR_VALUE_ROPE_SCALING, /* mr_optional_int, a moraine_rope_type */
    MR_VALUE_FLOAT,        /* mr_optional_float */
    MR_VALUE_EFFORT,       /* mr_effort */
    MR_VALUE_FILES,        /* mr_repeated: comma-separated paths */
    MR_VALUE_SCALED_FILES, /* the same, each with a colon and a number */
    MR_VALUE_RANGE,        /* mr_range: two arguments, or one with a space */
    MR_VALUE_CVEC_MODE,    /* bool, true for project */
    MR_VALUE_CVEC_DIR,     /* uint32_t, 0 for per-layer */
} mr_value_kind;

typedef struct mr_option {
    const char *name, *value_name;
    size_t offset; /* in mr_settings */
    mr_value_kind kind;
    unsigned commands;
    const char *help;
    double low, high;    /* for integers and floats */
    const char *alias;   /* a short form */
    unsigned choice;     /* options with the same number, other than 0, exclude one another */
    const char *heading; /* starts a group in --help */
} mr_option;

extern const mr_option mr_options[], *const mr_options_end;

static inline bool mr_option_repeats(const mr_option *o) {
    return o->kind == MR_VALUE_FILES || o->kind == MR_VALUE_SCALED_FILES;
}

/* Whether its values start with the names of files. */
static inline bool mr_option_names_files(const mr_option *o) {
    return o->kind == MR_VALUE_FILE || mr_option_repeats(o);
}

/* Which options are set, by their index in the table. */
typedef struct mr_given {
    bool options[MR_MAX_OPTIONS];
} mr_given;

/* Whether `o` is set, or another option that excludes it. */
bool mr_option_is_given(const mr_option *o, const mr_given *given);
/* By name or alias. NULL if there is none. */
const mr_option *mr_option_find(mr_text name);
/* `value` must outlive the settings. `name` is how the user wrote the option: a flag has its dashes, and a
 * config file's key has none. */
moraine_status mr_option_set(const mr_option *o, const char *name, const char *value, mr_settings *settings,
                             moraine_error *error);
/* The space-separated keywords that the option takes, or NULL. */
const char *mr_option_words(const mr_option *o);

#endif
