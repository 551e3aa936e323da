/* Time on Windows. */
#include "base/os.h"

#include "base/windows/win32.h"

double mr_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

void mr_spin_pause(void) {
    __builtin_ia32_pause();
}
