/* The process, entropy and timed waits on Windows. */
#include "base/os_process.h"

#include "base/windows/win32.h"

#include <bcrypt.h>
#include <errno.h>
#include <math.h>

uint32_t mr_process_id(void) {
    return GetCurrentProcessId();
}

/* Handles have no limit worth the name. */
void mr_process_allow_many_files(void) {}

bool mr_entropy(void *bytes, size_t count) {
    if (BCRYPT_SUCCESS(BCryptGenRandom(NULL, bytes, (ULONG)count, BCRYPT_USE_SYSTEM_PREFERRED_RNG)))
        return true;
    errno = EIO;
    return false;
}

struct tm mr_utc(time_t moment) {
    struct tm parts = {0};
    gmtime_s(&parts, &moment);
    return parts;
}

void mr_sleep(double seconds) {
    Sleep((DWORD)ceil(seconds * 1e3));
}

void mr_cond_init(pthread_cond_t *condition) {
    pthread_cond_init(condition, NULL);
}

void mr_cond_wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds) {
    const struct timespec span = {(time_t)seconds, (long)(1e9 * (seconds - floor(seconds)))};
    pthread_cond_timedwait_relative_np(condition, mutex, &span);
}

void mr_process_trim_heap(void) {
    HeapCompact(GetProcessHeap(), 0);
}
