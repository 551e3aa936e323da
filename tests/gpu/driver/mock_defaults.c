/* Every call that mock_cuda.c leaves out succeeds and does nothing. */
#include "backend/gpu/cuda_api.h"

#define DEFAULT(member, name)                                                                                \
    __attribute__((weak)) int name(void) {                                                                   \
        return 0;                                                                                            \
    }
MR_CUDA_SYMBOLS(DEFAULT)
