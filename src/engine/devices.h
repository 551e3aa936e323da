/* From the caller's options to the hardware that runs the model. */
#ifndef MR_ENGINE_DEVICES_H
#define MR_ENGINE_DEVICES_H

#include "engine/plan.h"

/* Plans or loads on `hardware`, whose `gpu` is still NULL: on the GPU `*gpu_index`, or on the CPU if that is
 * NULL. A failure leaves nothing behind. */
typedef moraine_status mr_attempt(void *context, const moraine_options *options, mr_hardware hardware,
                                  const uint32_t *gpu_index, moraine_error *error);

/* Checks the options, which may be NULL, and makes the attempt on the device that they name. With "auto", a
 * GPU that is missing, too small or failing gives a notice and a second attempt on the CPU. */
moraine_status mr_devices_try(const moraine_options *options, mr_attempt *attempt, void *context,
                              moraine_error *error);

#endif
