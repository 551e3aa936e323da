/* The architectures that Moraine runs, and a model's hyperparameters: read from its keys, and checked against
 * its tensors and against what the kernels can run. */
#ifndef MR_MODEL_HPARAMS_H
#define MR_MODEL_HPARAMS_H

#include "format/gguf.h"
#include "model/model.h"

/* What an architecture fixes, and no key of the file says. */
typedef struct mr_arch_traits {
    const char *name; /* general.architecture, and the prefix of its keys */
    uint32_t hc_count;
    mr_delta_gate delta_gate;
    bool has_indexer, has_ngram_table, has_experts; /* without experts, the FFN is dense */
    const char *attention_hc, *moe_hc, *output_hc;  /* how the names of those tensors start */
} mr_arch_traits;

const mr_arch_traits *mr_arch_describe(mr_arch arch);
/* False if Moraine does not run it. */
bool mr_arch_find(mr_text name, mr_arch *arch);
/* Whether the file has the main model's layers, and not only an MTP layer. */
bool mr_hparams_has_layers(const mr_gguf *gguf, mr_arch arch);

typedef struct mr_key_name {
    char text[96];
} mr_key_name;

/* `name` behind the architecture of `gguf`, which is one of ours. */
mr_key_name mr_hparams_key(const mr_gguf *gguf, const char *name);

/* Fills `model->hash`, the dimensions, and the layers with their kinds but no weights. */
moraine_status mr_hparams_read(mr_model *model, moraine_error *error);
/* Checks that the model's M-RoPE is that of rope.h. It matters for pictures alone. */
moraine_status mr_hparams_check_pictures(const mr_gguf *gguf, moraine_error *error);
/* One more than the highest N among the tensors whose names start with `prefix` and then N. */
uint32_t mr_hparams_count_blocks(const mr_gguf *gguf, const char *prefix);
/* Checks by its keys that `gguf` holds an MTP layer for the model. Fails with MORAINE_ERROR_ARGUMENT if it
 * holds none, or that of another model. `*experts` is its number of experts. */
moraine_status mr_hparams_check_mtp(const mr_model *model, const mr_gguf *gguf, uint32_t *experts,
                                    moraine_error *error);

#endif
