/* A vision encoder's file, checked against its model and bound to mr_vision. */
#ifndef MR_MODEL_MMPROJ_H
#define MR_MODEL_MMPROJ_H

#include "backend/vision.h"
#include "model/model.h"

typedef struct mr_mmproj {
    mr_gguf *gguf;
    mr_vision vision;
    uint64_t fingerprint;
    uint64_t decoded_bytes; /* of its vectors and tables, in RAM */
    uint32_t max_tokens;    /* of a picture; for its owner to set */
    struct mr_model_storage *storage;
} mr_mmproj;

/* NULL looks as nearby.h says, and leaves `*mmproj` NULL if there is none. */
moraine_status mr_mmproj_open(mr_model *model, const char *path, mr_mmproj **mmproj, moraine_error *error);
void mr_mmproj_close(mr_mmproj *mmproj);

#endif
