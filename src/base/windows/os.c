/* Time and memory on Windows. */
#include "base/os.h"

#include "base/numbers.h"
#include "base/windows/win32.h"

#include <pthread.h>

#define HUGE_PAGE (2 * MR_MIB)

double mr_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

void mr_spin_pause(void) {
    __builtin_ia32_pause();
}

static bool has_large_pages;

/* They take the right "Lock pages in memory", which no account has unless an administrator grants it. */
static void ask_for_large_pages(void) {
    HANDLE token;
    if (GetLargePageMinimum() != HUGE_PAGE ||
        !OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &token))
        return;
    TOKEN_PRIVILEGES wanted = {.PrivilegeCount = 1, .Privileges = {{.Attributes = SE_PRIVILEGE_ENABLED}}};
    has_large_pages = LookupPrivilegeValueA(NULL, "SeLockMemoryPrivilege", &wanted.Privileges[0].Luid) &&
                      AdjustTokenPrivileges(token, FALSE, &wanted, 0, NULL, NULL) &&
                      GetLastError() == ERROR_SUCCESS;
    CloseHandle(token);
}

void *mr_pages_alloc(size_t bytes) {
    if (bytes > SIZE_MAX / 2)
        return NULL;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_large_pages);
    const size_t size = mr_round_up(MR_MAX(bytes, 1), HUGE_PAGE);
    void *pages = has_large_pages
                      ? VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT | MEM_LARGE_PAGES, PAGE_READWRITE)
                      : NULL;
    if (pages)
        return pages;
    void *wide = VirtualAlloc(NULL, size + HUGE_PAGE, MEM_RESERVE, PAGE_READWRITE);
    if (!wide)
        return NULL;
    pages = VirtualAlloc((void *)mr_round_up((uintptr_t)wide, HUGE_PAGE), size, MEM_COMMIT, PAGE_READWRITE);
    if (!pages)
        VirtualFree(wide, 0, MEM_RELEASE);
    return pages;
}

void mr_pages_free(void *pages, size_t bytes) {
    (void)bytes;
    MEMORY_BASIC_INFORMATION region;
    if (pages && VirtualQuery(pages, &region, sizeof region))
        VirtualFree(region.AllocationBase, 0, MEM_RELEASE);
}
