/* The progress bar of a download or checksum, with its rate and the time left. */
#ifndef MR_CLI_IO_PROGRESS_H
#define MR_CLI_IO_PROGRESS_H

#include <stdint.h>

/* Start from all zeros. */
typedef struct mr_transfer_progress {
    char stage[16];
    uint64_t done, total; /* at the last sample */
    double sampled_at, shown_at;
    double bytes, seconds; /* exponentially decaying sums over the samples */
} mr_transfer_progress;

void mr_transfer_progress_show(mr_transfer_progress *progress, const char *stage, uint64_t done,
                               uint64_t total);

#endif
