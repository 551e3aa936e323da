/* The built-in test model, pico, whose files are part of the program. */
#ifndef MR_MODEL_BUILTIN_H
#define MR_MODEL_BUILTIN_H

#include "format/gguf.h"

moraine_status mr_builtin_open(mr_gguf **gguf, moraine_error *error);
moraine_status mr_builtin_open_mtp(mr_gguf **gguf, moraine_error *error);
moraine_status mr_builtin_open_vision(mr_gguf **gguf, moraine_error *error);

#endif
