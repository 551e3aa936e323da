/* The host copies of the routed experts: RAM slots for as many as fit, and the files for the rest.
 * ram_cache.c decides which expert has which slot. */
#ifndef MR_EXPERTS_RAM_STORE_H
#define MR_EXPERTS_RAM_STORE_H

#include "base/quota.h"
#include "device/device.h"
#include "experts/policy/ranking.h"
#include "experts/reader.h"

typedef struct mr_store mr_store;

/* A place in RAM. It takes any expert of exactly its size, and 16 bytes on either side are readable. */
typedef struct mr_ram_slot {
    uint8_t *ram;      /* laid out as mr_expert_offset says; NULL while its region is freed */
    mr_address mapped; /* where kernels find `ram`; 0 if it is not pinned */
    uint32_t region;   /* one copy may span neighbours only within a region */
    uint32_t bytes;
    uint32_t expert;    /* or MR_NO_EXPERT */
    uint32_t last_used; /* by the clock of mr_ram_cache */
    bool busy;          /* a copy to it or from it is in flight */
} mr_ram_slot;

typedef struct mr_store_config {
    const mr_weights *weights;
    mr_device *device;
    const uint32_t *wanted; /* every id once */
    uint64_t ram_bytes;
    uint64_t unpinned_bytes; /* of those, what is beyond an integrated GPU's limit */
    const moraine_options *callbacks;
    mr_ram_guard *guard; /* or NULL */
} mr_store_config;

/* The RAM that a store takes beside its RAM slots. */
uint64_t mr_store_measure(const mr_weights *weights);
/* Reads experts into at most `ram_bytes`, taking them in the order of `wanted`, and pins them. They start by
 * ascending id without gaps. Memory that the driver will not pin stays usable, with a notice. */
moraine_status mr_store_new(const mr_store_config *config, mr_store **store, moraine_error *error);
void mr_store_free(mr_store *store);

/* Ends its threads, and keeps the experts pinned. No slot may be busy. Until mr_store_resume, it does not
 * read its weights. */
void mr_store_suspend(mr_store *store);
/* Makes a suspended store what mr_store_new would make for the same layers and device, except for the order
 * of the slots. It reads only the experts that it lacks. Free it after a failure. */
moraine_status mr_store_resume(mr_store *store, const mr_store_config *config, moraine_error *error);
/* The bytes of the regions that it holds. */
uint64_t mr_store_bytes(const mr_store *store);
/* Of a suspended store: as mr_store_release, but the region's experts are dropped and it is not reacquired.
 */
uint64_t mr_store_drop_region(mr_store *store);

mr_ram_slot *mr_store_slots(const mr_store *store, uint32_t *count);
/* The expert's slot. For one that is only in the files, it is a placeholder without `ram`. */
mr_ram_slot *mr_store_host_copy(const mr_store *store, uint32_t expert);
/* Gives `slot` to an expert that has none, or with MR_NO_EXPERT empties it. Nothing is copied. */
void mr_store_assign(mr_store *store, mr_ram_slot *slot, uint32_t expert);

/* How many slots remain if the last region is freed. */
uint32_t mr_store_slots_kept(const mr_store *store);
/* Frees the last region, whose slots must be empty. Returns its bytes, or 0 if there is none. */
uint64_t mr_store_release(mr_store *store);
/* Allocates the next region again, with empty slots, if it has at most `bytes`. Returns its bytes, or 0. */
uint64_t mr_store_reacquire(mr_store *store, uint64_t bytes);

/* Where the CPU reads an expert: its RAM, or else the mapped files, which this starts to read ahead. */
void mr_store_parts(mr_store *store, uint32_t expert, const uint8_t *parts[MR_PARTS]);
/* Copies experts in parallel. A store that has slots reads the files with direct I/O. */
moraine_status mr_store_read(mr_store *store, const mr_read *reads, uint32_t count, moraine_error *error);
/* Starts the same in the background, on the reader that it returns. */
mr_reader *mr_store_read_ahead(mr_store *store, const mr_read *reads, uint32_t count);
/* What those three have taken from the files. */
uint64_t mr_store_file_reads(const mr_store *store);
uint64_t mr_store_file_bytes(const mr_store *store);

#endif
