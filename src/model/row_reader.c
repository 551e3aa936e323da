/* Reads rows of the n-gram table and of the embedding from their files, in slices and ahead of their use. */
#include "model/row_reader.h"

#include "base/io_threads.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    SLICE = 256,      /* rows that a thread takes at once, and so its requests in flight */
    MAX_THREADS = 16, /* beyond this they only contend in the kernel */
};

typedef struct job {
    const mr_matrix *matrix;
    const uint32_t *ids;
    size_t count;
    uint8_t *out;
} job;

struct mr_row_reader {
    mr_io_threads *io;
    mr_thread_pool *pool; /* or NULL */
    job running;          /* has no rows when the threads are idle */
    job ahead;            /* has no rows when none are held or under way */
    uint32_t ahead_ids[];
};

static uint32_t slices(const job *work) {
    return (uint32_t)mr_divide_up(work->count, SLICE);
}

static const uint8_t *source(const job *work, size_t index) {
    return work->matrix->data + work->ids[index] * work->matrix->row_bytes;
}

static moraine_status read_slice(const job *work, const mr_file *file, uint32_t slice, moraine_error *error) {
    size_t bytes = work->matrix->row_bytes, first = (size_t)slice * SLICE, cold[SLICE], cold_count = 0;
    for (size_t i = first; i < MR_MIN(first + SLICE, work->count); i++) {
        if (!mr_file_try_read(file, source(work, i), bytes, work->out + i * bytes)) {
            mr_file_prefetch(file, source(work, i), bytes);
            cold[cold_count++] = i;
        }
    }
    for (size_t k = 0; k < cold_count; k++)
        MR_TRY(mr_file_read(file, source(work, cold[k]), bytes, work->out + cold[k] * bytes, error));
    return MORAINE_OK;
}

static moraine_status read_in_thread(void *context, uint32_t slice, moraine_error *error) {
    const job *work = context;
    const mr_file file = mr_file_borrow(work->matrix->file);
    const moraine_status status = read_slice(work, &file, slice, error);
    mr_file_return(work->matrix->file, &file);
    return status;
}

/* Waits for the running job. A failure drops what was read ahead, so that whoever needs those rows reads
 * them again and gets the error. */
static moraine_status wait_for_job(mr_row_reader *reader, moraine_error *error) {
    if (reader->running.count == 0)
        return MORAINE_OK;
    moraine_status status = mr_io_threads_wait(reader->io, slices(&reader->running), error);
    reader->running.count = 0;
    if (status != MORAINE_OK)
        reader->ahead.count = 0;
    return status;
}

/* The threads are idle. */
static void start(mr_row_reader *reader, job work) {
    reader->running = work;
    mr_io_threads_start(reader->io, slices(&work), read_in_thread, &reader->running);
}

typedef struct shares {
    job whole;
    uint32_t count;
    atomic_bool failed;
} shares;

static void read_share(void *context, uint32_t share, uint32_t thread) {
    (void)thread;
    shares *all = context;
    const job *whole = &all->whole;
    const size_t first = whole->count * share / all->count, end = whole->count * (share + 1) / all->count;
    job own = {whole->matrix, whole->ids + first, end - first, whole->out + first * whole->matrix->row_bytes};
    if (read_slice(&own, own.matrix->file, 0, NULL) != MORAINE_OK)
        all->failed = true;
}

/* A pass cannot start until this is done, and even a row in RAM costs a system call. */
static moraine_status read_few(mr_row_reader *reader, job work, moraine_error *error) {
    if (reader->pool) {
        shares all = {work, (uint32_t)MR_MIN(work.count, mr_thread_pool_threads(reader->pool)), false};
        mr_thread_pool_run(reader->pool, all.count, read_share, &all);
        if (!all.failed)
            return MORAINE_OK;
    }
    return read_slice(&work, work.matrix->file, 0, error);
}

static moraine_status read_now(mr_row_reader *reader, job work, moraine_error *error) {
    if (work.count <= SLICE)
        return read_few(reader, work, error);
    wait_for_job(reader, NULL);
    start(reader, work);
    return wait_for_job(reader, error);
}

/* How many of `ids`, from `*first` on, are the first rows that were read ahead. */
static size_t match_ahead(const job *ahead, const uint32_t *ids, size_t count, size_t *first) {
    for (*first = 0; *first < count && ahead->count > 0; ++*first) {
        size_t matched = MR_MIN(count - *first, ahead->count);
        if (memcmp(ids + *first, ahead->ids, matched * sizeof *ids) == 0)
            return matched;
    }
    return 0;
}

moraine_status mr_row_reader_read(mr_row_reader *reader, const mr_matrix *matrix, const uint32_t *ids,
                                  size_t count, uint8_t *out, moraine_error *error) {
    size_t first = 0;
    size_t matched = matrix == reader->ahead.matrix ? match_ahead(&reader->ahead, ids, count, &first) : 0;
    if (matched == 0 || wait_for_job(reader, NULL) != MORAINE_OK)
        return read_now(reader, (job){matrix, ids, count, out}, error);
    size_t bytes = matrix->row_bytes, rest = first + matched;
    memcpy(out + first * bytes, reader->ahead.out, matched * bytes);
    MR_TRY(read_now(reader, (job){matrix, ids, first, out}, error));
    return read_now(reader, (job){matrix, ids + rest, count - rest, out + rest * bytes}, error);
}

void mr_row_reader_read_ahead(mr_row_reader *reader, const uint32_t *ids, size_t count) {
    const mr_matrix *table = reader->ahead.matrix;
    if (count <= SLICE) { /* not worth a thread: the system holds them */
        job hint = {.matrix = table, .ids = ids};
        for (size_t i = 0; i < count; i++)
            mr_file_prefetch(table->file, source(&hint, i), table->row_bytes);
        reader->ahead.count = 0;
        return;
    }
    wait_for_job(reader, NULL);
    memcpy(reader->ahead_ids, ids, count * sizeof *ids);
    reader->ahead.count = count;
    start(reader, reader->ahead);
}

void mr_row_reader_expect(mr_row_reader *reader, const uint32_t *ids, size_t count) {
    size_t first;
    if (count > SLICE && match_ahead(&reader->ahead, ids, count, &first) == 0)
        mr_row_reader_read_ahead(reader, ids, count);
}

uint64_t mr_row_reader_measure(const mr_matrix *table, size_t ahead) {
    return sizeof(mr_row_reader) + ahead * (sizeof(uint32_t) + table->row_bytes);
}

moraine_status mr_row_reader_new(const mr_matrix *table, size_t ahead, mr_row_reader **reader,
                                 moraine_error *error) {
    mr_row_reader *self = *reader = calloc(1, mr_row_reader_measure(table, ahead));
    if (!self)
        return mr_fail_memory(error, "rows of the n-gram table");
    self->ahead = (job){.matrix = table, .ids = self->ahead_ids, .out = (uint8_t *)(self->ahead_ids + ahead)};
    uint32_t threads = mr_thread_pool_default_threads();
    moraine_status status = mr_io_threads_new(MR_MIN(threads, (uint32_t)MAX_THREADS), &self->io, error);
    if (status != MORAINE_OK) {
        free(self);
        *reader = NULL;
    }
    return status;
}

void mr_row_reader_share(mr_row_reader *reader, mr_thread_pool *pool) {
    reader->pool = pool;
}

void mr_row_reader_free(mr_row_reader *reader) {
    if (reader)
        mr_io_threads_free(reader->io);
    free(reader);
}
