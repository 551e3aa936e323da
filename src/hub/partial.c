/* The .partial and .progress files of a resumable download. */
#include "hub/partial.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_shared.h"
#include "base/os_write.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A piece is one request. The hub limits their number, but a small file should use several connections too.
 */
#define MIN_PIECE (MR_MIB / 4)
#define MAX_PIECE (128 * MR_MIB)

enum { WANTED_PIECES = 32, LINE = 128 };

uint64_t mr_partial_space(const char *final_path) {
    mr_path path = mr_path_of("%s.partial", final_path);
    mr_path_facts facts;
    return mr_path_examine(path.text, &facts) ? MR_MIN(facts.space, facts.size) : 0;
}

void mr_partial_discard(const char *final_path) {
    mr_path progress_path = mr_path_of("%s.progress", final_path),
            path = mr_path_of("%s.partial", final_path);
    mr_file_discard(progress_path.text);
    mr_file_discard(path.text);
}

uint64_t mr_partial_piece_end(const mr_partial *partial, size_t piece) {
    return MR_MIN((piece + 1) * partial->piece_bytes, partial->file->size);
}

static moraine_status fail_to_write(const mr_partial *partial, moraine_error *error) {
    bool full = mr_disk_is_full(errno);
    return mr_fail(error, MORAINE_ERROR_IO, "cannot write %s: %s%s", partial->path.text, strerror(errno),
                   full ? "; make room and pull again, which continues from here" : "");
}

/* The first line of NAME.progress. One line follows for each piece, with the bytes that it has. */
static void format_header(const mr_partial *partial, char line[static LINE]) {
    snprintf(line, LINE, "moraine-progress 1 %s %" PRIu64 "\n", partial->file->sha256, partial->piece_bytes);
}

/* Ignores any progress that the partial file, of `length` bytes, is too short to contain. */
static void read_progress(mr_partial *partial, uint64_t length) {
    FILE *stream = fopen(partial->progress_path.text, "rb");
    if (!stream)
        return;
    char line[LINE], expected[LINE];
    format_header(partial, expected);
    bool ours = fgets(line, sizeof line, stream) && !strcmp(line, expected);
    for (size_t i = 0; ours && i < partial->pieces && fgets(line, sizeof line, stream); i++) {
        uint64_t bytes = strtoull(line, NULL, 10), end = MR_MIN(mr_partial_piece_end(partial, i), length);
        if (partial->reached[i] < end && bytes <= end - partial->reached[i]) {
            partial->reached[i] += bytes;
            partial->received += bytes;
        }
    }
    partial->saved = partial->received;
    fclose(stream);
}

moraine_status mr_partial_open(mr_partial *partial, const mr_hub_file *file, const char *final_path,
                               moraine_error *error) {
    uint64_t piece = MR_MIN(mr_round_up(mr_divide_up(file->size, WANTED_PIECES), MIN_PIECE), MAX_PIECE);
    *partial = (mr_partial){.file = file,
                            .final_path = mr_path_of("%s", final_path),
                            .path = mr_path_of("%s.partial", final_path),
                            .progress_path = mr_path_of("%s.progress", final_path),
                            .descriptor = -1,
                            .piece_bytes = piece,
                            .pieces = mr_divide_up(file->size, piece)};
    partial->reached = calloc(partial->pieces, sizeof *partial->reached);
    if (!partial->reached)
        return mr_fail_memory(error, "a download");
    for (size_t i = 0; i < partial->pieces; i++)
        partial->reached[i] = i * piece;

    uint64_t size;
    partial->descriptor = mr_descriptor_open(partial->path.text, MR_OPEN_UPDATE);
    if (partial->descriptor < 0 || !mr_descriptor_size(partial->descriptor, &size))
        return fail_to_write(partial, error);
    if (size <= file->size)
        read_progress(partial, size);
    if (partial->received)
        return MORAINE_OK;
    mr_file_discard(partial->progress_path.text);
    return mr_descriptor_empty(partial->descriptor) ? MORAINE_OK : fail_to_write(partial, error);
}

void mr_partial_close(mr_partial *partial) {
    if (partial->descriptor >= 0)
        mr_descriptor_close(partial->descriptor);
    if (partial->descriptor >= 0 && !partial->received)
        mr_partial_discard(partial->final_path.text);
    mr_checksum_free(&partial->checksum);
    free(partial->reached);
}

moraine_status mr_partial_write(mr_partial *partial, uint64_t offset, const char *bytes, size_t count,
                                moraine_error *error) {
    const uint64_t end = offset + count;
    for (size_t piece = offset / partial->piece_bytes; piece * partial->piece_bytes < end; piece++) {
        uint64_t *at = &partial->reached[piece], stop = MR_MIN(end, mr_partial_piece_end(partial, piece));
        while (*at < stop) {
            int64_t written =
                mr_descriptor_write(partial->descriptor, *at, bytes + (*at - offset), stop - *at);
            if (written < 0)
                return fail_to_write(partial, error);
            *at += (uint64_t)written;
            partial->received += (uint64_t)written;
        }
    }
    return MORAINE_OK;
}

moraine_status mr_partial_save(mr_partial *partial, moraine_error *error) {
    if (partial->saved == partial->received)
        return MORAINE_OK;
    /* fsync reports a lost write only once, so a later call must not record these bytes as synced. */
    partial->saved = partial->received;
    if (!mr_descriptor_sync(partial->descriptor))
        return fail_to_write(partial, error);
    mr_buffer text = {0};
    char line[LINE];
    format_header(partial, line);
    mr_buffer_add(&text, line);
    for (size_t i = 0; i < partial->pieces; i++) {
        snprintf(line, sizeof line, "%" PRIu64 "\n", partial->reached[i] - i * partial->piece_bytes);
        mr_buffer_add(&text, line);
    }
    moraine_status status = text.failed
                                ? mr_fail_memory(error, "a download")
                                : mr_file_replace(partial->progress_path.text, text.data, text.length, error);
    mr_buffer_free(&text);
    return status;
}

moraine_status mr_partial_hash(mr_partial *partial, bool *more, moraine_error *error) {
    size_t piece = MR_MIN(partial->checksum.done / partial->piece_bytes, partial->pieces - 1);
    while (piece + 1 < partial->pieces && partial->reached[piece] == mr_partial_piece_end(partial, piece))
        piece++;
    MR_TRY(mr_checksum_advance(&partial->checksum, partial->descriptor, partial->path.text,
                               partial->reached[piece], error));
    *more = partial->checksum.done < partial->reached[piece];
    return MORAINE_OK;
}

moraine_status mr_partial_finish(mr_partial *partial, moraine_error *error) {
    if (!mr_checksum_matches(&partial->checksum, partial->file->sha256)) {
        mr_partial_discard(partial->final_path.text);
        return mr_fail(
            error, MORAINE_ERROR_FORMAT,
            "%s came with another SHA-256 than the catalog's, %s, and was discarded: pull again, and "
            "if that fails too, suspect the mirror or proxy, or this PC's RAM or disk",
            mr_path_name(partial->file->path), partial->file->sha256);
    }
    if (!mr_descriptor_sync(partial->descriptor) ||
        !mr_path_rename(partial->path.text, partial->final_path.text))
        return fail_to_write(partial, error);
    mr_file_discard(partial->progress_path.text);
    return MORAINE_OK;
}
