/* Separable bicubic resampling in fixed point. */
#include "picture/resize.h"

#include "base/numbers.h"
#include "base/work.h"

#include <math.h>
#include <stdlib.h>

enum { CHANNELS = 4, BITS = 22, ONE = 1 << BITS /* as a weight */, RUN = 256 };

/* Output o of an axis is a weighted sum of `taps` inputs, from firsts[o] on. */
typedef struct filter {
    uint32_t taps;
    uint32_t *firsts;
    int32_t *weights;
} filter;

static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Free `f` after a failure too. */
static bool make_filter(filter *f, uint32_t in, uint32_t out) {
    const double scale = (double)in / out, spread = fmax(scale, 1);
    f->taps = (uint32_t)fmin(ceil(4 * spread) + 1, in);
    f->firsts = calloc(out, sizeof *f->firsts);
    f->weights = calloc((size_t)out * f->taps, sizeof *f->weights);
    if (!f->firsts || !f->weights)
        return false;
    for (uint32_t o = 0; o < out; o++) {
        const double centre = (o + 0.5) * scale;
        f->firsts[o] = (uint32_t)fmin(fmax(centre - 2 * spread + 0.5, 0), in - f->taps);
        const double start = f->firsts[o] + 0.5 - centre;
        double sum = 0;
        for (uint32_t t = 0; t < f->taps; t++)
            sum += cubic((start + t) / spread);
        for (uint32_t t = 0; t < f->taps; t++)
            f->weights[(size_t)o * f->taps + t] = (int32_t)lround(cubic((start + t) / spread) / sum * ONE);
    }
    return true;
}

/* `count` neighbouring bytes of output `o`, from inputs that are `stride` bytes apart. */
static inline void apply(const filter *f, size_t o, const uint8_t *in, size_t stride, size_t count,
                         uint8_t *out) {
    int32_t sums[RUN];
    for (size_t i = 0; i < count; i++)
        sums[i] = ONE / 2;
    in += f->firsts[o] * stride;
    for (size_t t = 0; t < f->taps; t++, in += stride) {
        const int32_t weight = f->weights[o * f->taps + t];
        for (size_t i = 0; i < count; i++)
            sums[i] += weight * in[i];
    }
    for (size_t i = 0; i < count; i++)
        out[i] = (uint8_t)MR_MIN(MR_MAX(sums[i], 0) >> BITS, 255);
}

uint8_t *mr_resize(const uint8_t *pixels, mr_extent from, mr_extent to) {
    const size_t row_bytes = (size_t)CHANNELS * to.width;
    filter across = {0}, down = {0};
    uint8_t *between = calloc(from.height, row_bytes), *out = NULL;
    if (between && make_filter(&across, from.width, to.width) && make_filter(&down, from.height, to.height))
        out = calloc(to.height, row_bytes);
    for (size_t y = 0; out && y < from.height && mr_work_step(from.width); y++)
        for (size_t x = 0; x < to.width; x++)
            apply(&across, x, pixels + y * CHANNELS * from.width, CHANNELS, CHANNELS,
                  between + y * row_bytes + CHANNELS * x);
    for (size_t y = 0; out && y < to.height && mr_work_step(to.width); y++)
        for (size_t at = 0; at < row_bytes; at += RUN)
            apply(&down, y, between + at, row_bytes, MR_MIN(RUN, row_bytes - at), out + y * row_bytes + at);
    free(between);
    free(across.firsts);
    free(across.weights);
    free(down.firsts);
    free(down.weights);
    if (mr_work_step(0))
        return out;
    free(out);
    return NULL;
}
