#include "device/mock.h"
#include "device/nvml.h"

#include <string.h>

enum { NOT_SUPPORTED = 3, OTHER_PID = 1 << 30 };

mock_gpu mock;

uint64_t mock_own_bytes(void) {
    return mock.contexts ? mock.context_cost + mock.allocated : 0;
}

uint64_t mock_free_bytes(void) {
    return mock.total - mock.others - mock_own_bytes();
}

int nvmlInit_v2(void) {
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **gpu) {
    *gpu = &mock;
    return mock.no_nvml || strcmp(bus_id, MOCK_BUS_ID) != 0 ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetMemoryInfo(const mock_gpu *gpu, unsigned long long amounts[3]) {
    amounts[0] = gpu->total;
    amounts[1] = mock_free_bytes();
    amounts[2] = amounts[0] - amounts[1];
    return 0;
}

int nvmlDeviceGetDisplayActive(const mock_gpu *gpu, int *active) {
    *active = gpu->display;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(const mock_gpu *gpu, unsigned *count, mr_nvml_process *processes) {
    processes[0] = (mr_nvml_process){OTHER_PID, gpu->others};
    processes[1] = (mr_nvml_process){gpu->pid, mock_own_bytes()};
    *count = gpu->contexts ? 2 : 1;
    return gpu->no_process_list ? NOT_SUPPORTED : 0;
}
