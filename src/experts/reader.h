/* Copies experts from the files, or from RAM, on several threads. */
#ifndef MR_EXPERTS_READER_H
#define MR_EXPERTS_READER_H

#include "backend/weights.h"

typedef struct mr_reader mr_reader;

typedef struct mr_read {
    uint32_t expert;
    const uint8_t *from; /* NULL for the files */
    uint8_t *to;         /* laid out as mr_expert_offset says */
} mr_read;

const uint8_t *mr_part_in_file(const mr_weights *weights, uint32_t expert, int part);
/* Through the page cache. `to` is the start of the expert. */
moraine_status mr_part_read(const mr_weights *weights, uint32_t expert, int part, uint8_t *to,
                            moraine_error *error);

/* The RAM that a reader takes. */
uint64_t mr_reader_measure(const mr_weights *weights, uint32_t threads);
/* With `direct` it bypasses the page cache (direct I/O), where the file system can. At most 32 threads. */
moraine_status mr_reader_new(const mr_weights *weights, uint32_t threads, bool direct, mr_reader **reader,
                             moraine_error *error);
void mr_reader_free(mr_reader *reader);
/* `reads` must last until mr_reader_wait, which comes before the next start. */
void mr_reader_start(mr_reader *reader, const mr_read *reads, uint32_t count);
/* Whether mr_reader_wait would return at once. */
bool mr_reader_done(const mr_reader *reader);
moraine_status mr_reader_wait(mr_reader *reader, moraine_error *error);

#endif
