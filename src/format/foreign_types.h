/* The tensor types that other programs write and Moraine does not run, so that a refusal can name them. */
#ifndef MR_FORMAT_FOREIGN_TYPES_H
#define MR_FORMAT_FOREIGN_TYPES_H

#include <stdint.h>

/* NULL for an id that is not known either. Otherwise sets `*owner` to the program that defines the type. */
const char *mr_foreign_type_name(uint32_t id, const char **owner);

#endif
