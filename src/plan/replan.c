/* Trying the KV cache in VRAM, and then in RAM with less and less of it resident. */
#include "plan/replan.h"

#include "base/numbers.h"

enum { FAIR_PREFILL = 512 };

moraine_status mr_replan(const mr_model *model, mr_hardware host, const mr_gpu_list *gpus,
                         const moraine_options *options, mr_stage_plans *stages, moraine_plan *plan,
                         moraine_error *error) {
    const uint32_t resident[] = {options->kv_resident, 32768, 8192};
    /* Dense attention would read the whole KV cache across PCIe for every token. */
    const bool may_offload = gpus->count && model->weights.dims.index_heads && !options->kv_resident;
    const uint32_t least_prefill[] = {options->prefill ? 0 : FAIR_PREFILL, 0};
    moraine_options own = *options;
    moraine_error refusal = {0};
    for (size_t round = 0; round < MR_COUNT(least_prefill); round++) {
        for (size_t i = 0; i < (may_offload ? MR_COUNT(resident) : 1); i++) {
            own.kv_resident = resident[i];
            if (mr_plan_stages(model, host, gpus, &own, stages, plan, &refusal) == MORAINE_OK &&
                plan->prefill >= least_prefill[round])
                return MORAINE_OK;
        }
    }
    return mr_fail(error, MORAINE_ERROR_MEMORY, "%s", refusal.message);
}
