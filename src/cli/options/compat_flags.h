/* Compatibility with the flags of llama.cpp and Strata: how each maps to Moraine's options. */
#ifndef MR_CLI_OPTIONS_COMPAT_FLAGS_H
#define MR_CLI_OPTIONS_COMPAT_FLAGS_H

#include "cli/options/options.h"

typedef enum mr_compat_action {
    MR_COMPAT_SETS,          /* sets `option` to `value`, or else to the argument */
    MR_COMPAT_SETS_PLUS_ONE, /* sets `option` to the argument + 1 */
    MR_COMPAT_SETS_LIMIT,    /* sets `option` to the part after a colon; resets the flag's own */
    MR_COMPAT_RESETS,        /* resets `option` to its default */
    MR_COMPAT_NAMES_SHARD,   /* names the model, unless another argument does */
    MR_COMPAT_NEEDS_MODEL,   /* ignored, but the model must be named too */
    MR_COMPAT_IGNORED,       /* ignored, which changes no output */
    MR_COMPAT_REFUSED,
} mr_compat_action;

typedef struct mr_compat_flag {
    const char *names;   /* space-separated */
    const char *pattern; /* a glob of the values that this row matches; NULL if the flag takes none */
    mr_compat_action action;
    const char *option, *value;
    const char *note; /* what happens instead, or why nothing can; NULL if it means the same */
    bool (*is_for)(const char *value); /* narrows the pattern */
    bool value_is_optional;
    unsigned commands; /* 0 for all that load a model */
} mr_compat_flag;

/* The first row for this flag, whatever its value, or NULL. */
const mr_compat_flag *mr_compat_find(mr_text name, mr_command_id command);
/* The first row for this flag with this value, or NULL. */
const mr_compat_flag *mr_compat_match(mr_text name, const char *value, mr_command_id command);
/* Whether the argument after a flag whose value is optional is that value. */
bool mr_compat_is_switch(const char *argument);

#endif
