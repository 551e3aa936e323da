/* Guessing the name that a slip of the keyboard stands for. */
#ifndef MR_CLI_NEAREST_H
#define MR_CLI_NEAREST_H

#include "base/text.h"

/* Start with only `typed` set. */
typedef struct mr_nearest {
    mr_text typed;
    const char *best; /* NULL while no candidate is near */
    size_t distance;
    char remark[256];
} mr_nearest;

void mr_nearest_consider(mr_nearest *nearest, const char *candidate);
/* "; did you mean 'NAME'?", or nothing. */
const char *mr_nearest_remark(mr_nearest *nearest);

#endif
