/* The only forward pass, for prefill and decode on every back end. A layer is attention or Gated DeltaNet
 * (`delta`), then the MoE, each behind a hyper-connection (`hc_pre`). backend/backend.h defines R, u and w,
 * and docs/architecture.md has the equations. */
#include "model/forward.h"

#include "base/work.h"

/* `late` is the batch if its n-gram rows have yet to be read, and else NULL. */
static void run_model(mr_backend *backend, const mr_batch *late) {
    const mr_backend_ops *op = backend->ops;
    const mr_weights *weights = backend->weights;

    op->embed(backend); /* R: [rows][hc_count][hidden_size] */
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++) {
        mr_work_step(MR_WORK_INTERVAL); /* shows a server that a long pass is alive */
        if (layer == weights->dims.ngram_layer) {
            if (late)
                late->read_ngram_rows(late->user);
            op->ngram(backend);
        }

        op->hc_pre(backend, layer, MR_BEFORE_ATTENTION); /* u: [rows][hidden_size], w: [rows][hc_count] */
        if (weights->layers[layer].attends)
            op->attention(backend, layer);
        else
            op->delta(backend, layer);

        op->hc_pre(backend, layer, MR_BEFORE_MOE);
        op->moe(backend, layer);
        if (weights->layers[layer].control_vector)
            op->steer(backend, layer);
    }
    op->logits(backend);

    if (weights->dims.mtp_layers) { /* all that later draft passes need of these rows: see mtp.h */
        op->mtp_input(backend);
        op->hc_pre(backend, weights->dims.layers, MR_BEFORE_ATTENTION);
        op->mtp_store_kv(backend);
    }
}

static void run_mtp_layer(mr_backend *backend) {
    const mr_backend_ops *op = backend->ops;
    uint32_t layer = backend->weights->dims.layers;

    op->mtp_input(backend);
    op->hc_pre(backend, layer, MR_BEFORE_ATTENTION);
    op->attention(backend, layer);
    op->hc_pre(backend, layer, MR_BEFORE_MOE);
    op->moe(backend, layer);
    op->logits(backend);
}

moraine_status mr_forward(mr_backend *backend, const mr_batch *batch, moraine_error *error) {
    bool replayed = false;
    MR_TRY(backend->ops->begin(backend, batch, &replayed, error));
    const bool late = batch->read_ngram_rows && batch->rows > MR_DECODE_ROWS && !replayed;
    if (batch->read_ngram_rows && !late)
        batch->read_ngram_rows(batch->user);
    if (!replayed && batch->draft)
        run_mtp_layer(backend);
    else if (!replayed)
        run_model(backend, late ? batch : NULL);
    return backend->ops->end(backend, error);
}
