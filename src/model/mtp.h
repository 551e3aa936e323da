/* The MTP (multi-token prediction) layer, which proposes the drafts of speculative decoding, and its file.
 *
 * It is one more attention layer, with its own hyper-connections, experts and KV cache. It shares the model's
 * embedding and output head. It predicts token i + 2 from token i + 1 and from H, the residual streams of
 * token i after the model's last layer:
 *
 *   R[c]   = eh_proj . concat(rmsnorm(embedding[token i + 1]), rmsnorm(H)[c])     [hc_count][hidden_size]
 *   R      = Layer(R)                                   dense attention, then MoE
 *   logits = output . hc_pre(R)                         with its own `output_hc`
 *
 * For each further draft it runs again, on its own R and the draft before. The model verifies every draft, so
 * the layer affects speed alone. Implementations differ in whether rmsnorm(H) is over all streams or of each,
 * so a segment chooses (`joint_rms`).
 *
 * The key and value of (H of token i, token i + 1) are stored at position i + 1, so that a KV page depends on
 * no later token. Position 0 has none and is never attended to. Every main pass stores them from the true H,
 * over what draft passes left there. */
#ifndef MR_MODEL_MTP_H
#define MR_MODEL_MTP_H

#include "model/model.h"

typedef struct mr_mtp {
    mr_gguf *gguf; /* NULL if the model's own files hold the layer */
    mr_layer layer;
    mr_mtp_weights weights;
    uint32_t experts;
    uint64_t fingerprint;
    struct mr_model_storage *storage;
} mr_mtp;

void mr_mtp_free(mr_mtp *mtp);

#endif
