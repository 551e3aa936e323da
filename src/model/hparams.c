/* The table of architectures, and the reading and checking of a GGUF's hyperparameters. A new architecture
 * starts as a row of that table. */
#include "model/hparams.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* The full name of a key of `gguf`, until the end of the statement. */
#define KEY(name) mr_hparams_key(gguf, name).text
#define OTHER_MTP ": use an mtp-*.gguf file that was published for this model"
#define OTHER_RELEASE ": use a release of Qwen3.8-Flash-Next, Qwen3.6 or Qwen3.5"

/* Far above any real model: these keep products of sizes within 32 bits, and bound what is allocated. */
enum {
    MAX_LAYERS = 256,
    MAX_WIDTH = 1 << 15,
    MAX_HEADS = 256,
    MAX_TOKENS = 1 << 24, /* in the context and in the vocabulary */
};

enum { SOFTMAX_GATING = 1, DEFAULT_IMAGE_TOKEN = 248056, DEFAULT_INTERVAL = 4 };

/* ---- Architectures ---- */

/* The kernels cover two residual designs: MR_HC_STREAMS streams with hyper-connections, and one stream with
 * plain norms. The n-gram table needs the first. */
// clang-format off
static const mr_arch_traits architectures[] = {
    /*                     name         hc_count       delta_gate             indexer n-gram experts */
    [MR_ARCH_QWEN4EXP]  = {"qwen4exp",  MR_HC_STREAMS, MR_DELTA_GATE_SIGMOID, true,   true,  true,
                           "hc_attn_", "hc_ffn_", "output_hc_"},
    [MR_ARCH_QWEN35MOE] = {"qwen35moe", 1,             MR_DELTA_GATE_SILU,    false,  false, true,
                           "attn_", "post_attention_", "output_"},
    [MR_ARCH_QWEN35]    = {"qwen35",    1,             MR_DELTA_GATE_SILU,    false,  false, false,
                           "attn_", "post_attention_", "output_"},
};
// clang-format on

const mr_arch_traits *mr_arch_describe(mr_arch arch) {
    return &architectures[arch];
}

bool mr_arch_find(mr_text name, mr_arch *arch) {
    for (size_t i = 0; i < MR_COUNT(architectures); i++) {
        if (mr_text_is(name, architectures[i].name)) {
            *arch = (mr_arch)i;
            return true;
        }
    }
    return false;
}

static moraine_status refuse_architecture(const mr_gguf *gguf, mr_text name, moraine_error *error) {
    char known[128] = "";
    for (size_t i = 0, last = MR_COUNT(architectures) - 1; i <= last; i++) {
        const size_t used = strlen(known);
        const char *separator = i == last ? " and " : ", ";
        snprintf(known + used, sizeof known - used, "%s%s", i ? separator : "", architectures[i].name);
    }
    return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                   "%s has the architecture \"%.*s\", and Moraine runs only %s" OTHER_RELEASE,
                   mr_gguf_path(gguf), (int)MR_MIN(name.length, 64), name.data, known);
}

bool mr_hparams_has_layers(const mr_gguf *gguf, mr_arch arch) {
    char first[MR_TENSOR_NAME];
    snprintf(first, sizeof first, "blk.0.%snorm.weight", architectures[arch].attention_hc);
    return mr_gguf_tensor(gguf, first);
}

/* ---- Keys ---- */

static mr_text architecture_of(const mr_gguf *gguf) {
    mr_text name = mr_text_of("");
    mr_gguf_get_text(gguf, "general.architecture", &name, NULL);
    return name;
}

mr_key_name mr_hparams_key(const mr_gguf *gguf, const char *name) {
    mr_text architecture = architecture_of(gguf);
    mr_key_name key;
    snprintf(key.text, sizeof key.text, "%.*s.%s", (int)architecture.length, architecture.data, name);
    return key;
}

static moraine_status check_range(const mr_gguf *gguf, const char *key, int64_t value, int64_t min,
                                  int64_t max, moraine_error *error) {
    if (value >= min && value <= max)
        return MORAINE_OK;
    if (min == max)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s is %" PRId64 ", and Moraine supports only %" PRId64 OTHER_RELEASE,
                       mr_gguf_path(gguf), key, value, min);
    return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                   "%s: %s is %" PRId64 ", and Moraine supports %" PRId64 " to %" PRId64 OTHER_RELEASE,
                   mr_gguf_path(gguf), key, value, min, max);
}

static moraine_status get_list(const mr_gguf *gguf, const char *key, uint32_t shortest, uint32_t longest,
                               mr_gguf_integers *list, moraine_error *error) {
    char length[128];
    snprintf(length, sizeof length, "the length of %s", key);
    MR_TRY(mr_gguf_get_integers(gguf, key, list, error));
    return check_range(gguf, length, list->count, shortest, longest, error);
}

static moraine_status get_common(const mr_gguf *gguf, const char *key, bool skips_zeros, uint32_t min,
                                 uint32_t max, uint32_t *size, moraine_error *error) {
    mr_gguf_integers list;
    MR_TRY(get_list(gguf, key, 1, MAX_LAYERS, &list, error));
    int64_t value = mr_gguf_integer_at(&list, 0);
    for (uint32_t i = 1; i < list.count; i++) {
        const int64_t next = mr_gguf_integer_at(&list, i);
        if (skips_zeros && (value == 0 || next == 0))
            value |= next;
        else if (next != value)
            return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                           "%s: %s lists both %" PRId64 " and %" PRId64
                           ", and Moraine supports only one value" OTHER_RELEASE,
                           mr_gguf_path(gguf), key, value, next);
    }
    MR_TRY(check_range(gguf, key, value, min, max, error));
    *size = (uint32_t)value;
    return MORAINE_OK;
}

/* A scalar, or a list with the same value for every layer. */
static moraine_status get_size(const mr_gguf *gguf, const char *key, uint32_t min, uint32_t max,
                               uint32_t *size, moraine_error *error) {
    return get_common(gguf, key, false, min, max, size, error);
}

/* The same, but a list may have 0 for the layers that lack the part, as Ollama's head_count_kv does. */
static moraine_status get_count(const mr_gguf *gguf, const char *key, uint32_t min, uint32_t max,
                                uint32_t *count, moraine_error *error) {
    return get_common(gguf, key, true, min, max, count, error);
}

static moraine_status get_positive(const mr_gguf *gguf, const char *key, float *value, moraine_error *error) {
    MR_TRY(mr_gguf_get_float(gguf, key, value, error));
    if (*value <= 0)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: %s is %g, but must be positive" OTHER_RELEASE,
                       mr_gguf_path(gguf), key, *value);
    return MORAINE_OK;
}

static moraine_status check_multiple(const mr_gguf *gguf, const char *key, uint32_t value, uint32_t step,
                                     moraine_error *error) {
    if (value % step != 0)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: %s is %u, but must be a multiple of %u" OTHER_RELEASE, mr_gguf_path(gguf), key,
                       value, step);
    return MORAINE_OK;
}

/* Tells a main model from the other files that are published beside it. */
static moraine_status read_kind(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    const char *path = mr_gguf_path(gguf);
    mr_text name = {0};
    mr_gguf_get_text(gguf, "general.type", &name, NULL);
    if (mr_text_is(name, "adapter") || mr_text_is(name, "imatrix"))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is not a model: its general.type is %.*s. Give the main model's file", path,
                       (int)name.length, name.data);
    MR_TRY(mr_gguf_get_text(gguf, "general.architecture", &name, error));
    if (mr_text_is(name, "clip"))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is a vision encoder (mmproj), not a language model: give the main model's file",
                       path);
    if (!mr_arch_find(name, &dims->arch))
        return refuse_architecture(gguf, name, error);
    dims->hc_count = architectures[dims->arch].hc_count;
    dims->delta_gate = architectures[dims->arch].delta_gate;
    if (mr_gguf_has(gguf, KEY("nextn_predict_layers")) && !mr_hparams_has_layers(gguf, dims->arch))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s holds only an MTP layer, not a whole model: give the main model's file", path);
    return MORAINE_OK;
}

/* The values that the kernels are built for. An MTP layer's file need not repeat them. */
static moraine_status check_constants(const mr_gguf *gguf, const mr_dims *dims, bool required,
                                      moraine_error *error) {
    const mr_arch_traits *traits = &architectures[dims->arch];
    const struct {
        const char *key;
        uint32_t value;
        bool needed; /* else it is checked if present */
    } constants[] = {
        {"hyper_connection.count", MR_HC_STREAMS, mr_has_hc(dims)},
        {"attention.key_length", MR_HEAD, true},
        {"attention.value_length", MR_HEAD, true},
        {"attention.indexer.key_length", MR_INDEX_HEAD, traits->has_indexer},
        {"rope.dimension_count", MR_ROPE, true},
        {"ssm.state_size", MR_DELTA_HEAD, true},
        {"ssm.conv_kernel", MR_CONV_TAPS, true},
        {"ple.conv_kernel", MR_CONV_TAPS, traits->has_ngram_table},
        {"ple.ngram_size", MR_NGRAM, traits->has_ngram_table},
        {"expert_gating_func", SOFTMAX_GATING, false},
        {"expert_weights_norm", true, false},
        {"attention.causal", true, false},
        {"norm_top_k_prob", true, false}, /* these two are Ollama's */
        {"ssm.v_head_reordered", true, false},
    };
    for (size_t i = 0; i < MR_COUNT(constants); i++) {
        uint32_t value = constants[i].value;
        if ((constants[i].needed && required) || mr_gguf_has(gguf, KEY(constants[i].key)))
            MR_TRY(get_size(gguf, KEY(constants[i].key), value, value, &value, error));
    }
    return MORAINE_OK;
}

/* In llama.cpp a factor of 0 means that none is given. */
static moraine_status check_factor(const mr_gguf *gguf, const char *key, float usual, moraine_error *error) {
    return mr_gguf_expect(gguf, key, 0, NULL) == MORAINE_OK ? MORAINE_OK
                                                            : mr_gguf_expect(gguf, key, usual, error);
}

/* Without a type, llama.cpp scales linearly by the factor. yarn.c reads YaRN's keys. */
static moraine_status check_rope_scaling(const mr_gguf *gguf, moraine_error *error) {
    mr_text type = mr_text_of("linear");
    if (mr_gguf_has(gguf, KEY("rope.scaling.type")))
        MR_TRY(mr_gguf_get_text(gguf, KEY("rope.scaling.type"), &type, error));
    if (mr_text_is(type, "none") || mr_text_is(type, "yarn"))
        return MORAINE_OK;
    if (!mr_text_is(type, "linear"))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s is \"%.*s\": use a release with YaRN or unscaled RoPE", mr_gguf_path(gguf),
                       KEY("rope.scaling.type"), (int)MR_MIN(type.length, 64), type.data);
    MR_TRY(check_factor(gguf, KEY("rope.scaling.factor"), 1, error));
    return check_factor(gguf, KEY("rope.scale_linear"), 1, error);
}

/* GGUF's keys that change the arithmetic but no tensor's shape, at the values with which they change nothing.
 */
static moraine_status check_arithmetic(const mr_gguf *gguf, moraine_error *error) {
    static const struct {
        const char *key;
        float usual;
    } factors[] = {
        {"attention.scale", 1.0F / 16}, /* 1 / sqrt(MR_HEAD) */
        {"attention.value_scale", 1},   {"attention.sliding_window", 0},
        {"attention.clamp_kqv", 0},     {"attention.max_alibi_bias", 0},
        {"attn_logit_softcapping", 0},  {"router_logit_softcapping", 0},
        {"final_logit_softcapping", 0}, {"embedding_scale", 1},
        {"residual_scale", 1},          {"logit_scale", 1},
        {"expert_weights_scale", 1},    {"expert_group_count", 1},
        {"expert_shared_count", 1},     {"swiglu_clamp_exp", 0},
        {"swiglu_clamp_shexp", 0},      {"rope.scaling.attn_factor", 1},
    };
    _Static_assert(MR_HEAD == 16 * 16, "attention.scale");
    for (size_t i = 0; i < MR_COUNT(factors); i++)
        MR_TRY(check_factor(gguf, KEY(factors[i].key), factors[i].usual, error));
    if (mr_gguf_has(gguf, "prism.hadamard.version"))
        return mr_fail(
            error, MORAINE_ERROR_UNSUPPORTED,
            "%s has the key prism.hadamard.version, so its weights need a Hadamard transform, which "
            "Moraine lacks: use another release",
            mr_gguf_path(gguf));
    return check_rope_scaling(gguf, error);
}

moraine_status mr_hparams_check_pictures(const mr_gguf *gguf, moraine_error *error) {
    /* M-RoPE's angles for time, rows, columns and nothing. */
    static const int64_t sections[] = {11, 11, 10, 0};
    mr_text order = mr_text_of("tyxz");
    if (mr_gguf_has(gguf, KEY("rope.section_order")))
        MR_TRY(mr_gguf_get_text(gguf, KEY("rope.section_order"), &order, error));
    if (!mr_text_is(order, "tyxz"))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s is \"%.*s\", and images need tyxz" OTHER_RELEASE, mr_gguf_path(gguf),
                       KEY("rope.section_order"), (int)MR_MIN(order.length, 64), order.data);
    const mr_key_name key = mr_hparams_key(gguf, "rope.dimension_sections");
    if (!mr_gguf_has(gguf, key.text))
        return MORAINE_OK;
    mr_gguf_integers list;
    MR_TRY(get_list(gguf, key.text, 3, MR_COUNT(sections), &list, error));
    for (uint32_t i = 0; i < list.count; i++)
        if (mr_gguf_integer_at(&list, i) != sections[i])
            return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                           "%s: %s has %" PRId64 ", and images need 11, 11, 10, 0" OTHER_RELEASE,
                           mr_gguf_path(gguf), key.text, mr_gguf_integer_at(&list, i));
    return MORAINE_OK;
}

static moraine_status read_sizes(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    uint32_t blocks, mtp_layers = 0;
    MR_TRY(get_size(gguf, KEY("block_count"), 1, MAX_LAYERS, &blocks, error));
    if (mr_gguf_has(gguf, KEY("nextn_predict_layers")))
        MR_TRY(get_size(gguf, KEY("nextn_predict_layers"), 0, blocks - 1, &mtp_layers, error));
    dims->layers = blocks - mtp_layers;
    MR_TRY(get_size(gguf, KEY("embedding_length"), 1, MAX_WIDTH, &dims->hidden_size, error));
    MR_TRY(get_size(gguf, KEY("context_length"), 1, MAX_TOKENS, &dims->context, error));
    MR_TRY(get_positive(gguf, KEY("attention.layer_norm_rms_epsilon"), &dims->epsilon, error));
    MR_TRY(get_positive(gguf, KEY("rope.freq_base"), &dims->rope_base, error));

    /* No key gives the vocabulary's size. The embedding is checked against this one. */
    mr_gguf_texts tokens;
    MR_TRY(mr_gguf_get_texts(gguf, "tokenizer.ggml.tokens", &tokens, error));
    dims->vocabulary = tokens.count;
    return check_range(gguf, "the length of tokenizer.ggml.tokens", tokens.count, 1, MAX_TOKENS, error);
}

static moraine_status read_attention(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    MR_TRY(get_count(gguf, KEY("attention.head_count"), 1, MAX_HEADS, &dims->heads, error));
    MR_TRY(get_count(gguf, KEY("attention.head_count_kv"), 1, dims->heads, &dims->kv_heads, error));
    MR_TRY(check_multiple(gguf, KEY("attention.head_count"), dims->heads, dims->kv_heads, error));
    return check_range(gguf, "the number of query heads per KV head", dims->heads / dims->kv_heads, 1,
                       MR_MAX_HEAD_GROUP, error);
}

static moraine_status read_indexer(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    uint32_t budget;
    MR_TRY(get_size(gguf, KEY("attention.indexer.head_count"), 1, MR_MAX_INDEX_HEADS, &dims->index_heads,
                    error));
    MR_TRY(get_size(gguf, KEY("attention.indexer.top_k"), MR_INDEX_BLOCK, MAX_TOKENS, &budget, error));
    dims->index_blocks = budget / MR_INDEX_BLOCK;
    return check_multiple(gguf, KEY("attention.indexer.top_k"), budget, MR_INDEX_BLOCK, error);
}

static moraine_status read_delta(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    MR_TRY(get_size(gguf, KEY("ssm.group_count"), 1, MAX_HEADS, &dims->key_heads, error));
    MR_TRY(get_size(gguf, KEY("ssm.time_step_rank"), 1, MAX_HEADS, &dims->value_heads, error));
    MR_TRY(check_multiple(gguf, KEY("ssm.time_step_rank"), dims->value_heads, dims->key_heads, error));
    uint32_t inner = dims->value_heads * MR_DELTA_HEAD;
    return get_size(gguf, KEY("ssm.inner_size"), inner, inner, &inner, error);
}

static moraine_status read_experts(const mr_gguf *gguf, mr_dims *dims, moraine_error *error) {
    if (!architectures[dims->arch].has_experts)
        return get_size(gguf, KEY("feed_forward_length"), 1, MAX_WIDTH, &dims->shared_width, error);
    MR_TRY(get_size(gguf, KEY("expert_count"), 1, MR_MAX_EXPERTS, &dims->experts, error));
    uint32_t max_used = MR_MIN(dims->experts, (uint32_t)MR_MAX_USED);
    MR_TRY(get_size(gguf, KEY("expert_used_count"), 1, max_used, &dims->experts_used, error));
    MR_TRY(get_size(gguf, KEY("expert_feed_forward_length"), 1, MAX_WIDTH, &dims->expert_width, error));
    return get_size(gguf, KEY("expert_shared_feed_forward_length"), 1, MAX_WIDTH, &dims->shared_width, error);
}

static moraine_status get_numbers(const mr_gguf *gguf, const char *key, uint32_t count, int64_t min,
                                  int64_t max, uint64_t *numbers, moraine_error *error) {
    mr_gguf_integers list;
    MR_TRY(get_list(gguf, key, count, count, &list, error));
    for (uint32_t i = 0; i < count; i++) {
        int64_t value = mr_gguf_integer_at(&list, i);
        MR_TRY(check_range(gguf, key, value, min, max, error));
        numbers[i] = (uint64_t)value;
    }
    return MORAINE_OK;
}

static moraine_status read_ngram(const mr_gguf *gguf, mr_dims *dims, mr_ngram_hash *hash,
                                 moraine_error *error) {
    enum { ORDERS = MR_NGRAM - 1 }; /* a single token has no heads */
    uint32_t heads, end, image = DEFAULT_IMAGE_TOKEN;
    MR_TRY(get_size(gguf, KEY("ple.layers"), 0, dims->layers - 1, &dims->ngram_layer, error));
    MR_TRY(get_size(gguf, KEY("embedding_length_per_layer_input"), 1, MAX_WIDTH, &dims->ngram_width, error));
    MR_TRY(get_size(gguf, KEY("ple.heads_per_ngram"), 1, MR_MAX_NGRAM_HEADS / ORDERS, &heads, error));
    MR_TRY(get_size(gguf, KEY("ple.eos_token_id"), 0, dims->vocabulary - 1, &end, error));
    if (mr_gguf_has(gguf, KEY("ple.image_token_id")))
        MR_TRY(get_size(gguf, KEY("ple.image_token_id"), 0, MAX_TOKENS, &image, error));
    dims->ngram_heads = heads * ORDERS;
    hash->end_token = (moraine_token)end;
    hash->image_token = (moraine_token)image;
    MR_TRY(get_numbers(gguf, KEY("ple.layer_multipliers"), MR_NGRAM, INT64_MIN, INT64_MAX, hash->multipliers,
                       error));
    MR_TRY(
        get_numbers(gguf, KEY("ple.head_offsets"), dims->ngram_heads, 0, UINT32_MAX, hash->offsets, error));
    MR_TRY(
        get_numbers(gguf, KEY("ple.head_vocab_sizes"), dims->ngram_heads, 1, UINT32_MAX, hash->sizes, error));
    for (uint64_t head = 0, rows = 0; head < dims->ngram_heads; rows += hash->sizes[head++])
        if (hash->offsets[head] != rows)
            return mr_fail(error, MORAINE_ERROR_FORMAT,
                           "%s: %s starts head %" PRIu64 " at row %" PRIu64
                           ", but by %s the heads before it have %" PRIu64 " rows. " MR_GGUF_USE_ANOTHER,
                           mr_gguf_path(gguf), KEY("ple.head_offsets"), head, hash->offsets[head],
                           KEY("ple.head_vocab_sizes"), rows);
    return MORAINE_OK;
}

/* A scalar for all layers, or a list that may go on into the MTP layers. */
static moraine_status get_for_layer(const mr_gguf *gguf, const char *key, const mr_dims *dims, uint32_t layer,
                                    int64_t *value, moraine_error *error) {
    mr_gguf_integers list;
    MR_TRY(mr_gguf_get_integers(gguf, key, &list, error));
    if (list.count != 1)
        MR_TRY(get_list(gguf, key, dims->layers, MAX_LAYERS, &list, error));
    *value = mr_gguf_integer_at(&list, list.count == 1 ? 0 : layer);
    return MORAINE_OK;
}

#define RECURRENT_LAYERS "attention.recurrent_layers"
#define KV_HEADS "attention.head_count_kv"
#define INTERVAL "full_attention_interval"

/* The key that says which layers attend. */
static const char *layer_kind_key(const mr_gguf *gguf) {
    if (mr_gguf_has(gguf, KEY(RECURRENT_LAYERS)))
        return RECURRENT_LAYERS;
    mr_gguf_integers heads = {0};
    mr_gguf_get_integers(gguf, KEY(KV_HEADS), &heads, NULL);
    for (uint32_t i = 0; i < heads.count; i++)
        if (mr_gguf_integer_at(&heads, i) == 0)
            return KV_HEADS;
    return INTERVAL;
}

static moraine_status read_layer_kind(const mr_gguf *gguf, mr_dims *dims, uint32_t index, mr_layer *layer,
                                      moraine_error *error) {
    const char *key = layer_kind_key(gguf);
    if (strcmp(key, INTERVAL) != 0) {
        int64_t value;
        MR_TRY(get_for_layer(gguf, KEY(key), dims, index, &value, error));
        layer->attends = strcmp(key, KV_HEADS) == 0 ? value != 0 : value == 0;
    } else {
        uint32_t interval = DEFAULT_INTERVAL;
        if (mr_gguf_has(gguf, KEY(INTERVAL)))
            MR_TRY(get_size(gguf, KEY(INTERVAL), 1, MAX_LAYERS, &interval, error));
        layer->attends = (index + 1) % interval == 0;
    }
    layer->kind_index = layer->attends ? dims->attention_layers++ : dims->delta_layers++;
    if (!layer->attends || !dims->index_heads || !mr_gguf_has(gguf, KEY("attention.compress_ratios")))
        return MORAINE_OK;

    int64_t ratio;
    MR_TRY(get_for_layer(gguf, KEY("attention.compress_ratios"), dims, index, &ratio, error));
    if (ratio != 0 && ratio != MR_INDEX_BLOCK)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s is %" PRId64 " in layer %u, and Moraine supports only 0 and %d" OTHER_RELEASE,
                       mr_gguf_path(gguf), KEY("attention.compress_ratios"), ratio, index, MR_INDEX_BLOCK);
    layer->attention.sparse = ratio != 0;
    return MORAINE_OK;
}

/* ---- Keys against tensors ----
 * These are the keys that say which tensors there are. bind.c checks those that give their shapes. */

/* The N of a name that starts with `prefix` and then N; else -1. */
static int64_t block_of(const char *name, const char *prefix) {
    const size_t length = strlen(prefix);
    if (strncmp(name, prefix, length) != 0 || name[length] < '0' || name[length] > '9')
        return -1;
    const unsigned long long number = strtoull(name + length, NULL, 10);
    return (int64_t)MR_MIN(number, INT32_MAX);
}

uint32_t mr_hparams_count_blocks(const mr_gguf *gguf, const char *prefix) {
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    int64_t last = -1;
    for (size_t i = 0; i < count; i++)
        last = MR_MAX(last, block_of(tensors[i].name, prefix));
    return (uint32_t)(last + 1);
}

static bool has_tensor(const mr_gguf *gguf, uint32_t layer, const char *role) {
    char name[MR_TENSOR_NAME];
    snprintf(name, sizeof name, "blk.%u.%s", layer, role);
    return mr_gguf_tensor(gguf, name);
}

/* An MTP layer is known by its nextn tensors. A file may lack the MTP layers that its keys count. */
static moraine_status check_blocks(const mr_gguf *gguf, const mr_dims *dims, moraine_error *error) {
    const uint32_t stored = mr_hparams_count_blocks(gguf, "blk.");
    uint32_t layers = stored, blocks;
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    for (size_t i = 0; i < count; i++) {
        const int64_t block = block_of(tensors[i].name, "blk.");
        if (block >= 0 && block < layers && strstr(tensors[i].name, ".nextn."))
            layers = (uint32_t)block;
    }
    MR_TRY(get_size(gguf, KEY("block_count"), 1, MAX_LAYERS, &blocks, error));
    if (layers == dims->layers && stored <= blocks)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_FORMAT,
                   "%s: %s is %u and %s is %u, but the file has the tensors of %u layers and %u MTP layers. "
                   "Correct the keys, as with llama.cpp's gguf-set-metadata, or use another release",
                   mr_gguf_path(gguf), KEY("block_count"), blocks, KEY("nextn_predict_layers"),
                   blocks - dims->layers, layers, stored - layers);
}

static moraine_status check_layer_kind(const mr_gguf *gguf, uint32_t index, const mr_layer *layer,
                                       moraine_error *error) {
    const char *own = layer->attends ? "attn_output.weight" : "ssm_out.weight";
    const char *other = layer->attends ? "ssm_out.weight" : "attn_output.weight";
    if (has_tensor(gguf, index, own) || !has_tensor(gguf, index, other))
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_FORMAT,
                   "%s: by %s layer %u is %s, but it has the tensor blk.%u.%s. " MR_GGUF_USE_ANOTHER,
                   mr_gguf_path(gguf), KEY(layer_kind_key(gguf)), index,
                   layer->attends ? "an attention layer" : "recurrent", index, other);
}

/* Beside some versions of transformers, the converter wrote ratios of 0 and kept the indexer. Such a layer
 * was trained to attend sparsely, and the architecture has only one size of block. */
static moraine_status follow_indexers(mr_model *model, moraine_error *error) {
    const mr_gguf *gguf = model->gguf;
    for (uint32_t i = 0; i < model->weights.dims.layers; i++) {
        mr_layer *layer = &model->weights.layers[i];
        if (layer->attends && !layer->attention.sparse && has_tensor(gguf, i, "indexer.q_proj.weight"))
            layer->attention.sparse = model->ratios_corrected = true;
    }
    if (!model->ratios_corrected)
        return MORAINE_OK;
    return mr_model_add_notice(
        model, error,
        "%s: %s gives no ratio for layers that have an indexer; they attend sparsely with "
        "the architecture's ratio, %d",
        mr_gguf_path(gguf), KEY("attention.compress_ratios"), MR_INDEX_BLOCK);
}

moraine_status mr_hparams_read(mr_model *model, moraine_error *error) {
    const mr_gguf *gguf = model->gguf;
    mr_dims *dims = &model->weights.dims;
    MR_TRY(read_kind(gguf, dims, error));
    MR_TRY(check_constants(gguf, dims, true, error));
    MR_TRY(check_arithmetic(gguf, error));
    MR_TRY(read_sizes(gguf, dims, error));
    MR_TRY(read_attention(gguf, dims, error));
    MR_TRY(read_delta(gguf, dims, error));
    MR_TRY(read_experts(gguf, dims, error));
    const mr_arch_traits *traits = &architectures[dims->arch];
    if (mr_has_hc(dims))
        MR_TRY(get_size(gguf, KEY("hyper_connection.low_rank"), 1, MAX_WIDTH, &dims->hc_rank, error));
    if (traits->has_indexer)
        MR_TRY(read_indexer(gguf, dims, error));
    dims->ngram_layer = UINT32_MAX;
    if (traits->has_ngram_table)
        MR_TRY(read_ngram(gguf, dims, &model->hash, error));

    model->weights.layers = calloc(dims->layers + 1, sizeof(mr_layer)); /* an MTP layer may follow */
    if (!model->weights.layers)
        return mr_fail_memory(error, "the model's layers");
    for (uint32_t i = 0; i < dims->layers; i++)
        MR_TRY(read_layer_kind(gguf, dims, i, &model->weights.layers[i], error));
    MR_TRY(check_blocks(gguf, dims, error));
    for (uint32_t i = 0; i < dims->layers; i++)
        MR_TRY(check_layer_kind(gguf, i, &model->weights.layers[i], error));
    return traits->has_indexer ? follow_indexers(model, error) : MORAINE_OK;
}

/* ---- MTP layers ---- */

static moraine_status check_mtp_kind(const mr_gguf *gguf, mr_text architecture, moraine_error *error) {
    const char *path = mr_gguf_path(gguf);
    mr_text name;
    MR_TRY(mr_gguf_get_text(gguf, "general.architecture", &name, error));
    if (mr_text_is(name, "qwen4exp-mtp"))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is an MTP layer in Strata's private format" OTHER_MTP, path);
    if (!mr_text_equal(name, architecture))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s has the architecture \"%.*s\", not %.*s" OTHER_MTP,
                       path, (int)MR_MIN(name.length, 64), name.data, (int)architecture.length,
                       architecture.data);
    uint32_t mtp_layers = 0;
    if (mr_gguf_has(gguf, KEY("nextn_predict_layers")))
        MR_TRY(get_size(gguf, KEY("nextn_predict_layers"), 0, 1, &mtp_layers, error));
    if (mtp_layers == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s holds no MTP layer, by its %s" OTHER_MTP, path,
                       KEY("nextn_predict_layers"));
    return MORAINE_OK;
}

/* The layer is computed with the model's constants and reads the model's tokens. */
static moraine_status check_shared_keys(const mr_gguf *gguf, const mr_dims *dims, moraine_error *error) {
    static const char tokens_key[] = "tokenizer.ggml.tokens";
    const struct {
        const char *key;
        float value;
    } reals[] = {{"attention.layer_norm_rms_epsilon", dims->epsilon}, {"rope.freq_base", dims->rope_base}};
    for (size_t i = 0; i < MR_COUNT(reals); i++) {
        float value = reals[i].value;
        if (mr_gguf_has(gguf, KEY(reals[i].key)))
            MR_TRY(mr_gguf_get_float(gguf, KEY(reals[i].key), &value, error));
        if (value != reals[i].value)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s is the MTP layer of another model: its %s is %g, not %g" OTHER_MTP,
                           mr_gguf_path(gguf), KEY(reals[i].key), value, reals[i].value);
    }
    mr_gguf_texts tokens = {.count = dims->vocabulary};
    if (mr_gguf_has(gguf, tokens_key))
        MR_TRY(mr_gguf_get_texts(gguf, tokens_key, &tokens, error));
    if (tokens.count != dims->vocabulary)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is the MTP layer of another model: its %s has %u tokens, not %u" OTHER_MTP,
                       mr_gguf_path(gguf), tokens_key, tokens.count, dims->vocabulary);
    MR_TRY(check_constants(gguf, dims, false, error));
    return check_arithmetic(gguf, error);
}

moraine_status mr_hparams_check_mtp(const mr_model *model, const mr_gguf *gguf, uint32_t *experts,
                                    moraine_error *error) {
    const mr_dims *dims = &model->weights.dims;
    MR_TRY(check_mtp_kind(gguf, architecture_of(model->gguf), error));
    *experts = 0;
    if (dims->experts)
        MR_TRY(get_size(gguf, KEY("expert_count"), 1, MR_MAX_EXPERTS, experts, error));
    const struct {
        const char *key;
        uint32_t value;
    } sizes[] = {
        {"block_count", dims->layers + 1},
        {"embedding_length", dims->hidden_size},
        {"hyper_connection.low_rank", dims->hc_rank},
        {"attention.head_count", dims->heads},
        {"attention.head_count_kv", dims->kv_heads},
        {"expert_count", MR_MAX(dims->experts, *experts)}, /* the model may be pruned */
        {"expert_used_count", dims->experts_used},
        {"expert_feed_forward_length", dims->expert_width},
        {dims->experts ? "expert_shared_feed_forward_length" : "feed_forward_length", dims->shared_width},
    };
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        uint32_t value = 0;
        if (sizes[i].value) /* else the architecture has no such thing */
            MR_TRY(get_count(gguf, KEY(sizes[i].key), 0, UINT32_MAX, &value, error));
        if (value != sizes[i].value)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s is the MTP layer of another model: its %s is %u, not %u" OTHER_MTP,
                           mr_gguf_path(gguf), KEY(sizes[i].key), value, sizes[i].value);
    }
    return check_shared_keys(gguf, dims, error);
}
