/* A draft (MTP) layer and the file that holds it. */
#ifndef MR_MODEL_DRAFT_H
#define MR_MODEL_DRAFT_H

#include "model/model.h"

typedef struct mr_draft {
    mr_gguf *gguf; /* NULL if the model's own files hold the layer */
    mr_layer layer;
    mr_draft_weights weights;
    bool doubled; /* see mr_dims */
    uint64_t fingerprint;
    struct mr_model_storage *storage;
} mr_draft;

void mr_draft_free(mr_draft *draft);

#endif
