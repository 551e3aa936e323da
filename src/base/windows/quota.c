/* Windows' figures for memory, and the limits of the process's job object. */
#include "base/quota.h"

#include "base/numbers.h"
#include "base/windows/win32.h"

#include <psapi.h>

static void limit_ram(mr_quota *quota, uint64_t limit, uint64_t used) {
    quota->ram_total = MR_MIN(quota->ram_total, limit);
    quota->ram_available = MR_MIN(quota->ram_available, limit - MR_MIN(limit, used));
}

static void apply_job_memory(mr_quota *quota) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job;
    PROCESS_MEMORY_COUNTERS own;
    if (!QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL) ||
        !K32GetProcessMemoryInfo(GetCurrentProcess(), &own, sizeof own))
        return;
    const DWORD limits = job.BasicLimitInformation.LimitFlags;
    if (limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY)
        limit_ram(quota, job.ProcessMemoryLimit, own.PagefileUsage);
    JOBOBJECT_LIMIT_VIOLATION_INFORMATION whole = {0}; /* the only documented way to the job's present use */
    QueryInformationJobObject(NULL, JobObjectLimitViolationInformation, &whole, sizeof whole, NULL);
    if (limits & JOB_OBJECT_LIMIT_JOB_MEMORY)
        limit_ram(quota, job.JobMemoryLimit, MR_MAX(whole.JobMemory, own.PagefileUsage));
    if (limits & JOB_OBJECT_LIMIT_WORKINGSET)
        limit_ram(quota, job.BasicLimitInformation.MaximumWorkingSetSize, own.WorkingSetSize);
}

/* Rounded down, because spinning threads that overdraw the quota are all stopped together. */
static void apply_job_time(mr_quota *quota) {
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate; /* in ten-thousandths of the machine */
    const DWORD capped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    if (QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &rate, sizeof rate, NULL) &&
        (rate.ControlFlags & capped) == capped)
        quota->processors =
            MR_MAX(1, (uint32_t)(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) * rate.CpuRate / 10000));
}

/* Windows refuses memory beyond its commit limit, which is the RAM and the page files, however much is free.
 */
mr_quota mr_quota_find(void) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    mr_quota quota = {
        .ram_total = memory.ullTotalPhys, .ram_available = memory.ullAvailPhys, .processors = UINT32_MAX};
    apply_job_memory(&quota);
    quota.ram_uncommittable = quota.ram_available - MR_MIN(quota.ram_available, memory.ullAvailPageFile);
    quota.ram_available -= quota.ram_uncommittable;
    apply_job_time(&quota);
    return quota;
}
