/* Models of the real shapes, without weights, for tests of the plan. */
#ifndef MR_TESTS_ENGINE_REAL_SHAPES_H
#define MR_TESTS_ENGINE_REAL_SHAPES_H

#include "model/model.h"

enum { LAYERS = 48, EXPERTS = LAYERS * 512, WIDTH = 2560, CONTEXT = 262144 };

static inline mr_matrix matrix(mr_type type, uint32_t rows, uint32_t cols) {
    return (mr_matrix){.type = type, .rows = rows, .cols = cols, .row_bytes = mr_type_bytes(type, cols)};
}

static inline mr_hc hyper_connection(uint32_t injected) {
    return (mr_hc){.down = matrix(MR_BF16, 320, 4 * WIDTH),
                   .up = matrix(MR_BF16, 4 * WIDTH, 320),
                   .inject = matrix(MR_BF16, injected, 4 * WIDTH)};
}

static inline mr_layer layer_of(uint32_t index, mr_type gate_and_up, mr_type down) {
    mr_layer layer = {
        .attends = index % 4 == 3, .attention_hc = hyper_connection(4), .moe_hc = hyper_connection(4)};
    layer.kind_index = layer.attends ? index / 4 : index - index / 4;
    if (layer.attends)
        layer.attention = (mr_attention){.q = matrix(MR_Q4_K, 2 * 24 * 256, WIDTH),
                                         .k = matrix(MR_Q4_K, 512, WIDTH),
                                         .v = matrix(MR_Q4_K, 512, WIDTH),
                                         .out = matrix(MR_Q4_K, WIDTH, 24 * 256),
                                         .sparse = true,
                                         .index_q = matrix(MR_BF16, 512, WIDTH),
                                         .index_k = matrix(MR_BF16, 128, WIDTH)};
    else
        layer.delta = (mr_delta){.qkv = matrix(MR_Q3_K, 80 * 128, WIDTH),
                                 .gate = matrix(MR_Q4_K, 48 * 128, WIDTH),
                                 .alpha = matrix(MR_BF16, 48, WIDTH),
                                 .beta = matrix(MR_BF16, 48, WIDTH),
                                 .out = matrix(MR_Q4_K, WIDTH, 48 * 128)};
    layer.moe = (mr_moe){
        .router = matrix(MR_BF16, 512, WIDTH),
        .shared_router = matrix(MR_BF16, 1, WIDTH),
        .shared = {matrix(MR_Q4_K, 640, WIDTH), matrix(MR_Q4_K, 640, WIDTH), matrix(MR_Q4_0, WIDTH, 640)},
        .routed = {matrix(gate_and_up, 640, WIDTH), matrix(gate_and_up, 640, WIDTH),
                   matrix(down, WIDTH, 640)},
    };
    return layer;
}

/* Like the Q2_0 release, with 34 GB of experts; or like IQ3_S, with 50 GB in two sizes. */
static inline const mr_model *real_model(bool large) {
    static mr_layer layers[2][LAYERS];
    static mr_model models[2];
    for (uint32_t i = 0; i < LAYERS; i++)
        layers[large][i] =
            large ? layer_of(i, i % 2 ? MR_IQ3_XXS : MR_IQ2_S, MR_IQ4_NL) : layer_of(i, MR_Q2_0, MR_Q2_0);
    models[large].weights = (mr_weights){
        .dims = {.layers = LAYERS,
                 .hidden_size = WIDTH,
                 .vocabulary = 248320,
                 .context = CONTEXT,
                 .hc_count = MR_HC_STREAMS,
                 .hc_rank = 320,
                 .heads = 24,
                 .kv_heads = 2,
                 .index_heads = 4,
                 .index_blocks = 512,
                 .key_heads = 16,
                 .value_heads = 48,
                 .experts = 512,
                 .experts_used = 10,
                 .expert_width = 640,
                 .shared_width = 640,
                 .ngram_heads = 16,
                 .ngram_width = 160,
                 .ngram_layer = 1,
                 .attention_layers = 12,
                 .delta_layers = 36,
                 .epsilon = 1e-6f,
                 .rope_base = 1e7f},
        .embedding = matrix(MR_Q3_K, 248320, WIDTH),
        .output = matrix(MR_Q5_K, 248320, WIDTH),
        .output_hc = hyper_connection(0),
        .ngram = {.table = matrix(MR_IQ4_NL, 320001536, 160),
                  .key = matrix(MR_Q2_0, 4 * WIDTH, WIDTH),
                  .value = matrix(MR_BF16, WIDTH, WIDTH)},
        .layers = layers[large],
    };
    return &models[large];
}

static inline uint64_t expert_bytes(const mr_model *model) {
    uint64_t bytes = 0;
    for (int layer = 0; layer < LAYERS; layer++)
        bytes += 512 * mr_expert_bytes(&model->weights.layers[layer].moe);
    return bytes;
}

#endif
