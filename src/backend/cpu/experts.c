/* The routed experts' FFNs, in two jobs of the thread pool: gate and up, then down. An item is a slice of one
 * expert's rows, so even a single expert is read by every thread. A thread quantises (packs) the inputs of
 * its expert for itself, which takes less time than a further job would, and less than fetching them from
 * another core.
 *
 * An item prefetches a later one of its thread, and the last of gate and up prefetch the first of down. So
 * memory stays busy from one matrix and job to the next, and reads nothing in vain. */
#include "backend/cpu/arena.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIECE_PICKS = 48, /* an expert with more picks is done in several pieces */
    HIDDEN_ROWS = 16, /* of gate and up in a short item: a cache line of results for each pick */
    DOWN_ROWS = 64,
    LONG_ITEMS = 2, /* times as many rows, once there are as many pieces for each thread */
};

typedef struct worker {
    _Alignas(MR_CACHE_LINE) uint64_t job; /* with `piece`: whose inputs `packed` holds */
    uint32_t piece;
    mr_share gate_items, down_items; /* its own */
    uint8_t *packed[2];              /* the second is for an up whose input format differs from its gate's */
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
    uint32_t pieces;
    uint32_t gate_rows, down_rows;     /* of a slice */
    uint32_t gate_slices, down_slices; /* of each piece */
    const uint32_t *rows;              /* of `input`, for each pick; NULL if it has a row for each */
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

/* True for the thread's first item of a job. */
static bool join(worker *self, const job *work, uint32_t thread) {
    if (self->job == work->number)
        return false;
    self->job = work->number;
    self->piece = UINT32_MAX;
    self->gate_items = mr_thread_pool_share(work->experts->pool, work->pieces * work->gate_slices, thread);
    self->down_items = mr_thread_pool_share(work->experts->pool, work->pieces * work->down_slices, thread);
    return true;
}

/* True unless this thread's last item was of the same piece. */
static bool switch_piece(worker *self, uint32_t piece) {
    const bool fresh = self->piece != piece;
    self->piece = piece;
    return fresh;
}

static bool is_in(mr_share share, uint32_t item) {
    return item >= share.first && item < share.end;
}

static const uint8_t *weights_of(const job *work, int part, uint32_t item) {
    const uint32_t slices = part == MR_DOWN ? work->down_slices : work->gate_slices;
    const size_t bytes =
        (part == MR_DOWN ? work->down_rows : work->gate_rows) * work->moe->routed[part].row_bytes;
    return work->experts->pieces[item / slices].parts[part] + item % slices * bytes;
}

/* The slice that the thread reads two after this one, as gate and up are two slices. If there is none, it is
 * this one, which costs nothing more. */
static const uint8_t *weights_ahead(const job *work, const worker *self, int part, uint32_t item) {
    const mr_share gates = self->gate_items, downs = self->down_items;
    if (part != MR_DOWN && is_in(gates, item) && item + 1 < gates.end)
        return weights_of(work, part, item + 1);
    const uint32_t next = part == MR_DOWN ? item + 2 : downs.first + (part == MR_UP);
    const bool follows = is_in(part == MR_DOWN ? downs : gates, item) && next < downs.end;
    return follows ? weights_of(work, MR_DOWN, next) : weights_of(work, part, item);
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

static const float *input_of(const job *work, size_t pick) {
    return work->input + (work->rows ? work->rows[pick] : pick) * work->stride;
}

/* For an item that no earlier one has prefetched. Its first input goes first, so that packing it need not
 * wait for the weights. */
static void prefetch_now(const float *input, const mr_matrix *gate, const mr_matrix *up) {
    for (size_t at = 0; at < gate->cols; at += MR_CACHE_LINE / sizeof *input)
        __builtin_prefetch(input + at, 0, 2);
    for (size_t at = 0; at < MR_MIN(mr_matrix_bytes(gate), mr_matrix_bytes(up)); at += MR_CACHE_LINE) {
        __builtin_prefetch(gate->data + at, 0, 2);
        __builtin_prefetch(up->data + at, 0, 2);
    }
}

static void pack_inputs(const job *work, const mr_expert_task *piece, const mr_matmul *matmul,
                        uint8_t *packed) {
    const mr_cpu_kernels *kernels = &work->experts->kernels;
    for (size_t i = 0; i < piece->count; i++)
        kernels->pack[kernels->input_format[matmul->weights.type]](
            input_of(work, piece->first + i), matmul->weights.cols, packed + i * matmul->input_bytes);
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
    const mr_expert_task *piece = &experts->pieces[item / work->gate_slices];
    uint32_t first = item % work->gate_slices * work->gate_rows;

    mr_matmul gate = slice_of(work, self, piece, MR_GATE, first, work->gate_rows);
    mr_matmul up = slice_of(work, self, piece, MR_UP, first, work->gate_rows);
    if (kernels->input_format[gate.weights.type] != kernels->input_format[up.weights.type])
        up.inputs = self->packed[1];
    if (join(self, work, thread) || !is_in(self->gate_items, item))
        prefetch_now(input_of(work, piece->first), &gate.weights, &up.weights);
    gate.ahead = weights_ahead(work, self, MR_GATE, item);
    up.ahead = weights_ahead(work, self, MR_UP, item);
    if (switch_piece(self, item / work->gate_slices)) {
        pack_inputs(work, piece, &gate, self->packed[0]);
        if (up.inputs != gate.inputs)
            pack_inputs(work, piece, &up, self->packed[1]);
    }

    float gates[PIECE_PICKS * LONG_ITEMS * HIDDEN_ROWS];
    float ups[PIECE_PICKS * LONG_ITEMS * HIDDEN_ROWS];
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
    const mr_expert_task *piece = &work->experts->pieces[item / work->down_slices];
    uint32_t first = item % work->down_slices * work->down_rows;

    mr_matmul matmul = slice_of(work, self, piece, MR_DOWN, first, work->down_rows);
    join(self, work, thread);
    matmul.ahead = is_in(self->down_items, item) ? weights_ahead(work, self, MR_DOWN, item) : NULL;
    if (switch_piece(self, item / work->down_slices))
        pack_inputs(work, piece, &matmul, self->packed[0]);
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

    const uint32_t length = pieces >= LONG_ITEMS * mr_thread_pool_threads(experts->pool) ? LONG_ITEMS : 1;
    job work = {
        .experts = experts,
        .moe = moe,
        .number = ++experts->jobs,
        .pieces = pieces,
        .gate_rows = length * HIDDEN_ROWS,
        .down_rows = length * DOWN_ROWS,
        .gate_slices = (uint32_t)mr_divide_up(moe->routed[MR_GATE].rows, (uint64_t)length * HIDDEN_ROWS),
        .down_slices = (uint32_t)mr_divide_up(moe->routed[MR_DOWN].rows, (uint64_t)length * DOWN_ROWS),
        .rows = rows,
        .input = input,
        .stride = stride};
    mr_thread_pool_run_beside(experts->pool, pieces * work.gate_slices, gate_and_up, &work, side);

    work.number = ++experts->jobs;
    work.rows = NULL;
    work.input = experts->hidden;
    work.stride = experts->hidden_stride;
    work.out = out;
    work.out_stride = stride;
    mr_thread_pool_run(experts->pool, pieces * work.down_slices, down, &work);
}
