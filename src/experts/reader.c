/* Reading experts. Tensors are aligned to only 32 bytes, so direct I/O goes through a buffer of whole
 * blocks. */
#include "experts/reader.h"

#include "base/io_threads.h"
#include "base/os_direct.h"
#include "experts/sizes.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 32, MAX_BUFFER_BYTES = 1 << 20 };

typedef struct source {
    const mr_file *file;
    mr_direct *direct;
} source;

struct mr_reader {
    const mr_weights *weights;
    mr_io_threads *io_threads;
    const mr_read *reads;
    uint32_t items; /* an item is one part of an expert, so that even a few experts keep many threads busy */
    atomic_uint finished;
    atomic_bool failed;

    uint8_t *buffers; /* one for each thread */
    size_t buffer_bytes;
    atomic_bool taken[MAX_THREADS];
    uint32_t threads, source_count;
    source sources[];
};

static const mr_moe *moe_of(const mr_weights *weights, uint32_t expert) {
    return mr_moe_in(weights, expert / weights->dims.experts);
}

const uint8_t *mr_part_in_file(const mr_weights *weights, uint32_t expert, int part) {
    const mr_moe *moe = moe_of(weights, expert);
    const uint32_t layer = MR_MIN(expert / weights->dims.experts, weights->dims.layers);
    /* An id that the MTP layer leaves over stands for one of its experts again. */
    const uint32_t index = (expert - layer * weights->dims.experts) % mr_experts_in(&weights->dims, layer);
    return moe->routed[part].data + index * moe->stride[part];
}

/* Zeroes the padding after a part, and returns where the part goes. */
static uint8_t *pad(const mr_moe *moe, int part, uint8_t *to) {
    const size_t start = mr_expert_offset(moe, part), end = start + mr_matrix_bytes(&moe->routed[part]);
    memset(to + end, 0, mr_expert_offset(moe, part + 1) - end);
    return to + start;
}

moraine_status mr_part_read(const mr_weights *weights, uint32_t expert, int part, uint8_t *to,
                            moraine_error *error) {
    const mr_moe *moe = moe_of(weights, expert);
    return mr_file_read(moe->routed[part].file, mr_part_in_file(weights, expert, part),
                        mr_matrix_bytes(&moe->routed[part]), pad(moe, part, to), error);
}

static const source *find_source(const mr_reader *reader, const mr_file *file) {
    for (const source *s = reader->sources; s < reader->sources + reader->source_count; s++)
        if (s->file == file)
            return s;
    return NULL;
}

static bool read_directly(mr_reader *reader, const mr_read *read, int part) {
    const mr_moe *moe = moe_of(reader->weights, read->expert);
    const source *s = find_source(reader, moe->routed[part].file);
    if (!s || !s->direct)
        return false;
    uint32_t own = 0;
    while (atomic_exchange(&reader->taken[own], true))
        own = (own + 1) % reader->threads;
    uint8_t *buffer = reader->buffers + own * reader->buffer_bytes, *to = pad(moe, part, read->to);
    uint64_t offset = (uint64_t)(mr_part_in_file(reader->weights, read->expert, part) - s->file->data);
    size_t left = mr_matrix_bytes(&moe->routed[part]);
    while (left) {
        const size_t skew = offset % MR_DIRECT_BLOCK, bytes = MR_MIN(left, reader->buffer_bytes - skew);
        if (mr_direct_read(s->direct, offset - skew, mr_round_up(skew + bytes, MR_DIRECT_BLOCK), buffer) <
            skew + bytes)
            break;
        memcpy(to, buffer + skew, bytes);
        to += bytes;
        offset += bytes;
        left -= bytes;
    }
    reader->taken[own] = false;
    return !left;
}

/* A direct read that fails is repeated as a buffered one, whose error names the cause. */
static moraine_status read_item(void *context, uint32_t item, moraine_error *error) {
    mr_reader *reader = context;
    const mr_read *read = &reader->reads[item / MR_PARTS];
    const int part = (int)(item % MR_PARTS);
    moraine_status status = MORAINE_OK;
    if (read->from) {
        const mr_moe *moe = moe_of(reader->weights, read->expert);
        const size_t start = mr_expert_offset(moe, part);
        memcpy(read->to + start, read->from + start, mr_expert_offset(moe, part + 1) - start);
    } else if (!read_directly(reader, read, part)) {
        status = mr_part_read(reader->weights, read->expert, part, read->to, error);
    }
    if (status != MORAINE_OK)
        reader->failed = true;
    reader->finished++;
    return status;
}

void mr_reader_start(mr_reader *reader, const mr_read *reads, uint32_t count) {
    reader->reads = reads;
    reader->items = count * MR_PARTS;
    reader->finished = 0;
    reader->failed = false;
    mr_io_threads_start(reader->io_threads, reader->items, read_item, reader);
}

bool mr_reader_done(const mr_reader *reader) {
    return reader->failed || reader->finished == reader->items;
}

moraine_status mr_reader_wait(mr_reader *reader, moraine_error *error) {
    return mr_io_threads_wait(reader->io_threads, reader->items, error);
}

/* ---- Creating and freeing ---- */

static size_t buffer_bytes(const mr_weights *weights) {
    return MR_MIN(mr_round_up(mr_largest_expert(weights) / MR_PARTS, MR_DIRECT_BLOCK) +
                      2ULL * MR_DIRECT_BLOCK,
                  MAX_BUFFER_BYTES);
}

uint64_t mr_reader_measure(const mr_weights *weights, uint32_t threads) {
    return mr_round_up(threads * buffer_bytes(weights), 2 * MR_MIB);
}

static moraine_status open_sources(mr_reader *reader, moraine_error *error) {
    for (uint32_t layer = 0; layer < mr_expert_layers(reader->weights); layer++) {
        for (int part = 0; part < MR_PARTS; part++) {
            const mr_file *file = mr_moe_in(reader->weights, layer)->routed[part].file;
            if (!find_source(reader, file))
                reader->sources[reader->source_count++] = (source){file, mr_direct_open(file)};
        }
    }
    reader->buffer_bytes = buffer_bytes(reader->weights);
    reader->buffers = mr_pages_alloc(reader->threads * reader->buffer_bytes);
    return reader->buffers ? MORAINE_OK : mr_fail_memory(error, "reading experts");
}

moraine_status mr_reader_new(const mr_weights *weights, uint32_t threads, bool direct, mr_reader **reader,
                             moraine_error *error) {
    mr_reader *made = *reader =
        calloc(1, sizeof *made + sizeof(source[MR_PARTS]) * mr_expert_layers(weights));
    if (!made)
        return mr_fail_memory(error, "reading experts");
    made->weights = weights;
    made->threads = MR_MIN(threads, MAX_THREADS);
    moraine_status status = direct ? open_sources(made, error) : MORAINE_OK;
    if (status == MORAINE_OK)
        status = mr_io_threads_new(made->threads, &made->io_threads, error);
    if (status != MORAINE_OK) {
        mr_reader_free(made);
        *reader = NULL;
    }
    return status;
}

void mr_reader_free(mr_reader *reader) {
    if (!reader)
        return;
    mr_io_threads_free(reader->io_threads);
    for (uint32_t i = 0; i < reader->source_count; i++)
        mr_direct_close(reader->sources[i].direct);
    mr_pages_free(reader->buffers, reader->threads * reader->buffer_bytes);
    free(reader);
}
