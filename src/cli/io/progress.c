/* Estimates a transfer's rate with an exponential moving average. */
#include "cli/io/progress.h"

#include "base/os.h"
#include "cli/io/console.h"

#include <math.h>

#define SAMPLE_SECONDS 0.5
#define DECAY_SECONDS 20.0
#define LOG_SECONDS 15.0

static void describe_time(double seconds, char *text, size_t capacity) {
    double minutes = ceil(seconds / 60);
    if (!(seconds < 100 * 3600))
        snprintf(text, capacity, "stalled");
    else if (minutes >= 60)
        snprintf(text, capacity, "%.0f h %.0f min left", floor(minutes / 60), fmod(minutes, 60));
    else
        snprintf(text, capacity, "%.0f %s left", minutes > 1 ? minutes : ceil(seconds),
                 minutes > 1 ? "min" : "s");
}

void mr_transfer_progress_show(mr_transfer_progress *progress, const char *stage, uint64_t done,
                               uint64_t total) {
    double now = mr_seconds(), elapsed = now - progress->sampled_at;
    if (strcmp(stage, progress->stage) != 0 || total != progress->total || done < progress->done) {
        *progress = (mr_transfer_progress){.done = done, .total = total, .sampled_at = now};
        snprintf(progress->stage, sizeof progress->stage, "%s", stage);
        return;
    }
    if (elapsed < SAMPLE_SECONDS)
        return;
    double decay = exp(-elapsed / DECAY_SECONDS);
    progress->bytes = progress->bytes * decay + (double)(done - progress->done);
    progress->seconds = progress->seconds * decay + elapsed;
    progress->done = done;
    progress->sampled_at = now;
    if (progress->shown_at && now - progress->shown_at < LOG_SECONDS && !mr_console_is_interactive())
        return;
    progress->shown_at = now;

    double rate = progress->bytes / progress->seconds;
    char left[32], line[128];
    describe_time((double)(total - done) / rate, left, sizeof left);
    snprintf(line, sizeof line, "%s, %s/s, %s", stage, mr_format_size((uint64_t)rate).text, left);
    mr_progress_show(line, done, total);
}
