/* Compatibility with the flags of llama.cpp and Strata: how each maps to Moraine's options. */
#ifndef MR_CLI_OPTIONS_COMPAT_FLAGS_H
#define MR_CLI_OPTIONS_COMPAT_FLAGS_H

#include "cli/options/options.h"

typedef enum mr_compat_action {
    MR_COMPAT_SETS,               /* sets `option` to `value`, or else to the argument */
    MR_COMPAT_SETS_PLUS_ONE,      /* sets `option` to the argument + 1 */
    MR_COMPAT_SETS_LIMIT,         /* sets `option` to the part after a colon; resets the flag's own */
    MR_COMPAT_SETS_FROM_FILE,     /* sets `option` to the text of the file that the argument names */
    MR_COMPAT_TEMPLATE_ARGUMENTS, /* a JSON object, whose members stand for flags */
    MR_COMPAT_RESETS,             /* resets `option` to its default */
    MR_COMPAT_NAMES_SHARD,        /* names the model, unless another argument does */
    MR_COMPAT_NEEDS_MODEL,        /* ignored, but the model must be named too */
    MR_COMPAT_IGNORED,            /* ignored, which changes no output */
    MR_COMPAT_REFUSED,
} mr_compat_action;

typedef struct mr_compat_flag {
    /* Globs between spaces. $NAME is the variable LLAMA_ARG_NAME, if that does not follow from a flag's name;
     * it stands for the row's first flag. */
    const char *names;
    const char *pattern; /* the values that this row matches; NULL if the flag takes none */
    mr_compat_action action;
    const char *option, *value;
    const char *note; /* what happens instead, or why nothing can; NULL if it means the same */
    bool (*is_for)(const char *value); /* narrows the pattern */
    bool value_is_optional;
    bool is_servers;   /* commands other than `serve` skip its variable, as llama.cpp's do */
    bool names_model;  /* its variable gives way to MODEL */
    unsigned commands; /* 0 for all that load a model */
} mr_compat_flag;

/* llama.cpp's words for a switch. */
#define MR_COMPAT_ON "on|enabled|true|1"
#define MR_COMPAT_OFF "off|disabled|false|0"

/* A pattern is choices between | or spaces. Each is a glob, or = and a number in any spelling. */
bool mr_compat_matches(const char *pattern, const char *value);
/* The first row for this flag, whatever its value, or NULL. */
const mr_compat_flag *mr_compat_find(const char *name, mr_command_id command);
/* The first row for this flag with this value, or NULL. */
const mr_compat_flag *mr_compat_match(const char *name, const char *value, mr_command_id command);
/* Whether the argument after a flag whose value is optional is that value. */
bool mr_compat_is_switch(const char *argument);
/* Prints the table in Markdown. */
void mr_compat_print(void);

#endif
