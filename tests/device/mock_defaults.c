/* Every call that a mock library leaves out succeeds and does nothing. */
#include "device/cuda_api.h"
#include "device/hip_api.h"

#define DEFAULT(member, name)                                                                                \
    __attribute__((weak)) int name(void) {                                                                   \
        return 0;                                                                                            \
    }
#ifdef MOCK_HIP
MR_HIP_SYMBOLS(DEFAULT)
#else
MR_CUDA_SYMBOLS(DEFAULT)
#endif
