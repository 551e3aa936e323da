/* Copies experts from their homes into VRAM. */
#ifndef MR_EXPERTS_FEEDER_H
#define MR_EXPERTS_FEEDER_H

#include "experts/store.h"

typedef struct mr_feeder mr_feeder;

typedef struct mr_delivery {
    uint32_t expert;
    mr_address to;
} mr_delivery;

/* The RAM that a feeder takes. */
uint64_t mr_feeder_measure(const mr_weights *weights);
moraine_status mr_feeder_new(const mr_weights *weights, mr_device *device, mr_store *store,
                             mr_feeder **feeder, moraine_error *error);
/* The streams that it was given must be idle. */
void mr_feeder_free(mr_feeder *feeder);
/* Queues the copies on `stream`. Only experts that are not pinned keep the caller waiting, to be read. */
moraine_status mr_feeder_send(mr_feeder *feeder, mr_stream *stream, const mr_delivery *deliveries,
                              uint32_t count, moraine_error *error);

#endif
