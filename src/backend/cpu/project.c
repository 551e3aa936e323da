/* Dense projections, matrix-vector in decode and matrix-matrix in prefill, split into items for the thread
 * pool. */
#include "backend/cpu/pass.h"

enum {
    ITEM_BYTES = 32 * 1024, /* of weights: long enough to stream, short enough to balance */
    ITEM_INPUTS = 96,       /* enough to pay for unpacking the weights */
};

typedef struct job {
    mr_cpu *cpu;
    const float *input;
    uint32_t rows, cols;
    bool wanted[MR_INPUT_FORMATS];
    const mr_cpu_projection *projections;
    uint32_t item_rows[MR_MAX_PROJECTIONS]; /* of the matrix */
    uint32_t slices[MR_MAX_PROJECTIONS];
    uint32_t all_slices;
    uint32_t out_stride; /* 0 for each matrix's own rows */
} job;

static void pack_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const job *work = context;
    for (mr_input_format format = MR_INPUT_Q8_QUADS; format < MR_INPUT_FORMATS; format++)
        if (work->wanted[format])
            work->cpu->kernels.pack[format](work->input + (size_t)row * work->cols, work->cols,
                                            work->cpu->packed[format] +
                                                row * mr_input_bytes(format, work->cols));
}

/* Mapped files lie on small pages. Touching those of the next item has their addresses translated together,
 * and before the kernel's reading ahead comes to them. */
static void touch_next_pages(const mr_matrix *item) {
    const size_t bytes = mr_matrix_bytes(item);
    for (size_t at = bytes; at < 2 * bytes; at += MR_SMALL_PAGE)
        __builtin_prefetch(item->data + at + (size_t)3 * MR_SMALL_PAGE, 0, 2);
}

static void matmul_item(void *context, uint32_t item, uint32_t thread) {
    const job *work = context;
    const mr_cpu *cpu = work->cpu;
    size_t first_input = (size_t)(item / work->all_slices) * ITEM_INPUTS;
    uint32_t slice = item % work->all_slices;
    size_t which = 0;
    while (slice >= work->slices[which])
        slice -= work->slices[which++];

    const mr_matrix *matrix = work->projections[which].matrix;
    uint32_t first_row = slice * work->item_rows[which];
    mr_input_format format = cpu->kernels.input_format[matrix->type];
    bool packed = format != MR_INPUT_F32;
    const uint8_t *inputs = packed ? cpu->packed[format] : (const uint8_t *)work->input;
    size_t input_bytes = packed ? mr_input_bytes(format, work->cols) : work->cols * sizeof(float);
    const size_t out_stride = work->out_stride ? work->out_stride : matrix->rows;
    const mr_matrix weights = mr_matrix_slice(*matrix, first_row, work->item_rows[which]);
    if (weights.file)
        touch_next_pages(&weights);
    const mr_matmul matmul = {
        .weights = weights,
        .inputs = inputs + first_input * input_bytes,
        .input_bytes = input_bytes,
        .count = (uint32_t)MR_MIN(ITEM_INPUTS, work->rows - first_input),
        .out = work->projections[which].out + first_input * out_stride + first_row,
        .out_stride = out_stride,
        .scratch = mr_cpu_scratch(cpu, thread),
        .long_run = true,
    };
    cpu->kernels.matmul[matrix->type](&matmul);
    mr_matmul_scale(&matmul, mr_matrix_scale(matrix));
}

static void project(mr_cpu *cpu, const float *input, uint32_t rows, const mr_cpu_projection *projections,
                    uint32_t count, uint32_t out_stride) {
    job work = {
        .cpu = cpu, .input = input, .rows = rows, .projections = projections, .out_stride = out_stride};
    uint32_t granule = rows > MR_DECODE_ROWS ? MR_PANEL_ROWS : 4;
    for (uint32_t i = 0; i < count; i++) {
        const mr_matrix *matrix = projections[i].matrix;
        if (matrix->rows == 0)
            continue;
        work.cols = matrix->cols;
        work.wanted[cpu->kernels.input_format[matrix->type]] = true;
        work.item_rows[i] = (uint32_t)mr_round_up(mr_divide_up(ITEM_BYTES, matrix->row_bytes), granule);
        work.slices[i] = (uint32_t)mr_divide_up(matrix->rows, work.item_rows[i]);
        work.all_slices += work.slices[i];
    }
    if (work.wanted[MR_INPUT_Q8_QUADS] || work.wanted[MR_INPUT_Q8_PLANES])
        mr_thread_pool_run(cpu->pool, rows, pack_row, &work);
    mr_thread_pool_run(cpu->pool, work.all_slices * (uint32_t)mr_divide_up(rows, ITEM_INPUTS), matmul_item,
                       &work);
}

void mr_cpu_project(mr_cpu *cpu, const float *input, uint32_t rows, const mr_cpu_projection *projections,
                    uint32_t count) {
    project(cpu, input, rows, projections, count, 0);
}

void mr_cpu_project_head(mr_cpu *cpu, const float *input, uint32_t rows, mr_cpu_projection head,
                         mr_slice_set skipped) {
    for (mr_token_range range = {0}; mr_slices_next_range(skipped, head.matrix->rows, &range);) {
        const mr_matrix part = mr_matrix_slice(*head.matrix, range.first, range.end - range.first);
        project(cpu, input, rows, &(mr_cpu_projection){&part, head.out + range.first}, 1, head.matrix->rows);
    }
}
