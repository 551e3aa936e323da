/* Rough forecasts of a GPU's speed, good only for comparing one placement of the layers with another. */
#ifndef MR_PLAN_FORECAST_H
#define MR_PLAN_FORECAST_H

#include "backend/weights.h"
#include "device/device.h"

/* Bytes a second that the GPU reads of its own memory, and that the CPU gets through of missing experts. */
double mr_forecast_bandwidth(const mr_device_info *gpu);
#define MR_CPU_BANDWIDTH 40e9

/* What a token spends on the layers of `weights` that `plan` names. */
double mr_forecast_token_seconds(const mr_weights *weights, const mr_device_info *gpu,
                                 const moraine_plan *plan);

#endif
