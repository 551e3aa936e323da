/* A resumable download. NAME.partial holds the bytes, in pieces that each fill from their start, and
 * NAME.progress records how much of each piece is synced to disk. Only a complete file with the right hash is
 * renamed to NAME. */
#ifndef MR_HUB_PARTIAL_H
#define MR_HUB_PARTIAL_H

#include "base/path.h"
#include "hub/catalog.h"
#include "hub/checksum.h"

typedef struct mr_partial {
    const mr_hub_file *file;
    mr_path final_path, path, progress_path;
    int descriptor;
    uint64_t piece_bytes;
    size_t pieces;
    uint64_t *reached; /* for each piece, the offset in the file of its first missing byte */
    uint64_t received, saved;
    mr_checksum checksum;
} mr_partial;

/* The disk space that earlier attempts at `final_path` have taken. */
uint64_t mr_partial_space(const char *final_path);
/* Removes the files of earlier attempts. */
void mr_partial_discard(const char *final_path);

/* Resumes an earlier attempt at the same file, if there is one. Close it even after a failure. */
moraine_status mr_partial_open(mr_partial *partial, const mr_hub_file *file, const char *final_path,
                               moraine_error *error);
void mr_partial_close(mr_partial *partial);
uint64_t mr_partial_piece_end(const mr_partial *partial, size_t piece);
/* Writes those of the bytes that are new. They must lie within the file, and leave no gap in their piece. */
moraine_status mr_partial_write(mr_partial *partial, uint64_t offset, const char *bytes, size_t count,
                                moraine_error *error);
/* Syncs the data, then records the progress, so that both survive a crash. */
moraine_status mr_partial_save(mr_partial *partial, moraine_error *error);
/* Hashes a little more of the contiguous prefix, while it is in the page cache. Sets `*more` if more is
 * ready. */
moraine_status mr_partial_hash(mr_partial *partial, bool *more, moraine_error *error);
/* Once all is hashed: renames the file if the hash matches, or else discards it. */
moraine_status mr_partial_finish(mr_partial *partial, moraine_error *error);

#endif
