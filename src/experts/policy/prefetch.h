/* How many of a layer's missing experts a prefill uploads before their routing is known. They are of two
 * kinds: sure ones, which so many rows are expected to pick that they always go, and guesses, which go while
 * PCIe would otherwise idle. */
#ifndef MR_EXPERTS_POLICY_PREFETCH_H
#define MR_EXPERTS_POLICY_PREFETCH_H

#include <stdbool.h>
#include <stdint.h>

typedef struct mr_prefetch {
    float sure_rows;  /* that must be expected to pick a sure expert */
    uint32_t guesses; /* the most of a layer */
} mr_prefetch;

/* For the first layer of a pass. */
mr_prefetch mr_prefetch_start(void);
/* Once a layer is routed. No row has picked `unpicked` of its `sure` experts, and the uploads are `late` if
 * they have not all arrived. */
void mr_prefetch_observe(mr_prefetch *prefetch, uint32_t sure, uint32_t unpicked, bool late);

#endif
