/* Gathers scattered rows of a matrix from its file. Rows that are not in RAM are all requested before any
 * is awaited, so the disk works on them at once. Long lists are shared with threads of the reader's own;
 * those of a decode pass with the compute threads, which are awake anyway. */
#ifndef MR_MODEL_ROW_READER_H
#define MR_MODEL_ROW_READER_H

#include "backend/weights.h"
#include "base/thread_pool.h"

typedef struct mr_row_reader mr_row_reader;

/* The RAM that mr_row_reader_new takes. */
uint64_t mr_row_reader_measure(const mr_matrix *table, size_t ahead);
/* The reader can hold `ahead` rows of `table` before they are asked for. */
moraine_status mr_row_reader_new(const mr_matrix *table, size_t ahead, mr_row_reader **reader,
                                 moraine_error *error);
void mr_row_reader_free(mr_row_reader *reader);
/* Until this is called, the caller reads short lists alone. */
void mr_row_reader_share(mr_row_reader *reader, mr_thread_pool *pool);
/* Copies rows `ids` of any matrix to `out`, one after another. */
moraine_status mr_row_reader_read(mr_row_reader *reader, const mr_matrix *matrix, const uint32_t *ids,
                                  size_t count, uint8_t *out, moraine_error *error);
/* Starts on at most `ahead` rows of the table and returns. The next read that lists them in this order
 * finds them ready. What was read ahead before is dropped. */
void mr_row_reader_read_ahead(mr_row_reader *reader, const uint32_t *ids, size_t count);
/* The same for the next read itself, unless it is short, or some of it has been read ahead. */
void mr_row_reader_expect(mr_row_reader *reader, const uint32_t *ids, size_t count);

#endif
