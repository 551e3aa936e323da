/* The process, entropy and timed waits on Linux. */
#include "base/os_process.h"

#include <malloc.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NANOSECONDS = 1000000000 };

uint32_t mr_process_id(void) {
    return (uint32_t)getpid();
}

void mr_process_allow_many_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

bool mr_entropy(void *bytes, size_t count) {
    return getentropy(bytes, count) == 0;
}

struct tm mr_utc(time_t moment) {
    struct tm parts = {0};
    gmtime_r(&moment, &parts);
    return parts;
}

static struct timespec add(struct timespec start, double seconds) {
    int64_t nanoseconds = start.tv_nsec + (int64_t)(seconds * NANOSECONDS);
    return (struct timespec){start.tv_sec + nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS};
}

void mr_sleep(double seconds) {
    const struct timespec span = add((struct timespec){0}, seconds);
    nanosleep(&span, NULL);
}

void mr_cond_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void mr_cond_wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const struct timespec until = add(now, seconds);
    pthread_cond_timedwait(condition, mutex, &until); /* NOLINT(*spuriously*,cert-con*): the caller loops */
}

void mr_process_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
