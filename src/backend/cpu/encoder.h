/* The vision encoder on the CPU. Its weights are read in place. */
#ifndef MR_BACKEND_CPU_ENCODER_H
#define MR_BACKEND_CPU_ENCODER_H

#include "backend/cpu/cpu.h"
#include "backend/vision.h"

/* The most RAM that an encoding of `tokens` takes. */
uint64_t mr_cpu_encoder_measure(const mr_vision *vision, uint32_t tokens, uint32_t threads);
/* Makes some progress, and continues until it is done or mr_seconds has passed `deadline`. The result depends
 * on neither that nor the number of threads. */
moraine_status mr_cpu_encode(mr_encoding *encoding, mr_cpu_level level, mr_thread_pool *pool, double deadline,
                             moraine_error *error);

#endif
