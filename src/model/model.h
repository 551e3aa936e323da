/* A model's files, checked against its architecture and bound to mr_weights. */
#ifndef MR_MODEL_MODEL_H
#define MR_MODEL_MODEL_H

#include "backend/weights.h"
#include "base/text.h"

typedef struct mr_gguf mr_gguf;

enum { MR_MAX_NGRAM_HEADS = 64 };

/* How tokens pick rows of the n-gram table. */
typedef struct mr_ngram_hash {
    uint64_t multipliers[MR_NGRAM];
    uint64_t offsets[MR_MAX_NGRAM_HEADS], sizes[MR_MAX_NGRAM_HEADS];
    moraine_token end_token, image_token;
} mr_ngram_hash;

typedef struct mr_model {
    mr_gguf *gguf;
    mr_weights weights;
    mr_ngram_hash hash;
    uint64_t file_bytes;
    uint64_t fingerprint;             /* the same for any copy of these files, different for another model */
    struct mr_model_storage *storage; /* the decoded vectors */
    bool built_in;
    bool ratios_corrected; /* a layer attends sparsely, as its tensors say, though compress_ratios does not */
    mr_buffer notices;     /* each ends in a zero byte */

    /* NULL and 0 without an MTP layer. `file_bytes` and `fingerprint` leave its file out. */
    const char *mtp_path;
    uint64_t mtp_fingerprint;
    struct mr_mtp *mtp;

    struct mr_mmproj *mmproj; /* NULL without a vision encoder */

    float *steering;               /* what the layers' control vectors point into */
    uint64_t steering_fingerprint; /* 0 without any */

    float *expert_probabilities; /* likewise, for what strata_files.h adds */
    moraine_token *draft_vocab;
} mr_model;

/* `path` is as for moraine_model_open. Reads the headers and the small vectors only. */
moraine_status mr_model_open(const char *path, mr_model **model, moraine_error *error);
/* As moraine_model_add_draft. A path replaces an earlier layer. NULL takes the layer in the model's own
 * files, else looks as nearby.h says. */
moraine_status mr_model_add_mtp(mr_model *model, const char *path, moraine_error *error);
/* Records something that the user should know about the model's files. */
moraine_status mr_model_add_notice(mr_model *model, moraine_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* NULL after the last. Valid until another is added. */
const char *mr_model_notice(const mr_model *model, size_t index);
/* A fingerprint of what changes its results beside the files: control vectors and YaRN. 0 without either. */
uint64_t mr_model_variant(const mr_model *model);
void mr_model_close(mr_model *model);

#endif
