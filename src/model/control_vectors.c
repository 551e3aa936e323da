/* Reads control vectors, sums them by layer, and attaches them to the model's weights. */
#include "model/control_vectors.h"

#include "base/hash.h"
#include "format/gguf.h"
#include "model/hparams.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OTHER_VECTOR ": use a control vector that was made for this model"

/* The files' scaled directions, added up. */
typedef struct sums {
    mr_model *model;
    float *values; /* [layers][hidden_size], then room for one direction */
    bool *given;   /* [layers] */
} sums;

static float *sum_of(const sums *s, uint32_t layer) {
    return s->values + (size_t)layer * s->model->weights.dims.hidden_size;
}

/* A hint as llama.cpp would spell it: transformers' qwen4_exp_text is its qwen4exp. */
typedef struct architecture {
    char name[64];
} architecture;

static architecture architecture_in(mr_text hint) {
    architecture found = {0};
    size_t length = 0;
    for (size_t i = 0; i < hint.length && length + 1 < sizeof found.name; i++)
        if (hint.data[i] != '_')
            found.name[length++] = (char)tolower((unsigned char)hint.data[i]);
    const size_t suffix = strlen("text");
    if (length > suffix && strcmp(found.name + length - suffix, "text") == 0)
        found.name[length - suffix] = 0;
    return found;
}

/* Tools write all sorts of hints, so only those of known architectures are believed. Some of these have the
 * width of ours, such as Gemma 3 4B and Qwen3 4B. */
static bool is_known(mr_text name) {
    static const char *const families[] = {"llama",    "mistral", "mixtral",   "gemma",     "phi",   "qwen2",
                                           "qwen3moe", "qwen3vl", "qwen3next", "deepseek",  "glm",   "gpt",
                                           "granite",  "olmo",    "cohere",    "command-r", "falcon"};
    for (size_t i = 0; i < MR_COUNT(families); i++)
        if (mr_text_starts(name, mr_text_of(families[i])))
            return true;
    return mr_text_is(name, "qwen3") || mr_arch_find(name, &(mr_arch){0});
}

static moraine_status check_kind(mr_model *model, const mr_gguf *gguf, moraine_error *error) {
    static const char hint_key[] = "controlvector.model_hint";
    mr_text name, own;
    MR_TRY(mr_gguf_get_text(gguf, "general.architecture", &name, error));
    if (!mr_text_is(name, "controlvector"))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s has the architecture \"%.*s\", not controlvector" OTHER_VECTOR, mr_gguf_path(gguf),
                       (int)MR_MIN(name.length, 64), name.data);
    if (!mr_gguf_has(gguf, hint_key))
        return MORAINE_OK;
    MR_TRY(mr_gguf_get_text(gguf, hint_key, &name, error));
    MR_TRY(mr_gguf_get_text(model->gguf, "general.architecture", &own, error));
    const architecture hinted = architecture_in(name);
    if (mr_text_is(own, hinted.name))
        return MORAINE_OK;
    if (is_known(mr_text_of(hinted.name)))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s was made for %.*s, not %.*s, by its %s" OTHER_VECTOR, mr_gguf_path(gguf),
                       (int)MR_MIN(name.length, 64), name.data, (int)own.length, own.data, hint_key);
    return mr_model_add_notice(
        model, error, "%s: %s is \"%.*s\", and the model is %.*s; the vector is applied as it is",
        mr_gguf_path(gguf), hint_key, (int)MR_MIN(name.length, 64), name.data, (int)own.length, own.data);
}

/* 0 unless the name is direction.L. */
static uint32_t layer_named(const char *name) {
    static const char prefix[] = "direction.";
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return 0;
    const char *number = name + strlen(prefix);
    const size_t digits = strspn(number, "0123456789");
    return digits <= 6 && !number[digits] ? (uint32_t)strtoul(number, NULL, 10) : 0;
}

static moraine_status add_direction(sums *s, const mr_tensor *tensor, float scale, moraine_error *error) {
    const mr_dims *dims = &s->model->weights.dims;
    const uint32_t layer = layer_named(tensor->name);
    if (layer == 0 || layer >= dims->layers)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "%s has the tensor %s, and this model takes direction.1 to direction.%" PRIu32 OTHER_VECTOR,
            tensor->file->path, tensor->name, dims->layers - 1);
    if (tensor->type != MR_F32 || tensor->bytes != dims->hidden_size * sizeof(float))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s: %s has %" PRIu64 " values in %s, and this model takes %" PRIu32
                       " in F32" OTHER_VECTOR,
                       tensor->file->path, tensor->name,
                       tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3],
                       mr_type_describe(tensor->type)->name, dims->hidden_size);
    float *direction = sum_of(s, dims->layers), *sum = sum_of(s, layer);
    MR_TRY(mr_file_read(tensor->file, tensor->data, tensor->bytes, direction, error));
    for (size_t i = 0; i < dims->hidden_size; i++) {
        sum[i] += scale * direction[i];
        if (!isfinite(sum[i]))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s: %s at scale %g is not finite: lower the scale, or make the file again",
                           tensor->file->path, tensor->name, scale);
    }
    s->given[layer] = true;
    return MORAINE_OK;
}

static moraine_status add_file(sums *s, const char *path, float scale, moraine_error *error) {
    mr_gguf *gguf;
    MR_TRY(mr_gguf_open(path, &gguf, error));
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    moraine_status status = check_kind(s->model, gguf, error);
    for (size_t i = 0; i < count && status == MORAINE_OK; i++)
        status = add_direction(s, &tensors[i], scale, error);
    mr_gguf_close(gguf);
    return status;
}

/* The layer whose sum follows `layer`, or 0 for none. */
static uint32_t source_of(const sums *s, const moraine_steering *steering, uint32_t layer) {
    const uint32_t source = steering->single_layer ? steering->single_layer : layer;
    const bool in_range =
        layer >= MR_MAX(steering->first_layer, 1) && (!steering->last_layer || layer <= steering->last_layer);
    return in_range && source < s->model->weights.dims.layers && s->given[source] ? source : 0;
}

static moraine_status gather(sums *s, const moraine_steering *steering, moraine_error *error) {
    const uint32_t layers = s->model->weights.dims.layers, single = steering->single_layer;
    for (size_t i = 0; i < steering->count; i++)
        MR_TRY(add_file(s, steering->paths[i], steering->scales ? steering->scales[i] : 1, error));
    if (single && (single >= layers || !s->given[single]))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "no control vector has a direction for layer %" PRIu32 ": change --cvec-dir", single);
    for (uint32_t layer = 1; layer < layers; layer++)
        if (source_of(s, steering, layer))
            return MORAINE_OK;
    if (steering->count == 0)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                   "the control vectors steer none of the layers %" PRIu32 " to %" PRIu32
                   ": change --control-vector-layer-range, or use other files",
                   MR_MAX(steering->first_layer, 1),
                   steering->last_layer ? steering->last_layer : layers - 1);
}

/* Projecting takes |d| (h . v) v from a stream h, where v = d / |d|. That is (h . u) u for u = d / sqrt(|d|).
 */
static void prepare_projection(float *direction, size_t hidden_size) {
    double squares = 0;
    for (size_t i = 0; i < hidden_size; i++)
        squares += (double)direction[i] * direction[i];
    for (size_t i = 0; i < hidden_size && squares > 0; i++)
        direction[i] = (float)(direction[i] / sqrt(sqrt(squares)));
}

/* Takes over the sums' values. */
static void install(mr_model *model, const sums *s, const moraine_steering *steering) {
    mr_weights *weights = &model->weights;
    const size_t hidden_size = weights->dims.hidden_size;
    for (uint32_t layer = 0; layer < weights->dims.layers && steering->project; layer++)
        prepare_projection(sum_of(s, layer), hidden_size);
    free(model->steering);
    model->steering = s->values;
    model->steering_fingerprint = 0;
    weights->steering_projects = steering->project;
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++) {
        const uint32_t source = source_of(s, steering, layer);
        weights->layers[layer].control_vector = source ? sum_of(s, source) : NULL;
        if (source)
            model->steering_fingerprint = mr_random_at(
                model->steering_fingerprint ^ mr_hash_bytes(sum_of(s, source), hidden_size * sizeof(float)),
                2 * layer + steering->project);
    }
}

moraine_status mr_model_steer(mr_model *model, const moraine_steering *steering, moraine_error *error) {
    const mr_dims *dims = &model->weights.dims;
    sums s = {model, calloc((size_t)(dims->layers + 1) * dims->hidden_size, sizeof(float)),
              calloc(dims->layers, sizeof(bool))};
    moraine_status status =
        s.values && s.given ? gather(&s, steering, error) : mr_fail_memory(error, "the control vectors");
    if (status == MORAINE_OK)
        install(model, &s, steering);
    else
        free(s.values);
    free(s.given);
    return status;
}
