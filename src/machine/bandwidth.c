/* The bandwidth benchmarks of `moraine doctor`. */
#include "machine/bandwidth.h"

#include "base/hash.h"
#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_system.h"
#include "base/os_write.h"
#include "base/thread_pool.h"
#include "device/pinning.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define BLOCK_BYTES (4 * MR_MIB)
#define RAM_BYTES (512 * MR_MIB) /* well beyond any processor's cache */
#define SAMPLE_BYTES (64 * MR_MIB)
#define DISK_SECONDS 0.25
enum { ROUNDS = 4, PAGE = 4096, SMALL_READS = 256 };

/* ---- RAM ---- */

typedef struct sweep {
    uint64_t *words;
    atomic_uint_fast64_t sum; /* which keeps the reads from being optimised away */
} sweep;

static void write_block(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    memset((uint8_t *)((sweep *)context)->words + item * BLOCK_BYTES, 1, BLOCK_BYTES);
}

static void read_block(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    sweep *s = context;
    const uint64_t *words = s->words + item * BLOCK_BYTES / sizeof *words;
    uint64_t sum = 0;
    for (size_t i = 0; i < BLOCK_BYTES / sizeof *words; i += 64 / sizeof *words) /* one of each cache line */
        sum += words[i];
    s->sum += sum;
}

double mr_measure_ram(uint32_t threads, uint64_t ram_available) {
    mr_thread_pool *pool = NULL;
    if (ram_available < 2 * RAM_BYTES || mr_thread_pool_new(threads, &pool, NULL) != MORAINE_OK)
        return 0;
    sweep s = {.words = mr_pages_alloc(RAM_BYTES)};
    double best = 0;
    if (s.words) {
        mr_thread_pool_run(pool, RAM_BYTES / BLOCK_BYTES, write_block, &s);
        for (int round = 0; round < ROUNDS; round++) {
            const double start = mr_seconds();
            mr_thread_pool_run(pool, RAM_BYTES / BLOCK_BYTES, read_block, &s);
            best = fmax(best, RAM_BYTES / (mr_seconds() - start));
        }
        mr_pages_free(s.words, RAM_BYTES);
    }
    mr_thread_pool_free(pool);
    return best;
}

/* ---- Disks ---- */

/* The mean time of up to `most` reads, or 0. `scattered` ones come from anywhere among the file's
 * `blocks`. */
static double time_reads(int file, void *buffer, size_t bytes, uint64_t blocks, uint64_t most,
                         bool scattered) {
    const double start = mr_seconds();
    uint64_t done = 0;
    for (; done < most && (!done || mr_seconds() < start + DISK_SECONDS); done++) {
        const uint64_t block = scattered ? mr_random_at(0, done) % blocks : blocks - most + done;
        if (mr_descriptor_read(file, block * bytes, buffer, bytes) != (int64_t)bytes)
            return 0;
    }
    return (mr_seconds() - start) / (double)done;
}

static mr_disk_speed time_file(const char *path, void *buffer) {
    mr_disk_speed speed = {0};
    const int file = mr_descriptor_open_uncached(path);
    uint64_t size = 0;
    if (file < 0)
        return speed;
    if (mr_descriptor_size(file, &size) && size >= SAMPLE_BYTES) {
        const double block =
            time_reads(file, buffer, BLOCK_BYTES, size / BLOCK_BYTES, SAMPLE_BYTES / BLOCK_BYTES, false);
        speed.rate = block > 0 ? BLOCK_BYTES / block : 0;
        speed.seconds = time_reads(file, buffer, PAGE, size / PAGE, SMALL_READS, true);
    }
    mr_descriptor_close(file);
    return speed;
}

mr_disk_speed mr_measure_disk(const char *path) {
    mr_disk_speed speed = {0};
    uint64_t *words = mr_pages_alloc(SAMPLE_BYTES);
    mr_path_facts facts;
    if (!words)
        return speed;
    if (mr_path_examine(path, &facts) && facts.regular) {
        speed = time_file(path, words);
    } else if (mr_disk_free_bytes(path) > 4 * SAMPLE_BYTES) {
        for (size_t i = 0; i < SAMPLE_BYTES / sizeof *words; i++) /* which no disk can compress */
            words[i] = mr_random_at(0, i);
        const mr_path sample = mr_path_of("%s/.speed-%u", path, mr_process_id());
        if (mr_file_replace(sample.text, words, SAMPLE_BYTES, NULL) == MORAINE_OK) {
            speed = time_file(sample.text, words);
            remove(sample.text);
        }
    }
    mr_pages_free(words, SAMPLE_BYTES);
    return speed;
}

/* ---- PCIe ---- */

static double time_uploads(mr_device *device, const void *pinned) {
    mr_address vram = 0;
    if (mr_device_alloc(device, SAMPLE_BYTES, "measuring the link", &vram, NULL) != MORAINE_OK)
        return 0;
    mr_stream *stream = mr_stream_new(device);
    double best = 0;
    for (int round = 0; round < 2 * ROUNDS; round++) {
        const double start = mr_seconds();
        mr_stream_upload(stream, vram, pinned, SAMPLE_BYTES);
        mr_stream_sync(stream);
        best = fmax(best, SAMPLE_BYTES / (mr_seconds() - start));
    }
    mr_device_free(device, vram);
    return mr_device_check(device, NULL) == MORAINE_OK ? best : 0;
}

moraine_status mr_measure_pcie(mr_device *device, double *rate, moraine_error *error) {
    *rate = 0;
    mr_host_block host;
    if (!mr_host_block_alloc(device, SAMPLE_BYTES, true, &host))
        return MORAINE_OK;
    mr_host_block_prepare(&host);
    memset(host.data, 1, SAMPLE_BYTES);
    const moraine_status status = mr_host_block_pin(device, &host, error);
    if (status == MORAINE_OK)
        *rate = time_uploads(device, host.data);
    mr_host_block_free(device, &host);
    return status;
}
