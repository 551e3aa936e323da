/* Checking sampling parameters, and reading the recommended ones from a GGUF. */
#include "sampling/params.h"

#include "base/error.h"
#include "base/numbers.h"
#include "format/gguf.h"
#include "model/model.h"

#include <float.h>

static moraine_status check_range(const char *name, float value, float low, float high, const char *range,
                                  moraine_error *error) {
    if (value >= low && value <= high)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s is %g, but must be %s", name, value, range);
}

moraine_status mr_sampling_check(const moraine_sampling *s, moraine_error *error) {
    MR_TRY(check_range("temperature", s->temperature, 0, FLT_MAX, "finite and 0 or more", error));
    MR_TRY(check_range("top_p", s->top_p, 0, 1, "from 0 to 1", error));
    MR_TRY(check_range("min_p", s->min_p, 0, 1, "from 0 to 1", error));
    MR_TRY(check_range("presence_penalty", s->presence_penalty, -2, 2, "from -2 to 2", error));
    MR_TRY(check_range("frequency_penalty", s->frequency_penalty, -2, 2, "from -2 to 2", error));
    return check_range("repetition_penalty", s->repetition_penalty, FLT_MIN, FLT_MAX, "finite and above 0",
                       error);
}

#define PREFIX "general.sampling."

static const struct {
    const char *key;
    size_t offset;
} reals[] = {{PREFIX "temp", offsetof(moraine_sampling, temperature)},
             {PREFIX "top_p", offsetof(moraine_sampling, top_p)},
             {PREFIX "min_p", offsetof(moraine_sampling, min_p)},
             {PREFIX "penalty_repeat", offsetof(moraine_sampling, repetition_penalty)}};

/* These two take the file's value, and return false if it has no valid one. */
static bool take_real(const mr_gguf *gguf, size_t index, moraine_sampling *sampling) {
    moraine_sampling advised = *sampling;
    float *field = (float *)((char *)&advised + reals[index].offset);
    int64_t whole;
    if (mr_gguf_get_integer(gguf, reals[index].key, 0, INT32_MAX, &whole, NULL) == MORAINE_OK)
        *field = (float)whole;
    else if (mr_gguf_get_float(gguf, reals[index].key, field, NULL) != MORAINE_OK)
        return false;
    if (mr_sampling_check(&advised, NULL) != MORAINE_OK)
        return false;
    *sampling = advised;
    return true;
}

static bool take_top_k(const mr_gguf *gguf, moraine_sampling *sampling) {
    int64_t top_k;
    if (mr_gguf_get_integer(gguf, PREFIX "top_k", INT32_MIN, INT32_MAX, &top_k, NULL) != MORAINE_OK)
        return false;
    sampling->top_k = (uint32_t)MR_MAX(top_k, 0); /* -1 is vLLM's way to turn it off */
    return true;
}

/* The numbers are those of Qwen's model card. A file's values are for thinking only. */
void mr_sampling_recommend(const mr_gguf *gguf, bool thinking, moraine_sampling *sampling) {
    sampling->temperature = thinking ? 1 : 0.7F;
    sampling->top_k = 20;
    sampling->top_p = thinking ? 0.95F : 0.8F;
    sampling->min_p = 0;
    sampling->presence_penalty = thinking ? 0 : 1.5F;
    sampling->frequency_penalty = 0;
    sampling->repetition_penalty = 1;
    if (!thinking)
        return;
    take_top_k(gguf, sampling);
    for (size_t i = 0; i < MR_COUNT(reals); i++)
        take_real(gguf, i, sampling);
}

static moraine_status note(mr_model *model, const char *key, const char *reason, moraine_error *error) {
    if (!mr_gguf_has(model->gguf, key))
        return MORAINE_OK;
    return mr_model_add_notice(model, error, "%s: %s is not followed, as %s", mr_gguf_path(model->gguf), key,
                               reason);
}

moraine_status mr_sampling_note_unused(mr_model *model, moraine_error *error) {
    static const char invalid[] = "it is no number in the setting's range";
    static const char *const samplers[] = {PREFIX "mirostat", PREFIX "xtc_probability"}; /* 0 is off */
    const mr_gguf *gguf = model->gguf;
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    if (!take_top_k(gguf, &sampling))
        MR_TRY(note(model, PREFIX "top_k", invalid, error));
    for (size_t i = 0; i < MR_COUNT(reals); i++)
        if (!take_real(gguf, i, &sampling))
            MR_TRY(note(model, reals[i].key, invalid, error));
    for (size_t i = 0; i < MR_COUNT(samplers); i++)
        if (mr_gguf_expect(gguf, samplers[i], 0, NULL) != MORAINE_OK)
            MR_TRY(note(model, samplers[i], "Moraine lacks that sampler", error));
    if (sampling.repetition_penalty != 1)
        MR_TRY(note(model, PREFIX "penalty_last_n", "Moraine's penalties have no such window", error));
    return note(model, PREFIX "sequence", "Moraine's samplers have a fixed order", error);
}
