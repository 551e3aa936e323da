/* Every routed expert's home outside VRAM: RAM for as many as fit, the files for the rest. */
#ifndef MR_EXPERTS_STORE_H
#define MR_EXPERTS_STORE_H

#include "backend/gpu/device.h"
#include "backend/weights.h"

typedef struct mr_store mr_store;

typedef struct mr_home {
    const uint8_t *ram; /* laid out as mr_expert_offset says; NULL if it is only in the files */
    mr_address mapped;  /* where kernels find `ram`; 0 if it is not pinned */
    uint32_t region;    /* one copy may span neighbours only within a region */
} mr_home;

/* Reads experts into at most `ram_bytes`, taking them in the order of `wanted` (every id once), and pins
 * them. In RAM they lie by ascending id without gaps, and 16 bytes on either side of each are readable.
 * Memory that the driver will not pin stays usable, with a notice. */
moraine_status mr_store_new(const mr_weights *weights, mr_device *device, const uint32_t *wanted,
                            uint64_t ram_bytes, const moraine_options *callbacks, mr_store **store,
                            moraine_error *error);
void mr_store_free(mr_store *store);
const mr_home *mr_store_home(const mr_store *store, uint32_t expert);
/* Where the CPU reads an expert: its RAM, or else the mapped files, which this starts to read ahead. */
void mr_store_parts(mr_store *store, uint32_t expert, const uint8_t *parts[MR_PARTS]);
/* Copies `count` experts, in parallel, from their homes to `destination`, one after another. One call at
 * a time. */
moraine_status mr_store_gather(mr_store *store, const uint32_t *experts, uint32_t count, uint8_t *destination,
                               moraine_error *error);
/* How many experts those two have taken from the files. */
uint64_t mr_store_file_reads(const mr_store *store);

#endif
