/* The inputs of a pass: n-gram hashes, RoPE angles, batches and prefetched rows. */
#include "base/hash.h"
#include "base/os_write.h"
#include "model/inputs.h"
#include "model/rope.h"
#include "model/row_reader.h"
#include "support/contains.h"
#include "support/golden.h"
#include "support/scratch.h"

#include <math.h>
#include <unistd.h>

enum { HEADS = 16, END = 248044, VOCABULARY = 1000, ROW_BYTES = 90, MAX_ROWS = 300, TOKENS = 1000 };

/* That of Qwen3.8-Flash-Next, if `base` is 20 million. */
static mr_ngram_hash real_hash(uint64_t base) {
    static const uint64_t excess[HEADS] = {3,  23, 33,  47,  59,  63,  69,  77,
                                           81, 93, 107, 147, 153, 159, 161, 171};
    mr_ngram_hash hash = {.multipliers = {23703573157769, 20109073645365, 8052911324071}, .end_token = END};
    for (int head = 0; head < HEADS; head++) {
        hash.sizes[head] = base + excess[head];
        hash.offsets[head + 1] = hash.offsets[head] + hash.sizes[head];
    }
    return hash;
}

static void the_real_hash(void **state) {
    (void)state;
    static const moraine_token tokens[] = {9707, 11, 1234, END, 9707};
    static const uint32_t cases[][5] = {
        /* position, then rows 0, 7, 8 and 15 */
        {0, 16410909, 152932897, 169641436, 300984276},
        {2, 13733239, 158499163, 163014067, 315257268},
        {4, 16410909, 152932897, 169641436, 300984276},
    };
    mr_ngram_hash hash = real_hash(20000000);
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        uint32_t rows[HEADS];
        mr_ngram_rows(&hash, HEADS, tokens, cases[i][0], rows);
        uint32_t got[] = {cases[i][0], rows[0], rows[7], rows[8], rows[15]};
        assert_memory_equal(got, cases[i], sizeof got);
    }
}

static void the_hash_of_pico(void **state) {
    (void)state;
    mr_model *model;
    assert_ok(mr_model_open(NULL, &model, &error));
    json_object *cases = golden_load("layers"), *golden = json_object_array_get_idx(cases, 0);
    size_t count;
    int32_t *tokens = golden_integers(golden_field(golden, "tokens"), &count);
    int32_t *expected = golden_integers(golden_field(golden, "ngram_rows"), NULL);
    for (size_t position = 0; position < count; position++) {
        uint32_t rows[4];
        mr_ngram_rows(&model->hash, 4, tokens, (uint32_t)position, rows);
        assert_memory_equal(rows, expected + 4 * position, sizeof rows);
    }
    free(expected);
    free(tokens);
    json_object_put(cases);
    mr_model_close(model);
}

static mr_rope_angles rope_at(uint32_t position) {
    static mr_rope_table table;
    if (table.frequencies[0] == 0)
        mr_rope_table_init(&table, &(mr_dims){.rope_base = 1e7F});
    mr_rope_angles angles;
    mr_rope_at(&table, position, &angles);
    return angles;
}

static void rope_is_exact_to_the_end_of_the_context(void **state) {
    (void)state;
    static const uint32_t positions[] = {0, 1, 127, 128, 262143, 5, 100001, 262016, 16777215};
    for (size_t i = 0; i < MR_COUNT(positions); i++) {
        mr_rope_angles angles = rope_at(positions[i]);
        for (int j = 0; j < MR_ROPE / 2; j++) {
            long double angle = positions[i] * powl(1e7L, -j / 32.0L);
            double off =
                (double)fmaxl(fabsl(angles.cos[j] - cosl(angle)), fabsl(angles.sin[j] - sinl(angle)));
            assert_at_most(off, 0x1p-24, "angle %d at position %u", j, positions[i]);
        }
    }
}

/* ---- Batches, from a model that has only an embedding and a table, in one file of noise ---- */

typedef struct fixture {
    mr_model model;
    mr_file file;
    uint8_t *bytes; /* a copy of the file */
    mr_inputs *inputs;
    moraine_token tokens[2][TOKENS];
} fixture;

static int set_up(void **state) {
    fixture *f = *state = allocate(1, sizeof *f);
    f->model.hash = real_hash(2000);
    uint32_t table_rows = (uint32_t)f->model.hash.offsets[HEADS];
    size_t embedding_bytes = (size_t)VOCABULARY * 110,
           size = embedding_bytes + (size_t)table_rows * ROW_BYTES;
    f->bytes = allocate(size, 1);
    for (size_t i = 0; i < size; i++)
        f->bytes[i] = (uint8_t)mr_random_at(1, i);
    for (size_t i = 0; i < (size_t)2 * TOKENS; i++)
        f->tokens[i % 2][i / 2] = (moraine_token)(mr_random_at(2, i) % VOCABULARY);
    assert_ok(mr_file_open(&f->file, scratch_write("rows", f->bytes, size), &error));

    mr_weights *weights = &f->model.weights;
    weights->dims = (mr_dims){.ngram_heads = HEADS, .rope_base = 1e7F};
    weights->embedding = (mr_matrix){f->file.data, &f->file, MR_Q3_K, VOCABULARY, 256, 110, 0};
    weights->ngram.table =
        (mr_matrix){f->file.data + embedding_bytes, &f->file, MR_IQ4_NL, table_rows, 160, ROW_BYTES, 0};
    assert_ok(mr_inputs_new(&f->model, MAX_ROWS, &f->inputs, &error));
    return 0;
}

static int tear_down(void **state) {
    fixture *f = *state;
    mr_inputs_free(f->inputs);
    mr_file_close(&f->file);
    free(f->bytes);
    free(f);
    return 0;
}

static void check_copy(const fixture *f, const mr_matrix *matrix, size_t id, const uint8_t *rows,
                       size_t index) {
    const uint8_t *expected = f->bytes + (matrix->data - f->file.data) + id * matrix->row_bytes;
    assert_memory_equal(rows + index * matrix->row_bytes, expected, matrix->row_bytes);
}

static void check_row(const fixture *f, const mr_batch *batch, size_t row, const moraine_token *tokens,
                      uint32_t position) {
    check_copy(f, &f->model.weights.embedding, (size_t)tokens[position], batch->embeddings, row);
    uint32_t ids[HEADS];
    mr_ngram_rows(&f->model.hash, HEADS, tokens, position, ids);
    for (size_t head = 0; head < HEADS; head++)
        check_copy(f, &f->model.weights.ngram.table, ids[head], batch->ngram_rows, row * HEADS + head);
    mr_rope_angles angles = rope_at(position);
    assert_memory_equal(&batch->rope[row], &angles, sizeof angles);
    if (position % 4 == 3) {
        angles = rope_at(position - 3);
        assert_memory_equal(&batch->block_rope[row], &angles, sizeof angles);
    }
}

static mr_batch check_batch(fixture *f, const mr_span *spans, uint32_t count) {
    mr_batch batch = {0};
    assert_ok(mr_inputs_build(f->inputs, spans, count, &batch, &error));
    assert_int_equal(batch.segment_count, count);
    uint32_t row = 0;
    for (uint32_t s = 0; s < count; s++) {
        const mr_segment *segment = &batch.segments[s];
        assert_true(segment->state == spans[s].state && segment->first_row == row);
        assert_true(segment->rows == spans[s].rows && segment->position == spans[s].position);
        for (uint32_t i = 0; i < spans[s].rows; i++)
            check_row(f, &batch, row++, spans[s].tokens, spans[s].position + i);
    }
    assert_int_equal(batch.rows, row);
    return batch;
}

static void check_span(fixture *f, int sequence, uint32_t position, uint32_t rows, uint32_t upcoming) {
    mr_span span = {.tokens = f->tokens[sequence], .position = position, .rows = rows, .upcoming = upcoming};
    check_batch(f, &span, 1);
}

static void spans_share_a_batch(void **state) {
    fixture *f = *state;
    mr_state states[2];
    const mr_span spans[] = {{&states[0], f->tokens[0], 126, 5, .logits = 2},
                             {&states[1], f->tokens[1], 0, 200, .logits = 1}};
    mr_batch batch = check_batch(f, spans, 2);
    assert_int_equal(batch.logit_count, 3);
    assert_memory_equal(batch.logit_rows, ((uint32_t[]){3, 4, 204}), 3 * sizeof(uint32_t));

    const mr_span too_many[] = {spans[1], spans[1]};
    moraine_error failure;
    assert_int_equal(mr_inputs_build(f->inputs, too_many, 2, &batch, &failure), MORAINE_ERROR_ARGUMENT);
    assert_contains(failure.message, "at most 300 rows");
}

static void any_pass_may_follow_a_read_ahead(void **state) {
    fixture *f = *state;
    check_span(f, 0, 0, MAX_ROWS, 700);   /* more than fits */
    check_span(f, 0, 300, MAX_ROWS, 100); /* exactly those */
    check_span(f, 0, 600, 40, 100);       /* fewer */
    check_span(f, 0, 640, 250, 100);      /* more */
    check_span(f, 1, 0, 1, 200);          /* others, in a decode pass */
    check_span(f, 0, 0, 280, 100);        /* others, in a chunk */
    const mr_span spans[] = {{NULL, f->tokens[1], 1, 30, .upcoming = 50},
                             {NULL, f->tokens[0], 280, 150, .upcoming = 50}};
    check_batch(f, spans, 2); /* behind another span; and the reader is freed while it works */
}

/* Other threads read a prefill's rows between the two steps, so the second reports their failure. */
static void a_prefill_reads_its_rows_late(void **state) {
    fixture *f = *state;
    const mr_span span = {.tokens = f->tokens[0], .rows = MAX_ROWS};
    mr_batch batch = {0};
    moraine_error failure;
    const mr_matrix *table = &f->model.weights.ngram.table;
    assert_int_equal(truncate(f->file.path, table->data - f->file.data + (off_t)table->row_bytes), 0);
    assert_ok(mr_inputs_begin(f->inputs, &span, 1, &batch, &error));
    assert_int_equal(mr_inputs_finish(f->inputs, &span, &batch, &failure), MORAINE_ERROR_IO);
    assert_contains(failure.message, f->file.path);
}

static void rows_on_disk(void **state) {
    fixture *f = *state;
    assert_int_equal(fsync(f->file.descriptor), 0);
    for (uint32_t rows = 1; rows <= 256; rows *= 16) {
        mr_file_evict(&f->file, f->file.data, f->file.size);
        check_span(f, 0, rows, rows, rows);
    }
}

static void compute_threads_share_short_lists(void **state) {
    fixture *f = *state;
    mr_thread_pool *pool;
    assert_ok(mr_thread_pool_new(3, &pool, &error));
    mr_inputs_share(f->inputs, pool);
    rows_on_disk(state);
    for (uint32_t rows = 1; rows <= MR_DECODE_ROWS; rows++)
        check_span(f, 1, 5, rows, 0);

    assert_int_equal(truncate(f->file.path, (off_t)f->file.size / 2), 0);
    const mr_span span = {.tokens = f->tokens[0], .rows = 4};
    mr_batch batch = {0};
    moraine_error failure;
    assert_int_equal(mr_inputs_build(f->inputs, &span, 1, &batch, &failure), MORAINE_ERROR_IO);
    assert_contains(failure.message, f->file.path);
    mr_thread_pool_free(pool);
}

/* Once the table is cut off, only rows that were really read ahead can be had. */
static void rows_are_read_ahead_and_failures_reported(void **state) {
    fixture *f = *state;
    enum { AHEAD = 1000 };
    const mr_matrix *table = &f->model.weights.ngram.table;
    uint32_t ids[AHEAD + 1];
    for (uint32_t i = 0; i <= AHEAD; i++)
        ids[i] = 31 * i;
    uint8_t *rows = allocate(AHEAD + 1, ROW_BYTES);
    mr_row_reader *reader;
    assert_ok(mr_row_reader_new(table, AHEAD, &reader, &error));
    mr_row_reader_read_ahead(reader, ids, AHEAD);
    assert_ok(mr_row_reader_read(reader, table, ids, 1, rows, &error)); /* waits for them all */

    assert_int_equal(truncate(f->file.path, 0), 0);
    assert_ok(mr_row_reader_read(reader, table, ids, AHEAD, rows, &error));
    for (size_t i = 0; i < AHEAD; i++)
        check_copy(f, table, ids[i], rows, i);
    moraine_error failure;
    assert_int_equal(mr_row_reader_read(reader, table, ids, AHEAD + 1, rows, &failure), MORAINE_ERROR_IO);
    mr_row_reader_read_ahead(reader, ids, AHEAD);
    assert_int_equal(mr_row_reader_read(reader, table, ids, AHEAD, rows, &failure), MORAINE_ERROR_IO);
    assert_contains(failure.message, f->file.path);
    mr_row_reader_free(reader);
    free(rows);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_real_hash),
        cmocka_unit_test(the_hash_of_pico),
        cmocka_unit_test(rope_is_exact_to_the_end_of_the_context),
        cmocka_unit_test_setup_teardown(spans_share_a_batch, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_prefill_reads_its_rows_late, set_up, tear_down),
        cmocka_unit_test_setup_teardown(any_pass_may_follow_a_read_ahead, set_up, tear_down),
        cmocka_unit_test_setup_teardown(rows_on_disk, set_up, tear_down),
        cmocka_unit_test_setup_teardown(compute_threads_share_short_lists, set_up, tear_down),
        cmocka_unit_test_setup_teardown(rows_are_read_ahead_and_failures_reported, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
