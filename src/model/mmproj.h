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

/* NULL looks among the files *mmproj*.gguf beside the model, or else in the folder above, for the one that
 * fits and is named most like it. It passes over the encoders of other models, and leaves `*mmproj` NULL if
 * there is none. It fails if it finds only files that are unusable. */
moraine_status mr_mmproj_open(const mr_model *model, const char *path, mr_mmproj **mmproj,
                              moraine_error *error);
void mr_mmproj_close(mr_mmproj *mmproj);

#endif
