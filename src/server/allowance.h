/* The RAM that requests take together, from their first byte to their last. It is outside the engine's plan,
 * and must stay within what that leaves free. */
#ifndef MR_SERVER_ALLOWANCE_H
#define MR_SERVER_ALLOWANCE_H

#include "base/text.h"
#include "server/fault.h"

#include <stdatomic.h>

/* Start from all zeros, as does a request's `share`. */
typedef struct mr_allowance {
    _Atomic size_t taken;
} mr_allowance;

/* What a piece of a body will take at the most, once it is parsed and rendered. */
size_t mr_allowance_weigh(mr_text piece);
/* Adds `bytes` to a request's share. If the others leave too little, it sets the fault and returns false. */
bool mr_allowance_take(mr_allowance *allowance, size_t *share, size_t bytes, mr_fault *fault);
/* All of a share but `kept` bytes. */
void mr_allowance_give_back(mr_allowance *allowance, size_t *share, size_t kept);

#endif
