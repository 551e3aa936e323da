/* The routed experts' FFNs, in two jobs of the thread pool: gate and up, then down. An item is a slice of one
 * expert's rows, so even a single expert is read by every thread. A thread quantises (packs) the inputs of
 * its expert for itself, which takes less time than a further job would, and less than fetching them from
 * another core. */
#include "backend/cpu/arena.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIECE_PICKS = 48, /* an expert with more picks is done in several pieces */
    HIDDEN_ROWS = 16, /* of gate and up in an item: a cache line of results for each pick */
    DOWN_ROWS = 64,
};

typedef struct worker {
    _Alignas(MR_CACHE_LINE) uint64_t job; /* with `piece`: whose inputs `packed` holds */
    uint32_t piece;
    uint8_t *packed[2]; /* the second is for an up whose input format differs from its gate's */
    void *scratch;
} worker;

struct mr_cpu_experts {
    mr_cpu_kernels kernels;
    mr_thread_pool *pool;
    mr_cpu_arena arena;
    worker *workers;
    mr_expert_task *pieces;
    float *hidden; /* [picks][hidden_stride] */
    size_t hidden_stride;
    uint64_t jobs;
};

typedef struct job {
    const mr_cpu_experts *experts;
    const mr_moe *moe;
    uint64_t number;
    uint32_t slices;      /* of each piece */
    const uint32_t *rows; /* of `input`, for each pick; NULL if it has a row for each */
    const float *input;
    size_t stride;
    float *out;
    size_t out_stride;
} job;

static void lay_out(mr_cpu_experts *experts, const mr_dims *dims, uint32_t threads, uint32_t max_picks) {
    mr_cpu_arena *arena = &experts->arena;
    uint32_t widest = MR_MAX(dims->hidden_size, dims->expert_width);
    experts->hidden_stride = mr_round_up(dims->expert_width, HIDDEN_ROWS);
    experts->hidden = mr_cpu_arena_floats(arena, max_picks, experts->hidden_stride);
    experts->pieces = mr_cpu_arena_take(arena, max_picks, sizeof *experts->pieces);
    experts->workers = mr_cpu_arena_take(arena, threads, sizeof *experts->workers);
    for (uint32_t thread = 0; thread < threads; thread++) {
        worker self = {.scratch = mr_cpu_arena_take(arena, 1, mr_matmul_scratch_bytes(widest))};
        for (size_t i = 0; i < MR_COUNT(self.packed); i++)
            self.packed[i] =
                mr_cpu_arena_take(arena, MR_MIN(max_picks, PIECE_PICKS), mr_max_input_bytes(widest));
        if (experts->workers)
            experts->workers[thread] = self;
    }
}

uint64_t mr_cpu_experts_measure(const mr_weights *weights, uint32_t threads, uint32_t max_picks) {
    mr_cpu_experts experts = {0};
    lay_out(&experts, &weights->dims, threads, max_picks);
    return sizeof experts + mr_cpu_arena_footprint(&experts.arena);
}

moraine_status mr_cpu_experts_new(const mr_weights *weights, mr_cpu_level level, mr_thread_pool *pool,
                                  uint32_t max_picks, mr_cpu_experts **experts, moraine_error *error) {
    *experts = NULL;
    mr_cpu_experts local = {.pool = pool};
    MR_TRY(mr_cpu_kernels_init(&local.kernels, level, error));
    lay_out(&local, &weights->dims, mr_thread_pool_threads(pool), max_picks);
    mr_cpu_experts *made = malloc(sizeof *made);
    if (!made || !mr_cpu_arena_allocate(&local.arena)) {
        free(made);
        return mr_fail_memory(error, "the experts' activations");
    }
    lay_out(&local, &weights->dims, mr_thread_pool_threads(pool), max_picks);
    *made = local;
    *experts = made;
    return MORAINE_OK;
}

void mr_cpu_experts_free(mr_cpu_experts *experts) {
    if (experts)
        mr_cpu_arena_free(&experts->arena);
    free(experts);
}

/* True unless this thread's last item was of the same piece. */
static bool switch_piece(worker *self, const job *work, uint32_t piece) {
    bool fresh = self->job != work->number || self->piece != piece;
    self->job = work->number;
    self->piece = piece;
    return fresh;
}

/* The matmul of one slice, still without its `out`. */
static mr_matmul slice_of(const job *work, const worker *self, const mr_expert_task *piece, int part,
                          uint32_t first, uint32_t rows) {
    mr_matrix matrix = work->moe->routed[part];
    matrix.data = piece->parts[part];
    return (mr_matmul){.weights = mr_matrix_slice(matrix, first, rows),
                       .inputs = self->packed[0],
                       .input_bytes =
                           mr_input_bytes(work->experts->kernels.input_format[matrix.type], matrix.cols),
                       .count = piece->count,
                       .scratch = self->scratch};
}

/* Kernels read ahead of where they are. This covers their start, and arrives while the inputs are packed. */
static void prefetch_start(const mr_matrix *weights) {
    for (size_t at = 0; at < MR_MIN(MR_PREFETCH_BYTES, mr_matrix_bytes(weights)); at += MR_CACHE_LINE)
        __builtin_prefetch(weights->data + at, 0, 2);
}

static void pack_inputs(const job *work, const mr_expert_task *piece, const mr_matmul *matmul,
                        uint8_t *packed) {
    const mr_cpu_kernels *kernels = &work->experts->kernels;
    for (size_t i = 0; i < piece->count; i++) {
        size_t row = work->rows ? work->rows[piece->first + i] : piece->first + i;
        kernels->pack[kernels->input_format[matmul->weights.type]](
            work->input + row * work->stride, matmul->weights.cols, packed + i * matmul->input_bytes);
    }
}

static void multiply(const job *work, const mr_expert_task *piece, int part, const mr_matmul *matmul) {
    work->experts->kernels.matmul[matmul->weights.type](matmul);
    if (work->moe->scales)
        mr_matmul_scale(matmul, work->moe->scales[MR_PARTS * piece->index + part]);
}

static void gate_and_up(void *context, uint32_t item, uint32_t thread) {
    const job *work = context;
    const mr_cpu_experts *experts = work->experts;
    const mr_cpu_kernels *kernels = &experts->kernels;
    worker *self = &experts->workers[thread];
    const mr_expert_task *piece = &experts->pieces[item / work->slices];
    uint32_t first = item % work->slices * HIDDEN_ROWS;

    mr_matmul gate = slice_of(work, self, piece, MR_GATE, first, HIDDEN_ROWS);
    mr_matmul up = slice_of(work, self, piece, MR_UP, first, HIDDEN_ROWS);
    if (kernels->input_format[gate.weights.type] != kernels->input_format[up.weights.type])
        up.inputs = self->packed[1];
    if (switch_piece(self, work, item / work->slices)) {
        prefetch_start(&gate.weights);
        pack_inputs(work, piece, &gate, self->packed[0]);
        prefetch_start(&up.weights);
        if (up.inputs != gate.inputs)
            pack_inputs(work, piece, &up, self->packed[1]);
    }

    float gates[PIECE_PICKS * HIDDEN_ROWS];
    float ups[PIECE_PICKS * HIDDEN_ROWS];
    size_t rows = gate.weights.rows;
    gate.out = gates;
    up.out = ups;
    gate.out_stride = up.out_stride = rows;
    multiply(work, piece, MR_GATE, &gate);
    multiply(work, piece, MR_UP, &up);
    mr_swiglu(kernels, gates, ups, piece->count * rows);
    for (size_t i = 0; i < piece->count; i++)
        memcpy(experts->hidden + (piece->first + i) * experts->hidden_stride + first, gates + i * rows,
               rows * sizeof(float));
}

static void down(void *context, uint32_t item, uint32_t thread) {
    const job *work = context;
    worker *self = &work->experts->workers[thread];
    const mr_expert_task *piece = &work->experts->pieces[item / work->slices];
    uint32_t first = item % work->slices * DOWN_ROWS;

    mr_matmul matmul = slice_of(work, self, piece, MR_DOWN, first, DOWN_ROWS);
    if (switch_piece(self, work, item / work->slices)) {
        prefetch_start(&matmul.weights);
        pack_inputs(work, piece, &matmul, self->packed[0]);
    }
    matmul.out = work->out + piece->first * work->out_stride + first;
    matmul.out_stride = work->out_stride;
    multiply(work, piece, MR_DOWN, &matmul);
}

void mr_cpu_experts_run(mr_cpu_experts *experts, const mr_moe *moe, const mr_expert_task *tasks,
                        uint32_t task_count, const uint32_t *rows, const float *input, size_t stride,
                        float *out) {
    mr_cpu_experts_run_beside(experts, moe, tasks, task_count, rows, input, stride, out, (mr_side_task){0});
}

void mr_cpu_experts_run_beside(mr_cpu_experts *experts, const mr_moe *moe, const mr_expert_task *tasks,
                               uint32_t task_count, const uint32_t *rows, const float *input, size_t stride,
                               float *out, mr_side_task side) {
    uint32_t pieces = 0;
    for (const mr_expert_task *task = tasks; task < tasks + task_count; task++)
        for (uint32_t done = 0; done < task->count; done += PIECE_PICKS) {
            mr_expert_task *piece = &experts->pieces[pieces++];
            *piece = *task;
            piece->first += done;
            piece->count = MR_MIN(PIECE_PICKS, task->count - done);
        }

    job work = {.experts = experts,
                .moe = moe,
                .number = ++experts->jobs,
                .slices = (uint32_t)mr_divide_up(moe->routed[MR_GATE].rows, HIDDEN_ROWS),
                .rows = rows,
                .input = input,
                .stride = stride};
    mr_thread_pool_run_beside(experts->pool, pieces * work.slices, gate_and_up, &work, side);

    work.number = ++experts->jobs;
    work.slices = (uint32_t)mr_divide_up(moe->routed[MR_DOWN].rows, DOWN_ROWS);
    work.rows = NULL;
    work.input = experts->hidden;
    work.stride = experts->hidden_stride;
    work.out = out;
    work.out_stride = stride;
    mr_thread_pool_run(experts->pool, pieces * work.slices, down, &work);
}
