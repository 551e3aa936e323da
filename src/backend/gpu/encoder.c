/* The vision encoder (a ViT) on the GPU. For x of [patches][hidden_size], a layer is
 *
 *   x += out . Attention(qkv . LayerNorm(x))
 *   x += down . gelu(up . LayerNorm(x))
 *
 * and a final MLP merges each token's four patches into one vector of the language model. */
#include "backend/gpu/encoder.h"

#include "backend/gpu/ops.h"
#include "device/watchdog.h"

#define FLOAT sizeof(float)
#define HALF sizeof(uint16_t)
enum { SLACK = 256 }; /* kernels read a little to either side of a matrix */

typedef struct workspace {
    mr_address x, y;           /* f32: the patches, and the output of the latest GEMM */
    mr_address normed, hidden; /* x16. Attention reads Q, K and V from `hidden`, and writes `normed` */
    mr_address stored, dequantized, bias; /* the latest GEMM's weights */
    mr_address norm_scale, norm_bias, rope, end;
} workspace;

typedef struct encoder {
    mr_gpu *gpu;
    mr_encoding *encoding;
    const mr_vision *vision;
    uint32_t patches;
    workspace at;
    float *x, *pixels, *rope; /* in RAM, where x waits between calls */
    moraine_status status;    /* of reading the weights */
    moraine_error *error;
} encoder;

/* ---- Memory ---- */

typedef struct max_sizes {
    uint64_t stored, dequantized, outputs;
} max_sizes;

static void include(max_sizes *max, const mr_affine *affine) {
    const mr_matrix *matrix = &affine->matrix;
    max->stored = MR_MAX(max->stored, mr_matrix_bytes(matrix));
    max->dequantized = MR_MAX(max->dequantized, HALF * mr_padded(matrix->rows) * mr_padded(matrix->cols));
    max->outputs = MR_MAX(max->outputs, mr_padded(matrix->rows));
}

static workspace lay_out(const mr_vision *v, uint32_t tokens, mr_address base) {
    const uint64_t patches = (uint64_t)MR_TOKEN_PATCHES * tokens;
    max_sizes max = {0};
    include(&max, &v->patch);
    for (const mr_vision_layer *layer = v->layers; layer < v->layers + v->layer_count; layer++) {
        include(&max, &layer->qkv);
        include(&max, &layer->out);
        include(&max, &layer->up);
        include(&max, &layer->down);
    }
    const uint64_t widest =
        MR_MAX(MR_MAX(max.outputs, MR_PATCH_VALUES), mr_padded(v->output_size) / MR_TOKEN_PATCHES);
    include(&max, &v->merge_in);
    include(&max, &v->merge_out);
    workspace l;
    l.x = mr_bump_alloc(&base, FLOAT * MR_MAX(patches * v->hidden_size, (uint64_t)tokens * v->output_size));
    l.y = mr_bump_alloc(&base, FLOAT * patches * widest);
    l.normed = mr_bump_alloc(&base, HALF * patches * mr_padded(v->hidden_size));
    l.hidden = mr_bump_alloc(&base, HALF * patches * MR_MAX(widest, 3ULL * v->heads * MR_K_VISION_HEAD));
    l.stored = mr_bump_alloc(&base, max.stored + SLACK);
    l.dequantized = mr_bump_alloc(&base, max.dequantized);
    l.bias = mr_bump_alloc(&base, FLOAT * max.outputs);
    l.norm_scale = mr_bump_alloc(&base, FLOAT * v->hidden_size);
    l.norm_bias = mr_bump_alloc(&base, FLOAT * v->hidden_size);
    l.rope = mr_bump_alloc(&base, FLOAT * mr_vision_rope_floats(v, tokens));
    l.end = base;
    return l;
}

mr_encoder_needs mr_gpu_encoder_measure(const mr_vision *vision, uint32_t tokens) {
    const uint64_t floats = (uint64_t)MR_TOKEN_PATCHES * tokens * (vision->hidden_size + MR_PATCH_VALUES) +
                            mr_vision_rope_floats(vision, tokens);
    return (mr_encoder_needs){lay_out(vision, tokens, 0).end, mr_round_up(FLOAT * floats, 2 * MR_MIB)};
}

static void upload(encoder *g, mr_address to, const float *from, uint64_t count) {
    mr_staging_upload(&g->gpu->staging, to, from, FLOAT * count);
}

/* ---- Operations ---- */

/* y = in . the matrix, whose bias is left for the next kernel to add. */
static void linear(encoder *g, const mr_affine *affine, mr_address in, uint32_t rows) {
    const mr_matrix *matrix = &affine->matrix;
    if (g->status == MORAINE_OK)
        g->status = mr_staging_upload_file(&g->gpu->staging, g->at.stored, matrix->file, matrix->data,
                                           mr_matrix_bytes(matrix), g->error);
    upload(g, g->at.bias, affine->bias, matrix->rows);
    mr_encoder_gemm(g->gpu, (mr_k_dequantize){mr_matrix_at(matrix, g->at.stored), g->at.dequantized}, in,
                    rows, g->at.y);
}

static void launch_add(encoder *g, mr_k_vision_add add) {
    add.x = g->at.x;
    add.bias = g->at.bias;
    MR_LAUNCH(&g->gpu->kernels, vision_add, "vision", mr_blocks(add.rows, MR_K_VISION_THREADS / 32), 1, 0,
              add);
}

/* x += y */
static void add(encoder *g, uint32_t rows, uint32_t width) {
    launch_add(g, (mr_k_vision_add){.y = g->at.y, .rows = rows, .width = width});
}

/* normed = LN(x += y), where `y` may be 0 */
static void normalise(encoder *g, mr_address y, const mr_layer_norm *norm, uint32_t stride) {
    const mr_vision *v = g->vision;
    upload(g, g->at.norm_scale, norm->scale, v->hidden_size);
    upload(g, g->at.norm_bias, norm->bias, v->hidden_size);
    launch_add(g, (mr_k_vision_add){.y = y,
                                    .norm_scale = g->at.norm_scale,
                                    .norm_bias = g->at.norm_bias,
                                    .normed = g->at.normed,
                                    .rows = g->patches,
                                    .width = v->hidden_size,
                                    .normed_stride = stride,
                                    .epsilon = v->epsilon});
}

/* hidden = gelu(y) */
static void activate(encoder *g, uint32_t rows, uint32_t width, bool exact) {
    const mr_k_vision_gelu gelu = {g->at.y, g->at.bias, g->at.hidden, width, exact};
    MR_LAUNCH(&g->gpu->kernels, vision_gelu, "vision", rows,
              mr_blocks(mr_padded(width) / 8, MR_K_VISION_THREADS), 0, gelu);
}

/* normed = Attention(y) */
static void attend(encoder *g) {
    mr_k_vision_attention a = {.y = g->at.y,
                               .bias = g->at.bias,
                               .rope = g->at.rope,
                               .parts = g->at.hidden,
                               .out = g->at.normed,
                               .patches = g->patches,
                               .columns = g->encoding->columns,
                               .heads = g->vision->heads,
                               .head = g->vision->head};
    MR_LAUNCH(&g->gpu->kernels, vision_rope, "vision", g->patches, 1, 0, a);
    const uint32_t max_queries =
        mr_watchdog_rows(g->gpu->info, 4ULL * g->patches * a.heads * MR_K_VISION_HEAD, MR_K_VISION_QUERIES);
    for (; a.first_query < g->patches; a.first_query += max_queries)
        MR_LAUNCH(&g->gpu->kernels, vision_attention, "vision",
                  mr_blocks(MR_MIN(max_queries, g->patches - a.first_query), MR_K_VISION_QUERIES), a.heads,
                  MR_K_VISION_SHARED, a);
}

/* ---- Steps: one for each layer. The first starts from the pixels, and the last ends in tokens ---- */

static void read_token(void *context, uint32_t token, uint32_t thread) {
    (void)thread;
    const encoder *g = context;
    for (uint32_t patch = MR_TOKEN_PATCHES * token; patch < MR_TOKEN_PATCHES * (token + 1); patch++)
        mr_encoding_read_patch(g->encoding, patch, g->pixels + (size_t)patch * MR_PATCH_VALUES,
                               g->x + (size_t)patch * g->vision->hidden_size);
}

static void embed(encoder *g) {
    const mr_matrix pixels = {
        .type = MR_F32, .rows = g->patches, .cols = MR_PATCH_VALUES, .row_bytes = FLOAT * MR_PATCH_VALUES};
    const mr_k_dequantize_rows dequantize = {.rows = mr_matrix_at(&pixels, g->at.y), .x16 = g->at.hidden};
    upload(g, g->at.y, g->pixels, (uint64_t)g->patches * MR_PATCH_VALUES);
    MR_LAUNCH(&g->gpu->kernels, dequantize_rows, "vision", g->patches,
              mr_blocks(MR_PATCH_VALUES / 8, MR_K_BLOCK_THREADS), 0, dequantize);
    linear(g, &g->vision->patch, g->at.hidden, g->patches);
    add(g, g->patches, g->vision->hidden_size);
}

static void run_layer(encoder *g, const mr_vision_layer *layer) {
    const mr_vision *v = g->vision;
    normalise(g, 0, &layer->attention_norm, mr_padded(v->hidden_size));
    linear(g, &layer->qkv, g->at.normed, g->patches);
    attend(g);
    linear(g, &layer->out, g->at.normed, g->patches);
    normalise(g, g->at.y, &layer->mlp_norm, mr_padded(v->hidden_size));
    linear(g, &layer->up, g->at.normed, g->patches);
    activate(g, g->patches, v->mlp_size, false);
    linear(g, &layer->down, g->at.hidden, g->patches);
    add(g, g->patches, v->hidden_size);
}

/* Leaves the tokens' vectors in x. Without padding, a token's four patches are one row. */
static void merge(encoder *g) {
    const mr_vision *v = g->vision;
    const uint32_t tokens = g->patches / MR_TOKEN_PATCHES;
    normalise(g, 0, &v->merge_norm, v->hidden_size);
    linear(g, &v->merge_in, g->at.normed, tokens);
    activate(g, tokens, MR_TOKEN_PATCHES * v->hidden_size, true);
    linear(g, &v->merge_out, g->at.hidden, tokens);
    mr_stream_zero(g->gpu->stream, g->at.x, FLOAT * tokens * v->output_size);
    add(g, tokens, v->output_size);
}

/* The staging buffers keep the host at most one matrix ahead of the GPU, so its clock serves for the
 * deadline. */
static void run(encoder *g, double deadline) {
    mr_encoding *e = g->encoding;
    const mr_vision *v = g->vision;
    const uint32_t tokens = e->rows * e->columns;
    if (e->step == 0) {
        mr_encoding_make_rope(e, g->rope);
        mr_thread_pool_run(g->gpu->staging.threads, tokens, read_token, g);
    }
    upload(g, g->at.rope, g->rope, mr_vision_rope_floats(v, MR_MAX(e->rows, e->columns)));
    upload(g, g->at.x, g->x, (uint64_t)g->patches * v->hidden_size);
    if (e->step == 0)
        embed(g);
    do
        run_layer(g, &v->layers[e->step++]);
    while (e->step < v->layer_count && g->status == MORAINE_OK && mr_seconds() < deadline);
    e->done = e->step == v->layer_count;
    if (e->done) {
        merge(g);
        mr_staging_download(&g->gpu->staging, e->vectors, g->at.x, FLOAT * tokens * v->output_size);
    } else {
        mr_staging_download(&g->gpu->staging, g->x, g->at.x, FLOAT * g->patches * v->hidden_size);
    }
}

moraine_status mr_gpu_encode(mr_backend *backend, mr_encoding *encoding, double deadline,
                             moraine_error *error) {
    const uint32_t tokens = encoding->rows * encoding->columns;
    encoder g = {(mr_gpu *)backend, encoding, encoding->vision, mr_encoding_patches(encoding),
                 .error = error};
    const mr_encoder_needs needs = mr_gpu_encoder_measure(g.vision, tokens);
    mr_address base = 0;
    MR_TRY(mr_encoding_reserve(encoding, needs.ram, error));
    MR_TRY(mr_vram_pool_alloc(&g.gpu->pool, (mr_pool_block){.bytes = needs.vram}, "an image", &base, error));
    g.at = lay_out(g.vision, tokens, base);
    g.x = encoding->memory;
    g.pixels = g.x + (size_t)g.patches * g.vision->hidden_size;
    g.rope = g.pixels + (size_t)g.patches * MR_PATCH_VALUES;
    run(&g, deadline);
    mr_stream_sync(g.gpu->stream);
    mr_vram_pool_free_workspace(&g.gpu->pool);
    return g.status != MORAINE_OK ? g.status : mr_device_check(g.gpu->device, error);
}
