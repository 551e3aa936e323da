/* NVML, loaded at run time. */
#include "device/nvml.h"

#include "base/os_library.h"
#include "base/os_process.h"
#include "device/libraries.h"

#include <limits.h>
#include <pthread.h>

typedef struct memory {
    unsigned long long total, free, used;
} memory;

/* Each call returns 0 on success. */
static struct {
    bool ready;
    int (*init)(void);
    int (*release)(char *text, unsigned bytes);
    int (*find)(const char *bus_id, void **gpu);
    int (*memory)(void *gpu, memory *memory);
    int (*display)(void *gpu, int *active);
    int (*processes)(void *gpu, unsigned *count, mr_nvml_process *processes);
} nvml;

static void load(void) {
    void *library = mr_library_open(mr_nvml_library_name);
    if (!library)
        return;
    nvml.init = mr_library_symbol(library, "nvmlInit_v2");
    nvml.release = mr_library_symbol(library, "nvmlSystemGetDriverVersion");
    nvml.find = mr_library_symbol(library, "nvmlDeviceGetHandleByPciBusId_v2");
    nvml.memory = mr_library_symbol(library, "nvmlDeviceGetMemoryInfo");
    nvml.display = mr_library_symbol(library, "nvmlDeviceGetDisplayActive");
    nvml.processes = mr_library_symbol(library, "nvmlDeviceGetComputeRunningProcesses");
    nvml.ready = nvml.init && nvml.find && nvml.init() == 0;
}

void mr_nvml_read(const char *bus_id, mr_nvml_reading *reading) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    *reading = (mr_nvml_reading){0};
    void *gpu = NULL;
    if (!nvml.ready || nvml.find(bus_id, &gpu) != 0)
        return;

    if (nvml.release && nvml.release(reading->release, sizeof reading->release) != 0)
        reading->release[0] = '\0';
    memory amounts = {0};
    reading->knows_free = nvml.memory && nvml.memory(gpu, &amounts) == 0;
    reading->free = amounts.free;
    int active = 0;
    reading->drives_display = nvml.display && nvml.display(gpu, &active) == 0 && active;
    unsigned count = MR_NVML_MAX_PROCESSES;
    reading->knows_processes = nvml.processes && nvml.processes(gpu, &count, reading->processes) == 0;
    reading->process_count = reading->knows_processes ? count : 0;
}

static const mr_nvml_process *find_process(const mr_nvml_reading *reading, unsigned pid) {
    for (unsigned i = 0; i < reading->process_count; i++)
        if (reading->processes[i].pid == pid)
            return &reading->processes[i];
    return NULL;
}

uint64_t mr_nvml_process_bytes(const mr_nvml_reading *reading, unsigned pid) {
    const mr_nvml_process *process = find_process(reading, pid);
    return process && process->bytes != ULLONG_MAX ? process->bytes : 0;
}

bool mr_nvml_identify(const mr_nvml_reading *before, const mr_nvml_reading *after, unsigned *pid) {
    *pid = mr_process_id();
    if (find_process(after, *pid))
        return true;
    unsigned newcomers = 0;
    for (unsigned i = 0; i < after->process_count; i++)
        if (!find_process(before, after->processes[i].pid)) {
            *pid = after->processes[i].pid;
            newcomers++;
        }
    return before->knows_processes && newcomers == 1;
}
