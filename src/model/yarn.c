/* Derives YaRN's parameters as transformers does, from llama.cpp's keys and options. */
#include "model/yarn.h"

#include "base/hash.h"
#include "model/hparams.h"

#include <math.h>

#define KEY(name) mr_hparams_key(gguf, name).text
#define PI 3.14159265358979323846

enum { MAX_FACTOR = 1024, MAX_SCALED_CONTEXT = 1 << 20 };

/* What the file's rope.scaling keys say, or their defaults. A number of 0 is one that is not given. */
typedef struct scaling_keys {
    bool yarn;
    int64_t original_context, truncate;
    float factor, beta_fast, beta_slow, attention_factor;
} scaling_keys;

static moraine_status get_number(const mr_gguf *gguf, const char *key, float min, float max, float *value,
                                 moraine_error *error) {
    float given = 0;
    if (mr_gguf_has(gguf, key))
        MR_TRY(mr_gguf_get_float(gguf, key, &given, error));
    if (given != 0 && (given < min || given > max))
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s is %g, and Moraine supports %g to %g. " MR_GGUF_USE_ANOTHER,
                       mr_gguf_path(gguf), key, given, min, max);
    *value = given != 0 ? given : *value;
    return MORAINE_OK;
}

static moraine_status get_whole(const mr_gguf *gguf, const char *key, int64_t max, int64_t *value,
                                moraine_error *error) {
    return mr_gguf_has(gguf, key) ? mr_gguf_get_integer(gguf, key, 0, max, value, error) : MORAINE_OK;
}

/* The keys count only if their type is yarn. hparams.c has refused any other scaling. */
static moraine_status read_keys(const mr_gguf *gguf, scaling_keys *keys, moraine_error *error) {
    mr_text type = mr_text_of("");
    mr_gguf_get_text(gguf, KEY("rope.scaling.type"), &type, NULL);
    *keys =
        (scaling_keys){.yarn = mr_text_is(type, "yarn"), .truncate = true, .beta_fast = 32, .beta_slow = 1};
    if (!keys->yarn)
        return MORAINE_OK;
    MR_TRY(get_number(gguf, KEY("rope.scale_linear"), 1, MAX_FACTOR, &keys->factor, error));
    MR_TRY(get_number(gguf, KEY("rope.scaling.factor"), 1, MAX_FACTOR, &keys->factor, error));
    MR_TRY(get_whole(gguf, KEY("rope.scaling.original_context_length"), INT32_MAX, &keys->original_context,
                     error));
    MR_TRY(get_whole(gguf, KEY("rope.scaling.yarn_truncate"), true, &keys->truncate, error));
    MR_TRY(get_number(gguf, KEY("rope.scaling.yarn_beta_slow"), 0.01F, 1024, &keys->beta_slow, error));
    MR_TRY(
        get_number(gguf, KEY("rope.scaling.yarn_beta_fast"), keys->beta_slow, 1024, &keys->beta_fast, error));
    MR_TRY(get_number(gguf, KEY("rope.scaling.yarn_attn_factor"), 0.25F, 4, &keys->attention_factor, error));
    MR_TRY(mr_gguf_expect(gguf, KEY("rope.scaling.yarn_ext_factor"), 1, error));
    return mr_gguf_expect(gguf, KEY("rope.scaling.yarn_log_multiplier"), 0, error);
}

/* The index, not a whole number, of the frequency that makes `turns` turns in `context` tokens. */
static double frequency_index(double turns, uint32_t context, float base) {
    return MR_ROPE * log(context / (turns * 2 * PI)) / (2 * log((double)base));
}

static mr_yarn derive(const scaling_keys *keys, float factor, uint32_t original_context, float base) {
    double start = frequency_index(keys->beta_fast, original_context, base);
    double end = frequency_index(keys->beta_slow, original_context, base);
    start = fmax(keys->truncate ? floor(start) : start, 0);
    end = fmin(keys->truncate ? ceil(end) : end, MR_ROPE - 1);
    return (mr_yarn){
        .factor = factor,
        .original_context = original_context,
        .ramp_start = (float)start,
        .ramp_end = (float)(start == end ? end + 0.001 : end),
        .attention_factor =
            keys->attention_factor != 0 ? keys->attention_factor : (float)(1 + 0.1 * log((double)factor)),
    };
}

static moraine_status check_wish(const moraine_rope_scaling *wish, bool yarn, moraine_error *error) {
    if (wish->type != MORAINE_ROPE_FROM_FILE && wish->type != MORAINE_ROPE_NONE &&
        wish->type != MORAINE_ROPE_YARN)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the type of RoPE scaling is %d, but must be FROM_FILE, NONE or YARN",
                       (int)wish->type);
    if (wish->factor != 0 && !(wish->factor >= 1 && wish->factor <= MAX_FACTOR))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "RoPE's scale is %g, but must be from 1 to %d",
                       wish->factor, MAX_FACTOR);
    if (wish->factor > 1 && !yarn && wish->type == MORAINE_ROPE_FROM_FILE)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "a RoPE scale of %g alone means linear scaling, which Moraine lacks: add --rope-scaling yarn",
            wish->factor);
    return MORAINE_OK;
}

moraine_status mr_model_scale_rope(mr_model *model, const moraine_rope_scaling *wish, moraine_error *error) {
    const mr_gguf *gguf = model->gguf;
    scaling_keys keys;
    int64_t context;
    MR_TRY(read_keys(gguf, &keys, error));
    MR_TRY(mr_gguf_get_integer(gguf, KEY("context_length"), 1, INT32_MAX, &context, error));
    const bool yarn = wish->type == MORAINE_ROPE_FROM_FILE ? keys.yarn : wish->type == MORAINE_ROPE_YARN;
    MR_TRY(check_wish(wish, yarn, error));
    const float factor = wish->factor != 0 ? wish->factor : keys.factor;
    if (yarn && factor == 0)
        return mr_fail(error, keys.yarn ? MORAINE_ERROR_FORMAT : MORAINE_ERROR_ARGUMENT,
                       keys.yarn ? "%s: rope.scaling.type is yarn, but %s is missing. " MR_GGUF_USE_ANOTHER
                                 : "YaRN needs a factor, and %s has no %s: add --rope-scale, such as 4",
                       mr_gguf_path(gguf), KEY("rope.scaling.factor"));

    /* A file with YaRN may give either context as its context_length. */
    const uint32_t trained = (uint32_t)(keys.original_context ? keys.original_context : context);
    const uint32_t original = wish->original_context ? wish->original_context : trained;
    mr_dims *dims = &model->weights.dims;
    if (yarn && factor > 1) {
        dims->yarn = derive(&keys, factor, original, dims->rope_base);
        dims->context = (uint32_t)fmin((double)original * factor, MAX_SCALED_CONTEXT);
    } else {
        dims->yarn = (mr_yarn){0};
        dims->context = (uint32_t)MR_MIN(trained, context);
    }
    return MORAINE_OK;
}

uint64_t mr_yarn_fingerprint(const mr_yarn *yarn) {
    return yarn->original_context ? mr_hash_bytes(yarn, sizeof *yarn) : 0;
}
