/* From the caller's options to the hardware that runs the model: --devices, and the fallbacks of "auto". */
#ifndef MR_ENGINE_DEVICES_H
#define MR_ENGINE_DEVICES_H

#include "plan/multi_gpu.h"

/* Plans or loads on the GPUs of `list`, of which only the indices are filled in, or on the CPU if it has
 * none. `host.gpu` is NULL. A failure leaves nothing behind. */
typedef moraine_status mr_attempt(void *context, const moraine_options *options, mr_hardware host,
                                  const mr_gpu_list *list, moraine_error *error);

/* Checks the options, which may be NULL, and makes the attempt on the devices that they name. With "auto",
 * GPUs that are missing, too small or failing give a notice and another attempt, in the end on the CPU. */
moraine_status mr_devices_try(const mr_model *model, const moraine_options *options, mr_attempt *attempt,
                              void *context, moraine_error *error);

#endif
