/* Time and memory on Linux. */
#include "base/os.h"

#include "base/numbers.h"

#include <sys/mman.h>
#include <time.h>

#define HUGE_PAGE (2 * MR_MIB)

double mr_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void mr_spin_pause(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static size_t mapped_bytes(size_t bytes) {
    return mr_round_up(MR_MAX(bytes, 1), HUGE_PAGE);
}

void *mr_pages_alloc(size_t bytes) {
    if (bytes > SIZE_MAX / 2)
        return NULL;
    size_t size = mapped_bytes(bytes);
    uint8_t *wide = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    size_t lead = mr_round_up((uintptr_t)wide, HUGE_PAGE) - (uintptr_t)wide;
    if (lead)
        munmap(wide, lead);
    munmap(wide + lead + size, HUGE_PAGE - lead);
    madvise(wide + lead, size, MADV_HUGEPAGE);
    return wide + lead;
}

void mr_pages_free(void *pages, size_t bytes) {
    if (pages)
        munmap(pages, mapped_bytes(bytes));
}
