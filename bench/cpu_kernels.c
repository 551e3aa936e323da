/* Measures the CPU kernels on weights that are cold in RAM, beside the rate at which that RAM can be read.
 *
 *     cpu_kernels [THREADS]
 *
 * Every figure is a median, so that other programs disturb it little. */
#include "backend/cpu/kernels.h"

#include <stdio.h>
#include <stdlib.h>

#define MEMORY_BYTES MR_GIB /* several times the largest caches */
#define FIGURE_SECONDS 0.025

enum { HIDDEN_SIZE = 2560, HIDDEN = 640, MAX_EXPERTS = 64, MAX_PICKS = 4 * MAX_EXPERTS, MAX_SAMPLES = 400 };
enum { ITEM_ROWS = 32, ITEMS_PER_THREAD = 32, PREFILL_ROWS = 48 };

typedef struct bench {
    mr_thread_pool *pool;
    uint8_t *memory;
    size_t used;
    const uint8_t *weights; /* of the run in progress */

    mr_cpu_kernels kernels;
    mr_cpu_experts *experts;
    mr_moe moe;
    mr_matrix matrix; /* of one item */
    uint32_t count;   /* items, or experts */
    uint32_t rows;    /* inputs to each */

    float *input, *out;
    uint8_t *packed, *scratch;
} bench;

/* Random codes. Bits 6 to 4 of every odd byte are 011, so that whichever bytes are a float or a
 * scale, it is an ordinary one. */
static void fill_item(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    uint64_t *words = (uint64_t *)(((bench *)context)->memory + item * MR_MIB);
    uint64_t bits = item + 1;
    for (size_t i = 0; i < MR_MIB / sizeof *words; i++) {
        bits = bits * 6364136223846793005U + 1442695040888963407U;
        words[i] = ((bits ^ bits >> 32) & ~0x4000400040004000U) | 0x3000300030003000U;
    }
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Seconds for a run, each on the `bytes` that were read longest ago. */
static double time_cold(bench *b, size_t bytes, void (*run)(bench *)) {
    double samples[MAX_SAMPLES];
    size_t count = 0;
    mr_thread_pool_wake(b->pool);
    for (double total = 0; count < 3 || (total < FIGURE_SECONDS && count < MAX_SAMPLES);) {
        if (b->used + bytes > MEMORY_BYTES)
            b->used = 0;
        b->weights = b->memory + b->used;
        b->used += mr_round_up(bytes, 4096);
        double start = mr_seconds();
        run(b);
        samples[count] = mr_seconds() - start;
        total += samples[count++];
    }
    qsort(samples, count, sizeof *samples, compare);
    return samples[count / 2];
}

static void read_item(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const bench *b = context;
    const volatile uint8_t *bytes = b->weights + item * mr_matrix_bytes(&b->matrix);
    for (size_t at = 0, end = mr_matrix_bytes(&b->matrix); at < end; at += MR_CACHE_LINE) {
        if (at % MR_FAR_BYTES == 0)
            mr_prefetch_far((const uint8_t *)bytes + at);
        (void)bytes[at];
    }
}

static void run_reads(bench *b) {
    mr_thread_pool_run(b->pool, b->count, read_item, b);
}

static void matmul_item(void *context, uint32_t item, uint32_t thread) {
    const bench *b = context;
    float out[PREFILL_ROWS * ITEM_ROWS];
    mr_matmul matmul = {
        b->matrix, b->packed, mr_input_bytes(b->kernels.input_format[b->matrix.type], HIDDEN_SIZE), b->rows,
        out,       ITEM_ROWS, b->scratch + thread * mr_matmul_scratch_bytes(HIDDEN_SIZE),           true,
        NULL};
    matmul.weights.data = b->weights + item * mr_matrix_bytes(&b->matrix);
    b->kernels.matmul[b->matrix.type](&matmul);
}

static void run_matmuls(bench *b) {
    mr_thread_pool_run(b->pool, b->count, matmul_item, b);
}

static void run_experts(bench *b) {
    mr_expert_task tasks[MAX_EXPERTS];
    uint32_t rows[MAX_PICKS];
    for (uint32_t expert = 0; expert < b->count; expert++) {
        tasks[expert] = (mr_expert_task){.first = expert * b->rows, .count = b->rows};
        for (int part = 0; part < MR_PARTS; part++)
            tasks[expert].parts[part] =
                b->weights + expert * mr_expert_bytes(&b->moe) + mr_expert_offset(&b->moe, part);
        for (uint32_t row = 0; row < b->rows; row++)
            rows[expert * b->rows + row] = row;
    }
    mr_cpu_experts_run(b->experts, &b->moe, tasks, b->count, rows, b->input, HIDDEN_SIZE, b->out);
}

static mr_matrix shape(mr_type type, uint32_t rows, uint32_t cols) {
    return (mr_matrix){.type = type, .rows = rows, .cols = cols, .row_bytes = mr_type_bytes(type, cols)};
}

static double gigabytes_per_second(bench *b, uint32_t threads, uint32_t rows, void (*run)(bench *)) {
    mr_thread_pool_limit(b->pool, threads);
    b->count = MR_MIN(threads, 64) * ITEMS_PER_THREAD;
    b->rows = rows;
    size_t bytes = b->count * mr_matrix_bytes(&b->matrix);
    return (double)bytes / time_cold(b, bytes, run) / 1e9;
}

static void report_type(bench *b, mr_type type) {
    uint32_t threads = mr_thread_pool_threads(b->pool);
    mr_input_format format = b->kernels.input_format[type];
    for (size_t row = 0; row < PREFILL_ROWS; row++)
        b->kernels.pack[format](b->input + row * HIDDEN_SIZE, HIDDEN_SIZE,
                                b->packed + row * mr_input_bytes(format, HIDDEN_SIZE));
    b->matrix = shape(type, ITEM_ROWS, HIDDEN_SIZE);
    printf("%-16s %9.1f", mr_type_describe(type)->name, gigabytes_per_second(b, 1, 1, run_matmuls));
    printf(" %9.1f", gigabytes_per_second(b, threads, 1, run_matmuls));
    printf(" %9.1f", gigabytes_per_second(b, threads, 4, run_matmuls));
    double products_per_byte = (double)PREFILL_ROWS * HIDDEN_SIZE / (double)b->matrix.row_bytes;
    printf(" %17.0f\n", products_per_byte * gigabytes_per_second(b, threads, PREFILL_ROWS, run_matmuls));
}

static void report_experts(bench *b, mr_type gate, mr_type down) {
    static const uint32_t loads[][2] = {{1, 1}, {2, 1}, {4, 1}, {MAX_EXPERTS, 3}};
    b->moe.routed[MR_GATE] = b->moe.routed[MR_UP] = shape(gate, HIDDEN, HIDDEN_SIZE);
    b->moe.routed[MR_DOWN] = shape(down, HIDDEN_SIZE, HIDDEN);
    printf("%-8s %-7s", mr_type_describe(gate)->name, mr_type_describe(down)->name);
    for (size_t i = 0; i < MR_COUNT(loads); i++) {
        b->count = loads[i][0];
        b->rows = loads[i][1];
        printf(" %*.1f", b->rows == 1 ? 9 : 17,
               1e6 * time_cold(b, b->count * mr_expert_bytes(&b->moe), run_experts));
    }
    putchar('\n');
}

static moraine_status report_level(bench *b, mr_cpu_level level, moraine_error *error) {
    mr_weights weights = {.dims = {.hidden_size = HIDDEN_SIZE, .expert_width = HIDDEN}};
    MR_TRY(mr_cpu_kernels_init(&b->kernels, level, error));
    MR_TRY(mr_cpu_experts_new(&weights, level, b->pool, MAX_PICKS, &b->experts, error));

    printf("\n%-16s %9s %9s %9s %17s\n", mr_cpu_level_name(level), "1 thread", "all", "4 rows", "48 rows");
    printf("%-16s %9s %9s %9s %17s\n", "", "GB/s", "GB/s", "GB/s", "G products/s");
#define REPORT_TYPE(name, id, values, bytes) report_type(b, MR_##name);
    MR_TYPES(REPORT_TYPE)
#undef REPORT_TYPE

    printf("\n%-16s %9s %9s %9s %17s\n", "microseconds", "1 expert", "2", "4", "64 of 3 rows");
    report_experts(b, MR_Q2_0, MR_Q2_0);
    report_experts(b, MR_IQ2_XS, MR_Q2_0);
    report_experts(b, MR_IQ2_S, MR_IQ4_NL);
    report_experts(b, MR_IQ3_XXS, MR_IQ4_NL);
    report_experts(b, MR_IQ3_S, MR_IQ4_NL);
    report_experts(b, MR_Q4_K, MR_Q5_1);
    report_experts(b, MR_IQ4_NL, MR_IQ4_NL);
    report_experts(b, MR_MXFP4, MR_MXFP4);
    report_experts(b, MR_NVFP4, MR_NVFP4);
    mr_cpu_experts_free(b->experts);
    return MORAINE_OK;
}

static moraine_status report(bench *b, uint32_t threads, moraine_error *error) {
    MR_TRY(mr_thread_pool_new(threads, &b->pool, error));
    size_t row_bytes = mr_max_input_bytes(HIDDEN_SIZE);
    size_t buffer_bytes =
        (2 * PREFILL_ROWS + MAX_PICKS) * row_bytes + threads * mr_matmul_scratch_bytes(HIDDEN_SIZE);
    b->memory = mr_pages_alloc(MEMORY_BYTES + buffer_bytes);
    if (!b->memory)
        return mr_fail_memory(error, "the weights");
    b->input = (float *)(b->memory + MEMORY_BYTES);
    b->out = b->input + (size_t)PREFILL_ROWS * HIDDEN_SIZE;
    b->packed = (uint8_t *)(b->out + (size_t)MAX_PICKS * HIDDEN_SIZE);
    b->scratch = b->packed + PREFILL_ROWS * row_bytes;
    for (size_t i = 0; i < (size_t)PREFILL_ROWS * HIDDEN_SIZE; i++)
        b->input[i] = sinf((float)i);
    mr_thread_pool_run(b->pool, MEMORY_BYTES / MR_MIB, fill_item, b);

    b->matrix = shape(MR_F32, ITEM_ROWS, HIDDEN_SIZE);
    printf("reading RAM: %.1f GB/s with 1 thread, ", gigabytes_per_second(b, 1, 0, run_reads));
    printf("%.1f with %u\n", gigabytes_per_second(b, threads, 0, run_reads), threads);
    b->matrix.rows = 0;
    printf("an empty job: %.2f microseconds\n", 1e6 * time_cold(b, 0, run_reads));

    moraine_status status = MORAINE_OK;
    for (mr_cpu_level level = MR_CPU_AVX2; level <= mr_cpu_detect() && status == MORAINE_OK; level++)
        status = report_level(b, level, error);
    mr_pages_free(b->memory, MEMORY_BYTES + buffer_bytes);
    return status;
}

int main(int argc, char **argv) {
    uint32_t threads = argc > 1 ? (uint32_t)strtoul(argv[1], NULL, 10) : mr_thread_pool_default_threads();
    bench b = {0};
    moraine_error error;
    moraine_status status = report(&b, threads, &error);
    mr_thread_pool_free(b.pool);
    if (status != MORAINE_OK)
        fprintf(stderr, "cpu_kernels: %s\n", error.message);
    return status != MORAINE_OK;
}
