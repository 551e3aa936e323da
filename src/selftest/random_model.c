/* Builds the self-test's random models in one allocation, in two passes: to measure, and to fill. */
#include "selftest/random_model.h"

#include "backend/gpu/kernels/args.h"
#include "base/hash.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define TYPE_OF(name) MR_##name,
#define PACKED_TYPE_OF(name, bits, scale_bytes) MR_##name,
static const mr_type GATES[] = {MR_K_GATE_TYPES(TYPE_OF)}, DOWNS[] = {MR_K_DOWN_TYPES(TYPE_OF)},
                     PACKED[] = {MR_K_PACKED_TYPES(PACKED_TYPE_OF)};
enum {
    SMALL_DOWNS = 2,
    PAIRED_DOWNS = 4,
    EXPERT_LAYERS = MR_COUNT(GATES) + MR_COUNT(DOWNS) - PAIRED_DOWNS + 1
};
_Static_assert((int)EXPERT_LAYERS <= (int)MR_RANDOM_MAX_LAYERS, "each type has a layer");

enum { DISTINCT_BLOCKS = 17, LONGEST_BLOCK = 256 }; /* in values, and no block has more bytes */

/* As in published files, it leaves the blocks' own scales near the top of their range. */
#define NVFP4_SCALE 0x1p-12f

/* While the model has no memory, it only counts bytes. */
typedef struct builder {
    mr_random_model *model;
    const mr_dims *dims;
    size_t used;
    uint64_t draws;
    uint32_t next_type; /* among the packed types */
} builder;

static float noise_of(uint64_t bits) {
    return ((float)(bits >> 40) * 0x1p-23f - 1) * 1.7320508f;
}

void mr_random_noise(uint64_t seed, size_t count, float *values) {
    for (size_t i = 0; i < count; i++)
        values[i] = noise_of(mr_random_at(seed, i));
}

static uint64_t draw(builder *m) {
    return mr_random_at(0, m->draws++);
}

static void *take(builder *m, size_t bytes) {
    uint8_t *memory = m->model->memory ? m->model->memory + m->used : NULL;
    m->used += mr_round_up(bytes, 64);
    return memory;
}

static const float *vector(builder *m, size_t count, float mean, float spread) {
    float *values = take(m, count * sizeof *values);
    for (size_t i = 0; values && i < count; i++)
        values[i] = mean + spread * noise_of(draw(m));
    return values;
}

static const float *norm(builder *m, size_t count) {
    return vector(m, count, 1, 0.1f);
}

/* ---- Matrices ---- */

static void fill_floats(builder *m, mr_type type, size_t count, float size, uint8_t *to) {
    const size_t bytes = mr_type_bytes(type, 1);
    for (size_t i = 0; i < count; i++) {
        const float value = size * noise_of(draw(m));
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        bits = type == MR_F16 ? mr_f32_to_f16(value) : bits >> (32 - 8 * bytes);
        memcpy(to + i * bytes, &bits, bytes);
    }
}

/* Draws bytes until their values are of about `size`, which needs no knowledge of the type's layout. */
static void draw_block(builder *m, mr_type type, float size, uint64_t *block) {
    const mr_type_info *info = mr_type_describe(type);
    for (float squares = 0; !(squares > 0.4f && squares < 2);) {
        for (size_t word = 0; word < mr_divide_up(info->block_bytes, sizeof *block); word++)
            block[word] = draw(m);
        float values[LONGEST_BLOCK];
        mr_dequantize(type, block, info->block_values, values);
        squares = 0;
        for (size_t i = 0; i < info->block_values; i++)
            squares += values[i] * values[i];
        squares /= size * size * (float)info->block_values;
    }
}

static void fill_blocks(builder *m, mr_type type, size_t count, float size, uint8_t *to) {
    const mr_type_info *info = mr_type_describe(type);
    uint64_t blocks[DISTINCT_BLOCKS][LONGEST_BLOCK / sizeof(uint64_t)];
    for (size_t i = 0; i < DISTINCT_BLOCKS; i++)
        draw_block(m, type, size, blocks[i]);
    for (size_t i = 0; i < count / info->block_values; i++)
        memcpy(to + i * info->block_bytes, blocks[draw(m) % DISTINCT_BLOCKS], info->block_bytes);
}

/* Its outputs are about as large as its inputs. */
static mr_matrix matrix(builder *m, mr_type type, uint32_t rows, uint32_t cols) {
    const size_t row_bytes = mr_type_bytes(type, cols);
    const float scale = type == MR_NVFP4 ? NVFP4_SCALE : 0;
    const float size = 1 / sqrtf((float)cols) / (scale != 0 ? scale : 1);
    uint8_t *data = take(m, rows * row_bytes);
    if (data)
        (mr_type_describe(type)->block_values == 1 ? fill_floats : fill_blocks)(m, type, (size_t)rows * cols,
                                                                                size, data);
    return (mr_matrix){data, &m->model->file, type, rows, cols, row_bytes, scale};
}

/* Of the next packed type that suits `cols`. */
static mr_matrix packed(builder *m, uint32_t rows, uint32_t cols) {
    mr_type type;
    do
        type = PACKED[m->next_type++ % MR_COUNT(PACKED)];
    while (cols % mr_type_describe(type)->block_values);
    return matrix(m, type, rows, cols);
}

/* ---- Parts of a model ---- */

static mr_hc hyper_connection(builder *m, mr_type type) {
    const uint32_t wide = MR_HC_STREAMS * m->dims->hidden_size, rank = m->dims->hc_rank;
    if (!mr_has_hc(m->dims))
        return (mr_hc){.norm = norm(m, m->dims->hidden_size)};
    mr_hc made = {.norm = vector(m, wide, 3, 0.3f)};
    made.down = matrix(m, type, rank, wide);
    made.up = matrix(m, type, wide, rank);
    made.inject = matrix(m, type, MR_HC_STREAMS, wide);
    return made;
}

static mr_hc output_hc_of(mr_hc like) {
    like.inject = (mr_matrix){0};
    return like;
}

static mr_attention attention(builder *m, bool sparse) {
    const mr_dims *d = m->dims;
    mr_attention made = {.sparse = sparse};
    made.q = matrix(m, MR_Q8_0, 2 * d->heads * MR_HEAD, d->hidden_size);
    made.k = matrix(m, MR_BF16, d->kv_heads * MR_HEAD, d->hidden_size);
    made.v = matrix(m, MR_BF16, d->kv_heads * MR_HEAD, d->hidden_size);
    made.out = matrix(m, MR_Q8_0, d->hidden_size, d->heads * MR_HEAD);
    made.q_norm = norm(m, MR_HEAD);
    made.k_norm = norm(m, MR_HEAD);
    if (!sparse)
        return made;
    made.index_q = matrix(m, MR_BF16, d->index_heads * MR_INDEX_HEAD, d->hidden_size);
    made.index_k = matrix(m, MR_BF16, MR_INDEX_HEAD, d->hidden_size);
    made.index_q_norm = norm(m, MR_INDEX_HEAD);
    made.index_k_norm = norm(m, MR_INDEX_HEAD);
    return made;
}

static mr_delta delta(builder *m) {
    const uint32_t width = m->dims->hidden_size, heads = m->dims->value_heads;
    const uint32_t channels = (2 * m->dims->key_heads + heads) * MR_DELTA_HEAD;
    mr_delta made = {.qkv = matrix(m, MR_Q8_0, channels, width)};
    made.gate = packed(m, heads * MR_DELTA_HEAD, width);
    made.alpha = matrix(m, MR_BF16, heads, width);
    made.beta = matrix(m, MR_BF16, heads, width);
    made.out = packed(m, width, heads * MR_DELTA_HEAD);
    /* Large taps leave q and k mostly positive, and so q . k away from 0, where the norm magnifies errors. */
    made.conv = vector(m, (size_t)MR_CONV_TAPS * channels, 0, 2);
    made.a = vector(m, heads, -0.1f, 0.01f);
    made.dt_bias = vector(m, heads, -1, 0.1f);
    made.norm = norm(m, MR_DELTA_HEAD);
    return made;
}

/* Moves the matrices' scales to the experts, each of which gets different ones. */
static const float *expert_scales(builder *m, mr_matrix *routed) {
    const size_t count = (size_t)MR_PARTS * m->dims->experts;
    float *scales = take(m, count * sizeof *scales);
    for (size_t i = 0; scales && i < count; i++)
        scales[i] = mr_matrix_scale(&routed[i % MR_PARTS]) * (1 + 0.25f * noise_of(draw(m)));
    for (int part = 0; part < MR_PARTS; part++)
        routed[part].scale = 0;
    return scales;
}

static mr_moe moe(builder *m, mr_type gate, mr_type up, mr_type down) {
    const mr_dims *d = m->dims;
    const mr_type types[MR_PARTS] = {gate, up, down};
    mr_moe made = {0};
    for (int part = 0; part < MR_PARTS; part++)
        made.shared[part] = part == MR_DOWN ? packed(m, d->hidden_size, d->shared_width)
                                            : packed(m, d->shared_width, d->hidden_size);
    if (!d->experts)
        return made;
    made.router = matrix(m, MR_BF16, d->experts, d->hidden_size);
    made.shared_router = matrix(m, MR_F32, 1, d->hidden_size);
    for (int part = 0; part < MR_PARTS; part++) {
        const bool out = part == MR_DOWN;
        const uint32_t rows = out ? d->hidden_size : d->expert_width;
        made.routed[part] = matrix(m, types[part], d->experts * rows, out ? d->expert_width : d->hidden_size);
        made.routed[part].rows = rows;
        made.stride[part] = mr_matrix_bytes(&made.routed[part]);
    }
    if (gate == MR_NVFP4 || down == MR_NVFP4)
        made.scales = expert_scales(m, made.routed);
    return made;
}

static mr_ngram_weights ngram(builder *m) {
    const mr_dims *d = m->dims;
    const uint32_t wide = MR_HC_STREAMS * d->hidden_size, values = d->ngram_heads * d->ngram_width;
    mr_ngram_weights made = {.table = matrix(m, MR_IQ4_NL, d->vocabulary * d->ngram_heads, d->ngram_width)};
    made.key = matrix(m, MR_Q8_0, wide, values);
    made.value = matrix(m, MR_Q8_0, d->hidden_size, values);
    made.key_norm = norm(m, wide);
    made.query_norm = norm(m, wide);
    made.conv_norm = norm(m, wide);
    made.conv = vector(m, (size_t)MR_CONV_TAPS * wide, 0, 0.5f);
    return made;
}

static mr_affine affine(builder *m, uint32_t rows, uint32_t cols) {
    mr_affine made = {.matrix = matrix(m, MR_BF16, rows, cols)};
    made.bias = vector(m, rows, 0, 0.3f);
    return made;
}

static mr_layer_norm layer_norm(builder *m, uint32_t width) {
    mr_layer_norm made = {.scale = norm(m, width)};
    made.bias = vector(m, width, 0, 0.3f);
    return made;
}

/* With heads of the real size. */
static void add_vision(builder *m, mr_vision *v, mr_vision_layer *layer) {
    *v = (mr_vision){.layer_count = 1,
                     .hidden_size = 144,
                     .mlp_size = 208,
                     .heads = 2,
                     .head = 72,
                     .output_size = m->dims->hidden_size,
                     .table_side = 4,
                     .epsilon = m->dims->epsilon,
                     .layers = layer};
    const uint32_t width = v->hidden_size, merged = MR_TOKEN_PATCHES * width;
    v->positions = vector(m, (size_t)v->table_side * v->table_side * width, 0, 0.5f);
    v->patch = affine(m, width, MR_PATCH_VALUES);
    layer->attention_norm = layer->mlp_norm = v->merge_norm = layer_norm(m, width);
    layer->qkv = affine(m, 3 * width, width);
    layer->out = affine(m, width, width);
    layer->up = affine(m, v->mlp_size, width);
    layer->down = affine(m, width, v->mlp_size);
    v->merge_in = affine(m, merged, merged);
    v->merge_out = affine(m, v->output_size, merged);
}

/* ---- Models ---- */

static mr_dims dims_of(mr_random_model_kind kind) {
    mr_dims d = {.hidden_size = 256,
                 .hc_count = MR_HC_STREAMS,
                 .vocabulary = 201,
                 .context = 1024,
                 .hc_rank = 64,
                 .heads = 1,
                 .kv_heads = 1,
                 .index_heads = 4,
                 .index_blocks = 10,
                 .key_heads = 1,
                 .value_heads = 1,
                 .experts = 4,
                 .experts_used = 3,
                 .expert_width = 64,
                 .shared_width = 64,
                 .ngram_heads = 2,
                 .ngram_width = 32,
                 .epsilon = 1e-6f};
    if (kind == MR_RANDOM_ATTENTION) {
        d.attention_layers = 1;
        d.hidden_size = 64;
        d.heads = 12;
    } else if (kind == MR_RANDOM_LAYERS) {
        d.delta_layers = d.attention_layers = d.mtp_layers = 1;
        d.value_heads = 3;
    } else if (kind == MR_RANDOM_EXPERTS) {
        d.delta_layers = EXPERT_LAYERS;
        d.hidden_size = 2 * LONGEST_BLOCK;
        d.expert_width = LONGEST_BLOCK;
        d.hc_rank = 32; /* each of its many layers has a copy in VRAM */
    } else {
        d.arch = kind == MR_RANDOM_QWEN35 ? MR_ARCH_QWEN35 : MR_ARCH_QWEN35MOE;
        d.hc_count = 1;
        d.delta_gate = MR_DELTA_GATE_SILU;
        d.delta_layers = d.attention_layers = d.mtp_layers = 1;
        d.hidden_size = 64;
        d.heads = 4;
        d.hc_rank = d.index_heads = d.index_blocks = d.ngram_heads = d.ngram_width = 0;
        d.ngram_layer = UINT32_MAX;
    }
    if (kind == MR_RANDOM_QWEN35)
        d.experts = d.experts_used = d.expert_width = 0;
    d.layers = d.delta_layers + d.attention_layers;
    return d;
}

static void add_mtp_layer(builder *m, mr_weights *weights) {
    const mr_dims *d = m->dims;
    mr_layer *layer = &weights->layers[d->layers];
    *layer = weights->layers[d->layers - 1];
    layer->kind_index = d->attention_layers;
    layer->moe_hc = layer->attention_hc;
    layer->control_vector = NULL;
    layer->attention = attention(m, false);
    weights->mtp.embedding_norm = norm(m, d->hidden_size);
    weights->mtp.streams_norm = norm(m, (size_t)d->hc_count * d->hidden_size);
    weights->mtp.eh_proj = packed(m, d->hidden_size, 2 * d->hidden_size);
    weights->mtp.output_hc = weights->output_hc;
}

/* Each type is paired with a small one: on a GPU with 64 KiB of shared memory, a layer with a large type
 * gets only the kernels for thin expert tiles. */
static void vary_experts(builder *m, mr_layer *layers) {
    mr_moe *others = &layers++->moe;
    *others = moe(m, MR_Q2_K, MR_Q3_K, MR_Q4_0);
    others->scales = expert_scales(m, others->routed);
    others->shared[MR_GATE] = matrix(m, MR_NVFP4, m->dims->shared_width, m->dims->hidden_size);
    others->shared[MR_DOWN] = matrix(m, MR_MXFP4, m->dims->hidden_size, m->dims->shared_width);
    others->shared[MR_UP] = matrix(m, MR_IQ3_S, m->dims->shared_width, m->dims->hidden_size);
    for (size_t i = PAIRED_DOWNS; i < MR_COUNT(DOWNS); i++)
        layers++->moe = i % 2 ? moe(m, GATES[0], GATES[0], DOWNS[i]) : moe(m, MR_Q5_K, MR_IQ4_XS, DOWNS[i]);
    for (size_t i = 0; i < MR_COUNT(GATES); i++) {
        const bool is_fp4 = GATES[i] == MR_MXFP4 || GATES[i] == MR_NVFP4; /* these come with their own kind */
        layers++->moe = moe(m, GATES[i], GATES[i], is_fp4 ? GATES[i] : DOWNS[i % SMALL_DOWNS]);
    }

    /* Trained models have massive activations, beyond f16's range. They would hide what a later layer adds,
     * so the last has them: NVFP4's, whose experts have scales. */
    float *scales = (float *)layers[-1].moe.scales;
    for (uint32_t expert = 0; scales && expert < m->dims->experts; expert++)
        scales[MR_PARTS * expert + MR_DOWN] *= 0x1p20f;
}

/* DeltaNet layers come first. Layers share the weights in which they need not differ. */
static void build(builder *m, mr_random_model_kind kind) {
    mr_weights *weights = &m->model->weights;
    *weights = (mr_weights){.dims = dims_of(kind), .layers = m->model->layers};
    const mr_dims *d = m->dims = &weights->dims;
    weights->embedding = matrix(m, MR_Q4_0, d->vocabulary, d->hidden_size);
    weights->output = packed(m, d->vocabulary, d->hidden_size);
    if (d->ngram_heads)
        weights->ngram = ngram(m);

    mr_layer like = {.attention_hc = hyper_connection(m, MR_BF16)};
    like.moe_hc = kind == MR_RANDOM_LAYERS ? hyper_connection(m, MR_Q8_0) : like.attention_hc;
    like.delta = delta(m);
    like.attention = d->attention_layers ? attention(m, d->index_heads > 0) : (mr_attention){0};
    like.moe = moe(m, MR_Q8_0, MR_Q8_0, MR_Q8_0);
    like.control_vector =
        mr_has_hc(d) ? NULL : vector(m, d->hidden_size, 0, 1 / sqrtf((float)d->hidden_size));
    weights->steering_projects = kind == MR_RANDOM_QWEN35;
    weights->output_hc = output_hc_of(like.attention_hc);
    for (uint32_t i = 0; i < d->layers; i++) {
        like.attends = i >= d->delta_layers;
        like.kind_index = like.attends ? i - d->delta_layers : i;
        weights->layers[i] = like;
    }
    if (d->mtp_layers)
        add_mtp_layer(m, weights);
    if (kind == MR_RANDOM_EXPERTS)
        vary_experts(m, weights->layers);
    if (kind == MR_RANDOM_QWEN35)
        add_vision(m, &m->model->vision, &m->model->vision_layer);
}

moraine_status mr_random_model_make(mr_random_model *model, mr_random_model_kind kind, moraine_error *error) {
    *model = (mr_random_model){0};
    builder measure = {.model = model};
    build(&measure, kind);
    if (!(model->memory = malloc(measure.used)))
        return mr_fail_memory(error, "the self-test");
    build(&(builder){.model = model}, kind);
    return mr_file_wrap(&model->file, "the self-test's weights", model->memory, measure.used, error);
}

void mr_random_model_free(mr_random_model *model) {
    mr_file_close(&model->file);
    free(model->memory);
}
