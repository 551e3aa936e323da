/* A draft (MTP) layer and the file that holds it. */
#ifndef MR_MODEL_MTP_H
#define MR_MODEL_MTP_H

#include "model/model.h"

typedef struct mr_mtp {
    mr_gguf *gguf; /* NULL if the model's own files hold the layer */
    mr_layer layer;
    mr_mtp_weights weights;
    bool doubled; /* see mr_dims */
    uint64_t fingerprint;
    struct mr_model_storage *storage;
} mr_mtp;

void mr_mtp_free(mr_mtp *draft);

#endif
