/* The largest logits of a row. They settle the choice of a token for the usual sampling settings, so a GPU
 * sends these to the host, not the whole row. Kernels read this header too. */
#ifndef MR_BACKEND_TOP_LOGITS_H
#define MR_BACKEND_TOP_LOGITS_H

#include <stdint.h>

enum { MR_TOP_LOGITS = 256 };

typedef struct mr_token_logit {
    float logit;
    uint32_t token;
} mr_token_logit;

/* Every token whose logit is above `threshold`, in no order. There are none if some logit of the row is not
 * finite. */
typedef struct mr_top_logits {
    float threshold;
    uint32_t count;
    mr_token_logit tokens[MR_TOP_LOGITS];
} mr_top_logits;

#endif
