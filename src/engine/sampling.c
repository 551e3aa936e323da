#include "engine/sampling.h"

#include "base/error.h"
#include "format/gguf.h"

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

/* Takes the file's advice where it is sound. */
static void recommend_float(const mr_gguf *gguf, const char *key, moraine_sampling *sampling, float *field) {
    float fallback = *field;
    if (mr_gguf_get_float(gguf, key, field, NULL) != MORAINE_OK ||
        mr_sampling_check(sampling, NULL) != MORAINE_OK)
        *field = fallback;
}

/* The numbers are those of Qwen's model card. A file carries its advice for thinking only. */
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
    int64_t top_k;
    if (mr_gguf_get_integer(gguf, "general.sampling.top_k", 0, INT32_MAX, &top_k, NULL) == MORAINE_OK)
        sampling->top_k = (uint32_t)top_k;
    recommend_float(gguf, "general.sampling.temp", sampling, &sampling->temperature);
    recommend_float(gguf, "general.sampling.top_p", sampling, &sampling->top_p);
    recommend_float(gguf, "general.sampling.min_p", sampling, &sampling->min_p);
    recommend_float(gguf, "general.sampling.penalty_repeat", sampling, &sampling->repetition_penalty);
}
