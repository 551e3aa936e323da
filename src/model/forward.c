#include "model/forward.h"

static void run_operations(mr_backend *backend) {
    const mr_backend_ops *op = backend->ops;
    const mr_weights *weights = backend->weights;

    op->embed(backend); /* R: [rows][MR_STREAMS][width] */
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++) {
        if (layer == weights->dims.ngram_layer)
            op->ngram(backend);

        op->read(backend, layer, MR_BEFORE_ATTENTION); /* u: [rows][width], w: [rows][MR_STREAMS] */
        if (weights->layers[layer].attends)
            op->attention(backend, layer);
        else
            op->delta(backend, layer);

        op->read(backend, layer, MR_BEFORE_MOE);
        op->moe(backend, layer);
    }
    op->logits(backend);
}

moraine_status mr_forward(mr_backend *backend, const mr_batch *batch, moraine_error *error) {
    bool recorded = false;
    MR_TRY(backend->ops->begin(backend, batch, &recorded, error));
    if (!recorded)
        run_operations(backend);
    return backend->ops->end(backend, error);
}
