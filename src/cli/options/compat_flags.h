/* The flags of Strata and llama.cpp, and what each comes to here. */
#ifndef MR_CLI_OPTIONS_COMPAT_FLAGS_H
#define MR_CLI_OPTIONS_COMPAT_FLAGS_H

#include "cli/options/options.h"

typedef enum mr_compat_action {
    MR_COMPAT_SETS,         /* `option`, to `value` or else to what was given */
    MR_COMPAT_SETS_NEXT,    /* `option`, to one more than was given */
    MR_COMPAT_BOUNDS,       /* `option`, to what follows a colon, and resets the flag's own */
    MR_COMPAT_RESETS,       /* `option`, to its default */
    MR_COMPAT_NAMES_SHARD,  /* which is the model, unless another is named */
    MR_COMPAT_NEEDS_MODEL,  /* and does nothing else */
    MR_COMPAT_DOES_NOTHING, /* and so changes no answer */
    MR_COMPAT_REFUSED,
} mr_compat_action;

typedef struct mr_compat_flag {
    const char *names;   /* between spaces */
    const char *pattern; /* of the values that this row is for, as in a shell; NULL if the flag takes none */
    mr_compat_action action;
    const char *option, *value;
    const char *remark; /* what happens instead, or why nothing can; NULL if it means the same */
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
