/* The GGUF tensors' names and shapes, for the model, its MTP layer and its vision encoder. */
#include "model/bind.h"

#include "model/hparams.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NGRAM_TABLE "per_layer_token_embd.weight"

enum { TABLE_PADDING = 128 }; /* the n-gram table's rows are rounded up to a multiple of this */

/* A dimension of a tensor, and for messages the keys that it follows from. */
typedef struct extent {
    uint32_t size;
    const char *keys; /* NULL if the architecture fixes it */
} extent;

#define FIXED(size) ((extent){size, NULL})

static extent times(uint32_t factor, extent e) {
    return (extent){factor * e.size, e.keys};
}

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
    bool *bound;       /* for each of `tensors` */
    char prefix[32];   /* of the names */
    const char *cause; /* the key that calls for the tensors being bound, or NULL */
    bool unscaled;     /* the back ends apply no per-tensor scale to the matrices being bound */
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
static const mr_tensor *claim(binder *b, const char *name, const extent shape[MR_TENSOR_RANK]) {
    if (b->status != MORAINE_OK)
        return NULL;
    const mr_tensor *tensor = find(b, name);
    if (!tensor) {
        b->status =
            mr_fail(b->error, MORAINE_ERROR_FORMAT,
                    "%s: tensor %s%s is missing, though %s calls for it. " MR_GGUF_USE_ANOTHER,
                    mr_gguf_path(b->gguf), b->prefix, name, b->cause ? b->cause : "general.architecture");
        return NULL;
    }
    uint64_t dims[MR_TENSOR_RANK];
    for (size_t i = 0; i < MR_TENSOR_RANK; i++)
        dims[i] = shape[i].size;
    for (size_t i = 0; i < MR_TENSOR_RANK; i++) {
        if (tensor->dims[i] == dims[i])
            continue;
        b->status = mr_fail(b->error, MORAINE_ERROR_FORMAT,
                            "%s: tensor %s has the shape [%s], but %s calls for [%s]. " MR_GGUF_USE_ANOTHER,
                            tensor->file->path, tensor->name, describe(tensor->dims).text,
                            shape[i].keys ? shape[i].keys : "general.architecture", describe(dims).text);
        return NULL;
    }
    b->bound[tensor - b->tensors] = true;
    return tensor;
}

/* Values that live as long as the model, or NULL after a failure. */
static float *allocate(binder *b, size_t count, const char *what) {
    mr_model_storage *storage = malloc(sizeof *storage + count * sizeof(float));
    if (!storage) {
        b->status = mr_fail_memory(b->error, what);
        return NULL;
    }
    b->decoded_bytes += count * sizeof(float);
    storage->next = *b->storage;
    *b->storage = storage;
    return storage->values;
}

/* Read, not taken from the mapping: each page fault would pull in a long run of its neighbours. */
static float *decode_tensor(binder *b, const mr_tensor *tensor) {
    if (!tensor)
        return NULL;
    size_t count = tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3];
    float *values = allocate(b, count, tensor->name);
    void *blocks = malloc(tensor->bytes);
    b->status = values && blocks ? mr_file_read(tensor->file, tensor->data, tensor->bytes, blocks, b->error)
                                 : mr_fail_memory(b->error, tensor->name);
    if (b->status == MORAINE_OK)
        mr_dequantize(tensor->type, blocks, count, values);
    free(blocks);
    return b->status == MORAINE_OK ? values : NULL;
}

/* The factors for the `count` matrices of the tensor ROLE.weight, from ROLE.scale; NULL if it has none.
 * ROLE.input_scale is for rounding activations to 4 bits, which Moraine does not do. */
static const float *scales_of(binder *b, const char *weight, extent count) {
    const int role = (int)(strlen(weight) - strlen("weight"));
    char name[MR_TENSOR_NAME / 2];
    snprintf(name, sizeof name, "%.*sinput_scale", role, weight);
    const mr_tensor *input_scale = find(b, name);
    if (input_scale)
        b->bound[input_scale - b->tensors] = true;
    snprintf(name, sizeof name, "%.*sscale", role, weight);
    if (!find(b, name))
        return NULL;
    const mr_tensor *tensor = claim(b, name, (const extent[]){count, FIXED(1), FIXED(1), FIXED(1)});
    const float *scales = decode_tensor(b, tensor);
    for (size_t i = 0; scales && i < count.size && b->status == MORAINE_OK; i++)
        if (!isfinite(scales[i]) || (scales[i] == 0 && count.size == 1))
            b->status = mr_fail(b->error, MORAINE_ERROR_FORMAT,
                                "%s: tensor %s has the scale %g. " MR_GGUF_USE_ANOTHER, tensor->file->path,
                                tensor->name, scales[i]);
    return scales;
}

/* The first of `slices` matrices. */
static mr_matrix stack(binder *b, const char *name, extent cols, extent rows, extent slices) {
    const mr_tensor *tensor = claim(b, name, (const extent[]){cols, rows, slices, FIXED(1)});
    if (!tensor)
        return (mr_matrix){0};
    if (tensor->type == MR_F8_E4M3 && strcmp(name, NGRAM_TABLE) != 0)
        b->status = mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                            "%s: tensor %s is in FP8 (F8_E4M3), which Moraine runs only as the n-gram table: "
                            "use a release with Q8_0 in its place, or convert with --fp8-as-q8",
                            tensor->file->path, tensor->name);
    return (mr_matrix){.data = tensor->data,
                       .file = tensor->file,
                       .type = tensor->type,
                       .rows = rows.size,
                       .cols = cols.size,
                       .row_bytes = mr_type_bytes(tensor->type, cols.size)};
}

static mr_matrix matrix(binder *b, const char *name, extent cols, extent rows) {
    mr_matrix bound = stack(b, name, cols, rows, FIXED(1));
    const float *scale = b->unscaled ? NULL : scales_of(b, name, FIXED(1));
    bound.scale = scale ? *scale : 0;
    return bound;
}

typedef struct part {
    mr_matrix *matrix;
    const char *name;
    extent rows;
} part;

/* Matrices that read the same input. A file has either a tensor for each, or the one tensor `joined` with
 * their rows in this order. Rows are whole blocks, so a part is a view of it in any type. */
static void bind_parts(binder *b, const char *joined, const char *keys, extent cols, const part *parts,
                       size_t count) {
    if (!find(b, joined)) {
        for (size_t i = 0; i < count; i++)
            *parts[i].matrix = matrix(b, parts[i].name, cols, parts[i].rows);
        return;
    }
    extent rows = {0, keys};
    for (size_t i = 0; i < count; i++)
        rows.size += parts[i].rows.size;
    mr_matrix rest = matrix(b, joined, cols, rows);
    for (size_t i = 0; i < count && b->status == MORAINE_OK; i++) {
        rest.rows = parts[i].rows.size;
        *parts[i].matrix = rest;
        rest.data += mr_matrix_bytes(&rest);
    }
}

static const float *decode(binder *b, const char *name, extent cols, extent rows) {
    return decode_tensor(b, claim(b, name, (const extent[]){cols, rows, FIXED(1), FIXED(1)}));
}

static const float *vector(binder *b, const char *name, extent size) {
    return decode(b, name, size, FIXED(1));
}

static extent hidden_of(const binder *b) {
    return (extent){b->dims->hidden_size, "embedding_length"};
}

/* A norm over all residual streams, which llama.cpp also takes with a row for each. */
static const float *streams_norm(binder *b, const char *name) {
    const mr_tensor *tensor = find(b, name);
    const uint32_t streams = b->dims->hc_count;
    return tensor && tensor->dims[1] == streams ? decode(b, name, hidden_of(b), FIXED(streams))
                                                : vector(b, name, times(streams, hidden_of(b)));
}

static void bind_hc_matrices(binder *b, mr_hc *hc, bool injects) {
    const extent wide = times(MR_HC_STREAMS, hidden_of(b)),
                 rank = {b->dims->hc_rank, "hyper_connection.low_rank"};
    const part parts[] = {{&hc->down, "down.weight", rank},
                          {&hc->inject, "inject.weight", FIXED(MR_HC_STREAMS)}};
    b->unscaled = true;
    if (injects)
        bind_parts(b, "down_inject.weight", rank.keys, wide, parts, MR_COUNT(parts));
    else
        hc->down = matrix(b, "down.weight", wide, rank);
    hc->up = matrix(b, "up.weight", rank, wide);
    b->unscaled = false;
}

static void bind_hc(binder *b, mr_hc *hc, bool injects) {
    hc->norm = streams_norm(b, "norm.weight");
    if (mr_has_hc(b->dims))
        bind_hc_matrices(b, hc, injects);
}

static void bind_delta(binder *b, mr_delta *delta) {
    const extent hidden = hidden_of(b), heads = {b->dims->value_heads, "ssm.time_step_rank"};
    const extent inner = times(MR_DELTA_HEAD, heads);
    const extent channels = {2 * b->dims->key_heads * MR_DELTA_HEAD + inner.size,
                             "ssm.group_count with ssm.time_step_rank"};
    const part inputs[] = {{&delta->qkv, "attn_qkv.weight", channels},
                           {&delta->gate, "attn_gate.weight", inner}};
    const part rates[] = {{&delta->beta, "ssm_beta.weight", heads},
                          {&delta->alpha, "ssm_alpha.weight", heads}};
    bind_parts(b, "attn_qkv_gate.weight", channels.keys, hidden, inputs, MR_COUNT(inputs));
    bind_parts(b, "ssm_beta_alpha.weight", heads.keys, hidden, rates, MR_COUNT(rates));
    delta->out = matrix(b, "ssm_out.weight", inner, hidden);
    delta->conv = decode(b, "ssm_conv1d.weight", (extent){MR_CONV_TAPS, "ssm.conv_kernel"}, channels);
    delta->a = vector(b, "ssm_a", heads);
    delta->dt_bias =
        vector(b, find(b, "ssm_dt") ? "ssm_dt" : "ssm_dt.bias", heads); /* the first is Ollama's */
    delta->norm = vector(b, "ssm_norm.weight", (extent){MR_DELTA_HEAD, "ssm.state_size"});
}

static void bind_indexer(binder *b, mr_attention *attention) {
    const extent head = {MR_INDEX_HEAD, "attention.indexer.key_length"};
    const extent queries = {b->dims->index_heads * MR_INDEX_HEAD, "attention.indexer.head_count"};
    b->cause = "attention.compress_ratios";
    attention->index_q = matrix(b, "indexer.q_proj.weight", hidden_of(b), queries);
    attention->index_k = matrix(b, "indexer.k_proj.weight", hidden_of(b), head);
    attention->index_q_norm = vector(b, "indexer.q_norm.weight", head);
    attention->index_k_norm = vector(b, "indexer.k_norm.weight", head);
    b->cause = NULL;
}

static void bind_attention(binder *b, mr_attention *attention) {
    const extent hidden = hidden_of(b), head = {MR_HEAD, "attention.key_length"};
    const extent queries = {b->dims->heads * MR_HEAD, "attention.head_count"};
    const extent keys = {b->dims->kv_heads * MR_HEAD, "attention.head_count_kv"};
    const part inputs[] = {{&attention->q, "attn_q.weight", times(2, queries)}, /* a gate follows each head */
                           {&attention->k, "attn_k.weight", keys},
                           {&attention->v, "attn_v.weight", keys}};
    bind_parts(b, "attn_qkv.weight", "attention.head_count with attention.head_count_kv", hidden, inputs,
               MR_COUNT(inputs));
    attention->out = matrix(b, "attn_output.weight", queries, hidden);
    attention->q_norm = vector(b, "attn_q_norm.weight", head);
    attention->k_norm = vector(b, "attn_k_norm.weight", head);
    if (attention->sparse)
        bind_indexer(b, attention);
}

static void bind_dense_ffn(binder *b, mr_moe *moe) {
    const extent hidden = hidden_of(b), inner = {b->dims->shared_width, "feed_forward_length"};
    moe->shared[MR_GATE] = matrix(b, "ffn_gate.weight", hidden, inner);
    moe->shared[MR_UP] = matrix(b, "ffn_up.weight", hidden, inner);
    moe->shared[MR_DOWN] = matrix(b, "ffn_down.weight", inner, hidden);
}

static const float *bind_expert_scales(binder *b, const char *const names[MR_PARTS], extent experts) {
    const float *own[MR_PARTS];
    for (int role = 0; role < MR_PARTS; role++)
        own[role] = scales_of(b, names[role], experts);
    if (b->status != MORAINE_OK || !(own[MR_GATE] || own[MR_UP] || own[MR_DOWN]))
        return NULL;
    const size_t count = (size_t)MR_PARTS * experts.size;
    float *scales = allocate(b, count, "the experts' scales");
    for (size_t i = 0; scales && i < count; i++)
        scales[i] = own[i % MR_PARTS] ? own[i % MR_PARTS][i / MR_PARTS] : 1;
    return scales;
}

static void bind_moe(binder *b, mr_moe *moe) {
    const extent hidden = hidden_of(b), experts = {b->dims->experts, "expert_count"};
    const extent routed = {b->dims->expert_width, "expert_feed_forward_length"};
    const extent shared = {b->dims->shared_width, "expert_shared_feed_forward_length"};
    moe->router = matrix(b, "ffn_gate_inp.weight", hidden, experts);
    moe->shared_router = matrix(b, "ffn_gate_inp_shexp.weight", hidden, FIXED(1));
    moe->shared[MR_GATE] = matrix(b, "ffn_gate_shexp.weight", hidden, shared);
    moe->shared[MR_UP] = matrix(b, "ffn_up_shexp.weight", hidden, shared);
    moe->shared[MR_DOWN] = matrix(b, "ffn_down_shexp.weight", shared, hidden);

    mr_matrix *gate = &moe->routed[MR_GATE], *up = &moe->routed[MR_UP];
    static const char both[] = "ffn_gate_up_exps.weight";
    const bool fused = find(b, both);
    const char *const names[MR_PARTS] = {fused ? both : "ffn_gate_exps.weight",
                                         fused ? both : "ffn_up_exps.weight", "ffn_down_exps.weight"};
    *gate = stack(b, names[MR_GATE], hidden, times(fused ? 2 : 1, routed), experts);
    *up = stack(b, names[MR_UP], hidden, times(fused ? 2 : 1, routed), experts);
    moe->routed[MR_DOWN] = stack(b, names[MR_DOWN], routed, hidden, experts);
    moe->scales = bind_expert_scales(b, names, experts);
    for (int role = 0; role < MR_PARTS; role++)
        moe->stride[role] = mr_matrix_bytes(&moe->routed[role]);
    if (fused && b->status == MORAINE_OK) { /* in each expert, the gate's rows come first */
        gate->rows = up->rows = routed.size;
        up->data += mr_matrix_bytes(gate);
    }
}

static void bind_layer(binder *b, uint32_t index, mr_layer *layer) {
    const mr_arch_traits *traits = mr_arch_describe(b->dims->arch);
    enter(b, "blk.%u.%s", index, traits->attention_hc);
    bind_hc(b, &layer->attention_hc, true);
    enter(b, "blk.%u.%s", index, traits->moe_hc);
    bind_hc(b, &layer->moe_hc, true);
    enter(b, "blk.%u.", index);
    if (layer->attends)
        bind_attention(b, &layer->attention);
    else
        bind_delta(b, &layer->delta);
    (b->dims->experts ? bind_moe : bind_dense_ffn)(b, &layer->moe);
}

/* The table may be padded beyond the last row that the hash reaches. */
static mr_matrix bind_table(binder *b, const mr_ngram_hash *hash) {
    static const char name[] = NGRAM_TABLE;
    const mr_tensor *table = find(b, name), *piece = find(b, "ple_ngram_embd.0.weight");
    if (!table && piece)
        b->status = mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                            "%s splits the n-gram table into %s and so on: use a release with one tensor %s",
                            piece->file->path, piece->name, name);
    const uint32_t last = b->dims->ngram_heads - 1;
    uint64_t rows = hash->offsets[last] + hash->sizes[last];
    if (table && table->dims[1] > rows && table->dims[1] <= mr_round_up(rows, TABLE_PADDING))
        rows = table->dims[1];
    if (rows > UINT32_MAX)
        b->status =
            mr_fail(b->error, MORAINE_ERROR_UNSUPPORTED,
                    "%s: tensor %s needs %" PRIu64 " rows, and Moraine supports %u: use another release",
                    mr_gguf_path(b->gguf), name, rows, UINT32_MAX);
    return matrix(b, name, (extent){b->dims->ngram_width, "embedding_length_per_layer_input"},
                  (extent){(uint32_t)rows, "ple.head_vocab_sizes"});
}

static void bind_ngram(binder *b, mr_ngram_weights *ngram) {
    const extent hidden = hidden_of(b), wide = times(MR_HC_STREAMS, hidden);
    const extent joined = {b->dims->ngram_heads * b->dims->ngram_width, "ple.heads_per_ngram"};
    enter(b, "blk.%u.", b->dims->ngram_layer);
    b->cause = "ple.layers";
    ngram->key = matrix(b, "ple_key.weight", joined, wide);
    ngram->value = matrix(b, "ple_value.weight", joined, hidden);
    if (ngram->table.scale != 0) { /* only these two read its rows */
        ngram->key.scale = mr_matrix_scale(&ngram->key) * ngram->table.scale;
        ngram->value.scale = mr_matrix_scale(&ngram->value) * ngram->table.scale;
        ngram->table.scale = 0;
    }
    ngram->key_norm = streams_norm(b, "ple_norm_key.weight");
    ngram->query_norm = streams_norm(b, "ple_norm_query.weight");
    ngram->conv_norm = streams_norm(b, "ple_norm_conv.weight");
    ngram->conv = decode(b, "ple_conv1d.weight", (extent){MR_CONV_TAPS, "ple.conv_kernel"}, wide);
    b->cause = NULL;
}

/* The blocks after the model's layers are MTP layers, as hparams.c has checked. mr_bind_mtp binds those. */
static bool is_of_mtp_layer(const binder *b, const char *name) {
    return strncmp(name, "blk.", 4) == 0 && strtol(name + 4, NULL, 10) >= (long)b->dims->layers;
}

/* Ollama leaves the checkpoint's vision encoder and MTP layer in the model's file, in layouts of its own. */
static bool is_ollamas_encoder(const char *name) {
    return strncmp(name, "v.", 2) == 0 || strncmp(name, "mm.", 3) == 0;
}

static bool is_ollamas_mtp(const char *name) {
    return strncmp(name, "mtp.", 4) == 0;
}

static bool is_spare_in_model(const binder *b, const char *name) {
    return is_of_mtp_layer(b, name) || is_ollamas_encoder(name) || is_ollamas_mtp(name);
}

static moraine_status note_unused(mr_model *model, bool (*is_part)(const char *name), const char *what,
                                  const char *remedy, moraine_error *error) {
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(model->gguf, &count);
    for (size_t i = 0; i < count; i++)
        if (is_part(tensors[i].name))
            return mr_model_add_notice(model, error,
                                       "%s holds %s in Ollama's layout (%s and so on), which is not used: %s",
                                       mr_gguf_path(model->gguf), what, tensors[i].name, remedy);
    return MORAINE_OK;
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
                                "%s: tensor %s has no place in this architecture as Moraine knows it: use "
                                "another release",
                                b->tensors[i].file->path, b->tensors[i].name);
    free(b->bound);
    return b->status;
}

moraine_status mr_bind_weights(mr_model *model, moraine_error *error) {
    mr_weights *weights = &model->weights;
    const mr_dims *dims = &weights->dims;
    binder b = {.gguf = model->gguf, .dims = dims, .storage = &model->storage, .error = error};
    MR_TRY(start(&b));
    if (dims->ngram_heads)
        weights->ngram.table = bind_table(&b, &model->hash);
    const extent tokens = {dims->vocabulary, "tokenizer.ggml.tokens"};
    weights->output = weights->embedding = stack(&b, "token_embd.weight", hidden_of(&b), tokens, FIXED(1));
    if (find(&b, "output.weight"))
        weights->output = matrix(&b, "output.weight", hidden_of(&b), tokens);
    enter(&b, "%s", mr_arch_describe(dims->arch)->output_hc);
    bind_hc(&b, &weights->output_hc, false);
    if (dims->ngram_heads)
        bind_ngram(&b, &weights->ngram);
    for (uint32_t i = 0; i < dims->layers; i++)
        bind_layer(&b, i, &weights->layers[i]);
    MR_TRY(finish(&b, is_spare_in_model));
    MR_TRY(note_unused(model, is_ollamas_encoder, "a vision encoder", "images need an mmproj file (--mmproj)",
                       error));
    return note_unused(model, is_ollamas_mtp, "an MTP layer", "its drafts need an mtp-*.gguf file (--mtp)",
                       error);
}

/* ---- The MTP layer ---- */

/* The layer's indexer, since it attends densely, and what it takes from the model instead: the embedding, the
 * head and the final norm. If the file is a whole model, that model's tensors too. */
static bool is_spare_in_mtp(const binder *b, const char *name) {
    static const char *const copies[] = {"token_embd.weight",  "output.weight",      "output.scale",
                                         "output.input_scale", "output_norm.weight", "output_hc_"};
    char layer[32];
    snprintf(layer, sizeof layer, "blk.%u.", b->dims->layers);
    if (mr_text_starts(mr_text_of(name), mr_text_of(layer)))
        return strstr(name, ".indexer.") || strstr(name, ".nextn.embed_tokens.") ||
               strstr(name, ".nextn.shared_head_head.");
    for (size_t i = 0; i < MR_COUNT(copies); i++)
        if (mr_text_starts(mr_text_of(name), mr_text_of(copies[i])))
            return true;
    return mr_hparams_has_layers(b->gguf, b->dims->arch) && !is_of_mtp_layer(b, name);
}

/* The layer uses the model's embedding and head. Copies of them show which vocabulary it was made for. */
static moraine_status check_vocabulary(const mr_gguf *gguf, uint32_t vocabulary, moraine_error *error) {
    const mr_tensor *embedding = mr_gguf_tensor(gguf, "token_embd.weight");
    const mr_tensor *head = mr_gguf_tensor(gguf, "output.weight");
    if (embedding && embedding->dims[1] != vocabulary)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is the MTP layer of another model: it has %" PRIu64
                       " tokens, not %u. Use one that was published for this model",
                       mr_gguf_path(gguf), embedding->dims[1], vocabulary);
    if (head && head->dims[1] < vocabulary)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is an MTP layer with a cut-down head (%" PRIu64
                       " of %u tokens): use one with the whole head, or with none",
                       mr_gguf_path(gguf), head->dims[1], vocabulary);
    return MORAINE_OK;
}

/* Older files have other names for the MTP layer's last hyper-connection or its norm. Beside a whole model,
 * output_hc is that model's. With one stream, a layer without a norm of its own takes the model's, as in
 * llama.cpp. */
static void bind_mtp_output_hc(binder *b, const mr_model *model, mr_hc *hc) {
    uint32_t layer = b->dims->layers;
    enter(b, "blk.%u.nextn.", layer);
    const char *norm = "shared_head_norm.weight";
    if (!mr_has_hc(b->dims)) {
        hc->norm = find(b, norm) ? streams_norm(b, norm) : model->weights.output_hc.norm;
        return;
    }
    const float *renamed = find(b, norm) ? streams_norm(b, norm) : NULL;
    enter(b, "blk.%u.nextn.hc_head_", layer);
    if (!find(b, "down.weight") && mr_gguf_tensor(b->gguf, "output_hc_down.weight") &&
        !mr_hparams_has_layers(b->gguf, b->dims->arch))
        enter(b, "output_hc_");
    if (renamed && !find(b, "norm.weight")) {
        hc->norm = renamed;
        bind_hc_matrices(b, hc, false);
    } else {
        bind_hc(b, hc, false);
    }
}

moraine_status mr_bind_mtp(const mr_model *model, const mr_gguf *gguf, mr_mtp *mtp, moraine_error *error) {
    mr_dims own = model->weights.dims;
    own.experts = mtp->experts;
    const mr_dims *dims = &own;
    binder b = {.gguf = gguf,
                .dims = dims,
                .storage = &mtp->storage,
                .cause = "nextn_predict_layers",
                .error = error};
    MR_TRY(check_vocabulary(gguf, dims->vocabulary, error));
    MR_TRY(start(&b));
    enter(&b, "blk.%u.nextn.", dims->layers);
    mtp->weights.embedding_norm = vector(&b, "enorm.weight", hidden_of(&b));
    mtp->weights.streams_norm = streams_norm(&b, "hnorm.weight");
    mtp->weights.eh_proj = matrix(&b, "eh_proj.weight", times(2, hidden_of(&b)), hidden_of(&b));
    bind_mtp_output_hc(&b, model, &mtp->weights.output_hc);
    mtp->layer = (mr_layer){.attends = true, .kind_index = dims->attention_layers};
    bind_layer(&b, dims->layers, &mtp->layer);
    return finish(&b, is_spare_in_mtp);
}

/* ---- The vision encoder ---- */

static mr_affine affine(binder *b, extent cols, extent rows) {
    const mr_matrix weights = matrix(b, "weight", cols, rows);
    return (mr_affine){weights, vector(b, "bias", rows)};
}

static mr_layer_norm layer_norm(binder *b, extent hidden) {
    const float *scale = vector(b, "weight", hidden);
    return (mr_layer_norm){scale, vector(b, "bias", hidden)};
}

static extent vision_hidden(const mr_vision *v) {
    return (extent){v->hidden_size, "clip.vision.embedding_length"};
}

static void bind_vision_layer(binder *b, const mr_vision *v, uint32_t index, mr_vision_layer *layer) {
    const extent hidden = vision_hidden(v), mlp = {v->mlp_size, "clip.vision.feed_forward_length"};
    enter(b, "v.blk.%u.ln1.", index);
    layer->attention_norm = layer_norm(b, hidden);
    enter(b, "v.blk.%u.attn_qkv.", index);
    layer->qkv = affine(b, hidden, times(3, hidden));
    enter(b, "v.blk.%u.attn_out.", index);
    layer->out = affine(b, hidden, hidden);
    enter(b, "v.blk.%u.ln2.", index);
    layer->mlp_norm = layer_norm(b, hidden);
    enter(b, "v.blk.%u.ffn_up.", index);
    layer->up = affine(b, hidden, mlp);
    enter(b, "v.blk.%u.ffn_down.", index);
    layer->down = affine(b, mlp, hidden);
}

/* The file has a kernel for each of a video's two frames, and a picture is both. */
static mr_affine bind_patch(binder *b, extent hidden) {
    const extent side = {MR_PATCH_SIDE, "clip.vision.patch_size"}, dims[] = {side, side, FIXED(3), hidden};
    enter(b, "v.patch_embd.");
    float *sum = decode_tensor(b, claim(b, "weight", dims));
    const float *second = decode_tensor(b, claim(b, "weight.1", dims));
    for (size_t i = 0; sum && second && i < (size_t)MR_PATCH_VALUES * hidden.size; i++)
        sum[i] += second[i];
    return (mr_affine){{.data = (const uint8_t *)sum,
                        .type = MR_F32,
                        .rows = hidden.size,
                        .cols = MR_PATCH_VALUES,
                        .row_bytes = MR_PATCH_VALUES * sizeof *sum},
                       vector(b, "bias", hidden)};
}

moraine_status mr_bind_vision(mr_mmproj *mmproj, moraine_error *error) {
    mr_vision *v = &mmproj->vision;
    const extent hidden = vision_hidden(v), merged = times(MR_TOKEN_PATCHES, hidden);
    binder b = {.gguf = mmproj->gguf, .storage = &mmproj->storage, .unscaled = true, .error = error};
    MR_TRY(start(&b));
    v->positions = decode(&b, "v.position_embd.weight", hidden,
                          (extent){v->table_side * v->table_side, "clip.vision.image_size"});
    v->patch = bind_patch(&b, hidden);
    for (uint32_t i = 0; i < v->layer_count; i++)
        bind_vision_layer(&b, v, i, &v->layers[i]);
    enter(&b, "v.post_ln.");
    v->merge_norm = layer_norm(&b, hidden);
    enter(&b, "mm.0.");
    v->merge_in = affine(&b, merged, merged);
    enter(&b, "mm.%d.", mr_gguf_tensor(b.gguf, "mm.1.weight") ? 1 : 2); /* converters may count the GELU */
    v->merge_out = affine(&b, merged, (extent){v->output_size, "clip.vision.projection_dim"});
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
