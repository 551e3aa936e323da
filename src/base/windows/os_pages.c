/* Private memory on Windows, on large pages where the account may have them. */
#include "base/os_pages.h"

#include "base/numbers.h"
#include "base/windows/win32.h"

#include <pthread.h>

#define HUGE_PAGE (2 * MR_MIB)

const bool mr_pages_get_trimmed = true;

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

/* Large pages are taken at once, or not at all. */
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

void *mr_pages_map(size_t bytes) {
    return mr_pages_alloc(bytes);
}

void mr_pages_ask_huge(void *pages, size_t bytes) {
    (void)pages, (void)bytes;
}

void mr_pages_keep_size(void *pages, size_t bytes) {
    (void)pages, (void)bytes;
}

/* A process may lock as much as its minimum working set, which it may raise without any privilege. */
static bool change_working_set(int64_t bytes) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    SIZE_T least, most;
    const bool changed =
        GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
        SetProcessWorkingSetSize(GetCurrentProcess(), least + (SIZE_T)bytes, most + (SIZE_T)bytes);
    pthread_mutex_unlock(&lock);
    return changed;
}

bool mr_pages_lock(void *pages, size_t bytes) {
    if (!change_working_set((int64_t)bytes))
        return false;
    if (VirtualLock(pages, bytes))
        return true;
    change_working_set(-(int64_t)bytes);
    return false;
}

void mr_pages_unlock(void *pages, size_t bytes) {
    VirtualUnlock(pages, bytes);
    change_working_set(-(int64_t)bytes);
}

bool mr_addresses_reserve(uint64_t address, size_t bytes) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    const uint64_t end = (uintptr_t)system.lpMaximumApplicationAddress + 1; /* nothing is allocated beyond */
    return address >= end ||
           VirtualAlloc((void *)address, MR_MIN(bytes, end - address), MEM_RESERVE, PAGE_NOACCESS);
}
