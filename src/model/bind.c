#include "model/bind.h"

#include "model/hyper.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INCONSISTENT "The file is inconsistent: download or convert it again"

/* A list of decoded vectors. */
typedef struct mr_model_storage {
    struct mr_model_storage *next;
    float values[];
} mr_model_storage;

/* After its first failure a binder does nothing, so the lists of weights below need no checks. */
typedef struct binder {
    const mr_gguf *gguf;
    const mr_dims *dims;
    mr_model_storage **storage;
    uint64_t decoded_bytes;
    const mr_tensor *tensors;
    size_t tensor_count;
    bool *bound;     /* for each of `tensors` */
    char prefix[32]; /* of the names */
    moraine_status status;
    moraine_error *error;
} binder;

__attribute__((format(printf, 2, 3))) static void enter(binder *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(b->prefix, sizeof b->prefix, format, arguments);
    va_end(arguments);
}

static const mr_tensor *find(const binder *b, const char *name) {
    char full[MR_TENSOR_NAME];
    snprintf(full, sizeof full, "%s%s", b->prefix, name);
    return mr_gguf_tensor(b->gguf, full);
}

typedef struct shape_text {
    char text[MR_TENSOR_RANK * 24];
} shape_text;

static shape_text describe(const uint64_t *dims) {
    size_t rank = MR_TENSOR_RANK;
    while (rank > 1 && dims[rank - 1] == 1)
        rank--;
    shape_text shape;
    size_t used = 0;
    for (size_t i = 0; i < rank; i++)
        used += (size_t)snprintf(shape.text + used, sizeof shape.text - used, "%s%" PRIu64, i ? ", " : "",
                                 dims[i]);
    return shape;
}

/* The tensor of this shape, or NULL after a failure. */
static const mr_tensor *claim(binder *b, const char *name, const uint64_t dims[MR_TENSOR_RANK]) {
    if (b->status != MORAINE_OK)
        return NULL;
    const mr_tensor *tensor = find(b, name);
    if (!tensor) {
        b->status = mr_fail(b->error, MORAINE_ERROR_FORMAT, "%s: tensor %s%s is missing. " INCONSISTENT,
                            mr_gguf_path(b->gguf), b->prefix, name);
        return NULL;
    }
    if (memcmp(tensor->dims, dims, sizeof tensor->dims) != 0) {
        b->status =
            mr_fail(b->error, MORAINE_ERROR_FORMAT,
                    "%s: tensor %s has the shape [%s], but the model's keys call for [%s]. " INCONSISTENT,
                    tensor->file->path, tensor->name, describe(tensor->dims).text, describe(dims).text);
        return NULL;
    }
    b->bound[tensor - b->tensors] = true;
    return tensor;
}

/* The first of `slices` matrices. */
static mr_matrix stack(binder *b, const char *name, uint32_t cols, uint32_t rows, uint32_t slices) {
    const mr_tensor *tensor = claim(b, name, (const uint64_t[]){cols, rows, slices, 1});
    if (!tensor)
        return (mr_matrix){0};
    return (mr_matrix){.data = tensor->data,
                       .file = tensor->file,
                       .type = tensor->type,
                       .rows = rows,
                       .cols = cols,
                       .row_bytes = mr_type_bytes(tensor->type, cols)};
}

static mr_matrix matrix(binder *b, const char *name, uint32_t cols, uint32_t rows) {
    return stack(b, name, cols, rows, 1);
}

typedef struct part {
    mr_matrix *matrix;
    const char *name;
    uint32_t rows;
} part;

/* Matrices that read the same input. A file has either a tensor for each, or the one tensor `joined` with
 * their rows in this order. Rows are whole blocks, so a part is a view of it in any type. */
static void bind_parts(binder *b, const char *joined, uint32_t cols, const part *parts, size_t count) {
    if (!find(b, joined)) {
        for (size_t i = 0; i < count; i++)
            *parts[i].matrix = matrix(b, parts[i].name, cols, parts[i].rows);
        return;
    }
    uint32_t rows = 0;
    for (size_t i = 0; i < count; i++)
        rows += parts[i].rows;
    mr_matrix rest = matrix(b, joined, cols, rows);
    for (size_t i = 0; i < count && b->status == MORAINE_OK; i++) {
        rest.rows = parts[i].rows;
        *parts[i].matrix = rest;
        rest.data += mr_matrix_bytes(&rest);
    }
}

/* Read, not taken from the mapping: each page fault would pull in a long run of its neighbours. */
static float *decode_tensor(binder *b, const mr_tensor *tensor) {
    if (!tensor)
        return NULL;
    size_t count = tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3];
    b->decoded_bytes += count * sizeof(float);
    mr_model_storage *storage = malloc(sizeof *storage + count * sizeof(float));
    void *blocks = malloc(tensor->bytes);
    b->status = storage && blocks ? mr_file_read(tensor->file, tensor->data, tensor->bytes, blocks, b->error)
                                  : mr_fail_memory(b->error, tensor->name);
    if (storage) {
        storage->next = *b->storage;
        *b->storage = storage;
    }
    if (b->status == MORAINE_OK)
        mr_dequantize(tensor->type, blocks, count, storage->values);
    free(blocks);
    return b->status == MORAINE_OK ? storage->values : NULL;
}

static const float *decode(binder *b, const char *name, uint32_t cols, uint32_t rows) {
    return decode_tensor(b, claim(b, name, (const uint64_t[]){cols, rows, 1, 1}));
}

static const float *vector(binder *b, const char *name, uint32_t size) {
    return decode(b, name, size, 1);
}

static void bind_mixer_matrices(binder *b, mr_mixer *mixer, bool injects) {
    uint32_t wide = MR_STREAMS * b->dims->width, rank = b->dims->mixer_rank;
    const part parts[] = {{&mixer->down, "down.weight", rank}, {&mixer->inject, "inject.weight", MR_STREAMS}};
    if (injects)
        bind_parts(b, "down_inject.weight", wide, parts, MR_COUNT(parts));
    else
        mixer->down = matrix(b, "down.weight", wide, rank);
    mixer->up = matrix(b, "up.weight", rank, wide);
}

static void bind_mixer(binder *b, mr_mixer *mixer, bool injects) {
    uint32_t wide = mr_streams(b->dims) * b->dims->width;
    mixer->norm = vector(b, "norm.weight", wide);
    if (!b->dims->sibling)
        bind_mixer_matrices(b, mixer, injects);
}

static void bind_delta(binder *b, mr_delta *delta) {
    uint32_t width = b->dims->width, heads = b->dims->value_heads, inner = heads * MR_DELTA_HEAD;
    uint32_t channels = 2 * b->dims->key_heads * MR_DELTA_HEAD + inner;
    const part inputs[] = {{&delta->qkv, "attn_qkv.weight", channels},
                           {&delta->gate, "attn_gate.weight", inner}};
    const part rates[] = {{&delta->beta, "ssm_beta.weight", heads},
                          {&delta->alpha, "ssm_alpha.weight", heads}};
    bind_parts(b, "attn_qkv_gate.weight", width, inputs, MR_COUNT(inputs));
    bind_parts(b, "ssm_beta_alpha.weight", width, rates, MR_COUNT(rates));
    delta->out = matrix(b, "ssm_out.weight", inner, width);
    delta->conv = decode(b, "ssm_conv1d.weight", MR_CONV_TAPS, channels);
    delta->a = vector(b, "ssm_a", heads);
    delta->dt_bias = vector(b, "ssm_dt.bias", heads);
    delta->norm = vector(b, "ssm_norm.weight", MR_DELTA_HEAD);
}

static void bind_attention(binder *b, mr_attention *attention) {
    uint32_t width = b->dims->width, queries = b->dims->heads * MR_HEAD, keys = b->dims->kv_heads * MR_HEAD;
    const part inputs[] = {{&attention->q, "attn_q.weight", 2 * queries}, /* a gate follows each head */
                           {&attention->k, "attn_k.weight", keys},
                           {&attention->v, "attn_v.weight", keys}};
    bind_parts(b, "attn_qkv.weight", width, inputs, MR_COUNT(inputs));
    attention->out = matrix(b, "attn_output.weight", queries, width);
    attention->q_norm = vector(b, "attn_q_norm.weight", MR_HEAD);
    attention->k_norm = vector(b, "attn_k_norm.weight", MR_HEAD);
    if (!attention->sparse)
        return;
    attention->index_q = matrix(b, "indexer.q_proj.weight", width, b->dims->index_heads * MR_INDEX_HEAD);
    attention->index_k = matrix(b, "indexer.k_proj.weight", width, MR_INDEX_HEAD);
    attention->index_q_norm = vector(b, "indexer.q_norm.weight", MR_INDEX_HEAD);
    attention->index_k_norm = vector(b, "indexer.k_norm.weight", MR_INDEX_HEAD);
}

static void bind_dense_ffn(binder *b, mr_moe *moe) {
    uint32_t width = b->dims->width, inner = b->dims->shared_width;
    moe->shared[MR_GATE] = matrix(b, "ffn_gate.weight", width, inner);
    moe->shared[MR_UP] = matrix(b, "ffn_up.weight", width, inner);
    moe->shared[MR_DOWN] = matrix(b, "ffn_down.weight", inner, width);
}

static void bind_moe(binder *b, mr_moe *moe) {
    uint32_t width = b->dims->width, experts = b->dims->experts;
    uint32_t routed = b->dims->expert_width, shared = b->dims->shared_width;
    moe->router = matrix(b, "ffn_gate_inp.weight", width, experts);
    moe->shared_router = matrix(b, "ffn_gate_inp_shexp.weight", width, 1);
    moe->shared[MR_GATE] = matrix(b, "ffn_gate_shexp.weight", width, shared);
    moe->shared[MR_UP] = matrix(b, "ffn_up_shexp.weight", width, shared);
    moe->shared[MR_DOWN] = matrix(b, "ffn_down_shexp.weight", shared, width);

    mr_matrix *gate = &moe->routed[MR_GATE], *up = &moe->routed[MR_UP];
    bool fused = find(b, "ffn_gate_up_exps.weight");
    if (fused) {
        *gate = *up = stack(b, "ffn_gate_up_exps.weight", width, 2 * routed, experts);
    } else {
        *gate = stack(b, "ffn_gate_exps.weight", width, routed, experts);
        *up = stack(b, "ffn_up_exps.weight", width, routed, experts);
    }
    moe->routed[MR_DOWN] = stack(b, "ffn_down_exps.weight", routed, width, experts);
    for (int part = 0; part < MR_PARTS; part++)
        moe->stride[part] = mr_matrix_bytes(&moe->routed[part]);
    if (fused && b->status == MORAINE_OK) { /* in each expert, the gate's rows come first */
        gate->rows = up->rows = routed;
        up->data += mr_matrix_bytes(gate);
    }
}

static void bind_layer(binder *b, uint32_t index, mr_layer *layer) {
    enter(b, "blk.%u.%s_", index, b->dims->sibling ? "attn" : "hc_attn");
    bind_mixer(b, &layer->attention_mixer, true);
    enter(b, "blk.%u.%s_", index, b->dims->sibling ? "post_attention" : "hc_ffn");
    bind_mixer(b, &layer->moe_mixer, true);
    enter(b, "blk.%u.", index);
    if (layer->attends)
        bind_attention(b, &layer->attention);
    else
        bind_delta(b, &layer->delta);
    (b->dims->experts ? bind_moe : bind_dense_ffn)(b, &layer->moe);
}

/* The table may be padded beyond the last row that the hash reaches. */
static mr_matrix bind_table(binder *b, const mr_ngram_hash *hash) {
    static const char name[] = "per_layer_token_embd.weight";
    const mr_tensor *table = find(b, name), *piece = find(b, "ple_ngram_embd.0.weight");
    if (!table && piece)
        b->status = mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                            "%s splits the n-gram table into %s and so on: use a release with one tensor %s",
                            piece->file->path, piece->name, name);
    uint64_t rows = table ? table->dims[1] : 0;
    for (uint32_t head = 0; head < b->dims->ngram_heads; head++)
        rows = MR_MAX(rows, hash->offsets[head] + hash->sizes[head]);
    if (rows > UINT32_MAX)
        b->status =
            mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                    "%s: tensor %s needs %" PRIu64 " rows, and Moraine supports %u: use another release",
                    mr_gguf_path(b->gguf), name, rows, UINT32_MAX);
    return matrix(b, name, b->dims->ngram_width, (uint32_t)rows);
}

static void bind_ngram(binder *b, mr_ngram_weights *ngram) {
    uint32_t width = b->dims->width, wide = MR_STREAMS * width;
    uint32_t joined = b->dims->ngram_heads * b->dims->ngram_width;
    enter(b, "blk.%u.", b->dims->ngram_layer);
    ngram->key = matrix(b, "ple_key.weight", joined, wide);
    ngram->value = matrix(b, "ple_value.weight", joined, width);
    ngram->key_norm = vector(b, "ple_norm_key.weight", wide);
    ngram->query_norm = vector(b, "ple_norm_query.weight", wide);
    ngram->conv_norm = vector(b, "ple_norm_conv.weight", wide);
    ngram->conv = decode(b, "ple_conv1d.weight", MR_CONV_TAPS, wide);
}

/* What a file may hold although the forward pass does not use it: draft layers, and the indexer of a layer
 * that attends densely. */
static bool is_spare_in_model(const binder *b, const char *name) {
    if (strncmp(name, "blk.", 4) != 0)
        return false;
    char *rest;
    unsigned long layer = strtoul(name + 4, &rest, 10);
    if (layer >= b->dims->layers)
        return mr_hyper_has_draft(b->gguf);
    return strncmp(rest, ".indexer.", strlen(".indexer.")) == 0;
}

static moraine_status start(binder *b) {
    b->tensors = mr_gguf_tensors(b->gguf, &b->tensor_count);
    b->bound = calloc(b->tensor_count + 1, sizeof *b->bound);
    return b->bound ? MORAINE_OK : mr_fail_memory(b->error, "the model's weights");
}

/* Ignoring a tensor, such as a bias, would give wrong answers without a sign. */
static moraine_status finish(binder *b, bool (*is_spare)(const binder *b, const char *name)) {
    for (size_t i = 0; i < b->tensor_count && b->status == MORAINE_OK; i++)
        if (!b->bound[i] && !(is_spare && is_spare(b, b->tensors[i].name)))
            b->status = mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                                "%s: tensor %s has no place in a model of %u layers as Moraine knows it: use "
                                "another release",
                                b->tensors[i].file->path, b->tensors[i].name, b->dims->layers);
    free(b->bound);
    return b->status;
}

moraine_status mr_bind_weights(mr_model *model, moraine_error *error) {
    mr_weights *weights = &model->weights;
    const mr_dims *dims = &weights->dims;
    binder b = {.gguf = model->gguf, .dims = dims, .storage = &model->storage, .error = error};
    MR_TRY(start(&b));
    if (!dims->sibling)
        weights->ngram.table = bind_table(&b, &model->hash);
    weights->output = weights->embedding = matrix(&b, "token_embd.weight", dims->width, dims->vocabulary);
    if (find(&b, "output.weight"))
        weights->output = matrix(&b, "output.weight", dims->width, dims->vocabulary);
    enter(&b, dims->sibling ? "output_" : "output_hc_");
    bind_mixer(&b, &weights->output_mixer, false);
    if (!dims->sibling)
        bind_ngram(&b, &weights->ngram);
    for (uint32_t i = 0; i < dims->layers; i++)
        bind_layer(&b, i, &weights->layers[i]);
    return finish(&b, is_spare_in_model);
}

/* ---- The draft layer ---- */

/* All outside the layer, its indexer, and its copies of the embedding and the head. */
static bool is_spare_in_draft(const binder *b, const char *name) {
    char layer[32];
    snprintf(layer, sizeof layer, "blk.%u.", b->dims->layers);
    return strncmp(name, layer, strlen(layer)) != 0 || strstr(name, ".indexer.") ||
           strstr(name, ".nextn.embed_tokens.") || strstr(name, ".nextn.shared_head_head.");
}

/* The layer uses the model's embedding and head. Copies of them show which vocabulary it was made for. */
static moraine_status check_vocabulary(const mr_gguf *gguf, uint32_t vocabulary, moraine_error *error) {
    const mr_tensor *embedding = mr_gguf_tensor(gguf, "token_embd.weight");
    const mr_tensor *head = mr_gguf_tensor(gguf, "output.weight");
    if (embedding && embedding->dims[1] != vocabulary)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is the draft layer of another model: it has %" PRIu64
                       " tokens, not %u. Use one that was published for this model",
                       mr_gguf_path(gguf), embedding->dims[1], vocabulary);
    if (head && head->dims[1] < vocabulary)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is a draft layer with a cut-down head (%" PRIu64
                       " of %u tokens): use one with the whole head, or with none",
                       mr_gguf_path(gguf), head->dims[1], vocabulary);
    return MORAINE_OK;
}

/* Older files have other names for the mixer or its norm. Beside a whole model, output_hc is that model's. */
static void bind_draft_mixer(binder *b, mr_mixer *mixer) {
    uint32_t layer = b->dims->layers;
    enter(b, "blk.%u.nextn.", layer);
    const char *norm = "shared_head_norm.weight";
    if (b->dims->sibling) {
        mixer->norm = vector(b, norm, b->dims->width);
        return;
    }
    const float *renamed = find(b, norm) ? vector(b, norm, MR_STREAMS * b->dims->width) : NULL;
    enter(b, "blk.%u.nextn.hc_head_", layer);
    if (!find(b, "down.weight") && mr_gguf_tensor(b->gguf, "output_hc_down.weight") &&
        !mr_gguf_tensor(b->gguf, "blk.0.hc_attn_norm.weight"))
        enter(b, "output_hc_");
    if (renamed && !find(b, "norm.weight")) {
        mixer->norm = renamed;
        bind_mixer_matrices(b, mixer, false);
    } else {
        bind_mixer(b, mixer, false);
    }
}

moraine_status mr_bind_draft(const mr_model *model, const mr_gguf *gguf, mr_draft *draft,
                             moraine_error *error) {
    mr_dims own = model->weights.dims;
    own.experts <<= draft->doubled;
    const mr_dims *dims = &own;
    binder b = {.gguf = gguf, .dims = dims, .storage = &draft->storage, .error = error};
    MR_TRY(check_vocabulary(gguf, dims->vocabulary, error));
    MR_TRY(start(&b));
    enter(&b, "blk.%u.nextn.", dims->layers);
    draft->weights.embedding_norm = vector(&b, "enorm.weight", dims->width);
    draft->weights.streams_norm = vector(&b, "hnorm.weight", mr_streams(dims) * dims->width);
    draft->weights.join = matrix(&b, "eh_proj.weight", 2 * dims->width, dims->width);
    bind_draft_mixer(&b, &draft->weights.output_mixer);
    draft->layer = (mr_layer){.attends = true, .slot = dims->attention_layers};
    bind_layer(&b, dims->layers, &draft->layer);
    return finish(&b, is_spare_in_draft);
}

/* ---- The vision encoder ---- */

static mr_affine affine(binder *b, uint32_t cols, uint32_t rows) {
    const mr_matrix weights = matrix(b, "weight", cols, rows);
    return (mr_affine){weights, vector(b, "bias", rows)};
}

static mr_layer_norm layer_norm(binder *b, uint32_t width) {
    const float *scale = vector(b, "weight", width);
    return (mr_layer_norm){scale, vector(b, "bias", width)};
}

static void bind_vision_layer(binder *b, const mr_vision *v, uint32_t index, mr_vision_layer *layer) {
    enter(b, "v.blk.%u.ln1.", index);
    layer->attention_norm = layer_norm(b, v->width);
    enter(b, "v.blk.%u.attn_qkv.", index);
    layer->qkv = affine(b, v->width, 3 * v->width);
    enter(b, "v.blk.%u.attn_out.", index);
    layer->out = affine(b, v->width, v->width);
    enter(b, "v.blk.%u.ln2.", index);
    layer->mlp_norm = layer_norm(b, v->width);
    enter(b, "v.blk.%u.ffn_up.", index);
    layer->up = affine(b, v->width, v->hidden);
    enter(b, "v.blk.%u.ffn_down.", index);
    layer->down = affine(b, v->hidden, v->width);
}

/* The file has a kernel for each of a video's two frames, and a picture is both. */
static mr_affine bind_patch(binder *b, uint32_t width) {
    const uint64_t dims[] = {MR_PATCH_SIDE, MR_PATCH_SIDE, 3, width};
    enter(b, "v.patch_embd.");
    float *sum = decode_tensor(b, claim(b, "weight", dims));
    const float *second = decode_tensor(b, claim(b, "weight.1", dims));
    for (size_t i = 0; sum && second && i < (size_t)MR_PATCH_VALUES * width; i++)
        sum[i] += second[i];
    return (mr_affine){{.data = (const uint8_t *)sum,
                        .type = MR_F32,
                        .rows = width,
                        .cols = MR_PATCH_VALUES,
                        .row_bytes = MR_PATCH_VALUES * sizeof *sum},
                       vector(b, "bias", width)};
}

moraine_status mr_bind_vision(mr_mmproj *mmproj, moraine_error *error) {
    mr_vision *v = &mmproj->vision;
    const uint32_t merged = MR_TOKEN_PATCHES * v->width;
    binder b = {.gguf = mmproj->gguf,
                .dims = &(mr_dims){.layers = v->layer_count},
                .storage = &mmproj->storage,
                .error = error};
    MR_TRY(start(&b));
    v->positions = decode(&b, "v.position_embd.weight", v->width, v->table_side * v->table_side);
    v->patch = bind_patch(&b, v->width);
    for (uint32_t i = 0; i < v->layer_count; i++)
        bind_vision_layer(&b, v, i, &v->layers[i]);
    enter(&b, "v.post_ln.");
    v->merge_norm = layer_norm(&b, v->width);
    enter(&b, "mm.0.");
    v->merge_in = affine(&b, merged, merged);
    enter(&b, "mm.%d.", mr_gguf_tensor(b.gguf, "mm.1.weight") ? 1 : 2); /* converters may count the GELU */
    v->merge_out = affine(&b, merged, v->out_width);
    mmproj->decoded_bytes = b.decoded_bytes;
    return finish(&b, NULL);
}

void mr_bind_release(mr_model_storage *storage) {
    while (storage) {
        mr_model_storage *next = storage->next;
        free(storage);
        storage = next;
    }
}
