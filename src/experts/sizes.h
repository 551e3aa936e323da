/* The ids and sizes of experts. An id is layer * experts + index, and the MTP layer's come last. Sizes differ
 * from layer to layer. */
#ifndef MR_EXPERTS_SIZES_H
#define MR_EXPERTS_SIZES_H

#include "backend/weights.h"

static inline uint32_t mr_expert_layers(const mr_weights *weights) {
    return mr_id_layers(&weights->dims);
}

/* `layer` is below mr_expert_layers. */
static inline const mr_moe *mr_moe_in(const mr_weights *weights, uint32_t layer) {
    return &weights->layers[MR_MIN(layer, weights->dims.layers)].moe;
}

static inline uint32_t mr_expert_total(const mr_weights *weights) {
    return mr_expert_layers(weights) * weights->dims.experts;
}

static inline uint32_t mr_bytes_in_layer(const mr_weights *weights, uint32_t layer) {
    return (uint32_t)mr_expert_bytes(mr_moe_in(weights, layer));
}

static inline uint32_t mr_bytes_of_expert(const mr_weights *weights, uint32_t expert) {
    return mr_bytes_in_layer(weights, expert / weights->dims.experts);
}

static inline uint64_t mr_all_expert_bytes(const mr_weights *weights) {
    uint64_t bytes = 0;
    for (uint32_t layer = 0; layer < mr_expert_layers(weights); layer++)
        bytes += (uint64_t)mr_bytes_in_layer(weights, layer) * weights->dims.experts;
    return bytes;
}

/* If RAM holds only some of the experts, this many of its slots are kept spare for those being read. */
static inline uint32_t mr_spare_ram_slots(uint32_t experts) {
    return (uint32_t)mr_divide_up(experts, 96);
}

static inline uint32_t mr_largest_expert(const mr_weights *weights) {
    uint32_t largest = mr_bytes_in_layer(weights, 0);
    for (uint32_t layer = 1; layer < mr_expert_layers(weights); layer++)
        largest = MR_MAX(largest, mr_bytes_in_layer(weights, layer));
    return largest;
}

#endif
