/* Cuts a model's weights into pipeline stages. */
#include "backend/stage.h"

mr_weights mr_stage_of(const mr_weights *whole, uint32_t first, uint32_t count, mr_layer *layers) {
    mr_weights stage = *whole;
    mr_dims *dims = &stage.dims;
    stage.whole = whole;
    stage.first_layer = first;
    stage.layers = layers;
    dims->layers = count;
    dims->attention_layers = dims->delta_layers = 0;
    for (uint32_t layer = 0; layer < count; layer++) {
        layers[layer] = whole->layers[first + layer];
        layers[layer].kind_index = layers[layer].attends ? dims->attention_layers++ : dims->delta_layers++;
    }

    if (dims->ngram_layer >= first && dims->ngram_layer < first + count) {
        dims->ngram_layer -= first;
    } else {
        dims->ngram_layer = UINT32_MAX;
        dims->ngram_heads = dims->ngram_width = 0;
        stage.ngram = (mr_ngram_weights){0};
    }

    if (mr_has_next_stage(&stage)) {
        dims->mtp_layers = 0;
    } else if (dims->mtp_layers) {
        layers[count] = whole->layers[first + count];
        layers[count].kind_index = dims->attention_layers;
    }
    return stage;
}

uint32_t mr_kind_layers_before(const mr_weights *stage, bool attends) {
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < stage->first_layer; layer++)
        count += stage->whole->layers[layer].attends == attends;
    return count;
}
