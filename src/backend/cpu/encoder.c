/* The vision encoder on the CPU; backend/vision.h has its equations. Only attention looks beyond a patch. So
 * a thread takes a block of patches through a whole step, which ends where the next needs all keys and
 * values, and the work can pause after any block. */
#include "backend/cpu/encoder.h"

#include "backend/cpu/arena.h"

#include <stdatomic.h>
#include <string.h>

enum {
    BLOCK_STEP = 12, /* whole tokens, and whole tiles of every matmul kernel */
    MAX_BLOCK = 4 * BLOCK_STEP,
    BLOCKS_EACH = 4, /* for a thread in a step, so that they end together */
    KEYS = 256,      /* in a tile of attention, which stays in the cache */
    PEAKS = 16,
};

/* A thread's buffers. Each has a row for every patch of a block. */
typedef struct buffers {
    float *in, *out, *scores, *sums, *weighted;
    float *gates;
    void *packed, *scratch;
} buffers;

typedef struct encoder {
    mr_encoding *encoding;
    const mr_vision *vision;
    mr_cpu_kernels kernels;
    uint32_t patches, block;
    double deadline;
    atomic_uint next; /* patch of the step */

    float *x, *queries; /* [patches][hidden_size] */
    float *keys;        /* [heads][tiles][KEYS][head] */
    float *values;      /* [heads][tiles][head][KEYS] */
    float *rope_table, *ones;
    buffers *per_thread;
} encoder;

static void lay_out(encoder *c, uint32_t threads, mr_cpu_arena *arena) {
    const mr_vision *v = c->vision;
    const uint32_t widest = MR_MAX(MR_MAX(v->mlp_size, MR_TOKEN_PATCHES * v->hidden_size), MR_PATCH_VALUES);
    c->x = mr_cpu_arena_floats(arena, c->patches, v->hidden_size);
    c->queries = mr_cpu_arena_floats(arena, c->patches, v->hidden_size);
    c->keys = mr_cpu_arena_floats(arena, mr_round_up(c->patches, KEYS), v->hidden_size);
    c->values = mr_cpu_arena_floats(arena, mr_round_up(c->patches, KEYS), v->hidden_size);
    c->rope_table = mr_cpu_arena_floats(arena, 1, mr_vision_rope_floats(v, c->patches / MR_TOKEN_PATCHES));
    c->ones = mr_cpu_arena_floats(arena, 1, KEYS);
    c->per_thread = mr_cpu_arena_take(arena, threads, sizeof(buffers));
    for (uint32_t i = 0; i < threads; i++) {
        buffers b;
        b.in = mr_cpu_arena_floats(arena, MAX_BLOCK, widest);
        b.out = mr_cpu_arena_floats(arena, MAX_BLOCK, widest);
        b.scores = mr_cpu_arena_floats(arena, MAX_BLOCK, KEYS);
        b.sums = mr_cpu_arena_floats(arena, MAX_BLOCK, v->head);
        b.weighted = mr_cpu_arena_floats(arena, MAX_BLOCK, v->head);
        b.gates = mr_cpu_arena_floats(arena, 1, widest);
        b.packed = mr_cpu_arena_take(arena, MAX_BLOCK, mr_input_bytes(MR_INPUT_Q8_QUADS, widest));
        b.scratch = mr_cpu_arena_take(arena, 1, mr_matmul_scratch_bytes(widest));
        if (c->per_thread)
            c->per_thread[i] = b;
    }
}

uint64_t mr_cpu_encoder_measure(const mr_vision *vision, uint32_t tokens, uint32_t threads) {
    mr_cpu_arena arena = {0};
    lay_out(&(encoder){.vision = vision, .patches = MR_TOKEN_PATCHES * tokens}, threads, &arena);
    return mr_cpu_arena_footprint(&arena);
}

/* ---- Parts ---- */

static void matmul(const encoder *c, const buffers *b, mr_matrix matrix, const void *in, size_t in_bytes,
                   uint32_t count, float *out, size_t out_stride) {
    c->kernels.matmul[matrix.type](&(mr_matmul){.weights = matrix,
                                                .inputs = in,
                                                .input_bytes = in_bytes,
                                                .count = count,
                                                .out = out,
                                                .out_stride = out_stride,
                                                .scratch = b->scratch});
}

static void project(const encoder *c, const buffers *b, const mr_affine *affine, const float *in,
                    uint32_t count, float *out) {
    const mr_matrix *matrix = &affine->matrix;
    const mr_input_format format = c->kernels.input_format[matrix->type];
    const bool packs = format != MR_INPUT_F32;
    const size_t in_bytes = packs ? mr_input_bytes(format, matrix->cols) : matrix->cols * sizeof *in;
    for (size_t row = 0; packs && row < count; row++)
        c->kernels.pack[format](in + row * matrix->cols, matrix->cols, (uint8_t *)b->packed + row * in_bytes);
    matmul(c, b, *matrix, packs ? b->packed : in, in_bytes, count, out, matrix->rows);
    for (size_t row = 0; row < count; row++)
        for (size_t i = 0; i < matrix->rows; i++)
            out[row * matrix->rows + i] += affine->bias[i];
}

static void add(float *restrict x, const float *restrict y, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] += y[i];
}

static void normalise(const encoder *c, const mr_layer_norm *norm, const float *x, uint32_t count,
                      float *out) {
    const size_t hidden_size = c->vision->hidden_size;
    for (uint32_t row = 0; row < count; row++, x += hidden_size, out += hidden_size) {
        double sum = 0;
        for (size_t i = 0; i < hidden_size; i++)
            sum += x[i];
        const float mean = (float)(sum / (double)hidden_size);
        for (size_t i = 0; i < hidden_size; i++)
            out[i] = x[i] - mean;
        const float scale =
            1 / sqrtf(c->kernels.dot(out, out, hidden_size) / (float)hidden_size + c->vision->epsilon);
        for (size_t i = 0; i < hidden_size; i++)
            out[i] = out[i] * scale * norm->scale[i] + norm->bias[i];
    }
}

/* 0.5 (1 + tanh u) is sigmoid(2u). */
static void gelu_tanh(const encoder *c, const buffers *b, float *x, size_t count) {
    for (size_t i = 0; i < count; i++)
        b->gates[i] = 1.5957691216f * (x[i] + 0.044715f * x[i] * x[i] * x[i]);
    c->kernels.gate(b->gates, x, count, x);
}

/* ---- Attention ---- */

static size_t tile_at(const encoder *c, uint32_t head, uint32_t key) {
    return (head * mr_round_up(c->patches, KEYS) + (key - key % KEYS)) * c->vision->head;
}

static void rope(const encoder *c, uint32_t patch, const float *in, float scale, float *out) {
    const size_t half = c->vision->head / 2;
    const uint32_t axes[] = {mr_patch_row(c->encoding, patch), mr_patch_column(c->encoding, patch)};
    for (size_t axis = 0, j = 0; axis < 2; axis++) {
        const float *angle = c->rope_table + axes[axis] * half;
        for (size_t end = j + half / 2; j < end; j++, angle += 2) {
            out[j] = (in[j] * angle[0] - in[j + half] * angle[1]) * scale;
            out[j + half] = (in[j + half] * angle[0] + in[j] * angle[1]) * scale;
        }
    }
}

static void store_heads(const encoder *c, uint32_t patch, const float *qkv) {
    const size_t hidden_size = c->vision->hidden_size, size = c->vision->head;
    for (uint32_t head = 0; head < c->vision->heads; head++, qkv += size) {
        const size_t tile = tile_at(c, head, patch);
        rope(c, patch, qkv, 1 / sqrtf((float)size), c->queries + patch * hidden_size + head * size);
        rope(c, patch, qkv + hidden_size, 1, c->keys + tile + patch % KEYS * size);
        for (size_t i = 0; i < size; i++)
            c->values[tile + i * KEYS + patch % KEYS] = qkv[2 * hidden_size + i];
    }
}

static float max_of(const float *x, size_t count, float peak) {
    float peaks[PEAKS];
    size_t at = 0;
    for (size_t i = 0; i < PEAKS; i++)
        peaks[i] = peak;
    for (; at + PEAKS <= count; at += PEAKS) {
#pragma GCC unroll 1 /* so that it is vectorised instead */
        for (size_t i = 0; i < PEAKS; i++)
            peaks[i] = MR_MAX(x[at + i], peaks[i]);
    }
    for (; at < count; at++)
        peak = MR_MAX(x[at], peak);
    for (size_t i = 0; i < PEAKS; i++)
        peak = MR_MAX(peaks[i], peak);
    return peak;
}

static mr_matrix floats(const float *data, uint32_t rows, uint32_t cols) {
    return (mr_matrix){.data = (const uint8_t *)data,
                       .type = MR_F32,
                       .rows = rows,
                       .cols = cols,
                       .row_bytes = cols * sizeof *data};
}

/* Online softmax, tile by tile: the sums so far are rescaled whenever the maximum grows. Values past the last
 * patch are zeros. */
static void attend(const encoder *c, const buffers *b, uint32_t head, uint32_t first, uint32_t count,
                   float *out) {
    const uint32_t size = c->vision->head;
    const size_t hidden_size = c->vision->hidden_size;
    const float *queries = c->queries + first * hidden_size + (size_t)head * size;
    float peaks[MAX_BLOCK], totals[MAX_BLOCK] = {0}, factors[MAX_BLOCK];
    for (size_t row = 0; row < count; row++)
        peaks[row] = -INFINITY;
    memset(b->sums, 0, sizeof(float) * count * size);
    for (uint32_t key = 0; key < c->patches; key += KEYS) {
        const uint32_t live = MR_MIN(KEYS, c->patches - key);
        const size_t tile = tile_at(c, head, key);
        matmul(c, b, floats(c->keys + tile, live, size), queries, hidden_size * sizeof(float), count,
               b->scores, KEYS);
        for (size_t row = 0; row < count; row++) {
            float *scores = b->scores + row * KEYS, peak = max_of(scores, live, peaks[row]);
            c->kernels.exponentiate(scores, peak, live);
            memset(scores + live, 0, (KEYS - live) * sizeof *scores);
            factors[row] = expf(peaks[row] - peak);
            totals[row] = totals[row] * factors[row] + c->kernels.dot(scores, c->ones, live);
            peaks[row] = peak;
        }
        matmul(c, b, floats(c->values + tile, size, KEYS), b->scores, KEYS * sizeof(float), count,
               b->weighted, size);
        for (size_t row = 0; row < count; row++)
            for (size_t i = row * size; i < (row + 1) * size; i++)
                b->sums[i] = b->sums[i] * factors[row] + b->weighted[i];
    }
    for (size_t row = 0; row < count; row++)
        for (size_t i = 0; i < size; i++)
            out[row * hidden_size + i] = b->sums[row * size + i] / totals[row];
}

/* ---- Steps: the patches, two for each layer, and the merger ---- */

static void embed(const encoder *c, const buffers *b, uint32_t first, uint32_t count, float *x) {
    const size_t hidden_size = c->vision->hidden_size;
    for (uint32_t row = 0; row < count; row++)
        mr_encoding_read_patch(c->encoding, first + row, b->in + (size_t)row * MR_PATCH_VALUES,
                               x + row * hidden_size);
    project(c, b, &c->vision->patch, b->in, count, b->out);
    add(x, b->out, count * hidden_size);
}

static void start_layer(const encoder *c, const buffers *b, const mr_vision_layer *layer, uint32_t first,
                        uint32_t count, const float *x) {
    normalise(c, &layer->attention_norm, x, count, b->in);
    project(c, b, &layer->qkv, b->in, count, b->out);
    for (uint32_t row = 0; row < count; row++)
        store_heads(c, first + row, b->out + (size_t)row * layer->qkv.matrix.rows);
}

static void end_layer(const encoder *c, const buffers *b, const mr_vision_layer *layer, uint32_t first,
                      uint32_t count, float *x) {
    const mr_vision *v = c->vision;
    for (uint32_t head = 0; head < v->heads; head++)
        attend(c, b, head, first, count, b->in + (size_t)head * v->head);
    project(c, b, &layer->out, b->in, count, b->out);
    add(x, b->out, (size_t)count * v->hidden_size);

    normalise(c, &layer->mlp_norm, x, count, b->in);
    project(c, b, &layer->up, b->in, count, b->out);
    for (size_t row = 0; row < count; row++)
        gelu_tanh(c, b, b->out + row * v->mlp_size, v->mlp_size);
    project(c, b, &layer->down, b->out, count, b->in);
    add(x, b->in, (size_t)count * v->hidden_size);
}

static void merge(const encoder *c, const buffers *b, uint32_t first, uint32_t count, const float *x) {
    const mr_vision *v = c->vision;
    normalise(c, &v->merge_norm, x, count, b->in);
    project(c, b, &v->merge_in, b->in, count / MR_TOKEN_PATCHES, b->out);
    for (size_t i = 0; i < (size_t)count * v->hidden_size; i++)
        b->out[i] *= 0.5f * (1 + erff(b->out[i] * 0.70710678f));
    project(c, b, &v->merge_out, b->out, count / MR_TOKEN_PATCHES,
            c->encoding->vectors + (size_t)first / MR_TOKEN_PATCHES * v->output_size);
}

static uint32_t last_step(const mr_vision *vision) {
    return 2 * vision->layer_count + 1;
}

static void work(void *context, uint32_t item, uint32_t thread) {
    encoder *c = context;
    const buffers *b = &c->per_thread[thread];
    const uint32_t step = c->encoding->step;
    for (bool must = item == 0; must || mr_seconds() < c->deadline; must = false) {
        const uint32_t first = atomic_fetch_add(&c->next, c->block);
        if (first >= c->patches)
            return;
        const uint32_t count = MR_MIN(c->block, c->patches - first);
        float *x = c->x + (size_t)first * c->vision->hidden_size;
        if (step == 0)
            embed(c, b, first, count, x);
        else if (step == last_step(c->vision))
            merge(c, b, first, count, x);
        else if (step % 2)
            start_layer(c, b, &c->vision->layers[step / 2], first, count, x);
        else
            end_layer(c, b, &c->vision->layers[step / 2 - 1], first, count, x);
    }
}

moraine_status mr_cpu_encode(mr_encoding *encoding, mr_cpu_level level, mr_thread_pool *pool, double deadline,
                             moraine_error *error) {
    const uint32_t threads = mr_thread_pool_threads(pool), patches = mr_encoding_patches(encoding);
    encoder c = {
        .encoding = encoding,
        .vision = encoding->vision,
        .patches = patches,
        .block = (uint32_t)MR_MIN(
            mr_round_up(mr_divide_up(patches, (uint64_t)BLOCKS_EACH * threads), BLOCK_STEP), MAX_BLOCK),
        .deadline = deadline};
    MR_TRY(mr_cpu_kernels_init(&c.kernels, level, error));
    MR_TRY(mr_encoding_reserve(encoding,
                               mr_cpu_encoder_measure(c.vision, patches / MR_TOKEN_PATCHES, threads), error));
    lay_out(&c, threads, &(mr_cpu_arena){.memory = encoding->memory});
    mr_encoding_make_rope(encoding, c.rope_table);
    for (size_t i = 0; i < KEYS; i++)
        c.ones[i] = 1;
    do {
        atomic_store(&c.next, encoding->progress);
        mr_thread_pool_run(pool, threads, work, &c);
        encoding->progress = atomic_load(&c.next);
        if (encoding->progress >= patches) {
            encoding->progress = 0;
            encoding->done = encoding->step++ == last_step(c.vision);
        }
    } while (!encoding->done && mr_seconds() < deadline);
    return MORAINE_OK;
}
