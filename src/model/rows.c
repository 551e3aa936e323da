#include "model/rows.h"

#include "base/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    SLICE = 256,     /* rows that a thread takes at once, and so its requests in flight */
    MAX_WORKERS = 15 /* beyond this they only contend in the kernel */
};

typedef struct job {
    const mr_matrix *matrix;
    const uint32_t *ids;
    uint8_t *out;
    size_t count, claimed, done; /* rows */
    moraine_error error;         /* of a slice that failed */
} job;

struct mr_row_reader {
    pthread_mutex_t lock; /* guards the jobs and `closing` */
    pthread_cond_t posted, finished;
    job now, ahead;
    bool closing;
    uint32_t *ahead_ids;
    uint32_t worker_count;
    pthread_t workers[MAX_WORKERS];
};

/* At most SLICE rows. */
static moraine_status read_slice(const mr_matrix *matrix, const uint32_t *ids, size_t count, uint8_t *out,
                                 moraine_error *error) {
    size_t bytes = matrix->row_bytes, cold[SLICE], cold_count = 0;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *row = matrix->data + ids[i] * bytes;
        if (!mr_file_try_read(matrix->file, row, bytes, out + i * bytes)) {
            mr_file_prefetch(matrix->file, row, bytes);
            cold[cold_count++] = i;
        }
    }
    for (size_t k = 0; k < cold_count; k++)
        MR_TRY(mr_file_read(matrix->file, matrix->data + ids[cold[k]] * bytes, bytes, out + cold[k] * bytes,
                            error));
    return MORAINE_OK;
}

/* Does the job's next slice, if it has one. The lock is held on entry and on return. */
static bool advance(mr_row_reader *reader, job *work) {
    size_t first = work->claimed, count = MR_MIN(work->count - first, (size_t)SLICE);
    if (count == 0)
        return false;
    work->claimed += count;
    pthread_mutex_unlock(&reader->lock);
    moraine_error error;
    moraine_status status = read_slice(work->matrix, work->ids + first, count,
                                       work->out + first * work->matrix->row_bytes, &error);
    pthread_mutex_lock(&reader->lock);
    if (status != MORAINE_OK)
        work->error = error;
    work->done += count;
    if (work->done == work->count)
        pthread_cond_signal(&reader->finished);
    return true;
}

static void *serve(void *argument) {
    mr_row_reader *reader = argument;
    pthread_mutex_lock(&reader->lock);
    while (!reader->closing)
        if (!advance(reader, &reader->now) && !advance(reader, &reader->ahead))
            pthread_cond_wait(&reader->posted, &reader->lock);
    pthread_mutex_unlock(&reader->lock);
    return NULL;
}

/* Completes at least the job's first `needed` rows and drops those that nobody has begun. It waits only for
 * slices that are under way, never for a thread to wake. */
static void finish(mr_row_reader *reader, job *work, size_t needed) {
    pthread_mutex_lock(&reader->lock);
    work->count = MR_MAX(work->claimed, needed);
    while (work->done < work->count)
        if (!advance(reader, work))
            pthread_cond_wait(&reader->finished, &reader->lock);
    pthread_mutex_unlock(&reader->lock);
}

/* Hands `count` rows of a finished job to the workers. */
static void post(mr_row_reader *reader, job *work, size_t count) {
    pthread_mutex_lock(&reader->lock);
    work->count = count;
    work->claimed = work->done = 0;
    work->error.status = MORAINE_OK;
    pthread_mutex_unlock(&reader->lock);
    if (count > 0)
        pthread_cond_broadcast(&reader->posted);
}

static moraine_status read_now(mr_row_reader *reader, const mr_matrix *matrix, const uint32_t *ids,
                               size_t count, uint8_t *out, moraine_error *error) {
    if (count <= SLICE)
        return read_slice(matrix, ids, count, out, error);
    job *work = &reader->now;
    work->matrix = matrix;
    work->ids = ids;
    work->out = out;
    post(reader, work, count);
    finish(reader, work, count);
    if (work->error.status != MORAINE_OK && error)
        *error = work->error;
    return work->error.status;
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
    job *ahead = &reader->ahead;
    size_t first = 0, matched = matrix == ahead->matrix ? match_ahead(ahead, ids, count, &first) : 0;
    if (matched > 0)
        finish(reader, ahead, matched);
    if (matched == 0 || ahead->error.status != MORAINE_OK)
        return read_now(reader, matrix, ids, count, out, error);
    size_t bytes = matrix->row_bytes, rest = first + matched;
    memcpy(out + first * bytes, ahead->out, matched * bytes);
    MR_TRY(read_now(reader, matrix, ids, first, out, error));
    return read_now(reader, matrix, ids + rest, count - rest, out + rest * bytes, error);
}

void mr_row_reader_read_ahead(mr_row_reader *reader, const uint32_t *ids, size_t count) {
    finish(reader, &reader->ahead, 0);
    memcpy(reader->ahead_ids, ids, count * sizeof *ids);
    post(reader, &reader->ahead, count);
}

uint64_t mr_row_reader_measure(const mr_matrix *table, size_t ahead) {
    return sizeof(mr_row_reader) + ahead * (sizeof(uint32_t) + table->row_bytes);
}

moraine_status mr_row_reader_new(const mr_matrix *table, size_t ahead, mr_row_reader **reader,
                                 moraine_error *error) {
    mr_row_reader *self = *reader = calloc(1, mr_row_reader_measure(table, ahead));
    if (!self)
        return mr_fail_memory(error, "rows of the n-gram table");
    self->ahead_ids = (uint32_t *)(self + 1);
    self->ahead = (job){.matrix = table, .ids = self->ahead_ids, .out = (uint8_t *)(self->ahead_ids + ahead)};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->posted, NULL);
    pthread_cond_init(&self->finished, NULL);
    /* A thread that cannot start is no failure: the caller reads whatever no worker takes. */
    uint32_t threads = mr_pool_default_threads();
    uint32_t wanted = MR_MIN(MR_MAX(threads, 2) - 1, (uint32_t)MAX_WORKERS);
    while (self->worker_count < wanted &&
           pthread_create(&self->workers[self->worker_count], NULL, serve, self) == 0)
        self->worker_count++;
    return MORAINE_OK;
}

void mr_row_reader_free(mr_row_reader *reader) {
    if (!reader)
        return;
    pthread_mutex_lock(&reader->lock);
    reader->closing = true;
    pthread_mutex_unlock(&reader->lock);
    pthread_cond_broadcast(&reader->posted);
    for (uint32_t i = 0; i < reader->worker_count; i++)
        pthread_join(reader->workers[i], NULL);
    pthread_cond_destroy(&reader->finished);
    pthread_cond_destroy(&reader->posted);
    pthread_mutex_destroy(&reader->lock);
    free(reader);
}
